"""Pydantic models as payload schemas: generates their JSON Schema, and validates values against both.

The subschema of a model records the model's name under the keyword `x-model`. A schema can therefore be
stored as plain JSON with a run (it is then "pinned"), and be bound to its classes again by `bind_models`.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import core_schema

from neuron_core.schema import idempotence
from neuron_core.schema.generator import SchemaGenerator
from neuron_core.schema.references import has_references, inline_definitions, rebase_references
from neuron_core.schema.schema_view import SchemaView
from neuron_core.schema.traversal import JsonSchema, KeyPath, map_all_subschemas
from neuron_core.schema.validation import find_violation
from neuron_core.serialization import decimals
from neuron_core.serialization.dates import OFFSET_KEYWORD
from neuron_core.serialization.json_values import NotJsonError, copy_as_json, format_json_path

MODEL_KEYWORD, DECIMAL_KEYWORD = "x-model", "x-decimal"
# These list the optional fields that a validated value always has, and those of them that are computed.
_FILLED_KEYWORD, _COMPUTED_KEYWORD = "x-filled", "x-computed"
_MAX_PROBLEMS = 5
_BOUND_KEYWORDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}

# Maps a JSON value and the model instance that was validated from it to the value to return.
type ResultBuilder = Callable[[Any, BaseModel], Any]


class SchemaMismatchError(ValueError):
    """A value does not match its schema. The message names each invalid field."""


class BoundSchema(dict[str, Any]):
    """A JSON Schema with the classes of the models that it names. `dict(schema)` drops the classes.

    Attributes:
        classes: The model classes, by their `x-model` names.
        changed_models: The names of the models whose definition now differs from the pinned schema.
    """

    classes: Mapping[str, type[BaseModel]]
    changed_models: set[str]


def bind_models(schema: JsonSchema, find_model: Callable[[str], Any]) -> JsonSchema:
    """Expand each `{"x-model": NAME}` in `schema` to that model's JSON Schema, and attach the classes.

    A subschema that is already expanded is kept as it is, even if its model has changed.

    Args:
        schema: A JSON Schema that may name models.
        find_model: Returns the class for a name, or None if this process has only the pinned schema.

    Returns:
        A `BoundSchema`, or a plain dict if no class was found.

    Raises:
        ValueError: A name is not a pydantic model, or its model cannot be stored and read back.
    """
    classes: dict[str, type[BaseModel]] = {}
    changed_models: set[str] = set()

    def bind_subschema(subschema: JsonSchema, path: KeyPath) -> JsonSchema:
        if not isinstance(name := subschema.get(MODEL_KEYWORD), str):
            return subschema
        if (model := find_model(name)) is None and len(subschema) > 1:
            return subschema
        if not (isinstance(model, type) and issubclass(model, BaseModel)):
            raise ValueError(f'"{name}" is not a pydantic model. Name a subclass of pydantic.BaseModel')
        classes[name], current_schema = model, _build_embedded_schema(name, model, path)
        if len(subschema) > 1 and subschema != current_schema:
            if subschema != map_all_subschemas(current_schema, _remove_offset_keyword):
                changed_models.add(name)
            return subschema
        return current_schema

    bound_schema = BoundSchema(map_all_subschemas(schema, bind_subschema))
    bound_schema.classes, bound_schema.changed_models = classes, changed_models
    return bound_schema if classes else dict(bound_schema)


def _remove_offset_keyword(subschema: JsonSchema, _: KeyPath) -> JsonSchema:
    """Return `subschema` as releases before `OFFSET_KEYWORD` pinned it."""
    return {key: item for key, item in subschema.items() if key != OFFSET_KEYWORD}


def build_model_schema(model: type[BaseModel]) -> JsonSchema:
    """Return the bound JSON Schema of `model`. Raises ValueError if it cannot be stored and read back."""
    return bind_models({MODEL_KEYWORD: model.__name__}, lambda _: model)


def list_adapters(schema: JsonSchema | None) -> list[TypeAdapter[Any]]:
    """Return a type adapter for each model that `schema` is bound to."""
    return list(map(_get_type_adapter, schema.classes.values())) if isinstance(schema, BoundSchema) else []


def get_computed_names(schema_view: SchemaView) -> set[str]:
    """Return the names of the computed fields of the models that `schema_view` describes."""
    return {name for subschema in schema_view.subschemas for name in subschema.get(_COMPUTED_KEYWORD, ())}


def map_alternative_keys(schema: JsonSchema | None) -> dict[str, str]:
    """Map each alias of the top-level model of `schema` to its field's name, which is accepted too."""
    if not (isinstance(schema, BoundSchema) and (model := schema.classes.get(schema.get(MODEL_KEYWORD, "")))):
        return {}
    return {
        field.alias: name for name, field in model.model_fields.items() if field.alias and field.alias != name
    }


def has_unbound_models(schema: JsonSchema | None) -> bool:
    """Return whether `schema` names a model without having its class."""
    return not isinstance(schema, BoundSchema) and f"'{MODEL_KEYWORD}'" in repr(schema)


def validate_and_normalize(schema: JsonSchema, value: Any, *, may_be_validated: bool = False) -> Any:
    """Validate `value` against `schema`, and return it with its models' coercions, defaults and validators
    applied.

    Args:
        schema: A JSON Schema, which may be bound to models.
        value: The JSON value to validate.
        may_be_validated: Whether the models may have been applied to `value` before. If so, a validator that
            is not idempotent is an error.

    Raises:
        SchemaMismatchError: `value` is invalid.
    """
    value = _apply_models(schema, value, lambda _, instance: _dump_instance(instance), may_be_validated)
    return _require_valid(to_normalized_schema(schema) if isinstance(schema, BoundSchema) else schema, value)


def validate_without_coercion(schema: JsonSchema, value: Any) -> Any:
    """Validate `value` against `schema` without coercion or defaults, so that static proofs about it remain
    valid.

    Returns:
        `value`, except that a string in a `Decimal` field becomes a number.

    Raises:
        SchemaMismatchError: `value` is invalid.
    """
    value = _apply_models(
        schema,
        value,
        lambda original, instance: decimals.restore_decimals(original, instance.model_dump(by_alias=True)),
    )
    return _require_valid(schema, value)


def to_normalized_schema(schema: JsonSchema) -> JsonSchema:
    """Return the schema of the results of `validate_and_normalize`: fields with defaults become required."""

    def require_filled_fields(subschema: JsonSchema, _: KeyPath) -> JsonSchema:
        return (
            {**subschema, "required": [*subschema.get("required", ()), *subschema[_FILLED_KEYWORD]]}
            if _FILLED_KEYWORD in subschema
            else subschema
        )

    return dict(map_all_subschemas(schema, require_filled_fields))


def to_prompt_schema(schema: JsonSchema) -> JsonSchema:
    """Return `schema` as it is shown to a language model: without computed fields and Synapse's `x-`
    keywords.
    """

    def strip_extensions(subschema: JsonSchema, _: KeyPath) -> JsonSchema:
        if computed_names := subschema.get(_COMPUTED_KEYWORD):
            subschema = {
                **subschema,
                "properties": {
                    name: field
                    for name, field in subschema["properties"].items()
                    if name not in computed_names
                },
            }
        return {
            key: item
            for key, item in subschema.items()
            if key not in (MODEL_KEYWORD, DECIMAL_KEYWORD, _FILLED_KEYWORD, _COMPUTED_KEYWORD)
        }

    return dict(map_all_subschemas(schema, strip_extensions))


def _require_valid(schema: JsonSchema, value: Any) -> Any:
    if problem := find_violation(schema, value):
        raise SchemaMismatchError(problem)
    return value


def _dump_instance(instance: BaseModel) -> Any:
    data = instance.model_dump(mode="json", by_alias=True)
    return copy_as_json(decimals.restore_decimals(data, instance.model_dump(by_alias=True)))


def _apply_models(
    schema: JsonSchema, value: Any, build_result: ResultBuilder, may_be_validated: bool = False
) -> Any:
    """Validate each part of `value` that a model describes, and replace it using `build_result`."""
    if not isinstance(schema, BoundSchema):
        return value

    def apply_to_value(view: SchemaView, value: Any, path: KeyPath) -> Any:
        if not view.is_described:
            return value
        errors = []
        for subschema in reversed(view.subschemas):
            if subschema.get(MODEL_KEYWORD) in schema.classes and has_matching_type(subschema, value):
                try:
                    return _apply_model(schema, subschema, value, path, build_result, may_be_validated)
                except SchemaMismatchError as error:
                    errors.append(error)
        if errors:
            raise errors[0]
        if isinstance(value, dict):
            return {
                key: apply_to_value(view.get_child(key), item, (*path, key)) for key, item in value.items()
            }
        if isinstance(value, list):
            return [
                apply_to_value(view.get_child(index), item, (*path, index))
                for index, item in enumerate(value)
            ]
        return value

    def has_matching_type(subschema: JsonSchema, value: Any) -> bool:
        return isinstance(value, dict) or (value is not None and subschema.get("type") != "object")

    return apply_to_value(SchemaView.from_schema(schema), value, ())


def _apply_model(
    schema: BoundSchema,
    pinned_schema: JsonSchema,
    value: Any,
    path: KeyPath,
    build_result: ResultBuilder,
    may_be_validated: bool,
) -> Any:
    """If the model has changed since it was pinned, only its validators apply. `pinned_schema` checks the
    rest.
    """
    model = schema.classes[pinned_schema[MODEL_KEYWORD]]
    has_changed = pinned_schema[MODEL_KEYWORD] in schema.changed_models
    try:
        adapter = _get_type_adapter(model)
        instance = idempotence.validate_idempotently(adapter, value, may_be_validated=may_be_validated)
        result = build_result(value, instance)
    except ValidationError as error:
        errors = [
            detail
            for detail in error.errors()
            if not has_changed or detail["type"] in ("value_error", "assertion_error")
        ]
        if errors:
            raise SchemaMismatchError("; ".join(list(_format_errors(errors, path))[:_MAX_PROBLEMS])) from None
        result = {}
    except (NotJsonError, idempotence.NonIdempotentValidatorError) as error:
        raise SchemaMismatchError(str(error)) from None
    except Exception as error:  # Fail closed: a user's validator may raise any exception.
        raise SchemaMismatchError(f"{model.__name__} raised {type(error).__name__}: {error}") from None
    if not (has_changed and isinstance(value, dict)):
        return result
    fields = pinned_schema.get("properties", {})
    defaults = {name: field["default"] for name, field in fields.items() if "default" in field}
    return {**defaults, **value, **{name: item for name, item in result.items() if name in fields}}


def _format_errors(errors: list[Any], path: KeyPath) -> Iterator[str]:
    for error in errors:
        location = format_json_path([*path, *error["loc"]])
        text = error["msg"].removeprefix("Value error, ").removeprefix("Assertion failed, ").rstrip(".")
        if error["type"] == "missing":
            yield f'"{location}" is required but missing'
        else:
            yield f'"{location}": {text}' if location else text


_get_type_adapter = functools.lru_cache(maxsize=256)(TypeAdapter)


def _build_embedded_schema(name: str, model: type[BaseModel], path: KeyPath) -> JsonSchema:
    """Return the schema of `model`, with the references of a recursive model rebased to `path` in the whole
    schema.
    """
    try:
        return {**rebase_references(_generate_schema(model), path), MODEL_KEYWORD: name}
    except PydanticUserError as error:
        raise ValueError(f'"{name}" cannot be a payload: {error.message.splitlines()[0]}') from None


@functools.lru_cache(maxsize=256)
def _generate_schema(model: type[BaseModel]) -> JsonSchema:
    """Return the model's serialization schema, since later roles read the serialized value."""
    schema = model.model_json_schema(mode="serialization", schema_generator=_StoredFormSchemaGenerator)
    inlined_schema = inline_definitions(schema)
    if has_references(inlined_schema):
        inlined_schema["$defs"] = schema.get("$defs", {})
    return inlined_schema


class _StoredFormSchemaGenerator(SchemaGenerator):
    """Describes a `Decimal` as a number, and refuses a model that would not survive a round trip through
    JSON.
    """

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        constraints: Mapping[str, Any] = schema
        bounds = {
            _BOUND_KEYWORDS[key]: Decimal(str(constraints[key]))
            for key in _BOUND_KEYWORDS
            if key in constraints
        }
        # With more digits than a float has, the largest valid value would round up to the exclusive bound.
        if 0 < (max_digits := constraints.get("max_digits") or 0) <= sys.float_info.dig:
            magnitude_limit = Decimal(10) ** max(max_digits - (constraints.get("decimal_places") or 0), 0)
            bounds["exclusiveMaximum"] = min(magnitude_limit, bounds.get("exclusiveMaximum", magnitude_limit))
            bounds["exclusiveMinimum"] = max(
                -magnitude_limit, bounds.get("exclusiveMinimum", -magnitude_limit)
            )
        json_bounds = {
            key: int(bound) if bound == int(bound) else float(bound) for key, bound in bounds.items()
        }
        return {"type": "number", DECIMAL_KEYWORD: True, **json_bounds}

    def encode_default(self, dft: Any) -> Any:
        return float(dft) if isinstance(dft, Decimal) else super().encode_default(dft)

    def ser_schema(self, schema: Any) -> JsonSchemaValue | None:
        function = schema.get("function")
        # The serializers of pydantic's own types, such as URLs, write values that validate again.
        if function and not (getattr(function, "__module__", None) or "").startswith("pydantic"):
            name = getattr(function, "__qualname__", function)
            raise PydanticUserError(
                f"the serializer {name} may store what the model cannot read back. "
                "Remove it, and format the value where it is shown",
                code=None,
            )
        return super().ser_schema(schema)

    def model_fields_schema(self, schema: core_schema.ModelFieldsSchema) -> JsonSchemaValue:
        for name, field_definition in schema["fields"].items():
            if problem := _find_round_trip_problem(name, field_definition):
                raise PydanticUserError(f'"{name}" {problem}', code=None)
        json_schema = super().model_fields_schema(schema)
        fields, required = json_schema["properties"], json_schema.pop("required", [])
        for name, field in fields.items():
            if any(
                subschema.get("format") == "password"
                for subschema in SchemaView.from_schema(field).subschemas
            ):
                raise PydanticUserError(f'"{name}" is a secret, which a stored payload would lose', code=None)
        computed = [field.get("alias", field["property_name"]) for field in schema.get("computed_fields", ())]
        conditionally_excluded = {
            field.get("serialization_alias", name)
            for name, field in schema["fields"].items()
            if field.get("serialization_exclude_if")
        }
        required_inputs = [name for name in required if name not in computed]
        filled = [
            name for name in fields if name not in required_inputs and name not in conditionally_excluded
        ]
        name_lists = {"required": required_inputs, _FILLED_KEYWORD: filled, _COMPUTED_KEYWORD: computed}
        return {**json_schema, **{key: names for key, names in name_lists.items() if names}}


def _find_round_trip_problem(name: str, field: core_schema.ModelField) -> str | None:
    """Return why the model could not read this field back from a stored payload, or None if it can."""
    if field.get("serialization_exclude"):
        return "has exclude=True, so a stored payload would lose it"
    serialized_name = field.get("serialization_alias", name)
    accepted_alias = field.get("validation_alias", name)
    if serialized_name not in (name, accepted_alias) and not (
        isinstance(accepted_alias, list) and [serialized_name] in accepted_alias
    ):
        return (
            f'would be stored as "{serialized_name}", which the model does not read. '
            f'Use Field(alias="{serialized_name}")'
        )
    return None
