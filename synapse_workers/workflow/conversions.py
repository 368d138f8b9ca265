"""Finds what pydantic's validation changes in a payload on its way to a function or a child workflow."""

import contextlib
from collections.abc import Iterable, Iterator
from datetime import datetime, time, timedelta
from decimal import Decimal
from functools import cache
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

from pydantic import AnyUrl, TypeAdapter

from neuron_core.conditions.interpreter import follow_path
from neuron_core.conditions.tree import FieldPath
from neuron_core.schema.stored_fields import map_alternative_paths
from neuron_core.serialization.json_values import copy_as_json, format_excerpt, format_json_path
from neuron_core.tools.arguments import are_equal
from synapse_workers.payloads import Payload
from synapse_workers.redaction import redact_secrets
from synapse_workers.workflow.guarantees import strip_indexes

ABSENT: Any = object()


class ValueChange(NamedTuple):
    """A field for which a function gets another value than the payload has.

    Attributes:
        path: The field's path in the payload.
        before: The payload's value, or `ABSENT`.
        after: The function's value.
        is_from_alias: The payload may have supplied `after` under another name of the same field.
    """

    path: FieldPath
    before: Any
    after: Any
    is_from_alias: bool = False

    @property
    def is_replacement(self) -> bool:
        """Whether the payload has a value, which differs by more than the order of its items."""
        if isinstance(self.before, list) and isinstance(self.after, list):
            return sorted(map(repr, self.before)) != sorted(map(repr, self.after))
        return self.before is not ABSENT

    def is_read_by(self, paths: Iterable[FieldPath]) -> bool:
        """Return whether one of `paths` may denote this field, which a window or a fan-out may have moved."""
        names = strip_indexes(self.path)
        return any(
            read_names[-1] in names or names[-1] in read_names
            for read_names in map(strip_indexes, paths)
            if read_names
        )

    def __str__(self) -> str:
        name = strip_indexes(self.path)[-1]
        before, after = (
            "nothing" if value is ABSENT else format_excerpt(redact_secrets({name: value})[name], 60)
            for value in (self.before, self.after)
        )
        return f'validation changes "{format_json_path(list(self.path))}" from {before} to {after}'


def find_changes(before: Payload, after: Payload, adapters: Iterable[TypeAdapter[Any]]) -> list[ValueChange]:
    """Return the fields in which `after`, the result of validating `before` with `adapters`, differs.

    A field with aliases is compared under each of its names, since a condition may read any of them.
    """
    alternatives = {
        key: paths for adapter in adapters for key, paths in map_alternative_paths(adapter).items()
    }

    def compare(old: Any, new: Any, path: FieldPath, is_from_alias: bool) -> Iterator[ValueChange]:
        if isinstance(old, dict) and isinstance(new, dict):
            for key, item in new.items():
                old_items = {keys: get_value(old, keys) for keys in ((key,), *alternatives.get(key, ()))}
                for keys, old_item in old_items.items():
                    has_other = any(old_items[other] is not ABSENT for other in old_items if other != keys)
                    if old_item is not ABSENT or len(keys) == 1:
                        is_synonym = old_item is ABSENT and keys != (key,)
                        yield from compare(
                            old_item, item, (*path, *keys), is_from_alias or has_other or is_synonym
                        )
        elif isinstance(old, list) and isinstance(new, list) and _are_items_aligned(old, new):
            for index, item in enumerate(new):
                yield from compare(old[index], item, (*path, index), is_from_alias)
        elif old is ABSENT or not denote_same_value(old, new):
            yield ValueChange(path, old, new, is_from_alias)

    return list(compare(before, after, (), False))


def apply_changes(payload: Payload, changes: Iterable[ValueChange]) -> Payload:
    """Return a copy of `payload` with the new value of each of `changes`."""
    changed: Payload = copy_as_json(payload)
    for change in changes:
        with contextlib.suppress(TypeError, IndexError):  # An earlier change has replaced its parent.
            get_value(changed, change.path[:-1])[change.path[-1]] = copy_as_json(change.after)
    return changed


def get_value(payload: Any, path: FieldPath) -> Any:
    """Return the value at `path` in `payload`, or `ABSENT`."""
    value, depth = follow_path(payload, path)
    return value if depth == len(path) else ABSENT


def denote_same_value(before: Any, after: Any) -> bool:
    """Return whether `after` is `before` in another notation, such as 19.9 for "19.90"."""
    if are_equal(before, after) or (isinstance(before, float) and type(after) is float and before == after):
        return True
    if isinstance(after, bool):
        types: tuple[type, ...] = (bool,)
    elif isinstance(after, int | float):
        types = (Decimal,)
    elif isinstance(before, str) and isinstance(after, str):
        types = (datetime, time, timedelta, UUID, AnyUrl, PurePath)
    else:
        types = (datetime, timedelta)
    for value_type in types:
        adapter = _get_adapter(value_type)
        with contextlib.suppress(ValueError, TypeError):
            if are_equal(
                copy_as_json(adapter.validate_python(before), convert=True, decimals_as_numbers=True), after
            ):
                return True
    return False


_get_adapter = cache(TypeAdapter)


def _are_items_aligned(before: list[Any], after: list[Any]) -> bool:
    is_reordered = before != after and sorted(map(repr, before)) == sorted(map(repr, after))
    return len(before) == len(after) and not is_reordered
