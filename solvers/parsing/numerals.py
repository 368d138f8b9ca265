"""Locates and replaces the numeric literals in a solver program, and detects which of them are bounds.

The grounding check uses this to solve the program again with different numbers.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Literal

type BoundSide = Literal["upper", "lower"]

NUMERAL_PATTERN = (
    r"(?<![\w#])(?<![^.]\.)[0-9]{1,300}(?:_[0-9]{3})*(?:\.[0-9]{1,300})?(?:[eE][-+]?[0-9]{1,2})?(?!\w)"
)
_CONSTRAINT_END = r"\s*($|[,;)\]}]|\.(\s|$)|/\\|\\/|and\b)"
_CONSTRAINT_START = r"(^|[,;({]|constraint|:-|/\\|\\/|and)\s*-?$"
_DOMAIN_START = r"(\bvar\s+|\bins?\s+(?![^;]*\)\s*\())"
# The side of a bound, and the patterns before and after it. A comparison inside an "if" is not a bound.
_BOUND_CONTEXTS: tuple[tuple[BoundSide, str, str], ...] = (
    ("upper", rf"{_DOMAIN_START}[-\w.]+\s*\.\.\s*-?$|\bbetween\([^,()]*,\s*-?$", r"(?!\s*[-+*/])"),
    ("lower", rf"{_DOMAIN_START}-?$", r"\s*\.\."),
    ("lower", r"\bbetween\(\s*-?$", r"\s*,"),
    ("upper", r"\brange\(([^,()]*,\s*)?$", r"\s*\)"),
    ("upper", r"(<|<=|=<)\s*-?$", _CONSTRAINT_END),
    ("lower", r"(?<![-=])(>|>=)\s*-?$", _CONSTRAINT_END),
    ("upper", _CONSTRAINT_START, r"\s*#?>"),
    ("lower", _CONSTRAINT_START, r"\s*#?(<(?!-)|=<)"),
)


@dataclass(frozen=True)
class Numeral:
    """A numeric literal in a program.

    Attributes:
        start: The offset of its first character.
        end: The offset after its last character.
        value: Its magnitude. A minus sign is not part of the literal.
        side: "upper" for a bound that a larger magnitude relaxes, "lower" for one that it tightens, and None
            if the literal is not a bound.
    """

    start: int
    end: int
    value: Fraction
    side: BoundSide | None = None


type NumeralFinder = Callable[[str], Iterator[Numeral]]


def flip_side(side: BoundSide | None) -> BoundSide | None:
    """Return the opposite of `side`, or None if it is None."""
    return None if side is None else "lower" if side == "upper" else "upper"


def find_infix_numerals(
    text: str, ignored_pattern: str = r'"(?:[^"\\\n]|\\.)*"|%[^\n]*|/\*.*?\*/'
) -> Iterator[Numeral]:
    """Yield the numeric literals of a program in a language with infix operators.

    Args:
        text: The source of the program.
        ignored_pattern: A regular expression for the parts to skip, such as comments and strings. Constant
            subscripts are always skipped.
    """
    code = re.sub(
        rf"{ignored_pattern}|(?<=\w)\[[0-9, .]+\]", lambda match: " " * len(match[0]), text, flags=re.DOTALL
    )
    for match in re.finditer(NUMERAL_PATTERN, code):
        before, after = code[max(match.start() - 80, 0) : match.start()], code[match.end() : match.end() + 80]
        sides = (
            side
            for side, prefix_pattern, suffix_pattern in _BOUND_CONTEXTS
            if re.search(prefix_pattern, before) and re.match(suffix_pattern, after)
        )
        side = next(sides, None)
        if (parameter_match := re.search(r"\bint\s*:\s*(\w+)\s*=\s*$", before)) and after.lstrip().startswith(
            ";"
        ):
            is_limit = re.search(
                rf"\bvar\s+\w+\s*\.\.\s*{parameter_match[1]}\b|<=?\s*{parameter_match[1]}\s*;", code
            )
            side = (
                "upper"
                if is_limit and len(re.findall(rf"\.\.\s*{parameter_match[1]}\s*[])]", code)) == 0
                else None
            )
        value = Fraction(match[0].replace("_", ""))
        yield Numeral(match.start(), match.end(), value, flip_side(side) if before.endswith("-") else side)


def replace_numerals(text: str, replacements: Mapping[Numeral, Fraction]) -> str:
    """Return `text` with each numeral in `replacements` set to its new value. An integer stays an integer."""
    for numeral in sorted(replacements, key=lambda numeral: -numeral.start):
        number, is_integer = (
            replacements[numeral],
            text[numeral.start : numeral.end].replace("_", "").isdigit(),
        )
        literal = (
            str(round(number)) if is_integer else format_decimal(number) + ".0" * (number.denominator == 1)
        )
        # The space prevents a minus sign from merging with the preceding operator.
        text = text[: numeral.start] + " " * (number < 0) + literal + text[numeral.end :]
    return text


def format_decimal(number: Fraction) -> str:
    """Format `number` in decimal notation, without an exponent."""
    return f"{Decimal(number.numerator) / number.denominator:f}"
