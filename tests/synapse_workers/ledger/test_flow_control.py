"""Tests of pauses and limits, on a virtual clock and script by script on redis-server."""

import random
from collections import Counter

import pytest

from neuron_core.errors import UsageError
from synapse_workers import Workflow
from synapse_workers.ledger.lease import LeaseLostError
from synapse_workers.ledger.records import StepCommit
from synapse_workers.step_control import WaitRequest
from synapse_workers.testing import TestClient
from tests.support.fleet import RedisServer
from tests.support.ledger_driver import LINEAR_WORKFLOW, PASSTHROUGH_ROLE, LedgerDriver, build_join_workflow


def build_workflow(**role_options):
    return Workflow(name="flow", routes=["a -> complete"], roles={"a": {**PASSTHROUGH_ROLE, **role_options}})


@pytest.fixture
def client():
    with TestClient() as client:
        yield client


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    yield server
    server.kill()


@pytest.fixture
def driver(server):
    return LedgerDriver(server.url)


def get_start_offsets(client, run_ids, since):
    return [round(client.get(run_id).steps[0].started - since.timestamp(), 2) for run_id in run_ids]


def test_rate_limit_is_per_key_and_allows_no_burst(client):
    workflow = build_workflow(limit={"key": "tenant", "per_minute": 6})
    for _ in range(2):
        start_time, run_ids = client.now, [client.submit(workflow, {"tenant": tenant}) for tenant in "aaab"]
        client.advance("1h")
        assert get_start_offsets(client, run_ids, start_time) == [0, 10, 20, 0]


def test_fan_out_items_use_their_own_limit_keys_in_order(client):
    workflow, start_time = (
        build_workflow(for_each="tenants", limit={"key": "item", "per_minute": 60}),
        client.now,
    )
    run = client.wait(client.submit(workflow, {"tenants": [*"a" * 11, "b"]}))
    assert [round(item.started - start_time.timestamp()) for item in run.steps[0].items] == [*range(11), 0]


def test_step_awaiting_approval_releases_its_permit(client):
    workflow = build_workflow(approval={"when": "ask"}, limit={"concurrency": 1})
    approval_run_id, other_run_id = (
        client.submit(workflow, {"ask": True}),
        client.submit(workflow, {"ask": False}),
    )
    assert [client.get(run_id).status for run_id in (approval_run_id, other_run_id)] == [
        "waiting",
        "completed",
    ]
    client.approve(approval_run_id)
    assert client.get(approval_run_id).status == "completed"


def test_paused_role_holds_steps_until_resumed(client):
    client.pause(LINEAR_WORKFLOW, "b")
    run_id = client.submit(LINEAR_WORKFLOW)
    client.advance("3d")
    assert [step.role for step in client.get(run_id).steps if step.status == "completed"] == ["a"]
    status = client.status()
    assert ([pause.name for pause in status.paused], status.held) == (["line.b"], {"line.b": 1})
    client.pause("line")
    assert [pause.name for pause in client.resume("line", "b")] == ["line.b"]
    assert client.get(run_id).status == "running"
    client.resume("line")
    assert (client.get(run_id).status, client.status().held) == ("completed", {})


def test_pause_does_not_consume_window_timeout(client):
    workflow = build_join_workflow(60)
    client.pause(workflow, "b")
    run_id = client.submit(workflow)
    client.advance("1h")
    client.resume(workflow)
    assert client.get(run_id).status == "completed"


def test_pause_rejects_unknown_workflow_or_role(client):
    client.submit(LINEAR_WORKFLOW)
    with pytest.raises(UsageError, match='Did you mean "line"'):
        client.pause("lime")
    with pytest.raises(UsageError, match="has no role"):
        client.pause("line", "c")


def test_step_queued_before_pause_neither_starts_nor_expires(driver):
    workflow = build_workflow(expires=0.05)
    claimed_run_id, queued_run_id = driver.client.submit(workflow), driver.client.submit(workflow)
    driver.client.pause(workflow)
    assert driver.claim_step("flow.a") is None
    driver.sweep_until(lambda: driver.client.status().held == {"flow.a": 2})
    assert not driver.redis.llen("flow._control")
    assert {driver.client.get(run_id).status for run_id in (claimed_run_id, queued_run_id)} == {"running"}


def test_resume_releases_backlog_larger_than_one_batch(driver):
    driver.client.pause(LINEAR_WORKFLOW)
    run_ids = [driver.client.submit(LINEAR_WORKFLOW) for _ in range(450)]
    driver.client.resume(LINEAR_WORKFLOW)
    driver.sweep_until(lambda: not driver.client.status().held)
    assert [driver.pop_message("line.a").partition(":")[0] for _ in run_ids] == run_ids


def test_limited_backlog_stays_out_of_queue_without_timers(driver):
    workflow = build_workflow(limit={"key": "tenant", "concurrency": 2})
    for tenant in [*"a" * 50, "b"]:
        driver.client.submit(workflow, {"tenant": tenant})
    assert (driver.redis.llen("flow.a"), driver.redis.zcard("synapse:timers")) == (3, 0)
    assert driver.client.status().held == {"flow.a": 48}
    driver.drain_queues(workflow)
    assert driver.client.count(status="completed") == 51


def test_unclaimed_steps_count_against_rate_limit(driver):
    workflow = build_workflow(limit={"per_minute": 200})
    for _ in range(5):
        driver.client.submit(workflow)
    driver.sweep_until(lambda: not driver.redis.zcard("synapse:timers"))
    assert driver.redis.llen("flow.a") == 1


@pytest.mark.parametrize("seed", range(4))
def test_random_operations_respect_concurrency_and_leak_no_permit(driver, seed):
    workflow, rng, client = (
        build_workflow(limit={"key": "tenant", "concurrency": 2}),
        random.Random(seed),
        driver.client,
    )
    run_ids, leases = [], []

    def end_lease_randomly(lease):
        action = rng.choice(
            [
                lambda: driver.commit_step(lease, StepCommit("done", "{}", completes_run=True)),
                lambda: driver.commit_step(lease, StepCommit("failed", error="No.", is_dead_letter=True)),
                lambda: lease.suspend_step(WaitRequest(0.001, "a retry", cause="failure")),
                lambda: lease.suspend_step(WaitRequest(0.001, "a person", "role", question={"values": {}})),
                lambda: lease.suspend_step(WaitRequest(cause="interruption")),
                lambda: (
                    driver.redis.zadd("synapse:timers", {f"{lease.claim.run_id}:1": 0})
                    or driver.run_sweep(60)
                ),
            ]
        )
        action()

    for _ in range(300):
        roll = rng.random()
        try:
            if roll < 0.2:
                run_ids.append(client.submit(workflow, {"tenant": rng.choice("ab")}))
            elif roll < 0.55 and driver.redis.llen("flow.a"):
                leases += filter(None, [driver.claim_step("flow.a")])
            elif roll < 0.8 and leases:
                end_lease_randomly(leases.pop(rng.randrange(len(leases))))
            elif roll < 0.9 and run_ids:
                rng.choice([client.cancel, client.retry])(rng.choice(run_ids))
            elif roll < 0.94:
                rng.choice([client.pause, client.resume, client.resume])(workflow)
            else:
                driver.run_sweep(60)
        except UsageError, LeaseLostError:
            continue
        open_runs = [client.get(lease.claim.run_id) for lease in leases]
        running_by_tenant = Counter(
            run.input["tenant"] for run in open_runs if run.steps[0].status == "running"
        )
        assert max(running_by_tenant.values(), default=0) <= 2

    for lease in leases:
        client.cancel(lease.claim.run_id)
    client.resume(workflow)
    driver.sweep_until(lambda: driver.drain_queues(workflow) or not client.count(status="running"))
    assert client.status().held == {}
    assert all(driver.redis.pttl(key) != -1 for key in driver.redis.keys("synapse:limit:*"))
    assert not driver.redis.keys("synapse:waiters:*")
