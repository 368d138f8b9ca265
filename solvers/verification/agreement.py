"""The `agreed` check: a majority vote among independent derivations of one problem (self-consistency).

A formal derivation is a solved program. A reasoned derivation is a model's conclusion in prose, which is
parsed into typed values and counts as a vote for each program that it matches.
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from solvers.answer_text.formatting import Solution, format_solutions, get_required_names
from solvers.backends.base import Backend
from solvers.backends.report import serialize_fraction
from solvers.parsing.tokenizer import extract_stems
from solvers.parsing.values import ParsedNumber
from solvers.proof import ConstraintSet, ProofTrace
from solvers.verification.conclusions import ConclusionParser, ParsedAnswer
from solvers.verification.derivations import FormalDerivation
from solvers.verification.enumeration import enumerate_solutions, solve_with_values
from solvers.verification.grounding.perturbation import SolveFunction


@dataclass(frozen=True)
class VoteTally:
    """The result of a vote.

    Attributes:
        leader: A formal derivation of the answer with the most votes.
        vote_count: The number of formal and reasoned derivations that reach that answer.
        conclusions: The conclusions of the reasoned derivations among them.
        is_contested: Whether the answer lacks a strict majority, or conclusions oppose it and none supports
            it.
    """

    leader: FormalDerivation
    vote_count: int
    conclusions: tuple[str, ...]
    is_contested: bool


class AgreementChecker:
    """Compares the derivations of `problem`.

    It calls `solve` to test values against a program, with a cache.
    """

    def __init__(self, problem: str, backend: Backend, solve: SolveFunction) -> None:
        self._problem, self._backend = problem, backend
        self._solve_uncached = solve
        self._proof_cache: dict[ConstraintSet, ProofTrace] = {}

    async def tally_votes(
        self, derivations: Sequence[FormalDerivation], conclusions: Sequence[str]
    ) -> VoteTally:
        """Group equal answers, and count the votes for each group.

        Args:
            derivations: The formal derivations. There must be at least one.
            conclusions: The conclusion of each reasoned derivation.

        Returns:
            The tally for the group with the most votes. A tie goes to the group with more conclusions.
        """
        groups: list[list[FormalDerivation]] = []
        for derivation in derivations:
            for group in groups:
                if await self._have_same_answer(group[0], derivation):
                    group.append(derivation)
                    break
            else:
                groups.append([derivation])
        supporting_conclusions = [
            [conclusion for conclusion in conclusions if await self.is_supported(conclusion, group[0])]
            for group in groups
        ]
        vote_counts = [
            len(group) + len(supporters)
            for group, supporters in zip(groups, supporting_conclusions, strict=True)
        ]
        best_index = max(
            range(len(groups)), key=lambda index: (vote_counts[index], len(supporting_conclusions[index]))
        )
        leader = groups[best_index][0]
        parser = self._create_parser(leader)
        dissenting_answers = [
            parser.parse(conclusion)
            for conclusion in conclusions
            if conclusion not in supporting_conclusions[best_index]
        ]
        # If any solution is accepted, as in eight queens, an unreadable conclusion may be a valid one in
        # another notation, so it is not dissent.
        dissent_count = sum(
            answer.kind != "unreadable" or not leader.accepts_any_solution for answer in dissenting_answers
        )
        # A plurality is not enough: among scattered answers, two may agree by chance. A model also repeats
        # its misreading of the problem in each program, so programs alone cannot outvote conclusions.
        is_contested = sum(vote_counts) + dissent_count >= 2 * vote_counts[best_index] or bool(
            dissent_count and not supporting_conclusions[best_index]
        )
        if (
            leader.accepts_any_solution
            and supporting_conclusions[best_index]
            and not parser.matches_solutions(
                concluded_answer := parser.parse(supporting_conclusions[best_index][0]), leader.solutions
            )
        ):
            # Return the solution that both derivations accept, since the program may lack a constraint.
            leader = (
                await self._restrict_to_solution(leader, _to_solver_value(concluded_answer.solutions[0]))
                or leader
            )
        return VoteTally(
            leader, vote_counts[best_index], tuple(supporting_conclusions[best_index]), is_contested
        )

    async def is_supported(self, conclusion: str, derivation: FormalDerivation) -> bool:
        """Return whether `conclusion` states the answer of `derivation`.

        If the problem accepts any solution, other values count too, once the solver confirms them.
        """
        parser = self._create_parser(derivation)
        answer = parser.parse(conclusion)
        if not derivation.solutions:
            return _is_denial(answer)
        if parser.matches_solutions(answer, derivation.solutions):
            return True
        solutions = answer.solutions if derivation.accepts_any_solution else ()
        return bool(solutions) and all(
            [
                await self._restrict_to_solution(derivation, _to_solver_value(solution))
                for solution in solutions
            ]
        )

    async def corroborate(self, derivation: FormalDerivation, conclusion: str) -> FormalDerivation | None:
        """Return `derivation.if_corroborated` if `conclusion` supports it, and otherwise None.

        If the program has several solutions, `conclusion` must list all of them, which is checked by
        enumeration.
        """
        if (corroborated := derivation.if_corroborated) is None or corroborated.constraints is None:
            return None
        if corroborated.proof.status == "sat" and not corroborated.proof.is_verified:
            solution_count = len(self._create_parser(corroborated).parse(conclusion).solutions)
            program, names = (
                corroborated.relaxed_constraints or corroborated.constraints,
                get_required_names(corroborated.proof),
            )
            solutions = (
                await enumerate_solutions(program, names, solution_count, self._backend, self._solve_cached)
                if solution_count > 1
                else None
            )
            if not solutions or len(solutions) < 2:
                return None
            detail = f"There are {len(solutions)} solutions, and no others: {format_solutions(solutions)}."
            corroborated = corroborated.with_solutions(solutions, detail)
        return corroborated if await self.is_supported(conclusion, corroborated) else None

    async def _have_same_answer(self, first: FormalDerivation, second: FormalDerivation) -> bool:
        first_solutions, second_solutions = first.solutions, second.solutions
        if len(first_solutions) == len(second_solutions) and all(
            any(_are_equal_solutions(solution, candidate) for candidate in second_solutions)
            for solution in first_solutions
        ):
            return True
        return (
            first.accepts_any_solution
            and second.accepts_any_solution
            and bool(await self._restrict_to_solution(second, first_solutions[0]))
        )

    async def _restrict_to_solution(
        self, derivation: FormalDerivation, solution: Solution
    ) -> FormalDerivation | None:
        assert derivation.constraints is not None
        restricted = await solve_with_values(
            derivation.constraints, derivation.proof, solution, self._backend, self._solve_cached
        )
        if restricted is None:
            return None
        original_fields = {"checks": derivation.proof.checks, "undetermined": derivation.proof.undetermined}
        return replace(
            derivation, constraints=restricted[0], proof=restricted[1].model_copy(update=original_fields)
        )

    async def _solve_cached(self, constraints: ConstraintSet) -> ProofTrace:
        """Solve each program once, although every attempt counts all the votes again."""
        if constraints not in self._proof_cache:
            self._proof_cache[constraints] = await self._solve_uncached(constraints)
        return self._proof_cache[constraints]

    def _create_parser(self, derivation: FormalDerivation) -> ConclusionParser:
        assert derivation.constraints is not None
        return ConclusionParser(self._problem, derivation.constraints, derivation.proof)


def _is_denial(answer: ParsedAnswer) -> bool:
    return answer.kind == "impossible" or [[*solution.values()] for solution in answer.solutions] == [[False]]


def _to_solver_value(value: Any) -> Any:
    """Convert a value that was parsed from a conclusion to the JSON form that solvers use."""
    if isinstance(value, dict):
        return {name: _to_solver_value(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_to_solver_value(item) for item in value]
    if isinstance(value, ParsedNumber):
        return serialize_fraction(value.value) if isinstance(value.value, Fraction) else str(value.value)
    return value


def _are_equal_solutions(left: Solution, right: Solution) -> bool:
    """Compare two solutions, where `ann` matches `ann_sweets` and a single value needs no name."""
    if len(left) != len(right):
        return False
    if len(left) == 1:
        return _to_canonical_json(*left.values()) == _to_canonical_json(*right.values())
    left_entries, right_entries = _index_by_unique_stems(left), _index_by_unique_stems(right)
    matched_values = [
        [value for right_stems, value in right_entries if right_stems & left_stems]
        for left_stems, _ in left_entries
    ]
    return matched_values == [[value] for _, value in left_entries] or left == right


def _index_by_unique_stems(solution: Solution) -> list[tuple[set[str], str]]:
    """Pair each value with the stems that occur only in its own name."""
    stem_counts = Counter(stem for name in solution for stem in extract_stems(name))
    return [
        ({stem for stem in extract_stems(name) if stem_counts[stem] == 1}, _to_canonical_json(value))
        for name, value in solution.items()
    ]


def _to_canonical_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True).lower()
