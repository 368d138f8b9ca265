"""A partial parser for MiniZinc, which splits a model into top-level items.

It finds the decision variables and the solve item, so that the backend can generate variants of the model,
and rejects any `include` outside the standard library. Full syntax checking is left to the compiler, which
sees every item on its original line.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

from solvers.errors import ProgramRejectedError

_DECIMAL_PATTERN = re.compile(r"[0-9]{1,300}(?:\.[0-9]{1,300}(?:[eE][-+]?[0-9]{1,2})?|[eE]-[0-9]{1,2})")
_PERTURBED_DIVISION_SOURCE = """
function var float: synapse_divide(var float: a, var float: b) = a / b;
function float: synapse_divide(float: a, float: b) =
    let { float: q = a / b } in if round(q * 1024) = q * 1024 then q else q * (1 + ERROR) endif;"""
_TOKEN_PATTERN = re.compile(
    rf"""(?P<blank>\s+|%[^\n]*|/\*.*?\*/) | /\* | '[^'\n]*' | [A-Za-z_][A-Za-z0-9_]*
    | {_DECIMAL_PATTERN.pattern} | :: | /\\ | \\/ | .""",
    re.DOTALL | re.VERBOSE,
)
_STRING_PART_PATTERN = re.compile(r'(?:[^"\\\n]|\\[^(\n])*("|\\\()')
_NAME_PATTERN = re.compile(r"[A-Za-z_]\w*|'.+'")
# The name has no directory part, and no file in the job's directory matches this pattern, so it can resolve
# only to the standard library.
_LIBRARY_FILE_PATTERN = re.compile(r'"[A-Za-z]\w*\.mzn"')
_NON_VARIABLE_KEYWORDS = {"annotation", "enum", "function", "include", "output", "predicate", "test", "type"}
_GOAL_KEYWORDS = ("satisfy", "minimize", "maximize")
_OBJECTIVE_PATTERN = re.compile(r"(?:solve\s+)?(min|max)imi[sz]e\b(.+?);?", re.DOTALL | re.IGNORECASE)


@dataclass(frozen=True)
class Token:
    """A lexical token.

    Attributes:
        text: Its source text.
        start: Its offset in the source.
        depth: The number of brackets that enclose it.
    """

    text: str
    start: int
    depth: int

    @property
    def end(self) -> int:
        """The offset just after the token."""
        return self.start + len(self.text)


@dataclass(frozen=True)
class DecisionVariable:
    """A top-level variable declaration.

    Attributes:
        name: The token of its name.
        keyword: The `var` or `any` token of its type.
        index_sets: The source text of an array's index sets, or None if it is not an array.
        is_defined: Whether it is assigned with `=`, so that the search does not choose its value.
    """

    name: Token
    keyword: Token
    index_sets: str | None
    is_defined: bool

    @property
    def key(self) -> str:
        """The name without quotes, as it appears in MiniZinc's JSON output."""
        return self.name.text.strip("'")


@dataclass(frozen=True)
class ParsedModel:
    """A MiniZinc model with the locations that are needed to rewrite it.

    Attributes:
        text: The source, which has a solve item and a terminated last item.
        variables: The top-level decision variables.
        has_constraints: Whether it has a constraint other than `true`.
        goal: The token `satisfy`, `minimize` or `maximize` in the solve item.
        objective: The source text of the objective, or None for `satisfy`.
        goal_end: The offset of the end of the solve item, before its semicolon.
    """

    text: str
    variables: tuple[DecisionVariable, ...]
    has_constraints: bool
    goal: Token
    objective: str | None
    goal_end: int

    def render_source(self, *extra_items: str, satisfy: bool = False, as_parameters: bool = False) -> str:
        """Return the source, with every decision variable added to the output.

        Args:
            *extra_items: Items to append, without their semicolons.
            satisfy: Whether to replace the goal with `satisfy`.
            as_parameters: Whether to redeclare the variables as parameters.
        """
        edits = [(variable.name.end, variable.name.end, " ::add_to_output ") for variable in self.variables]
        if satisfy:
            edits.append((self.goal.start, self.goal_end, "satisfy"))
        if as_parameters:
            keywords = (variable.keyword for variable in self.variables if variable.keyword.text == "var")
            edits += [(keyword.start, keyword.end, "par") for keyword in keywords]
        return _apply_edits(self.text, edits) + "".join(f"\n{item};" for item in extra_items)


def perturb_floats(text: str, relative_error: float) -> str:
    """Return the model `text` with each inexact literal and quotient changed by about `relative_error`.

    `text` is returned unchanged if it has no such literal and no division.
    """
    edits: list[tuple[int, int, str]] = []
    ranks: dict[Fraction, int] = {}
    for token in _tokenize(text):
        if token.text == "/":
            edits.append((token.start, token.end, " `synapse_divide` "))
        elif _DECIMAL_PATTERN.fullmatch(token.text) and (number := Fraction(token.text)) != float(number):
            # Each distinct literal gets a different error, because equal errors on both sides of a comparison
            # would cancel.
            rank = ranks.setdefault(number, len(ranks) + 1)
            edits.append((token.start, token.end, f"{float(number) * (1 + relative_error * rank**0.5):.16e}"))
    if not edits:
        return text
    return _apply_edits(text, edits) + _PERTURBED_DIVISION_SOURCE.replace("ERROR", f"({relative_error:e})")


def _apply_edits(text: str, edits: list[tuple[int, int, str]]) -> str:
    """Apply non-overlapping (start, end, replacement) edits to `text`."""
    parts, position = [], 0
    for start, end, replacement in sorted(edits):
        parts += [text[position:start], replacement]
        position = end
    return "".join([*parts, text[position:]])


def parse_model(source: str, objective: str | None = None) -> ParsedModel:
    """Parse `source`, adding `solve satisfy` if it has no solve item.

    Args:
        source: The model and its data.
        objective: If it has the form "maximize EXPRESSION" or "minimize EXPRESSION", it replaces `satisfy`.
            Other text is ignored.

    Raises:
        ProgramRejectedError: The model is empty, has a syntax error or a forbidden `include`, or optimizes in
            the opposite direction to `objective`.
    """
    source = _terminate_last_item(source)
    items = list(_split_items(source))
    for item in items:
        _check_includes(source, item)
    solve_item = next((item for item in items if item[0].text == "solve"), None)
    if solve_item is None:
        return parse_model(source + "\nsolve satisfy;", objective)
    goal = next((token for token in solve_item if token.depth == 0 and token.text in _GOAL_KEYWORDS), None)
    if goal is None:
        raise _build_syntax_error(
            source, solve_item[0].start, "a solve item needs satisfy, minimize or maximize"
        )
    objective_match = _OBJECTIVE_PATTERN.fullmatch(objective or "")
    if objective_match and goal.text == "satisfy":
        new_goal = f"{objective_match[1].lower()}imize {objective_match[2]}"
        return parse_model(f"{source[: goal.start]}{new_goal}\n{source[goal.end :]}")
    if objective_match and not goal.text.startswith(objective_match[1].lower()):
        raise ProgramRejectedError(
            "The objective and the source optimise in opposite directions. Keep only one."
        )
    assigned_names = {item[0].text.strip("'") for item in items if len(item) > 1 and item[1].text == "="}
    variables = filter(None, (_parse_variable(source, item) for item in items))
    return ParsedModel(
        text=source,
        variables=tuple(
            replace(variable, is_defined=variable.is_defined or variable.key in assigned_names)
            for variable in variables
        ),
        has_constraints=any(_is_nontrivial_constraint(item) for item in items),
        goal=goal,
        objective=None if goal.text == "satisfy" else source[goal.end : solve_item[-1].end],
        goal_end=solve_item[-1].end,
    )


def _terminate_last_item(source: str) -> str:
    """Add the optional semicolon after the last item, so that more items can be appended."""
    tokens = list(_tokenize(source))
    if not tokens:
        raise ProgramRejectedError("The MiniZinc model is empty.")
    return source if tokens[-1].text == ";" else source + "\n;"


def _tokenize(source: str) -> Iterator[Token]:
    """Yield the tokens of `source`. The start of a string interpolation counts as an opening bracket."""
    open_brackets: list[Token] = []
    position = 0
    while match := _TOKEN_PATTERN.match(source, position):
        start, position, text = match.start(), match.end(), match[0]
        if match["blank"]:
            continue
        if text == "/*":
            raise _build_syntax_error(source, start, "this comment is never closed")
        if text in (")", "]", "}") and not open_brackets:
            raise _build_syntax_error(source, start, f'this "{text}" closes nothing')
        resumes_string = text in (")", "]", "}") and open_brackets.pop().text.endswith("\\(")
        if text == '"' or resumes_string:
            string_match = _STRING_PART_PATTERN.match(source, position)
            if string_match is None:
                raise _build_syntax_error(source, start, "this string is never closed")
            position = string_match.end()
        token = Token(source[start:position], start, len(open_brackets))
        if text in ("(", "[", "{") or token.text.endswith("\\("):
            open_brackets.append(token)
        yield token
    if open_brackets:
        raise _build_syntax_error(source, open_brackets[-1].start, "a bracket opened here is never closed")


def _split_items(source: str) -> Iterator[list[Token]]:
    item: list[Token] = []
    for token in _tokenize(source):
        if token.text != ";" or token.depth:
            item.append(token)
        elif item:
            yield item
            item = []


def _check_includes(source: str, item: list[Token]) -> None:
    if len(item) == 2 and item[0].text == "include" and _LIBRARY_FILE_PATTERN.fullmatch(item[1].text):
        return
    for token in item:
        if token.text == "include":
            hint = 'include takes one file of the standard library, as in: include "globals.mzn";'
            raise ProgramRejectedError(f"Line {_get_line_number(source, token.start)}: {hint}")


def _parse_variable(source: str, item: list[Token]) -> DecisionVariable | None:
    if item[0].text in _NON_VARIABLE_KEYWORDS or item[0].text in ("constraint", "solve"):
        return None
    top_level_tokens = [token for token in item if token.depth == 0]
    words = [token.text for token in top_level_tokens]
    colon_index = words.index(":") if ":" in words else len(words)
    keyword = next((token for token in top_level_tokens[:colon_index] if token.text in ("var", "any")), None)
    name, *following_words = words[colon_index + 1 :] or [""]
    if keyword is None or not _NAME_PATTERN.fullmatch(name) or following_words[:1] == ["("]:
        return None
    index_sets = (
        source[top_level_tokens[1].end : top_level_tokens[2].start]
        if words[:3] == ["array", "[", "]"]
        else None
    )
    return DecisionVariable(
        top_level_tokens[colon_index + 1], keyword, index_sets, is_defined="=" in following_words
    )


def _is_nontrivial_constraint(item: list[Token]) -> bool:
    return item[0].text == "constraint" and any(token.text not in ("(", ")", "true") for token in item[1:])


def _get_line_number(source: str, position: int) -> int:
    return source.count("\n", 0, position) + 1


def _build_syntax_error(source: str, position: int, reason: str) -> ProgramRejectedError:
    return ProgramRejectedError(f"Line {_get_line_number(source, position)}: syntax error: {reason}.")
