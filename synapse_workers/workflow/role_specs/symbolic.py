"""The specification of a symbolic role: a Python function (`call`), ordered `rules`, or both."""

from collections.abc import Iterator

from neuron_core.serialization.toml.line_index import Location
from synapse_workers.workflow.role_config import RoleConfig
from synapse_workers.workflow.role_specs.base import ENGINE_KEYS, RoleSpec

_WORK_KEYS = "call, rules, prompt, solve, rulebook, aggregate, wait, workflow"


class SymbolicSpec(RoleSpec):
    """The default kind. The first rule whose condition is true gives the outcome."""

    name = "symbolic"
    allowed_keys = ENGINE_KEYS | {"call", "rules"}

    @classmethod
    def matches_role(cls, role: RoleConfig) -> bool:
        return True

    @classmethod
    def get_outcomes(cls, role: RoleConfig) -> dict[str, Location]:
        # Reversed, so that an outcome maps to the first rule that produces it.
        rules = reversed(list(enumerate(role.rules)))
        return {rule.outcome: ("rules", index) for index, rule in rules} or {"done": ()}

    @classmethod
    def find_config_errors(cls, role: RoleConfig) -> Iterator[tuple[Location, str]]:
        if not (role.call or role.rules):
            yield (), f"the role does nothing. Give it one of: {_WORK_KEYS}"
