"""Run with `pytest`. It needs no Redis, worker or model."""

import sqlite3
from pathlib import Path

import pytest

from synapse_workers import InvalidInput
from synapse_workers.testing import TestClient

PAYABLES = Path(__file__).with_name("payables.toml")
INVOICE = {"number": "INV-88", "vendor": "Paper Mill", "order_number": "PO-7001", "total": 120.10}
REFERENCE = "PO-7001/INV-88"


@pytest.fixture(autouse=True)
def query_database(tmp_path, monkeypatch):
    monkeypatch.setenv("PAYABLES_DB", str(tmp_path / "payables.db"))
    connection = sqlite3.connect(tmp_path / "payables.db")
    yield lambda query: [row[0] for row in connection.execute(query)]
    connection.close()


def create_client(*overrides):
    """Return a client whose model extracts `INVOICE` once for each of `overrides`, with it applied."""
    return TestClient(replies={"extract": [{**INVOICE, **override} for override in overrides]})


def submit_invoice(client):
    return client.submit(PAYABLES, {"text": "An invoice."})


def test_small_invoice_is_paid_and_closed_on_settlement(query_database):
    with create_client({}) as client:
        run_id = submit_invoice(client)
        assert client.get(run_id).status == "running"
        client.signal(PAYABLES, "settled", REFERENCE, {"date": "2030-01-31"})
        assert client.get(run_id).output["state"] == "paid"
    assert query_database("SELECT cents FROM transfers") == [12010]


def test_total_corrected_by_manager_is_paid(query_database):
    with create_client({"total": 12010}) as client:
        run_id = submit_invoice(client)
        assert client.get(run_id).steps[-1].question.assignee == "office-manager"
        with pytest.raises(InvalidInput, match="vendor"):
            client.approve(run_id, by="office-manager", data={"vendor": "Another"})
        client.approve(run_id, by="office-manager", comment="The point was misread.", data={"total": 1201})
    assert query_database("SELECT cents FROM transfers") == [120100]


def test_approved_total_cannot_exceed_order(query_database):
    with create_client({"total": 900}) as client:
        run_id = submit_invoice(client)
        client.approve(run_id, by="office-manager", data={"total": 2000.01})
        assert client.get(run_id).output["state"] == "rejected"
    assert query_database("SELECT cents FROM transfers") == []


def test_duplicate_invoice_is_paid_once(query_database):
    with create_client({"total": 900}, {"total": 900, "number": "inv-88"}) as client:
        first_run_id, second_run_id = submit_invoice(client), submit_invoice(client)
        client.approve(first_run_id, by="office-manager")
        client.approve(second_run_id, by="office-manager")
        assert client.get(second_run_id).output["state"] == "rejected"
    assert query_database("SELECT cents FROM transfers") == [90000]


def test_failed_payment_reverses_booking(query_database):
    with create_client({"vendor": "Old Foundry", "order_number": "PO-7003"}) as client:
        assert "is closed" in client.get(submit_invoice(client)).output["reason"]
    assert query_database("SELECT state FROM bookings") == ["reversed"]


def test_booking_is_unconfirmed_after_three_days_without_signal(query_database):
    with create_client({}) as client:
        run_id = submit_invoice(client)
        client.advance("3d")
        assert client.get(run_id).output["state"] == "unconfirmed"
    assert query_database("SELECT state FROM bookings") == ["unconfirmed"]
