"""Symbolic variables: JSON values from outside the system, of which only the schema is known.

A list may have any length. Its first `Formula.prefix_length` items are modelled individually. The items after
them, the tail, are represented by witnesses: one item for each query, such as the item that violates an
`all`, or the greatest item. Axioms relate the witnesses to each other.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

from neuron_core.schema.schema_view import ExtraFields, FieldSet, SchemaView, get_schema_types
from neuron_core.serialization.dates import get_allowed_kinds
from solvers.smt.dates import declare_date_attributes
from solvers.smt.terms import FALSE, TRUE, Formula, Term, all_of, equal_terms, implies, negate
from solvers.smt.values import (
    ABSENT,
    CONTENT_ATTRIBUTES,
    DATE_ATTRIBUTES,
    Measure,
    SymbolicValue,
    choose_first,
)

# The number of tail items that are compared pairwise. Without a limit, nested loops would not terminate.
_MAX_COMPARED_WITNESSES = 24


class SymbolicVariable(SymbolicValue):
    """An unconstrained JSON value: a run's input, a rulebook fact, or a function's or model's output.

    The schema determines only its possible types and fields. `encode_schema` gives the remaining constraints.

    Attributes:
        formula: The formula that declares its SMT constants.
        schema_view: Its schema.
        lookup_entries: The key and entry of each lookup with a computed key.
        entry_constraints: Functions that give an axiom about each such entry.
    """

    def __init__(self, formula: Formula, schema_view: SchemaView, **attributes: Term) -> None:
        super().__init__(**{"present": TRUE, "declared": TRUE, **attributes})
        self.formula, self.schema_view = formula, schema_view
        self.lookup_entries: list[tuple[SymbolicValue, SymbolicValue]] = []
        self.entry_constraints: list[Callable[[SymbolicValue], Term]] = []
        self._tail_items: list[SymbolicValue] = []
        self._measures: list[tuple[Measure, SymbolicValue, bool]] = []
        types = get_schema_types(schema_view.definite)
        self._is_integer = "integer" in types and "number" not in types
        *other_types, last_type = dict.fromkeys(
            "number" if name == "integer" else name for name in types or ["null"]
        )
        is_remaining_type = self["present"]
        for json_type in other_types:
            is_chosen = formula.declare_variable()
            self._attributes[json_type], is_remaining_type = (
                all_of(is_remaining_type, is_chosen),
                formula.intern_term(all_of(is_remaining_type, negate(is_chosen))),
            )
        self._attributes[last_type] = is_remaining_type

    @cached_property
    def shape(self) -> FieldSet:
        return self.schema_view.field_set

    @cached_property
    def has_tail(self) -> Term:
        """The term for: this is a list with more than `Formula.prefix_length` items."""
        return self.formula.intern_term(
            all_of(self["array"], f"(> {self['size']} {self.formula.prefix_length}.0)")
        )

    def get_witnesses(self, measure: Measure, *, always_compare: bool = False) -> Sequence[SymbolicValue]:
        """Return the prefix items, and a new witness for the tail item with the greatest `measure`.

        With `always_compare`, the witness is compared with every tail item, even beyond
        `_MAX_COMPARED_WITNESSES`. `measure` must then not create tail items of this list.
        """
        if self["array"] == FALSE:
            return ()
        prefix_items = [self.get_child(index) for index in range(self.formula.prefix_length)]
        existing_items, witness = list(self._tail_items), self.create_tail_item(self.has_tail)
        if always_compare or len(existing_items) < _MAX_COMPARED_WITNESSES:
            other_items = [item for item in self._tail_items if item is not witness]
            self._measures.append((measure, witness, always_compare))
            for item in other_items:
                self._assert_upper_bound(measure, item, witness)
        # A concrete example fills the tail with copies of the last prefix item, so prefer that.
        self.formula.soft_constraints.append(
            implies(
                self.has_tail,
                all_of(*map(equal_terms, measure(prefix_items[-1]), measure(witness), strict=False)),
            )
        )
        return [*prefix_items, witness]

    def create_tail_item(self, present: Term, index: int = -1) -> SymbolicValue:
        """Create a tail item with the schema of position `index`, which exists if `present` is true."""
        item = self.create_member(
            self.schema_view.get_child(index), present, is_absence_declared=self.schema_view.is_described
        )
        self._tail_items.append(item)
        is_over_limit = len(self._tail_items) > _MAX_COMPARED_WITNESSES
        for measure, witness, always_compare in list(self._measures):
            if always_compare or not is_over_limit:
                self._assert_upper_bound(measure, item, witness)
        return item

    def create_member(
        self, schema_view: SchemaView, present: Term, *, is_absence_declared: bool
    ) -> SymbolicVariable:
        """Create the variable for a field or item.

        Args:
            schema_view: The schema of the member.
            present: The term for its existence.
            is_absence_declared: Whether this value's schema accounts for the member being absent.
        """
        present = self.formula.intern_term(present)
        is_scalar = all_of(negate(self["object"]), negate(self["array"]))
        is_known_absent = all_of(
            negate(present), self["declared"], TRUE if is_absence_declared else is_scalar
        )
        declared = TRUE if schema_view.is_described else self.formula.intern_term(is_known_absent)
        return SymbolicVariable(
            self.formula,
            schema_view,
            present=present,
            declared=declared,
            given=self["given"],
            replied=self["replied"],
        )

    def _assert_upper_bound(self, measure: Measure, item: SymbolicValue, witness: SymbolicValue) -> None:
        (is_included, amount), (is_witness_included, witness_amount) = measure(item), measure(witness)
        at_most = TRUE if amount == witness_amount else f"(<= {amount} {witness_amount})"
        axiom = implies(all_of(item["present"], is_included), all_of(is_witness_included, at_most))
        self.formula.axioms += [] if axiom == TRUE else [axiom]

    def _create_attribute(self, attribute: str) -> Term:
        formula = self.formula
        if attribute == "size":
            size = f"(to_real (abs {formula.declare_variable('Int')}))"
            formula.soft_constraints.append(f"(< {size} {formula.prefix_length}.0)")
            return size
        if attribute == "amount" and self._is_integer:
            return f"(to_real {formula.declare_variable('Int')})"
        if attribute == "date_typed":
            return TRUE if any(map(get_allowed_kinds, self.schema_view.subschemas)) else FALSE
        if attribute in DATE_ATTRIBUTES and self["string"] != FALSE:
            self._attributes |= declare_date_attributes(formula, self["text"])
            return self._attributes[attribute]
        if attribute not in CONTENT_ATTRIBUTES or attribute in DATE_ATTRIBUTES:
            return super()._create_attribute(attribute)
        content = formula.declare_variable(CONTENT_ATTRIBUTES[attribute][0])
        formula.real_variables += [content] if attribute == "amount" else []
        return content

    def _create_child(self, key: str | int) -> SymbolicValue:
        formula, schema_view = self.formula, self.schema_view.get_child(key)
        is_container = self["object" if isinstance(key, str) else "array"]
        if is_container == FALSE:
            return ABSENT
        if isinstance(key, int):
            return self._create_item(key)
        if key in self.schema_view.definite.get("required", ()):
            present = is_container
        elif key in self.shape.names or self.shape.extra_fields != ExtraFields.NONE:
            present = all_of(is_container, is_included := formula.declare_variable())
            formula.soft_constraints.append(negate(is_included))
        else:
            return ABSENT
        return self.create_member(
            schema_view,
            present,
            is_absence_declared=self.schema_view.is_described and self.shape.extra_fields != ExtraFields.ANY,
        )

    def _create_item(self, index: int) -> SymbolicValue:
        size, prefix_length = self["size"], self.formula.prefix_length
        if index < 0:
            prefix_options = [
                (equal_terms(size, f"{position - index}.0"), self.get_child(position))
                for position in range(prefix_length)
            ]
            tail_item = self.create_tail_item(all_of(self["array"], f"(>= {size} {prefix_length - index}.0)"))
            return choose_first(self.formula, prefix_options, tail_item)
        present = all_of(self["array"], f"(> {size} {index}.0)")
        if index >= prefix_length:
            return self.create_tail_item(present, index)
        return self.create_member(
            self.schema_view.get_child(index), present, is_absence_declared=self.schema_view.is_described
        )
