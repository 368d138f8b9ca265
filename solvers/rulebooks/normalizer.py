"""Rewrites the syntax trees of a rulebook so that the interpreter and Z3 agree on table keys.

TOML and CSV keys are always strings, so a numeric key, as in `fees[zone]`, becomes a search for the matching
string.
"""

import re
from dataclasses import replace

from neuron_core.conditions import Expression
from neuron_core.conditions.tree import Aggregation, Constant, Node, Operation
from solvers.extraction.facts import Fact
from solvers.rulebooks.decision_tables.compiler import CompiledTable
from solvers.rulebooks.decision_tables.model import DecisionTable
from solvers.rulebooks.rules import Rules
from solvers.rulebooks.type_inference import LoopItemTypes, TypeInference, infer_member_type


def parse_numeric_key(key: object) -> int | float | None:
    """Return the number that the string `key` spells, or None.

    It allows two decimals, as "1.500" is ambiguous.
    """
    if not (isinstance(key, str) and re.fullmatch(r"-?\d{1,20}(\.\d\d?)?", key)):
        return None
    return float(key) if "." in key else int(key)


def normalize_rules(rules: Rules) -> Rules:
    """Return `rules` with every definition and requirement normalized, and its decision tables compiled."""
    type_inference = TypeInference(rules)
    definitions = {
        name: normalize_expression(expression, type_inference)
        for name, expression in rules.definitions.items()
    }
    compiled_tables = {
        name: CompiledTable(_normalize_table(table, type_inference))
        for name, table in rules.decision_tables.items()
    }
    return replace(
        rules,
        definitions=definitions | {name: table.expression for name, table in compiled_tables.items()},
        compiled_tables=compiled_tables,
        require=tuple(normalize_expression(condition, type_inference) for condition in rules.require),
    )


def _normalize_table(table: DecisionTable, type_inference: TypeInference) -> DecisionTable:
    def normalize_node(node: Node) -> Node:
        return normalize_expression(Expression(table.source, node), type_inference).tree

    has_computed_outputs = len(table.expressions) > len(table.inputs)
    return replace(
        table,
        inputs=tuple(normalize_expression(expression, type_inference) for expression in table.inputs),
        rows=tuple(replace(row, outputs=tuple(map(normalize_node, row.outputs))) for row in table.rows)
        if has_computed_outputs
        else table.rows,
        default=table.default and normalize_node(table.default),
    )


def normalize_expression(expression: Expression, type_inference: TypeInference) -> Expression:
    """Rewrite the numeric lookups that `type_inference` finds in `expression`."""

    def rewrite_node(node: Node, loop_types: LoopItemTypes) -> Node:
        match node:
            case Aggregation(operator, items, value, test):
                inner_types = type_inference.enter_loop(node, loop_types)
                return Aggregation(
                    operator,
                    rewrite_node(items, loop_types),
                    rewrite_node(value, inner_types),
                    rewrite_node(test, inner_types),
                )
            case Operation(operator, operands):
                rewritten = Operation(
                    operator, tuple(rewrite_node(operand, loop_types) for operand in operands)
                )
                if operator in ("in", "[]"):
                    left, right = (type_inference.infer_type(operand, loop_types) for operand in operands)
                    return _rewrite_numeric_lookup(rewritten, left, right) or rewritten
                return rewritten
        return node

    return replace(expression, tree=rewrite_node(expression.tree, ()))


def _rewrite_numeric_lookup(node: Operation, left: Fact, right: Fact) -> Node | None:
    match node, left.type, right.type:
        case Operation("in", (key, table)), "number", _ if keys := _sort_numeric_keys(
            infer_member_type(right).options
        ):
            if infer_member_type(right).type == "string":
                return Operation("in", (_build_key_search(key, keys, Constant("")), table))
        case Operation("[]", (table, key)), "object", "number" if keys := _sort_numeric_keys(
            infer_member_type(left).options
        ):
            # If every option is a key, the search cannot miss, and Z3 need not prove that for each key.
            if keys[1:] and right.options and {number for number, _ in keys}.issuperset(right.options):
                return Operation("[]", (table, _build_key_search(key, keys, None)))
            # Indexing an empty list fails with the key in its message, which `RulebookEvaluation` rewords.
            failing_lookup = Operation("[]", (Operation("list", ()), key))
            return Operation("[]", (table, _build_key_search(key, keys, failing_lookup)))
    return None


def _sort_numeric_keys(keys: list[str]) -> list[tuple[int | float, str]]:
    return sorted({(number, key) for key in keys if (number := parse_numeric_key(key)) is not None})


def _build_key_search(number: Node, keys: list[tuple[int | float, str]], otherwise: Node | None) -> Node:
    """Build a binary search that maps `number` to its string key, so that the tree's depth is logarithmic.

    `otherwise` is the result if `number` is not a key, or None if it always is one.
    """
    value, text = map(Constant, keys[middle := len(keys) // 2])
    if len(keys) == 1:
        return Operation("if", (Operation("==", (number, value)), text, otherwise)) if otherwise else text
    below, above = (_build_key_search(number, half, otherwise) for half in (keys[:middle], keys[middle:]))
    return Operation("if", (Operation("<", (number, value)), below, above))
