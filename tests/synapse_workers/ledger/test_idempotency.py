"""Tests of the idempotency keys of clients' requests."""

import pytest

from neuron_core import UsageError
from synapse_workers.ledger.idempotency import UserScopedKey
from synapse_workers.testing import TestClient

WORKFLOW_TOML = """
routes = ["review -> settle", "settle -> complete"]
roles.review = { rules = [{}], approval = true }
roles.settle.wait = { signals = ["paid"], key = "'order'" }
"""
MODEL_SOURCE = """
import uuid
from pydantic import BaseModel, Field

class Order(BaseModel):
    amount: int
    currency: str = "EUR"

class TracedOrder(Order):
    trace_id: str = Field(default_factory=lambda: uuid.uuid4().hex)
"""


@pytest.fixture
def workflow(tmp_path):
    (path := tmp_path / "orders.toml").write_text(WORKFLOW_TOML)
    return path


@pytest.fixture
def client():
    with TestClient() as client:
        yield client


@pytest.mark.parametrize("key", ["", " ", True, b"k"])
def test_invalid_key_is_refused_by_every_request(client, workflow, key):
    run_id = client.submit(workflow)
    for method, *arguments in [
        (client.submit, workflow),
        (client.signal, workflow, "paid", "order"),
        (client.pause, workflow),
        (client.resume, workflow),
        *((method, run_id) for method in (client.approve, client.deny, client.retry, client.cancel)),
    ]:
        with pytest.raises(UsageError, match="idempotency_key"):
            method(*arguments, idempotency_key=key)
    assert [run.status for run in client.runs()] == ["waiting"]


def test_run_key_matches_only_an_equal_input(client, workflow):
    run_id = client.submit(workflow, {"amount": 5, "note": "a"}, idempotency_key=7)
    assert client.submit(workflow, {"note": "a", "amount": 5.0}, idempotency_key="7") == run_id
    with pytest.raises(UsageError, match=f"{run_id}, which has a different input"):
        client.submit(workflow, {"amount": 6, "note": "a"}, idempotency_key=7)
    assert [run.run_id for run in client.runs(idempotency_key=7)] == [run_id]


@pytest.mark.parametrize(
    ("model", "repeated_input"), [("Order", {"amount": 5, "currency": "EUR"}), ("TracedOrder", {"amount": 5})]
)
def test_model_defaults_do_not_make_inputs_differ(client, workflow, model, repeated_input):
    workflow.with_name(f"keyed_{model}.py").write_text(MODEL_SOURCE)
    workflow.write_text(f'input = "keyed_{model}:{model}"\n{WORKFLOW_TOML}')
    run_id = client.submit(workflow, {"amount": 5}, idempotency_key="k")
    assert client.submit(workflow, repeated_input, idempotency_key="k") == run_id


def test_users_have_separate_keys_that_search_finds(client, workflow):
    keys = ["k", UserScopedKey("k", "ann"), UserScopedKey("k", "bob")]
    run_ids = [client.submit(workflow, idempotency_key=key) for key in keys * 2]
    assert run_ids[:3] == run_ids[3:] and len(set(run_ids)) == 3
    assert {run.run_id for run in client.runs(idempotency_key="k")} == set(run_ids)


def test_signal_key_matches_only_equal_data(client, workflow):
    for data in ({"a": 1, "b": 2}, {"b": 2.0, "a": 1}):
        client.signal(workflow, "paid", "order", data, idempotency_key="k")
    with pytest.raises(UsageError, match="different data"):
        client.signal(workflow, "paid", "order", {"a": 2}, idempotency_key="k")
    assert [signals.count for signals in client.status().signals] == [1]


def test_key_of_a_pause_is_refused_for_a_resume(client, workflow):
    client.pause(workflow, idempotency_key="k")
    with pytest.raises(UsageError, match="another request"):
        client.resume(workflow, idempotency_key="k")
    assert [pause.name for pause in client.status().paused] == ["orders"]
