"""The specification of a wait role (`wait = {...}`), which waits for external signals or for a timer."""

from collections.abc import Iterator

from neuron_core.serialization.toml.line_index import Location
from synapse_workers.workflow.role_config import RoleConfig
from synapse_workers.workflow.role_specs.base import RoleSpec


class WaitSpec(RoleSpec):
    """A role whose outcome is `done` or, with `wait.any`, the name of the first signal to arrive."""

    name = "wait"
    allowed_keys = frozenset({"wait"})
    forbidden_keys = frozenset({"output"})

    @classmethod
    def get_outcomes(cls, role: RoleConfig) -> dict[str, Location]:
        assert role.wait
        return dict.fromkeys(role.wait.signals, ("wait", "signals")) if role.wait.any else {"done": ()}

    @classmethod
    def find_config_errors(cls, role: RoleConfig) -> Iterator[tuple[Location, str]]:
        assert role.wait
        if "timeout" in role.model_fields_set:
            yield ("timeout",), "the role's timeout does not limit the wait. Put it inside wait = { ... }"
        for name in role.wait.signals:
            # A signal's name becomes an output field and, with `any`, an outcome.
            if name == "missing" or (role.wait.any and name in role.exceptional_outcomes):
                yield ("wait", "signals"), f'"{name}" is a reserved name here. Rename the signal'
        if role.wait.starts:
            for key in sorted({"approval", "for_each", "limit"} & role.model_fields_set):
                yield (
                    (key,),
                    f"{key} cannot be used with wait.starts: a signal opens the window at once",
                )
