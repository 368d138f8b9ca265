"""Reads one worksheet of an .xlsx workbook into rows of typed cells."""

import io
import re
import warnings
import zipfile
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import product
from typing import Any

from openpyxl import load_workbook
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from neuron_core.errors import UsageError
from solvers.tabular.cells import Cell, Row

_MAX_UNCOMPRESSED_BYTES = 50 << 20
_MAX_CELLS = 1_000_000
_CURRENCY_FORMAT = re.compile(r"\[\$([^-\]]+)|(?<![\[_])([$£¥\u20a0-\u20c0])")


class _SheetParser(WorkSheetParser):  # type: ignore[misc]
    """openpyxl's streaming parser, which alone gives cached values, formulas and merges in one pass."""

    def parse_cell(self, element: Any) -> tuple[dict[str, Any], bool]:
        return super().parse_cell(element), element.find(FORMULA_TAG) is not None


def read_worksheet(data: bytes, file_name: str, sheet_name: str | None) -> list[Row]:
    """Return the rows of the worksheet `sheet_name`, or by default of the only visible one that has data.

    Raises:
        UsageError: If `data` is not a workbook or exceeds a limit, or the worksheet is missing or ambiguous.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive, warnings.catch_warnings(action="ignore"):
            if sum(entry.file_size for entry in archive.infolist()) > _MAX_UNCOMPRESSED_BYTES:
                raise ValueError(f"it exceeds {_MAX_UNCOMPRESSED_BYTES >> 20} MiB when uncompressed")
            # A library that cannot calculate stores 0 for each formula, and requests a recalculation.
            is_uncalculated = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
            workbook = load_workbook(io.BytesIO(data), read_only=True, keep_links=False)
            rows_by_title = {
                sheet.title: rows
                for sheet in workbook.worksheets
                if (
                    sheet.title.lower() == sheet_name.lower()
                    if sheet_name
                    else sheet.sheet_state == "visible"
                )
                and (rows := _read_rows(sheet, is_uncalculated))
            }
    except Exception as error:  # openpyxl has no base class for the errors of a damaged file.
        raise UsageError(f"cannot read {file_name} as an .xlsx workbook: {error}. Save it as CSV.") from None
    if len(rows_by_title) == 1 or not (rows_by_title or sheet_name):
        return next(iter(rows_by_title.values()), [])
    titles = list(rows_by_title or workbook.sheetnames)
    problem = f'no sheet "{sheet_name}" with data' if sheet_name else "several sheets"
    raise UsageError(f'{file_name} has {problem}. Select one of {titles}, as in "{file_name}#{titles[0]}".')


def format_workbook(data: bytes) -> str:
    """Return the title and the tab-separated rows of each worksheet of a valid workbook."""
    lines = []
    for sheet in load_workbook(io.BytesIO(data), read_only=True, keep_links=False).worksheets:
        lines += [
            sheet.title,
            *("\t".join(cell.text for cell in row.cells) for row in _read_rows(sheet, False)),
        ]
    return "\n".join(lines)


def _read_rows(sheet: Any, is_uncalculated: bool) -> list[Row]:
    workbook = sheet.parent
    grid: dict[int, dict[int, Cell]] = {}
    with sheet._get_source() as source:
        formats = workbook.epoch, workbook._date_formats, workbook._timedelta_formats
        parser = _SheetParser(source, sheet._shared_strings, True, *formats)
        for line, entries in parser.parse():
            for fields, is_formula in entries:
                cell = _build_cell(ReadOnlyCell(sheet, **fields), sheet.title, is_formula, is_uncalculated)
                if cell.text:
                    grid.setdefault(line, {})[cell.column] = cell
    width = max(map(max, grid.values()), default=0)
    merged_ranges = parser.merged_cells.mergeCell if parser.merged_cells else []
    merged_cell_count = sum(area.size["rows"] * min(area.size["columns"], width) for area in merged_ranges)
    if max(len(grid) * width, merged_cell_count) > _MAX_CELLS:
        raise ValueError(f'the sheet "{sheet.title}" exceeds {_MAX_CELLS:,} cells')
    for area in merged_ranges:
        # A merged cell that is alone in its row is a title, and is not repeated.
        if len(cells := grid.get(area.min_row, {})) > 1 and (anchor := cells.get(area.min_col)):
            lines, columns = range(area.min_row, area.max_row + 1), range(area.min_col, area.max_col + 1)
            for line, column in product(filter(grid.__contains__, lines), columns[:width]):
                grid[line][column] = anchor
    return [
        Row(
            line,
            [cells.get(column) or Cell("", line, column, sheet.title) for column in range(1, width + 1)],
            f'row {line} of the sheet "{sheet.title}" is hidden or filtered out. Show it, or delete it'
            if parser.row_dimensions.get(str(line), {}).get("hidden") in ("1", "true")
            else None,
        )
        for line, cells in grid.items()
    ]


def _build_cell(source: Any, title: str, is_formula: bool, is_uncalculated: bool) -> Cell:
    value, currency = source.value, ""
    if is_formula and source.data_type == "n" and (value is None or (is_uncalculated and value == 0)):
        kind, text = "error", "a formula without a saved result. Open and save the workbook to calculate it"
    elif source.data_type == "e":
        kind, text = "error", f"the error {value}"
    elif isinstance(value, bool):
        kind, text = "boolean", str(value).lower()
    elif isinstance(value, int | float):
        # A spreadsheet has 15 significant digits, so that 0.1 + 0.2 is 0.3.
        kind, text = "number", f"{Decimal(f'{value:.15g}' if isinstance(value, float) else value):f}"
        if re.fullmatch("00+", source.number_format):
            text = text.zfill(len(source.number_format))
        if match := _CURRENCY_FORMAT.search(source.number_format):
            currency = match[1] or match[2]
    elif isinstance(value, date):
        kind, text = "date", value.isoformat().removesuffix("T00:00:00")
    elif isinstance(value, timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        kind, text = "text", f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    else:
        kind, text = "text", value.isoformat() if isinstance(value, time) else (value or "").strip()
    return Cell(text, source.row, source.column, title, kind, currency)
