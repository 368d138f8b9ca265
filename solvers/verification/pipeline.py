"""Solves a model's program, and runs the `grounded`, `whole` and `determined` checks against the problem."""

from dataclasses import replace

from solvers.backends.base import Backend
from solvers.parsing.values import parse_solver_number
from solvers.problem_statement import ProblemStatement
from solvers.proof import ConstraintSet, DeclaredConstant, ProofTrace, iter_leaves
from solvers.verification.derivations import FormalDerivation
from solvers.verification.grounding.check import check_grounding
from solvers.verification.grounding.perturbation import SolveFunction

_DISCARDED_SOLUTION_HINT = (
    'Give every solution. If the problem rules one out, list it under "assumptions" with that as its reason.'
)


async def solve_and_verify(
    question: ProblemStatement, constraints: ConstraintSet, backend: Backend, solve: SolveFunction
) -> FormalDerivation:
    """Solve a program and check its result.

    Args:
        question: The problem, and what it requires of an answer.
        constraints: The program.
        backend: The backend for the program's language.
        solve: Solves the program and each perturbed variant of it.

    Returns:
        The derivation, with each check recorded in its proof. If a reasoned derivation with the same answer
        could make up for a failed check, `if_corroborated` is set.
    """
    proof = await solve(constraints)
    if not (proof.is_verified or (proof.status == "unsat" and proof.checks.get("refuted"))):
        return FormalDerivation(constraints, proof)
    grounding = await check_grounding(question.problem, constraints, proof, backend, solve)
    proof = proof.with_check("grounded", grounding.check.passed, grounding.check.detail)
    if question.whole_numbers and proof.is_verified:
        proof = _check_integrality(proof)
    derivation = FormalDerivation(
        constraints, proof, grounding.assumptions, relaxed_constraints=grounding.relaxed_constraints
    )
    if not all(proof.checks.get(name, True) for name in ("grounded", "whole")):
        return derivation
    determined = proof.checks.get("determined")
    if (
        proof.is_verified
        and proof.passed_over
        and not question.accepts_any_solution(constraints.any_solution)
    ):
        derivation, is_declared = _assume_discarded_solutions(derivation, constraints)
        if not is_declared:
            unverified_proof = proof.with_check(
                "determined", False, f"{proof.checks['determined'].detail} {_DISCARDED_SOLUTION_HINT}"
            )
            return replace(derivation, proof=unverified_proof, if_corroborated=derivation)
    elif proof.is_verified and determined is not None and not determined:
        accepts_any_solution = question.accepts_any_solution(constraints.any_solution)
        detail = "The problem asks for any solution, and this is one of several."
        passed, detail = (True, detail) if accepts_any_solution else (determined.passed, determined.detail)
        derivation = replace(
            derivation,
            proof=proof.with_check("determined", passed, detail),
            accepts_any_solution=accepts_any_solution,
        )
        if accepts_any_solution and question.is_incidental_quote(constraints.any_solution):
            unverified_proof = proof.with_check("determined", determined.passed, determined.detail)
            return replace(derivation, proof=unverified_proof, if_corroborated=derivation)
    if grounding.unsupported_constant_error:
        # A reasoned derivation with the same values corroborates the constant. "Impossible" does not.
        unverified_proof = proof.with_check("grounded", False, grounding.unsupported_constant_error)
        return replace(
            derivation, proof=unverified_proof, if_corroborated=derivation if proof.status == "sat" else None
        )
    return derivation if derivation.proof.is_verified else replace(derivation, if_corroborated=derivation)


def _assume_discarded_solutions(
    derivation: FormalDerivation, constraints: ConstraintSet
) -> tuple[FormalDerivation, bool]:
    """Accept the program's choice among solutions, and return whether it declares each one that it discards.

    A solver cannot tell whether the problem intends that choice, so each discarded solution becomes an
    assumption.
    """
    declared_values = {
        parse_solver_number(assumption.value) or assumption.value for assumption in constraints.assumptions
    }
    undeclared_values = [
        value
        for value in derivation.proof.passed_over
        if (parse_solver_number(value) or value) not in declared_values
    ]
    new_assumptions = (
        DeclaredConstant(value=value, source="a solution that the program passes over")
        for value in undeclared_values
    )
    detail = f"No other value is possible once {', '.join(derivation.proof.passed_over)} is passed over."
    proof = derivation.proof.with_check("determined", True, detail).model_copy(update={"undetermined": ()})
    return replace(
        derivation, proof=proof, assumptions=(*derivation.assumptions, *new_assumptions)
    ), not undeclared_values


def _check_integrality(proof: ProofTrace) -> ProofTrace:
    numbers = (
        parse_solver_number(value) for value in iter_leaves(proof.values) if not str(value).isidentifier()
    )
    if all(number is not None and number.denominator == 1 for number in numbers):
        return proof.with_check("whole", True, "The values are whole numbers.")
    return proof.with_check("whole", False, "The answer must be in whole numbers. Declare the unknowns so.")
