"""Generates and inspects Prolog source for the agent.

It compiles parsed equations to CLP(Q), extracts statements and numerals for the check `grounded`, and
restricts a query to given values.
"""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from solvers.backends.equation_ast import (
    BinaryOperation,
    build_rename_map,
    format_infix,
    match_boolean_definition,
)
from solvers.parsing.numerals import Numeral, find_infix_numerals
from solvers.parsing.statements import normalize_identifier, split_outside_brackets
from solvers.proof import ConstraintSet

_OPERATOR_SPELLINGS = {"<=": "=<", "!=": "=\\=", "ceil": "ceiling"}


def write_equations(
    relations: list[BinaryOperation], names: list[str], asked_names: list[str], integer_names: list[str]
) -> ConstraintSet:
    """Return a CLP(Q) program for `relations` that queries `asked_names`, or all `names` if that is empty.

    The variables in `integer_names` must have integer values.
    """
    identifiers = build_rename_map(names, "", lambda name: name[0].upper() + name[1:])

    def format_leaf(token: str) -> str:
        # A decimal is written as a fraction, because a float would make the arithmetic of clpq inexact.
        return identifiers.get(token) or (f"({Fraction(token)})" if "." in token else token)

    goals: list[str] = []

    def bind_temporary(term: str) -> str:
        goals.append(f"{{_Term{len(goals)} = {term}}}")
        return f"_Term{len(goals) - 1}"

    def format_call(function: str, arguments: str) -> str:
        if function not in ("floor", "ceiling"):
            return f"{function}({arguments})"
        # clpq has no rounding functions, so freeze/2 delays the rounding until the value is known.
        value = bind_temporary(arguments)
        goals.append(f"freeze({value}, {value}Whole is {function}({value}))")
        return f"{value}Whole"

    for relation in relations:
        if definition := match_boolean_definition(relation):
            name, comparison = identifiers[definition[0]], definition[1]
            difference = bind_temporary(
                format_infix(
                    BinaryOperation("-", comparison.left, comparison.right),
                    format_leaf,
                    _OPERATOR_SPELLINGS,
                    format_call,
                )
            )
            condition = f"{difference} {_OPERATOR_SPELLINGS.get(comparison.operator, comparison.operator)} 0"
            goals.append(f"freeze({difference}, ({condition} -> {name} = true ; {name} = false))")
        else:
            goals.append("{" + format_infix(relation, format_leaf, _OPERATOR_SPELLINGS, format_call) + "}")
    goals += [f"integer({identifiers[name]})" for name in integer_names]
    asked_variables = tuple(identifiers[name] for name in asked_names or names)
    head = f"solution({', '.join(asked_variables)})"
    source = f":- use_module(library(clpq)).\n{head} :-\n    " + ",\n    ".join(goals) + "."
    return ConstraintSet(language="prolog", source=source, objective=head, asked=asked_variables)


def extract_statements(source: str, query: str) -> Iterator[str]:
    """Yield the heads and goals of `source` and `query` as infix statements, for the check `grounded`.

    Each clause's variables get a suffix, because their scope is the clause. Where the query matches a fact or
    its only clause, equations link the arguments.
    """
    source = re.sub(
        r"""'[^'\n]*'|"[^"\n]*"|(%[^\n]*|/\*.*?\*/)""", _replace_quote_or_comment, source, flags=re.DOTALL
    )
    clauses = [text.strip() for text in re.split(r"(?<!\.)\.(?:\s|$)", source)]
    query = query or next((text for text in clauses if text.startswith("?-")), "")
    query = query.strip().removeprefix("?-").strip(" .")
    clauses = [text for text in clauses if text and not text.startswith((":-", "?-"))]
    predicate, arguments = _parse_goal(query)
    defining_clauses = [text for text in clauses if _parse_goal(text.partition(":-")[0])[0] == predicate]
    for clause_index, clause in enumerate(clauses):
        head, _, body = re.sub(r"\b[A-Z_]\w*", rf"\g<0>_in{clause_index}", clause).partition(":-")
        if defining_clauses == [clause]:
            for query_argument, head_argument in zip(arguments, _parse_goal(head)[1], strict=False):
                # Skip an atom in a head with several arguments: it may only label one of several outcomes.
                if query_argument[:1].isupper() and (len(arguments) == 1 or not head_argument[:1].islower()):
                    yield f"{query_argument} = {head_argument}"
        for goal in (head, *split_outside_brackets(re.sub("[{}]", "", body), ",")):
            yield re.sub(r"^\s*between\(\s*(-?\w+)\s*,\s*(-?\w+)\s*,(.*)\)\s*$", r"\3 in \1..\2", goal)
    # A query that matches one of the program's facts is hard-coded, like a bare name in the other languages.
    for fact in (re.sub(r":-\s*true$", "", text) for text in defining_clauses):
        if ":-" in fact or len(fact_arguments := _parse_goal(fact)[1]) != len(arguments):
            continue
        differing_pairs = [
            (query_argument, fact_argument)
            for query_argument, fact_argument in zip(arguments, fact_arguments, strict=True)
            if fact_argument not in (query_argument, "_")
        ]
        if all(
            re.fullmatch(r"[A-Z_]\w*", query_argument) and value[:1].islower()
            for query_argument, value in differing_pairs
        ):
            yield from [f"{query_argument} = {value}" for query_argument, value in differing_pairs] or [
                normalize_identifier(query)
            ]
    yield from (goal for goal in split_outside_brackets(query, ",") if re.search(r"\b[A-Z0-9]", goal))


def find_numerals(text: str) -> Iterator[Numeral]:
    """Yield the numeric literals in `text`, skipping quoted text, comments and directives."""
    return find_infix_numerals(text, r"""'[^'\n]*'|"[^"\n]*"|%[^\n]*|/\*.*?\*/|(?m:^:-[^\n]*)""")


def restrict_values(constraints: ConstraintSet, values: dict[str, Any], must_equal: bool) -> ConstraintSet:
    """Return a copy of `constraints` that requires `values` if `must_equal`, and otherwise excludes them."""
    equalities = ", ".join(f"{name} == {_format_term(value)}" for name, value in values.items())
    query = (constraints.objective or "").strip().removeprefix("?-").rstrip(".")
    negation = "" if must_equal else "\\+ "
    return constraints.model_copy(update={"objective": f"({query}), {negation}({equalities})"})


def _format_term(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format_term, value))}]"
    if re.fullmatch(r"-?[0-9]+(/[0-9]+)?", str(value)):
        return str(value).replace("/", "r")
    return (
        "'"
        + re.sub(r"['\\]", r"\\\g<0>", str(value).lower() if isinstance(value, bool) else str(value))
        + "'"
    )


def _replace_quote_or_comment(match: re.Match[str]) -> str:
    return " " if match[1] else "q" + normalize_identifier(match[0][1:-1])


def _parse_goal(goal: str) -> tuple[str, list[str]]:
    """Return the predicate name and the argument texts of `goal`."""
    match = re.fullmatch(r"\s*([a-z]\w*)\((.*)\)\s*", goal, flags=re.DOTALL)
    return (
        (match[1], [argument.strip() for argument in split_outside_brackets(match[2], ",")])
        if match
        else (goal.strip(), [])
    )
