"""The specification of a window (`aggregate = {...}`), the role that joins parallel branches of a run."""

from synapse_workers.workflow.role_specs.base import RoleSpec


class WindowSpec(RoleSpec):
    """A role that waits for every role with a route to it, and emits `{source_role: payload}`."""

    name = "aggregate"
    allowed_keys = frozenset({"aggregate"})
    forbidden_keys = frozenset({"for_each", "approval", "carry", "limit"})
