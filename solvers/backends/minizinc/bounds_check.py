"""Translates FlatZinc to an SMT-LIB query that asks whether a solution exists outside the search limits.

The MiniZinc solver searches only within `SEARCH_LIMITS`, whereas Z3's numbers are unbounded. A constraint
that has no translation is omitted. That over-approximates the solutions, so "unsat" remains a proof.
"""

import contextlib
import re
from fractions import Fraction
from typing import Any

from solvers.backends.minizinc.flatzinc import (
    DECLARATION_PATTERN,
    SEARCH_LIMITS,
    BoundedFlatZinc,
    get_domain_type,
)

_ARRAY_PATTERN = re.compile(r"^array [^:\n]+: (\w+)[^=\n]*= ?(\[.*\]);$", re.MULTILINE)
_CONSTRAINT_PATTERN = re.compile(r"^constraint (\w+?)(_reif|_imp)?\(([^()\n]*)\)", re.MULTILINE)
_ARGUMENT_PATTERN = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")
_SORTS = {"int": "Int", "float": "Real", "bool": "Bool"}
_RELATIONS = {"eq": "=", "ne": "distinct", "le": "<=", "lt": "<"}
_ARITHMETIC_TEMPLATES = {
    **{name: f"({symbol} {{0}} {{1}})" for name, symbol in _RELATIONS.items()},
    "plus": "(= {2} (+ {0} {1}))",
    "times": "(= {2} (* {0} {1}))",
    "abs": "(= {1} (ite (< {0} 0) (- {0}) {0}))",
    "max": "(= {2} (ite (< {0} {1}) {1} {0}))",
    "min": "(= {2} (ite (< {0} {1}) {0} {1}))",
}
_CONSTRAINT_TEMPLATES = {
    **{
        f"{sort}_{name}": formula for sort in SEARCH_LIMITS for name, formula in _ARITHMETIC_TEMPLATES.items()
    },
    # MiniZinc truncates a quotient towards zero, whereas SMT-LIB's div and mod are Euclidean.
    "int_div": "(and (distinct {1} 0) (= {2} (ite (< {0} 0) (- (div (- {0}) {1})) (div {0} {1}))))",
    "int_mod": "(and (distinct {1} 0) (= {2} (ite (< {0} 0) (- (mod (- {0}) {1})) (mod {0} {1}))))",
    "float_div": "(= {0} (* {1} {2}))",
    "int2float": "(= {1} (to_real {0}))",
    "bool2int": "(= {1} (ite {0} 1 0))",
    "bool_eq": "(= {0} {1})",
    "bool_not": "(distinct {0} {1})",
    "bool_xor": "(= {2} (xor {0} {1}))",
}


def build_bounds_query(
    bounded: BoundedFlatZinc, best_objective: float | None, *, include_in_bounds: bool = False
) -> str:
    """Return an SMT-LIB script that is unsatisfiable only if the search missed no solution.

    Args:
        bounded: The compiled model.
        best_objective: The best objective value found, if any. Only better solutions then count.
        include_in_bounds: Whether solutions within the search limits count too.
    """
    declarations = [
        declaration
        for declaration in DECLARATION_PATTERN.findall(bounded.original_text)
        if get_domain_type(declaration[0]) in _SORTS
    ]
    symbols: dict[str, Any] = {"true": "true", "false": "false"} | {
        declaration[1]: f"v_{declaration[1]}" for declaration in declarations
    }
    for name, elements in _ARRAY_PATTERN.findall(bounded.original_text):
        with contextlib.suppress(ValueError):
            symbols[name] = _encode_term(elements, symbols)
    assertions = []
    for domain, name, _, value in declarations:
        with contextlib.suppress(ValueError):
            assertions.append(_encode_membership(symbols[name], domain))
        with contextlib.suppress(ValueError):
            assertions.append(f"(= {symbols[name]} {_encode_term(value, symbols)})")
    for name, suffix, argument_text in _CONSTRAINT_PATTERN.findall(bounded.original_text):
        with contextlib.suppress(ValueError, LookupError):
            arguments = _ARGUMENT_PATTERN.findall(argument_text)
            reification = _encode_term(arguments.pop(), symbols) if suffix else "true"
            formula = _encode_constraint(name, arguments, symbols)
            assertions.append(f"({'=' if suffix == '_reif' else '=>'} {reification} {formula})")
    in_bounds_conditions = (
        _encode_membership(symbols[name], f"{-SEARCH_LIMITS[domain_type]}..{SEARCH_LIMITS[domain_type]}")
        for name, domain_type in bounded.narrowed_variables.items()
    )
    assertions.append("true" if include_in_bounds else f"(not (and true {' '.join(in_bounds_conditions)}))")
    if best_objective is not None and bounded.objective:
        comparison = ">" if bounded.direction == "maximize" else "<"
        assertions.append(
            f"({comparison} {_encode_term(bounded.objective, symbols)} {_encode_number(str(best_objective))})"
        )
    constants = (
        f"(declare-const {symbols[name]} {_SORTS[get_domain_type(domain)]})"
        for domain, name, *_ in declarations
    )
    return "\n".join([*constants, *(f"(assert {assertion})" for assertion in assertions)])


def _encode_constraint(name: str, arguments: list[str], symbols: dict[str, Any]) -> str:
    """Encode one FlatZinc constraint. Raises LookupError or ValueError if it has no translation."""
    if name == "set_in":
        return _encode_membership(_encode_term(arguments[0], symbols), arguments[1])
    terms = [_encode_term(argument, symbols) for argument in arguments]
    match name.split("_"), terms:
        case ["int" | "float", "lin", relation], [coefficients, elements, total]:
            products = " ".join(
                f"(* {coefficient} {element})"
                for coefficient, element in zip(coefficients, elements, strict=True)
            )
            return f"({_RELATIONS[relation]} (+ 0 {products}) {total})"
        case ["bool", "clause"], [positive, negative]:
            return f"(or false {' '.join(positive)} (not (and true {' '.join(negative)})))"
        case ["array", "bool", "and" | "or" as connective], [elements, result]:
            identity = "true" if connective == "and" else "false"
            return f"(= {result} ({connective} {identity} {' '.join(elements)}))"
        case ["array", *_, "element"], [index, elements, result]:
            choices = (
                f"(and (= {index} {position}) (= {result} {element}))"
                for position, element in enumerate(elements, 1)
            )
            return f"(or false {' '.join(choices)})"
    return _CONSTRAINT_TEMPLATES[name].format(*terms)


def _encode_membership(term: str, domain: str) -> str:
    if domain.startswith("{"):
        members = (
            f"(= {term} {_encode_number(member)})" for member in _ARGUMENT_PATTERN.findall(domain[1:-1])
        )
        return f"(or false {' '.join(members)})"
    low, high = domain.split("..")
    return f"(<= {_encode_number(low)} {term} {_encode_number(high)})"


def _encode_term(text: str, symbols: dict[str, Any]) -> Any:
    if text.startswith("["):
        return [_encode_term(element, symbols) for element in _ARGUMENT_PATTERN.findall(text[1:-1])]
    return symbols[text] if text in symbols else _encode_number(text)


def _encode_number(text: str) -> str:
    number = Fraction(text)
    magnitude = abs(number.numerator)
    literal = str(magnitude) if number.denominator == 1 else f"(/ {magnitude}.0 {number.denominator}.0)"
    return f"(- {literal})" if number < 0 else literal
