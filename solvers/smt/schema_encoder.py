"""Encodes JSON Schema validation of a symbolic value as an SMT term.

A keyword that is not translated becomes an uninterpreted predicate, which is the same for the same value and
keyword. So the term is sound both as an assumption and as a goal, but a concrete example must still pass the
real validator.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from neuron_core.schema.references import has_references, resolve_reference
from neuron_core.schema.schema_view import get_schema_types
from neuron_core.serialization.dates import get_allowed_kinds
from solvers.smt.containers import ListQuantifier, encode_equality, get_identity_key
from solvers.smt.dates import encode_has_kind
from solvers.smt.terms import (
    FALSE,
    TRUE,
    Formula,
    Term,
    all_of,
    any_of,
    as_integer_term,
    encode_number,
    equal_terms,
    if_then_else,
    implies,
    negate,
    sum_terms,
)
from solvers.smt.values import ABSENT, SymbolicValue, encode_constant, make_scalar
from solvers.smt.variables import SymbolicVariable

_BOUND_KEYWORDS = {
    "minimum": ("number", "(>= {amount} {bound})"),
    "maximum": ("number", "(<= {amount} {bound})"),
    "exclusiveMinimum": ("number", "(> {amount} {bound})"),
    "exclusiveMaximum": ("number", "(< {amount} {bound})"),
    "minLength": ("string", "(>= (to_real (str.len {text})) {bound})"),
    "maxLength": ("string", "(<= (to_real (str.len {text})) {bound})"),
    "minItems": ("array", "(>= {size} {bound})"),
    "maxItems": ("array", "(<= {size} {bound})"),
}
_CONTENT_ATTRIBUTES = {"number": "amount", "string": "text", "array": "size"}
# The keywords that are not translated, each with the JSON type that it applies to.
_UNINTERPRETED_KEYWORDS = {
    "pattern": "string",
    **dict.fromkeys(("uniqueItems", "contains", "unevaluatedItems"), "array"),
    **dict.fromkeys(("minProperties", "maxProperties", "propertyNames", "patternProperties"), "object"),
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "unevaluatedProperties"), "object"),
}
# One representative for all the fields that no schema names.
_ADDITIONAL_FIELD = "another_field"


def encode_schema(formula: Formula, value: SymbolicValue, root_schema: dict[str, Any] | None) -> Term:
    """Return the term for: `value` is valid against `root_schema`. None accepts every value.

    Auxiliary declarations and axioms are added to `formula`.
    """

    def get_cache_key(schema: Any) -> str:
        return json.dumps([schema, root_schema] if has_references(schema) else schema, sort_keys=True)

    def encode_node(value: SymbolicValue, schema: Any, active_references: frozenset[str]) -> Term:
        if not isinstance(schema, dict):
            return FALSE if schema is False else TRUE
        return formula.intern_term(all_of(*encode_keywords(value, schema, active_references)))

    def encode_keywords(
        value: SymbolicValue, schema: dict[str, Any], active_references: frozenset[str]
    ) -> Iterator[Term]:
        encode_subschema = partial(encode_node, active_references=active_references)
        yield from _encode_leaf_keywords(formula, value, schema)
        for keyword in filter(_UNINTERPRETED_KEYWORDS.__contains__, schema):
            relevant_schema = {keyword: schema[keyword]} if keyword in ("pattern", "uniqueItems") else schema
            yield implies(
                value[_UNINTERPRETED_KEYWORDS[keyword]],
                _encode_uninterpreted(formula, value, get_cache_key(relevant_schema)),
            )
        for name, subschema in [
            *schema.get("properties", {}).items(),
            *enumerate(schema.get("prefixItems", ())),
        ]:
            yield implies(
                value.get_child(name)["present"], encode_subschema(value.get_child(name), subschema)
            )
        if "items" in schema and "prefixItems" in schema:
            yield implies(value["array"], _encode_uninterpreted(formula, value, get_cache_key(schema)))
        elif "items" in schema:
            quantifier = ListQuantifier(formula, value, get_cache_key(schema["items"]))
            yield implies(
                value["array"],
                quantifier.encode_all(
                    lambda item: encode_subschema(item, schema["items"]), always_compare=True
                ),
            )
        if (
            additional_schema := schema.get("additionalProperties", True)
        ) is not True and "patternProperties" not in schema:
            for name in sorted({*value.shape.names, _ADDITIONAL_FIELD} - schema.get("properties", {}).keys()):
                yield implies(
                    value.get_child(name)["present"],
                    encode_subschema(value.get_child(name), additional_schema),
                )
            _extend_to_entries(
                formula,
                value,
                schema,
                get_cache_key(schema),
                partial(encode_subschema, schema=additional_schema),
            )
        yield from (encode_subschema(value, subschema) for subschema in schema.get("allOf", ()))
        if "anyOf" in schema:
            yield any_of(*(encode_subschema(value, subschema) for subschema in schema["anyOf"]))
        if "oneOf" in schema:
            yield equal_terms(
                sum_terms(
                    *(
                        if_then_else(encode_subschema(value, subschema), "1.0", "0.0")
                        for subschema in schema["oneOf"]
                    )
                ),
                "1.0",
            )
        if "not" in schema:
            yield negate(encode_subschema(value, schema["not"]))
        if "if" in schema:
            yield if_then_else(
                *(encode_subschema(value, schema.get(keyword)) for keyword in ("if", "then", "else"))
            )
        if root_schema and (reference := schema.get("$ref")):
            if reference in active_references:
                yield _encode_uninterpreted(formula, value, get_cache_key({"$ref": reference}))
            else:
                yield encode_node(
                    value, resolve_reference(reference, root_schema), active_references | {reference}
                )

    return encode_node(value, root_schema, frozenset())


def encode_equals_constant(formula: Formula, value: SymbolicValue, data: Any) -> Term:
    """Return the term for: `value` is present and equals the JSON `data`."""
    return encode_equality(formula, value, encode_constant(data))


def _encode_leaf_keywords(formula: Formula, value: SymbolicValue, schema: dict[str, Any]) -> Iterator[Term]:
    """Yield a term for each keyword of `schema` that has no subschema."""
    if "type" in schema:
        yield any_of(*(_encode_type(value, name) for name in get_schema_types(schema)))
    if "enum" in schema:
        yield any_of(*(encode_equals_constant(formula, value, option) for option in schema["enum"]))
    if "const" in schema:
        yield encode_equals_constant(formula, value, schema["const"])
    for keyword, (json_type, template) in _BOUND_KEYWORDS.items():
        if keyword in schema:
            content = {_CONTENT_ATTRIBUTES[json_type]: value[_CONTENT_ATTRIBUTES[json_type]]}
            yield implies(value[json_type], template.format(bound=encode_number(schema[keyword]), **content))
    if kinds := get_allowed_kinds(schema):
        yield implies(value["string"], encode_has_kind(formula, value, *kinds))
    if "multipleOf" in schema:
        amount, divisor = value["amount"], encode_number(schema["multipleOf"])
        is_multiple = f"(is_int (/ {amount} {divisor}))"
        if as_integer_term(amount) and as_integer_term(divisor):
            is_multiple = f"(= (mod {as_integer_term(amount)} {as_integer_term(divisor)}) 0)"
        yield implies(value["number"], is_multiple)
    for name in schema.get("required", ()):
        yield implies(value["object"], value.get_child(name)["present"])


def _extend_to_entries(
    formula: Formula,
    value: SymbolicValue,
    schema: dict[str, Any],
    cache_key: str,
    predicate: Callable[[SymbolicValue], Term],
) -> None:
    """Add axioms that extend `additionalProperties` to the entries that computed keys look up."""

    def add_axioms(source: SymbolicValue) -> SymbolicValue:
        if isinstance(source, SymbolicVariable) and source.shape.names.issuperset(
            schema.get("properties", ())
        ):
            is_satisfied = implies(
                (additional_field := source.get_child(_ADDITIONAL_FIELD))["present"],
                predicate(additional_field),
            )
            source.entry_constraints.append(
                lambda entry: implies(all_of(is_satisfied, entry["present"]), predicate(entry))
            )
            formula.axioms += [source.entry_constraints[-1](entry) for _, entry in source.lookup_entries]
        return ABSENT

    value.evaluate_query(("entries", cache_key), add_axioms)


def _encode_uninterpreted(formula: Formula, value: SymbolicValue, cache_key: str) -> Term:
    return value.evaluate_query(
        cache_key,
        lambda source: make_scalar(
            "boolean", formula.get_uninterpreted((get_identity_key(source), cache_key))
        ),
    )["flag"]


def _encode_type(value: SymbolicValue, name: str) -> Term:
    if name != "integer":
        return value[name]
    amount = value["amount"]
    return all_of(value["number"], TRUE if as_integer_term(amount) else f"(is_int {amount})")
