"""Converts a DMN model to `Rules`: its inputs become facts, and all of its decisions are decided."""

import re
from collections.abc import Iterator
from pathlib import PurePath

from neuron_core.conditions import Expression
from neuron_core.conditions.tree import Constant, FieldPath, FieldReference, Operation
from neuron_core.schema.traversal import JsonSchema
from neuron_core.serialization.toml.line_index import Location
from solvers.extraction.facts import Fact
from solvers.rulebooks.decision_tables.model import DecisionTable, UnaryTest
from solvers.rulebooks.dmn.document import Element, parse_document
from solvers.rulebooks.dmn.feel import NAME_PATTERN, Scope, get_literal_type, parse_unary_tests
from solvers.rulebooks.dmn.item_definitions import BUILT_IN_SCHEMAS, ItemDefinitions, restrict_schema
from solvers.rulebooks.dmn.tables import (
    HIT_POLICIES,
    get_feel_text,
    get_policy_name,
    read_expression,
    read_table,
)
from solvers.rulebooks.rules import Rules

_UNSUPPORTED_LOGIC = [
    "context",
    "invocation",
    "relation",
    "list",
    "functionDefinition",
    "conditional",
    "filter",
    "for",
    "every",
    "some",
]
_PATH_PATTERN = re.compile(rf"(?!(?:true|false|null|if)\b){NAME_PATTERN}(?:\.{NAME_PATTERN})*")


class DmnLineIndex:
    """The line numbers of the inputs and decisions in `text`, which must be a valid DMN document."""

    def __init__(self, text: str) -> None:
        elements = parse_document("", text).find_all("inputData", "decision")
        self._lines: dict[object, int] = {element.name: element.line for element in elements}

    def get_line(self, location: Location) -> int:
        """Return the 1-based line of the input or decision that `location` names, or else 1."""
        return next((self._lines[key] for key in location[1:2] if key in self._lines), 1)


def parse_dmn(file_name: str, text: str) -> Rules:
    """Return the rules of the DMN document `text`, without checking or normalizing them.

    Raises:
        UsageError: If the model is invalid or has an unsupported construct. The message has its line.
    """
    root = parse_document(file_name, text)
    for element in root.find_all("import"):
        raise element.build_error("<import> is unsupported. Put the decisions in one file")
    if not (decisions := root.find_all("decision")):
        raise root.build_error("the model has no <decision>")
    names: set[str] = set()
    for element in root.find_all("decision", "inputData"):
        if not element.name or element.name in names:
            raise element.build_error(f'<{element.tag}> needs a unique name, but has "{element.name}"')
        names.add(element.name)
    model = _ModelReader(root)
    for decision in decisions:
        model.declare_column_inputs(decision)
    for decision in decisions:
        model.read_decision(decision)
    return Rules(
        name=PurePath(file_name).name,
        decides=tuple(decision.name for decision in decisions),
        facts=model.build_facts(),
        tables={},
        definitions=model.definitions,
        require=tuple(model.requirements),
        program=None,
        files={file_name: text},
        decision_tables=model.tables,
    )


class _ModelReader:
    """Accumulates the parts of a rulebook from the elements of one model."""

    def __init__(self, root: Element) -> None:
        self._root, self._types = root, ItemDefinitions(root)
        self._schemas: dict[str, JsonSchema] = {}
        self._global_names: dict[str, FieldPath] = {}
        self.definitions: dict[str, Expression] = {}
        self.tables: dict[str, DecisionTable] = {}
        self.requirements: list[Expression] = []
        # Camunda's modeler writes <inputData> without a variable, only for the diagram.
        self._declared_inputs = [
            element for element in root.find_all("inputData") if element.find("variable")
        ]
        for element in self._declared_inputs:
            schema = self._schemas[element.name] = self._types.build_schema(element.find("variable"))
            if description := element.get_text("description"):
                schema["description"] = description
        self._decision_schemas = {
            element.name: _outline_result(element) for element in root.find_all("decision")
        }
        elements = [*self._declared_inputs, *root.find_all("decision")]
        for element in elements:
            if (variable := element.find("variable")) and variable.name:
                self._global_names[variable.name] = (element.name,)
        self._global_names |= {element.name: (element.name,) for element in elements}

    def declare_column_inputs(self, decision: Element) -> None:
        """If the model declares no input, declare each unknown path that is an input column of `decision`."""
        for column in () if self._declared_inputs else _find_columns(decision, "input"):
            if _PATH_PATTERN.fullmatch(text := get_feel_text(column.find("inputExpression"))):
                name, *fields = " ".join(text.split()).split(".")
                if name in self._schemas or name not in self._build_scope(decision).paths:
                    schema = self._schemas.setdefault(name, {})
                    for field in fields:
                        properties = schema.setdefault("properties", {})
                        schema.update(type="object", required=list({**properties, field: {}}))
                        schema = properties.setdefault(field, {})

    def read_decision(self, decision: Element) -> None:
        """Add the table or the literal expression of `decision`."""
        scope, label = self._build_scope(decision), f'"{decision.name}"'
        if element := decision.find("decisionTable"):
            table = self.tables[decision.name] = read_table(decision, element, scope, self._types)
            for index, column in enumerate(element.find_all("input")):
                with column.locate_errors(f'the input "{table.inputs[index].source}" of {label}'):
                    self._constrain_input(table, index, column, scope)
        elif element := decision.find("literalExpression"):
            self.definitions[decision.name] = read_expression(element, scope, label)
        elif element := decision.find(*_UNSUPPORTED_LOGIC):
            raise element.build_error(f"{label} is a boxed <{element.tag}>, which is unsupported")
        else:
            raise decision.build_error(f"{label} has no <decisionTable> or <literalExpression>")

    def build_facts(self) -> dict[str, Fact]:
        """Return a fact for each input."""
        return {name: Fact(name, schema) for name, schema in self._schemas.items()}

    def _build_scope(self, decision: Element) -> Scope:
        schemas = dict(_walk_fields(self._schemas | self._decision_schemas, ()))
        # A field's name may contain operators and keywords, so the parser needs each path in full.
        paths = {".".join(map(str, path)): path for path in schemas}
        return Scope(
            paths | dict(self._find_required_aliases(decision)) | self._global_names,
            {path for path, schema in schemas.items() if schema.get("type") == "array"},
        )

    def _find_required_aliases(self, decision: Element) -> Iterator[tuple[str, FieldPath]]:
        """Yield the other names by which Camunda refers to a required decision: its id and its outputs."""
        identifiers = {
            reference.attributes.get("href", "").rpartition("#")[2]
            for requirement in decision.find_all("informationRequirement")
            for reference in requirement.find_all("requiredDecision")
        }
        for required in self._root.find_all("decision"):
            if (identifier := required.attributes.get("id")) and identifier in identifiers:
                yield identifier, (required.name,)
                outputs = _find_columns(required, "output")
                for name in filter(None, (output.name for output in outputs)):
                    yield name, (required.name, name) if outputs[1:] else (required.name,)

    def _constrain_input(self, table: DecisionTable, index: int, column: Element, scope: Scope) -> None:
        """Apply the type and the allowed values of `column`, the input of `table` at `index`."""
        subject, tests = table.inputs[index], [row.tests[index] for row in table.rows]
        text = get_feel_text(column.find("inputValues"))
        allowed = parse_unary_tests(text, scope)
        if (schema := self._find_fact_schema(subject)) is not None:
            literal_type = next(
                (get_literal_type(literal) for test in tests for literal in test.literals), None
            )
            if "type" not in schema:
                column_schema = self._types.build_schema(column.find("inputExpression"))
                schema |= column_schema or BUILT_IN_SCHEMAS[literal_type or "Any"]
            fact = Fact("", schema)
            fact_type = "date" if fact.is_date else fact.type
            if literal_type and fact_type and literal_type != fact_type:
                raise ValueError(f"its type is {fact_type}, but the column has a {literal_type}")
            # Null is otherwise an unknown fact, which no rule could test.
            if isinstance(schema.get("type"), str) and any(map(_has_null_literal, tests)):
                schema["type"] = [schema["type"], "null"]
            if (test := allowed.to_constant_test()) and restrict_schema(schema, test):
                text = ""
            if "enum" in schema and "null" in schema.get("type", ()) and None not in schema["enum"]:
                schema["enum"].append(None)
        if text:
            is_null = Operation("==", (subject.tree, Constant(None)))
            condition = Operation("or", (is_null, allowed.build_condition(subject.tree)))
            self.requirements.append(Expression(f"{subject.source} in ({text})", condition))

    def _find_fact_schema(self, expression: Expression) -> JsonSchema | None:
        """Return the schema of the fact or of the field that `expression` is, or None."""
        if not isinstance(expression.tree, FieldReference):
            return None
        schema: JsonSchema | None = {"properties": self._schemas}
        for key in expression.tree.path:
            schema = (schema or {}).get("properties", {}).get(key)
        return schema


def _outline_result(decision: Element) -> JsonSchema:
    """Return a schema that says only whether the value of `decision` is a list, or which fields it has."""
    if (table := decision.find("decisionTable")) and HIT_POLICIES.get(get_policy_name(table)) == "collect":
        return {"type": "array"}
    outputs = _find_columns(decision, "output")
    return {"properties": {output.name: {} for output in outputs}} if outputs[1:] else {}


def _walk_fields(fields: dict[str, JsonSchema], parent: FieldPath) -> Iterator[tuple[FieldPath, JsonSchema]]:
    for name, schema in fields.items():
        yield (path := (*parent, name)), schema
        yield from _walk_fields(schema.get("properties", {}), path)


def _has_null_literal(test: UnaryTest) -> bool:
    """Return whether the entry of `test` has `null`. `read_table` adds null to every negated interval."""
    return None in test.values and not (test.is_negated and test.intervals)


def _find_columns(decision: Element, tag: str) -> list[Element]:
    return [column for table in decision.find_all("decisionTable") for column in table.find_all(tag)]
