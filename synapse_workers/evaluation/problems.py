"""Grades word problems, with the solver's verification and without it.

Numbers are compared as exact fractions with a tolerance for rounding, and other answers as normalized words.
"""

import re
import string
import unicodedata
from fractions import Fraction
from typing import Any, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from neuron_core.models import Model
from solvers import NeuroSymbolicAgent
from solvers.errors import ProgramRejectedError
from solvers.formalization import prompts
from solvers.formalization.model_call import request_reply
from solvers.verification.conclusions import extract_conclusion
from synapse_workers.evaluation.verdict import TaskVerdict

_NUMBER_PATTERN = re.compile(
    r"(?<![\w.])-?(?:[0-9]{1,100}(?:\.[0-9]{1,100})?|\.[0-9]{1,100})(?:/[1-9][0-9]{0,100})?"
)


class ProblemTask(BaseModel):
    """A word problem with its answer key.

    Attributes:
        id: The task's name in the report.
        problem: The problem's text. A file can also call it `question`.
        choices: The options of a multiple-choice problem.
        answer: A number, a word, a value for each variable name, or the letter of one of `choices`.
    """

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, str_strip_whitespace=True)

    id: str = ""
    problem: str = Field(min_length=1, validation_alias=AliasChoices("problem", "question"))
    choices: tuple[str, ...] = Field((), max_length=26)
    answer: dict[str, Any] | bool | str

    @model_validator(mode="after")
    def _validate_answer(self) -> Self:
        if self.answer in ("", {}):
            raise ValueError('the task\'s "answer" is empty')
        if self.choices and str(self.answer).upper() not in self.choice_letters:
            raise ValueError(
                f'"answer" must be the letter of a choice, A to {self.choice_letters[-1]}, '
                f"not {self.answer!r}"
            )
        number_text = str(self.expected).strip()
        if re.fullmatch(r"[-($€£]*\d[\d.,'\s]*[-)]?", number_text) and _extract_number(number_text) is None:
            raise ValueError(f'the "answer" {number_text} can be read in two ways. Use the format -1234.5')
        return self

    @property
    def choice_letters(self) -> list[str]:
        """The letter of each choice, starting at A."""
        return list(string.ascii_uppercase[: len(self.choices)])

    @property
    def choice_texts(self) -> list[str]:
        """The choices without a leading label such as "A)"."""
        return [re.sub(r"^\(?[A-Z][).:]\s+", "", choice) for choice in self.choices]

    @property
    def text(self) -> str:
        """The prompt for the model. Choices are numbered, so that the answer is a number that a solver can
        return.
        """
        if not self.choices:
            return self.problem
        numbered_choices = "\n".join(
            f"{number}. {option}" for number, option in enumerate(self.choice_texts, start=1)
        )
        return f"{self.problem}\n{numbered_choices}\nWhat is the number of the right choice?"

    @property
    def expected(self) -> object:
        """The value to compare answers with. For a multiple-choice problem, it is the choice's number, from
        1.
        """
        if self.choices:
            return self.choice_letters.index(str(self.answer).upper()) + 1
        # A worked solution in the GSM8K format has its result after "####".
        return self.answer.rpartition("####")[2] if isinstance(self.answer, str) else self.answer

    def is_correct_answer(self, value: object) -> bool:
        """Return whether `value` matches the answer key.

        `value` can identify a choice by its number or by its text. False means that there is no solution.
        """
        if value is False and str(self.expected).lower() in ("impossible", "no solution"):
            return True
        if self.choices and _extract_number(value) is None:
            return _normalize_words(value) == _normalize_words(
                self.choice_texts[self.choice_letters.index(str(self.answer).upper())]
            )
        return _is_equivalent(value, self.expected)


async def grade_guarded(problem: ProblemTask, agent: NeuroSymbolicAgent) -> TaskVerdict:
    """Solve `problem` with `agent`, and grade the answer. An unverified answer counts as an abstention."""
    result = await agent.solve(problem.text)
    if result.verdict == "unverified":
        return TaskVerdict(grade="abstained", answer=result.error or "")
    values = {name.lower(): value for name, value in result.values.items()}
    if isinstance(problem.expected, dict):
        is_right = all(
            _is_equivalent(values.get(name.lower()), value) for name, value in problem.expected.items()
        )
    else:
        # If one value is expected, several values or solutions are wrong even if they include it.
        answers = list(values.values()) or [result.verified]
        is_right = len(answers) == 1 and not result.solutions and problem.is_correct_answer(answers[0])
    return TaskVerdict(grade="right" if is_right else "wrong", answer=result.answer)


async def grade_unguarded(problem: ProblemTask, model: Model) -> TaskVerdict:
    """Ask `model` for one chain-of-thought reply to `problem`, and grade it.

    The grading is lenient: the last number in the reply's conclusion is taken as the answer.
    """
    try:
        conclusion = extract_conclusion(
            await request_reply(model, prompts.build_reasoning_prompt(problem.text)), problem.text
        )
    except ProgramRejectedError as error:
        return TaskVerdict(grade="abstained", answer=str(error))
    if isinstance(problem.expected, dict):
        matches = {
            name: re.search(rf"(?i)\b{re.escape(name)}\b\s*(?:=|is|:)\s*(\S+)", conclusion)
            for name in problem.expected
        }
        is_right = all(
            match and _states_answer(match[1], problem.expected[name]) for name, match in matches.items()
        )
    elif problem.choices and (
        letter_match := re.match(r"(?:[Cc]hoice |[Oo]ption )?\(?([A-Z])(?:[).:]|$)", conclusion)
    ):
        is_right = letter_match[1] == str(problem.answer).upper()
    elif problem.choices and (choice_numbers := _find_numbers(conclusion)):
        is_right = _is_equivalent(choice_numbers[0], problem.expected)
    elif problem.choices and _normalize_words(conclusion) in map(_normalize_words, problem.choice_texts):
        is_right = problem.is_correct_answer(conclusion)
    elif _extract_number(problem.expected) is not None and not _find_numbers(conclusion):
        return TaskVerdict(grade="abstained", answer=conclusion)
    else:
        is_right = _states_answer(conclusion, problem.expected)
    return TaskVerdict(grade="right" if is_right else "wrong", answer=conclusion)


def _states_answer(conclusion: str, expected: object) -> bool:
    if _extract_number(expected) is None:
        return f" {_normalize_words(expected)} " in f" {_normalize_words(conclusion)} "
    return any(_is_equivalent(number, expected) for number in _find_numbers(conclusion)[-1:])


def _is_equivalent(value: object, expected: object) -> bool:
    actual_text, expected_text = _extract_number(value), _extract_number(expected)
    if actual_text is None or expected_text is None:
        return _normalize_words(value) == _normalize_words(expected)
    number, target = _parse_fraction(actual_text), _parse_fraction(expected_text)
    # The key can be rounded to one decimal, as 24.2 is for 24.24. An answer needs two: 0.3 does not match
    # 1/3.
    return (
        _is_rounding_of(expected_text, number, min_decimals=1)
        or _is_rounding_of(actual_text, target, min_decimals=2)
        or abs(number - target) <= abs(target) * Fraction(1, 10**14)
    )


def _is_rounding_of(number_text: str, value: Fraction, *, min_decimals: int) -> bool:
    """Return whether `number_text` is `value` rounded to `min_decimals` or more decimals.

    A text such as "24.0" is an exact integer, not a rounding.
    """
    decimal_count = len(number_text.partition(".")[2].rstrip("0") and number_text.partition(".")[2])
    difference = abs(_parse_fraction(number_text) - value)
    return (
        "/" not in number_text and decimal_count >= min_decimals and difference * 2 * 10**decimal_count <= 1
    )


def _parse_fraction(number_text: str) -> Fraction:
    numerator, _, denominator = number_text.partition("/")
    return Fraction(numerator) / int(denominator or 1)


def _find_numbers(text: str) -> list[str]:
    """Return the numbers in `text`, ignoring currency symbols and thousands separators."""
    normalized_text = re.sub(r"[$€£\\]|(?<=[0-9]),(?=[0-9]{3}(?![0-9]))", "", text)
    return _NUMBER_PATTERN.findall(normalized_text.replace("−", "-"))


def _extract_number(value: object) -> str | None:
    """Return the number in `value` if it is exactly one number, with or without a unit. Otherwise return
    None.
    """
    text = unicodedata.normalize("NFKC", str(value)).strip().replace("−", "-")
    if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?[eE][-+]?[0-9]{1,2}", text):
        return str(Fraction(text))
    numbers = _find_numbers(text)
    is_single_quantity = re.fullmatch(r"[-$€£]{0,2}[0-9.][0-9.,/]*(?: ?[%$€£]|(?: [^\W\d]+)*)", text)
    return numbers[0] if is_single_quantity and len(numbers) == 1 else None


def _normalize_words(value: object) -> str:
    words = re.findall(r"-?\w+", str(value).lower())
    return " ".join({"yes": "true", "no": "false"}.get(word, word) for word in words)
