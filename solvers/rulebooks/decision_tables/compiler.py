"""Compiles a decision table to a syntax tree of the condition language.

The tree is a binary search on the inputs. Each leaf applies the hit policy to the few rows that can still
match, and tests all of their cells, so the search affects only speed.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from functools import cached_property
from typing import Any

from neuron_core.conditions import Expression
from neuron_core.conditions.interpreter import evaluate_boolean
from neuron_core.conditions.tree import Aggregation, Constant, LoopVariable, Node, Operation
from neuron_core.serialization.json_values import format_excerpt
from solvers.rulebooks.decision_tables.model import MATCH_ALL, DecisionTable, Row, UnaryTest
from solvers.rulebooks.decision_tables.search_tree import SearchTree, Split, build_search_tree

_MAX_CHAINED_CASES = 8
_ZERO, _ONE, _NULL = Constant(0), Constant(1), Constant(None)
# Indexing an empty list fails. `RulebookEvaluation` rewords the error.
_FAILURE = Operation("[]", (Operation("list", ()), _ZERO))


@dataclass(frozen=True)
class _Branch:
    """A node of the search tree. `test` reads the input at index `column`, and selects `below` if true."""

    column: int
    test: Node
    below: _SearchTree
    above: _SearchTree


type _SearchTree = _Branch | list[int]


class CompiledTable:
    """A decision `table`, with its expression and a search tree over its rows.

    Attributes:
        rows: The rows, in order of precedence.
        selects_first_match: Whether only the first of `rows` that matches affects the value.
    """

    def __init__(self, table: DecisionTable) -> None:
        self.table = table
        self.rows = _sort_by_precedence(table)
        self.selects_first_match = table.hit_policy in ("first", "priority") or (
            table.hit_policy in ("min", "max") and _has_constant_outputs(table)
        )
        self._test_nodes: dict[tuple[int, UnaryTest], Node] = {}

    @cached_property
    def expression(self) -> Expression:
        """The expression for the table's value."""

        def compile_tree(tree: _SearchTree) -> Node:
            if isinstance(tree, _Branch):
                return Operation("if", (tree.test, compile_tree(tree.below), compile_tree(tree.above)))
            return self.compile_rows([self.rows[index] for index in tree])

        return Expression(
            self.table.source, _if(self.inputs_check, compile_tree(self._search_tree), _FAILURE)
        )

    @cached_property
    def inputs_check(self) -> Node:
        """A condition that is true if every tested input has a value of its column's type, and else fails.

        No cell's test can fail after it, so the table's value does not depend on which tests are evaluated.
        """
        checks: list[Node] = []
        for column, expression in enumerate(self.table.inputs):
            tests = [row.tests[column] for row in self.rows if row.tests[column] != MATCH_ALL]
            literal = next((literal for test in tests for literal in test.literals), None)
            if tests:
                checks.append(
                    _join("or", [_compile_test(expression.tree, UnaryTest((literal,))), Constant(True)])
                )
        return _join("and", checks)

    def find_rows(self, values: Mapping[str, Any], columns: Sequence[int]) -> list[Row]:
        """Return the rows whose cells in `columns` match `values`, in order of precedence.

        With `selects_first_match`, a row may be omitted if an earlier row matches whenever it does.

        Raises:
            EvaluationError: If the input of one of `columns` cannot be evaluated on `values`.
        """

        def search(tree: _SearchTree) -> Iterator[int]:
            if not isinstance(tree, _Branch):
                yield from tree
            elif tree.column in columns:
                yield from search(tree.below if evaluate_boolean(tree.test, values) else tree.above)
            else:
                yield from (*search(tree.below), *search(tree.above))

        return [
            row
            for row in map(self.rows.__getitem__, sorted(set(search(self._search_tree))))
            if all(
                evaluate_boolean(self._get_test_node(column, row.tests[column]), values) for column in columns
            )
        ]

    def format_inputs(self, values: Mapping[str, Any]) -> str:
        """Return the value of each input on `values`, as in `age = 25, tier = "gold"`."""
        inputs = self.table.inputs
        return ", ".join(
            f"{column.source} = {format_excerpt(column.evaluate(values), 60)}" for column in inputs
        )

    def describe_failure(self, values: Mapping[str, Any]) -> str | None:
        """Return why the rows that match `values` violate the hit policy, or None if they do not.

        Raises:
            EvaluationError: If an input cannot be evaluated on `values`.
        """
        table, rows = self.table, self.find_rows(values, range(len(self.table.inputs)))
        inputs = self.format_inputs(values)
        if not (rows or table.default or table.is_aggregating):
            return f"no row of {table.source} matches {inputs}"
        if not table.has_conflict(rows):
            return None
        return f'{table.format_rows(rows)} match {inputs}, which the hit policy "{table.hit_policy}" forbids'

    def compile_tests(self, tests: Sequence[UnaryTest]) -> Node:
        """Return the condition that each input passes its test in `tests`."""
        nodes = [self._get_test_node(column, test) for column, test in enumerate(tests) if test != MATCH_ALL]
        return _join("and", nodes)

    def compile_rows(self, rows: Sequence[Row]) -> Node:
        """Return the table's value, given that only `rows`, which are in order of precedence, can match."""
        table, policy = self.table, self.table.hit_policy
        cases = [(self.compile_tests(row.tests), table.build_result(row)) for row in rows]
        otherwise = table.default or _FAILURE
        if table.is_aggregating or (policy in ("min", "max") and not _has_constant_outputs(table)):
            value = _aggregate_cases(policy, cases)
            has_match = _join("or", [condition for condition, _ in cases])
            return value if table.is_aggregating and not table.default else _if(has_match, value, otherwise)
        value = _select_first(cases, otherwise)
        conflicting_groups: dict[object, list[Node]] = {}
        for index, (condition, result) in enumerate(cases if policy in ("unique", "any") else ()):
            conflicting_groups.setdefault(index if policy == "unique" else repr(result), []).append(condition)
        if len(conflicting_groups) < 2:
            return value
        count = _add([_if(_join("or", group), _ONE, _ZERO) for group in conflicting_groups.values()])
        return _if(Operation(">", (count, _ONE)), _FAILURE, value)

    def _get_test_node(self, column: int, test: UnaryTest) -> Node:
        if (node := self._test_nodes.get((column, test))) is None:
            node = self._test_nodes[column, test] = _compile_test(self.table.inputs[column].tree, test)
        return node

    @cached_property
    def _search_tree(self) -> _SearchTree:
        def compile_split(tree: SearchTree) -> _SearchTree:
            if not isinstance(tree, Split):
                return tree
            subject, (_, value, is_above) = self.table.inputs[tree.column].tree, tree.cut
            if isinstance(value, bool):
                test = _compare(subject, "==", False)
            else:
                test = _guard_null(subject, _compare(subject, "<=" if is_above else "<", value))
            return _Branch(tree.column, test, compile_split(tree.below), compile_split(tree.above))

        return compile_split(build_search_tree(self.rows, can_hide_rows=self.selects_first_match))


def _has_constant_outputs(table: DecisionTable) -> bool:
    return all(_is_number(row.outputs[0]) for row in table.rows)


def _is_number(node: Node) -> bool:
    return isinstance(node, Constant) and type(node.value) in (int, float)


def _sort_by_precedence(table: DecisionTable) -> list[Row]:
    """Sort the rows so that, under a policy that selects one row, the first match is the selected one."""
    ranks = [{value: rank for rank, value in enumerate(output.priorities)} for output in table.outputs]

    def get_priority(row: Row) -> list[int]:
        values = (getattr(output, "value", None) for output in row.outputs)
        return [rank.get(value, len(rank)) for rank, value in zip(ranks, values, strict=True)]

    if table.hit_policy in ("min", "max") and _has_constant_outputs(table):
        return sorted(
            table.rows, key=lambda row: getattr(row.outputs[0], "value", 0), reverse=table.hit_policy == "max"
        )
    return (
        sorted(table.rows, key=get_priority) if table.hit_policy in ("priority", "collect") else [*table.rows]
    )


def _compile_test(subject: Node, test: UnaryTest) -> Node:
    alternatives = [_compare(subject, "==", value) for value in test.values if not isinstance(value, date)]
    ordered = [_compare(subject, "==", value) for value in test.values if isinstance(value, date)]
    for interval in test.intervals:
        bounds = [
            (">=" if interval.includes_low else ">", interval.low),
            ("<=" if interval.includes_high else "<", interval.high),
        ]
        ordered.append(_join("and", [_compare(subject, *bound) for bound in bounds if bound[1] is not None]))
    if ordered:
        alternatives.append(_guard_null(subject, _join("or", ordered)))
    condition = _join("or", alternatives)
    return Operation("not", (condition,)) if test.is_negated else condition


def _compare(subject: Node, operator: str, value: Any) -> Node:
    if isinstance(value, date):
        function = "seconds_between" if isinstance(value, datetime) else "days_between"
        return Operation(operator, (Operation(function, (Constant(value.isoformat()), subject)), _ZERO))
    return Operation(operator, (subject, Constant(value)))


def _guard_null(subject: Node, condition: Node) -> Node:
    return Operation("and", (Operation("not", (Operation("==", (subject, _NULL)),)), condition))


def _if(test: Node, then: Node, otherwise: Node) -> Node:
    return Operation("if", (test, then, otherwise))


def _join(operator: str, conditions: Sequence[Node]) -> Node:
    if len(conditions) > 1:
        return Operation(operator, tuple(conditions))
    return conditions[0] if conditions else Constant(operator == "and")


def _add(terms: Sequence[Node]) -> Node:
    """Return the sum of `terms`, as a tree of logarithmic depth."""
    if len(terms) < 2:
        return terms[0] if terms else _ZERO
    return Operation("+", (_add(terms[: len(terms) // 2]), _add(terms[len(terms) // 2 :])))


def _select_first(cases: Sequence[tuple[Node, Node]], otherwise: Node) -> Node:
    """Return the result of the first case whose condition is true, as a tree of logarithmic depth."""
    if len(cases) <= _MAX_CHAINED_CASES:
        for condition, result in reversed(cases):
            otherwise = _if(condition, result, otherwise)
        return otherwise
    head, tail = cases[: len(cases) // 2], cases[len(cases) // 2 :]
    has_match = _join("or", [condition for condition, _ in head])
    return _if(has_match, _select_first(head[:-1], head[-1][1]), _select_first(tail, otherwise))


def _aggregate_cases(policy: str, cases: Sequence[tuple[Node, Node]]) -> Node:
    if policy in ("sum", "count"):
        return _add(
            [_if(condition, result if policy == "sum" else _ONE, _ZERO) for condition, result in cases]
        )
    # `compress` evaluates all its operands, so a result that can fail is guarded by its condition.
    pairs = (
        (condition, result if isinstance(result, Constant) else _if(condition, result, _NULL))
        for condition, result in cases
    )
    results = Operation("compress", tuple(node for pair in pairs for node in pair))
    return (
        results
        if policy == "collect"
        else Aggregation(policy, results, LoopVariable(0, (), "output"), Constant(True))
    )
