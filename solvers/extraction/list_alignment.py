"""Aligns a list that a model copied with the text, and checks that the list is complete.

Each item must have its own mentions, in order, and no unclaimed mention may look like a further item.
"""

import re
from fractions import Fraction
from itertools import pairwise
from typing import Any

from solvers.extraction.facts import Fact, Span
from solvers.extraction.mentions import Mention
from solvers.extraction.passages import LIST_MARKER, expand_to_clause, expand_to_passages, split_passages
from solvers.extraction.source_text import SourceText, infer_units, is_unrequested_unit_price

type ItemMentions = dict[str, Mention]
"""The mention of each copied field of one list item, by field name."""

_REPETITION_WORD = re.compile(r"(?i)\b(?:twice|thrice|both|same|identical|ditto)\b")
_TOTAL_WORD = re.compile(r"(?i)total|\bsum\b|altogether|\bin all\b")
_SEPARATOR = re.compile(r"[,;]\s*(?:and\b|&)?|\band\b|&")


def get_copied_fields(fact: Fact) -> list[Fact]:
    """Return the fields of an item of `fact` that are copied from the text.

    A scalar item is its own only field.
    """
    return [field for field in fact.item.fields or [fact.item] if field.extraction_method == "copied"]


def align_items(source: SourceText, fact: Fact, copied_value: Any) -> list[ItemMentions] | None:
    """Find the unclaimed mentions in `source` for each item of `copied_value`, the model's value for `fact`.

    Each item must start after the previous one ends, so an item that the model duplicated cannot be aligned.

    Returns:
        The mentions of each item, or None if the list is empty or any item cannot be aligned.
    """
    rows = copied_value if fact.is_list else [copied_value]
    if not rows or not isinstance(rows, list):
        return None
    items: list[ItemMentions] = []
    for row in rows:
        cells = row if fact.item.fields else {fact.name: row}
        min_offset = max(mention.end for mention in items[-1].values()) if items else 0
        item: ItemMentions = {}
        for field in get_copied_fields(fact):
            if (cell := cells.get(field.name) if isinstance(cells, dict) else None) is None:
                continue
            candidates = [
                mention
                for mention in source.find_mentions(field, cell)
                if mention.start >= min_offset and mention not in item.values()
            ]
            if not (candidates := list(filter(source.is_unclaimed, candidates))):
                return None
            item[field.name] = candidates[0]
        if not item:
            return None
        items.append(item)
    return items


def get_items_span(source: SourceText, *items: ItemMentions) -> Span:
    """Return the span of the passages of `source` that contain all the mentions of `items`."""
    mentions = [mention for item in items for mention in item.values()]
    return expand_to_passages(
        source.text, min(mention.start for mention in mentions), max(mention.end for mention in mentions)
    )


def is_list_complete(source: SourceText, fact: Fact, items: list[ItemMentions]) -> bool:
    """Return whether `items` are all the items of `fact` in `source`, with each standing for exactly one.

    Call it after every fact has claimed its mentions, because an unclaimed one may be a skipped item.
    """
    spans = [get_items_span(source, item) for item in items]
    for field in get_copied_fields(fact):
        units = {item[field.name].units for item in items if field.name in item}
        # In "20 and 30 kg", the 20 cannot be assumed to be in the fact's unit.
        if len(units) > 1 and (() in units or not infer_units(field)):
            return False
        mentions = [item[field.name] for item in items if field.name in item]
        unit_families = {
            unit.family for mention_units in units for unit in mention_units or infer_units(field)
        }
        for unclaimed in filter(
            source.is_unclaimed,
            source.quantities if field.type == "number" else source.find_candidates(field),
        ):
            is_similar = (
                any(unit.family in unit_families for unit in unclaimed.units)
                if unclaimed.units
                else units == {()}
            )
            if is_similar and not (
                _is_count(source, unclaimed, items) or _is_total(source, unclaimed, mentions)
            ):
                return False
        if mentions and _is_total(source, mentions[-1], mentions[:-1]):
            return False
        if field.is_free_text and not fact.item.fields and _has_skipped_name(source.text, mentions):
            return False
    if _has_multiplied_item(source, fact, items, spans):
        return False
    # An unclaimed bare number may multiply an item, as in "two bags of 20 kg".
    enclosed_quantities = (
        mention for mention in source.quantities if any(start <= mention.start < end for start, end in spans)
    )
    if any(
        source.is_unclaimed(mention) and not mention.units and not _is_count(source, mention, items)
        for mention in enclosed_quantities
    ):
        return False
    marker_offsets = [marker.end() for marker in LIST_MARKER.finditer(source.text)]
    has_item = [any(start <= offset < end for start, end in spans) for offset in marker_offsets]
    return all(has_item) or not any(has_item) or _are_separate_lists(source.text, marker_offsets, has_item)


def _is_count(source: SourceText, mention: Mention, items: list[ItemMentions]) -> bool:
    """Return whether `mention` is the length of the list, a 1, or a label.

    In "2 bags of 20 kg and one of 7 kg", the 2 is none of these: it multiplies the first item.
    """
    starts = [min(mention.start for mention in item.values()) for item in items]
    if mention.units or mention.start > starts[-1]:
        return False
    if mention.value == 1 or mention in _find_item_labels(source, starts):
        return True
    if mention.value != len(items) or mention.start > starts[0]:
        return False
    text_before_items = source.text[mention.end : starts[0]]
    if re.search(r"[.,;:!?(\n—]| [-–] ", text_before_items):
        return True
    # In "two bags of 20 kg and 7 kg", only separators are between the items, so the count covers all.
    ends = [max(mention.end for mention in item.values()) for item in items]
    gaps = [source.text[end:start].strip() for end, start in zip(ends, starts[1:], strict=False)]
    return text_before_items.strip() not in ("", "x", "×", "*") and all(map(_SEPARATOR.fullmatch, gaps))


def _find_item_labels(source: SourceText, starts: list[int]) -> list[Mention]:
    """Return the numbers of "Box 1: ..., box 2: ...", if each item has one between the same two words."""
    text, labels, contexts = source.text, [], set()
    for number, (previous_start, start) in enumerate(pairwise([0, *starts]), 1):
        if not (
            candidates := [
                mention
                for mention in source.quantities
                if previous_start <= mention.start < start and mention.value == number
            ]
        ):
            return []
        labels.append(label := candidates[-1])
        preceding_words = (
            text[expand_to_clause(text, label.start, label.end)[0] : label.start].lower().split()
        )
        contexts.add((*preceding_words, *text[label.end :].split(maxsplit=1)[:1]))
    return labels if [len(context) for context in contexts] == [2] else []


def _is_total(source: SourceText, mention: Mention, others: list[Mention]) -> bool:
    values = [other.value for other in others]
    return (
        len(values) > 1
        and all(isinstance(value, Fraction) for value in values)
        and mention.value == sum(values)
        and bool(
            _TOTAL_WORD.search(source.text, *expand_to_passages(source.text, mention.start, mention.end))
        )
    )


def _has_multiplied_item(
    source: SourceText, fact: Fact, items: list[ItemMentions], spans: list[Span]
) -> bool:
    """Return whether an item without a count field stands for several: "two taxis at $12 each"."""
    if all(
        any(isinstance(mention.value, Fraction) and not mention.units for mention in item.values())
        for item in items
    ):
        return False
    next_passage = [span for span in split_passages(source.text) if span[0] >= spans[-1][1]][:1]
    has_repetition = any(_REPETITION_WORD.search(source.text, *span) for span in spans + next_passage)
    mentions = [
        (item[field.name], field) for item in items for field in get_copied_fields(fact) if field.name in item
    ]
    return has_repetition or any(
        mention.per_item_word == "each" or is_unrequested_unit_price(mention, field)
        for mention, field in mentions
    )


def _has_skipped_name(text: str, mentions: list[Mention]) -> bool:
    """Return whether a series such as "Ann, Bob and Cy" has a member before, between or after `mentions`."""
    gaps = [text[mention.end : next_mention.start] for mention, next_mention in pairwise(mentions)]
    if re.search(r"\w(?:,| and) $", text[: mentions[0].start]):
        return True
    if any(len(_SEPARATOR.findall(gap)) > 1 for gap in gaps):
        return True
    is_closed = gaps and re.search(r"\band\b|&", gaps[-1])
    return not is_closed and bool(re.match(rf" ?(?:{_SEPARATOR.pattern}) *\w", text[mentions[-1].end :]))


def _are_separate_lists(text: str, marker_offsets: list[int], has_item: list[bool]) -> bool:
    """Return whether prose separates the bulleted lines that have an item from those that do not."""
    for index in range(1, len(marker_offsets)):
        lines_between = text[marker_offsets[index - 1] : marker_offsets[index]].split("\n")[1:-1]
        if has_item[index - 1] != has_item[index] and not any(line.strip() for line in lines_between):
            return False
    return True
