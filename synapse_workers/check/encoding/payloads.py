"""Symbolic JSON objects that are derived from other objects, as roles merge, correct and validate payloads.

Each class is a lazy view: a field's terms are built only when something reads the field. `value["present"]`
and the like are the attributes that `solvers.smt.values` defines.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cached_property, reduce
from operator import or_
from typing import Any

from neuron_core.conditions.tree import FieldPath
from neuron_core.schema.schema_view import ExtraFields, FieldSet, SchemaView
from solvers.smt.terms import FALSE, TRUE, Formula, Term, all_of, any_of, negate
from solvers.smt.values import ABSENT, SymbolicValue, choose_any, choose_first
from solvers.smt.variables import SymbolicVariable


def create_payload_variable(
    formula: Formula, schema: dict[str, Any] | None, **attributes: Term
) -> SymbolicVariable:
    """Declare an object in `formula` whose fields `schema` describes, with fixed terms for `attributes`."""
    return SymbolicVariable(
        formula, SchemaView.from_schema({**(schema or {}), "type": "object"}), **attributes
    )


class _DerivedObject(SymbolicValue):
    """An object that is derived from others. Its number of fields is unconstrained."""

    def __init__(self, formula: Formula) -> None:
        super().__init__(present=TRUE, object=TRUE)
        self._formula = formula

    def _create_attribute(self, attribute: str) -> Term:
        return (
            f"(to_real (abs {self._formula.declare_variable('Int')}))"
            if attribute == "size"
            else super()._create_attribute(attribute)
        )


class OverlayObject(_DerivedObject):
    """The fields of one object merged over those of another, like `{**base, **top}`.

    Args:
        formula: The formula in which to declare variables.
        top: The object whose fields are all included.
        base: The object that supplies the remaining fields.
        keeps_field: Selects, by name, the fields of `base` to include.
        overriding_fields: The fields for which `top` wins if both objects have them. By default these are the
            fields that the schema of `top` declares, or all fields if it has no schema, and any field that
            a model has added, as it can to the output of a child run.
    """

    def __init__(
        self,
        formula: Formula,
        top: SymbolicValue,
        base: SymbolicValue,
        keeps_field: Callable[[str], bool] = lambda _: True,
        overriding_fields: Collection[str] | None = None,
    ) -> None:
        super().__init__(formula)
        self._top, self._base, self._keeps_field = top, base, keeps_field
        self._replies_override = overriding_fields is None
        self._overriding_fields = (
            top.shape.names
            if overriding_fields is None and top.shape.extra_fields != ExtraFields.ANY
            else overriding_fields
        )

    @cached_property
    def shape(self) -> FieldSet:
        base_shape = self._base.shape
        return self._top.shape | FieldSet(
            frozenset(filter(self._keeps_field, base_shape.names)), base_shape.extra_fields
        )

    def is_from_top(self, key: str) -> Term:
        """Return the condition under which the field `key` comes from `top`."""
        base_wins = (
            all_of(self._base.get_child(key)["present"], negate(self._encode_reply_overrides(key)))
            if self._keeps_field(key) and not self._top_overrides(key)
            else FALSE
        )
        return all_of(self._top.get_child(key)["present"], negate(base_wins))

    def _encode_reply_overrides(self, key: str) -> Term:
        value = self._top.get_child(key)
        return all_of(value["present"], value["replied"]) if self._replies_override else FALSE

    def _top_overrides(self, key: str) -> bool:
        return self._overriding_fields is None or key in self._overriding_fields

    def _create_child(self, key: str | int) -> SymbolicValue:
        preferred = self._top.get_child(key)
        if isinstance(key, int) or not self._keeps_field(key):
            return preferred
        fallback = self._base.get_child(key)
        options = []
        if not self._top_overrides(key):
            options.append((self._encode_reply_overrides(key), preferred))
            preferred, fallback = fallback, preferred
        # A field that is absent from both objects counts as declared only if both schemas describe it.
        options += [
            (preferred["present"], preferred),
            (any_of(fallback["present"], preferred["declared"]), fallback),
        ]
        return choose_first(self._formula, options, preferred)


class ObjectWithoutField(_DerivedObject):
    """The object `source` without the possibly nested field at `path`."""

    def __init__(self, formula: Formula, source: SymbolicValue, path: FieldPath) -> None:
        super().__init__(formula)
        self._source, self._path = source, path

    @cached_property
    def shape(self) -> FieldSet:
        shape = self._source.shape
        return shape if self._path[1:] else FieldSet(shape.names - {self._path[0]}, shape.extra_fields)

    def _create_child(self, key: str | int) -> SymbolicValue:
        if key != self._path[0]:
            return self._source.get_child(key)
        return (
            ObjectWithoutField(self._formula, self._source.get_child(key), self._path[1:])
            if self._path[1:]
            else ABSENT
        )


class CorrectedObject(_DerivedObject):
    """An object after an approver's correction.

    If `is_corrected` is true, `correction` is merged recursively into `original`, for the fields that `form`
    lists.
    """

    def __init__(
        self,
        formula: Formula,
        original: SymbolicValue,
        correction: SymbolicValue,
        form: SchemaView,
        is_corrected: Term,
    ) -> None:
        super().__init__(formula)
        self._original, self._correction, self._form, self._is_corrected = (
            original,
            correction,
            form,
            is_corrected,
        )

    @cached_property
    def shape(self) -> FieldSet:
        return self._original.shape | FieldSet(self._form.field_set.names)

    def _create_child(self, key: str | int) -> SymbolicValue:
        old_value, form_fields = self._original.get_child(key), self._form.field_set.names
        if isinstance(key, int) or (form_fields and key not in form_fields):
            return old_value
        new_value = self._correction.get_child(key)
        is_replaced = all_of(self._is_corrected, new_value["present"])
        merged = CorrectedObject(self._formula, old_value, new_value, self._form.get_child(key), TRUE)
        return choose_first(
            self._formula,
            [
                (all_of(is_replaced, old_value["object"], new_value["object"]), merged),
                (is_replaced, new_value),
            ],
            old_value,
        )


class MixedObject(_DerivedObject):
    """An object each of whose fields comes, independently of the others, from any one of `sources`."""

    def __init__(self, formula: Formula, sources: Sequence[SymbolicValue]) -> None:
        super().__init__(formula)
        self._sources = sources

    @cached_property
    def shape(self) -> FieldSet:
        return reduce(or_, (source.shape for source in self._sources))

    def _create_child(self, key: str | int) -> SymbolicValue:
        return choose_any(self._formula, [(TRUE, source.get_child(key)) for source in self._sources])


class ValidatedValue(SymbolicValue):
    """A `value` that was validated against `schema_view`, so that schema's fields count as declared."""

    def __init__(self, value: SymbolicValue, schema_view: SchemaView) -> None:
        super().__init__(declared=TRUE)
        self._value, self._schema_view = value, schema_view

    @cached_property
    def shape(self) -> FieldSet:
        value_fields, schema_fields = self._value.shape, self._schema_view.field_set
        return FieldSet(
            value_fields.names | schema_fields.names,
            min(value_fields.extra_fields, schema_fields.extra_fields),
        )

    def _create_attribute(self, attribute: str) -> Term:
        return self._value[attribute]

    def _evaluate_query(
        self, cache_key: Hashable, evaluate: Callable[[SymbolicValue], SymbolicValue]
    ) -> SymbolicValue:
        return self._value.evaluate_query(cache_key, evaluate)

    def _create_child(self, key: str | int) -> SymbolicValue:
        child, schema_view = self._value.get_child(key), self._schema_view.get_child(key)
        return ValidatedValue(child, schema_view) if schema_view.is_described else child
