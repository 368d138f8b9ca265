"""Parses the text of a decision table's cells: DMN's simple unary tests, and the forms that analysts type."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from neuron_core.serialization.dates import DateKind, parse_date_value
from solvers.parsing.numbers import parse_amount
from solvers.rulebooks.decision_tables.model import MATCH_ALL, CellValue, Interval, UnaryTest
from solvers.rulebooks.decision_tables.regions import has_exhaustive_intervals
from solvers.tabular.cells import Cell
from solvers.tabular.notation import Notation, parse_date_candidates

type CellType = Literal["number", "date", "boolean", "string"]

_WILDCARDS = ("", "-", "–", "—", "−", "*")
_OPERATOR_SPELLINGS = {"≤": "<=", "=<": "<=", "≥": ">=", "=>": ">=", "≠": "!=", "<>": "!=", "==": "="}
_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}
_BOOLEAN_SPELLINGS = _BOOLEANS | {"y": True, "n": False}
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|[“„][^“”]*[”“]|'[^']*'|‘[^’]*’)"""
_NEGATION = re.compile(r"not\s*\((.*)\)", re.IGNORECASE | re.DOTALL)
_COMPARISON = re.compile(r"(<=|>=|=<|=>|<>|!=|==|[<>=≤≥≠])\s*(.*)", re.DOTALL)
_INTERVALS = (
    re.compile(r"([\[(\]])\s*(.+?)\s*(?:\.{2,3}|…)\s*(.+?)\s*([\])\[])"),
    re.compile(r"()(.+?)\s*(?:\.{2,3}|…|\sto\s|\s-\s|[–—])\s*(.+?)()"),
    re.compile(r"()([^-]*[\d%])-([^-]+)()"),
)
_DATE_CALL = re.compile(r'date\(\s*"(.*)"\s*\)|@"(.*)"')
_CONJUNCTION = re.compile(r"(?:(?<=\s)and\s|&&?)(?=\s*[<>=≤≥])", re.IGNORECASE)
# Unquoted text that is probably meant as a test, each with the syntax of that test.
_INFORMAL_TESTS = {
    r"^(any(thing)?|all|every(thing)?|otherwise|(every|any)thing else|else|default|(all |any )?others?"
    r"|any value|rest|n/a|--+)$": "- to match every value",
    r"^((not|non|except|excluding|other than)\s|!)|\s(except|but|not)\s": "not(a, b) to exclude values",
    r"\s(or|and|and/or|/)\s|[;|]|^(in\s*[(\[]|one of\s)|^[(\[{].*[)\]}]$|^[(\[{][^)\]}]*$|.\*$|^\*.": (
        "a, b to match any of several values"
    ),
}
_MAX_CELL_CHARACTERS = 32_767


class CellFormat(NamedTuple):
    """How the literals of one cell are read.

    Attributes:
        type: The type of the column's values, or None to take each literal's type from its spelling.
        options: The column's allowed strings, by their exact and their casefolded spelling. A cell that
            spells one is that string, whatever it contains.
        is_integer: Whether the column's values are integers.
        is_percentage: Whether they are percentages, so that `10%` is 10 and not 0.1.
        allows_decimal_comma: Whether `1,5` is a number. Otherwise it is ambiguous, since it may be a list.
        notation: What the file shows about its locale.
        cell: The cell in that file.
        date_kind: The kind of the column's values, if `type` is "date".
    """

    type: CellType | None = None
    options: Mapping[str, str] = {}
    is_integer: bool = False
    is_percentage: bool = False
    allows_decimal_comma: bool = False
    notation: Notation | None = None
    cell: Cell = Cell("", 1, 1)
    date_kind: DateKind = DateKind.DATE

    def find_option(self, text: str) -> str | None:
        """Return the option that `text` spells, or None."""
        return self.options.get(text) or self.options.get(text.casefold())


def parse_test(text: str, cell_format: CellFormat) -> UnaryTest:
    """Parse an input cell, such as `< 25`, `[25..99]`, `gold, silver`, `not(gold)` or `-`.

    Raises:
        ValueError: If `text` is invalid or ambiguous. The message does not name the cell.
    """
    if len(text) > _MAX_CELL_CHARACTERS:
        raise ValueError(f"the cell has more than {_MAX_CELL_CHARACTERS} characters")
    text = unicodedata.normalize("NFC", text).strip()
    if option := cell_format.find_option(text):
        return UnaryTest((option,))
    if text in _WILDCARDS:
        return MATCH_ALL
    negation = _NEGATION.fullmatch(text)
    content = negation[1].strip() if negation else text
    items = _split_list(content, cell_format)
    tests = [_parse_list_item(item, cell_format) for item in _join_options(items, cell_format)]
    if tests[1:] and any(test.is_negated for test in tests):
        raise ValueError(f'"{text}" has a negation inside a list. Write not(a, b)')
    # Without options, `Korea, Republic of` cannot be told from a list, so a list also matches its own text.
    if cell_format.type == "string" and not cell_format.options and items[1:] and '"' not in content:
        tests.append(UnaryTest((content,)))
    union = UnaryTest(
        tuple(value for test in tests for value in test.values),
        tuple(interval for test in tests for interval in test.intervals),
        bool(negation) != tests[0].is_negated,
    )
    if has_exhaustive_intervals(union, is_integer=cell_format.is_integer):
        raise ValueError(
            f'"{text}" matches {"no" if union.is_negated else "every"} value, since a comma means "or". '
            "Write a range as >= 10 and < 20, or - for every value"
        )
    return union


def parse_literal(text: str, cell_format: CellFormat) -> CellValue | None:
    """Parse one value, such as `$1,000`, `10%`, `2025-01-31`, `yes`, `gold`, `"a, b"` or `null`.

    Raises:
        ValueError: If `text` is ambiguous, or does not have the type of `cell_format`.
    """
    if option := cell_format.find_option(text):
        return option
    if text == "null":
        return None
    is_quoted = re.fullmatch(_QUOTED, text)
    content = re.sub(r'\\(["\\])', r"\1", text[1:-1]) if is_quoted else text
    match cell_format.type or detect_type(text):
        case "number":
            return _parse_number(content, cell_format)
        case "date":
            return _parse_date(content, cell_format)
        case "boolean" if content.casefold() not in _BOOLEAN_SPELLINGS:
            raise ValueError(f'"{content}" is not true, false, yes, no, Y or N')
        case "boolean":
            return _BOOLEAN_SPELLINGS[content.casefold()]
    return cell_format.find_option(content) or content


def detect_type(text: str) -> CellType:
    """Return the type that the spelling of the literal `text` implies."""
    if text.casefold() in _BOOLEANS:
        return "boolean"
    if len(text) > 5 and parse_date_candidates(_unwrap_date(text)):
        return "date"
    return (
        "number" if parse_amount(text.removesuffix("%").strip()) and not re.match(r"0\d", text) else "string"
    )


def is_boolean_column(texts: Iterable[str]) -> bool:
    """Return whether `texts` has a boolean, which may be `Y` or `N`, and no other value."""
    literals = {text.casefold() for text in texts}.difference(_WILDCARDS, ["null"])
    return bool(literals) and literals <= _BOOLEAN_SPELLINGS.keys()


def _split_list(text: str, cell_format: CellFormat) -> list[str]:
    """Split `text` at the commas and line breaks that are outside quotes, numbers and dates."""
    is_bare_list = re.fullmatch(r"\d+(,(?!0\d)\d+)+", text) and "." not in parse_amount(text)
    if is_bare_list and (cell_format.is_integer or text.count(",") > 1):
        return text.split(",")
    inner_comma = {"string": "(?!)", "date": r",(?= \d{4}\b(?![-/.]\d))"}.get(
        cell_format.type or "", r"(?<=\d),(?=\d)"
    )
    item_pattern = rf"\s*(?:{_QUOTED}\s*(?=[,\n]|$)|(?:{inner_comma}|[^,\n])+)"
    items = [item for match in re.findall(item_pattern, text) if (item := match.strip())]
    if not items:
        raise ValueError(f'"{text}" has no value')
    return items


def _join_options(items: list[str], cell_format: CellFormat) -> Iterator[str]:
    """Yield `items`, rejoining those that together spell an option, such as `Korea, Republic of`."""
    max_length = 1 + max((option.count(",") for option in cell_format.options), default=0) if items[1:] else 1
    start = 0
    while start < len(items):
        spellings = (
            (length, separator.join(items[start : start + length]))
            for length in range(min(max_length, len(items) - start), 1, -1)
            for separator in (", ", ",")
        )
        matches = (spelling for spelling in spellings if cell_format.find_option(spelling[1]))
        length, item = next(matches, (1, items[start]))
        start += length
        yield item


def _parse_list_item(text: str, cell_format: CellFormat) -> UnaryTest:
    if cell_format.find_option(text) or re.fullmatch(_QUOTED, text):
        return UnaryTest((parse_literal(text, cell_format),))
    if cell_format.type != "string" and len(operands := _CONJUNCTION.split(text)) > 1:
        return _parse_conjunction(text, operands, cell_format)
    if comparison := _COMPARISON.fullmatch(text):
        operator = _OPERATOR_SPELLINGS.get(comparison[1], comparison[1])
        if operator in ("=", "!="):
            return UnaryTest((_parse_operand(comparison[2], cell_format),), is_negated=operator == "!=")
        bound, is_closed = _parse_bound(comparison[2], cell_format), "=" in operator
        low, high = (None, bound) if "<" in operator else (bound, None)
        return UnaryTest(intervals=(Interval(low, high, is_closed, is_closed),))
    if text in _WILDCARDS or _NEGATION.fullmatch(text) or text.count('"') % 2:
        raise ValueError(f'"{text}" is not a value. If it is text, put it in quotes')
    if interval := _parse_interval(text, cell_format):
        return UnaryTest(intervals=(interval,))
    if cell_format.type != "string" and re.fullmatch(r"[1-9]\d{0,2}(,[1-9]\d\d)+", text):
        number, items = text.replace(",", ""), text.replace(",", ", ")
        raise ValueError(f'"{text}" may be a number or a list. Write {number} or {items}')
    return UnaryTest((_parse_operand(text, cell_format),))


def _parse_operand(text: str, cell_format: CellFormat) -> CellValue | None:
    """Parse a literal of a test. Raise ValueError if it is unquoted text that reads as a test itself."""
    value = parse_literal(text, cell_format)
    if isinstance(value, str) and not (cell_format.find_option(text) or re.fullmatch(_QUOTED, text)):
        for pattern, syntax in _INFORMAL_TESTS.items():
            if re.search(pattern, text, re.IGNORECASE):
                raise ValueError(f'"{text}" is ambiguous. Write {syntax}. If it is text, put it in quotes')
    return value


def _parse_conjunction(text: str, operands: list[str], cell_format: CellFormat) -> UnaryTest:
    """Parse `text`, such as `>= 10 and < 20`, whose `operands` are a lower and an upper bound."""
    tests = [_parse_list_item(operand.strip(), cell_format) for operand in operands]
    intervals = (interval for test in tests for interval in test.intervals)
    match sorted(intervals, key=lambda interval: interval.low is None):
        case [Interval(low, None, includes_low, _), Interval(None, high, _, includes_high)] if (
            len(operands) == 2
            and type(low) in ((int, float) if type(high) in (int, float) else (type(high),))
            and (low < high or (low == high and includes_low and includes_high))
        ):
            return UnaryTest(intervals=(Interval(low, high, includes_low, includes_high),))
    raise ValueError(f'"{text}" is not a range from a lower to a higher value, such as >= 10 and < 20')


def _parse_interval(text: str, cell_format: CellFormat) -> Interval | None:
    is_ordered = cell_format.type in ("number", "date")
    # In a number column, `65+` is an interval. `parse_amount` would read the plus as an accounting sign.
    if cell_format.type == "number" and text.endswith("+"):
        return Interval(_parse_bound(text[:-1].strip(), cell_format), None)
    patterns = _INTERVALS[: 3 if cell_format.type == "number" else 2 if is_ordered else 1]
    if not (match := next(filter(None, (pattern.fullmatch(text) for pattern in patterns)), None)):
        return None
    opening, low_text, high_text, closing = match.groups()
    if high_text.endswith("%") and not low_text.endswith("%"):
        low_text += "%"
    low, high = _parse_bound(low_text, cell_format), _parse_bound(high_text, cell_format)
    if isinstance(low, date) != isinstance(high, date) or low > high:
        raise ValueError(f'"{text}" is not an interval from a lower to a higher value')
    return Interval(low, high, opening in ("", "["), closing in ("", "]"))


def _parse_bound(text: str, cell_format: CellFormat) -> Any:
    bound = parse_literal(text, cell_format)
    if bound is None or isinstance(bound, str | bool):
        raise ValueError(f'only numbers and dates have an order, and "{text}" is not one in this column')
    return bound


def _parse_number(text: str, cell_format: CellFormat) -> int | float:
    if text.isascii() and text.isdigit() and len(text) < 16 and not cell_format.cell.currency:
        return int(text)
    digits, is_percent = text.removesuffix("%").strip(), text.endswith("%")
    candidates = parse_amount(digits)
    # `5-` is negative in accounting, but may be an incomplete interval here.
    if not candidates or text.endswith(("-", "+", "–")):
        raise ValueError(f'"{text}" is not a number. Write a value such as 25, < 25, [25..99] or 1, 2, 3')
    if "." not in candidates and "." not in digits and not cell_format.allows_decimal_comma:
        raise ValueError(f'"{text}" is ambiguous. Write a decimal as 1.5 and a list as 1, 5, or set locale')
    notation, cell = cell_format.notation or Notation(","), cell_format.cell._replace(text=digits)
    try:
        number = notation.resolve_number(cell, is_integer=cell_format.is_integer) or Decimal()
    except ValueError as error:
        raise ValueError(f"it {error}") from None
    if is_percent and not cell_format.is_percentage:
        number = number.scaleb(-2)
    if number == number.to_integral_value():
        return int(number)
    if Decimal(repr(float(number))) != number:
        raise ValueError(f'"{text}" has more than 15 significant digits')
    return float(number)


def _unwrap_date(text: str) -> str:
    """Return the date in DMN's `date("2025-01-31")` or `@"2025-01-31"`, or else `text`."""
    return (call[1] or call[2] or "") if (call := _DATE_CALL.fullmatch(text)) else text


def _parse_date(text: str, cell_format: CellFormat) -> date:
    notation = cell_format.notation or Notation(",")
    timestamp = notation.resolve_date(cell_format.cell._replace(text=_unwrap_date(text))) or ""
    if (kind := cell_format.date_kind) is not DateKind.DATE:
        if not (value := parse_date_value(timestamp or _unwrap_date(text))) or value.kind is not kind:
            raise ValueError(
                f'"{text}" is not {kind.description}. '
                "To compare calendar dates, test a definition that applies date() to this input"
            )
        return value.to_datetime()
    if len(day := timestamp.removesuffix("T00:00:00")) != len("2025-01-31"):
        raise ValueError(f'"{text}" is not a date such as 2025-01-31, without a time of day')
    return date.fromisoformat(day)
