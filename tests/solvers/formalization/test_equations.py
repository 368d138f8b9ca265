"""Tests of the compiler from plain equations to each backend's language."""

import asyncio
import operator
import random
from fractions import Fraction

import pytest

from solvers.backends import load_backend
from solvers.errors import ProgramRejectedError
from solvers.formalization.equations import compile_equations
from tests.support.programs import requires_program

BACKENDS = [
    "z3",
    "sympy",
    pytest.param("minizinc", marks=requires_program("minizinc")),
    pytest.param("prolog", marks=requires_program("swipl")),
]
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def compile_and_solve(equations, find, backend="z3", **options):
    solver = load_backend(backend)
    constraints = compile_equations(equations, find, solver.language, **options)
    return asyncio.run(solver.solve(constraints, timeout_seconds=60))


@pytest.mark.parametrize("backend", BACKENDS)
def test_equations_compile_for_every_backend(backend):
    proof = compile_and_solve(["x + div = 10", "x / 0.5 - 2 * div = 2^3"], ["x", "div", "-x / 7"], backend)
    assert proof.is_verified, proof.error
    assert list(proof.values.values()) == [7, 3, -1]


@pytest.mark.parametrize("backend", BACKENDS)
def test_functions_are_exact_on_every_backend(backend):
    terms = {
        "ceil(pupils / 48)": 5,
        "ceiling(100 * 1.1)": 110,
        "floor(-pupils / 48)": -5,
        "ceil(7 / -2)": -3,
        "abs(48 - pupils)": 182,
        "2 * max(0, pupils - 300, min(1.5, 4))": 3,
    }
    proof = compile_and_solve(["pupils = 230"], list(terms), backend)
    assert proof.is_verified and proof.checks["determined"], proof
    assert list(proof.values.values()) == list(terms.values())


@pytest.mark.parametrize("backend", [BACKENDS[0], *BACKENDS[2:]])
def test_requested_comparison_evaluates_to_boolean(backend):
    proof = compile_and_solve(
        ["total = 3 * 15"], ["total <= 44.5", "total / 2 > 22"], backend, whole_numbers=True
    )
    assert proof.is_verified and proof.checks["determined"], proof
    assert list(proof.values.values()) == [False, True]


@pytest.mark.parametrize("names", [("n", "d"), ("nickels", "dimes")])
def test_unknown_after_number_is_a_factor(names):
    equations = [template.format(*names) for template in ("{} + {} = 40", "0.05 {} + 0.10 {} = 3.10")]
    assert list(compile_and_solve(equations, names).values.values()) == [18, 22]


def test_inequality_solution_is_not_evaluated_as_boolean():
    with pytest.raises(ProgramRejectedError, match="yes-or-no"):
        compile_equations(["2x + 3 > 9"], ["x > 2"], "smtlib")


def test_defined_name_after_number_is_rejected_as_unit():
    with pytest.raises(ProgramRejectedError, match='at "hours"'):
        compile_equations(["hours = 3", "pay = 3 hours * 20"], ["pay"], "smtlib")


@pytest.mark.parametrize(
    ("equation", "value"),
    [
        ("3n − 5 = 2(n + 1)", 7),
        ("n = $1,200 × 15%", 180),
        ("n == -2^2 + 007", 3),
        ("n = 0.1 + .2", "3/10"),
        ("n = sqrt(3^2 + 4^2)", 5),
        ("n = 12 * 4 = 50", 48),
        ("n = 10 - 4 - 3.", 3),
    ],
)
def test_informal_notation_is_parsed_exactly(equation, value):
    assert compile_and_solve([equation], ["n"]).values == {"n": value}


@pytest.mark.parametrize(
    ("equation", "expected_error"),
    [
        ("n = 5 apples", 'at "apples"'),
        ("n = 5 m", 'at "m"'),
        ("n = max(5,100)", "two ways"),
        ("n = ceil(5, 2)", 'at ","'),
        ("n = (5", "at its end"),
        ("n + 5", "not an equation"),
        ("m = 5", "what n is"),
        ('n = 1)) (include "x"', "Cannot read"),
        ("n = " + "(" * 5000, "too long"),
    ],
)
def test_invalid_equation_is_rejected_with_reason(equation, expected_error):
    with pytest.raises(ProgramRejectedError, match=expected_error):
        compile_equations([equation], ["n"], "smtlib")


def test_whole_numbers_are_enforced():
    assert compile_and_solve(["2 * n = 7"], ["n"], whole_numbers=True).status == "unsat"


def generate_random_term(rng, depth):
    """Return a random arithmetic expression, nested at most `depth` deep, and its exact value."""
    if depth == 0:
        number = f"{rng.randint(1, 99)}.{rng.randint(0, 9)}"
        return (f"-{number}", -Fraction(number)) if rng.random() < 0.2 else (number, Fraction(number))
    (left, left_value), (right, right_value) = (
        generate_random_term(rng, rng.randrange(depth)) for _ in range(2)
    )
    symbol = rng.choice(list(OPERATORS) if right_value else "+")
    return f"({left} {symbol} {right})", OPERATORS[symbol](left_value, right_value)


@pytest.mark.parametrize("backend", ["z3", "sympy", BACKENDS[-1]])
def test_random_arithmetic_evaluates_exactly(backend):
    rng = random.Random(5)
    terms = [generate_random_term(rng, 4) for _ in range(25)]
    proof = compile_and_solve([f"v{index} = {text}" for index, (text, _) in enumerate(terms)], [], backend)
    assert [Fraction(proof.model[name]) for name in sorted(proof.model, key=lambda name: int(name[1:]))] == [
        value for _, value in terms
    ]


def test_random_text_is_compiled_or_rejected():
    rng = random.Random(6)
    tokens = [
        "x",
        "y",
        "2",
        "0.5",
        "+",
        "-",
        "*",
        "/",
        "^",
        "(",
        ")",
        "=",
        "=",
        "<",
        "%",
        " ",
        ",",
        ".",
        "é",
        "²",
    ]
    compiled_count = 0
    for _ in range(3000):
        text = "x = " + "".join(rng.choices(tokens, k=rng.randint(1, 5)))
        try:
            source = compile_equations(
                [text], ["x"], rng.choice(["smtlib", "sympy", "prolog", "minizinc"])
            ).source
        except ProgramRejectedError:
            continue
        compiled_count += 1
        assert source.count("(") == source.count(")")
    assert compiled_count > 50
