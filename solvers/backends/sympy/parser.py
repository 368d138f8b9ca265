"""Parses a SymPy program with Python's `ast` module, and rejects all syntax that is not on an allowlist.

The error messages are sent to the model as feedback.
"""

import ast
import re
import textwrap
from fractions import Fraction

from solvers.errors import ProgramRejectedError

ALLOWED_MODULES = {"sympy", "math", "fractions"}
_ALLOWED_NODE_TYPES = (
    *(ast.Module, ast.Expr, ast.Assign, ast.AugAssign, ast.Import, ast.ImportFrom, ast.alias),
    *(ast.Constant, ast.Name, ast.Load, ast.Store, ast.Attribute, ast.Call, ast.keyword, ast.Starred),
    *(ast.List, ast.Tuple, ast.Dict, ast.Subscript, ast.Slice, ast.JoinedStr, ast.FormattedValue),
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.MatMult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow),
    *(ast.UnaryOp, ast.UAdd, ast.USub, ast.Not, ast.BoolOp, ast.And, ast.Or, ast.BitAnd, ast.BitOr),
    *(ast.Compare, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
    *(ast.IfExp, ast.ListComp, ast.GeneratorExp, ast.comprehension),
)
_NODE_DISPLAY_NAMES = {
    "FunctionDef": "def",
    "ClassDef": "class",
    "AnnAssign": "name: type",
    "NamedExpr": ":=",
}


def parse_program(source: str) -> ast.Module:
    """Return the syntax tree of `source`, with `^` as exponentiation and each decimal as an exact `Fraction`.

    Raises:
        ProgramRejectedError: `source` has a syntax error, or syntax, a name or an import that is not allowed.
    """
    # ^ is replaced before parsing, because in Python it has lower precedence than +.
    source = textwrap.dedent(source).replace("^", "**").translate(str.maketrans("−×÷", "-*/"))
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        hint = " Write each product with *, as in 2*x." if "decimal literal" in error.msg else ""
        if "cannot assign" in error.msg or "cannot contain assignment" in error.msg:
            hint = " Write an equation as Eq(left, right)."
        raise ProgramRejectedError(
            f"line {error.lineno}: syntax error: {error.msg.rstrip('.')}.{hint}"
        ) from None
    except MemoryError, RecursionError, ValueError:
        raise ProgramRejectedError("The program is nested too deeply to read.") from None
    lines = source.encode().split(b"\n")
    for statement in tree.body:
        for node in ast.walk(statement):
            _validate_node(node, f"line {getattr(node, 'lineno', statement.lineno)}")
            if isinstance(node, ast.Constant) and isinstance(node.value, float):
                text = lines[node.lineno - 1][node.col_offset : node.end_col_offset].decode()
                if re.search(r"[eE][-+]?[\d_]{5}", text):
                    raise ProgramRejectedError(
                        f"line {node.lineno}: the exponent of {text[:40]} is too large."
                    )
                node.value = Fraction(text)  # type: ignore[assignment]
    return tree


def _validate_node(node: ast.AST, location: str) -> None:
    if not isinstance(node, _ALLOWED_NODE_TYPES):
        construct = _NODE_DISPLAY_NAMES.get(type(node).__name__, type(node).__name__.lower())
        raise ProgramRejectedError(
            f'{location}: "{construct}" is not allowed. Use assignments and expressions only.'
        )
    name = getattr(node, "id", None) or getattr(node, "attr", "")
    if name.startswith("_") and name != "_":
        raise ProgramRejectedError(f'{location}: the name "{name}" is not allowed.')
    if isinstance(node, ast.Constant) and not isinstance(node.value, int | float | str):
        hint = " Write the imaginary unit as I." if isinstance(node.value, complex) else ""
        raise ProgramRejectedError(f"{location}: {ast.unparse(node)[:40]} is not allowed.{hint}")
    if isinstance(node, ast.Import | ast.ImportFrom):
        modules = (
            [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]
        )
        if any(module.split(".")[0] not in ALLOWED_MODULES for module in modules):
            raise ProgramRejectedError(f"{location}: only sympy, math and fractions can be imported.")
    if isinstance(node, ast.Expr | ast.Assign) and isinstance(node.value, ast.Tuple):
        for left, right in zip(node.value.elts, node.value.elts[1:], strict=False):
            is_adjacent = right.col_offset == (left.end_col_offset or 0) + 1
            if (
                is_adjacent
                and ast.unparse(left)[-1].isdigit()
                and re.match(r"0\b|\d{3}\b", ast.unparse(right))
            ):
                raise ProgramRejectedError(f"{location}: write numbers without a thousands separator.")
