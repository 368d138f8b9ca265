"""Writes a snapshot of Redis, and of the client's view of it, with runs in every state and no worker.

Run it from the root of a release's checkout, with that release's Python and its own test fleet:

    PYTHONPATH=. python PATH/TO/write_format.py PATH/TO/formats/NUMBER.json
    PYTHONPATH=. python PATH/TO/write_format.py PATH/TO/formats/waits/NUMBER.json

The second snapshot covers what format 2 added: signals, timers, children, limits, pauses, memory and users.
"""

import json
import os
import re
import shutil
import signal
import socket
import sys
import tempfile
import threading
from pathlib import Path

from synapse_workers import load_workflow
from tests.support.fleet import Fleet, RedisServer, wait_until
from tests.support.scripted_model import ScriptedModel
from tests.support.solver_replies import XY_PROBLEM, XY_PROGRAM
from tests.support.stored_formats import (
    EDGE_CASE_VALUES,
    LARGE_TEXT,
    PROJECT_DIRECTORY,
    WAITS_PROJECT_DIRECTORY,
    make_model_reply,
)


def make_hanging_script():
    """Return a model script that never answers one agent's second turn or a solve's second derivation."""
    first_derivation_lock = threading.Lock()

    def reply_or_hang(body):
        model_reply = make_model_reply(body)
        if "order-halfway cost" in json.dumps(body) or (
            model_reply == XY_PROGRAM and not first_derivation_lock.acquire(False)
        ):
            threading.Event().wait()
        return model_reply

    return reply_or_hang


def create_runs_in_every_state(fleet, model):
    """Bring one run into each state, kill the worker, and return the run ids by name."""
    client, runs, checks = fleet.client, {}, {}
    worker = fleet.start_worker(*fleet.directory.glob("*.toml"), BEFORE_UPGRADE="1", **model.env)

    def start_run(name, workflow, payload, is_in_expected_state, **options):
        source = fleet.directory / f"{workflow}.toml" if isinstance(workflow, str) else workflow
        runs[name] = client.submit(source, payload or {"name": name}, **options)
        checks[name] = lambda: is_in_expected_state(client.get(runs[name]))
        wait_until(checks[name])

    def has_status(expected_status):
        return lambda run: run.status == expected_status

    def is_waiting_for(reason_fragment):
        return lambda run: any(reason_fragment in (step.waiting_for or "") for step in run.steps)

    def has_effect(effect):
        return lambda _: effect in fleet.read_lines("effects")

    def has_event(event):
        return lambda run: any(
            stored_event.type == event for stored_event in client.events(run.run_id, follow=False)
        )

    def has_one_item_left(run):
        items = [item.status for step in run.steps for item in step.items]
        return items == ["completed", "running", "completed"]

    def has_one_source_left(run):
        return sorted(step.status for step in run.steps) == ["completed", "waiting"]

    start_run(
        "completed",
        "plain",
        {"name": "completed", **EDGE_CASE_VALUES},
        has_status("completed"),
        idempotency_key="once",
    )
    start_run("failed", "plain", {"name": "failed", "fails": True}, has_status("failed"))
    start_run("cancelled", "approved", None, has_status("waiting"))
    client.cancel(runs["cancelled"])
    del checks["cancelled"]
    start_run("role_approval", "approved", None, has_status("waiting"))
    start_run("role_denial", "approved", None, has_status("waiting"))
    start_run("tool_approval", "agent", {"order": "order-asks"}, has_status("waiting"))
    start_run("window", "window", None, has_one_source_left)
    start_run("leased", "plain", {"name": "leased", "hangs": True}, has_effect("work leased"))
    start_run("unsafe_tool", "unsafe", None, has_effect("wire unsafe_tool"))
    start_run("fan_out", "fan", {"words": ["one", "three", "eleven"]}, has_one_item_left)
    start_run("cycle", "cycle", {"round": 0}, has_effect("draft 2"))
    start_run("solve", "solve", {"problem": XY_PROBLEM}, has_event("model_replied"))
    start_run("state_kept", "counter", {"user": "ann"}, has_status("completed"))
    start_run("state_holder", "counter", {"user": "ann", "hangs": True}, has_effect("count ann 2"))
    start_run("agent", "agent", {"order": "order-halfway"}, lambda _: "halfway cost" in str(model.requests))
    # These waits end within seconds, so they come last.
    start_run("slot_waiter", "agent", {"order": "order-next"}, is_waiting_for("a turn at"))
    start_run("state_waiter", "counter", {"user": "ann"}, is_waiting_for("the same state"))
    start_run("window_deadline", "brief_window", None, has_one_source_left)
    start_run("retry_delay", "patient", {"name": "retry_delay", "fails": True}, is_waiting_for("a retry"))
    os.killpg(worker.pid, signal.SIGKILL)
    worker.wait()

    start_run("queued", "plain", {"name": "queued", **EDGE_CASE_VALUES}, has_status("running"))
    # No worker's file has this version, so it must be read from Redis.
    earlier_toml = 'routes = ["work -> complete"]\nroles.work = { call = "roles:work", carry = ["name"] }'
    start_run(
        "earlier_version",
        load_workflow(fleet.write_file("earlier/plain.toml", earlier_toml)),
        None,
        has_status("running"),
    )
    client.join(fleet.directory / "plain.toml", "web-1", {"name": "joined"})
    assert not (advanced_runs := [name for name, check in checks.items() if not check()]), (
        f"The runs {advanced_runs} left their expected state. Run the script again."
    )
    return runs


def create_waiting_runs(fleet, model):
    """Bring one run into each kind of wait, kill the worker, and return the run ids by name."""
    client, run_ids = fleet.client, {}
    worker = fleet.start_worker(*fleet.directory.glob("*.toml"), **model.env)

    def submit_run(name, workflow, **fields):
        run_ids[name] = client.submit(fleet.directory / f"{workflow}.toml", {"name": name, **fields})
        return run_ids[name]

    def wait_for_suspension(run_id):
        wait_until(lambda: any(step.waiting_for for step in client.get(run_id).steps))

    client.users.add("approver", ["finance"])
    run_ids["chat"] = fleet.run_workflow(
        fleet.directory / "chat.toml", {"user": "ann", "message": "First turn."}
    ).run_id
    wait_for_suspension(submit_run("corrected", "payout", amount=900))
    client.approve(run_ids["corrected"], by="approver", comment="Misread", data={"amount": 800})
    client.wait(run_ids["corrected"])
    wait_for_suspension(submit_run("assigned", "payout", amount=500))
    submit_run("parent", "parent", amounts=[5, 700])
    wait_until(
        lambda: "pay parent 5" in fleet.read_lines("effects") and client.count("waiting", ["payout"]) == 2
    )
    wait_for_suspension(submit_run("signal", "settle", amount=1, note=LARGE_TEXT))
    client.signal("settle", "sent", "signal", {"by": "wire"}, idempotency_key="sent-once")
    client.signal("settle", "sent", "early", {"by": "post"})
    client.pause("paused")
    submit_run("paused", "paused", amount=2)
    # These waits end within seconds, so they come last.
    client.wait(submit_run("under_limit", "limited", amount=3))
    submit_run("over_limit", "limited", amount=4)
    wait_for_suspension(submit_run("timer", "timer", amount=6))
    os.killpg(worker.pid, signal.SIGKILL)
    worker.wait()
    return run_ids


def dump_redis(redis):
    """Yield each key in `redis` with its type, value and expiry time."""
    readers = {
        "string": redis.get,
        "hash": lambda key: dict(sorted(redis.hgetall(key).items())),
        "list": lambda key: redis.lrange(key, 0, -1),
        "set": lambda key: sorted(redis.smembers(key)),
        "zset": lambda key: {
            member: int(score) for member, score in redis.zrange(key, 0, -1, withscores=True)
        },
    }
    for key in sorted(redis.keys()):
        if (key_type := redis.type(key)) != "none" and (value := readers[key_type](key)):
            expires = redis.pexpiretime(key)
            yield key, {"type": key_type, "value": value, "expires": expires if expires > 0 else None}


def write_snapshot(output_path):
    """Write a snapshot to `output_path`. A path in waits/ selects the second set of runs."""
    if output_path.parent.name == "waits":
        project, create_runs, script = WAITS_PROJECT_DIRECTORY, create_waiting_runs, lambda _: "First reply."
    else:
        project, create_runs, script = PROJECT_DIRECTORY, create_runs_in_every_state, make_hanging_script()
    with tempfile.TemporaryDirectory() as name, ScriptedModel(script) as model:
        directory = shutil.copytree(project, Path(name), dirs_exist_ok=True)
        fleet = Fleet(directory, RedisServer(directory))
        try:
            runs = {
                name: {
                    "run": fleet.client.get(run_id).model_dump(),
                    "events": [event.model_dump() for event in fleet.client.events(run_id, follow=False)],
                }
                for name, run_id in create_runs(fleet, model).items()
            }
            redis = fleet.server.client
            text = json.dumps(
                {"written": redis.time()[0], "runs": runs, "redis": dict(dump_redis(redis))}, indent=1
            )
        finally:
            fleet.stop()
    text = re.sub(rf"\b{re.escape(socket.gethostname())}\b", "host", text)
    text = text.replace(str(directory), "/project")
    assert sys.prefix not in text
    output_path.write_text(text + "\n")


if __name__ == "__main__":
    write_snapshot(Path(sys.argv[1]))
