"""Tests `read_records` on CSV, JSON Lines and JSON files, including malformed and oversized ones."""

import json
import os
import sys
import tracemalloc

import pytest

from neuron_core.errors import UsageError
from solvers.tabular import read_records
from synapse_workers.workflow.definition import Workflow

FIELDS = {"name": "string", "unit_price": "number", "urgent": "boolean"}
ROWS = [
    {"name": "Zoë", "unit_price": 1234.5, "urgent": True},
    {"name": "007", "unit_price": -0.125, "urgent": False},
]
CSV = "name,unit_price,urgent\nZoë,1234.5,true\n007,-0.125,false\n"
FIRST_JSON, SECOND_JSON = map(json.dumps, ROWS)


def build_schema(fields):
    return Workflow(name="w", input=fields, routes=[], roles={"r": {}}).input


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(text, fields=FIELDS, encoding="utf-8", name="records"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return list(read_records(tmp_path / name, build_schema(fields)))

    return write_and_read


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        CSV,
        CSV.replace("\n", "\r\n\r\n,,\r\n"),
        CSV.replace(",", "\t").rstrip(),
        "Prices, by name\n\n" + CSV,
        CSV + "name,unit_price,urgent\n",
        "sep=;\nExport;;\n NAME ; Unit Price;Urgent;\nZoë;1.234,5;WAHR;\n007;-0,125;no;\n",
        '"name", "unit_price", "urgent"\n"Zoë", "1,234.50", "Yes"\n"007", "-.125", "0"\n',
        CSV.replace("unit_price", '"Unit\nPrice"') + 'name,"Unit\nPrice",urgent\n',
        '"Prices\nof March",,\n' + CSV,
        '"Prices\n' + CSV.replace("007", '"007"'),
        f"Here is the file:\n\n```csv\n{CSV}```\n",
        f"```jsonl\n{FIRST_JSON}\n{SECOND_JSON}\n```",
        f"~~~\n{json.dumps(ROWS, indent=2)}\n~~~\n",
        f"{FIRST_JSON}\r\n\r\n{SECOND_JSON}",
        f"[{FIRST_JSON}, {SECOND_JSON},]",
        "// exported\n" + json.dumps(ROWS, indent=2),
        "".join(json.dumps(row, indent=2) + "\n" for row in ROWS),
    ],
)
def test_export_variants_give_same_records(read_content, text, encoding):
    assert [(record.payload, record.error) for record in read_content(text, encoding=encoding)] == [
        (row, None) for row in ROWS
    ]


@pytest.mark.parametrize(
    ("before", "bad", "after", "message"),
    [
        *(
            ("name,unit_price,urgent\nZoë,1234.5,true", bad, '"007",-0.125,false', message)
            for bad, message in [
                ("x,12 EUR,true", '"unit_price" must be a number'),
                ("x,NaN,true", "must be a number"),
                ("x,,true", '"unit_price" is required'),
                ("x,1,perhaps", "true or false"),
                ("x,1,5,true", "4 cells"),
                ('"x,1,true', "quote is not closed"),
            ]
        ),
        *(
            (before, bad + comma, after, message)
            for before, comma, after in [
                (f"\n{FIRST_JSON}", "", SECOND_JSON),
                (f"[\n{FIRST_JSON},", ",", f"{SECOND_JSON}]"),
            ]
            for bad, message in [
                ('{"name": "x"', "not valid JSON"),
                ('{"name": "x}', "not valid JSON"),
                ('{"name": NaN}', "NaN"),
                ('{"name": 1, "name": 2}', "twice"),
                ("[1]", "must be a JSON object"),
                (FIRST_JSON.replace("1234.5", '"1"'), "must be a number"),
            ]
        ),
    ],
)
def test_invalid_record_reports_line_and_keeps_others(read_content, before, bad, after, message):
    first, invalid, last = read_content(f"{before}\n{bad}\n{after}\n")
    assert [first.payload, last.payload] == ROWS
    assert (invalid.line, invalid.payload, last.line) == (3, None, 4)
    assert message in invalid.error


def test_format_is_detected_after_invalid_first_line(read_content):
    assert [record.payload for record in read_content(f"oops\n{FIRST_JSON}\n")] == [None, ROWS[0]]


def test_truncated_list_is_reported(read_content):
    assert "may be truncated" in read_content(f"[{FIRST_JSON},")[-1].error


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("x;n\na;1,234", [None]),
        ("x,n\na,1.250 €", [None]),
        ("x;n\na;1.250 €\nb;2,50 €", [1250, 2.5]),
        ("x;n\na;1.234", [None]),
        ("x;n\na;1.234\nb;2,5", [1234, 2.5]),
        ("x;n\na;1,234\nb;2.5", [1234, 2.5]),
        ("x,n\na,1.234", [1.234]),
        ('x,n\na,"1,234"\nb,7', [None, 7]),
        ("x;n\na;1,5\nb;2.5\nc;1,234", [1.5, 2.5, None]),
        ("n\n1,5\n1\u00a0234,5", [1.5, 1234.5]),
    ],
)
def test_decimal_separator_is_inferred_or_ambiguous(read_content, text, numbers):
    records = read_content(text, {"n": "number"})
    assert [record.payload and record.payload["n"] for record in records] == numbers
    assert all("is ambiguous" in record.error for record in records if record.error)


@pytest.mark.parametrize("fields", [{"text": "string"}, None])
def test_line_break_in_header_creates_no_record(read_content, fields):
    [record] = read_content('text,"Wage\n(2024)",city\nhello,12,Oslo\n', fields)
    assert (record.line, record.payload) == (3, {"text": "hello", "Wage (2024)": "12", "city": "Oslo"})


@pytest.mark.parametrize("fields", [{"text": "string"}, None])
def test_fence_ends_table_unless_quoted(read_content, fields):
    code, after = read_content('```\ntext\n"Run\n```\nls\n```\n"\n```\nAnything else?\n', fields)
    assert (code.payload, after.line, after.payload) == ({"text": "Run\n```\nls\n```"}, 9, None)


def test_repeated_column_becomes_list(read_content):
    text = "text,Labels,Labels,n,n\nFix,backend,urgent,1,2\nAdd,,,,3\n"
    assert [record.payload for record in read_content(text, {"text": "string", "n": ["integer"]})] == [
        {"text": "Fix", "Labels": ["backend", "urgent"], "n": [1, 2]},
        {"text": "Add", "Labels": [], "n": [3]},
    ]


AMOUNTS = {
    **{"$400.00": 400, "(30.00)": -30, "5.00-": -5, "−7.50": -7.5, "($1,200)": -1200, "$ (2.50)": -2.5},
    **{"-£3": -3, "US$-4": -4, "1.234,50- €": -1234.5, "R$ 9,90": 9.9, "$ -": 0, "6.00+": 6, "- 8": -8},
    **{"１２．５": 12.5, "1\u2009234": 1234},
    **dict.fromkeys(["(-5)", "-5-", "5$5", "$5€", "50¢", "5.00 DR", "12%", "-", "$", "(5", "5-6", "2²"]),
}


@pytest.mark.parametrize(("text", "expected"), AMOUNTS.items())
def test_accounting_notation_is_parsed(read_content, text, expected):
    [record] = read_content(f"x;n\na;{text}\n", {"n": "number"})
    assert (record.payload and record.payload["n"]) == expected


def test_total_row_needs_both_label_and_sum(read_content):
    records = read_content("who,n\na,1.1\nTotal SA,2.2\nb,3.3\nTotal:,6.6\n", {"n": "number"})
    assert [record.line for record in records if record.error] == [5]
    assert "total of those above" in records[-1].error


def test_cells_convert_to_declared_types(read_content):
    fields = {
        "id": "integer",
        "tags": ["string"],
        "who": {"tier": {"enum": ["gold"]}},
        "n": {"type": ["number", "null"]},
    }
    [record] = read_content('ID,Tags,Who.Tier,n,Note\n3.0,"[""a""]",Gold,,"two\nlines, 5"\n', fields)
    assert record.payload == {
        "id": 3,
        "tags": ["a"],
        "who": {"tier": "gold"},
        "n": None,
        "Note": "two\nlines, 5",
    }
    assert "whole number" in read_content("id\n3.5", {"id": "integer"})[0].error


@pytest.mark.parametrize("text", ["a,b\n1,2\n", "My export\n\na;b\n1;2\n"])
def test_cells_are_strings_without_schema(read_content, text):
    assert [record.payload for record in read_content(text, None)] == [{"a": "1", "b": "2"}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\nname,unit_prise,urgent\na,1,true", r'records:2: .* no column "unit_price".* "unit_prise"'),
        ("name,Name,unit_price,urgent\n", 'two columns map to the field "name"'),
    ],
)
def test_invalid_header_raises_with_cause(read_content, text, message):
    with pytest.raises(UsageError, match=message):
        read_content(text)


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ('{"name": "', f'"}}\n{FIRST_JSON}\n'),
        ('[{"name": "', f'"}},\n{FIRST_JSON}]'),
        (CSV.partition("Z")[0], f",1,true\n{CSV.split()[1]}"),
    ],
)
def test_oversized_record_is_rejected_in_bounded_memory(tmp_path, start, end):
    with (tmp_path / "big").open("w") as file:
        file.writelines([start, *["x" * 1_000_000] * 60, end])
    tracemalloc.start()
    try:
        big, small = read_records(tmp_path / "big", build_schema(FIELDS))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "too large" in big.error and (small.line, small.payload) == (big.line + 1, ROWS[0])
    assert peak < 40_000_000


@pytest.mark.parametrize("shift", range(8))
def test_string_may_span_chunk_boundary(read_content, shift):
    rows = [{"name": "x" * (65_520 + shift) + '\\"{ ]\\'}, {"name": " "}]
    assert [record.payload for record in read_content(json.dumps(rows), {"name": "string"})] == rows


def test_long_single_line_list_is_parsed(read_content):
    rows = [{"name": f'a\\"}}, {{{index}' * 9} for index in range(3000)]
    assert [record.payload for record in read_content(json.dumps(rows), None)] == rows


@pytest.mark.parametrize(
    "start", [f"{FIRST_JSON}\n", f"[{FIRST_JSON},\n", "name,unit_price,urgent\nZoë,1234.5,true\n"]
)
def test_stdin_record_is_yielded_before_end_of_input(monkeypatch, start):
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor) as stdin, open(write_descriptor, "wb", buffering=0) as pipe:
        monkeypatch.setattr(sys, "stdin", stdin)
        pipe.write(start.encode())
        records = read_records("-", build_schema(FIELDS))
        assert next(records).payload == ROWS[0]
        records.close()
        assert not stdin.closed


@pytest.mark.parametrize("title", ["", "Prices\n", "Prices, March\n"])
def test_decimal_comma_is_not_delimiter_without_schema(read_content, title):
    records = read_content(f"{title}low;high\n1,5;2,5\n3,5;4,5\n", None)
    assert [record.payload for record in records] == [
        {"low": "1,5", "high": "2,5"},
        {"low": "3,5", "high": "4,5"},
    ]


@pytest.mark.parametrize("title", ["Problem\n\n", "Problem,\n"])
def test_title_may_equal_only_field_name(read_content, title):
    [record] = read_content(f"{title}id,problem\n1,late\n", {"problem": "string"})
    assert record.payload == {"id": "1", "problem": "late"}


def test_file_without_header_is_rejected(read_content):
    with pytest.raises(UsageError, match='no column "name"'):
        read_content(CSV.partition("\n")[2])


def test_wide_header_is_not_truncated(read_content):
    names = [f"question_{index}".ljust(200, "x") for index in range(600)]
    [record] = read_content(",".join(names) + "\n" + "yes," * 599 + "yes\n", None)
    assert list(record.payload) == names


def test_list_with_too_many_items_is_rejected(read_content):
    large, small = read_content('[{"name": [' + "1," * 4_300_000 + f"1]}},\n{FIRST_JSON}]")
    assert "too large" in large.error and small.payload == ROWS[0]
