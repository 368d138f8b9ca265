"""Encodes operations on whole lists and objects: quantifiers, aggregates, lookups and deep equality.

The terms have no SMT quantifiers. A list of unknown length is represented by its prefix and by witness items,
as `variables.py` describes.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache, partial

from neuron_core.schema.schema_view import ExtraFields, SchemaView
from solvers.smt.dates import add_equality_axiom, encode_string_equality
from solvers.smt.terms import (
    FALSE,
    TRUE,
    Formula,
    Term,
    all_of,
    any_of,
    as_integer_term,
    encode_number,
    encode_string,
    equal_terms,
    if_then_else,
    implies,
    negate,
    sum_terms,
)
from solvers.smt.values import (
    ABSENT,
    JSON_TYPES,
    Measure,
    SymbolicChoice,
    SymbolicList,
    SymbolicObject,
    SymbolicValue,
    choose_first,
    encode_constant,
    make_scalar,
)
from solvers.smt.variables import SymbolicVariable

# Up to this list length, a sum of n items is bounded by n times the least and the greatest item.
_MAX_BOUNDED_SUM_ITEMS = 50
_MAX_EQUALITY_DEPTH = 3


@dataclass(frozen=True)
class ListQuantifier:
    """One iteration over a symbolic list.

    Attributes:
        formula: The formula that receives declarations and axioms.
        items: The list.
        cache_key: Identifies the iteration. Iterations with equal keys must compute the same for each item.
    """

    formula: Formula
    items: SymbolicValue
    cache_key: Hashable

    def encode_all(self, predicate: Callable[[SymbolicValue], Term], *, always_compare: bool = False) -> Term:
        """Return the term for: every item satisfies `predicate`.

        `always_compare` is passed to `get_witnesses`.
        """
        predicate = cache(predicate)

        def evaluate(source: SymbolicValue) -> SymbolicValue:
            witnesses = source.get_witnesses(
                lambda item: (negate(predicate(item)), "0.0"), always_compare=always_compare
            )
            is_satisfied = all_of(*(implies(item["present"], predicate(item)) for item in witnesses))
            return make_scalar("boolean", self.formula.intern_term(is_satisfied))

        return self.items.evaluate_query((self.cache_key, "every"), evaluate)["flag"]

    def encode_max(
        self, measure: Measure, get_value: Callable[[SymbolicValue], SymbolicValue]
    ) -> SymbolicValue:
        """Return `get_value` of the first item with the greatest amount among those that `measure` includes.

        It is absent if there are none.
        """

        def evaluate(source: SymbolicValue) -> SymbolicValue:
            has_maximum, maximum, result = FALSE, None, ABSENT
            for item in source.get_witnesses(measure):
                is_included, amount = measure(item)
                is_included = all_of(item["present"], is_included)
                is_greater = all_of(is_included, implies(has_maximum, f"(> {amount} {maximum})"))
                maximum = self.formula.intern_term(
                    if_then_else(is_greater, amount, maximum or amount), "Real"
                )
                has_maximum = self.formula.intern_term(any_of(has_maximum, is_included))
                result = choose_first(self.formula, [(is_greater, get_value(item))], result)
            return result

        return self.items.evaluate_query((self.cache_key, "greatest"), evaluate)

    def encode_sum(self, get_amount: Callable[[SymbolicValue], Term]) -> Term:
        """Return the term for the sum of `get_amount` over all items.

        The tail's sum is only bounded, not exact.
        """

        def evaluate(source: SymbolicValue) -> SymbolicValue:
            witnesses = source.get_witnesses(lambda item: (TRUE, get_amount(item)))
            summands = [if_then_else(item["present"], get_amount(item), "0.0") for item in witnesses]
            if witnesses and isinstance(source, SymbolicVariable):
                summands[-1] = if_then_else(
                    source.has_tail,
                    self._encode_tail_sum(source, get_amount, get_amount(witnesses[-1])),
                    "0.0",
                )
            return make_scalar("number", self.formula.intern_term(sum_terms(*summands), "Real"))

        return self.items.evaluate_query((self.cache_key, "sum"), evaluate)["amount"]

    def _encode_tail_sum(
        self, source: SymbolicVariable, get_amount: Callable[[SymbolicValue], Term], high: Term
    ) -> Term:
        """Return a variable for the tail's sum, bounded by its length and its extreme items.

        `high` is the amount of the greatest item.
        """
        formula, prefix_length = self.formula, self.formula.prefix_length
        low = get_amount(source.get_witnesses(lambda item: (TRUE, f"(- {get_amount(item)})"))[-1])
        tail_sum = (
            f"(to_real {formula.declare_variable('Int')})"
            if as_integer_term(high)
            else formula.declare_variable("Real")
        )
        other_count = f"(- {source['size']} {prefix_length + 1}.0)"
        bounds = [
            *(
                f"(=> (>= {low} {bound}) (>= {tail_sum} (+ {high} (* {bound} {other_count}))))"
                for bound in ("0.0", "1.0")
            ),
            *(
                f"(=> (<= {high} {bound}) (<= {tail_sum} (+ {low} (* {bound} {other_count}))))"
                for bound in ("0.0", "1.0")
            ),
            *(
                f"(=> (= {other_count} {n}.0) "
                f"(<= (+ {high} (* {n}.0 {low})) {tail_sum} (+ {low} (* {n}.0 {high}))))"
                for n in range(_MAX_BOUNDED_SUM_ITEMS - prefix_length)
            ),
        ]
        formula.axioms.append(implies(source.has_tail, all_of(*bounds)))
        return tail_sum


def choose_any_item(formula: Formula, items: SymbolicValue, purpose: Hashable) -> SymbolicValue:
    """Return a nondeterministic item of the non-empty list `items`.

    Each `purpose` gets an independent choice.
    """

    def evaluate(source: SymbolicValue) -> SymbolicValue:
        options = list(source.items) if isinstance(source, SymbolicList) else []
        if isinstance(source, SymbolicVariable) and source["array"] != FALSE:
            options = [
                *map(source.get_child, range(formula.prefix_length)),
                source.create_tail_item(source.has_tail),
            ]
        guarded_options = [
            (all_of(item["present"], formula.declare_variable()), item) for item in options[1:]
        ]
        formula.soft_constraints += [negate(guard) for guard, _ in reversed(guarded_options)]
        return choose_first(formula, guarded_options, options[0]) if options else ABSENT

    return items.evaluate_query(("any", purpose), evaluate)


def encode_compressed_list(formula: Formula, guards: list[Term], items: list[SymbolicValue]) -> SymbolicValue:
    """Return the list of the `items` whose term in `guards` is true."""
    options: list[tuple[Term, SymbolicValue]] = []
    count = "0.0"
    for guard, item in zip(guards, items, strict=True):
        if guard != FALSE:
            count = formula.intern_term(sum_terms(count, if_then_else(guard, "1.0", "0.0")), "Real")
            options.append((count, item))
    # The item at index i is the first at which the count of true guards reaches i + 1.
    selected_items = [
        choose_first(
            formula,
            [(equal_terms(total, f"{index + 1}.0"), item) for total, item in options[index:-1]],
            options[-1][1],
        )
        for index in range(len(options))
    ]
    lists = [
        (equal_terms(count, f"{size}.0"), SymbolicList(selected_items[:size])) for size in range(len(options))
    ]
    return choose_first(formula, lists, SymbolicList(selected_items))


def encode_lookup(formula: Formula, container: SymbolicValue, key: SymbolicValue) -> SymbolicValue:
    """Return the value of `container[key]`, which is absent if there is no such entry."""
    # Split on each literal, so that Z3 compares no strings. For a table of 75 keys, that is 100 times faster.
    if isinstance(key, SymbolicChoice) and key.is_string_literal:
        return key.evaluate_query(("key of", container), lambda text: encode_lookup(formula, container, text))

    def evaluate(source: SymbolicValue) -> SymbolicValue:
        if isinstance(source, SymbolicObject) and key["string"] == TRUE and key["text"].startswith('"'):
            return source.fields_by_literal.get(key["text"], ABSENT)
        names = sorted(source.shape.names)
        for name in () if key.is_string_literal else names:
            add_equality_axiom(formula, key, encode_constant(name))
        options = [
            (all_of(key["string"], equal_terms(key["text"], encode_string(name))), source.get_child(name))
            for name in names
        ]
        indexes = range(formula.prefix_length if source["array"] != FALSE else 0)
        if isinstance(source, SymbolicList):
            indexes = range(-len(source.items), len(source.items))
        options += [
            (all_of(key["number"], equal_terms(key["amount"], encode_number(index))), source.get_child(index))
            for index in (indexes if key["number"] != FALSE else ())
        ]
        return choose_first(formula, options, _encode_unnamed_entry(formula, source, key))

    return container.evaluate_query(("lookup", get_identity_key(key)), evaluate)


def _encode_unnamed_entry(formula: Formula, source: SymbolicValue, key: SymbolicValue) -> SymbolicValue:
    """Return the entry for a `key` that is not a declared field or an index into the prefix."""
    entry: SymbolicValue = ABSENT
    if source["object"] != FALSE and source.shape.extra_fields != ExtraFields.NONE:
        present = all_of(source["object"], key["string"], formula.declare_variable())
        if isinstance(source, SymbolicVariable):
            entry = source.create_member(
                source.schema_view.get_extra_field_view(),
                present,
                is_absence_declared=source.schema_view.is_described,
            )
            source.lookup_entries.append((key, entry))
            formula.axioms += [constraint(entry) for constraint in source.entry_constraints]
        else:
            entry = SymbolicVariable(formula, SchemaView.from_schema(None), present=present, declared=FALSE)
    if isinstance(source, SymbolicVariable) and FALSE not in (source["array"], key["number"]):
        index, size = key["amount"], source["size"]
        is_in_range = all_of(
            source["array"], key["number"], f"(is_int {index})", f"(< (- (- {size}) 1.0) {index} {size})"
        )
        prefix_options = [
            (equal_terms(f"(+ {size} {index})", f"{position}.0"), source.get_child(position))
            for position in range(formula.prefix_length)
        ]
        tail_item = source.create_tail_item(all_of(is_in_range, source.has_tail))
        entry = choose_first(
            formula, [(is_in_range, choose_first(formula, prefix_options, tail_item))], entry
        )
    return entry


def encode_equality(
    formula: Formula, left: SymbolicValue, right: SymbolicValue, depth: int = 0, *, by_time: bool = False
) -> Term:
    """Return the term for: `left` and `right` are both present, and equal.

    Args:
        formula: The formula that receives declarations and axioms.
        left: One value.
        right: The other value.
        depth: The recursion depth.
        by_time: Whether two texts of one time are equal, as in a condition. In JSON they are not.
    """
    if left is right:
        return left["present"]
    for first, second in ((left, right), (right, left)):
        if isinstance(first, SymbolicChoice) and first.is_string_literal and second.is_string_literal:
            evaluate_literal = partial(_encode_equality_value, formula, second, by_time=by_time)
            return first.evaluate_query(("is", second, by_time), evaluate_literal)["flag"]
    cases = [all_of(left["null"], right["null"])]
    for json_type, content in (("boolean", "flag"), ("number", "amount")):
        if (both_have_type := all_of(left[json_type], right[json_type])) != FALSE:
            cases.append(all_of(both_have_type, equal_terms(left[content], right[content])))
    if (are_strings := all_of(left["string"], right["string"])) != FALSE:
        add_equality_axiom(formula, left, right)
        is_equal = (
            encode_string_equality(formula, left, right)
            if by_time
            else equal_terms(left["text"], right["text"])
        )
        cases.append(all_of(are_strings, is_equal))
    if any_of(*(all_of(left[json_type], right[json_type]) for json_type in ("array", "object"))) != FALSE:

        def evaluate(first: SymbolicValue) -> SymbolicValue:
            return right.evaluate_query(
                ("same as", first, by_time),
                lambda second: make_scalar(
                    "boolean", _encode_container_equality(formula, first, second, depth, by_time=by_time)
                ),
            )

        cases.append(left.evaluate_query(("same", right, by_time), evaluate)["flag"])
    return formula.intern_term(any_of(*cases))


def _encode_equality_value(
    formula: Formula, left: SymbolicValue, right: SymbolicValue, *, by_time: bool
) -> SymbolicValue:
    return make_scalar("boolean", encode_equality(formula, left, right, by_time=by_time))


def _encode_container_equality(
    formula: Formula, left: SymbolicValue, right: SymbolicValue, depth: int, *, by_time: bool
) -> Term:
    equal_lists, equal_objects = (
        all_of(left[json_type], right[json_type]) for json_type in ("array", "object")
    )
    if left is right or equal_lists == equal_objects == FALSE:
        return any_of(equal_lists, equal_objects)

    def encode_children_equal(keys: list[str] | range) -> Term:
        pairs = [(left.get_child(key), right.get_child(key)) for key in keys]
        return all_of(
            *(
                implies(
                    any_of(left_child["present"], right_child["present"]),
                    encode_equality(formula, left_child, right_child, depth + 1, by_time=by_time),
                )
                for left_child, right_child in pairs
            )
        )

    # The parts that are not compared may differ, but an example should not depend on that.
    is_remainder_equal = formula.get_uninterpreted((frozenset((left, right)), by_time))
    formula.soft_constraints.append(is_remainder_equal)
    literal_lengths = [len(value.items) for value in (left, right) if isinstance(value, SymbolicList)]
    has_schemas = all(
        value.schema_view.is_described for value in (left, right) if isinstance(value, SymbolicVariable)
    )
    if (depth >= _MAX_EQUALITY_DEPTH or not has_schemas) and not (
        literal_lengths or isinstance(left, SymbolicObject) or isinstance(right, SymbolicObject)
    ):
        return all_of(any_of(equal_lists, equal_objects), is_remainder_equal)
    if equal_lists != FALSE:
        is_tail_equal = (
            TRUE
            if literal_lengths
            else any_of(f"(<= {left['size']} {formula.prefix_length}.0)", is_remainder_equal)
        )
        equal_lists = all_of(
            equal_lists,
            equal_terms(left["size"], right["size"]),
            encode_children_equal(range(min(literal_lengths or [formula.prefix_length]))),
            is_tail_equal,
        )
    if equal_objects != FALSE:
        shape = left.shape | right.shape
        equal_objects = all_of(
            equal_objects,
            encode_children_equal(sorted(shape.names)),
            TRUE if shape.extra_fields == ExtraFields.NONE else is_remainder_equal,
        )
    return formula.intern_term(any_of(equal_lists, equal_objects))


def get_identity_key(value: SymbolicValue) -> Hashable:
    """Return a cache key for `value`. Two values with equal keys are certain to be equal."""
    if type(value) is not SymbolicValue:
        return value
    return tuple(value[attribute] for attribute in (*JSON_TYPES, "flag", "amount", "text"))
