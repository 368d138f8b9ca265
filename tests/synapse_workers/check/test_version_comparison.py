"""`synapse check NEW --against OLD`, and `--running`."""

import json

import pytest

from synapse_workers import Workflow
from synapse_workers.check import compare_workflows
from synapse_workers.testing import TestClient
from synapse_workers.upgrades import find_incompatible_runs
from tests.support.checked_workflows import (
    PASS_THROUGH_ROLE,
    invoke_on_workflow,
    make_function_role,
    make_rules_role,
)

ROUTES = "m -> g; g -> review [when=a]; g -> pay [when=b]; review -> pay; pay -> complete"
ROLES = {
    "m": make_function_role(output={"y": "integer"}, carry=True),
    "g": make_rules_role("x + y > 100", None),
}
ROLES |= {"review": {**PASS_THROUGH_ROLE, "approval": True}, "pay": make_function_role()}
WORKFLOW_TEXT = """
name = "w"
input = { x = "integer" }
routes = ["gate -> review [when=large]", "gate -> complete [when=small]", "review -> complete"]
roles.gate.rules = [{ when = "x > 100", outcome = "large" }, { outcome = "small" }]
roles.review = { rules = [{}], approval = true }
"""


def make_version(routes=ROUTES, x="integer", **roles):
    roles = {name: role for name, role in (ROLES | roles).items() if role}
    return Workflow(name="w", input={"x": x}, routes=routes.replace(";", "\n"), roles=roles)


@pytest.mark.parametrize("rules", [("x + y >= 101", None), ("y > 100 - x", "x + y <= 100")])
def test_equivalent_rules_are_proved_equivalent(rules):
    assert compare_workflows(make_version(g=make_rules_role(*rules)), make_version()).same


@pytest.mark.parametrize(
    ("new", "routes"),
    [
        (
            make_version(g=make_rules_role("x + y > 101", None)),
            {"g -> review", "g -> pay", "review -> pay", "pay -> complete"},
        ),
        (make_version(review=PASS_THROUGH_ROLE), {"review -> pay", "pay -> complete"}),
        (make_version(ROUTES + "; review -> complete [when=denied]"), {"review -> complete"}),
        (make_version(x={"type": "integer", "minimum": 0}), {"start -> m"}),
    ],
)
def test_every_changed_route_is_reported(new, routes):
    comparison = compare_workflows(new, make_version())
    assert ({change.route for change in comparison.changes}, comparison.open) == (routes, ())


def test_changed_function_is_not_proved_equivalent():
    comparison = compare_workflows(make_version(m={**ROLES["m"], "call": "m:other"}), make_version())
    assert (comparison.same, comparison.changes) == (False, ())
    assert comparison.open[0].startswith('"m" differs in call')


def test_changed_route_is_printed_and_fails_only_strict_check(tmp_path):
    (tmp_path / "old.toml").write_text(WORKFLOW_TEXT)
    arguments = WORKFLOW_TEXT.replace("100", "101"), "check", "--against", str(tmp_path / "old.toml")
    result = invoke_on_workflow(tmp_path, *arguments)
    assert (result.exit_code, invoke_on_workflow(tmp_path, *arguments, "--strict").exit_code) == (0, 1)
    assert 'changed: gate -> review is no longer taken\n    example: {"x": 101}' in result.output


def test_run_is_stranded_only_if_it_can_reach_removed_code():
    with TestClient(calls={"m": lambda _: {"y": 0}, "pay": lambda _: {}}) as client:
        waiting_run_id, _ = (client.submit(make_version(), {"x": x}) for x in (500, 5))

        def get_missing_requirements(new):
            return {run.run_id: run.missing_requirements for run in find_incompatible_runs(client, new, "w")}

        assert get_missing_requirements(make_version(ROUTES.partition(";")[2], m=None)) == {}
        assert get_missing_requirements(make_version(m={"call": "m:new"}, pay={"call": "m:new"})) == {
            waiting_run_id: ["m:f"]
        }


def test_running_option_lists_stranded_run_from_redis(fleet, tmp_path):
    (tmp_path / "old.toml").write_text(WORKFLOW_TEXT)
    (tmp_path / "new.toml").write_text(WORKFLOW_TEXT.replace("review", "audit"))
    run_id = fleet.client.submit(tmp_path / "old.toml", {"x": 500})
    result = fleet.run_command("check", tmp_path / "new.toml", "--running", "--json")
    [run] = json.loads(result.stdout)["stranded"]
    assert (result.returncode, run["needs"]) == (1, ['the role "review"'])
    assert run["run_id"] == run_id


@pytest.mark.parametrize(
    ("role", "change", "expected_key"),
    [
        ({"aggregate": {"timeout": "2h"}}, {"aggregate": {"timeout": "1s"}}, "aggregate.timeout"),
        (ROLES["review"], {"approval": {"timeout": "1s"}}, "approval.timeout"),
        ({"wait": {"for": "1h"}}, {"wait": {"for": "3h"}}, "wait"),
        *(
            (make_function_role(), {key: 7}, key)
            for key in ("timeout", "expires", "retries", "backoff", "tool_timeout")
        ),
        (make_function_role(), {"limit": {"per_minute": 1}}, "limit"),
    ],
)
def test_changed_timing_or_retries_is_not_proved_equivalent(role, change, expected_key):
    assert compare_workflows(make_version(review=role), make_version(review=role)).same
    comparison = compare_workflows(make_version(review=role | change), make_version(review=role))
    assert not comparison.same
    assert comparison.open[0].startswith(f'"review" differs in {expected_key},')
