"""Finds processes by name, and ranks them by resource use. Processes with the same name are summed."""

import time
from collections import Counter
from pathlib import PurePath
from typing import Any

import psutil

from neuron_core import to_single_line

_TOP_PROCESS_COUNT = 3
_SAMPLE_SECONDS = 0.3


def list_top_by_memory() -> list[dict[str, Any]]:
    """Return the `name` and unshared resident `bytes` of the largest programs, in descending order."""
    bytes_by_name: Counter[str] = Counter()
    for process in _list_processes("memory_info"):
        if memory := process["memory_info"]:
            # Shared pages would otherwise count once for each process of a database or a browser.
            bytes_by_name[_get_display_name(process)] += memory.rss - getattr(memory, "shared", 0)
    return [
        {"name": name, "bytes": byte_count}
        for name, byte_count in bytes_by_name.most_common(_TOP_PROCESS_COUNT)
        if byte_count > 0
    ]


def list_top_by_cpu(cores: float) -> list[dict[str, Any]]:
    """Sample for 0.3 s, and return the `name` and `percent` of `cores` of the busiest programs."""
    started_at, initial_seconds = time.monotonic(), _read_cpu_seconds()
    time.sleep(_SAMPLE_SECONDS)
    capacity_seconds = (time.monotonic() - started_at) * cores
    seconds_by_name: dict[str, float] = {}
    for (pid, name), seconds in _read_cpu_seconds().items():
        seconds_by_name[name] = (
            seconds_by_name.get(name, 0) + seconds - initial_seconds.get((pid, name), seconds)
        )
    top_names = sorted(seconds_by_name, key=seconds_by_name.__getitem__, reverse=True)[:_TOP_PROCESS_COUNT]
    percent_by_name = {
        name: min(round(100 * seconds_by_name[name] / capacity_seconds), 100) for name in top_names
    }
    return [{"name": name, "percent": percent} for name, percent in percent_by_name.items() if percent > 0]


def is_running(name: str) -> bool:
    """Return whether a live process, its executable or the script that it interprets is called `name`."""
    for process in _list_processes("status", "cmdline"):
        program, *arguments = [PurePath(word).name for word in process["cmdline"] or [""]][:2]
        is_interpreter = program.rstrip("0123456789.") in (
            "python",
            "node",
            "ruby",
            "perl",
            "php",
            "sh",
            "bash",
        )
        names = [process["name"], program, *(arguments if is_interpreter else ())]
        if name in names and process["status"] != psutil.STATUS_ZOMBIE:
            return True
    return False


def _list_processes(*fields: str) -> list[dict[str, Any]]:
    # `psutil.process_iter()` caches its objects indefinitely and shares their `info` between threads.
    processes = []
    for pid in psutil.pids():
        try:
            processes.append(psutil.Process(pid).as_dict(["pid", "name", *fields]))
        except psutil.Error:
            continue
    return processes


def _read_cpu_seconds() -> dict[tuple[int, str], float]:
    return {
        (process["pid"], _get_display_name(process)): sum(process["cpu_times"][:2])
        for process in _list_processes("cpu_times")
        if process["cpu_times"]
    }


def _get_display_name(process: dict[str, Any]) -> str:
    return to_single_line(process["name"] or "", 40) or "unnamed"
