"""Applies a function to the subschemas of a JSON Schema, without following `$ref`."""

from collections.abc import Callable
from typing import Any

type JsonSchema = dict[str, Any]
type KeyPath = tuple[str | int, ...]

# The structural keywords whose value is a map of schemas, a list of schemas, or one schema.
SCHEMA_MAP_KEYWORDS = ("properties", "$defs", "definitions")
SCHEMA_LIST_KEYWORDS = ("anyOf", "oneOf", "allOf", "prefixItems")
SUBSCHEMA_KEYWORDS = ("items", "additionalProperties")

# The values of these keywords are instance data, even where they look like schemas.
_DATA_KEYWORDS = ("default", "const", "enum", "examples")
# The keys under these keywords are user-chosen names, even where they look like keywords.
_NAME_MAP_KEYWORDS = ("properties", "patternProperties", "$defs")


def map_child_schemas(schema: JsonSchema, transform: Callable[[JsonSchema], JsonSchema]) -> JsonSchema:
    """Return a copy of `schema` with `transform` applied to each direct child under a structural keyword.

    The boolean schemas `true` and `false` are left unchanged.
    """

    def transform_child(child: Any) -> Any:
        return transform(child) if isinstance(child, dict) else child

    result = dict(schema)
    for keyword, value in schema.items():
        if keyword in SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            result[keyword] = {name: transform_child(child) for name, child in value.items()}
        elif keyword in SCHEMA_LIST_KEYWORDS and isinstance(value, list):
            result[keyword] = [transform_child(child) for child in value]
        elif keyword in SUBSCHEMA_KEYWORDS:
            result[keyword] = transform_child(value)
    return result


def map_all_subschemas(
    schema: Any, transform: Callable[[JsonSchema, KeyPath], JsonSchema], path: KeyPath = ()
) -> Any:
    """Return a copy of `schema` with `transform` applied to every subschema, under any keyword, bottom-up.

    Args:
        schema: The schema, which is itself transformed last.
        transform: Gets a subschema whose children are already transformed, and the keys that lead to it.
        path: The keys that lead to `schema`.
    """
    if isinstance(schema, list):
        return [map_all_subschemas(item, transform, (*path, index)) for index, item in enumerate(schema)]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for keyword, value in schema.items():
        if keyword in _DATA_KEYWORDS:
            result[keyword] = value
        elif keyword in _NAME_MAP_KEYWORDS and isinstance(value, dict):
            result[keyword] = {
                name: map_all_subschemas(child, transform, (*path, keyword, name))
                for name, child in value.items()
            }
        else:
            result[keyword] = map_all_subschemas(value, transform, (*path, keyword))
    return transform(result, path)
