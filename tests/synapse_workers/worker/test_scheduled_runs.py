"""Tests of schedule ticks through outages of beat and of the workers, on a virtual clock."""

import json

import pytest

from synapse_workers import Workflow
from synapse_workers.ledger import maintenance
from synapse_workers.ledger.fleet_status import read_status
from synapse_workers.ledger.in_process import InProcessServer, InProcessStore
from synapse_workers.settings import Settings
from synapse_workers.worker.beat import send_due_tick
from synapse_workers.worker.scheduled_runs import handle_tick_message
from tests.support.ledger_driver import PASSTHROUGH_ROLE

DAY_SECONDS = 86400
START_TIME = 20_000 * DAY_SECONDS + 60


class ScheduleDriver:
    """Acts as beat and as a worker for one workflow. Beat has run once, a minute after midnight."""

    def __init__(self, schedule):
        self.workflow = Workflow(
            name="job", routes=["a -> complete"], roles={"a": PASSTHROUGH_ROLE}, schedule=schedule
        )
        self.store = InProcessStore(InProcessServer(START_TIME))
        self.run_beat()

    def run_beat(self, after_seconds=0):
        self.advance_clock(after_seconds)
        send_due_tick(self.store, self.workflow, self.workflow.schedule, hosts_only=False)

    def advance_clock(self, seconds):
        self.store.server.advance_clock_to(self.store.server.now + seconds)

    def run_worker(self, **settings):
        while message := self.store.redis.rpop("job._tick"):
            message_id = json.loads(message)["headers"]["id"]
            handle_tick_message(self.store, Settings(**settings), self.workflow, message_id)

    def count_runs_and_missed_ticks(self):
        status = read_status(self.store)
        return status.runs["running"], sum(missed.count for missed in status.missed_ticks.values())


@pytest.mark.parametrize("schedule", ["@daily", "1d"])
def test_tick_waits_for_worker(schedule):
    driver = ScheduleDriver(schedule)
    driver.run_beat(DAY_SECONDS)
    driver.advance_clock(3600)
    driver.run_worker()
    driver.run_beat()
    driver.run_worker()
    assert driver.count_runs_and_missed_ticks() == (1, 0)


@pytest.mark.parametrize(
    ("schedule", "outage_days", "expected"),
    [("@daily", 3, (3, 0)), ("@daily", 45, (10, 35)), ("* * * * *", 8, (10, 8 * 1440 - 10))],
)
def test_each_tick_of_outage_runs_late_or_is_missed(schedule, outage_days, expected):
    driver = ScheduleDriver(schedule)
    driver.advance_clock(outage_days * DAY_SECONDS)
    for _ in range(3):
        driver.run_beat()
        driver.run_worker()
    assert driver.count_runs_and_missed_ticks() == expected


def test_tick_starts_one_run_after_lost_message_and_worker_crash(monkeypatch):
    driver = ScheduleDriver("@daily")
    driver.run_beat(DAY_SECONDS)
    assert driver.store.redis.delete("job._tick")
    driver.run_beat(1)
    with monkeypatch.context() as patch:
        patch.setattr(maintenance, "advance_schedule", lambda *_, **__: False)
        driver.run_worker()
    driver.run_beat(1)
    driver.run_worker()
    assert driver.count_runs_and_missed_ticks() == (1, 0)


def test_tick_is_postponed_while_backlog_is_full():
    driver = ScheduleDriver("@daily")
    driver.run_beat(2 * DAY_SECONDS)
    driver.run_worker(max_backlog=1)
    assert driver.count_runs_and_missed_ticks() == (1, 0)
    driver.run_beat(1)
    driver.run_worker()
    assert driver.count_runs_and_missed_ticks() == (2, 0)


def test_rejected_interval_tick_is_recorded_with_reason():
    driver = ScheduleDriver("15s")
    for _ in range(2):
        driver.run_worker(max_backlog=1)
        driver.run_beat(15)
    assert driver.count_runs_and_missed_ticks() == (1, 1)
    assert "backlog" in read_status(driver.store).missed_ticks["job"].reason
