"""Generates the JSON Schema of a kind of TOML file from its pydantic model, for editors."""

from collections.abc import Mapping
from typing import Any

import docstring_parser
from pydantic import BaseModel
from pydantic.json_schema import CoreRef, GenerateJsonSchema
from pydantic_core import core_schema

from neuron_core.schema.shorthand import SCHEMA_EXPANDERS, build_notation_schema
from neuron_core.schema.traversal import JsonSchema

# The latest draft that Taplo, Tombi and JetBrains' editors all support.
_DIALECT = "http://json-schema.org/draft-07/schema#"


def build_toml_schema(model: type[BaseModel], annotations: Mapping[str, JsonSchema] = {}) -> JsonSchema:
    """Return the JSON Schema of the TOML files that `model` validates.

    A key's description is its entry under `Attributes:` in its model's docstring. A model whose validator
    accepts a value other than a table declares that value's schema in the class variable `shorthand_schema`.

    Args:
        model: The model of the whole file.
        annotations: The schema of each key that the file's own schemas accept besides JSON Schema's keywords.
    """
    generator = _TomlSchemaGenerator(annotations)
    return {"$schema": _DIALECT, **generator.generate(model.__pydantic_core_schema__)}


class _TomlSchemaGenerator(GenerateJsonSchema):
    def __init__(self, annotations: Mapping[str, JsonSchema]) -> None:
        super().__init__()
        self._annotations = annotations

    def sort(self, value: JsonSchema, parent_key: str | None = None) -> JsonSchema:
        return value

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchema:
        """Omit null, which TOML cannot express."""
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchema:
        json_schema = super().default_schema(schema)
        return {key: value for key, value in json_schema.items() if (key, value) != ("default", None)}

    def tuple_schema(self, schema: core_schema.TupleSchema) -> JsonSchema:
        """Use draft 7's keyword for the items of a fixed-length list."""
        json_schema = super().tuple_schema(schema)
        return {"items" if key == "prefixItems" else key: value for key, value in json_schema.items()}

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchema:
        """Reject a key that does not match the pattern of the key type."""
        json_schema = super().dict_schema(schema)
        return json_schema | ({"additionalProperties": False} if "patternProperties" in json_schema else {})

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchema:
        """Describe a field that holds a schema by the notations that `shorthand.py` expands."""
        if schema["function"]["function"] not in SCHEMA_EXPANDERS:
            return super().function_before_schema(schema)
        name, reference = self.get_cache_defs_ref_schema(CoreRef("Schema"))
        self.definitions[name] = build_notation_schema(reference, self._annotations)
        return reference

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchema:
        """Add the descriptions from the model's docstrings, and its shorthand."""
        json_schema, model = super().model_schema(schema), schema["cls"]
        descriptions = {
            entry.arg_name: " ".join((entry.description or "").split())
            for base in reversed(model.__mro__[: model.__mro__.index(BaseModel)])
            for entry in docstring_parser.parse(base.__doc__, docstring_parser.Style.GOOGLE).params
        }
        for name, field in model.model_fields.items():
            if name in descriptions and (key := field.alias or name) in json_schema["properties"]:
                json_schema["properties"][key] = json_schema["properties"][key] | {
                    "description": descriptions[name]
                }
        description = " ".join(json_schema.pop("description", "").partition("\n\n")[0].split())
        if shorthand_schema := getattr(model, "shorthand_schema", None):
            json_schema = {"anyOf": [shorthand_schema, json_schema]}
        return {"description": description, **json_schema}
