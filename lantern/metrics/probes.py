"""Runs probes: calls that may block forever, such as `statvfs` on an unreachable network mount.

Each probe runs on its own thread, and the caller waits for it with a timeout.
"""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

_lock = threading.Lock()
# The monotonic start time and the future of each unfinished probe, by name.
_running_probes: dict[str, tuple[float, Future[Any]]] = {}


def run_probes[T](calls: Mapping[str, Callable[[], T]], timeout_seconds: float) -> dict[str, T | Exception]:
    """Run `calls` concurrently, and wait for each until `timeout_seconds` after it started.

    A call that is blocked in the kernel cannot be cancelled. While a probe is running, another call with its
    name therefore shares its future and its start time, and starts no thread.

    Returns:
        The result or the exception of each call, by name. A call that is still running has a `TimeoutError`.
    """
    with _lock:
        for name, call in calls.items():
            if name not in _running_probes:
                future: Future[T] = Future()
                # A daemon thread, because a blocked executor thread would keep the process from exiting.
                threading.Thread(
                    target=_run_probe, args=(name, call, future), name="probe", daemon=True
                ).start()
                _running_probes[name] = time.monotonic(), future
        probes = {name: _running_probes[name] for name in calls}
    results: dict[str, T | Exception] = {}
    for name, (started_at, probe) in probes.items():
        try:
            results[name] = probe.result(max(0, started_at + timeout_seconds - time.monotonic()))
        except TimeoutError:
            results[name] = TimeoutError(f"no answer in {timeout_seconds:g} s")
        except Exception as error:
            results[name] = error
    return results


def describe_probe_error(error: Exception) -> str:
    """Return the reason for `error`, without the address or path that its message may contain."""
    cause = getattr(error, "reason", error)
    return getattr(cause, "strerror", None) or str(cause) or type(error).__name__


def _run_probe[T](name: str, call: Callable[[], T], future: Future[T]) -> None:
    try:
        try:
            result = call()
        finally:
            with _lock:
                del _running_probes[name]
    except Exception as error:
        future.set_exception(error)
    else:
        future.set_result(result)
