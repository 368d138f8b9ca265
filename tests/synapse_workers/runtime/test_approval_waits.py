"""Tests of steps and tool calls that wait for an approval, on one real worker."""

import pytest

from synapse_workers import WrongState
from tests.support.fleet import wait_until
from tests.support.workflow_worker import PASSTHROUGH, run_named_workflow, serve_workflows

ROLES_MODULE = """
def refund(amount: int):
    return {"refunded": amount}
"""
WORKFLOWS = {
    "role_approval": f"""routes = ["pay -> complete", "pay -> complete [when=denied]"]
        roles.pay = {{ {PASSTHROUGH}, approval = {{ when = "amount > 10" }} }}""",
    "short_timeout": f"""routes = ["pay -> complete"]
        roles.pay = {{ {PASSTHROUGH}, approval = {{ timeout = 0.1 }} }}""",
    "tool_approval": """routes = ["pay -> complete"]
        roles.pay = { rules = [{ tool = "roles:refund" }], approval.tools = ["refund"], carry = ["who"] }""",
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with serve_workflows(tmp_path_factory.mktemp("approval_waits"), WORKFLOWS, ROLES_MODULE) as fleet:
        yield fleet


def submit_and_await_approval(fleet, name, **payload):
    run_id = fleet.client.submit(fleet.workflows[name], payload)
    wait_until(lambda: fleet.client.get(run_id).status == "waiting")
    return run_id


@pytest.mark.parametrize(("action", "outcome"), [("approve", "done"), ("deny", "denied")])
def test_approver_decides_whether_role_runs(fleet, action, outcome):
    run_id = submit_and_await_approval(fleet, "role_approval", amount=50)
    assert fleet.run_command("runs", action, run_id).returncode == 0
    (step,) = fleet.client.wait(run_id, 60).steps
    assert (step.outcome, step.attempts) == (outcome, 1)
    with pytest.raises(WrongState):
        fleet.client.approve(run_id)


def test_approval_is_skipped_when_condition_is_false(fleet):
    assert run_named_workflow(fleet, "role_approval", amount=5).status == "completed"


def test_approval_timeout_fails_run_and_retry_requests_again(fleet):
    failed = run_named_workflow(fleet, "short_timeout")
    assert "nobody approved pay" in failed.error
    fleet.client.retry(failed.run_id)
    assert [event.type for event in fleet.client.events(failed.run_id)].count("asked") == 2


def test_tool_waits_for_approval_of_its_arguments(fleet):
    run_id = submit_and_await_approval(fleet, "tool_approval", amount=7, who="ann")
    assert '"amount": 7' in fleet.client.get(run_id).steps[0].waiting_for
    fleet.client.approve(run_id)
    assert fleet.client.wait(run_id, 60).output == {"who": "ann", "refunded": 7}
