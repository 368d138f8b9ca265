"""Role specifications: the static description of each kind of role.

A specification states which keys a kind accepts, which outcomes it can produce and how data flows through
it. The loader, the checker and the runtime all read it. The code that executes a kind is in
`synapse_workers.roles`, and its SMT encoding is in `synapse_workers.check`.
"""

from synapse_workers.workflow.role_specs.base import RoleSpec
from synapse_workers.workflow.role_specs.child import ChildSpec
from synapse_workers.workflow.role_specs.llm import LlmSpec
from synapse_workers.workflow.role_specs.rulebook import RulebookSpec
from synapse_workers.workflow.role_specs.solve import SolveSpec
from synapse_workers.workflow.role_specs.symbolic import SymbolicSpec
from synapse_workers.workflow.role_specs.wait import WaitSpec
from synapse_workers.workflow.role_specs.window import WindowSpec

__all__ = ["ROLE_SPECS", "RoleSpec"]

# Keyed by kind name. A role gets the first specification that matches it, and `SymbolicSpec` matches all.
ROLE_SPECS: dict[str, type[RoleSpec]] = {
    spec.name: spec
    for spec in (WindowSpec, WaitSpec, ChildSpec, SolveSpec, RulebookSpec, LlmSpec, SymbolicSpec)
}
