"""A deterministic in-process fleet for tests: one thread that acts as every worker, sweeper and scheduler.

It executes the ledger's messages one at a time, and moves a simulated clock from timer to timer.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from neuron_core.errors import UsageError
from neuron_core.io_loop import get_io_loop
from synapse_workers.ledger import hosts, maintenance
from synapse_workers.ledger.fleet_status import WorkerStatus
from synapse_workers.ledger.in_process import InProcessServer, InProcessStore
from synapse_workers.payloads import Payload
from synapse_workers.runtime.current_step import current_attempt
from synapse_workers.runtime.executor import StepExecutor
from synapse_workers.runtime.metrics import WorkerMetrics
from synapse_workers.settings import Settings
from synapse_workers.testing.registry import ScriptedRegistry
from synapse_workers.testing.script import RoleId, Script
from synapse_workers.worker.beat import compute_next_tick
from synapse_workers.worker.scheduled_runs import submit_scheduled_run
from synapse_workers.workflow.definition import Schedule, Workflow

_MAX_STEPS = 20_000


class InProcessFleet:
    """Runs the steps of a `TestClient` on an in-process Redis, whose clock starts at the Unix time `now`."""

    def __init__(self, settings: Settings, script: Script, now: float) -> None:
        self.server, self.registry = InProcessServer(now), ScriptedRegistry(settings, script)
        self._script, self._store, self._metrics = script, InProcessStore(self.server), WorkerMetrics()
        # For each workflow with an active schedule: the Unix time of its next tick, the schedule, and the
        # input.
        self._schedules: dict[str, tuple[float, Schedule, Payload]] = {}
        # Steps need a thread without a running event loop, and the test's own thread may have one.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="synapse-test")
        self._closed = threading.Event()

    def run_until_idle(self) -> None:
        """Execute steps, due timers and due schedules until nothing remains to do at the current time.

        Raises:
            ScriptMismatch: If a model needs a reply that is not scripted.
            UsageError: If work remains after `_MAX_STEPS` steps.
        """
        # If a role's function calls the client, the queues are already being drained.
        if current_attempt.get() is None:
            self._thread.submit(self._drain_queues).result()

    def advance_clock(self, until: float, should_stop: Callable[[], bool] = lambda: False) -> None:
        """Move the clock from timer to timer, up to the Unix time `until` or until `should_stop()`."""
        while not should_stop():
            deadlines = [self.get_next_timer(), *(entry[0] for entry in self._schedules.values())]
            next_time = min([until, *filter(None, deadlines)])
            self.server.advance_clock_to(next_time)
            self.run_until_idle()
            if next_time == until:
                return

    def get_next_timer(self) -> float | None:
        """Return the Unix time of the ledger's earliest timer, or None if it has none."""
        return self._store.get_next_timer_deadline()

    def add_schedule(self, workflow: Workflow, schedule: Schedule, payload: Payload) -> None:
        """Start runs of `workflow` with the input `payload` on `schedule`, as the clock advances."""
        now = self.server.now
        fires_now, next_tick = compute_next_tick(schedule, None, now)
        self._schedules[workflow.name] = now if fires_now else next_tick, schedule, payload

    def flush_metrics(self) -> None:
        """Write the steps' counters to the ledger, as a worker's periodic report does."""
        if counts := self._metrics.drain_counts():
            maintenance.report_worker(
                self._store, WorkerStatus(name="test", workflows=[], pools=[], queues=[]), 0, counts
            )

    def close(self) -> None:
        """Stop executing steps, and close the MCP sessions."""
        self._closed.set()
        self._thread.shutdown(wait=False)
        asyncio.run_coroutine_threadsafe(self.registry.aclose(), get_io_loop()).result()

    def _drain_queues(self) -> None:
        self._start_due_schedules()
        for _ in range(_MAX_STEPS):
            if self._closed.is_set():
                return
            if message := self._store.pop_oldest_message():
                self._execute_message(*message)
            elif (deadline := self.get_next_timer()) and deadline <= self.server.now:
                maintenance.run_sweep(self._store, self.registry.settings.lease_seconds)
            else:
                return
        raise UsageError(f"Steps are still queued after {_MAX_STEPS:,} have run. Check for an endless cycle.")

    def _execute_message(self, message_id: str, queue: str) -> None:
        # A new executor has cached no function yet, so a test can patch one at any time.
        executor = StepExecutor(self._store, self.registry, "test")
        executor.metrics = self._metrics
        if lease := executor.claim_step(message_id, queue):
            self.registry.current_role = RoleId(lease.claim.workflow, lease.step.role)
            executor.execute_step(lease)
            self._script.raise_if_reply_missing()

    def _start_due_schedules(self) -> None:
        for name, (next_tick, schedule, payload) in self._schedules.items():
            if round(next_tick * 1e6) <= self.server.microseconds:
                self._schedules[name] = (
                    compute_next_tick(schedule, next_tick, max(next_tick, self.server.now))[1],
                    schedule,
                    payload,
                )
                for tick_input in (schedule.each_host and hosts.read_tick_inputs(self._store, name)) or [
                    payload
                ]:
                    submit_scheduled_run(
                        self._store, self.registry.settings, self.registry.workflows[name], tick_input
                    )


class DrainingStore(InProcessStore):
    """The client's store, which runs the fleet until it is idle after every operation."""

    def __init__(self, fleet: InProcessFleet) -> None:
        super().__init__(fleet.server)
        self._fleet = fleet

    def call_with_retry[T](
        self, operation: Callable[[], T], outage_timeout_seconds: float | None = None
    ) -> T:
        result = super().call_with_retry(operation, outage_timeout_seconds)
        self._fleet.run_until_idle()
        return result
