"""The facts of one symbolic decision: each is given by the payload, read by a model, or unknown."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from neuron_core.schema.schema_view import SchemaView
from neuron_core.serialization.dates import DateKind
from solvers.extraction.facts import Fact, find_value_error
from solvers.rulebooks.smt_encoder import RulebookEncoder, is_string_enum
from solvers.smt.dates import encode_date_function, encode_has_kind
from solvers.smt.schema_encoder import encode_schema
from solvers.smt.terms import (
    FALSE,
    TRUE,
    Formula,
    Term,
    all_of,
    any_of,
    equal_terms,
    implies,
    negate,
)
from solvers.smt.values import SymbolicValue, choose_first, encode_constant
from synapse_workers.check.encoding.payloads import ValidatedValue

_LARGE_NUMBER = 10**9
# The ASCII characters that Unicode normalization can produce from other characters.
_NORMALIZATION_TARGETS = frozenset("K;`")


class SymbolicReading(NamedTuple):
    """What a model replies if it is asked for a fact.

    Attributes:
        is_found: It finds the fact in the text.
        value: The value that it finds.
        is_valid: `value` matches the fact's declaration.
    """

    is_found: Term
    value: SymbolicValue
    is_valid: Term


class SymbolicFact:
    """One fact of one decision.

    Args:
        encoder: The encoder of the decision's rulebook.
        name: The fact's name.
        supplied: The payload's field for the fact.
        reading: The model's reading, or None if no model can supply the fact.
        is_linked: If false, `value` does not depend on `supplied`.

    Attributes:
        value: The fact's value. If the fact is unknown, it is any valid one.
        is_given: The payload supplies a valid value.
        is_invalid: The payload supplies a value that violates the fact's declaration.
        is_read: A model supplies the value.
        is_known: It is given or read.
        may_be_unknown: Whether the payload can omit the fact.
        constraint: What is true of the fact's variables in every run.
    """

    def __init__(
        self,
        encoder: RulebookEncoder,
        name: str,
        supplied: SymbolicValue,
        reading: SymbolicReading | None,
        is_linked: Term,
    ) -> None:
        formula, fact = encoder.formula, encoder.rules.facts[name]
        self.declaration, self.supplied, self.reading, self._formula = fact, supplied, reading, formula
        fact_value = _remove_time(formula, supplied) if fact.is_date else supplied
        is_valid = formula.intern_term(encode_schema(formula, fact_value, fact.schema))
        is_supplied = all_of(supplied["present"], negate(supplied["null"]))
        is_rewritten = _encode_rewritten(formula, fact, is_supplied, is_valid)
        self.is_given = formula.intern_term(any_of(all_of(supplied["present"], is_valid), is_rewritten))
        self.is_invalid = all_of(is_supplied, negate(self.is_given))
        is_copied = all_of(is_linked, self.is_given, negate(is_rewritten))

        self.value, self.constraint = encoder.get_variable(name, is_copy=False)
        self.is_read = FALSE
        if is_string_enum(fact):
            # A table lookup is much faster with a choice among literals than with the payload's string.
            self.constraint = implies(is_copied, equal_terms(self.value["text"], fact_value["text"]))
        else:
            validated = ValidatedValue(fact_value, SchemaView.from_schema(fact.schema))
            self.value = choose_first(formula, [(is_copied, validated)], self.value)
        if reading:
            # The model is asked only while the fact can change the decision.
            is_asked = formula.declare_variable()
            formula.realism_constraints.append(is_asked)
            self.is_read = formula.intern_term(all_of(negate(self.is_given), is_asked, reading.is_found))
            self.value = choose_first(formula, [(self.is_read, reading.value)], self.value)
            self.constraint = all_of(self.constraint, reading.is_valid)
        self.is_known = formula.intern_term(any_of(self.is_given, self.is_read))
        self.may_be_unknown = is_supplied != TRUE

    def get_extreme_value(self, *, is_high: bool) -> SymbolicValue:
        """Return `value` if the fact is known, and otherwise a valid constant at one end of its range."""
        for constant in _iter_extreme_constants(self.declaration, is_high=is_high):
            if self.may_be_unknown and not find_value_error(self.declaration, constant):
                return choose_first(self._formula, [(self.is_known, self.value)], encode_constant(constant))
        return self.value


def _iter_extreme_constants(fact: Fact, *, is_high: bool) -> Iterator[Any]:
    if fact.options:
        yield fact.options[-1 if is_high else 0]
    elif fact.type == "number":
        yield fact.schema.get("maximum", _LARGE_NUMBER) if is_high else fact.schema.get("minimum", 0)
    elif fact.is_date:
        yield "2999-01-01" if is_high else "1900-01-01"
    yield from (is_high, "", [])


def _remove_time(formula: Formula, value: SymbolicValue) -> SymbolicValue:
    """Return `value` without its time of day if it is a date, as `validate_facts` does."""
    has_time = encode_has_kind(formula, value, DateKind.LOCAL_TIME, DateKind.INSTANT)
    return choose_first(formula, [(has_time, encode_date_function(formula, "date", [value])[1])], value)


def _encode_rewritten(formula: Formula, fact: Fact, is_supplied: Term, is_valid: Term) -> Term:
    """Return the term for: `validate_facts` changes the supplied value, in a way that is not encoded."""
    parts = list(_iter_parts(fact))
    options = (option for part in parts for option in part.options if isinstance(option, str))
    if any(part.is_date for part in parts[1:]):
        is_possible = is_supplied
    elif any(map(_has_other_unicode_form, options)):
        is_possible = all_of(is_supplied, negate(is_valid))
    else:
        return FALSE
    is_rewritten = all_of(is_possible, formula.declare_variable())
    formula.realism_constraints.append(negate(is_rewritten))
    return is_rewritten


def _has_other_unicode_form(text: str) -> bool:
    return not text.isascii() or not _NORMALIZATION_TARGETS.isdisjoint(text)


def _iter_parts(fact: Fact) -> Iterator[Fact]:
    yield fact
    for part in [fact.item] if fact.is_list else fact.fields:
        yield from _iter_parts(part)
