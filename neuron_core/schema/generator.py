"""Generates the JSON Schema of a pydantic type, where pydantic's own would reject the type's valid JSON."""

import enum
import functools
import json
import operator

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from neuron_core.serialization.dates import OFFSET_KEYWORD

# Up to this many bits, a flag's schema lists each combination of its members.
_MAX_LISTED_FLAG_BITS = 6


class SchemaGenerator(GenerateJsonSchema):
    """Describes an object's keys as strings, and a flag as any combination of its members."""

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> JsonSchemaValue:
        """Mark a `datetime` that does not require a UTC offset, since the format `date-time` requires one."""
        json_schema, constraint = super().datetime_schema(schema), schema.get("tz_constraint")
        if constraint in (None, "naive"):
            json_schema[OFFSET_KEYWORD] = "forbidden" if constraint else "optional"
        return json_schema

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        json_schema = super().dict_schema(schema)
        key_schema = self.resolve_ref_schema(json_schema.get("propertyNames", {}))
        if key_schema.get("type", "string") == "string" and not any(
            not isinstance(key, str) for key in key_schema.get("enum", ())
        ):
            return json_schema
        del json_schema["propertyNames"]
        if "enum" in key_schema:
            names = [key if isinstance(key, str) else json.dumps(key) for key in key_schema["enum"]]
            json_schema["propertyNames"] = {"enum": names}
        return json_schema

    def enum_schema(self, schema: core_schema.EnumSchema) -> JsonSchemaValue:
        json_schema = super().enum_schema(schema)
        if not issubclass(schema["cls"], enum.Flag):
            return json_schema
        mask = functools.reduce(operator.or_, json_schema.pop("enum"), 0)
        if mask.bit_length() > _MAX_LISTED_FLAG_BITS:
            return {**json_schema, "minimum": 0, "maximum": mask}
        return {**json_schema, "enum": [value for value in range(mask + 1) if value & mask == value]}
