"""Splits a CSV file or a worksheet into its header and its data rows.

An export may have a title, notes or a Markdown fence above the header. So the first rows are split with each
delimiter, and the row that names the most declared fields is the header.
"""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice, tee, zip_longest
from typing import Any, NamedTuple

from neuron_core.schema.schema_view import SchemaView
from solvers.tabular.cells import Cell, Row
from solvers.tabular.record import CODE_FENCE, OVERSIZED_MESSAGE, OVERSIZED_PLACEHOLDER
from solvers.tabular.source import decode_workbook
lazy from solvers.tabular.workbook import read_worksheet

# The first never occurs, so "1,5" stays one cell in a file with one column. The comma is last so that it
# loses a tie, since numbers and titles also have commas.
_DELIMITERS = "\x1f\t;|,"
_MAX_HEADER_CANDIDATES = 30
_MAX_CELL_CHARACTERS = 1 << 24


class Sheet(NamedTuple):
    """A table's `header`, its data `rows` as a stream, and its `delimiter`, which is "" in a workbook."""

    header: Row
    rows: Iterator[Row]
    delimiter: str


def read_sheet(
    contents: str, file_name: str, sheet_name: str | None = None, schema: dict[str, Any] | None = None
) -> Sheet | None:
    """Find the table in `contents`, which `read_source` returned. Return None if the file has no rows.

    The field names of `schema` identify the header. `read_worksheet` describes the other arguments.
    """
    if not (data := decode_workbook(contents)):
        lines = (line.lstrip("\ufeff\x1a") + "\n" for line in contents.split("\n"))
        return read_csv_sheet(enumerate(lines, 1), schema)
    rows = read_worksheet(data, file_name, sheet_name)
    return _find_table({"": iter(rows)}, SchemaView.from_schema(schema))


def read_csv_sheet(lines: Iterable[tuple[int, str]], schema: dict[str, Any] | None) -> Sheet | None:
    """Find the table in the numbered `lines`, each with its newline, reading as few of them as possible."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    streams = map(_split_rows, tee(lines, len(_DELIMITERS)), _DELIMITERS, strict=True)
    return _find_table(dict(zip(_DELIMITERS, streams, strict=True)), SchemaView.from_schema(schema))


def normalize_name(name: str) -> str:
    """Return the form in which column and field names are compared: without case, spaces, `_` and `-`."""
    return re.sub(r"[\s_\-\u200b\ufeff]", "", name).casefold()


def rank_header(row: Row, view: SchemaView) -> tuple[bool, int, bool]:
    """Return whether `row` names every required field, how many fields it names, and whether it is wide."""
    names = {normalize_name(name) for cell in row.cells for name in (cell.text, cell.text.partition(".")[0])}
    matched_fields = {field for field in view.field_set.names if normalize_name(field) in names}
    is_complete = bool(matched_fields) and matched_fields.issuperset(view.definite.get("required", ()))
    return is_complete, len(matched_fields), _is_wide(row)


def _is_wide(row: Row) -> bool:
    """Return whether `row` fills several cells, which a title does not, or is the header of a narrow grid."""
    is_filled = [bool(cell.text) for cell in row.cells]
    return sum(is_filled) > 1 or is_filled == [False, True]


def _is_fence(row: Row) -> bool:
    return len(row.cells) == 1 and bool(CODE_FENCE.fullmatch(row.cells[0].text))


def _split_rows(lines: Iterator[tuple[int, str]], delimiter: str) -> Iterator[Row]:
    """Yield the rows that are not blank. After an unclosed quote, parsing resumes on the next line."""
    create_reader = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    pushed_back: deque[tuple[int, str]] = deque()
    row_lines: list[tuple[int, str]] = []

    def feed_lines() -> Iterator[str]:
        while line := pushed_back.popleft() if pushed_back else next(lines, None):
            row_lines.append(line)
            yield line[1]
        row_lines.append((0, ""))  # Reached only inside an unclosed quote, or at the end of the file.

    while True:
        row_lines.clear()
        try:
            if (texts := next(create_reader(feed_lines()), None)) is None:
                return
            if len(row_lines) > 1:
                trimmed_lines = [re.sub(rf'" +(?=[{delimiter}\n])', '"', text) for _, text in row_lines]
                next(create_reader(trimmed_lines, strict=True))
        except csv.Error:
            yield Row(row_lines[0][0], [], 'a quote is not closed. Close it, and write "" inside a cell')
            pushed_back.extendleft(line for line in reversed(row_lines[1:]) if line[0])
            continue
        if content := "".join(texts).strip():
            cells = [Cell(text.strip(), row_lines[0][0], column) for column, text in enumerate(texts, 1)]
            yield Row(row_lines[0][0], cells, OVERSIZED_MESSAGE if OVERSIZED_PLACEHOLDER in content else None)


def _find_table(streams: dict[str, Iterator[Row]], view: SchemaView) -> Sheet | None:
    """Choose the delimiter and the header, given the stream of rows that each delimiter produces."""
    first_rows: dict[str, list[Row]] = {delimiter: [] for delimiter in streams}
    best_rank = (False, 0, False)
    for next_rows in islice(zip_longest(*streams.values()), _MAX_HEADER_CANDIDATES):
        was_complete = best_rank[0]
        for delimiter, row in zip(streams, next_rows, strict=True):
            if row:
                first_rows[delimiter].append(row)
                best_rank = max(best_rank, rank_header(row, view))
        # A single matching name may be a title, so one more row is read before it is accepted.
        if was_complete or (best_rank[0] and best_rank[2]):
            break
    candidates = {delimiter: _select_candidates(rows, view) for delimiter, rows in first_rows.items()}
    if not (pairs := [(delimiter, row) for delimiter, rows in candidates.items() for row in rows]):
        return None
    pairs.sort(key=lambda pair: (pair[1].line, -len(pair[1].cells)))
    delimiter, header = max(pairs, key=lambda pair: rank_header(pair[1], view))
    if not rank_header(header, view)[1]:
        delimiter = max(candidates, key=lambda delimiter: sum(map(_is_wide, candidates[delimiter])))
        wide_rows = list(filter(_is_wide, candidates[delimiter]))
        is_table = len(wide_rows) > 1 and wide_rows[-1] in candidates[delimiter][-3:]
        delimiter, header = (delimiter, wide_rows[0]) if is_table else pairs[0]
    index = first_rows[delimiter].index(header)
    rows = chain(first_rows[delimiter][index + 1 :], streams[delimiter])
    is_fenced = any(map(_is_fence, first_rows[delimiter][:index]))
    return Sheet(header, _filter_rows(rows, header, is_fenced), delimiter)


def _select_candidates(rows: list[Row], view: SchemaView) -> list[Row]:
    """Return those of `rows` that may be the header. Rows that only introduce a Markdown fence may not."""
    start, end, *_ = [index for index, row in enumerate(rows) if _is_fence(row)] + [len(rows)] * 2
    is_fenced = start < len(rows) and not any(rank_header(row, view)[0] for row in rows[:start])
    return [
        row
        for row in (rows[start + 1 : end] if is_fenced else rows[:start])
        if not re.fullmatch(r'[\s,;|"]*|sep=.?', "".join(cell.text for cell in row.cells), re.IGNORECASE)
    ]


def _filter_rows(rows: Iterator[Row], header: Row, is_fenced: bool) -> Iterator[Row]:
    """Drop fences and repeated headers from `rows`, and mark the rows that are not part of the table."""
    names = [cell.text.casefold().split() for cell in header.cells]
    width = max(index for index, name in enumerate(names, 1) if name)
    is_outside_fence = False
    for row in rows:
        if _is_fence(row):
            is_outside_fence = is_fenced and not is_outside_fence
        elif is_outside_fence:
            yield row._replace(error="the row is after the Markdown fence that ends the table. Remove it")
        elif extra_cell := next((cell for cell in row.cells[width:] if cell.text), None):
            hint = "Name its column" if extra_cell.sheet else "Quote a cell that contains the delimiter"
            problem = f"the row has {extra_cell.column} cells but the header has {width}"
            yield row._replace(error=f"{problem} (cell {extra_cell.address}). {hint}")
        # Concatenated exports repeat the header. In a single column, such a row may be a value.
        elif width == 1 or [cell.text.casefold().split() for cell in row.cells] != names:
            yield row
