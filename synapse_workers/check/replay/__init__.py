"""Counterexample replay: executes a solver's assignment concretely, to confirm that the defect is real.

Start at `run_replay`. Expressions, schemas and routing use the runtime's own code. The results of functions,
models and approvers are read from the assignment.
"""
