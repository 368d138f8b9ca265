"""Splits a text into passages, which are sentences and list lines, and builds quotes from whole passages."""

import re

from solvers.extraction.facts import KnownFact, Span

LIST_MARKER = re.compile(r"(?m)^[ \t]*(?:\(?\d{1,3}[.)]|[-*•])[ \t]+")
# The period of a title, such as "Dr.", does not end a sentence.
_SENTENCE_END = r"(?<!\b[A-Z][a-z])(?<!\bMrs)[.!?][\"'”’)]*(?=\s+[^a-z\s])"
_PASSAGE = re.compile(rf"(?m)(?:{LIST_MARKER.pattern[4:]})?\S.*?(?:{_SENTENCE_END}|(?=\s*$))")
# A line break that an email client inserted into a long line, in the middle of a sentence.
LINE_WRAP = re.compile(r"(?<=[^\n]{40}[^\W\d])\r?\n(?=[^\W\d_])|(?<=[^\n]{40}[\d,])\r?\n(?=[a-z])")
_HEDGE = re.compile(
    r"(?i)\b(?:not|no|never|nor|neither|cannot|without|except|outside|instead|than|if|unless|whether)\b"
    r"|n['’]t\b"
)
_CLAUSE_BOUNDARY, _MAX_CLAUSE_CHARACTERS = re.compile(r"[.,;!?](?=\s)|\n|\b(?:and|but)\b"), 80
# Shorter words are mostly stop words. Longer ones are compared by prefix, as a simple form of stemming.
_MIN_WORD_LENGTH = _PREFIX_LENGTH = 4
_STOP_WORD_PREFIXES = {
    "what",
    "when",
    "whic",
    "wher",
    "have",
    "does",
    "your",
    "this",
    "that",
    "were",
    "been",
    "with",
}
_STOP_WORD_PREFIXES |= {"will", "they", "thei", "ther", "many", "much"}


def split_passages(text: str) -> list[Span]:
    """Return the span of each sentence or list line in `text`.

    A hard-wrapped line does not end a sentence.
    """
    unwrapped = LINE_WRAP.sub(lambda wrap: " " * len(wrap[0]), text)
    matches = ((match.start(), match[0]) for match in _PASSAGE.finditer(unwrapped))
    return [
        (start + len(passage) - len(passage.lstrip()), start + len(passage)) for start, passage in matches
    ]


def expand_to_passages(text: str, start: int, end: int) -> Span:
    """Return the span of the whole passages that overlap `text[start:end]`."""
    overlapping = [
        (passage_start, passage_end)
        for passage_start, passage_end in split_passages(text)
        if passage_start < end and start < passage_end
    ]
    return min(start, overlapping[0][0]), max(end, overlapping[-1][1])


def expand_to_clause(text: str, start: int, end: int) -> Span:
    """Return the span around `text[start:end]` up to punctuation, a conjunction or the length limit."""
    min_start = max(start - _MAX_CLAUSE_CHARACTERS, 0)
    boundaries_before = [match.end() for match in _CLAUSE_BOUNDARY.finditer(text, min_start, start)]
    boundary_after = _CLAUSE_BOUNDARY.search(text, end, end + _MAX_CLAUSE_CHARACTERS)
    return max(
        [min_start, *boundaries_before]
    ), boundary_after.start() if boundary_after else end + _MAX_CLAUSE_CHARACTERS


def is_hedged(text: str, start: int, end: int) -> bool:
    """Return whether `text[start:end]` is in a question, or follows a negation or a condition."""
    passage_start, passage_end = expand_to_passages(text, start, end)
    return bool(_HEDGE.search(text, passage_start, start)) or text[passage_start:passage_end].endswith("?")


def find_phrase(text: str, phrase: str) -> list[Span]:
    """Return the span of each occurrence of `phrase` in `text`, ignoring case, spacing and quote style."""
    pattern = r"\s+".join(re.escape(word) for word in straighten_quotes(phrase).split())
    matches = (
        re.finditer(rf"(?<!\w){pattern}(?!\w)", straighten_quotes(text), re.IGNORECASE) if pattern else ()
    )
    return [match.span() for match in matches]


def compute_word_overlap(question: str, passage: str) -> float:
    """Return the fraction of the content words of `question` that `passage` also has."""
    question_prefixes = _extract_word_prefixes(question) - _STOP_WORD_PREFIXES
    return (
        len(question_prefixes & _extract_word_prefixes(passage)) / len(question_prefixes)
        if question_prefixes
        else 0
    )


def build_quoted_fact(text: str, span: Span, value: object, *, is_judged: bool) -> KnownFact:
    """Return a fact with this `value` that quotes `span` of `text`.

    It is "judged" if `is_judged`, else "copied".
    """
    source = "judged" if is_judged else "copied"
    return KnownFact.model_validate(
        {"value": value, "quote": text[slice(*span)], "source": source, "span": span}
    )


def _extract_word_prefixes(text: str) -> set[str]:
    return {
        word[:_PREFIX_LENGTH] for word in re.findall(rf"[^\W\d_]{{{_MIN_WORD_LENGTH},}}", text.casefold())
    }


def straighten_quotes(text: str) -> str:
    """Replace the curly quotes in `text` with ASCII quotes."""
    return text.translate(str.maketrans("‘’“”", "''\"\""))
