"""Schedules a worker's steps on threads, with one bulkhead, called a lane, for each pool.

A lane has its own threads and its own broker connection, which polls only while the lane has a free slot.
Celery alone has one prefetch count for all queues. A worker would then reserve steps that an idle worker
could run, and solver jobs could fill the slots that LLM roles need.

A thread works in time slices. A slice begins with one message from Celery, and continues with the steps that
its commits prefetch. Fast steps are prefetched and committed in batches. If one of them stalls, a monitor
thread moves the rest of its batch to other threads.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from synapse_workers.ledger.commits import PrefetchedStep, PrefetchRequest
from synapse_workers.ledger.lease import Lease
from synapse_workers.ledger.messages import CONTROL_POOL
from synapse_workers.runtime.batch import MAX_BATCH_SIZE, FinishedStep, StepBatch, drain_deque
from synapse_workers.runtime.executor import StepExecutor

DEFAULT_SLOT_COUNTS = {"rules": 16, "llm": 64, "solver": os.cpu_count() or 1, CONTROL_POOL: 4}
# How long a thread may keep prefetching from the queues that it has just used, so that no other starves.
_TIME_SLICE_SECONDS = 0.25
# A queue is fast while most of its steps take less than this. Only the steps of fast queues are batched.
_FAST_STEP_SECONDS = 0.003
# A step that takes longer than this is assumed to be blocked, and must not delay any other step.
_STALL_SECONDS = 0.02


class DispatchContext(NamedTuple):
    """Accompanies a message through Celery: the slice that runs it, and its lease if it was prefetched."""

    time_slice: TimeSlice
    lease: Lease | None = None


class Lane:
    """The threads and slots of one pool.

    Args:
        pool: The pool's name, for naming threads.
        slot_count: The maximum number of steps that the lane may have claimed at once.
        executor: Runs and commits the steps.

    Attributes:
        is_closed: Set at shutdown, after which the lane takes no new steps.
        time_slices: The slices in progress.
        queues: The queues that the lane consumes. `celery_adapter.py` sets this and the next two.
        event_loop: Celery's event loop.
        dispatch_prefetched: Runs a prefetched step on the calling thread, given its message id and context.
    """

    def __init__(self, pool: str, slot_count: int, executor: StepExecutor) -> None:
        self.slot_count, self.executor = slot_count, executor
        self.is_closed = self._is_consumer_blocked = False
        self.time_slices: set[TimeSlice] = set()
        self._lock, self._monitor_needed = threading.Lock(), threading.Event()
        self._thread_pool = ThreadPoolExecutor(slot_count, thread_name_prefix=f"synapse-{pool}")
        # For each queue, an exponential moving average of the fraction of its steps that were fast.
        self._fast_fractions: dict[str, float] = {}
        self.queues: set[str] = set()
        self.event_loop: Any
        self.dispatch_prefetched: Callable[[str, DispatchContext], None]
        threading.Thread(target=self._monitor_stalls, name=f"synapse-{pool}-watch", daemon=True).start()

    @property
    def used_slot_count(self) -> int:
        """The number of slots that the slices in progress occupy."""
        return sum(time_slice.slot_count for time_slice in list(self.time_slices))

    def can_accept_message(self, *, is_polling: bool) -> bool:
        """Return whether the consumer may take a message. If not, a slice that ends wakes the consumer.

        Args:
            is_polling: The consumer has already requested a message, so CPU saturation does not block it.
        """
        # The flag is set first, because the slice that blocks the consumer may end during the check.
        self._is_consumer_blocked = True
        self._is_consumer_blocked = (
            self.is_closed
            or self.used_slot_count >= self.slot_count
            or (not is_polling and self._is_cpu_saturated)
        )
        return not self._is_consumer_blocked

    @property
    def _is_cpu_saturated(self) -> bool:
        """Whether one slice runs batches, or two run short steps. More would only contend for the GIL."""
        cutoff = time.monotonic() - _STALL_SECONDS
        active_slices = (
            time_slice for time_slice in list(self.time_slices) if time_slice.step_started_at > cutoff
        )
        return sum(1 + time_slice.is_fast for time_slice in active_slices) >= 2

    def is_fast_queue(self, queue: str) -> bool:
        """Return whether most of the recent steps of `queue` were fast enough to batch."""
        return self._fast_fractions.get(queue, 0) > 0.5

    def record_duration(self, queue: str, seconds: float) -> None:
        """Record that a step of `queue` took `seconds`, for `is_fast_queue`."""
        is_fast = seconds < _FAST_STEP_SECONDS
        self._fast_fractions[queue] = 0.8 * self._fast_fractions.get(queue, 0) + 0.2 * is_fast

    def reserve_slots(self, time_slice: TimeSlice, max_slots: int) -> int:
        """Give `time_slice` up to `max_slots` slots in total, and return how many it has.

        One slot stays free, for a message that the consumer may already have requested.
        """
        with self._lock:
            free_count = max(self.slot_count - self.used_slot_count - 1, 0)
            time_slice.slot_count = min(max_slots, time_slice.slot_count + free_count)
            return time_slice.slot_count

    def start_slice(self, time_slice: TimeSlice) -> None:
        """Run `time_slice` on one of the lane's threads."""
        self.time_slices.add(time_slice)
        if time_slice.step_started_at:
            self.arm_stall_monitor()
        self._thread_pool.submit(self._run_slice, time_slice)

    def arm_stall_monitor(self) -> None:
        """Wake the monitor thread, which sleeps while no step that is expected to be short is running."""
        if not self._monitor_needed.is_set():
            self._monitor_needed.set()

    def _run_slice(self, time_slice: TimeSlice) -> None:
        while True:
            try:
                if not time_slice.run_next():
                    break
            except Exception:
                logging.getLogger("synapse").exception(
                    "A message could not be handled. It will be sent again."
                )
        self.time_slices.discard(time_slice)
        if self._is_consumer_blocked:
            self._wake_consumer()

    def _monitor_stalls(self) -> None:
        while self._monitor_needed.wait():
            time.sleep(_STALL_SECONDS / 2)
            self._monitor_needed.clear()
            cutoff = time.monotonic() - _STALL_SECONDS
            for time_slice in list(self.time_slices):
                if time_slice.step_started_at > cutoff:
                    self.arm_stall_monitor()
                elif time_slice.step_started_at:
                    time_slice.redistribute_steps()
                    self._wake_consumer()

    def _wake_consumer(self) -> None:
        """Make the event loop iterate, so that it calls `can_accept_message` again."""
        self.event_loop.call_soon(lambda: None)


class TimeSlice(StepBatch):
    """One thread's sequence of work: a message from the consumer, then the steps that its commits prefetch.

    It occupies one of the lane's slots for each claimed step, so that each could get a thread at once.

    Args:
        lane: Its lane.
        queue: The queue of its first step.
        job: Runs the consumer's message. None if the slice takes over steps from another.

    Attributes:
        slot_count: The number of slots that it occupies.
        is_fast: Whether its current steps are from a fast queue.
        step_started_at: The monotonic time at which its current step started, if that is expected to be
            short. Otherwise 0, which exempts it from the stall monitor.
    """

    def __init__(self, lane: Lane, queue: str, job: Callable[[], None] | None = None) -> None:
        super().__init__(queue)
        self._lane, self._job, self._deadline = lane, job, time.monotonic() + _TIME_SLICE_SECONDS
        self.slot_count, self.is_fast = 1, lane.is_fast_queue(queue)
        self.step_started_at = time.monotonic() if self.is_fast else 0.0

    def run_next(self) -> bool:
        """Run the job, the next pending step or a commit. Return False once nothing is left to do."""
        if job := self._job:
            self._job = None
            job()
            return True
        try:
            message_id, lease = self.pending.popleft()
        except IndexError:
            return bool(self._lane.executor.commit_batch(self))
        self.step_started_at = time.monotonic()
        self._lane.arm_stall_monitor()
        try:
            self._lane.dispatch_prefetched(message_id, DispatchContext(self, lease))
        except BaseException:
            self._lane.executor.abandon_lease(lease)
            raise
        return True

    def plan_next_claim(self, finished: Sequence[FinishedStep]) -> PrefetchRequest | None:
        lane = self._lane
        for step in finished:
            lane.record_duration(step.lease.step.queue, step.busy_seconds)
        if self.pending or lane.is_closed or time.monotonic() > self._deadline:
            return None
        queues = [queue for queue in self.list_next_queues(finished, MAX_BATCH_SIZE) if queue in lane.queues]
        if queues and all(map(lane.is_fast_queue, set(queues))):
            return PrefetchRequest(queues, lane.reserve_slots(self, MAX_BATCH_SIZE))
        # Slow steps are left to whichever worker is free, and fast queues must not get ahead of them.
        return PrefetchRequest(list(dict.fromkeys(queues)), 1)

    def add_claimed(self, claimed: Sequence[PrefetchedStep]) -> None:
        if claimed:
            self.is_fast = self._lane.is_fast_queue(claimed[0].lease.step.queue)
        # A step that has lost a lease may have crashed its worker, so it gets a thread of its own.
        super().add_claimed([step for step in claimed if not step.lease.step.lost_lease_count])
        self.slot_count = max(len(self.pending), 1)
        self._move_to_new_slices([step for step in claimed if step.lease.step.lost_lease_count], [])

    def redistribute_steps(self) -> None:
        """Move the pending and finished steps to other threads. The monitor calls this during a stall."""
        self.step_started_at = 0
        self._move_to_new_slices(drain_deque(self.pending), drain_deque(self.finished))
        self.slot_count = 1

    def _move_to_new_slices(
        self, pending: Sequence[PrefetchedStep], finished: Sequence[FinishedStep]
    ) -> None:
        for step in pending:
            time_slice = TimeSlice(self._lane, step.lease.step.queue)
            time_slice.pending.append(step)
            self._lane.start_slice(time_slice)
        if finished:
            time_slice = TimeSlice(self._lane, finished[0].lease.step.queue)
            time_slice.finished += finished
            self._lane.start_slice(time_slice)
