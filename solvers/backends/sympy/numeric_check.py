"""Checks SymPy's calculus results by numerical evaluation, which is independent of its symbolic rules.

Derivatives are compared with finite differences, integrals with quadrature, limits and series with nearby
values, and sums and products with their terms. Each function in `NUMERIC_CHECKS` takes the result and then
the arguments of the call. It returns True, False, or None if it cannot decide.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import sympy

_SAMPLE_FRACTIONS = ((17, 7), (-23, 11), (5, 13))
SAMPLE_COUNT = len(_SAMPLE_FRACTIONS)
_PRECISION_DIGITS = 1000
_MAX_TERMS = 2000


def build_sample_point(symbols: set[Any], sample_index: int) -> dict[Any, Any]:
    """Return a fixed rational value for each of `symbols`, adjusted to its sign and integer assumptions.

    `sample_index`, which is below `SAMPLE_COUNT`, selects the point.
    """
    point = {}
    for index, symbol in enumerate(sorted(symbols, key=str)):
        numerator, denominator = _SAMPLE_FRACTIONS[sample_index]
        value = sympy.Rational(numerator + 2 * index * (index + 1), 1 if symbol.is_integer else denominator)
        value = abs(value) if symbol.is_nonnegative else -abs(value) if symbol.is_nonpositive else value
        point[symbol] = 2 * value if symbol.is_even else value
    return point


def _evaluate_at(expression: Any, point: dict[Any, Any]) -> Any:
    """Evaluate `expression` numerically at `point`. Raises ValueError if the value is undefined."""
    value = expression.xreplace(
        {symbol: sympy.N(number, _PRECISION_DIGITS) for symbol, number in point.items()}
    )
    if not (value := value.evalf(_PRECISION_DIGITS)).is_number or value.has(sympy.nan, sympy.zoo):
        raise ValueError(value)
    return value


def _is_close(measured: Any, claimed: Any) -> bool:
    return bool(claimed.is_finite and abs(measured - claimed) <= 1e-8 * abs(claimed) + 1e-20)


def _check_limit(result: Any, expression: Any, variable: Any, target: Any, directions: str) -> bool | None:
    point = build_sample_point((expression.free_symbols | target.free_symbols) - {variable}, 0)
    expression, target, result = (item.subs(point) for item in (expression, target, result))
    verdicts = []
    for direction in [1] if target.is_infinite else [int(f"{sign}1") for sign in directions]:
        # At a larger scale, expressions such as exp(exp(x)) could not be evaluated.
        scales = (sympy.Integer(10) ** digits for digits in (12, 48))
        nearby_points = [
            sympy.sign(target) * scale if target.is_infinite else target + direction / scale
            for scale in scales
        ]
        farther_value, closer_value = (_evaluate_at(expression, {variable: item}) for item in nearby_points)
        if result in (sympy.oo, -sympy.oo):
            verdicts.append(
                bool(closer_value * sympy.sign(result) > 2 * abs(farther_value) and abs(closer_value) > 10)
            )
        elif _is_close(closer_value, _evaluate_at(result, {})):
            verdicts.append(True)
        elif _is_close(farther_value, closer_value):
            return False
        else:
            verdicts.append(False)
    return all(verdicts) or None


def _check_derivative(result: Any, expression: Any, *variables: Any) -> bool | None:
    """Compare `result` with a central finite difference at two sample points."""
    step = sympy.Rational(1, 10**30)
    differentiation_variables = sympy.Derivative(expression, *variables).variables
    if len(differentiation_variables) > 8:
        return None
    verdicts = []
    for sample_index in (0, 2):
        point, total = (
            build_sample_point(expression.free_symbols | set(differentiation_variables), sample_index),
            0,
        )
        for signs in itertools.product((1, -1), repeat=len(differentiation_variables)):
            offset_point = dict(point)
            for variable, sign in zip(differentiation_variables, signs, strict=True):
                offset_point[variable] += sign * step
            total += math.prod(signs) * _evaluate_at(expression, offset_point)
        verdicts.append(
            _is_close(total / (2 * step) ** len(differentiation_variables), _evaluate_at(result, point))
        )
    return all(verdicts)


def _check_series(result: Any, expression: Any, *_: Any) -> bool | None:
    """Check that the remainder of the series `result` shrinks at least as fast as its order term."""
    if (order := result.getO()) is None:
        point = build_sample_point(expression.free_symbols, 0)
        return _is_close(_evaluate_at(expression, point), _evaluate_at(result, point))
    ((variable, centre),) = zip(order.variables, order.point, strict=True)
    ratios = []
    for scale in (sympy.Integer(10) ** 4, sympy.Integer(10) ** 8):
        nearby_point = sympy.sign(centre) * scale if centre.is_infinite else centre + 1 / scale
        point = build_sample_point(expression.free_symbols, 0) | {variable: nearby_point}
        ratios.append(
            abs(_evaluate_at(expression - result.removeO(), point) / _evaluate_at(order.expr, point))
        )
    return bool(ratios[1] <= 10 * ratios[0] + 1e-20)


def _check_integral(result: Any, *arguments: Any) -> bool | None:
    integral = sympy.Integral(*arguments)
    if len(integral.limits) > 1 and arguments[0].is_polynomial(*integral.variables):
        # Multidimensional quadrature is too slow, so a polynomial is integrated exactly, one variable at a
        # time.
        integrand = arguments[0]
        for variable, low, high in integral.limits:
            antiderivative = sympy.Poly(integrand, variable).integrate().as_expr()
            integrand = sympy.expand(antiderivative.subs(variable, high) - antiderivative.subs(variable, low))
        return bool(sympy.expand(integrand - result) == 0)
    point = build_sample_point(integral.free_symbols, 0)
    measured = integral.subs(point).evalf(15, chop=True)
    return (not measured.has(sympy.Integral) and _is_close(measured, _evaluate_at(result, point))) or None


def _iter_terms(term: Any, limits: tuple[Any, ...]) -> Iterator[Any]:
    """Yield `term` for each index value of a finite sum or product. The outermost of `limits` comes last."""
    if not limits:
        yield term
        return
    *inner_limits, (index, low, high) = limits
    for value in range(int(low), int(high) + 1):
        yield from _iter_terms(
            term.subs(index, value), tuple(limit.subs(index, value) for limit in inner_limits)
        )


def _build_accumulation_check(operator_class: Any, combine: Any) -> Callable[..., bool | None]:
    """Return the check for `sympy.Sum` or `sympy.Product`, whose terms `combine` adds or multiplies."""

    def check_accumulation(result: Any, *arguments: Any) -> bool | None:
        unevaluated = operator_class(*arguments)
        bound_symbols = set().union(
            *[bound.free_symbols for limit in unevaluated.limits for bound in limit[1:]]
        )
        # Symbols in the bounds become integers. The others get a magnitude below 1, so that a power series
        # converges.
        point = build_sample_point(unevaluated.free_symbols, 2)
        point = {symbol: value / (1 + abs(value)) for symbol, value in point.items()}
        point |= {
            symbol: sympy.Integer(7 + offset)
            for offset, symbol in enumerate(sorted(bound_symbols & {*point}, key=str))
        }
        unevaluated, claimed = unevaluated.subs(point), result.subs(point)
        if not any(limit.has(sympy.oo, -sympy.oo) for limit in unevaluated.limits):
            terms = list(
                itertools.islice(_iter_terms(unevaluated.function, unevaluated.limits), _MAX_TERMS + 1)
            )
            if len(terms) <= _MAX_TERMS:
                return _is_close(_evaluate_at(combine(*terms), {}), _evaluate_at(claimed, {}))
        if operator_class is sympy.Product:
            return None
        measured = unevaluated.evalf(15)
        return (not measured.has(sympy.Sum) and _is_close(measured, _evaluate_at(claimed, {}))) or None

    return check_accumulation


NUMERIC_CHECKS: dict[str, Callable[..., bool | None]] = {
    **{
        "limit": _check_limit,
        "diff": _check_derivative,
        "series": _check_series,
        "integrate": _check_integral,
    },
    "summation": _build_accumulation_check(sympy.Sum, sympy.Add),
    "product": _build_accumulation_check(sympy.Product, sympy.Mul),
}
