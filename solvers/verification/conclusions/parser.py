"""Extracts the conclusion from a model's reply, and parses it into typed values.

The parser removes clauses that are known to be harmless, and checks the remaining words against an allowlist.
It reports any other conclusion as unreadable, and never guesses.
"""

import re
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby, pairwise, takewhile
from typing import Any, Literal

from solvers.answer_text.answer_match import MAX_ANSWER_CHARACTERS
from solvers.answer_text.formatting import GENERIC_NAMES, Solution, get_listed_solutions, get_required_names
from solvers.parsing.tokenizer import extract_stems, stem_word, tokenize
from solvers.parsing.values import APPROXIMATION_WORDS, ParsedNumber, TextItem, ValueParser, get_item_values
from solvers.problem_statement import parse_options, split_sentences
from solvers.proof import ConstraintSet, ProofTrace
from solvers.verification.conclusions.allowlist import (
    CONDITIONAL_WORDS,
    FILLER_STEMS,
    IMPOSSIBLE,
    NEGATIONS,
    RETRACTION,
    UNDETERMINED,
    UnreadableConclusionError,
    validate_words,
)
from solvers.verification.conclusions.assignment import assign_values
from solvers.verification.conclusions.labels import build_label_numbers, replace_labels
from solvers.verification.conclusions.retraction import find_retraction
from solvers.verification.conclusions.times import parse_items_with_times

_ANSWER_MARKER = re.compile(r"(?i)\banswers?(?: to the \w+)?\W{0,2}(?: is| are|:)\W{0,2}?:?|####")
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
# A parenthesis or a reason after the answer. If it matches `RETRACTION`, it is kept and makes the conclusion
# unreadable.
_TRAILING_REMARK = re.compile(
    r"(?i)(?<=[\w%])(?<!\bor)(?<!\band) \([^()]*\)(?= *([.,;]|and\b|$))|,? (because|since|which)\b.*|, as\b.*"
)
_COPULAS = {"is", "are", "was", "were", "be", "="}
_OPTIMUM_CLAUSE_STARTS = (",", ";", "for", "with")
_OPTIMUM_PHRASES = {"max": r"(?i)\b(at most|maximum)\b", "min": r"(?i)\b(at least|minimum)\b"}
_RETRACTION_MARKER = ", but then "


@dataclass(frozen=True)
class ParsedAnswer:
    """A parsed conclusion.

    Attributes:
        kind: Whether it gives values, says that there is no solution, says that the problem does not
            determine one, or could not be parsed.
        solutions: The values by variable name, for each solution that it gives.
    """

    kind: Literal["values", "impossible", "undetermined", "unreadable"]
    solutions: tuple[Solution, ...] = ()


def extract_conclusion(reply: str, problem: str = "") -> str:
    """Return the text after the last "The answer is" in `reply`, or else its last line, without markup.

    A reply retracts its answer if it goes on to withdraw it, to give a competing answer, or to end in a
    number that is in neither its reasoning nor `problem`. The result then has `_RETRACTION_MARKER`, which
    makes it unreadable to `ConclusionParser.parse`.
    """
    *reasoning, final_part = _ANSWER_MARKER.split(reply)
    lines = [line for line in final_part.splitlines() if re.search(r"\w", line)] or [""]
    bullet_items = [
        bullet_line.strip()[2:] for bullet_line in takewhile(re.compile(r"\s*[-*•] \D").match, lines)
    ]
    line = (", ".join(bullet_items) or lines[0]) if reasoning else lines[-1]
    following_lines = lines[len(bullet_items) or 1 :] if reasoning else []
    later_numbers = _find_digit_strings(" ".join(following_lines)) if _NUMBER.search(line) else []
    answer, *later_sentences = split_sentences(line[:MAX_ANSWER_CHARACTERS]) or [""]
    trailing_text = (
        "\n".join([*later_sentences, *following_lines])[-MAX_ANSWER_CHARACTERS:] if reasoning else ""
    )
    if later_numbers and later_numbers[-1] not in _find_digit_strings(" ".join([problem, *reasoning, line])):
        line = line.rstrip(". ") + _RETRACTION_MARKER + later_numbers[-1]
    elif retraction := find_retraction(answer, trailing_text, problem):
        line = answer.rstrip(". ") + _RETRACTION_MARKER + retraction
    line = re.sub(r"\\d?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", line[:MAX_ANSWER_CHARACTERS])
    line = re.sub(r"\\(?:boxed|text)\{([^{}]*)\}|\\[][()]|\*\*", r"\1", line).strip(" \t:")
    return re.sub(r"(?<=\d\.\.\.)\.$|(?<!\.)\.$", "", line)


class ConclusionParser:
    """Parses conclusions about `problem` into values for the variables that one solved program asks for."""

    def __init__(self, problem: str, constraints: ConstraintSet, proof: ProofTrace) -> None:
        self._value_parser = ValueParser(constraints, proof.model)
        self._problem, self._query = problem, constraints.objective or ""
        model = (get_listed_solutions(proof.values) or [proof.model])[0]
        # A query without variables has a boolean answer, which is named after its predicate.
        names = get_required_names(proof) or [self._query.partition("(")[0]]
        self._asked_types = {
            name: type(self._value_parser.parse_solver_value(model.get(name, True))) for name in names
        }
        # A word of the question, such as "price", may also name an unasked variable. It is then not evidence
        # that a value belongs to that variable.
        self._question = " ".join(sentence for sentence in split_sentences(problem) if sentence.endswith("?"))
        question_stems = extract_stems(self._question)
        self._unasked_name_stems = [
            extract_stems(name)
            for name in model
            if name not in names and not extract_stems(name) <= question_stems
        ]
        self._unasked_values = {name: value for name, value in model.items() if name not in names}
        self._optimization_directions = set(
            re.findall(r"\b(max|min)imize\b", f"{constraints.source} {constraints.objective}")
        )
        self._allowed_stems = extract_stems(problem) | extract_stems(" ".join(model))
        first_number = 0 if len(names) > 1 and any(str(model[name]) == "0" for name in names) else 1
        self._label_numbers = build_label_numbers(problem, constraints.source, first_number)

    def parse(self, conclusion: str) -> ParsedAnswer:
        """Parse a `conclusion` from `extract_conclusion`.

        One that cannot be parsed has the kind "unreadable".
        """
        return (
            ParsedAnswer("unreadable")
            if _RETRACTION_MARKER in conclusion
            else self._parse_answer(conclusion, self._allowed_stems)
        )

    def matches_solutions(self, answer: ParsedAnswer, solutions: list[Solution]) -> bool:
        """Return whether `answer` gives each of `solutions`, and no other."""
        match_matrix = [
            [self._matches_solution(stated_solution, solution) for solution in solutions]
            for stated_solution in answer.solutions
        ]
        return (
            bool(match_matrix)
            and all(map(any, match_matrix))
            and all(map(any, zip(*match_matrix, strict=True)))
        )

    def contradicts_solutions(self, answer_text: str, solutions: list[Solution]) -> bool:
        """Return whether `answer_text` gives values that omit one of `solutions`.

        Its words are not checked.
        """
        conclusion = (
            extract_conclusion(answer_text)
            if _ANSWER_MARKER.search(answer_text)
            else answer_text[:MAX_ANSWER_CHARACTERS]
        )
        stated_solutions = (
            () if list in self._asked_types.values() else self._parse_answer(conclusion, None).solutions
        )
        # If the correct value is present, any other number may be only a remark.
        return bool(stated_solutions) and not all(
            any(self._matches_solution(stated_solution, solution) for stated_solution in stated_solutions)
            for solution in solutions
        )

    def _matches_solution(self, stated_solution: Solution, solution: Solution) -> bool:
        return all(
            self._value_parser.matches_solver_value(
                stated_solution[name], solution.get(name, True), lenient=True
            )
            for name in stated_solution
        )

    def _parse_answer(self, conclusion: str, allowed_stems: set[str] | None) -> ParsedAnswer:
        main_clause = _TRAILING_REMARK.sub(
            lambda remark: remark[0] if RETRACTION.search(remark[0]) else "", self._resolve_option(conclusion)
        )
        for direction in self._optimization_directions:
            main_clause = re.sub(_OPTIMUM_PHRASES[direction], "", main_clause)
        name, value_type = next(iter(self._asked_types.items()))
        try:
            if UNDETERMINED.search(conclusion):
                return ParsedAnswer("undetermined")
            if IMPOSSIBLE.search(main_clause):
                remaining_items = self._value_parser.parse_items(
                    re.sub(r"(?i)^(that )?no\b", "", IMPOSSIBLE.sub("", main_clause))
                )
                validate_words(
                    [item for item in remaining_items if not isinstance(item.value, ParsedNumber)],
                    allowed_stems,
                )
                return ParsedAnswer(
                    "impossible", ({name: False},) if [*self._asked_types.values()] == [bool] else ()
                )
            items, leading_boolean = (
                parse_items_with_times(main_clause, self._value_parser, len(self._asked_types)),
                None,
            )
            if (
                items
                and isinstance(items[0].value, bool)
                and "".join(token.text for token in items[1:2]) in ",.;:!-"
            ):
                leading_boolean, items = items[0].value, items[2:]
            items = self._drop_unasked_values(self._drop_optimum_clause(items))
            if len(self._asked_types) > 1:
                alternatives = (
                    list(alternative)
                    for is_or, alternative in groupby(items, lambda token: token.text == "or")
                    if not is_or
                )
                solutions = [
                    assign_values(
                        alternative, self._asked_types, leading_boolean, self._label_numbers, allowed_stems
                    )
                    for alternative in alternatives
                ]
            elif value_type is bool:
                solutions = [{name: _parse_boolean(items, name, leading_boolean, allowed_stems)}]
            else:
                solutions = [
                    {name: value} for value in self._parse_single_variable(items, name, allowed_stems)
                ]
        except UnreadableConclusionError, ArithmeticError, ValueError, RecursionError:
            return ParsedAnswer("unreadable")
        return ParsedAnswer("values" if solutions else "unreadable", tuple(solutions))

    def _resolve_option(self, conclusion: str) -> str:
        """Replace a multiple-choice option with the program's form of it: its number or its text."""
        options = parse_options(self._problem)
        label_match = re.fullmatch(
            r"(?i)(?:option |choice |number )?\(?(\w{1,2})(?:[.):,](?:\s+(.*))?)?", conclusion
        )
        has_numbers = any(re.search(r"\d", text) for text in options.values())
        for number, (label, text) in enumerate(options.items(), 1):
            # If the options contain numbers, a bare number is a value and not a label.
            is_label = label_match and label_match[1] == label and not (has_numbers and conclusion.isdigit())
            if label_match and is_label and not extract_stems(label_match[2] or "") <= extract_stems(text):
                return ""
            if is_label or _normalize_option_words(conclusion) == _normalize_option_words(text):
                return (
                    str(number) if [*self._asked_types.values()] == [Fraction] and not has_numbers else text
                )
        return conclusion

    def _parse_single_variable(
        self, items: list[TextItem], name: str, allowed_stems: set[str] | None
    ) -> list[Any]:
        """Return the values for the only asked variable.

        `items` may omit `name`, but not name another variable.
        """
        value_type = self._asked_types[name]
        if value_type is not list:
            expected_type = str if value_type is str else ParsedNumber
            items = [item if isinstance(item.value, expected_type) else TextItem(item.text) for item in items]
        if value_type is Fraction and not get_item_values(items):
            items = replace_labels(items, self._label_numbers)
        elif value_type is str and (
            index := next(
                (index for index, candidate in enumerate(items) if candidate.text in ("at", "with")), 0
            )
        ):
            # Ignore the figures that follow a choice, as in "plan B, at $57 a month".
            items = (
                items[:index]
                if get_item_values(items[:index]) and not get_item_values(items[index:])
                else items
            )
        items = self._drop_restated_givens(items)
        items = self._drop_subject_numbers(items) if value_type is Fraction else items
        leading_stems = {stem_word(item.text) for item in takewhile(lambda item: item.value is None, items)}
        names_other_variable = not leading_stems & extract_stems(name) and any(
            other_stems <= leading_stems for other_stems in self._unasked_name_stems
        )
        if not (values := get_item_values(items)) or (
            names_other_variable and name.lower() not in GENERIC_NAMES
        ):
            raise UnreadableConclusionError
        # "or" is allowed only before a value: "3 or 4" is two values, and "3 or more" is unreadable.
        last_value_index = max(index for index, item in enumerate(items) if item.value is not None)
        validate_words(
            [
                item
                for index, item in enumerate(items)
                if item.text != "or" or index > last_value_index or value_type is list
            ],
            allowed_stems,
        )
        return [values] if value_type is list else values

    def _drop_optimum_clause(self, items: list[TextItem]) -> list[TextItem]:
        """Remove a final clause that gives the optimum: "7 cakes, for a profit of $56"."""
        value_indexes = [index for index, item in enumerate(items) if item.value is not None]
        if "objective" not in self._unasked_values or len(value_indexes) <= len(self._asked_types):
            return items
        start = next(
            (
                index
                for index in range(value_indexes[-2], value_indexes[-1])
                if items[index].text in _OPTIMUM_CLAUSE_STARTS
            ),
            len(items),
        )
        clause = items[start:]
        nouns = [
            stem_word(next_item.text)
            for item, next_item in pairwise(clause)
            if item.text in ("a", "an", "the")
        ]
        is_asked = any(
            extract_stems(item.text) & extract_stems(" ".join(self._asked_types)) - FILLER_STEMS
            for item in clause
        )
        optimum = self._unasked_values["objective"]
        if (
            not clause
            or is_asked
            or not self._value_parser.matches_solver_value(
                items[value_indexes[-1]].value, optimum, lenient=True
            )
        ):
            return items
        validate_words(clause, self._allowed_stems.union(nouns))
        return items[:start]

    def _drop_unasked_values(self, items: list[TextItem]) -> list[TextItem]:
        """Remove clauses that correctly give unasked variables: "$98, from 7 cakes and 2 pies"."""
        asked_stems = extract_stems(" ".join(self._asked_types))
        kept_items: list[TextItem] = []
        for _, group in groupby(items, lambda item: item.text in (",", ";", "and", "with", "from", "when")):
            clause = list(group)
            words, values = (
                {stem_word(item.text) for item in clause if item.value is None},
                get_item_values(clause),
            )
            mentioned_names = [
                name for name in self._unasked_values if words & extract_stems(name) - asked_stems
            ]
            is_unasked_value = (
                len(mentioned_names) == len(values) == 1
                and words <= FILLER_STEMS | extract_stems(mentioned_names[0])
                and not words & asked_stems - extract_stems(mentioned_names[0])
                and self._value_parser.matches_solver_value(
                    values[0], self._unasked_values[mentioned_names[0]], lenient=True
                )
            )
            kept_items += (
                []
                if is_unasked_value
                else [TextItem(",") if item.text == "when" else item for item in clause]
            )
        return kept_items if len(get_item_values(kept_items)) >= len(self._asked_types) else items

    def _drop_restated_givens(self, items: list[TextItem]) -> list[TextItem]:
        """Remove later values that only repeat the problem: the 18 of "$1,305 for 18 months"."""
        problem_bigrams = {
            (first_token.text, stem_word(second_token.text))
            for first_token, second_token in pairwise(tokenize(self._problem))
        }
        question_stems = [stem_word(token.text) for token in tokenize(self._question)]
        question_trigrams = {
            trigram
            for trigram in zip(question_stems, question_stems[1:], question_stems[2:], strict=False)
            if trigram[0] in FILLER_STEMS
        }
        kept_items: list[TextItem] = []
        for item, next_item in pairwise([*items, TextItem("")]):
            is_in_problem = (
                item.text,
                stem_word(next_item.text),
            ) in problem_bigrams and next_item.text.isalpha()
            is_in_query = isinstance(item.value, str) and item.value in re.findall(r"\w+", self._query)
            previous_text = kept_items[-1].text if get_item_values(kept_items) else ""
            follows_preposition = previous_text in ("for", "over", "after", "at", "of", "the")
            # A phrase of the question, such as "per 100 km". After "and", it would be a second answer.
            is_in_question = (
                item.value is not None
                and (stem_word(previous_text), item.text, stem_word(next_item.text)) in question_trigrams
            )
            is_in_question = (
                is_in_question and previous_text.isalpha() and previous_text not in {"and", *_COPULAS}
            )
            if (follows_preposition and (is_in_problem or is_in_query)) or (is_in_question and is_in_problem):
                kept_items[-1] = TextItem(",")
            else:
                kept_items.append(item)
        return kept_items

    def _drop_subject_numbers(self, items: list[TextItem]) -> list[TextItem]:
        """Remove numbers of the question from the subject: the 5 of "5 pens cost $12.50"."""
        value_indexes = [index for index, item in enumerate(items) if item.value is not None]
        if len(value_indexes) < 2:
            return items
        *subject, verb = [item for item in items[: value_indexes[-1]] if item.text not in APPROXIMATION_WORDS]
        question_stems, question_numbers = (
            extract_stems(self._question) - FILLER_STEMS,
            {token.number for token in tokenize(self._question)},
        )
        # A word of the question directly after a number is its unit, not a verb.
        is_verb = verb.text in _COPULAS or (
            stem_word(verb.text) in question_stems and not get_item_values(subject[-1:])
        )
        # "x = 2 or x = 9" has two values, even if the question contains 2.
        if not is_verb or verb.text == "or" or {"or", *_COPULAS} & {item.text for item in subject}:
            return items
        for item, next_item in pairwise([*subject, verb]):
            is_determiner = item.text == "one" and stem_word(next_item.text) in question_stems
            if isinstance(item.value, ParsedNumber) and not (
                is_determiner or question_numbers & {item.value.value, *item.value.alternatives}
            ):
                return items
        return [item for index, item in enumerate(items) if index not in value_indexes[:-1]]


def _parse_boolean(
    items: list[TextItem], name: str, leading_boolean: bool | None, allowed_stems: set[str] | None
) -> bool:
    """Parse yes or no, true or false, or `name` with or without a negation. Raise if these conflict."""
    words = {item.text.lower() for item in items}
    stated_values = {
        item.value for item in items if isinstance(item.value, bool) and item.text.lower() != "no"
    }
    is_negated, name_stems = bool(words & NEGATIONS), extract_stems(name) - FILLER_STEMS
    if not stated_values and set() < name_stems <= set(map(stem_word, words)):
        stated_values = {not is_negated or bool(name_stems & NEGATIONS)}
    elif is_negated and (stated_values or leading_boolean):
        raise UnreadableConclusionError
    if leading_boolean is None:
        validate_words(
            [item for item in items if item.value is None and item.text not in NEGATIONS], allowed_stems
        )
    else:
        stated_values.add(leading_boolean)
    if len(stated_values) != 1 or words & CONDITIONAL_WORDS:
        raise UnreadableConclusionError
    return stated_values.pop()


def _find_digit_strings(text: str) -> list[str]:
    return [number.replace(",", "") for number in _NUMBER.findall(text)]


def _normalize_option_words(text: str) -> list[str]:
    return [word for word in re.findall(r"-?\w+", text.lower()) if word not in ("the", "that")]
