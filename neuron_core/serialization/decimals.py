"""Lossless JSON for decimal numbers: `Decimal("19.90")` is encoded as the number `19.90`.

A number whose text differs from the `repr` of its float is represented by `ExactFloat`, a `float` subclass
that keeps the text. The functions here preserve that text through encoding, decoding and pydantic validation.
"""

import json
import os
import re
from collections import deque
from collections.abc import Callable
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any, ClassVar, Self

from pydantic import TypeAdapter, ValidationError

from neuron_core.serialization.dates import parse_date_value

# The exponent range of a float. Beyond it, fixed-point notation would take too many digits.
_MAX_EXPONENT = 308
# The significant digits of a fraction that has no finite decimal form, as in `decimal`'s default context.
_ROUNDED_DIGITS = 28


class ExactFloat(float):
    """A float whose `repr` is its original decimal text, such as 19.90. Conditions compute with that text.

    Attributes:
        fraction: The result of arithmetic that the text only approximates, if any. Conditions then compute
            with it instead. It is not encoded in JSON.
    """

    __slots__ = ("_text", "fraction")
    _text: str
    fraction: Fraction | None
    # False until the first instance is created. Until then, encoding skips the search for instances.
    has_instances: ClassVar[bool] = False

    def __new__(cls, text: str, fraction: Fraction | None = None) -> Self:
        instance = super().__new__(cls, text)
        instance._text, instance.fraction, ExactFloat.has_instances = text, fraction, True
        return instance

    def __repr__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[type[Self], tuple[str, Fraction | None]]:
        return type(self), (self._text, self.fraction)


def decimal_to_number(number: Decimal) -> int | float:
    """Convert `number` to an `int`, a `float` or an `ExactFloat` that has the same digits.

    A non-finite number, or one whose exponent exceeds `_MAX_EXPONENT`, becomes a plain float.
    """
    if not number.is_finite() or abs(number.adjusted()) > _MAX_EXPONENT:
        return float(number)
    text = f"{number:f}"
    return _parse_float_verbatim(text) if "." in text else int(text)


def fraction_to_number(fraction: Fraction) -> float:
    """Convert `fraction` to a plain float if that has the same digits, and otherwise to an `ExactFloat`.

    Raises:
        OverflowError: `fraction` is beyond the range of a float.
    """
    if Fraction(repr(number := float(fraction))) == fraction:
        return number
    quotient = Context(prec=_MAX_EXPONENT).divide(fraction.numerator, fraction.denominator)
    if quotient != fraction:
        quotient = Context(prec=_ROUNDED_DIGITS).plus(quotient)
    return ExactFloat(str(quotient), fraction)


def parse_float_losslessly(text: str) -> float:
    """Parse `text` as a plain float, or as an `ExactFloat` if that would change its value. A `parse_float`
    hook.
    """
    number = float(text)
    return number if len(text) < 17 or Decimal(repr(number)) == Decimal(text) else ExactFloat(text)


def load_json(text: str) -> Any:
    """Decode the JSON `text`, keeping the digits of each number, including trailing zeros."""
    return _DECODER.decode(text)


def dump_json(value: Any, **options: Any) -> str:
    """Encode `value` as `json.dumps(value, **options)` does, but with the text of each `ExactFloat`."""
    return encode_json(json.JSONEncoder(**options), value)


def encode_json(encoder: json.JSONEncoder, value: Any) -> str:
    """Encode `value` with `encoder`, writing the text of each `ExactFloat`."""
    if not ExactFloat.has_instances:
        return encoder.encode(value)
    # The encoder ignores a float subclass's `repr`, so encode each as a marked string, then unquote it.
    marker = os.urandom(8).hex()
    text = encoder.encode(map_exact_floats(value, lambda number: f"{marker}{number!r}"))
    return re.sub(f'"{marker}([^"]+)"', r"\1", text)


def map_exact_floats(value: Any, transform: Callable[[ExactFloat], Any]) -> Any:
    """Return the JSON `value` with each `ExactFloat` replaced by the result of `transform`."""
    if not ExactFloat.has_instances:
        return value
    if isinstance(value, dict):
        return {key: map_exact_floats(item, transform) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_exact_floats(item, transform) for item in value]
    return transform(value) if isinstance(value, ExactFloat) else value


def validate_losslessly(adapter: TypeAdapter[Any], value: Any, **options: Any) -> Any:
    """Validate the JSON `value` with `adapter`, passing on `options`, and return the typed result.

    It uses pydantic's JSON mode, in which a strict model accepts a string for a date or a list for a tuple.
    If that would lose digits of an `ExactFloat`, it uses non-strict Python mode. A `datetime` may have an
    RFC 9557 suffix, which pydantic does not parse.

    Raises:
        pydantic.ValidationError: `value` is invalid.
    """
    try:
        return _validate_json_value(adapter, value, options)
    except ValidationError as error:
        repaired = value
        for detail in error.errors():
            text = detail["input"]
            if detail["type"].startswith("datetime_") and (parsed := parse_date_value(text)) and "[" in text:
                repaired = _replace_string(repaired, detail["loc"], text, parsed.format_text())
        if repaired is value:
            raise
    return _validate_json_value(adapter, repaired, options)


def _replace_string(value: Any, location: tuple[str | int, ...], old: str, new: str) -> Any:
    """Return `value` with `new` for `old` at a pydantic error's `location`, which may name union members."""
    if not (location and isinstance(value, dict | list)):
        return new if value == old else value
    key, remainder = location[0], location[1:]
    if key not in (value if isinstance(value, dict) else range(len(value))):
        return _replace_string(value, remainder, old, new)
    copy: Any = value.copy()
    copy[key] = _replace_string(copy[key], remainder, old, new)
    return copy


def _validate_json_value(adapter: TypeAdapter[Any], value: Any, options: dict[str, Any]) -> Any:
    if (text := dump_json(value)) == json.dumps(value):
        return adapter.validate_json(text, **options)
    return adapter.validate_python(load_json(text), strict=False, **options)


def restore_decimals(json_data: Any, python_data: Any) -> Any:
    """Return `json_data` with a number in place of each string that pydantic wrote for a `Decimal`.

    Args:
        json_data: A value that was dumped in JSON mode.
        python_data: The same value dumped in Python mode, which shows where the `Decimal`s are.
    """
    match json_data, python_data:
        case str(), Decimal() if json_data == str(python_data):
            return decimal_to_number(python_data)
        case dict(), dict():
            python_fields = (
                python_data
                if json_data.keys() & python_data.keys()
                else dict(zip(json_data, python_data.values(), strict=False))
            )
            return {key: restore_decimals(item, python_fields.get(key)) for key, item in json_data.items()}
        case list(), list() | tuple() | set() | frozenset() | deque() if len(json_data) == len(python_data):
            return list(map(restore_decimals, json_data, python_data, strict=False))
    return json_data


def _parse_float_verbatim(text: str) -> float:
    return number if repr(number := float(text)) == text else ExactFloat(text)


_DECODER = json.JSONDecoder(parse_float=_parse_float_verbatim)
