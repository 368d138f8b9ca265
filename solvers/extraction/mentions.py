"""Defines a mention, which is an occurrence of a value in a text, and finds mentions of dates and options."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from itertools import pairwise
from typing import Any

from solvers.extraction.passages import straighten_quotes
from solvers.extraction.units import Unit

_MONTHS = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
]
_MONTH = "(?P<month>" + "|".join(f"{name}|{name[:3]}" for name in _MONTHS) + r"|sept)\b\.?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?:(?:,?\s+|-)(?P<year>\d{4}))?"
_DATES = [
    re.compile(rf"(?<![\w.]){pattern}(?!\d)", re.IGNORECASE)
    for pattern in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        r"(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.](?P<year>\d{4}|\d\d)",
        rf"{_DAY}(?:\s+of\s+|\s+|-){_MONTH}{_YEAR}",
        rf"{_MONTH}\s+(?:the\s+)?{_DAY}{_YEAR}",
    )
]
_INEXACT_DATE_PREFIX = re.compile(r"(?i)\b(?:before|after|around|not(?: on)?)\s+(?:the\s+)?$")
# The "12 to " of "12 to 14 March 2025".
_DAY_RANGE_PREFIX = re.compile(r"(?i)(?<![\w/.-])\d\d?(?:st|nd|rd|th)? ?(?:[-–—/]|to|or|and) ?(?:the )?$")
OR_SEPARATOR = re.compile(r",?\s+\(?(?:and/)?or\s+")
# Allows up to two short words after "or", as in "or to the".
_OR_PREFIX = re.compile(rf"{OR_SEPARATOR.pattern}(?:[a-z]{{2,3}}\s+){{0,2}}$")
# Accents as separate code points (NFD), which macOS produces.
_COMBINING_ACCENTS = "[\u0300-\u036f]*"


@dataclass(frozen=True)
class Mention:
    """An occurrence of a value in a text.

    Attributes:
        start: The offset of its first character.
        end: The offset after its last character.
        value: Its value, or None if the text is not exact: a bound, a range, or a date such as 03/04/2025.
        units: The units that its unit word may mean. "pound" is a mass or a currency.
        noun: A word that says what a number counts and is not a known unit, as in "3 windows", "1200 kr" and
            "5 business days".
        rate_units: The denominator of a rate: the week in "40 hours a week".
        clause_periods: The time units that its clause names: the month in "my monthly pay is $4,000".
        per_item_word: What it is the price of: "night" in "$30 per night", and "each" in "$30 each" and "2 x
            $30".
        is_compound: Whether it is written as a sum of units, such as "5 ft 3 in".
    """

    start: int
    end: int
    value: Any
    units: tuple[Unit, ...] = ()
    noun: str = ""
    rate_units: tuple[Unit, ...] = ()
    clause_periods: tuple[Unit, ...] = ()
    per_item_word: str = ""
    is_compound: bool = False


def find_dates(text: str) -> list[Mention]:
    """Return the dates in `text` in order, with ISO 8601 values.

    An ambiguous or inexact date has the value None.
    """
    mentions: list[Mention] = []
    for match in (match for pattern in _DATES for match in pattern.finditer(text)):
        if not any(match.start() < other.end and other.start < match.end() for other in mentions):
            candidates = set(_build_dates(match.groupdict()).values())
            preceding_text = text[max(match.start() - 30, 0) : match.start()]
            is_inexact = _INEXACT_DATE_PREFIX.search(preceding_text) or (
                match.re is _DATES[2] and _DAY_RANGE_PREFIX.search(preceding_text)
            )
            mentions.append(
                Mention(
                    *match.span(),
                    candidates.pop().isoformat() if len(candidates) == 1 and not is_inexact else None,
                )
            )
    return _invalidate_alternatives(text, sorted(mentions, key=lambda mention: mention.start))


def _invalidate_alternatives(text: str, mentions: list[Mention]) -> list[Mention]:
    """Clear the value of each mention in a disjunction such as "Oslo, York or Lima"."""
    alternatives = {mention for mention in mentions if OR_SEPARATOR.match(text, mention.end)}
    for current, following in reversed(list(pairwise(mentions))):
        gap = text[current.end : following.start].strip(" ")
        is_slashed = gap == "/" and current.value != following.value and text[following.start].isalpha()
        if is_slashed or (gap == "," and following in alternatives):
            alternatives |= {current, following}
    alternatives |= {
        mention for mention in mentions if _OR_PREFIX.search(text, max(mention.start - 30, 0), mention.start)
    }
    return [replace(mention, value=None) if mention in alternatives else mention for mention in mentions]


def parse_date(text: str) -> dict[str, date]:
    """Parse the whole of `text` as a date with a four-digit year.

    Returns:
        The date under each field order in which it is valid: "month" for month first, and "day" for day
        first. It is empty if `text` is not a date.
    """
    return next(
        (_build_dates(match.groupdict()) for pattern in _DATES if (match := pattern.fullmatch(text))), {}
    )


def _build_dates(groups: dict[str, Any]) -> dict[str, date]:
    if len(groups["year"] or "") != 4:
        return {}
    if "first" in groups:
        orders = {"month": (groups["first"], groups["second"]), "day": (groups["second"], groups["first"])}
    else:
        month_numbers = (
            month_number
            for month_number, name in enumerate(_MONTHS, 1)
            if name.startswith(groups["month"].lower())
        )
        orders = dict.fromkeys(("month", "day"), (next(month_numbers, groups["month"]), groups["day"]))
    dates = {}
    for order, (month, day) in orders.items():
        with suppress(ValueError):
            dates[order] = date(int(groups["year"]), int(month), int(day))
    return dates


def find_options(text: str, options: Sequence[str]) -> list[Mention]:
    """Return the mentions of `options` in `text`, ignoring case and accents.

    The longest option matches first, so if both are options, "Main Plus" is not a mention of "Main".
    """
    by_spelling = {
        _normalize_spelling(_fold_characters(option)): option for option in options if option.strip()
    }
    spellings = sorted(by_spelling, key=len, reverse=True)
    pattern = "|".join(
        "".join(r"\s+" if char == " " else f"{re.escape(char)}{_COMBINING_ACCENTS}" for char in spelling)
        for spelling in spellings
    )
    matches = re.finditer(rf"(?<!\w)(?:{pattern})(?!\w)", _fold_characters(text)) if pattern else ()
    return _invalidate_alternatives(
        text, [Mention(*match.span(), by_spelling[_normalize_spelling(match[0])]) for match in matches]
    )


def _normalize_spelling(folded: str) -> str:
    return " ".join(re.sub(_COMBINING_ACCENTS, "", folded).split())


def _fold_characters(text: str) -> str:
    """Remove case, precomposed accents and curly quotes.

    Each character maps to one, which preserves offsets.
    """
    return "".join(unicodedata.normalize("NFD", char.lower())[0] for char in straighten_quotes(text))
