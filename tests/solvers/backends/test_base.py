"""Tests of the behaviour that every backend inherits from `Backend`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from neuron_core.errors import UsageError
from solvers.backends import Backend, Z3Backend, load_backend
from solvers.backends.base import MAX_NESTING_DEPTH, MAX_SOURCE_CHARACTERS
from solvers.confinement import find_program, run_confined
from solvers.proof import ConstraintSet, ProofTrace


def build_doubling_program(number):
    return ConstraintSet(language="smtlib", source=f"(declare-const n Int) (assert (= n (* 2 {number})))")


class SortBackend(Backend):
    """A custom backend that runs the `sort` command in the sandbox."""

    name = language = "sort"

    def __init__(self, program="sort"):
        self.program = program

    async def search(self, constraints, timeout_seconds):
        program = find_program(self.program, "apt-get install coreutils")
        result = await run_confined(
            [program, "-n"], stdin=constraints.source, timeout_seconds=timeout_seconds
        )
        order = [int(line) for line in result.stdout.split()]
        proof = ProofTrace(status="sat", model={"order": order})
        return proof.with_check("rechecked", order == sorted(map(int, constraints.source.split())))


def test_custom_backend_needs_only_search():
    backend, constraints = SortBackend(), ConstraintSet(language="sort", source="```\n10\n9\n```")
    proof = asyncio.run(backend.solve(constraints))
    assert (proof.backend, proof.model) == ("sort", {"order": [9, 10]})
    assert asyncio.run(backend.verify(constraints, "The order is 9, 10.", proof)).is_verified
    assert not asyncio.run(backend.verify(constraints, "The order is 10, 9.", proof)).is_verified


def test_missing_executable_error_includes_install_command():
    proof = asyncio.run(SortBackend("no-such-sort").solve(ConstraintSet(language="sort", source="1")))
    assert proof.status == "error" and "apt-get install coreutils" in proof.error


def test_solution_without_recheck_is_not_verified():
    class UncheckedBackend(Backend):
        language = "any"

        async def search(self, constraints, timeout_seconds):
            return ProofTrace(status="sat", model={"n": 1})

    backend, constraints = UncheckedBackend(), ConstraintSet(language="any", source="n")
    proof = asyncio.run(backend.solve(constraints))
    for _ in range(2):
        proof = asyncio.run(backend.verify(constraints, "n = 1", proof))
        assert not proof.is_verified and "not rechecked" in proof.error


def test_verify_can_be_retried_on_returned_proof():
    backend = Z3Backend()
    failed = asyncio.run(
        backend.verify(
            build_doubling_program(4), "n = 9", asyncio.run(backend.solve(build_doubling_program(4)))
        )
    )
    passed = asyncio.run(backend.verify(build_doubling_program(4), "n = 8", failed))
    assert (failed.is_verified, passed.is_verified, passed.error) == (False, True, None)
    assert not asyncio.run(backend.verify(build_doubling_program(4), "n = 9", passed)).is_verified


def test_proof_of_another_program_is_not_verified():
    backend = Z3Backend()
    other_proof = asyncio.run(backend.solve(build_doubling_program(5)))
    edited_proof = asyncio.run(backend.solve(build_doubling_program(4))).model_copy(
        update={"model": {"n": 10}}
    )
    for proof in (other_proof, edited_proof, ProofTrace(status="sat", model={"n": 10}, verified=True)):
        assert not asyncio.run(backend.verify(build_doubling_program(4), "n = 10", proof)).is_verified


@pytest.mark.parametrize(
    ("language", "source", "reason"),
    [
        ("prolog", "1", 'reads "sort"'),
        ("sort", "1" * (MAX_SOURCE_CHARACTERS + 1), "longer than the limit"),
        ("sort", "(" * (MAX_NESTING_DEPTH + 1), "deeper than the limit"),
        ("sort", "1\0", "not text"),
    ],
    ids=["language", "size", "nesting", "binary"],
)
def test_invalid_source_is_rejected_before_solver_runs(language, source, reason):
    proof = asyncio.run(SortBackend("no-such-sort").solve(ConstraintSet(language=language, source=source)))
    assert proof.status == "error" and reason in proof.error


def test_bad_arguments_are_usage_errors():
    with pytest.raises(UsageError, match='Did you mean "sympy"'):
        load_backend("simpy")
    with pytest.raises(UsageError, match="timeout_seconds"):
        asyncio.run(Z3Backend().solve(build_doubling_program(1), timeout_seconds=0))


def test_concurrent_solves_on_several_loops_get_their_own_proofs():
    async def solve_batch(start):
        proofs = await asyncio.gather(
            *[Z3Backend().solve(build_doubling_program(n), 60) for n in range(start, start + 6)]
        )
        return [proof.model["n"] for proof in proofs]

    with ThreadPoolExecutor(3) as executor:
        batches = executor.map(lambda start: asyncio.run(solve_batch(start)), (0, 6, 12))
    assert [n for batch in batches for n in batch] == list(range(0, 36, 2))
