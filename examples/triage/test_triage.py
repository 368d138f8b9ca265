"""Tests the triage policy with scripted model replies. Run with `pytest`."""

from pathlib import Path
from unittest.mock import Mock

import pytest

from neuron_core import ModelError
from synapse_workers.testing import TestClient

WORKFLOW = Path(__file__).with_name("triage.toml")
REFUND_REPLIES = {"classify": [{"category": "refund"}]}


def submit_ticket(client, order_id):
    return client.submit(WORKFLOW, {"order_id": order_id, "ticket": "I want my money back."})


@pytest.mark.parametrize(
    ("order_id", "action"),
    [("A-100", "refunded"), ("A-300", "declined"), ("A-400", "declined"), ("B-1", "handed_over")],
)
def test_policy_decides_refund(order_id, action):
    with TestClient(replies=REFUND_REPLIES) as client:
        assert client.get(submit_ticket(client, order_id)).output["action"] == action


def test_large_refund_waits_for_approval():
    with TestClient(replies=REFUND_REPLIES) as client:
        run_id = submit_ticket(client, "A-200")
        assert client.get(run_id).status == "waiting"
        client.approve(run_id)
        assert client.get(run_id).output["amount"] == 480


def test_approval_timeout_hands_ticket_over():
    pay = Mock()
    with TestClient(replies=REFUND_REPLIES, calls={"pay": pay}) as client:
        run_id = submit_ticket(client, "A-200")
        client.advance("2d")
        assert client.get(run_id).output["action"] == "handed_over"
    pay.assert_not_called()


def test_keyword_fallback_classifies_ticket_when_model_fails():
    with TestClient(replies={"classify": [ModelError("It is down.")]}) as client:
        assert client.get(submit_ticket(client, "A-100")).output["action"] == "refunded"
