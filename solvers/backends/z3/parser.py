"""Parses SMT-LIB text into S-expressions. A term is an atom (a string) or a tuple of terms.

Z3 receives only text that is printed from these trees, so it cannot tokenize a script differently from the
allowlist in `script.py`. The error messages are sent to the model as feedback.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from solvers.errors import ProgramRejectedError

type Term = str | tuple[Term, ...]

NUMBER_PATTERN = re.compile(r"-?[0-9]+(\.[0-9]*)?")
_TOKEN_PATTERN = re.compile(r'\s+|;[^\n]*|[()]|"(?:[^"]|"")*"|\|[^|]*\||[^\s();"|]+|.', re.DOTALL)
_SYMBOL_PATTERN = re.compile(r"(?!-?[0-9])[\w~!@$%^&*+=<>.?/-]+")
_RESERVED_WORDS = {"_", "!", "as", "let", "forall", "exists", "match", "par", "lambda"}


@dataclass(frozen=True)
class Command:
    """A top-level SMT-LIB command. `line` is the line on which it starts, and `str()` gives its text."""

    name: str
    arguments: tuple[Term, ...]
    line: int

    def __str__(self) -> str:
        return format_term((self.name, *self.arguments))


def parse_commands(source: str) -> list[Command]:
    """Return the commands in `source`.

    Raises:
        ProgramRejectedError: `source` has unbalanced parentheses, an invalid token, or text outside a
            command.
    """
    commands: list[Command] = []
    stack: list[list[Term]] = []
    line = command_line = 1
    for token in _TOKEN_PATTERN.findall(source):
        if token == "(":
            command_line = command_line if stack else line
            stack.append([])
        elif token == ")":
            if not stack:
                raise ProgramRejectedError(f'line {line}: this ")" closes nothing.')
            items = tuple(stack.pop())
            if stack:
                stack[-1].append(items)
            elif items and isinstance(items[0], str):
                commands.append(Command(items[0], items[1:], command_line))
            else:
                raise ProgramRejectedError(
                    f"line {command_line}: a command starts with its name, as in (assert ...)."
                )
        elif not token.isspace() and not token.startswith(";"):
            if not stack:
                raise ProgramRejectedError(
                    f'line {line}: "{token[:40]}" is outside any command. Comments start with ";".'
                )
            # Benchmark files put arbitrary text in set-info. It never reaches Z3, so it is not validated.
            stack[-1].append(token if stack[0][:1] == ["set-info"] else _normalize_atom(token, line))
        line += token.count("\n")
    if stack:
        raise ProgramRejectedError(f'line {command_line}: this command is missing a closing ")".')
    return commands


def _normalize_atom(token: str, line: int) -> Term:
    """Return the canonical form of `token`. Reject it unless Z3 would also parse it as a single token."""
    if token in ('"', "|"):
        raise ProgramRejectedError(f"line {line}: this {token} is never closed.")
    if token.startswith('"'):
        return re.sub(r"[^ -~]", lambda match: f"\\u{{{ord(match[0]):x}}}", token)
    if token.startswith("|") and "\\" not in token:
        name = token[1:-1]
        return (
            name
            if name.isascii() and _SYMBOL_PATTERN.fullmatch(name) and name not in _RESERVED_WORDS
            else token
        )
    if NUMBER_PATTERN.fullmatch(token) or re.fullmatch(
        r"#x[0-9a-fA-F]+|#b[01]+|:[\w.+*/<>=!?-]+", token, re.ASCII
    ):
        return token
    if ratio := re.fullmatch(r"(-?[0-9]+)/([0-9]+)", token):
        return ("/", f"{ratio[1]}.0", f"{ratio[2]}.0")
    if _SYMBOL_PATTERN.fullmatch(token):
        return token if token.isascii() else f"|{token}|"
    # Z3 would parse (+ 3x 1) as 3 + x + 1.
    raise ProgramRejectedError(
        f'line {line}: "{token[:40]}" is neither a number nor a name. '
        "SMT-LIB puts the operator first, as in (* 3 x), and has no commas."
    )


def format_term(term: Term) -> str:
    """Return `term` as SMT-LIB text."""
    return term if isinstance(term, str) else f"({' '.join([format_term(subterm) for subterm in term])})"


def iter_subterms(term: Term) -> Iterator[Term]:
    """Yield `term` and all its subterms, in preorder."""
    pending = [term]
    while pending:
        yield (subterm := pending.pop())
        if not isinstance(subterm, str):
            pending += reversed(subterm)
