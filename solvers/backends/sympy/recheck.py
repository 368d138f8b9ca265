"""Rechecks SymPy's results independently, by substituting numbers into them.

A verdict is True, False, or None if it is undecided.
"""

from typing import Any

import sympy

from solvers.backends.sympy.allowlist import REWRITE_FUNCTIONS
from solvers.backends.sympy.numeric_check import NUMERIC_CHECKS, SAMPLE_COUNT, build_sample_point

RECHECKED_FUNCTIONS = {*REWRITE_FUNCTIONS, *NUMERIC_CHECKS}


def is_zero(value: Any) -> bool | None:
    """Return whether the expression `value` is zero, or None if that is undecided.

    True needs an exact proof. Numerical evaluation can only give False.
    """
    if value.has(sympy.nan, sympy.zoo):
        return False
    if value.is_Rational:
        return bool(value == 0)
    if sympy.expand(value) == 0:
        return True
    for root in value.atoms(sympy.CRootOf):
        # Evaluating a CRootOf numerically is very slow. Divisibility by its polynomial proves that the value
        # is zero.
        remainder = value.xreplace({root: root.poly.gen}).as_poly(root.poly.gen)
        if value.is_number and remainder is not None and remainder.rem(root.poly).is_zero:
            return True
    if value.is_number and abs(value.evalf(30, chop=1e-25)) > 0:
        return False
    if sympy.simplify(value) == 0:
        return True
    if value.is_number and value.is_algebraic:
        return bool(sympy.minimal_polynomial(value).is_Symbol)
    return None


def combine_verdicts(verdicts: list[bool | None]) -> bool | None:
    """Return False if any of `verdicts` is False, else None if any is None, else True."""
    return False if False in verdicts else None if None in verdicts else True


def recheck_result(name: str, arguments: list[Any], result: Any) -> bool | None:
    """Return whether `result` is correct for a call, or None if that is undecided.

    Args:
        name: The function that was called, which is in `RECHECKED_FUNCTIONS`.
        arguments: The arguments of the call.
        result: What SymPy returned.
    """
    if isinstance(arguments[0], sympy.MatrixBase) and isinstance(result, sympy.MatrixBase):
        element_pairs = zip(arguments[0], result, strict=True)
        return combine_verdicts(
            [recheck_result(name, [before, *arguments[1:]], after) for before, after in element_pairs]
        )
    if name in REWRITE_FUNCTIONS and isinstance(arguments[0], sympy.Eq) and isinstance(result, sympy.Eq):
        before, after = (equation.lhs - equation.rhs for equation in (arguments[0], result))
        return (before / after).simplify().is_number or None
    if isinstance(arguments[0], sympy.Eq) and result is sympy.true:
        return _are_equal_at_sample_points(*arguments[0].args)
    if name in REWRITE_FUNCTIONS and arguments[0] == result:
        return True
    if not isinstance(arguments[0], sympy.Expr) or not isinstance(result, sympy.Expr):
        return None
    if name in REWRITE_FUNCTIONS:
        return _are_equal_at_sample_points(arguments[0], result)
    integral = sympy.Integral(*arguments) if name == "integrate" else None
    if integral is not None and all(len(limit) == 1 for limit in integral.limits):
        return _are_equal_at_sample_points(arguments[0], result.diff(*integral.variables))
    try:
        return NUMERIC_CHECKS[name](result, *arguments)
    except ArithmeticError, TypeError, ValueError, NotImplementedError:
        return None


def _are_equal_at_sample_points(before: Any, after: Any) -> bool | None:
    symbols, has_compared = before.free_symbols | after.free_symbols, False
    for sample_index in range(SAMPLE_COUNT if symbols else 1):
        left, right = (
            side.doit().subs(build_sample_point(symbols, sample_index)) for side in (before, after)
        )
        if left.has(sympy.nan, sympy.zoo):
            continue
        difference = sympy.S.Zero if left == right else left - right
        if not difference.is_Rational:
            difference = difference.evalf(50, chop=1e-40)
        if difference != 0:
            return False if difference.is_number else None
        has_compared = True
    return has_compared or None
