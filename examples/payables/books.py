"""Purchase orders and bookings in SQLite, in cents. A step can run twice, so every write is idempotent."""

import os
import sqlite3
from contextlib import closing
from decimal import Decimal

from invoices import Match, Order

from synapse_workers import current_run

SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (
  number TEXT PRIMARY KEY, vendor TEXT, account TEXT, manager TEXT, cents INT);
CREATE TABLE IF NOT EXISTS bookings (
  run_id TEXT PRIMARY KEY, reference TEXT, order_number TEXT, cents INT, state TEXT DEFAULT 'booked');
CREATE TABLE IF NOT EXISTS transfers (key TEXT PRIMARY KEY, account TEXT, cents INT, reference TEXT);
CREATE VIEW IF NOT EXISTS active_bookings AS SELECT * FROM bookings WHERE state != 'reversed';
CREATE VIEW IF NOT EXISTS open_orders AS SELECT number, vendor, account, manager,
  cents - (SELECT coalesce(sum(cents), 0) FROM active_bookings WHERE order_number = number) AS remaining
  FROM orders;
INSERT OR IGNORE INTO orders VALUES
  ('PO-7001', 'Paper Mill', 'ACCOUNT-1', 'office-manager', 200000),
  ('PO-7002', 'Steel Works', 'ACCOUNT-2', 'plant-managers', 900000),
  ('PO-7003', 'Old Foundry', 'CLOSED-3', 'plant-managers', 50000);
"""


def execute_sql(statement: str, **values: object) -> list[sqlite3.Row]:
    """Execute `statement` with the named parameters `values` in one transaction, and return its rows."""
    with closing(sqlite3.connect(os.environ.get("PAYABLES_DB", "payables.db"), timeout=30)) as database:
        database.row_factory = sqlite3.Row
        database.executescript(SCHEMA)
        with database:
            return database.execute(statement, values).fetchall()


def find_order(order_number: str, number: str) -> Match:
    """Look up the order `order_number`, and whether the invoice `number` is already booked against it."""
    rows = execute_sql("SELECT * FROM open_orders WHERE number = :order", order=order_number)
    order = Order(**{**rows[0], "remaining": Decimal(rows[0]["remaining"]) / 100}) if rows else None
    existing_bookings = execute_sql(
        "SELECT 1 FROM active_bookings WHERE reference = :reference", reference=f"{order_number}/{number}"
    )
    return Match(order=order, booked_before=bool(existing_bookings))


def book_invoice(order_number: str, number: str, total: Decimal) -> dict:
    """Book `total` for the invoice `number` against `order_number`, and return `booked` and `reference`.

    The INSERT repeats the checks atomically, because another run may have booked the same invoice, or used up
    the order, while this one waited.
    """
    run_id, reference = current_run().run_id, f"{order_number}/{number}"
    execute_sql(
        """INSERT OR IGNORE INTO bookings (run_id, reference, order_number, cents)
        SELECT :run, :reference, number, :cents FROM open_orders
        WHERE number = :order AND remaining >= :cents
          AND :reference NOT IN (SELECT reference FROM active_bookings)""",
        run=run_id,
        reference=reference,
        order=order_number,
        cents=round(total * 100),
    )
    booking_rows = execute_sql("SELECT 1 FROM bookings WHERE run_id = :run", run=run_id)
    return {"booked": bool(booking_rows), "reference": reference}


def close_booking(payload: dict) -> dict:
    """Mark this run's booking as paid, after the bank's `settled` signal in `payload`."""
    return {**_set_booking_state("paid", payload), "date": payload["settled"]["date"]}


def reverse_booking(payload: dict) -> dict:
    """Mark this run's booking as reversed, after the failed or returned payment in `payload`."""
    return {
        **_set_booking_state("reversed", payload),
        "reason": payload.get("error") or payload["returned"]["reason"],
    }


def flag_unconfirmed(payload: dict) -> dict:
    """Mark this run's booking as unconfirmed, because the bank sent no signal in time."""
    return _set_booking_state("unconfirmed", payload)


def reject_invoice(payload: dict) -> dict:
    """Return the run's output for the invoice in `payload`, which was not booked."""
    return {"state": "rejected", "number": payload["number"], "total": payload["total"]}


def _set_booking_state(state: str, payload: dict) -> dict:
    execute_sql(
        "UPDATE bookings SET state = :state WHERE run_id = :run", state=state, run=current_run().run_id
    )
    return {"state": state, "reference": payload["reference"], "total": payload["total"]}
