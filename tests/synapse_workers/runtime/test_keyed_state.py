"""Tests of a role's keyed `state`, on one real worker."""

import pytest

from tests.support.workflow_worker import run_named_workflow, serve_workflows

ROLES_MODULE = """
import time
from synapse_workers import role_state

def increment_state(payload):
    state = role_state()
    state["seen"] = seen = state.get("seen", 0) + 1
    time.sleep(0.01)
    if payload.get("fail"):
        raise RuntimeError("after changing the state")
    return {"seen": seen, **({"odd": payload["odd"]} if "odd" in payload else {})}
"""
WORKFLOWS = {
    "counter": """routes = ["count -> complete"]
        roles.count = { call = "roles:increment_state", state = "key", retries = 0 }""",
    "unrouted_counter": """routes = ["count -> complete [when=fine]"]
        [roles.count]
        call = "roles:increment_state"
        state = "'all'"
        rules = [{ when = "odd", outcome = "odd" }, { outcome = "fine" }]""",
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with serve_workflows(tmp_path_factory.mktemp("keyed_state"), WORKFLOWS, ROLES_MODULE) as fleet:
        yield fleet


def test_keyed_state_loses_no_update_and_discards_failed_step(fleet):
    assert run_named_workflow(fleet, "counter", key="a", fail=True).status == "failed"
    run_ids = [fleet.client.submit(fleet.workflows["counter"], {"key": "a"}) for _ in range(20)]
    assert sorted(fleet.client.wait(run_id, 60).output["seen"] for run_id in run_ids) == list(range(1, 21))
    assert run_named_workflow(fleet, "counter", key="b").output == {"seen": 1}


def test_step_with_unrouted_outcome_never_saves_state(fleet):
    failed = run_named_workflow(fleet, "unrouted_counter", odd=True)
    fleet.client.retry(failed.run_id)
    assert "no route takes that" in fleet.client.wait(failed.run_id, 60).error
    assert run_named_workflow(fleet, "unrouted_counter", odd=False).output["seen"] == 1
