"""Tests how `read_records` resolves dates, amounts and currencies by a file's locale or its other cells."""

import pytest

from neuron_core.errors import UsageError
from solvers.tabular import read_records

NUMBER, DATE = {"type": "number"}, {"type": "string", "format": "date"}


@pytest.fixture
def read_column(tmp_path):
    """Return a function that reads `cells` as one column of a CSV file, and returns each value or error."""

    def write_and_read(cells, schema, locale=None):
        (tmp_path / "cells.csv").write_text("id;value\n" + "".join(f"a;{cell}\n" for cell in cells))
        records = read_records(tmp_path / "cells.csv", {"properties": {"value": schema}}, locale)
        return [record.error or record.payload["value"] for record in records]

    return write_and_read


@pytest.mark.parametrize(
    "cell",
    [
        "25/03/2026",
        "3/25/2026 12:00:00 AM",
        "2026-03-25 00:00:00",
        "2026-03-25T00:00:00.000Z",
        "March 25, 2026",
        "25. März 2026",
        "25 de marzo de 2026",
    ],
)
def test_date_converts_to_iso_8601(read_column, cell):
    assert read_column([cell], DATE) == ["2026-03-25"]


def test_timestamp_keeps_its_offset(read_column):
    schema = {"type": "string", "format": "date-time"}
    assert read_column(["25.03.2026 3:05 PM +03:00"], schema) == ["2026-03-25T15:05:00+03:00"]


def test_later_row_determines_date_order(read_column):
    assert read_column(["02/11/2026", "25/03/2026"], DATE) == ["2026-11-02", "2026-03-25"]


@pytest.mark.parametrize(
    ("cells", "schema", "message"),
    [
        (["02/11/2026"], DATE, "may be 2026-02-11 or 2026-11-02"),
        (["25/03/2026", "03/25/2026", "02/11/2026"], DATE, "may be 2026-02-11 or 2026-11-02"),
        (["31.02.2026"], DATE, "a day or month that does not exist"),
        (["2026-03-25 15:00"], DATE, "Remove the time of day (cell B2)"),
        (["2026-03-25 15:00"], DATE | {"format": "date-time"}, "such as +03:00 (cell B2)"),
        (["2026-03-25 15:00 GMT+3"], DATE | {"format": "date-time"}, "such as +03:00 (cell B2)"),
        (["25/03/26"], DATE, "four-digit year"),
        (["31/02/2026"], DATE, "must be a date"),
        (["1,250"], NUMBER, "may be 1.25 or 1250"),
        (["$400", "400", "£400"], NUMBER, "is in £, but cell B2 is in $"),
        (["US$4", "A$4"], NUMBER, "is in A$, but cell B2 is in US$"),
    ],
)
def test_ambiguous_cell_is_reported_by_address(read_column, cells, schema, message):
    error = read_column(cells, schema)[-1]
    assert message in error and f"(cell B{len(cells) + 1})" in error


@pytest.mark.parametrize(
    ("locale", "number", "day"),
    [("de", 1.25, "2026-11-02"), ("en-GB", 1250, "2026-11-02"), ("en_US", 1250, "2026-02-11")],
)
def test_locale_resolves_ambiguity(read_column, locale, number, day):
    assert read_column(["1,250"], NUMBER, locale) + read_column(["02/11/2026"], DATE, locale) == [number, day]


def test_unknown_locale_is_rejected(read_column):
    with pytest.raises(UsageError, match='"german" is not a locale'):
        read_column(["1"], NUMBER, "german")


def test_identifier_stays_text_if_type_allows(read_column):
    assert read_column(["+4930123456", "007", "+7"], {"type": ["integer", "string"]}) == [
        "+4930123456",
        "007",
        7,
    ]
