"""Tokenizes prose into numbers, words and symbols, and stems words.

Unicode variants, Markdown and LaTeX are normalized first. A number in words, such as "two and a half", is one
token.
"""

import re
import unicodedata
from dataclasses import dataclass, replace
from fractions import Fraction

from solvers.parsing.numbers import (
    EXPONENT_PATTERN,
    MINUS_SIGNS,
    build_grouped_pattern,
    parse_fraction,
    select_scales,
)


@dataclass(frozen=True)
class Token:
    """A number, word or symbol.

    Attributes:
        text: Its text after normalization.
        is_adjacent: Whether it follows the previous token with no whitespace between them.
        number: Its exact value, if it is a number. A minus sign is a separate token.
    """

    text: str
    is_adjacent: bool = False
    number: Fraction | None = None

    @property
    def lowercase(self) -> str:
        return self.text.lower()


_SYMBOL_REPLACEMENTS = {
    **dict.fromkeys(f"{MINUS_SIGNS}–‑", "-"),
    "—": ";",
    "×": "*",
    "·": "*",
    "÷": "/",
    "⁄": "/",
    "’": "'",
    "π": "pi",
}
_SYMBOL_REPLACEMENTS |= {"→": "=", "↦": "=", "∈": "=", "∞": " oo", "…": "..."}
_MONEY_SUFFIXES = {"k": "thousand", "m": "million", "bn": "billion"}
_REWRITES = [
    (r"(?<=m)[²³]", lambda match: f"^{unicodedata.normalize('NFKC', match[0])}"),
    (r"[⁻⁰¹²³⁴-⁹]+", lambda match: f"^({unicodedata.normalize('NFKC', match[0]).replace('−', '-')})"),
    (r"[¼-¾⅐-⅞]", lambda match: " " + unicodedata.normalize("NFKC", match[0])),
    (
        r"(?s).+",
        lambda match: unicodedata.normalize("NFKC", match[0]).translate(str.maketrans(_SYMBOL_REPLACEMENTS)),
    ),
    (r"(?i)(?<=[$€£¥])([\d.,]+)(k|m|bn)\b", lambda match: f"{match[1]} {_MONEY_SUFFIXES[match[2].lower()]}"),
    # Markdown and LaTeX.
    (r"(?m)^[ \t]*(?:```\w*|#+ |[-*•] +(?=\D)|\d{1,2}[.)] +(?=\w+ ?[=:]))", ""),
    (r"(?<![\w)*])(\*{1,3}|_{1,2})(?=[^\s*_])(.{1,400}?)(?<=\S)\1(?![\w(*])", r"\2"),
    (r"\\(?:left|right|displaystyle)\b|\\[()[\],;!]|[`$€£¥\"“”]|\{(?=,\})|(?<=\{,)\}", ""),
    (r"\\(?:text\w*|math\w+)\{([^{}]*)\}", r" \1 "),
    *[(r"\\sqrt\{([^{}]*)\}", r"sqrt(\1)"), (r"\^\{([^{}]*)\}", r"^(\1)"), (r"_\{(\w+)\}", r"_\1")],
    (r"(\d) ?\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1 \2/\3"),
    (r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r"((\1)/(\2))"),
    (r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}", r"\1"),
    *[(r"\\(?:times|cdot)\b", "*"), (r"\\pm\b|\+/-", "±"), (r"\\approx\b", "≈"), (r"\\in\b|:=", "=")],
    *[(r"\\", ""), (r"\*\*", "^"), (r"([:=])\s*\n", r"\1")],
    (r"(?<!~)~ ?(?=\d)", "≈"),
    # Words and suffixes that are part of a number.
    *[(r"(?i)\b(?:minus|negative)\b", "-"), (r"(?i)\bper ?cent\b", "%"), (r"(?<=\d)(?:st|nd|rd|th)\b", "")],
    (r"\b(\d+) (?:in|out of) (?=\d+\W*$)", r"\1/"),
    (r"(?i)n't\b|(?<=\bcan)not\b", " not"),
]
_UNGROUPED_NUMBER = rf"(?:\d+\.\d+|\d+|(?<![\w.])\.\d+)(?:{EXPONENT_PATTERN}(?!\d))?"
# Only commas group digits here. "1 250" and "1,20,000" may be sequences of numbers.
_GROUPED_NUMBER = rf"{build_grouped_pattern(',')}(?!,?\d)(?:\.\d+)?"
_MIXED_NUMBER = r"\d+ \d+/[1-9]\d*"
_NON_NUMBER = r"[^\W\d]\w*|\.\.\.|'s\b|\n|\S"
_TOKEN_OUTSIDE_LIST = re.compile(rf"({_MIXED_NUMBER}|{_GROUPED_NUMBER}|{_UNGROUPED_NUMBER})|{_NON_NUMBER}")
_TOKEN_INSIDE_LIST = re.compile(rf"({_UNGROUPED_NUMBER})|{_NON_NUMBER}")

_ZERO_TO_FIFTEEN = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen"
)
_CARDINALS = {
    word: value
    for value, word in enumerate(f"{_ZERO_TO_FIFTEEN} sixteen seventeen eighteen nineteen".split())
}
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_CARDINALS |= {word: 10 * tens for tens, word in enumerate(_TENS, 2)}
_SCALES = select_scales("dozen", "hundred", "thousand", "million", "billion", "trillion")
_ORDINAL_WORDS = (
    "first",
    "second",
    "third",
    "fourth",
    "fifth",
    "sixth",
    "seventh",
    "eighth",
    "ninth",
    "tenth",
)
ORDINALS = {word: value for value, word in enumerate(_ORDINAL_WORDS, 1)}
_DENOMINATORS = {word + end: value for word, value in ORDINALS.items() for end in ("", "s") if value > 2}
_DENOMINATORS |= {"half": 2, "halves": 2, "quarter": 4, "quarters": 4, "hundredths": 100, "thousandths": 1000}


def tokenize(text: str) -> list[Token]:
    """Split `text` into tokens. Inside square brackets or braces, a comma never groups digits.

    Raises:
        ValueError: If a number has more digits than Python converts to an integer.
    """
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    tokens, end, list_depth = [], 0, 0
    while match := (_TOKEN_INSIDE_LIST if list_depth else _TOKEN_OUTSIDE_LIST).search(text, end):
        number = parse_fraction(match[1]) if match[1] else None
        tokens.append(Token(match[0], match.start() == end, number))
        list_depth = max(0, list_depth + (match[0] in "[{") - (match[0] in "]}"))
        end = match.end()
    return _merge_number_words(tokens)


def stem_word(word: str) -> str:
    """Return `word` in lowercase without plural or tense endings: "qualif" for qualify and qualified."""
    return re.sub(r"(?<=\w{3})(?:ing|ed|[eisy])+$", "", word.lower()[:100])


def split_words(text: str) -> list[str]:
    """Split `text` into words and digit runs, including the parts of num_cows and numCows."""
    return re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*|\d+", text)


def extract_stems(text: str) -> set[str]:
    """Return the stem of each word in `text`."""
    return set(map(stem_word, split_words(text)))


def _merge_number_words(tokens: list[Token]) -> list[Token]:
    words = [token.lowercase for token in tokens] + [""] * 4
    merged, index = [], 0
    while index < len(tokens):
        number, end = _parse_number_words(words, index, tokens[index].number)
        is_pronoun = words[index:end] == ["one"] and (
            words[end] == "of" or words[index - 1] in ("the", "each", "this")
        )
        is_sentence_opener = tokens[index].text == "One" and end == index + 1 and words[end].isalpha()
        if number is None or is_pronoun or is_sentence_opener:
            merged.append(tokens[index])
            index += 1
            continue
        if words[end] == "and":
            fraction, fraction_end = _parse_number_words(words, end + 1, None)
            if fraction is not None and words[fraction_end - 1] in _DENOMINATORS:
                number, end = number + fraction, fraction_end
        merged.append(replace(tokens[index], text=" ".join(words[index:end]), number=number))
        index = end
    return merged


def _parse_number_words(
    words: list[str], start: int, digit_value: Fraction | None
) -> tuple[Fraction | None, int]:
    """Parse a number such as "two hundred and six", "1.5 million" or "three quarters" at `words[start]`.

    `digit_value` is the value of that first word if it is in digits. Return the number, or None, and its end
    index.
    """
    if digit_value is not None:
        group = digit_value
    elif words[start] in _CARDINALS:
        group = Fraction(_CARDINALS[words[start]])
    elif words[start] == "a" and (words[start + 1] in _SCALES or words[start + 1] in _DENOMINATORS):
        group = Fraction(1)
    else:
        return None, start
    total, end = Fraction(), start + 1
    while True:
        previous_word = words[end - 1]
        word_index = end + (words[end] == "-" or (words[end] == "and" and previous_word in _SCALES))
        word = words[word_index]
        if word in _CARDINALS and (
            previous_word in _SCALES or (previous_word in _TENS and 0 < _CARDINALS[word] < 10)
        ):
            group += _CARDINALS[word]
        elif word in _SCALES and _SCALES[word] <= 100:
            group *= _SCALES[word]
        elif word in _SCALES:
            total, group = total + group * _SCALES[word], Fraction()
        elif word in _DENOMINATORS and (digit_value is None or word not in ("quarter", "quarters")):
            return (total + group) / _DENOMINATORS[word], word_index + 1
        elif word == "point" and _CARDINALS.get(words[word_index + 1], 10) < 10:
            place_value = Fraction(1)
            while _CARDINALS.get(words[word_index + 1], 10) < 10:
                word_index, place_value = word_index + 1, place_value / 10
                group += place_value * _CARDINALS[words[word_index]]
        else:
            return total + group, end
        end = word_index + 1
