"""The result of a solve, and the exception that reports an unverified one."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, model_validator

from neuron_core.errors import SynapseError
from solvers.answer_text.formatting import get_listed_solutions
from solvers.proof import ConstraintSet, DeclaredConstant, ProofTrace

Verdict = Literal["solved", "one_of_several", "all_solutions", "no_solution", "unverified"]


class CandidateAnswer(BaseModel):
    """The answer of one derivation.

    Attributes:
        answer: The answer, as text.
        checked: True if a solver found it, and False if it is the conclusion of the model's reasoning.
    """

    model_config = ConfigDict(frozen=True)

    answer: str
    checked: bool


class NeuroSymbolicResult(BaseModel):
    """The answer to a problem, with the evidence for it.

    Attributes:
        answer: The answer, as text. It is proved unless `verdict` is "unverified".
        verified: Whether `values` is the answer. It is False where the agent proves that there are several
            solutions or none.
        backend: The name of the solver backend.
        values: The asked values. Empty unless `verified` is True.
        attempts: The number of rounds that were run.
        error: Why `verified` is False.
        constraints: The program that was solved.
        proof: The solver's result and its checks.
        candidates: The answer of each derivation.
        verdict: What was proved.
        solutions: Every solution, if `verdict` is "all_solutions".
        assumptions: The program's constants that the problem does not give.
        explanation: The model's wording, if it says more than the values. It is not verified.
    """

    model_config = ConfigDict(frozen=True)

    answer: str = ""
    verified: bool = False
    backend: str
    values: dict[str, Any] = {}
    attempts: int = 1
    error: str | None = None
    constraints: ConstraintSet | None = None
    proof: ProofTrace
    candidates: tuple[CandidateAnswer, ...] = ()
    verdict: Verdict = "unverified"
    solutions: tuple[dict[str, Any], ...] = ()
    assumptions: tuple[DeclaredConstant, ...] = ()
    explanation: str = ""

    @model_validator(mode="before")
    @classmethod
    def _set_default_verdict(cls, fields: Any) -> Any:
        """Default `verdict` to "solved" in a verified result that was stored or constructed without one."""
        is_verified = isinstance(fields, dict) and fields.get("verified")
        return {"verdict": "solved", **fields} if is_verified else fields

    @classmethod
    def from_proof(cls, proof: ProofTrace, **fields: Any) -> NeuroSymbolicResult:
        """Build a result whose `verified`, `values`, `error` and default `verdict` follow from `proof`.

        Args:
            proof: The solver's result.
            **fields: The other fields. `backend` is required.
        """
        if proof.is_verified:
            if solutions := get_listed_solutions(proof.values):
                fields = {"verdict": "all_solutions", "solutions": solutions, **fields}
            elif proof.undetermined:
                fields = {"verdict": "one_of_several", **fields}
            return cls(verified=True, values=proof.values, proof=proof, **fields)
        return cls(error=describe_failure(proof), proof=proof, **fields)


class VerificationFailure(SynapseError):
    """Raised for an unverified answer when `on_unverified` is "reject".

    Attributes:
        result: The unverified result.
        proof: Its proof.
    """

    def __init__(self, result: NeuroSymbolicResult) -> None:
        super().__init__(result)
        self.result = result
        self.proof = result.proof

    def __str__(self) -> str:
        return f"The answer is not verified. {self.result.error}"


def describe_failure(proof: ProofTrace) -> str:
    """Return why `proof` is not verified, with any conflicting constraints, for a user or a model."""
    if proof.status != "unsat":
        return proof.error or f"The solver's result ({proof.status}) was not verified."
    reason = proof.error or "The constraints have no solution (unsat)."
    conflicting = [constraint for constraint in proof.unsat_core if constraint not in reason]
    return f"{reason} These conflict: {'; '.join(conflicting)}" if conflicting else reason
