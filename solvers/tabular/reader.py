"""Opens an input file, detects its format from its content, and validates each record against a schema."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Any, TextIO

from neuron_core.error_text import escape_unprintable
from neuron_core.schema.pydantic_models import SchemaMismatchError, validate_and_normalize
from neuron_core.schema.schema_view import SchemaView
from neuron_core.text_files import open_standard_input, open_text
from solvers.tabular.json_records import parse_json_document, parse_json_lines
from solvers.tabular.notation import Notation
from solvers.tabular.record import CODE_FENCE, MAX_RECORD_CHARACTERS, OVERSIZED_PLACEHOLDER, InputRecord
from solvers.tabular.sheet import Sheet, rank_header, read_csv_sheet, read_sheet
from solvers.tabular.sheet_records import convert_rows, map_columns
from solvers.tabular.source import is_workbook, read_source, split_sheet_name

# A JSON array may be one line of any length, so lines are read in chunks.
_CHUNK_CHARACTERS = 1 << 16
_MAX_DETECTION_LINES = 30
# The start of a multi-line object, or of a list that contains an object.
_JSON_DOCUMENT_START = re.compile(r'\{$|\[\s*($|\]$|\{)|\[\s*([\d"-]|null|true|false).*\{')


def read_records(
    source: str | os.PathLike[str], schema: dict[str, Any] | None = None, locale: str | None = None
) -> Iterator[InputRecord]:
    """Stream the records of a CSV, .xlsx, JSON Lines or JSON file.

    Args:
        source: The path of the file, or "-" for standard input. `book.xlsx#Orders` selects a worksheet.
        schema: The JSON Schema that each record must satisfy. It also gives the types of columns.
        locale: The locale of numbers and dates in cells, such as "de". By default, the cells must show it.

    Yields:
        Each record in order. An invalid record has an `error`, and the records after it are still read.

    Raises:
        UsageError: Before the first record, if the file cannot be read or its header is invalid.
    """
    file_name = "standard input" if source == "-" else os.fspath(source)
    path, sheet_name = split_sheet_name(file_name)
    with ExitStack() as stack:
        if source != "-" and is_workbook(path):
            sheet = read_sheet(read_source(path), path, sheet_name, schema)
            records = _convert_sheet(sheet, path, schema, locale)
        else:
            stream = stack.enter_context(open_standard_input() if source == "-" else open_text(path))
            records = _detect_format_and_parse(_read_chunks(stream), file_name, schema, locale)
        for record in records:
            error_message = record.error or (schema and _find_validation_error(schema, record.payload))
            yield (
                InputRecord(record.line, error=escape_unprintable(error_message)) if error_message else record
            )


def _convert_sheet(
    sheet: Sheet | None, file_name: str, schema: dict[str, Any] | None, locale: str | None
) -> Iterator[InputRecord]:
    if sheet:
        columns = map_columns(sheet.header, schema, file_name)
        yield from convert_rows(sheet.rows, columns, Notation(sheet.delimiter, locale))


def _find_validation_error(schema: dict[str, Any], payload: Any) -> str | None:
    try:
        validate_and_normalize(schema, payload)
    except SchemaMismatchError as misfit:
        return str(misfit)
    return None


def _read_chunks(stream: TextIO) -> Iterator[str]:
    """Yield chunks that end at a newline or the size limit. Leading `//` comments become blank lines."""
    while (chunk := stream.readline(_CHUNK_CHARACTERS)).endswith("\n") and re.match(r"\s*($|// )", chunk):
        yield "\n"
    while chunk:
        yield chunk
        chunk = stream.readline(_CHUNK_CHARACTERS)


def _detect_format_and_parse(
    chunks: Iterator[str], file_name: str, schema: dict[str, Any] | None, locale: str | None
) -> Iterator[InputRecord]:
    """Choose a parser from as few chunks as possible, because reading ahead from a pipe may block."""
    suffix = os.path.splitext(file_name)[1].lower()
    is_json = suffix in (".json", ".jsonl", ".ndjson")
    consumed_chunks: list[str] = []
    for chunk in chunks:
        consumed_chunks.append(chunk)
        if not (text := chunk.strip()) or CODE_FENCE.fullmatch(text):
            continue
        if suffix in (".csv", ".tsv") and text[0] not in "[{":
            break
        if _JSON_DOCUMENT_START.match(text) or (suffix == ".json" and re.match(r"\[|\{[^}]*[,\[{]$", text)):
            return parse_json_document(_blank_code_fences(chain(consumed_chunks, chunks)))
        if is_json or text[0] == "{":
            return parse_json_lines(_join_into_lines(_blank_code_fences(chain(consumed_chunks, chunks))))
        sheet = read_csv_sheet([(1, text)], schema)
        is_header = sheet and rank_header(sheet.header, SchemaView.from_schema(schema))[0]
        if is_header or len(consumed_chunks) > _MAX_DETECTION_LINES:
            break
    sheet = read_csv_sheet(_join_into_lines(chain(consumed_chunks, chunks)), schema)
    return _convert_sheet(sheet, file_name, schema, locale)


def _blank_code_fences(chunks: Iterator[str]) -> Iterator[str]:
    starts_line = True
    for chunk in chunks:
        yield "\n" if starts_line and CODE_FENCE.fullmatch(chunk) else chunk
        starts_line = chunk.endswith("\n")


def _join_into_lines(chunks: Iterator[str]) -> Iterator[tuple[int, str]]:
    line_number, line_length, parts = 0, 0, []
    for chunk in chain(chunks, ["\n"]):
        if (line_length := line_length + len(chunk)) <= MAX_RECORD_CHARACTERS:
            parts.append(chunk)
        if chunk.endswith("\n"):
            line_number += 1
            # Concatenated files have a byte-order mark in the middle, and DOS ends a file with Ctrl-Z.
            yield (
                line_number,
                f"{OVERSIZED_PLACEHOLDER}\n"
                if line_length > MAX_RECORD_CHARACTERS
                else "".join(parts).lstrip("\ufeff\x1a"),
            )
            line_length, parts = 0, []
