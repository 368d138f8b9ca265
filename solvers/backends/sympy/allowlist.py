"""The constants, functions, methods, attributes and keywords that a SymPy program may use.

Some functions are replaced by versions that stay exact, limit the size of their result, or do not evaluate
text. The messages of `ProgramRejectedError` get a line number as a prefix, and are sent to the model as
feedback.
"""

import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import sympy

from solvers.errors import ProgramRejectedError

MAX_POWER_BITS = 1_000_000
MAX_RANGE_ITEMS = 1_000_000

CONSTANTS = {"pi": sympy.pi, "E": sympy.E, "I": sympy.I, "oo": sympy.oo, "Reals": sympy.S.Reals}
CONSTANTS |= {"Integers": sympy.S.Integers, "Complexes": sympy.S.Complexes, "Naturals": sympy.S.Naturals}
CONSTANTS |= {"true": sympy.true, "false": sympy.false}
QUALIFIED_CONSTANTS = {**CONSTANTS, "e": sympy.E, "inf": sympy.oo, "Infinity": sympy.oo}
QUALIFIED_CONSTANTS |= {"Half": sympy.S.Half, "One": sympy.S.One, "Zero": sympy.S.Zero}

REWRITE_FUNCTIONS = {
    "simplify",
    "factor",
    "expand",
    "cancel",
    "apart",
    "together",
    "collect",
    "trigsimp",
    "radsimp",
}
REWRITE_FUNCTIONS |= {"powsimp", "ratsimp", "expand_trig", "expand_log", "logcombine"}
SYMBOLIC_FUNCTIONS = REWRITE_FUNCTIONS | {
    "diff",
    "integrate",
    "limit",
    "series",
    "summation",
    "product",
    "doit",
    "det",
    "inv",
}
SYMBOLIC_FUNCTIONS |= {
    "gcd",
    "lcm",
    "div",
    "quo",
    "rem",
    "coeff",
    "Sum",
    "Product",
    "Integral",
    "Derivative",
    "Limit",
}
SOLVER_FUNCTIONS = {"solve", "solveset", "linsolve", "nonlinsolve", "roots"}

_SYMPY_FUNCTION_NAMES = """
    Eq Ne Lt Le Gt Ge And Or Not Abs Max Min Mod Add Mul Piecewise Matrix eye Interval
    sqrt cbrt root real_root exp log ln floor ceiling sign re im conjugate arg rad deg
    sin cos tan cot sec csc asin acos atan atan2 sinh cosh tanh
    factorial binomial ff rf gamma fibonacci catalan harmonic
    isprime prime nextprime prevprime primepi primerange primefactors factorint divisors divisor_count
    totient mod_inverse igcd ilcm numer denom fraction degree discriminant div quo rem det trace
    diff integrate limit series summation product Sum Product Integral Derivative Limit
"""
METHODS = REWRITE_FUNCTIONS | {
    "subs",
    "doit",
    "diff",
    "integrate",
    "limit",
    "series",
    "removeO",
    "coeff",
    "equals",
}
METHODS |= {"det", "inv", "transpose", "rank", "trace", "dot", "cross", "norm", "eigenvals"}
ATTRIBUTES = {"lhs", "rhs", "T", "p", "q", "numerator", "denominator"}
ATTRIBUTES |= {
    f"is_{kind}" for kind in ("real", "integer", "positive", "negative", "nonnegative", "rational")
}
ASSUMPTIONS = {"real", "integer", "positive", "negative", "nonnegative", "nonpositive", "nonzero", "rational"}
ASSUMPTIONS |= {"even", "odd", "complex", "finite"}
KEYWORDS = {"dict", "domain", "dir", "n", "reverse"}
_NUMERAL_PATTERN = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(/\d+)?\s*")


def compute_power(base: Any, exponent: Any, modulus: Any = None) -> Any:
    """Return `base` to the power `exponent`, modulo `modulus` if it is given. Odd roots are real.

    Raises:
        ProgramRejectedError: The result would exceed `MAX_POWER_BITS`, or a modular power has a non-integer
            argument.
    """
    if modulus is not None:
        return pow(require_integer(base), require_integer(exponent), require_integer(modulus))
    if getattr(base, "is_Rational", False) and getattr(exponent, "is_Rational", False):
        magnitude = max(abs(base.p), base.q)
        if magnitude > 1 and abs(exponent) > MAX_POWER_BITS / math.log2(magnitude):
            raise ProgramRejectedError(f"this power has more than the limit of {MAX_POWER_BITS:,} bits.")
    return make_odd_roots_real(base**exponent)


def is_odd_root(exponent: Any) -> bool:
    """Return whether `exponent` is a fraction with an odd denominator above 1."""
    return bool(exponent.is_Rational and exponent.q > 1 and exponent.q % 2)


def make_odd_roots_real(value: Any) -> Any:
    """Replace each odd root of a negative number in `value`, which SymPy makes complex, by the real root."""
    if not isinstance(value, sympy.Expr):
        return value
    return value.replace(
        lambda subexpression: (
            subexpression.is_Pow and is_odd_root(subexpression.exp) and subexpression.base.is_negative
        ),
        lambda subexpression: (
            sympy.S.NegativeOne**subexpression.exp.p * (-subexpression.base) ** subexpression.exp
        ),
    )


def require_integer(value: Any) -> int:
    """Return the SymPy integer `value` as an int. Raises `ProgramRejectedError` for anything else."""
    if not getattr(value, "is_Integer", False):
        raise ProgramRejectedError(f"{str(value)[:60]} is not a whole number.")
    return int(value)


def parse_rational(value: Any, divisor: Any = 1) -> Any:
    """Return `value / divisor`, parsing a string argument as a numeral.

    Raises:
        ProgramRejectedError: A string is not a numeral. SymPy itself would evaluate it as Python.
    """
    if isinstance(value, str):
        if not _NUMERAL_PATTERN.fullmatch(value):
            raise ProgramRejectedError("text is never evaluated. Write the expression without quotes.")
        value = sympy.Rational(Fraction(value))
    return value if divisor == 1 else value / parse_rational(divisor)


def _build_range(*bounds: Any) -> list[int]:
    numbers = range(*map(require_integer, bounds))
    if numbers[MAX_RANGE_ITEMS:]:
        raise ProgramRejectedError(f"this range has more than the limit of {MAX_RANGE_ITEMS:,} items.")
    return list(numbers)


def _round_exactly(value: Any, decimal_places: Any = sympy.S.Zero) -> Any:
    """Round the exact `value`. A tie goes to the even neighbour, as in Python."""
    if value.is_Rational:
        return sympy.Rational(round(Fraction(value.p, value.q), require_integer(decimal_places)))
    scale = compute_power(sympy.Integer(10), decimal_places)
    return sympy.floor(value * scale + sympy.S.Half) / scale


def _accept_list_or_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    def call_function(*items: Any) -> Any:
        operands = list(items[0] if len(items) == 1 else items)
        if not operands:
            raise ProgramRejectedError("the list is empty, so this has no value.")
        return function(*operands)

    return call_function


def evaluate_exactly(value: Any, *digits: Any, n: Any = None) -> Any:
    """Implement `N`, `evalf` and `float`: evaluate `value` exactly, ignoring `digits` and `n`."""
    return value.doit() if isinstance(value, sympy.Basic) else value


NUMBER_CONSTRUCTORS = {"Rational", "Fraction", "S", "sympify", "Float", "nsimplify"}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(sympy, name) for name in (*_SYMPY_FUNCTION_NAMES.split(), *REWRITE_FUNCTIONS)},
    **dict.fromkeys(("Rational", "Fraction"), parse_rational),
    **dict.fromkeys(("S", "sympify", "Float", "nsimplify"), lambda value, *precision: parse_rational(value)),
    **dict.fromkeys(("N", "float"), evaluate_exactly),
    **dict.fromkeys(("int", "Integer", "trunc"), lambda value: int(value)),
    **dict.fromkeys(("pow", "Pow"), compute_power),
    # A list is returned without copying, because solutions are tracked by the identity of their list.
    **dict.fromkeys(("list", "tuple"), lambda items: items if isinstance(items, list) else list(items)),
    # sympy.gcd treats a third argument as a polynomial generator, and would silently omit it from the result.
    "gcd": _accept_list_or_arguments(lambda *items: sympy.gcd_list(items)),
    "lcm": _accept_list_or_arguments(lambda *items: sympy.lcm_list(items)),
    "max": _accept_list_or_arguments(sympy.Max),
    "min": _accept_list_or_arguments(sympy.Min),
    "sum": lambda items, start=sympy.S.Zero: sum(items, start),
    "prod": math.prod,
    "abs": sympy.Abs,
    "ceil": sympy.ceiling,
    "comb": sympy.binomial,
    "perm": sympy.ff,
    "radians": sympy.rad,
    "degrees": sympy.deg,
    "log10": lambda value: sympy.log(value, 10),
    "log2": lambda value: sympy.log(value, 2),
    "isqrt": lambda value: sympy.floor(sympy.sqrt(value)),
    "divmod": divmod,
    "round": _round_exactly,
    "range": _build_range,
    "len": len,
    "sorted": sorted,
    "zip": lambda *lists: list(zip(*lists, strict=False)),
}
