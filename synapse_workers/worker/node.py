"""The state and lifecycle of one worker process: its step executor, its lanes and its heartbeat."""

import contextlib
import gc
import logging
import math
import time
from collections.abc import Callable
from typing import Any

from neuron_core.errors import UsageError
from synapse_workers.errors import RedisUnavailable
from synapse_workers.ledger import maintenance, versions
from synapse_workers.ledger.fleet_status import WorkerStatus
from synapse_workers.ledger.health_check import check_ledger_health
from synapse_workers.ledger.messages import CONTROL_POOL
from synapse_workers.ledger.projects import get_project_scope
from synapse_workers.ledger.scripts import STORAGE_FORMAT
from synapse_workers.ledger.store import LedgerStore
from synapse_workers.runtime.executor import StepExecutor, StepReport
from synapse_workers.runtime.registry import WorkflowRegistry
from synapse_workers.tracing.loader import load_tracer
from synapse_workers.worker.heartbeat import Heartbeat
from synapse_workers.worker.lanes import DEFAULT_SLOT_COUNTS, DispatchContext, Lane
from synapse_workers.worker.options import WorkerOptions
from synapse_workers.worker.scheduled_runs import handle_tick_message


def validate_workflow_code(registry: WorkflowRegistry, options: WorkerOptions) -> None:
    """Load the code of the roles in `registry` that `options` selects, so that an error fails no run.

    Raises:
        UsageError: A role's code is invalid, or the worker has no queue to consume.
    """
    for workflow in registry.workflows.values():
        for role in options.get_served_roles(workflow):
            registry.validate_role_code(workflow, workflow.roles[role])
    if not any(map(options.get_queues, registry.workflows.values())):
        raise UsageError(
            "This worker has nothing to serve. Name its workflows in SYNAPSE_WORKFLOWS, or check its roles."
        )


class WorkerNode:
    """Runs the messages that Celery delivers to one worker process.

    Args:
        app: The `SynapseApp`.
        registry: The loaded workflows.
        options: What to serve.
        name: The worker's name, which is unique in the fleet.

    Attributes:
        executor: Claims, runs and commits steps.
        lanes: The lane of each pool that the worker serves.

    Raises:
        UsageError: `validate_workflow_code` failed, or the Redis user lacks a permission.
        RedisUnavailable: Redis is unreachable.
    """

    def __init__(self, app: Any, registry: WorkflowRegistry, options: WorkerOptions, name: str) -> None:
        self._app, self._registry, self._options = app, registry, options
        validate_workflow_code(registry, options)
        store = LedgerStore(app.redis_url, outage_timeout_seconds=math.inf)
        self._pools_by_queue: dict[str, str] = {}
        for workflow in registry.workflows.values():
            self._pools_by_queue |= options.get_queues(workflow, get_project_scope(store, workflow))
        self.executor = StepExecutor(store, registry, name, load_tracer())
        self.lanes = {
            pool: Lane(
                pool,
                options.concurrency if options.concurrency and pool != CONTROL_POOL else default_slot_count,
                self.executor,
            )
            for pool, default_slot_count in DEFAULT_SLOT_COUNTS.items()
            if pool in (CONTROL_POOL, *self._pools_by_queue.values(), *options.served_pools)
        }
        findings = check_ledger_health(self.executor.store, self._pools_by_queue)
        self._health_errors = {
            finding.name: finding.detail for finding in findings if finding.state == "broken"
        }
        if "rights" in self._health_errors:
            raise UsageError(self._health_errors["rights"])
        self._heartbeat = Heartbeat(self.executor, self._build_status)
        self._should_discover_queues = False

    def get_lane(self, queue: str) -> Lane:
        """Return the lane that serves `queue`, or the control lane if `queue` is unknown."""
        return self.lanes[self._pools_by_queue.get(queue, CONTROL_POOL)]

    def start(self, consume_queue: Callable[[str], object]) -> None:
        """Register the worker and its workflow versions, and start the heartbeat.

        Args:
            consume_queue: Makes Celery consume one more queue. It is called on the heartbeat thread.
        """
        self._consume_queue = consume_queue
        for error_message in self._health_errors.values():
            logging.getLogger("synapse").error(error_message)
        # A worker that is restricted to certain roles or queues consumes no others.
        self._should_discover_queues = not self._options.roles and set(
            self._app.amqp.queues.consume_from
        ) >= set(self._pools_by_queue)
        # The objects allocated so far are permanent, so the garbage collector need not traverse them again.
        gc.freeze()
        with contextlib.suppress(RedisUnavailable):
            self._heartbeat.report_status()
            versions.publish_latest_versions(self.executor.store, self._registry.workflows.values())
        self._heartbeat.start()

    def stop(self) -> None:
        """Let running steps finish within the grace period, requeue the others, and deregister the worker."""
        for lane in self.lanes.values():
            lane.is_closed = True
        if not self._wait_until_idle(self._options.shutdown_grace_seconds):
            self.executor.runner.requeue_all_steps()
            self._wait_until_idle(2)
        # Stop waiting for Redis. Any lease that could not be released expires by itself.
        self.executor.store.outage_timeout_seconds = 0
        self._heartbeat.stop()
        if tracer := load_tracer():
            tracer.flush()

    def run_step(self, message_id: str, queue: str, dispatch: DispatchContext) -> StepReport:
        """Run the step of `message_id` from `queue`, after claiming it unless `dispatch` has its lease.

        Returns:
            The step's report, whose result is "duplicate" if the step is no longer queued.
        """
        if (lease := dispatch.lease or self.executor.claim_step(message_id, queue)) is None:
            return StepReport("duplicate")
        return self.executor.execute_step(lease, dispatch.time_slice)

    def run_tick(self, workflow_name: str, message_id: str) -> int:
        """Start the runs of `workflow_name` for the tick message `message_id`, and return their number."""
        workflow = self._registry.workflows[workflow_name]
        return handle_tick_message(self.executor.store, self._registry.settings, workflow, message_id)

    def _wait_until_idle(self, timeout_seconds: float) -> bool:
        deadline = time.monotonic() + timeout_seconds
        while any(lane.used_slot_count for lane in self.lanes.values()):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    def _build_status(self) -> WorkerStatus:
        if self._should_discover_queues:
            self._discover_queues()
        return WorkerStatus(
            name=self.executor.worker_name,
            workflows=list(self._registry.workflows),
            pools=[pool for pool in self.lanes if pool != CONTROL_POOL],
            queues=list(self._app.amqp.queues.consume_from),
            versions=[workflow.version for workflow in self._registry.workflows.values()],
            storage_format=STORAGE_FORMAT,
        )

    def _discover_queues(self) -> None:
        """Consume the nonempty queues of roles that exist only in other versions of the workflows."""
        for queue, pool in maintenance.read_nonempty_queues(self.executor.store).items():
            is_servable = queue.partition(".")[0] in self._registry.workflows and pool in self.lanes
            # A queue with "@" belongs to one host.
            if is_servable and queue not in self._pools_by_queue and "@" not in queue:
                self._pools_by_queue[queue] = pool
                self._app.amqp.queues.select_add(queue)
                self._consume_queue(queue)
