"""Maps the columns of a sheet to the fields of a schema, and converts each row to a record."""

import math
import re
from collections import Counter, deque
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

from neuron_core.error_text import escape_unprintable, find_closest_match
from neuron_core.errors import UsageError
from neuron_core.schema.schema_view import SchemaView
from solvers.tabular.cells import Row
from solvers.tabular.conversion import CellType
from solvers.tabular.notation import Notation
from solvers.tabular.record import InputRecord
from solvers.tabular.sheet import normalize_name

type Columns = dict[int, Column]

_MAX_LOOKAHEAD_ROWS = 1000
_TOTAL_LABEL = re.compile(r"(grand |sub-?)?(tota+l|sum|som|gesamt)", re.IGNORECASE)


class Column(NamedTuple):
    """A column that fills the field at `path`. Columns with the same name each give one item of a list."""

    path: tuple[str, ...]
    cell_type: CellType
    keeps_empty: bool
    is_list_item: bool


def map_columns(header: Row, schema: dict[str, Any] | None, file_name: str) -> Columns:
    """Return the column of each named cell of `header`, by index. Raise `UsageError` if it is invalid."""
    root = SchemaView.from_schema(schema)
    fields = {index: _resolve_field(name, root) for index, name in enumerate(header.names) if name}
    path_counts = Counter(path for path, _, _ in fields.values())
    parent_paths = {path[:length] for path in path_counts for length in range(1, len(path))}
    columns = {}
    for index, (path, view, is_required) in fields.items():
        cell_type, is_repeated = CellType(".".join(path), view), path_counts[path] > 1
        if path in parent_paths or (is_repeated and view.is_described and "array" not in cell_type.types):
            problem = f'two columns map to the field "{cell_type.name}". Rename or remove one.'
            raise build_line_error(file_name, header.line, problem)
        keeps_empty = is_required and (cell_type.allows_text or "null" in cell_type.types)
        cell_type = CellType(cell_type.name, view.get_child(0)) if is_repeated else cell_type
        columns[index] = Column(path, cell_type, keeps_empty, is_repeated)
    if header.error:
        raise build_line_error(file_name, header.line, f"the header is unreadable: {header.error}.")
    for name in root.definite.get("required", ()):
        if (name,) not in path_counts.keys() | parent_paths:
            match = find_closest_match(name, header.names)
            hint = f'Is "{match}" meant for it?' if match else f"It has: {', '.join(header.names)[:200]}."
            raise build_line_error(file_name, header.line, f'the header has no column "{name}". {hint}')
    return columns


def build_line_error(file_name: str, line: int, problem: str | None) -> UsageError:
    """Return the error for `problem` on a `line` of the file."""
    return UsageError(escape_unprintable(f"{file_name}:{line}: {problem}"))


def _resolve_field(name: str, view: SchemaView) -> tuple[tuple[str, ...], SchemaView, bool]:
    """Return the path and schema of a column such as `customer.tier`, and whether it is required."""
    head, _, tail = name.partition(".")
    parent = None if (key := _find_field(name, view)) else _find_field(head, view)
    if parent and "object" in view.get_child(parent).definite.get("type", "object") and tail:
        path, child, is_required = _resolve_field(tail, view.get_child(parent))
        return (parent, *path), child, is_required and parent in view.definite.get("required", ())
    return (key or name,), view.get_child(key or name), key in view.definite.get("required", ())


def _find_field(name: str, view: SchemaView) -> str | None:
    keys = (key for key in sorted(view.field_set.names) if normalize_name(key) == normalize_name(name))
    return name if name in view.field_set.names else next(keys, None)


def convert_rows(rows: Iterator[Row], columns: Columns, notation: Notation) -> Iterator[InputRecord]:
    """Yield a record for each of `rows`. Rows are read ahead only to resolve an ambiguous cell."""
    pending_rows: deque[Row] = deque()
    sums: dict[str, float] = {}
    # In a single column of numbers, its name can only be a repeated header.
    names = [cell_type.is_numeric and normalize_name(cell_type.name) for _, cell_type, *_ in columns.values()]

    def read_row() -> bool:
        if len(pending_rows) >= _MAX_LOOKAHEAD_ROWS or (row := next(rows, None)) is None:
            return False
        observe_row(row, columns, notation)
        pending_rows.append(row)
        return True

    notation.read_ahead = read_row
    while pending_rows or read_row():
        row = pending_rows.popleft()
        if len(row.cells) == 1 and [normalize_name(row.cells[0].text)] == names:
            continue
        try:
            yield InputRecord(row.line, _build_payload(row, columns, notation, sums))
        except ValueError as error:
            yield InputRecord(row.line, error=str(error))


def observe_row(row: Row, columns: Columns, notation: Notation) -> None:
    """Record in `notation` what the cells of `row` show about the file's locale."""
    for index, cell in enumerate([] if row.error else row.cells):
        if index in columns and columns[index].cell_type.is_numeric:
            notation.observe_number(cell)
        if index in columns and columns[index].cell_type.date_format:
            notation.observe_date(cell)


def _build_payload(row: Row, columns: Columns, notation: Notation, sums: dict[str, float]) -> dict[str, Any]:
    """Convert `row` and add its numbers to `sums`. Raise ValueError if it is invalid or a total."""
    if row.error:
        raise ValueError(row.error)
    payload: dict[str, Any] = {}
    for index, cell in enumerate(row.cells):
        if (column := columns.get(index)) and (cell.text or column.keeps_empty or column.is_list_item):
            parent = reduce(lambda fields, key: fields.setdefault(key, {}), column.path[:-1], payload)
            if column.is_list_item:
                items = parent.setdefault(column.path[-1], [])
                items += [column.cell_type.convert_cell(cell, notation)] if cell.text else []
            else:
                parent[column.path[-1]] = column.cell_type.convert_cell(cell, notation)
    numbers = {name: n for name, n in payload.items() if type(n) in (int, float) and abs(n) < 1e300}
    is_sum = any(math.isclose(number, sums.get(name, math.nan)) for name, number in numbers.items())
    if is_sum and any(_TOTAL_LABEL.match(cell.text) for cell in row.cells):
        raise ValueError("the row is the total of those above it, not a record. Remove it")
    sums |= {name: sums.get(name, 0) + number for name, number in numbers.items()}
    return payload
