"""Tests that a lane wakes the Celery consumer, which sleeps after the lane has declined a message."""

import threading
from types import SimpleNamespace

import pytest

from synapse_workers.worker.lanes import Lane, TimeSlice
from tests.support.fleet import wait_until


@pytest.mark.parametrize("slot_count", [1, 16], ids=["full", "cpu saturated"])
@pytest.mark.parametrize(
    "saturation_expires", [False, True], ids=["saturated throughout", "saturated briefly"]
)
def test_ending_slice_wakes_blocked_consumer(monkeypatch, slot_count, saturation_expires):
    # This disables the stall monitor, which could otherwise wake the consumer itself.
    monkeypatch.setattr("synapse_workers.worker.lanes._STALL_SECONDS", 600)
    lane, wakeups, job_released = (
        Lane("rules", slot_count, SimpleNamespace(commit_batch=lambda _: [])),
        [],
        threading.Event(),
    )
    lane.event_loop = SimpleNamespace(call_soon=wakeups.append)
    for _ in range(10):
        lane.record_duration("flow.short", 0)
    lane.start_slice(time_slice := TimeSlice(lane, "flow.short", job_released.wait))
    try:
        assert not lane.can_accept_message(is_polling=False)
        assert lane.can_accept_message(is_polling=True) == (slot_count > 1)
        assert not lane.can_accept_message(is_polling=False)
        if saturation_expires:
            time_slice.step_started_at -= 601
    finally:
        job_released.set()
    wait_until(lambda: wakeups)
    assert lane.can_accept_message(is_polling=False)
