"""Runs a step's work under its role's timeout, and cancels it on request.

Inline work runs on the calling thread. All other work runs on the process's shared event loop, while the
calling thread waits for it.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future

from neuron_core.io_loop import get_io_loop
from neuron_core.tools.inline_runner import InlineRunner
from synapse_workers.runtime.attempt import StepAttempt
from synapse_workers.runtime.quarantine import StepQuarantine
from synapse_workers.runtime.version_resolver import VersionResolver
from synapse_workers.step_control import StepFailedError, SuspendStep, WaitRequest, WorkResult

_REQUEUE_WAIT = WaitRequest(cause="interruption")


class StepScope(contextlib.ExitStack):
    """The resources that a step holds until its result is stored, such as its quarantine slot.

    Attributes:
        work_seconds: The time that the role's work took on other threads.
    """

    work_seconds = 0.0


class AttemptRunner:
    """Runs the attempts of all of a worker's threads. A step is identified by its lease token."""

    def __init__(self, version_resolver: VersionResolver) -> None:
        self._version_resolver = version_resolver
        self._futures: dict[str, Future[WorkResult] | InlineRunner[WorkResult]] = {}
        self._quarantine = StepQuarantine()
        self._scopes: dict[str, StepScope] = {}
        self._is_stopping = False

    def run_attempt(self, attempt: StepAttempt) -> WorkResult:
        """Run the work of `attempt` and return its result. The caller must be inside `open_scope`.

        Raises:
            StepFailedError: If the work fails or times out, or no worker is authorized to run it.
            SuspendStep: If the work waits or is cancelled, or if the step must run elsewhere or later.
        """
        handler, token = attempt.handler, attempt.lease.token
        self._version_resolver.authorize_step(attempt.lease.claim, handler)
        self._scopes[token].enter_context(self._quarantine.admit_step(attempt.lease))
        if self._is_stopping:
            raise SuspendStep(_REQUEUE_WAIT)
        timeout_seconds, is_inline, work = handler.role.timeout, handler.is_inline, attempt.run_work()
        future = InlineRunner(work) if is_inline else asyncio.run_coroutine_threadsafe(work, get_io_loop())
        self._futures[token], started_at = future, time.monotonic()
        try:
            if self._is_stopping:  # `requeue_all_steps` ran before this future was registered.
                future.cancel()
            return future.result(
                timeout_seconds if is_inline else timeout_seconds + handler.timeout_grace_seconds
            )
        except TimeoutError:
            raise StepFailedError(
                f"it timed out: its time limit is {timeout_seconds:g} s.", is_retryable=True
            ) from None
        except CancelledError:
            # If the cause is a lost lease and not a shutdown, the ledger rejects the suspension.
            raise SuspendStep(_REQUEUE_WAIT) from None
        finally:
            future.cancel()
            del self._futures[token]
            work_seconds = (
                future.function_seconds if isinstance(future, InlineRunner) else time.monotonic() - started_at
            )
            self._scopes[token].work_seconds += work_seconds

    @contextlib.contextmanager
    def open_scope(self, token: str) -> Iterator[StepScope]:
        """Enclose the step with the lease `token` and its commit, so that a quarantine covers both."""
        try:
            with self._scopes.setdefault(token, StepScope()) as scope:
                yield scope
        finally:
            del self._scopes[token]

    def interrupt_step(self, token: str) -> None:
        """Cancel the work of the step with the lease `token`, if it is running."""
        if future := self._futures.get(token):
            future.cancel()

    def requeue_all_steps(self) -> None:
        """Cancel all running work and start no more, so that each step returns to its queue."""
        self._is_stopping = True
        self._quarantine.close()
        for token in list(self._futures):
            self.interrupt_step(token)
