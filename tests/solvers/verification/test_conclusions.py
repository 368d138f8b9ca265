"""Tests parsing the conclusion of a model's reasoning into typed values."""

import tomllib

import pytest

from solvers.proof import ConstraintSet, ProofTrace
from solvers.verification.conclusions import ConclusionParser, extract_conclusion
from solvers.verification.derivations import FormalDerivation
from tests.support.solver_cases import CASES_DIRECTORY

SOLUTIONS = tomllib.loads((CASES_DIRECTORY / "conclusions.toml").read_text(encoding="utf-8"))["solution"]


@pytest.mark.parametrize(
    ("solution", "conclusion", "agrees"),
    [
        pytest.param(solution, conclusion, kind == "agree", id=conclusion)
        for solution in SOLUTIONS
        for kind in ("agree", "differ")
        for conclusion in solution[kind]
    ],
)
def test_conclusion_matches_only_explicit_values(solution, conclusion, agrees):
    constraints = ConstraintSet.model_validate({"language": "smtlib", "source": "", **solution})
    proof = ProofTrace(status="sat", model=solution["model"], asked=constraints.asked)
    parser = ConclusionParser(solution["problem"], constraints, proof)
    answer = parser.parse(
        extract_conclusion(f"Some working, with 17 in it.\nThe answer is {conclusion}.", solution["problem"])
    )
    assert parser.matches_solutions(answer, FormalDerivation(constraints, proof).solutions) == agrees, answer


@pytest.mark.parametrize(
    ("conclusion", "kind"),
    [
        ("that this is impossible", "impossible"),
        ("no, it is not possible to pay exactly $23", "impossible"),
        ("there is no real solution", "impossible"),
        ("impossible, since every total is even", "impossible"),
        ("impossible to determine", "undetermined"),
        ("impossible to say", "unreadable"),
        ("not impossible", "unreadable"),
        ("there is no unique solution", "unreadable"),
    ],
)
def test_impossible_is_distinguished_from_undetermined(conclusion, kind):
    constraints, proof = ConstraintSet(language="smtlib", source=""), ProofTrace(status="unsat")
    assert ConclusionParser("Can I pay exactly $23?", constraints, proof).parse(conclusion).kind == kind


def test_answer_marker_allows_to_the_problem():
    assert extract_conclusion("23 - 8 = 15\nThe answer to the problem is 15.") == "15"
