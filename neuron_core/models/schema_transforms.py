"""Rewrites a JSON Schema into the subset that each provider accepts.

An unsupported constraint is moved into the description. The engine's rules still validate the reply against
the original schema.
"""

import json
from collections.abc import Iterator
from typing import Any

from neuron_core.models import grammar_patterns
from neuron_core.models.base import ChatRequest
from neuron_core.schema.references import inline_references
from neuron_core.schema.traversal import (
    SCHEMA_LIST_KEYWORDS,
    SCHEMA_MAP_KEYWORDS,
    SUBSCHEMA_KEYWORDS,
    JsonSchema,
    map_child_schemas,
)

# The keywords that every provider supports.
_PORTABLE_KEYWORDS = {"type", "description", "enum", "items", "anyOf", "properties", "required"}
# The unsupported keywords that are dropped without a mention in the description.
_UNDESCRIBED_KEYWORDS = {"title", "$schema", "$id", "$comment", "additionalProperties", "discriminator"}
_GRAMMAR_KEYWORDS = {"title", "default", "const", "oneOf", "prefixItems", "$ref", *SCHEMA_MAP_KEYWORDS}
_JSON_TYPES = ("string", "number", "boolean", "null", "array", "object")


def move_schema_to_prompt(request: ChatRequest) -> ChatRequest:
    """Return `request` with its reply schema in the system prompt, for a server that cannot enforce it."""
    if request.reply_schema is None:
        return request
    schema = json.dumps(request.reply_schema, ensure_ascii=False)
    system = f"{request.system}\n\nGive your final answer as JSON alone, matching this schema: {schema}"
    return request.model_copy(update={"system": system.strip(), "reply_schema": None})


def is_strict(schema: JsonSchema) -> bool:
    """Return whether OpenAI's strict mode accepts `schema` unchanged."""
    allowed_keywords = _PORTABLE_KEYWORDS | {
        "title",
        "additionalProperties",
        "$defs",
        "$ref",
        "const",
        "pattern",
    }
    allowed_keywords |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems"}

    def is_strict_node(node: JsonSchema) -> bool:
        if node.keys() - allowed_keywords or not node.keys() & {"type", "anyOf", "$ref"}:
            return False
        if "$ref" in node:
            return len(node) == 1
        if _has_type(node, "object"):
            is_all_required = set(node.get("required", ())) == set(node.get("properties", ()))
            return is_all_required and node.get("additionalProperties") is False
        return "items" in node or not _has_type(node, "array")

    return (
        schema.get("type") == "object"
        and "anyOf" not in schema
        and all(map(is_strict_node, _walk_schema(schema)))
    )


def adapt_for_ollama_tool(schema: JsonSchema) -> JsonSchema:
    """Adapt a tool's parameter `schema` for Ollama, which silently drops references, defaults and bounds."""
    return _keep_portable_keywords(inline_references(schema))


def adapt_for_grammar(node: JsonSchema) -> JsonSchema:
    """Reduce the schema `node` to the keywords that local servers can compile. The others crash them."""
    if len(node.get("allOf", ())) == 1 and isinstance(subschema := node["allOf"][0], dict):
        node = subschema | {key: value for key, value in node.items() if key != "allOf"}
    if "properties" in node or "items" in node:
        # A grammar compiler would use the alternatives and ignore the properties or items.
        implied_type = {"type": "object" if "properties" in node else "array"}
        node = implied_type | {key: value for key, value in node.items() if key not in ("anyOf", "oneOf")}
    supported = _move_keywords_to_description(
        node, {key for key, value in node.items() if _is_grammar_keyword(key, value, node)}
    )
    if not supported.keys() & {"type", "enum", "const", "anyOf", "oneOf", "$ref"}:
        supported["anyOf"] = [{"type": name} for name in _JSON_TYPES]
    return map_child_schemas(_remove_boolean_schemas(supported), adapt_for_grammar)


def _is_grammar_keyword(key: str, value: Any, node: JsonSchema) -> bool:
    if key in ("minLength", "maxLength", "minItems", "maxItems"):
        return isinstance(value, int) and value <= grammar_patterns.MAX_REPETITION
    if key in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        if node.get("type") == "integer":
            return type(value) is int and abs(value) < 2**31
        return type(value) in (int, float)
    # `patternProperties` is dropped, so this would forbid the fields that it allows.
    if key == "additionalProperties":
        return "patternProperties" not in node
    if key == "pattern":
        return (
            node.get("type") == "string" and isinstance(value, str) and grammar_patterns.is_compilable(value)
        )
    if key == "format":
        return value in ("date", "time", "date-time", "uuid")
    if key == "items":
        return isinstance(value, dict)
    return key in _PORTABLE_KEYWORDS | _GRAMMAR_KEYWORDS


def build_call_properties(tool_name: str, parameters: JsonSchema) -> JsonSchema:
    """Return the schemas of `name` and `arguments` in a JSON call of `tool_name` with `parameters`."""
    arguments = inline_references(parameters)
    closed_arguments = (
        {"additionalProperties": False, **arguments} if "properties" in arguments else arguments
    )
    return {"name": {"enum": [tool_name]}, "arguments": closed_arguments}


def build_closed_object(**properties: Any) -> JsonSchema:
    """Return the schema of an object that has exactly these `properties`."""
    return {
        "additionalProperties": False,
        "type": "object",
        "properties": properties,
        "required": [*properties],
    }


def adapt_for_claude(schema: JsonSchema) -> JsonSchema | None:
    """Return `schema` with closed objects and no bounds, or None if that would reject valid values."""
    adapted = _keep_portable_keywords(inline_references(schema))
    for node in _walk_schema(adapted):
        if not node.keys() & {"type", "anyOf", "enum"}:
            return None
        if _has_type(node, "object"):
            properties = node.get("properties", {})
            if not properties or set(node.get("required", ())) - set(properties):
                return None
            node["additionalProperties"] = False
    return adapted


def _keep_portable_keywords(node: JsonSchema) -> JsonSchema:
    node = {"anyOf" if key == "oneOf" else key: value for key, value in node.items()}
    return map_child_schemas(
        _remove_boolean_schemas(_move_keywords_to_description(node, _PORTABLE_KEYWORDS)),
        _keep_portable_keywords,
    )


def _move_keywords_to_description(node: JsonSchema, supported_keywords: set[str]) -> JsonSchema:
    """Return `node` with only `supported_keywords`, and with its other constraints in its description."""
    constraints = [
        f"{key}: {json.dumps(value)}"
        for key, value in node.items()
        if key not in supported_keywords | _UNDESCRIBED_KEYWORDS
    ]
    supported = {key: value for key, value in node.items() if key in supported_keywords}
    if constraints:
        supported["description"] = f"{supported.get('description', '')} ({', '.join(constraints)})".strip()
    return supported


def _remove_boolean_schemas(node: JsonSchema) -> JsonSchema:
    """Replace each child schema `true` of `node` with `{}`, and remove each that is `false`."""
    result = dict(node)
    for key, value in node.items():
        if key in SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            result[key] = {
                name: {} if child is True else child for name, child in value.items() if child is not False
            }
        elif key in SCHEMA_LIST_KEYWORDS and isinstance(value, list):
            result[key] = [{} if child is True else child for child in value if child is not False]
    return result


def _has_type(node: JsonSchema, type_name: str) -> bool:
    declared_type = node.get("type")
    return type_name in declared_type if isinstance(declared_type, list) else declared_type == type_name


def _walk_schema(node: Any) -> Iterator[JsonSchema]:
    if not isinstance(node, dict):
        return
    yield node
    for key, value in node.items():
        if key in SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            for child in value.values():
                yield from _walk_schema(child)
        elif key in SCHEMA_LIST_KEYWORDS:
            for child in value:
                yield from _walk_schema(child)
        elif key in SUBSCHEMA_KEYWORDS:
            yield from _walk_schema(value)
