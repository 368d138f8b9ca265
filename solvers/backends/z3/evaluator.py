"""Evaluates SMT-LIB terms in plain Python, so that the recheck depends on Z3 only for the values under test.

This module handles binders, connectives, definitions and datatypes. `theories.py` implements the operators
and describes how values are represented.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from solvers.backends.z3.parser import NUMBER_PATTERN, Command, Term, format_term
from solvers.backends.z3.script import SmtQuery
from solvers.backends.z3.theories import (
    INDEXED_OPERATORS,
    OPERATORS,
    PRECISION_DIGITS,
    RELATIONS,
    ArrayValue,
    BitVector,
    UnsupportedTermError,
    require_integer,
)

_EQUALITY_TOLERANCE = Fraction(1, 10 ** (PRECISION_DIGITS - 20))


class TermEvaluator:
    """Evaluates the terms of one query under one model.

    Attributes:
        is_exact: False once an irrational number is involved. Comparisons then use a tolerance.
    """

    def __init__(self, query: SmtQuery, values: Mapping[str, Any], model: Sequence[Command] = ()) -> None:
        """Index the datatypes and definitions.

        Args:
            query: The script's declarations and definitions.
            values: Rational approximations of the irrational constants, by name. They take priority over
                `model`.
            model: Z3's model, as commands that define the declared names.
        """
        self.is_exact = not values
        self._values = {"true": True, "false": False, **values}
        self._definitions: dict[Term, tuple[Term, Term]] = {}
        self._overloaded: set[Term] = set()
        self._constructor_fields: dict[Term, list[Term]] = {}
        self._finite_sort_members: dict[Term, list[Any]] = {"Bool": [True, False]}
        for sort, constructors in _iter_datatypes(query):
            fields = {entry[0]: [field[0] for field in entry[1:]] for entry in constructors}
            self._overloaded |= self._constructor_fields.keys() & fields.keys()
            self._constructor_fields |= fields
            if not any(fields.values()):
                self._finite_sort_members[sort] = [(name,) for name in fields]
        declared_names = {
            command.arguments[0] for command in query.get_commands("declare-fun", "declare-const")
        }
        script_definitions = query.get_commands("define-fun", "define-fun-rec", "define-const")
        defined_names = {command.arguments[0] for command in script_definitions} - declared_names
        for command in (
            *script_definitions,
            *(entry for entry in model if entry.arguments[0] not in defined_names),
        ):
            name, *signature = command.arguments
            # In a model, this is an element of an uninterpreted sort.
            if command.name == "declare-fun":
                self._constructor_fields[name] = []
            elif command.name.startswith("define-") and command.name != "define-funs-rec":
                if name in self._definitions:
                    # It is overloaded by sort, and this evaluator does not track sorts.
                    self._overloaded.add(name)
                parameters = signature[0] if command.name != "define-const" else ()
                self._definitions[name] = (parameters, signature[-1])
        self._apply_cached = functools.cache(self._apply_function)

    def evaluate_term(self, term: Term, bindings: Mapping[Term, Any]) -> Any:
        """Return the value of `term`, where `bindings` has the values of its local variables.

        Raises:
            ZeroDivisionError: The value depends on a division by zero or on an undefined power.
            UnsupportedTermError: The term cannot be evaluated here.
            IllSortedError: A fraction occurs where an Int is required.
        """
        if isinstance(term, str):
            if term in bindings:
                return bindings[term]
            if (constant := _parse_literal(term)) is not None:
                return constant
            return self._values[term] if term in self._values else self._apply_cached(term, ())
        head, *arguments = term
        match head:
            case "!" | "as":
                return self.evaluate_term(arguments[0], bindings)
            case "_" if re.fullmatch("bv[0-9]+", format_term(arguments[0])):
                return BitVector.from_integer(
                    int(format_term(arguments[0])[2:]), int(format_term(arguments[1]))
                )
            case "let":
                return self.evaluate_term(
                    arguments[1],
                    {**bindings, **{pair[0]: self.evaluate_term(pair[1], bindings) for pair in arguments[0]}},
                )
            case "ite" | "if":
                return self.evaluate_term(
                    arguments[1] if self.evaluate_term(arguments[0], bindings) else arguments[2], bindings
                )
            case "=>" | "implies":
                return self._evaluate_disjunction(
                    [*[("not", premise) for premise in arguments[:-1]], arguments[-1]], bindings
                )
            case "or":
                return self._evaluate_disjunction(arguments, bindings)
            case "and":
                return not self._evaluate_disjunction([("not", argument) for argument in arguments], bindings)
            case "forall" | "exists" if all(pair[1] in self._finite_sort_members for pair in arguments[0]):
                assignments = itertools.product(
                    *[
                        [(name, member) for member in self._finite_sort_members[sort]]
                        for name, sort in _split_sorted_variables(arguments[0])
                    ]
                )
                verdicts = (
                    self.evaluate_term(arguments[1], {**bindings, **dict(assignment)})
                    for assignment in assignments
                )
                return all(verdicts) if head == "forall" else any(verdicts)
            case "_" | "forall" | "exists" | "lambda" | "match":
                raise UnsupportedTermError(head)
        return self._apply_cached(
            head, tuple([self.evaluate_term(argument, bindings) for argument in arguments])
        )

    def _evaluate_disjunction(self, terms: list[Term], bindings: Mapping[Term, Any]) -> bool:
        """Return whether any of `terms` is true, even if another one divides by zero."""
        has_undefined_term = False
        for term in terms:
            try:
                if self.evaluate_term(term, bindings):
                    return True
            except ZeroDivisionError:
                has_undefined_term = True
        if has_undefined_term:
            raise ZeroDivisionError
        return False

    def _apply_function(self, name: Term, values: tuple[Any, ...]) -> Any:
        if name in self._overloaded:
            raise UnsupportedTermError(format_term(name))
        if name in self._definitions and len(
            parameters := _split_sorted_variables(self._definitions[name][0])
        ) == len(values):
            for (_, sort), value in zip(parameters, values, strict=True):
                if sort == "Int":
                    require_integer(value)
            bindings = {parameter: value for (parameter, _), value in zip(parameters, values, strict=True)}
            return self.evaluate_term(self._definitions[name][1], bindings)
        if name in self._constructor_fields:
            return (name, *values)
        if len(values) == 1 and isinstance(datatype_value := values[0], tuple):
            if name in self._constructor_fields[datatype_value[0]]:
                return datatype_value[1 + self._constructor_fields[datatype_value[0]].index(name)]
            if tester_match := re.fullmatch(r"\(_ is (\S+)\)|is-(\S+)", format_term(name)):
                return datatype_value[0] == (tester_match[1] or tester_match[2])
        if name[:2] == ("as", "const"):
            return ArrayValue(*values)
        if name in ("^", "**") and values[-1].denominator != 1:
            self.is_exact = False
        if not self.is_exact and (name in RELATIONS or name in ("to_int", "is_int")):
            values = _merge_close_values(values)
        try:
            if isinstance(name, str):
                result = OPERATORS[name](*values)
            else:
                result = INDEXED_OPERATORS[format_term(name[1])](
                    *[int(format_term(index)) for index in name[2:]], *values
                )
        except LookupError, TypeError, AttributeError, ValueError:
            raise UnsupportedTermError(format_term(name)) from None
        return Fraction(result) if type(result) is int else result


def _split_sorted_variables(parameters: Term) -> list[tuple[Term, Term]]:
    return [(pair[0], pair[1]) for pair in parameters]


def _parse_literal(token: str) -> Any:
    if NUMBER_PATTERN.fullmatch(token):
        return Fraction(token)
    if token.startswith("#"):
        return BitVector(int(f"0{token[1:]}", 0), len(token[2:]) * (4 if token[1] == "x" else 1))
    if token.startswith('"'):
        escape = r"\\u\{([0-2]?[0-9a-fA-F]{1,4})\}|\\u([0-9a-fA-F]{4})"
        return re.sub(escape, lambda code: chr(int(code[1] or code[2], 16)), token[1:-1].replace('""', '"'))
    return None


def _merge_close_values(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Replace numbers within the tolerance of an integer, or of each other, with one representative."""
    if not all(isinstance(value, Fraction) for value in values):
        return values
    representatives = [*[Fraction(round(value)) for value in values], *values]
    return tuple(
        next(
            representative
            for representative in representatives
            if abs(representative - value) < _EQUALITY_TOLERANCE
        )
        for value in values
    )


def _iter_datatypes(query: SmtQuery) -> Iterator[tuple[Term, list[tuple[Term, ...]]]]:
    """Yield each datatype's sort and its constructors, as (NAME (FIELD SORT)...), from all three syntaxes."""
    for command in query.get_commands("declare-datatype", "declare-datatypes"):
        names, bodies = command.arguments[0], command.arguments[-1]
        if command.name == "declare-datatype":
            sorts = [(names, bodies)]
        elif names and not isinstance(names[0], str):
            sorts = [(name[0], body) for name, body in zip(names, bodies, strict=True)]
        else:
            sorts = [(body[0], body[1:]) for body in bodies]
        for sort, body in sorts:
            constructors = body[2] if body[0] == "par" else body
            yield (
                sort,
                [
                    (constructor,) if isinstance(constructor, str) else constructor
                    for constructor in constructors
                ],
            )
