"""Loads a rulebook's lookup table from a CSV file or a workbook."""

import re
import unicodedata
from pathlib import PurePath
from types import NoneType
from typing import Any, NamedTuple, Self

from neuron_core.errors import UsageError
from neuron_core.schema.shorthand import expand_value_schema
from solvers.tabular.cells import Cell, Row
from solvers.tabular.conversion import CellType, infer_schema
from solvers.tabular.notation import Notation
from solvers.tabular.sheet import read_sheet
from solvers.tabular.sheet_records import Columns, build_line_error, convert_rows, map_columns, observe_row
from solvers.tabular.source import split_sheet_name

_TEXT = {"type": "string"}


class TableFile(NamedTuple):
    """A `[tables]` entry that names a file.

    Attributes:
        file: The path of its .csv or .xlsx file, relative to the rulebook.
        rows: Whether the table is a list of rows, instead of being keyed by its first column.
        sheet: The name of its sheet, if the workbook has several.
        locale: The locale of its numbers and dates, such as "de".
        columns: The declared type of each column.
    """

    file: str
    rows: bool = False
    sheet: str | None = None
    locale: str | None = None
    columns: dict[str, Any] = {}  # noqa: RUF012

    @classmethod
    def from_toml(cls, value: Any) -> Self | None:
        """Parse a value of `[tables]`. Return None if it is a constant."""
        entry = {"file": value} if isinstance(value, str) and PurePath(value).suffix else value
        if not (isinstance(entry, dict) and "file" in entry and entry.keys() <= set(cls._fields)):
            return None
        file, sheet = split_sheet_name(str(entry["file"]))
        table = cls(**dict[str, Any](sheet=sheet) | entry)._replace(file=file)
        if type(table.columns) is not dict or {type(table.sheet), type(table.locale)} - {str, NoneType}:
            raise UsageError('sheet and locale must be text, and columns a table such as { zip = "string" }.')
        return table

    def load(self, contents: str, field_names: set[str], *, is_pinned: bool) -> Any:
        """Return the table in `contents`, from `read_source`, with columns spelled as in `field_names`.

        A keyed table is a dict of rows, or of cells if it has two columns, and a single column is a list. An
        invalid cell raises `UsageError`. So does an ambiguous one, unless the file `is_pinned` in a workflow.
        """
        contents = unicodedata.normalize("NFC", contents)
        try:
            return self._parse(contents, field_names, is_lenient=False)
        except UsageError:
            if not is_pinned:
                raise
        return self._parse(re.sub(r"\A(\s*)(?=[,;\t]\S)", r"\1_", contents), set(), is_lenient=True)

    def _parse(self, contents: str, field_names: set[str], *, is_lenient: bool) -> Any:
        sheet = read_sheet(contents, self.file, self.sheet, {"required": list(self.columns)})
        if not (sheet and (rows := list(sheet.rows))):
            raise UsageError(f"{self.file} has no rows. Give it a header, and a row under it.")
        for row in rows:
            if row.error:
                raise build_line_error(self.file, row.line, row.error)
        columns = self._map_columns(sheet.header, rows, field_names, is_lenient)
        notation = Notation(sheet.delimiter, self.locale, is_lenient=is_lenient)
        date_columns = {index: column for index, column in columns.items() if column.cell_type.date_format}
        for row in rows:
            observe_row(row, date_columns if is_lenient else columns, notation)
        key_name, *value_names = dict.fromkeys(column.path[0] for column in columns.values())
        table: dict[Any, dict[str, Any]] = {}
        for line, payload, error in convert_rows(iter(rows), columns, notation):
            if payload is None:
                raise build_line_error(self.file, line, error)
            key = str(payload.pop(key_name, "")) if value_names and not self.rows else line
            if not key or key in table:
                problem = f'"{key}" is a duplicate key' if key else "the first cell is empty"
                hint = f'A row is looked up by its "{key_name}". For a list of rows, add rows = true.'
                raise build_line_error(self.file, line, f"{problem}. {hint}")
            table[key] = payload
        if self.rows or not value_names:
            return list(table.values()) if self.rows else [row[key_name] for row in table.values() if row]
        return table if value_names[1:] else {key: row[value_names[0]] for key, row in table.items() if row}

    def _map_columns(self, header: Row, rows: list[Row], field_names: set[str], is_lenient: bool) -> Columns:
        """Return each named column that has data, the key first, with its declared or inferred type."""
        cells: dict[int, list[Cell]] = {}
        for index, cell in (entry for row in rows for entry in enumerate(row.cells) if entry[1].text):
            cells.setdefault(index, []).append(cell)
        if not is_lenient:
            cells = dict(sorted(cells.items()))
            if not (corner := header.cells[min(cells)]).text:  # The top-left cell of a grid.
                header.cells[min(cells)] = corner._replace(text="_")
        declared = {name: expand_value_schema(schema, name) for name, schema in self.columns.items()}
        properties = dict.fromkeys(field_names, _TEXT) | declared
        schema = {"properties": properties, "required": list(declared), "additionalProperties": _TEXT}
        columns = map_columns(header, schema, self.file)
        schemas = {index: infer_schema(cells[index]) for index in cells if index in columns}
        key_index = next(iter(schemas))
        if min(schemas) != min(columns) and not (self.rows or is_lenient):
            raise build_line_error(self.file, rows[0].line, "the first cell is empty, so the row has no key")
        name_schema = infer_schema([key_cell := header.cells[key_index]])
        if "format" in name_schema or name_schema == schemas[key_index] == {"type": "number"}:
            problem = f'the table starts with "{key_cell.text}", which is data. Add a header row.'
            raise build_line_error(self.file, header.line, problem)
        if not self.rows and "format" not in schemas[key_index]:
            schemas[key_index] = _TEXT
        for index, schema in schemas.items():
            if (name := columns[index].path[0]) not in declared:
                columns[index] = columns[index]._replace(cell_type=CellType(name, schema, is_inferred=True))
        return {index: columns[index]._replace(keeps_empty=False) for index in schemas}
