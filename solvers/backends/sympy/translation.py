"""Generates and inspects SymPy source for the agent, without importing SymPy.

It compiles parsed equations to a call of `solve`, and extracts statements and numerals for the check
`grounded`.
"""

import ast
import re
from collections.abc import Iterator

from solvers.backends.equation_ast import BinaryOperation, format_infix, is_name, match_boolean_definition
from solvers.errors import ProgramRejectedError
from solvers.parsing.numerals import Numeral, find_infix_numerals
from solvers.proof import ConstraintSet


def write_equations(
    relations: list[BinaryOperation], names: list[str], asked_names: list[str], integer_names: list[str]
) -> ConstraintSet:
    """Return a program that solves `relations` for `names`, and asks for `asked_names`.

    The symbols in `integer_names` are integers, and the others are real.

    Raises:
        ProgramRejectedError: A relation is, or contains, an inequality.
    """
    if any(relation.operator != "=" or match_boolean_definition(relation) for relation in relations):
        raise ProgramRejectedError("The sympy backend takes plain equations, but no inequalities.")

    def format_leaf(token: str) -> str:
        if not is_name(token):
            return token
        return f"Symbol('{token}', {'integer' if token in integer_names else 'real'}=True)"

    sides = [
        [format_infix(side, format_leaf, {"^": "**"}) for side in (relation.left, relation.right)]
        for relation in relations
    ]
    equations = "".join(f"    Eq({left}, {right}),\n" for left, right in sides)
    source = f"solve([\n{equations}], [{', '.join(map(format_leaf, names))}], dict=True)"
    return ConstraintSet(language="sympy", source=source, asked=tuple(asked_names))


def extract_statements(source: str, objective: str) -> Iterator[str]:
    """Yield the statements and equations of `source` as infix text, for the check `grounded`.

    Source that does not parse is yielded line by line. `objective` is not used.
    """
    source = re.sub(
        r"""\b(?:\w+\.)?(?:Symbol|symbols)\(\s*['"]([^'"]*)['"][^()]*\)""", _replace_symbol_call, source
    )
    try:
        body = ast.parse(source.strip()).body
    except SyntaxError, ValueError, RecursionError, MemoryError:
        yield from source.splitlines()
        return
    for statement in body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            continue
        for node in ast.walk(statement):
            match node:
                case ast.Call(ast.Name("Eq") | ast.Attribute(attr="Eq"), [left, right]):
                    yield f"{ast.unparse(left)} = {ast.unparse(right)}"
                    node.args = []
                case ast.Call(ast.Name("solve"), [ast.BinOp() as residual, *_]):
                    yield f"{ast.unparse(residual)} = 0"
        text = ast.unparse(statement)
        yield f"result = {text}" if statement is body[-1] and isinstance(statement, ast.Expr) else text


def _replace_symbol_call(call: re.Match[str]) -> str:
    return "(" + ", ".join(re.findall(r"[^\W\d]\w*", call[1])) + ")"


def find_numerals(text: str) -> Iterator[Numeral]:
    """Yield the numeric literals in `text`, skipping comments."""
    return find_infix_numerals(text, r"#[^\n]*")
