"""Loads a workflow in order to run it: reads the file, and makes every check that needs no solver."""

import os
from contextlib import suppress

from solvers.smt.terms import UnprovableError
from synapse_workers.check.analyses.unknown_fields import find_unknown_fields
from synapse_workers.check.encoding.environment import SymbolicEnvironment
from synapse_workers.check.encoding.workflow_encoder import WorkflowEncoder
from synapse_workers.workflow.definition import Workflow
from synapse_workers.workflow.loader import raise_diagnostics, read_workflow
from synapse_workers.workflow.structure import find_structural_errors, find_unknown_roles

# The versions that have passed the unknown-field analysis. It takes most of a load, and a client that is
# given a path loads the file for every run.
_VALIDATED_VERSIONS: set[str] = set()


def load_workflow(source: str | os.PathLike[str]) -> Workflow:
    """Load and validate a workflow, with the child workflows that it can start.

    Args:
        source: The path of a workflow file, or the name of an installed workflow.

    Returns:
        The workflow, ready to submit or to serve.

    Raises:
        UsageError: If the workflow is missing or invalid, with the file and line of each error.
    """
    workflow = read_workflow(source)
    for member in workflow.workflow_tree.values():
        raise_diagnostics(member, find_unknown_roles(member))
        diagnostics = list(find_structural_errors(member))
        if member.version not in _VALIDATED_VERSIONS:
            with suppress(UnprovableError, RecursionError):
                diagnostics += find_unknown_fields(
                    WorkflowEncoder(member, SymbolicEnvironment(member, use_solver=False)), certain_only=True
                )
        raise_diagnostics(member, diagnostics)
        _VALIDATED_VERSIONS.add(member.version)
    return workflow
