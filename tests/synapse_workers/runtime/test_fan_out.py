"""Tests of `for_each`, on one real worker and on `TestClient`."""

import pytest

from synapse_workers import load_workflow
from synapse_workers.check import check_workflow
from synapse_workers.testing import TestClient
from tests.support.workflow_worker import run_named_workflow, serve_workflows

ROLES_MODULE = """
import os, time

def square(payload):
    if payload["n"] == 13 and not os.path.exists("fixed"):
        raise ValueError("cannot square 13")
    time.sleep(0.2 if payload["n"] == 1 else 0)
    return {"square": payload["n"] ** 2}
"""
WORKFLOWS = {
    "squares": """routes = ["each -> complete"]
        roles.each = { call = "roles:square", for_each = { list = "numbers", item = "n" }, retries = 0 }""",
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with serve_workflows(tmp_path_factory.mktemp("fan_out"), WORKFLOWS, ROLES_MODULE) as fleet:
        yield fleet


@pytest.mark.parametrize("numbers", [[], [1, 2, 3], list(range(14, 114))])
def test_fan_out_collects_outputs_in_order(fleet, numbers):
    finished = run_named_workflow(fleet, "squares", numbers=numbers)
    assert finished.output == {"numbers": numbers, "results": [{"square": n * n} for n in numbers]}
    assert [len(step.items) for step in finished.steps] == [len(numbers)]


def test_retry_of_fan_out_resumes_at_failed_item(fleet):
    failed = run_named_workflow(fleet, "squares", numbers=[2, 13])
    assert "cannot square 13" in failed.error
    fleet.write_file("fixed", "")
    fleet.client.retry(failed.run_id)
    finished = fleet.client.wait(failed.run_id, 60)
    assert finished.output["results"] == [{"square": 4}, {"square": 169}]
    assert [item.attempts for item in finished.steps[0].items] == [1, 2]


def test_fan_out_over_non_list_fails_with_its_value(fleet):
    assert 'needs a list, but numbers is "12"' in run_named_workflow(fleet, "squares", numbers="12").error


BANK_MODULE = """
    from neuron_core import idempotency_key
    calls = []
    def pay(payload):
        calls.append((payload["amount"], idempotency_key()))
        if payload["amount"] == 900 and calls.count(calls[-1]) == 1:
            raise ConnectionError("the bank is down")
        return {"paid": payload["amount"]}
    def reverse_amounts(payload):
        return {**payload, "amounts": payload["amounts"][::-1]}
"""
PAY_ROLE = 'call = "bank:pay"\nretries = 0\n'
CYCLE_WORKFLOW = """
    routes = ["start -> pay", "pay -> complete", "pay -> reverse [when=failed]", "reverse -> pay"]
    [roles.reverse]
    call = "bank:reverse_amounts"
    [roles.pay]
    for_each = { list = "amounts", item = "amount" }
    max_visits = 2
"""


@pytest.mark.parametrize("work", [PAY_ROLE, 'workflow = "payout.toml"'])
def test_cycle_reuses_finished_items_and_idempotency_keys(write_project, work):
    write_project('routes = ["pay -> complete"]\n[roles.pay]\n' + PAY_ROLE, name="payout", bank=BANK_MODULE)
    with TestClient() as client:
        run = client.wait(client.submit(write_project(CYCLE_WORKFLOW + work), {"amounts": [20, 20, 900]}))
    assert run.steps[0].output["results"] == [{"paid": 20}, {"paid": 20}, None]
    assert run.output["results"] == [{"paid": 900}, {"paid": 20}, {"paid": 20}]
    calls = __import__("bank").calls
    assert sorted(amount for amount, _ in calls) == [20, 20, 900, 900]
    assert len(set(calls)) == 3


def test_items_receive_input_field_but_not_partial_results(write_project):
    received_results = []

    def pay(payload):
        received_results.append(payload.get("results"))
        if len(received_results) == 1:
            raise ConnectionError("the bank is down")
        return {"receipt": "x" * 5000}

    # 100 copies of the partial results would exceed the 32 MiB limit on the items' inputs.
    path = write_project(CYCLE_WORKFLOW + PAY_ROLE, bank=BANK_MODULE)
    with TestClient(calls={"pay": pay}) as client:
        run = client.wait(client.submit(path, {"amounts": list(range(100)), "results": "upstream"}))
    assert (run.status, received_results) == ("completed", ["upstream"] * 100 + [None])


@pytest.mark.parametrize(("target", "is_rule_dead"), [("pay", False), ("complete", True)])
def test_check_knows_that_items_lack_partial_results(write_project, target, is_rule_dead):
    workflow = f"""
        input = {{ amounts = "array", results = "array" }}
        routes = [
            "start -> pay", "pay -> complete", "pay -> {target} [when=failed]",
            "pay -> complete [when=exhausted]",
        ]
        [roles.pay]
        for_each = {{ list = "amounts", item = "amount" }}
        max_visits = 2
        rules = [{{ when = "not has(results)", outcome = "done" }}, {{ outcome = "done" }}]
    """
    findings = check_workflow(load_workflow(write_project(workflow))).findings
    assert any(finding.code == "shadowed_rule" for finding in findings) == is_rule_dead, findings


def test_partial_results_do_not_overwrite_the_list(write_project):
    workflow = """
        routes = ["pay -> complete", "pay -> complete [when=failed]"]
        [roles.pay]
        for_each = { list = "results", item = "amount" }
    """
    with TestClient() as client:
        path = write_project(workflow + PAY_ROLE, bank=BANK_MODULE)
        output = client.wait(client.submit(path, {"results": [900, 20]})).output
    assert (output["results"], output["partial_results"]) == ([900, 20], [None, {"paid": 20}])


def test_partial_results_keep_their_taint_labels(write_project):
    workflow = """
        input = { amounts = ["number"] }
        routes = ["pay -> complete", "pay -> explain [when=failed]", "explain -> complete"]
        guarantees = [{ hidden_from_models = ["paid"] }]
        [roles.explain]
        prompt = "Explain the failure."
        sees = ["results"]
        [roles.pay]
        for_each = { list = "amounts", item = "amount" }
        output = { paid = "number" }
    """
    path = write_project(workflow + PAY_ROLE, bank=BANK_MODULE)
    assert check_workflow(load_workflow(path)).guarantees[0].status == "broken"
    with TestClient() as client:
        assert 'a model is shown "paid"' in client.wait(client.submit(path, {"amounts": [20, 900]})).error


def test_retry_runs_only_the_denied_item_again(write_project):
    workflow = """
        routes = ["pay -> complete"]
        [roles.pay]
        for_each = { list = "amounts", item = "amount" }
        rules = [{ tool = "bank:pay" }]
        approval = { tools = ["pay"], when = "amount > 100" }
    """
    bank_module = """
        paid = []
        def pay(amount: int):
            paid.append(amount)
            return {"paid": amount}
    """
    with TestClient() as client:
        run_id = client.submit(write_project(workflow, bank=bank_module), {"amounts": [20, 500]})
        client.advance("1s")
        client.deny(run_id)
        assert client.wait(run_id).steps[0].output["results"] == [{"paid": 20}, None]
        client.retry(run_id)
        client.advance("1s")
        client.approve(run_id, step=client.get(run_id).steps[0].items[-1].number)
        assert client.wait(run_id).output["results"] == [{"paid": 20}, {"paid": 500}]
    assert __import__("bank").paid == [20, 500]
