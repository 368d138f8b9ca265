"""A fake bank that stores its transfers in the example's database. Replace it with calls to your own."""

from decimal import Decimal

from books import execute_sql

from neuron_core import idempotency_key


def verify_account(payload: dict) -> dict:
    """Return the holder of the account in `payload["order"]`. Raise `LookupError` if it is closed."""
    order = payload["order"]
    if order["account"].startswith("CLOSED"):
        raise LookupError(f"The account {order['account']} is closed.")
    return {"holder": order["vendor"]}


def transfer_payment(order: dict, total: Decimal, reference: str) -> dict:
    """Pay `total` to the account of `order` under `reference`, and return the `transfer_id`."""
    # Every attempt of this step has the same key, and the bank makes one transfer per key.
    key = idempotency_key()
    execute_sql(
        "INSERT OR IGNORE INTO transfers VALUES (:key, :account, :cents, :reference)",
        key=key,
        account=order["account"],
        cents=round(total * 100),
        reference=reference,
    )
    return {"transfer_id": key}
