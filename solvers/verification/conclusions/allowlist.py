"""The allowlist of words that may accompany the values in a conclusion.

Filler words, words of the problem and a short unit are allowed. Any other word could change what the value
means, so it makes the conclusion unreadable.
"""

import re
from collections.abc import Sequence

from solvers.parsing.tokenizer import extract_stems, stem_word
from solvers.parsing.values import APPROXIMATION_WORDS, TextItem

FILLER_STEMS = extract_stems(
    "the a an is are was were be been will would must should can do does did has have had get need it its he "
    "she they we you i his her their there that this of for at in on to by with from per each and then so "
    "both all total left exactly only answer final result value solution root number option choice statement "
    "respectively equal exist"
) | {*map(stem_word, APPROXIMATION_WORDS), "'s", *"=:,;.()[]{}/^°-\n"}
NEGATIONS = {"not", "no", "never", "nor", "neither", "without", "except"}
CONDITIONAL_WORDS = {"if", "unless", "maybe", "perhaps", "probably"}
# These words modify a value, so they are rejected even as a unit or as a word of the problem.
_FORBIDDEN_AFTER_VALUE = {
    *NEGATIONS,
    *CONDITIONAL_WORDS,
    "or",
    "but",
    "least",
    "most",
    "below",
    "plus",
    "squared",
    "cubed",
    "k",
}
_FORBIDDEN_BEFORE_VALUE = {
    *_FORBIDDEN_AFTER_VALUE,
    "than",
    "over",
    "under",
    "above",
    "between",
    "up",
    "half",
    "twice",
    "double",
    "square",
}
_MAX_UNIT_TOKENS = 4
RETRACTION = re.compile(r"(?i)\b(or|but|if|actually|wrong)\b")
IMPOSSIBLE = re.compile(
    r"(?i)\b(impossible|not possible|(can ?not|can't) be (done|met|satisfied)|does not exist|^none$"
    r"|no (such \w+|((real|integer|whole|number|valid|possible|feasible)[ -])*(solution|root|way)s?))\b"
)
UNDETERMINED = re.compile(r"(?i)\bundetermined\b|\b(be|to) determined?\b|\binformation\b")


class UnreadableConclusionError(Exception):
    """A conclusion cannot be parsed into typed values without guessing."""


def validate_words(items: Sequence[TextItem], allowed_stems: set[str] | None) -> None:
    """Check that each word among `items` is allowed at its position.

    Args:
        items: The values and words of a conclusion.
        allowed_stems: The stems that are allowed in addition to `FILLER_STEMS`. None disables the check.

    Raises:
        UnreadableConclusionError: If a word is not allowed.
    """
    unit_tokens_left = 0
    last_value_index = max(
        (index for index, item in enumerate(items) if item.value is not None), default=len(items)
    )
    for index, item in enumerate(items if allowed_stems is not None else ()):
        word = item.text.lower()
        if item.value is not None:
            unit_tokens_left = _MAX_UNIT_TOKENS
            continue
        is_filler = word.isalpha() and len(word) > 1 and word != "per" and stem_word(word) in FILLER_STEMS
        is_unit = unit_tokens_left > 0 and (word.isalnum() or word in "°/^-") and not is_filler
        unit_tokens_left = unit_tokens_left - 1 if is_unit else 0
        is_allowed = stem_word(word) in FILLER_STEMS or (word.isalpha() and len(word) == 1)
        is_allowed = is_allowed or set() < extract_stems(word) <= FILLER_STEMS.union(allowed_stems or ())
        # Allow an introductory word that is followed by a comma, such as "Therefore,".
        is_allowed = is_allowed or (
            index == 0 and item.text.istitle() and [next_item.text for next_item in items[1:2]] == [","]
        )
        if word in (
            _FORBIDDEN_AFTER_VALUE if index > last_value_index or is_unit else _FORBIDDEN_BEFORE_VALUE
        ) or not (is_unit or is_allowed):
            raise UnreadableConclusionError
