"""The checks on a Z3 model that need no further search: `rechecked` and `not_vacuous`."""

from fractions import Fraction
from typing import Any

import z3

from solvers.backends.report import build_check
from solvers.backends.z3.evaluator import TermEvaluator
from solvers.backends.z3.parser import parse_commands
from solvers.backends.z3.problem import Z3Problem
from solvers.backends.z3.theories import PRECISION_DIGITS, IllSortedError, UnsupportedTermError
from solvers.errors import ProgramRejectedError


def recheck_model(problem: Z3Problem, model: Any) -> dict[str, Any]:
    """Evaluate each assertion of `problem` under `model` in Python, and return the check `rechecked`.

    The check is undecided if an assertion uses a theory or a quantifier that `TermEvaluator` does not
    support.
    """
    for assertion in problem.assertions:
        # Called for its side effect: model completion assigns a value to each name that the search left free.
        model.eval(assertion, model_completion=True)
    irrational_values = {
        name: Fraction(value.approx(PRECISION_DIGITS).as_string())
        for name in problem.declared_constants
        if (term := problem.terms.get(problem.get_label(name))) is not None
        and z3.is_algebraic_value(value := model.eval(term, model_completion=True))
    }
    try:
        evaluator = TermEvaluator(problem.query, irrational_values, parse_commands(model.sexpr()))
    except ProgramRejectedError:
        return build_check(None, "Z3's values cannot be read back, so they were not rechecked.")
    for statement in problem.assert_commands:
        location = f"line {statement.line}: {str(statement)[:200]}"
        try:
            if not evaluator.evaluate_term(statement.arguments[0], {}):
                return build_check(False, f"The solver's values do not satisfy {location}")
        except ZeroDivisionError:
            return build_check(False, f"With the solver's values, {location} divides by zero.")
        except IllSortedError:
            return build_check(
                False, f"With the solver's values, {location} has a fraction where an Int is due."
            )
        except (UnsupportedTermError, RecursionError) as error:
            if str(error) in ("forall", "exists"):
                return build_check(
                    None, "Substitution cannot recheck this quantifier. Write out its cases instead."
                )
            return build_check(None, f"Substitution cannot work out {str(error)[:60]}, in {location}")
    precision = "in exact arithmetic" if evaluator.is_exact else f"to {PRECISION_DIGITS - 20} decimals"
    return build_check(True, f"Every assertion holds with the values substituted, {precision}.")


def check_not_vacuous(problem: Z3Problem) -> dict[str, Any]:
    """Return the check `not_vacuous`, which fails if the assertions of `problem` are trivially true."""
    # A true statement about numbers alone, such as (= (+ 1 2) 3), is a meaningful check, but (= x x) is not.
    is_tautology = all(
        z3.is_true(assertion) or (problem.declared_constants and z3.is_true(z3.simplify(assertion)))
        for assertion in problem.assertions
    )
    if is_tautology and not problem.objectives and (problem.declared_constants or not problem.terms):
        return build_check(False, "The assertions hold for any values, so they show nothing.")
    return build_check(True, "The program constrains its values, and relies on no division by zero.")
