"""Infers the type and possible values of each subexpression of a rulebook, without a solver.

A type is represented as a `Fact`. If it has `options`, the expression is one of them or null. Its `name` is
empty unless the value comes from a fact, table or definition.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any

from neuron_core.conditions.date_functions import DATE_FUNCTIONS
from neuron_core.conditions.interpreter import get_json_type
from neuron_core.conditions.tree import Aggregation, Constant, FieldReference, LoopVariable, Node, Operation
from neuron_core.schema.schema_view import get_schema_types
from neuron_core.serialization.dates import OFFSET_KEYWORD
from solvers.extraction.facts import Fact
from solvers.rulebooks.decision_tables.model import DecisionTable
from solvers.rulebooks.rules import Rules

type LoopItemTypes = tuple[Fact, ...]
"""The item type of each enclosing comprehension, outermost first."""

_NUMERIC_OPERATORS = {"-", "*", "/", "//", "%", "abs", "round", "len"}
_ANY_TYPE, _NUMBER_TYPE = Fact("", {}), Fact("", {"type": "number"})
_DATE_TYPE = Fact("", {"type": "string", "format": "date"})


class TypeInference:
    """Infers the types of expressions over the names of one rulebook."""

    def __init__(self, rules: Rules) -> None:
        self._types_by_name = {
            **rules.facts,
            **{name: _make_enum_type([table], name) for name, table in rules.tables.items()},
        }
        for name in rules.transitive_dependencies:
            if name in rules.decision_tables:
                self._types_by_name[name] = Fact(name, infer_table_type(rules.decision_tables[name]).schema)
            elif name in rules.definitions:
                self._types_by_name[name] = Fact(name, self.infer_type(rules.definitions[name].tree).schema)

    def infer_type(self, node: Node, loop_types: LoopItemTypes = ()) -> Fact:
        """Return the type of `node`, where `loop_types` has the item type of each enclosing comprehension."""
        match node:
            case Constant(value):
                return _make_enum_type([value])
            case FieldReference((name, *path)):
                return reduce(_infer_child_type, path, self._types_by_name.get(str(name), _ANY_TYPE))
            case LoopVariable(level, keys):
                return reduce(_infer_child_type, keys, loop_types[level])
            case Aggregation("min" | "max" as operator, _, value):
                return _infer_result_type(
                    operator, [self.infer_type(value, self.enter_loop(node, loop_types))]
                )
            case Aggregation(operator):
                return _ANY_TYPE if operator in ("all", "any") else _NUMBER_TYPE
            case Operation(operator, operands):
                return _infer_result_type(
                    operator, [self.infer_type(operand, loop_types) for operand in operands]
                )
        return _ANY_TYPE

    def enter_loop(self, loop: Aggregation, loop_types: LoopItemTypes) -> LoopItemTypes:
        """Return `loop_types` with the item type of `loop` appended."""
        return (*loop_types, _infer_child_type(self.infer_type(loop.items, loop_types), None))

    def find_comparisons(
        self, node: Node, loop_types: LoopItemTypes = ()
    ) -> Iterator[tuple[str, Fact, Fact]]:
        """Yield the operator and the operand types of each comparison in `node`.

        An equality or ordering is yielded twice, once with its operands swapped. For `in`, the types are
        those of the item and of the container's members.
        """
        match node:
            case Aggregation(_, items, value, test):
                yield from self.find_comparisons(items, loop_types)
                for child in (value, test):
                    yield from self.find_comparisons(child, self.enter_loop(node, loop_types))
            case Operation(operator, operands):
                if operator in ("in", "==", "<", "<=", ">", ">="):
                    left, right = (self.infer_type(operand, loop_types) for operand in operands)
                    if operator == "in":
                        yield operator, left, infer_member_type(right)
                    else:
                        yield from [(operator, left, right), (operator, right, left)]
                for operand in operands:
                    yield from self.find_comparisons(operand, loop_types)


def infer_table_type(table: DecisionTable) -> Fact:
    """Return the type of the value of `table`."""
    if table.is_aggregating or table.constant_results is None:
        is_numeric = table.hit_policy in ("sum", "count", "min", "max") and not table.default
        return _NUMBER_TYPE if is_numeric else _ANY_TYPE
    return _make_enum_type(table.constant_results)


def infer_member_type(container: Fact) -> Fact:
    """Return the type of the items of a constant list `container`, or of the keys of a table."""
    if container.type not in ("array", "object"):
        return _ANY_TYPE
    return _make_enum_type([member for option in container.options for member in option], container.name)


def _infer_time_type(operator: str, operands: list[Fact]) -> Fact | None:
    """Return the type of an operation whose result has the `date-time` format of its operands, or None."""
    if operator in DATE_FUNCTIONS and DATE_FUNCTIONS[operator][-1] == "integer":
        sources = operands[:1]
    else:
        sources = {"if": operands[1:], "min": operands, "max": operands}.get(operator, [])
    keys = ("type", "format", OFFSET_KEYWORD)
    schemas = [{key: source.schema[key] for key in keys if key in source.schema} for source in sources]
    if schemas and schemas[0].get("format") == "date-time" and schemas.count(schemas[0]) == len(schemas):
        return Fact("", schemas[0])
    return None


def _infer_result_type(operator: str, operands: list[Fact]) -> Fact:
    types = [operand.type for operand in operands]
    if time_type := _infer_time_type(operator, operands):
        return time_type
    if operator == "date" or (operator in ("min", "max") and any(operand.is_date for operand in operands)):
        return _DATE_TYPE
    if operator in ("min", "max"):
        return _ANY_TYPE if "string" in types else _NUMBER_TYPE
    if operator in DATE_FUNCTIONS:
        if DATE_FUNCTIONS[operator][-1] != "integer":
            return _NUMBER_TYPE
        return _DATE_TYPE if operands[0].is_date else _ANY_TYPE
    if operator == "[]":
        is_column = types[1] == "string" and len(operands[1].options) == 1
        return _infer_child_type(operands[0], operands[1].options[0] if is_column else None)
    if operator == "if" and all("enum" in branch.schema for branch in operands[1:]):
        return _make_enum_type([option for branch in operands[1:] for option in branch.schema["enum"]])
    if operator == "if" and all(branch.is_date for branch in operands[1:]):
        branch_types = {name for branch in operands[1:] for name in get_schema_types(branch.schema)}
        return Fact("", {"type": sorted(branch_types), "format": "date"})
    if operator in ("list", "table") and all(
        len(operand.schema.get("enum", ())) == 1 for operand in operands
    ):
        values = [operand.schema["enum"][0] for operand in operands]
        if operator == "list" or set(types[::2]) == {"string"}:
            return _make_enum_type(
                [values if operator == "list" else dict(zip(values[::2], values[1::2], strict=True))]
            )
    is_numeric_conditional = operator == "if" and types[1:] == ["number", "number"]
    if operator in _NUMERIC_OPERATORS or (operator == "+" and "number" in types) or is_numeric_conditional:
        return _NUMBER_TYPE
    return _ANY_TYPE


def _infer_child_type(parent: Fact, key: str | int | None) -> Fact:
    """Return the type of the field `key` of `parent`, or of any item or entry if `key` names no field."""
    if not parent.options:
        fields = {field.name: field for field in parent.fields}
        return parent.item if parent.is_list else fields.get(str(key), _ANY_TYPE)
    child_values: list[Any] = []
    for option in parent.options:
        if isinstance(option, dict):
            child_values += [value for name, value in option.items() if key in (name, None)]
        elif isinstance(option, list):
            child_values += option
    return _make_enum_type(child_values, parent.name)


def _make_enum_type(values: list[Any], name: str = "") -> Fact:
    return Fact(name, {"enum": values, "type": sorted(set(map(get_json_type, values)))} if values else {})
