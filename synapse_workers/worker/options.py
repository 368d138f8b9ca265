"""The options of one worker, and the roles and queues that they select."""

import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from neuron_core.errors import UsageError
from synapse_workers.durations import Duration
from synapse_workers.ledger.messages import CONTROL_POOL, get_pool_queue, get_role_queue, get_tick_queue
from synapse_workers.workflow.definition import POOLS, Pool, Workflow


class WorkerOptions(BaseModel):
    """What one worker serves. A supervisor passes this to its child process as JSON.

    Attributes:
        workflows: The paths of the workflow files.
        pools: The pools to serve; all of them if empty.
        roles: If not empty, the only roles to serve, regardless of `pools`.
        host: The worker's host name for roles that are pinned to a host; the machine's by default.
        concurrency: The number of slots in each pool; each pool's default if None.
        beat: Whether it also runs the scheduler.
        every: An interval that overrides the workflows' schedules.
        input: If set, its scheduler starts runs of its own with this input.
        check: Whether to check the workflows before serving them.
        passed_check_keys: The cache keys of the workflows that another process has already checked.
        shutdown_grace_seconds: How long a stopping worker lets its steps finish before it requeues them.
    """

    model_config = ConfigDict(frozen=True)

    workflows: tuple[str, ...]
    pools: tuple[Pool, ...] = ()
    roles: tuple[str, ...] = ()
    host: str | None = None
    concurrency: int | None = None
    beat: bool = False
    every: Duration | None = None
    input: dict[str, Any] | None = None
    check: bool = True
    passed_check_keys: tuple[str, ...] = ()
    shutdown_grace_seconds: float = 3

    @classmethod
    def for_workflows(cls, workflows: Iterable[Workflow | str | Path], **options: Any) -> Self:
        """Build the options for `workflows`, with the other fields from `options`.

        Raises:
            UsageError: There is no workflow, one was not loaded from a file, or an option is invalid.
        """
        paths = [source.path if isinstance(source, Workflow) else source for source in workflows]
        if not paths or None in paths:
            raise UsageError("A worker needs at least one workflow, and each must come from a file.")
        try:
            return cls(workflows=tuple(map(str, paths)), **options)
        except ValidationError as error:
            raise UsageError(f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}.") from None

    @property
    def served_pools(self) -> tuple[Pool, ...]:
        """`pools`, or every pool if that is empty."""
        return self.pools or POOLS

    def get_served_roles(self, workflow: Workflow) -> list[str]:
        """Return the names of the roles of `workflow` that the worker serves."""
        if self.roles:
            return [name for name in workflow.roles if name in self.roles]
        return [name for name, role in workflow.roles.items() if role.pool in self.served_pools]

    def get_queues(self, workflow: Workflow, project_scope: str = "") -> dict[str, str]:
        """Return the pool of each queue of `workflow`, in `project_scope`, that the worker consumes."""
        queues: dict[str, str] = {}
        for name in self.get_served_roles(workflow):
            role = workflow.roles[name]
            if role.host:
                queues[get_role_queue(workflow, name, self.host or socket.gethostname())] = role.pool
            # A worker with explicit `roles` serves a pinned role only for its own host.
            if not (role.host and self.roles):
                queues[get_role_queue(workflow, name)] = role.pool
        if not self.roles:
            # Steps move between pools, but never to the "rules" pool's queue.
            transfer_pools = [pool for pool in self.served_pools if pool != "rules"]
            queues |= {get_pool_queue(workflow.name, pool): pool for pool in (*transfer_pools, CONTROL_POOL)}
            queues[get_tick_queue(workflow, project_scope)] = CONTROL_POOL
        return queues
