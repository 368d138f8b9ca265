"""Finds the mentions in a text that can be the value of a fact, and converts them to the fact's unit."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from functools import cache, cached_property, partial
from typing import Any

from neuron_core.conditions.interpreter import get_json_type, to_rational
from solvers.extraction import mentions
from solvers.extraction.facts import Fact
from solvers.extraction.mentions import Mention
from solvers.extraction.passages import expand_to_clause, find_phrase
from solvers.extraction.quantities import find_quantities
from solvers.extraction.typography import find_in_normalized_text
from solvers.extraction.units import (
    CURRENCY_SYMBOLS,
    DAY,
    Unit,
    find_periods,
    get_conversion_factor,
    lookup_units,
)
from solvers.parsing.tokenizer import extract_stems, stem_word

_UNIT_WORD = re.compile(
    rf"\bin\b(?! +\w)|(?<![^\W\d_])(?!in\b)[^\W\d_]{{2,}}|(?<![^\d\s(])[mglh]\b|[{CURRENCY_SYMBOLS}]"
)
# Detect that a match is only part of a longer identifier, as A-123 is of A-123-4.
_CONTINUES_AFTER, _CONTINUES_BEFORE = re.compile(r"[-/.@]\w"), re.compile(r"\w[-/.@]$")
_PER_ITEM_STEMS = extract_stems("each per unit rate")


class SourceText:
    """A text, with an index of its quantities and dates.

    Attributes:
        text: The original text.
        quantities: Every quantity in it.
        claimed_mentions: The mentions that facts have used so far. Callers append to it.
    """

    def __init__(self, text: str) -> None:
        self.text, self.quantities, self._dates = (
            text,
            find_in_normalized_text(text, find_quantities),
            find_in_normalized_text(text, mentions.find_dates),
        )
        self.claimed_mentions: list[Mention] = []
        self._get_amounts = cache(self._find_amounts)

    def find_candidates(self, fact: Fact) -> list[Mention]:
        """Return the mentions that have the type of `fact`.

        A free-text fact has none, since any span could match.
        """
        if fact.type == "number":
            return self._get_amounts(infer_units(fact))
        return (
            self._dates
            if fact.is_date
            else find_in_normalized_text(self.text, partial(mentions.find_options, options=fact.options))
        )

    def _find_amounts(self, expected_units: tuple[Unit, ...]) -> list[Mention]:
        convertible = [
            mention
            for mention in self.quantities
            if not (expected_units and mention.units) or get_conversion_factor(mention.units, expected_units)
        ]
        return [
            mention
            if mention.units or self._can_assume_unit(expected_units, mention)
            else replace(mention, value=None)
            for mention in convertible
        ]

    @cached_property
    def _unit_words(self) -> list[Mention]:
        words = (
            Mention(*word.span(), None, lookup_units(word[0])) for word in _UNIT_WORD.finditer(self.text)
        )
        return [word for word in words if word.units]

    def _can_assume_unit(self, expected_units: tuple[Unit, ...], bare_number: Mention) -> bool:
        """Return whether a number without a unit can be in `expected_units`.

        A heading may have named another unit.
        """
        families = {unit.family for unit in expected_units}
        related_words = [
            word for word in self._unit_words if any(unit.family in families for unit in word.units)
        ]
        start, end = expand_to_clause(self.text, bare_number.start, bare_number.end)
        # Time units are common words in prose, so only those in the same clause count.
        if "time" in families and re.search(r"[^\W\d]", self.text[start : bare_number.start]):
            related_words = [word for word in related_words if start <= word.start < end]
        if all(get_conversion_factor(word.units, expected_units) == 1 for word in related_words):
            return True
        clause_words = (
            word
            for word in related_words
            if get_conversion_factor(word.units, expected_units) == 1 and start <= word.start < end
        )
        return any(
            not any(mention.start <= word.start < mention.end for mention in self.quantities)
            for word in clause_words
        )

    def may_contain(self, fact: Fact) -> bool:
        """Return whether the text has any candidate for `fact`, so that it is worth asking a model."""
        if fact.is_list or fact.fields:
            copied_fields = [
                field for field in fact.item.fields or [fact.item] if field.extraction_method == "copied"
            ]
            return any(map(self.may_contain, copied_fields))
        return fact.is_free_text or any(
            convert_mention(fact, mention) is not None for mention in self.find_candidates(fact)
        )

    def find_mentions(self, fact: Fact, copied_value: Any) -> list[Mention]:
        """Return the mentions that match `copied_value`, the value that a model gave for `fact`."""
        if get_json_type(copied_value) not in ("string", "number"):
            return []
        if fact.is_free_text:
            return [
                Mention(start, end, self.text[start:end])
                for start, end in find_phrase(self.text, str(copied_value))
                if not (
                    _CONTINUES_AFTER.match(self.text, end) or _CONTINUES_BEFORE.match(self.text[:start][-2:])
                )
            ]
        intended_values = set(_parse_copied_value(fact, copied_value))
        return [
            mention
            for mention in self.find_candidates(fact)
            if not intended_values.isdisjoint(_generate_value_forms(fact, mention))
        ]

    def is_unclaimed(self, mention: Mention) -> bool:
        """Return whether `mention` overlaps none of `claimed_mentions`."""
        return not any(
            mention.start < other.end and other.start < mention.end for other in self.claimed_mentions
        )


def infer_units(fact: Fact) -> tuple[Unit, ...]:
    """Return the `unit` of `fact`, or else the unit in its name or question ("How many days")."""
    if declared_unit := fact.schema.get("x-unit"):
        return lookup_units(declared_unit) or (Unit(stem_word(declared_unit), Fraction(1)),)
    *words, last_word = fact.name.lower().partition("_per_")[0].split("_")
    unit_words = [word for word in (*words, last_word) if word.endswith("s")]
    is_symbol = len(last_word) <= 3 if words else len(last_word) == 2
    unit_words += [last_word] if is_symbol and last_word not in ("in", "min", "day") else []
    for groups in re.findall(r"\b[Hh]ow many (\w+)(?: (\w+s)\b)?|\bin (\w+s)\b", fact.question):
        unit_words += groups
    unit_words += ["years"] if last_word == "age" or "how old" in fact.question.lower() else []
    return next(filter(None, map(lookup_units, unit_words)), ())


def convert_mention(fact: Fact, mention: Mention) -> Any:
    """Return `mention` as JSON data in the unit of `fact`, or None if it cannot be that fact."""
    if not isinstance(mention.value, Fraction):
        return mention.value
    question_text, expected_units = (
        f"{fact.name.replace('_', ' ')} {fact.question}".lower(),
        infer_units(fact),
    )
    if not (
        _has_matching_period(question_text, mention)
        and _has_matching_dimension(question_text, expected_units, mention)
    ):
        return None
    amount = mention.value * (get_conversion_factor(mention.units, expected_units) or 1)
    return int(amount) if amount.denominator == 1 else float(amount)


def is_unrequested_unit_price(mention: Mention, fact: Fact) -> bool:
    """Return whether `mention` is an amount per item, although `fact` does not ask for an amount per item."""
    question_stems = extract_stems(f"{fact.name} {fact.question}")
    return bool(mention.per_item_word) and question_stems.isdisjoint(
        {*_PER_ITEM_STEMS, stem_word(mention.per_item_word)}
    )


def _has_matching_period(question_text: str, mention: Mention) -> bool:
    """Return whether the periods agree: "40 hours a week" answers only a question about a week."""
    question_periods = set(
        find_periods(" ".join(re.findall(r"\b(?:per|an?|each|every) \w+|[\w-]+ly\b|\bannual", question_text)))
    )
    if mention.rate_units:
        question_units = question_periods or {
            unit for word in re.findall(r"\w+", question_text) for unit in lookup_units(word)
        }
        return not question_units.isdisjoint(mention.rate_units)
    return not (
        question_periods and mention.clause_periods and question_periods.isdisjoint(mention.clause_periods)
    )


def _has_matching_dimension(question_text: str, expected_units: tuple[Unit, ...], mention: Mention) -> bool:
    """Return whether `mention` measures what `question_text` asks for."""
    if not expected_units:
        return not (mention.units and "how many" in question_text)
    if not mention.units:
        return not mention.noun or stem_word(mention.noun) == expected_units[0].dimension
    # Do not convert working time: a working day is not 24 hours, and a working week is not 7 days.
    lengths_in_days = {get_conversion_factor(units, DAY) or 0 for units in (expected_units, mention.units)}
    if (
        len(lengths_in_days) > 1
        and max(lengths_in_days) >= 1
        and not extract_stems(question_text).isdisjoint(extract_stems("work business"))
    ):
        return False
    implied_words = "old" * ("age" in extract_stems(question_text)) + " us" * (
        expected_units[0].dimension == "USD"
    )
    return not mention.noun or stem_word(mention.noun) in extract_stems(f"{question_text} {implied_words}")


def _parse_copied_value(fact: Fact, copied_value: Any) -> Iterator[Any]:
    if fact.type == "number" and not isinstance(copied_value, str):
        yield from [to_rational(copied_value)] if math.isfinite(copied_value) else []
    elif (
        len(candidates := SourceText(str(copied_value)).find_candidates(fact)) == 1
        and candidates[0].value is not None
    ):
        yield candidates[0].value


def _generate_value_forms(fact: Fact, mention: Mention) -> Iterator[Any]:
    """Yield the value of `mention` as written and as converted, since a model may give either."""
    if (value := convert_mention(fact, mention)) is not None:
        yield mention.value
        if fact.type == "number":
            yield to_rational(value)
            # For "2 years and 3 months", a model often copies only the 2.
            yield from [int(mention.value)] if mention.is_compound else []
