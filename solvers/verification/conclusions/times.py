"""Parses clock times and durations in a conclusion, such as "9:30", "2 pm" and "2 hours and 24 minutes"."""

import re
from dataclasses import replace
from fractions import Fraction

from solvers.parsing.values import ParsedNumber, TextItem, ValueParser, get_item_values

_TIME = re.compile(
    r"(?i)(?<![\w.])(?P<hour>\d{1,3})"
    r"(?:(?P<sign>:| ?h(?:ours?|rs?)? (?:and )?)(?P<minute>\d{1,2})\b(?: ?min\w*)?|(?= ?[ap]\.?m\b))"
    r"(?: ?(?P<half>[ap])\.?m\b\.?)?"
)


def parse_items_with_times(text: str, value_parser: ValueParser, expected_count: int) -> list[TextItem]:
    """Parse `text` with `value_parser`, and make each time a single value.

    If that gives fewer than `expected_count` values, hours and minutes are separate values instead.
    """
    items, end, time_matches = list[TextItem](), 0, list(_TIME.finditer(text))
    for time_match in time_matches:
        items += [
            *value_parser.parse_items(text[end : time_match.start()]),
            TextItem(time_match[0], _to_single_number(time_match)),
        ]
        end = time_match.end()
    items += value_parser.parse_items(text[end:])
    if not time_matches or len(get_item_values(items)) >= expected_count:
        return items
    if not (time_match := time_matches[0])["half"]:
        return value_parser.parse_items(text)
    items = value_parser.parse_items(
        text.replace(time_match[0], f"{time_match['hour']}:{time_match['minute'] or 0}")
    )
    hour_item, hours = (
        next(item for item in items if item.value is not None),
        _get_hour_candidates(time_match),
    )
    return [
        replace(item, value=ParsedNumber(hours[0], alternatives=hours)) if item is hour_item else item
        for item in items
    ]


def _get_hour_candidates(time_match: re.Match[str]) -> tuple[Fraction, ...]:
    """Return the hour on the 24-hour clock, followed by the written hour if that differs."""
    hour = Fraction(time_match["hour"])
    return (hour + 12, hour) if (time_match["half"] or "").lower() == "p" and hour < 12 else (hour,)


def _to_single_number(time_match: re.Match[str]) -> ParsedNumber:
    """Return a time as a number of minutes or hours.

    A time such as 3:4 also has the ratio as an alternative.
    """
    hours, minute = _get_hour_candidates(time_match), Fraction(time_match["minute"] or 0)
    in_hours, in_minutes = tuple(hour + minute / 60 for hour in hours), hours[0] * 60 + minute
    ratio = (hours[-1] / minute,) if time_match["sign"] == ":" and minute else ()
    return ParsedNumber(in_minutes if minute else in_hours[0], alternatives=(*in_hours, in_minutes, *ratio))
