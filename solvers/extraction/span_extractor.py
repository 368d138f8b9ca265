"""Extracts numbers, dates, names and lists of them, by aligning a model's reply with spans of the text.

The model only indicates which value is meant. Code finds that value in the text, converts its unit and quotes
it. An ambiguous or hedged match needs a second, independent reply to confirm it.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from solvers.extraction import list_alignment, prompts
from solvers.extraction.classifier import classify_fact
from solvers.extraction.facts import Fact, KnownFact, find_value_error
from solvers.extraction.mentions import Mention
from solvers.extraction.passages import (
    build_quoted_fact,
    compute_word_overlap,
    expand_to_passages,
    is_hedged,
    split_passages,
)
from solvers.extraction.source_text import SourceText, convert_mention, infer_units, is_unrequested_unit_price
from solvers.formalization.model_call import TextGenerator


async def extract_facts(llm: TextGenerator, text: str, facts: Sequence[Fact]) -> dict[str, KnownFact]:
    """Extract `facts` from `text` with `llm`.

    Returns:
        The facts that were verified against `text` and their schemas, by name. All others are omitted.
    """
    source = SourceText(text)
    if not (facts := list(filter(source.may_contain, facts))):
        return {}
    scalar_facts = [fact for fact in facts if not (fact.is_list or fact.fields)]
    reply = await prompts.request_fields(llm, text, facts, 0) or await prompts.request_fields(
        llm, text, facts, 1
    )
    scalar_mentions = {
        fact.name: located
        for fact in scalar_facts
        if (located := _locate_scalar(source, fact, reply.get(fact.name)))
    }
    source.claimed_mentions += scalar_mentions.values()
    compound_facts = [fact for fact in facts if fact not in scalar_facts and reply.get(fact.name)]
    list_items = _locate_lists(source, compound_facts, reply)
    for fact in compound_facts:
        if fact.is_list and fact.name not in list_items:
            rows = await _extract_list_by_passage(llm, source, fact, reply[fact.name])
            list_items |= _locate_lists(source, [fact], {fact.name: rows})
    extracted_facts = {}
    for fact in facts:
        known_fact = None
        if fact.name in scalar_mentions:
            known_fact = await _confirm_scalar(llm, source, fact, scalar_mentions[fact.name])
        elif fact.name in list_items:
            known_fact = await _confirm_list(llm, source, fact, list_items[fact.name])
        if known_fact and not find_value_error(fact, known_fact.value):
            extracted_facts[fact.name] = known_fact
    # One mention can be the value of only one fact. If several facts claim it, discard all of them.
    used_spans = [
        (scalar_mentions[name].start, scalar_mentions[name].end)
        for name in extracted_facts
        if name in scalar_mentions
    ]
    for fact in scalar_facts:
        mention = scalar_mentions.get(fact.name)
        if mention and used_spans.count((mention.start, mention.end)) > len(
            source.find_mentions(fact, reply[fact.name])
        ):
            extracted_facts.pop(fact.name, None)
    return extracted_facts


def _locate_scalar(source: SourceText, fact: Fact, copied_value: Any) -> Mention | None:
    """Choose the mention of `copied_value`, preferring a unit and then overlap with the question."""
    mentions = source.find_mentions(fact, copied_value)
    mentions = [mention for mention in mentions if mention.units and infer_units(fact)] or mentions
    if len({str(convert_mention(fact, mention)).casefold() for mention in mentions}) != 1:
        return None
    return max(mentions, key=lambda mention: _score_relevance(source, fact, mention))


def _score_relevance(source: SourceText, fact: Fact, mention: Mention) -> float:
    passage = source.text[slice(*expand_to_passages(source.text, mention.start, mention.end))]
    return compute_word_overlap(f"{fact.name} {fact.question}", passage)


def _locate_lists(
    source: SourceText, facts: Sequence[Fact], reply: dict[str, Any]
) -> dict[str, list[list_alignment.ItemMentions]]:
    """Align each list or object in `reply` with the text.

    Claim the mentions of complete ones, and return those.
    """
    previously_claimed, aligned_items = list(source.claimed_mentions), {}
    for fact in facts:
        if items := list_alignment.align_items(source, fact, reply.get(fact.name)):
            aligned_items[fact.name] = items
            source.claimed_mentions += [mention for item in items for mention in item.values()]
    complete_names = [
        fact.name
        for fact in facts
        if fact.name in aligned_items
        and (not fact.is_list or list_alignment.is_list_complete(source, fact, aligned_items[fact.name]))
    ]
    source.claimed_mentions = previously_claimed + [
        mention for name in complete_names for item in aligned_items[name] for mention in item.values()
    ]
    return {name: aligned_items[name] for name in complete_names}


async def _extract_list_by_passage(
    llm: TextGenerator, source: SourceText, fact: Fact, copied_value: Any
) -> list[Any]:
    """Extract a list one passage at a time, because a small model skips items in a long text."""
    unclaimed_offsets = [
        mention.start
        for field in list_alignment.get_copied_fields(fact)
        for mention in source.find_candidates(field)
        if source.is_unclaimed(mention)
    ]
    rows: list[Any] = []
    for start, end in [
        (passage_start, passage_end)
        for passage_start, passage_end in split_passages(source.text)
        if any(passage_start <= offset < passage_end for offset in unclaimed_offsets)
    ]:
        passage = SourceText(source.text[start:end])
        candidates = ([row] for row in (copied_value if isinstance(copied_value, list) else ()))
        passage_rows = next(
            (
                candidate
                for candidate in candidates
                if _locate_lists(SourceText(passage.text), [fact], {fact.name: candidate})
            ),
            None,
        )
        passage_rows = passage_rows or (await prompts.request_fields(llm, passage.text, [fact], 0)).get(
            fact.name
        )
        rows += (
            passage_rows if passage_rows and list_alignment.align_items(passage, fact, passage_rows) else []
        )
    return rows


async def _confirm_scalar(
    llm: TextGenerator, source: SourceText, fact: Fact, mention: Mention
) -> KnownFact | None:
    text, span = source.text, (mention.start, mention.end)
    if is_unrequested_unit_price(mention, fact):
        return None
    known_fact = build_quoted_fact(
        text, expand_to_passages(text, *span), convert_mention(fact, mention), is_judged=False
    )
    has_hedge = is_hedged(text, *span)
    if has_hedge or not _is_unambiguous(source, fact, mention):
        confirmed_mentions = source.find_mentions(
            fact, await prompts.request_answer(llm, text, fact.question)
        )
        if mention not in confirmed_mentions:
            return None
    if has_hedge and not await prompts.is_certain(
        llm, known_fact.quote or "", fact.question, text[slice(*span)]
    ):
        return None
    return known_fact


def _is_unambiguous(source: SourceText, fact: Fact, mention: Mention) -> bool:
    """Return whether `mention` was the only plausible candidate. Otherwise a second reply must confirm it."""
    competing_mentions = (other for other in source.find_candidates(fact) if source.is_unclaimed(other))
    mention_text = source.text[mention.start : mention.end]
    return (
        not fact.is_free_text
        and source.claimed_mentions.count(mention) == 1
        and bool(mention.units) == bool(infer_units(fact))
        and (not fact.options or not mention_text.islower())
        and all(
            other.value == mention.value or (mention.units and not other.units)
            for other in competing_mentions
        )
        and _score_relevance(source, fact, mention) > 0
    )


async def _confirm_list(
    llm: TextGenerator, source: SourceText, fact: Fact, items: list[list_alignment.ItemMentions]
) -> KnownFact | None:
    """Build the fact for a list or an object, and classify the judged fields of each item."""
    spans = [list_alignment.get_items_span(source, item) for item in items]
    rows = [
        {
            copied_field.name: convert_mention(copied_field, item[copied_field.name])
            for copied_field in list_alignment.get_copied_fields(fact)
            if copied_field.name in item
        }
        for item in items
    ]
    if judged_fields := [field for field in fact.item.fields if field.extraction_method == "judged"]:
        # If two items share a sentence, the classifier cannot tell which one it is asked about.
        if any(span[1] > next_span[0] for span, next_span in pairwise(spans)):
            return None
        for row, span in zip(rows, spans, strict=True):
            for field in judged_fields:
                if known_fact := await classify_fact(llm, source.text[slice(*span)], field):
                    row[field.name] = known_fact.value
    values = rows if fact.item.fields else [row[fact.name] for row in rows]
    if all(copied_field.is_free_text for copied_field in list_alignment.get_copied_fields(fact)):
        # Code cannot detect a skipped free-text item, so a second reply must give the same list.
        second_reply = (await prompts.request_fields(llm, source.text, [fact], 2)).get(fact.name)
        if list_alignment.align_items(SourceText(source.text), fact, second_reply) != items:
            return None
    value = values if fact.is_list else values[0]
    return build_quoted_fact(
        source.text, list_alignment.get_items_span(source, *items), value, is_judged=bool(judged_fields)
    )
