"""Reads CPU use and the load average.

CPU use is the difference between two samples of the kernel's counters. `psutil.cpu_percent()` is unsuitable,
because its first call on each thread returns 0.
"""

import threading
import time
from typing import Any, NamedTuple

import psutil

from lantern.metrics import cgroups

_MIN_INTERVAL_SECONDS = 0.5
_MAX_SAMPLE_AGE_SECONDS = 120


class _CpuSample(NamedTuple):
    sampled_at: float
    limit: cgroups.CpuLimit | None
    busy_seconds: float
    capacity_seconds: float


_lock = threading.Lock()
# The samples at the start and the end of the latest reading.
_latest_samples: tuple[_CpuSample, _CpuSample] | None = None


def read_cpu() -> dict[str, Any]:
    """Measure CPU use since the previous reading or, if none is recent, over the next 0.5 s.

    Returns:
        A dict with `percent` of `cores`, and `container`, which is true under a cgroup limit.

    Raises:
        OSError: If the counters did not advance.
    """
    global _latest_samples
    host_cores = psutil.cpu_count() or 1
    limit = cgroups.find_cpu_limit(host_cores)
    with _lock:
        if (
            _latest_samples is None
            or _latest_samples[1].limit != limit
            or time.monotonic() - _latest_samples[1].sampled_at > _MAX_SAMPLE_AGE_SECONDS
        ):
            initial_sample = _take_sample(limit)
            time.sleep(_MIN_INTERVAL_SECONDS)
            _latest_samples = initial_sample, _take_sample(limit)
        # Calls within `_MIN_INTERVAL_SECONDS` share one reading, so that each need not sleep.
        elif time.monotonic() - _latest_samples[1].sampled_at >= _MIN_INTERVAL_SECONDS:
            _latest_samples = _latest_samples[1], _take_sample(limit)
        start_sample, end_sample = _latest_samples
    if (
        end_sample.capacity_seconds <= start_sample.capacity_seconds
        or end_sample.busy_seconds < start_sample.busy_seconds - 0.1
    ):
        raise OSError("The CPU time counters did not advance between two samples")
    utilization = (end_sample.busy_seconds - start_sample.busy_seconds) / (
        end_sample.capacity_seconds - start_sample.capacity_seconds
    )
    return {
        "percent": round(100 * min(max(utilization, 0), 1), 1),
        "cores": limit.cores if limit else host_cores,
        "container": limit is not None,
    }


def read_load() -> dict[str, Any]:
    """Return the host's one-minute `load` average, its `cores`, and their quotient `per_core`."""
    # The kernel has one load average for the whole host. Dividing it by a container's quota would raise
    # alerts for the work of other containers.
    load, cores = psutil.getloadavg()[0], psutil.cpu_count() or 1
    return {"per_core": round(load / cores, 2), "load": round(load, 2), "cores": cores}


def _take_sample(limit: cgroups.CpuLimit | None) -> _CpuSample:
    now = time.monotonic()
    if limit:
        return _CpuSample(now, limit, limit.read_cpu_seconds(), now * limit.cores)
    times = psutil.cpu_times()._asdict()
    # Linux also counts guest time in "user" and "nice".
    total_seconds = sum(seconds for kind, seconds in times.items() if not kind.startswith("guest"))
    return _CpuSample(now, None, total_seconds - times["idle"] - times.get("iowait", 0), total_seconds)
