"""Reads space and inode use with `statvfs`, under a timeout, for each file system that can fill up."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import psutil

from lantern.metrics.probes import describe_probe_error, run_probes
from neuron_core import to_single_line

_STATVFS_TIMEOUT_SECONDS = 2
# Kernel interfaces, in-memory file systems, and read-only images. `statvfs` on an autofs would mount it.
_PSEUDO_FILE_SYSTEMS = frozenset(
    """autofs binfmt_misc bpf cd9660 cgroup cgroup2 configfs cramfs debugfs devfs devpts devtmpfs efivarfs
    erofs fdescfs fuse.gvfsd-fuse fuse.lxcfs fuse.portal fuse.snapfuse fuse.squashfuse fusectl hugetlbfs
    iso9660 mqueue nfsd nsfs nullfs proc procfs pstore ramfs rootfs rpc_pipefs securityfs selinuxfs squashfs
    sysfs tmpfs tracefs udf""".split()  # noqa: SIM905
)


def read_disks(explicit_paths: Sequence[str] = (), ignore_patterns: Sequence[str] = ()) -> dict[str, Any]:
    """Read the use of each monitored file system.

    Args:
        explicit_paths: The paths to monitor. If it is empty, every writable, real file system is.
        ignore_patterns: Glob patterns of mount points to skip when `explicit_paths` is empty.

    Returns:
        A dict with the highest `percent`, and `file_systems`. Each of those has `mount`, and either `error`
        or `percent`, `inodes_percent` and `free_bytes`.
    """
    devices = {path: path for path in explicit_paths} or _list_mounts(ignore_patterns)
    usage_results = run_probes(
        {f"disk {path}": partial(_read_usage, path, bool(explicit_paths)) for path in devices},
        _STATVFS_TIMEOUT_SECONDS,
    )
    mounts: dict[str, dict[str, Any]] = {}
    for (path, device), usage in zip(devices.items(), usage_results.values(), strict=True):
        # Skip discovered mounts that belong to another user or were just unmounted.
        if usage is None or (not explicit_paths and isinstance(usage, PermissionError | FileNotFoundError)):
            continue
        reading = {"error": describe_probe_error(usage)} if isinstance(usage, Exception) else usage
        # Bind mounts share a device. Only the first, which has the shortest path, is reported.
        mounts.setdefault(device, {"mount": to_single_line(path, 200), **reading})
    max_percent = max((mount["percent"] for mount in mounts.values() if "percent" in mount), default=None)
    return {"percent": max_percent, "file_systems": list(mounts.values())}


def _list_mounts(ignore_patterns: Sequence[str]) -> dict[str, str]:
    """Map each mount point, shortest first, to its device, or to itself if it has no block device."""
    # Of several mounts on one path, only the last is visible.
    partition_by_path = {partition.mountpoint: partition for partition in psutil.disk_partitions(all=True)}
    devices = {}
    for path in sorted(partition_by_path, key=len):
        partition = partition_by_path[path]
        # A container's root is an overlay. Any other overlay duplicates the disk that backs it.
        is_pseudo = partition.fstype in _PSEUDO_FILE_SYSTEMS or (
            partition.fstype == "overlay" and path != "/"
        )
        if not (
            is_pseudo
            or "ro" in partition.opts.split(",")
            or any(fnmatchcase(path, pattern) for pattern in ignore_patterns)
        ):
            devices[path] = (
                partition.device
                if partition.device.startswith("/dev/") and partition.fstype != "fuse"
                else path
            )
    return devices


def _read_usage(path: str, is_explicit: bool) -> dict[str, Any] | None:
    """Return the use of the file system at `path`, or None if it should not be monitored."""
    stats = os.statvfs(path)
    if not stats.f_blocks:
        if is_explicit:
            raise OSError("The file system has 0 blocks")
        return None
    # A container has single files, such as /etc/hosts, mounted from its host.
    if not is_explicit and (stats.f_flag & os.ST_RDONLY or os.path.isfile(path)):
        return None
    # As in df, blocks that are reserved for root count as neither used nor free.
    used_blocks = stats.f_blocks - stats.f_bfree
    return {
        "percent": _compute_percent(used_blocks, used_blocks + stats.f_bavail),
        # Btrfs and FAT have no inode table, and some network file systems report arbitrary counts.
        "inodes_percent": _compute_percent(stats.f_files - stats.f_ffree, stats.f_files),
        "free_bytes": stats.f_bavail * stats.f_frsize,
    }


def _compute_percent(part: int, total: int) -> float:
    """Return `part` as a percentage of `total`, rounded up to one decimal. df also rounds up."""
    return -(-1000 * part // total) / 10 if 0 < part <= total else 0
