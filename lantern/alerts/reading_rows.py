"""Summarizes each signal's reading and findings as one display row, for the terminal and the avatar."""

from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import Field

from lantern.alerts.findings import Finding, Reading, is_signal_disabled
from lantern.formatting import format_bytes, format_duration, format_number
from lantern.tick import FrozenModel, Thresholds
from neuron_core import to_single_line


class ReadingRow(FrozenModel):
    """One signal's row. Its JSON keys are stored with runs and read by the avatar's page.

    Attributes:
        signal: The signal's name.
        status: "high" is a breached threshold, "failed" a failed health check, "off" a disabled signal.
        value: The highest value among the signal's findings.
        threshold: The signal's threshold, if it has one.
        display_value: The reading as text.
        limit: `threshold` as text.
        detail: Context for the value, such as the free space, or the error.
    """

    signal: str
    status: Literal["ok", "high", "failed", "unknown", "off"]
    value: float | None = None
    threshold: float | None = None
    display_value: str = Field(default="?", alias="shown")
    limit: str = ""
    detail: str = ""


def build_rows(
    readings: Mapping[str, Reading], findings: Sequence[Finding], thresholds: Thresholds
) -> list[ReadingRow]:
    """Build one row for each signal in `readings`, from its `findings` and its entry in `thresholds`."""
    return [
        _build_row(
            signal,
            reading,
            [finding for finding in findings if finding.signal == signal],
            getattr(thresholds, signal, None),
        )
        for signal, reading in readings.items()
    ]


def _build_row(signal: str, reading: Reading, findings: list[Finding], threshold: float | None) -> ReadingRow:
    unit = "" if signal == "load" else "%"
    is_disabled = threshold is not None and is_signal_disabled(signal, threshold)
    limit = "" if threshold is None else format_number(threshold) + unit
    row = ReadingRow(signal=signal, status="off" if is_disabled else "ok", threshold=threshold, limit=limit)
    unreadable = [finding for finding in findings if finding.kind == "unreadable" and finding.is_breached]
    measured = [finding for finding in findings if finding.kind != "unreadable" and finding.value is not None]
    worst = max(measured, key=lambda finding: finding.value or 0, default=None)
    update: dict[str, object] = {}
    if "error" in reading:
        update["detail"] = to_single_line(reading["error"], 200)
    elif signal == "uptime":
        update["display_value"], update["detail"] = format_duration(reading["seconds"]), "since boot"
    elif signal == "health":
        failed_checks = [f"{finding.subject}: {finding.cause}" for finding in measured if finding.is_breached]
        update["display_value"] = (
            f"{len(failed_checks)} failing" if failed_checks else f"{len(measured)} passing"
        )
        update["detail"] = "; ".join(failed_checks) or "no check fails"
    elif worst is not None and worst.value is not None:
        update["value"], update["display_value"] = worst.value, format_number(worst.value) + unit
        update["detail"] = _format_detail(worst, reading)
    elif not unreadable:
        update["display_value"], update["detail"] = "none", "no writable file system"
    if unreadable:
        update["status"] = "unknown"
        if "error" not in reading:
            update["detail"] = "; ".join(f"{finding.subject}: {finding.cause}" for finding in unreadable)
    if worst is not None and worst.is_breached:
        update["status"] = "failed" if signal == "health" else "high"
        if signal == "disk" and unreadable:
            update["detail"] = f"{_format_detail(worst, reading)}; {update['detail']}"
    return row.model_copy(update=update)


def _format_detail(finding: Finding, reading: Reading) -> str:
    if finding.signal == "disk":
        if finding.kind == "inodes":
            return f"of the inodes on {finding.subject}"
        free_bytes = next(
            mount["free_bytes"]
            for mount in reading["file_systems"]
            if to_single_line(mount["mount"]) == finding.subject
        )
        return f"{format_bytes(free_bytes)} free on {finding.subject}"
    if finding.signal == "memory":
        detail = f"{format_bytes(reading['used_bytes'])} of {format_bytes(reading['total_bytes'])}"
    else:
        cores = f"{format_number(reading['cores'])} core{'' if reading['cores'] == 1 else 's'}"
        is_load = finding.signal == "load"
        detail = f"per core ({format_number(reading['load'])} on {cores})" if is_load else f"of {cores}"
    return detail + (" (container)" if reading.get("container") else "")
