"""Claims a step, executes it and writes its result to the ledger. Nothing else on a worker ends a step.

A claim gives the step a lease with a random fencing token. Each later write carries the token, and the ledger
rejects it if the lease has been lost.
"""

import logging
import time
from typing import NamedTuple

from neuron_core.tracebacks import get_event_traceback
from synapse_workers.errors import NewerFormatError
from synapse_workers.ledger.commits import commit_steps
from synapse_workers.ledger.history_cache import HistoryCache
from synapse_workers.ledger.lease import Lease, LeaseLostError
from synapse_workers.ledger.records import StepCommit
from synapse_workers.ledger.store import LedgerStore
from synapse_workers.redaction import redact_log_record, redact_secrets
from synapse_workers.runtime.attempt_runner import AttemptRunner, StepScope
from synapse_workers.runtime.batch import FinishedStep, StepBatch, drain_deque
from synapse_workers.runtime.metrics import WorkerMetrics
from synapse_workers.runtime.registry import WorkflowRegistry
from synapse_workers.runtime.results import StepCompletion, StepFanOut, StepSuspension
from synapse_workers.runtime.step_execution import execute_step
from synapse_workers.runtime.version_resolver import VersionResolver
from synapse_workers.step_control import StepFailedError, SuspendStep
lazy from synapse_workers.tracing.otel_tracer import Tracer

logger = logging.getLogger("synapse")
logger.addFilter(redact_log_record)


class StepReport(NamedTuple):
    """How an execution ended, for logs, traces and Celery.

    Attributes:
        result: The step's outcome, or "suspended", "spread" (a fan-out has started) or "lease lost".
        error: The error message, if the step failed.
    """

    result: str
    error: str | None = None


_LEASE_LOST_REPORT = StepReport("lease lost")


class StepExecutor:
    """Executes steps for all of a worker's threads.

    Attributes:
        leases: The leases that the worker's heartbeat must renew, by token.
    """

    def __init__(
        self, store: LedgerStore, registry: WorkflowRegistry, worker_name: str, tracer: Tracer | None = None
    ) -> None:
        self.store, self.registry, self.worker_name = store, registry, worker_name
        self._version_resolver, self._tracer = VersionResolver(store, registry), tracer
        self.metrics, self.runner = WorkerMetrics(), AttemptRunner(self._version_resolver)
        self._history_cache = HistoryCache()
        self.leases: dict[str, Lease] = {}

    def claim_step(self, message_id: str, queue: str) -> Lease | None:
        """Claim the step that the message `message_id` from `queue` refers to.

        Returns:
            The lease, or None if the step is no longer queued or its run is stored in a newer format.
        """
        try:
            lease_seconds = self.registry.settings.lease_seconds
            return Lease.claim_step(
                self.store, message_id, queue, self.worker_name, lease_seconds, is_tracing=bool(self._tracer)
            )
        except NewerFormatError as error:
            logger.warning(str(error))
            return None

    def execute_step(self, lease: Lease, batch: StepBatch | None = None) -> StepReport:
        """Execute the step in `lease`, store its result, and return a report.

        If `batch` has pending steps, the commit of an inline step is deferred to the last of them.

        Raises:
            RedisUnavailable: If the ledger cannot be reached. The lease then expires, and the step is
                requeued.
        """
        batch = batch or StepBatch()
        if self._tracer is None:
            return self._execute_and_store(lease, batch)
        with self._tracer.trace_step(lease.claim) as spans:
            report = self._execute_and_store(lease, batch)
            spans.record_result(report.result, report.error)
        return report

    def commit_batch(self, batch: StepBatch) -> dict[str, StepReport]:
        """Store the finished steps of `batch`, possibly claiming more. Return their reports by token."""
        if not (finished := drain_deque(batch.finished)):
            return {}
        try:
            stored_flags, claimed = commit_steps(
                self.store,
                [(finished_step.lease, finished_step.commit) for finished_step in finished],
                batch.plan_next_claim(finished),
            )
        finally:
            for finished_step in finished:
                self.abandon_lease(finished_step.lease)
        self.leases.update({lease.token: lease for _, lease in claimed})
        batch.add_claimed(claimed)
        reports = {}
        for (lease, handler, commit, elapsed_seconds, _), is_stored in zip(
            finished, stored_flags, strict=True
        ):
            if is_stored:
                answer = commit.outcome if commit.outcome in handler.answer_outcomes else None
                self.metrics.count_step(handler.workflow.name, handler.role_name, elapsed_seconds, answer)
            report = reports[lease.token] = (
                StepReport(commit.outcome, commit.error) if is_stored else _LEASE_LOST_REPORT
            )
            self._log_step(lease, report, elapsed_seconds)
        return reports

    def abandon_lease(self, lease: Lease) -> None:
        """Stop renewing `lease`."""
        self.leases.pop(lease.token, None)

    def _execute_and_store(self, lease: Lease, batch: StepBatch) -> StepReport:
        claim, started_at = lease.claim, time.monotonic()
        self.leases[lease.token] = lease
        try:
            history = lease.load_history(
                self._history_cache.get_history(cache_key := (claim.run_id, claim.step.number))
            )
            if history.events:
                self._history_cache.put_history(cache_key, history)
            with self.runner.open_scope(lease.token) as scope:
                if isinstance(result := self._run_pipeline(lease, started_at, scope), FinishedStep):
                    return self._commit_or_defer(result, batch)
        except LeaseLostError:
            result = _LEASE_LOST_REPORT
        except BaseException:
            self.abandon_lease(lease)
            raise
        self.abandon_lease(lease)
        self._log_step(lease, result, time.monotonic() - started_at)
        return result

    def _run_pipeline(self, lease: Lease, started_at: float, scope: StepScope) -> FinishedStep | StepReport:
        """Run the step. Return its pending commit, or a report if its write has already been made."""
        cpu_start_seconds = time.thread_time()
        try:
            handler = self._version_resolver.get_handler(lease.claim)
        except SuspendStep as suspension:
            lease.suspend_step(suspension.wait)
            return StepReport("suspended")
        except StepFailedError as failure:
            (is_stored,), _ = commit_steps(
                self.store, [(lease, StepCommit("failed", error=str(failure), is_dead_letter=True))]
            )
            return StepReport("failed", str(failure)) if is_stored else _LEASE_LOST_REPORT
        match result := execute_step(lease, handler, self.runner):
            case StepSuspension(wait):
                lease.suspend_step(wait)
                return StepReport("suspended")
            case StepFanOut(inputs, series, trail, flow_controls):
                lease.fan_out(inputs, series, trail, flow_controls)
                return StepReport("spread")
            case StepCompletion():
                lease.pending_events = handler.select_events_to_persist(lease.pending_events)
        return FinishedStep(
            lease,
            handler,
            result,
            time.monotonic() - started_at,
            scope.work_seconds + time.thread_time() - cpu_start_seconds,
        )

    def _commit_or_defer(self, finished_step: FinishedStep, batch: StepBatch) -> StepReport:
        lease, handler, commit, *_ = finished_step
        batch.finished.append(finished_step)
        report = StepReport(commit.outcome, commit.error)
        # Uncounted inline work is safe to repeat if the deferred commit is lost. A step with keyed state
        # commits at once, since its lock would block the next step with the same key.
        if batch.pending and handler.is_inline and lease.can_defer_commit and not lease.locked_state_name:
            return report
        return self.commit_batch(batch).get(lease.token, report)

    def _log_step(self, lease: Lease, report: StepReport, elapsed_seconds: float) -> None:
        claim, events = lease.claim, lease.history[lease.resumed_event_count :]
        self.metrics.count_events(claim.workflow, events)
        fields = {"run_id": claim.run_id, "step": claim.step.number, "workflow": claim.workflow}
        fields |= {"role": claim.step.role, "result": report.result, "seconds": round(elapsed_seconds, 4)}
        if tracebacks := [text for event in events if (text := get_event_traceback(event.data))]:
            fields["traceback"] = redact_secrets(tracebacks[-1])
        level = logging.WARNING if report.error else logging.INFO
        logger.log(level, report.error or "step", extra={"fields": fields})
