"""Tests of how a role's function runs: timeouts, coroutines and fairness, on one real worker."""

import pytest

from tests.support.workflow_worker import PASSTHROUGH, run_named_workflow, serve_workflows

ROLES_MODULE = """
import asyncio, time
from neuron_core import idempotency_key

def spin_forever(payload):
    while True:
        pass

def sleep_forever(payload):
    time.sleep(600)

async def sleep_async(payload):
    await asyncio.sleep(payload["seconds"])
    return {"key": idempotency_key()}

def return_coroutine(payload):
    return sleep_async(payload)

def run_event_loop(payload):
    return asyncio.run(sleep_async({"seconds": 0}))
"""
WORKFLOWS = {
    "busy_loop": f"""routes = ["spin -> complete", "spin -> rescue [when=failed]", "rescue -> complete"]
        roles.spin = {{ call = "roles:spin_forever", timeout = 0.2, retries = 0 }}
        roles.rescue.{PASSTHROUGH}""",
    "stuck": """routes = ["stuck -> complete"]
        roles.stuck = { call = "roles:sleep_forever", timeout = 0.2, retries = 0 }""",
    "coroutines": """routes = ["return_coroutine -> run_event_loop", "run_event_loop -> complete"]
        roles.return_coroutine = { call = "roles:return_coroutine", timeout = 2, retries = 0 }
        roles.run_event_loop.call = "roles:run_event_loop" """,
    "endless": f"""routes = ["start -> lap", "lap -> lap", "lap -> complete [when=exhausted]"]
        roles.lap = {{ {PASSTHROUGH}, max_visits = 1_000_000 }}""",
    "gap": """routes = ["gate -> complete [when=big]"]
        roles.gate.rules = [{ when = "n > 5", outcome = "big" }, { when = "n < 5", outcome = "small" }]""",
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with serve_workflows(tmp_path_factory.mktemp("attempt_runner"), WORKFLOWS, ROLES_MODULE) as fleet:
        yield fleet


def test_timeout_stops_busy_loop_and_failure_is_routed(fleet):
    finished = run_named_workflow(fleet, "busy_loop", n=1)
    assert [(step.role, step.status) for step in finished.steps] == [
        ("spin", "failed"),
        ("rescue", "completed"),
    ]
    assert (
        finished.output["n"] == 1
        and finished.output["failed_role"] == "spin"
        and "timed out" in finished.output["error"]
    )


def test_functions_blocked_in_system_call_time_out_and_free_their_slots(fleet):
    run_ids = [fleet.client.submit(fleet.workflows["stuck"]) for _ in range(20)]
    assert all("timed out" in fleet.client.wait(run_id, 60).error for run_id in run_ids)


def test_sync_function_may_return_coroutine_or_run_own_event_loop(fleet):
    assert (
        len({step.output["key"] for step in run_named_workflow(fleet, "coroutines", seconds=0.01).steps}) == 2
    )
    assert "timed out" in run_named_workflow(fleet, "coroutines", seconds=600).error


def test_busy_runs_do_not_starve_other_queues(fleet):
    busy_run_ids = [fleet.client.submit(fleet.workflows["endless"]) for _ in range(20)]
    assert run_named_workflow(fleet, "gap", n=6).status == "completed"
    for run_id in busy_run_ids:
        fleet.client.cancel(run_id)
