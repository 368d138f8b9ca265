"""Symbolic execution: encodes every possible run of a workflow as one SMT formula.

Start at `workflow_encoder`, which follows the routes, and `step_encoder`, which encodes one visit to a role.
This package only builds terms. `check.analyses` passes them to Z3.
"""
