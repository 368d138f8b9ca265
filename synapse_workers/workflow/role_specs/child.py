"""The specification of a child-workflow role (`workflow = "FILE.toml"`), which runs another workflow."""

from collections.abc import Iterator

from neuron_core.serialization.toml.line_index import Location
from synapse_workers.workflow.role_config import RoleConfig
from synapse_workers.workflow.role_specs.base import RoleSpec


class ChildSpec(RoleSpec):
    """A role whose payload is the input of a child run, and whose result is that run's output."""

    name = "workflow"
    allowed_keys = frozenset({"workflow", "repeatable"})

    @classmethod
    def find_config_errors(cls, role: RoleConfig) -> Iterator[tuple[Location, str]]:
        if "timeout" in role.model_fields_set:
            yield (
                ("timeout",),
                "a parent waits for as long as its child takes. Set timeout on the child workflow's roles",
            )
