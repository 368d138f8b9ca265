"""Differential tests of the checker: against the interpreter on conditions, and the runtime on workflows."""

import os
import random
from collections import Counter

import pytest

from neuron_core.conditions import EvaluationError, parse_expression
from solvers.smt.expression_encoder import ExpressionEncoder
from solvers.smt.prover import Prover
from solvers.smt.schema_encoder import encode_equals_constant
from solvers.smt.terms import Formula, all_of, negate
from synapse_workers.check.encoding.payloads import create_payload_variable
from tests.support.proof_oracle import compare_proofs_with_runs

DEFAULT_WORKFLOW_COUNT = 150
WORKFLOW_COUNT = int(os.environ.get("PROOF_WORKFLOWS", DEFAULT_WORKFLOW_COUNT))
FIRST_SEED = int(os.environ.get("PROOF_SEED", 0))
# Rare combinations: a fan-out above its `at_most`, a field that a child's model adds, a free-form object that
# one sees, and a correction after a gate. A change to the generator changes what these seeds generate.
RARE_SEEDS = [181, 372, 512, 1694]
REQUIRED_FEATURES = [
    *(f"{kind} steps" for kind in ("symbolic", "llm", "solve", "rulebook", "aggregate", "signal", "timer")),
    *("child runs", "function calls", "tool calls", "corrections", "fan-out items", "cycle steps"),
    *("limited steps", "predicted failures", "unproved guarantee stopped a run"),
]

NUMBERS = [0, 1, 2, -3, 7, 0.1, 0.2, 0.3, -2.5, 100]
TEXTS = ["", "a", "ab", "b", "n", "Zoë", 'q"\\u{41}']
DATES = [
    *("2024-02-29", "2025-02-28", "2025-03-01", "2024-01-31", "2006-02-28", "0001-01-01", "9999-12-31"),
    *(
        "2024-02-29T15:00:00+03:00",
        "2024-02-29T12:00:00Z",
        "2024-02-29T13:00:00.25Z",
        "2024-03-01T01:00+13:00",
    ),
    *("2024-02-29T14:00:00+02:00[Europe/Athens]", "2024-02-29T12:00:00", "2024-02-29 12:00", "2025-02-29"),
]
FIELDS = {
    "integer": ["i", "j"],
    "date": ["d", "e", "ds[0]"],
    "number": ["n", "m", "i", "j", "o.n", "xs[0]", "xs[-1]", "xs[2]"],
    "string": ["s", "t", "o.s"],
    "boolean": ["p", "q"],
}
EXPRESSION_TEMPLATES = {
    "number": [
        *(f"({{number}} {sign} {{number}})" for sign in ("+", "-", "*", "/", "//", "%")),
        *("-{number}", "abs({number})", "min({number}, {number})", "max({number}, {number}, {number})"),
        *("len({string})", "len(xs)", "({number} if {boolean} else {number})"),
        *("round({number})", "round({number}, 1)", "round({number}, -1)", "xs[{number}]", "o[{string}]"),
        *("sum(xs)", "sum(x + {number} for x in xs if x > 0)", "len(x for x in xs if x < {number})"),
        *("max(x for x in xs)", "min((-x for x in xs if x != {number}), default=0)"),
        *("{{'a': {number}, 'b': 2}}[{string}]", "sum(x for x in [{number}, {number}])"),
    ],
    "string": ["({string} + {string})", "({string} if {boolean} else {string})"],
    "boolean": [
        *(
            f"({{{json_type}}} {sign} {{{json_type}}})"
            for json_type in ("number", "string")
            for sign in ("<", "<=", ">", ">=", "==", "!=")
        ),
        *("({boolean} and {boolean})", "({boolean} or {boolean} or {boolean})", "(not {boolean})") * 3,
        *("({number} < {number} <= {number})", "({boolean} == {boolean})", "({number} is not null)"),
        *("({number} in [{number}, {number}])", "({string} not in [{string}, null])", "({number} in xs)"),
        *("({string} in {string})", "('n' in o)", "(xs == [{number}])", "has(o.n)", "has(xs[1])", "has(q)"),
        *("startswith({string}, {string})", "endswith({string}, {string})"),
        *("all(x <= {number} for x in xs)", "any(x == {number} or {boolean} for x in xs if x != 1)"),
    ],
}
DATE_TEMPLATES = {
    "date": [
        *(f"add_{unit}({{date}}, {{integer}})" for unit in ("days", "months", "years", "hours", "minutes")),
        "add_days({date}, {number})",
        *("date({date})", "min({date}, {date})", "max({date}, {date})", "({date} if {boolean} else {date})"),
        *("max(x for x in ds)", "min(x for x in [{date}, {date}])"),
    ],
    "number": [
        *(f"{unit}_between({{date}}, {{date}})" for unit in ("days", "months", "years", "hours", "seconds")),
        *(f"{part}({{date}})" for part in ("year", "month", "day", "weekday")),
    ],
    "boolean": [
        *(f"({{date}} {sign} {{date}})" for sign in ("<", "<=", ">", ">=", "==", "!=")),
        *("({date} in [{date}, {date}])", "({date} in ds)", "([{date}] == [{date}])", "is_date({date})"),
        *("({number} < {number})", "({number} == {number})", "({date} < {string})", "({date} == {string})"),
    ],
}


def generate_value(rng, json_type):
    if rng.random() < 0.07:
        return rng.choice([None, True, 1, "a"])
    return rng.choice(
        {
            "integer": [-13, 0, 1, 18],
            "date": DATES,
            "number": NUMBERS,
            "string": TEXTS,
            "boolean": [True, False],
        }[json_type]
    )


def generate_expression(rng, json_type, depth, templates):
    if depth == 0 or json_type not in templates or rng.random() < 0.15:
        return rng.choice(FIELDS[json_type]) if rng.random() < 0.6 else repr(generate_value(rng, json_type))

    class Subexpressions(dict):
        def __missing__(self, hole):
            return generate_expression(rng, hole, depth - 1, templates)

    return rng.choice(templates[json_type]).format_map(Subexpressions())


def generate_payload(rng):
    payload = {
        name: generate_value(rng, json_type)
        for json_type, names in FIELDS.items()
        for name in names
        if name.isalpha()
    }
    payload |= {"i": rng.randint(-7, 7), "j": rng.randint(-3, 3)}
    payload["o"] = {"n": generate_value(rng, "number"), "s": generate_value(rng, "string")}
    payload["xs"] = [generate_value(rng, "number") for _ in range(rng.choice([0, 1, 3, 3, 4]))]
    payload["ds"] = [generate_value(rng, "date") for _ in range(rng.choice([0, 1, 1, 2]))]
    return {name: value for name, value in payload.items() if rng.random() > 0.04}


def encode_equals_payload(formula, variable, payload):
    """Return the condition that `variable` has the fields of `payload` and no other that conditions read."""
    absence_terms = [
        negate(variable.get_child(name)["present"])
        for name in [*"nmijstpqode", "xs", "ds"]
        if name not in payload
    ]
    return all_of(
        *(
            encode_equals_constant(formula, variable.get_child(name), value)
            for name, value in payload.items()
        ),
        *absence_terms,
    )


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("templates", "depth"), [(EXPRESSION_TEMPLATES, 3), (DATE_TEMPLATES, 2)])
def test_z3_and_interpreter_agree_on_random_conditions(seed, templates, depth):
    rng, coverage = random.Random(seed), Counter()
    object_schema = {"properties": {"n": {}, "s": {}}, "additionalProperties": False}
    schema = {"properties": {"i": {"type": "integer"}, "j": {"type": "integer"}, "o": object_schema}}
    for _ in range(150):
        formula = Formula([0, 1, 2, -1])
        prover, variable = Prover(formula), create_payload_variable(formula, schema)
        expression, payload = generate_expression(rng, "boolean", depth, templates), generate_payload(rng)
        is_defined, is_true = ExpressionEncoder(formula, variable).encode_condition(
            parse_expression(expression).tree
        )
        try:
            result = parse_expression(expression).is_satisfied(payload)
            agrees = all_of(is_defined, is_true if result else negate(is_true))
        except EvaluationError:
            result, agrees = "error", negate(is_defined)
        equals_payload = encode_equals_payload(formula, variable, payload)
        assert prover.is_satisfiable(all_of(equals_payload, agrees)) is True, (expression, payload, result)
        assert prover.is_satisfiable(all_of(equals_payload, negate(agrees))) is False, (
            expression,
            payload,
            result,
        )
        coverage[result] += 1
    assert min(coverage[True], coverage[False], coverage["error"]) >= 15


@pytest.mark.parametrize(
    "expression",
    ["lower(s) == 'zoë'", "s.upper() == t", "xs[n] == 2", "o == o2", "len(o) == 1", "9 in xs", "s in o"],
)
def test_uninterpreted_operation_allows_real_result(expression):
    payload = {"s": "Zoë", "t": "x", "n": 1, "xs": [1, 2, 3, 4, 5, 9], "o": {"a": 1}, "o2": {"a": 1}}
    formula = Formula()
    variable = create_payload_variable(formula, None)
    is_defined, is_true = ExpressionEncoder(formula, variable).encode_condition(
        parse_expression(expression).tree
    )
    matches_interpreter = is_true if parse_expression(expression).is_satisfied(payload) else negate(is_true)
    assert (
        Prover(formula).is_satisfiable(
            all_of(encode_equals_payload(formula, variable, payload), is_defined, matches_interpreter)
        )
        is True
    )


@pytest.mark.timeout(180 + 2 * WORKFLOW_COUNT)
def test_real_runs_never_contradict_proofs(tmp_path):
    coverage, contradictions_by_seed = Counter(), {}
    for seed in range(FIRST_SEED, FIRST_SEED + WORKFLOW_COUNT):
        contradictions, workflow_coverage = compare_proofs_with_runs(seed, tmp_path)
        coverage += workflow_coverage
        if contradictions:
            contradictions_by_seed[seed] = contradictions
    print(dict(sorted(coverage.items())))
    assert contradictions_by_seed == {}
    # Fewer workflows, as when one seed is reproduced, need not cover everything.
    if WORKFLOW_COUNT >= DEFAULT_WORKFLOW_COUNT:
        assert [feature for feature in REQUIRED_FEATURES if not coverage[feature]] == []
        assert coverage["proved guarantee evaluated"] >= WORKFLOW_COUNT


@pytest.mark.parametrize("seed", RARE_SEEDS)
def test_real_runs_of_rare_combinations_never_contradict_proofs(seed, tmp_path):
    assert compare_proofs_with_runs(seed, tmp_path)[0] == []
