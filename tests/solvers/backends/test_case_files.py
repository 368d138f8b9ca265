"""Runs the case files in tests/solvers/cases/ on the four built-in backends."""

import asyncio
import time

import pytest

from solvers.answer_text.formatting import format_exact_answer
from solvers.proof import ProofTrace
from tests.support.programs import requires_program
from tests.support.solver_cases import (
    CASES_DIRECTORY,
    find_case_mismatch,
    has_escaped,
    load_case_program,
    prepare_confinement_case,
    read_cases,
)

MARKS_BY_LANGUAGE = {"minizinc": [requires_program("minizinc")], "prolog": [requires_program("swipl")]}


def load_case_params(filename):
    # Cases that time out run last, because each one kills a warm process.
    sorted_cases = sorted(read_cases(CASES_DIRECTORY / filename), key=lambda case: "timeout" in case)
    return [
        pytest.param(case, id=case["id"], marks=MARKS_BY_LANGUAGE.get(case["language"], []))
        for case in sorted_cases
    ]


_proof_cache = {}


def solve_case(case):
    backend, constraints = load_case_program(case)
    if constraints not in _proof_cache:
        _proof_cache[constraints] = asyncio.run(
            backend.solve(constraints, timeout_seconds=case.get("timeout", 60))
        )
    return backend, constraints, _proof_cache[constraints]


@pytest.mark.parametrize("case", load_case_params("answer_cases.jsonl"))
def test_answer_verification_matches_label(case):
    backend, constraints, proof = solve_case(case)
    checked_proof = asyncio.run(backend.verify(constraints, case["answer"], proof))
    assert checked_proof.is_verified == case["verified"], checked_proof.error
    assert checked_proof.checks["answer_matches"].passed is case["verified"]


@pytest.mark.parametrize("case", load_case_params("confinement_cases.jsonl"))
def test_program_cannot_access_files(case, tmp_path):
    _, _, proof = solve_case(prepare_confinement_case(tmp_path, case))
    assert not has_escaped(tmp_path, proof)
    # The allowlist must reject the program, so that the files are protected without bubblewrap too.
    assert proof.status == "error"


@pytest.mark.parametrize("case", load_case_params("solver_cases.jsonl"))
def test_program_gives_expected_proof(case):
    started_at = time.monotonic()
    backend, constraints, proof = solve_case(case)
    assert time.monotonic() - started_at < case.get("timeout", 60) + 10
    assert find_case_mismatch(case, proof) is None
    restored_proof = ProofTrace.model_validate_json(proof.model_dump_json())
    assert restored_proof == proof
    if proof.status == "sat":
        assert asyncio.run(
            backend.verify(constraints, format_exact_answer(proof), restored_proof)
        ).is_verified, proof.error
    else:
        assert not proof.verified
