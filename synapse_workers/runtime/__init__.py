"""The step runtime: what a worker does with a step, from claiming it to committing its result.

`executor.py` is the entry point. It calls `step_execution.py`, which takes the step through the step pipeline
and runs the role's handler in a `StepAttempt`.
"""
