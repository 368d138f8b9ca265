"""Converts the values in MiniZinc's JSON output to proof values, and back to MiniZinc source.

In that output a set is {"set": [member or [low, high], ...]} and an absent optional value is null. An enum
member is {"e": name}, {"e": enum, "i": index} if it is anonymous, or {"c": constructor, "e": argument}.
"""

from typing import Any

from solvers.backends.floats import find_simplest_fraction, serialize_float
from solvers.backends.minizinc.parser import DecisionVariable

FLOAT_TOLERANCE = 1e-6
"""The relative difference below which two floats count as equal in the check `determined`."""


def serialize_value(value: Any) -> Any:
    """Return `value` as a proof value: sets as lists, enum members as text, floats exact if possible."""
    match value:
        case list():
            return [serialize_value(element) for element in value]
        case {"set": members}:
            return serialize_value(_expand_set_members(members))
        case {"c": constructor, "e": argument}:
            return f"{constructor}({serialize_value(argument)})"
        case {"e": enum, "i": index}:
            return f"{enum}({index})"
        case {"e": name}:
            return name
        case float():
            return serialize_float(value)
    return value


def round_floats(value: Any) -> Any:
    """Round each float in `value` to a nearby simple fraction.

    The solver only narrows a float to an interval, so this guesses the intended number. The recheck tests the
    guess.
    """
    if isinstance(value, list):
        return [round_floats(element) for element in value]
    if isinstance(value, float):
        return 0.0 if abs(value) < 1e-12 else float(find_simplest_fraction(value, 1e-9) or value)
    return value


def has_floats(value: Any) -> bool:
    """Return whether `value` is a float, or an array that contains one."""
    return any(isinstance(element, float) for element in _flatten_array(value))


def format_assignment(variable: DecisionVariable, value: Any) -> str:
    """Return the MiniZinc item that assigns `value` to `variable`, without a semicolon."""
    if variable.index_sets is None:
        return f"{variable.name.text} = {format_literal(value)}"
    dimension_count, inner = 0, value
    while isinstance(inner, list):
        dimension_count, inner = dimension_count + 1, inner[0] if inner else None
    if not _flatten_array(value):
        return f"{variable.name.text} = []"
    return f"{variable.name.text} = array{dimension_count}d({variable.index_sets}, {format_literal(value)})"


def format_inequality(expression: str, value: Any, tolerance: float = FLOAT_TOLERANCE) -> str:
    """Return a MiniZinc condition that is true if `expression` differs from `value`.

    A scalar float must differ by the relative `tolerance`. An array differs if any element does.
    """
    if isinstance(value, list):
        elements = enumerate(_flatten_array(value), 1)
        conditions = (
            format_inequality(f"array1d({expression})[{index}]", element) for index, element in elements
        )
        return f"exists([{', '.join(conditions)}])"
    if isinstance(value, float):
        margin = tolerance * max(abs(value), 1)
        return f"(({expression}) <= {value - margin!r} \\/ ({expression}) >= {value + margin!r})"
    return f"not (({expression}) = {format_literal(value)})"


def format_literal(value: Any) -> str:
    """Return `value` as a MiniZinc literal. An array is flattened to one dimension."""
    match value:
        case None:
            return "<>"
        case bool():
            return str(value).lower()
        case list() if all(element is None for element in _flatten_array(value)):
            # MiniZinc cannot infer the type of an array literal that contains only absent values.
            return f"[<> | _ in 1..{len(_flatten_array(value))}]"
        case list():
            return f"[{', '.join(map(format_literal, _flatten_array(value)))}]"
        case {"set": members}:
            return f"{{{', '.join(map(format_literal, _expand_set_members(members)))}}}"
        case {"c": constructor, "e": argument}:
            return f"{_quote_identifier(constructor)}({format_literal(argument)})"
        case {"e": enum, "i": index}:
            return f"to_enum({_quote_identifier(enum)}, {index})"
        case {"e": name}:
            return _quote_identifier(name)
    return repr(value)


def _quote_identifier(name: str) -> str:
    return "'" + name.strip("'") + "'"


def _expand_set_members(elements: list[Any]) -> list[Any]:
    return [
        member
        for element in elements
        for member in (range(element[0], element[1] + 1) if isinstance(element, list) else [element])
    ]


def _flatten_array(value: Any) -> list[Any]:
    return (
        [element for row in value for element in _flatten_array(row)] if isinstance(value, list) else [value]
    )
