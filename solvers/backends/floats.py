"""Recovers exact fractions from the floats that MiniZinc and Prolog return (rational approximation)."""

from decimal import Decimal
from fractions import Fraction

from solvers.backends.report import serialize_fraction


def find_simplest_fraction(number: float, tolerance: float = 1e-14) -> Fraction | None:
    """Return a simple fraction that is close to `number`, or None if there is none.

    Args:
        number: A finite float.
        tolerance: The maximum relative error of a fraction with a denominator up to 1,000. A decimal of 11
            significant digits is tried next, with a tenth of this tolerance.
    """
    exact_value = Fraction(number)
    approximation = exact_value.limit_denominator(1000)
    # Beyond this bound, almost every float is within the tolerance of such a fraction, so a match is no
    # evidence.
    is_significant = abs(number) * tolerance * approximation.denominator**2 < 1e-3
    if is_significant and abs(approximation - exact_value) <= tolerance * abs(number):
        return approximation
    short_decimal = Decimal(f"{number:.10e}")
    return (
        Fraction(short_decimal)
        if abs(Fraction(short_decimal) - exact_value) <= tolerance * abs(number) / 10
        else None
    )


def serialize_float(number: float) -> int | float | str:
    """Return `number` as a proof value: 0.30000000000000004 gives "3/10", and sqrt(2) stays a float."""
    fraction = find_simplest_fraction(number)
    return number if fraction is None else serialize_fraction(fraction)
