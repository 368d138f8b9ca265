"""Plain routes and `[when=*]`, in the router, the checker and the graphs."""

import pytest

from synapse_workers import Workflow
from synapse_workers.check import check_workflow, compare_workflows
from synapse_workers.testing import TestClient
from synapse_workers.web.schemas import Graph
from synapse_workers.workflow.migration import StepProgress, find_migration_conflict
from synapse_workers.workflow.routing import resolve_targets
from tests.support.checked_workflows import (
    PASS_THROUGH_ROLE,
    invoke_on_workflow,
    list_findings,
    make_llm_role,
)

SCREEN_ROLE = {"rules": [{"when": "amount > 1000", "outcome": "rejected"}, {}]}
REJECTED_ROUTE = "screen -> complete [when=rejected]"


def make_workflow(*routes, screen=SCREEN_ROLE):
    roles = {"screen": screen, "pay": PASS_THROUGH_ROLE}
    return Workflow(name="w", input={"amount": "number"}, routes=[*routes, "pay -> complete"], roles=roles)


def find_ambiguous_routes(workflow):
    return [finding for finding in check_workflow(workflow).findings if finding.code == "ambiguous_route"]


def test_plain_route_that_takes_a_routed_outcome_is_an_error():
    (finding,) = find_ambiguous_routes(make_workflow("screen -> pay", REJECTED_ROUTE))
    assert (finding.severity, finding.role) == ("error", "screen")
    assert '"screen -> pay [when=done]"' in finding.message
    assert '"screen -> pay [when=*]"' in finding.message


def test_plain_route_is_an_error_when_a_model_may_choose_any_outcome():
    screen = make_llm_role(output={"verdict": "string"}, outcome_field="verdict")
    assert find_ambiguous_routes(make_workflow("screen -> pay", REJECTED_ROUTE, screen=screen))


@pytest.mark.parametrize(
    "routes",
    [
        ("screen -> pay [when=done]", REJECTED_ROUTE),
        ("screen -> pay [when=*]", REJECTED_ROUTE),
        ("screen -> pay", "screen -> complete [when=failed]"),
        ("screen -> pay", "screen -> pay [when=rejected]"),
    ],
)
def test_unambiguous_routes_are_accepted(routes):
    assert not find_ambiguous_routes(make_workflow(*routes))


def test_wildcard_takes_only_ordinary_outcomes():
    workflow = make_workflow("screen -> pay [when=*]")
    assert list_findings(check_workflow(workflow)) == []
    assert resolve_targets(workflow, "screen", "failed") == []
    with TestClient() as client:
        for amount in (5, 5000):
            run = client.wait(client.submit(workflow, {"amount": amount}))
            assert (run.status, [step.role for step in run.steps]) == ("completed", ["screen", "pay"])


def test_replacing_a_plain_route_with_a_wildcard_changes_no_run():
    old, new = (make_workflow(f"screen -> pay{suffix}", REJECTED_ROUTE) for suffix in ("", " [when=*]"))
    assert compare_workflows(new, old).same
    assert find_migration_conflict(old, new, [StepProgress("screen", "rejected", False)]) is None
    assert not compare_workflows(make_workflow("screen -> pay [when=done]", REJECTED_ROUTE), new).same


def test_stored_route_for_the_literal_outcome_asterisk_keeps_its_routing():
    stored_json = make_workflow("screen -> pay [when=star]").stored_json.replace("star", "*")
    workflow = Workflow.model_validate_json(stored_json)
    assert [resolve_targets(workflow, "screen", outcome) for outcome in ("*", "done")] == [["pay"], []]


def test_graphs_label_a_wildcard(tmp_path):
    graph = Graph.from_workflow(make_workflow("screen -> pay [when=*]"), is_startable=True)
    assert [(route.when, route.exceptional) for route in graph.routes if route.source == "screen"] == [
        ("*", False)
    ]
    assert graph.roles[0].outcomes == ["done", "rejected"]
    text = 'routes = ["a -> complete [when=*]"]\nroles.a.rules = [{}]'
    assert 'r0 -->|"#42;"| complete' in invoke_on_workflow(tmp_path, text, "graph").output
