"""Parses the values in a model's text, and compares them with the values that a solver found.

A value is a number, a boolean, or a symbolic constant of the program, which is called a choice here.
"""

import calendar
import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from solvers.parsing.arithmetic import (
    CONSTANTS,
    RESERVED_NAMES,
    Number,
    evaluate_expression_at,
    is_same_number,
)
from solvers.parsing.tokenizer import Token, split_words, stem_word, tokenize
from solvers.proof import ConstraintSet, iter_leaves

BOOLEAN_WORDS = {"yes": True, "true": True, "no": False, "false": False}
_CALENDAR_NAMES = (*calendar.day_name, *calendar.month_name)
APPROXIMATION_WORDS = {"about", "approximately", "approx", "roughly", "around", "≈"}


@dataclass(frozen=True)
class ParsedNumber:
    """A number as it is written in a text.

    Attributes:
        value: Its value.
        decimal_places: The number of digits after the point, if it is a plain decimal and so may be rounded.
        is_approximate: Whether the text marks it as rounded, with "about" or a trailing "...".
        alternatives: Other values that the writer may mean. The value of 25% is 1/4, and 25 is an
            alternative.
    """

    value: Number
    decimal_places: int | None = None
    is_approximate: bool = False
    alternatives: tuple[Fraction, ...] = ()

    def matches(self, expected: Number, *, lenient: bool = False) -> bool:
        """Return whether this number equals `expected`, or rounds it and is marked as approximate.

        With `lenient`, `alternatives` match too, and so does an unmarked rounding to 0.01 or to 1% of
        `expected`.
        """
        if not isinstance(self.value, Fraction) or not self.value or expected.imag:
            return is_same_number(self.value, expected)
        target = Fraction(expected.real)
        for number in (self.value, *(self.alternatives if lenient else ())):
            if is_same_number(number, expected):
                return True
            if self.decimal_places is None:
                continue
            difference, precision = abs(number - target), abs(number / self.value) / 10**self.decimal_places
            is_precise = precision < 1 and (precision * 100 <= abs(target) or precision * 100 <= 1)
            # A small rounded integer does not count: "about 3 buses" hides whether 3.04 should round up.
            is_marked_approximate = self.is_approximate and (precision < 1 or abs(number) >= 10)
            if (
                (is_marked_approximate or (lenient and is_precise))
                and difference * 2 <= precision
                and difference * 40 <= abs(target)
            ):
                return True
        return False


@dataclass(frozen=True)
class TextItem:
    """A value, word or symbol of a text. `value` is a number, a boolean or a choice, and otherwise None."""

    text: str
    value: ParsedNumber | bool | str | None = None


def parse_solver_number(value: object) -> Fraction | None:
    """Return a solver's `value`, such as 3 or "1/3", as a fraction, or None if it is not rational."""
    is_number = re.fullmatch(
        r"-?[0-9]{1,4000}(/[1-9][0-9]{0,4000}|\.[0-9]{1,4000})?(e[-+]?[0-9]{1,3})?", str(value)
    )
    return Fraction(str(value)) if is_number else None


class ValueParser:
    """Parses values with the vocabulary of one program: its constants, and the symbols in its solution."""

    def __init__(self, constraints: ConstraintSet, model: dict[str, Any]) -> None:
        self._is_algebra = constraints.language.lower() == "sympy"
        self._symbols: dict[str, Number] = {}
        string_values = [
            parsed_value
            for leaf in iter_leaves(model)
            if isinstance(parsed_value := self.parse_solver_value(leaf), str)
        ]
        self._choices = {
            spelling: choice
            for choice in (
                *sorted(_find_program_constants(constraints) - BOOLEAN_WORDS.keys()),
                *string_values,
            )
            for spelling in _generate_spellings(choice)
        }
        self._max_choice_tokens = max(map(len, self._choices), default=0)

    @property
    def has_symbols(self) -> bool:
        """Whether a formula that was parsed has a free variable."""
        return not self._symbols.keys() <= CONSTANTS.keys()

    def parse_solver_value(self, value: Any) -> Any:
        """Convert a solver's `value` to a boolean, a number, a choice or a list of them.

        A formula becomes its numeric value at a fixed sample point, so that equivalent formulas compare
        equal.
        """
        if isinstance(value, list | tuple):
            return [self.parse_solver_value(item) for item in value]
        text = str(value)
        if text.lower() in BOOLEAN_WORDS:
            return BOOLEAN_WORDS[text.lower()]
        if (number := parse_solver_number(text)) is not None:
            return number
        if re.fullmatch(r"-?\d+\.\d+\.\.\.", text):
            return complex(text[:-3])
        if (self._is_algebra and "oo" not in text) or re.match(r"-?sqrt\(", text):
            with contextlib.suppress(ValueError, ArithmeticError):
                return self._evaluate_formula(tokenize(text))
        return text

    def _evaluate_formula(self, tokens: list[Token]) -> Number:
        symbols = {**CONSTANTS, **self._symbols}
        for name in sorted(
            {token.text for token in tokens if token.text.isidentifier()} - RESERVED_NAMES - {*self._symbols}
        ):
            symbols[name] = Fraction(-104_729 - 7_919 * len(symbols) ** 3, 655_357)
        expression = evaluate_expression_at(tokens, 0, symbols)
        if expression is None or expression.end != len(tokens):
            raise ValueError
        self._symbols = symbols
        return expression.value

    def matches_solver_value(self, parsed_value: object, solver_value: Any, *, lenient: bool = False) -> bool:
        """Return whether `parsed_value`, an item's value or a list of them, equals `solver_value`.

        `lenient` is passed to `ParsedNumber.matches`.
        """
        expected = self.parse_solver_value(solver_value)
        if isinstance(expected, list):
            parsed_items, expected_items = (
                parsed_value if isinstance(parsed_value, list) else [parsed_value],
                list(iter_leaves(solver_value)),
            )
            pairs = zip(parsed_items, expected_items, strict=False)
            return len(parsed_items) == len(expected_items) and all(
                self.matches_solver_value(*pair, lenient=lenient) for pair in pairs
            )
        if isinstance(expected, bool | str):
            return type(parsed_value) is type(expected) and parsed_value == expected
        return isinstance(parsed_value, ParsedNumber) and parsed_value.matches(expected, lenient=lenient)

    def parse_items(self, text: str) -> list[TextItem]:
        """Split `text` into items, evaluating each arithmetic expression to one value.

        Raises:
            ArithmeticError: If an expression is undefined or too large.
            ValueError: If a number has too many digits.
        """
        tokens, items, index = tokenize(text), list[TextItem](), 0
        while index < len(tokens):
            previous_text = items[-1].text.lower() if items else ""
            new_items, index = self._parse_choice_at(tokens, index) or self._parse_number_at(
                tokens, index, previous_text
            )
            items += new_items
        return items

    def _parse_choice_at(self, tokens: list[Token], index: int) -> tuple[list[TextItem], int] | None:
        for end in range(min(index + self._max_choice_tokens, len(tokens)), index, -1):
            # A single letter is case-sensitive, to distinguish plan A from the article "a".
            spelling = tuple(
                token.text if end == index + 1 and len(token.text) == 1 else stem_word(token.text)
                for token in tokens[index:end]
            )
            if spelling in self._choices:
                return [
                    TextItem(" ".join(token.text for token in tokens[index:end]), self._choices[spelling])
                ], end
        return None

    def _parse_number_at(
        self, tokens: list[Token], index: int, previous_text: str
    ) -> tuple[list[TextItem], int]:
        token = tokens[index]
        is_plus_minus = token.text == "±"
        # The 2 of "m^2" is part of a unit, and so is the hyphen of "20-year-old".
        is_unit = previous_text == "^" or (
            token.text == "-" and token.is_adjacent and previous_text.isalpha()
        )
        expression = (
            None
            if is_unit
            else evaluate_expression_at(
                tokens, index + is_plus_minus, self._symbols or {"pi": CONSTANTS["pi"]}
            )
        )
        if expression is None:
            return [TextItem(token.text, BOOLEAN_WORDS.get(token.lowercase))], index + 1
        end, text = (
            expression.end,
            "".join(part.text for part in tokens[index + is_plus_minus : expression.end]),
        )
        next_text = tokens[end].text if end < len(tokens) else ""
        decimal_match = re.fullmatch(r"-?[\d,]*\.?(\d*)", text)
        decimal_places, value, alternatives = (
            len(decimal_match[1]) if decimal_match else None,
            expression.value,
            tuple[Fraction, ...](),
        )
        if next_text == "%" and isinstance(value, Fraction):
            decimal_places, value, alternatives = (
                None if decimal_places is None else decimal_places + 2,
                value / 100,
                (value,),
            )
        if next_text == "..." and decimal_places and isinstance(value, Fraction):
            # Digits before "..." are truncated, not rounded, so use the midpoint of their interval.
            value += Fraction(5 if value > 0 else -5, 10 ** (decimal_places + 1))
        is_approximate = previous_text in APPROXIMATION_WORDS or next_text == "..."
        numbers = (
            ParsedNumber(value * sign, decimal_places, is_approximate, alternatives)
            for sign in (1, -1)[: 1 + is_plus_minus]
        )
        return [TextItem(text, part) for part in numbers], end + (next_text in ("%", "..."))


def get_item_values(items: Sequence[TextItem]) -> list[Any]:
    """Return the values of those `items` that have one, in order."""
    return [item.value for item in items if item.value is not None]


def _generate_spellings(choice: str) -> Iterator[tuple[str, ...]]:
    if len(choice) == 1:
        yield from ((choice.upper(),), (choice.replace("a", "A"),))
    elif len(choice) < 200:
        yield tuple(stem_word(token.text) for token in tokenize(choice))
        if choice.isidentifier():
            yield tuple(map(stem_word, split_words(choice)))
        yield from (
            (stem_word(name),)
            for name in _CALENDAR_NAMES
            if name.lower().startswith(choice.lower()) and choice[2:]
        )
        if choice == "oo":
            yield (stem_word("infinity"),)


def _find_program_constants(constraints: ConstraintSet) -> set[str]:
    """Return the program's symbolic constants, so that a wrong one is also parsed as a value."""
    source = constraints.source
    string_literals = (
        set(re.findall(r'"([^"\n]{1,60})"', source)) if constraints.language.lower() != "sympy" else set()
    )
    if constraints.objective and constraints.language.lower() == "prolog":
        code = re.sub(r"%.*|:- *(?:use_module|dynamic|table).*", "", source)
        atoms = re.findall(r"[(,[=|]\s*(?:([a-z]\w*)|'([^'\n]{1,60})')(?=\s*[]),|.;])", code)
        return string_literals | {bare_atom or quoted_atom for bare_atom, quoted_atom in atoms}
    declarations = re.findall(r"\benum\s+\w+\s*=\s*\{([^}]*)", source)
    declarations += re.findall(r"\(declare-datatypes?\b(.*?)(?=\((?:declare|define|assert)|\Z)", source, re.S)
    sorts = re.findall(r"\(declare-(?:const \S+|fun \S+ \([^)]*\)|datatype) (\w+)|\((\w+) 0\)", source)
    words = {
        word
        for declaration in declarations
        for word in re.findall(r"[^\W\d]\w*", re.sub(";.*", "", declaration))
    }
    return string_literals | (words - {word for pair in sorts for word in pair})
