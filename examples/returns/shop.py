"""The functions of returns.toml. Replace them with your own order records, mail and payments."""

import sys
from datetime import date, timedelta
from typing import Any

Payload = dict[str, Any]

# Each order's category, price, and days since delivery.
ORDERS = {"A1": ("electronics", 80, 10), "A2": ("furniture", 640, 40), "A3": ("clothing", 35, 400)}
ANSWERS = {
    "fault": "We are sorry that it is faulty. We will refund {refund:.2f}.",
    "unused": "As it is unused, we will refund {refund:.2f}.",
    "used": "As it has been used, the refund is {refund:.2f}.",
    "too_late": "We are sorry, but the time for returning it has passed.",
}


def send_message(order_id: str, text: str) -> None:
    """Send `text` to the customer of `order_id`. This example prints it."""
    print(f"To the customer of {order_id}: {text}", file=sys.stderr)


def look_up_order(payload: Payload) -> Payload:
    """Return the rulebook's given facts for `payload["order_id"]`. Raise `LookupError` if it is unknown."""
    if payload["order_id"] not in ORDERS:
        raise LookupError(f"There is no order {payload['order_id']}.")
    (category, price, age_days), today = ORDERS[payload["order_id"]], date.today()
    dates = {"delivered": str(today - timedelta(age_days)), "today": str(today)}
    return {"known": {"category": category, "price": price, **dates}}


def ask_question(payload: Payload) -> Payload:
    """Send only the first question in `payload`, because its answer may make the others unnecessary."""
    send_message(payload["order_id"], payload["questions"][0])
    return {"asked": payload["missing"][0]}


def record_reply(payload: Payload) -> Payload:
    """Store a plain yes or no as a given fact, and append any other reply to the text for the model."""
    message, known_facts, reply_text = payload["message"], payload["known"], payload["reply"]["message"]
    if (word := reply_text.strip(" .!\n").lower()) in ("yes", "no"):
        return {"message": message, "known": {**known_facts, payload["asked"]: word == "yes"}}
    return {"message": f"{message}\n{reply_text}", "known": known_facts}


def send_decision(payload: Payload) -> Payload:
    """Tell the customer the decision in `payload["values"]`, and return it with its reasons."""
    values = payload["values"]
    send_message(payload["order_id"], answer := ANSWERS[values["ground"]].format(**values))
    return {**values, "answer": answer, "because": [reason["says"] for reason in payload["because"]]}


def escalate_return(payload: Payload) -> Payload:
    """Tell the customer that a person will handle the return."""
    send_message(payload["order_id"], answer := "A colleague will write to you about your return.")
    return {"answer": answer}
