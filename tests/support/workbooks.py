"""Writes .xlsx workbooks for the tests of tables, input files and evaluation cases."""

import zipfile

from openpyxl import Workbook


def build_workbook(**rows_by_title):
    """Return a workbook with one worksheet for each keyword. A tuple is a value and its number format."""
    workbook = Workbook()
    workbook.remove(workbook.active)
    for title, rows in rows_by_title.items():
        sheet = workbook.create_sheet(title)
        for row_number, row in enumerate(rows, 1):
            for column_number, entry in enumerate(row, 1):
                value, number_format = entry if isinstance(entry, tuple) else (entry, None)
                cell = sheet.cell(row_number, column_number, value)
                cell.number_format = number_format or cell.number_format
    return workbook


def replace_in_workbook(path, old, new):
    """Replace the bytes `old` with `new` in each XML part of the workbook at `path`."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in content for content in parts.values())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content.replace(old, new))
