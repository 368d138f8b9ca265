"""Generates and inspects SMT-LIB source for the agent, without importing Z3.

It compiles parsed equations, extracts statements and numerals for the check `grounded`, and restricts a
script to given values. Its tokenizer is lenient: `parser.py` validates a script when it is solved.
"""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from solvers.backends.equation_ast import (
    BinaryOperation,
    FunctionCall,
    Term,
    build_rename_map,
    match_boolean_definition,
)
from solvers.parsing.numerals import NUMERAL_PATTERN, BoundSide, Numeral, flip_side
from solvers.parsing.statements import normalize_identifier
from solvers.proof import ConstraintSet

_MAX_EXPANDED_POWER = 12
_COMMANDS_WITH_TERMS = (
    "assert",
    "maximize",
    "minimize",
    "define-fun",
    "define-const",
    "get-value",
    "eval",
    "simplify",
)
_FUNCTION_TEMPLATES = {
    "floor": "(to_real (to_int {}))",
    "ceil": "(- (to_real (to_int (- {}))))",
    "abs": "(abs {})",
    # A name that contains a question mark cannot collide with a variable of the equations.
    "min": "(let ((?a {}) (?b {})) (ite (< ?a ?b) ?a ?b))",
    "max": "(let ((?a {}) (?b {})) (ite (> ?a ?b) ?a ?b))",
}
_TOKEN_PATTERN = re.compile(r';[^\n]*|"[^"]*"|\|[^|]*\||[()]|[^\s();"|]+')


def _get_expandable_exponent(term: BinaryOperation) -> int | None:
    """Return the exponent of `term` if repeated multiplication can replace the power, or else None."""
    is_small_integer = (
        isinstance(term.right, str) and term.right.isdigit() and 1 < int(term.right) <= _MAX_EXPANDED_POWER
    )
    return int(str(term.right)) if is_small_integer and isinstance(term.left, str) else None


def write_equations(
    relations: list[BinaryOperation], names: list[str], asked_names: list[str], integer_names: list[str]
) -> ConstraintSet:
    """Return a script that declares `names`, asserts `relations` and asks for `asked_names`.

    A variable is an Int if it is in `integer_names`, a Bool if it is defined as a comparison, and otherwise a
    Real.
    """
    reserved_words = (
        "and or not xor ite let as par abs div mod rem distinct true false exists forall match select"
    )
    identifiers = build_rename_map(
        names, f"{reserved_words} store pi lambda sin cos tan exp euler to_real to_int is_int Int Real Bool"
    )

    def format_term(term: Term) -> str:
        if isinstance(term, str):
            return (
                f"(to_real {identifiers[term]})"
                if term in integer_names
                else identifiers.get(term, term if "." in term else f"{term}.0")
            )
        if isinstance(term, FunctionCall):
            return _FUNCTION_TEMPLATES[term.function].format(*map(format_term, term.arguments))
        if term.operator == "-" and term.left == "0":
            return f"(- {format_term(term.right)})"
        if term.operator == "^" and (exponent := _get_expandable_exponent(term)):
            return f"(* {' '.join([format_term(term.left)] * exponent)})"
        operator = "distinct" if term.operator == "!=" else term.operator
        return f"({operator} {format_term(term.left)} {format_term(term.right)})"

    sorts = dict.fromkeys(integer_names, "Int") | {
        name: "Bool" for name, _ in filter(None, map(match_boolean_definition, relations))
    }
    lines = [f"(declare-const {identifiers[name]} {sorts.get(name, 'Real')})" for name in names]
    lines += [f"(assert {format_term(relation)})" for relation in relations]
    return ConstraintSet(
        language="smtlib", source="\n".join(lines), asked=tuple(identifiers[name] for name in asked_names)
    )


def extract_statements(source: str, objective: str) -> Iterator[str]:
    """Yield each conjunct and definition in `source` as infix text. `objective` is not used."""
    stack: list[list[_SExpression]] = [[]]
    for token in _TOKEN_PATTERN.findall(source):
        if token == "(":
            stack.append([])
        elif token == ")" and len(stack) > 1:
            stack[-2].append(stack.pop())
        elif token[0] not in ";)":
            stack[-1].append(_normalize_atom(token))
    for command in stack[0]:
        match command:
            case ["assert" | "assert_soft" | "maximize" | "minimize", body, *_]:
                yield from map(_format_as_infix, _iter_conjuncts(body))
            case ["define_fun" | "define_const" | "define_fun_rec", str(name), *_, body]:
                yield f"{name} = {_format_as_infix(body)}"


type _SExpression = str | list[_SExpression]


def _normalize_atom(token: str) -> str:
    if token.startswith('"'):
        return "q" + normalize_identifier(token[1:-1])
    if re.fullmatch(r"#x[0-9a-fA-F]{1,200}|#b[01]{1,800}", token):
        return str(int(f"0{token[1:]}", 0))
    if re.fullmatch(r"bv[0-9]+", token):
        return token[2:]
    return normalize_identifier(token) if re.search(r"[^\W\d]", token) else token


def _iter_conjuncts(expression: _SExpression) -> Iterator[_SExpression]:
    match expression:
        case ["and", *operands]:
            for operand in operands:
                yield from _iter_conjuncts(operand)
        case ["!", body, *_]:
            yield from _iter_conjuncts(body)
        case _:
            yield expression


def _format_as_infix(expression: _SExpression) -> str:
    match expression:
        case str():
            return expression
        case ["_", str(constant), *_]:
            return constant if constant.isdigit() else "indexed()"
        case ["-" | "not" | "to_real", operand]:
            return _format_as_infix(operand)
        case [str(operator), *operands] if not operator[0].isalpha():
            return "(" + f" {operator} ".join(map(_format_as_infix, operands)) + ")"
        case [str(function), *operands]:
            return f"{function}({', '.join(map(_format_as_infix, operands))})"
        case _:
            return " ".join(map(_format_as_infix, expression))


def find_numerals(text: str) -> Iterator[Numeral]:
    """Yield the numeric literals in the terms of the script `text`.

    A literal is marked as a bound if it is the first or last operand of a comparison that is asserted
    unconditionally.
    """
    open_lists: list[list[str]] = []
    tokens = [token for token in _TOKEN_PATTERN.finditer(text) if not token[0].startswith(";")]
    for index, token in enumerate(tokens):
        if token[0] == ")":
            del open_lists[-1:]
            continue
        if open_lists:
            open_lists[-1].append(token[0])
        if token[0] == "(":
            open_lists.append([])
            continue
        is_term = not open_lists or (
            open_lists[0][0].startswith(_COMMANDS_WITH_TERMS) and "_" not in open_lists[-1]
        )
        if is_term and re.fullmatch(NUMERAL_PATTERN, digits := token[0].removeprefix("-")):
            side = _get_bound_side(
                open_lists, [next_token[0] for next_token in tokens[index + 1 : index + 3]]
            )
            side = side or ("upper" if open_lists and _defines_upper_bound(open_lists[-1], text) else None)
            side = side if digits == token[0] else flip_side(side)
            yield Numeral(token.end() - len(digits), token.end(), Fraction(digits), side)


def _defines_upper_bound(list_tokens: list[str], text: str) -> bool:
    """Return whether `list_tokens` defines a name that is only an upper bound, as in (<= chairs cap)."""
    if (
        len(list_tokens) < 3
        or list_tokens[0] not in ("=", "define-fun", "define-const")
        or not list_tokens[1].isidentifier()
    ):
        return False
    name = list_tokens[1]
    bounds = re.findall(rf"\(<=? (?:\w+ ){{1,2}}{name}\)|\(>=? {name} \w+\)", text)
    return len(bounds) == len(re.findall(rf"\b{name}\b", text)) - (2 if list_tokens[0] == "=" else 1) > 0


def _get_bound_side(open_lists: list[list[str]], next_tokens: list[str]) -> BoundSide | None:
    """Return which kind of bound the current literal is, or None.

    Args:
        open_lists: The tokens read so far in each enclosing list, outermost first.
        next_tokens: Up to two tokens after the literal.
    """
    if open_lists and open_lists[-1][:-1] == ["-"] and next_tokens[:1] == [")"]:
        return flip_side(_get_bound_side(open_lists[:-1], next_tokens[1:]))
    heads = [items[0] for items in open_lists]
    if (
        len(heads) < 2
        or heads[-1] not in ("<", "<=", ">", ">=")
        or not {*heads[:-1]} <= {"assert", "and", "!", "not"}
    ):
        return None
    is_last = next_tokens[:1] == [")"]
    if not is_last and len(open_lists[-1]) > 2:
        return None
    return "upper" if (heads[-1][0] == "<") ^ (not is_last) ^ (heads.count("not") % 2 == 1) else "lower"


def restrict_values(constraints: ConstraintSet, values: dict[str, Any], must_equal: bool) -> ConstraintSet:
    """Return a copy of `constraints` that requires `values` if `must_equal`, and otherwise excludes them."""
    equalities = (
        _format_equality(_convert_label_to_term(name), value, constraints.source)
        for name, value in values.items()
    )
    conjunction = f"(and {' '.join(equalities)})"
    source, check_offsets = (
        constraints.source,
        [token.start() for token in re.finditer(r"\(\s*check-sat", constraints.source)],
    )
    insert_offset = check_offsets[-1] if check_offsets else len(source)
    assertion = f"\n(assert {conjunction if must_equal else f'(not {conjunction})'})\n"
    return constraints.model_copy(
        update={"source": source[:insert_offset] + assertion + source[insert_offset:]}
    )


def _convert_label_to_term(label: str) -> str:
    """Return the term for a `label` in the proof's model: "f(a, b)" gives "(f a b)"."""
    call = re.fullmatch(r"([\w-]+)\((.*)\)", label)
    return f"({call[1]} {call[2].replace(',', '')})" if call else label if label[0] == "(" else f"|{label}|"


def _format_equality(term: str, value: Any, source: str) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if root := re.fullmatch(r"(-?)sqrt\(([0-9/]+)\)", text):
        return f"(and (= (* {term} {term}) {root[2]}) ({'<' if root[1] else '>'} {term} 0))"
    if re.fullmatch(r"-?[0-9]+\.[0-9]+\.\.\.", text):
        # Any other irrational number is reported with 20 decimals, so it is compared with a tolerance.
        return f"(< (abs (- {term} {text[:-3]})) 0.{'0' * 18}1)"
    is_string = f'"{text}"' in source or not re.fullmatch(r"[\w/-]+", text)
    return f'(= {term} "{text.replace(chr(34), chr(34) * 2)}")' if is_string else f"(= {term} {text})"
