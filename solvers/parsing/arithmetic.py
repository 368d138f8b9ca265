"""A recursive-descent evaluator for arithmetic that is embedded in prose.

Rational results are exact fractions. All others are floating-point complex numbers.
"""

import cmath
import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from solvers.parsing.tokenizer import Token

type Number = Fraction | complex

_MAX_BITS = 20_000
_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    **{name: getattr(cmath, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "exp", "log")},
    **{name: getattr(cmath, name) for name in ("sinh", "cosh", "tanh")},
    **{"ln": cmath.log, "abs": abs, "sqrt": lambda value: _raise_to_power(value, Fraction(1, 2))},
}
CONSTANTS = {"pi": complex(math.pi), "E": complex(math.e), "e": complex(math.e), "I": 1j, "i": 1j}
RESERVED_NAMES = {*_FUNCTIONS, "Abs", "pi", "E", "I"}


@dataclass(frozen=True)
class EvaluatedExpression:
    """The `value` of an expression, and the index `end` of the first token after it."""

    value: Number
    end: int


class _NotArithmeticError(Exception):
    """The tokens at the current position do not form an expression."""


def evaluate_expression_at(
    tokens: Sequence[Token], start: int, variables: Mapping[str, Number]
) -> EvaluatedExpression | None:
    """Evaluate the longest expression that starts at `tokens[start]`.

    Args:
        tokens: The tokens of the text.
        start: The index of the expression's first token.
        variables: The value of each name that the expression may use.

    Returns:
        The value and end index, or None if no expression starts there.

    Raises:
        ArithmeticError: If the expression is undefined or too large.
    """
    parser = _ExpressionParser(tokens, start, variables)
    try:
        value = parser.parse_sum()
    except _NotArithmeticError:
        return None
    except (ValueError, RecursionError) as error:
        raise ArithmeticError from error
    return EvaluatedExpression(value, parser.position)


def is_same_number(left: Number, right: Number) -> bool:
    """Compare two fractions exactly, or two floats to 13 digits. A fraction never equals a float."""
    if isinstance(left, Fraction) or isinstance(right, Fraction):
        return isinstance(left, Fraction) and isinstance(right, Fraction) and left == right
    return cmath.isclose(left, right, rel_tol=1e-13)


def _check_size(value: Number, exponent: int = 1) -> Number:
    """Return `value`, or raise OverflowError if `value ** exponent` could be slow to compute."""
    bit_length = (
        max(abs(value.numerator), value.denominator).bit_length() if isinstance(value, Fraction) else 0
    )
    if bit_length * exponent > _MAX_BITS:
        raise OverflowError
    return value


def _raise_to_power(base: Number, exponent: Number) -> Number:
    if isinstance(base, Fraction) and isinstance(exponent, Fraction):
        _check_size(base, exponent=abs(exponent.numerator))
        if exponent.denominator == 2 and base >= 0:
            root = Fraction(math.isqrt(base.numerator), math.isqrt(base.denominator))
            base, exponent = (root, exponent * 2) if root * root == base else (base, exponent)
        if exponent.denominator == 1:
            return base**exponent.numerator
    return complex(base) ** complex(exponent)


class _ExpressionParser:
    def __init__(self, tokens: Sequence[Token], position: int, variables: Mapping[str, Number]) -> None:
        self.tokens, self.position, self.variables = tokens, position, variables

    def _peek_token(self) -> Token:
        return self.tokens[self.position] if self.position < len(self.tokens) else Token("")

    def _try_parse(self, parse: Callable[[], Number], skip_count: int) -> Number | None:
        """Skip `skip_count` tokens and call `parse`. On failure, backtrack and return None.

        In prose, an apparent operator may be a hyphen or a slash, and then the expression ends before it.
        """
        start = self.position
        self.position += skip_count
        with contextlib.suppress(_NotArithmeticError):
            return parse()
        self.position = start
        return None

    def parse_sum(self) -> Number:
        value = self._parse_product()
        while (sign := self._peek_token().text) in ("+", "-") and (
            term := self._try_parse(self._parse_product, 1)
        ) is not None:
            value = _check_size(value + term if sign == "+" else value - term)
        return value

    def _parse_product(self) -> Number:
        value = self._parse_unary()
        while True:
            token = self._peek_token()
            is_implicit_product = token.is_adjacent and token.number is None and token.text not in ("+", "-")
            if token.text in ("*", "/"):
                factor = self._try_parse(self._parse_unary, 1)
            elif is_implicit_product or token.text in (*_FUNCTIONS, "√", "pi"):
                factor = self._try_parse(self._parse_power, 0)
            else:
                return value
            if factor is None:
                return value
            value = _check_size(value / factor if token.text == "/" else value * factor)

    def _parse_unary(self) -> Number:
        sign = self._peek_token().text
        if sign not in ("+", "-"):
            return self._parse_power()
        self.position += 1
        return -self._parse_unary() if sign == "-" else self._parse_unary()

    def _parse_power(self) -> Number:
        value = self._parse_atom()
        if self._peek_token().text == "^" and (exponent := self._try_parse(self._parse_unary, 1)) is not None:
            return _raise_to_power(value, exponent)
        return value

    def _parse_atom(self) -> Number:
        token = self._peek_token()
        self.position += 1
        if token.number is not None:
            return token.number
        if token.text == "(":
            value = self.parse_sum()
            if self._peek_token().text != ")":
                raise _NotArithmeticError
            self.position += 1
            return value
        if token.text == "√":
            return _raise_to_power(self._parse_atom(), Fraction(1, 2))
        if token.lowercase in _FUNCTIONS and self._peek_token().text == "(":
            result: Number = _FUNCTIONS[token.lowercase](self._parse_atom())
            return result
        if token.text in self.variables:
            return self.variables[token.text]
        if (
            len(token.text) <= 3
            and token.text
            and all(letter in self.variables for letter in token.text)
            and (self.tokens[self.position - 2].number is not None and token.is_adjacent)
        ):
            return math.prod((self.variables[letter] for letter in token.text), start=Fraction(1))
        raise _NotArithmeticError
