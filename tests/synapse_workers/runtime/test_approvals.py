"""Tests of approvals: who may decide, what they may correct, and what the events record."""

import pytest

from neuron_core.errors import UsageError
from synapse_workers import InvalidInput, NotAssignee, WrongState
from synapse_workers.ledger.users import User
from synapse_workers.testing import TestClient

PAYMENT_WORKFLOW = """
    routes = ["pay -> complete", "pay -> complete [when=denied]"]
    [roles.pay]
    call = "bank:pay"
    input = { amount = { type = "number", maximum = 50000 } }
    [roles.pay.approval]
    when = "amount > 100"
    assignee = "'board' if amount > 5000 else team.lead"
    form = { amount = "number", vendor = { city = "string" } }
"""
SUPPORT_WORKFLOW = """
    routes = ["help -> complete"]
    [roles.help]
    prompt = "Help."
    tools = ["bank:refund"]
    policies = [{ tool = "refund", require = "amount <= 500" }]
    approval = { tools = ["refund"], assignee = "lead", form = { amount = "number" } }
"""
BANK_MODULE = """
    def pay(payload):
        return payload
    def refund(amount: int, lead: str = ""):
        return f"refunded {amount}"
"""
INVOICE = {
    "note": "x" * 500,
    "amount": 480,
    "vendor": {"city": "Bonn", "iban": "1"},
    "team": {"lead": "lead"},
}
LEAD, DIRECTOR = User(name="lead", groups=("board",)), User(name="director", groups=("board",))


@pytest.fixture
def client():
    with TestClient() as client:
        yield client


@pytest.fixture
def run_id(client, write_project):
    return client.submit(write_project(PAYMENT_WORKFLOW, bank=BANK_MODULE), INVOICE)


def get_event_data(client, run_id, event_type):
    return [event.data for event in client.events(run_id, follow=False) if event.type == event_type]


def test_request_has_condition_and_shows_its_fields_first(client, run_id):
    (step,) = client.get(run_id).steps
    question = step.question
    assert (question.when, question.assignee, question.show) == ("amount > 100", "lead", {"amount": 480})
    assert (question.values, list(question.form["properties"])) == (INVOICE, ["amount", "vendor"])
    assert question.deadline == pytest.approx(client.now.timestamp() + 86400, abs=1)
    assert '{"amount": 480' in step.waiting_for


def test_decision_records_approver_seen_values_and_correction(client, run_id):
    correction = {"amount": 48, "vendor": {"city": "Kiel"}}
    client.approve(run_id, by=LEAD, comment="A typo.", data=correction)
    assert get_event_data(client, run_id, "decided") == [
        {
            "subject": "role",
            "verdict": "approved",
            "by": "lead",
            "stated": False,
            "comment": "A typo.",
            "assignee": "lead",
            "saw": INVOICE,
            "data": correction,
            "before": {"amount": 480, "vendor": {"city": "Bonn"}},
        }
    ]
    run = client.get(run_id)
    assert run.output == {**INVOICE, "amount": 48, "vendor": {"city": "Kiel", "iban": "1"}}
    assert run.steps[0].question is None


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"note": "y"}, '"note" cannot be changed. The form lists: amount, vendor'),
        ({"vendor": {"iban": "2"}}, '"vendor.iban" cannot be changed'),
        ({"vendor": None}, '"vendor" must be an object'),
        ({"amount": "48"}, '"amount" must be a number'),
        ({"amount": 60000}, '"amount" must be at most 50000'),
        ([1], "must be a JSON object"),
    ],
)
def test_invalid_correction_is_rejected_and_request_stays_open(client, run_id, data, message):
    with pytest.raises(InvalidInput, match=message):
        client.approve(run_id, data=data)
    assert client.get(run_id).status == "waiting"


def test_only_assignee_decides_and_unauthenticated_name_is_flagged(client, run_id):
    with pytest.raises(NotAssignee, match="is for lead"):
        client.deny(run_id, by=DIRECTOR)
    client.deny(run_id, by="director", comment="No.")
    assert [
        (decision["by"], decision["stated"], decision["verdict"])
        for decision in get_event_data(client, run_id, "decided")
    ] == [("director", True, "denied")]


def test_correction_that_changes_assignee_needs_new_approval(client, run_id):
    first_question_id = client.get(run_id).steps[0].question.id
    client.approve(run_id, by=LEAD, data={"amount": 9000})
    question = client.get(run_id).steps[0].question
    assert (question.assignee, question.show, question.barred) == ("board", {"amount": 9000}, ["lead"])
    for author in (LEAD, "Lead"):
        with pytest.raises(NotAssignee, match="has answered another approval"):
            client.approve(run_id, 1, by=author)
    with pytest.raises(WrongState, match="another question"):
        client.approve(run_id, by=DIRECTOR, question=first_question_id)
    client.approve(run_id, 1, by=DIRECTOR)
    assert client.get(run_id).output["amount"] == 9000


def test_null_assignee_fails_step(client, write_project):
    run = client.get(
        client.submit(write_project(PAYMENT_WORKFLOW, bank=BANK_MODULE), {**INVOICE, "team": {"lead": None}})
    )
    assert "must name a user or a group" in run.error


def test_correction_rejected_by_validator_is_requested_again(client, write_project):
    code = """
        from pydantic import BaseModel, field_validator
        class Form(BaseModel):
            amount: int
            @field_validator("amount")
            @classmethod
            def _require_even(cls, amount):
                assert amount % 2 == 0, "must be even"
                return amount
    """
    text = PAYMENT_WORKFLOW.rpartition("form =")[0] + 'form = "forms:Form"'
    run_id = client.submit(write_project(text, bank=BANK_MODULE, forms=code), INVOICE)
    client.approve(run_id, by="lead", data={"amount": 333})
    question = client.get(run_id).steps[0].question
    assert "must be even" in question.refused and question.values == INVOICE
    client.approve(run_id, 1, by="lead", data={"amount": 334})
    assert client.get(run_id).output["amount"] == 334


def test_corrected_call_is_rechecked_and_model_cannot_choose_approver(write_project):
    replies = [["refund", {"amount": amount, "lead": "friend"}] for amount in (400, 300)]
    with TestClient(replies={"help": [*replies, "Done."]}) as client:
        run_id = client.submit(write_project(SUPPORT_WORKFLOW, bank=BANK_MODULE), {"lead": "lead"})
        question = client.get(run_id).steps[0].question
        assert (question.tool, question.assignee) == ("refund", "lead")
        client.approve(run_id, by="lead", data={"amount": 900})
        assert "amount <= 500" in get_event_data(client, run_id, "rejected")[0]["reason"]
        question = client.get(run_id).steps[0].question
        client.approve(run_id, 1, by="lead", data={"amount": 30}, question=question.id)
        assert [result["output"] for result in get_event_data(client, run_id, "tool_result")] == [
            "refunded 30"
        ]


def test_approval_does_not_cover_other_arguments_after_retry(write_project):
    text = """
        routes = ["pay -> complete"]
        [roles.pay]
        call = "bank:pay"
        rules = [{ tool = "bank:refund" }]
        approval = { tools = ["refund"] }
        retries = 0
    """
    amounts = iter([1, 9000])
    calls = {"pay": lambda payload: {"amount": next(amounts)}, "pay.refund": lambda amount: 1 / (amount - 1)}
    with TestClient(calls=calls) as client:
        client.approve(run_id := client.submit(write_project(text, bank=BANK_MODULE)))
        client.retry(run_id)
        assert client.get(run_id).steps[0].question.values == {"amount": 9000}


@pytest.mark.parametrize("action", ["approve", "deny"])
def test_assigned_approval_refuses_missing_name_and_registered_non_member(client, run_id, action):
    client.users.add("intern", ["marketing"])
    answer = getattr(client, action)
    with pytest.raises(NotAssignee, match="needs a name"):
        answer(run_id)
    for author in ("intern", "INTERN", User(name="intern", groups=("lead",))):
        with pytest.raises(NotAssignee, match="intern is neither"):
            answer(run_id, by=author)
    with pytest.raises(UsageError, match="no space at either end"):
        answer(run_id, by=" intern ")
    assert get_event_data(client, run_id, "decided") == []


def test_stated_name_is_recorded_as_registered(client, run_id):
    client.users.add("Dana Ng", ["lead"])
    client.users.add("DANA NG")
    with pytest.raises(UsageError, match="matches the users"):
        client.approve(run_id, by="dana ng")
    client.users.remove("DANA NG")
    client.approve(run_id, by="dana  ng")
    (decision,) = get_event_data(client, run_id, "decided")
    assert (decision["by"], decision["stated"]) == ("Dana Ng", True)


@pytest.mark.parametrize("action", ["approve", "deny"])
def test_repeated_answer_without_step_does_not_answer_next_step(client, write_project, action):
    text = """
        routes = ["first -> second", "first -> second [when=denied]", "second -> complete"]
        roles.first = { rules = [{}], approval = true }
        roles.second = { rules = [{}], approval = true }
    """
    run_id, answer = client.submit(write_project(text)), getattr(client, action)
    answer(run_id, idempotency_key="first")
    answer(run_id, idempotency_key="first")
    with pytest.raises(WrongState, match="pass step=2"):
        answer(run_id)
    client.approve(run_id, 2)
    assert client.get(run_id).status == "completed"


def test_repeated_answer_with_step_does_not_answer_next_tool_call(write_project):
    replies = [["refund", {"amount": amount}] for amount in (400, 300)]
    with TestClient(replies={"help": [*replies, "Done."]}) as client:
        run_id = client.submit(write_project(SUPPORT_WORKFLOW, bank=BANK_MODULE), {"lead": "lead"})
        client.approve(run_id, 1, by="lead")
        question = client.get(run_id).steps[0].question
        for author in ("lead", "deputy"):
            with pytest.raises(WrongState, match=f"--question {question.id}"):
                client.approve(run_id, 1, by=author)
        assert len(get_event_data(client, run_id, "tool_result")) == 1
        client.approve(run_id, 1, by="lead", question=question.id)
        assert client.get(run_id).status == "completed"


def test_last_waiting_item_of_fan_out_needs_step(client, write_project):
    text = """
        routes = ["pay -> complete"]
        [roles.pay]
        for_each = "invoices"
        rules = [{ tool = "bank:refund", arguments = { amount = "1" } }]
        approval = { tools = ["refund"] }
    """
    run_id = client.submit(write_project(text, bank=BANK_MODULE), {"invoices": [{"n": 1}, {"n": 2}]})
    first_item, second_item = client.get(run_id).steps[0].items
    client.approve(run_id, question=second_item.question.id)
    with pytest.raises(WrongState, match=f"pass step={first_item.number}"):
        client.approve(run_id)
    client.approve(run_id, first_item.number)
    assert client.get(run_id).status == "completed"
