"""Symbolic JSON values, each represented by a set of SMT terms.

A value is indexed by attribute: `value["number"]` is the term for its being a number, and `value["amount"]`
is that number. Attributes and fields are created on first use, and execution paths that merge share one
value.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from fractions import Fraction
from functools import cached_property, reduce
from itertools import batched
from math import lcm
from operator import or_
from typing import Any, cast

from neuron_core.conditions.tree import FieldPath
from neuron_core.schema.schema_view import FieldSet
from neuron_core.serialization.dates import parse_date_value
from solvers.smt import terms
from solvers.smt.terms import FALSE, TRUE, Formula, Term, all_of, any_of, if_then_else

_MAX_NUMERIC_CASES = 128
JSON_TYPES = ("null", "boolean", "number", "string", "array", "object")
# A value has a Bool attribute for each of `JSON_TYPES`, the content attributes below, and these Bools:
#   present     The value exists.
#   date_typed  Whether it is a date is known statically, from a literal, a function or a schema's `format`.
#   declared    A schema describes it, so a failure on it is an error and not only unproved.
#   given       It is part of the run's input.
#   replied     It is part of a model's reply, which may have fields that no schema declares.
# Each content attribute maps to its sort and default. `flag` is the content of a boolean, `amount` of a
# number and `text` of a string. `size` is the length of an array or object. `DATE_ATTRIBUTES` are the fields
# of a string's `DateValue`.
DATE_ATTRIBUTES = ("date_kind", "day", "clock", "offset")
NOT_A_DATE = "0.0"
CONTENT_ATTRIBUTES = {
    "flag": ("Bool", FALSE),
    "amount": ("Real", "0.0"),
    "text": ("String", '""'),
    "size": ("Real", "0.0"),
    **dict.fromkeys(DATE_ATTRIBUTES, ("Real", "0.0")),
}


class SymbolicValue:
    """A JSON value whose type and content are SMT terms. With no attributes, it is the absent value.

    Attributes:
        children: The fields and items that have been accessed so far.
    """

    def __init__(self, **attributes: Term) -> None:
        self._attributes = attributes
        self.children: dict[str | int, SymbolicValue] = {}
        self._query_cache: dict[Hashable, SymbolicValue] = {}

    def __getitem__(self, attribute: str) -> Term:
        if attribute not in self._attributes:
            self._attributes[attribute] = self._create_attribute(attribute)
        return self._attributes[attribute]

    def get_child(self, key: str | int) -> SymbolicValue:
        """Return the field or item `key`, which is absent if this value does not have it."""
        if key not in self.children:
            self.children[key] = self._create_child(key)
        return self.children[key]

    def get_path(self, path: FieldPath) -> SymbolicValue:
        """Return the descendant that the keys of `path` lead to."""
        return reduce(SymbolicValue.get_child, path, self)

    def evaluate_query(
        self, cache_key: Hashable, evaluate: Callable[[SymbolicValue], SymbolicValue]
    ) -> SymbolicValue:
        """Apply `evaluate` to each value that this one may be, and cache the result under `cache_key`.

        The cache is on those underlying values, so a query about a list or object has the same result at
        every role that the value reaches.
        """
        if cache_key not in self._query_cache:
            self._query_cache[cache_key] = self._evaluate_query(cache_key, evaluate)
        return self._query_cache[cache_key]

    def get_witnesses(self, measure: Measure, *, always_compare: bool = False) -> Sequence[SymbolicValue]:
        """Return items of this list that include one with the greatest `measure`.

        Call it only on the argument that `evaluate_query` passes to its callback. `SymbolicVariable`
        documents `always_compare`.
        """
        return ()

    @cached_property
    def shape(self) -> FieldSet:
        """The field names that this value may have."""
        return FieldSet()

    @cached_property
    def is_string_literal(self) -> bool:
        """Whether every alternative of this value is absent or a string literal."""
        return self["present"] == FALSE or (self["string"] == TRUE and self["text"].startswith('"'))

    def _evaluate_query(
        self, cache_key: Hashable, evaluate: Callable[[SymbolicValue], SymbolicValue]
    ) -> SymbolicValue:
        return evaluate(self)

    def _create_attribute(self, attribute: str) -> Term:
        if attribute in DATE_ATTRIBUTES and self["string"] != FALSE:
            term = f"({attribute} {self['text']})"
            return term if attribute == "clock" else f"(to_real {term})"
        return (
            CONTENT_ATTRIBUTES[attribute][1]
            if attribute in CONTENT_ATTRIBUTES
            else TRUE
            if attribute == "declared"
            else FALSE
        )

    def _create_child(self, key: str | int) -> SymbolicValue:
        return ABSENT


ABSENT = SymbolicValue()
# Maps an item to two terms: whether it is included, and its amount.
type Measure = Callable[[SymbolicValue], tuple[Term, Term]]


def make_scalar(json_type: str, content: Term) -> SymbolicValue:
    """Return a "boolean", "number" or "string" value, by `json_type`, that equals `content`."""
    attribute = {"boolean": "flag", "number": "amount", "string": "text"}[json_type]
    return SymbolicValue(**{"present": TRUE, json_type: TRUE, attribute: content})


def encode_constant(data: Any) -> SymbolicValue:
    """Return the symbolic value of the JSON `data`."""
    match data:
        case bool():
            return make_scalar("boolean", TRUE if data else FALSE)
        case int() | float() | Fraction():
            return make_scalar("number", terms.encode_number(data))
        case str():
            parsed = parse_date_value(data)
            parts: tuple[int | Fraction, ...] = (
                (parsed.kind.value, parsed.day, parsed.clock, parsed.offset) if parsed else ()
            )
            attributes = dict.fromkeys(DATE_ATTRIBUTES, NOT_A_DATE)
            attributes.update(zip(DATE_ATTRIBUTES, map(terms.encode_number, parts), strict=False))
            text = terms.encode_string(data)
            return SymbolicValue(present=TRUE, string=TRUE, date_typed=TRUE, text=text, **attributes)
        case list() | tuple():
            return SymbolicList([encode_constant(item) for item in data])
        case Mapping():
            return SymbolicObject({key: encode_constant(item) for key, item in data.items()})
    return SymbolicValue(present=TRUE, null=TRUE)


class SymbolicList(SymbolicValue):
    """A list of known length, whose `items` are symbolic."""

    def __init__(self, items: Sequence[SymbolicValue]) -> None:
        super().__init__(present=TRUE, array=TRUE, size=terms.encode_number(len(items)))
        self.items = items

    def get_witnesses(self, measure: Measure, *, always_compare: bool = False) -> Sequence[SymbolicValue]:
        return self.items

    def _create_child(self, key: str | int) -> SymbolicValue:
        return (
            self.items[key] if isinstance(key, int) and -len(self.items) <= key < len(self.items) else ABSENT
        )


class SymbolicObject(SymbolicValue):
    """An object with known field names, whose fields are symbolic and may be absent."""

    def __init__(self, fields: Mapping[str, SymbolicValue]) -> None:
        super().__init__(present=TRUE, object=TRUE)
        self._fields = fields

    @cached_property
    def shape(self) -> FieldSet:
        return FieldSet(frozenset(self._fields))

    @cached_property
    def fields_by_literal(self) -> dict[Term, SymbolicValue]:
        """Each field, by the String literal of its name."""
        return {terms.encode_string(name): field for name, field in self._fields.items()}

    def _create_attribute(self, attribute: str) -> Term:
        if attribute == "size":
            return terms.sum_terms(
                *(if_then_else(field["present"], "1.0", "0.0") for field in self._fields.values())
            )
        return super()._create_attribute(attribute)

    def _create_child(self, key: str | int) -> SymbolicValue:
        return self._fields.get(key, ABSENT) if isinstance(key, str) else ABSENT


class SymbolicChoice(SymbolicValue):
    """The first of `options` whose guard is true, or else `otherwise`. Create one with `choose_first`."""

    def __init__(
        self, formula: Formula, options: list[tuple[Term, SymbolicValue]], otherwise: SymbolicValue
    ) -> None:
        super().__init__()
        self._formula, self._options, self._otherwise = formula, options, otherwise

    @cached_property
    def shape(self) -> FieldSet:
        return reduce(or_, (value.shape for _, value in self._options), self._otherwise.shape)

    @cached_property
    def is_string_literal(self) -> bool:
        return self._otherwise.is_string_literal and all(
            value.is_string_literal for _, value in self._options
        )

    def _create_attribute(self, attribute: str) -> Term:
        term, sort = (
            self._otherwise[attribute],
            CONTENT_ATTRIBUTES[attribute][0] if attribute in CONTENT_ATTRIBUTES else "Bool",
        )
        cases = [*((guard, value[attribute]) for guard, value in self._options), (TRUE, term)]
        if sort == "Real" and len(cases) > _MAX_NUMERIC_CASES:
            numbers = [terms.parse_number(term) for _, term in cases]
            if None not in numbers:
                return self._encode_bits([guard for guard, _ in cases], cast(list[Fraction], numbers))
        return self._choose_term(cases, sort)

    def _encode_bits(self, guards: list[Term], numbers: list[Fraction]) -> Term:
        """Return the first of `numbers` whose guard is true, as a sum of bits that the guards select.

        Z3 then reasons about a large table's rows with booleans, which is much faster than with arithmetic.
        """
        minimum, scale = min(numbers), lcm(*(number.denominator for number in numbers))
        offsets = [int((number - minimum) * scale) for number in numbers]
        summands = [terms.encode_number(minimum)]
        for bit in range(max(offsets).bit_length()):
            flags = (TRUE if offset >> bit & 1 else FALSE for offset in offsets)
            is_set = self._choose_term(list(zip(guards, flags, strict=True)), "Bool")
            summands.append(if_then_else(is_set, terms.encode_number(Fraction(1 << bit, scale)), "0.0"))
        return self._formula.intern_term(terms.sum_terms(*summands), "Real")

    def _choose_term(self, cases: list[tuple[Term, Term]], sort: str) -> Term:
        """Return the term of the first of `cases` whose guard is true, as a balanced tree of conditionals."""
        while len(cases) > 1:
            cases = [self._merge_cases(pair, sort) for pair in batched(cases, 2, strict=False)]
        return cases[0][1]

    def _merge_cases(self, cases: Sequence[tuple[Term, Term]], sort: str) -> tuple[Term, Term]:
        """Return the guard and the term of the first of one or two `cases` whose guard is true."""
        (first_guard, first_term), (last_guard, last_term) = cases[0], cases[-1]
        return (
            self._formula.intern_term(any_of(first_guard, last_guard)),
            self._formula.intern_term(if_then_else(first_guard, first_term, last_term), sort),
        )

    def _create_child(self, key: str | int) -> SymbolicValue:
        options = [(guard, value.get_child(key)) for guard, value in self._options]
        return choose_first(self._formula, options, self._otherwise.get_child(key))

    def _evaluate_query(
        self, cache_key: Hashable, evaluate: Callable[[SymbolicValue], SymbolicValue]
    ) -> SymbolicValue:
        options = [(guard, value.evaluate_query(cache_key, evaluate)) for guard, value in self._options]
        return choose_first(self._formula, options, self._otherwise.evaluate_query(cache_key, evaluate))


def choose_first(
    formula: Formula, options: Sequence[tuple[Term, SymbolicValue]], otherwise: SymbolicValue
) -> SymbolicValue:
    """Return the value of the first of `options` whose guard is true, or else `otherwise`."""
    reachable_options: list[tuple[Term, SymbolicValue]] = []
    for guard, value in reversed(options):
        if guard == TRUE:
            reachable_options, otherwise = [], value
        elif guard != FALSE and (reachable_options or value is not otherwise):
            reachable_options.append((formula.intern_term(guard), value))
    return SymbolicChoice(formula, reachable_options[::-1], otherwise) if reachable_options else otherwise


def choose_any(formula: Formula, options: Sequence[tuple[Term, SymbolicValue]]) -> SymbolicValue:
    """Return a nondeterministic choice among the `options` whose guard is true. At least one must be true."""
    guards_by_value: dict[SymbolicValue, Term] = {}
    for guard, value in options:
        guards_by_value[value] = any_of(guards_by_value.get(value, FALSE), guard)
    if len(guards_by_value) < 2:
        return next(iter(guards_by_value), ABSENT)
    merged_options = [(guard, value) for value, guard in guards_by_value.items()]
    nondeterministic_options = [
        (all_of(guard, formula.declare_variable()), value) for guard, value in merged_options[1:]
    ]
    return choose_first(formula, nondeterministic_options + merged_options[:-1], merged_options[-1][1])
