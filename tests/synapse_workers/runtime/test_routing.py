"""Tests of cycles, unrouted outcomes and host pinning, on one real worker."""

import pytest

from tests.support.fleet import wait_until
from tests.support.workflow_worker import PASSTHROUGH, run_named_workflow, serve_workflows

ROLES_MODULE = """
def count_laps(payload):
    return {"laps": payload.get("laps", payload.get("left", {}).get("laps", 0)) + 1}
"""
WORKFLOWS = {
    "cycle": f"""routes = ["start -> draft", "draft -> left", "draft -> right", "left -> join",
        "right -> join",
                  "join -> draft", "draft -> complete [when=exhausted]"]
        roles.draft = {{ call = "roles:count_laps", max_visits = 3 }}
        roles.left.{PASSTHROUGH}
        roles.right.{PASSTHROUGH}
        roles.join.aggregate = {{ timeout = "30s" }}""",
    "gap": """routes = ["gate -> complete [when=big]"]
        roles.gate.rules = [{ when = "n > 5", outcome = "big" }, { when = "n < 5", outcome = "small" }]""",
    "starved": f"""routes = ["gate -> a [when=a]", "gate -> b [when=b]", "a -> join", "b -> join",
        "join -> complete"]
        roles.gate.rules = [{{ outcome = "a" }}]
        roles.a.{PASSTHROUGH}
        roles.b.{PASSTHROUGH}
        roles.join.aggregate = {{ timeout = 0.1 }}""",
    "pinned": f"""routes = ["probe -> complete"]
        roles.probe = {{ {PASSTHROUGH}, host = "host", expires = "2s" }}""",
    "expiring": f"""routes = ["start -> probe", "probe -> probe [when=failed]",
        "probe -> complete [when=done]", "probe -> complete [when=exhausted]"]
        roles.probe = {{ {PASSTHROUGH}, host = "host", expires = 0.1, max_visits = 1 }}""",
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with serve_workflows(
        tmp_path_factory.mktemp("routing"), WORKFLOWS, ROLES_MODULE, "--host", "here"
    ) as fleet:
        yield fleet


def test_cycle_through_window_stops_at_visit_limit(fleet):
    finished = run_named_workflow(fleet, "cycle")
    assert finished.output == {"left": {"laps": 3}, "right": {"laps": 3}}
    assert [step.outcome for step in finished.steps if step.role == "draft"] == ["done"] * 3 + ["exhausted"]


def test_rule_gap_and_unrouted_outcome_fail_run_with_reason(fleet):
    assert 'No rule applies to the payload {"n": 5}' in run_named_workflow(fleet, "gap", n=5).error
    assert "[when=small]" in run_named_workflow(fleet, "gap", n=1).error


def test_unrouted_window_timeout_fails_run_and_names_missing_source(fleet):
    failed = run_named_workflow(fleet, "starved")
    assert "received no payload from b" in failed.error
    assert (failed.steps[-1].outcome, failed.steps[-1].output["missing"]) == ("timeout", ["b"])


def test_pinned_role_runs_only_on_its_host_and_expired_queue_is_removed(fleet):
    assert run_named_workflow(fleet, "pinned", host="here").status == "completed"
    assert (
        "no worker took it from the queue pinned.probe@there"
        in run_named_workflow(fleet, "pinned", host="there").error
    )
    wait_until(lambda: not fleet.server.client.exists("pinned.probe@there"))


def test_visit_limit_applies_before_queue_expiry(fleet):
    finished = run_named_workflow(fleet, "expiring", host="absent")
    assert [step.outcome for step in finished.steps] == ["failed", "exhausted"]
