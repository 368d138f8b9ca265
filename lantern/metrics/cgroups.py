"""Reads the memory and CPU limits of this process's Linux control groups (cgroups v1 and v2).

A limit can be set on any ancestor group, such as a Kubernetes pod or a systemd slice, so every visible
ancestor is examined.
"""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

FILESYSTEM_ROOT = Path("/")


class CpuLimit(NamedTuple):
    """A cgroup's CPU limit.

    Attributes:
        cores: The allowed number of cores, which can be fractional.
        usage_file: The group's cumulative CPU time: cpu.stat in v2, cpuacct.usage in v1.
    """

    cores: float
    usage_file: Path

    def read_cpu_seconds(self) -> float:
        """Return the total CPU time that the group has used."""
        if self.usage_file.name == "cpu.stat":
            return _read_counters(self.usage_file)["usage_usec"] / 1e6
        return int(self.usage_file.read_text()) / 1e9


def find_memory_limit(host_bytes: int) -> tuple[int, int] | None:
    """Return (used bytes, limit bytes) of the fullest group with a limit below `host_bytes`, or None."""
    candidates = []
    for _, directory in _iterate_cgroups("memory"):
        for limit_file, usage_file, cache_counter in (
            ("memory.max", "memory.current", "inactive_file"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ):
            # An unlimited group has "max" in v2, and a number above `host_bytes` in v1.
            limit = _read_text_or_empty(directory / limit_file)
            if limit.isdecimal() and 0 < int(limit) < host_bytes:
                # Exclude the reclaimable page cache, as `docker stats` does.
                usage_bytes = int((directory / usage_file).read_text())
                cache_bytes = _read_counters(directory / "memory.stat").get(cache_counter, 0)
                candidates.append((max(usage_bytes - cache_bytes, 0), int(limit)))
    return max(candidates, key=lambda pair: pair[0] / pair[1], default=None)


def find_cpu_limit(host_cores: int) -> CpuLimit | None:
    """Return the lowest CPU quota or cpuset size that is below `host_cores`, or None."""
    limits = [
        (_read_quota_cores(directory), group, directory) for group, directory in _iterate_cgroups("cpu")
    ]
    limits += [
        (_count_cpuset_cores(directory), group, directory) for group, directory in _iterate_cgroups("cpuset")
    ]
    accounting_directories = dict(_iterate_cgroups("cpuacct"))
    candidates = []
    for cores, group, directory in limits:
        if 0 < cores < host_cores:
            if "usage_usec" in _read_counters(directory / "cpu.stat"):
                candidates.append(CpuLimit(cores, directory / "cpu.stat"))
            elif group in accounting_directories:
                candidates.append(CpuLimit(cores, accounting_directories[group] / "cpuacct.usage"))
    # Among equal limits, choose the outermost group, because its other members consume the limit too.
    return min(reversed(candidates), key=lambda limit: limit.cores, default=None)


def _read_quota_cores(directory: Path) -> float:
    quota, _, period = _read_text_or_empty(directory / "cpu.max").partition(" ")
    if not quota:
        quota, period = (
            _read_text_or_empty(directory / "cpu.cfs_quota_us"),
            _read_text_or_empty(directory / "cpu.cfs_period_us"),
        )
    return int(quota) / int(period) if quota.isdecimal() and period.isdecimal() else 0


def _count_cpuset_cores(directory: Path) -> int:
    cores = _read_text_or_empty(directory / "cpuset.cpus.effective") or _read_text_or_empty(
        directory / "cpuset.effective_cpus"
    )
    ranges = re.findall(r"(\d+)(?:-(\d+))?", cores)
    return sum(int(last or first) - int(first) + 1 for first, last in ranges)


def _iterate_cgroups(controller: str) -> Iterator[tuple[PurePosixPath, Path]]:
    """Yield (group path, directory) for this process's `controller` group, then its visible ancestors."""
    memberships = {}
    for line in _read_text_or_empty(FILESYSTEM_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        memberships.update(dict.fromkeys(controllers.split(","), path))
    is_v1 = controller in memberships
    process_group = PurePosixPath(memberships.get(controller if is_v1 else "", "/"))
    for line in _read_text_or_empty(FILESYSTEM_ROOT / "proc/self/mountinfo").splitlines():
        mount_fields, _, filesystem_fields = line.partition(" - ")
        filesystem_type, options = (
            filesystem_fields.split(" ")[0],
            filesystem_fields.split(" ")[-1].split(","),
        )
        if (filesystem_type == "cgroup" and controller in options) if is_v1 else filesystem_type == "cgroup2":
            # A container's group is often the root of the mount.
            mount_root, mount_point = (PurePosixPath(field) for field in mount_fields.split(" ")[3:5])
            relative_group = (
                process_group.relative_to(mount_root)
                if process_group.is_relative_to(mount_root)
                else PurePosixPath()
            )
            for ancestor in (relative_group, *relative_group.parents):
                yield mount_root / ancestor, FILESYSTEM_ROOT / mount_point.relative_to("/") / ancestor
            return


def _read_text_or_empty(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _read_counters(path: Path) -> dict[str, int]:
    return {
        name: int(value)
        for name, value in re.findall(r"^(\S+) (\d+)$", _read_text_or_empty(path), re.MULTILINE)
    }
