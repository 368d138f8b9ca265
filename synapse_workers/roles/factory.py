"""Selects the handler class for each kind of role."""

from synapse_workers.roles.base import RoleHandler
from synapse_workers.roles.child import ChildHandler
from synapse_workers.roles.context import ResourceRegistry
from synapse_workers.roles.llm import LlmHandler
from synapse_workers.roles.rulebook import RulebookHandler
from synapse_workers.roles.solve import SolveHandler
from synapse_workers.roles.symbolic import SymbolicHandler
from synapse_workers.roles.wait import WaitHandler
from synapse_workers.roles.window import WindowHandler
from synapse_workers.workflow.definition import Workflow

# Keyed by `RoleSpec.name`.
ROLE_HANDLERS: dict[str, type[RoleHandler]] = {
    "aggregate": WindowHandler,
    "wait": WaitHandler,
    "workflow": ChildHandler,
    "solve": SolveHandler,
    "rulebook": RulebookHandler,
    "llm": LlmHandler,
    "symbolic": SymbolicHandler,
}


def create_handler(registry: ResourceRegistry, workflow: Workflow, role_name: str) -> RoleHandler:
    """Create the handler for the role `role_name` of `workflow`, which loads its code from `registry`.

    Raises:
        KeyError: If `workflow` has no such role.
    """
    return ROLE_HANDLERS[workflow.roles[role_name].kind](registry, workflow, role_name)
