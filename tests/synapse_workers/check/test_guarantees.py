"""Each kind of guarantee: its proof, its counterexample, and its enforcement at run time."""

import pytest

from neuron_core import idempotency_key, tool
from synapse_workers import load_workflow
from synapse_workers.check import check_workflow
from synapse_workers.testing import TestClient
from tests.support.checked_workflows import (
    PASS_THROUGH_ROLE,
    WINDOW_ROLE,
    X_AT_MOST_100,
    X_HIDDEN,
    X_INPUT,
    X_NOT_FROM_MODEL,
    get_verdict,
    make_function_role,
    make_guaranteed_workflow,
    make_llm_role,
    make_rules_role,
)

APPROVAL_ROLE = {**PASS_THROUGH_ROLE, "approval": True}
LARGE_X_APPROVED = {"at": "pay", "require": "x <= 100 or approved('review', x)"}


def make_agent_role(require=None, **keys):
    return make_llm_role(
        tools=["m:credit", "m:look"], policies=[{"tool": "credit", "require": require}], **keys
    )


def make_reviewer_role(maximum, **keys):
    return {**PASS_THROUGH_ROLE, "approval": {"form": {"x": {"type": "number", "maximum": maximum}}, **keys}}


ASSIGNEE_BY_SIZE = "'board' if x > 100 else 'team'"
CREDIT_RULES = [{"when": "x <= 100", "tool": "m:credit"}, {}]
LINES_INPUT = {"lines": [{"amount": {"type": "number", "minimum": 0}}]}
TIER_INPUT = {**X_INPUT, "tier": {"enum": ["a", "b"]}}
FINISH_MATCHES_CALLS = {"require": "(verdict == 'paid') == (calls.credit == 1)"}
VERDICT_KEYS = {"output": {"verdict": {"enum": ["paid", "no"]}}, "outcome_field": "verdict", "carry": True}
# Each case has a guarantee, the routes, the input schema, roles with which the guarantee is proved, and
# replacement roles that break it.
GUARANTEE_CASES = {
    "a value changes after its approval": (
        LARGE_X_APPROVED,
        "review -> m; m -> pay",
        X_INPUT,
        {"review": APPROVAL_ROLE, "m": make_function_role(output={"y": "number"}, carry=True)},
        {"m": make_function_role(output=X_INPUT, carry=True)},
    ),
    "an approval is not asked for": (
        LARGE_X_APPROVED,
        "review -> pay",
        X_INPUT,
        {"review": {**PASS_THROUGH_ROLE, "approval": {"when": "x > 100"}}},
        {"review": {**PASS_THROUGH_ROLE, "approval": {"when": "x > 101"}}},
    ),
    "a later round changes the value": (
        X_AT_MOST_100,
        "start -> g; g -> m [when=a]; g -> complete [when=b]; m -> m [when=a]; "
        "m -> complete [when=b]; m -> pay [when=exhausted]",
        X_INPUT,
        {
            "g": make_rules_role("x <= 100", None),
            "m": make_rules_role(
                "y > 0", None, **make_function_role(output={"y": "number"}, carry=True, max_visits=30)
            ),
        },
        {
            "m": make_rules_role(
                "y > 0",
                None,
                **make_function_role(output={"y": "number", **X_INPUT}, carry=True, max_visits=30),
            )
        },
    ),
    "a sum bounds each item": (
        {"at": "pay", "require": "item.amount <= 100"},
        "g -> pay [when=a]; g -> complete [when=b]",
        LINES_INPUT,
        {
            "g": make_rules_role("sum(l.amount for l in lines) <= 100", None),
            "pay": make_function_role(for_each="lines"),
        },
        {"g": make_rules_role("any(l.amount <= 100 for l in lines)", None)},
    ),
    "items each count": (
        {"at": "pay", "at_most": 20},
        "g -> pay [when=a]; g -> complete [when=b]",
        LINES_INPUT,
        {"g": make_rules_role("len(lines) <= 20", None), "pay": make_function_role(for_each="lines")},
        {"g": make_rules_role("len(lines) <= 21", None)},
    ),
    "a table gives the limit": (
        X_AT_MOST_100,
        "g -> pay [when=a]; g -> complete [when=b]",
        TIER_INPUT,
        {"g": make_rules_role("x <= {'a': 10, 'b': 100}[tier]", None)},
        {"g": make_rules_role("x <= {'a': 10, 'b': 101}[tier]", None)},
    ),
    "days between dates": (
        {"at": "pay", "require": "days_between(a, b) < 31"},
        "g -> pay [when=a]; g -> complete [when=b]",
        {"a": "string", "b": "string"},
        {"g": make_rules_role("is_date(a) and is_date(b) and days_between(a, b) <= 30", None)},
        {"g": make_rules_role("is_date(a) and is_date(b) and days_between(b, a) <= 30", None)},
    ),
    "a cycle repeats the work": (
        {"at": "m", "at_most": 3},
        "start -> m; m -> g; g -> m [when=a]; g -> complete [when=b]; m -> complete [when=exhausted]",
        X_INPUT,
        {"m": make_function_role(output=X_INPUT, max_visits=3), "g": make_rules_role("x > 0", None)},
        {"m": make_function_role(output=X_INPUT, max_visits=4)},
    ),
    "a failure route skips a role": (
        {"at": "pay", "after": ["m"]},
        "m -> pay; m -> g [when=failed]; g -> pay [when=a]; g -> complete [when=b]",
        X_INPUT,
        {"m": make_function_role(), "g": make_rules_role("not has(error)", None)},
        {"g": make_rules_role("x > 5", None)},
    ),
    "a window times out without a role": (
        {"at": "pay", "after": ["m"]},
        "m -> w; n -> w; w -> g; w -> g [when=timeout]; g -> pay [when=a]; g -> complete [when=b]",
        X_INPUT,
        {
            "m": make_function_role(),
            "n": make_function_role(),
            "w": WINDOW_ROLE,
            "g": make_rules_role("has(m)", None),
        },
        {"g": make_rules_role("has(n)", None)},
    ),
    "a model supplies a field that was dropped": (
        X_NOT_FROM_MODEL,
        "m -> n; n -> pay",
        X_INPUT,
        {
            "m": make_function_role(output={"y": "number"}, carry=True),
            "n": make_llm_role(output={"v": "string"}, carry=True),
        },
        {"m": make_function_role(output={"y": "number"})},
    ),
    "a model's value passes a window": (
        {"at": "pay", "not_from_model": ["m.x"]},
        "m -> w; n -> w; w -> pay",
        X_INPUT,
        {"m": PASS_THROUGH_ROLE, "n": make_llm_role(output=X_INPUT), "w": WINDOW_ROLE},
        {"m": make_llm_role(output=X_INPUT)},
    ),
    "a model writes the program that a solver answers": (
        {"at": "pay", "not_from_model": ["answer"]},
        "m -> s; s -> pay",
        {"source": "string"},
        {"m": make_function_role(output={"source": "string"}), "s": {"solve": {}}},
        {"m": make_llm_role(output={"source": "string"})},
    ),
    "an error may quote a hidden field": (
        X_HIDDEN,
        "m -> complete; m -> n [when=failed]; n -> complete",
        X_INPUT,
        {"m": make_function_role(), "n": make_llm_role(sees=["failed_role"])},
        {"n": make_llm_role(sees=["error"])},
    ),
    "a window holds a hidden field": (
        X_HIDDEN,
        "m -> w; n -> w; w -> o; o -> complete",
        X_INPUT,
        {
            "m": PASS_THROUGH_ROLE,
            "n": make_function_role(output={"y": "number"}),
            "w": WINDOW_ROLE,
            "o": make_llm_role(sees=["n"]),
        },
        {"o": make_llm_role(sees=["m"])},
    ),
    "a policy counts calls": (
        {"at": "m.credit", "at_most": 2},
        "m -> complete",
        X_INPUT,
        {"m": make_agent_role("calls.credit < 2")},
        {"m": make_agent_role("calls.look < 2")},
    ),
    "a person approves large calls": (
        {"at": "m.credit", "require": "n <= 50 or approved('m.credit')"},
        "m -> complete",
        X_INPUT,
        {"m": make_agent_role(approval={"tools": ["credit"], "when": "n > 50"})},
        {"m": make_agent_role(approval={"tools": ["credit"], "when": "n > 60"})},
    ),
    "finish limits the output": (
        X_AT_MOST_100,
        "m -> pay",
        {"limit": {"type": "number", "maximum": 100}},
        {"m": make_llm_role(output=X_INPUT, finish={"require": "x <= input.limit"})},
        {"m": make_llm_role(output=X_INPUT, finish={"require": "x >= input.limit"})},
    ),
    "finish ties a claim to a policy": (
        X_AT_MOST_100,
        "m -> pay [when=paid]; m -> complete [when=no]",
        X_INPUT,
        {"m": make_agent_role("input.x <= 100", finish=FINISH_MATCHES_CALLS, **VERDICT_KEYS)},
        {"m": make_agent_role("input.x <= 101", finish=FINISH_MATCHES_CALLS, **VERDICT_KEYS)},
    ),
    "finish waits for a tool that a policy limits": (
        X_AT_MOST_100,
        "m -> pay",
        X_INPUT,
        {"m": make_agent_role("input.x <= 100", finish={"after": ["credit"]}, carry=True)},
        {"m": make_agent_role("input.x <= 100", finish={"after": ["look"]}, carry=True)},
    ),
    "an approver corrects a value": (
        X_AT_MOST_100,
        "g -> review [when=a]; g -> complete [when=b]; review -> pay",
        X_INPUT,
        {"g": make_rules_role("x <= 100", None), "review": make_reviewer_role(100)},
        {"review": make_reviewer_role(101)},
    ),
    "a corrected value takes the failure route": (
        X_AT_MOST_100,
        "g -> m [when=a]; g -> complete [when=b]; m -> complete; m -> pay [when=failed]",
        X_INPUT,
        {"g": make_rules_role("x <= 100", None), "m": make_reviewer_role(100)},
        {"m": make_reviewer_role(101)},
    ),
    "a second approver denies what the first corrected": (
        X_AT_MOST_100,
        "g -> m [when=a]; g -> complete [when=b]; m -> complete; m -> pay [when=denied]",
        X_INPUT,
        {"g": make_rules_role("x <= 100", None), "m": make_reviewer_role(999, assignee="'team'")},
        {"m": make_reviewer_role(999, assignee=ASSIGNEE_BY_SIZE)},
    ),
    "a later approver changes what was approved": (
        LARGE_X_APPROVED,
        "review -> m; m -> pay",
        X_INPUT,
        {"review": make_reviewer_role(999), "m": make_reviewer_role(100)},
        {"m": make_reviewer_role(999)},
    ),
    "a form changes one field of an object": (
        {"at": "pay", "require": "approved('review', o.x)"},
        "review -> m; m -> pay",
        {"o": {**X_INPUT, "y": "number"}},
        {"review": APPROVAL_ROLE, "m": {**PASS_THROUGH_ROLE, "approval": {"form": {"o": {"y": "number"}}}}},
        {"m": {**PASS_THROUGH_ROLE, "approval": {"form": {"o": X_INPUT}}}},
    ),
    "an approver corrects a rule's call": (
        {"at": "m.credit", "require": "x <= 100"},
        "m -> complete",
        X_INPUT,
        {"m": {**make_reviewer_role(100, tools=["credit"]), "rules": CREDIT_RULES}},
        {"m": {**make_reviewer_role(101, tools=["credit"]), "rules": CREDIT_RULES}},
    ),
    "a form supplies a hidden field": (
        X_HIDDEN,
        "m -> n; n -> o; o -> complete",
        X_INPUT,
        {"m": make_function_role(output={"y": "number"}), "n": APPROVAL_ROLE, "o": make_llm_role()},
        {"n": make_reviewer_role(9)},
    ),
    "a signal replaces a field": (
        X_AT_MOST_100,
        "g -> m [when=a]; g -> complete [when=b]; m -> pay",
        X_INPUT,
        {"g": make_rules_role("x <= 100", None), "m": {"wait": {"signals": ["y"]}}},
        {"m": {"wait": {"signals": {"x": "number"}}}},
    ),
    "a signal does not come": (
        {"at": "pay", "require": "has(ok)"},
        "m -> g; m -> g [when=timeout]; g -> pay [when=a]; g -> complete [when=b]",
        X_INPUT,
        {"m": {"wait": {"signals": ["ok", "no"]}}, "g": make_rules_role("not has(missing)", None)},
        {"g": make_rules_role("has(no)", None)},
    ),
    "a signal holds a hidden field": (
        X_HIDDEN,
        "m -> n; n -> complete",
        X_INPUT,
        {"m": {"wait": {"signals": {"s": {"y": "number"}}}}, "n": make_llm_role(sees=["s"])},
        {"m": {"wait": {"signals": {"s": X_INPUT}}}},
    ),
}


@pytest.mark.parametrize("name", GUARANTEE_CASES)
def test_guarantee_is_proved_until_one_change_breaks_it(name):
    guarantee, routes, input_schema, roles, replacement_roles = GUARANTEE_CASES[name]
    proved = get_verdict(guarantee, routes, input_schema, **roles)
    assert (proved.status, proved.reason) == ("proved", None)
    broken = get_verdict(guarantee, routes, input_schema, **roles | replacement_roles)
    assert broken.status == "broken", broken.reason


@pytest.mark.parametrize(
    ("guarantee", "role"),
    [
        (
            X_AT_MOST_100,
            make_agent_role(
                finish={"require": "calls[t] == 1"}, output={"t": {"enum": ["look"]}}, carry=True
            ),
        ),
        (
            {"at": "m.credit", "require": "x <= 100"},
            {
                "rules": [{"tool": "m:credit", "arguments": {"x": "x"}}],
                "policies": [{"tool": "credit", "require": "has_default"}],
            },
        ),
    ],
)
def test_unevaluable_policy_proves_nothing(guarantee, role):
    assert get_verdict(guarantee, "m -> pay", m=role).status != "proved"


def test_violation_is_reported_from_partial_replay():
    unreplayable_role = make_function_role(
        output={"s": {"type": "string", "pattern": "^a", "not": {"pattern": "^a$"}}}
    )
    assert (
        get_verdict(X_AT_MOST_100, "m -> pay", m=PASS_THROUGH_ROLE, pay=unreplayable_role).status == "broken"
    )


def test_function_without_schema_leaves_guarantee_unproved():
    verdict = get_verdict(
        X_AT_MOST_100,
        "g -> m [when=a]; m -> pay",
        g=make_rules_role("x < 9"),
        m=make_function_role(carry=True),
    )
    assert (verdict.status, "give output" in verdict.reason) == ("not_proved", True)


def test_violated_assumption_fails_run_despite_failure_route():
    routes = "g -> m [when=a]; g -> complete [when=b]; m -> pay; pay -> complete [when=failed]"
    workflow, payments = (
        make_guaranteed_workflow(
            X_AT_MOST_100,
            routes,
            g=make_rules_role("x < 9", None),
            m=make_function_role(output={"y": "number"}, carry=True),
        ),
        [],
    )
    [verdict] = check_workflow(workflow).guarantees
    assert (verdict.status, verdict.assumes) == (
        "proved",
        ('"m" returns the fields that its output lists, and replaces no other.',),
    )
    with TestClient(calls={"m": lambda _: {"y": 1, "x": 500}, "pay": payments.append}) as client:
        run_id = client.submit(workflow, {"x": 5})
        client.retry(run_id)
        run = client.get(run_id)
    assert (run.status, payments) == ("failed", [])
    assert run.error == 'The guarantee "G" would be broken: at "pay", x <= 100 is false.'


def test_automatic_and_manual_retries_count_as_one_start():
    results = iter([None, None, None, {}])

    def pay(_):
        idempotency_key()
        if (result := next(results)) is None:
            raise ConnectionError
        return result

    with TestClient(calls={"pay": pay}) as client:
        run_id = client.submit(
            make_guaranteed_workflow({"at": "pay", "at_most": 1}, "g -> pay", g=PASS_THROUGH_ROLE), {"x": 1}
        )
        assert client.wait(run_id).status == "failed"
        client.retry(run_id)
        assert client.get(run_id).status == "completed"


def test_fan_out_starts_no_item_if_one_violates_guarantee():
    workflow = make_guaranteed_workflow(
        {"at": "pay", "require": "item < 9"},
        "g -> pay",
        None,
        g=PASS_THROUGH_ROLE,
        pay=make_function_role(for_each="xs"),
    )
    with TestClient(calls={"pay": (payments := []).append}) as client:
        assert '"G"' in client.get(client.submit(workflow, {"xs": [1, 9]})).error
    assert payments == []


def test_guarantee_and_policy_both_read_tool_default():
    @tool
    def credit(n: int = 5) -> str:
        return "ok"

    role = make_llm_role(tools=["m:credit"], policies=[{"tool": "credit", "require": "n < 9"}])
    workflow = make_guaranteed_workflow({"at": "m.credit", "require": "n < 10"}, "m -> complete", m=role)
    assert check_workflow(workflow).proved
    with TestClient(calls={"m.credit": credit}, replies={"m": [["credit", {}], "Done."]}) as client:
        assert client.get(client.submit(workflow, {"x": 1})).status == "completed"


def test_tool_result_with_hidden_field_does_not_reach_model():
    @tool
    def look() -> dict:
        return {"x": 4242}

    workflow = make_guaranteed_workflow(X_HIDDEN, "m -> complete", m=make_llm_role(tools=["m:look"], sees=[]))
    with TestClient(calls={"m.look": look}, replies={"m": [["look", {}]]}) as client:
        assert 'a model is shown "x"' in client.get(client.submit(workflow, {"x": 1})).error
        assert len(client.requests["m"]) == 1


def test_counterexample_explains_failure_before_approval():
    verdict = get_verdict(
        {"at": "pay", "require": "approved('r')"}, "r -> complete; r -> pay [when=failed]", r=APPROVAL_ROLE
    )
    assert verdict.path[0].note.startswith("fails before anyone is asked, as when")


@pytest.mark.parametrize(
    ("field", "status"),
    [
        ("Decimal = Field(max_digits=6, decimal_places=2)", "proved"),
        ("Decimal = Field(max_digits=7, decimal_places=2)", "broken"),
        ("Annotated[float, AfterValidator(small)]", "not_proved"),
    ],
)
def test_input_rejected_by_pydantic_is_not_counterexample(write_project, field, status):
    workflow_text = """
        input = "amounts:Order"
        routes = ["pay -> complete"]
        roles.pay.rules = [{}]
        guarantees = [{ at = "pay", require = "x < 10000" }]
    """
    module_source = (
        "from decimal import Decimal\nfrom typing import Annotated\n"
        "from pydantic import AfterValidator, BaseModel, Field\n"
        "def small(x):\n    assert x < 10000\n    return x\n"
        f"class Order(BaseModel):\n    x: {field}\n"
    )
    assert (
        check_workflow(load_workflow(write_project(workflow_text, amounts=module_source)))
        .guarantees[0]
        .status
        == status
    )


@pytest.mark.parametrize(("day_count", "expected_status"), [(30, "proved"), (29, "broken")])
def test_date_overflow_does_not_break_guarantee(day_count, expected_status):
    verdict = get_verdict(
        {"at": "pay", "require": f"filed <= add_days(loss, {day_count})"},
        "gate -> pay [when=a]; gate -> complete [when=b]",
        {key: {"type": "string", "format": "date"} for key in ("loss", "filed")},
        gate=make_rules_role("0 <= days_between(loss, filed) <= 30", None),
    )
    assert verdict.status == expected_status


@pytest.mark.parametrize(("minimum", "expected_codes"), [(1, []), (0, ["schema_mismatch"])])
def test_child_input_model_accepts_field_name(write_project, minimum, expected_codes):
    module = """
        from pydantic import BaseModel, Field

        class Payment(BaseModel):
            net_amount: float = Field(alias="netAmount", gt=0)
    """
    child = 'input = "payments:Payment"\nroutes = ["pay -> complete"]\nroles.pay.rules = [{}]'
    write_project(child, name="child", payments=module)
    file = write_project(f"""
        input = {{ net_amount = {{ type = "number", minimum = {minimum} }} }}
        routes = ["start_child -> complete"]
        roles.start_child.workflow = "child.toml"
        guarantees = [{{ at = "complete", require = "false" }}]
    """)
    codes = [finding.code for finding in check_workflow(load_workflow(file)).findings]
    assert [code for code in codes if code == "schema_mismatch"] == expected_codes
    assert "broken_guarantee" in codes  # The child completes, so the proof is not vacuous.
