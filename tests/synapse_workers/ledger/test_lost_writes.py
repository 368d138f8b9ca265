"""Tests of writes lost in a failover: Redis is rolled back, and branches then end in a different order."""

import pytest

from synapse_workers import Workflow, WrongState
from synapse_workers.ledger import commands
from synapse_workers.ledger.queries import StoredRun
from tests.support.ledger_driver import PASSTHROUGH_ROLE, LedgerDriver

ROUTES = ["a -> x", "b -> y", "x -> complete", "y -> complete"]


@pytest.fixture
def driver(fleet):
    return LedgerDriver(fleet.server.url)


def take_snapshot(driver):
    """Return a function that restores Redis to its current contents."""
    dumps_by_key = {key: driver.redis.dump(key) for key in driver.redis.scan_iter()}

    def restore_snapshot():
        driver.redis.flushall()
        for key, dump in dumps_by_key.items():
            driver.redis.restore(key, 0, dump)

    return restore_snapshot


def test_recreated_steps_keep_their_idempotency_keys(fleet, driver, monkeypatch):
    monkeypatch.syspath_prepend(fleet.directory)
    fleet.write_file(
        "keys.py", "from neuron_core import idempotency_key\ndef key(): return {'key': idempotency_key()}"
    )
    key_role = {"call": "keys:key"}
    roles = {
        "a": PASSTHROUGH_ROLE,
        "b": PASSTHROUGH_ROLE,
        "x": key_role,
        "y": {**key_role, "for_each": "list"},
    }
    workflow = Workflow(name="w", routes=ROUTES, roles=roles)
    run_id = driver.client.submit(workflow, {"list": [0, 0]})
    restore_snapshot, keys_by_order = take_snapshot(driver), []
    for order in ("ab", "ba"):
        restore_snapshot()
        for role in order:
            driver.run_step(workflow, f"w.{role}")
        driver.drain_queues(workflow)
        steps = {step.role: step for step in driver.client.get(run_id).steps}
        keys_by_order.append([step.output["key"] for step in (steps["x"], *steps["y"].items)])
    assert keys_by_order[0] == keys_by_order[1] and len(set(keys_by_order[0])) == 3


def test_resent_decision_does_not_answer_a_different_question(driver):
    approval_role = {**PASSTHROUGH_ROLE, "approval": True}
    workflow = Workflow(
        name="w",
        routes=ROUTES,
        roles={"a": PASSTHROUGH_ROLE, "b": PASSTHROUGH_ROLE, "x": approval_role, "y": approval_role},
    )
    run_id = driver.client.submit(workflow)
    restore_snapshot = take_snapshot(driver)
    for role in "ax":
        driver.run_step(workflow, f"w.{role}")
    waiting_step = StoredRun(driver.store, run_id).steps[-1]
    restore_snapshot()
    for roles in ("", "by"):
        for role in roles:
            driver.run_step(workflow, f"w.{role}")
        with pytest.raises(WrongState, match="no longer waiting"):
            decision = {
                "subject": waiting_step.approval_subject,
                "verdict": "approved",
                "by": None,
                "assignee": None,
            }
            commands.record_decision(
                driver.store, run_id, commands.IdempotentRequest.from_key(None), waiting_step, decision
            )
