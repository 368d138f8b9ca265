"""The normalized arguments of a tool call: the one value that rules, approvers and the tool all get."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

from neuron_core.schema.schema_view import SchemaView
from neuron_core.schema.traversal import KeyPath
from neuron_core.schema.validation import find_violation
from neuron_core.serialization.decimals import ExactFloat, fraction_to_number
from neuron_core.serialization.json_values import copy_as_json

_ABSENT = object()


class InvalidArgumentsError(ValueError):
    """A tool's annotations or validators reject the arguments of a call."""


@dataclass(frozen=True, slots=True)
class NormalizedArguments:
    """The arguments of a call after validation, as JSON.

    Attributes:
        values: The arguments, under the names in the tool's schema, with defaults and validators applied.
        defaulted_paths: The paths that the caller omitted. Those whose default is None are not in `values`.
    """

    values: dict[str, Any]
    defaulted_paths: frozenset[KeyPath] = frozenset()

    def is_equivalent(self, other: NormalizedArguments, ignored_paths: Iterable[KeyPath] = ()) -> bool:
        """Return whether `other` has the same values, apart from `ignored_paths`.

        A field that both callers omitted is ignored too, since a `default_factory` may differ on each call.
        """
        ignored = {*ignored_paths, *(self.defaulted_paths & other.defaulted_paths)}
        defaulted = self.defaulted_paths | other.defaulted_paths

        def are_equivalent(first: Any, second: Any, path: KeyPath) -> bool:
            if path in ignored:
                return True
            if isinstance(first, dict) and isinstance(second, dict):
                return all(
                    are_equivalent(first.get(key, _ABSENT), second.get(key, _ABSENT), (*path, key))
                    for key in first.keys() | second.keys()
                )
            if isinstance(first, list) and isinstance(second, list):
                return len(first) == len(second) and all(
                    are_equivalent(item, second[index], (*path, index)) for index, item in enumerate(first)
                )
            if first is _ABSENT or second is _ABSENT:
                return path in defaulted and None in (first, second)
            return are_equal(first, second)

        return are_equivalent(self.values, other.values, ())

    def copy_defaults(self, source: NormalizedArguments, paths: Iterable[KeyPath]) -> NormalizedArguments:
        """Return these arguments with the value of `source` at each of `paths` that both callers omitted."""
        values = copy_as_json(self.values)
        for path in self.defaulted_paths & source.defaulted_paths & set(paths):
            parent, value = _get_value(values, path[:-1]), _get_value(source.values, path)
            if isinstance(parent, dict) and value is not _ABSENT:
                parent[path[-1]] = value
        return NormalizedArguments(values, self.defaulted_paths)

    def find_changed_defaults(self, other: NormalizedArguments) -> list[KeyPath]:
        """Return the defaulted paths at which `other` has a different value."""
        return [
            path
            for path in self.defaulted_paths
            if not are_equal(_get_value(self.values, path), _get_value(other.values, path))
        ]


def are_equal(first: Any, second: Any) -> bool:
    """Return whether two JSON values are equal. Numbers are compared by all of their decimal digits."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(are_equal(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(are_equal, first, second, strict=True))
    if isinstance(first, bool) or isinstance(second, bool):
        return first is second
    if isinstance(first, int | float) and isinstance(second, int | float):
        return Decimal(repr(first)) == Decimal(repr(second))
    return bool(first == second)


def apply_schema_defaults(schema: dict[str, Any], arguments: dict[str, Any]) -> NormalizedArguments:
    """Return `arguments` with each valid `default` of the JSON Schema `schema` added, at any depth."""
    defaulted_paths: set[KeyPath] = set()
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}

    def add_defaults(view: SchemaView, value: Any, path: KeyPath) -> Any:
        if not (isinstance(value, dict | list) and view.is_described):
            return value
        if isinstance(value, list):
            return [
                add_defaults(view.get_child(index), item, (*path, index)) for index, item in enumerate(value)
            ]
        members = [subschema for subschema in view.subschemas if "properties" in subschema]
        if members[1:]:  # For a union, use only the members that `value` matches.
            members = [member for member in members if not find_violation(member | definitions, value)]
        defaults = {
            name: field["default"]
            for member in members
            for name, field in member["properties"].items()
            if name not in value
            and isinstance(field, dict)
            and "default" in field
            and not find_violation(field | definitions, field["default"])
        }
        defaulted_paths.update((*path, name) for name in defaults)
        value = value | {name: default for name, default in defaults.items() if default is not None}
        return {name: add_defaults(view.get_child(name), item, (*path, name)) for name, item in value.items()}

    values = add_defaults(SchemaView.from_schema(schema), arguments, ())
    return NormalizedArguments(values, frozenset(defaulted_paths))


def iter_fractions(value: Any, path: KeyPath = ()) -> Iterator[list[Any]]:
    """Yield the path and the text of each fraction in `value` that storing or validating it would round."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iter_fractions(item, (*path, key))
    elif isinstance(value, ExactFloat) and value.fraction is not None:
        yield [list(path), str(value.fraction)]


def restore_fractions(arguments: dict[str, Any], fractions: list[list[Any]]) -> dict[str, Any]:
    """Return `arguments` with each of `fractions`, from `iter_fractions`, that has only become a float.

    A rounded `Decimal`, and a number that a validator or an approver has changed, stay as they are.
    """
    restored: dict[str, Any] = copy_as_json(arguments)
    for path, text in fractions:
        number, exact = _get_value(arguments, path), fraction_to_number(Fraction(text))
        if are_equal(number, float(exact)):
            _get_value(restored, path[:-1])[path[-1]] = ExactFloat(repr(number), Fraction(text))
    return restored


def _get_value(value: Any, path: KeyPath) -> Any:
    try:
        for key in path:
            value = value[key]
    except LookupError, TypeError:
        return _ABSENT
    return value
