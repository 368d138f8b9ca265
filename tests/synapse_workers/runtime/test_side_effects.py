"""Tests that work which `at_most` counts is not repeated after an unknown result."""

import pytest

from neuron_core import ModelError
from synapse_workers import NotAssignee
from synapse_workers.testing import TestClient
from tests.support.blocking_workflow import BLOCKING_WORKFLOW_TOML, start_blocked_run, unblock_and_wait
from tests.support.fleet import wait_until

BANK_MODULE = """
    import time
    from neuron_core import idempotency_key, tool
    from neuron_core.serialization.json_values import MAX_BYTES
    payments, keys, errors = [], [], [TimeoutError("The response was lost.")]
    def pay(amount: float):
        payments.append(amount)
        if errors:
            raise errors.pop()
        return {"paid": amount}
    def pay_with_key(amount: float):
        keys.append(idempotency_key())
        return pay(amount)
    def pay_slowly(amount: float):
        payments.append(amount)
        while len(payments) == 1:
            time.sleep(0.01)
        return {"paid": amount}
    def prepare(payload):
        payments.append("prepared")
        return payload
    def pay_with_receipt(payload):
        payments.append(payload["item"])
        return {"receipt": "x" * (MAX_BYTES // 2)}
    declared = tool(pay, name="declared", repeatable=True)
    unrepeatable = tool(pay_with_key, name="unrepeatable", repeatable=False)
    undeclared = tool(pay, name="undeclared")
"""
PAY_CALL = ["pay", {"amount": 5}]


@pytest.fixture
def bank(write_project):
    write_project(
        'routes = ["inner -> complete"]\nroles.inner.call = "bank:pay"', name="child", bank=BANK_MODULE
    )
    return __import__("bank")


@pytest.fixture
def write_workflow(write_project, bank):
    def write_counted_workflow(role_keys, at="pay", at_most=1):
        return write_project(
            f'routes = ["pay -> complete"]\nroles.pay = {{ {role_keys} }}\n'
            f'guarantees = [{{ at = "{at}", at_most = {at_most} }}]'
        )

    return write_counted_workflow


def find_waiting_run(client):
    (summary,) = client.browse("waiting")
    return client.get(summary.run_id)


@pytest.mark.parametrize(
    ("role_keys", "at"),
    [
        ('call = "bank:pay"', "pay"),
        ('call = "bank:undeclared"', "pay"),
        ('call = "bank:unrepeatable"', "pay"),
        ('call = "bank:pay_slowly", timeout = 0.3', "pay"),
        ('rules = [{ tool = "bank:pay" }]', "pay.pay"),
        ('call = "bank:pay", for_each = { list = "[amount]", item = "copy" }', "pay"),
        ('workflow = "child.toml"', "pay"),
        ('rules = [{ tool = "workflow:child.toml" }]', "pay.child"),
    ],
)
def test_unknown_result_waits_for_approval_without_a_deadline(write_workflow, bank, role_keys, at):
    with TestClient() as client:
        run_id = client.submit(write_workflow(role_keys, at), {"amount": 5})
        client.advance("400d")
        waiting_run = find_waiting_run(client)
        (question,) = [item.question for step in waiting_run.steps for item in step.items or [step]]
        assert (bank.payments, question.values["amount"], question.deadline) == ([5], 5, None)
        client.approve(waiting_run.run_id)
        assert (client.wait(run_id).status, bank.payments) == ("completed", [5, 5])


@pytest.mark.parametrize(
    "role_keys",
    [
        'call = "bank:pay_with_key"',
        'call = "bank:declared"',
        'call = "bank:pay", repeatable = true',
        'workflow = "child.toml", repeatable = true',
    ],
)
def test_work_with_a_key_or_a_declaration_is_retried(write_workflow, bank, role_keys):
    with TestClient() as client:
        assert client.wait(client.submit(write_workflow(role_keys), {"amount": 5})).status == "completed"
    assert bank.payments == [5, 5]
    assert len(set(bank.keys)) <= 1


def test_retry_after_a_denial_asks_again(write_workflow, bank):
    with TestClient() as client:
        run_id = client.submit(write_workflow('call = "bank:pay"'), {"amount": 5})
        client.advance("1h")
        client.deny(run_id)
        assert client.get(run_id).status == "failed"
        client.retry(run_id)
        assert (client.get(run_id).status, bank.payments) == ("waiting", [5])


def test_retry_asks_before_repeating_a_call_whose_output_was_invalid(write_workflow, bank):
    bank.errors.clear()
    with TestClient() as client:
        run_id = client.submit(write_workflow('call = "bank:pay", output = { id = "string" }'), {"amount": 5})
        client.retry(run_id)
        assert (client.get(run_id).status, bank.payments) == ("waiting", [5])


def test_retry_asks_before_repeating_an_oversized_fan_out(write_workflow, bank):
    workflow = write_workflow('call = "bank:pay_with_receipt", for_each = "amounts"', at_most=3)
    with TestClient() as client:
        run_id = client.submit(workflow, {"amounts": [1, 2, 3]})
        payments = list(bank.payments)
        client.retry(run_id)
        assert (client.get(run_id).status, bank.payments) == ("waiting", payments)


def test_retry_keeps_the_result_of_the_function_before_a_rules_tool(write_workflow, bank):
    workflow = write_workflow('call = "bank:prepare", rules = [{ tool = "bank:pay" }], retries = 0')
    with TestClient() as client:
        run_id = client.submit(workflow, {"amount": 5})
        client.retry(run_id)
        client.approve(run_id)
        assert (client.get(run_id).status, bank.payments) == ("completed", ["prepared", 5, 5])


@pytest.mark.parametrize("second_amount", [5, 6])
def test_denial_stops_a_models_second_call_and_the_fallback(write_workflow, bank, second_amount):
    workflow = write_workflow('prompt = "Pay.", tools = ["bank:pay"], fallback = "bank:prepare"', "pay.pay")
    with TestClient(replies={"pay": [PAY_CALL, ["pay", {"amount": second_amount}]]}) as client:
        run_id = client.submit(workflow, {"order": 1})
        client.deny(run_id)
        assert (client.get(run_id).status, bank.payments) == ("failed", [5])


def test_model_repeats_a_call_that_took_its_key(write_workflow, bank):
    workflow = write_workflow('prompt = "Pay.", tools = ["bank:pay_with_key"]', "pay.pay_with_key")
    with TestClient(replies={"pay": [["pay_with_key", {"amount": 5}]] * 2 + ["Paid."]}) as client:
        assert client.get(client.submit(workflow, {})).status == "completed"
    assert bank.keys == [bank.keys[0]] * 2


def test_fallback_after_an_unknown_result_waits_for_approval(write_workflow, bank):
    workflow = write_workflow('prompt = "Pay.", tools = ["bank:pay"], fallback = "bank:pay"', "pay.pay")
    with TestClient(replies={"pay": [PAY_CALL, ModelError("It is down.")]}) as client:
        run_id = client.submit(workflow, {"amount": 5})
        assert (client.get(run_id).status, bank.payments) == ("waiting", [5])
        client.approve(run_id)
        assert (client.get(run_id).status, bank.payments) == ("completed", [5, 5])


@pytest.mark.parametrize(
    ("tool", "name", "at", "fallback", "expected_status"),
    [
        ("bank:pay", "pay", "pay.pay", "pay", "waiting"),
        ("bank:pay_with_key", "pay_with_key", "pay", "pay", "waiting"),
        ("bank:declared", "declared", "pay.declared", "pay", "waiting"),
        ("workflow:child.toml", "child", "pay", "pay", "waiting"),
        ("bank:declared", "declared", "pay", "pay", "completed"),
        ("bank:pay", "pay", "pay.pay", "declared", "completed"),
    ],
)
def test_fallback_after_a_successful_call(write_workflow, bank, tool, name, at, fallback, expected_status):
    bank.errors.clear()
    workflow = write_workflow(f'prompt = "Pay.", tools = ["{tool}"], fallback = "bank:{fallback}"', at)
    with TestClient(replies={"pay": [[name, {"amount": 5}], ModelError("It is down.")]}) as client:
        run_id = client.submit(workflow, {"amount": 5})
        assert client.get(run_id).status == expected_status
        if expected_status == "waiting":
            assert bank.payments == [5]
            client.approve(run_id)
        assert (client.get(run_id).status, bank.payments) == ("completed", [5, 5])


@pytest.mark.parametrize(
    "role_keys",
    [
        'call = "bank:pay", approval.assignee = "teams[0]"',
        'prompt = "Pay.", tools = ["bank:pay"], approval = { tools = ["pay"], assignee = "teams[0]" }',
        'call = "bank:pay", approval.assignee = "teams[0]", for_each = { list = "[amount]", item = "copy" }',
        'call = "bank:pay", approval.assignee = "teams[0]", for_each = { list = "teams", item = "team" }',
        'workflow = "child.toml", approval.assignee = "teams[0]"',
    ],
)
def test_repeat_approval_goes_to_the_assignee(write_workflow, bank, role_keys):
    has_model = "prompt" in role_keys
    with TestClient(replies={"pay": [PAY_CALL, PAY_CALL, "Paid."]} if has_model else {}) as client:
        client.users.add("dana", ["finance"])
        client.users.add("eve", ["sales"])
        run_id = client.submit(write_workflow(role_keys), {"amount": 5, "teams": ["finance"]})
        client.approve(run_id, by="dana")
        client.advance("1m")
        if has_model:  # The model's second call first needs the tool's own approval.
            client.approve(run_id, step=1, question=client.get(run_id).steps[0].question.id, by="dana")
        run = find_waiting_run(client)
        (step,) = run.steps[0].items or run.steps
        assert step.waiting_for.startswith("approval to repeat")
        with pytest.raises(NotAssignee, match="finance"):
            client.approve(run.run_id, step=step.number, question=step.question.id, by="eve")
        assert bank.payments == [5]
        client.approve(run.run_id, step=step.number, question=step.question.id, by="dana")
        assert (client.get(run_id).status, bank.payments) == ("completed", [5, 5])


@pytest.fixture(params=['call = "bank:pay"', 'workflow = "child.toml"'])
def write_window_workflow(request, write_project, bank):
    return lambda extra_route="": write_project(
        f'routes = ["pay -> join", "log -> join", "join -> complete", {extra_route}]\n'
        'guarantees = [{ at = "pay", at_most = 1 }]\n'
        f"roles = {{ pay = {{ {request.param} }}, log.rules = [{{}}], join.aggregate = {{}} }}"
    )


def test_window_waits_for_a_repeat_approval(write_window_workflow, bank):
    with TestClient() as client:
        run_id = client.submit(write_window_workflow(), {"amount": 5})
        client.advance("5m")
        client.approve(find_waiting_run(client).run_id)
        assert (client.get(run_id).status, bank.payments) == ("completed", [5, 5])


def test_window_deadline_reports_the_unknown_result(write_window_workflow, bank):
    with TestClient() as client:
        run_id = client.submit(write_window_workflow('"join -> complete [when=timeout]"'), {"amount": 5})
        client.advance("5m")
        run = client.get(run_id)
    (step,) = (step for step in run.steps if step.role == "pay")
    assert (run.status, step.status, bank.payments) == ("completed", "cancelled", [5])
    assert "side effect is unknown" in step.error


def test_retry_asks_before_repeating_a_failed_fallback(write_workflow, bank):
    with TestClient(replies={"pay": [ModelError("It is down.")] * 2}) as client:
        run_id = client.submit(write_workflow('prompt = "Pay.", fallback = "bank:pay"'), {"amount": 5})
        client.retry(run_id)
        assert (client.get(run_id).status, bank.payments) == ("waiting", [5])


def test_key_survives_a_new_version_with_other_rules_and_arguments(write_project, bank):
    header = 'routes = ["pay -> complete"]\nroles.pay.retries = 0\nroles.pay.rules = '
    rule = '{{ tool = "bank:pay_with_key", arguments = {{ amount = "{}" }} }}'.format
    with TestClient() as client:
        run_id = client.submit(write_project(f"{header}[{rule('amount')}]"), {"amount": 5})
        client.start_worker(write_project(f'{header}[{{ when = "amount < 0" }}, {rule("amount * 100")}]'))
        client.retry(run_id, latest=True)
        assert (client.get(run_id).status, bank.payments) == ("completed", [5, 500])
    assert bank.keys == [bank.keys[0]] * 2


def test_counted_function_of_a_killed_worker_waits_for_approval(fleet):
    guarantee = 'guarantees = [{ at = "block", at_most = 1 }]\n'
    workflow, worker, run_id = start_blocked_run(fleet, guarantee + BLOCKING_WORKFLOW_TOML)
    worker.kill()
    fleet.start_worker(workflow)
    wait_until(lambda: fleet.client.get(run_id).status == "waiting")
    fleet.client.deny(run_id)
    assert (unblock_and_wait(fleet, run_id).status, len(fleet.read_lines("started"))) == ("failed", 1)
