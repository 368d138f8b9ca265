"""Tests of `commit_steps` with batches: steps that are prefetched together and committed by one script."""

import json
import logging

import pytest

from synapse_workers import Workflow
from synapse_workers.ledger.commits import PrefetchRequest, commit_steps
from synapse_workers.ledger.records import StepCommit
from synapse_workers.roles.symbolic import SymbolicHandler
from synapse_workers.runtime.batch import FinishedStep, StepBatch
from tests.support.fleet import RedisServer, wait_until
from tests.support.ledger_driver import (
    LINEAR_WORKFLOW,
    PASSTHROUGH_ROLE,
    GreedyBatch,
    LedgerDriver,
    build_join_workflow,
)

DONE_COMMIT = StepCommit("done", "{}", completes_run=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    yield server
    server.kill()


@pytest.fixture
def driver(server):
    driver = LedgerDriver(server.url)
    with driver.client:
        yield driver


def get_statuses(driver, run_ids):
    return [driver.client.get(run_id).status for run_id in run_ids]


def test_commit_prefetches_oldest_messages_up_to_limit(driver):
    run_ids = [driver.client.submit(LINEAR_WORKFLOW) for _ in range(5)]
    committed, prefetched = commit_steps(
        driver.store,
        [(driver.claim_step("line.a"), DONE_COMMIT)],
        PrefetchRequest(["line.b", *["line.a"] * 9], 3),
    )
    assert committed == [True]
    assert [lease.claim.run_id for _, lease in prefetched] == run_ids[1:4]
    assert driver.run_step(LINEAR_WORKFLOW, "line.a", prefetched[0].message_id) == "duplicate"
    assert driver.claim_step("line.a").claim.run_id == run_ids[4]
    assert commit_steps(driver.store, [(lease, DONE_COMMIT) for _, lease in prefetched]) == ([True] * 3, [])


def test_lost_lease_does_not_block_rest_of_batch(driver, caplog):
    run_ids, executor = (
        [driver.client.submit(LINEAR_WORKFLOW) for _ in range(4)],
        driver.create_executor(LINEAR_WORKFLOW),
    )
    executor.execute_step(driver.claim_step("line.a"), batch := GreedyBatch("line.a"))
    driver.client.cancel(run_ids[2])
    with caplog.at_level(logging.INFO, "synapse"):
        batch.run_to_completion(executor)
    assert get_statuses(driver, run_ids) == ["completed", "completed", "cancelled", "completed"]
    assert [
        record.fields["run_id"] for record in caplog.records if record.fields["result"] == "lease lost"
    ] == [run_ids[2]]
    assert executor.leases == {}


@pytest.mark.parametrize("corrupt_index", [1, 3], ids=["committed step", "prefetched step"])
def test_corrupt_run_does_not_block_rest_of_batch(driver, corrupt_index):
    run_ids = [driver.client.submit(LINEAR_WORKFLOW) for _ in range(4)]
    commits = [(driver.claim_step("line.a"), DONE_COMMIT) for _ in range(3)]
    driver.redis.hset(f"synapse:run:{run_ids[corrupt_index]}", "head", "{")
    committed, _ = commit_steps(driver.store, commits, PrefetchRequest(["line.a"], 1))
    assert committed == [index != corrupt_index for index in range(3)]
    assert set(
        get_statuses(
            driver, [run_id for run_id, is_committed in zip(run_ids, committed, strict=False) if is_committed]
        )
    ) == {"completed"}


def test_batching_gives_same_results_with_fewer_scripts(driver):
    workflow = build_join_workflow(60)

    def run_workflows(max_steps):
        run_ids, executor = (
            [driver.client.submit(workflow, {"n": index}) for index in range(7)],
            driver.create_executor(workflow),
        )
        driver.redis.config_resetstat()
        executor.execute_step(driver.claim_step("join.a"), batch := GreedyBatch("join.a", max_steps))
        batch.run_to_completion(executor)
        script_count = driver.redis.info("commandstats")["cmdstat_evalsha"]["calls"]
        final_runs = map(driver.client.get, run_ids)
        return [
            (run.status, run.output, sorted(step.role for step in run.steps)) for run in final_runs
        ], script_count

    (unbatched_results, unbatched_script_count), (batched_results, batched_script_count) = (
        run_workflows(1),
        run_workflows(10),
    )
    assert batched_results == unbatched_results
    assert batched_results[3] == ("completed", {"a": {"n": 3}, "b": {"n": 3}}, ["a", "b", "join"])
    assert batched_script_count * 3 < unbatched_script_count
    assert not driver.redis.exists("synapse:timers", "synapse:sent:join.a", "synapse:sent:join.join")


@pytest.mark.parametrize("first_role", ["near", "far"])
def test_batch_prefetches_evenly_from_window_sources(driver, first_role):
    routes = ["near -> join", "far -> on", "on -> join", "join -> complete"]
    roles = {**dict.fromkeys(("near", "far", "on"), PASSTHROUGH_ROLE), "join": {"aggregate": {}}}
    workflow = Workflow(name="join_sources", routes=routes, roles=roles)
    for _ in range(10):
        driver.client.submit(workflow)
    executor, batch = driver.create_executor(workflow), GreedyBatch(f"join_sources.{first_role}", 9)
    executor.execute_step(driver.claim_step(f"join_sources.{first_role}"), batch)
    claimed_roles = [first_role, *(step.lease.step.role for step in batch.pending)]
    assert sorted([claimed_roles.count("near"), claimed_roles.count("far")]) == [3, 4]


def test_short_batches_prefer_no_window_source(driver):
    roles = {**dict.fromkeys("abc", PASSTHROUGH_ROLE), "join": {"aggregate": {}}}
    workflow = Workflow(
        name="join_sources", routes=[*(f"{role} -> join" for role in "abc"), "join -> complete"], roles=roles
    )
    driver.client.submit(workflow)
    lease = driver.claim_step("join_sources.a")
    finished_step = FinishedStep(lease, SymbolicHandler(None, workflow, "a"), DONE_COMMIT, 0, 0)
    assert {StepBatch("join_sources.a").list_next_queues([finished_step], 1)[0] for _ in range(100)} == {
        "join_sources.b",
        "join_sources.c",
    }


def test_hanging_step_does_not_block_its_batch(fleet):
    workflow = fleet.create_workflow(
        'routes = ["work -> complete"]\nroles.work.call = "roles:work"',
        """
        import pathlib, time
        from synapse_workers.worker import lanes

        # These thresholds make batches form even on a slow machine.
        lanes._FAST_STEP_SECONDS, lanes._TIME_SLICE_SECONDS, lanes._STALL_SECONDS = 60, 60, 1

        def work(payload):
            while payload["hangs"] and not pathlib.Path("go").exists():
                time.sleep(0.05)
            return {}
        """,
    )
    hanging_indexes = {100, 101, 155}
    run_ids = [fleet.client.submit(workflow, {"hangs": index in hanging_indexes}) for index in range(200)]
    worker = fleet.start_worker(workflow)
    wait_until(lambda: fleet.client.count("completed") == 197)
    assert {run.run_id for run in fleet.client.runs("running")} == {
        run_ids[index] for index in hanging_indexes
    }
    fleet.write_file("go", "")
    wait_until(lambda: fleet.client.count("completed") == 200)
    assert {fleet.client.get(run_id).steps[0].attempts for run_id in run_ids} == {1}
    end_times = [
        json.loads(fleet.server.client.hget(f"synapse:run:{run_id}", "1"))["ended"] for run_id in run_ids
    ]
    assert max(map(end_times.count, end_times)) >= 5, "No batch was formed."
    assert "error" not in worker.log.read_text()
