"""The pydantic models of an invoice and a purchase order, and a parser that needs no LLM.

The classes have comments and no docstrings, because pydantic adds a docstring to the JSON Schema.
"""

import re
from decimal import Decimal

from pydantic import BaseModel, Field, field_validator


# The fields that the LLM extracts from an invoice's text.
class Invoice(BaseModel):
    number: str = Field(min_length=1)
    vendor: str
    order_number: str
    total: Decimal = Field(gt=0, decimal_places=2)

    @field_validator("number")
    @classmethod
    def _normalize_number(cls, number: str) -> str:
        # Otherwise the same invoice with different spacing or case would be paid again.
        return "".join(number.split()).upper()

    @field_validator("order_number")
    @classmethod
    def _validate_order_number(cls, number: str) -> str:
        # The LLM receives this error and tries again.
        if not re.fullmatch(r"PO-\d+", number):
            raise ValueError("our purchase orders are numbered PO- and then digits")
        return number


# A purchase order. `remaining` is the amount that is not yet booked.
class Order(BaseModel):
    vendor: str
    account: str
    manager: str
    remaining: Decimal


# The result of looking up an invoice's order.
class Match(BaseModel):
    order: Order | None
    booked_before: bool


def read_labelled_lines(text: str) -> Invoice:
    """Parse the "Label: value" pairs in `text`. This is the fallback if no model is set or it fails.

    Raises:
        ValueError: If a label is missing or a value is invalid.
    """
    value_by_label = dict(re.findall(r"(Invoice|From|Order|Total): *([^;\n]*[^;\s])", text))
    if missing_labels := {"Invoice", "From", "Order", "Total"} - value_by_label.keys():
        raise ValueError(
            f"Without a model, the text needs these labels: {', '.join(sorted(missing_labels))}."
        )
    return Invoice(
        number=value_by_label["Invoice"],
        vendor=value_by_label["From"],
        order_number=value_by_label["Order"],
        total=value_by_label["Total"],
    )
