"""A background event loop, one for each process, that owns all network connections.

HTTP connection pools and MCP sessions are bound to the loop that opened them. Because they all use this loop,
a model or a tool works from any caller's loop and across `asyncio.run` calls.
"""

import asyncio
import contextlib
import os
import threading
from collections.abc import Coroutine
from typing import Any

_start_lock = threading.Lock()
# Keyed by process id, because a forked child inherits the loop but not the thread that runs it.
_loops_by_pid: dict[int, asyncio.AbstractEventLoop] = {}


def get_io_loop() -> asyncio.AbstractEventLoop:
    """Return this process's I/O loop, starting it on a daemon thread on first use."""
    with _start_lock:
        if os.getpid() not in _loops_by_pid:
            loop = _loops_by_pid[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=_run_loop_forever, args=(loop,), name="synapse-io", daemon=True).start()
        return _loops_by_pid[os.getpid()]


def _run_loop_forever(loop: asyncio.AbstractEventLoop) -> None:
    """Restart `loop` after `stop()`, or `sys.exit()` in a task, whose awaiter still gets the exception."""
    while True:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


async def run_on_io_loop[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on the I/O loop and return its result. Cancelling the caller cancels it."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, get_io_loop()))
