"""Runs blocking functions on an unbounded pool of daemon threads, and can interrupt them.

`ThreadPoolExecutor` has a fixed number of threads and joins them at exit, so a few hung tools would starve
the others and keep the process alive. Here a hung call blocks only its own thread.
"""

import asyncio
import contextlib
import contextvars
import os
import queue
import threading
import time
import types
from collections.abc import Callable, Generator
from typing import Any
lazy import ctypes

_IDLE_TIMEOUT_SECONDS = 300

# `(result, None)` if a function returned, or `(None, exception)` if it raised one.
type CallOutcome = tuple[Any, BaseException | None]
_idle_threads: list[_ToolThread] = []


class _CallAbandoned(BaseException):
    """Raised asynchronously inside a function whose caller has stopped waiting for it."""


class ThreadedCall:
    """One call, which starts at once on an idle or a new thread.

    Args:
        function: The function to call, with a copy of the caller's context variables.
        deliver: Called on that thread with the outcome, unless the call is abandoned.

    Attributes:
        duration_seconds: The time that `function` took, excluding thread switches.
    """

    def __init__(self, function: Callable[[], Any], deliver: Callable[[CallOutcome], None]) -> None:
        self._function, self._deliver, self._context = function, deliver, contextvars.copy_context()
        self._lock = threading.Lock()
        self._running_thread_id: int | None = None
        self._is_abandoned = False
        self.duration_seconds = 0.0
        try:
            thread = _idle_threads.pop()
        except IndexError:
            thread = _ToolThread()
        thread.calls.put(self)

    def abandon(self) -> None:
        """Interrupt the call at its next Python instruction, so that a busy loop stops using a core."""

        with self._lock:
            self._is_abandoned = True
            if self._running_thread_id:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(self._running_thread_id), ctypes.py_object(_CallAbandoned)
                )

    def _run_on_thread(self, thread: _ToolThread) -> None:
        with self._lock:
            if self._is_abandoned:
                raise _CallAbandoned
            self._running_thread_id = thread.ident
        outcome: CallOutcome
        started_at = time.monotonic()
        try:
            outcome = (self._context.run(self._function), None)
        except BaseException as error:
            outcome = (None, error)
        self.duration_seconds = time.monotonic() - started_at
        with self._lock:
            self._running_thread_id = None
            # The asynchronous exception may still be pending, so end the thread instead of reusing it.
            if self._is_abandoned:
                raise _CallAbandoned
        _idle_threads.append(thread)
        self._deliver(outcome)


class _ToolThread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="synapse-tool", daemon=True)
        self.calls: queue.SimpleQueue[ThreadedCall] = queue.SimpleQueue()
        self.start()

    def run(self) -> None:
        with contextlib.suppress(_CallAbandoned):
            while True:
                try:
                    self.calls.get(timeout=_IDLE_TIMEOUT_SECONDS)._run_on_thread(self)
                except queue.Empty:
                    # Exit, unless a caller has just popped this thread and is about to queue a call.
                    with contextlib.suppress(ValueError):
                        return _idle_threads.remove(self)


@types.coroutine
def _yield_to_inline_runner(
    function: Callable[[], Any],
) -> Generator[Callable[[], Any], CallOutcome, CallOutcome]:
    return (yield function)


async def run_in_thread(function: Callable[[], Any]) -> CallOutcome:
    """Call `function` on a tool thread. Cancelling the caller interrupts it.

    Without a running event loop, the caller must be driven by an `InlineRunner`.

    Returns:
        `(result, None)`, or `(None, exception)` if it raised one.
    """
    if (loop := asyncio._get_running_loop()) is None:
        return await _yield_to_inline_runner(function)
    future: asyncio.Future[CallOutcome] = loop.create_future()

    def deliver(outcome: CallOutcome) -> None:
        with contextlib.suppress(RuntimeError):  # The caller's loop has closed.
            loop.call_soon_threadsafe(lambda: None if future.done() else future.set_result(outcome))

    call = ThreadedCall(function, deliver)
    try:
        return await future
    except asyncio.CancelledError:
        call.abandon()
        raise


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_threads.clear)
