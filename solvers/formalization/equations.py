"""Compiles plain equations, such as "price = 2 * pad + 6", to a backend's language.

A small model can write such equations more reliably than a solver's language. A recursive descent parser
builds the tree of `solvers.backends.equation_ast`, and the backend generates the program. Ambiguous notation
is rejected. The error messages are sent to the model as feedback.
"""

import re
from collections.abc import Sequence
from functools import reduce
from itertools import pairwise

from solvers.backends import Backend, get_language_backend
from solvers.backends.equation_ast import (
    FUNCTION_ARITIES,
    RELATION_OPERATORS,
    BinaryOperation,
    FunctionCall,
    Term,
    collect_names,
    is_name,
    match_boolean_definition,
)
from solvers.errors import ProgramRejectedError
from solvers.proof import ConstraintSet

MAX_EQUATIONS = 200
MAX_TOKENS = 200

_SYMBOL_REPLACEMENTS = str.maketrans(
    {"−": "-", "–": "-", "×": "*", "·": "*", "÷": "/", "≤": "<=", "≥": ">=", "≠": "!=", "²": "^2", "³": "^3"}
    | dict.fromkeys("$€£", "")
)
_TOKEN_PATTERN = re.compile(
    r"[0-9]{1,3}(?:,[0-9]{3})+(?:\.[0-9]+)?|[0-9]*\.[0-9]+|[0-9]+|[A-Za-z][A-Za-z0-9_]*|\*\*|[<>!=]=|\S"
)


def compile_equations(
    equations: Sequence[str], find: Sequence[str], language: str | Backend, *, whole_numbers: bool = False
) -> ConstraintSet:
    """Compile `equations` to a program that asks for the values in `find`.

    Args:
        equations: Equations and inequalities, which may be chained.
        find: The names, expressions or comparisons to evaluate. Anything but a name gets a generated one,
            such as "answer".
        language: The target language, or its backend.
        whole_numbers: Whether the asked numbers must be integers.

    Raises:
        ProgramRejectedError: The input is invalid or ambiguous, or the backend cannot express it.
    """
    backend = get_language_backend(language)
    if backend.write_equations is None:
        raise ProgramRejectedError(
            f'Plain equations cannot be compiled to "{backend.language}". Write that itself.'
        )
    if not 0 < len(equations) + len(find) <= MAX_EQUATIONS:
        raise ProgramRejectedError(f"Write between 1 and {MAX_EQUATIONS} equations.")
    unknowns = _find_unknowns(equations, find)
    relations = [relation for equation in equations for relation in _parse_relations(equation, unknowns)]
    asked_names: list[str] = []
    for target in find:
        existing_names = collect_names(relations)
        sides, operators = _EquationParser(target, unknowns).parse_comparison_chain()
        term = sides[0]
        if operators and set(operators) == {"="}:
            relations += _parse_relations(target, unknowns)
        elif len(operators) > 1:
            raise ProgramRejectedError(f'"{target}" makes several comparisons. Ask for one at a time.')
        elif operators:
            term = BinaryOperation(operators[0], *sides)
            # A comparison is evaluated as a boolean. If it is meant as the solution of an inequality, as "x >
            # 2" may be, the value true would not be the answer.
            if not {*collect_names(sides)} <= {
                *collect_names([relation for relation in relations if relation.operator == "="])
            }:
                raise ProgramRejectedError(
                    f'"{target}" is read as a yes-or-no question. Give each name in it a value.'
                )
        if isinstance(term, str) and is_name(term):
            asked_names.append(term)
        else:
            name = "answer" if len(find) == 1 else f"answer{len(asked_names) + 1}"
            while name in existing_names:
                name = f"final_{name}"
            relations.append(BinaryOperation("=", name, term))
            asked_names.append(name)
    names = collect_names(relations)
    if undefined_names := [name for name in asked_names if name not in names]:
        raise ProgramRejectedError(f"No equation says what {undefined_names[0]} is. Add one that does.")
    if not names:
        raise ProgramRejectedError("The equations have no unknown. Give a name to what is asked.")
    asked_names = list(dict.fromkeys(asked_names))
    boolean_definitions = dict(filter(None, map(match_boolean_definition, relations)))
    numeric_names = [name for name in asked_names or names if name not in boolean_definitions]
    return backend.write_equations(relations, names, asked_names, numeric_names if whole_numbers else [])


def _tokenize(text: str) -> list[str]:
    tokens = _TOKEN_PATTERN.findall(text.translate(_SYMBOL_REPLACEMENTS).strip().rstrip(".;"))
    if len(tokens) > MAX_TOKENS or any(len(token) > 100 for token in tokens):
        raise ProgramRejectedError(f'"{text[:60]}..." is too long. Split it into shorter equations.')
    return [{"**": "^", "==": "="}.get(token, token) for token in tokens]


def _find_unknowns(equations: Sequence[str], find: Sequence[str]) -> set[str]:
    """Return the names that are a factor when they follow a number ("0.05 n"), and not a unit ("5 m").

    Such a name also occurs on its own. A name that an equation defines is excluded, because it may be a unit
    too: "hours = 3", "pay = 3 hours * 20".
    """
    standalone_names, defined_names = set(), set()
    for text in (*equations, *find):
        tokens = _tokenize(text)
        standalone_names |= {
            name
            for previous_token, name in pairwise(["", *tokens])
            if not re.search(r"^[\d.]|\)", previous_token)
        }
        defined_names |= set(tokens[:1] if tokens[1:2] == ["="] else ())
    return {name for name in standalone_names - defined_names if is_name(name)}


def _parse_relations(equation: str, unknowns: set[str]) -> list[BinaryOperation]:
    sides, operators = _EquationParser(equation, unknowns).parse_comparison_chain()
    if not operators:
        raise ProgramRejectedError(f'"{equation}" is not an equation: it has no "=".')
    relations = [BinaryOperation(*parts) for parts in zip(operators, sides, sides[1:], strict=False)]
    # In "cost = 3 * 4 = 12" the last side is the model's own arithmetic. Drop it, so that the solver computes
    # the value.
    if (
        len(operators) > 1
        and set(operators) == {"="}
        and collect_names(sides[:1])
        and not collect_names(sides[-2:])
    ):
        relations.pop()
    return relations


class _EquationParser:
    """A recursive descent parser for one line. `_tokens` is reversed, so the next token is its last item."""

    def __init__(self, text: str, unknowns: set[str]) -> None:
        self._text, self._last_token, self._tokens = text, "", _tokenize(text)[::-1]
        self._unknowns = unknowns

    def parse_comparison_chain(self) -> tuple[list[Term], list[str]]:
        """Parse the whole line, and return its expressions and the comparison operators between them."""
        sides, operators = [self._parse_sum()], []
        while operator := self._accept_token(*RELATION_OPERATORS):
            operators.append(operator)
            sides.append(self._parse_sum())
        if self._tokens:
            raise self._build_syntax_error()
        return sides, operators

    def _parse_sum(self) -> Term:
        term = self._parse_product()
        while operator := self._accept_token("+", "-"):
            is_left_a_proportion = self._last_token == "%" or term in ("1", "0")
            term = BinaryOperation(operator, term, right := self._parse_product())
            if (
                self._last_token == "%"
                and not is_left_a_proportion
                and isinstance(right, BinaryOperation)
                and right.operator == "/"
            ):
                raise self._build_ambiguity_error(
                    f"a {operator} 10%", f"a * (1 {operator} 10%)", f"a {operator} 0.1"
                )
        return term

    def _parse_product(self) -> Term:
        term = self._parse_factor()
        while operator := self._accept_token("*", "/"):
            term = BinaryOperation(operator, term, self._parse_factor(preceding_operator=operator))
        return term

    def _parse_factor(self, preceding_operator: str = "") -> Term:
        if self._accept_token("-"):
            return BinaryOperation("-", "0", self._parse_factor(preceding_operator))
        term = self._parse_atom()
        if self._accept_token("%"):
            return BinaryOperation("/", term, "100")
        if self._accept_token("^"):
            if preceding_operator == "^":
                raise self._build_ambiguity_error("a^b^c", "(a^b)^c", "a^(b^c)")
            return BinaryOperation("^", term, self._parse_factor(preceding_operator="^"))
        # Implicit multiplication: "3x" and "2(x + 1)" are products, but in "3 apples" the name may be a unit,
        # and "f(x)" is a function call.
        next_token = self._tokens[-1] if self._tokens else ""
        is_variable = isinstance(term, str) and is_name(term)
        is_adjacent_letter = (
            len(next_token) == 1 and is_name(next_token) and re.search(rf"[0-9)]{next_token}\b", self._text)
        )
        if not is_variable and (next_token == "(" or next_token in self._unknowns or is_adjacent_letter):
            if preceding_operator in ("/", "^"):
                raise self._build_ambiguity_error(
                    f"a{preceding_operator}2(b)",
                    f"(a{preceding_operator}2) * b",
                    f"a{preceding_operator}(2 * b)",
                )
            return BinaryOperation("*", term, self._parse_factor())
        return term

    def _parse_atom(self) -> Term:
        if self._accept_token("("):
            term = self._parse_sum()
            if not self._accept_token(")"):
                raise self._build_syntax_error()
            return term
        if not self._tokens or not re.match(r"[A-Za-z]|\.?[0-9]", self._tokens[-1]):
            raise self._build_syntax_error()
        token = self._last_token = self._tokens.pop().replace(",", "")
        if (function := token.lower().replace("ceiling", "ceil")) in (
            *FUNCTION_ARITIES,
            "sqrt",
        ) and self._accept_token("("):
            return self._parse_call(function)
        return token if is_name(token) else re.sub(r"^0*(?=[0-9])", "", f"0{token}")

    def _parse_call(self, function: str) -> Term:
        if FUNCTION_ARITIES.get(function) == 2 and re.search(r"[0-9],[0-9]{3}", self._text):
            raise self._build_ambiguity_error(f"{function}(5,100)", f"{function}(5, 100)", "5100")
        arguments = [self._parse_sum()]
        while FUNCTION_ARITIES.get(function) == 2 and self._accept_token(","):
            arguments.append(self._parse_sum())
        if len(arguments) < FUNCTION_ARITIES.get(function, 1) or not self._accept_token(")"):
            raise self._build_syntax_error()
        if function == "sqrt":
            return BinaryOperation("^", arguments[0], BinaryOperation("/", "1", "2"))
        if len(arguments) == 1:
            return FunctionCall(function, (arguments[0],))
        return reduce(lambda *pair: FunctionCall(function, pair), arguments)

    def _accept_token(self, *expected: str) -> str:
        """Consume and return the next token if it is in `expected`. Otherwise return ""."""
        if not self._tokens or self._tokens[-1] not in expected:
            return ""
        self._last_token = self._tokens.pop()
        return self._last_token

    def _build_ambiguity_error(
        self, form: str, first_reading: str, second_reading: str
    ) -> ProgramRejectedError:
        return ProgramRejectedError(
            f'"{self._text}" can be read in two ways. For {form}, write {first_reading} or {second_reading}.'
        )

    def _build_syntax_error(self) -> ProgramRejectedError:
        location = f'at "{self._tokens[-1]}"' if self._tokens else "at its end"
        return ProgramRejectedError(
            f'Cannot read "{self._text}" {location}. '
            "Use only names, numbers, + - * / ^ and brackets, with no units."
        )
