"""Converts a DMN `decisionTable` element to a `DecisionTable`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

from neuron_core.conditions import Expression
from neuron_core.conditions.tree import Constant, Node, Operation
from neuron_core.error_text import format_suggestion_or_choices
from neuron_core.schema.traversal import JsonSchema
from neuron_core.serialization.json_values import format_excerpt
from solvers.rulebooks.decision_tables.model import (
    MATCH_ALL,
    DecisionTable,
    HitPolicy,
    OutputColumn,
    Row,
    UnaryTest,
)
from solvers.rulebooks.dmn.document import Element
from solvers.rulebooks.dmn.feel import (
    EMPTY_SCOPE,
    Scope,
    get_literal_type,
    parse_feel_expression,
    parse_unary_tests,
)
from solvers.rulebooks.dmn.item_definitions import ItemDefinitions, restrict_schema

HIT_POLICIES: dict[str, HitPolicy] = {
    "UNIQUE": "unique",
    "FIRST": "first",
    "ANY": "any",
    "PRIORITY": "priority",
    "RULE ORDER": "collect",
    "OUTPUT ORDER": "collect",
    "COLLECT": "collect",
    "COLLECT SUM": "sum",
    "COLLECT MIN": "min",
    "COLLECT MAX": "max",
    "COLLECT COUNT": "count",
}
_NULL = Constant(None)


def get_policy_name(table: Element) -> str:
    """Return the hit policy of the element `table`, followed by any aggregator."""
    return (
        f"{table.attributes.get('hitPolicy') or 'UNIQUE'} {table.attributes.get('aggregation', '')}".strip()
    )


def get_feel_text(element: Element | None) -> str:
    """Return the text of the expression `element`, or "" for None. Another language raises `UsageError`."""
    if not (element and (text := element.get_text())):
        return ""
    if "feel" not in (language := element.attributes.get("expressionLanguage") or "feel").lower():
        raise element.build_error(f'the expression language "{language}" is unsupported. Use FEEL')
    return text


def read_expression(element: Element, scope: Scope, subject: str) -> Expression:
    """Parse the FEEL expression in `element`. An error is a `UsageError` that names `subject`."""
    with element.locate_errors(subject):
        return Expression(text := get_feel_text(element), parse_feel_expression(text, scope))


def read_table(decision: Element, element: Element, scope: Scope, types: ItemDefinitions) -> DecisionTable:
    """Convert `element`, the table of `decision`.

    An input entry that is not constant, such as `< Limit`, becomes an additional boolean input column.

    Raises:
        UsageError: If the table is invalid, or uses unsupported FEEL.
    """
    label = f'"{decision.name}"'
    policy_name = get_policy_name(element)
    if (policy := HIT_POLICIES.get(policy_name)) is None:
        hint = format_suggestion_or_choices(policy_name, HIT_POLICIES)
        raise element.build_error(f'"{policy_name}" is not a hit policy. {hint}')
    input_elements, output_elements, rules = map(element.find_all, ("input", "output", "rule"))
    names = [output.name for output in output_elements]
    if not names or (names[1:] and len(set(names) - {""}) < len(names)):
        raise element.build_error(f"{label} needs one output, or several with distinct names")
    if names[1:] and policy in ("sum", "min", "max"):
        raise element.build_error(f"{policy_name} needs one output, but {label} has {len(names)}")
    for number, rule in enumerate(rules, 1):
        for tag, columns in (("inputEntry", input_elements), ("outputEntry", output_elements)):
            if (count := len(rule.find_all(tag))) != len(columns):
                raise rule.build_error(f"row {number} of {label} has {count} <{tag}>, not {len(columns)}")

    inputs = []
    for column in input_elements:
        if not (expression := column.find("inputExpression")) or not get_feel_text(expression):
            raise column.build_error(f"an input of {label} has no expression")
        inputs.append(read_expression(expression, scope, f"an input of {label}"))
    tests = _read_tests(rules, inputs, scope, label)

    is_ordered = policy_name in ("PRIORITY", "OUTPUT ORDER")
    outputs, results, defaults = [], [], []
    for index, column in enumerate(output_elements):
        allowed = _read_output_values(decision, column, types, is_ordered=is_ordered)
        outputs.append(OutputColumn(column.name or decision.name, tuple(allowed) if is_ordered else ()))
        entries = [rule.find_all("outputEntry")[index] for rule in rules]
        results.append(
            [
                _read_output(entry, scope, f"row {number} of {label}", allowed, is_ordered=is_ordered)
                for number, entry in enumerate(entries, 1)
            ]
        )
        entry = column.find("defaultOutputEntry")
        defaults.append(read_expression(entry, scope, f"the default of {label}").tree if entry else _NULL)
    if is_ordered and not any(output.priorities for output in outputs):
        raise element.build_error(f"{policy_name} needs a list of output values, but {label} has none")

    table = DecisionTable(
        source=f"{label} in {PurePath(element.file_name).name}",
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        rows=tuple(
            Row(
                index + 1,
                tuple(row_tests.get(column, MATCH_ALL) for column in range(len(inputs))),
                tuple(column[index] for column in results),
            )
            for index, row_tests in enumerate(tests)
        ),
        hit_policy=policy,
    )
    if all(default == _NULL for default in defaults):
        return table if policy in ("collect", "count") else replace(table, default=_NULL)
    default = table.build_result(Row(0, (), tuple(defaults)))
    return replace(table, default=Operation("list", (default,)) if policy == "collect" else default)


def _read_tests(
    rules: Sequence[Element], inputs: list[Expression], scope: Scope, label: str
) -> list[dict[int, UnaryTest]]:
    """Return each rule's tests by column. Append a column to `inputs` for each entry that is not constant."""
    computed_columns: dict[Expression, int] = {}
    literal_types: dict[int, str] = {}
    rows: list[dict[int, UnaryTest]] = []
    for number, rule in enumerate(rules, 1):
        rows.append(row := {})
        for column, entry in enumerate(rule.find_all("inputEntry")):
            subject, text = inputs[column], get_feel_text(entry)
            with entry.locate_errors(f'"{subject.source}" in row {number} of {label}'):
                tests = parse_unary_tests(text, scope)
                if (test := tests.to_constant_test()) is None:
                    condition = Expression(
                        f"{subject.source} in ({text})", tests.build_condition(subject.tree)
                    )
                    if condition not in computed_columns:
                        computed_columns[condition] = len(inputs)
                        inputs.append(condition)
                    row[computed_columns[condition]] = UnaryTest((True,))
                    continue
                for kind in map(get_literal_type, test.literals):
                    if literal_types.setdefault(column, kind) != kind:
                        raise ValueError(f"the column has both a {literal_types[column]} and a {kind}")
            # In FEEL, an ordering of null is null, and so is its negation.
            is_null_excluded = test.is_negated and test.intervals
            row[column] = replace(test, values=(*test.values, None)) if is_null_excluded else test
    return rows


def _read_output_values(
    decision: Element, column: Element, types: ItemDefinitions, *, is_ordered: bool
) -> list[object]:
    """Return the values that `column` lists. If `is_ordered`, the default is those of its type."""
    schema: JsonSchema = {}
    if values := column.find("outputValues"):
        with values.locate_errors(f'the output values of "{decision.name}"'):
            if test := parse_unary_tests(get_feel_text(values), EMPTY_SCOPE).to_constant_test():
                restrict_schema(schema, test)
    if is_ordered and not schema and "enum" not in (schema := types.build_schema(column)):
        schema = types.build_schema(decision.find("variable"))
        schema = schema.get("items", schema)
        schema = schema.get("properties", {}).get(column.name, schema)
    return list(schema.get("enum", ()))


def _read_output(
    entry: Element, scope: Scope, subject: str, allowed: list[object], *, is_ordered: bool
) -> Node:
    expression = read_expression(entry, scope, subject)
    if not isinstance(node := expression.tree, Constant):
        if allowed and is_ordered:
            raise entry.build_error(f"{subject}: an output that sets the priority must be a literal")
    elif allowed and node.value not in (*allowed, None):
        values = format_excerpt(allowed, 200)
        raise entry.build_error(f"{subject}: {expression.source} is not one of the output values {values}")
    return node
