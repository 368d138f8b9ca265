"""The symbolic encoder of each kind of role. `ROLE_ENCODERS` is indexed by `Role.kind`."""

from synapse_workers.check.encoding.roles.base import RoleEncoder
from synapse_workers.check.encoding.roles.child import ChildEncoder
from synapse_workers.check.encoding.roles.llm import LlmEncoder
from synapse_workers.check.encoding.roles.rulebook import RulebookEncoder
from synapse_workers.check.encoding.roles.solve import SolveEncoder
from synapse_workers.check.encoding.roles.symbolic import SymbolicRoleEncoder
from synapse_workers.check.encoding.roles.wait import WaitEncoder
from synapse_workers.check.encoding.roles.window import WindowEncoder

ROLE_ENCODERS: dict[str, type[RoleEncoder]] = {
    "aggregate": WindowEncoder,
    "wait": WaitEncoder,
    "workflow": ChildEncoder,
    "solve": SolveEncoder,
    "rulebook": RulebookEncoder,
    "llm": LlmEncoder,
    "symbolic": SymbolicRoleEncoder,
}
