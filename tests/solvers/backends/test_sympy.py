"""Tests of the SymPy backend and its allowlist."""

import asyncio

import pytest

from solvers.backends import SympyBackend
from solvers.proof import ConstraintSet


def solve_source(source, **fields):
    return asyncio.run(SympyBackend().solve(ConstraintSet(language="sympy", source=source, **fields), 60))


@pytest.mark.parametrize(
    ("source", "values"),
    [
        (
            "import sympy as sp\nx, y = sp.symbols('x y', positive=True)\nsp.solve([x*y - 48, x - y - 2])",
            {"x": 8, "y": 6},
        ),
        ("t = solve(Eq(60*t, 40*(t + 1.5)), t)[0]\nprint(f'After {t} hours')", {"result": 3}),
        (
            "s = solve([x + y - 10, x - y - 4], [x, y])\nprint('x:', s[x])\nprint('y:', s[y])",
            {"x": 7, "y": 3},
        ),
        ("solve([x + y - 10, x - y - 4], x)", {"x": 7}),
        ("price = 80\nprice -= price * 15 / 100", {"result": 68}),
        ("Eq(x + y, 10)\nx - y == 4", {"x": 7, "y": 3}),
        ("solve([Eq(x**2, 4), x > 0], x)", {"x": 2}),
        ("[s for s in solve(x^2 - x - 6) if s > 0][0]", {"result": 3}),
        ("solve(sqrt(x + 3) - x + 3, x)", {"x": 6}),
        ("solve(1/x + 1/6 - 1/4)", {"x": 12}),
        ("solve(2**x - 8)", {"x": 3}),
        ("solveset(x**3 - 8, x, S.Reals)", {"x": 2}),
        ("solve([x*y - 6, x + y - 5], [x, y])", {"solutions": [{"x": 2, "y": 3}, {"x": 3, "y": 2}]}),
        ("2*3^2 + 1", {"result": 19}),
        ("1e-3 + Rational('0.1') + S(1)/4", {"result": "351/1000"}),
        ("gcd(12, 18, 8) + -7 // 2 + 7 % 4", {"result": 1}),
        ("round(1000 * 1.05**3, 1)", {"result": "5788/5"}),
        ("import math\nmath.ceil(17/5) + math.sqrt(16)", {"result": 8}),
        ("sum(i*i for i in range(1, 11) if i % 2 == 0)", {"result": 220}),
        ("N(sqrt(8), 5)", {"result": "2*sqrt(2)"}),
        ("factor(x**2 - 5*x + 6)", {"result": "(x - 3)*(x - 2)"}),
        ("integrate(sin(x), (x, 0, pi)) + limit(sin(x)/x, x, 0) + Sum(k, (k, 1, 4)).doit()", {"result": 13}),
        ("Matrix([[1, 2], [3, 4]]).inv()", {"result": [[-2, 1], ["3/2", "-1/2"]]}),
        ("Eq((x + 1)**2, x**2 + 2*x + 1)", {"result": True}),
        ("isprime(15)", {"result": False}),
    ],
)
def test_valid_program_is_verified_and_determined(source, values):
    proof = solve_source(source)
    assert proof.is_verified, proof.error
    assert proof.values == values
    assert proof.checks["determined"], proof.checks


def test_any_assigned_name_can_be_requested():
    assert solve_source("a = 2 * 3\nb = a + 1", asked=("a",)).values == {"a": 6}


def test_integer_too_large_for_json_is_serialized_as_text():
    proof = solve_source("10**5000")
    assert proof.model == {"result": "1" + "0" * 5000}
    assert proof.model_validate_json(proof.model_dump_json()) == proof


@pytest.mark.parametrize(
    "source", ["solve(x + y - 10, [x, y])", "solve(x**2 - 4)[0]", "solve(sin(x))", "price * 3"]
)
def test_non_unique_value_is_not_determined(source):
    proof = solve_source(source)
    assert (proof.status, proof.checks["determined"].passed) == ("sat", False)


@pytest.mark.parametrize(
    "source", ["solve(Symbol('n', integer=True) * 2 - 3)", "solve(1/x)", "solve(sqrt(x) + 1)", "3 > 5"]
)
def test_proved_absence_of_solutions_is_unsat(source):
    proof = solve_source(source)
    assert proof.status == "unsat" and proof.unsat_core


@pytest.mark.parametrize(
    "source", ["solve((x + 1)**2 - x**2 - 2*x - 1, x)", "solve(x - 3, y)", "solve(Abs(x) - 5)"]
)
def test_unproved_absence_of_solutions_is_unknown(source):
    assert solve_source(source).status == "unknown"


@pytest.mark.parametrize(
    "source",
    [
        *("1/(1/0)", "5 % 0", "0**-1", "Rational(1, 0)", "(x/x).subs(x, 0)", "(x/y).subs({x: 0, y: 0})"),
        *(
            "solve(x**2/x)",
            "True",
            "Eq(x, x)",
            "x = symbols('x')",
            "",
            "solve(x - x, x)",
            "limit(Abs(x)/x, x, 0)",
        ),
        *("solve(Rational(x*(x - 2), x - 2) - 2)", "solve(x*(x - 2)*pow(x - 2, -1) - 2)"),
        *("max([])", "solve(2*x < 6)", "integrate(1/x**2, (x, -1, 1))"),
    ],
)
def test_vacuous_or_unconfirmed_result_is_not_verified(source):
    proof = solve_source(source)
    assert not proof.is_verified and proof.status != "unsat" and proof.error


@pytest.mark.parametrize(
    ("source", "expected_error"),
    [
        ("2x + 1", "as in 2*x"),
        ("x + y = 10", "Eq(left, right)"),
        ("total = 1,200", "thousands separator"),
        ("a = 1\nsimplfy(x)", 'line 2: the function "simplfy" is not allowed. Did you mean "simplify"?'),
        ("9**9**9", "limit of 1,000,000 bits"),
        ("import os", "only sympy"),
        ("().__class__", "not allowed"),
        ("x.func", "not allowed"),
        ("def f(): pass", '"def" is not allowed'),
        ("(lambda: 1)()", "not allowed"),
        ("Symbol('x+1')", "plain names"),
        *[
            (text, "text is never evaluated")
            for text in ("sympify('1+1')", "Matrix([['1+1']])", "solve(['x-1'])")
        ],
        *[
            (text, "text is never evaluated")
            for text in ("x.subs(x, '1+1')", "x == '1+1'", "max(c for c in 'ab')")
        ],
    ],
)
def test_invalid_or_forbidden_program_error_gives_reason(source, expected_error):
    proof = solve_source(source)
    assert proof.status == "error" and expected_error in proof.error
