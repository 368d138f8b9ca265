"""Tests that approvals, policies and guarantees see a tool's arguments normalized, with their defaults."""

from decimal import Decimal
from functools import partial
from typing import Annotated, Literal
from uuid import UUID, uuid4

import pytest
from pydantic import AfterValidator, BaseModel, Field

from neuron_core import tool
from synapse_workers.check import check_workflow
from synapse_workers.testing import TestClient
from tests.support.checked_workflows import get_verdict, make_guaranteed_workflow, make_llm_role


class Line(BaseModel):
    kind: Literal["line"] = "line"
    amount: float = 500
    note: str | None = None


class Gift(BaseModel):
    kind: Literal["gift"]
    amount: float = 1


def credit_float(amount: float = 500, key: str = "") -> float:
    return amount


def credit_decimal(
    amount: Decimal = Decimal(500), to: tuple[str, ...] = ("all",), key: tuple[str, ...] = ()
) -> str:
    return "ok"


def credit_lines(line: Line | None = None, lines: list[Line | Gift] | None = None) -> str:
    return "ok"


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (partial(credit_float, key="bound"), {}, {"amount": 500}),
        (partial(credit_decimal, key=("bound",)), {}, {"amount": 500, "to": ["all"]}),
        (credit_lines, {"line": {}}, {"line": {"kind": "line", "amount": 500}}),
        (
            credit_lines,
            {"lines": [{"kind": "gift"}, {}]},
            {"lines": [{"kind": "gift", "amount": 1}, {"kind": "line", "amount": 500}]},
        ),
    ],
)
def test_defaults_apply_at_any_depth_but_bound_arguments_stay_hidden(function, arguments, expected):
    assert tool(function).prepare_call(arguments).arguments.values == expected


@pytest.mark.parametrize("when", ["has(amount) and amount > 20", "amount > 20", "not has(amount)", None])
def test_approval_is_requested_for_default_and_shows_it(when):
    role = make_llm_role(tools=["m:credit"], approval={"tools": ["credit"], "when": when})
    guarantee = {"at": "m.credit", "require": "amount <= 20 or approved('m', amount)"}
    calls = {"m.credit": tool(partial(credit_float, key="bound"), name="credit")}
    with TestClient(calls=calls, replies={"m": [["credit", {}], "Done."]}) as client:
        run_id = client.submit(make_guaranteed_workflow(guarantee, "m -> complete", m=role), {"x": 1})
        assert client.get(run_id).steps[0].question.values == {"amount": 500}
        client.approve(run_id)
        assert client.get(run_id).status == "completed"


def test_policy_reads_nested_default():
    condition = "not has(line.amount) or line.amount <= 20"
    role = make_llm_role(tools=["m:credit"], policies=[{"tool": "credit", "require": condition}])
    workflow = make_guaranteed_workflow({"at": "m.credit", "require": condition}, "m -> complete", m=role)
    [verdict] = check_workflow(workflow).guarantees
    assert verdict.status == "proved"
    assert not any("validator" in text for text in verdict.assumes)
    replies = {"m": [["credit", {"line": {}}], "Done."]}
    with TestClient(calls={"m.credit": tool(credit_lines, name="credit")}, replies=replies) as client:
        assert client.get(client.submit(workflow, {"x": 1})).status == "completed"
        assert "credit requires" in client.requests["m"][-1].messages[-1].text


@pytest.mark.parametrize(("arguments", "status"), [({"y": "x"}, "not_proved"), ({"amount": "5"}, "proved")])
def test_argument_left_to_default_is_not_proved(arguments, status):
    guarantee = {"at": "m.credit", "require": "not has(amount) or amount <= 20"}
    role = {"rules": [{"tool": "m:credit", "arguments": arguments}]}
    assert get_verdict(guarantee, "m -> complete", m=role).status == status


class Payment(BaseModel):
    cents: Annotated[int, AfterValidator(lambda amount: abs(amount) * 100)]
    account: str = "main"
    request_id: UUID = Field(default_factory=uuid4)


@pytest.mark.parametrize(
    ("correction", "question_count", "expected"),
    [
        (None, 1, {"cents": 500, "account": "main"}),
        ({"account": "other"}, 1, {"cents": 500, "account": "other"}),
        ({"cents": 1}, 2, {"cents": 100, "account": "main"}),
    ],
)
def test_function_gets_the_values_that_were_approved(correction, question_count, expected):
    payments = []

    def pay(payment: Payment) -> str:
        payments.append(payment.model_dump(mode="json"))
        return "paid"

    form = {"payment": {"cents": "integer", "account": "string"}}
    approval = {"tools": ["pay"], "when": "payment.cents > 100", "form": form}
    guarantee = {"at": "m.pay", "require": "payment.cents <= 100 or approved('m.pay')"}
    role = make_llm_role(tools=["m:pay"], approval=approval)
    replies = {"m": [["pay", {"payment": {"cents": -5}}], "Done."]}
    with TestClient(calls={"m.pay": pay}, replies=replies) as client:
        run_id = client.submit(make_guaranteed_workflow(guarantee, "m -> complete", m=role), {"x": 1})
        shown = client.get(run_id).steps[0].question.values["payment"]
        assert shown["cents"] == 500
        client.approve(run_id, data=correction and {"payment": correction})
        if question_count == 2:
            question = client.get(run_id).steps[0].question
            assert question.values == {"payment": shown | expected}
            client.approve(run_id, step=1, question=question.id)
        assert client.get(run_id).status == "completed"
        assert client.requests["m"][-1].messages[-2].tool_calls[0].arguments["payment"]["cents"] != 500
    assert payments == [shown | expected]
