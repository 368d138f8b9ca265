"""The functions of the six collector roles. lantern.toml pins their names.

Each returns one reading. `payload` is the run's input, a `TickInput`. A collector that raises fails its step,
which the gate reports as "unknown". A snooze request passes through the collectors only to reach the gate, so
the slow ones return an empty reading for it.
"""

import socket
import time
from collections.abc import Callable
from typing import Any

import psutil

from lantern.metrics.cpu import read_cpu, read_load
from lantern.metrics.disk import read_disks
from lantern.metrics.health import read_health
from lantern.metrics.memory import read_memory
from lantern.metrics.probes import run_probes
from lantern.metrics.processes import list_top_by_cpu, list_top_by_memory
from lantern.tick import TickInput

type Payload = dict[str, Any]


def memory(payload: Payload) -> Payload:
    """Read memory use, with the largest processes in `top` if it is at or above its threshold."""
    tick = TickInput.model_validate(payload)
    if tick.snooze:
        return {}
    reading = read_memory()
    is_breached = reading["percent"] >= tick.thresholds.memory
    return {**reading, "top": _probe_top_processes("memory", list_top_by_memory) if is_breached else []}


def cpu(payload: Payload) -> Payload:
    """Read CPU use, with the busiest processes in `top` if it is at or above its threshold."""
    tick = TickInput.model_validate(payload)
    if tick.snooze:
        return {}
    reading = read_cpu()
    is_breached = reading["percent"] >= tick.thresholds.cpu
    return {
        **reading,
        "top": _probe_top_processes("cpu", lambda: list_top_by_cpu(reading["cores"])) if is_breached else [],
    }


def disk(payload: Payload) -> Payload:
    """Read space and inode use for the file systems that `payload` selects."""
    tick = TickInput.model_validate(payload)
    return {} if tick.snooze else read_disks(tick.mounts, tick.ignore_mounts)


def load() -> Payload:
    """Read the load average."""
    return read_load()


def uptime() -> Payload:
    """Read the seconds since boot, the host name, and the time `read_at` that orders snapshots."""
    now = time.time()
    return {"seconds": round(now - psutil.boot_time()), "hostname": socket.gethostname(), "read_at": now}


def health(payload: Payload) -> Payload:
    """Run the loopback check and the health checks in `payload`."""
    return read_health(TickInput.model_validate(payload).checks)


def _probe_top_processes(probe_name: str, list_top_processes: Callable[[], list[Payload]]) -> list[Payload]:
    """Call `list_top_processes` with a timeout, and return an empty list if it fails.

    Reading /proc can hang on an overloaded machine, and that must not delay the alert.
    """
    result = run_probes({probe_name: list_top_processes}, 3)[probe_name]
    return [] if isinstance(result, Exception) else result
