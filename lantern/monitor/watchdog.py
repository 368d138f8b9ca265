"""Detects monitoring outages, in which this machine's readings stop arriving, and diagnoses the cause.

The watchdog is a thread of the `lantern` command and not a role, because the workflow is what has stopped.
"""

import threading
import time
from collections.abc import Callable, Collection
from typing import Self

from lantern.alerts.gate import GateReport
from lantern.formatting import format_timestamp
from lantern.metrics.probes import run_probes
from lantern.monitor.run_outputs import get_report
from lantern.tick import FrozenModel
from neuron_core import to_single_line
from synapse_workers import Client, Workflow

REDIS_UNAVAILABLE_CAUSE = "Redis does not answer"
_MAX_POLL_INTERVAL_SECONDS = 3
_POLL_TIMEOUT_SECONDS = 5
# The time that a tick's readings are always allowed, even if the tick interval is shorter.
_MAX_TICK_SECONDS = 15


class MonitoringOutage(FrozenModel):
    """The reason that no readings arrive.

    Attributes:
        cause: A clause that completes "I cannot keep watch, because ...".
        detail: The error, or the time of the last readings and a command to run.
    """

    cause: str
    detail: str


class Watchdog:
    """A context manager that polls Redis and the age of the last report on a background thread."""

    def __init__(
        self,
        client: Client,
        workflow: Workflow,
        worker_name: str,
        tick_interval_seconds: float,
        on_poll: Callable[[Collection[str] | None, MonitoringOutage | None], None],
    ) -> None:
        """Configure the watchdog.

        Args:
            client: A client that fails at once if Redis is unavailable.
            workflow: Lantern's workflow.
            worker_name: The host name of the command's own worker.
            tick_interval_seconds: The interval between ticks.
            on_poll: Called after each poll with the joined hosts, or None if Redis did not respond, and the
                current outage, or None.
        """
        self._client, self._workflow, self._worker_name, self._on_poll = (
            client,
            workflow,
            worker_name,
            on_poll,
        )
        self._poll_interval_seconds = min(tick_interval_seconds / 2, _MAX_POLL_INTERVAL_SECONDS)
        # Subtracting one poll interval ensures that a stall is reported within two ticks.
        self._overdue_seconds = (
            tick_interval_seconds
            + max(tick_interval_seconds, _MAX_TICK_SECONDS)
            - self._poll_interval_seconds
        )
        self._stopped = threading.Event()
        self._last_report_at, self._last_report_monotonic = time.time(), time.monotonic()
        self._outage: MonitoringOutage | None = None
        # After a Redis failure or a suspension of this process, no new stall is diagnosed before this
        # monotonic time, so that the next tick can finish.
        self._grace_deadline = 0.0

    def __enter__(self) -> Self:
        threading.Thread(target=self._poll_until_stopped, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()

    def record_report(self, report: GateReport) -> None:
        """Reset the stall timer, because the gate produced `report` for this machine."""
        self._last_report_at, self._last_report_monotonic = report.at, time.monotonic()

    def _poll_until_stopped(self) -> None:
        failure_count, last_poll_monotonic = 0, time.monotonic()
        while not self._stopped.wait(self._poll_interval_seconds):
            if failure_count or time.monotonic() - last_poll_monotonic > self._overdue_seconds:
                self._grace_deadline = time.monotonic() + _MAX_TICK_SECONDS
            poll_result = run_probes({"redis": self._poll_once}, _POLL_TIMEOUT_SECONDS)["redis"]
            if isinstance(poll_result, Exception):
                hosts, failure_count = None, failure_count + 1
                if failure_count > 1:  # A single failure may be a Redis restart.
                    self._outage = MonitoringOutage(
                        cause=REDIS_UNAVAILABLE_CAUSE, detail=to_single_line(str(poll_result))
                    )
            else:
                (hosts, self._outage), failure_count = poll_result, 0
            if not self._stopped.is_set():
                self._on_poll(hosts, self._outage)
            last_poll_monotonic = time.monotonic()

    def _poll_once(self) -> tuple[Collection[str], MonitoringOutage | None]:
        hosts, now = self._client.hosts(self._workflow), time.monotonic()
        if now - self._last_report_monotonic <= self._overdue_seconds:
            return hosts, None
        return hosts, self._outage if now < self._grace_deadline else self._diagnose_stall()

    def _diagnose_stall(self) -> MonitoringOutage | None:
        runs = self._client.runs(workflow=self._workflow.name, limit=200)
        local_runs = [
            run for run in runs if run.input.get("host") == self._worker_name and "snooze" not in run.input
        ]
        # A run with a message ends only after it is spoken, so an open run may have a newer report.
        if (
            report := next(filter(None, map(get_report, local_runs)), None)
        ) and report.at > self._last_report_at:
            self.record_report(report)
            return None
        last_reading_notice = f"I have had no readings since {format_timestamp(self._last_report_at)}."
        if local_runs and local_runs[0].status == "failed":
            return MonitoringOutage(cause="my ticks fail", detail=to_single_line(f"{local_runs[0].error}"))
        status, workflow_name = self._client.status(), self._workflow.name
        if any(pause.workflow == workflow_name for pause in status.paused):
            return MonitoringOutage(
                cause="my ticks are paused",
                detail=f"{last_reading_notice} Run: synapse resume {workflow_name}",
            )
        if not any(worker.name.endswith(f"@{self._worker_name}") for worker in status.workers):
            return MonitoringOutage(cause="my worker is not running", detail=last_reading_notice)
        return MonitoringOutage(
            cause="my ticks do not finish", detail=f"{last_reading_notice} See: synapse status"
        )
