"""Parses the supported subset of FEEL, DMN's expression language, into the syntax trees of conditions.

The subset is literals, names, paths, arithmetic, comparisons, `and`, `or`, `not`, `if` and simple unary
tests. Anything else raises a `ValueError` that names the construct.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any

from neuron_core.conditions.tree import Constant, FieldPath, FieldReference, Node, Operation
from neuron_core.error_text import format_suggestion_or_choices
from neuron_core.serialization.json_values import format_excerpt
from solvers.rulebooks.decision_tables.model import MATCH_ALL, Interval, UnaryTest

# These limits bound the depth of a syntax tree.
_MAX_OPERATIONS, _MAX_NESTING = 60, 20
_WORD = r"(?!(?:and|or|then|else|in|between|instance|return|satisfies)\b)\w+"
NAME_PATTERN = rf"(?!\d){_WORD}(?:\s+{_WORD})*"
_STRING = r'"(?:[^"\\]|\\.)*"'
_NUMBER = r"-?\s*(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][+-]?\d{1,3})?(?!\w)"
_WHITESPACE_AND_COMMENTS = re.compile(r"(?:\s+|//[^\n]*|/\*.*?\*/)*", re.DOTALL)
_KEYWORD_VALUES = {"true": True, "false": False, "null": None}
# The binary operators, from the lowest precedence to the highest.
_OPERATOR_LEVELS = (r"or\b", r"and\b", r"<=|>=|!=|[<>=]", r"[+-]", r"\*(?!\*)|/")
_UNSUPPORTED_CONSTRUCTS = (
    (r"(for|some|every|between|in|instance of)\b", 'the keyword "{}"'),
    (r"(date and time|years and months duration)\s*\(", "the function {}()"),
    (rf"({NAME_PATTERN})\s*\(", "the function {}()"),
    (r"(\*\*)", "exponentiation ({})"),
    (r"(\?)", "the input placeholder ({})"),
    (r"(@)", "a time or duration literal ({})"),
    (r"\[", "a list, range or filter in an expression"),
    (r"\{", "a context"),
)


@dataclass(frozen=True)
class Scope:
    """The path that each visible name refers to, and the paths whose values are lists."""

    paths: Mapping[str, FieldPath]
    list_paths: Collection[FieldPath] = ()


EMPTY_SCOPE = Scope({})


@dataclass(frozen=True)
class _DateConstant(Constant):
    """A date literal. Its value is ISO 8601 text, as in conditions."""


@dataclass(frozen=True)
class UnaryTests:
    """The parsed text of an input entry or of a list of allowed values.

    Attributes:
        alternatives: Lists of comparisons of the input, each an operator and its right operand. The input
            matches if all the comparisons of one list are true.
        is_negated: Whether every other input matches instead.
    """

    alternatives: tuple[tuple[tuple[str, Node], ...], ...]
    is_negated: bool = False

    def to_constant_test(self) -> UnaryTest | None:
        """Return the equivalent test of a decision table, or None if an operand is not a literal."""
        values, intervals = list[Any](), list[Interval]()
        for comparisons in self.alternatives:
            if not all(isinstance(node, Constant) and operator != "!=" for operator, node in comparisons):
                return None
            operands = {operator: _get_literal(node) for operator, node in comparisons}
            if "=" in operands:
                values.append(operands["="])
                continue
            kinds = {get_literal_type(operand) for operand in operands.values()}
            if kinds not in ({"number"}, {"date"}):
                raise ValueError("the bounds of an interval must be either numbers or dates")
            low, high = operands.get(">", operands.get(">=")), operands.get("<", operands.get("<="))
            intervals.append(Interval(low, high, ">" not in operands, "<" not in operands))
        return UnaryTest(tuple(values), tuple(intervals), self.is_negated) if self.alternatives else MATCH_ALL

    def build_condition(self, subject: Node) -> Node:
        """Return the condition that `subject` matches."""
        alternatives = tuple(
            Operation(
                "and", tuple(_build_operation(operator, subject, node) for operator, node in comparisons)
            )
            for comparisons in self.alternatives
        )
        condition = Operation("or", alternatives) if alternatives else Constant(True)
        return Operation("not", (condition,)) if self.is_negated else condition


def get_literal_type(value: object) -> str:
    """Return the name of FEEL's type for the literal `value`."""
    return {bool: "boolean", str: "string", date: "date", type(None): "null"}.get(type(value), "number")


def parse_feel_expression(text: str, scope: Scope) -> Node:
    """Parse the expression `text`, which may use the names in `scope`. Empty text is null."""
    parser = _FeelParser(text, scope)
    return parser.parse_completely(parser.parse_expression) if text else Constant(None)


def parse_unary_tests(text: str, scope: Scope) -> UnaryTests:
    """Parse `text`, such as `< 25`, `[1..5), 7` or `not("a", "b")`. Empty text and `-` match everything."""
    parser = _FeelParser(text, scope)
    return UnaryTests(()) if text in ("", "-") else parser.parse_completely(parser.parse_tests)


def _get_literal(node: Any) -> Any:
    return date.fromisoformat(str(node.value)) if isinstance(node, _DateConstant) else node.value


def _build_operation(operator: str, left: Node, right: Node) -> Node:
    operation = Operation("==" if operator in ("=", "!=") else operator, (left, right))
    return Operation("not", (operation,)) if operator == "!=" else operation


class _FeelParser:
    """A recursive-descent parser. It has no separate lexer, since a name may contain spaces and operators."""

    def __init__(self, text: str, scope: Scope) -> None:
        self._text, self._paths, self._list_paths = text, scope.paths, scope.list_paths
        self._position = self._operation_count = self._nesting = 0
        self._accept("")

    def parse_completely[T](self, parse: Callable[[], T]) -> T:
        result = parse()
        if self._position < len(self._text):
            raise self._build_error()
        return result

    def parse_tests(self) -> UnaryTests:
        is_negated = bool(self._accept(r"not\s*\("))
        alternatives = [self._parse_test()]
        while self._accept(","):
            alternatives.append(self._parse_test())
        if is_negated:
            self._expect(r"\)")
        if len(alternatives) == 1 and alternatives[0][0][0] == "!=":
            return UnaryTests(((("=", alternatives[0][0][1]),),), not is_negated)
        return UnaryTests(tuple(alternatives), is_negated)

    def _parse_test(self) -> tuple[tuple[str, Node], ...]:
        self._operation_count = 0
        if opening := self._accept(r"[\[\]]|\((?=[^,]*\.\.)"):
            low = self.parse_expression(level=3)
            if not self._accept(r"\.\."):
                raise ValueError("a list is unsupported FEEL. Write the values without brackets")
            high = self.parse_expression(level=3)
            closing = self._expect(r"[\[\])]")
            return (">=" if opening[0] == "[" else ">", low), ("<=" if closing[0] == "]" else "<", high)
        operator = self._accept(_OPERATOR_LEVELS[2])
        operand = self.parse_expression(level=3)
        is_list = isinstance(operand, FieldReference) and operand.path in self._list_paths
        return ((operator[0] if operator else "in" if is_list else "=", operand),)

    def parse_expression(self, level: int = 0) -> Node:
        if level == len(_OPERATOR_LEVELS):
            self._nesting += 1
            if self._nesting > _MAX_NESTING:
                raise ValueError(f"the expression has more than {_MAX_NESTING} levels of nesting")
            operand = self._parse_operand()
            self._nesting -= 1
            return operand
        node = self.parse_expression(level + 1)
        while operator := self._accept(_OPERATOR_LEVELS[level]):
            self._operation_count += 1
            if self._operation_count > _MAX_OPERATIONS:
                raise ValueError(f"the expression has more than {_MAX_OPERATIONS} operators")
            node = _build_operation(operator[0], node, self.parse_expression(level + 1))
        return node

    def _parse_operand(self) -> Node:
        if string := self._accept(_STRING):
            return Constant(_decode_string(string[0]))
        if number := self._accept(_NUMBER):
            return Constant(_decode_number(number[0]))
        if day := self._accept(r'date\s*\(\s*"([^"]*)"\s*\)|@"(\d{4}-\d\d-\d\d)"'):
            try:
                return _DateConstant(date.fromisoformat(day[1] or day[2] or "").isoformat())
            except ValueError:
                raise ValueError(f'{day[0]} is not a date such as date("2025-01-31")') from None
        if keyword := self._accept(r"(true|false|null)\b"):
            return Constant(_KEYWORD_VALUES[keyword[0]])
        if self._accept("-"):
            return Operation("-", (Constant(0), self.parse_expression(len(_OPERATOR_LEVELS))))
        if opening := self._accept(r"(not\s*)?\("):
            node = self.parse_expression()
            self._expect(r"\)")
            return Operation("not", (node,)) if opening[1] else node
        if self._accept(r"if\b"):
            operands = [self.parse_expression()]
            for branch_keyword in (r"then\b", r"else\b"):
                self._expect(branch_keyword)
                operands.append(self.parse_expression())
            return Operation("if", tuple(operands))
        return self._parse_reference()

    def _parse_reference(self) -> Node:
        candidates = (
            name for name in self._paths if self._text.startswith(name.partition(" ")[0], self._position)
        )
        for name in sorted(candidates, key=len, reverse=True):
            if self._accept(r"\s+".join(map(re.escape, name.split())) + rf"(?!\w|\s*\(|\s+{_WORD})"):
                path = self._paths[name]
                while field := self._accept(rf"\.\s*({NAME_PATTERN})"):
                    path = (*path, " ".join(field[1].split()))
                return FieldReference(path)
        raise self._build_error(is_operand=True)

    def _accept(self, pattern: str) -> re.Match[str] | None:
        """If `pattern` matches at the current position, consume it and any whitespace after it."""
        if match := re.compile(pattern).match(self._text, self._position):
            whitespace = _WHITESPACE_AND_COMMENTS.match(self._text, match.end())
            self._position = (whitespace or match).end()
        return match

    def _expect(self, pattern: str) -> re.Match[str]:
        if match := self._accept(pattern):
            return match
        raise self._build_error()

    def _build_error(self, *, is_operand: bool = False) -> ValueError:
        remainder = self._text[self._position :]
        for pattern, construct in _UNSUPPORTED_CONSTRUCTS:
            if match := re.match(pattern, remainder):
                return ValueError(f"{construct.format(*match.groups())} is unsupported FEEL")
        if is_operand and (name := re.match(NAME_PATTERN, remainder)):
            hint = format_suggestion_or_choices(name[0], self._paths) if self._paths else ""
            return ValueError(
                f'"{name[0]}" is not an input or a decision. Text needs double quotes. {hint}'.strip()
            )
        problem = f"is invalid at {format_excerpt(remainder, 30)}" if remainder else "is incomplete"
        return ValueError(f"the FEEL text {format_excerpt(self._text, 60)} {problem}")


def _decode_string(literal: str) -> str:
    """Decode FEEL's escapes, which are JSON's plus `\\'`. Any other backslash is literal."""

    def to_json_escape(escape: re.Match[str]) -> str:
        return "'" if escape[0] == "\\'" else escape[0] if escape[1] else "\\\\"

    return str(
        json.loads(re.sub(r"""\\(['"\\nrt]|u[0-9a-fA-F]{4})?""", to_json_escape, literal), strict=False)
    )


def _decode_number(literal: str) -> int | float:
    number = Decimal("".join(literal.split()))
    if number == number.to_integral_value() and number.adjusted() < 34:
        return int(number)
    if Decimal(repr(float(number))) != number:
        raise ValueError(
            f"{format_excerpt(literal, 40)} has more than 15 significant digits, or is too large"
        )
    return float(number)
