"""The date functions of the condition language. `solvers.smt.dates` encodes the same functions for Z3."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

from neuron_core.serialization.dates import SECONDS_PER_DAY, DateKind, DateValue

# The length of each function's unit. The functions in seconds need a time of day, except `add_days`.
ELAPSED_SECONDS = {"hours_between": 3600, "minutes_between": 60, "seconds_between": 1}
ELAPSED_MONTHS = {"years_between": 12, "months_between": 1}
ADDED_SECONDS = {"add_days": SECONDS_PER_DAY, "add_hours": 3600, "add_minutes": 60}
ADDED_MONTHS = {"add_years": 12, "add_months": 1}
_PARTS: dict[str, Callable[[DateValue], int | str]] = {
    "date": lambda value: value.calendar_date.isoformat(),
    "year": lambda value: value.calendar_date.year,
    "month": lambda value: value.calendar_date.month,
    "day": lambda value: value.calendar_date.day,
    "weekday": lambda value: value.calendar_date.isoweekday(),
}
# The parameter types of each function.
DATE_FUNCTIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("days_between", *ELAPSED_MONTHS, *ELAPSED_SECONDS), ("date", "date")),
    **dict.fromkeys((*ADDED_SECONDS, *ADDED_MONTHS), ("date", "integer")),
    **dict.fromkeys(_PARTS, ("date",)),
}


def apply_date_function(name: str, value: DateValue, argument: Any = None) -> int | Fraction | str:
    """Apply the function `name` to `value` and, if it has a second parameter, to `argument`.

    Raises:
        ValueError: It does not apply to these values. The message completes a sentence that starts with
            the function's name.
    """
    if name in _PARTS:
        return _PARTS[name](value)
    if name == "days_between":
        return int(argument.day - value.day)
    if name in ELAPSED_MONTHS:
        return int(Fraction(value.count_months_until(argument), ELAPSED_MONTHS[name]))
    if name in ELAPSED_SECONDS:
        if value.kind != argument.kind:
            raise ValueError("needs two dates, two times with a UTC offset, or two times without one")
        seconds = Fraction(argument.position - value.position) / ELAPSED_SECONDS[name]
        return int(seconds) if seconds.denominator == 1 else seconds
    if name in ADDED_SECONDS and name != "add_days" and value.kind is DateKind.DATE:
        raise ValueError("needs a time of day")
    try:
        if name in ADDED_MONTHS:
            return value.add_months(argument * ADDED_MONTHS[name]).format_text()
        return value.add_seconds(argument * ADDED_SECONDS[name]).format_text()
    except OverflowError:
        raise ValueError("needs a result within the years 1 to 9999") from None
