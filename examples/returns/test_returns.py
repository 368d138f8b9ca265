"""Tests the returns conversations with scripted model replies. Run with `pytest`."""

from pathlib import Path

from synapse_workers.testing import TestClient

WORKFLOW = Path(__file__).with_name("returns.toml")
NOT_STATED_REPLY = {"answer": "not stated"}


def make_fact_replies(answer, quote):
    """Return a model's three replies about one boolean fact: its answer, a quote, and a verdict."""
    return [{"answer": answer}, {"quote": quote, "answer": answer}, {"verdict": "certain"}]


def submit_return(client, order_id, message):
    return client.submit(WORKFLOW, {"order_id": order_id, "message": message})


def test_missing_fact_is_requested_and_reply_decides():
    not_faulty_replies, used_replies = (
        make_fact_replies("no", "They work well."),
        make_fact_replies("yes", "I wore them twice."),
    )
    with TestClient(
        replies={"decide": [*not_faulty_replies, NOT_STATED_REPLY, *not_faulty_replies, *used_replies]}
    ) as client:
        run_id = submit_return(client, "A1", "I want to return the headphones. They work well.")
        client.advance("2d")
        assert client.get(run_id).steps[1].output["questions"] == ["Have you used the item?"]
        client.signal(WORKFLOW, "reply", "A1", {"message": "I wore them twice."})
        output = client.get(run_id).output
    assert output["answer"] == "As it has been used, the refund is 68.00."
    assert 'used is true, judged from "I wore them twice."' in output["because"]


def test_plain_yes_answers_pending_question():
    with TestClient(replies={"decide": [NOT_STATED_REPLY]}) as client:
        run_id = submit_return(client, "A2", "I want to return the sofa.")
        client.signal(WORKFLOW, "reply", "A2", {"message": "Yes."})
        assert client.get(run_id).output["refund"] == 640


def test_large_refund_based_on_model_judgement_needs_approval():
    with TestClient(replies={"decide": make_fact_replies("yes", "A leg snapped off.")}) as client:
        run_id = submit_return(client, "A2", "A leg snapped off.")
        assert client.get(run_id).status == "waiting"
        client.approve(run_id)
        assert client.get(run_id).output["refund"] == 640


def test_no_model_is_called_if_records_decide():
    with TestClient() as client:
        assert client.get(submit_return(client, "A3", "It is torn.")).output["ground"] == "too_late"


def test_return_is_escalated_if_customer_does_not_reply():
    with TestClient(replies={"decide": [NOT_STATED_REPLY]}) as client:
        run_id = submit_return(client, "A2", "I want to return the sofa.")
        client.advance("7d")
        assert client.get(run_id).steps[-1].role == "hand_over"
