"""Tests that aliases, defaults and validators cannot come between a payload's guards and its call."""

from decimal import Decimal

import pytest

from neuron_core import ModelError
from synapse_workers import load_workflow
from synapse_workers.check import check_workflow
from synapse_workers.testing import TestClient

BANK_MODULE = """
    from datetime import datetime
    from decimal import Decimal
    from typing import Annotated
    from uuid import UUID, uuid4
    from pydantic import AfterValidator, AliasChoices, AliasPath, BaseModel, Field, computed_field

    paid = []
    Amount = Annotated[float, AfterValidator(abs)]

    class Payment(BaseModel):
        amount: Amount
        currency: Annotated[str, AfterValidator(str.upper)] = "USD"
        request_id: UUID = Field(default_factory=uuid4)
        due: datetime | None = None

    class Aliased(BaseModel):
        amount: float = Field(validation_alias=AliasChoices("total", "amount"))

    class Nested(BaseModel):
        amount: float = Field(validation_alias=AliasPath("order", "total"))

    class Computed(BaseModel):
        net: float

        @computed_field
        @property
        def amount(self) -> float:
            return self.net

    def record(amount):
        paid.append(amount)
        return {"paid": amount}

    def pay(payment: Payment): return record(payment.amount)
    def pay_field(amount: Amount): return record(amount)
    def pay_default(amount: float = 5000): return record(amount)
    def pay_aliased(payment: Aliased): return record(payment.amount)
    def pay_nested(payment: Nested): return record(payment.amount)
    def pay_computed(payment: Computed): return record(payment.amount)
    def pay_dict(payload): return record(payload["amount"])
    def pay_line(line: Payment, fee: int): return record(line.amount)
    def pay_lines(lines: list[Payment]): return record(sum(line.amount for line in lines))
    def pay_joined(left: Payment, right: dict): return record(left.amount)
    def pay_float(amount: float): return record(amount)
    def pay_decimal(amount: Decimal): return record(amount)
    def get_credit(payload): return {"amount": -5000}
    def get_total(payload): return {"amount": Decimal("1234.50")}
"""
CHILD_WORKFLOW = """
    input = "bank:Payment"
    routes = ["pay -> complete"]
    roles.pay.call = "bank:pay_dict"
"""
RULEBOOK = """
    decides = ["is_small"]
    facts.amount = "number"
    define.is_small = "amount <= 100"
"""
IS_SMALL = "not has(amount) or amount <= 100"
GATE = f"""
    routes = ["gate -> pay [when=small]", "gate -> complete [when=large]", "pay -> complete"]
    roles.gate.rules = [{{ when = "{IS_SMALL}", outcome = "small" }}, {{ outcome = "large" }}]
"""
REVIEW = """
    routes = ["review -> pay", "pay -> complete"]
    roles.review = { rules = [{}], approval = { when = "has(amount) and amount > 100" } }
"""
GUARANTEE = f'routes = ["pay -> complete"]\nguarantees = [{{ at = "pay", require = "{IS_SMALL}" }}]\n'
# Each role gets 5000 for a payload whose `amount` is small or absent.
BYPASSES = [
    ('call = "bank:pay"', {"amount": -5000}),
    ('call = "bank:pay_field"', {"amount": -5000}),
    ('call = "bank:pay_default"', {}),
    ('call = "bank:pay_aliased"', {"amount": 50, "total": 5000}),
    ('call = "bank:pay_aliased"', {"total": 5000}),
    ('call = "bank:pay_nested"', {"amount": 50, "order": {"total": 5000}}),
    ('call = "bank:pay_computed"', {"amount": 50, "net": 5000}),
    ('workflow = "child.toml"', {"amount": -5000}),
    ('workflow = "untyped.toml"', {"amount": -5000}),
    ('workflow = "middle.toml"', {"amount": -5000}),
    ('rules = [{ tool = "bank:pay_field" }]', {"amount": -5000}),
    ('rules = [{ tool = "bank:pay_field", arguments = { amount = "amount" } }]', {"amount": -5000}),
    ('rules = [{ tool = "workflow:child.toml" }]', {"amount": -5000}),
]


@pytest.fixture
def bank(write_project):
    write_project('routes = ["pay -> complete"]\nroles.pay.call = "bank:pay"', name="untyped")
    write_project('routes = ["pay -> complete"]\nroles.pay.workflow = "untyped.toml"', name="middle")
    write_project(CHILD_WORKFLOW, name="child", bank=BANK_MODULE)
    return __import__("bank")


@pytest.fixture
def client(bank):
    with TestClient() as client:
        yield client


@pytest.fixture
def run_workflow(write_project, client):
    return lambda workflow, payload: client.get(client.submit(write_project(workflow), payload))


def get_question(run):
    return next(step.question for step in run.steps if step.question)


@pytest.mark.parametrize("guard", [GATE, REVIEW, GUARANTEE], ids=["rule", "approval", "guarantee"])
@pytest.mark.parametrize(("role", "payload"), BYPASSES)
def test_change_that_bypasses_guard_fails_before_call(run_workflow, bank, guard, role, payload):
    run = run_workflow(f"{guard}[roles.pay]\n{role}", payload)
    assert (run.status, bank.paid) == ("failed", [])
    assert 'validation changes "amount" from' in run.error and "to 5000" in run.error


@pytest.mark.parametrize("guard", [GATE, REVIEW, GUARANTEE], ids=["rule", "approval", "guarantee"])
@pytest.mark.parametrize("role", ['call = "bank:pay"', 'workflow = "child.toml"', 'workflow = "middle.toml"'])
def test_change_that_keeps_guard_result_is_allowed(run_workflow, bank, guard, role):
    run = run_workflow(f"{guard}[roles.pay]\n{role}", {"amount": -50, "currency": "eur"})
    assert (run.status, bank.paid) == ("completed", [50])


@pytest.mark.parametrize(("role", "payload"), BYPASSES[:4] + BYPASSES[5:8])
def test_own_approval_never_lets_unseen_value_through(run_workflow, client, bank, role, payload):
    approval = 'approval = { when = "has(amount) and amount > 100" }'
    run = run_workflow(f'routes = ["pay -> complete"]\n[roles.pay]\n{role}\n{approval}', payload)
    assert bank.paid == []
    assert 5000 in get_question(run).values.values()
    client.approve(run.run_id)
    assert bank.paid == [5000]


def test_approver_sees_converted_values_and_correction_again(run_workflow, client, bank):
    workflow = """
        routes = ["pay -> complete"]
        guarantees = [{ at = "pay", require = "approved('pay', amount)" }]
        roles.pay = { call = "bank:pay", approval = { form = { amount = "number" } } }
    """
    run = run_workflow(workflow, {"amount": -5000, "note": "x"})
    assert get_question(run).values == {"amount": 5000, "currency": "USD", "note": "x"}
    client.approve(run.run_id, data={"amount": -900})
    assert (get_question(client.get(run.run_id)).values["amount"], bank.paid) == (900, [])
    client.approve(run.run_id, step=1, question=get_question(client.get(run.run_id)).id)
    assert bank.paid == [900]


@pytest.mark.parametrize(
    ("fields", "expected"), [({"currency": "eur"}, []), ({"due": "2026-01-31T10:00"}, [5000])]
)
def test_earlier_approval_allows_only_change_of_notation(run_workflow, client, bank, fields, expected):
    run = run_workflow(f'{REVIEW}roles.pay.call = "bank:pay"', {"amount": 5000, **fields})
    client.approve(run.run_id)
    assert bank.paid == expected
    assert expected or 'bypass the approval of "review"' in client.get(run.run_id).error


@pytest.mark.parametrize(
    ("workflow", "payload"),
    [
        (
            """
            routes = ["pay -> complete"]
            [roles.pay]
            call = "bank:get_credit"
            rules = [{ when = "amount <= 100", tool = "bank:pay_field" }, {}]
            """,
            {},
        ),
        (
            """
            routes = ["pay -> complete"]
            roles.pay.rules = [
                { when = "order.sum <= 100", tool = "bank:pay_field", arguments = { amount = "order.sum" } },
                {},
            ]
            """,
            {"order": {"sum": -5000}},
        ),
        (
            """
            routes = ["left -> join", "right -> join", "join -> pay", "pay -> complete"]
            roles.left.rules = [{ when = "amount <= 100" }]
            roles.right.rules = [{}]
            roles.join.aggregate = {}
            roles.pay.call = "bank:pay_joined"
            """,
            {"amount": -5000},
        ),
        (
            """
            routes = ["gate -> pay", "pay -> complete"]
            roles.gate.rules = [{ when = "sum(line.amount for line in lines) <= 100" }]
            roles.pay.call = "bank:pay_line"
            roles.pay.for_each = { list = "lines", item = "line", into = "paid" }
            """,
            {"lines": [{"amount": -5000}], "fee": 1},
        ),
        (
            """
            routes = ["pay -> complete"]
            guarantees = [{ at = "pay", require = "line.amount <= 100" }]
            roles.pay.call = "bank:pay_line"
            roles.pay.for_each = { list = "lines", item = "line", into = "paid" }
            """,
            {"lines": [{"amount": -5000}], "fee": 1},
        ),
        (
            """
            routes = ["pay -> complete"]
            guarantees = [{ at = "pay.pay_field", require = "amount <= 100" }]
            roles.pay.rules = [{ tool = "bank:pay_field" }]
            """,
            {"amount": -5000},
        ),
    ],
    ids=["function result", "renamed argument", "window", "fan-out rule", "fan-out guarantee", "tool"],
)
def test_moved_field_is_still_guarded(run_workflow, bank, workflow, payload):
    run = run_workflow(workflow, payload)
    assert (run.status, bank.paid) == ("failed", [])
    assert "from -5000 to 5000" in run.error


def test_change_in_every_item_of_long_list_is_checked(run_workflow, bank):
    workflow = """
        routes = ["gate -> pay", "pay -> complete"]
        roles.gate.rules = [{ when = "sum(line.amount for line in lines) <= 2000" }]
        roles.pay.call = "bank:pay_lines"
    """
    assert run_workflow(workflow, {"lines": [{"amount": -1}] * 2000}).status == "completed"
    assert "validation changes" in run_workflow(workflow, {"lines": [{"amount": -1}] * 2001}).error
    assert bank.paid == [2000]


def test_value_that_rulebook_read_cannot_change(write_project, run_workflow, bank):
    write_project(RULEBOOK, name="limits")
    workflow = """
        routes = ["decide -> pay [when=decided]", "pay -> complete"]
        roles.decide = { rulebook = { file = "limits.toml" }, carry = true }
        roles.pay.call = "bank:pay"
    """
    assert 'bypass the rulebook of "decide"' in run_workflow(workflow, {"amount": -5000}).error
    assert bank.paid == []


def test_fallback_function_is_guarded(write_project, bank):
    file = write_project(f'{GUARANTEE}roles.pay = {{ prompt = "Pay.", fallback = "bank:pay", retries = 0 }}')
    with TestClient(replies={"pay": [ModelError("It is down.", retryable=False)]}) as client:
        assert "from -5000 to 5000" in client.get(client.submit(file, {"amount": -5000})).error
    assert bank.paid == []


def test_policy_reads_function_value_under_each_alias(run_workflow, bank):
    workflow = """
        routes = ["pay -> complete"]
        [roles.pay]
        call = "bank:pay_aliased"
        policies = [{ tool = "pay_aliased", require = "amount <= 100" }]
    """
    run = run_workflow(workflow, {"amount": 50, "total": 5000})
    assert (run.status, bank.paid) == ("failed", [])


def test_alias_cannot_supply_field_that_must_not_come_from_model(write_project, bank):
    file = write_project("""
        routes = ["read -> pay", "pay -> complete"]
        guarantees = [{ at = "pay", not_from_model = ["amount"] }]
        roles.read = { prompt = "Read.", output = { total = "number" }, carry = ["amount"] }
        roles.pay.call = "bank:pay_aliased"
    """)
    with TestClient(replies={"read": [{"total": 5000}]}) as client:
        assert 'an alias may supply "amount"' in client.get(client.submit(file, {"amount": 50})).error
    assert bank.paid == []


def test_child_workflow_tool_is_approved_and_started_with_normalized_input(write_project, bank):
    file = write_project("""
        routes = ["agent -> complete"]
        [roles.agent]
        prompt = "Help."
        tools = ["workflow:child.toml"]
        approval = { tools = ["child"], when = "amount > 100" }
    """)
    with TestClient(replies={"agent": [["child", {"amount": -5000, "currency": "eur"}], "Done."]}) as client:
        run_id = client.submit(file, {})
        values = get_question(client.get(run_id)).values
        assert (values["amount"], values["currency"], bank.paid) == (5000, "EUR", [])
        client.approve(run_id)
        (child,) = client.runs(workflow="child")
        assert (child.input, bank.paid) == (values, [5000])


def test_policy_on_child_workflow_tool_guards_its_functions(write_project, bank):
    file = write_project("""
        routes = ["agent -> complete"]
        [roles.agent]
        prompt = "Help."
        tools = ["workflow:untyped.toml"]
        policies = [{ tool = "untyped", require = "amount <= 100" }]
    """)
    with TestClient(replies={"agent": [["untyped", {"amount": -5000}]]}) as client:
        assert 'bypass a policy of "flow.agent"' in client.get(client.submit(file, {})).error
    assert bank.paid == []


@pytest.mark.parametrize("function", ["pay_float", "pay_decimal"])
@pytest.mark.parametrize("approval", ["", 'approval = { tools = ["TOOL"] }'])
def test_guards_read_exact_float_and_rounded_decimal(write_project, client, bank, function, approval):
    workflow = f"""
        input = {{ price = "number", days = "integer" }}
        routes = ["pay -> complete"]
        guarantees = [{{ at = "pay.TOOL", require = "amount * 365 == input.price * input.days" }}]
        [roles.pay]
        rules = [{{ tool = "bank:TOOL", arguments = {{ amount = "price * days / 365" }} }}]
        policies = [{{ tool = "TOOL", require = "amount == input.price * input.days / 365" }}]
        {approval}
    """
    file = write_project(workflow.replace("TOOL", function))
    (verdict,) = check_workflow(load_workflow(file)).guarantees
    assert verdict.status == "proved" and "validator" not in str(verdict.assumes)
    run_id = client.submit(file, {"price": 120, "days": 7})
    if function == "pay_decimal":
        assert "policy_violation" in client.get(run_id).error
    elif approval:
        client.approve(run_id)
    assert bank.paid == ([840 / 365] if function == "pay_float" else [])


def test_rule_argument_keeps_more_digits_than_float(run_workflow, bank):
    rule = '{ tool = "bank:pay_decimal", arguments = { amount = "cents / 100" } }'
    run_workflow(f'routes = ["pay -> complete"]\nroles.pay.rules = [{rule}]', {"cents": 1234567890123456789})
    assert bank.paid == [Decimal("12345678901234567.89")]


def test_returned_decimal_is_number_without_any_model(run_workflow):
    workflow = """
        routes = ["total -> complete"]
        roles.total = { call = "bank:get_total", output = { amount = "number" } }
    """
    assert "1234.50" in run_workflow(workflow, {}).to_json().replace('"1234.50"', "")
