"""Converts a cell to the type that a JSON Schema declares for it."""

import math
import re
from typing import Any

from neuron_core.schema.pydantic_models import DECIMAL_KEYWORD
from neuron_core.schema.schema_view import SchemaView, get_schema_types
from neuron_core.schema.validation import has_type
from neuron_core.serialization.dates import DateKind, get_allowed_kinds, parse_date_value
from neuron_core.serialization.decimals import decimal_to_number
from neuron_core.serialization.json_values import format_excerpt
from solvers.parsing.numbers import parse_amount
from solvers.tabular.cells import Cell
from solvers.tabular.json_records import parse_json
from solvers.tabular.notation import Notation, parse_date_candidates

_BOOLEAN_WORDS = dict.fromkeys(["true", "yes", "y", "t", "1", "wahr", "vrai", "verdadero"], True)
_BOOLEAN_WORDS |= dict.fromkeys(["false", "no", "n", "f", "0", "falsch", "faux", "falso"], False)
# Digits that a number would not preserve: a postcode's leading zero, or an international phone number.
_IDENTIFIER = re.compile(r"0\d|\+(?:[ ()-]*\d){8,}$")
_NUMERIC_DATE = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}")
_NULL_WORDS = {"", "null", "none", "na", "n/a", "#n/a", "nan"}
_TYPE_DESCRIPTIONS = {
    "integer": "a whole number",
    "number": "a number, without a unit",
    "boolean": "true or false",
    "array": 'a JSON list, such as ["a", "b"]',
    "object": "a JSON object",
    "string": "a date with a four-digit year, such as 2025-01-31",
    "null": "empty",
}


class CellType:
    """The declared type of the column `name`. With `is_inferred`, a date format allows every kind of date.

    Attributes:
        types: The JSON types that the schema allows. An undescribed column is a string.
        is_numeric: Whether `types` has a number or an integer.
        allows_text: Whether any string is allowed, and not only a date.
        date_format: "date" or "date-time" if the schema has that `format`, and otherwise "".
    """

    def __init__(self, name: str, schema: SchemaView | dict[str, Any], *, is_inferred: bool = False) -> None:
        parts = (schema if isinstance(schema, SchemaView) else SchemaView.from_schema(schema)).subschemas
        self.name = name
        self._options = [value for part in parts for value in part.get("enum", [])]
        self._options += [part["const"] for part in parts if "const" in part]
        self._is_decimal = any(DECIMAL_KEYWORD in part for part in parts)
        declared_types = {name for part in parts if "type" in part for name in get_schema_types(part)}
        option_types = {name for name in get_schema_types({}) for v in self._options if has_type(v, name)}
        self.types = declared_types or option_types or {"string"}
        self.is_numeric = not self.types.isdisjoint({"number", "integer"})
        self.date_format = min({part.get("format", "") for part in parts} & {"date", "date-time"}, default="")
        has_text_part = any(part.get("type") == "string" and "format" not in part for part in parts)
        self.allows_text = "string" in self.types and (has_text_part or not self.date_format)
        self._date_kinds = [] if is_inferred else [kind for part in parts for kind in get_allowed_kinds(part)]

    def convert_cell(self, cell: Cell, notation: Notation) -> Any:
        """Return `cell` as JSON data of a declared type, or raise ValueError with its address."""
        try:
            return self._convert(cell, notation)
        except ValueError as error:
            subject = "" if str(error).startswith('"') else f'"{self.name}" '
            raise ValueError(f"{subject}{error} (cell {cell.address})") from None

    def _convert(self, cell: Cell, notation: Notation) -> Any:
        types, is_text, text, casefolded = self.types, self.allows_text, cell.text, cell.text.casefold()
        if cell.kind == "error":
            raise ValueError(f"has {text}")
        if "null" in types and (not text or (casefolded in _NULL_WORDS and not is_text)):
            return None
        if self.is_numeric and not (is_text and not self._is_decimal and _IDENTIFIER.match(text)):
            number = notation.resolve_number(cell, is_integer="number" not in types)
            if number is not None and "number" not in types and number == int(number):
                return int(number)
            if number is not None and "number" in types:
                if number.as_tuple().exponent == 0:
                    return int(number)
                if not math.isfinite(float(number)):
                    raise ValueError(f"is too large: {text}")
                return decimal_to_number(number) if self._is_decimal else float(number)
        if "boolean" in types and casefolded in _BOOLEAN_WORDS:
            return _BOOLEAN_WORDS[casefolded]
        if ("array" in types and text.startswith("[")) or ("object" in types and text.startswith("{")):
            try:
                return parse_json(text)
            except ValueError as error:
                raise ValueError(f"cannot be parsed: {error}") from None
        if self.date_format and (timestamp := notation.resolve_date(cell)):
            if self.date_format == "date":
                timestamp = re.sub(r"T00:00:00(?!\.).*", "", timestamp)
            elif "T" not in timestamp:
                timestamp += "T00:00:00"
            value = parse_date_value(timestamp)
            if is_text or not (value and self._date_kinds) or value.kind in self._date_kinds:
                return timestamp
        if is_text:
            options = [o for o in self._options if isinstance(o, str) and o.casefold() == casefolded]
            return options[0] if len(options) == 1 else text
        if self._date_kinds and re.search(r"\d{4}", text):
            raise ValueError(self._describe_invalid_date(text))
        expected = " or ".join(label for name, label in _TYPE_DESCRIPTIONS.items() if name in types)
        raise ValueError(f"must be {expected}, not {format_excerpt(text, 60)}")

    def _describe_invalid_date(self, text: str) -> str:
        """Return why `text`, which has a four-digit year, is not a date of a declared kind."""
        kind, excerpt = self._date_kinds[0], format_excerpt(text, 60)
        if (day := _NUMERIC_DATE.match(text)) and not parse_date_candidates(day[0]):
            return f"must be a date, but {excerpt} has a day or month that does not exist"
        hint = {
            DateKind.DATE: ". Remove the time of day" * (":" in text),
            DateKind.INSTANT: ". End it with Z or an offset such as +03:00",
        }.get(kind, "")
        return f"must be {kind.description}, not {excerpt}{hint}"


def infer_schema(cells: list[Cell]) -> dict[str, Any]:
    """Return the JSON Schema of a column that has no declared type, given its `cells` that are not empty.

    It is numeric if at least half of them are numbers, so that a stray "n/a" is an error and not text.
    """
    texts = [cell.text for cell in cells]
    if all(map(parse_date_candidates, texts)):
        timestamps = (min(parse_date_candidates(text).values()) for text in texts)
        has_instant = any(re.search(r"T(?!00:00:00Z).*[Z+-]", timestamp) for timestamp in timestamps)
        return {"type": "string", "format": "date-time" if has_instant else "date"}
    if any(map(_IDENTIFIER.match, texts)):
        return {"type": "string"}
    if 2 * sum(bool(parse_amount(text.strip("$€£¥% "))) for text in texts) >= len(texts):
        return {"type": "number"}
    is_boolean = all(text.casefold() in ("true", "false", "yes", "no") for text in texts)
    return {"type": "boolean" if is_boolean else "string"}
