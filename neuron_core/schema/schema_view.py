"""A navigable view of a JSON Schema that answers which fields a value may have, and with what schemas."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

from neuron_core.schema.references import resolve_reference


class ExtraFields(IntEnum):
    """Whether an object may have fields other than the named ones, from least to most permissive.

    Attributes:
        NONE: The schema forbids other fields, or does not allow an object.
        UNDECLARED: The schema names some fields, and neither allows nor forbids others explicitly.
        ANY: The schema allows other fields explicitly, or names no field.
    """

    NONE = 0
    UNDECLARED = 1
    ANY = 2


@dataclass(frozen=True)
class FieldSet:
    """The named fields of an object, and whether it may have others. `|` gives the union of two."""

    names: frozenset[str] = frozenset()
    extra_fields: ExtraFields = ExtraFields.NONE

    def __or__(self, other: FieldSet) -> FieldSet:
        return FieldSet(self.names | other.names, max(self.extra_fields, other.extra_fields))


@dataclass(frozen=True, eq=False)
class SchemaView:
    """The subschemas that may apply at one position in a value.

    Attributes:
        definite: The subschema that always applies, unlike one branch of `anyOf`.
        root: The whole schema, against which references are resolved.
        alternatives: More subschemas, which may apply depending on the value.
    """

    definite: dict[str, Any]
    root: dict[str, Any]
    alternatives: tuple[Any, ...] = ()

    @classmethod
    def from_schema(cls, schema: dict[str, Any] | None) -> SchemaView:
        """Create the view of the root of `schema`. None allows any value."""
        return cls(schema or {}, schema or {})

    @cached_property
    def subschemas(self) -> list[dict[str, Any]]:
        """Every subschema that may apply here, following combinators, `then`, `else` and `$ref`."""
        visited: dict[int, dict[str, Any]] = {}
        pending = [self.definite, *self.alternatives]
        while pending:
            if isinstance(subschema := pending.pop(), dict) and id(subschema) not in visited:
                visited[id(subschema)] = subschema
                pending += [
                    option for key in ("anyOf", "oneOf", "allOf") for option in subschema.get(key, ())
                ]
                pending += [
                    subschema.get("then"),
                    subschema.get("else"),
                    resolve_reference(subschema.get("$ref", ""), self.root),
                ]
        return list(visited.values())

    @cached_property
    def is_described(self) -> bool:
        """Whether any subschema constrains the value's type, values or properties."""
        return any(
            key in subschema
            for subschema in self.subschemas
            for key in ("type", "enum", "const", "properties")
        )

    @cached_property
    def field_set(self) -> FieldSet:
        """The fields that any subschema names, and whether others are allowed."""
        names = frozenset(
            name
            for subschema in self.subschemas
            for key in ("properties", "required")
            for name in subschema.get(key, ())
        )
        if self.definite.get("additionalProperties") is False and "patternProperties" not in self.definite:
            return FieldSet(names)
        if any(
            subschema.get("additionalProperties") or subschema.get("patternProperties")
            for subschema in self.subschemas
        ):
            return FieldSet(names, ExtraFields.ANY)
        if names:
            return FieldSet(names, ExtraFields.UNDECLARED)
        return FieldSet(
            names, ExtraFields.ANY if "object" in get_schema_types(self.definite) else ExtraFields.NONE
        )

    def get_extra_field_view(self) -> SchemaView:
        """Return the view of a field that the schema does not name."""
        return self.get_child(max(self.field_set.names, key=len, default="") + "_")

    def get_child(self, key: str | int) -> SchemaView:
        """Return the view of the object field or array item `key`."""
        definite = next(_iter_child_schemas(self.definite, key), None)
        alternatives = tuple(
            child for subschema in self.subschemas for child in _iter_child_schemas(subschema, key)
        )
        return SchemaView(definite if isinstance(definite, dict) else {}, self.root, alternatives)


def get_schema_types(schema: dict[str, Any]) -> list[str]:
    """Return the names in the `type` keyword of `schema`, or every JSON type if it has none."""
    types = schema.get("type", ["number", "string", "boolean", "null", "array", "object"])
    return [types] if isinstance(types, str) else list(types)


def _iter_child_schemas(schema: dict[str, Any], key: str | int) -> Iterator[Any]:
    if isinstance(key, str):
        if key in schema.get("properties", {}):
            yield schema["properties"][key]
        elif "additionalProperties" in schema and "patternProperties" not in schema:
            yield schema["additionalProperties"]
    elif 0 <= key < len(schema.get("prefixItems", ())):
        yield schema["prefixItems"][key]
    elif "items" in schema and (key >= 0 or "prefixItems" not in schema):
        yield schema["items"]
