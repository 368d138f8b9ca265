"""Converts between the Python values that a function gets and the JSON that its rules and approvers read.

Pydantic's serialization is not used, because serializers, `exclude` and serialization aliases would show a
rule something other than the attribute that the function reads.
"""

import contextlib
import copy
import dataclasses
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Set
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr, TypeAdapter
from pydantic.fields import FieldInfo

from neuron_core.schema.schema_view import SchemaView
from neuron_core.schema.stored_fields import list_aliases
from neuron_core.schema.traversal import KeyPath
from neuron_core.serialization.decimals import validate_losslessly
from neuron_core.serialization.json_values import copy_as_json, format_json_path, to_canonical_json
from neuron_core.tools.arguments import InvalidArgumentsError, NormalizedArguments, are_equal

_ABSENT: Any = object()
_SECRET_TYPES = (Secret, SecretStr, SecretBytes)


class ArgumentConverter:
    """Converts the values that `adapter` validates. `schema` is its JSON Schema, which names the fields."""

    def __init__(self, adapter: TypeAdapter[Any], schema: dict[str, Any]) -> None:
        self._view = SchemaView.from_schema(schema)
        # A `TypedDict` has no class at run time, so its aliases are looked up by the name of the field.
        self._aliases: defaultdict[str, list[str]] = defaultdict(list)
        for name, path in list_aliases(adapter):
            self._aliases[name].append(str(path[0]))

    def to_json(self, typed: Any, proposed: dict[str, Any]) -> NormalizedArguments:
        """Return the JSON form of `typed`, which was validated from `proposed`.

        Raises:
            InvalidArgumentsError: An argument is a number that is not finite.
        """
        defaulted_paths: set[KeyPath] = set()
        values = self._dump(typed, proposed, self._view, (), defaulted_paths)
        return NormalizedArguments(values, frozenset(defaulted_paths))

    def restore(self, typed: Any, proposed: dict[str, Any], stored: dict[str, Any]) -> Any:
        """Return `typed` with the `stored` value wherever it differs, without running a validator.

        A difference comes from a `default_factory`, a validator that is not deterministic, or changed code.

        Raises:
            InvalidArgumentsError: `stored` cannot be converted to the types in `typed`.
        """
        with contextlib.suppress(ValueError, TypeError, LookupError):
            restored = self._restore(typed, self.to_json(typed, proposed).values, stored, self._view)
            if are_equal(self.to_json(restored, proposed).values, stored):
                return restored
        raise InvalidArgumentsError("its validators no longer give the values that were checked")

    def _dump(
        self, value: Any, proposed: Any, view: SchemaView, path: KeyPath, defaulted_paths: set[KeyPath]
    ) -> Any:
        """Return `value` as JSON, or `_ABSENT` for a default that has no JSON form or is a secret."""
        if isinstance(value, RootModel):
            value = value.root
        if isinstance(value, _SECRET_TYPES):
            if proposed is _ABSENT:
                return _ABSENT
            value = value.get_secret_value()
        if (fields := self._list_fields(value, view)) is not None:
            data = {}
            proposed_fields = proposed if isinstance(proposed, dict) else {}
            for key, name, item in [*fields, *_list_computed_fields(value, proposed_fields)]:
                spellings = (key, name, *self._aliases.get(name, ()))
                proposed_item = next((proposed_fields[k] for k in spellings if k in proposed_fields), _ABSENT)
                if isinstance(value, BaseModel):
                    is_defaulted = name not in (*value.model_fields_set, *type(value).model_computed_fields)
                else:
                    has_defaults = not path or dataclasses.is_dataclass(value)
                    is_defaulted = has_defaults and isinstance(proposed, dict) and proposed_item is _ABSENT
                item = self._dump(item, proposed_item, view.get_child(key), (*path, key), defaulted_paths)
                if is_defaulted:
                    defaulted_paths.add((*path, key))
                if item is not _ABSENT and not (is_defaulted and item is None):
                    data[key] = item
            return data
        if isinstance(value, list | tuple | deque | Set):
            originals = dict(enumerate(proposed)) if isinstance(proposed, list) else {}
            items = [
                self._dump(
                    item,
                    originals.get(index, _ABSENT),
                    view.get_child(index),
                    (*path, index),
                    defaulted_paths,
                )
                for index, item in enumerate(_order_items(value))
            ]
            return _ABSENT if any(item is _ABSENT for item in items) else items
        if isinstance(value, float | Decimal) and not math.isfinite(value) and proposed is not _ABSENT:
            raise InvalidArgumentsError(f'"{format_json_path(list(path))}" is {value}, which is not finite')
        if not isinstance(value, Iterator):  # Reading an iterator would leave the function an empty one.
            with contextlib.suppress(Exception):  # Converting a user's object runs the user's code.
                return copy_as_json(value, convert=True, decimals_as_numbers=True)
        return proposed

    def _restore(self, value: Any, current: Any, stored: Any, view: SchemaView) -> Any:
        if are_equal(current, stored):
            return value
        if isinstance(value, RootModel):
            return value.model_copy(update={"root": self._restore(value.root, current, stored, view)})
        if (fields := self._list_fields(value, view)) is not None and isinstance(stored, dict):
            changes = {
                name: self._restore(item, current.get(key), stored.get(key), view.get_child(key))
                for key, name, item in fields
                if not are_equal(current.get(key), stored.get(key))
            }
            if isinstance(value, Mapping):
                return {**value, **changes}
            value = copy.copy(value)
            for name, item in changes.items():
                object.__setattr__(value, name, item)  # `setattr` fails if frozen, and may validate.
            return value
        if type(value) in (list, tuple) and isinstance(stored, list) and len(value) == len(stored):
            return type(value)(
                self._restore(item, current[index], stored[index], view.get_child(index))
                for index, item in enumerate(value)
            )
        if stored is None:
            return None
        # `value` is a scalar, such as a UUID or a date, whose type has none of the user's validators.
        if value is None or isinstance(stored, dict | list):
            raise TypeError("the type of the stored value is unknown")
        return validate_losslessly(TypeAdapter(type(value)), stored)

    def _list_fields(self, value: Any, view: SchemaView) -> list[tuple[str, Any, Any]] | None:
        """Return the JSON key, Python name and value of each field, or None if `value` is not an object."""
        if isinstance(value, BaseModel):
            # An extra field comes first, so that it cannot hide a declared field that has the same key.
            return [(name, name, item) for name, item in (value.model_extra or {}).items()] + [
                (_get_schema_key(name, field), name, vars(value)[name])
                for name, field in type(value).model_fields.items()
                if name in vars(value)
            ]
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        if not isinstance(value, Mapping):
            return None
        schema_keys = view.field_set.names
        return [
            (
                next((key for key in (name, *self._aliases.get(name, ())) if key in schema_keys), None)
                or next(iter(copy_as_json({name: None}, convert=True))),
                name,
                item,
            )
            for name, item in value.items()
        ]


def _list_computed_fields(value: Any, proposed: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    """Return the computed fields of `value` for which `proposed` has a value, which the function ignores."""
    fields = type(value).model_computed_fields if isinstance(value, BaseModel) else {}
    return [
        (key, name, getattr(value, name))
        for name, field in fields.items()
        for key in dict.fromkeys((field.alias, name))
        if key and key in proposed
    ]


def _order_items(collection: Any) -> list[Any]:
    """Return the items of `collection`. A set is sorted, because its order differs between processes."""
    if not isinstance(collection, Set):
        return list(collection)
    try:
        return sorted(collection)
    except TypeError:
        return sorted(collection, key=lambda item: to_canonical_json(copy_as_json(item, convert=True)))


def _get_schema_key(name: str, field: FieldInfo) -> str:
    """Return the key of `field` in the validation schema: its first alias that is not a nested path."""
    alias = field.validation_alias
    for choice in getattr(alias, "choices", [alias]):
        if len(path := getattr(choice, "path", [choice])) == 1 and isinstance(path[0], str):
            return path[0]
    return name
