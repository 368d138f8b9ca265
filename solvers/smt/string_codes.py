"""Rewrites SMT-LIB text so that strings have an uninterpreted sort, with a numbered constant per literal.

Z3's string theory needs seconds to compare a variable with a few hundred literals, as a table lookup does.
The rewritten text is equisatisfiable if it only compares strings for equality. Other string operations
become uninterpreted, which over-approximates them.
"""

import re

from solvers.smt.terms import Term

CODED_SORT = "CodedString"
_OPERATION_SIGNATURES = {
    "len": "(String) Int",
    "++": "(String String) String",
    "at": "(String Int) String",
    **dict.fromkeys(("<", "prefixof", "suffixof", "contains"), "(String String) Bool"),
}
DECLARATIONS = [
    f"(declare-sort {CODED_SORT} 0)",
    "(declare-fun from_code (Int) String)",
    "(declare-fun to_code (String) Int)",
    *(f"(declare-fun str.{name} {signature})" for name, signature in _OPERATION_SIGNATURES.items()),
]
# `encode_string` escapes each quote and backslash inside a literal.
LITERAL_PATTERN = re.compile(r'"[^"]*"')
_TOKEN_PATTERN = re.compile(rf"{LITERAL_PATTERN.pattern}|\bString\b|\bstr\.")
_DEFINED_NAME_PATTERN = re.compile(r"\bd\d+\b")


class StringCodes:
    """The codes of the string literals of one formula."""

    def __init__(self) -> None:
        self._codes: dict[Term, int] = {}
        self._names_with_operations: set[str] = set()
        self._axiom_count = 0

    def rewrite_text(self, text: str) -> str:
        """Return the command or term `text` with codes in place of strings."""
        if text.startswith("(define-fun ") and self.has_operations(text):
            self._names_with_operations.add(text.split(maxsplit=2)[1])
        return _TOKEN_PATTERN.sub(self._rewrite_token, text)

    def take_axioms(self) -> list[Term]:
        """Return the axioms that make the literals distinct, except those that were returned before."""
        codes, self._axiom_count = range(self._axiom_count, len(self._codes)), len(self._codes)
        return [f"(= (to_code (from_code {code})) {code})" for code in codes]

    def has_operations(self, term: Term) -> bool:
        """Return whether `term`, whose definitions have been rewritten, is only over-approximated."""
        return "(str." in term or bool(
            self._names_with_operations
            and not self._names_with_operations.isdisjoint(_DEFINED_NAME_PATTERN.findall(term))
        )

    def decode_literal(self, code: int) -> str | None:
        """Return the string that has `code`, or None if no literal with an axiom has it."""
        if not 0 <= code < self._axiom_count:
            return None
        return re.sub(r"\\u\{(\w+)\}", lambda match: chr(int(match[1], 16)), list(self._codes)[code][1:-1])

    def _rewrite_token(self, match: re.Match[str]) -> str:
        if match[0].startswith('"'):
            return f"(from_code {self._codes.setdefault(match[0], len(self._codes))})"
        return CODED_SORT if match[0] == "String" else "coded."
