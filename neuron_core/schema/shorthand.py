"""Expands the schema notations of workflow files and rulebooks to JSON Schema.

A schema may be a table of fields, such as `{ host = "string" }`, a full JSON Schema, or the name of a
pydantic model, such as `"models:Invoice"`. The notations can be nested in each other. `PayloadSchema` and
`ValueSchema` are pydantic field types that apply the expansion.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from neuron_core.error_text import find_closest_match, format_suggestion_or_choices
from neuron_core.schema.pydantic_models import MODEL_KEYWORD, bind_models
from neuron_core.schema.references import resolve_reference
from neuron_core.schema.validation import compile_pattern

_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")
_TYPE_SUGGESTIONS = {"str": "string", "text": "string", "float": "number", "list": "array", "dict": "object"}
_MODEL_NAME = re.compile(r"[\w.]+:\w+")
_JSON_SCHEMA_MARKERS = {"type", "properties", "enum", "const", "anyOf", "oneOf", "allOf", "$ref", "$schema"}
_ONE_SCHEMA = (
    "items additionalProperties unevaluatedProperties unevaluatedItems propertyNames contains "
    "not if then else"
)
_SCHEMA_LISTS = "anyOf oneOf allOf prefixItems"
_SCHEMA_TABLES = "properties patternProperties dependentSchemas $defs definitions"
# For each JSON Schema keyword: how error messages describe its value, and the Python types that it may have.
_KEYWORDS: dict[str, tuple[str, tuple[type, ...]]] = {
    keyword: (description, types)
    for keywords, description, types in (
        ("type", "a type's name", (str, list)),
        (_ONE_SCHEMA, "a schema", (dict, bool, str)),
        (f"{_SCHEMA_LISTS} enum required examples", "a list", (list,)),
        (f"{_SCHEMA_TABLES} dependentRequired discriminator", "a table", (dict,)),
        ("minimum maximum exclusiveMinimum exclusiveMaximum multipleOf", "a number", (int, float)),
        ("minLength maxLength minItems maxItems minProperties maxProperties", "a whole number", (int,)),
        ("minContains maxContains", "a whole number", (int,)),
        ("title description pattern format $ref $schema $id $comment $anchor", "text", (str,)),
        ("contentEncoding contentMediaType", "text", (str,)),
        ("uniqueItems readOnly writeOnly deprecated", "true or false", (bool,)),
        ("const default", "a value", (object,)),
    )
    for keyword in keywords.split()
}


def _expand_payload_schema(schema: Any) -> Any:
    """Expand a schema that must describe an object. A table of fields requires each field that it lists."""
    if _is_model_reference(schema):
        return _expand_schema(schema, "", {})
    if not isinstance(schema, dict):
        raise ValueError(
            'write a table of fields, such as { host = "string" }, a JSON Schema, '
            'or a pydantic model, such as "models:Invoice"'
        )
    # A payload is always an object, so here `type = "string"` can only declare a field named "type".
    if schema.get("type", "object") == "object" and _is_json_schema(schema):
        return _expand_json_schema(schema, "", schema)
    return _expand_field_table(schema, "", schema)


def _bind_context_models(schema: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
    """Bind models with the validation context's `find_model`. Without it, a stored schema stays unbound."""
    return bind_models(schema, (info.context or {}).get("find_model", lambda _: None))


def _bind_payload_models(schema: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
    bound_schema = _bind_context_models(schema, info)
    if MODEL_KEYWORD in bound_schema and bound_schema.get("type", "object") != "object":
        raise ValueError(
            f'"{bound_schema[MODEL_KEYWORD]}" is not an object, as every payload is. '
            "Make it a field's schema"
        )
    return bound_schema


def _is_model_reference(schema: Any) -> bool:
    """Return whether `schema` is a model's name, or the JSON Schema that was generated from a model."""
    name = schema.get(MODEL_KEYWORD) if isinstance(schema, dict) else schema
    return isinstance(name, str) and _MODEL_NAME.fullmatch(name) is not None


def expand_value_schema(schema: Any, name: str) -> Any:
    """Expand the schema of a value of any type, such as `"string"` or `["number"]`, to JSON Schema.

    Args:
        schema: The schema, in any of the notations.
        name: The field's name, for error messages. It may be empty.

    Raises:
        ValueError: `schema` is invalid.
    """
    return _expand_schema(schema, name and f".{name}", schema if isinstance(schema, dict) else {})


def _expand_unnamed_schema(schema: Any) -> Any:
    return expand_value_schema(schema, "")


def build_notation_schema(reference: dict[str, Any], annotations: Mapping[str, Any]) -> dict[str, Any]:
    """Return the JSON Schema of the notations themselves, for editors.

    Args:
        reference: The `$ref` to the result, since the notations are recursive.
        annotations: The schema of each key that is accepted besides JSON Schema's keywords.
    """
    json_types = {
        str: "string",
        list: "array",
        dict: "object",
        bool: "boolean",
        int: "integer",
        float: "number",
    }
    type_name, subschema = {"enum": list(_TYPES)}, {"anyOf": [reference, {"type": "boolean"}]}
    keywords = {
        **{
            keyword: {} if object in types else {"type": [json_types[python_type] for python_type in types]}
            for keyword, (_, types) in _KEYWORDS.items()
        },
        "type": {"anyOf": [type_name, {"type": "array", "items": type_name}]},
        **dict.fromkeys(_ONE_SCHEMA.split(), subschema),
        **{key: {"type": "array", "items": subschema} for key in _SCHEMA_LISTS.split()},
        **{key: {"type": "object", "additionalProperties": subschema} for key in _SCHEMA_TABLES.split()},
    }
    return {
        "description": "A type, a list of one schema, a table of fields, a JSON Schema or a pydantic model.",
        "anyOf": [
            type_name,
            {"type": "string", "pattern": r"^[^\s:]+:[^\s:]+$"},
            {"type": "array", "items": reference, "minItems": 1, "maxItems": 1},
            {
                "type": "object",
                "properties": {**keywords, **annotations},
                "patternProperties": {"^x-": {}},
                "additionalProperties": False,
            },
            {"type": "object", "additionalProperties": reference},
        ],
    }


def _is_json_schema(table: dict[str, Any]) -> bool:
    """Return whether `table` is a full JSON Schema and not a table of fields, whose names may also be
    keywords.
    """
    if not any(key in table and _has_keyword_type(key, table[key]) for key in _JSON_SCHEMA_MARKERS):
        return False
    if table.get("const") in _TYPES:
        return "type" in table
    # In `{ type = "string", description = "string" }`, each key is a field name, not a keyword.
    is_scalar_type = table.get("type") not in ("object", "array")
    if is_scalar_type and len(table) > 1 and all(value in _TYPES for value in table.values()):
        return False
    non_keywords = {
        key: value
        for key, value in table.items()
        if key not in _KEYWORDS or not _has_keyword_type(key, value)
    }
    if table.get("type") in ("object", "array") and any(
        find_closest_match(key, _KEYWORDS, cutoff=0.85) for key in non_keywords
    ):
        return True
    return "$schema" in table or not any(_is_field_shorthand(value) for value in non_keywords.values())


def _is_field_shorthand(value: Any) -> bool:
    if isinstance(value, list):
        return len(value) == 1 and _is_field_shorthand(value[0])
    return isinstance(value, dict) or value in _TYPES or _is_model_reference(value)


def _has_keyword_type(keyword: str, value: Any) -> bool:
    types = _KEYWORDS[keyword][1]
    return isinstance(value, types) and (not isinstance(value, bool) or bool in types or object in types)


def _expand_schema(schema: Any, field_path: str, root: dict[str, Any]) -> Any:
    if _is_model_reference(schema):
        return {MODEL_KEYWORD: schema} if isinstance(schema, str) else schema
    match schema:
        case str():
            return {"type": _validate_type_name(schema, field_path)}
        case [item]:
            return {"type": "array", "items": _expand_schema(item, field_path, root)}
        case dict():
            return (_expand_json_schema if _is_json_schema(schema) else _expand_field_table)(
                schema, field_path, root
            )
    raise _build_error(
        field_path, 'write a type such as "string", a list of one such as ["string"], or a table'
    )


def _expand_field_table(table: dict[str, Any], field_path: str, root: dict[str, Any]) -> dict[str, Any]:
    fields = {name: _expand_schema(field, f"{field_path}.{name}", root) for name, field in table.items()}
    return {"type": "object", "properties": fields, "required": list(fields)}


def _expand_json_schema(table: dict[str, Any], field_path: str, root: dict[str, Any]) -> dict[str, Any]:
    def expand_subschema(schema: Any, subschema_path: str = field_path) -> Any:
        # Inside a JSON Schema, a table of keywords needs no `type`, and an empty one allows anything.
        if isinstance(schema, dict) and all(
            key in _KEYWORDS and _has_keyword_type(key, schema[key]) for key in schema
        ):
            return _expand_json_schema(schema, subschema_path, root)
        return schema if isinstance(schema, bool) else _expand_schema(schema, subschema_path, root)

    schema = dict(table)
    for key, value in table.items():
        if key.startswith("x-"):
            continue
        if key not in _KEYWORDS:
            raise _build_error(
                field_path,
                f'"{key}" is not a JSON Schema keyword. {format_suggestion_or_choices(key, _KEYWORDS)}',
            )
        if not _has_keyword_type(key, value):
            raise _build_error(field_path, f"{key} must be {_KEYWORDS[key][0]}, not {value!r}")
        if key in _ONE_SCHEMA.split():
            schema[key] = expand_subschema(value)
        elif key in _SCHEMA_LISTS.split():
            schema[key] = [expand_subschema(option) for option in value]
        elif key in _SCHEMA_TABLES.split():
            schema[key] = {
                name: expand_subschema(field, f"{field_path}.{name}") for name, field in value.items()
            }
        else:
            _check_keyword(key, value, field_path, root)
    return schema


def _check_keyword(key: str, value: Any, field_path: str, root: dict[str, Any]) -> None:
    if key == "type":
        for name in value if isinstance(value, list) else [value]:
            _validate_type_name(name, field_path)
    elif key == "required" and not all(isinstance(name, str) for name in value):
        raise _build_error(field_path, "required must list the names of fields")
    elif key == "multipleOf" and value <= 0:
        raise _build_error(field_path, "multipleOf must be above zero")
    elif key == "enum" and not value:
        raise _build_error(field_path, "enum must list at least one value")
    elif key == "$ref" and resolve_reference(value, root) is None:
        raise _build_error(field_path, f'$ref "{value}" is not in this schema. Define it under "$defs"')
    elif key == "pattern":
        try:
            compile_pattern(value)
        except ValueError as error:
            raise _build_error(field_path, str(error)) from None


def _validate_type_name(name: Any, field_path: str) -> str:
    if name not in _TYPES:
        intended_type = _TYPE_SUGGESTIONS.get(str(name))
        hint = (
            f'Did you mean "{intended_type}"?'
            if intended_type
            else format_suggestion_or_choices(str(name), _TYPES)
        )
        raise _build_error(field_path, f'"{name}" is not a type. {hint}')
    return str(name)


def _build_error(field_path: str, problem: str) -> ValueError:
    return ValueError(f'field "{field_path[1:]}": {problem}' if field_path else problem)


# The validators by which `toml_schema.py` recognizes a field that holds a schema.
SCHEMA_EXPANDERS = (_expand_payload_schema, _expand_unnamed_schema)
PayloadSchema = Annotated[
    dict[str, Any], BeforeValidator(_expand_payload_schema), AfterValidator(_bind_payload_models)
]
ValueSchema = Annotated[
    dict[str, Any],
    BeforeValidator(_expand_unnamed_schema),
    AfterValidator(_bind_context_models),
]
