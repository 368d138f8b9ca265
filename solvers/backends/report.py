"""Builds the JSON form of a `ProofTrace` inside a confined solver process, which does not import pydantic."""

from fractions import Fraction
from typing import Any

type ProofReport = dict[str, Any]
"""The fields of a `ProofTrace`, as JSON data."""

# Python rejects a JSON integer of more than 4,300 digits.
_JSON_INTEGER_LIMIT = 10**4000


def serialize_fraction(number: Fraction) -> int | str:
    """Return `number` as an int, or as text such as "15/2" if it is fractional or too large for JSON."""
    is_json_integer = number.denominator == 1 and abs(number) < _JSON_INTEGER_LIMIT
    return number.numerator if is_json_integer else str(number)


def build_check(passed: bool | None, detail: str) -> dict[str, Any]:
    """Return the JSON form of a `CheckResult`. `passed` is None if the check could not decide."""
    return {"passed": passed, "detail": detail}
