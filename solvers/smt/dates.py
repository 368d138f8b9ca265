"""Encodes the comparisons and functions of dates, as `neuron_core.conditions.date_functions` defines them.

A date is a string with four more attributes: its kind, day, time of day and offset. Z3 does not parse the
text, so an axiom for each equality of strings relates their attributes. The calendar is exact.
"""

import calendar
from collections.abc import Callable
from datetime import date

from neuron_core.conditions.date_functions import (
    ADDED_MONTHS,
    ADDED_SECONDS,
    DATE_FUNCTIONS,
    ELAPSED_MONTHS,
    ELAPSED_SECONDS,
)
from neuron_core.serialization.dates import MAX_DAY_ORDINAL, SECONDS_PER_DAY, DateKind
from solvers.smt.terms import (
    FALSE,
    TRUE,
    CalendarDate,
    Formula,
    Term,
    all_of,
    any_of,
    as_integer_term,
    equal_terms,
    if_then_else,
    implies,
    negate,
)
from solvers.smt.values import DATE_ATTRIBUTES, NOT_A_DATE, SymbolicValue, make_scalar

_PREFERRED_DAY_RANGE = date(2000, 1, 1).toordinal(), date(2099, 1, 1).toordinal()
# The number of days whose calendar dates are related pairwise, which spares Z3 a search through the calendar.
_MAX_ORDERED_DAYS = 12
# The lengths of the months from March to January.
_MONTH_LENGTHS = (31, 30, 31, 30, 31, 31, 30, 31, 30, 31, 31)


def encode_is_date(formula: Formula, value: SymbolicValue) -> Term:
    """Return the term for: `value` is a date of any kind. The axioms about its text go into `formula`."""
    if value["date_kind"] == NOT_A_DATE:
        return FALSE
    formula.has_dates = True
    while formula.deferred_date_axioms:
        formula.axioms.append(formula.deferred_date_axioms.pop()())
    return all_of(value["string"], negate(equal_terms(value["date_kind"], NOT_A_DATE)))


def encode_has_kind(formula: Formula, value: SymbolicValue, *kinds: DateKind) -> Term:
    """Return the term for: `value` is a date of one of `kinds`."""
    return all_of(
        encode_is_date(formula, value),
        any_of(*(equal_terms(value["date_kind"], f"{kind.value}.0") for kind in kinds)),
    )


def encode_position(formula: Formula, value: SymbolicValue) -> Term:
    """Return the position of the date `value` on its time line, in seconds."""
    return formula.intern_term(
        f"(+ (* {SECONDS_PER_DAY}.0 {value['day']}) {value['clock']} (- {value['offset']}))", "Real"
    )


def encode_same_kind(formula: Formula, left: SymbolicValue, right: SymbolicValue) -> Term:
    """Return the term for: `left` and `right` are dates of one kind."""
    return all_of(
        encode_is_date(formula, left),
        encode_is_date(formula, right),
        equal_terms(left["date_kind"], right["date_kind"]),
    )


def encode_kind_mismatch(formula: Formula, left: SymbolicValue, right: SymbolicValue) -> Term:
    """Return the term for: `left` and `right` are dates of different kinds."""
    if NOT_A_DATE in (left["date_kind"], right["date_kind"]):
        return FALSE
    return all_of(
        encode_is_date(formula, left),
        encode_is_date(formula, right),
        negate(equal_terms(left["date_kind"], right["date_kind"])),
    )


def encode_order(formula: Formula, operator: str, left: SymbolicValue, right: SymbolicValue) -> Term:
    """Return the term for `left operator right`, where both are dates of one kind."""
    days = _get_day(left), _get_day(right)
    if f"{DateKind.DATE.value}.0" in (left["date_kind"], right["date_kind"]):
        return f"({operator} {days[0]} {days[1]})"
    return if_then_else(
        equal_terms(left["date_kind"], f"{DateKind.DATE.value}.0"),
        f"({operator} {days[0]} {days[1]})",
        f"({operator} 0.0 {_encode_elapsed_seconds(formula, left, right)})",
    )


def _encode_elapsed_seconds(formula: Formula, start: SymbolicValue, end: SymbolicValue) -> Term:
    # Without a variable for the difference of the days, Z3 branches on each day of the calendar in turn.
    difference = f"(- {_get_day(end)} {_get_day(start)})"
    day_count = formula.get_uninterpreted(difference, "Int")
    formula.axioms.append(f"(= {day_count} {difference})")
    clocks, offsets = f"(- {end['clock']} {start['clock']})", f"(- {start['offset']} {end['offset']})"
    return formula.intern_term(
        f"(+ (* {SECONDS_PER_DAY}.0 (to_real {day_count})) {clocks} {offsets})", "Real"
    )


def encode_string_equality(formula: Formula, left: SymbolicValue, right: SymbolicValue) -> Term:
    """Return the term for: the strings `left` and `right` have one text, or denote one time."""
    has_same_text = equal_terms(left["text"], right["text"])
    if NOT_A_DATE in (left["date_kind"], right["date_kind"]):
        return has_same_text
    is_same_time = formula.intern_term(
        all_of(encode_same_kind(formula, left, right), encode_order(formula, "=", left, right))
    )
    # A date without a time has only one text.
    is_date_only = encode_has_kind(formula, left, DateKind.DATE)
    formula.axioms.append(implies(all_of(is_same_time, is_date_only), has_same_text))
    return any_of(has_same_text, is_same_time)


def add_equality_axiom(formula: Formula, left: SymbolicValue, right: SymbolicValue) -> None:
    """Add the axiom that `left` and `right` have the same date attributes if they are the same string."""

    def build_axiom() -> Term:
        same_kind, *same_parts = (equal_terms(left[name], right[name]) for name in DATE_ATTRIBUTES)
        is_text = any_of(*(equal_terms(value["date_kind"], NOT_A_DATE) for value in (left, right)))
        return implies(
            all_of(left["string"], right["string"], equal_terms(left["text"], right["text"])),
            all_of(same_kind, any_of(is_text, all_of(*same_parts))),
        )

    if not (left.is_string_literal and right.is_string_literal):
        _defer_axiom(formula, build_axiom)


def add_prefix_axiom(formula: Formula, value: SymbolicValue, prefix: SymbolicValue) -> None:
    """If `prefix` is a literal that starts with a letter, add the axiom that no date starts with it."""
    if prefix["text"].startswith('"') and prefix["text"][1].isalpha():
        has_prefix = all_of(value["string"], f"(str.prefixof {prefix['text']} {value['text']})")
        _defer_axiom(formula, lambda: implies(has_prefix, equal_terms(value["date_kind"], NOT_A_DATE)))


def encode_concatenation(formula: Formula, text: Term, parts: list[SymbolicValue]) -> SymbolicValue:
    """Return the string `text`, which joins `parts`. It is a date only if one of them has a hyphen."""
    attributes = declare_date_attributes(formula, text)
    has_hyphen = any_of(*(f'(str.contains {part["text"]} "-")' for part in parts))
    _defer_axiom(formula, lambda: any_of(equal_terms(attributes["date_kind"], NOT_A_DATE), has_hyphen))
    return SymbolicValue(present=TRUE, string=TRUE, text=text, **attributes)


def declare_date_attributes(formula: Formula, text: Term) -> dict[str, Term]:
    """Declare the `DATE_ATTRIBUTES` of the unknown string `text`, with their ranges, and return them."""
    kind, day, clock, offset = (
        formula.get_uninterpreted((name, text), "Real" if name == "clock" else "Int")
        for name in DATE_ATTRIBUTES
    )
    formula.axioms += [
        f"(<= 0 {kind} {DateKind.INSTANT.value})",
        f"(<= 1 {day} {MAX_DAY_ORDINAL})",
        f"(and (<= 0.0 {clock}) (< {clock} {SECONDS_PER_DAY}.0))",
        f"(< (- {SECONDS_PER_DAY}) {offset} {SECONDS_PER_DAY})",
        f"(=> (< {kind} {DateKind.LOCAL_TIME.value}) (= {clock} 0.0))",
        f"(=> (< {kind} {DateKind.INSTANT.value}) (= {offset} 0))",
    ]
    preferences = (
        f"(<= {_PREFERRED_DAY_RANGE[0]} {day} {_PREFERRED_DAY_RANGE[1]})",
        f"(= {offset} 0)",
        f"(= {clock} 0.0)",
        any_of(*(f"(= {offset} {hours * 3600})" for hours in range(13))),
        any_of(*(f"(= {clock} {seconds}.0)" for seconds in (1, *range(0, SECONDS_PER_DAY, 1800)))),
    )
    formula.soft_constraints += [implies(f"(> {kind} 0)", preference) for preference in preferences]
    terms = f"(to_real {kind})", f"(to_real {day})", clock, f"(to_real {offset})"
    return dict(zip(DATE_ATTRIBUTES, terms, strict=True))


def _defer_axiom(formula: Formula, build_axiom: Callable[[], Term]) -> None:
    if formula.has_dates:
        formula.axioms.append(build_axiom())
    else:
        formula.deferred_date_axioms.append(build_axiom)


def encode_date_function(
    formula: Formula, name: str, values: list[SymbolicValue]
) -> tuple[Term, SymbolicValue]:
    """Return the term for the date function `name` applying to `values`, and its result."""
    value, argument = values[0], values[-1]
    is_defined, day = encode_is_date(formula, value), _get_day(value)
    if DATE_FUNCTIONS[name][-1] == "integer":
        return _encode_addition(formula, name, value, argument)
    is_defined = all_of(is_defined, encode_is_date(formula, argument))
    if name in ELAPSED_SECONDS:
        seconds = _encode_elapsed_seconds(formula, value, argument)
        amount = formula.intern_term(f"(/ {seconds} {ELAPSED_SECONDS[name]}.0)", "Real")
        return encode_same_kind(formula, value, argument), make_scalar("number", amount)
    match name:
        case "date":
            return is_defined, _make_date(formula, f"{DateKind.DATE.value}.0", day, "0.0", "0.0")
        case "days_between":
            integer = f"(- {_get_day(argument)} {day})"
        case "weekday":
            integer = f"(+ (mod (- {day} 1) 7) 1)"
        case "year":
            integer = _split_day(formula, day).year
        case "month":
            integer = _split_day(formula, day).month
        case "day":
            integer = _split_day(formula, day).day_of_month
        case _:
            months, unit = _count_months(formula, day, _get_day(argument)), ELAPSED_MONTHS[name]
            integer = f"(ite (< {months} 0) (- (div (- {months}) {unit})) (div {months} {unit}))"
    return is_defined, make_scalar("number", formula.intern_term(f"(to_real {integer})", "Real"))


def encode_is_ordinary_date(formula: Formula, value: SymbolicValue) -> Term:
    """Return the term for: `value` is not a date within a thousand years of either end of the calendar."""
    first, last = date(1000, 1, 1).toordinal(), date(9000, 1, 1).toordinal()
    return implies(encode_is_date(formula, value), f"(<= {first} {_get_day(value)} {last})")


def _encode_addition(
    formula: Formula, name: str, value: SymbolicValue, count: SymbolicValue
) -> tuple[Term, SymbolicValue]:
    integer = as_integer_term(count["amount"])
    is_defined = all_of(
        encode_is_date(formula, value), count["number"], TRUE if integer else f"(is_int {count['amount']})"
    )
    integer, day, clock = integer or f"(to_int {count['amount']})", _get_day(value), value["clock"]
    if name in ADDED_MONTHS:
        start, months = _split_day(formula, day), f"(* {ADDED_MONTHS[name]} {integer})"
        day = formula.get_uninterpreted(("add_months", day, months), "Int")
        end = _split_day(formula, day)
        formula.axioms += [
            f"(= {end.month_count} (+ {start.month_count} {months}))",
            f"(= {end.day_of_month} {_encode_anniversary(start, end)})",
        ]
        if name == "add_years":
            formula.axioms.append(f"(= {end.month} {start.month})")
    elif name == "add_days":
        day = f"(+ {day} {integer})"
    else:
        is_date_only = encode_has_kind(formula, value, DateKind.DATE)
        is_defined = all_of(is_defined, negate(is_date_only))
        seconds = f"(+ {clock} (to_real (* {ADDED_SECONDS[name]} {integer})))"
        days = formula.intern_term(f"(to_int (/ {seconds} {SECONDS_PER_DAY}.0))", "Int")
        day, clock = f"(+ {day} {days})", f"(- {seconds} (to_real (* {SECONDS_PER_DAY} {days})))"
        # The axioms also apply to an undefined result, so even that must be a possible value.
        clock = if_then_else(is_date_only, "0.0", clock)
    day = formula.intern_term(day, "Int")
    is_defined = formula.intern_term(all_of(is_defined, f"(<= 1 {day} {MAX_DAY_ORDINAL})"))
    return is_defined, _make_date(formula, value["date_kind"], day, clock, value["offset"])


def _make_date(formula: Formula, kind: Term, day: Term, clock: Term, offset: Term) -> SymbolicValue:
    """Return a computed date. `day` has the sort Int."""
    parts = kind, f"(to_real {day})", formula.intern_term(clock, "Real"), offset
    text = formula.intern_term(f"(format_date {' '.join(parts)})", "String")
    attributes = dict(zip(DATE_ATTRIBUTES, parts, strict=True))
    return SymbolicValue(present=TRUE, string=TRUE, date_typed=TRUE, text=text, **attributes)


def _get_day(value: SymbolicValue) -> Term:
    return as_integer_term(value["day"]) or f"(to_int {value['day']})"


def _split_day(formula: Formula, day: Term) -> CalendarDate:
    """Return the calendar date of the ordinal `day`."""
    if day not in formula.calendar_dates:
        if day.isdigit() and day != "0":
            known = date.fromordinal(int(day))
            month_count, length = (
                known.year * 12 + known.month - 1,
                calendar.monthrange(known.year, known.month)[1],
            )
            parts = CalendarDate(*map(str, (known.year, known.month, month_count, known.day, length)))
        else:
            parts = _declare_calendar_date(formula, day)
        for other_day, other in [*formula.calendar_dates.items()][-_MAX_ORDERED_DAYS:]:
            is_same_month = f"(= {parts.month_count} {other.month_count})"
            formula.axioms.append(implies(is_same_month, f"(= {parts.month_length} {other.month_length})"))
            formula.axioms += [
                f"(= ({sign} {day} {other_day}) (or ({sign} {parts.month_count} {other.month_count}) "
                f"(and {is_same_month} ({sign} {parts.day_of_month} {other.day_of_month}))))"
                for sign in "<>"
            ]
        formula.calendar_dates[day] = parts
    return formula.calendar_dates[day]


def _declare_calendar_date(formula: Formula, day: Term) -> CalendarDate:
    """Declare the digits of `day` in the Gregorian cycles, which Z3 solves much faster than divisions.

    A year starts in March here, so that a leap day is the last day of each cycle.
    """
    era, century, leap_cycle, year, month, day_of_month, month_count = (
        formula.declare_variable("Int") for _ in range(7)
    )
    is_leap_year = f"(and (= {year} 3) (or (< {leap_cycle} 24) (= {century} 3)))"
    length, days_before = f"(ite {is_leap_year} 29 28)", str(sum(_MONTH_LENGTHS))
    for index in reversed(range(len(_MONTH_LENGTHS))):
        length = f"(ite (<= {month} {index}) {_MONTH_LENGTHS[index]} {length})"
        days_before = f"(ite (<= {month} {index}) {sum(_MONTH_LENGTHS[:index])} {days_before})"
    length = formula.intern_term(length, "Int")
    years = f"(+ (* 400 {era}) (* 100 {century}) (* 4 {leap_cycle}) {year})"
    days = f"(* 146097 {era}) (* 36524 {century}) (* 1461 {leap_cycle}) (* 365 {year})"
    formula.axioms += [
        # Z3's integer solver can time out on ranges here, and is fast if it can split on each value.
        *(
            any_of(*(f"(= {digit} {value})" for value in range(count)))
            for digit, count in ((century, 4), (leap_cycle, 25), (year, 4), (month, 12))
        ),
        any_of(f"(< {era} 0)", f"(> {era} 24)", *(f"(= {era} {value})" for value in range(25))),
        f"(<= 1 {day_of_month} {length})",
        f"(= {day} (+ {days} {days_before} {day_of_month} (- 306)))",
        f"(= {month_count} (+ (* 12 {years}) {month} 2))",
    ]
    return CalendarDate(
        year=f"(+ {years} (ite (< {month} 10) 0 1))",
        month=f"(+ {month} (ite (< {month} 10) 3 (- 9)))",
        month_count=month_count,
        day_of_month=day_of_month,
        month_length=length,
    )


def _encode_anniversary(start: CalendarDate, end: CalendarDate) -> Term:
    """Return the day of the month of `start`, or the last day of the month of `end` if that is earlier."""
    return f"(ite (< {start.day_of_month} {end.month_length}) {start.day_of_month} {end.month_length})"


def _count_months(formula: Formula, start_day: Term, end_day: Term) -> Term:
    start, end = _split_day(formula, start_day), _split_day(formula, end_day)
    anniversary = _encode_anniversary(start, end)
    correction = (
        f"(ite (>= {end_day} {start_day}) (ite (> {anniversary} {end.day_of_month}) (- 1) 0) "
        f"(ite (< {anniversary} {end.day_of_month}) 1 0))"
    )
    return formula.intern_term(f"(+ (- {end.month_count} {start.month_count}) {correction})", "Int")
