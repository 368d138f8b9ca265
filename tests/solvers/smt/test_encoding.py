"""Tests the soundness and precision of the SMT encoding of lists, lookups, rounding, dates and schemas."""

import random

import pytest

from neuron_core.conditions import parse_expression
from neuron_core.schema.schema_view import SchemaView
from neuron_core.schema.validation import find_violation
from solvers.smt.concretization import concretize
from solvers.smt.expression_encoder import ExpressionEncoder
from solvers.smt.prover import Prover
from solvers.smt.schema_encoder import encode_equals_constant, encode_schema
from solvers.smt.terms import Formula, all_of, negate
from solvers.smt.variables import SymbolicVariable


def build_object_schema(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


NUMBER, TEXT = {"type": "number"}, {"type": "string"}
DATE, INSTANT = {**TEXT, "format": "date"}, {**TEXT, "format": "date-time"}
SCHEMA = build_object_schema(
    lines={"type": "array", "items": build_object_schema(net={"type": "number", "minimum": 0}, sku=TEXT)},
    xs={"type": "array", "items": {"type": "integer"}},
    tier={"enum": ["gold", "basic"]},
    limits=build_object_schema(gold=NUMBER, basic=NUMBER),
    rates={"type": "object", "additionalProperties": {"type": "number", "maximum": 1}},
    **dict.fromkeys(("code", "start", "end"), TEXT),
    **dict.fromkeys(("born", "today"), DATE),
    **dict.fromkeys(("sent", "due"), INSTANT),
    x=NUMBER,
    n={"type": "integer"},
)


def encode_is_true(formula, variable, condition):
    return all_of(*ExpressionEncoder(formula, variable).encode_condition(parse_expression(condition).tree))


def find_counterexamples(premise, conclusion):
    """Return whether `premise` can be true while `conclusion` is false, and an iterator of such payloads."""
    formula = Formula()
    variable = SymbolicVariable(formula, SchemaView.from_schema(SCHEMA))
    assumptions = all_of(encode_schema(formula, variable, SCHEMA), encode_is_true(formula, variable, premise))
    prover, query = (
        Prover(formula),
        all_of(assumptions, negate(encode_is_true(formula, variable, conclusion))),
    )
    assert prover.is_satisfiable(assumptions)
    return prover.is_satisfiable(query), (
        concretize(variable, assignment) for assignment in prover.find_assignments(query)
    )


@pytest.mark.parametrize(
    ("premise", "conclusion"),
    [
        ("true", "sum(line.net for line in lines) >= 0"),
        ("sum(line.net for line in lines) == x", "x == sum(l.net for l in lines)"),
        ("sum(line.net for line in lines) <= 100", "all(line.net <= 100 for line in lines)"),
        ("len(lines) <= 20 and all(l.net <= 5 for l in lines)", "sum(l.net for l in lines) <= 100"),
        ("not any(l.net > 50 for l in lines)", "all(l.net <= 100 for l in lines)"),
        ("any(v > 5 for v in xs)", "any(v >= 6 for v in xs) and max(v for v in xs) > 5"),
        ("all(v > 0 for v in xs) and len(xs) > 40", "xs[-1] > 0 and xs[30] > 0 and 0 not in xs"),
        ("all(v > 0 for v in xs) and 0 <= n < len(xs)", "xs[n] > 0"),
        ("len(xs) > 0", "min(v for v in xs) <= xs[0] <= max(v for v in xs)"),
        ("true", "0 <= len(v for v in xs if v > 3) <= len(xs)"),
        ("all(l.sku in ['a', 'b'] for l in lines)", "len(l for l in lines if l.sku == 'c') == 0"),
        ("true", "all(any(a == b for b in [a]) for a in xs)"),
        ("limits.gold < 9 and limits.basic < 5 and x <= limits[tier]", "x < 9"),
        ("code in rates", "rates[code] <= 1"),
        ("true", "{'gold': 9, 'basic': 5}[tier] >= 5"),
        ("true", "abs(round(x, 2) - x) <= 0.005"),
        ("born < today", "days_between(born, today) >= 1 and years_between(born, today) >= 0"),
        ("years_between(born, today) >= 18", "months_between(born, today) >= 216 and born < today"),
        ("add_years(born, 18) <= today", "years_between(born, today) >= 18"),
        ("today <= add_days(born, 30)", "days_between(born, today) <= 30"),
        ("sent <= due", "hours_between(sent, due) >= 0 and max(sent, due) == due"),
        ("sent == '2027-05-10T15:00:00+03:00'", "sent < '2027-05-10T13:00:00Z'"),
        ("code == start and code.startswith('INV')", "start.startswith('INV')"),
        ("tier == code", "code in ['gold', 'basic']"),
        ("days_between(start, end) > 30", "days_between(end, start) < 0 and date(start) != date(end)"),
        ("is_date(start)", "days_between(start, '2024-03-01') == days_between(start, '2024-02-28') + 2"),
    ],
)
def test_valid_implication_is_proved(premise, conclusion):
    assert find_counterexamples(premise, conclusion)[0] is False


@pytest.mark.parametrize(
    ("premise", "conclusion"),
    [
        ("all(l.net <= 5 for l in lines)", "sum(l.net for l in lines) <= 100"),
        ("sum(xs) <= 100", "all(v <= 100 for v in xs)"),
        ("len(xs) > 9 and xs[0] == 0 and xs[1] == 0", "all(v == 0 for v in xs)"),
        ("true", "all(any(a <= b - 1 for b in xs) for a in xs)"),
        ("x <= limits[tier]", "x <= limits.gold"),
        ("code in rates", "rates[code] < 1"),
        ("x < 100", "round(x) < 100"),
        ("days_between(born, today) >= 18 * 365", "years_between(born, today) >= 18"),
        ("sent <= due", "date(sent) <= date(due)"),
        ("sent < due", "hours_between(sent, due) >= 1"),
        ("month(born) == 2", "day(born) <= 28"),
        ("is_date(start) and is_date(end)", "days_between(start, end) != 31"),
    ],
)
def test_invalid_implication_has_confirmed_counterexample(premise, conclusion):
    assert any(
        not find_violation(SCHEMA, data)
        and parse_expression(premise).is_satisfied(data)
        and not parse_expression(conclusion).is_satisfied(data)
        for data in find_counterexamples(premise, conclusion)[1]
    )


def test_axioms_admit_every_concrete_list():
    rng = random.Random(0)
    expressions = [
        "sum(xs)",
        "sum(2 * v - 1 for v in xs if v != 2)",
        "len(v for v in xs if v > 0)",
        "max(v for v in xs)",
        "min((v for v in xs if v > 1), default=9)",
        "all(v < 3 for v in xs)",
        "any(all(a >= b for b in xs) and a == 3 for a in xs)",
        "xs[-2]",
        "xs[len(xs) - 1]",
        "2 in xs",
    ]
    for _ in range(25):
        data = {"xs": [rng.randint(-2, 3) for _ in range(rng.choice([2, 3, 4, 5, 9]))]}
        formula = Formula()
        variable = SymbolicVariable(formula, SchemaView.from_schema(SCHEMA))
        equations = [
            f"({text}) == {parse_expression(text).evaluate(data)}" for text in rng.sample(expressions, 4)
        ]
        query = all_of(
            encode_equals_constant(formula, variable.get_child("xs"), data["xs"]),
            *(encode_is_true(formula, variable, equation) for equation in equations),
        )
        assert Prover(formula).is_satisfiable(query), (data, equations)


@pytest.mark.parametrize(
    ("source_schema", "target_schema", "is_included"),
    [
        ({"type": "string", "pattern": "^a"}, {"pattern": "^a"}, True),
        (TEXT, {"pattern": "^a"}, False),
        ({"type": "integer"}, {"oneOf": [NUMBER, {"type": "integer"}]}, False),
        ({"type": "integer", "minimum": 1}, {"not": {"const": 0}}, True),
        (build_object_schema(a=TEXT), {**build_object_schema(a=TEXT), "additionalProperties": False}, False),
        (
            {**build_object_schema(a=TEXT), "additionalProperties": False},
            {"additionalProperties": TEXT},
            True,
        ),
        ({"type": "array", "items": {"type": "integer"}}, {"items": NUMBER}, True),
        ({"type": "array", "prefixItems": [NUMBER] * 6}, {"items": NUMBER}, False),
        ({"type": "array", "items": NUMBER}, {"uniqueItems": True}, False),
    ],
)
def test_schema_inclusion_is_proved_only_if_true(source_schema, target_schema, is_included):
    formula = Formula()
    variable = SymbolicVariable(formula, SchemaView.from_schema(source_schema))
    query = all_of(
        encode_schema(formula, variable, source_schema),
        negate(encode_schema(formula, variable, target_schema)),
    )
    assert Prover(formula).is_satisfiable(query) is not is_included
