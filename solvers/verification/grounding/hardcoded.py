"""Static detection of answers that a program assigns as literals. It needs no solver."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

from solvers.parsing.statements import ProgramStatement, normalize_identifier
from solvers.parsing.values import parse_solver_number


def find_hardcoded_names(values: dict[str, Any], statements: list[ProgramStatement]) -> list[str]:
    """Return the names in `values` that `statements` set to a literal, directly or by an alias."""
    return [
        name for name, value in values.items() if _is_hardcoded(normalize_identifier(name), value, statements)
    ]


def is_hardcoded_fraction(name: str, value: object, statements: list[ProgramStatement]) -> bool:
    """Return whether `statements` set `name` to `value` as a literal fraction, as in `p = 1/6`."""
    if (number := parse_solver_number(value)) is None or number.denominator == 1:
        return False
    ratio = tuple(map(Fraction, abs(number).as_integer_ratio()))
    aliases = find_connected_names({normalize_identifier(name)}, statements, _is_alias)
    return any(
        statement.numbers == ratio and len(statement.names) == 1 and statement.names[0] in aliases
        for statement in statements
    )


def find_connected_names(
    names: set[str], statements: list[ProgramStatement], is_edge: Callable[[ProgramStatement], bool]
) -> set[str]:
    """Return the names that are reachable from `names` through the `statements` that `is_edge` accepts."""
    reached, pending_statements = set(names), [statement for statement in statements if is_edge(statement)]
    while adjacent_statements := [
        statement for statement in pending_statements if reached.intersection(statement.names)
    ]:
        reached.update(name for statement in adjacent_statements for name in statement.names)
        pending_statements = [
            statement for statement in pending_statements if not reached.issuperset(statement.names)
        ]
    return reached


def _is_alias(statement: ProgramStatement) -> bool:
    return len(statement.names) == 2 and not (
        statement.numbers or statement.has_computation or statement.has_inequality
    )


def _is_hardcoded(name: str, value: object, statements: list[ProgramStatement]) -> bool:
    aliases = find_connected_names({name}, statements, _is_alias)
    single_name_statements = [
        item for item in statements if len(item.names) == 1 and item.names[0] in aliases
    ]
    assigned_literals = [
        item.numbers
        for item in single_name_statements
        if not item.has_inequality and not item.has_computation
    ]
    if isinstance(value, bool):
        return () in assigned_literals
    numbers = [parse_solver_number(item) for item in (value if isinstance(value, list) else [value])]
    if not numbers or None in numbers:
        return bool({str(value), f"q{normalize_identifier(str(value))}"} & (aliases - {name}))
    return tuple(abs(number or 0) for number in numbers) in assigned_literals
