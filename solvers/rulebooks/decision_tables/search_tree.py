"""Builds a binary search tree whose leaves have the few rows of a decision table that can match there."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from solvers.rulebooks.decision_tables.model import MATCH_ALL, Row, UnaryTest

type Cut = tuple[Any, ...]
"""A position between values: `(1, v, 0)` is just below `v`, and `(1, v, 1)` is just above it."""
type SearchTree = Split | list[int]
"""A split, or a leaf with the indexes of its rows in ascending order."""

_LOWEST_CUT, _HIGHEST_CUT = (0,), (2,)
_MAX_LEAF_ROWS = 4
# The leaves together have at most this many times the table's rows.
_MAX_DUPLICATION = 8


class Split(NamedTuple):
    """A comparison of the input at index `column` with `cut`. Null counts as above every cut."""

    column: int
    cut: Cut
    below: SearchTree
    above: SearchTree


class _Range(NamedTuple):
    """The values between two cuts."""

    start: Cut
    end: Cut


def build_search_tree(rows: Sequence[Row], *, can_hide_rows: bool) -> SearchTree:
    """Return the search tree of `rows`.

    With `can_hide_rows`, a leaf omits a row if an earlier row matches whenever it does there.
    """
    columns = range(len(rows[0].tests) if rows else 0)
    hulls = [[_get_hull(row.tests[column]) for row in rows] for column in columns]
    # For each row, the columns in which it matches null.
    null_columns = [{column for column in columns if row.tests[column].matches_null} for row in rows]

    def select_rows(indexes: list[int], box: list[_Range], column: int) -> list[int]:
        """Return those of `indexes` that are needed in `box`, which was just narrowed in `column`."""
        start, end = box[column]
        indexes = [
            index
            for index in indexes
            if hulls[column][index].start < end and hulls[column][index].end > start
        ]
        for position, index in enumerate(indexes if can_hide_rows else ()):
            if all(
                _covers_range(rows[index].tests[other], hulls[other][index], box[other]) for other in columns
            ):
                unmatched = {other for other in columns if box[other].end == _HIGHEST_CUT} - null_columns[
                    index
                ]
                null_rows = [later for later in indexes[position + 1 :] if null_columns[later] & unmatched]
                return indexes[: position + 1] + null_rows
        return indexes

    def build(indexes: list[int], box: list[_Range], size_limit: float) -> SearchTree:
        splits = []
        for column in columns if len(indexes) > _MAX_LEAF_ROWS else ():
            start, end = box[column]
            if cuts := sorted(cut for index in indexes for cut in hulls[column][index] if start < cut < end):
                cut = (1, True, 0) if isinstance(cuts[0][1], bool) else cuts[len(cuts) // 2]
                halves = (_Range(start, cut), _Range(cut, end)) if start < cut < end else ()
                boxes = [[*box[:column], half, *box[column + 1 :]] for half in halves]
                if parts := [(select_rows(indexes, part, column), part) for part in boxes]:
                    splits.append((sum(len(part) ** 2 for part, _ in parts), column, cut, parts))
        if not splits:
            return indexes
        _, column, cut, parts = min(splits)
        size = sum(len(part) for part, _ in parts)
        if not 0 < size <= size_limit or size == 2 * len(indexes):
            return indexes
        return Split(column, cut, *(build(part, half, size_limit * len(part) / size) for part, half in parts))

    return build(
        list(range(len(rows))),
        [_Range(_LOWEST_CUT, _HIGHEST_CUT) for _ in columns],
        _MAX_DUPLICATION * len(rows),
    )


def _get_hull(test: UnaryTest) -> _Range:
    """Return a range that has every value that passes `test`."""
    if test.is_negated or test.matches_null or not test.literals:
        return _Range(_LOWEST_CUT, _HIGHEST_CUT)
    starts: list[Cut] = [(1, value, 0) for value in test.values]
    ends: list[Cut] = [(1, value, 1) for value in test.values]
    for interval in test.intervals:
        starts.append(_LOWEST_CUT if interval.low is None else (1, interval.low, not interval.includes_low))
        ends.append(_HIGHEST_CUT if interval.high is None else (1, interval.high, interval.includes_high))
    return _Range(min(starts), max(ends))


def _covers_range(test: UnaryTest, hull: _Range, values: _Range) -> bool:
    """Return whether all of `values` certainly pass `test`, whose hull is `hull`."""
    if hull.start > values.start or hull.end < values.end:
        return False
    return test == MATCH_ALL or (
        not test.is_negated and not test.matches_null and len(test.values + test.intervals) == 1
    )
