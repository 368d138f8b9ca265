"""Parses durations such as "15s" and "1h 30m" into seconds."""

import math
import re
from typing import Annotated

from pydantic import BeforeValidator, WithJsonSchema

_SECONDS_PER_UNIT = {
    unit: seconds
    for seconds, spellings in {
        0.001: "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for unit in spellings.split()
}
_COMPONENT_PATTERN = r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)\s*"
_MAX_SECONDS = 3650 * 86400


def parse_duration(value: object) -> float:
    """Return the seconds in `value`, which is a number or text such as "15s", "1 min" or "1h 30m".

    Raises:
        ValueError: If `value` is not a duration above zero and of at most ten years.
    """
    text = str(value).strip().lower()
    try:
        seconds = float(text)
    except ValueError:
        components = (
            re.findall(_COMPONENT_PATTERN, text) if re.fullmatch(f"(?:{_COMPONENT_PATTERN})+", text) else []
        )
        seconds = sum(float(count) * _SECONDS_PER_UNIT.get(unit, math.nan) for count, unit in components)
    if not 0 < seconds <= _MAX_SECONDS:
        raise ValueError(
            f'{value!r} is not a duration. Write a length above zero, such as 15, "15s" or "1 min"'
        )
    return seconds


# A pydantic field that accepts a duration and holds its seconds.
Duration = Annotated[
    float,
    BeforeValidator(parse_duration),
    WithJsonSchema(
        {"type": ["number", "string"], "exclusiveMinimum": 0, "pattern": r"^\s*[+\d.]"}, mode="validation"
    ),
]
