"""Watches a worker from another process, which the worker's GIL cannot block.

The worker's event loop writes liveness pings to a pipe. They stop while a C call holds the GIL or a function
blocks the loop. The watchdog then keeps the worker's leases alive, and kills the worker once every step must
have timed out.

A supervisor is the watchdog of its children. Any other worker runs this module as a separate process, which
stays small because its third-party imports are lazy.
"""

import contextlib
import json
import os
import select
import signal
import sys
import time
from typing import NamedTuple

lazy import psutil
lazy import redis

lazy from neuron_core.io_loop import get_io_loop
lazy from synapse_workers.ledger.lease_keepalive import keep_leases_alive

# Importing the Redis client takes a second and 40 MB. It is deferred, unless leases are shorter than this.
_SHORT_LEASE_SECONDS = 3


class WatchdogConfig(NamedTuple):
    """The handshake that a worker sends to its watchdog. `max_step_seconds` is its longest role timeout."""

    worker_name: str
    pid: int
    redis_url: str
    lease_seconds: float
    max_step_seconds: float


def start_liveness_pings(config: WatchdogConfig, pipe: int | None) -> None:
    """In the worker, send the handshake `config` and start pinging from the event loop.

    Args:
        config: The handshake.
        pipe: The file descriptor of the supervisor's pipe, or None to start a watchdog process.
    """
    if pipe is None:
        watchdog_pipe, pipe = os.pipe()
        os.posix_spawn(
            sys.executable,
            [sys.executable, "-P", "-m", __name__],
            os.environ,
            file_actions=[(os.POSIX_SPAWN_DUP2, watchdog_pipe, 0), (os.POSIX_SPAWN_DUP2, 2, 1)],
            # In its own process group, it does not receive Ctrl-C. It exits when the pipe closes.
            setpgroup=0,
        )
        os.close(watchdog_pipe)
    os.write(pipe, json.dumps(config).encode() + b"\n")
    os.set_blocking(pipe, False)
    loop = get_io_loop()

    def send_ping() -> None:
        loop.call_later(min(config.lease_seconds / 8, 1), send_ping)
        with contextlib.suppress(OSError):
            os.write(pipe, b".")

    loop.call_soon_threadsafe(send_ping)


def read_handshake(pipe: int) -> WatchdogConfig | str:
    """Read the first line of JSON from `pipe`.

    Returns:
        The config of a worker that is ready. Otherwise the message that it sent before exiting, or "".
    """
    with open(pipe, "rb", buffering=0, closefd=False) as stream:
        handshake = json.loads(stream.readline() or '""')
    return handshake if isinstance(handshake, str) else WatchdogConfig(*handshake)


def watch_worker(pipe: int, config: WatchdogConfig) -> None:
    """Monitor the pings on `pipe` until the worker of `config` exits, or is killed for being stuck."""
    if config.lease_seconds < _SHORT_LEASE_SECONDS:
        _ = keep_leases_alive  # Resolves the lazy import now.
    # The blocked time is counted in intervals, not by the clock, so a suspended machine does not add to it.
    interval_seconds, blocked_seconds = min(config.lease_seconds / 4, 2), 0.0
    while True:
        if select.select([pipe], [], [], interval_seconds)[0]:
            if not os.read(pipe, 4096):
                return
            blocked_seconds = 0
            continue
        try:
            status = psutil.Process(config.pid).status()
        except psutil.NoSuchProcess:
            return
        if status == psutil.STATUS_ZOMBIE:
            return
        # A stopped process makes no progress, so its leases should expire and its steps run elsewhere.
        if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            continue
        blocked_seconds += interval_seconds
        if blocked_seconds > config.max_step_seconds + 3 * config.lease_seconds:
            log_error(
                f"{config.worker_name} has been stuck for {blocked_seconds:.0f} s, longer than any of its "
                "steps may take, and is killed. A function blocks inside async def, or holds the "
                "interpreter's lock."
            )
            os.kill(config.pid, signal.SIGKILL)
            return
        with contextlib.suppress(redis.RedisError):
            keep_leases_alive(config.redis_url, config.worker_name, config.lease_seconds)


def log_error(message: str) -> None:
    """Write `message` to standard error in the worker's log format.

    It bypasses `logging`, whose configuration in a supervisor's process belongs to the application.
    """
    entry = {"time": round(time.time(), 3), "level": "error", "logger": "synapse", "message": message}
    with contextlib.suppress(OSError):
        os.write(2, json.dumps(entry).encode() + b"\n")


if __name__ == "__main__" and isinstance(handshake := read_handshake(0), WatchdogConfig):
    watch_worker(0, handshake)
