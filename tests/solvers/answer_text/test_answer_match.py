"""Tests the `answer_matches` check against the labelled answer texts in `wordings.toml`."""

import asyncio
import tomllib

import pytest

from solvers.answer_text.answer_match import has_wrong_value
from solvers.answer_text.formatting import format_exact_answer
from solvers.backends import Backend
from solvers.proof import ConstraintSet, ProofTrace
from solvers.verification.conclusions import ConclusionParser
from solvers.verification.derivations import FormalDerivation
from tests.support.solver_cases import CASES_DIRECTORY

SOLUTIONS = tomllib.loads((CASES_DIRECTORY / "wordings.toml").read_text(encoding="utf-8"))["solution"]


class RecordedBackend(Backend):
    """Returns a recorded solution, so that hundreds of answer texts can be checked without a solver."""

    def __init__(self, solution):
        self.language, self.model = solution["language"], solution["model"]
        self.constraints = ConstraintSet.model_validate(solution)

    async def search(self, constraints, timeout_seconds):
        asked_names = [name for name in self.model if name != "objective"]
        return ProofTrace(status="sat", model=self.model, asked=asked_names).with_check("rechecked", True)

    def verify_answer(self, answer=None):
        proof = asyncio.run(self.solve(self.constraints))
        return asyncio.run(
            self.verify(self.constraints, format_exact_answer(proof) if answer is None else answer, proof)
        )


def collect_answer_cases(label):
    return [
        pytest.param(RecordedBackend(solution), text, id=text)
        for solution in SOLUTIONS
        for text in solution.get(label, ())
    ]


@pytest.mark.parametrize(("backend", "answer_text"), collect_answer_cases("right"))
def test_correct_answer_passes(backend, answer_text):
    proof = backend.verify_answer(answer_text)
    assert proof.is_verified, proof.error


@pytest.mark.parametrize(("backend", "answer_text"), collect_answer_cases("wrong"))
def test_wrong_or_ambiguous_answer_fails_with_solution(backend, answer_text):
    proof = backend.verify_answer(answer_text)
    assert not proof.is_verified
    assert proof.checks["answer_matches"].passed is False
    assert format_exact_answer(proof) in proof.error


@pytest.mark.parametrize("backend", [RecordedBackend(solution) for solution in SOLUTIONS])
def test_exact_answer_passes_and_empty_answer_fails(backend):
    assert backend.verify_answer().is_verified
    assert not backend.verify_answer("").is_verified


@pytest.mark.parametrize(("backend", "answer_text"), collect_answer_cases("wordy"))
def test_verbose_answer_is_unverified_but_not_wrong(backend, answer_text):
    proof, constraints = backend.verify_answer(answer_text), backend.constraints
    assert not proof.is_verified
    assert not has_wrong_value(answer_text, proof, constraints)
    assert not ConclusionParser("", constraints, proof).contradicts_solutions(
        answer_text, FormalDerivation(constraints, proof).solutions
    )
