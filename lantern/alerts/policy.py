"""The alert state machine, as pure functions of the stored state and the latest findings.

An alert starts or stops firing only after the findings have contradicted its state for a hold period
(debouncing). The user is notified when it fires, at each reminder interval, and when it clears.
"""

from collections.abc import Collection, Iterable
from typing import Literal

from pydantic import Field

from lantern.alerts.findings import Finding
from lantern.tick import FrozenModel

# An interval between ticks that exceeds both this and three times the previous interval is a gap: the machine
# was suspended, or no command was running.
_MIN_GAP_SECONDS = 300

type ChangeType = Literal["new", "reminder", "ongoing", "recovered", "gone"]


class AlertChange(Finding):
    """A finding to announce.

    Attributes:
        change: The reason. An "ongoing" alert is announced only together with another change. "gone" means
            that the mount or check is no longer monitored.
    """

    change: ChangeType

    @property
    def is_recovery(self) -> bool:
        """Whether this change ends an alert."""
        return self.change in ("recovered", "gone")


class Alert(FrozenModel):
    """The stored state of one finding's alert.

    Attributes:
        finding: The latest finding.
        firing: Whether the alert is active.
        since: The Unix time since which the findings have contradicted `firing`, or None.
        notified_at: The Unix time at which the user was last notified that it fires, or None.
        gone: Whether its mount or check is no longer monitored.
    """

    finding: Finding
    firing: bool = False
    since: float | None = None
    notified_at: float | None = Field(default=None, alias="told_at")
    gone: bool = False


class AlertState(FrozenModel):
    """The gate's stored state for one host. Points in time are Unix times.

    Attributes:
        alerts: The alerts that are firing, pending or not yet announced as ended, by `Finding.key`.
        snoozed_until: The end of this host's snooze.
        everyone_snoozed_until: The end of the last global snooze that was applied to this host.
        evaluated_at: The time of the last tick, by the gate's clock.
        interval: The seconds between the last two ticks.
        read_at: The time of the last snapshot, by the monitored host's clock.
    """

    alerts: dict[str, Alert] = Field(default_factory=dict)
    snoozed_until: float = 0
    everyone_snoozed_until: float = 0
    evaluated_at: float = Field(default=0, alias="judged_at")
    interval: float = 0
    read_at: float = 0


def advance_alert_state(
    state: AlertState,
    findings: Iterable[Finding],
    unreadable_signals: Collection[str],
    *,
    now: float,
    hold_seconds: float,
    remind_seconds: float,
) -> tuple[AlertState, list[AlertChange]]:
    """Apply one tick's findings to the alert state.

    Args:
        state: The state before the tick.
        findings: The tick's findings.
        unreadable_signals: The signals that have no reading. Their alerts are kept with an unknown value.
        now: The current Unix time.
        hold_seconds: How long a breach or a recovery must last before the alert changes state.
        remind_seconds: The interval between notifications about a firing alert.

    Returns:
        The next state, and the changes to announce in one message, new alerts first. There are no changes
        during a snooze.
    """
    interval_seconds = now - state.evaluated_at if state.evaluated_at else 0
    is_after_gap = abs(interval_seconds) > max(_MIN_GAP_SECONDS, 3 * state.interval)
    finding_by_key = {finding.key: finding for finding in findings}
    alerts = {}
    for key in {**finding_by_key, **state.alerts}:
        alert = state.alerts.get(key) or Alert(finding=finding_by_key[key])
        if is_after_gap:
            # The gap does not count toward the hold, and the user may have missed the last message, so make a
            # reminder due.
            alert = alert.model_copy(
                update={"since": None, "notified_at": alert.notified_at and now - remind_seconds}
            )
        if key in finding_by_key:
            alert = _apply_finding(alert, finding_by_key[key], now, hold_seconds)
        elif alert.finding.signal in unreadable_signals:
            alert = _apply_finding(alert, alert.finding.model_copy(update={"value": None}), now, hold_seconds)
        else:
            alert = Alert(finding=alert.finding, notified_at=alert.notified_at, gone=True)
        alerts[key] = alert

    changes = {
        key: change
        for key, alert in alerts.items()
        if (change := _classify_change(alert, now, remind_seconds))
    }
    if now < state.snoozed_until or set(changes.values()) <= {"ongoing"}:
        changes = {}
    alert_changes = [
        AlertChange(**alerts[key].finding.model_dump(), change=change) for key, change in changes.items()
    ]
    for key in changes:
        alerts[key] = alerts[key].model_copy(update={"notified_at": now if alerts[key].firing else None})
    active_alerts = {
        key: alert
        for key, alert in alerts.items()
        if alert.firing or alert.since is not None or alert.notified_at is not None
    }
    update = {"alerts": active_alerts, "evaluated_at": now, "interval": max(interval_seconds, 0)}
    return state.model_copy(update=update), sorted(alert_changes, key=lambda item: item.change != "new")


def apply_global_snooze(state: AlertState, until: float | None, now: float) -> AlertState:
    """Return `state` with the global snooze that ends at the Unix time `until` applied.

    Each value of `until` is applied only once, so that a later snooze or wake of this host alone stays in
    effect. `state` is unchanged if `until` is None, or if it and the last applied value are both at or before
    `now`.
    """
    applied_until = state.everyone_snoozed_until
    if until is None or until == applied_until or max(until, applied_until) <= now:
        return state
    return state.model_copy(update={"snoozed_until": until, "everyone_snoozed_until": until})


def find_transitions(before: AlertState, after: AlertState, findings: Iterable[Finding]) -> list[AlertChange]:
    """Return a change for each of `findings` whose alert fires in exactly one of `before` and `after`."""
    firing_before, firing_after = (
        {key for key, alert in state.alerts.items() if alert.firing} for state in (before, after)
    )
    return [
        AlertChange(**finding.model_dump(), change="new" if finding.key in firing_after else "recovered")
        for finding in findings
        if finding.key in firing_before ^ firing_after
    ]


def _apply_finding(alert: Alert, finding: Finding, now: float, hold_seconds: float) -> Alert:
    is_firing, pending_since = alert.firing, alert.since
    if finding.value is None:
        # An unknown value is no evidence of health: it resets a recovery's hold timer, but not a breach's.
        pending_since = None if is_firing else pending_since
    elif finding.is_cleared if is_firing else finding.is_breached:
        pending_since = now if pending_since is None else pending_since
        if now - pending_since >= hold_seconds:
            is_firing, pending_since = not is_firing, None
    else:
        pending_since = None
    return Alert(finding=finding, firing=is_firing, since=pending_since, notified_at=alert.notified_at)


def _classify_change(alert: Alert, now: float, remind_seconds: float) -> ChangeType | None:
    if alert.gone:
        return None if alert.notified_at is None else "gone"
    if not alert.firing:
        return "recovered" if alert.notified_at is not None and alert.finding.is_cleared else None
    if not alert.finding.is_breached:
        return None
    if alert.notified_at is None:
        return "new"
    return "reminder" if now - alert.notified_at >= remind_seconds else "ongoing"
