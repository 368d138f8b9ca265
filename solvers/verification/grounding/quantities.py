"""Finds the numbers that a problem justifies, in every form that a correct program might write them.

The sets are over-approximations: an ambiguous number contributes each of its interpretations.
"""

import re
import unicodedata
from collections.abc import Iterator
from fractions import Fraction

from solvers.parsing.numbers import (
    NEUTRAL_GROUP_SEPARATORS,
    normalize_digits,
    parse_fraction,
    remove_grouping,
    select_scales,
)
from solvers.parsing.tokenizer import ORDINALS, tokenize

_SCALE_SUFFIXES = select_scales("k", "m", "lakh", "bn")
_MULTIPLIER_PREFIXES = {
    "twice": 2,
    "doubl": 2,
    "thrice": 3,
    "tripl": 3,
    "trebl": 3,
    "quadrupl": 4,
    "quintupl": 5,
}
_MULTIPLIER_PREFIXES |= {"eleventh": 11, "twelfth": 12, "twentieth": 20, "halv": 2}

# Constants by the keywords that justify them: 7 is justified only if the problem mentions weeks.
_CONVERSION_FACTORS = {
    r"second|minute|hour|mph|km/?h|kph|m/s|[ap]\.?m|o'clock": "60 3600",
    r"da(y|ily)|noon|midnight|[ap]\.?m|clock": "12 24 1440 86400",
    r"week(ly|day|end)?|fortnight|(mon|tues|wednes|thurs|fri|satur|sun)day": "5 7 14 168",
    r"month(ly)?|january|february|march|april|june|july|august|(septem|octo|novem|decem)ber": "4 12 28 30 31",
    r"year(ly)?|annual(ly)?|annum|decade|century|quarterly": "4 10 12 52 100 365 366",
    r"dozen|gross": "6 12 144",
    r"cent|penny|pennies|pence|nickel|dime|quarter|coin": "5 10 25 50 100 0.01 0.05 0.1 0.25",
    r"inch(es)?|foot|feet|ft|yard|mile": "3 12 36 144 1760 5280 2.54 0.3048 1.6 1.609 1.60934",
    r"ounce|oz|pound|lb|ton|stone": "14 16 2000 2.2 0.4536",
    r"cup|pint|quart|gallon|(tea|table)spoon": "3 4 8 16 128 3.785",
    r"(kilo|centi|milli)?(met(er|re)|gram|lit(er|re)|watt)|[kcm]m|[km]g|ml|tonne|kwh?": "100 1000 3.6",
    r"(kilo|mega|giga|tera)?byte|bit|[kmgt]i?b": "8 1000 1024",
}
_DOMAIN_CONSTANTS = {
    r"celsius|fahrenheit|kelvin|°\s?[cf]": "5 9 32 1.8 273 273.15",
    r"angle|degree|\w*gon|(comple|supple)ment(ary)?|triangle|°": "90 180 360",
    r"triang\w+|tricycle|tripod|trio|cub(e|ed|ic)|cone|sphere|pyramid": "3 4",
    r"square|rectang\w+|rhombus|quadrilateral|quartet|suit|season": "4",
    r"pentagon|finger|toe": "5",
    r"hexagon|cube|die|dice": "6",
    r"octagon": "8",
    r"leg|feet|paw|wheel|tire|tyre": "3 4 6 8",
    r"circ\w+|radius|diameter|sphere|cylinder|cone|pi|π": "3.14 3.142 3.1416 3.14159 22 7",
    r"card|deck": "4 12 13 26 52",
    r"letter|alphabet": "26",
    r"digit": "9 11 99 999",
    r"consecutive": "3 4 5 6 8",
    r"gravity|fall(s|ing)?|dropped|thrown": "9.8 9.81 4.9 16 32",
    r"chess\w*": "8 64",
}
# An exponent or a coefficient does not justify a bound.
_EXPONENT_OR_COEFFICIENT = re.compile(
    r"(?<=[a-z)])(?:(?:\^|\*\*)[0-9]+|[²³])"
    r"|[0-9.]{1,30}(?=[a-z] ?[-+*^=²³])|(?<=[-+] )[0-9.]{1,30}(?=[a-z]\b)"
)
_DIGITS = r"[0-9]{1,100}(?:\.[0-9]{1,100})?|\.[0-9]{1,100}"


def find_literal_numbers(problem: str) -> set[Fraction]:
    """Return the magnitudes that `problem` writes in digits or in words."""
    text = _normalize_text(problem)
    return {*_find_digit_numbers(text), *_find_word_numbers(text)}


def find_given_numbers(problem: str) -> set[Fraction]:
    """Return the literal numbers of `problem`, and the conventional variants of each.

    Those are its forms as a percentage, in cents, as a complement, and in other units.
    """
    text, literal_numbers = _normalize_text(problem), find_literal_numbers(problem)
    numbers = literal_numbers | _find_strict_limits(text)
    # To keep a decimal exact, a program may write 1.2 as 12/10 or 6/5.
    for integer_digits, fraction_digits in re.findall(r"([0-9]{1,100})\.([0-9]{1,100})", text):
        numbers |= {
            Fraction(integer_digits + fraction_digits),
            Fraction(Fraction(f"{integer_digits}.{fraction_digits}").numerator),
        }
    if re.search(r"%|per ?cent", text):
        percentages = {
            percentage
            for number in literal_numbers
            for percentage in (number, 100 + number, abs(100 - number))
        }
        numbers |= percentages | {percentage / 100 for percentage in percentages}
    if re.search(r"[$€£¢]|dollar|euro|cent|pence", text):
        numbers |= {number * scale for number in literal_numbers for scale in (100, Fraction(1, 100))}
    proper_fractions = {number for number in literal_numbers if 0 < number < 1}
    numbers |= {1 + fraction for fraction in proper_fractions} | {
        1 - fraction for fraction in proper_fractions
    }
    for factor in _find_triggered_constants(text, _CONVERSION_FACTORS):
        numbers |= {
            converted for number in literal_numbers for converted in (number * factor, number / factor)
        }
    return numbers


def find_common_constants(problem: str) -> set[Fraction]:
    """Return the constants that `problem` implies without stating them, such as 60 if it mentions minutes."""
    text = _normalize_text(problem)
    constants = {
        Fraction(0),
        Fraction(1),
        Fraction(2),
        Fraction(1, 2),
        *_find_triggered_constants(text, _CONVERSION_FACTORS | _DOMAIN_CONSTANTS),
    }
    constants |= {Fraction(10**power) for power in range(1, 13)}
    if re.search(r"\b(ways|arrange|permut|combinat|factorial|probabilit)", text):
        # A falling factorial counts down from a given: 52 * 51 * 50.
        counts = (
            number
            for number in (*_find_digit_numbers(text), *_find_word_numbers(text))
            if number.denominator == 1
        )
        constants |= {count - chosen_count for count in counts for chosen_count in range(min(int(count), 10))}
    return constants | _count_listed_items(text) | {Fraction(len(re.findall(_DIGITS, text)))}


def find_natural_limits(problem: str) -> set[Fraction]:
    """Return the bounds that `problem` justifies.

    Those are its own numbers, also in other units, and the limits of its subject, such as 9 for a digit.
    """
    text = _normalize_text(problem)
    limits = find_literal_numbers(_EXPONENT_OR_COEFFICIENT.sub(" ", problem)) | _find_triggered_constants(
        text, _DOMAIN_CONSTANTS
    )
    limits |= _count_listed_items(text) | _find_strict_limits(text)
    if re.search(r"[$€£¢%]", text):
        limits |= {
            number * scale for number in find_literal_numbers(problem) for scale in (100, Fraction(1, 100))
        }
    for keyword_pattern, factors in _CONVERSION_FACTORS.items():
        # A conversion is justified only if the problem mentions two units of the group.
        if len({*re.findall(rf"(?<![a-z])({keyword_pattern})s?(?![a-z])", text)}) > 1:
            for factor in map(Fraction, factors.split()):
                limits |= {
                    factor - 1,
                    *(number * factor for number in (Fraction(1), *find_literal_numbers(problem))),
                }
    return limits


def _find_strict_limits(text: str) -> set[Fraction]:
    """Return the last integer that each strict inequality allows: 29 for "below 30"."""
    offsets = {
        "below|under|(?:less|fewer|smaller) than|<": -1,
        "above|over|(?:more|greater|larger) than|>": 1,
    }
    return {
        Fraction(limit) + offset
        for phrase_pattern, offset in offsets.items()
        for limit in re.findall(rf"(?:{phrase_pattern}) ?([0-9]{{1,100}})(?![.,]?[0-9])", text)
    }


def _count_listed_items(text: str) -> set[Fraction]:
    """Return n and n - 1 for each enumeration of n items, such as "Ann, Bo and Cy"."""
    constants = set()
    for enumeration in re.findall(r"(?:,(?: [^\s,]+){1,4}?)+,? (?:and|or)\b", text[:5000]):
        item_count = len(re.findall(r",(?! (?:and|or)\b)", enumeration)) + 2
        constants |= {Fraction(item_count), Fraction(item_count - 1)}
    return constants


def _normalize_text(problem: str) -> str:
    spaced = re.sub(r"[¼-¾⅐-⅞²³¹⁰-⁹]+", r" \g<0>", problem)
    text = normalize_digits(unicodedata.normalize("NFKC", spaced)).replace("⁄", "/").lower()
    # Remove very long numbers, since Python raises ValueError for an integer of thousands of digits.
    return re.sub(r"[0-9][0-9,]{200,}", " ", text)


def _find_triggered_constants(text: str, table: dict[str, str]) -> set[Fraction]:
    constant_lists = (
        numbers
        for keyword_pattern, numbers in table.items()
        if re.search(rf"(?<![a-z])(?:{keyword_pattern})s?(?![a-z])", text)
    )
    return {Fraction(number) for numbers in constant_lists for number in numbers.split()}


def _find_digit_numbers(text: str) -> Iterator[Fraction]:
    """Yield every interpretation of each decimal, fraction, power of ten and clock time in `text`."""
    # "1,200" may be one number or two, and "3,5" may be a decimal.
    with_decimal_point = remove_grouping(text, f",{NEUTRAL_GROUP_SEPARATORS}")
    with_decimal_comma = re.sub(r"(?<=[0-9]),(?=[0-9])", ".", remove_grouping(text, "."))
    for variant in (text, with_decimal_point, with_decimal_comma):
        for digits, suffix in re.findall(rf"({_DIGITS})(?=[ -]?([a-z]*))", variant):
            yield (number := parse_fraction(digits))
            yield number * _SCALE_SUFFIXES.get(suffix, 1)
    mixed_number = r"(?:([0-9]{1,20})[ -]+)?([0-9]{1,20})(?: ?/ ?|\}\{)([1-9][0-9]{0,20})"
    for integer_part, numerator, denominator in re.findall(mixed_number, text):
        yield parse_fraction(f"{numerator}/{denominator}")
        yield parse_fraction(f"{integer_part} {numerator}/{denominator}")
    for digits, exponent in re.findall(rf"({_DIGITS})(?:e| ?[x×*] ?10\^)([-+]?[0-9]{{1,2}})", text):
        yield parse_fraction(f"{digits}e{exponent}")
    for hours, minutes, pm_suffix in re.findall(
        r"\b([0-9]{1,2})(?=:|\s?[ap]\.?m)(?::([0-9]{2}))?\s?(p\.?m)?", text
    ):
        for hour in {int(hours), int(hours) + (12 if pm_suffix else 0)}:
            yield hour + Fraction(int(minutes or 0), 60)


def _find_word_numbers(text: str) -> Iterator[Fraction]:
    """Yield the value of each number phrase, such as "three dozen", and of each of its words separately."""
    words = set(re.findall(r"[a-z]+", text))
    isolated_words = " ; ".join(f"{word.removesuffix('fold')} ; a {word}" for word in sorted(words))
    yield from (token.number for token in tokenize(f"{text} ; {isolated_words}") if token.number is not None)
    # "Thirds" is a denominator, but "seconds" is a unit.
    for word in words - {"seconds"}:
        denominator = ORDINALS.get(word.removesuffix("s")) or {"half": 2, "quarter": 4}.get(
            word.removesuffix("s")
        )
        yield from map(Fraction, [denominator] if denominator else [])
        yield from (
            Fraction(value) for prefix, value in _MULTIPLIER_PREFIXES.items() if word.startswith(prefix)
        )
