"""Resolves, inlines and rebases the `$ref` keywords of a JSON Schema.

Only JSON Pointers into the same document, such as `#/$defs/Address`, are followed. Nothing is fetched.
"""

import math
from collections.abc import Callable
from typing import Any

from neuron_core.schema.traversal import JsonSchema, KeyPath, map_all_subschemas, map_child_schemas

# Definitions that each use the next one twice would otherwise expand exponentially.
_MAX_INLINED_REFERENCES = 200


def resolve_reference(reference: str, root: JsonSchema) -> Any:
    """Return the subschema of `root` that the `$ref` value `reference` points to, or None."""
    document, *keys = reference.split("/")
    target: Any = root if document == "#" else None
    for key in keys:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def has_references(schema: Any) -> bool:
    """Return whether `$ref` occurs anywhere in `schema`. A property or a string of that name counts too."""
    return "'$ref'" in repr(schema)


def rebase_references(schema: JsonSchema, path: KeyPath) -> JsonSchema:
    """Return `schema` with its references adjusted for being embedded at `path` in another schema."""
    prefix = "".join(f"/{key}" for key in path)

    def rebase_subschema(subschema: JsonSchema, _: KeyPath) -> JsonSchema:
        if "$ref" not in subschema:
            return subschema
        return {**subschema, "$ref": f"#{prefix}{subschema['$ref'][1:]}"}

    rebased: JsonSchema = map_all_subschemas(schema, rebase_subschema)
    return rebased


def inline_definitions(root: JsonSchema) -> JsonSchema:
    """Inline the `$defs` of a schema that pydantic generated, without changing which values it accepts.

    Some model servers drop references. Titles are removed too, since they only cost tokens.

    Returns:
        The schema without `$defs`. A recursive reference remains, so if `has_references` is true of the
        result, the caller must add the `$defs` of `root` again.
    """
    return _expand_references(root, prepare=lambda schema: _omit_keywords(schema, "title", "$defs"))


def inline_references(root: JsonSchema) -> JsonSchema:
    """Return a simplified `root` without any reference, for prompts and for providers' schema subsets.

    `const` becomes `enum`, and an `allOf` of one schema is merged into its parent. A reference that is
    recursive, unresolvable or beyond `_MAX_INLINED_REFERENCES` is dropped, so the result may accept more
    values than `root` does.
    """

    def unwrap_schema(schema: JsonSchema) -> JsonSchema:
        schema = _omit_keywords(schema, "$defs", "definitions")
        if len(schema.get("allOf", ())) == 1 and isinstance(only_branch := schema["allOf"][0], dict):
            return only_branch | _omit_keywords(schema, "allOf")
        return schema

    def simplify_keywords(schema: JsonSchema) -> JsonSchema:
        schema = _omit_keywords(schema, "$ref")
        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        return schema

    return _expand_references(root, unwrap_schema, simplify_keywords, _MAX_INLINED_REFERENCES)


def _expand_references(
    root: JsonSchema,
    prepare: Callable[[JsonSchema], JsonSchema],
    finalize: Callable[[JsonSchema], JsonSchema] = lambda schema: schema,
    max_references: float = math.inf,
) -> JsonSchema:
    """Replace each reference with its target, depth-first. Keywords beside a `$ref` override the target's.

    Args:
        root: The schema to expand.
        prepare: Rewrites a subschema before its `$ref` is read.
        finalize: Rewrites a subschema that has no `$ref` left to expand, before its children are visited.
        max_references: How many references to expand at most.
    """
    remaining_count = max_references

    def expand_subschema(schema: JsonSchema, enclosing_references: tuple[str, ...]) -> JsonSchema:
        nonlocal remaining_count
        schema = prepare(schema)
        reference = schema.get("$ref")
        if isinstance(reference, str) and reference not in enclosing_references and remaining_count:
            target = resolve_reference(reference, root)
            if isinstance(target, dict):
                remaining_count -= 1
                merged_schema = target | _omit_keywords(schema, "$ref")
                return expand_subschema(merged_schema, (*enclosing_references, reference))
        return map_child_schemas(
            finalize(schema), lambda child: expand_subschema(child, enclosing_references)
        )

    return expand_subschema(root, ())


def _omit_keywords(schema: JsonSchema, *keywords: str) -> JsonSchema:
    return {keyword: value for keyword, value in schema.items() if keyword not in keywords}
