"""Sensitivity analysis: solves a program again with perturbed literals, to see what its answer depends on."""

from collections.abc import Awaitable, Callable, Iterator
from fractions import Fraction
from itertools import chain, combinations
from typing import Any

from solvers.parsing.numerals import Numeral, NumeralFinder, replace_numerals
from solvers.parsing.values import parse_solver_number
from solvers.proof import ConstraintSet, ProofTrace

type SolveFunction = Callable[[ConstraintSet], Awaitable[ProofTrace]]
type Perturbation = dict[Numeral, Fraction]

QUERY_ANSWER_NAME = "the query"
"""The name of the answer to a query without variables. For that, `unsat` is a changed answer."""

_MAX_SINGLE_PERTURBATIONS = 8
_MAX_SWAPPED_PAIRS = 4
_MAX_TIMEOUTS = 2
# Joins the source and the objective, so that their literals are found and replaced in one text.
_OBJECTIVE_SEPARATOR = "\n\0\n"


class ProgramPerturber:
    """Builds and solves variants of one program.

    Attributes:
        numerals: The numeric literals of the program's source and objective.
    """

    def __init__(
        self, constraints: ConstraintSet, find_numerals: NumeralFinder, solve: SolveFunction
    ) -> None:
        self._constraints, self._solve = constraints, solve
        self._text = f"{constraints.source}{_OBJECTIVE_SEPARATOR}{constraints.objective or ''}"
        self.numerals = list(find_numerals(self._text))

    def apply_perturbation(
        self, perturbation: Perturbation, purpose: str = "whether the answer moves with the givens"
    ) -> ConstraintSet:
        """Return the program with the literals in `perturbation` replaced, and `purpose` as its `probe`."""
        source, _, objective = replace_numerals(self._text, perturbation).partition(_OBJECTIVE_SEPARATOR)
        return self._constraints.model_copy(
            update={"source": source, "objective": objective or None, "probe": purpose}
        )

    def relax_bounds(self, bounds: list[Numeral]) -> ConstraintSet:
        """Return the program with each of `bounds` relaxed to more than twice its magnitude."""
        return self.apply_perturbation(
            {bound: self._relax_bound(bound) for bound in bounds}, "whether an invented bound binds"
        )

    def _relax_bound(self, bound: Numeral) -> Fraction:
        """Return the new literal.

        A lower bound becomes negative, since `x > 0` would still exclude a negative root.
        """
        distant_value = bound.value * 2 + 10
        if bound.side == "upper":
            return distant_value
        return Fraction() if self._text[: bound.start].rstrip().endswith("-") else -distant_value

    async def are_bounds_binding(self, bounds: list[Numeral], proof: ProofTrace) -> bool | None:
        """Return whether relaxing `bounds` changes the result `proof`, or None if that is undecided."""
        perturbed_proof = await self._solve(self.relax_bounds(bounds))
        if perturbed_proof.status != proof.status:
            return True if perturbed_proof.status in ("sat", "unsat") else None
        if proof.undetermined:
            return perturbed_proof.model.get("objective") != proof.model.get("objective")
        return perturbed_proof.values != proof.values or bool(perturbed_proof.undetermined)

    async def find_insensitive_names(
        self, givens: list[Numeral], values: dict[str, Any], *, require_all: bool, split_equal_values: bool
    ) -> list[str] | None:
        """Perturb the givens in several ways, and find the answer values that never change.

        Args:
            givens: The literals to perturb.
            values: The answer of the original program, by variable name.
            require_all: Whether every value must change. Otherwise one change clears all the names.
            split_equal_values: Whether literals with the same value are also perturbed one at a time.

        Returns:
            The names whose values did not change, or None if there are some and a solve was undecided.
        """
        unchanged_names, timeout_count, was_unchanged = list(values), 0, False
        # Changing an exponent can make a quadratic much harder to solve, so try the other givens first.
        non_exponents = [
            require_all
            for require_all in givens
            if not self._text[: require_all.start].rstrip().endswith(("**", "^"))
        ]
        initial_perturbations = (
            [next(_generate_perturbations(non_exponents, split_equal_values))]
            if 0 < len(non_exponents) < len(givens)
            else []
        )
        for perturbation in chain(initial_perturbations, _generate_perturbations(givens, split_equal_values)):
            perturbed_proof = await self._solve(self.apply_perturbation(perturbation))
            if perturbed_proof.status == "sat" and not (
                perturbed_proof.undetermined and len(perturbation) < len(givens)
            ):
                changed_names = [
                    name
                    for name in unchanged_names
                    if _is_derived_change(values[name], perturbed_proof.model.get(name, True), perturbation)
                ]
                unchanged_names = (
                    []
                    if changed_names and not require_all
                    else [name for name in unchanged_names if name not in changed_names]
                )
                unchanged_names, was_unchanged = (
                    [] if perturbed_proof.undetermined else unchanged_names,
                    was_unchanged or not changed_names,
                )
            # `unsat` counts as a change, unless an earlier perturbation left the answer unchanged: a guess
            # that only satisfies the givens survives a small perturbation and fails a large one.
            elif perturbed_proof.status == "unsat" and (not was_unchanged or QUERY_ANSWER_NAME in values):
                unchanged_names = []
            timeout_count += perturbed_proof.status == "unknown"
            if not unchanged_names or timeout_count == _MAX_TIMEOUTS:
                break
        return None if unchanged_names and timeout_count else unchanged_names


def _generate_perturbations(givens: list[Numeral], split_equal_values: bool) -> Iterator[Perturbation]:
    """Yield perturbations.

    The first nearly always changes a numeric answer, and the others flip comparisons.
    """
    magnitudes = sorted({numeral.value for numeral in givens})
    incremented = {magnitude: magnitude + rank for rank, magnitude in enumerate(magnitudes, 1)}
    yield {
        numeral: incremented[numeral.value] if numeral.value.denominator == 1 else numeral.value * 11 / 10
        for numeral in givens
    }
    if len(magnitudes) > 1:
        yield {numeral: magnitudes[-1 - magnitudes.index(numeral.value)] for numeral in givens}
        yield dict.fromkeys(givens, magnitudes[-1])
    groups = (
        [[numeral] for numeral in givens]
        if split_equal_values
        else [[numeral for numeral in givens if numeral.value == magnitude] for magnitude in magnitudes]
    )
    for group in groups[:_MAX_SINGLE_PERTURBATIONS]:
        yield dict.fromkeys(group, magnitudes[-1] * 3 + 8)
        yield dict.fromkeys(group, Fraction(1) if group[0].value > 1 else group[0].value / 100)
    # Swap neighbours in magnitude, since a value is usually near its threshold. Several comparisons may have
    # to flip together.
    pairs = list(zip(magnitudes[::2], magnitudes[1::2], strict=False))[:_MAX_SWAPPED_PAIRS]
    for chosen_pairs in (
        numeral for count in range(2, len(pairs) + 1) for numeral in combinations(pairs, count)
    ):
        swapped = dict(chosen_pairs) | {high: low for low, high in chosen_pairs}
        yield {numeral: swapped[numeral.value] for numeral in givens if numeral.value in swapped}


def _is_derived_change(before: Any, after: Any, perturbation: Perturbation) -> bool:
    """Return whether a value changed, other than by copying a literal that `perturbation` replaced."""
    old, new = parse_solver_number(before), parse_solver_number(after)
    if old is None or new is None:
        return bool(before != after)
    return old != new and not any(
        (numeral.value, replacement) == (old, new) for numeral, replacement in perturbation.items()
    )
