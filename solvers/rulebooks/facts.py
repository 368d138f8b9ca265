"""Parses the `[facts]` table of a rulebook, and validates the values that a caller gives for those facts."""

import unicodedata
from collections.abc import Mapping
from typing import Any

from neuron_core.conditions.interpreter import get_json_type, parse_day_ordinal
from neuron_core.error_text import escape_unprintable, format_suggestion, format_suggestion_or_choices
from neuron_core.errors import UsageError
from neuron_core.schema.shorthand import expand_value_schema
from neuron_core.serialization.json_values import NotJsonError, copy_as_json, format_excerpt
from solvers.extraction.facts import Fact, find_value_error
from solvers.extraction.units import UNITS, lookup_units
from solvers.rulebooks.file_format import FactAnnotations
from solvers.rulebooks.normalizer import parse_numeric_key
from solvers.rulebooks.rules import FactValues, Rules

_ANNOTATION_TYPES = FactAnnotations.__annotations__
_TYPE_NAMES = ("string", "number", "integer", "boolean", "array", "object", "null")


def parse_fact(name: str, declaration: Any, tables: Mapping[str, Any]) -> Fact:
    """Parse one entry of `[facts]`.

    Args:
        name: The name of the fact.
        declaration: Its TOML value: a schema, with optional keys such as `ask` and `unit` at any level.
        tables: The rulebook's tables, for `from_table`.

    Raises:
        ValueError: If `declaration` is invalid.
    """

    def expand_annotations(part: Any) -> Any:
        if isinstance(part, list):
            return [expand_annotations(child) for child in part]
        if not isinstance(part, dict):
            return part
        # In `{ amount = "number", unit = "string" }`, `unit` is a field name and not an annotation.
        annotations = {
            key: value
            for key, value in part.items()
            if key in _ANNOTATION_TYPES and isinstance(value, str | int) and value not in _TYPE_NAMES
        }
        schema_keywords = {
            key: expand_annotations(child) for key, child in part.items() if key not in annotations
        }
        return (
            _build_annotated_schema(name, schema_keywords, annotations, tables)
            if annotations
            else schema_keywords
        )

    try:
        schema = expand_value_schema(expand_annotations(declaration), name)
    except ValueError as error:
        keys = declaration if isinstance(declaration, dict) else ()
        for key in keys:
            if hint := key not in _ANNOTATION_TYPES and format_suggestion(
                key, _ANNOTATION_TYPES, cutoff=0.75
            ):
                raise ValueError(f'fact "{name}" has no key "{key}".{hint}') from None
        message = str(error).replace("field", "fact", 1)
        if '"date" is not a type' in message:
            message = f'fact "{name}": for a date, write type = "string", format = "date"'
        raise ValueError(message) from None
    return Fact(name, _infer_enum_types(schema))


def _build_annotated_schema(
    name: str, schema_keywords: dict[str, Any], annotations: dict[str, Any], tables: Mapping[str, Any]
) -> Any:
    for key, value in annotations.items():
        if not isinstance(value, _ANNOTATION_TYPES[key]):
            expected = "text" if _ANNOTATION_TYPES[key] is str else "true or false"
            raise ValueError(f'field "{name}": {key} must be {expected}, not {value!r}')
    # An unknown word, such as kWh, is a custom unit without conversions, unless it looks like a typo.
    unit = annotations.get("unit", "kg")
    if not lookup_units(unit) and (
        (hint := format_suggestion(unit, UNITS, cutoff=0.8)) or not unit.isalpha()
    ):
        raise ValueError(f'field "{name}": "{unit}" is not a unit.{hint or " Write one word, such as kWh"}')
    if (table := annotations.pop("from_table", None)) is not None:
        if table not in tables:
            raise ValueError(
                f'field "{name}": there is no table "{table}". {format_suggestion_or_choices(table, tables)}'
            )
        keys = list(tables[table]) if isinstance(tables[table], dict | list) else []
        if schema_keywords.get("type") in ("integer", "number"):
            keys = [key if (number := parse_numeric_key(key)) is None else number for key in keys]
        schema_keywords = {**schema_keywords, "enum": keys}
    if not schema_keywords:
        raise ValueError(f'field "{name}" needs a type, such as type = "boolean"')
    return expand_value_schema(schema_keywords, name) | {
        f"x-{key}": value for key, value in annotations.items()
    }


def _infer_enum_types(schema: Any) -> Any:
    """Add the `type` that an `enum` implies. It selects the extraction method, and reduces Z3's search."""
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    if len(json_types := {get_json_type(option) for option in schema.get("enum", ())}) == 1:
        schema.setdefault("type", json_types.pop())
    if "items" in schema:
        schema["items"] = _infer_enum_types(schema["items"])
    if "properties" in schema:
        schema["properties"] = {
            name: _infer_enum_types(field) for name, field in schema["properties"].items()
        }
    return schema


def validate_facts(rules: Rules, given_facts: object) -> FactValues:
    """Validate and normalize `given_facts` against the fact schemas of `rules`.

    Returns:
        The facts as JSON data. A null fact is unknown and is omitted, unless its schema allows null.

    Raises:
        UsageError: If `given_facts` is not a JSON object, has an undeclared name, or has an invalid value.
    """
    if not isinstance(given_facts, Mapping):
        example = f'{{"{next(iter(rules.facts), "months")}": ...}}'
        raise UsageError(
            f"the facts must be a JSON object such as {example}, not {format_excerpt(given_facts, 60)}."
        )
    try:
        facts = copy_as_json(given_facts)
    except NotJsonError as error:
        raise UsageError(f"the facts are not valid JSON data: {error}.") from None
    for name in facts.keys() - rules.facts.keys():
        raise UsageError(
            escape_unprintable(
                f'{rules.name} has no fact "{name}". {format_suggestion_or_choices(name, rules.facts)}'
            )
        )
    for message in find_fact_errors(rules, facts).values():
        raise UsageError(escape_unprintable(f"a given fact is invalid for {rules.name}: {message}."))
    facts = {name: _normalize_value(rules.facts[name], value) for name, value in facts.items()}
    return {name: value for name, value in facts.items() if not find_value_error(rules.facts[name], value)}


def _normalize_value(fact: Fact, value: Any) -> Any:
    """Remove the time from a date, and give an option the rulebook's Unicode normalization form."""
    if isinstance(value, list):
        return [_normalize_value(fact.item, item) for item in value]
    if isinstance(value, dict):
        return value | {
            field.name: _normalize_value(field, value[field.name])
            for field in fact.fields
            if field.name in value
        }
    if fact.is_date and parse_day_ordinal(value):
        return value[: len("2025-01-31")]
    if isinstance(value, str) and value not in fact.options:
        composed = unicodedata.normalize("NFC", value)
        return next(
            (
                option
                for option in fact.options
                if isinstance(option, str) and unicodedata.normalize("NFC", option) == composed
            ),
            value,
        )
    return value


def find_fact_errors(rules: Rules, given_facts: FactValues) -> dict[str, str]:
    """Return a message, by fact name, for each non-null value in `given_facts` that violates its schema."""
    non_null_facts = [(rules.facts[name], value) for name, value in given_facts.items() if value is not None]
    errors = {
        fact.name: find_value_error(fact, _normalize_value(fact, value)) for fact, value in non_null_facts
    }
    return {name: message for name, message in errors.items() if message}
