"""Converts Python values to plain JSON types within size and depth limits, and formats them as text."""

import contextlib
import dataclasses
import enum
import itertools
import json
import math
from collections import deque
from collections.abc import Iterator, Mapping, MappingView, Set
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter
from pydantic_core import to_jsonable_python

from neuron_core.serialization.decimals import ExactFloat, decimal_to_number, restore_decimals

MAX_DEPTH = 64
# The maximum size of one payload or record, as JSON.
MAX_BYTES = 4 * 1024 * 1024
# How many items are read from an iterator, which may be infinite. This many exceed the size limits.
MAX_ITEMS = 1_000_000
# Python refuses to print an integer of more than 4,300 digits.
_MAX_INTEGER_BITS = 14_000


class NotJsonError(ValueError):
    """A value cannot be represented in JSON.

    Attributes:
        problem: The predicate of the message, such as "is not valid Unicode text".
        include_path: Whether `path` is collected. It is not for limits on the whole value.
        path: The keys and indexes from the root to the invalid value.
    """

    def __init__(self, problem: str, *, include_path: bool = True) -> None:
        super().__init__(problem)
        self.problem = problem
        self.include_path = include_path
        self.path: list[str | int] = []

    def __str__(self) -> str:
        return f'"{format_json_path(self.path)}" {self.problem}' if self.path else f"it {self.problem}"


def copy_as_json(
    value: Any, max_bytes: float = math.inf, *, convert: bool = False, decimals_as_numbers: bool = False
) -> Any:
    """Return a deep copy of `value` in plain JSON types.

    Pydantic models, dataclasses, enums, mappings and tuples are always converted.

    Args:
        value: The value to copy.
        max_bytes: A limit on the estimated size of the encoded JSON.
        convert: Whether to also convert any other type that pydantic can serialize, such as a date, a
            `Decimal` or a set.
        decimals_as_numbers: Whether a `Decimal` becomes a number instead of a string.

    Raises:
        NotJsonError: Part of `value` cannot be converted, or it is too large or too deeply nested.
    """
    return _JsonCopier(max_bytes, convert, decimals_as_numbers).copy_value(value, 0)


class _JsonCopier:
    def __init__(self, max_bytes: float, convert: bool, decimals_as_numbers: bool) -> None:
        self._max_bytes = max_bytes
        self._convert, self._decimals_as_numbers = convert, decimals_as_numbers
        self._byte_count = 0

    def copy_value(self, value: Any, depth: int) -> Any:
        """Copy `value`, which is nested `depth` levels deep, and add its size to the running total."""
        value_type = type(value)
        self._byte_count += len(value) + 3 if value_type is str else 4
        if self._byte_count > self._max_bytes:
            raise NotJsonError(
                f"is larger than the limit of {self._max_bytes:,.0f} bytes. Keep the data elsewhere and "
                "return a reference to it",
                include_path=False,
            )
        if value_type is str:
            if not value.isascii():
                try:
                    self._byte_count += len(value.encode()) - len(value)
                except UnicodeEncodeError:
                    raise NotJsonError("is not valid Unicode text") from None
            return value
        if value_type is float or value_type is ExactFloat:
            if not math.isfinite(value):
                raise NotJsonError(
                    f"is {json.dumps(value)}, which JSON cannot hold. Use a finite number or null"
                )
            return value
        if value_type is int and value.bit_length() > _MAX_INTEGER_BITS:
            raise NotJsonError("is an integer too long for JSON. Use a string")
        if value_type is int or value_type is bool or value is None:
            return value
        if depth >= MAX_DEPTH:
            raise NotJsonError(
                f"is nested more than {MAX_DEPTH} deep, or contains itself", include_path=False
            )
        if value_type is not dict and value_type is not list:
            return self.copy_value(
                _convert_to_builtin(value, self._convert, self._decimals_as_numbers), depth
            )
        key: Any = None
        try:
            if value_type is list:
                items = []
                for key in range(len(value)):
                    items.append(self.copy_value(value[key], depth + 1))
                return items
            fields = {}
            for key, item in value.items():
                fields[self._copy_key(key)] = self.copy_value(item, depth + 1)
            return fields
        except NotJsonError as error:
            if error.include_path:
                error.path.insert(0, key if value_type is list else ascii(str(key))[1:-1])
            raise

    def _copy_key(self, key: Any) -> str:
        name = self.copy_value(key, 0)
        if self._convert and isinstance(key, tuple):
            (name,) = to_jsonable_python({key: None}, serialize_unknown=True)
        if isinstance(name, list | dict):
            raise NotJsonError("is a key that is not a string")
        return name if isinstance(name, str) else json.dumps(name)


def _convert_to_builtin(value: Any, convert: bool, decimals_as_numbers: bool) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, BaseModel):
        data = value.model_dump(mode="json")
        return restore_decimals(data, value.model_dump()) if decimals_as_numbers else data
    if decimals_as_numbers and isinstance(value, Decimal):
        return decimal_to_number(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if convert:
        # Sort a set if possible, because its iteration order differs between processes.
        if isinstance(value, Set):
            with contextlib.suppress(TypeError):
                return sorted(value)
        if isinstance(value, Set | deque | range | MappingView | Iterator):
            return list(itertools.islice(value, MAX_ITEMS))  # type: ignore[arg-type]
        with contextlib.suppress(ValueError):
            return to_jsonable_python(value)
        # Pydantic serializes some types, such as PurePath, only through an adapter for that type.
        with contextlib.suppress(PydanticUserError, ValueError):
            return TypeAdapter(type(value)).dump_python(value, mode="json")
    raise NotJsonError(
        f"is of type {type(value).__name__}, which is not JSON. "
        "Use strings, numbers, booleans, lists, dicts or None"
    )


def iter_leaves(value: Any, *, include_keys: bool) -> Iterator[Any]:
    """Yield each scalar in the JSON `value`, and also each object key if `include_keys` is true."""
    if isinstance(value, dict):
        value = [*(value if include_keys else ()), *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from iter_leaves(item, include_keys=include_keys)
    else:
        yield value


def format_json_path(path: list[str | int]) -> str:
    """Format a path such as `["items", 0, "price"]` as `items[0].price`."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")


def to_canonical_json(value: Any) -> str:
    """Encode `value` so that equal JSON values give the same text: keys are sorted, and 5.0 is 5."""
    return json.dumps(_normalize_integral_floats(value), sort_keys=True, separators=(",", ":"))


def _normalize_integral_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _normalize_integral_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_normalize_integral_floats(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def format_excerpt(value: Any, max_length: int = 200) -> str:
    """Format `value` as one line of JSON, truncated with "..." after `max_length` characters."""
    text = json.dumps(
        value,
        ensure_ascii=False,
        default=lambda non_json_value: (
            float(non_json_value) if isinstance(non_json_value, Decimal) else repr(non_json_value)
        ),
    )
    return text if len(text) <= max_length else f"{text[:max_length]}..."
