"""Tests of complete solves with scripted replies: which results must be verified, and which must never be."""

import asyncio
import json
from fractions import Fraction

import pytest

from solvers import NeuroSymbolicResult, Z3Backend
from solvers.backends import load_backend
from solvers.request import solve_request
from tests.support.programs import requires_program
from tests.support.scripted_problems import run_case
from tests.support.solver_cases import CASES_DIRECTORY, read_cases
from tests.support.solver_replies import (
    XY_PROGRAM,
    ScriptedGenerator,
    build_equations_reply,
    build_integer_reply,
    build_program_reply,
    solve_problem,
)

MARKS_BY_BACKEND = {"minizinc": [requires_program("minizinc")], "prolog": [requires_program("swipl")]}
EXPECTED_ANSWERS = {
    "loan_interest": "The answer is $1,305.",
    "miles_km": "kilometres = 42.1648128",
    "oven": "celsius = 530/3",
    "rota": "ann = 2, bob = 3, cara = 1",
    "knapsack": "tent = false, stove = true, camera = true, book = true, points = 150",
    "eligible": "qualifies = false",
    "date_days": "The answer is 111 days.",
    "german": "The answer is 45.",
    "impossible": "There is no solution.",
    "two_roots": "x = 3 or x = 4",
    "arrival": "hour = 12, minute = 35",
    "cheaper_plan": "cheaper = B",
}


def load_case_params(filename):
    problem_cases = [case for case in read_cases(CASES_DIRECTORY / filename) if "problem" in case]
    return [
        pytest.param(case, id=case["id"], marks=MARKS_BY_BACKEND.get(case["backend"], []))
        for case in problem_cases
    ]


def solve_with_reasoning(problem, reply, conclusion, backend="z3", **case_fields):
    """Solve `problem` in one round, with the program `reply` and a reasoning that ends in `conclusion`."""
    case = {"problem": problem, "programs": [json.loads(reply)], "reasoning": f"The answer is {conclusion}."}
    return run_case({**case, "backend": backend, **case_fields}, max_proposals=1)


@pytest.mark.parametrize("case", load_case_params("false_verdicts.jsonl"))
def test_false_verdict_is_not_given(case):
    result = run_case(case, max_proposals=2)
    actual = {"values": result.values, "answer": result.answer} if result.verdict != "unverified" else {}
    assert not any(
        {**actual, "status": result.proof.status}.get(key) == forbidden
        for key, forbidden in case["never"].items()
    )


@pytest.mark.parametrize("case", load_case_params("everyday_problems.jsonl"))
def test_typical_problem_is_proved_on_first_attempt(case):
    result = run_case(case)
    assert (result.answer, result.attempts) == (EXPECTED_ANSWERS[case["id"]], 1)
    assert result.verdict != "unverified"
    assert NeuroSymbolicResult.model_validate_json(result.model_dump_json()) == result


@pytest.mark.parametrize("case", load_case_params("grounding_cases.jsonl"))
def test_grounding_distinguishes_derived_from_hardcoded_answers(case):
    result = run_case(case, max_proposals=1)
    assert (result.verified, result.proof.status) == (case["verified"], "sat"), result.error


@pytest.mark.parametrize("policy", ["retry", "flag", "reject"])
def test_wording_with_extra_claims_becomes_explanation_without_retry(policy):
    wording = "x = 7 and y = 3, which breaks the second equation."
    result = solve_problem(ScriptedGenerator(XY_PROGRAM, wording), on_unverified=policy)
    assert (result.verified, result.answer, result.explanation, result.attempts) == (
        True,
        "x = 7, y = 3",
        wording,
        1,
    )


MULTIPLES_PROBLEM = "Which whole numbers from 1 to 20 are divisible by 6?"
MULTIPLES_PROGRAMS = [
    ("z3", build_integer_reply("n", "(<= 1 n 20)", "(= (mod n 6) 0)")),
    pytest.param(
        "minizinc",
        build_program_reply("var 1..20: n; constraint n mod 6 = 0;", "minizinc"),
        marks=MARKS_BY_BACKEND["minizinc"],
    ),
    pytest.param(
        "prolog",
        build_program_reply("s(N) :- between(1, 20, N), N mod 6 =:= 0.", "prolog", "s(N)"),
        marks=MARKS_BY_BACKEND["prolog"],
    ),
]


@pytest.mark.parametrize(("backend", "reply"), MULTIPLES_PROGRAMS)
def test_small_solution_set_is_proved_complete(backend, reply):
    result = solve_with_reasoning(MULTIPLES_PROBLEM, reply, "6, 12 and 18", backend)
    assert (result.verdict, result.verified, result.values) == ("all_solutions", False, {})
    assert [[*solution.values()] for solution in result.solutions] == [[6], [12], [18]]


@pytest.mark.parametrize("conclusion", ["6 or 12", "6, 12 or 17", "6, 12, 18 or 24", "6"])
def test_conclusion_with_other_solutions_is_unverified(conclusion):
    assert (
        solve_with_reasoning(MULTIPLES_PROBLEM, MULTIPLES_PROGRAMS[0][1], conclusion).verdict == "unverified"
    )


def test_irrational_roots_are_enumerated():
    reply = build_equations_reply("x^2 - x - 3 = 0", answer="x")
    assert len(solve_with_reasoning("Solve x^2 - x - 3 = 0.", reply, "about 2.303 or -1.303").solutions) == 2


@pytest.mark.parametrize(
    ("reply", "conclusion", "verdict"),
    [
        (build_integer_reply("a b", "(= (+ (* 4 a) (* 6 b)) 23)"), "impossible", "no_solution"),
        (build_integer_reply("a b", "(= (+ (* 4 a) (* 6 b)) 23)"), "a = 2 and b = 2.5", "unverified"),
        (build_integer_reply("a b", "(= (+ (* 4 a) (* 6 b)) 23)"), "impossible to determine", "unverified"),
        (build_integer_reply("a", "(> a 23)", "(< a 15)"), "impossible", "unverified"),
        (build_integer_reply("a", "(= (* 4 a) 46)", "(= (* 6 a) 23)"), "impossible", "unverified"),
        (build_integer_reply("a", "false"), "impossible", "unverified"),
    ],
)
def test_no_solution_requires_grounded_conflict_and_agreeing_reasoning(reply, conclusion, verdict):
    result = solve_with_reasoning("Can I pay $23 with $4 and $6 vouchers?", reply, conclusion)
    assert (result.verdict, result.verified) == (verdict, False)


@requires_program("swipl")
def test_failed_query_is_proved_negative_answer():
    reply = build_program_reply("hours(dana, 1100).\nok(P) :- hours(P, H), H >= 1250.", "prolog", "ok(dana)")
    problem = "Staff need 1,250 hours. Dana worked 1,100. Does Dana qualify?"
    result = solve_with_reasoning(problem, reply, "no", "prolog")
    assert (result.verdict, result.answer) == ("no_solution", "No.")


SUM_PROGRAM = build_integer_reply("x y", "(= (+ x y) 10)")


@pytest.mark.parametrize(
    ("conclusion", "verdict"),
    [("x = 4 and y = 6", "one_of_several"), ("x = 4 and y = 7", "unverified"), ("impossible", "unverified")],
)
def test_any_solution_is_corroborated_by_another_valid_solution(conclusion, verdict):
    assert (
        solve_with_reasoning("Find any integers x and y with x + y = 10.", SUM_PROGRAM, conclusion).verdict
        == verdict
    )


def test_solution_accepted_by_both_derivations_is_returned():
    result = solve_with_reasoning(
        "Find a pair with x + y = 10 and x - y = 4.", SUM_PROGRAM, "x = 7 and y = 3"
    )
    assert (result.verdict, result.values) == ("one_of_several", {"x": 7, "y": 3})


@pytest.mark.parametrize(
    "incidental_request",
    ["Give an exact answer.", "Show one way to check it.", "Any method is fine.", "Give any remainder too."],
)
def test_incidental_request_does_not_allow_any_solution(incidental_request):
    assert not solve_problem(
        ScriptedGenerator(SUM_PROGRAM), f"x + y = 10. What is x? {incidental_request}", max_proposals=1
    ).verified


@pytest.mark.parametrize(
    ("request_text", "is_verified"),
    [
        ("I need x. Give one way to check it.", False),
        ("I need x. Place your answer in a box.", False),
        ("Give an example.", True),
        ("Find a way to split the 10.", True),
    ],
)
def test_request_about_reply_format_does_not_allow_any_solution(request_text, is_verified):
    assert (
        solve_problem(ScriptedGenerator(SUM_PROGRAM), f"x + y = 10. {request_text}", max_proposals=1).verified
        == is_verified
    )


def test_large_power_is_evaluated_or_unverified():
    def solve_loan(months):
        reply = build_equations_reply(f"owed = 1000 * 1.005^{months}", answer="owed")
        return solve_problem(
            ScriptedGenerator(reply), f"$1,000 grows by 0.5% for {months} months.", max_proposals=1
        )

    assert Fraction(solve_loan(360).values["owed"]) == 1000 * Fraction("1.005") ** 360
    assert solve_loan(360).answer == "owed ≈ 6022.575212"
    assert "could not work owed out" in solve_loan(36000).error


def test_equation_unknowns_are_real_in_sympy():
    assert solve_with_reasoning(
        "Solve x^3 = -27.", build_equations_reply("x^3 = -27", answer="x"), "-3", "sympy"
    ).values == {"x": -3}


@pytest.mark.parametrize(
    ("quote", "is_verified"), [("irgendein Paar", True), ("any will do", False), (True, False)]
)
def test_quoted_request_allows_any_solution(quote, is_verified):
    reply = build_integer_reply("x y", "(= (+ x y) 10)", any_solution=quote)
    assert (
        solve_problem(
            ScriptedGenerator(reply), "Nenne irgendein Paar mit x + y = 10.", max_proposals=1
        ).verified
        == is_verified
    )


@pytest.mark.parametrize(
    ("request_text", "quote", "agreement"),
    [
        ("How much is a shirt?", "How much is a shirt?", 2),
        ("How much is a shirt?", "a shirt", 1),
        ("Find the shirt's price.", "Find the shirt's price", 1),
    ],
)
def test_copied_question_does_not_allow_any_solution(request_text, quote, agreement):
    reply = json.dumps({"equations": ["2 * shirt + hat = 55"], "answer": ["shirt"], "any_solution": quote})
    problem = f"Two shirts and a hat cost $55. {request_text}"
    assert solve_with_reasoning(problem, reply, "$20", agreement=agreement).verdict == "unverified"


@pytest.mark.parametrize(
    ("backend", "reply"),
    [
        ("z3", build_equations_reply("x^2 - 2*x - 15 = 0", "x > 2", answer="x")),
        ("z3", build_equations_reply("x^2 - 2*x - 15 = 0", "x < 2", answer="x")),
        ("sympy", build_program_reply("[r for r in solve(x**2 - 2*x - 15) if r > 4]", "sympy")),
        pytest.param(
            "minizinc",
            build_program_reply("var 3..15: x; constraint x*x - 2*x = 15;", "minizinc"),
            marks=MARKS_BY_BACKEND["minizinc"],
        ),
        pytest.param(
            "prolog",
            build_program_reply(
                ":- use_module(library(clpfd)).\ns(X) :- X#>=3, X #=< 15, X*X - 2*X #= 15, label([X]).",
                "prolog",
                "s(X)",
            ),
            marks=MARKS_BY_BACKEND["prolog"],
        ),
    ],
)
def test_ungrounded_bound_cannot_exclude_root(backend, reply):
    problem = "Solve x^2 - 2x - 15 = 0, for x in seconds."
    assert "decides the result" in solve_with_reasoning(problem, reply, "", backend, agreement=1).error


def test_whole_numbers_is_set_by_argument_or_reply_field():
    problem, reply_fields = (
        "Which n lies between 6 and 8?",
        {"equations": ["6 < n", "n < 8"], "answer": ["n"]},
    )
    assert not solve_with_reasoning(problem, json.dumps(reply_fields), "7").verified
    assert solve_with_reasoning(problem, json.dumps(reply_fields), "7", whole_numbers=True).values == {"n": 7}
    assert solve_with_reasoning(problem, json.dumps(reply_fields | {"whole": True}), "7").values == {"n": 7}
    real_reply = build_program_reply("(declare-const n Real)(assert (= (* 6 n) 8))")
    assert (
        solve_with_reasoning(problem, real_reply, "4/3", whole_numbers=True).proof.checks["whole"].passed
        is False
    )


@pytest.mark.parametrize(
    ("backend", "source", "query"),
    [
        ("sympy", "min(solve(x**2 - 9*x + 14))", None),
        pytest.param(
            "prolog",
            "s(X) :- findall(N, (between(0, 14, N), N*N - 9*N + 14 =:= 0), [X|_]).",
            "s(X)",
            marks=MARKS_BY_BACKEND["prolog"],
        ),
    ],
)
def test_discarded_solution_must_be_declared_or_corroborated_and_is_reported(backend, source, query):
    problem, reply = (
        "What is the smaller root of x^2 - 9x + 14 = 0?",
        build_program_reply(source, backend, query),
    )
    assert "Give every solution" in solve_with_reasoning(problem, reply, "", backend, agreement=1).error
    assert solve_with_reasoning(problem, reply, "2 or 7", backend).verdict == "unverified"
    declared_reply = build_program_reply(
        source, backend, query, assumptions=[{"value": 7, "reason": "it is the larger"}]
    )
    for result in (
        solve_with_reasoning(problem, reply, "2", backend),
        solve_with_reasoning(problem, declared_reply, "", backend, agreement=1),
    ):
        assert (result.verdict, [*result.values.values()]) == ("solved", [2])
        assert [assumption.value for assumption in result.assumptions] == ["7"]


KNOTS_PROBLEM = "How many km/h is 12 knots?"


def test_unknown_constant_must_be_declared_or_corroborated_and_is_reported():
    reply_fields = {"equations": ["speed = 12 * 1.852"], "answer": ["speed"]}
    assert (
        '"assumptions"'
        in solve_problem(ScriptedGenerator(json.dumps(reply_fields)), KNOTS_PROBLEM, max_proposals=1).error
    )
    declared_fields = reply_fields | {"assumptions": [{"value": 1.852, "reason": "km in a nautical mile"}]}
    for result, source in [
        (
            solve_problem(ScriptedGenerator(json.dumps(declared_fields)), KNOTS_PROBLEM),
            "km in a nautical mile",
        ),
        (solve_with_reasoning(KNOTS_PROBLEM, json.dumps(reply_fields), "22.224 km/h"), "not declared"),
    ]:
        assert result.verified
        assert [(assumption.value, assumption.source) for assumption in result.assumptions] == [
            ("1.852", source)
        ]


@pytest.mark.parametrize(
    ("declared_fields", "expected_error"),
    [
        ({"givens": [{"value": 22, "quote": "22 knots"}]}, "does not say"),
        ({"givens": [{"value": 22, "quote": "12 knots"}]}, "does not give 22"),
        ({"givens": [12]}, "must be a list of"),
        ({"assumptions": [{"value": 22, "reason": "known"}]}, "stays the same"),
    ],
)
def test_declaration_does_not_ground_hardcoded_value(declared_fields, expected_error):
    reply = json.dumps({"equations": ["speed = 22 + 0 * 12"], "answer": ["speed"], **declared_fields})
    assert expected_error in solve_problem(ScriptedGenerator(reply), KNOTS_PROBLEM, max_proposals=1).error


def test_every_probe_uses_backend_solve():
    backend, jobs = load_backend("z3"), []

    async def record_and_solve(constraints, timeout_seconds=10):
        jobs.append(constraints.source)
        return await backend.solve(constraints, timeout_seconds)

    assert solve_problem(
        ScriptedGenerator(XY_PROGRAM), verifier=backend.with_solve(record_and_solve)
    ).verified
    assert len(jobs) == len(set(jobs)) == 2


def test_user_program_is_proved_unsatisfiable():
    payload = {"source": "(declare-const n Int)(assert (> n 5))(assert (< n 3))"}
    result = asyncio.run(solve_request(payload, llm=None, verifier=Z3Backend()))
    assert (result["verdict"], result["verified"]) == ("no_solution", False)
