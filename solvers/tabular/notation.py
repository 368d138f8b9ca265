"""Resolves the numbers and dates whose meaning depends on a file's locale, such as 1,250 and 01/05/2025."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from functools import cache, lru_cache

lazy from babel import Locale, UnknownLocaleError
lazy from babel.dates import get_date_format, get_month_names
lazy from babel.numbers import get_decimal_symbol

from neuron_core.errors import UsageError
from solvers.parsing.numbers import parse_amount
from solvers.tabular.cells import Cell
lazy from solvers.extraction.mentions import parse_date

_MONTH_LANGUAGES = ("de", "fr", "es", "it", "pt", "nl", "sv", "da", "pl")
_NAMED_MONTH_DATE = re.compile(r"(\d\d?)\.?[ -](?:de )?([^\W\d]+)\.?[ -](?:de )?(\d{4})")
_TIME_SUFFIX = re.compile(
    r"(?:T|,? +)(\d\d?)(:\d\d(?::\d\d(?:\.\d+)?)?)\s*([AP]M)?\s*(Z|UTC|[+-]\d\d(?::?\d\d)?)?$", re.IGNORECASE
)
_CURRENCY = re.compile(r"[A-Z]{0,3}\$|[£¥\u20a0-\u20c0]")


@dataclass
class Notation:
    """The decimal separator, date order and currencies of one file, as its locale or its cells show them.

    Attributes:
        delimiter: The `Sheet.delimiter` of the file.
        locale: A locale such as "de" or "en-GB", which decides what would be ambiguous.
        is_lenient: Whether the file must load, as a stored workflow does. Its currencies may then differ, its
            delimiter implies its decimal separator, and an ambiguous date stays text.
        read_ahead: Observes one more row of a stream, and returns whether there was one.
    """

    delimiter: str = ""
    locale: str | None = None
    is_lenient: bool = False
    read_ahead: Callable[[], bool] = lambda: False

    def __post_init__(self) -> None:
        try:
            self._locale = Locale.parse(self.locale.replace("-", "_")) if self.locale else None
        except ValueError, UnknownLocaleError:
            raise UsageError(f'"{self.locale}" is not a locale. Write one such as "de" or "en-GB".') from None
        self._separators, self._date_orders = set[str](), set[str]()
        self._currencies: dict[int, tuple[str, Cell]] = {}
        if self._locale:
            pattern = get_date_format("short", self._locale).pattern
            self._date_orders.add("day" if pattern.index("d") < pattern.index("M") else "month")
            self._separators.add("," if get_decimal_symbol(self._locale) == "," else ".")

    def observe_number(self, cell: Cell) -> None:
        """Record the decimal separator of `cell`, if only one is possible."""
        if not self.locale and cell.kind == "text" and len(candidates := parse_amount(cell.text)) == 1:
            self._separators.update(candidates)

    def observe_date(self, cell: Cell) -> None:
        """Record the order of day and month in `cell`, if only one is possible."""
        if not self.locale and len(candidates := parse_date_candidates(cell.text)) == 1:
            self._date_orders.update(candidates)

    def resolve_number(self, cell: Cell, *, is_integer: bool = False) -> Decimal | None:
        """Return `cell` as a number, or None. Raise ValueError if it is ambiguous or changes currency."""
        candidates = {".": Decimal(cell.text)} if cell.kind == "number" else parse_amount(cell.text)
        currency = cell.currency or "".join(_CURRENCY.findall(cell.text))
        if candidates and currency and not self.is_lenient:
            first_currency, first_cell = self._currencies.setdefault(cell.column, (currency, cell))
            if currency != first_currency:
                problem = f"is in {currency}, but cell {first_cell.address} is in {first_currency}"
                raise ValueError(f"{problem}. Move the currencies to a column of their own")
        if len(numbers := sorted(set(candidates.values()))) < 2:
            return numbers[0] if numbers else None
        # 1.234 is how programs write a fraction, but 1.234 € is how people write thousands.
        is_plain = "." in cell.text and self.delimiter not in (";", "") and (self.is_lenient or not currency)
        if is_plain and self.delimiter == "," and "," not in self._separators:
            return candidates["."]
        if separator := self._find_evidence(self._separators):
            return candidates[separator]
        if not self._separators and (is_plain or (self.is_lenient and self.delimiter == ";")):
            return numbers[0]
        if is_integer and numbers[0] % 1:
            return numbers[1]
        problem = f'is ambiguous: "{cell.text}" may be {numbers[0].normalize():f} or {numbers[1]:f}'
        raise ValueError(f"{problem}. Give the file's locale, or save it without thousands separators")

    def resolve_date(self, cell: Cell) -> str | None:
        """Return the ISO 8601 date or timestamp of `cell`, or None. Raise ValueError if it is ambiguous."""
        candidates = parse_date_candidates(cell.text, self._locale)
        if len(dates := sorted(set(candidates.values()))) < 2:
            return dates[0] if dates else None
        if order := self._find_evidence(self._date_orders):
            return candidates[order]
        if self.is_lenient:
            return cell.text
        problem = f'"{cell.text}" may be {" or ".join(dates)}, and the file does not show which'
        raise ValueError(f"{problem}. Give its locale, or save its dates as year-month-day")

    def _find_evidence(self, observations: set[str]) -> str | None:
        while not observations and self.read_ahead():
            pass
        return next(iter(observations)) if len(observations) == 1 else None


@lru_cache(maxsize=256)
def parse_date_candidates(text: str, locale: Locale | None = None) -> dict[str, str]:
    """Return `text` as an ISO 8601 date or timestamp under each valid order: "day" or "month" first."""
    time_text = ""
    if match := len(text) < 80 and _TIME_SUFFIX.search(text):
        hour = int(match[1]) % 12 + 12 * (match[3].upper() == "PM") if match[3] else int(match[1])
        zone = (match[4] or "").upper().replace("UTC", "Z")
        with suppress(ValueError):
            clock = time.fromisoformat(f"{hour:02}{match[2]}{zone}").isoformat()
            text, time_text = text[: match.start()], "T" + clock.replace("+00:00", "Z")
    dates = parse_date(text)
    if not dates and (match := _NAMED_MONTH_DATE.fullmatch(text)):
        with suppress(KeyError, ValueError):
            month = _load_month_numbers(locale)[match[2].casefold()]
            dates = dict.fromkeys(("day", "month"), date(int(match[3]), month, int(match[1])))
    return {order: day.isoformat() + time_text for order, day in dates.items()}


@cache
def _load_month_numbers(locale: Locale | None) -> dict[str, int]:
    return {
        name.casefold().rstrip("."): number
        for language in ([locale] if locale else _MONTH_LANGUAGES)
        for width in ("wide", "abbreviated")
        for context in ("format", "stand-alone")
        for number, name in get_month_names(width, context, language).items()
    }
