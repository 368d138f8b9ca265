"""Loads an entry of a rulebook's `[decision_tables]` from a CSV file or a workbook."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Any, get_args

from neuron_core.conditions import Expression
from neuron_core.conditions.tree import (
    Constant,
    FieldReference,
    Node,
    Operation,
    find_references,
    format_field_path,
)
from neuron_core.error_text import format_suggestion_or_choices
from neuron_core.serialization.dates import DateKind, get_allowed_kinds
from solvers.extraction.facts import Fact
from solvers.rulebooks.decision_tables.cells import (
    CellFormat,
    CellType,
    detect_type,
    is_boolean_column,
    parse_literal,
    parse_test,
)
from solvers.rulebooks.decision_tables.config import DecisionTableConfig
from solvers.rulebooks.decision_tables.model import DecisionTable, HitPolicy, OutputColumn, Row, UnaryTest
from solvers.rulebooks.rules import Rules
from solvers.rulebooks.type_inference import TypeInference
from solvers.tabular.cells import Cell
from solvers.tabular.notation import Notation
from solvers.tabular.sheet import normalize_name, read_sheet
from solvers.tabular.source import split_sheet_name

_TEXT_KEYS = ("file", "hit_policy", "sheet", "locale")
_KEYS = tuple(DecisionTableConfig.model_fields)
_TEST_SYNTAX = re.compile(r"(?:[<>≤≥]=?\s*\W?\d[^a-z]*|[\[(\]].+\.\..+[\])\[]|not\(.*\))")
_LITERAL_TYPES: dict[type, CellType] = {
    int: "number",
    float: "number",
    date: "date",
    bool: "boolean",
    str: "string",
}
_LITERAL = re.compile(r"\d+(?:[.,/-]\d+)*")


@dataclass(frozen=True)
class _Column:
    """A column's `name` in the header, its `cells`, and the expression that it tests if it is an input."""

    name: str
    cells: list[Cell]
    expression: Expression | None


def load_decision_table(
    name: str, entry: Any, rules: Rules, table_names: Collection[str], read_file: Callable[[str], str]
) -> DecisionTable:
    """Load the decision table `name`.

    Args:
        name: Its key in `[decision_tables]`.
        entry: Its value there, as JSON data.
        rules: The rest of the rulebook, without decision tables or circular definitions.
        table_names: The names of all the decision tables.
        read_file: Returns the contents of a file, as `read_source` does.

    Raises:
        ValueError: If `entry`, the header or a cell is invalid. The message names the cell.
        UsageError: If the file cannot be read.
    """
    entry = _validate_entry({"file": entry} if isinstance(entry, str) else entry)
    file, sheet_name = split_sheet_name(entry["file"])
    # A definition that reads this table, such as `fee = "terms.fee"`, cannot be its input.
    input_names = [
        other for other in (*rules.facts, *rules.definitions, *table_names)
        if other != name and name not in rules.get_dependencies([other])
    ]  # fmt: skip
    schema: dict[str, Any] = {"properties": {input_name: {} for input_name in input_names}}
    sheet = read_sheet(read_file(file), file, entry.get("sheet", sheet_name), schema)
    if not (sheet and (rows := list(sheet.rows))):
        raise ValueError(f"{file} has no rows. Give it a header, and a row under it")
    for row in (sheet.header, *rows):
        if row.error:
            raise ValueError(f"{file}:{row.line}: {row.error}")
    columns: dict[str, _Column] = {}
    ignored_names = {normalize_name(title): title for title in entry.get("ignore_columns", ())}
    if unknown_names := ignored_names.keys() - map(normalize_name, sheet.header.names):
        hint = format_suggestion_or_choices(title := ignored_names[min(unknown_names)], sheet.header.names)
        raise ValueError(f'ignore_columns has "{title}", which is not a column of {file}. {hint}')
    for index, (title, header_cell) in enumerate(zip(sheet.header.names, sheet.header.cells, strict=True)):
        blank = header_cell._replace(text="")
        cells = [row.cells[index] if index < len(row.cells) else blank._replace(row=row.line) for row in rows]
        if normalize_name(title) not in ignored_names and (title or any(cell.text for cell in cells)):
            if not title or normalize_name(title) in columns:
                raise ValueError(f"cell {header_cell.address} of {file}: each column needs a name of its own")
            columns[normalize_name(title)] = _Column(title, cells, _parse_header(title, input_names, rules))
    inputs = [column for column in columns.values() if column.expression]
    outputs = [column for column in columns.values() if not column.expression]
    if not inputs:
        hint = format_suggestion_or_choices(outputs[0].name if outputs else "", input_names)
        raise ValueError(f"{file} has no input: no column is named after a fact or a definition. {hint}")
    policy: HitPolicy = entry.get("hit_policy", "unique")
    if not outputs and policy != "count":
        raise ValueError(f"{file} has no output: every column is named after a fact or a definition")
    if policy in ("sum", "min", "max") and len(outputs) > 1:
        raise ValueError(_describe_extra_outputs(name, outputs, policy, file))
    parser = _ColumnParser(file, Notation(sheet.delimiter, entry.get("locale")), input_names)
    parser.allows_decimal_comma = sheet.delimiter == ";" or "locale" in entry
    type_inference = TypeInference(rules)
    for column in columns.values():
        parser.observe_column(column)
    tests = [
        parser.parse_input(
            column,
            type_inference.infer_type(column.expression.tree),
            is_fact=next(find_references(column.expression.tree)).path[0] in rules.facts,
        )
        for column in inputs
        if column.expression
    ]
    results = {column.name: parser.parse_output(column, policy, len(outputs)) for column in outputs}
    return DecisionTable(
        source=file,
        inputs=tuple(column.expression for column in inputs if column.expression),
        outputs=tuple(_build_outputs(results, entry)),
        rows=tuple(
            Row(
                row.line,
                tuple(column[index] for column in tests),
                tuple(Constant(column[index]) for column in results.values()),
                tuple(column.cells[index].address for column in inputs),
            )
            for index, row in enumerate(rows)
        ),
        hit_policy=policy,
        default=_parse_default(entry, list(results)),
    )


def _describe_extra_outputs(name: str, outputs: list[_Column], policy: HitPolicy, file: str) -> str:
    """Name each of `outputs` except the one that the table `name` most probably aggregates."""

    def rank_output(column: _Column) -> tuple[bool, bool]:
        is_numeric = all(detect_type(cell.text) == "number" for cell in column.cells)
        return normalize_name(column.name) == normalize_name(name), is_numeric

    output = max(reversed(outputs), key=rank_output)
    extra_names = json.dumps([column.name for column in outputs if column is not output], ensure_ascii=False)
    return (
        f'the hit_policy "{policy}" needs one output column, but {file} has {extra_names[1:-1]} besides '
        f'"{output.name}". Name an input after its fact, or set ignore_columns = {extra_names}'
    )


def _validate_entry(entry: Any) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise ValueError('a decision table needs a file, such as file = "deductibles.xlsx"')
    for key, value in entry.items():
        if key not in _KEYS:
            raise ValueError(
                f'a decision table has no key "{key}". {format_suggestion_or_choices(key, _KEYS)}'
            )
        if key in _TEXT_KEYS and not isinstance(value, str):
            raise ValueError(f"{key} must be text, not {value!r}")
    titles = entry.get("ignore_columns", [])
    if not isinstance(titles, list) or not all(isinstance(title, str) for title in titles):
        raise ValueError(f'ignore_columns must be a list of column names, such as ["Notes"], not {titles!r}')
    if "file" not in entry:
        _validate_entry(None)
    if (policy := entry.get("hit_policy", "unique")) not in get_args(HitPolicy):
        raise ValueError(
            f'"{policy}" is not a hit_policy. {format_suggestion_or_choices(policy, get_args(HitPolicy))}'
        )
    if "priorities" in entry and policy not in ("priority", "collect"):
        raise ValueError(f'priorities needs the hit_policy "priority" or "collect", not "{policy}"')
    return entry


def _parse_header(title: str, input_names: list[str], rules: Rules) -> Expression | None:
    """Return the name or field, such as `policy.tier`, that the column `title` tests. None is an output."""
    root, *keys = (title,) if title in input_names else title.split(".")
    path: list[str] = []
    names = input_names
    fact = None
    for key in (root, *keys):
        matches = [name for name in names if normalize_name(name) == normalize_name(key)]
        if not matches and not path:
            return None
        if not matches and names:
            raise ValueError(
                f'the column "{title}" names no field. {format_suggestion_or_choices(key, names)}'
            )
        path.append(key if key in matches or not matches else matches[0])
        fields = (
            {field.name: field for field in fact.fields} if fact else rules.facts if len(path) == 1 else {}
        )
        fact = fields.get(path[-1])
        names = [field.name for field in fact.fields] if fact else []
    return Expression(format_field_path(tuple(path)), FieldReference(tuple(path)))


class _ColumnParser:
    """Parses the columns of `file`, whose numbers and dates share one `notation`."""

    def __init__(self, file: str, notation: Notation, input_names: list[str]) -> None:
        self._file, self._notation, self._input_names = file, notation, input_names
        self.allows_decimal_comma = False

    def observe_column(self, column: _Column) -> None:
        """Record what the literals in `column` show about the file's locale."""
        texts = {cell.text for cell in column.cells if cell.kind == "text"}
        for literal in {
            literal for text in texts for literal in _LITERAL.findall(text) if not literal.isdigit()
        }:
            if len(re.findall(r"[./-]", literal)) == 2:
                self._notation.observe_date(Cell(literal, 0, 0))
            if literal.endswith(",000") and not self.allows_decimal_comma:
                literal += ".0"  # Nobody writes the number one as 1,000.
            if self.allows_decimal_comma or "." in literal or not column.expression:
                self._notation.observe_number(Cell(literal, 0, 0))

    def parse_input(self, column: _Column, input_type: Fact, *, is_fact: bool) -> list[UnaryTest]:
        """Return the test in each cell of `column`, whose values have `input_type`.

        With `is_fact`, the options of `input_type` are declared, so any other value in a cell is an error.
        """
        schema = input_type.schema
        if input_type.type in ("array", "object"):
            raise ValueError(
                f'the column "{column.name}" of {self._file} must be a number, date, text or boolean'
            )
        date_kinds = get_allowed_kinds(schema)
        declared_type: Any = "date" if date_kinds else input_type.type
        options = [option for option in input_type.options if isinstance(option, str)]
        if options and {detect_type(option) for option in options} == {"date"}:
            declared_type, options = "date", []
        cell_format = CellFormat(
            type=declared_type or self._detect_input_type(column),
            options={spelling(option): option for spelling in (_fold_text, str) for option in options},
            is_integer="integer" in schema.get("type", ()),
            is_percentage=schema.get("maximum") == 100
            or bool(re.search(r"percent|pct|%", f"{column.name} {schema.get('x-unit')}".casefold())),
            allows_decimal_comma=self.allows_decimal_comma,
            notation=self._notation,
            date_kind=date_kinds[0] if date_kinds else DateKind.DATE,
        )

        def parse_valid_test(text: str, cell_format: CellFormat) -> UnaryTest:
            test = parse_test(text, cell_format)
            for value in test.values if is_fact and input_type.options else ():
                if isinstance(value, str | int | float) and value not in input_type.options:
                    hint = format_suggestion_or_choices(str(value), map(str, input_type.options))
                    raise ValueError(f'"{input_type.name or column.name}" is never "{value}". {hint}')
            return test

        return self._parse_cells(column, cell_format, parse_valid_test)

    def parse_output(self, column: _Column, policy: HitPolicy, output_count: int) -> list[Any]:
        """Return the JSON value of each cell of `column`. Its type is that of most of its cells."""
        for cell in column.cells:
            if _TEST_SYNTAX.fullmatch(cell.text):
                hint = format_suggestion_or_choices(column.name, self._input_names)
                raise ValueError(
                    f'cell {cell.address} of {self._file}: "{cell.text}" is a test, but "{column.name}" '
                    f"is not a fact or a definition. {hint}"
                )
        is_numeric = policy in ("sum", "min", "max")
        texts = {cell.text for cell in column.cells} - {"", "null"}
        is_boolean = is_boolean_column(texts) and texts.isdisjoint("-*")
        types = Counter[CellType](["boolean"] if is_boolean else map(detect_type, texts))
        is_mostly_numeric = 2 * types["number"] >= len(texts) > 0 and not any(
            re.match(r"0\d", text) for text in texts
        )
        cell_type: CellType = (
            "number"
            if is_numeric or is_mostly_numeric
            else next(iter(types))
            if len(types) == 1
            else "string"
        )

        def parse_result(text: str, cell_format: CellFormat) -> Any:
            if not text and (cell_type != "string" or output_count == 1):
                raise ValueError(f'the output "{column.name}" is empty. Write a value, or null')
            value = parse_literal(text or "null", cell_format)
            if value is None and is_numeric:
                raise ValueError(f'the hit_policy "{policy}" needs a number, not null')
            return value.isoformat() if isinstance(value, date) else value

        cell_format = CellFormat(cell_type, allows_decimal_comma=True, notation=self._notation)
        return self._parse_cells(column, cell_format, parse_result)

    def _detect_input_type(self, column: _Column) -> CellType | None:
        if is_boolean_column(cell.text for cell in column.cells):
            return "boolean"
        types = Counter[CellType]()
        for text in {cell.text for cell in column.cells}:
            with suppress(ValueError):
                test = parse_test(text, CellFormat())
                types.update(_LITERAL_TYPES[type(literal)] for literal in test.literals)
        return max(types, key=lambda name: (types[name], name != "string", name), default=None)

    def _parse_cells[T](
        self, column: _Column, cell_format: CellFormat, parse_cell: Callable[[str, CellFormat], T]
    ) -> list[T]:
        parsed: dict[tuple[str, str, str], T] = {}
        for cell in column.cells:
            try:
                if cell.kind == "error":
                    raise ValueError(f"it has {cell.text}")
                if (key := (cell.text, cell.kind, cell.currency)) not in parsed:
                    parsed[key] = parse_cell(cell.text, cell_format._replace(cell=cell))
            except ValueError as error:
                raise ValueError(f"cell {cell.address} of {self._file}: {error}") from None
        return [parsed[cell.text, cell.kind, cell.currency] for cell in column.cells]


def _fold_text(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _build_outputs(results: dict[str, list[Any]], entry: dict[str, Any]) -> Iterator[OutputColumn]:
    """Yield the output columns. Without `priorities`, a value that first occurs earlier has priority."""
    priorities = entry.get("priorities")
    if priorities is None:
        is_ranked = entry.get("hit_policy") == "priority"
        priorities = {name: list(dict.fromkeys(values)) for name, values in results.items() if is_ranked}
    elif isinstance(priorities, list):
        priorities = {next(iter(results)): priorities}
    if not isinstance(priorities, dict) or not all(
        isinstance(values, list) for values in priorities.values()
    ):
        raise ValueError(
            f"priorities must be a list of outputs, or a table of such lists, not {priorities!r}"
        )
    for name, values in priorities.items():
        if name not in results:
            raise ValueError(
                f'priorities names no output "{name}". {format_suggestion_or_choices(name, results)}'
            )
        if unranked := set(map(repr, results[name])).difference(map(repr, values)):
            raise ValueError(f'priorities does not list the value {min(unranked)} of the output "{name}"')
    return (OutputColumn(name, tuple(priorities.get(name, ()))) for name in results)


def _parse_default(entry: dict[str, Any], output_names: list[str]) -> Node | None:
    if "default" not in entry:
        return None
    default = entry["default"]
    if entry.get("hit_policy") in ("collect", "count"):
        raise ValueError(f'the hit_policy "{entry["hit_policy"]}" takes no default')
    if len(output_names) == 1 and not isinstance(default, dict | list):
        return Constant(default)
    if len(output_names) == 1 or not isinstance(default, dict) or default.keys() != set(output_names):
        raise ValueError(
            f"default must have one value for each output ({', '.join(output_names)}), not {default!r}"
        )
    return Operation(
        "table", tuple(Constant(part) for name in output_names for part in (name, default[name]))
    )
