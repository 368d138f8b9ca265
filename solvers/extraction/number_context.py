"""Interprets a number from the words around it: as a bound, a range, a rate, a compound amount or a count.

A number that is not an exact amount gets the value None, so that it cannot be extracted as a fact.
"""

import re
from dataclasses import replace

from solvers.extraction.mentions import OR_SEPARATOR, Mention
from solvers.extraction.passages import expand_to_clause
from solvers.extraction.units import CURRENCY_SYMBOLS, DAY, find_periods, get_conversion_factor, lookup_units

# Any other word that follows a number is treated as the noun that it counts.
_STOP_WORDS = (
    "a an the this that these those last next and or but so nor because if when while which who as than "
    "in on at to of for from with by per each every since until before after over during plus "
    "i we you he she it they my our is are was were has have had will would not now then only "
    "total altogether overall exactly already please thanks x"
)
FOLLOWING_NOUN = re.compile(
    rf"(?i)[ \u00a0-]?(?!(?:{'|'.join(_STOP_WORDS.split())})\b)([^\W\d_]+|[{CURRENCY_SYMBOLS}])"
)
_CURRENCY_CODE_PREFIX = re.compile(r"\b([A-Z]{3}) $")
_INEXACT_PREFIX = re.compile(
    r"(?i)(?:\b(?:than|over|under|above|below|least|most|up to|almost|nearly|about|around|roughly"
    r"|approx\w*\.?|between|not(?: yet| even| quite)?|minus|negative|half of)|n['’]t|[<>≤≥~]=?)\s*$"
    # The hyphen of a code such as AB-12, or a minus sign that was not parsed with the number.
    r"|[-−–]$"
)
_INEXACT_SUFFIX = re.compile(
    r"(?i)\+|-?ish\b|\s+(?:or (?:so|more|less|fewer)|at (?:most|least)\W*$|max(?:imum)?\b(?! *\w))"
    r"|\s+every (?:other|two|three|four|six|\d+)\b"
    # A time of day, a decade ("my 30s"), or further digits ("7h30").
    r"| ?[ap]\.?m\b| o['’]clock|(?<=\d)['’]?s\b|[a-wyz]{0,3}\d",
    re.MULTILINE,
)
_YEAR = re.compile(r"(?i)\b(?:in|since|from|until) (?:19|20)\d\d$")
_RATE = re.compile(
    r"(?i)\s*(?:(?:/|per\s)\s*([^\W\d]+)|(?:an?|each|every)\s+([^\W\d]+)|([\w-]+ly))\b(?! ago)"
)
_PER_ITEM_SUFFIX = re.compile(r"(?i) (?:each|apiece)\b")
_CONTEXT_CHARACTERS = 60


def combine_adjacent(text: str, first: Mention, second: Mention) -> list[Mention]:
    """Interpret two consecutive numbers, `first` and `second`, by the part of `text` between them.

    Returns:
        One mention for a compound amount ("5 ft 3 in") or a conversion ("20 kg (44 lb)"), and otherwise two.
        Both have the value None if they form a range or are ambiguous.
    """
    gap = text[first.end : second.start]
    connector, invalidated = gap.strip().lower(), [replace(first, value=None), replace(second, value=None)]
    if connector in ("x", "×", "*", "by"):
        return _interpret_product(first, second)
    is_bare = not (second.units or FOLLOWING_NOUN.match(text, second.end))
    conversion_factor = get_conversion_factor(second.units, first.units)
    # "20 kg (44 lb)" is one amount in two units.
    is_converted = (
        connector in ("(", "/", "or")
        and conversion_factor
        and conversion_factor != 1
        and first.value
        and second.value
    )
    if is_converted and abs(second.value * conversion_factor - first.value) < first.value / 20:
        return [replace(first, end=second.end)]
    is_same_family = any(
        first_unit.family == second_unit.family for first_unit in first.units for second_unit in second.units
    )
    if _is_range(text, first, second) and (is_same_family or is_bare or not first.units):
        return invalidated
    # A fraction that was not parsed with its integer part: "2 and 1/2 kg", "2 kg and 1/2".
    is_fraction = re.match(r"\d+/\d", text[second.start : second.end])
    if is_fraction and gap.strip(" \t") in ("", "and", "&") and not (first.units and second.units):
        return invalidated
    # "1 250" and "12 euros 50" may each be one number or two.
    if re.fullmatch(r"\d \d{3}(?!\d).*", text[first.end - 1 : second.end]) or (
        gap == " " and is_bare and first.units and text[first.end - 1].isalpha()
    ):
        return invalidated
    if None in (first.value, second.value):
        return [first, second]
    if connector == "of" and not first.units and first.value < 1:
        return invalidated
    is_continuation, is_calendar = (
        connector in ("", "and", ","),
        get_conversion_factor(first.units, lookup_units("month")),
    )
    if not conversion_factor:
        # In "a month and 3 days", the 3 days are only the remainder of the duration.
        is_remainder = (
            is_continuation and is_calendar and (get_conversion_factor(second.units, DAY) or 0) >= 1
        )
        return [first, invalidated[1] if is_remainder else second]
    if is_continuation and second.value * conversion_factor < 1 > conversion_factor:
        compound = replace(
            first, end=second.end, value=first.value + second.value * conversion_factor, is_compound=True
        )
        # "2 kg, 500 g" may be two separate amounts.
        return invalidated if connector == "," and not is_calendar else [compound]
    return [first, second]


def _is_range(text: str, first: Mention, second: Mention) -> bool:
    """Return whether the text between `first` and `second` makes them a range or alternatives."""
    gap = text[first.end : second.start].lower()
    if gap.strip() == "and":
        return text[: first.start].rstrip().lower().endswith("between")
    if re.fullmatch(" [-–—] ", gap):
        # A spaced dash may also follow a label: "Order 1234 - 3 kg", "Item 1 - $30".
        is_label = not first.units and second.units and not text[second.start].isalnum()
        conversion_factor = get_conversion_factor(second.units, first.units) or 1
        return not is_label and (
            None in (first.value, second.value) or first.value < second.value * conversion_factor
        )
    is_slash = gap.strip(" ") == "/" and not first.units
    return is_slash or gap in ("-", "–", "—") or gap.strip() == "to" or bool(OR_SEPARATOR.fullmatch(gap))


def _interpret_product(first: Mention, second: Mention) -> list[Mention]:
    """Interpret "A x B".

    Dimensions share their unit (50 x 30 cm), and any other amount is per item (2 x 10 kg).
    """
    units = first.units or second.units
    if not units or get_conversion_factor(units, lookup_units("m")):
        return [replace(first, units=units), second]
    return [
        replace(mention, per_item_word="each") if mention.units else mention for mention in (first, second)
    ]


def apply_context(text: str, mention: Mention) -> Mention:
    """Return `mention` with its noun, rate and periods from `text`, or without a value if inexact."""
    preceding_text = text[max(mention.start - _CONTEXT_CHARACTERS, 0) : mention.start]
    if _INEXACT_PREFIX.search(preceding_text) or _INEXACT_SUFFIX.match(text, mention.end):
        return replace(mention, value=None)
    noun = _get_first_group(FOLLOWING_NOUN.match(text, mention.end))
    if mention.units:
        # After a unit, only a currency code or "old" changes the meaning: "$40 NZD", "30 years old".
        noun = mention.noun or (noun if re.fullmatch("[A-Z]{3}|old", noun) else "")
    elif _YEAR.search(preceding_text + text[mention.start : mention.end]):
        noun = "a date"
    else:
        noun = noun or _get_first_group(_CURRENCY_CODE_PREFIX.search(preceding_text))
    start, end = expand_to_clause(text, mention.start, mention.end)
    periods = find_periods(f"{text[start : mention.start]} {text[mention.end : end]}")
    mention = replace(mention, noun=noun, clause_periods=periods)
    rate_match = _RATE.match(text, mention.end)
    if rate_match and (
        rate_units := find_periods(rate_match[0]) or lookup_units(rate_match[1] or rate_match[2] or "")
    ):
        return replace(mention, rate_units=rate_units, noun="" if noun == rate_match[3] else noun)
    per_item_word = (rate_match and _get_per_item_word(rate_match)) or (
        _PER_ITEM_SUFFIX.match(text, mention.end) and "each"
    )
    return replace(mention, per_item_word=per_item_word or mention.per_item_word)


def _get_per_item_word(rate_match: re.Match[str]) -> str | None:
    """Return "night" for "$90 a night", and None for a longer phrase: "$90 a couple of days ago"."""
    phrase_continues = FOLLOWING_NOUN.match(
        rate_match.string, rate_match.end()
    ) or rate_match.string.startswith(" of ", rate_match.end())
    return rate_match[1] or (None if phrase_continues or "\n" in rate_match[0] else rate_match[2])


def _get_first_group(match: re.Match[str] | None) -> str:
    return match[1] if match else ""
