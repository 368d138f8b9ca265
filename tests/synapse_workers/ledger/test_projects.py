"""Tests that embedded projects whose workflows have the same name share nothing."""

import json
import shutil

import pytest

from neuron_core import UsageError
from synapse_workers import Client
from tests.support.fleet import wait_until
from tests.support.programs import requires_program

pytestmark = requires_program("redis-server")

WORKFLOW_TOML = """
routes = ["note -> settle", "settle -> complete"]
roles.note = { call = "project_notes:add_note", state = "'all'", limit = { concurrency = 1 } }
roles.settle.wait = { signals = ["paid"], key = "'order'" }
"""
ROLES_SOURCE = """
from synapse_workers import role_state

def add_note(payload):
    role_state().setdefault("notes", []).append(payload.get("note"))
    return {"notes": role_state()["notes"]}
"""


@pytest.fixture
def client(embedded, monkeypatch):
    monkeypatch.setenv("SYNAPSE_HOME", embedded.env["SYNAPSE_HOME"])
    with Client() as client:
        yield client


@pytest.fixture
def paths(embedded):
    for name in "abc":
        embedded.write_file(f"{name}/project_notes.py", ROLES_SOURCE)
        embedded.write_file(f"{name}/flow.toml", WORKFLOW_TOML)
    return {name: embedded.directory / name / "flow.toml" for name in "abc"}


def complete_run(client, path, note, **options):
    run_id = client.submit(path, {"note": note}, **options)
    client.signal(path, "paid", "order")
    return client.wait(run_id, timeout=60).output["notes"]


def test_state_keys_signals_and_pauses_are_separate(client, paths):
    client.pause(paths["a"])
    client.signal(paths["a"], "paid", "order", {"by": "a"}, idempotency_key="k")
    first_id = client.submit(paths["a"], {"note": "a"}, idempotency_key="k")
    client.start_worker(paths["a"])
    client.start_worker(paths["b"])
    assert complete_run(client, paths["b"], "b", idempotency_key="k") == ["b"]
    assert client.status(paths["b"]).paused == client.status(paths["b"]).signals == []
    assert client.resume(paths["b"]) == []
    assert [pause.name for pause in client.resume(paths["a"])] == ["flow"]
    assert client.wait(first_id, timeout=60).output == {"notes": ["a"], "paid": {"by": "a"}}


def test_name_selects_the_project_of_the_working_directory(client, paths, embedded, monkeypatch):
    client.submit(paths["a"])
    monkeypatch.chdir(paths["b"].parent)
    client.pause("flow")
    assert [len(client.status(paths[name]).paused) for name in "ab"] == [0, 1]
    monkeypatch.chdir(embedded.directory)
    with pytest.raises(UsageError, match="Several projects"):
        client.resume("flow")


def test_each_project_has_its_own_schedule(client, paths):
    for name in "ab":
        schedule = f'schedule = {{ every = "1h", input = {{ note = "{name}" }} }}'
        paths[name].write_text(schedule + WORKFLOW_TOML)
        client.start_worker(paths[name], beat=True)
    wait_until(lambda: [run.steps[0].output for run in client.runs() if run.steps].count({"notes": ["b"]}))
    assert sorted(run.input["note"] for run in client.runs()) == ["a", "b"]


def test_moved_project_keeps_its_keys(client, paths, caplog):
    run_id = client.submit(paths["a"], idempotency_key="k")
    shutil.rmtree(paths["a"].parent)
    assert client.submit(paths["b"], idempotency_key="k") == run_id
    assert f"identical workflow in {paths['a'].parent}, which no longer exists" in caplog.text


def test_projects_keep_their_data_from_an_earlier_format(client, paths):
    """The test stores runs of a and b under the same unscoped keys, as format 2 did."""
    client.start_worker(paths["a"])
    assert complete_run(client, paths["a"], "old") == ["old"]
    run_id = client.submit(paths["a"], {"note": "open"}, idempotency_key="k")
    wait_until(lambda: "waiting" in [event.type for event in client.events(run_id, follow=False)])
    redis, run_key = client._store.redis, f"synapse:run:{run_id}"
    header = json.loads(redis.hget(run_key, "head")) | {"folder": str(paths["b"].parent), "format": 2}
    redis.hset(run_key, "head", json.dumps(header))
    redis.hdel(run_key, "fingerprint")
    redis.delete("synapse:projects:flow")

    for name in "cb":
        client.start_worker(paths[name])
    assert complete_run(client, paths["c"], "c", idempotency_key="k") == ["c"]
    assert client.submit(paths["b"], {"note": "open"}, idempotency_key="k") == run_id
    assert client.signal(paths["b"], "paid", "order") == run_id
    for name in "ab":
        assert complete_run(client, paths[name], name, idempotency_key="new") == ["old", "open", name]
