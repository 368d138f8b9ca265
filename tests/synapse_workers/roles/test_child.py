"""Tests of child workflows: as a role, as a fan-out item and as a tool."""

import json

import pytest

from neuron_core import UsageError
from synapse_workers import NotAssignee, Workflow, WrongState, load_workflow
from synapse_workers.testing import TestClient
from tests.support.fleet import wait_until

CHILD_WORKFLOW = """
    description = "Pays a refund."
    input = { amount = "number" }
    routes = ["note -> pay", "pay -> complete"]
    [roles]
    note = { call = "bank:log_amount" }
    pay = { call = "bank:pay", approval = { when = "amount > 100", timeout = "30d" }, retries = 0 }
"""
PARENT_WORKFLOW = 'routes = ["refund -> complete"]\n[roles.refund]\nworkflow = "refund.toml"\n'
AGENT_WORKFLOW = """
    routes = ["help -> complete"]
    [roles.help]
    prompt = "Help."
    tools = ["workflow:refund.toml"]
    fallback = "bank:log_amount"
    policies = [{ tool = "refund", require = "amount < 1000" }]
"""
BANK_MODULE = """
    logged, paid, failing_amounts = [], [], set()
    def log_amount(payload):
        logged.append(payload["amount"])
        return payload
    def pay(amount: float):
        if amount in failing_amounts:
            raise ConnectionError("the bank is down")
        paid.append(amount)
        return {"paid": amount}
"""


@pytest.fixture
def bank(write_project):
    write_project(CHILD_WORKFLOW, name="refund", bank=BANK_MODULE)
    return __import__("bank")


@pytest.fixture
def client(bank):
    with TestClient() as client:
        yield client


def get_child_run(client, run_id):
    return client.get(client.get(run_id).steps[0].child)


def test_parent_waits_for_child_approval_and_gets_its_output(client, write_project):
    run_id = client.submit(write_project(PARENT_WORKFLOW + 'carry = ["amount"]'), {"amount": 500})
    client.advance("20d")
    child = get_child_run(client, run_id)
    assert (child.status, child.parent.run_id, child.parent.workflow) == ("waiting", run_id, "flow")
    with pytest.raises(WrongState, match=f"its child, run {child.run_id}"):
        client.approve(run_id)
    client.approve(child.run_id)
    assert client.get(run_id).output == {"amount": 500, "paid": 500}
    assert client.get(run_id).steps[0].attempts == 1


def test_child_version_is_pinned_with_parent(client, write_project):
    workflow_path = write_project(PARENT_WORKFLOW + "approval = true")
    run_id, original = client.submit(workflow_path, {"amount": 500}), load_workflow(workflow_path)
    assert (
        original.get_child("refund.toml").version
        == load_workflow(workflow_path.with_name("refund.toml")).version
    )
    assert Workflow.model_validate_json(original.stored_json).get_child("refund.toml").version == (
        original.get_child("refund.toml").version
    )
    write_project(CHILD_WORKFLOW.replace("> 100", "> 900"), name="refund")
    assert load_workflow(workflow_path).version != original.version
    client.start_worker(workflow_path)
    client.approve(run_id)
    assert get_child_run(client, run_id).status == "waiting"


@pytest.mark.parametrize("retried", ["parent", "child"])
def test_retry_of_parent_or_child_resumes_same_child(client, write_project, bank, retried):
    bank.failing_amounts.add(5)
    run_id = client.submit(write_project(PARENT_WORKFLOW), {"amount": 5})
    child = get_child_run(client, run_id)
    assert f"its child, run {child.run_id} of refund, failed" in client.get(run_id).error
    assert "the bank is down" in client.get(run_id).error
    bank.failing_amounts.clear()
    client.retry(run_id if retried == "parent" else child.run_id)
    assert (client.get(run_id).output, bank.logged, bank.paid) == ({"paid": 5}, [5], [5])


def test_child_with_handled_failure_cannot_be_retried(client, write_project, bank):
    bank.failing_amounts.add(5)
    workflow_path = write_project(PARENT_WORKFLOW.replace('"]', '", "refund -> complete [when=failed]"]', 1))
    run_id = client.submit(workflow_path, {"amount": 5})
    assert client.get(run_id).output["failed_role"] == "refund"
    with pytest.raises(WrongState, match="parent"):
        client.retry(get_child_run(client, run_id).run_id)


def test_one_retry_resumes_all_failed_children_of_fan_out(client, write_project, bank):
    bank.failing_amounts.update([1, 3])
    run_id = client.submit(
        write_project(PARENT_WORKFLOW + 'for_each = { list = "all", item = "amount" }'), {"all": [1, 2, 3]}
    )
    assert client.get(run_id).status == "failed"
    bank.failing_amounts.clear()
    client.retry(run_id)
    assert client.get(run_id).output["results"] == [{"paid": amount} for amount in (1, 2, 3)]
    assert sorted(bank.logged) == sorted(bank.paid) == [1, 2, 3]


def test_cancel_reaches_grandchild_and_cancelled_child_fails_parent(client, write_project):
    write_project(PARENT_WORKFLOW, name="middle")
    workflow_path = write_project(PARENT_WORKFLOW.replace("refund.toml", "middle.toml"))
    first, second = (client.submit(workflow_path, {"amount": 500}) for _ in range(2))
    client.cancel(first)
    assert get_child_run(client, get_child_run(client, first).run_id).status == "cancelled"
    client.cancel(get_child_run(client, second).run_id)
    client.retry(second)
    assert "was cancelled. It is not started again" in client.get(second).error
    assert client.status().runs == {"running": 0, "waiting": 0, "completed": 0, "failed": 1, "cancelled": 5}


def test_child_is_retained_with_parent_and_not_restarted_after_expiry(client, write_project, bank):
    bank.failing_amounts.add(5)
    write_project('retention = "1m"\n' + CHILD_WORKFLOW, name="refund")
    run_id = client.submit(write_project(PARENT_WORKFLOW), {"amount": 5})
    client.advance("1h")
    client._store.redis.delete(f"synapse:run:{get_child_run(client, run_id).run_id}")
    client.retry(run_id)
    assert "has expired" in client.get(run_id).error
    assert bank.logged == [5]


def test_invalid_input_starts_no_child(client, write_project):
    run = client.get(client.submit(write_project(PARENT_WORKFLOW), {"amount": "5"}))
    assert 'the input of refund does not fit its schema: "amount" must be a number' in run.error
    assert run.steps[0].child is None


def test_child_tool_obeys_policy_and_model_cannot_repeat_its_failure(write_project, bank):
    bank.failing_amounts.add(7)
    replies = [["refund", {"amount": amount}] for amount in (5000, 500, 7)]
    with TestClient(replies={"help": [*replies, "Done."]}) as client:
        run_id = client.submit(write_project(AGENT_WORKFLOW))
        client.approve(get_child_run(client, run_id).run_id)
        assert "the bank is down" in client.get(run_id).error
        bank.failing_amounts.clear()
        client.retry(run_id)
        assert (client.get(run_id).output, bank.logged) == ({"text": "Done."}, [500, 7])
        results = [event.data["output"] for event in client.events(run_id) if event.type == "tool_result"]
        assert results == [{"paid": 500}, {"paid": 7}]
        assert "Pays a refund." in repr(client.requests["help"][0])


def test_one_user_cannot_approve_for_both_parent_and_child_assignees(client, write_project):
    write_project(CHILD_WORKFLOW.replace('timeout = "30d"', "assignee = \"'board'\""), name="refund")
    run_id = client.submit(write_project(PARENT_WORKFLOW + "approval.assignee = \"'lead'\""), {"amount": 500})
    client.approve(run_id, by="lead")
    child = get_child_run(client, run_id)
    assert child.steps[-1].question.barred == ["lead"]
    with pytest.raises(NotAssignee):
        client.approve(child.run_id, by="Lead")


def test_recursion_requires_visit_limit_that_counts_ancestor_runs(client, write_project):
    text = (
        'routes = ["down -> complete", "down -> complete [when=exhausted]"]\n[roles.down]\nworkflow = "{}"\n'
    )
    write_project(text.format("flow.toml").replace(', "down -> complete [when=exhausted]"', ""), name="other")
    with pytest.raises(UsageError, match=r"flow.toml:2: .*recursively without a limit"):
        load_workflow(write_project(text.format("other.toml")))
    run_id = client.submit(write_project(text.format("other.toml") + "max_visits = 3"), {"n": 1})
    assert (client.get(run_id).output, client.status().runs["completed"]) == ({"n": 1}, 7)


def test_signal_to_parent_workflow_reaches_waiting_child(client, write_project):
    write_project(
        'routes = ["w -> complete"]\n[roles.w]\nwait = { signals = ["go"], key = "k" }', name="refund"
    )
    run_id = client.submit(workflow_path := write_project(PARENT_WORKFLOW), {"k": 1})
    assert client.signal(workflow_path, "go", 1, True) == get_child_run(client, run_id).run_id
    assert client.get(run_id).output == {"k": 1, "go": True}


def test_load_error_names_file_that_contains_it(write_project, bank):
    with pytest.raises(UsageError, match=r'flow.toml:3: .*"refnud.toml". Did you mean "refund.toml"'):
        load_workflow(write_project(PARENT_WORKFLOW.replace("refund.toml", "refnud.toml")))
    write_project(CHILD_WORKFLOW.replace("note -> pay", "note -> pya"), name="refund")
    with pytest.raises(UsageError, match=r"refund.toml:4: .*pya"):
        load_workflow(write_project(PARENT_WORKFLOW))


FAILING_BRANCH_WORKFLOW = """
    routes = ["refund -> complete", "delay -> fee", "fee -> complete"]
    [roles]
    delay = { wait = { for = "1h" } }
    fee = { call = "bank:pay", retries = 0 }
    refund = { workflow = "middle.toml", for_each = { list = "amounts", item = "amount" } }
"""


@pytest.fixture
def halted_run_ids(client, bank, write_project):
    """A failed run, its child, and its grandchild, which was waiting for an approval."""
    write_project(PARENT_WORKFLOW, name="middle")
    bank.failing_amounts.add(1)
    run_id = client.submit(write_project(FAILING_BRANCH_WORKFLOW), {"amount": 1, "amounts": [500]})
    client.advance("2h")
    child_id = next(step for step in client.get(run_id).steps if step.role == "refund").items[0].child
    return run_id, child_id, get_child_run(client, child_id).run_id


@pytest.mark.parametrize("retried_index", [0, 2])
def test_descendants_halt_and_resume_with_parent(client, bank, halted_run_ids, retried_index):
    run_id, child_id, grandchild_id = halted_run_ids
    assert [client.get(halted_id).status for halted_id in halted_run_ids] == ["failed"] * 3
    assert f"Halted because its parent, run {child_id}, failed" in client.get(grandchild_id).error
    with pytest.raises(WrongState):
        client.approve(grandchild_id)
    client.advance("1d")
    assert bank.paid == []

    bank.failing_amounts.clear()
    client.retry(halted_run_ids[retried_index])
    client.advance("1m")
    assert client.get(grandchild_id).status == "waiting"
    client.approve(grandchild_id)
    assert client.wait(run_id).output["results"] == [{"paid": 500}]
    assert (bank.paid, bank.logged) == ([1, 500], [500])


def test_cancelling_halted_child_cancels_its_descendants(client, halted_run_ids):
    client.cancel(halted_run_ids[1])
    assert [client.get(run_id).status for run_id in halted_run_ids] == ["failed", "cancelled", "cancelled"]


FAILING_BRANCH_ROLES = """
    routes = ["refund -> complete", "gate -> fee", "fee -> complete"]
    roles.gate.wait.signals = ["go"]
    roles.fee = { call = "bank:pay", retries = 0 }
"""


def test_child_tool_halts_and_resumes_without_new_model_call(write_project, bank):
    bank.failing_amounts.add(1)
    path = write_project(
        FAILING_BRANCH_ROLES + 'roles.refund = { prompt = "Help.", tools = ["workflow:refund.toml"] }'
    )
    with TestClient(replies={"refund": [["refund", {"amount": 500}], "Done."]}) as client:
        run_id = client.submit(path, {"amount": 1})
        (child,) = client.runs(workflow="refund")
        client.signal(path, "go", run_id)
        assert "Halted because its parent" in client.get(child.run_id).error
        bank.failing_amounts.clear()
        client.retry(run_id)
        client.approve(child.run_id)
        assert client.get(run_id).output == {"text": "Done."}
        assert (bank.paid, bank.logged, len(client.requests["refund"])) == ([1, 500], [500], 2)


def test_child_of_format_2_run_continues_when_parent_fails(client, bank, write_project):
    path = write_project(FAILING_BRANCH_ROLES + 'roles.refund.workflow = "refund.toml"')
    bank.failing_amounts.add(500)
    run_id = client.submit(path, {"amount": 500})
    (child,), redis = client.runs(workflow="refund"), client._store.redis
    for key in (f"synapse:run:{run_id}", f"synapse:run:{child.run_id}"):
        redis.hset(key, "head", json.dumps(json.loads(redis.hget(key, "head")) | {"format": 2}))
    client.signal(path, "go", run_id)
    assert (client.get(run_id).status, client.get(child.run_id).status) == ("failed", "waiting")
    bank.failing_amounts.clear()
    client.approve(child.run_id)
    assert client.get(child.run_id).status == "completed"
    client.retry(run_id)
    assert (client.get(run_id).status, bank.paid, bank.logged) == ("completed", [500, 500], [500])


BLOCKING_BANK_MODULE = """
    import os, time
    from neuron_core import idempotency_key
    def pay(payload):
        if not os.path.exists("fixed"):
            raise ConnectionError("the bank is down")
        return payload
    def transfer(payload):
        with open("transfers", "a") as file:
            print(idempotency_key(), file=file)
        while not os.path.exists("unblocked"):
            time.sleep(0.02)
        return {"sent": True}
"""


@pytest.mark.parametrize("is_killed_after_retry", [False, True])
def test_halted_child_survives_worker_kill(fleet, is_killed_after_retry):
    fleet.write_file("blocking_bank.py", BLOCKING_BANK_MODULE)
    fleet.write_file("refund.toml", 'routes = ["a -> complete"]\nroles.a.call = "blocking_bank:transfer"')
    text = FAILING_BRANCH_ROLES.replace("bank:", "blocking_bank:") + 'roles.refund.workflow = "refund.toml"'
    workflow, client = fleet.create_workflow(text), fleet.client
    worker, run_id = fleet.start_worker(workflow), client.submit(workflow)
    wait_until(lambda: fleet.read_lines("transfers"))
    client.signal(workflow, "go", run_id)
    assert client.wait(run_id, timeout=60).status == "failed"
    (child,) = client.runs(workflow="refund")
    assert "Halted because its parent" in client.get(child.run_id).error
    fleet.write_file("fixed", "")
    if is_killed_after_retry:
        client.retry(run_id)
    worker.kill()
    worker.wait()
    fleet.write_file("unblocked", "")
    fleet.start_worker(workflow)
    if not is_killed_after_retry:
        wait_until(lambda: client.get(child.run_id).steps[0].status == "halted")
        assert len(fleet.read_lines("transfers")) == 1
        client.retry(run_id)
    assert client.wait(run_id, timeout=60).output == {"sent": True}
    first_key, second_key = fleet.read_lines("transfers")
    assert first_key == second_key
