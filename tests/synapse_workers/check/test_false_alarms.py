"""Tests that correct workflows are proved, and that the monitor agrees with the proof."""

import pytest

from synapse_workers import Workflow
from synapse_workers.check import check_workflow
from synapse_workers.check.encoding.workflow_encoder import WorkflowEncoder
from synapse_workers.testing import TestClient
from synapse_workers.workflow.loader import read_workflow
from tests.support.checked_workflows import (
    PASS_THROUGH_ROLE,
    WINDOW_ROLE,
    X_HIDDEN,
    get_verdict,
    make_function_role,
    make_llm_role,
    make_rules_role,
)

PAYOUT_WORKFLOW = """
    input = { amount = "number" }
    routes = ["review -> both", "stock -> both", "both -> pay", "both -> complete [when=timeout]",
              "pay -> complete"]
    [roles]
    review = { rules = [{}], approval = true }
    stock = { rules = [{}] }
    both = { aggregate = { timeout = "2d" } }
    pay = { rules = [{}] }
    [[guarantees]]
    at = "pay"
    require = "approved('review', review.amount)"
"""
AGENT_WORKFLOW = """
    routes = ["agent -> complete"]
    [roles.agent]
    prompt = "Help."
    tools = ["shop:refund", "shop:notify"]
    [[guarantees]]
    at = "agent.refund"
    require = "calls.refund == 0 and calls.notify == 0"
"""
SHOP_MODULE = '''
def refund(amount: int):
    """Refund an order."""
    return {}

def notify():
    """Notify the customer."""
    return {}
'''


def test_approval_behind_window_ignores_input_field_named_after_role(write_project):
    path = write_project(PAYOUT_WORKFLOW)
    assert check_workflow(read_workflow(path)).guarantees[0].status == "proved"
    with TestClient() as client:
        run_id = client.submit(path, {"amount": 5, "review": {"amount": 7}})
        client.approve(run_id)
        assert client.get(run_id).status == "completed"


def test_approval_after_window_reads_window_output():
    verdict = get_verdict(
        {"at": "pay", "require": "approved('review', a.x)"},
        "a -> both; b -> both; both -> review; review -> pay",
        a=PASS_THROUGH_ROLE,
        b=PASS_THROUGH_ROLE,
        both=WINDOW_ROLE,
        review={**PASS_THROUGH_ROLE, "approval": True},
    )
    assert verdict.status == "proved"


@pytest.mark.parametrize(
    ("require", "expected_status"),
    [
        ("calls.refund <= 1", "proved"),
        ("calls.refund == 0", "broken"),
        ("calls.notify <= 1", "proved"),
        ("calls.notify == 0", "broken"),
        ("arguments.amount <= input.x", "proved"),
    ],
)
def test_guarantee_reads_what_a_policy_reads(require, expected_status):
    policies = [
        {"tool": "refund", "require": "calls.refund < 2 and amount <= input.x"},
        {"tool": "notify", "require": "calls.notify == 0"},
    ]
    verdict = get_verdict(
        {"at": "agent.refund", "require": require},
        "agent -> complete",
        agent=make_llm_role(tools=["m:refund", "m:notify"], policies=policies),
    )
    assert verdict.status == expected_status


@pytest.mark.parametrize(
    ("tools", "expected_status"),
    [(["refund", "notify"], "completed"), (["refund", "refund"], "failed"), (["notify", "refund"], "failed")],
)
def test_monitor_counts_earlier_calls(write_project, tmp_path, tools, expected_status):
    (tmp_path / "shop.py").write_text(SHOP_MODULE)
    calls = [[tool, {"amount": index} if tool == "refund" else {}] for index, tool in enumerate(tools)]
    replies = [*calls, "Done."] if expected_status == "completed" else calls
    with TestClient(replies={"agent": replies}) as client:
        run = client.get(client.submit(write_project(AGENT_WORKFLOW), {}))
    assert run.status == expected_status
    assert ("would be broken" in (run.error or "")) == (expected_status == "failed")


def test_taint_labels_stay_bounded_in_a_cycle_around_a_window():
    workflow = Workflow(
        name="w",
        input={"x": "number"},
        routes="start -> a\na -> b\na -> both\nb -> both\nboth -> f\nf -> gate\n"
        "gate -> a [when=a]\ngate -> complete [when=b]",
        roles={
            "a": PASS_THROUGH_ROLE,
            "b": PASS_THROUGH_ROLE,
            "both": WINDOW_ROLE,
            "f": make_function_role(carry=True),
            "gate": make_rules_role("has(y)", None, max_visits=12),
        },
        guarantees=[X_HIDDEN],
    )
    assert max(len(visit.taint.labels) for visit in WorkflowEncoder(workflow).all_visits["gate"]) < 200
