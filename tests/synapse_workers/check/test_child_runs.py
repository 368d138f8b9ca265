"""Proofs that follow values and taint through child workflows, and real runs that confirm them."""

import pytest

from synapse_workers import Workflow, load_workflow
from synapse_workers.check import check_workflow, compare_workflows
from synapse_workers.testing import TestClient
from tests.support.checked_workflows import (
    PASS_THROUGH_ROLE,
    WINDOW_ROLE,
    X_AT_MOST_100,
    X_HIDDEN,
    X_INPUT,
    X_NOT_FROM_MODEL,
    link_workflows,
    list_findings,
    make_function_role,
    make_guaranteed_workflow,
    make_llm_role,
    make_rules_role,
)

CHILD_ROLE, CHILD_TOOL_ROLE = {"workflow": "c.toml"}, {"rules": [{"tool": "workflow:c.toml"}]}


def make_child_workflow(routes="n -> complete", guarantees=(), input=X_INPUT, **roles):
    return Workflow(
        name="c", input=input, routes=routes.replace(";", "\n"), roles=roles, guarantees=guarantees
    )


def get_guarantee_statuses(workflow):
    return [verdict.status for verdict in check_workflow(workflow).guarantees]


@pytest.mark.parametrize("role", [CHILD_ROLE, CHILD_TOOL_ROLE])
@pytest.mark.parametrize(("limit", "status"), [(100, "proved"), (101, "broken")])
def test_child_path_condition_reaches_parent(role, limit, status):
    cap = make_function_role(output={"x": {"const": 0}})
    child_workflow = make_child_workflow(
        "n -> complete [when=a]; n -> cap [when=b]; cap -> complete",
        n=make_rules_role(f"x <= {limit}", None),
        cap=cap,
    )
    assert get_guarantee_statuses(
        link_workflows(make_guaranteed_workflow(X_AT_MOST_100, "m -> pay", m=role), child_workflow)
    ) == [status]


@pytest.mark.parametrize("role", [CHILD_ROLE, CHILD_TOOL_ROLE, {**CHILD_ROLE, "carry": True}])
@pytest.mark.parametrize(("field", "status"), [("y", "proved"), ("x", "broken")])
def test_model_taint_propagates_out_of_child(role, field, status):
    workflow = link_workflows(
        make_guaranteed_workflow(X_NOT_FROM_MODEL, "m -> pay", m=role),
        make_child_workflow(n=make_llm_role(output={field: "number"}, carry=True)),
    )
    assert get_guarantee_statuses(workflow) == [status]
    with TestClient(replies={"n": [{field: 2}]}, calls={"pay": lambda _: {}}) as client:
        run = client.get(client.submit(workflow, {"x": 1}))
    assert run.status == {"proved": "completed", "broken": "failed"}[status]


@pytest.mark.parametrize(
    ("routes", "roles", "replies"),
    [
        ("m -> o; o -> complete", {"m": make_llm_role(output=X_INPUT), "o": CHILD_ROLE}, [{"x": 2}]),
        ("m -> complete", {"m": make_llm_role(tools=["workflow:c.toml"])}, [["c", {"x": 2}]]),
    ],
)
def test_parent_model_breaks_child_guarantee(routes, roles, replies):
    child_workflow = make_child_workflow(
        "pay -> complete", [{"name": "Own", **X_NOT_FROM_MODEL}], pay=make_function_role()
    )
    workflow = link_workflows(
        Workflow(name="w", routes=routes.replace(";", "\n"), roles=roles), child_workflow
    )
    assert (get_guarantee_statuses(child_workflow), get_guarantee_statuses(workflow)) == (
        ["proved"],
        ["broken"],
    )
    with TestClient(replies={"m": replies}, calls={"pay": (payments := []).append}) as client:
        assert 'The guarantee "Own"' in client.get(client.submit(workflow, {})).error
    assert payments == []


@pytest.mark.parametrize("role", [CHILD_ROLE, CHILD_TOOL_ROLE, {**CHILD_ROLE, "for_each": "[1]"}])
@pytest.mark.parametrize(("sees", "status"), [("o", "proved"), ("n", "broken")])
def test_hidden_field_is_hidden_from_child_models(role, sees, status):
    roles = {
        "n": PASS_THROUGH_ROLE,
        "o": make_function_role(output={"y": "number"}),
        "w": WINDOW_ROLE,
        "read": make_llm_role(sees=[sees]),
    }
    workflow = link_workflows(
        make_guaranteed_workflow(X_HIDDEN, "m -> complete", m=role),
        make_child_workflow("n -> w; o -> w; w -> read; read -> complete", **roles),
    )
    assert get_guarantee_statuses(workflow) == [status]
    replies = {"read": ["Read."] * (status == "proved")}
    with TestClient(replies=replies, calls={"o": lambda _: {"y": 1}}) as client:
        run = client.get(client.submit(workflow, {"x": 1}))
    assert ('a model is shown "x"' in (run.error or "")) == (status == "broken")


@pytest.mark.parametrize(("field", "status"), [("y", "proved"), ("x", "broken")])
def test_child_tool_output_is_visible_to_model(field, status):
    parent = make_guaranteed_workflow(
        X_HIDDEN, "m -> complete", m=make_llm_role(tools=["workflow:c.toml"], sees=[])
    )
    assert get_guarantee_statuses(
        link_workflows(parent, make_child_workflow(n=make_function_role(output={field: "number"})))
    ) == [status]


def test_child_error_may_leak_hidden_field():
    parent = make_guaranteed_workflow(
        X_HIDDEN,
        "o -> m; m -> complete; m -> read [when=failed]; read -> complete",
        o=make_function_role(output={"y": "number"}),
        m=CHILD_ROLE,
        read=make_llm_role(sees=["error"]),
    )
    child_workflow = make_child_workflow(
        "n -> g; g -> complete", input=None, n=make_function_role(output=X_INPUT), g=make_function_role()
    )
    assert get_guarantee_statuses(link_workflows(parent, child_workflow)) == ["broken"]


def test_parent_report_has_child_findings_and_schema_mismatches():
    def check_parent(role, child_workflow):
        return list_findings(
            check_workflow(
                link_workflows(
                    Workflow(name="w", input=X_INPUT, routes="m -> complete", roles={"m": role}),
                    child_workflow,
                )
            )
        )

    assert check_parent(CHILD_ROLE, make_child_workflow(n=make_rules_role("x > 1"))) == [("rule_gap", "m")]
    assert check_parent(CHILD_ROLE, make_child_workflow(n=PASS_THROUGH_ROLE, input={"x": "integer"})) == [
        ("schema_mismatch", "m")
    ]
    assert check_parent(
        CHILD_TOOL_ROLE, make_child_workflow(n=PASS_THROUGH_ROLE, input={"x": "integer"})
    ) == [("schema_mismatch", "m")]
    assert check_parent(
        {**CHILD_ROLE, "output": {"x": "string"}}, make_child_workflow(n=PASS_THROUGH_ROLE)
    ) == [("schema_mismatch", "m")]
    assert (
        check_parent({**CHILD_ROLE, "output": {"y": "string"}}, make_child_workflow(n=make_function_role()))
        == []
    )
    assert check_parent(
        CHILD_ROLE,
        make_child_workflow("pay -> complete", [X_NOT_FROM_MODEL | X_AT_MOST_100], pay=make_function_role()),
    ) == [("broken_guarantee", "m")]


def test_recursion_can_exhaust_visits_and_leaves_taint_unproved():
    routes = "g -> m [when=a]; g -> pay [when=b]; m -> pay"
    workflow = make_guaranteed_workflow(
        X_NOT_FROM_MODEL, routes, g=make_rules_role("x > 0", None), m={"workflow": "w.toml", "max_visits": 3}
    )
    report = check_workflow(link_workflows(workflow))
    assert set(list_findings(report)) == {("unrouted_outcome", "m"), ("not_proved", "pay")}
    assert "starts itself" in report.guarantees[0].reason


def test_child_input_default_does_not_make_proof_vacuous(write_project):
    parent_text = """
        input = { type = "object", properties.x = "number", required = ["x"], additionalProperties = false }
        routes = ["m -> pay", "pay -> complete"]
        roles = { m = { workflow = "c.toml" }, pay = { call = "shapes:Order" } }
        guarantees = [{ at = "pay", require = "x <= 100" }]
    """
    child_text = (
        'input = "shapes:Order"\nroutes = ["n -> complete"]\nroles.n.rules = [{ when = "n > 0" }, {}]'
    )
    module_source = "from pydantic import BaseModel\nclass Order(BaseModel):\n    x: float\n    n: int = 1\n"
    write_project(child_text, "c", shapes=module_source)
    assert get_guarantee_statuses(load_workflow(write_project(parent_text))) != ["proved"]


def test_rule_passes_child_only_its_declared_fields():
    guarantee, input_schema = {"at": "pay", "require": "has(y)"}, {**X_INPUT, "y": "number"}
    verdicts = [
        get_guarantee_statuses(
            link_workflows(
                make_guaranteed_workflow(guarantee, "m -> pay", input_schema, m=role),
                make_child_workflow(n=PASS_THROUGH_ROLE),
            )
        )
        for role in (CHILD_ROLE, CHILD_TOOL_ROLE)
    ]
    assert verdicts == [["proved"], ["broken"]]


def test_changed_child_is_not_proved_equivalent():
    new, old = (
        link_workflows(
            make_guaranteed_workflow(X_NOT_FROM_MODEL, "m -> pay", m=CHILD_ROLE), make_child_workflow(n=role)
        )
        for role in (PASS_THROUGH_ROLE, make_function_role())
    )
    assert compare_workflows(old, old).same
    assert "its child" in compare_workflows(new, old).open[0]


@pytest.mark.parametrize("role", [CHILD_ROLE, CHILD_TOOL_ROLE])
@pytest.mark.parametrize("guarantee", [X_NOT_FROM_MODEL, X_AT_MOST_100])
@pytest.mark.parametrize("allows_extra_fields", [True, False])
def test_field_that_child_model_adds_overrides_carried_field(role, guarantee, allows_extra_fields):
    output = {"type": "object", "properties": {"note": "string"}, "additionalProperties": allows_extra_fields}
    parent = make_guaranteed_workflow(
        guarantee, "m -> pay", {"x": {"type": "number", "maximum": 100}}, m={**role, "carry": True}
    )
    workflow = link_workflows(parent, make_child_workflow(n=make_llm_role(output=output)))
    assert (get_guarantee_statuses(workflow) == ["proved"]) is not allows_extra_fields


@pytest.mark.parametrize(("schema", "status"), [("object", "not_proved"), ({"sku": "string"}, "proved")])
def test_free_form_object_that_child_model_sees_is_not_proved(schema, status):
    parent = make_guaranteed_workflow(X_HIDDEN, "m -> pay", {**X_INPUT, "data": schema}, m=CHILD_ROLE)
    child_workflow = make_child_workflow(n=make_llm_role(sees=["data"]))
    assert get_guarantee_statuses(link_workflows(parent, child_workflow)) == [status]
