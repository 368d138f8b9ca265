"""JSON Schema validation with `jsonschema_rs`, with error messages that name each invalid field.

The messages are read by users, and are also sent to models as feedback. A remote `$ref` is never fetched.
"""

import functools
import itertools
import json
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

import jsonschema_rs
lazy import regex

from neuron_core.error_text import format_suggestion
from neuron_core.serialization.dates import are_dates_text, get_allowed_kinds, parse_date_value
from neuron_core.serialization.decimals import map_exact_floats
from neuron_core.serialization.json_values import format_excerpt, format_json_path

_MAX_PROBLEMS = 5
_BOUND_PHRASES = {
    "minimum": "at least",
    "maximum": "at most",
    "exclusiveMinimum": "more than",
    "exclusiveMaximum": "less than",
}
# Matches the escapes, character classes and `$` anchors of a pattern. Some need translating for Python.
_PATTERN_TOKEN = r"\\.|\[\^?\]?+(?:\\.|[^\[\]\\])*\]|\[\^?\]|\$"
_PYTHON_EQUIVALENTS = {"$": r"\Z", "[^]": r"[\s\S]", "[]": "(?!)"}


def find_violation(schema: dict[str, Any], value: Any) -> str | None:
    """Return a description of the first few ways in which `value` violates `schema`, or None if it is valid.

    An invalid schema is reported as a violation too.
    """
    try:
        errors = _compile_validator(json.dumps(schema)).iter_errors(
            map_exact_floats(value, lambda number: Decimal(repr(number)))
        )
        problems = (problem for error in errors for problem in _format_error(error, schema))
        return "; ".join(dict.fromkeys(itertools.islice(problems, _MAX_PROBLEMS))) or None
    except Exception as error:  # Fail closed: a schema from an MCP server or a user may be invalid.
        return f"the schema cannot be applied ({str(error).splitlines()[0][:200]})"


def has_type(value: Any, type_name: str) -> bool:
    """Return whether `value` has the JSON Schema type `type_name`."""
    return _compile_validator(f'{{"type": "{type_name}"}}').is_valid(map_exact_floats(value, float))


@functools.lru_cache(maxsize=1024)
def compile_pattern(pattern: str) -> Callable[[str], object]:
    """Return a function whose result is truthy if a string matches the JSON Schema `pattern`.

    Raises:
        ValueError: `pattern` is not a valid regular expression.
    """
    try:
        return jsonschema_rs.validator_for({"pattern": pattern}).is_valid
    except jsonschema_rs.ValidationError:
        # Schemas contain patterns that browsers or Python accept but ECMA-262 does not: [\w-.], a bare {, \Z.
        python_pattern = regex.sub(
            _PATTERN_TOKEN, lambda token: _PYTHON_EQUIVALENTS.get(token[0], token[0]), pattern
        )
        try:
            return regex.compile(
                python_pattern, 0 if regex.search(r"\\[pP]\{", pattern) else regex.ASCII
            ).search
        except regex.error as error:
            raise ValueError(f"pattern is not a regular expression ({error})") from None


class _PatternKeyword:
    """Replaces the built-in `pattern` keyword, to accept every pattern that `compile_pattern` does."""

    def __init__(self, parent_schema: dict[str, Any], value: str, schema_path: list[str | int]) -> None:
        self._pattern, self._matches = value, compile_pattern(value)

    def validate(self, instance: Any) -> None:
        """Raise ValueError if `instance` is a string that does not match the pattern."""
        if isinstance(instance, str) and not self._matches(instance):
            raise ValueError(f"{format_excerpt(instance, 60)} does not match the pattern {self._pattern}")


class _FormatKeyword:
    """Replaces the built-in `format` keyword, to enforce the date formats as conditions parse them."""

    def __init__(self, parent_schema: dict[str, Any], value: str, schema_path: list[str | int]) -> None:
        self._kinds = get_allowed_kinds(parent_schema)

    def validate(self, instance: Any) -> None:
        """Raise ValueError if `instance` is a string that is not a date of an allowed kind."""
        if self._kinds and isinstance(instance, str) and not are_dates_text.get():
            parsed = parse_date_value(instance)
            if not (parsed and parsed.kind in self._kinds):
                expected = ", or ".join(kind.description for kind in self._kinds)
                raise ValueError(f"must be {expected}, not {format_excerpt(instance, 60)}")


@functools.lru_cache(maxsize=1024)
def _compile_validator(schema_json: str) -> jsonschema_rs.Validator:
    schema = json.loads(schema_json)
    if "//json-schema.org/" not in str(schema.get("$schema")):
        schema.pop("$schema", None)
    # A `$ref` to the schema skips meta-schema validation, so a server's `"description": null` is tolerated.
    registry = jsonschema_rs.Registry([("urn:schema", schema)], retriever=_refuse_remote_reference)
    return jsonschema_rs.validator_for(
        {"$ref": "urn:schema"},
        registry=registry,
        offline=True,
        validate_formats=False,
        keywords={"pattern": _PatternKeyword, "format": _FormatKeyword},
    )


def _refuse_remote_reference(uri: str) -> Any:
    raise ValueError("references to other documents are not followed")


def _format_error(error: jsonschema_rs.ValidationError, schema: dict[str, Any]) -> Iterator[str]:
    path, details = list(error.instance_path), error.kind.as_dict()
    subject = f'"{format_json_path(path)}"' if path else "the value"
    actual = format_excerpt(error.instance, 60)
    match error.kind.name:
        case "required":
            yield f'"{format_json_path([*path, details["property"]])}" is required but missing'
        case "additionalProperties":
            object_schema = functools.reduce(
                lambda subschema, key: subschema.get(key, {}), error.schema_path[:-1], _lists_to_dicts(schema)
            )
            for name in details["unexpected"]:
                suggestion = format_suggestion(name, object_schema.get("properties", ()), inline=True)
                yield f'"{format_json_path([*path, name])}" is not a known field{suggestion}'
        case "falseSchema":
            yield f"{subject} is not allowed"
        case "type":
            yield f"{subject} must be {_format_types(details['types'])}, not {actual}"
        case "enum":
            yield f"{subject} must be one of {format_excerpt(details['options'], 500)}, not {actual}"
        case name if name in _BOUND_PHRASES:
            yield f"{subject} must be {_BOUND_PHRASES[name]} {details['limit']}, not {actual}"
        case "anyOf" | "oneOf" if (branch_errors := getattr(error.kind, "context", ())) and all(
            branch_errors
        ):
            # Report the branch with the fewest errors among those that allow the value's type.
            if same_type_branches := [
                branch
                for branch in branch_errors
                if not any(_is_type_error_at(cause, error) for cause in branch)
            ]:
                for branch_error in min(same_type_branches, key=len):
                    yield from _format_error(branch_error, schema)
            else:
                type_names = [
                    type_name
                    for branch in branch_errors
                    for cause in branch
                    for type_name in cause.kind.as_dict().get("types", ())
                ]
                yield f"{subject} must be {_format_types(type_names)}, not {actual}"
        case _ if error.schema_path[-1:] == ["format"]:
            yield f"{subject} {error.message}"
        case _:
            message = error.message
            message = message if len(message) <= 200 else f"{message[:80]}...{message[-110:]}"
            yield f"{subject}: {message}" if path else message


def _lists_to_dicts(value: Any) -> Any:
    """Convert each list in `value` to a dict by index, so that any schema path can be followed with `get`."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return {key: _lists_to_dicts(child) for key, child in items}


def _is_type_error_at(
    branch_error: jsonschema_rs.ValidationError, error: jsonschema_rs.ValidationError
) -> bool:
    return branch_error.kind.name == "type" and branch_error.instance_path == error.instance_path


def _format_types(type_names: list[str]) -> str:
    names = sorted(dict.fromkeys(type_names), key=lambda name: name == "null")
    return " or ".join(
        name if name == "null" else f"an {name}" if name[0] in "aeiou" else f"a {name}" for name in names
    )
