"""A role of a workflow: its keys, and the kind of role that those keys select.

The keys are declared in `role_config.py`. The classes are separate because the role specifications read
`RoleConfig`, and `Role` reads the specifications.
"""

from functools import cached_property

from synapse_workers.workflow.role_config import Pool, RoleConfig
from synapse_workers.workflow.role_specs import ROLE_SPECS, RoleSpec


class Role(RoleConfig):
    """One job in a workflow, as a `[roles.NAME]` table defines it."""

    @cached_property
    def spec(self) -> type[RoleSpec]:
        """The specification of the role's kind."""
        return next(spec for spec in ROLE_SPECS.values() if spec.matches_role(self))

    @property
    def kind(self) -> str:
        """The name of the role's kind, such as `symbolic` or `llm`."""
        return self.spec.name

    @property
    def pool(self) -> Pool:
        """The worker pool in which the role's steps start."""
        return self.spec.pool
