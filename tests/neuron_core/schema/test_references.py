"""Resolving, inlining and rebasing `$ref` in a JSON Schema."""

import pytest

from neuron_core.schema.references import (
    has_references,
    inline_definitions,
    inline_references,
    rebase_references,
    resolve_reference,
)

NODE = {"title": "Node", "type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}
LINKED_LIST = {"$defs": {"Node": NODE}, "$ref": "#/$defs/Node"}


@pytest.mark.parametrize(
    ("reference", "expected"),
    [("#/$defs/a~1b~0", {"type": "string"}), ("#/$defs/missing", None), ("other.json#/$defs/a~1b~0", None)],
)
def test_only_local_pointers_resolve(reference, expected):
    assert resolve_reference(reference, {"$defs": {"a/b~": {"type": "string"}}}) == expected


@pytest.mark.parametrize(("index", "expected"), [("0", NODE), ("1", None), ("-1", None), ("name", None)])
def test_pointer_follows_list_index(index, expected):
    assert resolve_reference(f"#/anyOf/{index}/$defs/Node", {"anyOf": [LINKED_LIST]}) == expected


def test_inline_definitions_keeps_recursive_reference():
    inlined = inline_definitions(LINKED_LIST)
    assert inlined == {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}
    assert has_references(inlined)


def test_inline_references_drops_recursive_reference():
    assert inline_references(LINKED_LIST) == {"title": "Node", "type": "object", "properties": {"next": {}}}


def test_keywords_beside_reference_override_target():
    schema = {"$defs": {"Size": {"const": 1, "type": "integer"}}, "$ref": "#/$defs/Size", "const": 2}
    assert inline_references(schema) == {"type": "integer", "enum": [2]}


def test_inline_references_limits_exponential_expansion():
    definitions = {f"d{level}": {"anyOf": [{"$ref": f"#/$defs/d{level + 1}"}] * 2} for level in range(40)}
    assert repr(inline_references({"$defs": definitions, "$ref": "#/$defs/d0"})).count("anyOf") == 200


def test_rebase_references_leaves_default_values_unchanged():
    schema = {"items": {"$ref": "#/$defs/Node"}, "default": {"$ref": "#/data"}}
    assert rebase_references(schema, ("properties", "nodes")) == {
        "items": {"$ref": "#/properties/nodes/$defs/Node"},
        "default": {"$ref": "#/data"},
    }
