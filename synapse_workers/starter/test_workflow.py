"""Run these with `pytest`. They need no Redis, worker or model."""

from pathlib import Path

from synapse_workers.testing import TestClient

WORKFLOW = Path(__file__).with_name("workflow.toml")


def test_urgent_message_is_summarized() -> None:
    with TestClient(replies={"summarise": ["Restart the site."]}) as client:
        run = client.get(client.submit(WORKFLOW, {"text": "The site is down"}))
    assert run.output == {"text": "Restart the site."}


def test_routine_message_does_not_reach_model() -> None:
    with TestClient() as client:
        run = client.get(client.submit(WORKFLOW, {"text": "Thanks!"}))
    assert run.status == "completed"
    assert [step.role for step in run.steps] == ["measure", "gate"]
