"""Detects that a reply retracts or replaces its answer in the text that follows the answer."""

import re

from solvers.parsing.tokenizer import split_words, stem_word, tokenize
from solvers.parsing.values import ParsedNumber, TextItem, ValueParser
from solvers.problem_statement import split_sentences
from solvers.proof import ConstraintSet
from solvers.verification.conclusions.allowlist import (
    CONDITIONAL_WORDS,
    FILLER_STEMS,
    IMPOSSIBLE,
    RETRACTION,
    UNDETERMINED,
)

_VALUE_PARSER = ValueParser(ConstraintSet(language="smtlib", source=""), {})


def find_retraction(answer: str, trailing_text: str, problem: str) -> str:
    """Return the last clause of `trailing_text` if it retracts `answer` or is only a competing answer.

    Args:
        answer: The sentence that states the answer.
        trailing_text: The remainder of the reply.
        problem: The problem text. A number from it is not a competing answer.

    Returns:
        The clause, or an empty string if the answer is not retracted.
    """
    # A conditional sentence, such as "Ask if you need more", asserts nothing.
    claims = [
        sentence
        for sentence in split_sentences(trailing_text)
        if not CONDITIONAL_WORDS & {*split_words(sentence.lower())}
    ]
    sentence = next((sentence.rstrip(".!*") for sentence in reversed(claims) if split_words(sentence)), "")
    if not (words := split_words(sentence)):
        return ""
    clause = re.split(r"[,;:] ", sentence)[-1]
    if RETRACTION.match(words[0]) or RETRACTION.match(words[-1]):
        return clause
    if any(match.end() == len(clause) for match in UNDETERMINED.finditer(clause)):
        return clause
    try:
        content_items = [
            item
            for item in _VALUE_PARSER.parse_items(IMPOSSIBLE.sub("", clause))
            if stem_word(item.text) not in FILLER_STEMS
        ]
        if IMPOSSIBLE.search(clause):
            return (
                ""
                if content_items or IMPOSSIBLE.search(answer) or _find_booleans(answer) == {False}
                else clause
            )
        return (
            clause
            if len(content_items) == 1 and _is_competing_answer(content_items[0], answer, problem)
            else ""
        )
    except ArithmeticError, ValueError, RecursionError:
        return ""


def _is_competing_answer(item: TextItem, answer: str, problem: str) -> bool:
    """Return whether `item` differs from the values of its type (number, boolean, name) in `answer`."""
    if isinstance(item.value, bool):
        return _find_booleans(answer) == {not item.value}
    if isinstance(number := item.value, ParsedNumber):
        answer_numbers = [
            other.value
            for other in _VALUE_PARSER.parse_items(answer)
            if isinstance(other.value, ParsedNumber)
        ]
        is_same = any(
            number.matches(other.value, lenient=True) or other.matches(number.value)
            for other in answer_numbers
        )
        # A reply that checks its answer ends in a number of the problem, which is not a new answer.
        return (
            bool(answer_numbers)
            and not is_same
            and all(number.value != other.number for other in tokenize(problem))
        )
    proper_names = {
        word for word in split_words(problem) if word.istitle() and stem_word(word) not in FILLER_STEMS
    }
    answer_names = proper_names.intersection(split_words(answer))
    return bool(answer_names) and item.text in proper_names - answer_names


def _find_booleans(answer: str) -> set[bool]:
    return {item.value for item in _VALUE_PARSER.parse_items(answer) if isinstance(item.value, bool)}
