"""Converts DMN's type references, item definitions and allowed values to JSON Schema."""

from typing import Any

from neuron_core.error_text import format_suggestion_or_choices
from neuron_core.schema.traversal import JsonSchema
from solvers.rulebooks.decision_tables.model import UnaryTest
from solvers.rulebooks.dmn.document import Element
from solvers.rulebooks.dmn.feel import EMPTY_SCOPE, parse_unary_tests

# FEEL's types, and those of XML Schema that Camunda uses.
BUILT_IN_SCHEMAS: dict[str, JsonSchema] = {
    **{name: {} for name in ("", "Any")},
    **{name: {"type": name} for name in ("string", "boolean", "number", "integer")},
    **{name: {"type": "number"} for name in ("double", "decimal")},
    "long": {"type": "integer"},
    "date": {"type": "string", "format": "date"},
    "list": {"type": "array"},
    "context": {"type": "object"},
}
_UNSUPPORTED_TYPES = ("time", "date and time", "dateTime", "function")
_MAX_DEPTH, _MAX_FIELDS = 20, 10_000


class ItemDefinitions:
    """The types of the model whose root element is `root`."""

    def __init__(self, root: Element) -> None:
        self._elements = {element.name: element for element in root.find_all("itemDefinition")}
        self._field_count = 0

    def build_schema(self, element: Element | None) -> JsonSchema:
        """Return a new schema for the `typeRef` of `element`. It is empty if there is none.

        Raises:
            UsageError: If the type is undefined, unsupported, recursive or too large.
        """
        self._field_count = 0
        return self._build_schema(element, 0) if element else {}

    def _build_schema(self, element: Element, depth: int) -> JsonSchema:
        self._field_count += 1
        if depth > _MAX_DEPTH or self._field_count > _MAX_FIELDS:
            limits = f"{_MAX_DEPTH} levels or {_MAX_FIELDS} fields"
            raise element.build_error(f'the type of "{element.name}" is recursive, or exceeds {limits}')
        reference = element.attributes.get("typeRef") or element.get_text("typeRef")
        # In DMN 1.1, a type reference has a namespace prefix.
        name = reference if reference in self._elements else reference.rpartition(":")[2]
        if components := element.find_all("itemComponent"):
            fields = {component.name: self._build_schema(component, depth + 1) for component in components}
            schema: JsonSchema = {"type": "object", "properties": fields, "required": list(fields)}
        elif name in self._elements and self._elements[name] is not element:
            schema = self._build_schema(self._elements[name], depth + 1)
        elif name in BUILT_IN_SCHEMAS:
            schema = dict(BUILT_IN_SCHEMAS[name])
        elif name in _UNSUPPORTED_TYPES or "duration" in name.lower():
            raise element.build_error(f'the type "{name}" is unsupported')
        else:
            hint = format_suggestion_or_choices(name, filter(None, [*self._elements, *BUILT_IN_SCHEMAS]))
            raise element.build_error(f'the type "{name}" is not defined. {hint}')
        for constraint in element.find_all("allowedValues", "typeConstraint"):
            with constraint.locate_errors(f'the allowed values of "{element.name}"'):
                test = parse_unary_tests(constraint.get_text(), EMPTY_SCOPE).to_constant_test()
                if not (test and restrict_schema(schema, test)):
                    raise ValueError("only a list of literals or of numeric intervals is supported")
        is_collection = element.attributes.get("isCollection") in ("true", "1")
        return {"type": "array", "items": schema} if is_collection else schema


def restrict_schema(schema: JsonSchema, test: UnaryTest) -> bool:
    """Restrict `schema` in place to the values that pass `test`. Return False if JSON Schema cannot."""
    if test.is_negated:
        return not (test.values or test.intervals)
    if not test.intervals:
        values = [to_json_value(value) for value in test.values]
        schema["enum"] = [value for value in values if value in schema.get("enum", values)]
        return True
    if not all(type(literal) in (int, float) for literal in test.literals):
        return False
    alternatives: list[JsonSchema] = [{"enum": list(test.values)}] if test.values else []
    for interval in test.intervals:
        bounds = {
            "minimum" if interval.includes_low else "exclusiveMinimum": interval.low,
            "maximum" if interval.includes_high else "exclusiveMaximum": interval.high,
        }
        alternatives.append({keyword: bound for keyword, bound in bounds.items() if bound is not None})
    keywords = {"anyOf": alternatives} if alternatives[1:] else alternatives[0]
    if any(schema.get(keyword, value) != value for keyword, value in keywords.items()):
        keywords = {"allOf": [*schema.get("allOf", ()), keywords]}
    schema.update(keywords)
    return True


def to_json_value(literal: Any) -> Any:
    """Return `literal`, or its ISO 8601 text if it is a date."""
    return literal.isoformat() if hasattr(literal, "isoformat") else literal
