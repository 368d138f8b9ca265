"""Recognizes, with regular expressions, what the English text of a problem explicitly requests.

It finds multiple-choice options, requests for integers, and requests for any one solution. The last matters
because a solution that is not unique is verified only if the problem accepts any solution.
"""

import re
from dataclasses import dataclass

from solvers.parsing.tokenizer import tokenize

OPTION_PATTERN = re.compile(r"(?m)^[ \t]*\(?([0-9]{1,2}|[A-Z])[.)][ \t]+(\S.*)$")

_SOLUTION_NOUN = (
    r"(solution|example|assignment|arrangement|colou?ring|schedule|way|pair|triple|placement|order(ing)?"
    r"|plan|route|path|combination|seating|permutation)"
)
_REQUEST_VERB = r"(please |can you )?(find|give|show|name|pick|choose|provide|produce|is there)( me)?"
_REQUEST_PATTERN = re.compile(
    r"(?i)\?|\b(find|calculate|compute|determine|solve|work out|tell|give|state)\b|^(what|which|who|how)\b"
)
_ANY_SOLUTION_PATTERN = re.compile(
    rf"(?i){_REQUEST_VERB} (any|some) ([\w-]+ ){{0,3}}?(({_SOLUTION_NOUN}|number|integer|value)s?|[a-z])\b"
    rf"|{_REQUEST_VERB} (an?|one) (\w+ )?(number|integer)( \w)? (between|greater|less)\b"
    rf"|{_REQUEST_VERB} (an?|one) (?!and\b)([\w-]+ ){{0,2}}?{_SOLUTION_NOUN}\b|(place|colou?r|arrange|seat) "
)
# These requests may concern the reply and not the problem: "Show one way to check it", "Place the answer in a
# box".
_AMBIGUOUS_REQUEST_PATTERN = re.compile(
    r"(?i)(place|colou?r|arrange|seat)( \w+){3}|.*\b(way|example)s?( \w+){2}"
)
_CONDITION_PATTERN = re.compile(r"(?i)\b(so that|such that|where|without|no two)\b")
_ANY_IS_ACCEPTABLE_PATTERN = re.compile(
    rf"(?i)any (valid |one )?({_SOLUTION_NOUN}|value|one|answer)s? (is (fine|acceptable|ok)|will do|works)\W*"
)
_INTEGER_REQUEST_PATTERN = re.compile(
    r"(?i)\b(find|which|what)( (?!of\b)\w+){0,3} (integers?|whole numbers?)\b(?!\W*\d)"
)


@dataclass(frozen=True)
class ProblemStatement:
    """A problem and the caller's requirements for its answer.

    Attributes:
        problem: The problem, in natural language.
        any_solution: Whether any one solution is acceptable. If None, the text decides.
        whole_numbers: Whether the values must be integers. If None, the text decides.
    """

    problem: str
    any_solution: bool | None = None
    whole_numbers: bool | None = None

    def accepts_any_solution(self, quote: str) -> bool:
        """Return whether a solution that is not unique is acceptable.

        Args:
            quote: The words in which, according to the model, the problem asks for any solution. It counts
                only if it occurs in the problem and contains no whole question.
        """
        if self.any_solution is not None:
            return self.any_solution
        # A model that must fill in the field tends to copy the whole question, which is no evidence.
        questions = (sentence for sentence in split_sentences(self.problem) if sentence.endswith("?"))
        is_copied_question = any(is_quoted(sentence, quote) for sentence in questions)
        return (is_quoted(quote, self.problem) and not is_copied_question) or _asks_for_any_solution(
            self.problem
        )

    def is_incidental_quote(self, quote: str) -> bool:
        """Return whether `quote` is the only evidence that any solution is acceptable, and is weak evidence.

        It is weak unless every request in the problem is an instruction, not a question, of which `quote` is
        a proper part.
        """
        if self.any_solution is not None or _asks_for_any_solution(self.problem):
            return False
        requests = (
            sentence for sentence in split_sentences(self.problem) if _REQUEST_PATTERN.search(sentence)
        )
        return not all(
            is_quoted(quote, sentence) and not is_quoted(sentence, quote) and not sentence.endswith("?")
            for sentence in requests
        )


def parse_options(problem: str) -> dict[str, str]:
    """Return the multiple-choice options in `problem` by number or letter, or {} if it has fewer than two."""
    options = dict(OPTION_PATTERN.findall(problem))
    return options if len(options) > 1 else {}


def split_sentences(problem: str) -> list[str]:
    """Split `problem` into non-empty sentences, at sentence-ending punctuation and at line breaks."""
    return [sentence.strip() for sentence in re.split(r"(?<=[.?!])\s+|\n", problem) if sentence.strip()]


def _asks_for_any_solution(problem: str) -> bool:
    """Return whether every request is for any solution, or a sentence says that any is acceptable."""
    sentences = split_sentences(problem)
    requests = [
        sentence
        for sentence in sentences
        if _REQUEST_PATTERN.search(sentence) or _ANY_SOLUTION_PATTERN.match(sentence)
    ]
    is_only_request = bool(requests) and all(
        _ANY_SOLUTION_PATTERN.match(sentence) and _is_main_request(sentence, sentences)
        for sentence in requests
    )
    return is_only_request or any(map(_ANY_IS_ACCEPTABLE_PATTERN.fullmatch, sentences))


def _is_main_request(request: str, sentences: list[str]) -> bool:
    """Return whether `request` poses the problem, as opposed to describing the format of the reply.

    An ambiguous request does so if it comes first, or contains a quantity, a list or a condition.
    """
    has_quantity = any(token.number not in (None, 1) for token in tokenize(request))
    has_problem_data = has_quantity or "," in request or bool(_CONDITION_PATTERN.search(request))
    return request == sentences[0] or has_problem_data or not _AMBIGUOUS_REQUEST_PATTERN.match(request)


def asks_for_integers(problem: str) -> bool:
    """Return whether `problem` asks to find integers. "Find the mean of integers 3 and 8" does not."""
    return bool(_INTEGER_REQUEST_PATTERN.search(problem))


def is_quoted(quote: str, problem: str) -> bool:
    """Return whether the words of `quote` occur consecutively in `problem`, ignoring case and punctuation."""
    quote_words, problem_words = (" ".join(re.findall(r"\w+", text.casefold())) for text in (quote, problem))
    return bool(quote_words) and f" {quote_words} " in f" {problem_words} "
