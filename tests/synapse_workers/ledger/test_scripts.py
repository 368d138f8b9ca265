"""Tests of the ledger's Lua scripts, driven step by step on redis-server and on fakeredis."""

import json
import os
import time

import pytest

from neuron_core import SynapseError, UsageError
from synapse_workers import Client, FleetFull, UnknownRun, Workflow, WrongState
from synapse_workers.ledger import maintenance
from synapse_workers.ledger.fleet_status import WorkerStatus
from synapse_workers.ledger.lease import LeaseLostError, renew_leases
from synapse_workers.ledger.records import StepCommit
from synapse_workers.step_control import WaitRequest
from tests.support.ledger_driver import LINEAR_WORKFLOW, PASSTHROUGH_ROLE, LedgerDriver, build_join_workflow
from tests.support.programs import find_program_or_skip

# fakeredis has no memory limit, and is slow with thousands of steps.
requires_real_redis = pytest.mark.parametrize("url", ["redis-server"], indirect=True)


@pytest.fixture(scope="module", params=["redis-server", "fakeredis"])
def url(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SYNAPSE_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv(
            "PATH",
            os.path.dirname(find_program_or_skip("redis-server")) if request.param == "redis-server" else "",
        )
        owner_client = Client()
    with owner_client:
        assert owner_client._store.supports_info == (request.param == "redis-server")
        yield owner_client._store.url


@pytest.fixture
def driver(url):
    driver = LedgerDriver(url)
    with driver.client:
        yield driver


def test_payload_round_trips_exactly(driver):
    payload = {"big": 2**70, "tiny": 0.1 + 0.2, "empty": [], "none": {}, "text": 'é\0"\\ %1 <id> ]==]'}
    run_id = driver.client.submit(LINEAR_WORKFLOW, payload)
    driver.run_step(LINEAR_WORKFLOW, "line.a")
    driver.run_step(LINEAR_WORKFLOW, "line.b")
    assert driver.client.get(run_id).output == payload


def test_duplicate_message_runs_step_once(driver):
    driver.client.submit(LINEAR_WORKFLOW)
    message_id = driver.pop_message("line.a")
    assert [driver.run_step(LINEAR_WORKFLOW, "line.a", message_id) for _ in range(2)] == ["done", "duplicate"]
    assert driver.redis.llen("line.b") == 1


def test_expired_lease_cannot_write_after_takeover(driver):
    run_id = driver.client.submit(LINEAR_WORKFLOW, {"by": "second"})
    expired_lease = driver.claim_step("line.a", lease_seconds=0.01)
    driver.sweep_until(lambda: driver.redis.llen("line.a"))
    driver.run_step(LINEAR_WORKFLOW, "line.a")
    for write in (
        lambda: driver.commit_step(expired_lease, StepCommit("x", "{}")),
        expired_lease.flush_events,
        lambda: expired_lease.suspend_step(WaitRequest()),
    ):
        with pytest.raises(LeaseLostError):
            write()
    (step,) = driver.client.get(run_id).steps
    assert (step.output, step.attempts) == ({"by": "second"}, 2)


def test_lost_message_is_resent_but_backlog_is_not(driver):
    first_run_id, *other_run_ids = (
        driver.client.submit(LINEAR_WORKFLOW) for _ in range(4) if not time.sleep(0.003)
    )
    driver.pop_message("line.a")
    driver.sweep_until(lambda: driver.redis.llen("line.a") > 3)
    assert [message_id.split(":")[0] for message_id in iter(lambda: driver.pop_message("line.a"), None)] == [
        first_run_id,
        *other_run_ids,
    ]


def test_purged_queue_is_refilled(driver):
    driver.client.submit(LINEAR_WORKFLOW)
    driver.redis.delete("line.a")
    driver.sweep_until(lambda: driver.redis.llen("line.a"))
    assert driver.run_step(LINEAR_WORKFLOW, "line.a") == "done"


def test_window_isolates_interleaved_runs(driver):
    workflow = build_join_workflow(30)
    run_ids = [driver.client.submit(workflow, {"tick": tick}) for tick in (1, 2)]
    delayed_message = driver.pop_message("join.b")
    for queue in ("join.a", "join.b"):
        driver.run_step(workflow, queue)
    assert driver.redis.llen("join.join") == 0
    driver.run_step(workflow, "join.a")
    driver.run_step(workflow, "join.b", delayed_message)
    for _ in run_ids:
        driver.run_step(workflow, "join.join")
    outputs = [driver.client.get(run_id).output for run_id in run_ids]
    assert outputs == [{"a": {"tick": tick}, "b": {"tick": tick}} for tick in (1, 2)]


def test_window_counts_each_source_role_once(driver):
    roles = {**dict.fromkeys("xyab", PASSTHROUGH_ROLE), "join": {"aggregate": {}}}
    routes = ["x -> a", "y -> a", "a -> join", "b -> join", "join -> complete"]
    workflow = Workflow(name="twice", routes=routes, roles=roles)
    driver.client.submit(workflow)
    for role in "xyaa":
        driver.run_step(workflow, f"twice.{role}")
    assert driver.redis.llen("twice.join") == 0
    driver.run_step(workflow, "twice.b")
    assert driver.redis.llen("twice.join") == 1


def test_late_arrival_does_not_reopen_window(driver):
    workflow = build_join_workflow(0.01, "join -> complete [when=timeout]")
    run_id = driver.client.submit(workflow)
    driver.run_step(workflow, "join.a")
    driver.sweep_until(lambda: driver.redis.llen("join.join"))
    driver.run_step(workflow, "join.b")
    assert driver.run_step(workflow, "join.join") == "timeout"
    assert driver.redis.llen("join.join") == 0
    assert driver.client.get(run_id).output == {"a": {}, "missing": ["b"]}


def test_timed_out_window_leaves_no_message(driver):
    workflow = build_join_workflow(0.01, "join -> complete [when=timeout]")
    run_id = driver.client.submit(workflow)
    driver.run_step(workflow, "join.a")
    driver.sweep_until(lambda: driver.redis.llen("join.join"))
    driver.run_step(workflow, "join.join")
    assert driver.client.get(run_id).status == "completed"
    driver.sweep_until(lambda: not driver.redis.exists("join.b"))


def test_idempotency_key_starts_one_run(driver):
    run_ids = [driver.client.submit(LINEAR_WORKFLOW, idempotency_key=key) for key in ("k", "k", "other")]
    assert run_ids[0] == run_ids[1] != run_ids[2]
    assert driver.redis.llen("line.a") == 2


def test_backlog_limit_rejects_runs_until_one_ends(driver, url, monkeypatch):
    monkeypatch.setenv("SYNAPSE_MAX_BACKLOG", "1")
    with Client(url) as client:
        client.submit(LINEAR_WORKFLOW)
        with pytest.raises(FleetFull, match="SYNAPSE_MAX_BACKLOG"):
            client.submit(LINEAR_WORKFLOW)
        driver.run_step(LINEAR_WORKFLOW, "line.a")
        driver.run_step(LINEAR_WORKFLOW, "line.b")
        assert client.get(client.submit(LINEAR_WORKFLOW)).status == "running"


def test_cancelled_run_loses_its_leases_and_cannot_be_retried(driver):
    run_id = driver.client.submit(LINEAR_WORKFLOW)
    lease = driver.claim_step("line.a")
    driver.client.cancel(run_id)
    assert renew_leases(driver.store, [lease], 1) == [lease.token]
    assert driver.client.get(run_id).status == "cancelled"
    with pytest.raises(WrongState):
        driver.client.retry(run_id)


def test_finished_run_expires_with_all_its_keys(driver):
    workflow = Workflow(name="brief", routes=["a -> complete"], roles={"a": PASSTHROUGH_ROLE}, retention=0.05)
    run_id = driver.client.submit(workflow, idempotency_key="k")
    driver.run_step(workflow, "brief.a")
    driver.sweep_until(lambda: set(driver.redis.keys()) <= {"synapse:sweeps"})
    with pytest.raises(UnknownRun):
        driver.client.get(run_id)


def test_listing_paginates_newest_first(driver):
    run_ids = [driver.client.submit(LINEAR_WORKFLOW) for _ in range(5)]
    driver.client.cancel(run_ids[1])
    first_page = driver.client.runs(limit=3)
    second_page = driver.client.runs(before=first_page[-1].run_id)
    assert [run.run_id for run in first_page + second_page] == run_ids[::-1]
    assert [run.run_id for run in driver.client.runs("cancelled")] == [run_ids[1]]
    assert driver.client.runs(workflow="other") == []


def test_step_is_aborted_after_losing_lease_in_isolation(driver):
    driver.client.submit(LINEAR_WORKFLOW)
    for number in range(5):
        driver.claim_step("line.a", lease_seconds=0.001).flush_events(is_isolated=number == 4)
        driver.sweep_until(lambda: driver.redis.exists("line.a", "line._control"))
    assert driver.claim_step("line._control").step.abort_reason == "lost"


def test_step_is_not_aborted_for_leases_lost_alongside_others(driver):
    driver.client.submit(LINEAR_WORKFLOW)
    for _ in range(8):
        driver.claim_step("line.a", lease_seconds=0.001)
        driver.sweep_until(lambda: driver.redis.exists("line.a", "line._control"))
    assert driver.claim_step("line.a").step.abort_reason is None


def test_expired_lease_is_renewable_after_gap_in_sweeps(driver):
    driver.client.submit(LINEAR_WORKFLOW)
    lease = driver.claim_step("line.a", lease_seconds=0.01)
    driver.redis.hset("synapse:sweeps", "last", lease.claim.claimed_at_ms - 12_000)
    time.sleep(0.02)
    driver.run_sweep(lease_seconds=10)
    assert renew_leases(driver.store, [lease], 10) == []


def test_watchdog_keepalive_preserves_lease(driver):
    driver.client.submit(LINEAR_WORKFLOW)
    lease = driver.claim_step("line.a", lease_seconds=0.001)
    driver.redis.set("synapse:vouched:driver", 1, px=60_000)
    time.sleep(0.01)
    driver.run_sweep()
    assert renew_leases(driver.store, [lease], 10) == []


def test_retried_window_counts_late_arrival(driver):
    workflow = build_join_workflow(0.01)
    run_id = driver.client.submit(workflow, {"n": 1})
    slow_lease = driver.claim_step("join.b")
    driver.run_step(workflow, "join.a")
    driver.sweep_until(lambda: driver.redis.llen("join.join"))
    driver.run_step(workflow, "join.join")
    driver.create_executor(workflow).execute_step(slow_lease)
    assert driver.client.get(run_id).status == "failed"
    driver.client.retry(run_id)
    driver.drain_queues(workflow)
    assert driver.client.get(run_id).output == {"a": {"n": 1}, "b": {"n": 1}}


FAN_OUT_WORKFLOW = Workflow(
    name="each", routes=["a -> complete"], roles={"a": {**PASSTHROUGH_ROLE, "for_each": "order.lines"}}
)


def test_fan_out_items_omit_the_nested_list(driver):
    run_id = driver.client.submit(FAN_OUT_WORKFLOW, {"order": {"id": 7, "lines": [1, 2]}})
    driver.drain_queues(FAN_OUT_WORKFLOW)
    outputs = [item.output for item in driver.client.get(run_id).steps[0].items]
    assert outputs == [{"order": {"id": 7}, "item": line} for line in (1, 2)]


def test_fan_out_gathers_more_than_one_page(driver):
    lines = [letter * 300_000 for letter in "abcde"]
    run_id = driver.client.submit(FAN_OUT_WORKFLOW, {"order": {"lines": lines}})
    driver.drain_queues(FAN_OUT_WORKFLOW)
    assert [result["item"] for result in driver.client.get(run_id).output["results"]] == lines


def test_oversized_fan_out_fails_early(driver):
    run_id = driver.client.submit(
        FAN_OUT_WORKFLOW, {"order": {"lines": list(range(12)), "text": "x" * 1_000_000}}
    )
    for attempt_count in (1, 2):
        driver.drain_queues(FAN_OUT_WORKFLOW)
        run = driver.client.get(run_id)
        assert "outputs are too large together" in run.error
        statuses = [item.status for item in run.steps[0].items]
        assert (statuses.count("completed"), statuses.count("cancelled")) == (
            5 * attempt_count,
            7 * attempt_count,
        )
        driver.client.retry(run_id)


@requires_real_redis
def test_large_run_is_cancelled_at_once_and_reconciled_incrementally(driver):
    run_id = driver.client.submit(FAN_OUT_WORKFLOW, {"order": {"lines": list(range(2500))}})
    driver.run_step(FAN_OUT_WORKFLOW, "each.a")
    driver.client.cancel(run_id)

    def count_cancelled():
        return sum(item.status == "cancelled" for item in driver.client.get(run_id).steps[0].items)

    assert count_cancelled() == 999
    assert (
        driver.run_step(FAN_OUT_WORKFLOW, "each.a", json.loads(driver.redis.lpop("each.a"))["headers"]["id"])
        == "duplicate"
    )
    driver.sweep_until(
        lambda: count_cancelled() == 2500 and not driver.redis.exists("each.a", "synapse:timers")
    )


@requires_real_redis
def test_memory_is_reserved_by_run_size(driver):
    driver.redis.config_set("maxmemory", driver.redis.info()["used_memory"] + 30_000_000)
    try:
        for _ in range(100):
            driver.client.submit(LINEAR_WORKFLOW)
        large_run_ids = [driver.client.submit(LINEAR_WORKFLOW, {"text": "x" * 2_000_000}) for _ in range(3)]
        with pytest.raises(FleetFull, match="memory limit"):
            large_run_ids += [
                driver.client.submit(LINEAR_WORKFLOW, {"text": "x" * 2_000_000}) for _ in range(4)
            ]
        for run_id in large_run_ids:
            driver.client.cancel(run_id)
        driver.client.submit(LINEAR_WORKFLOW, {"text": "x" * 2_000_000})
    finally:
        driver.redis.config_set("maxmemory", 0)


def test_run_in_newer_format_is_not_modified(driver, caplog):
    run_id, other_run_id = driver.client.submit(LINEAR_WORKFLOW), driver.client.submit(LINEAR_WORKFLOW)
    key = f"synapse:run:{run_id}"
    driver.redis.hset(key, "head", json.dumps({**json.loads(driver.redis.hget(key, "head")), "format": 99}))
    original_fields = driver.redis.hgetall(key)
    driver.drain_queues(LINEAR_WORKFLOW)
    assert "newer Synapse" in caplog.text
    driver.sweep_until(lambda: driver.redis.exists("synapse:timers"))
    driver.redis.zadd("synapse:timers", {f"{run_id}:1": 0})
    assert "newer Synapse" in driver.run_sweep().errors[0]
    for change_run in (driver.client.cancel, driver.client.retry, driver.client.approve):
        with pytest.raises(SynapseError, match="newer Synapse"):
            change_run(run_id)
    assert driver.redis.hgetall(key) == original_fields
    assert driver.redis.zscore("synapse:timers", f"{run_id}:1")
    assert driver.client.get(other_run_id).status == "completed"


def test_corrupt_run_does_not_block_sweep(driver):
    corrupt_run_id, valid_run_id = (
        driver.client.submit(LINEAR_WORKFLOW),
        driver.client.submit(LINEAR_WORKFLOW),
    )
    for _ in range(2):
        driver.claim_step("line.a", lease_seconds=0.001)
    driver.redis.hset(f"synapse:run:{corrupt_run_id}", "1", "{not json")
    time.sleep(0.01)
    assert corrupt_run_id in driver.run_sweep().errors[0]
    driver.drain_queues(LINEAR_WORKFLOW)
    assert driver.client.get(valid_run_id).status == "completed"


APPROVAL_WORKFLOW = Workflow(
    name="gates",
    routes=["a -> b", "b -> complete"],
    roles={role: {**PASSTHROUGH_ROLE, "approval": True} for role in "ab"},
)


def test_idempotency_key_applies_to_one_decision_only(driver):
    run_id = driver.client.submit(APPROVAL_WORKFLOW)
    for _ in range(2):
        driver.drain_queues(APPROVAL_WORKFLOW)
        driver.client.approve(run_id, idempotency_key="k")
    assert [step.status for step in driver.client.get(run_id).steps] == ["completed", "waiting"]
    with pytest.raises(UsageError, match="used for another request"):
        driver.client.deny(run_id, idempotency_key="k")


def test_step_waits_for_live_worker_with_its_version(driver):
    new_workflow = Workflow(name="line", routes=["a -> complete"], roles={"a": {"call": "new_code:f"}})
    run_id = driver.client.submit(new_workflow)
    new_worker = WorkerStatus(
        name="new", workflows=["line"], pools=["rules"], queues=[], versions=[new_workflow.version]
    )

    def deliver_to_old_worker(count):
        for _ in range(count):
            driver.run_step(LINEAR_WORKFLOW, "line.a")
            driver.redis.zadd("synapse:timers", {f"{run_id}:1": 0})
            driver.run_sweep()
        return driver.client.get(run_id).status

    maintenance.report_worker(driver.store, new_worker, 600, {})
    assert deliver_to_old_worker(25) == "running"
    maintenance.report_worker(driver.store, new_worker, 0, {})
    assert deliver_to_old_worker(21) == "failed"
