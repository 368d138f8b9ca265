"""JSON Schema validation, including a differential test against the `jsonschema` package."""

import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from neuron_core.schema.validation import find_violation
from tests.support.scripted_model import ScriptedModel


def test_remote_reference_is_not_fetched():
    with ScriptedModel(pages={"/schema": {}}) as server:
        assert "cannot be applied" in find_violation({"$ref": f"{server.root}/schema"}, {})
    assert server.received == []


PROPERTY_NAMES = st.sampled_from("abc")
SCALARS = st.sampled_from([None, True, False, 0, 1, 1.0, 1.5, -2, "", "a"])
JSON_VALUES = st.recursive(
    SCALARS,
    lambda children: st.lists(children, max_size=2) | st.dictionaries(PROPERTY_NAMES, children),
    max_leaves=5,
)
TYPE_NAMES = st.sampled_from(["string", "integer", "number", "boolean", "array", "object", "null"])
LEAF_KEYWORDS = {
    "type": TYPE_NAMES | st.lists(TYPE_NAMES, min_size=1, max_size=2, unique=True),
    "enum": st.lists(SCALARS, min_size=1, max_size=3),
    "minimum": st.integers(-1, 2),
    "exclusiveMaximum": st.integers(-1, 2),
    "required": st.lists(PROPERTY_NAMES, unique=True, max_size=2),
}
SCHEMAS = st.recursive(
    st.fixed_dictionaries({}, optional=LEAF_KEYWORDS),
    lambda subschemas: st.fixed_dictionaries(
        {},
        optional={
            "properties": st.dictionaries(PROPERTY_NAMES, subschemas),
            "items": subschemas,
            "additionalProperties": st.booleans() | subschemas,
            "anyOf": st.lists(subschemas, min_size=1, max_size=2),
        },
    ),
    max_leaves=3,
)


@settings(
    max_examples=300, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(SCHEMAS, JSON_VALUES)
def test_validation_agrees_with_jsonschema(schema, value):
    assert (find_violation(schema, value) is None) == jsonschema.Draft202012Validator(schema).is_valid(value)


@pytest.mark.parametrize(
    ("schema", "valid_value", "invalid_value"),
    [
        ({"multipleOf": 0.01}, 19.99, 19.999),
        ({"pattern": r"^[\p{L}\p{N} ]+$"}, "Qualité 1", "a_b"),
        ({"pattern": r"^\d+$"}, "12", "١٢"),
        ({"pattern": "^[a-z]+$"}, "ab", "ab\n"),
        ({"pattern": r"^[\w-.]+\Z"}, "a-b.c", "a b"),
        ({"pattern": r"^[\w-.]+$"}, "a-b.c", "a-b.c\n"),
        ({"pattern": r"^[\d-.$]+\$$"}, "1-$2$", "١-$٢$"),
        ({"pattern": r"^[\p{L}\d-.]+$"}, "Qualité-1", "Qualité\n"),
        ({"pattern": "^a[^]b[0-9]$"}, "a\nb1", "ab1"),
        ({"pattern": r"^[^]]+\Z"}, "a[", "a]"),
        ({"type": "string", "description": None}, "a", 1),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"type": "string"}]}, ["a"], [1]),
    ],
)
def test_keywords_have_json_schema_semantics(schema, valid_value, invalid_value):
    assert find_violation(schema, valid_value) is None
    assert "cannot be applied" not in find_violation(schema, invalid_value)
