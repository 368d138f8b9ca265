"""Tests that each release's Redis contents are read unchanged, and that its open runs finish.

write_format.py creates the snapshots in formats/. They must never be regenerated.
"""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.support.fleet import wait_until
from tests.support.scripted_model import ScriptedModel
from tests.support.stored_formats import (
    EDGE_CASE_VALUES,
    LARGE_TEXT,
    PROJECT_DIRECTORY,
    WAITS_PROJECT_DIRECTORY,
    make_model_reply,
)

FORMAT_SNAPSHOTS = sorted(Path(__file__).with_name("formats").glob("*.json"))
WAITS_SNAPSHOTS = sorted(Path(__file__).with_name("formats").glob("waits/*.json"))
# Seconds since the epoch, with three more digits for milliseconds or six for microseconds.
TIMESTAMP_PATTERN = re.compile(r"(?<![\w.])(\d{10})(\d{3}|\d{6}|)(?!\w)")
DAY_SECONDS = 86400


def restore_snapshot(path, redis):
    """Load the snapshot at `path` into `redis` with its timestamps shifted to now, and return its runs."""
    text = path.read_text()
    written_at = json.loads(text)["written"]
    shift_seconds = redis.time()[0] - written_at

    def shift_timestamp(match):
        return (
            f"{int(match[1]) + shift_seconds}{match[2]}"
            if -DAY_SECONDS < int(match[1]) - written_at < 366 * DAY_SECONDS
            else match[0]
        )

    snapshot = json.loads(TIMESTAMP_PATTERN.sub(shift_timestamp, text))
    writers = {
        "string": redis.set,
        "hash": lambda key, value: redis.hset(key, mapping=value),
        "list": lambda key, value: redis.rpush(key, *value),
        "set": lambda key, value: redis.sadd(key, *value),
        "zset": redis.zadd,
    }
    for key, entry in snapshot["redis"].items():
        writers[entry["type"]](key, entry["value"])
        if entry["expires"]:
            redis.pexpireat(key, entry["expires"])
    return snapshot["runs"]


def select_released_fields(current, released):
    """Return the run, step or event `current` with only the fields that `released` has."""
    released_fields = {name: current[name] for name in released}
    for name in {"steps", "items"} & set(released_fields):
        released_fields[name] = [
            select_released_fields(*pair) for pair in zip(released_fields[name], released[name], strict=True)
        ]
    return released_fields


@pytest.fixture(params=FORMAT_SNAPSHOTS, ids=lambda path: path.stem)
def stored_runs(request, fleet):
    shutil.copytree(PROJECT_DIRECTORY, fleet.directory, dirs_exist_ok=True)
    return restore_snapshot(request.param, fleet.server.client)


def test_stored_runs_and_events_are_read_unchanged(fleet, stored_runs):
    for name, stored_run in stored_runs.items():
        run = fleet.client.get(stored_run["run"]["run_id"])
        assert select_released_fields(run.model_dump(), stored_run["run"]) == stored_run["run"], name
        events = zip(fleet.client.events(run.run_id, follow=False), stored_run["events"], strict=True)
        assert [
            select_released_fields(current_event.model_dump(), event) for current_event, event in events
        ] == stored_run["events"], name


def test_stored_runs_and_hosts_are_listed_unchanged(fleet, stored_runs):
    newest_first = [stored_run["run"] for stored_run in reversed(stored_runs.values())]
    for status in (None, "running", "waiting", "completed", "failed", "cancelled"):
        listed_run_ids = [run.run_id for run in fleet.client.runs(status, limit=100)]
        assert listed_run_ids == [run["run_id"] for run in newest_first if status in (None, run["status"])]
    assert fleet.client.hosts(fleet.directory / "plain.toml") == {"web-1": {"name": "joined"}}


def test_filters_find_the_runs_that_were_stored_without_indexes(fleet, stored_runs):
    client, runs = fleet.client, [stored_run["run"] for stored_run in reversed(stored_runs.values())]
    keyed_run_id = stored_runs["completed"]["run"]["run_id"]

    def find_run_ids(**filters):
        return [run.run_id for run in client.runs(limit=100, **filters)]

    def list_outcomes(run):
        return {part["outcome"] for step in run["steps"] for part in (step, *step["items"])} - {None}

    assert (
        find_run_ids(idempotency_key="once")
        == find_run_ids(id_prefix=keyed_run_id[:9])
        == find_run_ids(search="once")
        == [keyed_run_id]
    )
    for name in {run["workflow"] for run in runs}:
        assert find_run_ids(workflow=name) == [run["run_id"] for run in runs if run["workflow"] == name]
    for outcome in set().union(*map(list_outcomes, runs)):
        assert find_run_ids(outcome=outcome) == [
            run["run_id"] for run in runs if outcome in list_outcomes(run)
        ]
    assert len(list(client.export(since="1h"))) == len(runs)


def make_work_output(name, **extra_fields):
    return {"done": {"name": name, **extra_fields, "prepared": True}}


def make_refund_output(order):
    return {"text": f"{order} cost 40; {order} is refunded"}


# Each run's expected output, and its side effects after the upgrade.
EXPECTED_RESULTS = {
    "completed": (make_work_output("completed", **EDGE_CASE_VALUES), []),
    "failed": (make_work_output("failed", fails=True), ["work failed"]),
    "queued": (make_work_output("queued", **EDGE_CASE_VALUES), ["prepare queued", "work queued"]),
    "earlier_version": (
        {"name": "earlier_version", "done": {"name": "earlier_version"}},
        ["work earlier_version"],
    ),
    "leased": (make_work_output("leased", hangs=True), ["work leased"]),
    "retry_delay": (make_work_output("retry_delay", fails=True), ["work retry_delay"]),
    "role_approval": (make_work_output("role_approval"), ["work role_approval"]),
    "role_denial": ({"name": "role_denial", "prepared": True}, []),
    "tool_approval": (make_refund_output("order-asks"), ["refund order-asks"]),
    "unsafe_tool": ({"wired": "unsafe_tool"}, ["wire unsafe_tool"]),
    "agent": (make_refund_output("order-halfway"), ["refund order-halfway"]),
    "slot_waiter": (make_refund_output("order-next"), ["lookup order-next", "refund order-next"]),
    "cycle": ({"round": 3}, ["draft 2", "draft 3"]),
    "fan_out": (
        {"words": ["one", "three", "eleven"], "results": [{"letters": 3}, {"letters": 5}, {"letters": 6}]},
        ["measure three"],
    ),
    "window": (
        {"prepare": make_work_output("window")["done"], "work": {"done": {"name": "window"}}},
        ["work window"],
    ),
    "window_deadline": ({"prepare": make_work_output("window_deadline")["done"], "missing": ["work"]}, []),
}


def test_open_runs_finish_without_repeating_completed_work(fleet, stored_runs):
    client, run_ids = (
        fleet.client,
        {name: stored_run["run"]["run_id"] for name, stored_run in stored_runs.items()},
    )
    with ScriptedModel(make_model_reply) as model:
        fleet.start_worker(*fleet.directory.glob("*.toml"), **model.env)
        client.retry(run_ids["failed"])
        client.deny(run_ids["role_denial"])
        for name in ("role_approval", "tool_approval", "window"):
            client.approve(run_ids[name])
        wait_until(lambda: client.get(run_ids["unsafe_tool"]).status != "running")
        assert "wire unsafe_tool" not in fleet.read_lines("effects"), "it was repeated without asking"
        client.approve(run_ids["unsafe_tool"])
        runs = {name: client.wait(run_id, timeout=60) for name, run_id in run_ids.items()}

    assert {name: (run.status, run.error) for name, run in runs.items() if run.status != "completed"} == {
        "cancelled": ("cancelled", stored_runs["cancelled"]["run"]["error"])
    }
    assert {name: runs[name].output for name in EXPECTED_RESULTS} == {
        name: expected_result[0] for name, expected_result in EXPECTED_RESULTS.items()
    }
    assert (runs["solve"].output["verified"], runs["solve"].output["values"]) == (True, {"x": 7, "y": 3})
    expected = [effect for _, effects in EXPECTED_RESULTS.values() for effect in effects]
    assert sorted(fleet.read_lines("effects")) == sorted([*expected, "count ann 2", "count ann 3"])

    # Either run may acquire the state key first, once the killed worker's lock has expired.
    assert {runs[name].output["seen"] for name in ("state_holder", "state_waiter")} == {2, 3}
    assert fleet.run_workflow(fleet.directory / "counter.toml", {"user": "ann"}).output == {"seen": 4}

    duplicate_run_id = client.submit(
        fleet.directory / "plain.toml", {"name": "again"}, idempotency_key="once"
    )
    assert duplicate_run_id == run_ids["completed"]

    for name, stored_run in stored_runs.items():
        events = list(client.events(run_ids[name], follow=False))
        event_pairs = zip(events, stored_run["events"], strict=False)
        assert [
            select_released_fields(current_event.model_dump(), event) for current_event, event in event_pairs
        ] == stored_run["events"], name
        assert events[-1].type == f"run_{runs[name].status}"

    # Neither delay is cut short.
    failure = next(
        event for event in stored_runs["retry_delay"]["events"] if event["type"] == "attempt_failed"
    )
    assert runs["retry_delay"].ended >= failure["time"] + 3.99
    assert runs["window_deadline"].ended >= runs["window_deadline"].created + 3.99


@pytest.mark.parametrize("snapshot", WAITS_SNAPSHOTS, ids=lambda path: path.stem)
def test_signals_children_limits_and_memory_survive_upgrade(fleet, snapshot):
    shutil.copytree(WAITS_PROJECT_DIRECTORY, fleet.directory, dirs_exist_ok=True)
    client, stored_runs = fleet.client, restore_snapshot(snapshot, fleet.server.client)
    run_ids = {name: entry["run"]["run_id"] for name, entry in stored_runs.items()}
    for name, entry in stored_runs.items():
        assert select_released_fields(client.get(run_ids[name]).model_dump(), entry["run"]) == entry["run"], (
            name
        )
        events = [event.model_dump() for event in client.events(run_ids[name], follow=False)]
        assert [select_released_fields(*pair) for pair in zip(events, entry["events"], strict=True)] == entry[
            "events"
        ]
    assert [run.run_id for run in client.runs(labels={"name": "assigned"})] == [run_ids["assigned"]]
    assert [(user.name, list(user.groups)) for user in client.users.list()] == [("approver", ["finance"])]

    with ScriptedModel(lambda _: "Second reply.") as model:
        fleet.start_worker(*fleet.directory.glob("*.toml"), **model.env)
        fleet.run_workflow(fleet.directory / "chat.toml", {"user": "ann", "message": "Second turn."})
    assert all(text in json.dumps(model.requests) for text in ("First turn.", "First reply."))

    for run in client.runs("waiting", workflow="payout"):
        client.approve(run.run_id, by="approver")
    client.signal("settle", "settled", "signal", {"day": 1})
    run_ids["early"] = client.submit(fleet.directory / "settle.toml", {"name": "early", "amount": 7})
    client.signal("settle", "settled", "early", {"day": 2})
    assert client.get(run_ids["paused"]).status == "running"
    client.resume("paused")
    runs = {name: client.wait(run_id, timeout=60) for name, run_id in run_ids.items()}

    assert {run.status for run in runs.values()} == {"completed"}
    assert runs["parent"].output["results"] == [{"paid": 5}, {"paid": 700}]
    assert (runs["signal"].output["sent"], runs["signal"].output["note"]) == ({"by": "wire"}, LARGE_TEXT)
    assert runs["early"].output["sent"] == {"by": "post"}
    assert runs["timer"].ended >= runs["timer"].created + 4.99
    payments = ["assigned 500", "early 7", "over_limit 4", "parent 700", "paused 2", "signal 1", "timer 6"]
    assert sorted(fleet.read_lines("effects")) == [f"pay {payment}" for payment in payments]
