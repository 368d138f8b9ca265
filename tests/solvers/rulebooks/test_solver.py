"""Tests decisions from complete and partial facts: values, missing facts, conflicts, claims and reasons."""

import asyncio
import itertools
import json
import random

import pytest

from neuron_core import UsageError
from solvers import Rulebook, RulebookError
from tests.support.rulebooks import (
    BAGGAGE_PATH,
    BOOLEAN,
    CASES,
    DATE,
    INTEGER,
    LEAVE,
    NUMBER,
    build_rulebook,
)

CASE_LINES = (CASES / "cases.jsonl").read_text().splitlines()


@pytest.mark.parametrize("case", [json.loads(line) for line in CASE_LINES], ids=lambda case: case["id"])
def test_recorded_case_gives_expected_decision(decide, case):
    decision = decide(LEAVE, case["facts"], claim=case.get("claim"))
    assert decision.model_dump(include=set(case["expect"])) == case["expect"]


DOMAINS = {"a": [False, True], "b": [False, True], "n": [0, 1, 2, 3], "m": [0, 1, 2, 3], "c": ["x", "y", "z"]}
SMALL_INTEGER = '{ type = "integer", minimum = 0, maximum = 3 }'
SCHEMAS = {
    "a": BOOLEAN,
    "b": BOOLEAN,
    "n": SMALL_INTEGER,
    "m": SMALL_INTEGER,
    "c": '{ enum = ["x", "y", "z"] }',
}


def generate_arithmetic(rng, depth):
    if not depth:
        return rng.choice(["n", "m", "1", "2", "{'x': 0, 'y': 2, 'z': 2}[c]"])
    templates = ["({} + {})", "({} - {})", "min({}, {})", "({} if {test} else {})", "({} % 2 * {})"]
    return rng.choice(templates).format(
        generate_arithmetic(rng, depth - 1), generate_arithmetic(rng, 0), test=generate_condition(rng, 0)
    )


def generate_condition(rng, depth):
    if not depth:
        return rng.choice(["a", "b", "c == 'x'", "c in ['x', 'z']", "n > 1", "n == m", "m <= n"])
    if rng.random() < 0.3:
        return f"{generate_arithmetic(rng, 1)} {rng.choice(['<', '==', '>='])} {generate_arithmetic(rng, 0)}"
    template = rng.choice(["({} and {})", "({} or {})", "(not {} or {})"])
    return template.format(generate_condition(rng, depth - 1), generate_condition(rng, depth - 1))


@pytest.mark.parametrize("seed", range(40))
def test_decisions_agree_with_brute_force(write_rulebook, seed):
    rng = random.Random(seed)
    step, require = (
        generate_condition(rng, 1),
        [generate_condition(rng, 1) for _ in range(rng.choice([0, 1, 1]))],
    )
    rule = rng.choice(["step or {}", "step and {}", "{1} if step else {2}"]).replace("{}", "{0}")
    rule = rule.format(generate_condition(rng, 2), generate_arithmetic(rng, 1), generate_arithmetic(rng, 1))
    rulebook = Rulebook.load(
        write_rulebook(build_rulebook(rule, require, f"step = {json.dumps(step)}", **SCHEMAS))
    )
    # Python's `eval` is the oracle, so that the expected values use none of the code under test.
    all_assignments = [
        dict(zip(DOMAINS, values, strict=True)) for values in itertools.product(*DOMAINS.values())
    ]
    valid_assignments = [
        assignment
        for assignment in all_assignments
        if all(eval(condition, {}, assignment) for condition in require)
    ]
    results = [
        (assignment, eval(rule, {"step": eval(step, {}, assignment)}, assignment))
        for assignment in valid_assignments
    ]

    def find_completions(facts):
        return [(assignment, result) for assignment, result in results if facts.items() <= assignment.items()]

    for count in range(6):
        facts = {name: rng.choice(DOMAINS[name]) for name in rng.sample(list(DOMAINS), count)}
        decision, completions = asyncio.run(rulebook.decide(facts=facts)), find_completions(facts)
        cited = {reason.name: reason.value for reason in decision.because if reason.kind == "fact"}
        if not completions:
            assert decision.status == "conflict"
            assert not find_completions(cited)
            assert all(
                find_completions({name: value for name, value in cited.items() if name != omitted})
                for omitted in cited
            )
        elif len(answers := {result for _, result in completions}) == 1:
            assert decision.values == {"result": completions[0][1]}
            assert {result for _, result in find_completions(cited)} == answers
        else:
            pairs = itertools.combinations(completions, 2)
            differences = [
                {name for name in left if left[name] != right[name]}
                for (left, left_result), (right, right_result) in pairs
                if left_result != right_result
            ]
            individually_relevant = {
                name for difference in differences if len(difference) == 1 for name in difference
            }
            assert decision.status == "needs_facts"
            assert all(difference.intersection(decision.missing) for difference in differences), (
                "the answers would not settle it"
            )
            assert set(decision.missing) == individually_relevant or not all(
                difference & individually_relevant for difference in differences
            )


def test_only_one_of_coupled_facts_is_missing(decide):
    assert decide(build_rulebook("n > 0 and m > 0", ["n == m"], n=INTEGER, m=INTEGER)).missing == ["n"]


def test_because_omits_irrelevant_facts(decide):
    decision = decide(LEAVE, {"months": 14, "hours": 1300, "reason": "birth", "manager": True})
    assert [reason.says for reason in decision.because] == [
        "qualifies is true, by reason != 'holiday' and (long_enough or manager)",
        'reason is "birth", as given',
        "manager is true, as given",
    ]


def test_because_cites_supporting_requirement(decide):
    decision = decide(LEAVE, {"hours": 9000, "reason": "birth", "manager": False})
    assert decision.values == {"qualifies": True}
    assert [reason.name for reason in decision.because] == [
        *("qualifies", "long_enough", "hours", "reason"),
        "hours <= months * 744",
    ]


def test_conflict_is_minimal(decide):
    decision = decide(LEAVE, {"months": 1, "hours": 2000, "reason": "birth"}, claim="qualifies")
    assert (decision.conflict, decision.values, decision.claim) == (["months", "hours"], {}, None)
    assert not decision.proof.is_verified


def test_dependent_claim_has_example_of_each_outcome(decide):
    decision = decide(LEAVE, {"reason": "birth", "manager": False}, claim="qualifies")
    assert decision.claim_missing == ["months", "hours"]
    for outcome, case in decision.claim_cases.items():
        completed = decide(LEAVE, {"reason": "birth", "manager": False, **case})
        assert completed.values == {"qualifies": outcome == "true"}
    assert len(decision.claim_cases) == 2


def test_claim_can_be_valid_while_facts_are_missing(decide):
    decision = decide(LEAVE, {"manager": False}, claim="not qualifies or months >= 12")
    assert (decision.status, decision.claim) == ("needs_facts", "valid")


def test_arithmetic_is_exact(decide):
    assert decide(build_rulebook("a + b == 0.3", a=NUMBER, b=NUMBER), {"a": 0.1, "b": 0.2}).values == {
        "result": True
    }
    third = decide(
        build_rulebook("share * 3", extra_toml='share = "a / 3"', a=NUMBER), {"a": 1}, claim="share * 3 == 1"
    )
    assert (third.values, third.claim) == ({"result": 1}, "valid")
    assert decide(build_rulebook("a / 3", a=NUMBER), {"a": 1}).proof.model == {"result": "1/3"}


@pytest.mark.parametrize(
    ("toml", "facts", "expected"),
    [
        (
            build_rulebook("b > 0 and ratio > 2", extra_toml='ratio = "a / b"', a=NUMBER, b=NUMBER),
            {"b": 0},
            False,
        ),
        (build_rulebook("x - x + 1", x=NUMBER), {}, 1),
        (build_rulebook("sum(xs) >= 0", xs='[{ type = "number", minimum = 0 }]'), {}, True),
        (build_rulebook("sum(xs) >= 0", xs='["number"]'), {}, ["xs"]),
        (
            build_rulebook("vip or sum(l.net for l in ls) > 9", vip=BOOLEAN, ls='[{ net = "number" }]'),
            {"vip": True},
            True,
        ),
        (build_rulebook("lower(t) == 'gold' and a", t='"string"', a=BOOLEAN), {"t": "Basic"}, False),
        (build_rulebook("lower(t) != 'x'", t='{ enum = ["Gold", "Basic"] }'), {}, True),
        (build_rulebook("days_between(a, b) <= 30", a=DATE, b=DATE), {"a": "2025-01-01"}, ["b"]),
        (build_rulebook("days_between(a, b) <= 30 or ok", a=DATE, b=DATE, ok=BOOLEAN), {"ok": True}, True),
        (build_rulebook("code == null", code='{ type = ["string", "null"] }'), {"code": None}, True),
        (build_rulebook("n > 1", n=INTEGER), {"n": None}, ["n"]),
        (build_rulebook("0 * (1 / n)", n=INTEGER), {}, ["n"]),
        (build_rulebook("[a, 2] if b else [a, 2]", a=NUMBER, b=BOOLEAN), {"a": 1}, [1, 2]),
    ],
)
def test_unknown_fact_is_missing_only_if_relevant(decide, toml, facts, expected):
    decision = decide(toml, facts)
    assert decision.values.get("result", decision.missing) == expected


@pytest.mark.parametrize("facts", [{"a": 1, "b": 0}, {"b": 0}])
def test_error_names_failing_definition(decide, facts):
    with pytest.raises(RulebookError, match='"ratio" fails: division by zero'):
        decide(build_rulebook("ratio > 2", extra_toml='ratio = "a / b"', a=NUMBER, b=NUMBER), facts)


def test_long_definition_chain_is_decided(decide):
    chain = "\n".join(f'd{index} = "d{index + 1} + 1"' for index in range(400)) + '\nd400 = "n"'
    assert decide(build_rulebook("d0 > n", extra_toml=chain, n=INTEGER)).values == {"result": True}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"facts": {"month": 3}}, 'no fact "month". Did you mean "months"'),
        ({"facts": {"months": "3"}}, '"months" must be an integer'),
        ({"facts": [1]}, "must be a JSON object"),
        ({"facts": {"hours": float("nan")}}, "NaN"),
        ({"claim": "qualifes"}, 'Did you mean "qualifies"'),
        ({"claim": "qualifies == 'yes'"}, "the claim fails"),
        ({"claim": "months"}, "expected true or false"),
        ({"text": "I have worked here for 14 months."}, "needs a model"),
    ],
)
def test_invalid_arguments_raise_with_hint(decide, options, message):
    with pytest.raises(UsageError, match=message):
        decide(LEAVE, **options)


def test_baggage_allowance_applies_to_costliest_bags():
    sizes = [(40, 10), (60, 52), (64, 60), (60, 70), (70, 60)]
    items = [{"length": size - 20, "width": 10, "height": 10, "pounds": pounds} for size, pounds in sizes]
    facts = {"ticket": 500, "origin": "Boston", "destination": "Miami", "cabin": "Business", "items": items}
    decision = asyncio.run(Rulebook.load(BAGGAGE_PATH).decide(facts=facts))
    assert decision.values == {"total": 500 + (150 + 200) + (30 + 30 + 0 + 200)}


def test_because_cites_condition_proved_for_all_unknown_facts(decide):
    extra_toml = 'affordable = "loan / months <= 900"'
    toml = build_rulebook(
        "good and affordable", extra_toml=extra_toml, good=BOOLEAN, loan=NUMBER, months="{ enum = [6, 12] }"
    )
    because = decide(toml, {"good": True, "loan": 5000}).because
    assert [reason.name for reason in because] == ["result", "affordable", "good", "loan"]


@pytest.mark.parametrize(
    ("rule", "missing"),
    [
        ("days_between(lost, today) >= 0", []),
        ("lost <= '2025-01-31' or lost >= '2025-02-01'", []),
        ("lost not in ['2025-07-01', '2025-12-25']", []),
        ("lost not in ['2025-07-01', '2025-06-30']", ["lost"]),
        ("lost == today or days_between(lost, today) > 0", []),
        ("lost < today", ["lost"]),
    ],
)
def test_date_comparisons_are_proved_as_day_numbers(decide, rule, missing):
    decision = decide(build_rulebook(rule, ["lost <= today"], lost=DATE, today=DATE), {"today": "2025-06-30"})
    assert (decision.missing, decision.values) == (missing, {} if missing else {"result": True})


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ("day > '1/7/2025'", 'is compared with "1/7/2025"'),
        ("cause != 'Fire'", 'Did you mean "fire"'),
        ("cause in ['Fire', 'flood']", 'Did you mean "fire"'),
    ],
)
def test_claim_with_misspelled_literal_is_rejected(decide, claim, message):
    toml = build_rulebook("cause", day=DATE, cause='{ enum = ["fire", "flood"] }')
    facts = {"day": "2025-03-01", "cause": "fire"}
    with pytest.raises(UsageError, match=message):
        decide(toml, facts, claim=claim)
    assert decide(toml, facts, claim="cause == 'theft'").claim == "invalid"
