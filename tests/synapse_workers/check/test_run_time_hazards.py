"""Tests of the warnings about workflows whose runs end early, deadlock, or use a stale or unusable value."""

import pytest

from synapse_workers import Workflow, load_workflow
from synapse_workers.check import check_workflow
from tests.support.checked_workflows import (
    PASS_THROUGH_ROLE,
    WINDOW_ROLE,
    link_workflows,
    list_findings,
    make_function_role,
    make_llm_role,
)

APPROVAL_ROLE = {**PASS_THROUGH_ROLE, "approval": True}
NON_BLANK = {"type": "string", "pattern": r"\S"}
RELEASED = [{"at": "complete", "after": ["release"]}]


def make_workflow(routes, roles, name="w", **keys):
    return Workflow(name=name, routes=routes.replace(";", "\n"), roles=roles, **keys)


@pytest.mark.parametrize(
    ("role", "routed_outcomes", "expected_outcome"),
    [
        (APPROVAL_ROLE, [], "denied"),
        (APPROVAL_ROLE, ["denied"], "timeout"),
        (APPROVAL_ROLE, ["denied", "timeout"], None),
        ({**PASS_THROUGH_ROLE, "approval": {"when": "false"}}, [], None),
        ({"wait": {"signals": ["paid"]}}, [], "timeout"),
        ({"wait": {"for": "1d"}}, [], None),
        ({"workflow": "child.toml"}, [], "failed"),
        ({"workflow": "child.toml"}, ["failed"], None),
    ],
)
def test_unrouted_ending_bypasses_guarantee_at_complete(role, routed_outcomes, expected_outcome):
    routes = "m -> release; release -> complete" + "".join(
        f"; m -> release [when={outcome}]" for outcome in routed_outcomes
    )
    workflow = make_workflow(routes, {"m": role, "release": make_function_role()}, guarantees=RELEASED)
    child = make_workflow("review -> complete", {"review": APPROVAL_ROLE}, name="child")
    report = check_workflow(link_workflows(workflow, child))
    assert list_findings(report) == [("early_ending", "m")] * bool(expected_outcome)
    assert report.guarantees[0].status == ("not_proved" if expected_outcome else "proved")
    assert not expected_outcome or f'"m" ends with "{expected_outcome}"' in report.guarantees[0].reason


def test_ending_after_the_required_role_is_not_reported():
    roles = {"release": make_function_role(), "m": APPROVAL_ROLE}
    assert not check_workflow(
        make_workflow("release -> m; m -> complete", roles, guarantees=RELEASED)
    ).findings


@pytest.mark.parametrize(
    ("routes", "keys", "form_field", "is_stale"),
    [
        ("derive -> review; review -> pay", {}, "total", True),
        ("derive -> review; review -> pay", {}, "note", False),
        ("derive -> review; review -> pay", {}, "payout", False),
        ("derive -> review; review -> pay", {"input": {"note": "string"}}, "total", False),
        ("derive -> review; review -> pay", {"input": {"note": "string"}}, "note", True),
        ("review -> derive; derive -> pay", {}, "total", False),
        ("derive -> review; review -> again; again -> pay", {}, "total", False),
    ],
)
def test_correction_after_derivation_is_reported(routes, keys, form_field, is_stale):
    fields = {"total": "number", "note": "string"}
    derive = make_function_role(output={"payout": "number"}, carry=True, **keys)
    form = {form_field: fields.get(form_field, "number")}
    roles = {"derive": derive, "review": {**PASS_THROUGH_ROLE, "approval": {"form": form}}}
    roles |= {"pay": make_function_role(), **({"again": derive} if "again" in routes else {})}
    report = check_workflow(make_workflow(f"{routes}; pay -> complete", roles, input=fields))
    assert list_findings(report) == [("stale_field", "review")] * is_stale


@pytest.mark.parametrize(("used_field", "is_stale"), [("quote.total", True), ("amount", False)])
@pytest.mark.parametrize("is_parallel", [False, True])
def test_nested_number_is_stale_on_same_or_parallel_branch(is_parallel, used_field, is_stale):
    roles = {
        "derive": make_function_role(output={"quote": {"total": "number"}}, carry=True),
        "review": {**PASS_THROUGH_ROLE, "approval": {"form": {"amount": "number"}, "timeout": 1}},
    }
    routes = "derive -> review; review -> pay"
    if is_parallel:
        routes, roles["join"] = "derive -> join; review -> join; join -> pay", WINDOW_ROLE
        used_field = f"{'derive' if is_stale else 'review'}.{used_field}"
    roles["pay"] = {"rules": [{"tool": "m:pay", "arguments": {"amount": used_field}}]}
    report = check_workflow(make_workflow(f"{routes}; pay -> complete", roles, input={"amount": "number"}))
    assert list_findings(report) == [("stale_field", "review")] * is_stale


PRICING_MODULE = """
    from pydantic import BaseModel, computed_field

    class Price(BaseModel):
        net: float

        @computed_field
        @property
        def gross(self) -> float:
            return self.net * 1.2

    def pay(amount: float): return {}
"""


@pytest.mark.parametrize(
    ("schema", "form", "used_field", "is_stale"),
    [
        ('"pricing:Price"', '{ net = "number" }', "gross", True),
        ('"pricing:Price"', '{ net = "number" }', "net", False),
        ('"pricing:Price"', '{ net = "number", gross = "number" }', "gross", False),
        ('{ price = "pricing:Price" }', '{ price = { net = "number" } }', "price.gross", True),
    ],
)
def test_correction_leaves_computed_field_stale(write_project, schema, form, used_field, is_stale):
    workflow = f"""
        input = {schema}
        routes = ["review -> pay", "pay -> complete"]
        roles.review = {{ rules = [{{}}], approval.form = {form} }}
        roles.pay.rules = [{{ tool = "pricing:pay", arguments.amount = "{used_field}" }}]
    """
    report = check_workflow(load_workflow(write_project(workflow, pricing=PRICING_MODULE)))
    assert list_findings(report) == [("stale_field", "review")] * is_stale


def test_correction_of_one_argument_leaves_another_stale():
    rule = {"tool": "m:pay", "arguments": {"total": "total", "payout": "total - 750"}}
    role = {"rules": [rule], "approval": {"tools": ["pay"], "form": {"total": "number"}}}
    report = check_workflow(make_workflow("m -> complete", {"m": role}, input={"total": "number"}))
    assert list_findings(report) == [("stale_field", "m")]


@pytest.mark.parametrize(
    ("role", "is_recursive", "can_deadlock"),
    [
        ({"workflow": "child.toml", "limit": {"concurrency": 9}}, True, True),
        ({"workflow": "child.toml", "limit": {"concurrency": 1}}, False, False),
        ({"workflow": "child.toml", "limit": {"per_minute": 1}}, True, False),
        (make_llm_role(tools=["workflow:child.toml"], memory="'all'"), True, True),
    ],
)
def test_deadlock_through_child_is_reported(role, is_recursive, can_deadlock):
    parent = make_workflow("m -> complete; m -> complete [when=exhausted]", {"m": {**role, "max_visits": 2}})
    child_role = {"workflow": "w.toml"} if is_recursive else PASS_THROUGH_ROLE
    child = make_workflow("n -> complete", {"n": child_role}, name="child", description="A subtask.")
    report = check_workflow(link_workflows(parent, child))
    assert list_findings(report) == [("self_deadlock", "m")] * can_deadlock


@pytest.mark.parametrize(
    ("role", "extra_route", "is_reported"),
    [
        ({**PASS_THROUGH_ROLE, "limit": {"per_minute": 1}}, "", False),
        ({**PASS_THROUGH_ROLE, "limit": {"per_minute": 1}}, "; both -> complete [when=timeout]", True),
        ({"workflow": "child.toml"}, "", True),
        (make_llm_role(model="openai:m"), "", True),
    ],
)
def test_limit_that_can_time_out_window_is_reported(role, extra_route, is_reported):
    roles = {"m": role, "other": PASS_THROUGH_ROLE, "both": WINDOW_ROLE}
    routes = f"m -> both; other -> both; both -> complete{extra_route}"
    parent = make_workflow(routes, roles, models={"openai:m": {"per_minute": 1}})
    child = make_workflow("n -> complete", {"n": {**PASS_THROUGH_ROLE, "limit": {"concurrency": 1}}}, "child")
    report = check_workflow(link_workflows(parent, child))
    assert list_findings(report) == [("outlasts_window", "m")] * is_reported


def make_policy_role(condition):
    return make_llm_role(tools=["m:pay"], policies=[{"tool": "pay", "require": condition}])


@pytest.mark.parametrize(
    ("role", "failing_schema", "safe_schema"),
    [
        (make_llm_role(memory="v"), {"type": "string", "minLength": 1}, NON_BLANK),
        (make_function_role(approval={"assignee": "v"}), "string", NON_BLANK),
        ({"wait": {"signals": ["paid"], "key": "v"}}, "string", {"type": "string", "minLength": 1}),
        ({"wait": {"until": "v"}}, "string", {"enum": ["2030-01-31T09:00:00Z"]}),
        (make_function_role(host="v.lower()"), {"type": ["string", "number"]}, "string"),
        (make_function_role(limit={"key": "v + '-eu'", "concurrency": 1}), "integer", "string"),
        (make_function_role(approval={"show": ["1 / v"]}), "integer", {"type": "integer", "minimum": 1}),
        (make_policy_role("amount <= input.v"), {"type": ["number", "null"]}, "number"),
        (make_policy_role("amount <= 9 / input.v"), "integer", {"type": "integer", "minimum": 1}),
        (make_llm_role(finish={"require": "len(text) <= len(input.v)"}), "integer", "string"),
    ],
)
def test_unusable_value_is_reported_until_schema_excludes_it(role, failing_schema, safe_schema):
    failing, safe = (
        check_workflow(make_workflow("m -> complete", {"m": role}, input={"v": schema}))
        for schema in (failing_schema, safe_schema)
    )
    assert (list_findings(failing), failing.ok) == ([("unusable_value", "m")], True)
    assert "v" in failing.findings[0].input
    assert not safe.findings


@pytest.mark.parametrize(
    ("routes", "roles"),
    [
        ("m -> complete", {"m": make_policy_role("not has(input.limit) or amount <= input.limit")}),
        ("m -> complete", {"m": make_function_role(host="v if has(limit) else 'a'")}),
        ("m -> complete; m -> complete [when=failed]", {"m": {"wait": {"until": "v"}}}),
        (
            "gate -> m [when=a]; gate -> complete [when=b]; m -> complete",
            {
                "gate": {"rules": [{"when": "is_date(v)", "outcome": "a"}, {"outcome": "b"}]},
                "m": {"wait": {"until": "v"}},
            },
        ),
        (
            "f -> m; m -> complete",
            {"f": make_function_role(output={"due": "string"}), "m": {"wait": {"until": "due"}}},
        ),
    ],
)
def test_guarded_or_trusted_value_is_not_reported(routes, roles):
    schema = {"type": "object", "properties": {"v": "string", "limit": "number"}, "required": ["v"]}
    assert not check_workflow(make_workflow(routes, roles, input=schema)).findings


def test_invalid_time_from_model_is_reported():
    roles = {"read": make_llm_role(output={"due": "string"}), "m": {"wait": {"until": "due"}}}
    report = check_workflow(make_workflow("read -> m; m -> complete", roles))
    assert list_findings(report) == [("unusable_value", "m")]


def test_failing_label_is_reported():
    keys = {"input": {"order": "integer"}, "labels": {"order": "'no-' + order"}}
    [finding] = check_workflow(make_workflow("m -> complete", {"m": PASS_THROUGH_ROLE}, **keys)).findings
    assert finding.code == "unusable_value" and 'the label "order"' in finding.message
