"""Isolates steps that keep losing their leases, to find the one that crashes its worker (a poison message).

When a worker crashes, all its steps are requeued together and could crash the next worker together. After two
lost leases a step is quarantined: it runs beside no other quarantined step. After four it runs alone in its
process, so that a crash can be attributed to it.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

from synapse_workers.ledger.lease import Lease
from synapse_workers.step_control import SuspendStep, WaitRequest

# The numbers of lost leases from which a step is quarantined, and from which it runs alone.
_QUARANTINE_THRESHOLD, _EXCLUSIVE_THRESHOLD = 2, 4


class StepQuarantine:
    """A readers-writer lock over one worker process: most steps share it, and an exclusive step does not."""

    def __init__(self) -> None:
        self._quarantine_lock, self._state_changed = threading.Lock(), threading.Condition()
        self._running_count = 0
        self._is_exclusive = self._is_closed = False

    def admit_step(self, lease: Lease) -> contextlib.AbstractContextManager[None]:
        """Return the context in which the step in `lease` may run.

        Entering it blocks while an exclusive step runs, or until this step can be exclusive. It raises
        `SuspendStep` if both this step and another in the process are quarantined.
        """
        return (
            self._run_shared()
            if lease.step.lost_lease_count < _QUARANTINE_THRESHOLD
            else self._run_quarantined(lease)
        )

    def close(self) -> None:
        """Release every blocked thread, because the worker is stopping."""
        with self._state_changed:
            self._is_closed = True
            self._state_changed.notify_all()

    @contextlib.contextmanager
    def _run_shared(self) -> Iterator[None]:
        with self._state_changed:
            self._state_changed.wait_for(lambda: self._is_closed or not self._is_exclusive)
            self._running_count += 1
        try:
            yield
        finally:
            with self._state_changed:
                self._running_count -= 1
                self._state_changed.notify_all()

    @contextlib.contextmanager
    def _run_quarantined(self, lease: Lease) -> Iterator[None]:
        if not self._quarantine_lock.acquire(blocking=False):
            raise SuspendStep(WaitRequest(0.5, "another quarantined step on its worker to finish"))
        try:
            if lease.step.lost_lease_count >= _EXCLUSIVE_THRESHOLD:
                with self._state_changed:
                    self._is_exclusive = True
                    self._state_changed.wait_for(lambda: self._is_closed or not self._running_count)
                lease.flush_events(is_isolated=not self._is_closed)
            time.sleep(0.3)  # Lets the other quarantined steps that were claimed with this one suspend.
            yield
        finally:
            with self._state_changed:
                self._is_exclusive = False
                self._state_changed.notify_all()
            self._quarantine_lock.release()
