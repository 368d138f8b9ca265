"""Enumerates the solutions of a program with blocking clauses, and tests a candidate solution."""

from typing import Any

from solvers.answer_text.formatting import Solution
from solvers.backends.base import Backend
from solvers.parsing.values import parse_solver_number
from solvers.proof import ConstraintSet, ProofTrace
from solvers.verification.grounding.perturbation import SolveFunction

MAX_SOLUTIONS = 12


async def enumerate_solutions(
    constraints: ConstraintSet, names: list[str], max_count: int, backend: Backend, solve: SolveFunction
) -> list[Solution] | None:
    """Find every solution, by excluding each verified one until the last is unique or the optimum gets worse.

    Args:
        constraints: The program.
        names: The variables whose values distinguish solutions.
        max_count: The most solutions to accept. `MAX_SOLUTIONS` also applies.
        backend: Provides `restrict`, which adds the blocking clauses.
        solve: Solves each restricted program.

    Returns:
        The sorted solutions, or None unless they are proved to be all and at most `max_count`.
    """
    solutions: list[Solution] = []
    optimum, constraints = None, constraints.model_copy(update={"probe": "what other solutions there are"})
    while backend.restrict and (proof := await solve(constraints)).is_verified:
        solution = {name: proof.model.get(name) for name in names}
        if solutions and proof.model.get("objective") != optimum:
            return sorted(solutions, key=_get_sort_key)
        if (
            len(solutions) == min(max_count, MAX_SOLUTIONS)
            or solution in solutions
            or _has_unnamed_optimum(proof)
        ):
            break
        solutions, optimum = [*solutions, solution], proof.model.get("objective")
        if proof.checks.get("determined"):
            return sorted(solutions, key=_get_sort_key)
        constraints = backend.restrict(constraints, solution, False)
    return None


async def solve_with_values(
    constraints: ConstraintSet, proof: ProofTrace, solution: Solution, backend: Backend, solve: SolveFunction
) -> tuple[ConstraintSet, ProofTrace] | None:
    """Solve a program with some variables fixed.

    Args:
        constraints: The program.
        proof: The result of the unrestricted program.
        solution: The values to fix, by variable name.
        backend: Provides `restrict`, which adds the equalities.
        solve: Solves the restricted program.

    Returns:
        The restricted program and its proof, or None unless that is verified and has the optimum of `proof`.
    """
    if (
        not backend.restrict
        or not solution
        or not solution.keys() <= proof.model.keys()
        or _has_unnamed_optimum(proof)
    ):
        return None
    restricted_proof = await solve(restricted := backend.restrict(constraints, solution, True))
    return (
        (restricted, restricted_proof)
        if restricted_proof.is_verified
        and restricted_proof.model.get("objective") == proof.model.get("objective")
        else None
    )


def _has_unnamed_optimum(proof: ProofTrace) -> bool:
    return "optimal" in proof.checks and "objective" not in proof.model


def _get_sort_key(solution: Solution) -> list[tuple[Any, str]]:
    return [(parse_solver_number(str(value).rstrip(".")) or 0, str(value)) for value in solution.values()]
