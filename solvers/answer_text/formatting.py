"""Formats the values of a proof as text, without a model, and selects the values that answer the problem."""

import re
from collections.abc import Sequence
from decimal import Context, Decimal
from typing import Any

from solvers.proof import ConstraintSet, ProofTrace

type Solution = dict[str, Any]
"""The values of one solution, by variable name."""

GENERIC_NAMES = {"result", "answer", "ans", "final_answer"}
"""Variable names that do not describe their value."""


def format_exact_answer(proof: ProofTrace) -> str:
    """Format the asked values of `proof` as `x = 7, y = 3`. A proved query without variables is `Yes.`"""
    values = proof.values
    if not values:
        return "Yes."
    return format_solutions(get_listed_solutions(values) or [values])


def format_refutation(constraints: ConstraintSet | None) -> str:
    """Return the text for an unsatisfiable program: `No.` for a Prolog query without variables."""
    query = (constraints.objective or "") if constraints and constraints.language.lower() == "prolog" else ""
    return "No." if query and not re.search(r"\b[A-Z]", query) else "There is no solution."


def format_readable_answer(proof: ProofTrace) -> str:
    """Format `proof` as `format_exact_answer` does, but with decimals where they are easier to read.

    3294126/78125 becomes 42.1648128. A fraction with a denominator of over 20 digits is rounded, and marked
    with `≈`.
    """
    return re.sub(r"= (-?[0-9]+)/([1-9][0-9]*)(?=,| or |$)", _format_fraction, format_exact_answer(proof))


def _format_fraction(match: re.Match[str]) -> str:
    numerator, denominator = map(Decimal, match.groups())
    if len(match[2]) > 20:
        return f"≈ {Context(prec=10).divide(numerator, denominator):f}"
    is_short_decimal = len(match[1]) <= 30 and 10**12 % int(denominator) == 0
    return f"= {Context(prec=50).divide(numerator, denominator):f}" if is_short_decimal else match[0]


def format_solutions(solutions: Sequence[dict[str, Any]]) -> str:
    """Format `solutions` as `x = 1, y = 2 or x = 2, y = 1`."""
    return " or ".join(
        ", ".join(f"{name} = {format_value(value)}" for name, value in solution.items())
        for solution in solutions
    )


def get_required_names(proof: ProofTrace) -> list[str]:
    """Return the names that an answer must state: those of `proof` that are not intermediate, or else all."""
    names = list((get_listed_solutions(proof.values) or [proof.values])[0])
    return [name for name in names if name not in proof.intermediate] or names


def get_listed_solutions(model: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the list in a `model` of the form `{"solutions": [...]}`, and otherwise an empty list."""
    solutions = model.get("solutions")
    is_solution_list = len(model) == 1 and isinstance(solutions, list)
    return (
        solutions
        if is_solution_list and solutions and all(isinstance(solution, dict) for solution in solutions)
        else []
    )


def format_value(value: Any) -> str:
    """Format a solver's `value` in the style of JSON, but without quotes around a non-empty string."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_value, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {format_value(item)}" for key, item in value.items()) + "}"
    return '""' if value == "" else str(value)
