"""Parses the text of a condition into the syntax tree of `tree.py`.

A lexical pass replaces each name with a placeholder, Python's `ast.parse` finds the structure, and the
supported subset of Python's AST is converted to condition nodes. Nothing is executed.
"""

import ast
import math
import re
import warnings

from neuron_core.conditions.date_functions import DATE_FUNCTIONS
from neuron_core.conditions.tree import (
    Aggregation,
    Constant,
    ExternalCalls,
    FieldReference,
    LoopVariable,
    Node,
    Operation,
    PresenceTest,
)
from neuron_core.error_text import format_suggestion
from neuron_core.errors import UsageError

_MAX_DEPTH = 60
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_KEYWORDS = {"and", "or", "not", "in", "is", "if", "else"}
_OPERATORS: dict[type[ast.AST], str] = {
    ast.And: "and", ast.Or: "or",
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%",
    ast.Eq: "==", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.In: "in", ast.Is: "==",
}  # fmt: skip
_NEGATED_OPERATORS: dict[type[ast.AST], str] = {ast.NotEq: "==", ast.IsNot: "==", ast.NotIn: "in"}
# The minimum and maximum number of arguments of each built-in function.
_FUNCTION_ARITIES = {
    **dict.fromkeys(("has", "len", "abs", "sum", "all", "any", "lower", "upper", "is_date"), (1, 1)),
    **dict.fromkeys(("startswith", "endswith"), (2, 2)),
    **{name: (len(parameters), len(parameters)) for name, parameters in DATE_FUNCTIONS.items()},
    **dict.fromkeys(("min", "max"), (1, math.inf)),
    "round": (1, 2),
}
_AGGREGATE_FUNCTIONS = ("sum", "len", "all", "any", "min", "max")
_MAX_ROUND_DIGITS = 20
# Matches the text after the keyword "for". Where it does not match, "for" is the name of a field.
_LOOP_TARGET = re.compile(r"\s+(?!not\b)(\w+|`[^`]+`)\s+in\b")
_TOKEN = re.compile(
    r"""(?P<string>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
    r"|`(?P<quoted>[^`]+)`|(?P<number>\d[\d_]*(?:\.\d*)?(?:[eE][+-]?\d+)?)|(?P<name>[^\W\d]\w*)"
    r"|(?P<sign>[\s≥≤≠−#])"
)
# "#" would start a Python comment and silently drop the rest of the condition.
_SYMBOL_REPLACEMENTS = {"≥": ">=", "≤": "<=", "≠": "!=", "−": "-", "#": "?"}
_SYNTAX_HINTS = (
    (r"&", 'Write "and".'),
    (r"\|", 'Write "or".'),
    (r"!(?!=)", 'Write "not".'),
    (r"=>|=<", 'Write ">=" or "<=".'),
    (r"<>", 'Write "!=".'),
    (r"(?<![=!<>])=(?!=)|===", 'Write "==" to compare.'),
    (r"\b(AND|OR|NOT|IN)\b", 'Write "and", "or", "not" and "in" in lower case.'),
    (r"[“”‘’]", "Use straight quotes."),
    (r"\d\s*%\s*($|and\b|or\b|\))", 'Leave out the "%" sign.'),
    (r"\d,\d", "Write numbers with a decimal point and no thousands separator."),
    (r"\bfor\b", "Put one loop in sum, len, all, any, min or max: sum(line.amount for line in lines)."),
)


class ConditionError(UsageError):
    """A condition has a syntax error, or calls a function incorrectly."""


def parse_tree(source: str, extra_function: str | None = None) -> tuple[Node, ExternalCalls]:
    """Parse `source`, which may call `extra_function` as well as the built-in functions.

    Returns:
        The syntax tree, and the calls of `extra_function`. In the tree, each call is replaced by a field
        reference.

    Raises:
        ConditionError: `source` is not a valid condition.
    """
    parser = _ConditionParser(source, extra_function)
    return parser.parse(), tuple(parser.calls)


class _ConditionParser:
    def __init__(self, source: str, extra_function: str | None) -> None:
        self._source, self._function = source, extra_function
        self.calls: list[tuple[str, tuple[Node, ...]]] = []
        self._loops: list[str] = []
        self._names: dict[str, str] = {}

    def parse(self) -> Node:
        text = _TOKEN.sub(self._rewrite_token, self._source).strip()
        if not text:
            raise self._build_error("it is empty")
        try:
            with warnings.catch_warnings(action="ignore"):
                return self._convert_node(ast.parse(text, mode="eval").body, 0)
        except (SyntaxError, ValueError) as error:
            raise self._build_syntax_error("it is not a complete expression") from error
        except (RecursionError, MemoryError) as error:
            raise self._build_error("it is nested too deeply") from error

    def _rewrite_token(self, token: re.Match[str]) -> str:
        # Python's parser gets a placeholder for each name, so a field may be named `from` or `unit price`.
        text = token.group()
        if token["sign"]:
            return _SYMBOL_REPLACEMENTS.get(text, " ")
        if token["string"] or token["number"] or text in _KEYWORDS:
            return text
        if text == "for" and _LOOP_TARGET.match(token.string, token.end()):
            return text
        if text in _CONSTANTS and not token.string[: token.start()].endswith("."):
            return repr(_CONSTANTS[text])
        placeholder = f"_{len(self._names)}"
        self._names[placeholder] = token["quoted"] or text
        return f" {placeholder} "

    def _convert_node(self, node: ast.expr, depth: int) -> Node:
        if depth > _MAX_DEPTH:
            raise self._build_error("it is nested too deeply")

        def build_operation(operator: str, *operands: ast.expr) -> Operation:
            return Operation(operator, tuple(self._convert_node(operand, depth + 1) for operand in operands))

        match node:
            case ast.Constant(float(value)) if not math.isfinite(value):
                raise self._build_error("a number is too large")
            case ast.Constant(bool() | int() | float() | str() | None as value):
                return Constant(value)
            case ast.Name(name) if self._names[name] in self._loops:
                levels = {item: level for level, item in enumerate(self._loops)}
                return LoopVariable(levels[self._names[name]], (), self._names[name])
            case ast.Name(name):
                return FieldReference((self._names[name],))
            case ast.Attribute(container, name):
                return _build_subscript(self._convert_node(container, depth + 1), Constant(self._names[name]))
            case ast.Subscript(container, key):
                return _build_subscript(
                    self._convert_node(container, depth + 1), self._convert_node(key, depth + 1)
                )
            case ast.Tuple() if depth == 0:
                pass  # A thousands separator, as in "amount > 1,000", parses as a tuple. It is an error.
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return build_operation("list", *items)
            case ast.Dict(keys, values):
                table = build_operation(
                    "table", *(part for pair in zip(keys, values, strict=True) for part in pair if part)
                )
                if not all(isinstance(key, ast.Constant) and isinstance(key.value, str) for key in keys):
                    raise self._build_error(
                        "a table's keys must be text", "Write {'gold': 500, 'basic': 100}."
                    )
                return table
            case ast.UnaryOp(ast.Not(), operand):
                return build_operation("not", operand)
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                operand_node, is_negation = self._convert_node(operand, depth + 1), isinstance(sign, ast.USub)
                match operand_node:
                    case Constant(int() | float() as number) if not isinstance(number, bool):
                        return Constant(-number if is_negation else number)
                return Operation("-" if is_negation else "+", (Constant(0), operand_node))
            case ast.BoolOp(operator, operands):
                return build_operation(_OPERATORS[type(operator)], *operands)
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return build_operation(_OPERATORS[type(operator)], left, right)
            case ast.IfExp(test, then, otherwise):
                return build_operation("if", test, then, otherwise)
            case ast.Compare(left, operators, comparators):
                comparisons = tuple(
                    Operation(
                        "not",
                        (build_operation(_NEGATED_OPERATORS[type(operator)], left_operand, right_operand),),
                    )
                    if type(operator) in _NEGATED_OPERATORS
                    else build_operation(_OPERATORS[type(operator)], left_operand, right_operand)
                    for operator, left_operand, right_operand in zip(
                        operators, [left, *comparators], comparators, strict=False
                    )
                )
                return comparisons[0] if len(comparisons) == 1 else Operation("and", comparisons)
            case ast.Call(ast.Name(name), [ast.GeneratorExp() | ast.ListComp() as loop], keywords):
                return self._convert_loop(self._names[name], loop, keywords, depth + 1)
            case ast.Call(ast.Name(name), arguments, []):
                return self._convert_call(build_operation(self._names[name], *arguments))
            case ast.Call(ast.Attribute(container, name), arguments, []):
                return self._convert_call(build_operation(self._names[name], container, *arguments))
            case ast.GeneratorExp() | ast.ListComp():
                raise self._build_syntax_error("a loop is not a complete expression")
        raise self._build_syntax_error("it uses syntax that conditions do not support")

    def _convert_loop(
        self, name: str, loop: ast.GeneratorExp | ast.ListComp, keywords: list[ast.keyword], depth: int
    ) -> Node:
        [generator, *extra_generators] = loop.generators
        if extra_generators or name not in _AGGREGATE_FUNCTIONS or not isinstance(generator.target, ast.Name):
            raise self._build_syntax_error("it uses a loop that conditions do not support")
        items = self._convert_node(generator.iter, depth)
        self._loops.append(self._names[generator.target.id])
        tests = tuple(self._convert_node(test, depth) for test in generator.ifs)
        test = Operation("and", tests) if tests else Constant(True)
        aggregation = Aggregation(name, items, self._convert_node(loop.elt, depth), test)
        self._loops.pop()
        if not keywords:
            return aggregation
        if name not in ("min", "max") or [self._names.get(key.arg or "") for key in keywords] != ["default"]:
            raise self._build_error("only min() and max() take a named argument, which is default")
        has_items = Aggregation("any", items, Constant(True), test)
        return Operation("if", (has_items, aggregation, self._convert_node(keywords[0].value, depth)))

    def _convert_call(self, call: Operation) -> Node:
        name, argument_count = call.operator, len(call.operands)
        if name == self._function:
            self.calls.append((key := f"{name}({len(self.calls)})", call.operands))
            return FieldReference((key,))
        if name not in _FUNCTION_ARITIES:
            function_names = [*_FUNCTION_ARITIES, *filter(None, [self._function])]
            hint = (
                format_suggestion(name, function_names).strip() or f"There are: {', '.join(function_names)}."
            )
            raise self._build_error(f'there is no function "{name}"', hint)
        min_count, max_count = _FUNCTION_ARITIES[name]
        if not min_count <= argument_count <= max_count:
            expected_count = f"{min_count}" + (
                "" if max_count == min_count else " or 2" if max_count == 2 else " or more"
            )
            raise self._build_error(f"{name}() takes {expected_count} argument(s), not {argument_count}")
        match name, call.operands:
            case "has", [FieldReference(path)]:
                return PresenceTest(path)
            case "has", [operand] if not isinstance(operand, LoopVariable):
                raise self._build_error(
                    "has() takes a field", "Write it without quotes, as in has(order.coupon)."
                )
            case "min" | "max", [FieldReference() | Constant()]:
                hint = f"For a list, write {name}(x for x in scores)."
                raise self._build_error(f"{name}() takes 2 or more arguments, or a loop", hint)
            case "sum" | "all" | "any" | "min" | "max", [items]:
                return Aggregation(name, items, LoopVariable(len(self._loops), (), "an item"), Constant(True))
            case "round", [number]:
                return Operation(name, (number, Constant(0)))
            case "round", [_, Constant(int(digits))] if (
                abs(digits) <= _MAX_ROUND_DIGITS and type(digits) is int
            ):
                pass
            case "round", _:
                raise self._build_error(
                    "round() needs an integer literal as its number of digits", "Write round(amount, 2)."
                )
        return call

    def _build_syntax_error(self, problem: str) -> ConditionError:
        source_without_strings = _TOKEN.sub(
            lambda token: "_" if token["string"] else token.group(), self._source
        )
        hint = next(
            (hint for pattern, hint in _SYNTAX_HINTS if re.search(pattern, source_without_strings)), None
        )
        return self._build_error(problem, hint or 'A condition looks like: amount >= 100 and tier == "gold"')

    def _build_error(self, problem: str, hint: str = "") -> ConditionError:
        return ConditionError(f"cannot read the condition {self._source!r}: {problem}. {hint}".strip())


def _build_subscript(container: Node, key: Node) -> Node:
    match container, key:
        case FieldReference(path), Constant(str() | int() as name) if not isinstance(name, bool):
            return FieldReference((*path, name))
        case LoopVariable(level, path, item), Constant(str() | int() as name) if not isinstance(name, bool):
            return LoopVariable(level, (*path, name), item)
    return Operation("[]", (container, key))
