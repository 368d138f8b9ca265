"""The harness of `synapse eval`, which grades a model on the same tasks in two variants.

The guarded variant uses Synapse's rules and solvers, and the unguarded variant uses the model alone.
`task_loader` reads the tasks, `runner` runs both variants, and `report` aggregates the verdicts. `problems`,
`tool_calls`, `whole_tasks` and `rulebooks` each define and grade one kind of task.
"""
