"""The semantics of SMT-LIB's operators in plain Python, with which `evaluator.py` rechecks Z3's models.

An Int or a Real is a `Fraction`, a datatype value is a tuple of its constructor and fields, and bit-vectors
and arrays have the classes below.
"""

import decimal
import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

PRECISION_DIGITS = 60
"""The number of digits with which an irrational number is approximated."""


class UnsupportedTermError(Exception):
    """A term uses an operator or a construct that is not implemented here. The message is its name."""


class IllSortedError(Exception):
    """A fraction occurs where an Int is required. Z3 would silently round it down."""


@dataclass(frozen=True)
class BitVector:
    """A bit-vector value: the unsigned integer `number`, in `width` bits."""

    number: int
    width: int

    @classmethod
    def from_integer(cls, number: int, width: int) -> BitVector:
        """Create a bit-vector from the low `width` bits of `number`, in two's complement."""
        return cls(number % (1 << width), width)

    @property
    def signed(self) -> int:
        """The value as a two's complement signed integer."""
        return self.number - (self.number >> (self.width - 1) << self.width)


@dataclass(frozen=True)
class ArrayValue:
    """An immutable SMT-LIB array.

    Attributes:
        default: The value at every index that is not in `cells`.
        cells: The (index, value) pairs whose value differs from `default`.
    """

    default: Any
    cells: frozenset[tuple[Any, Any]] = frozenset()

    def select(self, index: Any) -> Any:
        """Return the value at `index`."""
        return dict(self.cells).get(index, self.default)

    def store(self, index: Any, value: Any) -> ArrayValue:
        """Return a copy that has `value` at `index`."""
        cells = {**dict(self.cells), index: value}
        return ArrayValue(self.default, frozenset(cell for cell in cells.items() if cell[1] != self.default))


def require_integer(number: Fraction) -> int:
    """Return `number` as an int. Raises `IllSortedError` if it is fractional."""
    if number.denominator != 1:
        raise IllSortedError
    return number.numerator


def _compute_modulo(dividend: Fraction, divisor: Fraction) -> Fraction:
    # SMT-LIB's mod is Euclidean: the result is never negative.
    return Fraction(require_integer(dividend) % abs(require_integer(divisor)))


def compute_power(base: Fraction, exponent: Fraction) -> Fraction:
    """Return `base ** exponent`: exactly for an integer exponent, and otherwise to `PRECISION_DIGITS`.

    Raises:
        ZeroDivisionError: The power is undefined, as for 0^0 or a root of a negative number.
    """
    if (base == 0 and exponent <= 0) or (base < 0 and exponent.denominator != 1):
        raise ZeroDivisionError
    if exponent.denominator == 1:
        return base**exponent.numerator
    with decimal.localcontext(prec=PRECISION_DIGITS + 20) as context:
        decimal_base, decimal_exponent = (
            decimal.Decimal(number.numerator) / number.denominator for number in (base, exponent)
        )
        root = decimal_base**decimal_exponent
        context.prec = PRECISION_DIGITS
        return Fraction(+root)


def _make_left_associative(operation: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *values: functools.reduce(operation, values)


def _make_bitvector_operator(
    operation: Callable[[int, int], int], attribute: str = "number"
) -> Callable[..., Any]:
    return _make_left_associative(
        lambda a, b: BitVector.from_integer(operation(getattr(a, attribute), getattr(b, attribute)), a.width)
    )


def _make_bitvector_comparison(predicate: Callable[[int, int], bool], attribute: str) -> Callable[..., Any]:
    return lambda a, b: predicate(getattr(a, attribute), getattr(b, attribute))


def _get_substring(text: str, start: Fraction, length: Fraction | int = 1) -> str:
    return text[int(start) : int(start + length)] if start >= 0 and length > 0 else ""


def _make_arithmetic_operator(operation: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    # Z3 coerces true to 1 and false to 0, as Fraction does.
    return lambda *values: functools.reduce(operation, map(Fraction, values))


def _make_chainable(predicate: Callable[[Any, Any], bool]) -> Callable[..., bool]:
    return lambda *values: all(itertools.starmap(predicate, itertools.pairwise(values)))


RELATIONS: dict[str, Callable[..., bool]] = {
    **{
        "=": _make_chainable(operator.eq),
        "<": _make_chainable(operator.lt),
        "<=": _make_chainable(operator.le),
    },
    **{">": _make_chainable(operator.gt), ">=": _make_chainable(operator.ge)},
    "distinct": lambda *values: len(set(values)) == len(values),
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **RELATIONS,
    "not": operator.not_,
    "xor": lambda *values: sum(values) % 2 == 1,
    **{
        "+": _make_arithmetic_operator(operator.add),
        "*": _make_arithmetic_operator(operator.mul),
        "/": _make_arithmetic_operator(operator.truediv),
    },
    **{
        "mod": _make_arithmetic_operator(_compute_modulo),
        "^": _make_arithmetic_operator(compute_power),
        "**": _make_arithmetic_operator(compute_power),
        "abs": abs,
        "to_real": Fraction,
    },
    "-": lambda *values: _make_arithmetic_operator(operator.sub)(*(values if values[1:] else (0, *values))),
    "div": _make_arithmetic_operator(lambda a, b: (a - _compute_modulo(a, b)) / b),
    "rem": lambda a, b: _compute_modulo(a, b) * (1 if b > 0 else -1),
    "to_int": math.floor,
    "is_int": lambda value: value.denominator == 1,
    **{"select": ArrayValue.select, "store": ArrayValue.store},
    **{
        "bvadd": _make_bitvector_operator(operator.add),
        "bvsub": _make_bitvector_operator(operator.sub),
        "bvmul": _make_bitvector_operator(operator.mul),
    },
    **{
        "bvand": _make_bitvector_operator(operator.and_),
        "bvor": _make_bitvector_operator(operator.or_),
        "bvxor": _make_bitvector_operator(operator.xor),
    },
    **{
        "bvnand": _make_bitvector_operator(lambda a, b: ~(a & b)),
        "bvnor": _make_bitvector_operator(lambda a, b: ~(a | b)),
    },
    **{
        "bvxnor": _make_bitvector_operator(lambda a, b: ~(a ^ b)),
        "bvlshr": _make_bitvector_operator(operator.rshift),
    },
    **{
        "bvudiv": _make_bitvector_operator(operator.floordiv),
        "bvurem": _make_bitvector_operator(operator.mod),
    },
    "bvsdiv": _make_bitvector_operator(lambda a, b: int(Fraction(a, b)), "signed"),
    "bvsrem": _make_bitvector_operator(lambda a, b: a - b * int(Fraction(a, b)), "signed"),
    "bvsmod": _make_bitvector_operator(operator.mod, "signed"),
    "bvshl": lambda a, b: BitVector.from_integer(a.number << min(b.number, a.width), a.width),
    "bvashr": lambda a, b: BitVector.from_integer(a.signed >> b.number, a.width),
    "bvnot": lambda a: BitVector.from_integer(~a.number, a.width),
    "bvneg": lambda a: BitVector.from_integer(-a.number, a.width),
    "bvcomp": lambda a, b: BitVector(int(a == b), 1),
    "concat": _make_left_associative(
        lambda a, b: BitVector(a.number << b.width | b.number, a.width + b.width)
    ),
    **dict.fromkeys(("bv2nat", "bv2int", "ubv_to_int"), lambda a: a.number),
    **{
        f"bv{sign}{name}": _make_bitvector_comparison(getattr(operator, name), attribute)
        for sign, attribute in (("u", "number"), ("s", "signed"))
        for name in ("lt", "le", "gt", "ge")
    },
    **{
        "str.++": _make_left_associative(operator.add),
        "str.len": len,
        "str.at": _get_substring,
        "str.substr": _get_substring,
    },
    **{
        "str.contains": operator.contains,
        "str.<": _make_chainable(operator.lt),
        "str.<=": _make_chainable(operator.le),
    },
    "str.prefixof": lambda part, text: text.startswith(part),
    "str.suffixof": lambda part, text: text.endswith(part),
    "str.indexof": lambda text, part, start=0: text.find(part, int(start)) if start >= 0 else -1,
    "str.replace": lambda text, old, new: text.replace(old, new, 1),
    "str.to_int": lambda text: int(text) if text.isascii() and text.isdigit() else -1,
    "str.from_int": lambda number: str(number) if number >= 0 else "",
}
# Operators of the form (_ NAME INDEX...). Each function takes the indices first, and then the operands.
INDEXED_OPERATORS: dict[str, Callable[..., Any]] = {
    "extract": lambda high, low, a: BitVector.from_integer(a.number >> low, high - low + 1),
    "zero_extend": lambda extra_bits, a: BitVector(a.number, a.width + extra_bits),
    "sign_extend": lambda extra_bits, a: BitVector.from_integer(a.signed, a.width + extra_bits),
    "repeat": lambda times, a: OPERATORS["concat"](*[a] * times),
    "rotate_left": lambda shift, a: INDEXED_OPERATORS["rotate_right"](-shift, a),
    "rotate_right": lambda shift, a: BitVector.from_integer(
        (a.number << a.width | a.number) >> shift % a.width, a.width
    ),
    **dict.fromkeys(
        ("int2bv", "int_to_bv"), lambda width, number: BitVector.from_integer(require_integer(number), width)
    ),
    "at-most": lambda maximum, *values: sum(values) <= maximum,
    "at-least": lambda minimum, *values: sum(values) >= minimum,
}
