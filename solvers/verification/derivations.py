"""The two kinds of derivation of an answer: a program that a solver solves, and reasoning in prose."""

from dataclasses import dataclass, replace

from solvers.answer_text.formatting import (
    Solution,
    format_readable_answer,
    format_refutation,
    format_solutions,
    get_listed_solutions,
    get_required_names,
)
from solvers.proof import ConstraintSet, DeclaredConstant, ProofTrace


@dataclass(frozen=True)
class FormalDerivation:
    """A program and the result of solving it. It is sound if `proof` is verified.

    Attributes:
        constraints: The program, or None if the model did not produce one.
        proof: The solver's result, with each check that was run on it.
        assumptions: The constants and choices of the program that do not come from the problem.
        accepts_any_solution: Whether the values are one solution of several, and the problem accepts any.
        relaxed_constraints: The program with the bounds relaxed that the problem does not give.
        if_corroborated: For a derivation that is not sufficient alone, the derivation that replaces it if a
            reasoned one reaches the same answer.
        enumerated_solutions: Every solution, if there are several and they have been enumerated.
    """

    constraints: ConstraintSet | None
    proof: ProofTrace
    assumptions: tuple[DeclaredConstant, ...] = ()
    accepts_any_solution: bool = False
    relaxed_constraints: ConstraintSet | None = None
    if_corroborated: FormalDerivation | None = None
    enumerated_solutions: tuple[Solution, ...] = ()

    @property
    def solutions(self) -> list[Solution]:
        """The values that answer the problem, for each solution. It is empty if the solver found none."""
        if self.enumerated_solutions or self.proof.status != "sat":
            return list(self.enumerated_solutions)
        values = self.proof.values
        return get_listed_solutions(values) or [
            {name: values[name] for name in get_required_names(self.proof)}
        ]

    @property
    def answer_text(self) -> str:
        """The answer as text, formatted without a model."""
        if self.proof.status == "unsat":
            return format_refutation(self.constraints)
        return (
            format_solutions(self.enumerated_solutions)
            if self.enumerated_solutions
            else format_readable_answer(self.proof)
        )

    def with_solutions(self, solutions: list[Solution], detail: str) -> FormalDerivation:
        """Return a copy that lists all `solutions`.

        Its `complete` check passes, and its `determined` check fails with `detail`.
        """
        proof = self.proof.with_check("determined", False, detail)
        proof = proof.with_check(
            "complete", True, "With the others ruled out, the last solution is the only one."
        )
        return replace(self, proof=proof, enumerated_solutions=tuple(solutions))


@dataclass(frozen=True)
class ReasonedDerivation:
    """A model's reasoning in prose. `conclusion` is empty if the model gave no complete reply."""

    conclusion: str
