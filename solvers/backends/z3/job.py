"""The Z3 job, which runs in a sandboxed process of a `WarmPool`.

It solves one SMT-LIB script, proves any optimum, rechecks the model, and searches for a second solution or
for an unsat core. It is an anytime algorithm: each proof that it yields is sound and more complete than the
previous one, so a timeout loses only the later checks.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import z3

from solvers.backends.report import ProofReport, build_check
from solvers.backends.z3.intermediate import find_intermediate_names
from solvers.backends.z3.parser import Command, iter_subterms
from solvers.backends.z3.problem import DIVISION_OPERATORS, Z3Problem, serialize_value
from solvers.backends.z3.recheck import check_not_vacuous, recheck_model
from solvers.backends.z3.script import DECLARATION_COMMANDS, SmtQuery, build_query
from solvers.errors import ProgramRejectedError

_DIVISION_BY_ZERO_MESSAGE = (
    "The constraints hold only through a division by zero or an undefined power, which has no value."
)
_MAX_IMPROVEMENT_ROUNDS = 64
# Z3 does not evaluate a power with a larger exponent. Its default, 64, is too small for problems such as
# monthly compound interest.
_MAX_EXPONENT = 1200


class UndecidedError(Exception):
    """Z3 timed out or returned "unknown", or no optimum was proved."""


class TimedSearch:
    """Runs the satisfiability checks of one problem against a shared deadline.

    Attributes:
        context: The problem's Z3 context.
        deadline: The `time.monotonic()` value by which every check must end.
    """

    def __init__(self, problem: Z3Problem, timeout_seconds: float) -> None:
        self.context = problem.context
        # Stop slightly before the parent's deadline, so that this process is reused instead of killed.
        self.deadline = time.monotonic() + timeout_seconds - min(0.1, timeout_seconds / 10)

    def shorten_deadline(self, timeout_seconds: float) -> None:
        """Move the deadline to `timeout_seconds` from now, if that is earlier."""
        self.deadline = min(self.deadline, time.monotonic() + timeout_seconds)

    def is_satisfiable(self, solver: Any, *assumptions: Any, time_fraction: float = 1) -> bool:
        """Run `solver` under `assumptions` for `time_fraction` of the remaining time. True means "sat".

        Raises:
            UndecidedError: Z3 timed out or could not decide.
        """
        remaining_seconds = self.deadline - time.monotonic()
        solver.set("timeout", min(max(1, int(remaining_seconds * time_fraction * 1000)), 2**31))
        verdict = solver.check(*assumptions) if remaining_seconds > 0 else z3.unknown
        if verdict != z3.unknown:
            return bool(verdict == z3.sat)
        if time.monotonic() >= self.deadline - 0.01:
            raise UndecidedError("The solver timed out: Z3 did not finish within the time limit.")
        raise UndecidedError(f"Z3 could not decide the constraints: {solver.reason_unknown()}.")

    def find_model(self, constraints: list[Any]) -> Any:
        """Return a model of `constraints`, or None if they are unsatisfiable.

        Each call uses a new solver, because Z3's incremental mode decides fewer problems.

        Raises:
            UndecidedError: Z3 timed out or could not decide.
        """
        solver = z3.Solver(ctx=self.context)
        solver.add(constraints)
        return solver.model() if self.is_satisfiable(solver) else None


def run_job(request: dict[str, Any]) -> Iterator[ProofReport]:
    """Yield increasingly complete proofs of one script.

    Args:
        request: The fields of a `ConstraintSet`, and `timeout_seconds`.

    Raises:
        ProgramRejectedError: The script is invalid, is not allowed or asserts nothing, or it relies on a
            division by zero.
    """
    started_at = time.monotonic()
    z3.set_param("rewriter.max_degree", _MAX_EXPONENT)
    query = build_query(request["source"], request["objective"])
    problem = Z3Problem(query)
    if not (
        problem.assertions
        or problem.objectives
        or problem.defined_constants
        or (query.requested_terms and not problem.declared_constants)
    ):
        raise ProgramRejectedError(
            "The program asserts nothing, so any answer would fit it. Add (assert ...) commands."
        )
    search = TimedSearch(problem, request["timeout_seconds"] - (time.monotonic() - started_at))
    try:
        for report in _solve_problem(problem, search, request["asked"], request["timeout_seconds"] / 3):
            yield {**report, "notes": query.notes[:50]}
    except UndecidedError as error:
        yield {"status": "unknown", "error": str(error), "notes": query.notes[:50]}


def _solve_problem(
    problem: Z3Problem, search: TimedSearch, requested_names: list[str], follow_up_seconds: float
) -> Iterator[ProofReport]:
    """Yield the proofs. `follow_up_seconds` limits the search for an unsat core or for a second solution."""
    constraints = [*problem.assertions, *problem.definedness_guards]
    model = search.find_model(constraints)
    if model is None:
        if problem.definedness_guards and (model := search.find_model(problem.assertions)) is not None:
            if problem.atoms & DIVISION_OPERATORS:
                raise ProgramRejectedError(_DIVISION_BY_ZERO_MESSAGE)
            # SMT-LIB defines division by zero for bit-vectors and floats, so the status is "sat", but the
            # solution is vacuous.
            values = {name: serialize_value(model.eval(term, True)) for name, term in problem.terms.items()}
            yield {
                "status": "sat",
                "model": values,
                "checks": {"not_vacuous": build_check(False, _DIVISION_BY_ZERO_MESSAGE)},
            }
            return
        yield {"status": "unsat", "error": "The constraints contradict each other."}
        search.shorten_deadline(follow_up_seconds)
        yield from _report_unsat_core(problem, search)
        return
    for term, is_maximized in problem.objectives:
        model = _find_optimum(search, constraints, model, term, is_maximized)
        constraints.append(term == model.eval(term, True))

    terms, asked_names = _select_reported_terms(problem, model, requested_names)
    values = {name: model.eval(term, model_completion=True) for name, term in terms.items()}
    checks = {"rechecked": recheck_model(problem, model), "not_vacuous": check_not_vacuous(problem)}
    for name in asked_names:
        if z3.is_arith(value := values[name]) and value.num_args():
            checks["rechecked"] = build_check(None, f"Z3 could not work {name} out to a number. Use sympy.")
    if problem.objectives:
        checks["optimal"] = build_check(True, "A second search proved that no solution is better.")
    report = {
        "status": "sat",
        "model": {name: serialize_value(value) for name, value in values.items()},
        "asked": asked_names,
        "intermediate": []
        if problem.query.requested_terms
        else find_intermediate_names(problem.query, asked_names),
    }
    undecided_check = build_check(
        None, f"Z3 could not tell whether other values are possible for {', '.join(asked_names[:10])}."
    )
    yield {**report, "checks": {**checks, "determined": undecided_check}, "undetermined": asked_names}

    search.shorten_deadline(follow_up_seconds)
    alternatives: dict[str, Any] = {}
    try:
        _find_alternative_values(
            search, constraints, {name: (terms[name], values[name]) for name in asked_names}, alternatives
        )
        undetermined = [name for name in asked_names if name in alternatives]
    except UndecidedError, z3.Z3Exception:
        undetermined = asked_names
        if not alternatives:
            return
    determined = build_check(True, "No other value is possible.")
    if alternatives:
        examples = [f"{name} could also be {serialize_value(value)}" for name, value in alternatives.items()]
        determined = build_check(
            False, f"The constraints leave a value open: {'; '.join(examples[:5])[:400]}."
        )
    yield {**report, "checks": {**checks, "determined": determined}, "undetermined": undetermined}


def _select_reported_terms(
    problem: Z3Problem, model: Any, requested_names: list[str]
) -> tuple[dict[str, Any], list[str]]:
    """Return the terms of the proof's model by name, and the names that an answer must state."""
    terms = {**problem.applications, **problem.terms}
    requested_labels = [problem.get_label(term) for term in problem.query.requested_terms]
    if len(problem.objectives) == 1 and not problem.query.get_commands("assert-soft"):
        terms.setdefault("objective", problem.objectives[0][0])
    for name, term in list(terms.items()):
        guard = problem.get_definedness_guard(term)
        if guard is not None and not z3.is_true(model.eval(guard, model_completion=True)):
            if name in requested_names or name in requested_labels or not problem.assertions:
                raise ProgramRejectedError(f"{name} divides by zero, so it has no value.")
            del terms[name]
    if requested_names and all(name in terms for name in requested_names):
        return terms, requested_names
    # An element of an uninterpreted sort, such as a person, has no value that an answer could state.
    valued_names = {name for name, term in terms.items() if term.sort_kind() != z3.Z3_UNINTERPRETED_SORT}
    # A definition that an assertion uses is an abbreviation, not a result.
    asserted_atoms = {
        subterm
        for command in problem.assert_commands
        for subterm in iter_subterms(command.arguments)
        if isinstance(subterm, str)
    }
    constants = [
        *problem.declared_constants,
        *[name for name in problem.defined_constants if name not in asserted_atoms],
    ]
    constants = [name for name in constants if problem.get_label(name) in valued_names]
    asked_names = requested_labels or [problem.get_label(name) for name in constants]
    return terms, list(dict.fromkeys(asked_names)) or [
        name for name in terms if name in valued_names
    ] or list(terms)


def _find_optimum(
    search: TimedSearch, constraints: list[Any], model: Any, term: Any, is_maximized: bool
) -> Any:
    """Return a model that is proved to optimize `term`, starting from `model`.

    Z3's optimizer only proposes a candidate, because on non-linear problems it reports false optima. An
    exponential search then improves the candidate until a better value is unsatisfiable.
    """
    optimizer = z3.Optimize(ctx=search.context)
    optimizer.add(constraints)
    goal = optimizer.maximize(term) if is_maximized else optimizer.minimize(term)
    optimum_name, failure_reason = "maximum" if is_maximized else "minimum", "better solutions keep appearing"
    try:
        if search.is_satisfiable(optimizer, time_fraction=0.6):
            infinity, _, epsilon = map(
                serialize_value, goal.upper_values() if is_maximized else goal.lower_values()
            )
            if infinity or epsilon:
                failure_reason = (
                    "the objective is unbounded" if infinity else "its bound is approached but never reached"
                )
            if all(z3.is_true(optimizer.model().eval(constraint, True)) for constraint in constraints):
                model = optimizer.model()
    except UndecidedError, z3.Z3Exception:
        pass
    stride = 1
    for _ in range(_MAX_IMPROVEMENT_ROUNDS):
        best_value = model.eval(term, model_completion=True)
        better_model = search.find_model(
            [*constraints, term > best_value if is_maximized else term < best_value]
        )
        if better_model is None:
            return model
        stride_model = search.find_model(
            [*constraints, term >= best_value + stride if is_maximized else term <= best_value - stride]
        )
        model, stride = (
            (better_model, max(1, stride // 4)) if stride_model is None else (stride_model, stride * 2)
        )
    raise UndecidedError(f"No {optimum_name} was proved: {failure_reason}.")


def _find_alternative_values(
    search: TimedSearch, constraints: list[Any], solution: dict[str, Any], alternatives: dict[str, Any]
) -> None:
    """Add to `alternatives` a second value for each name in `solution` that has one.

    `solution` maps a name to (term, value). `alternatives` is updated in place, so it survives a timeout.
    """
    while differences := {
        name: term != value for name, (term, value) in solution.items() if name not in alternatives
    }:
        model = search.find_model([*constraints, z3.Or(list(differences.values()))])
        if model is None:
            return
        differing_names = [
            name for name, difference in differences.items() if not z3.is_false(model.eval(difference, True))
        ]
        alternatives |= {name: model.eval(solution[name][0], True) for name in differing_names or differences}


def _report_unsat_core(problem: Z3Problem, search: TimedSearch) -> Iterator[ProofReport]:
    """Yield a proof with an unsat core, minimized by deletion as time allows, and then one with `refuted`."""
    solver = z3.Solver(ctx=problem.context)
    selectors = [z3.FreshBool(ctx=problem.context) for _ in problem.assertions]
    solver.add([z3.Implies(*pair) for pair in zip(selectors, problem.assertions, strict=True)])
    core = list(range(len(selectors)))
    try:
        if not search.is_satisfiable(solver, *selectors):
            core_ids = {selector.get_id() for selector in solver.unsat_core()}
            core = [index for index in core if selectors[index].get_id() in core_ids]
        for index in list(core) if len(core) <= 50 else []:
            if not search.is_satisfiable(
                solver, *[selectors[other_index] for other_index in core if other_index != index]
            ):
                core.remove(index)
    except UndecidedError:
        pass
    texts = [str(problem.assert_commands[index])[:1000] for index in core[:200]]
    report = {"status": "unsat", "error": "The constraints contradict each other.", "unsat_core": texts}
    yield report
    yield {
        **report,
        "checks": {
            "refuted": _check_refuted(problem, [problem.assert_commands[index] for index in core], search)
        },
    }


def _check_refuted(problem: Z3Problem, core: list[Command], search: TimedSearch) -> dict[str, Any]:
    """Reparse `core` and solve it with another decision procedure: "unsat" has no model to recheck."""
    core_problem = Z3Problem(SmtQuery([*problem.query.get_commands(*DECLARATION_COMMANDS), *core]))
    simple_solver = z3.SimpleSolver(ctx=core_problem.context)
    simple_solver.set("arith.solver", 2, "random_seed", 1)
    # The legacy arithmetic solver cannot decide most non-linear problems, so the default solver is the
    # fallback.
    for solver in (simple_solver, z3.Solver(ctx=core_problem.context)):
        solver.add(core_problem.assertions)
        with contextlib.suppress(UndecidedError):
            if search.is_satisfiable(solver, time_fraction=0.3):
                return build_check(False, "On their own, the conflicting assertions have a solution.")
            return build_check(
                True, "On their own, in a second search, the conflicting assertions have no solution."
            )
    return build_check(None, "A second search of the conflicting assertions did not finish.")
