"""A shallow, language-independent parser that finds which names and numbers share a program statement.

Each backend splits its programs into infix statements. The grounding check uses the result to detect
hardcoded answers.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction

from solvers.proof import ConstraintSet

_NUMBER = r"(?<![\w#])(?:0x[0-9a-fA-F]+|[0-9]+(?:_[0-9]+)*(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,3})?|\.[0-9]+)"
_RANGE = r"(?<![\w.])(-?\w+)\s*\.\.\s*(-?\w+)"
_KEYWORDS = {"constraint", "var", "par", "int", "float", "bool", "is", "in", "ins", "not", "true", "false"}


@dataclass(frozen=True)
class ProgramStatement:
    """A summary of one statement.

    Attributes:
        names: Each occurrence of an identifier, in order.
        numbers: The magnitude of each numeric literal. A minus sign counts as an operator.
        has_inequality: Whether it has `<` or `>`, or declares a range.
        has_computation: Whether it has an arithmetic or logical operator, or a function call.
    """

    names: tuple[str, ...]
    numbers: tuple[Fraction, ...]
    has_inequality: bool
    has_computation: bool

    @property
    def is_bound(self) -> bool:
        """Whether the statement is an inequality with no computation, such as `x <= 10`."""
        return self.has_inequality and not self.has_computation


type StatementSplitter = Callable[[str, str], Iterator[str]]
"""Splits a program's source and objective into statements in infix notation."""


def parse_statements(
    constraints: ConstraintSet, split_statements: StatementSplitter
) -> list[ProgramStatement]:
    """Summarize each statement that `split_statements` finds in `constraints`, ignoring Markdown fences."""
    texts = split_statements(
        re.sub(r"(?m)^[ \t]*```.*$", "", constraints.source), constraints.objective or ""
    )
    return [statement for text in texts for statement in _parse_statement(text)]


def _parse_statement(text: str) -> Iterator[ProgramStatement]:
    def find_names(part: str) -> tuple[str, ...]:
        matches = re.findall(r"(?<![\w.])[^\W\d]\w*+(?!\()", part)
        return tuple(name for name in matches if name not in _KEYWORDS)

    def find_numbers(part: str) -> tuple[Fraction, ...]:
        matches = (literal[:1000].replace("_", "") for literal in re.findall(_NUMBER, part))
        return tuple(
            Fraction(int(literal, 16) if literal.startswith("0x") else literal) for literal in matches
        )

    without_ranges = re.sub(_RANGE, " ", text)
    for low, high in re.findall(_RANGE, text):
        yield ProgramStatement(
            find_names(without_ranges),
            find_numbers(f"{low} {high}"),
            has_inequality=True,
            has_computation=False,
        )
    # A unary minus and a type conversion do not count as computation.
    simplified = re.sub(
        r"(^|[=<>(,])\s*-|\b(?:to_real|Integer|Float|S|print|simplify)\(", r"\1(", without_ranges
    )
    computation = re.search(r"[-+*/^%|;]|=>|\w\(|!=|\\=|\b(?:div|mod|rem|xor|if)\b", simplified)
    yield ProgramStatement(
        find_names(without_ranges),
        find_numbers(without_ranges),
        bool(re.search("[<>]", without_ranges)),
        bool(computation),
    )


def normalize_identifier(name: str) -> str:
    """Return a `name` from a solver's model in the form that it has in `ProgramStatement.names`."""
    return re.sub(r"\W", "_", name.strip("|").replace(", ", ","))


def split_minizinc_items(source: str, objective: str) -> Iterator[str]:
    """Yield the conjuncts of each MiniZinc item in `source`, or of each line if it has no semicolon.

    This is also the default `StatementSplitter` for other languages. It does not use `objective`.
    """
    source = re.sub(r'"(?:[^"\\\n]|\\.)*"|%[^\n]*|/\*.*?\*/', " ", source, flags=re.DOTALL)
    for item in source.split(";") if ";" in source else source.splitlines():
        if not re.match(r"\s*(output\b|include\b|solve\b[^0-9]*$|enum\b|var [\w\s]+:\s*\w+\s*$)", item):
            # A constant subscript is an index, not a quantity.
            yield from split_outside_brackets(re.sub(r"(?<=\w)\[[0-9, ]+\]", "", item), "/\\")


def split_outside_brackets(text: str, separator: str) -> Iterator[str]:
    """Split `text` at each `separator` that is not inside parentheses, brackets or braces."""
    depth = start = 0
    for match in re.finditer(rf"[][(){{}}]|{re.escape(separator)}", text):
        if match[0] != separator:
            depth += 1 if match[0] in "([{" else -1
        elif depth == 0:
            yield text[start : match.start()]
            start = match.end()
    yield text[start:]
