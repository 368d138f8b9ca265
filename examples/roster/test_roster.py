"""Tests the roster workflow. Run with `pytest`. It needs the minizinc program."""

import json
from pathlib import Path

from synapse_workers.testing import TestClient

WORKFLOW = Path(__file__).with_name("roster.toml")
WEEK = json.loads(WORKFLOW.with_name("week.json").read_text())


def run_workflow(**changes):
    with TestClient() as client:
        return client.get(client.submit(WORKFLOW, {**WEEK, **changes}))


def test_every_shift_is_filled_and_days_off_are_kept():
    roster = run_workflow().output["roster"]
    assert [(len(day["early"]), len(day["late"])) for day in roster.values()] == [(2, 1)] * 7
    for person in WEEK["staff"]:
        for day in person["days_off"]:
            assert person["name"] not in roster[day]["early"] + roster[day]["late"]


def test_understaffed_week_gets_reason_and_no_roster():
    output = run_workflow(staff=WEEK["staff"][:2]).output
    assert output["roster"] is None
    assert "No roster meets these needs" in output["reason"]


def test_unknown_day_off_is_named_in_error():
    run = run_workflow(staff=[{"name": "Ada", "max_shifts": 5, "days_off": ["Caturday"]}])
    assert run.status == "failed"
    assert 'Ada is off on "Caturday"' in run.error
