"""Extracts a boolean or categorical fact by agreement between independent prompts.

Code cannot verify such a value against the text, as it can a number.
"""

from solvers.extraction import prompts
from solvers.extraction.facts import Fact, KnownFact
from solvers.extraction.passages import (
    build_quoted_fact,
    compute_word_overlap,
    expand_to_passages,
    find_phrase,
)
from solvers.formalization.model_call import TextGenerator

# A quote that has more than this fraction of the question's words addresses it explicitly.
_EXPLICIT_OVERLAP_THRESHOLD = 0.5


async def classify_fact(llm: TextGenerator, text: str, fact: Fact) -> KnownFact | None:
    """Ask `llm` for the value of `fact` in `text`, and stop at the first disagreement.

    Two prompts must give the same answer, and the second must quote `text`. Unless that quote is explicit, a
    third prompt must find the answer certain from it.

    Returns:
        The fact with its quote, or None if it was not confirmed.
    """
    values_by_label = (
        {"yes": True, "no": False}
        if fact.type == "boolean"
        else {str(option): option for option in fact.options}
    )
    options = list(values_by_label)
    first_answer = await prompts.request_answer(llm, text, fact.question, options)
    if first_answer not in values_by_label:
        return None
    quote, second_answer = await prompts.request_quoted_answer(llm, text, fact.question, options)
    if second_answer != first_answer or not (quote_spans := find_phrase(text, quote.strip().rstrip("."))):
        return None
    # Quote the whole sentence, since a fragment may omit a negation.
    known_fact = build_quoted_fact(
        text, expand_to_passages(text, *quote_spans[0]), values_by_label[first_answer], is_judged=True
    )
    # The prompts agree on a wrong answer mostly when the text is related but does not decide the question.
    sentence = known_fact.quote or ""
    is_statement = fact.type == "boolean" and not sentence.endswith("?")
    is_explicit = is_statement and compute_word_overlap(fact.question, sentence) > _EXPLICIT_OVERLAP_THRESHOLD
    return (
        known_fact
        if is_explicit or await prompts.is_certain(llm, sentence, fact.question, first_answer)
        else None
    )
