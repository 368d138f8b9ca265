"""Implements `solve` for the SymPy interpreter, with checks of soundness and completeness.

Each solution from `sympy.solve` is substituted into the equations. The list is then compared with the roots
from an independent method, because `sympy.solve` can omit roots. A residual is an equation's left side minus
its right side, so a solution makes it zero.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import sympy
from sympy.core.assumptions import check_assumptions

from solvers.backends.sympy.allowlist import is_odd_root, make_odd_roots_real
from solvers.backends.sympy.recheck import combine_verdicts, is_zero
from solvers.errors import ProgramRejectedError

type Solution = dict[Any, Any]


class UnsatisfiableError(Exception):
    """The statements were proved to have no solution. `args` contains the conflicting statements."""


class UndecidedError(Exception):
    """SymPy found no result, and did not prove that none exists."""


@dataclass
class SolveResult:
    """The result of one call of `solve`.

    Attributes:
        value: What the program receives, in the shape that `sympy.solve` would return.
        unknowns: The symbols that were solved for.
        solutions: Each solution, as a value by symbol.
        is_rechecked: Whether substitution confirms every solution, or None if that is undecided.
        is_complete: Whether `solutions` has every solution, or None if that is undecided.
    """

    value: Any
    unknowns: list[Any]
    solutions: list[Solution]
    is_rechecked: bool | None
    is_complete: bool | None


def solve_equations(
    statements: Any, *requested_symbols: Any, as_dicts: bool = False, domain: Any = None
) -> SolveResult:
    """Solve `statements` and check the solutions.

    Args:
        statements: An equation, an inequality or an expression that must be zero, or a sequence of them.
        *requested_symbols: The symbols to solve for, which may be in lists. The default is every free symbol.
        as_dicts: Whether `value` is always a list of dicts, as with `dict=True` in SymPy.
        domain: A set that must contain every unknown.

    Raises:
        UnsatisfiableError: There is provably no solution.
        UndecidedError: No solution was found, but one may exist.
        ProgramRejectedError: An unknown is not a symbol, or the statements are trivially true.
    """
    is_system = isinstance(statements, list | tuple | sympy.MatrixBase)
    relations = [sympy.sympify(item, strict=True) for item in (statements if is_system else [statements])]
    relations = [
        part for item in relations for part in (item.args if isinstance(item, sympy.And) else [item])
    ]
    if sympy.false in relations:
        raise UnsatisfiableError("An equation is false whatever the unknowns are.")
    residuals = [
        item.lhs - item.rhs if isinstance(item, sympy.Eq) else item
        for item in relations
        if item != sympy.true
    ]
    residuals = [
        entry for item in residuals for entry in (item if isinstance(item, sympy.MatrixBase) else [item])
    ]
    conditions = [item for item in residuals if not isinstance(item, sympy.Expr)]
    residuals = [item for item in residuals if isinstance(item, sympy.Expr) and item != 0]
    free_symbols = sorted(set().union(*[item.free_symbols for item in (*residuals, *conditions)]), key=str)
    unknowns = list(sympy.flatten(requested_symbols)) or free_symbols
    if not all(isinstance(unknown, sympy.Symbol) for unknown in unknowns):
        raise ProgramRejectedError(
            "solve takes the equations, in one list, and then the symbols to solve for."
        )
    if not residuals and not conditions:
        raise ProgramRejectedError("there is nothing to solve: the equations hold for any values.")
    if not residuals:
        region = sympy.reduce_inequalities(conditions, unknowns)
        if region == sympy.false:
            raise UnsatisfiableError(*map(str, conditions))
        return SolveResult(region, unknowns, [], is_rechecked=None, is_complete=False)
    if domain is not None:
        conditions += [sympy.Contains(unknown, domain, evaluate=False) for unknown in unknowns]
    # With at least as many equations as symbols, solve for all the symbols. Solving for a subset would ignore
    # the constraints on the others.
    target_symbols = (
        free_symbols
        if len(residuals) >= len(free_symbols) and set(unknowns) < set(free_symbols)
        else unknowns
    )
    solutions, is_rechecked, is_complete = _find_solutions(
        residuals, conditions, target_symbols, free_symbols
    )
    if not solutions:
        if is_complete:
            raise UnsatisfiableError(*map(str, relations))
        raise UndecidedError("SymPy found no solution, and could not show that there is none.")
    value: Any = [{unknown: item[unknown] for unknown in unknowns if unknown in item} for item in solutions]
    if as_dicts or (
        not requested_symbols and len(unknowns) > 1 and not _is_linear_system(residuals, target_symbols)
    ):
        pass
    elif is_system and len(solutions) == 1 and _is_linear_system(residuals, target_symbols):
        value = value[0]
    elif is_system or len(unknowns) > 1:
        value = [tuple(item.get(unknown, unknown) for unknown in unknowns) for item in solutions]
    else:
        value = [item.get(unknowns[0], unknowns[0]) for item in solutions]
    return SolveResult(value, unknowns, solutions, is_rechecked, is_complete)


def _find_solutions(
    residuals: list[Any], conditions: list[Any], target_symbols: list[Any], free_symbols: list[Any]
) -> tuple[list[Solution], bool | None, bool | None]:
    """Return the solutions, whether substitution confirms them, and whether they are complete."""
    powers = sorted(
        {power for residual in residuals for power in residual.atoms(sympy.Pow)}, key=sympy.count_ops
    )
    if odd_root := next(
        (power for power in powers if power.base.free_symbols and is_odd_root(power.exp)), None
    ):
        # SymPy's cube root of -8 is complex. Replace the root with a real symbol, and add an equation that
        # defines it by its power.
        root = sympy.Dummy(real=True)
        replacements = {
            power: root ** (power.exp * odd_root.exp.q)
            for power in powers
            if power.base == odd_root.base
            and is_odd_root(power.exp)
            and (power.exp * odd_root.exp.q).is_Integer
        }
        residuals = [
            *[residual.xreplace(replacements) for residual in residuals],
            root**odd_root.exp.q - odd_root.base,
        ]
        solutions, is_rechecked, is_complete = _find_solutions(
            residuals, conditions, [*target_symbols, root], [*free_symbols, root]
        )
        return (
            [{symbol: solution[symbol] for symbol in solution if symbol != root} for solution in solutions],
            is_rechecked,
            is_complete,
        )
    candidates = sympy.solve(residuals if len(residuals) > 1 else residuals[0], target_symbols, dict=True)
    solutions = [
        solution
        for solution in candidates
        if _satisfies_conditions(conditions, solution) is not False
        and not find_domain_violation(residuals, solution)
    ]
    verdicts = [
        is_zero(residual.subs(solution, simultaneous=True))
        for solution in solutions
        for residual in residuals
    ]
    is_rechecked = combine_verdicts(
        verdicts + [_satisfies_conditions(conditions, solution) for solution in solutions]
    )
    if any(value.has(sympy.oo, -sympy.oo) for solution in solutions for value in solution.values()):
        is_rechecked = False
    return solutions, is_rechecked, _check_completeness(residuals, conditions, free_symbols, solutions)


def find_domain_violation(expressions: Iterable[Any], solution: Solution) -> Any:
    """Return a subexpression of `expressions` that the real `solution` makes complex, or None.

    For example, -2 satisfies log(x) = log(x**2 - 6) only through a complex logarithm.
    """
    if not all(value.is_real for value in solution.values()):
        return None
    for expression in expressions:
        for subexpression in () if expression.has(sympy.I) else expression.atoms(sympy.Pow, sympy.Function):
            value = make_odd_roots_real(subexpression.subs(solution, simultaneous=True))
            if value.is_number and value.is_finite and value.evalf(30, chop=1e-25).is_real is False:
                return subexpression
    return None


def _is_linear_system(residuals: list[Any], symbols: list[Any]) -> bool:
    polynomials = [residual.as_poly(*symbols) for residual in residuals]
    return all(polynomial is not None and polynomial.is_linear for polynomial in polynomials)


def _is_triangular_system(residuals: list[Any], symbols: list[Any], solution: Solution) -> bool:
    """Return whether forward substitution through linear equations determines all of `solution`."""
    known_values: Solution = {}
    while len(known_values) < len(symbols):
        reduced_residuals = (residual.subs(known_values) for residual in residuals)
        univariate_residuals = (
            (residual, [*residual.free_symbols])
            for residual in reduced_residuals
            if len(residual.free_symbols) == 1
        )
        next_symbol = next(
            (
                variables[0]
                for residual, variables in univariate_residuals
                if _is_degree_one(residual.as_poly(*variables))
            ),
            None,
        )
        if next_symbol not in solution or not solution[next_symbol].is_number:
            return False
        known_values[next_symbol] = solution[next_symbol]
    return True


def _is_degree_one(polynomial: Any) -> bool:
    return polynomial is not None and polynomial.degree() == 1 and is_zero(polynomial.LC()) is False


def _satisfies_conditions(conditions: list[Any], solution: Solution) -> bool | None:
    verdicts: list[bool | None] = []
    for condition in conditions:
        try:
            verdict = condition.subs(solution, simultaneous=True)
        except TypeError:  # SymPy cannot order complex numbers.
            return False
        verdicts.append(bool(verdict) if verdict in (sympy.true, sympy.false) else None)
    return combine_verdicts(verdicts)


def _check_completeness(
    residuals: list[Any], conditions: list[Any], symbols: list[Any], solutions: list[Solution]
) -> bool | None:
    """Return whether `solutions` has every solution, or None if that is undecided.

    `sympy.solve` silently omits the roots that it cannot express.
    """
    if not symbols:
        return True if any(is_zero(residual) is False for residual in residuals) else None
    if solutions and (
        _is_linear_system(residuals, symbols) or _is_triangular_system(residuals, symbols, solutions[0])
    ):
        return True
    dummies = {symbol: sympy.Dummy() for symbol in symbols}
    try:
        candidates = _enumerate_candidates(
            [residual.xreplace(dummies) for residual in residuals], list(dummies.values())
        )
    except NotImplementedError, sympy.polys.polyerrors.BasePolynomialError, TypeError, ValueError:
        return None
    if candidates is None or candidates is False:
        return candidates
    is_rational = all(residual.is_rational_function(*symbols) for residual in residuals)
    if not is_rational and not all(value.is_real for solution in solutions for value in solution.values()):
        return None
    for values in candidates:
        candidate = dict(zip(symbols, values, strict=True))
        if candidate in solutions:
            continue
        if any(check_assumptions(value, symbol) is False for symbol, value in candidate.items()):
            continue
        if find_domain_violation(residuals, candidate):
            continue
        if _satisfies_conditions(conditions, candidate) is False or any(
            _is_same_solution(candidate, solution) for solution in solutions
        ):
            continue
        verdict = combine_verdicts([is_zero(residual.subs(candidate)) for residual in residuals])
        if verdict is not False:
            return False if verdict else None
    return True


def _is_same_solution(candidate: Solution, solution: Solution) -> bool:
    differences = [
        (value - solution.get(symbol, symbol)).evalf(30, chop=1e-25) for symbol, value in candidate.items()
    ]
    return all(difference == 0 for difference in differences)


def _enumerate_candidates(residuals: list[Any], symbols: list[Any]) -> Any:
    """Return tuples that include every solution, False for infinitely many, or None if undecided."""
    if all(residual.is_rational_function(*symbols) for residual in residuals):
        numerators = [sympy.expand(sympy.together(residual).as_numer_denom()[0]) for residual in residuals]
        if len(symbols) == 1:
            common_factor = sympy.Poly(sympy.gcd_list(numerators), *symbols)
            if common_factor.is_zero:
                return False
            roots = sympy.roots(common_factor) if common_factor.degree() < 3 else {}
            return [
                (root,) for root in roots or (common_factor.all_roots() if common_factor.degree() else [])
            ]
        basis = sympy.groebner(numerators, *symbols)
        if basis.exprs == [1]:
            return []
        return (
            sympy.solve_poly_system(basis.exprs, *symbols, strict=True) if basis.is_zero_dimensional else None
        )
    if len(symbols) > 1:
        return None
    # For equations that are not rational, only real solutions count: 2**x = 8 has infinitely many complex
    # ones.
    real_solutions = sympy.solveset(residuals[0], symbols[0], sympy.S.Reals)
    if isinstance(real_solutions, sympy.FiniteSet) or real_solutions is sympy.S.EmptySet:
        return [(root,) for root in real_solutions]
    return (
        False
        if len(residuals) == 1
        and real_solutions.has(sympy.ImageSet, sympy.Interval)
        and not real_solutions.has(sympy.ConditionSet, sympy.Intersection)
        else None
    )
