"""The abstract syntax tree of plain equations, and helpers for printing it in a solver's language.

`solvers.formalization.equations` parses a model's equations into this tree, and each backend's
`write_equations` generates a program from it. Negation is represented as subtraction from "0".
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from solvers.proof import ConstraintSet

RELATION_OPERATORS = ("=", "<", "<=", ">", ">=", "!=")
FUNCTION_ARITIES = {"ceil": 1, "floor": 1, "abs": 1, "min": 2, "max": 2}
"""The number of arguments of each function."""


@dataclass(frozen=True)
class BinaryOperation:
    """An arithmetic operation or a comparison. `operator` is one of + - * / ^ or of `RELATION_OPERATORS`."""

    operator: str
    left: Term
    right: Term


@dataclass(frozen=True)
class FunctionCall:
    """A call of a function, such as one in `FUNCTION_ARITIES`."""

    function: str
    arguments: tuple[Term, ...]


# A string is a variable name or an unsigned decimal literal.
type Term = str | BinaryOperation | FunctionCall
type EquationWriter = Callable[[list[BinaryOperation], list[str], list[str], list[str]], ConstraintSet]
"""Generates a program from the relations, all their variable names, the asked names and the integer names."""


def is_name(token: str) -> bool:
    """Return whether `token` is a variable name, as opposed to a number or an operator."""
    return token.isascii() and token[:1].isalpha()


def match_boolean_definition(relation: BinaryOperation) -> tuple[str, BinaryOperation] | None:
    """Return the name and the comparison if `relation` has the form `name = (a < b)`, and otherwise None."""
    name, comparison = relation.left, relation.right
    is_comparison = isinstance(comparison, BinaryOperation) and comparison.operator in RELATION_OPERATORS
    return (
        (name, comparison)
        if isinstance(name, str) and isinstance(comparison, BinaryOperation) and is_comparison
        else None
    )


def _iter_leaves(term: Term) -> Iterator[str]:
    if isinstance(term, str):
        yield term
    else:
        for child in term.arguments if isinstance(term, FunctionCall) else (term.left, term.right):
            yield from _iter_leaves(child)


def collect_names(terms: Sequence[Term]) -> list[str]:
    """Return the distinct variable names in `terms`, in order of first occurrence."""
    return list(dict.fromkeys(leaf for term in terms for leaf in _iter_leaves(term) if is_name(leaf)))


def build_rename_map(
    names: list[str], reserved_words: str, transform: Callable[[str], str] = str
) -> dict[str, str]:
    """Map each variable name to a distinct identifier that is not reserved in the target language.

    Args:
        names: The variable names.
        reserved_words: The target language's reserved words, separated by spaces.
        transform: Converts a name to the target language's form. A result that collides gets the suffix
            "_value".
    """
    renamed: dict[str, str] = {}
    for name in names:
        new_name = transform(name)
        while (
            new_name in reserved_words.split()
            or new_name in renamed.values()
            or (new_name != name and new_name in names)
        ):
            new_name += "_value"
        renamed[name] = new_name
    return renamed


def format_infix(
    term: Term,
    format_leaf: Callable[[str], str],
    operator_spellings: dict[str, str],
    format_call: Callable[[str, str], str] = "{}({})".format,
    *,
    is_outermost: bool = True,
) -> str:
    """Return `term` as infix text, with each nested operation in parentheses.

    Args:
        term: The tree to format.
        format_leaf: Formats a variable name or a number.
        operator_spellings: The operators and function names that differ in the target language.
        format_call: Formats a function name and its comma-separated arguments.
        is_outermost: Whether to omit the parentheses around `term` itself.
    """
    if isinstance(term, str):
        return format_leaf(term)
    if isinstance(term, FunctionCall):
        arguments = ", ".join(
            format_infix(argument, format_leaf, operator_spellings, format_call)
            for argument in term.arguments
        )
        return format_call(operator_spellings.get(term.function, term.function), arguments)
    omits_side_parentheses = term.operator in RELATION_OPERATORS and not match_boolean_definition(term)
    left, right = (
        format_infix(side, format_leaf, operator_spellings, format_call, is_outermost=omits_side_parentheses)
        for side in (term.left, term.right)
    )
    text = (
        f"-{right}"
        if term.operator == "-" and left == "0"
        else f"{left} {operator_spellings.get(term.operator, term.operator)} {right}"
    )
    return text if is_outermost else f"({text})"
