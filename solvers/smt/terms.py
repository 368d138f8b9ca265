"""Builds SMT terms as SMT-LIB text, with constant folding.

Text is many times faster to build than Z3's objects, and does not import Z3. Every number has the sort Real,
and an integer is wrapped in `to_real`.
"""

import re
from collections.abc import Callable, Hashable, Iterable
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

from neuron_core.conditions.interpreter import to_rational

Term = str
TRUE, FALSE = "true", "false"
_MAX_CODE_POINT = 0x2FFFF


class Assignment(Protocol):
    """A value for every variable of a formula. Indexing it with a term evaluates the term to JSON data."""

    def __getitem__(self, term: Term) -> Any: ...


class CalendarDate(NamedTuple):
    """The Int terms of a day in the calendar. `month_count` is counted from January of the year 0."""

    year: Term
    month: Term
    month_count: Term
    day_of_month: Term
    month_length: Term


class UnprovableError(Exception):
    """A value or query cannot be encoded for Z3. The message names it, and is used as part of a sentence."""


def all_of(*terms: Term) -> Term:
    """Return the conjunction of `terms`."""
    return _join_terms("and", terms, TRUE, FALSE)


def any_of(*terms: Term) -> Term:
    """Return the disjunction of `terms`."""
    return _join_terms("or", terms, FALSE, TRUE)


def _join_terms(operator: str, terms: Iterable[Term], identity: Term, absorbing: Term) -> Term:
    operands = dict.fromkeys(term for term in terms if term != identity)
    if absorbing in operands:
        return absorbing
    return f"({operator} {' '.join(operands)})" if len(operands) > 1 else next(iter(operands), identity)


def negate(term: Term) -> Term:
    """Return the negation of the boolean `term`."""
    return {TRUE: FALSE, FALSE: TRUE}.get(term) or f"(not {term})"


def implies(premise: Term, conclusion: Term) -> Term:
    """Return the term for: `premise` implies `conclusion`."""
    return any_of(negate(premise), conclusion)


def if_then_else(condition: Term, then: Term, otherwise: Term) -> Term:
    """Return the term that is `then` if `condition` is true, and else `otherwise`."""
    if condition == TRUE or then == otherwise:
        return then
    if condition == FALSE:
        return otherwise
    if (then_integer := as_integer_term(then)) and (otherwise_integer := as_integer_term(otherwise)):
        return f"(to_real (ite {condition} {then_integer} {otherwise_integer}))"
    return f"(ite {condition} {then} {otherwise})"


def as_integer_term(term: Term) -> Term | None:
    """Return a Real `term` with the sort Int if it is syntactically an integer, and otherwise None.

    Z3 decides more queries about integers than about reals that are constrained to be integers.
    """
    if term.startswith("(to_real "):
        return term[len("(to_real ") : -1]
    return term.replace(".0", "") if re.fullmatch(r"\d+\.0|\(- \d+\.0\)", term) else None


def equal_terms(left: Term, right: Term) -> Term:
    """Return the term for: `left` equals `right`."""
    if left == right:
        return TRUE
    # `encode_string` is canonical, as is `encode_number`, so different literals are unequal.
    is_digits = left[:-2].isdigit() and right[:-2].isdigit() and left[-2:] == right[-2:] == ".0"
    return FALSE if is_digits or left[0] == right[0] == '"' else f"(= {left} {right})"


def sum_terms(*terms: Term) -> Term:
    """Return the sum of the Real `terms`, in integer arithmetic if all of them are integers."""
    integers = [integer for term in terms if (integer := as_integer_term(term))]
    if len(integers) == len(terms):
        return f"(to_real (+ 0 0 {' '.join(integers)}))"
    return f"(+ 0.0 {' '.join(terms)})"


def encode_number(value: int | float | Fraction) -> Term:
    """Return `value` as an exact Real literal. A float has the value of its decimal representation."""
    ratio = Fraction(to_rational(value))
    magnitude = f"{abs(ratio.numerator)}.0"
    magnitude = magnitude if ratio.denominator == 1 else f"(/ {magnitude} {ratio.denominator}.0)"
    return f"(- {magnitude})" if ratio < 0 else magnitude


def parse_number(term: Term) -> Fraction | None:
    """Return the number that `encode_number` has encoded as `term`, or None if it is no such literal."""
    if not (match := re.fullmatch(r"(\(- )?(?:(\d+)\.0|\(/ (\d+)\.0 (\d+)\.0\))\)?", term)):
        return None
    return Fraction(int(match[2] or match[3]), int(match[4] or 1)) * (-1 if match[1] else 1)


def encode_string(text: str) -> Term:
    """Return `text` as a String literal.

    Raises:
        UnprovableError: If `text` has a code point above the range of SMT-LIB.
    """
    if any(ord(char) > _MAX_CODE_POINT for char in text):
        raise UnprovableError(f"Z3 cannot represent the string {text!a}")
    return (
        '"'
        + "".join(
            char if " " <= char <= "~" and char not in '"\\' else f"\\u{{{ord(char):x}}}" for char in text
        )
        + '"'
    )


class Formula:
    """The declarations, axioms and soft constraints that a set of terms shares.

    Attributes:
        commands: The SMT-LIB declarations and definitions, in order.
        axioms: The only terms that are asserted permanently. Each must be true of any data, so that no proof
            can follow from a contradiction.
        soft_constraints: Preferences that make an example short or realistic. They never affect
            satisfiability.
        realism_constraints: Soft constraints that take precedence over the others, because an example that
            violates one is probably spurious.
        real_variables: The Real variables, which an example should give as finite decimals.
        has_dates: Whether any string may be used as a date.
        deferred_date_axioms: Functions that give the axioms which matter only once `has_dates` is true.
        calendar_dates: The calendar date of each day ordinal that needs them.
        date_assumptions: For each operation, the terms that `get_date_assumption` joins.
        prefix_length: How many leading items of a list are modelled individually. It covers the constant
            `indexes` below 8 that conditions use, and one more item.
    """

    def __init__(self, indexes: Iterable[int] = ()) -> None:
        self.commands = [f"(declare-fun {name} (String) String)" for name in ("lower", "upper")]
        self.commands += [
            *(f"(declare-fun {name} (String) Int)" for name in ("date_kind", "day", "offset")),
            "(declare-fun clock (String) Real)",
            "(declare-fun format_date (Real Real Real Real) String)",
        ]
        self.axioms: list[Term] = []
        self.soft_constraints: list[Term] = []
        self.realism_constraints: list[Term] = []
        self.real_variables: list[Term] = []
        self.has_dates = False
        self.deferred_date_axioms: list[Callable[[], Term]] = []
        self.calendar_dates: dict[Term, CalendarDate] = {}
        self.date_assumptions: dict[Hashable, list[Term]] = {}
        self.prefix_length = max([1, *(index for index in indexes if index < 8)]) + 2
        self._names: dict[Hashable, Term] = {}

    def declare_variable(self, sort: str = "Bool") -> Term:
        """Declare a new constant of this `sort`, and return its name."""
        name = f"v{len(self.commands)}"
        self.commands.append(f"(declare-const {name} {sort})")
        return name

    def get_uninterpreted(self, key: Hashable, sort: str = "Bool") -> Term:
        """Return an unconstrained constant of this `sort`, which is the same for each equal `key`."""
        if key not in self._names:
            self._names[key] = self.declare_variable(sort)
        return self._names[key]

    def intern_term(self, term: Term, sort: str = "Bool") -> Term:
        """Return a short name that is defined as `term`, which has this `sort`.

        Sharing subterms keeps the text linear in the number of roles, and not in the number of paths.
        """
        if len(term) < 24:
            return term
        if sort == "Real" and (integer := as_integer_term(term)):
            return f"(to_real {self.intern_term(integer, 'Int')})"
        if term not in self._names:
            self._names[term] = name = f"d{len(self.commands)}"
            self.commands.append(f"(define-fun {name} () {sort} {term})")
        return self._names[term]
