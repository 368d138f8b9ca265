"""The MiniZinc backend, for finite-domain search and optimization.

After the first search, further searches check the result: the model is recompiled with the solution as data
(`rechecked`), solved with perturbed floats to detect rounding effects, and solved with the solution excluded
(`determined`). The solver searches only within `SEARCH_LIMITS`, so a claim that no solution, or no better
one, exists must also pass `Toolchain.is_exhaustive`.
"""

import asyncio
import math
import time
from dataclasses import replace
from typing import Any

from solvers.backends.base import Backend
from solvers.backends.minizinc import translation, values
from solvers.backends.minizinc.bounds_check import build_bounds_query
from solvers.backends.minizinc.flatzinc import SEARCH_LIMITS
from solvers.backends.minizinc.parser import DecisionVariable, ParsedModel, parse_model, perturb_floats
from solvers.backends.minizinc.toolchain import SearchResult, Toolchain, find_solver
from solvers.confinement import LimitExceededError, find_program
from solvers.errors import ProgramRejectedError
from solvers.proof import CheckResult, ConstraintSet, ProofTrace

__all__ = ["MiniZincBackend"]

_INSTALL_COMMAND = "apt-get install minizinc (or: brew install minizinc)"
_SEARCH_LIMIT_HINT = f"the solver searches only up to {SEARCH_LIMITS['int']:,}. Give every variable bounds."
_ROUNDING_MESSAGE = "A float's rounding error decides the result. Use integers, or the z3 backend."
# One alternative solution decides the check `determined`. Further rounds only refine the list of undetermined
# names.
_MAX_UNIQUENESS_ROUNDS = 4


class MiniZincBackend(Backend):
    """Solves a MiniZinc model. The value of an optimum is in the proof's model as `objective`."""

    name = "minizinc"
    language = "minizinc"
    aliases = ("mzn",)
    endings = (".mzn",)
    programs = (("minizinc", "minizinc", "minizinc"),)
    guide = (
        "MiniZinc: a whole model with its data and a solve item, without an output item. Prefer integers, "
        'since floats are inexact. "objective" is null.'
    )
    write_equations = staticmethod(translation.write_equations)
    restrict = staticmethod(translation.restrict_values)

    def __init__(self, solver_name: str = "gecode") -> None:
        """Use the installed MiniZinc solver whose name or tag is `solver_name`."""
        self.solver_name = solver_name

    async def search(self, constraints: ConstraintSet, timeout_seconds: float) -> ProofTrace:
        deadline = time.monotonic() + timeout_seconds
        executable = find_program("minizinc", _INSTALL_COMMAND)
        parsed_model = parse_model(constraints.source, constraints.objective)
        solver = await asyncio.to_thread(find_solver, executable, self.solver_name)
        toolchain = Toolchain(executable, solver, deadline)
        try:
            parsed_model, search_result = await _run_initial_search(toolchain, parsed_model)
        except LimitExceededError:
            if time.monotonic() < deadline:
                raise
            raise LimitExceededError.for_timeout(timeout_seconds) from None
        if search_result.solution is None:
            if await toolchain.is_exhaustive(search_result):
                return await _build_unsat_proof(toolchain, parsed_model, search_result)
            return ProofTrace(status="unknown", error=f"No solution was found, but {_SEARCH_LIMIT_HINT}")
        is_fully_defined = parsed_model.variables and all(
            variable.is_defined for variable in parsed_model.variables
        )
        if not (parsed_model.has_constraints or parsed_model.objective or is_fully_defined):
            error_proof = ProofTrace(status="error")
            return error_proof.with_check(
                "not_vacuous", False, "The model has no constraint and no objective."
            )
        if parsed_model.objective and not await toolchain.is_exhaustive(search_result):
            reason = (
                f"The objective may have no limit: {_SEARCH_LIMIT_HINT}"
                if search_result.is_complete
                else "The search ended early."
            )
            return ProofTrace(status="unknown").with_check("optimal", None, reason)
        proof = await _build_checked_proof(toolchain, parsed_model, search_result.solution, constraints.asked)
        if constraints.objective and not parsed_model.objective and constraints.objective not in proof.model:
            note = "The objective was read as a description: only the source was solved."
            return proof.model_copy(update={"notes": (note,)})
        return proof


async def _run_initial_search(
    toolchain: Toolchain, parsed_model: ParsedModel
) -> tuple[ParsedModel, SearchResult]:
    """Solve the model, adding globals.mzn if a predicate is unknown. Return the model used and the result."""
    try:
        return parsed_model, await toolchain.solve_model(parsed_model.render_source())
    except ProgramRejectedError as error:
        if "no function or predicate with" not in str(error):
            raise
    # globals.mzn is not included by default, because its names may collide with the model's own.
    parsed_model = replace(parsed_model, text=parsed_model.text + '\ninclude "globals.mzn";')
    return parsed_model, await toolchain.solve_model(parsed_model.render_source())


async def _build_checked_proof(
    toolchain: Toolchain,
    parsed_model: ParsedModel,
    raw_solution: dict[str, Any],
    requested_names: tuple[str, ...],
) -> ProofTrace:
    solution, checks = await _recheck_solution(toolchain, parsed_model, raw_solution)
    if checks["rechecked"] and await _depends_on_rounding(toolchain, parsed_model, solution):
        checks["rechecked"] = CheckResult(passed=None, detail=_ROUNDING_MESSAGE)
    model = {
        variable.key: values.serialize_value(solution[variable.key]) for variable in parsed_model.variables
    }
    names = tuple(model)
    if parsed_model.objective:
        optimum = values.serialize_value(solution["_objective"])
        model["objective" if model.get("objective", optimum) == optimum else "_objective"] = optimum
        checks["optimal"] = CheckResult(
            passed=True, detail=f"The search was complete: nothing betters {optimum}."
        )
    asked_names = requested_names if requested_names and set(requested_names) <= set(model) else names
    # Reserve a tenth of the remaining time, so that the proof is returned within the limit.
    toolchain = replace(
        toolchain, deadline=toolchain.deadline - 0.1 * (toolchain.deadline - time.monotonic())
    )
    asked_variables = [variable for variable in parsed_model.variables if variable.key in asked_names]
    checks["determined"], undetermined = await _check_determined(
        toolchain, parsed_model, solution, asked_variables
    )
    return ProofTrace(status="sat", model=model, checks=checks, asked=names, undetermined=undetermined)


async def _recheck_solution(
    toolchain: Toolchain, parsed_model: ParsedModel, raw_solution: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, CheckResult]]:
    """Recompile the model with the solution as data, so that the compiler evaluates each constraint.

    Returns:
        The solution to report, and the checks `rechecked` and, if that passed, `not_vacuous`.
    """
    solution = {name: values.round_floats(value) for name, value in raw_solution.items()}
    solution_items = [
        values.format_assignment(variable, solution[variable.key])
        for variable in parsed_model.variables
        if not variable.is_defined
    ]
    # A definition may contain a free variable in a `let`, so constrain the defined variables to the same
    # values.
    defined_variables = (
        variable
        for variable in parsed_model.variables
        if variable.is_defined and not values.has_floats(raw_solution[variable.key])
    )
    solution_items += [
        f"constraint not {values.format_inequality(variable.name.text, raw_solution[variable.key])}"
        for variable in defined_variables
    ]
    try:
        recheck_result = await toolchain.solve_model(parsed_model.render_source(*solution_items))
    except (ProgramRejectedError, LimitExceededError) as error:
        return raw_solution, {
            "rechecked": CheckResult(passed=None, detail=f"The recheck did not finish. {error}")
        }
    if recheck_result.solution is None or not _are_values_equal(recheck_result.solution, raw_solution):
        if values.has_floats(list(raw_solution.values())):
            detail = "The solution holds only up to rounding. Use integers, or the z3 backend."
            return raw_solution, {"rechecked": CheckResult(passed=None, detail=detail)}
        return raw_solution, {
            "rechecked": CheckResult(passed=False, detail="Given as data, the solution does not hold.")
        }
    checks = {
        "rechecked": CheckResult(
            passed=True, detail="The model holds when compiled with the solution as data."
        ),
        "not_vacuous": CheckResult(
            passed=True, detail="The model constrains its values and never divides by zero."
        ),
    }
    if recheck_result.has_division_by_zero and not await _is_division_guarded(
        toolchain, parsed_model, solution_items
    ):
        checks["not_vacuous"] = CheckResult(passed=False, detail="The solution relies on a division by zero.")
    return recheck_result.solution, checks


async def _depends_on_rounding(
    toolchain: Toolchain, parsed_model: ParsedModel, solution: dict[str, Any] | None
) -> bool:
    """Return whether perturbing the model's floats changes the result, as it does for ceil(100 * 1.1).

    `solution` is None for an unsatisfiable model. A search that fails counts as a change.
    """
    non_float_variables = [
        variable
        for variable in parsed_model.variables
        if solution and not values.has_floats(solution[variable.key])
    ]
    value_constraints = [
        f"constraint not {values.format_inequality(variable.name.text, solution[variable.key])}"
        for variable in non_float_variables
        if solution
    ]
    # An optimization runs without the value constraints, because rounding may have excluded a better
    # solution.
    text = parsed_model.render_source(*([] if parsed_model.objective else value_constraints))
    for relative_error in (1e-11, -1e-11):
        if (perturbed_text := perturb_floats(text, relative_error)) == text:
            return False
        try:
            perturbed_solution = (await toolchain.solve_model(perturbed_text)).solution
        except ProgramRejectedError, LimitExceededError:
            return True
        if perturbed_solution is None or solution is None:
            if perturbed_solution is not solution:
                return True
        elif not _are_values_equal(perturbed_solution.get("_objective"), solution.get("_objective")):
            return True
    return False


async def _build_unsat_proof(
    toolchain: Toolchain, parsed_model: ParsedModel, search_result: SearchResult
) -> ProofTrace:
    if await _depends_on_rounding(toolchain, parsed_model, None):
        return ProofTrace(status="unknown", error=_ROUNDING_MESSAGE)
    refuted = CheckResult(passed=None, detail="Z3 could not confirm that there is no solution.")
    if await toolchain.is_unsatisfiable(
        build_bounds_query(search_result.flatzinc, None, include_in_bounds=True), time_fraction=0.25
    ):
        refuted = CheckResult(passed=True, detail="Z3 too finds no solution of the compiled model.")
    error = "No values satisfy all the constraints."
    return ProofTrace(status="unsat", error=error, checks={"refuted": refuted})


async def _is_division_guarded(
    toolchain: Toolchain, parsed_model: ParsedModel, solution_items: list[str]
) -> bool:
    """Return whether a guard such as `y != 0 ->` excludes every division by zero in the solution.

    The compiler skips a guarded expression only over parameters, so the variables are redeclared as
    parameters.
    """
    try:
        search_result = await toolchain.solve_model(
            parsed_model.render_source(*solution_items, as_parameters=True)
        )
    except ProgramRejectedError, LimitExceededError:
        return False
    return search_result.solution is not None and not search_result.has_division_by_zero


async def _check_determined(
    toolchain: Toolchain,
    parsed_model: ParsedModel,
    solution: dict[str, Any],
    unresolved_variables: list[DecisionVariable],
) -> tuple[CheckResult, tuple[str, ...]]:
    """Search for an equally good solution in which one of `unresolved_variables` has another value.

    Returns:
        The check `determined`, and the names whose values were not shown to be unique.
    """
    objective_constraints = []
    if parsed_model.objective:
        objective_differs = values.format_inequality(parsed_model.objective, solution["_objective"], 1e-10)
        objective_constraints = [f"constraint not {objective_differs}"]
    undetermined_names: list[str] = []
    reason = "There are too many variables to try."
    for _ in range(_MAX_UNIQUENESS_ROUNDS):
        if not unresolved_variables:
            break
        any_differs = " \\/ ".join(
            values.format_inequality(variable.name.text, solution[variable.key])
            for variable in unresolved_variables
        )
        try:
            search_result = await toolchain.solve_model(
                parsed_model.render_source(*objective_constraints, f"constraint {any_differs}", satisfy=True)
            )
        except (ProgramRejectedError, LimitExceededError) as error:
            reason = str(error)
            break
        if search_result.solution is None:
            reason = f"None was found, but {_SEARCH_LIMIT_HINT}"
            unresolved_variables = (
                [] if await toolchain.is_exhaustive(search_result) else unresolved_variables
            )
            break
        undetermined_names += [
            variable.key
            for variable in unresolved_variables
            if not _are_values_equal(search_result.solution[variable.key], solution[variable.key])
        ]
        unresolved_variables = [
            variable for variable in unresolved_variables if variable.key not in undetermined_names
        ]
    if undetermined_names:
        check = CheckResult(
            passed=False, detail=f"The constraints allow other values for {', '.join(undetermined_names)}."
        )
    elif unresolved_variables:
        check = CheckResult(passed=None, detail=f"Another solution was not ruled out. {reason}")
    else:
        check = CheckResult(passed=True, detail="No other solution gives other values.")
    return check, (*undetermined_names, *(variable.key for variable in unresolved_variables))


def _are_values_equal(left: Any, right: Any) -> bool:
    if isinstance(left, float) and isinstance(right, float):
        return math.isclose(left, right, rel_tol=1e-8, abs_tol=1e-8)
    if isinstance(left, dict) and isinstance(right, dict) and "set" not in left:
        return left.keys() == right.keys() and all(_are_values_equal(left[key], right[key]) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(_are_values_equal, left, right, strict=False))
    return bool(values.serialize_value(left) == values.serialize_value(right))
