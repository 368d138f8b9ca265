"""Builds concrete JSON values from a satisfying assignment, for use as examples and counterexamples."""

import re
import string
from collections.abc import Iterable, Iterator
from fractions import Fraction
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from neuron_core.schema.validation import compile_pattern
from neuron_core.serialization.dates import DateKind, DateValue, parse_date_value
from solvers.smt.terms import Assignment, Formula, Term, UnprovableError
from solvers.smt.values import DATE_ATTRIBUTES, JSON_TYPES, SymbolicValue
from solvers.smt.variables import SymbolicVariable

_MAX_ITEMS = 10_000
_ALPHABET = string.ascii_letters + string.digits + string.punctuation + " "


def concretize(value: SymbolicVariable, assignment: Assignment) -> Any:
    """Return the JSON data that `value` has under `assignment`.

    Raises:
        UnprovableError: If a list is too long, or no string can be generated for a `pattern`.
    """
    return _Concretizer(value.formula, assignment).build_value(value)


def prefer_printable(assignments: Iterable[Assignment]) -> Iterator[Assignment]:
    """Yield each of `assignments` with letters in place of Z3's placeholder and unprintable characters.

    If a character was replaced, the original assignment follows, in case the replacement changed the outcome.
    """
    for assignment in assignments:
        yield (printable := _PrintableAssignment(assignment))
        if printable.replacements:
            yield assignment


class _PrintableAssignment:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self.replacements = assignment, dict[str, str]()

    def __getitem__(self, term: Term) -> Any:
        if not isinstance(value := self._assignment[term], str):
            return value
        is_placeholder = re.fullmatch(r"!\d+!", value)
        return "".join(
            self._get_replacement(char) if is_placeholder or not char.isprintable() else char
            for char in value
        )

    def _get_replacement(self, char: str) -> str:
        return self.replacements.setdefault(char, string.ascii_lowercase[len(self.replacements) % 26])


class _Concretizer:
    def __init__(self, formula: Formula, assignment: Assignment) -> None:
        self._formula, self._assignment = formula, assignment

    def build_value(self, value: SymbolicValue) -> Any:
        assignment = self._assignment
        match next((json_type for json_type in JSON_TYPES if assignment[value[json_type]]), "null"):
            case "boolean":
                return assignment[value["flag"]]
            case "number":
                return assignment[value["amount"]]
            case "string":
                return self._build_date(value) or _satisfy_pattern(value, assignment[value["text"]])
            case "object":
                lookup_entries = value.lookup_entries if isinstance(value, SymbolicVariable) else []
                fields = [(key, child) for key, child in value.children.items() if isinstance(key, str)]
                fields += [
                    (self._build_date(key) or assignment[key["text"]], entry) for key, entry in lookup_entries
                ]
                return {key: self.build_value(child) for key, child in fields if assignment[child["present"]]}
            case "array":
                return self._build_list(value)
        return None

    def _build_date(self, value: SymbolicValue) -> str | None:
        """Return the text of `value` if it is a date. Z3 gives only a literal date its real text."""
        if not (self._formula.has_dates and self._assignment[value["date_kind"]]):
            return None
        if parse_date_value(text := self._assignment[value["text"]]):
            return str(text)
        kind, day, clock, offset = (self._assignment[value[name]] for name in DATE_ATTRIBUTES)
        try:
            return DateValue(DateKind(kind), day, Fraction(str(clock)), offset).format_text()
        except ValueError, OverflowError:  # The attributes of a computed string have no ranges.
            return None

    def _build_list(self, value: SymbolicValue) -> list[Any]:
        if (size := self._assignment[value["size"]]) > _MAX_ITEMS:
            raise UnprovableError(
                f"the example has a list of {size:,} items, and the limit is {_MAX_ITEMS:,}"
            )
        items = [
            self.build_value(value.get_child(index))
            for index in range(min(size, self._formula.prefix_length))
        ]
        items += items[-1:] * (size - len(items))
        for key, child in list(value.children.items()):
            if isinstance(key, int) and -size <= key < size:
                items[key] = self.build_value(child)
        return items


def _satisfy_pattern(value: SymbolicValue, text: str) -> str:
    """Replace `text` if it violates a `pattern` of `value`, which Z3 does not model.

    Callers replay the result.
    """
    for subschema in value.schema_view.subschemas if isinstance(value, SymbolicVariable) else ():
        if "pattern" in subschema and not compile_pattern(subschema["pattern"])(text):
            examples = [example for example in subschema.get("examples", ()) if isinstance(example, str)]
            return examples[0] if examples else _generate_match(_parse_pattern(subschema["pattern"]))
    return text


def _parse_pattern(pattern: str) -> Any:
    """Parse a regular expression. Each Unicode property, which `re` lacks, becomes one matching character."""

    def pick_character(match: re.Match[str]) -> str:
        return re.escape(next(filter(compile_pattern(match[0]), "aA0 .-$+αя中"), "a"))

    try:
        return _parser.parse(re.sub(r"\\[pP]\{[^}]*\}", pick_character, pattern))
    except re.error:
        raise UnprovableError(
            f'no string could be generated for the pattern {pattern!r}. Add "examples" to its schema'
        ) from None


def _generate_match(pattern: Any) -> str:
    """Return a short string that matches the parsed `pattern`."""
    text = ""
    for operator, argument in pattern:
        match str(operator):
            case "LITERAL":
                text += chr(argument)
            case "MAX_REPEAT" | "MIN_REPEAT":
                text += _generate_match(argument[2]) * argument[0]
            case "SUBPATTERN":
                text += _generate_match(argument[3])
            case "BRANCH":
                text += _generate_match(argument[1][0])
            case "IN" | "ANY" | "NOT_LITERAL":
                subpattern = _parser.SubPattern(pattern.state, [(operator, argument)])
                character_class = re._compiler.compile(subpattern)  # type: ignore[attr-defined]
                text += next(filter(character_class.match, _ALPHABET), "")
    return text
