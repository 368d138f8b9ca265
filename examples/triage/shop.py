"""The functions of triage.toml, with sample orders. Replace `ORDERS` and `refund` with your own systems.

The deployment files serve this workflow by default, and its stored runs pin these functions' names.
"""

import re

from neuron_core import idempotency_key

ORDERS = {
    "A-100": {"amount": 24.5, "age_days": 3, "refunded": False},
    "A-200": {"amount": 480.0, "age_days": 12, "refunded": False},
    "A-300": {"amount": 60.0, "age_days": 95, "refunded": False},
    "A-400": {"amount": 15.0, "age_days": 8, "refunded": True},
}


def classify_by_keyword(payload: dict) -> dict:
    """Classify `payload["ticket"]` by keyword. This is the fallback if no model is set or it fails."""
    if re.search(r"refund|money back", payload["ticket"], re.IGNORECASE):
        return {"category": "refund"}
    return {"category": "question" if "?" in payload["ticket"] else "complaint"}


def find_order(payload: dict) -> dict:
    """Return the `order` for `payload["order_id"]`, which is None if the id is unknown."""
    return {"order": ORDERS.get(payload["order_id"])}


def refund(payload: dict) -> dict:
    """Refund the full amount of `payload["order"]`, and return the reply to the customer."""
    # A step that is retried after a worker crash has the same key. Pass it to your payment provider, so that
    # the customer is paid once.
    amount = payload["order"]["amount"]
    return {
        "action": "refunded",
        "amount": amount,
        "payment_key": idempotency_key(),
        "reply": f"We have refunded {amount:.2f} for order {payload['order_id']}.",
    }


def decline(payload: dict) -> dict:
    """Return the reply that declines a refund for `payload["order_id"]`."""
    return {"action": "declined", "reply": f"We are sorry: we cannot refund order {payload['order_id']}."}


def hand_over(payload: dict) -> dict:
    """Assign the ticket to the team for `payload["category"]`, and return the reply to the customer."""
    return {
        "action": "handed_over",
        "team": payload["category"],
        "reply": "A colleague will write to you soon.",
    }
