"""Formats alert changes as text: terse facts for the model's prompt, and a template message as fallback."""

from collections.abc import Sequence
from typing import Any

from lantern.alerts.policy import AlertChange
from lantern.formatting import format_list, format_number

RECOVERY_PREFIX = "Recovered"
_MAX_CLAUSES = 6


def template(payload: dict[str, Any]) -> dict[str, Any]:
    """Phrase `payload["news"]` without a model. This is the notifier's `fallback`.

    Returns:
        A dict with `source` and `text`. The text has at most two sentences: the problems, then the recoveries
        or, if there are none, the top processes.
    """
    changes = [AlertChange.model_validate(alert) for alert in payload["news"]]
    problems, recoveries = (
        [alert for alert in changes if not alert.is_recovery],
        [alert for alert in changes if alert.is_recovery],
    )
    sentences = [
        _join_clauses([_format_clause(alert) for alert in group]) for group in (problems, recoveries) if group
    ]
    problems_with_cause = [alert for alert in problems if alert.kind == "level" and alert.cause]
    if len(changes) == len(problems_with_cause) == 1:
        cause = problems_with_cause[0].cause
        sentences.append(f"the biggest {'users are' if ' and ' in cause else 'user is'} {cause}")
    elif problems_with_cause and not recoveries:
        sentences.append(
            "; ".join(
                f"my {_format_subject(alert)} goes mostly to {alert.cause}" for alert in problems_with_cause
            )
        )
    return {
        "text": " ".join(f"{sentence[0].upper()}{sentence[1:]}." for sentence in sentences),
        "source": "template",
    }


def list_omitted_causes(changes: Sequence[AlertChange], text: str) -> list[str]:
    """Return a detail line for each problem in `changes` whose cause or subject `text` does not mention."""
    lines = []
    for alert in changes:
        if alert.is_recovery or (alert.cause in text and alert.subject in text):
            continue
        if alert.kind == "level" and alert.cause:
            lines.append(f"Most {_format_subject(alert)}: {alert.cause}")
        elif alert.cause:
            lines.append(f"{alert.subject or _format_subject(alert)}: {alert.cause}")
        elif alert.subject:
            lines.append(
                f"{'Inodes' if alert.kind == 'inodes' else 'Disk'}: {alert.subject}, {_format_amount(alert)}"
            )
    return lines


def format_fact(alert: AlertChange) -> str:
    """Format `alert` as one line for the model, such as "Problem: memory is at 91%, limit 70%".

    The signal's name follows the prefix, where `sentence.find_rejection_reason` looks for it.
    """
    prefix = RECOVERY_PREFIX if alert.is_recovery else "Problem"
    return f"{prefix}: {_format_subject(alert)} {_format_condition(alert)}"


def _format_condition(alert: AlertChange) -> str:
    if alert.change == "gone":
        return "is no longer watched"
    match alert.kind:
        case "silent":
            return "is back" if alert.is_recovery else "is lost, not answering"
        case "unreadable":
            return "can be read again" if alert.is_recovery else "cannot be read"
        case "check":
            return "passes again" if alert.is_recovery else f"is failing ({alert.cause})"
    if alert.is_recovery:
        return f"is back down to {_format_amount(alert)}"
    cause = f", mostly {alert.cause}" if alert.cause else ""
    return f"is at {_format_amount(alert)}, limit {_format_amount(alert, alert.threshold)}{cause}"


def _format_clause(alert: AlertChange) -> str:
    name = _format_subject(alert)
    still = "" if alert.change == "new" else "still "
    if alert.change == "gone":
        return f"I no longer watch my {name}"
    match alert.kind:
        case "silent":
            return "I am answering again" if alert.is_recovery else f"I am {still}silent and not answering"
        case "unreadable":
            return f"I can read my {name} again" if alert.is_recovery else f"I {still}cannot read my {name}"
        case "check":
            return (
                f"my {name} passes again"
                if alert.is_recovery
                else f"my {name} is {still}failing ({alert.cause})"
            )
    if alert.is_recovery:
        return f"my {name} is back down to {_format_amount(alert)}"
    limit = _format_amount(alert, alert.threshold)
    return f"my {name} is {still}at {_format_amount(alert)} (the limit is {limit})"


def _format_subject(alert: AlertChange) -> str:
    if alert.kind == "silent":
        return "connection"
    if alert.kind == "inodes":
        return f"inode use on disk {alert.subject}"
    if alert.signal == "health":
        return f"health check of {alert.subject}" if alert.subject else "health checks"
    return "CPU" if alert.signal == "cpu" else f"{alert.signal} {alert.subject}".strip()


def _format_amount(alert: AlertChange, value: float | None = None) -> str:
    amount = format_number((alert.value or 0) if value is None else value)
    return f"{amount} per core" if alert.signal == "load" else f"{amount}%"


def _join_clauses(clauses: list[str]) -> str:
    excess_count = len(clauses) - _MAX_CLAUSES
    return format_list(
        clauses if excess_count <= 1 else [*clauses[:_MAX_CLAUSES], "there is more of the same"]
    )
