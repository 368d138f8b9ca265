"""A worker's background thread, which renews its leases, reports its status and runs the fleet's sweeper."""

import functools
import logging
import math
import threading
import time
from collections.abc import Callable

from synapse_workers.errors import RedisUnavailable
from synapse_workers.ledger import maintenance
from synapse_workers.ledger.fleet_status import WorkerStatus
from synapse_workers.ledger.lease import renew_leases
from synapse_workers.ledger.store import LedgerStore
from synapse_workers.runtime.executor import StepExecutor
from synapse_workers.tracing.loader import load_tracer

logger = logging.getLogger("synapse")
_LOOP_INTERVAL_SECONDS = 0.25
_REPORT_INTERVAL_SECONDS = 2


class Heartbeat(threading.Thread):
    """The heartbeat thread of one worker. It keeps running through Redis outages.

    Args:
        executor: Supplies the leases to renew and the counters to report.
        build_status: Returns the worker's current status. It is called on this thread, every two seconds.
    """

    def __init__(self, executor: StepExecutor, build_status: Callable[[], WorkerStatus]) -> None:
        super().__init__(name="synapse-heartbeat", daemon=True)
        self._executor, self._build_status = executor, build_status
        self._lease_seconds = executor.registry.settings.lease_seconds
        self._has_retention = executor.registry.settings.retention is not None
        # A separate store with a short timeout, so that a dead connection is replaced before a lease expires.
        self._store = LedgerStore(
            executor.store.url,
            outage_timeout_seconds=0,
            socket_timeout_seconds=min(max(self._lease_seconds / 4, 2), 10),
        )
        self._stop_requested = threading.Event()
        self._renewed_at = self._reported_at = -math.inf
        self._status: WorkerStatus
        # The sweeper retries a corrupt run every second, and the same error is logged only once.
        self._warn_once = functools.lru_cache(1000)(logger.warning)

    def run(self) -> None:
        delay_seconds = 0.0
        while not self._stop_requested.wait(delay_seconds):
            delay_seconds = min(_LOOP_INTERVAL_SECONDS, self._lease_seconds / 4)
            try:
                self._renew_leases()
                self.report_status()
                self._trace_ended_runs()
                result = maintenance.run_sweep(
                    self._store, self._lease_seconds, has_retention=self._has_retention
                )
                delay_seconds = min(delay_seconds, result.seconds_to_next_timer + 0.001)
                for error_message in result.errors:
                    self._warn_once(error_message)
            except RedisUnavailable:
                continue
            except Exception:
                logger.exception("The sweeper failed, and will try again.")

    def stop(self) -> None:
        """Stop the thread, deregister the worker, and send its remaining counters and run spans."""
        self._stop_requested.set()
        try:
            if self._reported_at > -math.inf:
                maintenance.report_worker(self._store, self._status, 0, self._executor.metrics.drain_counts())
                self._trace_ended_runs()
        except RedisUnavailable:
            logger.warning("Redis is unavailable, so this worker stops without deregistering.")

    def report_status(self) -> None:
        """Send the worker's status and counter increments, if a report is due or there are increments.

        Raises:
            RedisUnavailable: Redis is unreachable.
        """
        increments = self._executor.metrics.drain_counts()
        is_due = time.monotonic() > self._reported_at + _REPORT_INTERVAL_SECONDS
        if is_due:
            self._status, self._reported_at = self._build_status(), time.monotonic()
        if is_due or increments:
            maintenance.report_worker(self._store, self._status, 3 * _REPORT_INTERVAL_SECONDS, increments)

    def _trace_ended_runs(self) -> None:
        if tracer := load_tracer():
            for run_id, header in maintenance.pop_ended_runs(self._store):
                tracer.export_run_span(run_id, header)

    def _renew_leases(self) -> None:
        # Even long leases are renewed at least every second, since that is how a cancellation is detected.
        if time.monotonic() < self._renewed_at + min(self._lease_seconds / 5, 0.5):
            return
        for lost_token in renew_leases(
            self._store, list(self._executor.leases.values()), self._lease_seconds
        ):
            self._executor.runner.interrupt_step(lost_token)
        self._renewed_at = time.monotonic()
