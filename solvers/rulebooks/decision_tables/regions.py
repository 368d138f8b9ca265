"""Partitions the inputs of a decision table into regions in which the same rows match, without a solver.

Inputs are treated as independent, so a region may be unreachable. A set of rows is a bit mask.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime
from itertools import pairwise
from typing import Any

from solvers.rulebooks.decision_tables.model import MATCH_ALL, DecisionTable, Interval, Row, UnaryTest

type Region = tuple[UnaryTest, ...]
"""A test for each input of the table."""
type _Ranges = list[tuple[int, int]]

_MAX_ROW_VISITS = 1_000_000


@dataclass(frozen=True)
class Domain:
    """A superset of an input's values. If it has `options`, every value but null is one of them."""

    options: tuple[Any, ...] = ()
    is_integer: bool = False
    allows_null: bool = True
    minimum: float = -math.inf
    maximum: float = math.inf


@dataclass
class Coverage:
    """The result of `compute_coverage`.

    Attributes:
        gaps: The regions in which no row matches.
        conflicts: The regions in which the hit policy is violated, each with two rows that violate it.
        selected_indexes: The index of each row that is the first match in some region.
        is_complete: Whether every region was visited, within `_MAX_ROW_VISITS`.
    """

    gaps: list[Region] = field(default_factory=list)
    conflicts: list[tuple[Region, tuple[Row, Row]]] = field(default_factory=list)
    selected_indexes: set[int] = field(default_factory=set)
    is_complete: bool = True


class Axis:
    """The atoms of one input: the parts of its `domain` that none of its column's `tests` divides.

    With the column's literals sorted, position 2i + 1 is the literal i, and position 2i is the open interval
    below it. The last position is null. An atom is a position that has a value in the domain.
    """

    def __init__(self, tests: Sequence[UnaryTest], domain: Domain) -> None:
        literals = {literal for test in tests for literal in test.literals}
        sample = next(iter(literals), None)
        options = [option for option in domain.options if _get_kind(option) == _get_kind(sample)]
        if isinstance(sample, bool):
            options = options or [False, True]
        self._points = sorted(literals.union(options))
        self._positions = {point: 2 * index + 1 for index, point in enumerate(self._points)}
        self._null_position = 2 * len(self._points) + 1
        self._is_ordered = _get_kind(sample) in (float, date, datetime)
        if options:
            self._atoms = sorted(set(map(self._positions.__getitem__, options)))
        elif self._is_ordered:
            self._atoms = list(self._find_ordered_atoms(domain))
        else:
            self._atoms = [0, *self._positions.values()]  # Position 0 represents every other string.
        self._atoms += [self._null_position] * domain.allows_null
        self._ranges: dict[UnaryTest, _Ranges] = {}

    def get_ranges(self, test: UnaryTest) -> _Ranges:
        """Return the atoms that pass `test`, as sorted and disjoint half-open ranges of indexes."""
        if (ranges := self._ranges.get(test)) is not None:
            return ranges
        positions = [
            self._null_position if value is None else self._positions[value] for value in test.values
        ]
        spans = [(position, position + 1) for position in positions]
        for interval in test.intervals:
            start = 0 if interval.low is None else self._positions[interval.low] + (not interval.includes_low)
            is_unbounded = interval.high is None
            end = (
                self._null_position
                if is_unbounded
                else self._positions[interval.high] + interval.includes_high
            )
            spans.append((start, end))
        bounds: list[int] = []
        for start, end in sorted(
            (bisect_left(self._atoms, a), bisect_left(self._atoms, b)) for a, b in spans
        ):
            if bounds and start <= bounds[-1]:
                bounds[-1] = max(bounds[-1], end)
            elif start < end:
                bounds += [start, end]
        bounds = [0, *bounds, len(self._atoms)] if test.is_negated else bounds
        ranges = [(start, end) for start, end in zip(bounds[::2], bounds[1::2], strict=True) if start < end]
        return self._ranges.setdefault(test, ranges)

    def partition_atoms(self, tests: Mapping[int, UnaryTest]) -> list[tuple[int, _Ranges]]:
        """Group the atoms by the mask of the rows that match, given the test of each row by its index."""
        toggles = {0: 0, len(self._atoms): 0}
        for index, test in tests.items():
            for start, end in self.get_ranges(test):
                toggles[start] = toggles.get(start, 0) ^ 1 << index
                toggles[end] = toggles.get(end, 0) ^ 1 << index
        # Powers of two have only 61 distinct hashes, so a key has more than the mask.
        groups: dict[tuple[int, int, int], _Ranges] = {}
        mask = 0
        for start, end in pairwise(sorted(toggles)):
            mask ^= toggles[start]
            groups.setdefault((mask, mask.bit_length(), mask.bit_count()), []).append((start, end))
        return [(key[0], ranges) for key, ranges in groups.items()]

    def build_test(self, ranges: _Ranges) -> UnaryTest:
        """Return a test that, among the values of the domain, exactly the atoms in `ranges` pass."""
        if ranges == [(0, len(self._atoms))]:
            return MATCH_ALL
        positions = {position for start, end in ranges for position in self._atoms[start:end]}
        if not self._is_ordered:
            values = [*self._points, None]
            is_negated = 0 in positions
            selected = set(self._atoms) - positions if is_negated else positions
            return UnaryTest(tuple(values[position // 2] for position in sorted(selected)), (), is_negated)
        bounds, intervals = [None, *self._points, None], []
        for start, end in ranges:
            if atoms := [atom for atom in self._atoms[start:end] if atom != self._null_position]:
                low, high = bounds[(atoms[0] + 1) // 2], bounds[atoms[-1] // 2 + 1]
                intervals.append(Interval(low, high, atoms[0] % 2 == 1, atoms[-1] % 2 == 1))
        return UnaryTest((None,) * (self._null_position in positions), tuple(intervals))

    def _find_ordered_atoms(self, domain: Domain) -> Iterator[int]:
        numbers, is_integer = self._points, domain.is_integer
        if isinstance(first := self._points[0], datetime):
            numbers, is_integer = [(point - first).total_seconds() for point in self._points], False
        elif isinstance(first, date):
            numbers, is_integer = [point.toordinal() for point in self._points], True
        for index, (low, high) in enumerate(pairwise([-math.inf, *numbers, math.inf])):
            has_integer = low == -math.inf or math.floor(low) + 1 < high
            if high > domain.minimum and low < domain.maximum and (has_integer or not is_integer):
                yield 2 * index
            if (
                high != math.inf
                and domain.minimum <= high <= domain.maximum
                and not (is_integer and high % 1)
            ):
                yield 2 * index + 1


def has_exhaustive_intervals(test: UnaryTest, *, is_integer: bool = False) -> bool:
    """Return whether `test` lists intervals that leave no value out, as `>= 10, < 20` does."""
    if len(test.intervals) < 2 or len({_get_kind(literal) for literal in test.literals}) > 1:
        return False
    complement = replace(test, is_negated=True)
    return not Axis([complement], Domain(is_integer=is_integer, allows_null=False)).get_ranges(complement)


def compute_coverage(table: DecisionTable, rows: Sequence[Row], domains: Mapping[int, Domain]) -> Coverage:
    """Find the gaps and conflicts of `rows`, which are in order of precedence.

    Args:
        table: The table, whose hit policy selects one row.
        rows: The rows that can match.
        domains: The domain of each input to vary, by index. The cells of other inputs are taken to match.
    """
    tests = {column: [row.tests[column] for row in rows] for column in domains}
    axes = {column: Axis(tests[column], domain) for column, domain in domains.items()}
    # The masks of the last column are never expanded, so it should be the one with the most atoms.
    columns = sorted(domains, key=lambda column: len(set(tests[column])))
    # At each depth, the rows that match whatever the remaining inputs are.
    wildcard_masks = [(1 << len(rows)) - 1]
    for column in reversed(columns):
        mask = sum(1 << index for index, test in enumerate(tests[column]) if test == MATCH_ALL)
        wildcard_masks.insert(0, wildcard_masks[0] & mask)
    compatible_masks = _find_compatible_rows(table, rows)
    coverage, visit_count = Coverage(), 0

    def build_region(path: dict[int, _Ranges]) -> Region:
        return tuple(
            axes[column].build_test(path[column]) if column in path else MATCH_ALL
            for column in range(len(table.inputs))
        )

    def visit(mask: int, path: dict[int, _Ranges]) -> None:
        nonlocal visit_count
        if not mask:
            coverage.gaps.append(build_region(path))
            return
        if certain_mask := mask & wildcard_masks[len(path)]:
            first = _get_lowest_index(certain_mask)
            rival_mask = mask & ~compatible_masks[first] if compatible_masks else mask & (1 << first) - 1
            if rival_mask & certain_mask:
                rival = rows[_get_lowest_index(rival_mask & certain_mask)]
                coverage.conflicts.append((build_region(path), (rows[first], rival)))
                return
            if not rival_mask:
                coverage.selected_indexes.add(first)
                return
            mask = rival_mask | 1 << first
        visit_count += mask.bit_count() + 4
        if visit_count > _MAX_ROW_VISITS:
            coverage.is_complete = False
            return
        column = columns[len(path)]
        row_tests = {index: tests[column][index] for index in _iterate_indexes(mask)}
        for row_mask, ranges in axes[column].partition_atoms(row_tests):
            visit(row_mask, {**path, column: ranges})

    visit(wildcard_masks[-1], {})
    return coverage


def _find_compatible_rows(table: DecisionTable, rows: Sequence[Row]) -> list[int]:
    """Return, for each row, the mask of the rows that may match with it. It is empty if all rows may."""
    if table.hit_policy != "any":
        return [1 << index for index in range(len(rows))] if table.hit_policy == "unique" else []
    outputs = [repr(row.outputs) for row in rows]
    masks: dict[str, int] = {}
    for index, output in enumerate(outputs):
        masks[output] = masks.get(output, 0) | 1 << index
    return [masks[output] for output in outputs]


def _get_kind(value: object) -> type:
    return float if type(value) is int else type(value)


def _get_lowest_index(mask: int) -> int:
    return (mask & -mask).bit_length() - 1


def _iterate_indexes(mask: int) -> Iterator[int]:
    while mask:
        yield (index := mask.bit_length() - 1)
        mask ^= 1 << index
