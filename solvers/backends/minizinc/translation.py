"""Generates MiniZinc source: a model from equations, and constraints that require or exclude values."""

from typing import Any

from solvers.answer_text.formatting import format_value
from solvers.backends.equation_ast import (
    BinaryOperation,
    FunctionCall,
    Term,
    build_rename_map,
    format_infix,
    match_boolean_definition,
)
from solvers.errors import ProgramRejectedError
from solvers.proof import ConstraintSet, iter_leaves

# MiniZinc's div truncates towards zero, so floor division needs its own function.
_FLOOR_DIV_SOURCE = "function var int: floor_div(var int: a, var int: b) = (a - (a mod b + b) mod b) div b;"
_RESERVED_WORDS = """
    ann annotation any array bool case constraint default diff div else elseif endif enum false float
    function if in include int intersect let list maximize minimize mod not of op opt output par
    predicate record satisfy set solve string subset superset symdiff test then true tuple type
    union var where xor objective
"""
_INEXACT_MESSAGE = "The minizinc backend cannot take this power or quotient exactly. Use z3."


def write_equations(
    relations: list[BinaryOperation], names: list[str], asked_names: list[str], integer_names: list[str]
) -> ConstraintSet:
    """Return a model that satisfies `relations`, declares `names` and asks for `asked_names`.

    MiniZinc's floats are inexact, so every numeric variable is an integer, whether or not it is in
    `integer_names`. Fractions are eliminated by cross-multiplication.

    Raises:
        ProgramRejectedError: A power or a quotient cannot be expressed exactly in integers.
    """
    identifiers = build_rename_map(names, _RESERVED_WORDS)
    boolean_definitions = dict(filter(None, map(match_boolean_definition, relations)))
    lines = [
        f"var {'bool' if name in boolean_definitions else 'int'}: {identifiers[name]};" for name in names
    ]

    def multiply_terms(left: Term, right: Term) -> Term:
        return right if left == "1" else left if right == "1" else BinaryOperation("*", left, right)

    def add_constraint(relation: BinaryOperation) -> None:
        lines.append(f"constraint {format_infix(relation, lambda token: identifiers.get(token, token), {})};")

    def convert_to_ratio(term: Term) -> tuple[Term, Term]:
        """Return `term` as (numerator, denominator). For a comparison, the first is its integer form."""
        if isinstance(term, str):
            digits, _, decimals = term.partition(".")
            return (str(int(digits + decimals)), str(10 ** len(decimals))) if decimals else (term, "1")
        if isinstance(term, FunctionCall):
            return convert_call_to_ratio(term)
        # The operands are the fractions a/b and c/d.
        (a, b), (c, d) = convert_to_ratio(term.left), convert_to_ratio(term.right)
        if term.operator == "*":
            return multiply_terms(a, c), multiply_terms(b, d)
        if term.operator == "/":
            add_constraint(BinaryOperation("!=", c, "0"))
            return multiply_terms(a, d), multiply_terms(b, c)
        if term.operator == "^" and d == "1" and isinstance(c, str) and c.isdigit():
            return BinaryOperation("^", a, c), b if b == "1" else BinaryOperation("^", b, c)
        # Cross-multiplication would reverse an inequality if a denominator were negative.
        if term.operator == "^" or not (
            _are_positive_constants(b, d) or term.operator in ("+", "-", "=", "!=")
        ):
            raise ProgramRejectedError(_INEXACT_MESSAGE)
        numerator = BinaryOperation(term.operator, multiply_terms(a, d), multiply_terms(c, b))
        return numerator, multiply_terms(b, d)

    def convert_call_to_ratio(call: FunctionCall) -> tuple[Term, Term]:
        # The first argument is the fraction a/b, and the second, if any, is c/d.
        (a, b), *other_ratios = map(convert_to_ratio, call.arguments)
        if call.function == "abs":
            return FunctionCall("abs", (a,)), b if b == "1" else FunctionCall("abs", (b,))
        if other_ratios:
            c, d = other_ratios[0]
            if not _are_positive_constants(b, d):
                raise ProgramRejectedError(_INEXACT_MESSAGE)
            numerator = FunctionCall(call.function, (multiply_terms(a, d), multiply_terms(c, b)))
            return numerator, multiply_terms(b, d)
        lines[:0] = [] if _FLOOR_DIV_SOURCE in lines else [_FLOOR_DIV_SOURCE]
        if call.function == "floor":
            return FunctionCall("floor_div", (a, b)), "1"
        return BinaryOperation("-", "0", FunctionCall("floor_div", (BinaryOperation("-", "0", a), b))), "1"

    for relation in relations:
        definition = match_boolean_definition(relation)
        integer_relation = (
            BinaryOperation("=", definition[0], convert_to_ratio(definition[1])[0])
            if definition
            else convert_to_ratio(relation)[0]
        )
        assert isinstance(integer_relation, BinaryOperation)
        add_constraint(integer_relation)
    source = "\n".join([*lines, "solve satisfy;"])
    return ConstraintSet(
        language="minizinc", source=source, asked=tuple(identifiers[name] for name in asked_names)
    )


def _are_positive_constants(*terms: Term) -> bool:
    """Return whether each term is an unsigned integer literal, or a product of such literals."""
    return all(
        term.operator == "*" and _are_positive_constants(term.left, term.right)
        if isinstance(term, BinaryOperation)
        else isinstance(term, str) and term.isdigit()
        for term in terms
    )


def restrict_values(constraints: ConstraintSet, values: dict[str, Any], must_equal: bool) -> ConstraintSet:
    """Return a copy of `constraints` that requires `values` if `must_equal`, and otherwise excludes them."""
    equalities = " /\\ ".join(
        f"array1d({name}) = {format_value([*iter_leaves(value)])}"
        if isinstance(value, list)
        else f"{name} = {format_value(value)}"
        for name, value in values.items()
    )
    source = f"constraint {'' if must_equal else 'not '}({equalities});\n{constraints.source}"
    return constraints.model_copy(update={"source": source})
