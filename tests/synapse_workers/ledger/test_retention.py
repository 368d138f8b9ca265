"""Tests of what expires, and of the expiries that earlier storage formats set by default."""

import json

import pytest

from synapse_workers import UnknownRun, Workflow, load_workflow
from synapse_workers.ledger import maintenance, versions
from synapse_workers.testing import TestClient
from tests.support.ledger_driver import LINEAR_WORKFLOW, PASSTHROUGH_ROLE

WEEK_MS = 7 * 86400 * 1000


@pytest.fixture
def client():
    with TestClient() as test_client:
        yield test_client


@pytest.fixture
def write_workflow(tmp_path):
    def write_and_load(name, text):
        (path := tmp_path / f"{name}.toml").write_text(text)
        return load_workflow(path)

    return write_and_load


def build_wait_workflow(**wait):
    """Return a workflow that waits 30 days, and then for the signal "paid"."""
    roles = {"delay": {"wait": {"for": "30d"}}, "pay": {"wait": {"signals": ["paid"], **wait}}}
    return Workflow(name="order", routes=["delay -> pay", "pay -> complete"], roles=roles)


def test_run_and_idempotency_key_do_not_expire_by_default(client):
    run_id = client.submit(LINEAR_WORKFLOW, idempotency_key="k")
    client.advance("3000d")
    assert client.submit(LINEAR_WORKFLOW, idempotency_key="k") == run_id
    assert client.get_trace(run_id)[0].status == "completed"


def test_idempotency_key_of_pause_does_not_expire(client):
    client.pause(LINEAR_WORKFLOW, idempotency_key="k")
    client.resume(LINEAR_WORKFLOW)
    client.advance("30d")
    client.pause(LINEAR_WORKFLOW, idempotency_key="k")
    assert client.status().paused == []


def test_keyed_state_outlives_retention(tmp_path, write_workflow, client):
    (tmp_path / "retention_totals.py").write_text(
        "from synapse_workers import role_state\n"
        "def add_one(payload):\n"
        "    role_state()['total'] = role_state().get('total', 0) + 1\n"
        "    return dict(role_state())\n"
    )
    workflow = write_workflow(
        "totals",
        'retention = "1m"\nroutes = ["add -> complete"]\n'
        'roles.add = { call = "retention_totals:add_one", state = "user" }',
    )
    client.submit(workflow, {"user": "ann"})
    client.advance("400d")
    assert client.get(client.submit(workflow, {"user": "ann"})).output == {"total": 2}


@pytest.mark.parametrize("wait", [{"key": "order"}, {"keep": "1h"}])
def test_early_signal_reaches_open_run(client, wait):
    workflow = build_wait_workflow(**wait)
    run_id = client.submit(workflow, {"order": "7"})
    client.signal(workflow, "paid", "7" if "key" in wait else run_id)
    assert client.wait(run_id).status == "completed"


def test_descendants_expire_with_root_run(client, write_workflow):
    write_workflow("leaf", 'retention = "1m"\nroutes = ["a -> complete"]\nroles.a.rules = [{}]')
    write_workflow("middle", 'routes = ["a -> complete"]\nroles.a.workflow = "leaf.toml"')
    root = write_workflow(
        "root",
        'retention = "1h"\nroutes = ["a -> b", "b -> complete"]\n'
        'roles.a.workflow = "middle.toml"\nroles.b.wait.for = "30d"',
    )
    client.submit(root)
    run_ids = [run.run_id for run in client.runs()]
    client.advance("30d 59m")
    assert [client.get_trace(run_id)[0].status for run_id in run_ids] == ["completed"] * 3
    client.advance("2m")
    for run_id in run_ids:
        with pytest.raises(UnknownRun):
            client.get(run_id)
    assert client._store.redis.keys("synapse:definition:*") == []


def test_retry_cancels_expiry_of_children(client, write_workflow):
    write_workflow("leaf", 'routes = ["a -> complete"]\nroles.a.rules = [{}]')
    root = write_workflow(
        "root",
        'retention = "1h"\nroutes = ["a -> b", "b -> complete"]\n'
        'roles.a.workflow = "leaf.toml"\nroles.b.wait = { signals = ["paid"], timeout = "1d" }',
    )
    run = client.wait(client.submit(root))
    client.retry(run.run_id)
    client.advance("23h")
    assert client.get(run.steps[0].child).status == "completed"


@pytest.mark.parametrize(
    ("retention", "has_fleet_retention", "expected_count"),
    [(None, False, 1), ("7d", False, 0), (None, True, 0)],
)
def test_upgrade_removes_only_default_expiries(client, retention, has_fleet_retention, expected_count):
    workflow = Workflow(
        name="old", routes=["a -> complete"], roles={"a": PASSTHROUGH_ROLE}, retention=retention
    )
    run_id, store = client.submit(workflow), client._store
    run_key, redis = f"synapse:run:{run_id}", store.redis
    header = json.loads(redis.hget(run_key, "head")) | {"format": 2, "retention": WEEK_MS}
    header.pop("retained", None)
    redis.hset(run_key, "head", json.dumps(header))
    redis.hset(f"synapse:definition:{workflow.version}", "open", 0)
    redis.pexpire(run_key, WEEK_MS)
    state_keys = [f"synapse:state:old.a:{index}" for index in range(1000)]
    for key in state_keys:
        redis.set(key, "{}", px=WEEK_MS)

    sweep_count = 1
    while not maintenance.run_sweep(store, 10, has_retention=has_fleet_retention).seconds_to_next_timer:
        sweep_count += 1
    client.advance("8d")
    assert sweep_count > 1
    assert redis.exists(*state_keys) == 1000
    assert redis.exists(run_key) == expected_count


@pytest.mark.parametrize(("wait", "expected_count"), [({}, 1), ({"keep": "7d"}, 0)])
def test_format_2_signal_expires_only_with_explicit_keep(client, wait, expected_count):
    store, subject = client._store, "signal:order:paid:7"
    workflow = build_wait_workflow(**wait)
    client.submit(workflow)
    versions.publish_latest_versions(store, [workflow])
    sent_at_ms = int(client.now.timestamp() * 1000)
    store.redis.rpush(f"synapse:mail:{subject}", f"{sent_at_ms}000 {sent_at_ms + WEEK_MS} {{}}")
    store.redis.zadd("synapse:timers", {subject: sent_at_ms + WEEK_MS})
    client.advance("8d")
    assert store.redis.llen(f"synapse:mail:{subject}") == expected_count


@pytest.mark.parametrize(("child_retention", "has_parent"), [('retention = "7d"', True), ("", False)])
def test_upgrade_keeps_explicit_or_inherited_expiry_of_child(
    client, write_workflow, child_retention, has_parent
):
    write_workflow("leaf", child_retention + '\nroutes = ["a -> complete"]\nroles.a.rules = [{}]')
    run_id = client.submit(
        write_workflow("root", 'routes = ["a -> complete"]\nroles.a.workflow = "leaf.toml"')
    )
    child_key, redis = f"synapse:run:{client.get(run_id).steps[0].child}", client._store.redis
    header = json.loads(redis.hget(child_key, "head")) | {"format": 2, "retention": WEEK_MS}
    del header["retained"]
    redis.hset(child_key, "head", json.dumps(header))
    redis.pexpire(child_key, WEEK_MS)
    if not has_parent:
        redis.delete(f"synapse:run:{run_id}")
    redis.hdel("synapse:sweeps", "upgrade")
    maintenance.run_sweep(client._store, 10)
    assert redis.hget("synapse:sweeps", "upgrade") == "done"
    assert redis.pttl(child_key) > 0


def test_expiry_of_signal_with_custom_key_is_reported(client):
    workflow = build_wait_workflow(key="order", keep="1h", timeout="9d")
    run_ids = [client.submit(workflow, {"order": order}) for order in ("7", "8")]
    client.signal(workflow, "paid", "7")
    client.advance("31d")
    expired = client.status().expired_signals["order"]
    assert (expired.count, expired.last_name) == (1, "paid")
    assert ["expired" in client.get(run_id).steps[-1].waiting_for for run_id in run_ids] == [True, False]


def test_upgrade_remembers_retention_of_another_worker(client):
    store = client._store
    keys = [f"synapse:signalled:{index}" for index in range(1000)]
    for key in keys:
        store.redis.set(key, "", px=WEEK_MS)
    store.redis.hdel("synapse:sweeps", "upgrade")
    maintenance.run_sweep(store, 10, has_retention=True)
    assert store.redis.hget("synapse:sweeps", "upgrade") != "done"
    while not maintenance.run_sweep(store, 10).seconds_to_next_timer:
        pass
    assert all(store.redis.pttl(key) > 0 for key in keys)
