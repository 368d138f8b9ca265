"""Tests that the data stored for a run, and read by a worker, grows only linearly with the work."""

import pytest

from synapse_workers import Workflow
from synapse_workers.ledger.history_cache import CachedHistory
from synapse_workers.step_control import WaitRequest
from tests.support.ledger_driver import LINEAR_WORKFLOW, PASSTHROUGH_ROLE, LedgerDriver

ROWS = [{"n": n, "text": "é\x01"} for n in range(500)]
LARGE_PAYLOAD = {"order": {"document": "x" * 100_000, "rows": ROWS, "number": 1}, "items": [1, 2, 3]}


@pytest.fixture
def driver(fleet):
    return LedgerDriver(fleet.server.url)


def test_large_value_is_stored_once_per_run(driver):
    workflow = Workflow(
        name="copies",
        routes=["a -> b", "a -> c", "b -> join", "c -> join", "join -> complete"],
        roles={
            "a": PASSTHROUGH_ROLE,
            "b": PASSTHROUGH_ROLE,
            "c": {**PASSTHROUGH_ROLE, "for_each": "items"},
            "join": {"aggregate": {}},
        },
    )
    run_id = driver.client.submit(workflow, LARGE_PAYLOAD)
    driver.drain_queues(workflow)
    results = [{"order": LARGE_PAYLOAD["order"], "item": item} for item in LARGE_PAYLOAD["items"]]
    assert driver.client.get(run_id).output == {
        "b": LARGE_PAYLOAD,
        "c": {**LARGE_PAYLOAD, "results": results},
    }
    proposed = next(event for event in driver.client.events(run_id) if event.type == "proposed")
    assert proposed.data["steps"][0]["output"] == LARGE_PAYLOAD
    database_text = repr(driver.dump_database())
    assert (database_text.count("x" * 100_000), database_text.count('{"n":499,')) == (1, 1)


def test_large_child_output_reaches_parent(driver):
    workflow = Workflow(
        name="parent",
        routes=["child -> complete"],
        roles={"child": {"workflow": "line.toml"}},
        child_names={"line.toml": "line"},
        children={"line": LINEAR_WORKFLOW},
    )
    run_id = driver.client.submit(workflow, LARGE_PAYLOAD)
    driver.drain_queues(workflow)
    assert driver.client.get(run_id).output == LARGE_PAYLOAD


def resume_and_suspend(driver, cached_history, *new_texts):
    """Claim the step, add an event for each of `new_texts`, and return its history from before that."""
    lease = driver.claim_step("line.a")
    history = lease.load_history(cached_history)
    loaded_texts = [event.data["text"] for event in lease.history]
    for text in new_texts:
        lease.add_event("remark", {"text": text})
    lease.suspend_step(WaitRequest())
    return history, loaded_texts


def test_resumed_step_reads_only_new_events(driver):
    driver.client.submit(LINEAR_WORKFLOW)
    history, texts = CachedHistory(), [f"{n:01000}" for n in range(40)]
    initial_bytes = driver.redis.info("stats")["total_net_output_bytes"]
    for text in texts:
        history, loaded_texts = resume_and_suspend(driver, history, text)
    assert loaded_texts == texts[:-1]
    assert driver.redis.info("stats")["total_net_output_bytes"] - initial_bytes < 40 * 5000


def test_history_cache_drops_events_lost_in_failover(driver):
    run_id = driver.client.submit(LINEAR_WORKFLOW)
    resume_and_suspend(driver, CachedHistory(), "one", "two")
    history, _ = resume_and_suspend(driver, CachedHistory())
    events_key = f"synapse:events:{run_id}"
    driver.redis.lset(events_key, -1, driver.redis.lindex(events_key, -1).replace("two", "other"))
    assert resume_and_suspend(driver, history)[1] == ["one", "other"]
