"""The in-memory form of a decision table, which is the same for every file format."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any, Literal

from neuron_core.conditions import EvaluationError, Expression
from neuron_core.conditions.tree import Constant, Node, Operation, find_references

type CellValue = bool | int | float | str | date
HitPolicy = Literal["unique", "first", "any", "priority", "collect", "sum", "min", "max", "count"]


@dataclass(frozen=True)
class Interval:
    """The numbers or dates between `low` and `high`. A bound that is None is infinite."""

    low: Any
    high: Any
    includes_low: bool = True
    includes_high: bool = True


@dataclass(frozen=True)
class UnaryTest:
    """The condition that an input cell puts on its column's value.

    Attributes:
        values: The values that match. None is null.
        intervals: The intervals that match. Null is in no interval.
        is_negated: Whether every other value matches instead.
    """

    values: tuple[CellValue | None, ...] = ()
    intervals: tuple[Interval, ...] = ()
    is_negated: bool = False

    @cached_property
    def literals(self) -> tuple[Any, ...]:
        """Its values and interval bounds, without None."""
        bounds = (bound for interval in self.intervals for bound in (interval.low, interval.high))
        return tuple(literal for literal in (*self.values, *bounds) if literal is not None)

    @property
    def matches_null(self) -> bool:
        return (None in self.values) != self.is_negated


MATCH_ALL = UnaryTest(is_negated=True)
"""The test of the cell `-`."""


@dataclass(frozen=True)
class OutputColumn:
    """An output's `name`, and its `priorities`: its values from the highest priority to the lowest."""

    name: str
    priorities: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False)
class Row:
    """One rule of a decision table.

    Attributes:
        number: The number that identifies it in messages. In a spreadsheet, it is the sheet's row number.
        tests: A test for each input. The literals of one column all have the same type.
        outputs: A syntax tree for each output, which is usually a `Constant`.
        addresses: The address of each input cell, such as `B7`. It is empty if the format has no addresses.
    """

    number: int
    tests: tuple[UnaryTest, ...]
    outputs: tuple[Node, ...]
    addresses: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class DecisionTable:
    """A decision table. A row's result is its only output, or an object with a field for each output.

    Attributes:
        source: The name to show in messages, such as `deductibles.xlsx`.
        inputs: The expression that each input column tests.
        outputs: The output columns.
        rows: The rules, in the order of the file.
        hit_policy: How the matching rows give the table's value. `collect` gives a list, which is sorted by
            priority if an output has `priorities`.
        default: The value if no row matches. Without it, `collect` gives an empty list, `sum` and `count`
            give 0, and the other policies fail.
    """

    source: str
    inputs: tuple[Expression, ...]
    outputs: tuple[OutputColumn, ...]
    rows: tuple[Row, ...]
    hit_policy: HitPolicy = "unique"
    default: Node | None = None

    @cached_property
    def expressions(self) -> tuple[Expression, ...]:
        """The inputs, and each output or default that is not a constant."""
        results = (*(output for row in self.rows for output in row.outputs), self.default)
        computed = (node for node in results if node and not isinstance(node, Constant))
        return (*self.inputs, *(Expression(self.source, node) for node in computed))

    @cached_property
    def constant_results(self) -> list[Any] | None:
        """The distinct results of the rows and the default, or None if one depends on other names."""
        if any(any(find_references(expression.tree)) for expression in self.expressions[len(self.inputs) :]):
            return None
        nodes = [*map(self.build_result, self.rows), *filter(None, [self.default])]
        try:
            results = [Expression(self.source, node).evaluate({}) for node in nodes]
        except EvaluationError:
            return None
        return list({repr(result): result for result in results}.values())

    @property
    def is_aggregating(self) -> bool:
        """Whether the value is built from any number of matching rows, including none."""
        return self.hit_policy in ("collect", "sum", "count")

    @property
    def has_null_default(self) -> bool:
        return self.default == Constant(None)

    def build_result(self, row: Row) -> Node:
        """Return the only output of `row`, or an object with a field for each output."""
        if len(row.outputs) == 1:
            return row.outputs[0]
        fields = zip((Constant(output.name) for output in self.outputs), row.outputs, strict=True)
        return Operation("table", tuple(node for field in fields for node in field))

    def has_conflict(self, rows: Sequence[Row]) -> bool:
        """Return whether the hit policy forbids that all of `rows` match."""
        if self.hit_policy == "any":
            return len({repr(row.outputs) for row in rows}) > 1
        return self.hit_policy == "unique" and len(rows) > 1

    def format_rows(self, rows: Iterable[Row]) -> str:
        """Return a reference to `rows`, such as "rows 2, 3 and 7 of deductibles.xlsx"."""
        *others, last = map(str, sorted(row.number for row in rows))
        if len(others) > 8:
            others, last = others[:8], f"{len(others) - 7} others"
        return (
            f"rows {', '.join(others)} and {last} of {self.source}"
            if others
            else f"row {last} of {self.source}"
        )

    def format_cell(self, row: Row, column: int) -> str:
        """Return a reference to the cell of `row` under the input at index `column`."""
        if row.addresses:
            return f"cell {row.addresses[column]} of {self.source}"
        return f'"{self.inputs[column].source}" in {self.format_rows([row])}'
