"""Runs a coroutine on the calling thread without an event loop, if it awaits only `run_in_thread`.

For a short step, switching to the event loop's thread and back takes longer than the step itself. When no
loop is running, `run_in_thread` yields its function to the runner, which runs it on a tool thread and sends
the outcome back into the coroutine.
"""

import asyncio
import contextvars
import inspect
import queue
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import CancelledError
from typing import Any

from neuron_core.io_loop import get_io_loop
from neuron_core.tools.threads import CallOutcome, ThreadedCall


class InlineRunner[T]:
    """Has the interface of the future from `run_coroutine_threadsafe`, but runs `coroutine` inside `result`.

    Attributes:
        function_seconds: The total time that the awaited functions took.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._coroutine = coroutine
        self._outcomes: queue.SimpleQueue[CallOutcome | None] = queue.SimpleQueue()
        self.function_seconds = 0.0

    def result(self, timeout: float) -> T:
        """Run the coroutine for at most `timeout` seconds, and return its result.

        Raises:
            TimeoutError: The timeout expired while a function was running.
            concurrent.futures.CancelledError: `cancel` was called.
            RuntimeError: The coroutine awaited something that needs an event loop.
        """
        return contextvars.Context().run(self._run_coroutine, time.monotonic() + timeout)

    def cancel(self) -> None:
        """Abandon the running function and make `result` raise `CancelledError`. It is thread-safe."""
        self._outcomes.put(None)

    def _run_coroutine(self, deadline: float) -> T:
        outcome = None
        try:
            while callable(function := self._coroutine.send(outcome)):
                call = ThreadedCall(function, self._outcomes.put)
                outcome, started_at = self._wait_for_outcome(call.abandon, deadline), time.monotonic()
                if inspect.isawaitable(outcome[0]):  # An async function behind a sync decorator.
                    future = asyncio.run_coroutine_threadsafe(
                        self._await_and_deliver(outcome[0]), get_io_loop()
                    )
                    outcome = self._wait_for_outcome(future.cancel, deadline)
                self.function_seconds += call.duration_seconds + time.monotonic() - started_at
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        finally:
            self._coroutine.close()
        raise RuntimeError(
            "The coroutine awaited something other than run_in_thread, which needs an event loop."
        )

    async def _await_and_deliver(self, awaitable: Awaitable[Any]) -> None:
        try:
            self._outcomes.put((await awaitable, None))
        except BaseException as error:
            self._outcomes.put((None, error))

    def _wait_for_outcome(self, abandon: Callable[[], object], deadline: float) -> CallOutcome:
        try:
            outcome = self._outcomes.get(timeout=max(deadline - time.monotonic(), 0))
        except queue.Empty:
            abandon()
            raise TimeoutError from None
        if outcome is None:
            abandon()
            raise CancelledError
        return outcome
