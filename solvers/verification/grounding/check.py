"""Runs the `grounded` check on a solved program.

The check fails if the program misquotes the problem, hardcodes its answer, gives the same answer when the
problem's numbers are perturbed, or depends on a bound that the problem does not give. A "given" is a number
that the problem states. A failed check's `detail` is sent to the model as feedback.
"""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from solvers.answer_text.formatting import GENERIC_NAMES, get_required_names
from solvers.backends.base import Backend, strip_code_fences
from solvers.parsing.numerals import Numeral, format_decimal
from solvers.parsing.statements import parse_statements
from solvers.parsing.tokenizer import extract_stems
from solvers.parsing.values import parse_solver_number
from solvers.problem_statement import OPTION_PATTERN, is_quoted, split_sentences
from solvers.proof import CheckResult, ConstraintSet, DeclaredConstant, ProofTrace, iter_leaves
from solvers.verification.conclusions.allowlist import FILLER_STEMS, NEGATIONS
from solvers.verification.grounding.hardcoded import (
    find_connected_names,
    find_hardcoded_names,
    is_hardcoded_fraction,
)
from solvers.verification.grounding.perturbation import QUERY_ANSWER_NAME, ProgramPerturber, SolveFunction
from solvers.verification.grounding.quantities import (
    find_common_constants,
    find_given_numbers,
    find_literal_numbers,
    find_natural_limits,
)

_PUZZLE_CONSTRAINT = re.compile(r"distinct|all_?different|permutation|nth[01]|nextto|inverse|circuit")
_DERIVATION_HINT = "Write how it follows from the problem's numbers, and leave the calculation to the solver."
_IDENTITY_NUMBERS = {Fraction(0), Fraction(1)}


@dataclass(frozen=True)
class GroundingResult:
    """The result of the `grounded` check.

    Attributes:
        check: The verdict and its explanation.
        assumptions: The constants of the program that do not come from the problem.
        unsupported_constant_error: If one of those is neither declared nor common, a message that names it,
            and otherwise empty. The answer then needs a reasoned derivation to corroborate it.
        relaxed_constraints: The program with the bounds relaxed that the problem does not give.
    """

    check: CheckResult
    assumptions: tuple[DeclaredConstant, ...]
    unsupported_constant_error: str
    relaxed_constraints: ConstraintSet


async def check_grounding(
    problem: str, constraints: ConstraintSet, proof: ProofTrace, backend: Backend, solve: SolveFunction
) -> GroundingResult:
    """Check that a program derives its result from the problem.

    Args:
        problem: The problem text.
        constraints: The program.
        proof: Its result, whose status must be `sat` or `unsat`.
        backend: Provides the parsers for the program's language.
        solve: Solves each perturbed variant of the program.

    Returns:
        The verdict, and the assumptions that the program makes.
    """
    unwrapped_fields = {
        "source": strip_code_fences(constraints.source),
        "objective": strip_code_fences(constraints.objective or ""),
    }
    analysis = _GroundingAnalysis(
        OPTION_PATTERN.sub(r"\2", problem),
        constraints.model_copy(update=unwrapped_fields),
        proof,
        backend,
        solve,
    )
    return GroundingResult(
        await analysis.run_checks(),
        *analysis.collect_assumptions(),
        analysis.perturber.relax_bounds(analysis.invented_bounds),
    )


class _GroundingAnalysis:
    """The numbers of one problem and program, classified by origin, and the tests that use them."""

    def __init__(
        self,
        problem: str,
        constraints: ConstraintSet,
        proof: ProofTrace,
        backend: Backend,
        solve: SolveFunction,
    ) -> None:
        self.perturber = ProgramPerturber(constraints, backend.find_numerals, solve)
        self._problem, self._constraints, self._proof = problem, constraints, proof
        self._statements = parse_statements(constraints, backend.read_statements)
        self._answer_values = _select_answer_values(constraints, proof)
        self._answer_magnitudes = {
            abs(number)
            for leaf in iter_leaves(self._answer_values)
            if (number := parse_solver_number(leaf)) is not None
        }
        self._is_numeric = any(not str(leaf).isidentifier() for leaf in iter_leaves(self._answer_values))
        self._common_constants = find_common_constants(problem)
        declared_givens = {
            number for constant in constraints.givens for number in find_given_numbers(constant.value)
        }
        self._given_numbers = find_given_numbers(problem) | declared_givens
        # A puzzle's program uses small integers as positions, which the problem need not give.
        index_count = (
            max(11, len(list(iter_leaves(proof.model))) + 1)
            if _PUZZLE_CONSTRAINT.search(constraints.source)
            else 0
        )
        self._puzzle_indexes = {Fraction(index) for index in range(index_count)}
        justified_limits = (
            declared_givens | self._puzzle_indexes | _IDENTITY_NUMBERS | find_natural_limits(problem)
        )
        self.invented_bounds = [
            numeral
            for numeral in self.perturber.numerals
            if numeral.side and numeral.value not in justified_limits
        ]

    async def run_checks(self) -> CheckResult:
        """Run the tests, cheapest first, and return the first result that is not a pass."""
        if error_message := self._find_misquoted_given() or self._find_hardcoded_answer():
            return CheckResult(passed=False, detail=error_message)
        if failed_checks := await self._check_sensitivity():
            return failed_checks[0]
        if (
            self.invented_bounds
            and (is_binding := await self.perturber.are_bounds_binding(self.invented_bounds, self._proof))
            is not False
        ):
            bounds = ", ".join(dict.fromkeys(format_decimal(bound.value) for bound in self.invented_bounds))
            effect = "decides the result" if is_binding else "could not be shown to be harmless"
            detail = (
                f"A bound that the problem does not give {effect}: {bounds}. Use the problem's own limits."
            )
            return CheckResult(passed=None if is_binding is None else False, detail=detail)
        return CheckResult(
            passed=True, detail="The result follows from the problem's givens, and no invented bound binds."
        )

    def collect_assumptions(self) -> tuple[tuple[DeclaredConstant, ...], str]:
        """Return the constants that are not from the problem, and a message if one of them is unsupported."""
        declared_numbers = {
            number
            for assumption in self._constraints.assumptions
            for number in find_given_numbers(assumption.value)
        }
        used_numbers = {
            numeral.value for numeral in self.perturber.numerals if numeral not in self.invented_bounds
        }
        foreign_numbers = sorted(
            used_numbers - self._given_numbers - declared_numbers - self._puzzle_indexes - _IDENTITY_NUMBERS
        )
        # If no number could be parsed from the problem, integers up to 100 are accepted.
        small_numbers = {
            number
            for number in foreign_numbers
            if not self._given_numbers and number.denominator == 1 and number <= 100
        }
        unsupported_numbers = [
            number
            for number in foreign_numbers
            if number not in self._common_constants | small_numbers and not self._is_incidental(number)
        ]
        constants = (
            DeclaredConstant(
                value=format_decimal(number),
                source="a common constant" if number in self._common_constants else "not declared",
            )
            for number in foreign_numbers
        )
        error_message = (
            f"{format_decimal(unsupported_numbers[0])} is neither the problem's number "
            "nor a common constant. If it is a known "
            f'fact, list it under "assumptions". Otherwise: {_DERIVATION_HINT}'
            if unsupported_numbers
            else ""
        )
        return (*self._constraints.assumptions, *constants), error_message

    def _find_misquoted_given(self) -> str:
        for given in self._constraints.givens:
            if not is_quoted(given.source, self._problem):
                return f'The problem does not say "{given.source}". Quote its own words for {given.value}.'
            # A quote with no parsable number, as in another language, is accepted and shown to the user.
            quoted_numbers, value_numbers = (
                find_given_numbers(given.source),
                find_literal_numbers(given.value),
            )
            if (
                quoted_numbers
                and value_numbers
                and not value_numbers <= quoted_numbers | find_given_numbers(self._problem)
            ):
                return f'"{given.source}" does not give {given.value}. {_DERIVATION_HINT}'
        return ""

    def _find_hardcoded_answer(self) -> str:
        if self._proof.status == "unsat" or self._is_answer_in_problem():
            return ""
        values = self._answer_values or {(self._constraints.objective or "").strip(" .?-"): True}
        hardcoded_names = find_hardcoded_names(values, self._statements)
        hardcoded_names += [name for name, value in values.items() if self._is_guessed_fraction(name, value)]
        if len(hardcoded_names) < len(values):
            # If other values are derived, a hardcoded one is allowed provided that the problem gives it.
            allowed_numbers = (
                self._given_numbers
                | self._puzzle_indexes
                | (set() if self._constraints.asked else self._common_constants - _IDENTITY_NUMBERS)
            )
            numbers = {name: parse_solver_number(values[name]) for name in hardcoded_names}
            hardcoded_names = [
                name for name, number in numbers.items() if number and abs(number) not in allowed_numbers
            ]
        return (
            f"The program only states {', '.join(hardcoded_names)}. {_DERIVATION_HINT}"
            if hardcoded_names
            else ""
        )

    def _is_answer_in_problem(self) -> bool:
        """Return whether one clause of the problem states the query together with its answer."""
        query = self._constraints.objective or ""
        if (
            self._is_numeric
            or not self._answer_values
            or not set(self._answer_values) <= set(re.findall(r"\w+", query))
        ):
            return False
        query_stems = (
            extract_stems(
                re.sub(r"\w+", lambda match: str(self._answer_values.get(match[0], match[0])), query)
            )
            - FILLER_STEMS
        )
        declarative_sentences = (
            sentence for sentence in split_sentences(self._problem) if not sentence.endswith("?")
        )
        clauses = (
            extract_stems(clause)
            for sentence in declarative_sentences
            for clause in re.split(r"[,;]| and | or |n't", sentence)
        )
        return any(query_stems <= clause and not clause & NEGATIONS for clause in clauses)

    def _is_guessed_fraction(self, name: str, value: Any) -> bool:
        """Return whether `value` is a fraction literal that is not computed from givens.

        10/3 is computed if the problem gives 10 and 3, and 1/8 if it gives 8. A given 2 is too common to
        justify 1/2.
        """
        if not is_hardcoded_fraction(name, value, self._statements) or not (
            number := parse_solver_number(value)
        ):
            return False
        numerator, denominator = abs(number.numerator), number.denominator
        return not (
            denominator in self._given_numbers
            and (numerator in self._given_numbers or (numerator == 1 and denominator != 2))
        )

    async def _check_sensitivity(self) -> list[CheckResult]:
        """Return a failed or undecided check, or an empty list if the answer changes when the givens do."""
        numerals = [
            numeral
            for numeral in self.perturber.numerals
            if numeral.value not in _IDENTITY_NUMBERS | self._puzzle_indexes
        ]
        givens = [numeral for numeral in numerals if numeral.value in self._given_numbers]
        if not givens and not self._puzzle_indexes and self._needs_numbers():
            return [
                CheckResult(
                    passed=False,
                    detail=f"The answer depends on none of the problem's numbers. {_DERIVATION_HINT}",
                )
            ]
        # If the program uses no givens, perturb its own literals instead.
        givens = givens or ([] if self._puzzle_indexes or not self._is_numeric else numerals)
        if not givens or self._proof.status == "unsat" or self._proof.undetermined:
            return []
        derived_values = {
            name: value for name, value in self._answer_values.items() if not self._is_hardcoded(name, value)
        }
        require_all = all(parse_solver_number(value) is not None for value in derived_values.values())
        require_all = require_all and not self._puzzle_indexes and "optimal" not in self._proof.checks
        split_equal_values = bool(self._answer_values) or any(
            statement.has_inequality for statement in self._statements
        )
        insensitive_names = await self.perturber.find_insensitive_names(
            givens,
            derived_values or self._answer_values or {QUERY_ANSWER_NAME: True},
            require_all=require_all,
            split_equal_values=split_equal_values,
        )
        if insensitive_names is None:
            return [
                CheckResult(
                    passed=None,
                    detail="The solver could not tell whether the answer follows from the givens.",
                )
            ]
        if not insensitive_names or (not self._is_numeric and self._depends_on_nonnumeric_fact(givens)):
            return []
        return [
            CheckResult(
                passed=False,
                detail=(
                    f"With other givens, {', '.join(insensitive_names)} stays the same. {_DERIVATION_HINT}"
                ),
            )
        ]

    def _needs_numbers(self) -> bool:
        """Return whether the problem has quantities that the program must use.

        The "one" of "which one" is not a quantity, and neither is a single "room 12" in a logic problem.
        """
        if self._is_numeric:
            return bool(self._given_numbers - find_common_constants(""))
        return len(set(re.findall(r"\d[\d,.]*\d|[2-9]", self._problem))) > 1

    def _is_hardcoded(self, name: str, value: Any) -> bool:
        return bool(find_hardcoded_names({name: value}, self._statements))

    def _depends_on_nonnumeric_fact(self, givens: list[Numeral]) -> bool:
        """Return whether a non-numeric fact can decide the answer whatever the compared `givens` are.

        For example, a part-time employee is ineligible for any number of hours.
        """
        statements, given_values = self._statements, {numeral.value for numeral in givens}
        if self._answer_values:
            connected_names = find_connected_names(set(self._answer_values), statements, lambda _: True)
            statements = [
                statement for statement in statements if connected_names.intersection(statement.names)
            ]
        fact_names = (
            statement.names for statement in statements if not (statement.numbers or statement.has_inequality)
        )
        return any(
            statement.has_inequality and given_values.intersection(statement.numbers)
            for statement in statements
        ) and any(
            0 < len(names) < 3 and names[0][0].islower() and self._answer_values.keys().isdisjoint(names)
            for names in fact_names
        )

    def _is_incidental(self, number: Fraction) -> bool:
        """Return whether `number` is only a small coefficient or index, or a given plus or minus 1."""
        is_small = number.denominator == 1 and number <= 10
        return number not in self._answer_magnitudes and all(
            (is_small and (statement.is_bound or (statement.has_computation and len(statement.names) > 1)))
            or (
                statement.has_computation
                and {number - 1, number + 1} & self._given_numbers & set(statement.numbers)
            )
            for statement in self._statements
            if number in statement.numbers
        )


def _select_answer_values(constraints: ConstraintSet, proof: ProofTrace) -> dict[str, Any]:
    values = proof.values
    generic_values = {
        name: value
        for name, value in values.items()
        if name.lower() in GENERIC_NAMES and not constraints.asked
    }
    return (
        generic_values
        or {name: values[name] for name in get_required_names(proof) if name in values}
        or values
    )
