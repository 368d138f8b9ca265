"""Tests that a run tracks hidden fields at any depth, and a model's values through functions."""

import json
from decimal import Decimal

import pytest
from pydantic import BaseModel

from synapse_workers.testing import TestClient
from tests.support.checked_workflows import (
    get_verdict,
    make_function_role,
    make_guaranteed_workflow,
    make_llm_role,
)

HIDDEN_CARD = {"hidden_from_models": ["card"]}
CARD, IBAN = "4111111111111111", "DE89370400440532013000"
NESTED_CARDS = [
    {"payment": {"card": CARD}},
    {"orders": [[{"payment": {"card": CARD}}]]},
    {"orders": {str(number): {"card": CARD} for number in range(150)}},
]
READ_ROLE = make_llm_role(output={"iban": "string"}, carry=True)


@pytest.mark.parametrize("value", NESTED_CARDS)
@pytest.mark.parametrize("origin", ["input", "function", "signal"])
def test_nested_hidden_field_does_not_reach_model(origin, value):
    first_role = {
        "input": {"rules": [{}]},
        "function": make_function_role(),
        "signal": {"wait": {"signals": ["data"]}},
    }[origin]
    workflow = make_guaranteed_workflow(
        HIDDEN_CARD, "f -> m; m -> complete", None, f=first_role, m=make_llm_role(sees=["data"])
    )
    with TestClient(calls={"f": lambda payload: {"data": value}} if origin == "function" else {}) as client:
        run_id = client.submit(workflow, {"data": value} if origin == "input" else {})
        if origin == "signal":
            client.signal(workflow, "data", run_id, value)
        assert 'a model is shown "card"' in client.get(run_id).error


@pytest.mark.parametrize("value", [*NESTED_CARDS, NESTED_CARDS])
def test_nested_hidden_field_in_tool_result_does_not_reach_model(value):
    def find() -> object:
        return value

    role = make_llm_role(tools=["m:find"], context_tokens=32_000)
    workflow = make_guaranteed_workflow(HIDDEN_CARD, "m -> complete", m=role)
    with TestClient(calls={"m.find": find}, replies={"m": [["find", {}]]}) as client:
        assert 'a model is shown "card"' in client.get(client.submit(workflow, {"x": 1})).error
        assert CARD not in repr(client.requests)


class Payee(BaseModel):
    iban: str


def copy_from_pydantic_model(payee: Payee):
    return {"account": payee}


def run_payment(function, field, role=None, run_input=None):
    """Return the run in which a model reads `IBAN`, `function` runs, and `field` must not be the model's."""
    workflow = make_guaranteed_workflow(
        {"at": "pay", "not_from_model": [field]},
        "read -> f; f -> pay",
        None,
        read=READ_ROLE,
        f=role or make_function_role(),
    )
    calls = {"f": function, "pay": lambda payload: {}}
    with TestClient(calls=calls, replies={"read": [{"iban": IBAN}]}) as client:
        return client.get(client.submit(workflow, run_input or {}))


@pytest.mark.parametrize(
    ("function", "field", "role"),
    [
        (lambda payload: {**payload, "logged": True}, "iban", None),
        (lambda payload: json.loads(json.dumps(payload)), "iban", make_function_role(carry=True)),
        (lambda payload: {"account": payload.pop("iban")}, "account", None),
        (lambda payload: {"to": [{"account": payload["iban"]}]}, "to.account", None),
        (lambda payload: payload["iban"], "result", None),
        (copy_from_pydantic_model, "account", make_function_role(output={"account": {"iban": "string"}})),
    ],
)
def test_value_that_function_passes_on_is_still_from_model(function, field, role):
    assert f'a model wrote "{field}"' in run_payment(function, field, role).error


@pytest.mark.parametrize(
    ("function", "field", "run_input"),
    [
        (lambda payload: {"iban": "NO9386011117947"}, "iban", None),
        (lambda payload: {**payload, "vendor": {"iban": IBAN}}, "vendor.iban", None),
        (lambda payload: {"account": payload["on_file"]}, "account", {"on_file": IBAN}),
    ],
)
def test_value_that_function_looks_up_is_trusted(function, field, run_input):
    assert run_payment(function, field, run_input=run_input).status == "completed"


@pytest.mark.parametrize(
    ("account", "function", "expected_status"),
    [
        (IBAN, lambda payload: {"account": IBAN}, "completed"),
        (IBAN, lambda payload: {"account": payload["account"]}, "failed"),
        (900, lambda payload: {"account": payload["account"]}, "failed"),
    ],
)
def test_undeclared_reply_field_taints_only_its_copy(account, function, expected_status):
    lookup_role = make_function_role(output={"account": {"type": ["string", "integer"]}}, carry=True)
    workflow = make_guaranteed_workflow(
        {"at": "pay", "not_from_model": ["account"]},
        "read -> f; f -> pay",
        None,
        read=READ_ROLE,
        f=lookup_role,
    )
    replies = {"read": [{"iban": "unknown", "account": account}]}
    with TestClient(calls={"f": function, "pay": lambda payload: {}}, replies=replies) as client:
        assert client.get(client.submit(workflow, {})).status == expected_status


@pytest.mark.parametrize(("total", "expected_status"), [(100, "completed"), (200, "failed")])
def test_guarantee_reads_rounded_decimal_argument(total, expected_status):
    payments = []

    def send(amount: Decimal):
        payments.append(amount)
        return {}

    role = {"rules": [{"tool": "m:send", "arguments": {"amount": "x / 3"}}]}
    workflow = make_guaranteed_workflow(
        {"at": "f.send", "require": "amount * 3 <= input.x"}, "f -> complete", f=role
    )
    with TestClient(calls={"f.send": send}) as client:
        assert client.get(client.submit(workflow, {"x": total})).status == expected_status
    assert payments == [Decimal(total) / 3] * (expected_status == "completed")


def test_value_from_model_is_tracked_from_function_to_rule_tool():
    payments = []
    role = make_function_role(rules=[{"tool": "m:send", "arguments": {"to": "account"}}])
    workflow = make_guaranteed_workflow(
        {"at": "f.send", "not_from_model": ["to"]}, "read -> f; f -> complete", None, read=READ_ROLE, f=role
    )
    calls = {"f": lambda payload: {"account": payload["iban"]}, "f.send": lambda to: payments.append(to)}
    with TestClient(calls=calls, replies={"read": [{"iban": IBAN}]}) as client:
        assert 'a model wrote "to"' in client.get(client.submit(workflow, {})).error
    assert not payments


@pytest.mark.parametrize(
    ("output", "field", "status"),
    [
        (None, "iban", "not_proved"),
        ({"iban": "string"}, "iban", "not_proved"),
        ({"account": "string"}, "account", "proved"),
    ],
)
def test_field_that_function_may_pass_on_is_not_proved(output, field, status):
    roles = {"read": READ_ROLE, "f": make_function_role(output=output)}
    verdict = get_verdict({"at": "pay", "not_from_model": [field]}, "read -> f; f -> pay", None, **roles)
    assert verdict.status == status


@pytest.mark.parametrize(
    ("schema", "status"),
    [
        ("object", "not_proved"),
        ({"lines": ["object"]}, "not_proved"),
        ({"lines": [{"sku": "string"}]}, "proved"),
        ("string", "proved"),
    ],
)
def test_free_form_object_that_model_sees_is_not_proved(schema, status):
    role = make_llm_role(sees=["data"])
    assert (
        get_verdict(HIDDEN_CARD, "m -> complete", {"card": "string", "data": schema}, m=role).status == status
    )
