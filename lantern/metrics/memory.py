"""Reads memory use, against the cgroup's limit if there is one and otherwise against physical memory."""

from typing import Any

import psutil

from lantern.metrics import cgroups


def read_memory() -> dict[str, Any]:
    """Return `percent`, `used_bytes`, `total_bytes`, and `container`, which is true under a cgroup limit."""
    host_memory = psutil.virtual_memory()
    limit = cgroups.find_memory_limit(host_memory.total)
    used_bytes, total_bytes = limit or (host_memory.total - host_memory.available, host_memory.total)
    return {
        "percent": min(round(100 * used_bytes / total_bytes, 1), 100),
        "used_bytes": used_bytes,
        "total_bytes": total_bytes,
        "container": limit is not None,
    }
