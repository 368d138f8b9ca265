"""Finds a decision table's gaps, overlaps, unknown options and rows that never match.

`regions` proposes where they are. Z3 then finds valid facts there, and the interpreter confirms them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date
from itertools import batched, islice
from typing import Any

from neuron_core.conditions import EvaluationError, Expression
from neuron_core.conditions.interpreter import parse_day_ordinal
from neuron_core.conditions.tree import Node, Operation
from neuron_core.error_text import format_suggestion_or_choices
from solvers.rulebooks.decision_tables.model import MATCH_ALL, Row, UnaryTest
from solvers.rulebooks.decision_tables.regions import Axis, Coverage, has_exhaustive_intervals
from solvers.rulebooks.evaluation import RulebookEvaluation
from solvers.rulebooks.loader import RulebookDiagnostic
from solvers.rulebooks.rules import Rules
from solvers.rulebooks.smt_encoder import SymbolicEnvironment
from solvers.rulebooks.table_encoder import MAX_EXACT_ROWS, get_coverage, infer_domains
from solvers.smt.expression_encoder import ExpressionEncoder
from solvers.smt.terms import FALSE, Term, all_of, any_of, negate

MAX_FINDINGS_PER_CODE = 10
_QUERY_BATCH_SIZE = 100


class TableChecker:
    """Checks the decision table `name` of `rules`, in an `environment` in which no fact is known."""

    def __init__(self, rules: Rules, name: str, environment: SymbolicEnvironment) -> None:
        self._rules, self._name, self._environment = rules, name, environment
        self._compiled = rules.compiled_tables[name]
        self._table, self._rows = rules.decision_tables[name], self._compiled.rows
        self._columns = range(len(self._table.inputs))
        self._encoder = ExpressionEncoder(environment.formula, environment)
        self._domains = infer_domains(rules, self._compiled, self._encoder, self._columns)

    def check_table(self) -> Iterator[RulebookDiagnostic]:
        """Yield the findings, at most `MAX_FINDINGS_PER_CODE` of each kind."""
        table = self._table
        coverage = (
            Coverage(is_complete=False)
            if table.is_aggregating
            else get_coverage(self._compiled, tuple(self._rows), self._domains)
        )
        compile_tests = self._compiled.compile_tests
        overlaps: dict[tuple[Row, Row], list[Node]] = {}
        for region, rows in coverage.conflicts:
            overlaps.setdefault(rows, []).append(compile_tests(region))
        # A null default is DMN's result if no row matches, and does not show that the gap is intended.
        gaps = coverage.gaps if not table.default or table.has_null_default else []
        for findings in (
            self._confirm_cases([(compile_tests(region), ()) for region in gaps]),
            self._confirm_cases([(Operation("or", tuple(nodes)), rows) for rows, nodes in overlaps.items()]),
            self._find_unknown_options(),
            self._find_exhaustive_lists(),
            self._find_unreachable_rows(coverage),
        ):
            yield from islice(findings, MAX_FINDINGS_PER_CODE)

    def describe_violation(
        self, facts: dict[str, Any], values: Mapping[str, Any], rows: Sequence[Row] = ()
    ) -> RulebookDiagnostic:
        """Return the gap or overlap at the example `facts`, which give these `values`.

        `rows` selects two overlapping rows, if more match.
        """
        table = self._table
        if not rows and (rows := self._compiled.find_rows(values, self._columns)):
            rows = [rows[0], next(row for row in rows[1:] if table.has_conflict([rows[0], row]))]
        inputs = self._compiled.format_inputs(values)
        if not rows:
            message = f"no row of {table.source} matches {inputs}.{self._describe_nearest_cell(values)}"
            return self._build_finding("table_gap", message, facts, is_warning=bool(table.default))
        # The cells that differ are the likely mistake.
        differing = [column for column in self._columns if rows[0].tests[column] != rows[1].tests[column]]
        column = min(
            differing or self._columns, key=lambda index: [row.tests[index] for row in rows].count(MATCH_ALL)
        )
        cells = " and ".join(table.format_cell(row, column) for row in rows[:2])
        conflict = "with different outputs" if table.hit_policy == "any" else 'but the hit policy is "unique"'
        message = f"{table.format_rows(rows[:2])} both match {inputs}, {conflict}. See {cells}."
        return self._build_finding("table_overlap", message, facts)

    def _build_finding(
        self, code: str, message: str, example: dict[str, Any] | None = None, *, is_warning: bool = False
    ) -> RulebookDiagnostic:
        return RulebookDiagnostic(
            self._rules.get_location(self._name), message, code, "warning" if is_warning else "error", example
        )

    def _encode_condition(self, node: Node) -> Term:
        return self._environment.encode_condition(Expression(self._table.source, node))[1]

    def _is_impossible(self, term: Term) -> bool:
        preconditions = self._environment.encode_preconditions(self._rules.require)
        return self._environment.is_satisfiable(all_of(preconditions, term)) is False

    def _find_example(
        self, term: Term, is_confirmed: Callable[[list[Row]], bool]
    ) -> tuple[dict[str, Any], RulebookEvaluation] | None:
        """Return valid facts that satisfy `term`, and whose matching rows pass `is_confirmed`."""
        is_defined = self._encoder.encode_condition(self._compiled.inputs_check)[0]
        examples = self._environment.find_examples(
            all_of(is_defined, term), self._rules.require, [self._name]
        )
        for facts, values in examples:
            with suppress(EvaluationError):
                if is_confirmed(self._compiled.find_rows(values, self._columns)):
                    return facts, values
        return None

    def _confirm_cases(self, cases: list[tuple[Node, Sequence[Row]]]) -> Iterator[RulebookDiagnostic]:
        """Yield a finding for each condition that valid facts satisfy. Its rows are empty for a gap."""
        for batch in batched(cases, _QUERY_BATCH_SIZE, strict=False):
            terms = [self._encode_condition(condition) for condition, _ in batch]
            if self._is_impossible(any_of(*terms)):
                continue
            for term, (_, rows) in zip(terms, batch, strict=True):

                def is_confirmed(matches: list[Row], rows: Sequence[Row] = rows) -> bool:
                    return all(row in matches for row in rows) if rows else not matches

                if example := self._find_example(term, is_confirmed):
                    yield self.describe_violation(*example, rows)

    def _describe_nearest_cell(self, values: Mapping[str, Any]) -> str:
        """Name the cell that comes closest to matching, among the rows that fail on the fewest inputs."""
        inputs = [self._compiled.table.inputs[column].evaluate(values) for column in self._columns]
        others = {column: [other for other in self._columns if other != column] for column in self._columns}
        candidates = [
            (row, column)
            for column in self._columns
            for row in self._compiled.find_rows(values, others[column])
        ] or [
            (row, column)
            for column in self._columns
            for row in set(self._rows).difference(self._compiled.find_rows(values, [column]))
        ]
        if not candidates:
            return ""
        row, column = min(
            candidates,
            key=lambda cell: (_measure_distance(cell[0].tests[cell[1]], inputs[cell[1]]), cell[0].number),
        )
        return f" Add a row, or widen {self._table.format_cell(row, column)}."

    def _find_unknown_options(self) -> Iterator[RulebookDiagnostic]:
        for column, domain in self._domains:
            options, name = set(domain.options), self._table.inputs[column].source
            for row in self._table.rows if options else ():
                for value in row.tests[column].values:
                    if isinstance(value, str) and value not in options:
                        hint = format_suggestion_or_choices(value, set(map(str, options)))
                        message = (
                            f'{self._table.format_cell(row, column)}: "{name}" is never "{value}". {hint}'
                        )
                        yield self._build_finding(
                            "unknown_option", message, is_warning=name in self._rules.definitions
                        )

    def _find_exhaustive_lists(self) -> Iterator[RulebookDiagnostic]:
        """Yield a warning for each cell such as `>= 10, < 20`, which is valid in a DMN file."""
        for row in self._table.rows:
            for column, domain in self._domains:
                if has_exhaustive_intervals(test := row.tests[column], is_integer=domain.is_integer):
                    message = (
                        f"{self._table.format_cell(row, column)} matches "
                        f'{"no" if test.is_negated else "every"} value, since a comma means "or". '
                        "Write a range as [10..20)."
                    )
                    yield self._build_finding("table_exhaustive_list", message, is_warning=True)

    def _find_unreachable_rows(self, coverage: Coverage) -> Iterator[RulebookDiagnostic]:
        """Yield the rows that no valid facts match, or that rows of higher precedence always hide."""
        table, is_exact = self._table, len(self._rows) <= MAX_EXACT_ROWS
        axes = [Axis([row.tests[column] for row in self._rows], domain) for column, domain in self._domains]
        can_hide_rows = table.hit_policy in ("first", "priority")
        has_earlier_match = FALSE
        for index, row in enumerate(self._rows):
            empty_columns = [
                column for column in self._columns if not axes[column].get_ranges(row.tests[column])
            ]
            is_hidden = coverage.is_complete and index not in coverage.selected_indexes
            if not (is_exact or empty_columns or (can_hide_rows and is_hidden)):
                continue
            term = self._encode_condition(self._compiled.compile_tests(row.tests))
            if is_exact and can_hide_rows:
                is_hidden = is_hidden or self._is_impossible(all_of(term, negate(has_earlier_match)))
                has_earlier_match = self._environment.formula.intern_term(any_of(has_earlier_match, term))
            if empty_columns or self._is_impossible(term):
                yield self._describe_impossible_row(row, empty_columns)
            elif can_hide_rows and is_hidden:
                yield self._describe_hidden_row(row, term)

    def _describe_impossible_row(self, row: Row, empty_columns: list[int]) -> RulebookDiagnostic:
        tested_columns = [column for column in self._columns if row.tests[column] != MATCH_ALL]
        columns = empty_columns[:1] or tested_columns or self._columns
        cells = " and ".join(self._table.format_cell(row, column) for column in columns)
        message = f"{self._table.format_rows([row])} never matches: no valid facts satisfy {cells}."
        return self._build_finding("table_unreachable_row", message, is_warning=True)

    def _describe_hidden_row(self, row: Row, term: Term) -> RulebookDiagnostic:
        table = self._table
        column = next((column for column in self._columns if row.tests[column] != MATCH_ALL), 0)
        message = (
            f"{table.format_rows([row])} is never selected: whenever it matches, another row has precedence."
        )
        if example := self._find_example(term, lambda matches: bool(matches) and matches[0] is not row):
            selected_row = self._compiled.find_rows(example[1], self._columns)[0]
            message += f" For {self._compiled.format_inputs(example[1])}, that is row {selected_row.number}."
        message += f" See {table.format_cell(row, column)}." if table.inputs else ""
        return self._build_finding("table_unreachable_row", message, example and example[0], is_warning=True)


def _measure_distance(test: UnaryTest, value: Any) -> float:
    """Return the distance from `value` to the nearest literal of `test`, which is infinite for text."""
    number = parse_day_ordinal(value) or value
    bounds = (literal.toordinal() if isinstance(literal, date) else literal for literal in test.literals)
    distances = (abs(bound - number) for bound in bounds if {type(bound), type(number)} <= {int, float})
    return min(distances, default=float("inf"))
