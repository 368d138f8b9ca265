"""Finds the quantities in a text: numbers in digits or words, each with its unit and context."""

import re
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from solvers.extraction.facts import Span
from solvers.extraction.mentions import Mention, find_dates
from solvers.extraction.number_context import FOLLOWING_NOUN, apply_context, combine_adjacent
from solvers.extraction.passages import LIST_MARKER
from solvers.extraction.units import CURRENCY_SYMBOLS, find_periods, lookup_units
from solvers.parsing.numbers import (
    MINUS_SIGNS,
    build_grouped_pattern,
    parse_amount,
    parse_fraction,
    select_scales,
)
from solvers.parsing.tokenizer import tokenize

# A number in digits, with an optional minus sign, currency, fraction ("2 1/2") and "k". `digits` takes every
# separator, so that "1:30" or "1.2.3" is one invalid number and not several valid ones.
_DIGITS = re.compile(
    rf"(?:(?<![^\s(:=])[{MINUS_SIGNS}](?=[{CURRENCY_SYMBOLS}]?\d))?"
    rf"(?:(?P<currency>(?:\b[A-Z]{{1,3}})?\$|[{CURRENCY_SYMBOLS}]"
    r"|\b(?:USD|EUR|GBP|JPY|INR|CHF|CAD|AUD)) ?"
    r"|(?<![\w#])|(?<=\d[xX])|(?<=\b[xX])|(?<=\d[ci][mn][xX]))"
    r"(?P<digits>(?:\d+(?:[.,'’:/\u00a0]\d+)*|(?<![\w.])\.\d+))(?P<fraction> \d/[1-9]\b)?"
    r"(?!\d|(?:st|nd|rd|th)\b)(?P<thousands>[kK]\b)?"
)
# The contexts in which "a year" is an amount. Elsewhere it may be a rate, as in "twice a year".
_ARTICLE = re.compile(r"(?i)\bhalf an?\b|(?<=\bfor )an?\b|\ban?(?= \w+ (?:ago|and a half)\b)")
_SCALES = select_scales("thousand", "lakh", "million", "mn", "crore", "billion", "bn")
# These are scales only after a currency symbol: "$5 m" is 5 million, and "5 m" is a length.
_CURRENCY_SCALES = select_scales("m", "mm", "mil", "b", "tn")
_BARE_NUMBER_SCALES = select_scales("grand")
# Only denominators that are powers of two. Any other pair, such as 2/3, may mean "2 or 3".
_FRACTION = re.compile(r"(\d?[13579])/(2|4|8|16)( of an?\b)?")
_SPACE_GROUPED_NUMBER = re.compile(
    rf"(?P<currency>[{CURRENCY_SYMBOLS}] ?)?(?<![\w.,:/])(?<!\d )"
    rf"(?P<digits>{build_grouped_pattern(' ')})(?P<decimals>[.,]\d\d?)?(?![.,:/ ]?\d)"
)
# "in" means inch only where it cannot be the preposition.
_INCH = r"in\b(?! +(?!(?:x|and|by|long|wide|high|tall|deep)\b)\w)"
_UNIT = re.compile(
    r"(?:(?: full| whole| calendar)?[ -]?"
    rf"({_INCH}|per cent\b|(?!in\b)[^\W\d]{{2,}}|[mglh]\b|[%¢{CURRENCY_SYMBOLS}])|([\"″′]))"
)
# A unit in a label before the number, as in "Weight (lb): 10".
_UNIT_LABEL = re.compile(r"(?:\(|\bin )([^\W\d]+|[%$€£])\)? ?[:=]\s*$")


def find_quantities(text: str) -> list[Mention]:
    """Return the quantities in `text`, in order. List numbering and the parts of dates are excluded."""
    claimed_spans = [marker.span() for marker in LIST_MARKER.finditer(text)] + [
        (day.start, day.end) for day in find_dates(text)
    ]
    text = _SPACE_GROUPED_NUMBER.sub(lambda match: _join_digit_groups(match, claimed_spans), text)
    digit_mentions = list(_find_digit_numbers(text))
    mentions: list[Mention] = []
    for mention in (
        *_find_word_numbers(text, digit_mentions),
        *_find_fractions(text),
        *digit_mentions,
        *_find_article_numbers(text),
    ):
        if not any(mention.start < end and start < mention.end for start, end in claimed_spans):
            claimed_spans.append((mention.start, mention.end))
            mentions.append(_attach_unit(text, _apply_scale_word(text, mention)))
    combined: list[Mention] = []
    for mention in sorted(mentions, key=lambda mention: -mention.start):
        combined[:1] = combine_adjacent(text, mention, combined[0]) if combined else [mention]
    return [apply_context(text, mention) for mention in combined]


def _join_digit_groups(match: re.Match[str], claimed_spans: list[Span]) -> str:
    """Join space-separated digits with no-break spaces if they must be one number.

    "1 234,50" and "€1 250" are one number, but "2 500 g" may be two.
    """
    if any(match.start() < end and start < match.end() for start, end in claimed_spans):
        return match[0]
    amount = _attach_unit(match.string, Mention(*match.span(), None))
    is_money = all(unit.family == "money" for unit in amount.units) and bool(
        amount.units or match["currency"]
    )
    is_price = is_money and not FOLLOWING_NOUN.match(match.string, amount.end)
    is_single_number = is_price or " 0" in match["digits"] or (match["decimals"] or "").startswith(",")
    return (
        match[0].replace(match["digits"], match["digits"].replace(" ", "\u00a0"))
        if is_single_number
        else match[0]
    )


def _find_fractions(text: str) -> Iterator[Mention]:
    """Yield fractions of one unit, such as "3/4 kg". A bare "3/4" may be a date, and "3/4 days" a range."""
    for number_match in _DIGITS.finditer(text):
        if (match := _FRACTION.match(text, number_match.start())) and match.end(2) == number_match.end():
            mention = Mention(*match.span(), Fraction(int(match[1]), int(match[2])))
            unit_match = _UNIT.match(text, mention.end)
            units = (
                lookup_units(unit_match[1] or unit_match[2])
                if unit_match and not unit_match[0].endswith("s")
                else ()
            )
            if mention.value < 1 and any(unit.family != "money" for unit in units):
                yield mention


def _find_digit_numbers(text: str) -> Iterator[Mention]:
    matches = [(match, parse_amount(match["digits"])) for match in _DIGITS.finditer(text)]
    seen_separators = {
        separator for _, candidates in matches if len(candidates) == 1 for separator in candidates
    }
    for match, candidates in matches:
        if len(set(candidates.values())) > 1:
            # 1,250 is 1250 unless another number has a decimal comma. 1.250 is ambiguous unless another
            # number shows the separator.
            separators = seen_separators or (
                {"."} if "," in match["digits"] or match["digits"][0] == "0" else set()
            )
            candidates = (
                {separator: candidates[separator] for separator in separators} if len(separators) == 1 else {}
            )
        scale = (1000 if match["thousands"] else 1) * (-1 if match[0][0] in MINUS_SIGNS else 1)
        fraction = parse_fraction(match["fraction"] or "")
        amount = (Fraction(next(iter(candidates.values()))) + fraction) * scale if candidates else None
        country, dollar, _ = (match["currency"] or "").partition("$")
        units = tuple(
            unit
            for unit in lookup_units(dollar or country)
            if not dollar or unit.dimension.startswith(country)
        )
        yield Mention(*match.span(), None if match["currency"] and not units else amount, units)


def _find_article_numbers(text: str) -> Iterator[Mention]:
    for match in _ARTICLE.finditer(text):
        mention = Mention(*match.span(), Fraction(1, 2 if len(match[0]) > len("an") else 1))
        if _attach_unit(text, mention).units:
            yield mention


def _find_word_numbers(text: str, digit_mentions: list[Mention]) -> Iterator[Mention]:
    """Yield the numbers that are partly or wholly in words, such as "two dozen" and "1.5 million"."""
    offset = 0
    for token in tokenize(text):
        if token.number is not None and re.search("[a-z]{3}", token.text):
            words_pattern = r"\W{0,3}".join(re.escape(word) for word in token.text.split() if word != "-")
            pattern = re.compile(rf"(?i)(\bhalf )?(?:([$€£¥₹]) ?)?\b{words_pattern}\b")
            if match := pattern.search(text, offset):
                offset = match.end()
                is_consistent = _has_same_digits(token.text, match.span(), digit_mentions)
                value = token.number / (2 if match[1] else 1) if is_consistent else None
                yield Mention(*match.span(), value, lookup_units(match[2] or ""))


def _has_same_digits(token_text: str, span: Span, digit_mentions: list[Mention]) -> bool:
    """Return whether the digits that start `token_text` have the value that `digit_mentions` has at `span`.

    The tokenizer knows only English notation, so its token for "1,5 million" is "5 million".
    """
    start, end = span
    leading_digits = re.split(r"[^\d.,/ ]", token_text)[0]
    return all(
        mention.value is not None and abs(mention.value) == parse_fraction(leading_digits)
        for mention in digit_mentions
        if mention.start < end and start < mention.end
    )


def _apply_scale_word(text: str, mention: Mention) -> Mention:
    word_match = FOLLOWING_NOUN.match(text, mention.end)
    scales = _SCALES | (_CURRENCY_SCALES if mention.units else _BARE_NUMBER_SCALES)
    multiplier = word_match and scales.get(word_match[1].lower().removesuffix("s"))
    if not (word_match and multiplier) or mention.value is None:
        return mention
    return replace(mention, end=word_match.end(), value=mention.value * multiplier)


def _attach_unit(text: str, mention: Mention) -> Mention:
    unit_match = _UNIT.match(text, mention.end)
    if not (unit_match and (units := lookup_units(unit_match[1] or unit_match[2]))):
        return mention if mention.units else _attach_distant_unit(text, mention)
    if mention.units and not (units := tuple(unit for unit in units if unit in mention.units)):
        return replace(mention, value=None)  # The two units conflict, as in "$5 kg".
    half_match = re.compile(r" and a half\b").match(text, unit_match.end())
    value = mention.value + Fraction(1, 2) if half_match and mention.value is not None else mention.value
    return replace(mention, end=(half_match or unit_match).end(), value=value, units=units)


def _attach_distant_unit(text: str, mention: Mention) -> Mention:
    """Attach a unit that is one word further on, as in "5 business days", or in a label before the number."""
    if word_match := FOLLOWING_NOUN.match(text, mention.end):
        unit_match = re.compile(r" ([^\W\d]+s)\b").match(text, word_match.end())
        if unit_match and (units := lookup_units(unit_match[1])):
            return replace(mention, end=unit_match.end(), units=units, noun=word_match[1])
        return mention
    label_match = _UNIT_LABEL.search(text[max(mention.start - 30, 0) : mention.start])
    # In "Hours (week): 40", the week is a period and not the unit.
    return (
        replace(mention, units=lookup_units(label_match[1]))
        if label_match and not find_periods(label_match[1])
        else mention
    )
