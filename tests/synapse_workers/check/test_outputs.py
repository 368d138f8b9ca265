"""Tests of runs in which several branches reach `complete`."""

import pytest

from synapse_workers import load_workflow
from synapse_workers.check import check_workflow
from synapse_workers.testing import TestClient
from tests.support.checked_workflows import list_findings

TWO_BRANCH_WORKFLOW = """
    input = {{ amount = "number" }}
    routes = {routes}
    [roles]
    fast = {{ rules = [{{ when = "amount > 5", outcome = "large" }}, {{ outcome = "small" }}] }}
    slow = {{ wait = {{ for = "1h" }} }}
    mail = {{ call = "mailer:send_mail" }}
"""
MAILER_MODULE = "def send_mail(payload): return {'sent': True}"
FAST_ROUTE, SLOW_ROUTES = ["fast -> complete"], ["slow -> mail", "mail -> complete"]


@pytest.mark.parametrize(
    ("routes", "expected_output", "discarded_role"),
    [(FAST_ROUTE + SLOW_ROUTES, {"amount": 1}, "mail"), (SLOW_ROUTES + FAST_ROUTE, {"sent": True}, "fast")],
)
def test_first_listed_route_provides_output(write_project, routes, expected_output, discarded_role):
    path = write_project(TWO_BRANCH_WORKFLOW.format(routes=routes), mailer=MAILER_MODULE)
    report = check_workflow(load_workflow(path))
    assert list_findings(report) == [("multiple_outputs", discarded_role)]
    assert {step.role for step in report.findings[0].path} == {"fast", "slow", "mail"}
    with TestClient() as client:
        run_id = client.submit(path, {"amount": 1})
        client.advance("2h")
        assert client.get(run_id).output == expected_output


def test_exclusive_branches_are_not_reported(write_project):
    routes = ["fast -> complete [when=small]", "fast -> slow [when=large]", *SLOW_ROUTES]
    path = write_project(TWO_BRANCH_WORKFLOW.format(routes=routes), mailer=MAILER_MODULE)
    assert list_findings(check_workflow(load_workflow(path))) == []


def run_branches(write_project, routes, delays):
    """Return the output of a run in which each role in `delays` waits that long and then passes `last`."""
    roles = "".join(
        f'roles.wait_{name}.wait.for = "{delay}"\nroles.{name}.call = "branches:mark_{name}"\n'
        for name, delay in delays.items()
    )
    module = "".join(f"def mark_{name}(payload): return {{'branch': '{name}'}}\n" for name in delays)
    routes = [*routes, *(f"wait_{name} -> {name}" for name in delays), "last -> complete"]
    roles += "roles.last.rules = [{}]\nroles.extra.rules = [{}]\n"
    with TestClient() as client:
        run = client.wait(client.submit(write_project(f"routes = {routes}\n{roles}", branches=module)))
    assert [step.role for step in run.steps].count("last") == 2
    return run.output


@pytest.mark.parametrize(
    ("routes", "expected_branches"),
    [
        (["a -> extra", "b -> extra", "extra -> last"], {"a", "b"}),
        (["a -> extra", "b -> last", "extra -> last"], {"a"}),
    ],
)
def test_output_of_route_taken_twice_does_not_depend_on_timing(write_project, routes, expected_branches):
    outputs = [
        run_branches(write_project, routes, delays)
        for delays in [{"a": "1h", "b": "2h"}, {"a": "2h", "b": "1h"}] * 4
    ]
    assert outputs == [outputs[0]] * 8
    assert outputs[0]["branch"] in expected_branches


def test_last_iteration_of_cycle_provides_output(write_project):
    workflow = """
        routes = [
            "start -> add", "add -> add", "add -> delay", "delay -> complete",
            "add -> complete [when=exhausted]",
        ]
        roles.add = { call = "counter:add_one", max_visits = 3 }
        roles.delay.wait.for = "1h"
    """
    path = write_project(workflow, counter="def add_one(payload): return {'count': payload['count'] + 1}")
    with TestClient() as client:
        assert client.wait(client.submit(path, {"count": 0})).output == {"count": 3}
