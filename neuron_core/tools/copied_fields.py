"""Detects the fields of a function's result that are objects from its arguments, for taint tracking.

Equality would not do: a function that looks up an account may find the very number that a model has read.
Identity tells that from a copy, but only before the result is converted to JSON.
"""

import dataclasses
from collections.abc import Awaitable, Iterator, Mapping
from contextvars import ContextVar
from enum import Enum
from typing import Any

from pydantic import BaseModel

from neuron_core.tools.base import ToolResult

# The metadata key of a result's copied fields, each as a list of keys without list indexes.
COPIED_FIELDS = "copied_fields"
# Whether function tools report their copied fields. A host sets it only if a guarantee needs them.
reports_copied_fields: ContextVar[bool] = ContextVar("reports_copied_fields", default=False)
# CPython has one object for each integer up to this.
_MAX_CACHED_INTEGER = 1024


def iter_leaves(value: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each scalar in `value`, after the keys that lead to it. List indexes are omitted."""
    # The third item has the ids of the enclosing containers, since a user's object can contain itself.
    pending: list[tuple[tuple[str, ...], Any, tuple[int, ...]]] = [((), value, ())]
    while pending:
        keys, value, ancestor_ids = pending.pop()
        if id(value) in ancestor_ids:
            continue
        ancestor_ids = (*ancestor_ids, id(value))
        if isinstance(value, BaseModel):
            value = dict(value)
        elif dataclasses.is_dataclass(value):
            value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            pending += [((*keys, str(key)), child, ancestor_ids) for key, child in value.items()]
        elif isinstance(value, list | tuple | set | frozenset):
            pending += [(keys, child, ancestor_ids) for child in value]
        else:
            yield keys, value


async def add_copied_fields(arguments: Any, call: Awaitable[ToolResult]) -> ToolResult:
    """Await `call`, and add the fields of its result that are objects from `arguments` to its metadata."""
    # They are collected first, and kept alive, because the function may remove them from its arguments.
    argument_leaves = {id(leaf): leaf for _, leaf in iter_leaves(arguments) if not is_interned(leaf)}
    result = await call
    fields = sorted({keys for keys, leaf in iter_leaves(result.output) if id(leaf) in argument_leaves})
    return (
        dataclasses.replace(result, metadata={**result.metadata, COPIED_FIELDS: fields}) if fields else result
    )


def is_interned(value: Any) -> bool:
    """Return whether Python has one object for all values that equal `value`, so identity shows nothing."""
    if isinstance(value, str):
        return len(value) <= 1
    if isinstance(value, int):
        return abs(value) <= _MAX_CACHED_INTEGER
    return value is None or isinstance(value, Enum)
