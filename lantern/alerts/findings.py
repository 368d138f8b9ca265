"""Flattens the collectors' readings into findings, each of which compares one value with its threshold.

A signal is one kind of metric, such as memory. It can yield several findings: the disk signal has space and
inode findings for each mount. Each finding has its own alert.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from lantern.formatting import format_bytes, format_list
from lantern.tick import FrozenModel, Thresholds
from neuron_core import to_single_line

SIGNALS = ("memory", "cpu", "disk", "load", "uptime", "health")
type Reading = Mapping[str, Any]
type FindingKind = Literal["level", "inodes", "check", "unreadable", "silent"]


class Finding(FrozenModel):
    """One measured value and the threshold at which it breaches.

    Attributes:
        signal: A name from `SIGNALS`, or "host" for a host that does not respond.
        kind: "level" and "inodes" are measurements. The other kinds are boolean: 1 is a failure.
        subject: The mount point or the name of the health check, if any.
        value: The measurement, or None if it is unknown.
        threshold: The lowest value that is a breach.
        cause: The top processes of a measurement, or the error of a failure.
    """

    signal: str
    kind: FindingKind = "level"
    subject: str = ""
    value: float | None = None
    threshold: float = 1
    cause: str = ""

    @property
    def key(self) -> str:
        """The identifier of this finding's alert, which is stable across ticks."""
        return f"{self.signal} {self.kind} {self.subject}".strip()

    @property
    def is_breached(self) -> bool:
        """Whether `value` is known and at or above `threshold`."""
        return self.value is not None and self.value >= self.threshold

    @property
    def is_cleared(self) -> bool:
        """Whether `value` is known and low enough to end an alert, or the signal is disabled.

        The clear level is below `threshold` (hysteresis), so a value that oscillates around the threshold
        raises one alert.
        """
        if self.value is None:
            return False
        clear_level = max(self.threshold - 5, self.threshold * 0.9)
        return self.value < clear_level or is_signal_disabled(self.signal, self.threshold)


def is_signal_disabled(signal: str, threshold: float) -> bool:
    """Return whether `threshold` disables `signal`, as a percentage above 100 does."""
    return signal != "load" and threshold > 100


def get_readings_by_signal(snapshot: Mapping[str, Any]) -> dict[str, Reading]:
    """Key the aggregator's output `snapshot` by signal name. A failed or missing reading has `error`."""
    return {name: snapshot.get(f"signal_{name}_collector", {"error": "no reading"}) for name in SIGNALS}


def extract_findings(readings: Mapping[str, Reading], thresholds: Thresholds) -> Iterator[Finding]:
    """Yield the findings for `readings`, which are keyed by signal name, against `thresholds`.

    Each enabled signal and mount also yields an "unreadable" finding, with the value 0 if it was read, so
    that an alert about an earlier read failure can clear.
    """
    for signal, reading in readings.items():
        threshold = getattr(thresholds, signal, 1)
        is_enabled = not is_signal_disabled(signal, threshold)
        if is_enabled:
            yield _build_unreadable_finding(signal, "", reading)
        if "error" in reading:
            continue
        if signal in ("memory", "cpu"):
            yield Finding(
                signal=signal,
                value=reading["percent"],
                threshold=threshold,
                cause=_format_top_processes(reading),
            )
        elif signal == "load":
            yield Finding(signal=signal, value=reading["per_core"], threshold=threshold)
        elif signal == "disk":
            for mount in reading["file_systems"]:
                path = to_single_line(mount["mount"])
                if is_enabled:
                    yield _build_unreadable_finding(signal, path, mount)
                space_finding = Finding(
                    signal=signal, subject=path, value=mount.get("percent"), threshold=threshold
                )
                yield space_finding
                yield space_finding.model_copy(
                    update={"kind": "inodes", "value": mount.get("inodes_percent")}
                )
        elif signal == "health":
            # Checks whose URLs differ only in the query share a name. Failures sort last, so they win.
            sorted_results = sorted(reading["results"], key=lambda result: not result["ok"])
            results = {result["name"]: result for result in sorted_results}
            for name, result in results.items():
                cause = to_single_line(result["problem"] or "")
                yield Finding(
                    signal=signal,
                    kind="check",
                    subject=to_single_line(name),
                    value=not result["ok"],
                    cause=cause,
                )


def _build_unreadable_finding(signal: str, subject: str, reading: Reading) -> Finding:
    cause = to_single_line(reading.get("error", ""), 200)
    return Finding(signal=signal, kind="unreadable", subject=subject, value="error" in reading, cause=cause)


def _format_top_processes(reading: Reading) -> str:
    descriptions = []
    for process in reading.get("top", ()):
        usage = format_bytes(process["bytes"]) if "bytes" in process else f"{process['percent']}%"
        descriptions.append(f"{to_single_line(process['name'])} ({usage})")
    return format_list(descriptions)
