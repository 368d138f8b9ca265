"""The stored JSON form of a pydantic type: its aliased, computed and generated fields, and its keys."""

import contextlib
import functools
import json
from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter, ValidationError

from neuron_core.schema.traversal import KeyPath
from neuron_core.serialization.decimals import validate_losslessly
from neuron_core.serialization.json_values import copy_as_json

_FIELD_TYPES = ("typed-dict-field", "dataclass-field", "model-field")
_EXTRA_FIELD_ERRORS = ("extra_forbidden", "unexpected_keyword_argument")


def list_aliases(adapter: TypeAdapter[Any]) -> list[tuple[str, KeyPath]]:
    """Return the name of each field in `adapter`, at any depth, with the path of each of its aliases."""
    aliases = []
    for name, node in _iter_core_schemas(adapter.core_schema):
        if node.get("type") in _FIELD_TYPES and (alias := node.get("validation_alias")):
            paths = [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
            aliases += [(node.get("name", name), tuple(path)) for path in paths]
    return aliases


@functools.lru_cache(maxsize=1024)
def map_alternative_paths(adapter: TypeAdapter[Any]) -> dict[str, list[KeyPath]]:
    """Map the JSON Schema key of each aliased field in `adapter` to its other aliases and its name."""
    paths_by_name: dict[str, list[KeyPath]] = {}
    for name, path in list_aliases(adapter):
        paths_by_name.setdefault(name, []).append(path)
    alternatives = {}
    for name, paths in paths_by_name.items():
        key = next((str(path[0]) for path in paths if len(path) == 1), name)
        alternatives[key] = [path for path in dict.fromkeys([*paths, (name,)]) if path != (key,)]
    return alternatives


@functools.lru_cache(maxsize=1024)
def find_generated_keys(adapter: TypeAdapter[Any]) -> frozenset[str]:
    """Return the names and aliases of the fields in `adapter` that have a `default_factory`."""
    names = {
        node.get("name", name)
        for name, node in _iter_core_schemas(adapter.core_schema)
        if node.get("type") in _FIELD_TYPES and "default_factory" in node["schema"]
    }
    return frozenset(names | {str(path[0]) for name, path in list_aliases(adapter) if name in names})


def validate_stored_form(adapter: TypeAdapter[Any], value: Any, **options: Any) -> Any:
    """Validate the JSON `value` as `validate_losslessly` does, and accept all that pydantic itself writes.

    Pydantic cannot read back a computed field if `extra="forbid"`, or a key such as "1" for a plain `Enum`.

    Raises:
        pydantic.ValidationError: `value` is invalid.
    """
    try:
        return validate_losslessly(adapter, value, **options)
    except ValidationError as error:
        without_computed = _remove_computed_fields(adapter, value, error)
        with_parsed_keys = _parse_rejected_keys(without_computed, error)
        if with_parsed_keys == value:
            raise
    if with_parsed_keys == without_computed:
        return validate_losslessly(adapter, without_computed, **options)
    return adapter.validate_python(with_parsed_keys, strict=False, **options)


def omit_computed_fields(adapter: TypeAdapter[Any], value: Any) -> Any:
    """Return the JSON `value` without the computed fields that `adapter` forbids as extra fields."""
    try:
        if _find_computed_keys(adapter):
            validate_losslessly(adapter, value)
    except ValidationError as error:
        return _remove_computed_fields(adapter, value, error)
    return value


def _remove_computed_fields(adapter: TypeAdapter[Any], value: Any, error: ValidationError) -> Any:
    value = copy_as_json(value)
    for detail in error.errors():
        if detail["type"] in _EXTRA_FIELD_ERRORS and detail["loc"][-1] in _find_computed_keys(adapter):
            parent = functools.reduce(_follow_location, detail["loc"][:-1], value)
            if isinstance(parent, dict):
                parent.pop(detail["loc"][-1], None)
    return value


def _parse_rejected_keys(value: Any, error: ValidationError) -> Any:
    value = copy_as_json(value)
    locations = [
        detail["loc"][:-1]
        for detail in error.errors()
        if detail["type"] in ("enum", "literal_error") and detail["loc"][-1:] == ("[key]",)
    ]
    for *path, key in sorted(locations, key=len, reverse=True):
        parent = functools.reduce(_follow_location, path, value)
        with contextlib.suppress(ValueError, TypeError, LookupError):
            parsed_key = json.loads(str(key))
            if isinstance(parsed_key, int | float):
                parent[parsed_key] = parent[key]
                del parent[key]
    return value


def _follow_location(value: Any, key: str | int) -> Any:
    try:
        return value[key]
    except LookupError, TypeError:  # `key` is the name of a union's member.
        return value


@functools.lru_cache(maxsize=1024)
def _find_computed_keys(adapter: TypeAdapter[Any]) -> frozenset[str]:
    return frozenset(
        key
        for _, node in _iter_core_schemas(adapter.core_schema)
        if node.get("type") == "computed-field"
        for key in (node["property_name"], node.get("alias", node["property_name"]))
    )


def _iter_core_schemas(node: Any, key: Any = None) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each dict in the core schema `node`, with the key under which its parent holds it."""
    if isinstance(node, list | tuple):
        for item in node:
            yield from _iter_core_schemas(item)
    elif isinstance(node, dict):
        yield key, node
        for child_key, child in node.items():
            if not (child_key == "default" and node.get("type") == "default"):
                yield from _iter_core_schemas(child, child_key)
