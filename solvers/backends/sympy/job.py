"""The SymPy job, which runs in a sandboxed process of a `WarmPool`.

It interprets one program, names its results, and derives the checks `rechecked`, `not_vacuous` and
`determined` from what the interpreter recorded.
"""

import ast
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import sympy

from solvers.backends.report import ProofReport, build_check, serialize_fraction
from solvers.backends.sympy.allowlist import SYMBOLIC_FUNCTIONS
from solvers.backends.sympy.equation_solver import (
    SolveResult,
    UndecidedError,
    UnsatisfiableError,
    find_domain_violation,
)
from solvers.backends.sympy.interpreter import Interpreter
from solvers.backends.sympy.parser import parse_program
from solvers.backends.sympy.recheck import combine_verdicts, is_zero
from solvers.errors import ProgramRejectedError

_INEXACT_TYPES = (sympy.Integral, sympy.Sum, sympy.Product, sympy.Limit, sympy.Derivative, sympy.Float)


def run_job(request: dict[str, Any]) -> Iterator[ProofReport]:
    """Yield the proof of one program.

    Args:
        request: The fields of a `ConstraintSet`.

    Raises:
        ProgramRejectedError: The program is invalid, is not allowed, or asks for an optimum.
    """
    objective = request["objective"] or ""
    if re.match(r"\W*(max|min)imi[sz]e\b", objective, re.IGNORECASE):
        raise ProgramRejectedError("The sympy backend does not optimise. Use the z3 or minizinc backend.")
    interpreter = Interpreter()
    try:
        interpreter.execute_module(parse_program(request["source"]))
        yield _build_report(interpreter, request["asked"], objective)
    except UnsatisfiableError as conflict:
        report = {"status": "unsat", "error": "The statements cannot all hold.", "unsat_core": conflict.args}
        are_steps_confirmed = combine_verdicts([verdict for _, verdict in interpreter.recheck_results])
        detail = "Exact evaluation, or a method that lists every root, leaves no solution."
        refuted = (
            build_check(True, detail)
            if are_steps_confirmed
            else build_check(are_steps_confirmed, "A step before the conflict was not confirmed.")
        )
        # "unsat" requires every earlier step to be confirmed: a wrong limit could make a true statement
        # false.
        yield {
            **report,
            "status": "unsat" if are_steps_confirmed else "unknown",
            "checks": {"refuted": refuted},
        }
    except (UndecidedError, NotImplementedError) as error:
        yield {"status": "unknown", "error": str(error).strip()}


def _build_report(interpreter: Interpreter, requested_names: list[str], objective: str) -> ProofReport:
    results = _collect_results(interpreter)
    model: dict[str, Any] = {}
    for solve_result in interpreter.solve_results:
        if len(solve_result.solutions) == 1 and "solutions" not in results:
            model |= {unknown.name: value for unknown, value in solve_result.solutions[0].items()}
    model |= results
    for name in (*requested_names, objective):
        value = interpreter.variables.get(name)
        if name not in model and value is not None and not isinstance(value, sympy.Symbol | str):
            model[name] = value
            interpreter.selections.record_read(name)
    requested_names = requested_names or [objective]
    asked_names = requested_names if all(name in model for name in requested_names) else list(results)
    determined, undetermined = _check_determined(interpreter, {name: model[name] for name in asked_names})
    passed_over = (
        [str(_serialize_value(solution)) for solution in _find_discarded_solutions(interpreter)]
        if determined["passed"]
        else []
    )
    if passed_over:
        detail = f"The program chooses among solutions by size, and passes over {', '.join(passed_over)}."
        determined, undetermined = build_check(False, detail), asked_names
    # Report each unused variable that is false. It may be a failed test, which a verified tool must detect.
    output_names = [node.id for node, _ in interpreter.outputs if isinstance(node, ast.Name)]
    for name, value in interpreter.variables.items():
        if (
            name in interpreter.unread_names
            and name not in output_names
            and (value is False or value is sympy.false)
        ):
            model.setdefault(name, False)
    is_objective_description = objective and objective not in model
    return {
        "status": "sat",
        "model": {name: _serialize_value(value) for name, value in model.items()},
        "asked": asked_names,
        "undetermined": undetermined,
        "passed_over": passed_over,
        "checks": {
            "rechecked": _build_rechecked_check(interpreter, model),
            "not_vacuous": _check_not_vacuous(interpreter),
            "determined": determined,
        },
        "notes": ["The objective was read as a description: only the source was run."]
        if is_objective_description
        else [],
    }


def _collect_results(interpreter: Interpreter) -> dict[str, Any]:
    """Return the program's outputs by name. A single value without a name is called "result"."""
    if not interpreter.outputs:
        raise ProgramRejectedError(
            "The program computes nothing. End it with an expression, such as solve(equation, x)."
        )
    outputs = interpreter.outputs
    if not interpreter.solve_results and all(_is_statement(value) for _, value in outputs):
        return _decide_statements(interpreter, sympy.flatten([value for _, value in outputs]))
    results: dict[str, Any] = {}
    for node, value in outputs:
        if value is sympy.false:
            raise UnsatisfiableError(ast.unparse(node))
        if (solve_result := interpreter.find_solve_result(value)) is not None and solve_result.solutions:
            named_values = _name_solutions(solve_result)
        elif isinstance(value, dict) and value and all(isinstance(key, sympy.Symbol | str) for key in value):
            named_values = {str(key): item for key, item in value.items()}
        elif isinstance(node, ast.Tuple) and all(names := [_get_output_name(part) for part in node.elts]):
            named_values = dict(zip(map(str, names), value, strict=True))
        else:
            named_values = {(len(outputs) > 1 and _get_output_name(node)) or "result": value}
        for name, item in named_values.items():
            results[f"{name}_{len(results) + 1}" if results.get(name, item) != item else name] = item
    return results


def _get_output_name(node: ast.expr) -> str | None:
    """Return "total" for the expression `total`, "x" for `solution[x]`, and None for any other form."""
    node = node.slice if isinstance(node, ast.Subscript) else node
    return node.id if isinstance(node, ast.Name) else None


def _is_statement(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_statement, value))
    return isinstance(value, sympy.logic.boolalg.Boolean) and not isinstance(value, sympy.Symbol)


def _decide_statements(interpreter: Interpreter, statements: list[Any]) -> dict[str, Any]:
    """Decide the statements that the program did not solve: prove identities, and solve the others."""
    undecided = []
    for statement in statements:
        if isinstance(statement, sympy.Eq) and isinstance(statement.lhs, sympy.Expr):
            is_equal = is_zero(statement.lhs - statement.rhs)
            statement = statement if is_equal is None else sympy.true if is_equal else sympy.false
        if statement is sympy.false:
            raise UnsatisfiableError(*[ast.unparse(node) for node, _ in interpreter.outputs])
        if statement is not sympy.true:
            undecided.append(statement)
    if not undecided:
        return {"result": True}
    if not all(statement.free_symbols for statement in undecided):
        raise UndecidedError("SymPy could not tell whether the statement holds.")
    value = interpreter.call_solver("solve", [undecided], {})
    return _name_solutions(interpreter.solve_results[-1]) or {"result": value}


def _name_solutions(solve_result: SolveResult) -> dict[str, Any]:
    distinct_solutions: list[dict[str, Any]] = []
    for solution in solve_result.solutions:
        values = {unknown.name: solution.get(unknown, unknown) for unknown in solve_result.unknowns}
        distinct_solutions += [values] * (values not in distinct_solutions)
    return (
        {"solutions": distinct_solutions}
        if len(distinct_solutions) > 1
        else distinct_solutions[0]
        if distinct_solutions
        else {}
    )


def _iter_sympy_leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_sympy_leaves(item)
    elif isinstance(value, sympy.Basic | sympy.MatrixBase):
        yield value


def _build_rechecked_check(interpreter: Interpreter, model: dict[str, Any]) -> dict[str, Any]:
    if any(leaf.has(*_INEXACT_TYPES) for leaf in _iter_sympy_leaves(model)):
        return build_check(None, "SymPy found no exact closed form for the result.")
    verdict = combine_verdicts([verdict for _, verdict in interpreter.recheck_results])
    call_names = ", ".join(
        dict.fromkeys(name for name, call_verdict in interpreter.recheck_results if call_verdict is verdict)
    )
    if verdict is None:
        return build_check(None, f"Neither substitution nor measurement confirms the result of {call_names}.")
    if not verdict:
        return build_check(False, f"Putting in numbers contradicts the result of {call_names}.")
    if call_names:
        return build_check(True, f"Putting in numbers confirms the result of {call_names}.")
    return build_check(True, "The value was computed exactly, with no search to recheck.")


def _check_not_vacuous(interpreter: Interpreter) -> dict[str, Any]:
    for solution in [
        solution for solve_result in interpreter.solve_results for solution in solve_result.solutions
    ]:
        for divisor in interpreter.divisors:
            divisor_value = divisor.subs(solution)
            if divisor_value.is_number and is_zero(divisor_value):
                return build_check(False, f"The solution makes the divisor {divisor} zero.")
        if violation := find_domain_violation(interpreter.partial_functions, solution):
            return build_check(False, f"With the solution put in, {violation} is not a real number.")
    for node, value in interpreter.outputs:
        sides = node.args if isinstance(node, ast.Call) else []
        sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else sides
        has_equal_sides = len(sides) == 2 and ast.dump(sides[0]) == ast.dump(sides[1])
        is_symbolic_tautology = has_equal_sides and bool(
            getattr(interpreter.evaluate_node(sides[0]), "free_symbols", None)
        )
        if (value is True and isinstance(node, ast.Constant)) or (
            value is sympy.true and is_symbolic_tautology
        ):
            return build_check(
                False, f"{ast.unparse(node)[:80]} holds whatever the values are, so it shows nothing."
            )
    return build_check(True, "The program computes a value, and relies on no division by zero.")


def _check_determined(
    interpreter: Interpreter, asked_values: dict[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Return the check `determined` for the values in `asked_values`, and the names that are undetermined."""
    for solve_result in interpreter.solve_results:
        if solve_result.is_complete is False:
            return build_check(False, "The constraints leave a value open: there are other solutions."), list(
                asked_values
            )
    if solution_count := interpreter.selections.get_partially_selected_length():
        return build_check(
            False, f"The program takes one of {solution_count} solutions by its position."
        ), list(asked_values)
    # A formula is a valid result of a function such as expand or diff. Otherwise a free symbol in the result
    # is an undetermined value.
    if interpreter.solve_results or not interpreter.called_functions & SYMBOLIC_FUNCTIONS:
        free_symbols = {
            name: set().union(*[leaf.free_symbols for leaf in _iter_sympy_leaves(value)])
            for name, value in asked_values.items()
        }
        if names := [name for name in free_symbols if free_symbols[name]]:
            symbols = ", ".join(sorted({str(symbol) for name in names for symbol in free_symbols[name]}))
            return build_check(False, f"The constraints leave a value open: nothing fixes {symbols}."), names
    if any(solve_result.is_complete is None for solve_result in interpreter.solve_results):
        return build_check(None, "SymPy could not show that there is no other solution."), list(asked_values)
    return build_check(
        True, "Every solution is listed." if "solutions" in asked_values else "No other value is possible."
    ), []


def _find_discarded_solutions(interpreter: Interpreter) -> list[Any]:
    """Return the solutions that were discarded by size, as whole tuples or by the value of one unknown."""
    rows = [
        tuple(item.values())
        for solve_result in interpreter.solve_results
        if solve_result.solutions[1:]
        for item in solve_result.solutions
    ]
    return interpreter.selections.find_discarded_by_size(
        list(dict.fromkeys(item for row in rows for item in (row, *row)))
    )


def _serialize_value(value: Any) -> Any:
    if isinstance(value, bool) or value is sympy.true or value is sympy.false:
        return bool(value)
    if isinstance(value, sympy.MatrixBase):
        return _serialize_value(value.tolist())
    if isinstance(value, list | tuple | sympy.Tuple | sympy.FiniteSet):
        return [_serialize_value(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _serialize_value(item) for key, item in value.items()}
    if (
        isinstance(value, sympy.Expr)
        and value.is_number
        and not value.is_Atom
        and value.count_ops() < 20
        and not value.has(sympy.CRootOf)
    ):
        # Expressions such as log(8)/log(2) and (1 + I)**2 have simpler exact forms.
        simplified = sympy.simplify(sympy.expand(value))
        value = simplified if simplified.count_ops() < value.count_ops() else value
    return serialize_fraction(Fraction(value.p, value.q)) if isinstance(value, sympy.Rational) else str(value)


# SymPy imports many of its modules on first use. This warm-up keeps that time out of the first job's limit.
list(run_job({"source": "solve([x + y - 3, x - y - 1], [x, y])", "objective": None, "asked": []}))
