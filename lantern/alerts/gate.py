"""The `signal_policy_gate` role: evaluates a snapshot of readings against the host's stored alert state.

`evaluate_snapshot` computes the report and the next state, and `gate` loads and saves that state. The rules
in lantern.toml route the run on the report's `verdict`.
"""

import socket
import time
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import ConfigDict, Field, ValidationError

from lantern.alerts.findings import Finding, extract_findings, get_readings_by_signal
from lantern.alerts.policy import (
    AlertChange,
    AlertState,
    advance_alert_state,
    apply_global_snooze,
    find_transitions,
)
from lantern.alerts.reading_rows import ReadingRow, build_rows
from lantern.alerts.wording import format_fact, template
from lantern.notifications import history
from lantern.tick import FrozenModel, TickInput, format_first_error
from neuron_core import idempotency_key, to_single_line
from synapse_workers import role_state

# A snapshot up to this much older than the previous one arrived out of order, and is ignored. A larger
# difference means that the host's clock was set back.
_MAX_REORDER_SECONDS = 60

type Verdict = Literal["healthy", "quiet", "unknown", "alert", "recovered"]


class GateReport(FrozenModel):
    """The gate's output, which the notifier passes on to the speaker. Its JSON keys are stored with runs.

    Attributes:
        verdict: "alert" and "recovered" produce a message. "quiet" is a problem that needs none now.
        machine: The host's display name.
        at: The Unix time of the evaluation.
        remote: Whether the readings come from an agent, and not from the watching command's machine.
        desktop: The name of the worker that delivers the message, if a command is watching.
        mute: Whether to deliver the message without sound.
        snoozed_until: The Unix time at which the snooze ends, or 0.
        firing: The signals that have a firing alert, whether or not it changed in this tick.
        readings: One display row for each signal.
        news: The alert changes to announce.
        facts: `news` as text, which is the only field that the model sees.
        suppressed_changes: The transitions that a snooze kept out of `news`.
    """

    model_config = ConfigDict(extra="ignore")

    verdict: Verdict
    machine: str
    at: float
    remote: bool = False
    desktop: str | None = None
    mute: bool = False
    snoozed_until: float = 0
    firing: tuple[str, ...] = ()
    readings: tuple[ReadingRow, ...] = ()
    news: tuple[AlertChange, ...] = ()
    facts: tuple[str, ...] = ()
    suppressed_changes: tuple[AlertChange, ...] = Field(default=(), alias="unsaid")

    def prefix_machine_name(self, text: str) -> str:
        """Return `text`, prefixed with the machine's name if the report is from a remote host."""
        return f"{self.machine}: {text}" if self.remote else text


def gate(snapshot: dict[str, Any]) -> dict[str, Any]:
    """Evaluate the aggregator's `snapshot`, update the role's keyed state, and return a `GateReport` dict."""
    stored_state = role_state()
    report, state = evaluate_snapshot(snapshot, AlertState.model_validate(stored_state), time.time())
    stored_state.clear()
    stored_state.update(state.model_dump(mode="json", exclude_defaults=True))
    if report.desktop is None:  # Otherwise the watching command records the history.
        record_suppressed_changes(idempotency_key(), report)
    return report.model_dump(mode="json")


def record_suppressed_changes(key: str, report: GateReport) -> None:
    """Add the suppressed changes of `report`, if any, to the local history under the idempotency `key`."""
    if report.suppressed_changes:
        text = template({"news": report.suppressed_changes})["text"]
        message = {
            "text": report.prefix_machine_name(to_single_line(text, 1000)),
            "details": [],
            "machine": report.machine,
            "verdict": "recovered"
            if all(change.is_recovery for change in report.suppressed_changes)
            else "alert",
            "decided_at": report.at,
        }
        history.record_message(key, message, snoozed=True)


def evaluate_snapshot(
    snapshot: Mapping[str, Any], state: AlertState, now: float
) -> tuple[GateReport, AlertState]:
    """Evaluate one tick's readings.

    Args:
        snapshot: The aggregator's output, keyed by collector role.
        state: The host's alert state before this tick.
        now: The current Unix time.

    Returns:
        The report, and the state to store. A `once` tick does not change the stored alerts.

    Raises:
        ValueError: If the run's input is not a valid `TickInput`.
    """
    readings = get_readings_by_signal(snapshot)
    try:
        # Every collector's output includes the run's input, even if the collector failed.
        tick = TickInput.model_validate(next(iter(snapshot.values())))
    except ValidationError as error:
        raise ValueError(f"The run's input is invalid at {format_first_error(error, TickInput)}") from None
    machine = tick.machine or tick.host or readings["uptime"].get("hostname") or socket.gethostname()
    base_report = GateReport(
        verdict="quiet",
        machine=to_single_line(machine),
        at=now,
        remote=tick.is_remote,
        desktop=tick.desktop,
        mute=tick.mute,
    )
    if tick.snooze:
        snooze_update = {"snoozed_until": now + tick.snooze.seconds}
        return base_report.model_copy(update=snooze_update), state.model_copy(update=snooze_update)

    findings = list(extract_findings(readings, tick.thresholds))
    rows = build_rows(readings, findings, tick.thresholds)
    unreadable_signals = {signal for signal, reading in readings.items() if "error" in reading}
    is_silent = len(unreadable_signals) == len(readings)
    if is_silent:
        # Raise one alert for the host, not one for each signal. Raise none for the local host: if its own
        # worker did not respond, the machine was suspended.
        findings = []
    if tick.is_remote:
        findings.append(Finding(signal="host", kind="silent", value=is_silent))

    read_at = readings["uptime"].get("read_at", state.read_at)
    changes: list[AlertChange] = []
    previous_state = state = apply_global_snooze(state, tick.everyone_snoozed_until, now)
    if tick.once:
        effective_state, changes = advance_alert_state(
            AlertState(), findings, unreadable_signals, now=now, hold_seconds=0, remind_seconds=tick.remind
        )
    elif 0 < state.read_at - read_at < _MAX_REORDER_SECONDS:
        effective_state = state
    else:
        state, changes = advance_alert_state(
            state, findings, unreadable_signals, now=now, hold_seconds=tick.hold, remind_seconds=tick.remind
        )
        effective_state = state = state.model_copy(update={"read_at": read_at})

    firing_signals = [alert.finding.signal for alert in effective_state.alerts.values() if alert.firing]
    report_fields = {
        "verdict": _choose_verdict(changes, rows, bool(firing_signals)),
        "snoozed_until": effective_state.snoozed_until if effective_state.snoozed_until > now else 0,
        "firing": tuple(dict.fromkeys(firing_signals)),
        "readings": tuple(rows),
        "news": tuple(changes),
        "facts": tuple(map(format_fact, changes)),
        "suppressed_changes": tuple(find_transitions(previous_state, state, findings))
        if now < state.snoozed_until
        else (),
    }
    return base_report.model_copy(update=report_fields), state


def _choose_verdict(changes: list[AlertChange], rows: list[ReadingRow], has_firing_alert: bool) -> Verdict:
    if changes:
        return "alert" if any(change.change in ("new", "reminder") for change in changes) else "recovered"
    statuses = {row.status for row in rows}
    if "unknown" in statuses:
        return "unknown"
    return "quiet" if has_firing_alert or statuses & {"high", "failed"} else "healthy"
