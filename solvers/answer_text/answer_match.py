"""The `answer_matches` check: the text of an answer must state the proof's values and nothing else.

It uses an allowlist. The text may have only variable names, their values, and filler words. The messages are
sent to the model as feedback.
"""

import math
import re
from fractions import Fraction
from typing import Any

from solvers.answer_text.formatting import (
    GENERIC_NAMES,
    format_exact_answer,
    format_readable_answer,
    format_value,
    get_listed_solutions,
    get_required_names,
)
from solvers.parsing.tokenizer import split_words, stem_word
from solvers.parsing.values import (
    APPROXIMATION_WORDS,
    TextItem,
    ValueParser,
    get_item_values,
    parse_solver_number,
)
from solvers.proof import ConstraintSet, ProofTrace, iter_leaves

MAX_ANSWER_CHARACTERS = 3000

_FILLER_WORDS = {
    *split_words("the a an is are be must equal equals to it there of for at with and while so take"),
    *split_words("final answer answers result value values solution solutions root roots number numbers"),
    *split_words("he she they has have gets get"),
    *("order", "respectively", *"=:,;.()[]{}|#\n", *APPROXIMATION_WORDS),
}
_COUNT_WORDS = {"num", "number", "count", "of"}


class _AnswerMismatchError(Exception):
    """The answer does not match the proof. The message says why."""


def find_answer_mismatch(answer: str, proof: ProofTrace, constraints: ConstraintSet) -> str | None:
    """Compare the text of an answer with a solver's result.

    Args:
        answer: The text to check.
        proof: The result whose values it must state.
        constraints: The program that was solved.

    Returns:
        Why `answer` does not state exactly those values, or None if it does.
    """
    exact_answer = format_exact_answer(proof)
    if answer.strip() in (exact_answer, f"{exact_answer}.", format_readable_answer(proof)):
        return None
    try:
        if len(answer) > MAX_ANSWER_CHARACTERS:
            raise _AnswerMismatchError(
                f"The answer is longer than the limit of {MAX_ANSWER_CHARACTERS:,} characters."
            )
        _AnswerMatcher(proof, constraints).validate_answer(
            _replace_restated_query(answer, constraints.objective or "", proof.model)
        )
    except _AnswerMismatchError as error:
        return f"{str(error)[:400]} The solution is: {exact_answer[:400]}"
    except ArithmeticError, ValueError, RecursionError:
        return (
            "The answer holds arithmetic that has no value, or is too large. "
            f"The solution is: {exact_answer[:400]}"
        )
    return None


def has_wrong_value(answer: str, proof: ProofTrace, constraints: ConstraintSet) -> bool:
    """Return whether `answer` gives a variable of `constraints` a value that is not in `proof`.

    Only the text before the first word outside the allowlist is checked.
    """
    try:
        return _AnswerMatcher(proof, constraints).has_wrong_value(answer[:MAX_ANSWER_CHARACTERS])
    except _AnswerMismatchError, ArithmeticError, ValueError, RecursionError:
        return False


class _AnswerMatcher:
    def __init__(self, proof: ProofTrace, constraints: ConstraintSet) -> None:
        self._value_parser = ValueParser(constraints, proof.model)
        self._required_names = get_required_names(proof)
        self._accepts_optimum = not constraints.asked
        self._has_multiple_solutions = bool(get_listed_solutions(proof.values))
        self._solutions = get_listed_solutions(proof.values) or [
            _add_derived_values(proof, constraints) or {"answer": True}
        ]
        texts = (str(leaf) for leaf in iter_leaves(proof.values))
        self._formula_term_counts = (
            {_count_top_level_terms(text) for text in texts} if self._value_parser.has_symbols else set()
        )
        self._names_by_stems = {
            spelling: name
            for name in self._solutions[0]
            if name.lower() not in GENERIC_NAMES or len(self._required_names) > 1
            for words in (
                [name],
                split_words(name),
                [word for word in split_words(name) if word not in _COUNT_WORDS],
            )
            if (spelling := tuple(map(stem_word, words)))
        }

    def validate_answer(self, answer: str) -> None:
        """Raise `_AnswerMismatchError` unless `answer` gives every solution, and nothing else."""
        names, value_items, disallowed_word = self._split_answer(answer)
        if disallowed_word:
            raise _AnswerMismatchError(f'The answer says more than the values: "{disallowed_word}".')
        single_name = (self._required_names or ["answer"])[0] if len(self._required_names) < 2 else None
        is_false = (
            single_name is not None
            and self._value_parser.parse_solver_value(self._solutions[0][single_name]) is False
        )
        # Skip an opening "Yes," or "No," that precedes the name and its value.
        if len(value_items) > max(len(names), 1) and value_items[0].value is (not is_false):
            del value_items[0]
        if self._formula_term_counts and not all(
            _count_top_level_terms(item.text) in self._formula_term_counts for item in value_items
        ):
            raise _AnswerMismatchError("The answer gives the formula in another form.")
        if single_name and set(names) <= {single_name}:
            claims = [[(single_name, value)] for value in self._group_values(value_items, single_name)]
        else:
            pairs, claim_size = (
                self._pair_names_with_values(names, value_items),
                len(self._required_names) if self._has_multiple_solutions else len(names),
            )
            claims = [pairs[index : index + claim_size] for index in range(0, len(pairs), claim_size or 1)]
        match_matrix = [
            [self._matches_solution(claim, solution) for solution in self._solutions] for claim in claims
        ]
        if (
            not match_matrix
            or not all(map(any, match_matrix))
            or not all(map(any, zip(*match_matrix, strict=True)))
        ):
            raise _AnswerMismatchError("The answer does not give each asked name its value.")

    def has_wrong_value(self, answer: str) -> bool:
        names, value_items, disallowed_word = self._split_answer(answer)
        if len(names) != len(value_items):
            return False
        # Ignore the value before a disallowed word, which may modify it: "Ann is 6 years older".
        pairs = list(zip(names, get_item_values(value_items), strict=True))[: -1 if disallowed_word else None]
        return any(
            not any(
                self._value_parser.matches_solver_value(value, solution[name], lenient=True)
                for solution in self._solutions
            )
            for name, value in pairs
            if not isinstance(self._solutions[0][name], list)
        )

    def _split_answer(self, answer: str) -> tuple[list[str], list[TextItem], str]:
        """Return the names and values of `answer` up to its first word that is not allowed, and that word."""
        items = self._value_parser.parse_items(answer.rstrip("! "))
        names, value_items, index = list[str](), list[TextItem](), 0
        while index < len(items):
            item, next_text = (
                items[index],
                "".join(next_item.text for next_item in items[index + 1 : index + 2]),
            )
            candidate_spellings = (
                tuple(stem_word(name_item.text) for name_item in items[index : index + size])
                for size in range(8, 0, -1)
            )
            spelling = next(
                (candidate for candidate in candidate_spellings if candidate in self._names_by_stems), ()
            )
            # An unnamed value may be labelled with a letter, and "or" may separate multiple solutions.
            is_letter = (
                len(item.text) == 1 and item.text.isalpha() and next_text == "=" and not self._names_by_stems
            )
            if item.value is not None:
                value_items.append(item)
            elif spelling and (item.text.lower() not in _FILLER_WORDS or next_text in ("=", ":", "is")):
                names.append(
                    item.text
                    if item.text in self._solutions[0] and len(spelling) == 1
                    else self._names_by_stems[spelling]
                )
                index += len(spelling) - 1
            elif not (
                item.text.lower() in _FILLER_WORDS
                or is_letter
                or (item.text == "or" and self._has_multiple_solutions)
            ):
                return names, value_items, item.text
            index += 1
        return names, value_items, ""

    def _group_values(self, value_items: list[TextItem], name: str) -> list[Any]:
        return (
            [get_item_values(value_items)]
            if isinstance(self._solutions[0][name], list)
            else get_item_values(value_items)
        )

    def _pair_names_with_values(self, names: list[str], value_items: list[TextItem]) -> list[tuple[str, Any]]:
        pairs, pending_values = [], get_item_values(value_items)
        for name in names:
            value = self._solutions[0][name]
            size = len(list(iter_leaves(value)))
            pairs.append(
                (name, pending_values[:size] if isinstance(value, list) else next(iter(pending_values), None))
            )
            del pending_values[:size]
        if pending_values:
            raise _AnswerMismatchError("The answer has a value that belongs to no name.")
        return pairs

    def _matches_solution(self, claim: list[tuple[str, Any]], solution: dict[str, Any]) -> bool:
        # A flat sequence of values cannot state the shape of a nested list.
        is_flat = not any(format_value(solution[name]).startswith("[[") for name, _ in claim)
        claimed_names = {name for name, _ in claim}
        is_complete = claimed_names >= set(self._required_names) or (
            self._accepts_optimum and claimed_names < {"maximum", "minimum"}
        )
        return (
            is_flat
            and is_complete
            and all(self._value_parser.matches_solver_value(value, solution[name]) for name, value in claim)
        )


def _count_top_level_terms(formula: str) -> int:
    """Count the `+` and `-` outside parentheses, which distinguishes (x - 2)(x - 3) from its expansion."""
    return len(re.findall(r"(?<=\S) ?[-+]", re.sub(r"\([^()]*\)", "x", formula)))


def _add_derived_values(proof: ProofTrace, constraints: ConstraintSet) -> dict[str, Any]:
    """Return the model, its optimum, and the sum, product and difference of two asked numbers."""
    derived_values: dict[str, Any] = {}
    directions = set(re.findall(r"\b(max|min)imize\b", f"{constraints.source} {constraints.objective}"))
    if "objective" in proof.model and len(directions) == 1:
        derived_values[f"{directions.pop()}imum"] = proof.model["objective"]
    numbers = [
        number for value in proof.values.values() if (number := parse_solver_number(value)) is not None
    ]
    if len(numbers) == len(proof.values) == 2:
        derived_values |= {"sum": sum(numbers, Fraction()), "product": math.prod(numbers)}
        derived_values["difference"] = abs(numbers[0] - numbers[1])
    return derived_values | proof.model


def _replace_restated_query(answer: str, query: str, model: dict[str, Any]) -> str:
    """Replace a restatement of a proved Prolog `query`, such as "Ada is a parent of Ben", with its values."""
    goal = re.fullmatch(r"(?:\?-)?\s*([a-z]\w*)\((\w+)(?:,\s*(\w+))?\)\W*", query)
    if goal is None:
        return answer
    relation = r"[ _]".join(
        f"{re.escape(stem_word(word))}(?:ing|ed|[eisy])*" for word in split_words(goal[1])
    )
    first_argument, second_argument = (
        re.escape(format_value(model.get(argument, argument))) for argument in (goal[2], goal[3] or "")
    )
    sentence_pattern = rf"{first_argument} (?:is (?:an? |the )?)?{relation}" + (
        rf" (?:of )?{second_argument}" if second_argument else ""
    )
    if goal[2].isdigit() and goal[3] in model:
        sentence_pattern = rf"{goal[1]}[a-z]* of {first_argument} is {second_argument}"
    value_text = ", ".join(f"{name} = {format_value(value)}" for name, value in model.items()) or "yes"
    return re.sub(rf"(?i)\b{sentence_pattern}(?=[.,]?(\s|$))", lambda _: value_text, answer)
