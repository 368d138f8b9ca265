"""Tests the claims workflow, which needs no model. Run with `pytest`."""

from pathlib import Path

from synapse_workers.testing import TestClient

WORKFLOW = Path(__file__).with_name("claims.toml")


def submit_claim(client, policy_id, **fields):
    return client.submit(WORKFLOW, {"claim_id": "C-1", "policy_id": policy_id, **fields})


def test_payout_is_loss_less_deductible_and_names_its_row():
    with TestClient() as client:
        output = client.get(submit_claim(client, "P-2", peril="collision", loss=3200, driver_age=22)).output
    assert output["paid"] == 2200
    assert "deductible is 1000, by row 6 of deductibles.xlsx" in output["because"]


def test_theft_is_paid_without_driver_age():
    with TestClient() as client:
        assert client.get(submit_claim(client, "P-1", peril="theft", loss=900)).output["paid"] == 650


def test_collision_without_driver_age_is_referred():
    with TestClient() as client:
        output = client.get(submit_claim(client, "P-1", peril="collision", loss=3200)).output
    assert output["questions"] == ["How old was the driver?"]


def test_large_payout_needs_approval():
    with TestClient() as client:
        run_id = submit_claim(client, "P-3", peril="theft", loss=18000)
        assert client.get(run_id).status == "waiting"
        client.approve(run_id)
        assert client.get(run_id).output["paid"] == 17500


def test_denied_payout_is_referred():
    with TestClient() as client:
        run_id = submit_claim(client, "P-3", peril="theft", loss=18000)
        client.deny(run_id)
        assert client.get(run_id).output["referred"]
