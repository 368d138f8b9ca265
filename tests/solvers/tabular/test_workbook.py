"""Tests `read_records` on .xlsx workbooks."""

from datetime import date, datetime, time

import pytest

from neuron_core.errors import UsageError
from solvers.tabular import read_records
from tests.support.workbooks import build_workbook, replace_in_workbook

NUMBER, STRING, DATE = {"type": "number"}, {"type": "string"}, {"type": "string", "format": "date"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "book.xlsx"


def read_values(source, schema=NUMBER):
    """Return the field `value` of each record, or its error."""
    records = read_records(source, {"properties": {"value": schema}})
    return [record.error or record.payload["value"] for record in records]


@pytest.mark.parametrize(
    ("cell", "schema", "expected"),
    [
        (1.25, NUMBER, 1.25),
        (1.125, NUMBER, 1.125),
        (0.1 + 0.2, NUMBER, 0.3),
        ((0.15, "0%"), NUMBER, 0.15),
        ((1250, '#,##0 "€"'), {"type": "integer"}, 1250),
        ("1.234,5", NUMBER, 1234.5),
        (4930123456, STRING, "4930123456"),
        ((1067, "00000"), STRING, "01067"),
        (False, {"type": "boolean"}, False),
        (date(2026, 2, 1), DATE, "2026-02-01"),
        (datetime(2026, 2, 1, 9, 30), STRING, "2026-02-01T09:30:00"),
        (time(9, 30), STRING, "09:30:00"),
    ],
)
def test_typed_cell_converts_to_declared_type(path, cell, schema, expected):
    build_workbook(Data=[["Report"], [], ["id", "Value"], ["a", cell]]).save(path)
    assert read_values(path, schema) == [expected]


@pytest.mark.parametrize(
    ("cell", "schema", "message"),
    [
        ("#DIV/0!", STRING, "has the error #DIV/0!"),
        ("=1+1", NUMBER, "a formula without a saved result"),
        (date(2026, 2, 1), NUMBER, "must be a number"),
        (46054, DATE, "must be a date"),
        ("1.250", NUMBER, "is ambiguous"),
    ],
)
def test_invalid_cell_is_reported_by_address(path, cell, schema, message):
    build_workbook(Data=[["id", "value"], ["a", cell]]).save(path)
    [error] = read_values(path, schema)
    assert message in error and "(cell Data!B2)" in error


def test_formula_gives_cached_value_unless_placeholder(path):
    build_workbook(Data=[["value"], ["=1+1"], ["=2+2"]]).save(path)
    replace_in_workbook(path, b"1+1</f>", b"1+1</f><v>2</v>")
    replace_in_workbook(path, b"2+2</f>", b"2+2</f><v>0</v>")
    value, error = read_values(path)
    assert value == 2 and "without a saved result" in error


def test_currencies_of_number_formats_must_agree(path):
    build_workbook(Data=[["value"], [(4, '"$"0.00')], [(5, "[$$-409]0")], [(6, "[$£-809]0")]]).save(path)
    *amounts, error = read_values(path)
    assert amounts == [4, 5] and "is in £, but cell Data!A2 is in $" in error


def test_merged_cell_fills_its_range_but_title_does_not(path):
    workbook = build_workbook(Data=[["Report"], ["region", "city"], ["North", "Oslo"], [None, "Umeå"]])
    workbook["Data"].merge_cells("A1:B1")
    workbook["Data"].merge_cells("A3:A4")
    workbook.save(path)
    assert [record.payload for record in read_records(path)] == [
        {"region": "North", "city": "Oslo"},
        {"region": "North", "city": "Umeå"},
    ]


def test_hidden_row_is_reported_and_hidden_column_is_read(path):
    workbook = build_workbook(Data=[["id", "value"], ["a", 1], ["b", 2], ["c", 3]])
    workbook["Data"].row_dimensions[3].hidden = workbook["Data"].column_dimensions["B"].hidden = True
    workbook.save(path)
    first, error, last = read_values(path)
    assert (first, last) == (1, 3) and 'row 3 of the sheet "Data" is hidden' in error


def test_sheet_must_be_selected_if_several_are_visible(path):
    workbook = build_workbook(Old=[["value"], [1]], New=[["value"], [2]], Empty=[])
    workbook.save(path)
    with pytest.raises(UsageError, match=r"several sheets.*book.xlsx#Old"):
        read_values(path)
    with pytest.raises(UsageError, match='no sheet "Next"'):
        read_values(f"{path}#Next")
    workbook["New"].sheet_state = "hidden"
    workbook.save(path)
    assert (read_values(path), read_values(f"{path}#new")) == ([1], [2])


def test_truncated_workbook_is_rejected(path):
    build_workbook(Data=[["value"], [1]]).save(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(UsageError, match=r"cannot read .* as an \.xlsx workbook"):
        read_values(path)


def test_file_size_limit_is_enforced(path):
    path.write_bytes(b"PK\x03\x04" + bytes(10 << 20))
    with pytest.raises(UsageError, match="limit of 10 MiB"):
        read_values(path)


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        (lambda: b" " * (51 << 20), "50 MiB when uncompressed"),
        (lambda: b'<mergeCells><mergeCell ref="A2:XFD1048576"/></mergeCells>', "1,000,000 cells"),
    ],
)
def test_content_size_limit_is_enforced(path, suffix, message):
    build_workbook(Data=[["value"], [1]]).save(path)
    replace_in_workbook(path, b"</sheetData>", b"</sheetData>" + suffix())
    with pytest.raises(UsageError, match=message):
        read_values(path)
