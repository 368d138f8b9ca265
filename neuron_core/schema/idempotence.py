"""Detects non-idempotent pydantic validators, such as `v * 100`, so that none is applied twice."""

from typing import Any

from pydantic import BaseModel, TypeAdapter

from neuron_core.schema.stored_fields import validate_stored_form
from neuron_core.serialization import decimals
from neuron_core.serialization.json_values import copy_as_json, format_excerpt, format_json_path

type ValueChange = tuple[list[str | int], Any, Any]


class NonIdempotentValidatorError(ValueError):
    """A validator changes a value on every run, and may already have been applied to it."""


def validate_idempotently(adapter: TypeAdapter[Any], value: Any, *, may_be_validated: bool) -> Any:
    """Validate the JSON `value` with `adapter`, and return the typed result.

    Args:
        adapter: The pydantic type to validate against.
        value: The JSON value.
        may_be_validated: Whether `value` may be the output of an earlier validation. A value does not show
            that, so a change to it is then accepted only if validating the result again changes nothing.

    Raises:
        pydantic.ValidationError: `value` is invalid.
        NonIdempotentValidatorError: `may_be_validated` is true, and a validator changes or rejects its own
            result.
    """
    instance = validate_stored_form(adapter, value, by_alias=True, by_name=True)
    if not may_be_validated:
        return instance
    try:
        validated_once = _dump_stored_form(adapter, instance)
    except ValueError:  # A result that cannot be stored cannot have been the source of `value`.
        return instance
    # An instance that a function returns is stored by field name, not by alias, so compare that form too.
    stored_by_name = _dump_stored_form(adapter, instance, by_alias=False)
    if (
        change := _find_first_change(value, validated_once, [])
        or _find_first_change(value, stored_by_name, [])
    ) is None:
        return instance
    try:
        validated_twice = _dump_stored_form(
            adapter, validate_idempotently(adapter, validated_once, may_be_validated=False)
        )
    except Exception:  # The validators reject their own result, so they are not idempotent.
        pass
    else:
        if (second_change := _find_first_change(validated_once, validated_twice, [])) is None:
            return instance
        change = change if change[0] == second_change[0] else second_change
    path, before, after = change
    raise NonIdempotentValidatorError(
        f'a validator changes "{format_json_path(path)}" each time that it runs '
        f"({format_excerpt(before, 40)} becomes {format_excerpt(after, 40)}), and may have run on this value "
        "already. Make it leave its own result unchanged, or use a model without it here"
    )


def _dump_stored_form(adapter: TypeAdapter[Any], instance: Any, *, by_alias: bool = True) -> Any:
    """Dump `instance` as JSON data, without computed fields, and with a number for each `Decimal`."""
    json_data = adapter.dump_python(instance, mode="json", by_alias=by_alias, round_trip=True, warnings=False)
    python_data = adapter.dump_python(instance, by_alias=by_alias, round_trip=True, warnings=False)
    return copy_as_json(decimals.restore_decimals(json_data, python_data))


def contains_model_instance(value: Any) -> bool:
    """Return whether `value` is or contains a pydantic model instance, whose validators have already run."""
    if isinstance(value, dict | list | tuple):
        return any(map(contains_model_instance, value.values() if isinstance(value, dict) else value))
    return isinstance(value, BaseModel)


def _find_first_change(before: Any, after: Any, path: list[str | int]) -> ValueChange | None:
    """Find the first value that changed within its JSON type. If the type changed, `before` was not validated
    output.
    """
    children: list[tuple[Any, Any, Any]] = []
    match before, after:
        case dict(), dict():
            children = [(key, item, after[key]) for key, item in before.items() if key in after]
        case list(), list() if len(before) != len(after):
            return path, before, after
        case list(), list() if sorted(map(repr, before)) != sorted(map(repr, after)):  # Sets are unordered.
            children = list(zip(range(len(before)), before, after, strict=True))
        case (str(), str()) | (int() | float(), int() | float()) if before != after:
            return path, before, after
    return next(
        filter(None, (_find_first_change(old, new, [*path, key]) for key, old, new in children)), None
    )
