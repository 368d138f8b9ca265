"""A tree-walking interpreter for the condition language.

Arithmetic is exact: each number is converted to the fraction that its decimal text denotes, so `0.1 + 0.2 ==
0.3` is true here, as it is in the Z3 encoding. Values are never coerced: an operand of the wrong type raises
`EvaluationError` instead of giving False. A string in ISO 8601 form is a date, a local time or an instant,
and compares by the time that it denotes.
"""

import math
import operator
import reprlib
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import compress
from typing import Any

from neuron_core.conditions.date_functions import DATE_FUNCTIONS, apply_date_function
from neuron_core.conditions.tree import (
    Aggregation,
    Constant,
    FieldPath,
    FieldReference,
    LoopVariable,
    Node,
    Operation,
    PresenceTest,
    format_field_path,
)
from neuron_core.error_text import find_closest_match
from neuron_core.errors import SynapseError
from neuron_core.serialization.dates import DateKind, DateValue, are_dates_text, parse_date_value
from neuron_core.serialization.decimals import ExactFloat

ORDERING_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
_NUMBER_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": Fraction, "//": operator.floordiv,
    "%": operator.mod, "abs": abs, "min": min, "max": max, **ORDERING_OPERATORS,
}  # fmt: skip
_STRING_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add, "lower": str.lower, "upper": str.upper, "startswith": str.startswith,
    "endswith": str.endswith, **ORDERING_OPERATORS,
}  # fmt: skip
_EXTREMA: dict[str, Callable[..., Any]] = {"min": min, "max": max}


class EvaluationError(SynapseError):
    """An expression read a missing field, got an operand of the wrong type, or divided by zero."""


def get_json_type(value: object) -> str:
    """Return the JSON type name of `value`, or its Python class name if it is not a JSON value."""
    match value:
        case None:
            return "null"
        case bool():
            return "boolean"
        case int() | float() | Fraction() | Decimal():
            return "number"
        case str():
            return "string"
        case list() | tuple():
            return "array"
        case Mapping():
            return "object"
    return type(value).__name__


def to_rational(number: int | float | Fraction | Decimal) -> int | Fraction:
    """Convert `number` to the integer or fraction that its decimal text denotes.

    Raises:
        EvaluationError: `number` is infinite or NaN.
    """
    if isinstance(number, int | Fraction):
        return number
    if isinstance(number, ExactFloat) and number.fraction is not None:
        return number.fraction
    if not math.isfinite(number):
        raise EvaluationError(f"{number} is not a finite number")
    return Fraction(str(number))


def parse_day_ordinal(value: object) -> int | None:
    """Return the day ordinal of an ISO 8601 date or datetime string, or None for any other `value`."""
    return parsed.day if (parsed := parse_date_value(value)) else None


def evaluate_node(node: Node, payload: Mapping[str, Any], loop_items: tuple[Any, ...] = ()) -> Any:
    """Return the value of `node`. The results of arithmetic are integers or fractions.

    Args:
        node: The syntax tree to evaluate.
        payload: The data that field references read.
        loop_items: The current item of each enclosing loop, outermost first.

    Raises:
        EvaluationError: A field is missing, an operand has the wrong type, or a divisor is zero.
    """
    match node:
        case Constant(value):
            return value
        case FieldReference(path):
            return _read_field(payload, path)
        case PresenceTest(path):
            return follow_path(payload, path)[1] == len(path)
        case LoopVariable(level, path, name):
            return _read_field({name: loop_items[level]}, (name, *path))
        case Aggregation():
            return _evaluate_aggregation(node, payload, loop_items)
        case Operation("has", (LoopVariable(level, path),)):
            return follow_path(loop_items[level], path)[1] == len(path)
        case Operation("and", operands):
            return all(evaluate_boolean(operand, payload, loop_items) for operand in operands)
        case Operation("or", operands):
            return any(evaluate_boolean(operand, payload, loop_items) for operand in operands)
        case Operation("not", (operand,)):
            return not evaluate_boolean(operand, payload, loop_items)
        case Operation("if", (test, then, otherwise)):
            return evaluate_node(
                then if evaluate_boolean(test, payload, loop_items) else otherwise, payload, loop_items
            )
    return _apply_operator(node, [evaluate_node(operand, payload, loop_items) for operand in node.operands])


def evaluate_boolean(node: Node, payload: Mapping[str, Any], loop_items: tuple[Any, ...] = ()) -> bool:
    """Evaluate `node` as `evaluate_node` does, and raise `EvaluationError` unless the result is a boolean."""
    value = evaluate_node(node, payload, loop_items)
    if not isinstance(value, bool):
        raise EvaluationError(f"expected true or false, but got {_describe_value(node, value)}; compare it")
    return value


def _evaluate_aggregation(node: Aggregation, payload: Mapping[str, Any], outer_items: tuple[Any, ...]) -> Any:
    """Evaluate every item, without short-circuiting, so that errors do not depend on the list's order."""
    function_name, members = node.operator, evaluate_node(node.items, payload, outer_items)
    if get_json_type(members) != "array":
        raise EvaluationError(
            f"{function_name}() needs a list, but got {_describe_value(node.items, members)}"
        )
    selected_scopes = [
        (*outer_items, member)
        for member in members
        if evaluate_boolean(node.test, payload, (*outer_items, member))
    ]
    if function_name in ("all", "any"):
        booleans = [evaluate_boolean(node.value, payload, loop_items) for loop_items in selected_scopes]
        return all(booleans) if function_name == "all" else any(booleans)
    values = [evaluate_node(node.value, payload, loop_items) for loop_items in selected_scopes]
    if function_name == "len":
        return len(values)
    if function_name in _EXTREMA and any(map(parse_date_value, values)):
        return _choose_date(function_name, [node.value] * len(values), values)
    for value in values:
        if get_json_type(value) != "number":
            raise EvaluationError(
                f"{function_name}() needs numbers, but got {_describe_value(node.value, value)}"
            )
    if function_name == "sum":
        return sum(map(to_rational, values))
    if not values:
        raise EvaluationError(f"{function_name}() has no item to choose from; give it a default=")
    return _NUMBER_OPERATORS[function_name](map(to_rational, values))


def _round_half_away_from_zero(number: int | Fraction, digits: int) -> int | Fraction:
    unit = Fraction(10) ** -digits
    rounded = math.floor(abs(Fraction(number)) / unit + Fraction(1, 2)) * unit * (-1 if number < 0 else 1)
    return rounded if digits > 0 else int(rounded)


def _apply_operator(node: Operation, values: list[Any]) -> Any:
    operator_name, operand_types = node.operator, [get_json_type(value) for value in values]
    if operator_name in _NUMBER_OPERATORS and set(operand_types) == {"number"}:
        try:
            return _NUMBER_OPERATORS[operator_name](*map(to_rational, values))
        except ZeroDivisionError:
            raise EvaluationError("division by zero") from None
    if operator_name in DATE_FUNCTIONS:
        return _call_date_function(node, values)
    if operator_name in _EXTREMA and any(map(parse_date_value, values)):
        return _choose_date(operator_name, node.operands, values)
    if operator_name in ORDERING_OPERATORS and any(map(_parse_compared_date, values)):
        return ORDERING_OPERATORS[operator_name](*_get_positions(operator_name, node.operands, values))
    if operator_name in _STRING_OPERATORS and set(operand_types) == {"string"}:
        return _STRING_OPERATORS[operator_name](*values)
    match operator_name, *operand_types:
        case "list", *_:
            return values
        case "compress", *_:
            return list(compress(values[1::2], values[::2]))
        case "table", *_:
            return dict(zip(values[::2], values[1::2], strict=True))
        case "round", "number", _:
            return _round_half_away_from_zero(to_rational(values[0]), values[1])
        case "is_date", _:
            return parse_day_ordinal(values[0]) is not None
        case "len", "string" | "array" | "object":
            return len(values[0])
        case "==", left, right if left == right or "null" in operand_types:
            _require_same_kind(operator_name, node.operands, values)
            return _are_equal(*values)
        case "in", "string", "string" | "object":
            return values[0] in values[1]
        case "in", item_type, "array" if _is_membership_well_typed(node.operands[1], values[1], item_type):
            for member in values[1] if _parse_compared_date(values[0]) else ():
                _require_same_kind(operator_name, (node.operands[0], Constant(None)), [values[0], member])
            return any(_are_equal(values[0], member) for member in values[1])
        case ("[]", "object", "string") | ("[]", "array", "number"):
            key = values[1] if operand_types[1] == "string" else to_rational(values[1])
            key = int(key) if isinstance(key, Fraction) and key.denominator == 1 else key
            if not isinstance(key, Fraction) and (lookup := follow_path(values[0], (key,)))[1]:
                return lookup[0]
            raise EvaluationError(
                f"{_describe_value(node.operands[0], values[0])} has no entry {values[1]!r}"
            )
    operands = " and ".join(map(_describe_value, node.operands, values, strict=False))
    raise EvaluationError(f'"{operator_name}" does not apply to {operands}')


def _call_date_function(node: Operation, values: list[Any]) -> Any:
    name, arguments = node.operator, list[Any]()
    for parameter_type, operand, value in zip(DATE_FUNCTIONS[name], node.operands, values, strict=True):
        if parameter_type == "date" and (parsed := parse_date_value(value)):
            arguments.append(parsed)
        elif parameter_type == "integer" and get_json_type(value) == "number" and to_rational(value) % 1 == 0:
            arguments.append(int(to_rational(value)))
        else:
            expected = "dates such as 2025-01-31" if parameter_type == "date" else "an integer"
            raise EvaluationError(f"{name}() needs {expected}, but got {_describe_value(operand, value)}")
    try:
        return apply_date_function(name, *arguments)
    except ValueError as error:
        operands = " and ".join(map(_describe_value, node.operands, values, strict=True))
        raise EvaluationError(f"{name}() {error}, but got {operands}") from None


def _parse_compared_date(value: Any) -> DateValue | None:
    return None if are_dates_text.get() else parse_date_value(value)


def _choose_date(function_name: str, nodes: Sequence[Node], values: list[Any]) -> Any:
    """Return the first of `values` that is the earliest, for "min", or the latest, for "max"."""
    positions = _get_positions(function_name, nodes, values)
    return values[positions.index(_EXTREMA[function_name](positions))]


def _get_positions(operator_name: str, nodes: Sequence[Node], values: list[Any]) -> list[Fraction]:
    """Return the positions of `values` in time. Raise `EvaluationError` unless they are dates of one kind."""
    positions = []
    for node, value in zip(nodes, values, strict=True):
        if not (parsed := parse_date_value(value)):
            raise EvaluationError(
                f'"{operator_name}" cannot compare a date with {_describe_value(node, value)}, '
                "which is not a date such as 2025-01-31"
            )
        _require_same_kind(operator_name, (nodes[0], node), [values[0], value])
        positions.append(parsed.position)
    return positions


def _require_same_kind(operator_name: str, nodes: Sequence[Node], values: list[Any]) -> None:
    """Raise `EvaluationError` if the two `values` are dates of different kinds."""
    left, right = map(_parse_compared_date, values)
    if left and right and left.kind != right.kind:
        operands = " with ".join(map(_describe_value, nodes, values, strict=True))
        hint = (
            "only one has a time of day. Use date(x) to compare calendar dates"
            if DateKind.DATE in (left.kind, right.kind)
            else "only one has a UTC offset. Require it with AwareDatetime or the format date-time"
        )
        raise EvaluationError(f'"{operator_name}" cannot compare {operands}: {hint}')


def _is_membership_well_typed(node: Node, members: list[Any], item_type: str) -> bool:
    """`"5" in [5, 6]` is the same type error as `"5" == 5`. A list from the payload may have any types."""
    if not (isinstance(node, Operation) and node.operator == "list"):
        return True
    return (
        item_type == "null"
        or not members
        or any(get_json_type(member) in (item_type, "null") for member in members)
    )


def _are_equal(left: Any, right: Any) -> bool:
    match get_json_type(left), get_json_type(right):
        case "number", "number":
            return to_rational(left) == to_rational(right)
        case "string", "string" if (first := _parse_compared_date(left)) and (
            second := _parse_compared_date(right)
        ):
            return (first.kind, first.position) == (second.kind, second.position)
        case "array", "array":
            return len(left) == len(right) and all(map(_are_equal, left, right, strict=False))
        case "object", "object":
            return left.keys() == right.keys() and all(_are_equal(left[key], right[key]) for key in left)
        case left_type, right_type:
            return left_type == right_type and bool(left == right)


def follow_path(value: Any, path: FieldPath) -> tuple[Any, int]:
    """Follow `path` into `value` as far as its keys exist.

    Returns:
        The last value reached, and the number of keys followed, which is `len(path)` if the whole path
        exists.
    """
    for depth, key in enumerate(path):
        if isinstance(key, str):
            is_present = isinstance(value, Mapping) and key in value
        else:
            is_present = isinstance(value, list | tuple) and -len(value) <= key < len(value)
        if not is_present:
            return value, depth
        value = value[key]
    return value, len(path)


def _read_field(payload: Mapping[str, Any], path: FieldPath) -> Any:
    value, depth = follow_path(payload, path)
    if depth == len(path):
        return value
    if isinstance(value, Mapping):
        names = [str(name) for name in value]
        closest_name = find_closest_match(str(path[depth]), names)
        hint = (
            f'did you mean "{closest_name}"?'
            if closest_name
            else f"there is: {', '.join(names[:12]) or 'nothing'}"
        )
    else:
        hint = f"found {_describe_value(FieldReference(path[:depth]), value)}"
    raise EvaluationError(f'the field "{format_field_path(path[: depth + 1])}" is missing; {hint}')


def _describe_value(node: Node, value: Any) -> str:
    value_text = str(value) if isinstance(value, Fraction) else reprlib.repr(value)
    value_text = repr(value) if parse_date_value(value) else value_text
    description = "null" if value is None else f"the {get_json_type(value)} {value_text}"
    if isinstance(node, LoopVariable) and node.path:
        node = FieldReference((node.name, *node.path))
    return (
        f"{format_field_path(node.path)} ({description})" if isinstance(node, FieldReference) else description
    )
