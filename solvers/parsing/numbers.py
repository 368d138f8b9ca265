"""The notation of numbers in digits: signs, digit grouping, decimal separators and scale words.

Four parsers share it. Each keeps only the rules of its own context:

- `tabular.notation` parses a whole cell, and resolves "1,250" from the file's other numbers.
- `extraction.quantities` parses a customer's text, and discards a number that remains ambiguous.
- `parsing.tokenizer` parses a model's English, where the decimal separator is always a point.
- `verification.grounding.quantities` collects every possible interpretation of a problem's numbers.

Every conversion is exact. None goes through a float.
"""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

MINUS_SIGNS = "-−"
"""The characters that are a minus sign in any context. An en dash is not, since it may mark a range."""

NEUTRAL_GROUP_SEPARATORS = " '’"
"""The characters that group digits with either decimal separator, as in 1 250 and 1'250."""

EXPONENT_PATTERN = r"[eE][-+]?\d{1,3}"

_SCALES = {
    "dozen": 12,
    "hundred": 100,
    **dict.fromkeys(("thousand", "k", "grand"), 10**3),
    "lakh": 10**5,
    **dict.fromkeys(("million", "m", "mm", "mn", "mil"), 10**6),
    "crore": 10**7,
    **dict.fromkeys(("billion", "b", "bn"), 10**9),
    **dict.fromkeys(("trillion", "tn"), 10**12),
}
_MAX_AMOUNT_CHARACTERS = 400
# The Unicode decompositions of no-break spaces, full-width characters and other spaces. Superscripts are
# excluded, since 2² is not 22.
_EQUIVALENT_DECOMPOSITIONS = ("<noBreak>", "<wide>", "<compat> 0020")
_ACCOUNTING_SIGN = re.compile(
    r"\( *(?P<parenthesized>[\d.,].*?) *\)"
    r"|(?P<before_sign>[\d.,].*?) *(?P<trailing_sign>[-+])"
    r"|(?P<leading_sign>[-+]) +(?P<after_sign>.*)"
)


def select_scales(*words: str) -> dict[str, int]:
    """Return the multiplier of each of `words`, such as "million" or "bn".

    A caller lists the words that are unambiguous in its context. For example, "m" is also a metre.
    """
    return {word: _SCALES[word] for word in words}


def build_grouped_pattern(group_separators: str, *, lakh_separator: str = "") -> str:
    """Return a regular expression for an integer whose digits are grouped, such as 1,234,567.

    The first group never starts with a zero, so 0,125 is not 125.

    Args:
        group_separators: The characters that may separate groups of three digits.
        lakh_separator: If set, the character of Indian grouping (12,34,567), which then matches too.
    """
    pattern = rf"\d{{1,3}}(?:[{group_separators}]\d{{3}})+"
    if lakh_separator:
        pattern += rf"|\d\d?(?:[{lakh_separator}]\d\d)+[{lakh_separator}]\d{{3}}"
    return rf"(?!0)(?:{pattern})"


def normalize_digits(text: str) -> str:
    """Replace each decimal digit of another script in `text` with its ASCII digit."""
    return text if text.isascii() else re.sub(r"\d", lambda digit: str(int(digit[0])), text)


def remove_grouping(text: str, group_separators: str) -> str:
    """Remove `group_separators` from each correctly grouped integer in `text`, and keep all other text."""
    pattern = rf"(?<!\d)(?<!\d\.){build_grouped_pattern(group_separators)}(?!\d)"
    return re.sub(pattern, lambda match: re.sub(r"\D", "", match[0]), text)


def parse_fraction(text: str) -> Fraction:
    """Return the exact value of an unsigned number in English notation: 1,250.5, 2e3, 3/4 or 2 1/2.

    The caller has matched `text` already, so its grouping is not validated. Blank text is 0.

    Raises:
        ValueError: If `text` is not a number, or has more digits than Python converts to an integer.
    """
    return sum(map(Fraction, text.replace(",", "").split()), Fraction())


def _compile_number_pattern(decimal_separator: str, group_separator: str) -> re.Pattern[str]:
    grouped = build_grouped_pattern(
        group_separator + NEUTRAL_GROUP_SEPARATORS, lakh_separator=group_separator
    )
    magnitude = rf"(?:{grouped}|\d+)(?:[{decimal_separator}]\d*)?|[{decimal_separator}]\d+"
    return re.compile(rf"[+-]?(?:{magnitude})(?:{EXPONENT_PATTERN})?")


_PATTERNS_BY_DECIMAL_SEPARATOR = {
    ".": _compile_number_pattern(".", ","),
    ",": _compile_number_pattern(",", "."),
}


def parse_amount(text: str) -> dict[str, Decimal]:
    """Parse the whole of `text` as a number, with an optional currency symbol and accounting sign.

    Returns:
        Its value under each decimal separator, "." or ",", with which it is valid. "1,250" has two values,
        "1,250.5" has one, and text that is not a number has none.
    """
    if len(text) >= _MAX_AMOUNT_CHARACTERS:
        return {}
    text, has_leading_currency = _remove_currency(_normalize_characters(text))
    text = _move_sign_to_front(text)
    candidates = {
        separator: Decimal(re.sub(rf"[^\deE+\-{separator}]", "", text).replace(separator, "."))
        for separator, pattern in _PATTERNS_BY_DECIMAL_SEPARATOR.items()
        if pattern.fullmatch(text)
    }
    # After a leading currency symbol, a comma that can group digits does so: $1,200 is not $1.20.
    if has_leading_currency and "," in text and "." in candidates:
        return {".": candidates["."]}
    return candidates


def _normalize_characters(text: str) -> str:
    text = re.sub(f"[{MINUS_SIGNS}–]", "-", normalize_digits(text))
    return "".join(
        unicodedata.normalize("NFKC", char)
        if unicodedata.decomposition(char).startswith(_EQUIVALENT_DECOMPOSITIONS)
        else char
        for char in text
    )


def _remove_currency(text: str) -> tuple[str, bool]:
    """Return `text` without its one currency symbol, and whether that symbol came before the digits."""
    symbols = [char for char in text if unicodedata.category(char) == "Sc" and char != "¢"]
    if len(symbols) != 1:
        return text, False
    prefix, _, suffix = text.partition(symbols[0])
    is_leading = not re.search(r"\d", prefix)
    if not is_leading and re.search(r"\d", suffix):
        return text, False
    if symbols == ["$"]:
        prefix = re.sub(r"[A-Z]{1,3}$", "", prefix)  # The country of US$ or A$.
    text = prefix.strip() + suffix.strip()
    # A spreadsheet's accounting format writes zero as "$ -".
    return "0" if text == "-" else text, is_leading


def _move_sign_to_front(text: str) -> str:
    """Rewrite the accounting forms (1,200.00), 5,00- and "- 5" with a directly leading sign."""
    if not (match := _ACCOUNTING_SIGN.fullmatch(text)):
        return text
    sign = match["trailing_sign"] or match["leading_sign"] or "-"
    return sign + (match["parenthesized"] or match["before_sign"] or match["after_sign"])
