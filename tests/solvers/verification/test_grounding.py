"""Tests the `grounded` check on every backend: hardcoded answers fail, and derived answers pass."""

import pytest

from solvers.backends import load_backend
from tests.support.programs import requires_program
from tests.support.solver_replies import (
    XY_PROBLEM,
    ScriptedGenerator,
    build_equations_reply,
    build_integer_reply,
    build_program_reply,
    solve_problem,
)

PAGES = "Mia reads 48 pages a day for 15 days. How many pages does she read?"
SEATS = "Ann, Bo and Cy stand in a line. Ann is behind Bo, and Cy is in front of Bo. Where is each?"
CLPFD_IMPORT = ":- use_module(library(clpfd)).\n"
DOOR = "(declare-datatypes ((Colour 0)) (((red) (green) (blue))))(declare-const door Colour)"


def build_equations_case(problem, *equations, answer="n"):
    return "z3", problem, build_equations_reply(*equations, answer=answer)


def build_sympy_case(problem, source):
    return "sympy", problem, build_program_reply(source, "sympy")


def build_minizinc_case(problem, source):
    return pytest.param(
        "minizinc", problem, build_program_reply(source, "minizinc"), marks=requires_program("minizinc")
    )


def build_prolog_case(problem, source, query):
    return pytest.param(
        "prolog", problem, build_program_reply(source, "prolog", query), marks=requires_program("swipl")
    )


HARDCODED_CASES = [
    build_equations_case(PAGES, "n = 720"),
    build_equations_case(PAGES, "n = 700 + 20"),
    build_equations_case(PAGES, "guess = 720", "n = guess"),
    build_equations_case(PAGES, "pages = 48", "days = 15", answer="720"),
    build_equations_case(PAGES, "pages = 48", "days = 15", "n = pages * days * 0 + 720"),
    build_equations_case("Tom has 12 apples and eats 5.", "had = 12", "n = 0 * had + 7"),
    build_equations_case(PAGES, "total = 48 * 15", "n = 100", answer="total,n"),
    build_prolog_case("Birds fly, and Tweety is a bird. Does it fly?", "flies(tweety).", "flies(tweety)"),
    build_equations_case(PAGES, "n = 48"),
    build_equations_case(PAGES, "n = 48 * 1"),
    build_equations_case(PAGES, "pages = 48", "days = 15", "n = pages + 0"),
    build_equations_case(PAGES, "n >= 720", "n <= 720"),
    build_equations_case(PAGES, "total = 48 * 15", "n = 10 * 100"),
    build_equations_case("How many hours are in a day?", "n = 24"),
    build_equations_case("What is 3 weeks in days?", "n = 21"),
    ("z3", XY_PROBLEM, build_integer_reply("x y", "(and (= x 7) (= 3 y))")),
    ("z3", XY_PROBLEM, build_integer_reply("x y", "(= (+ x y) 10)", "(= x 7)")),
    ("z3", XY_PROBLEM, build_integer_reply("x y", "(= (+ x y) 10)", "(> x 6)", "(< x 8)")),
    ("z3", PAGES, build_integer_reply("pages days", "(= pages 48)", "(= days 15)")),
    (
        "z3",
        PAGES,
        build_integer_reply("pages total answer", "(= pages 48)", "(= total (* pages 15))", "(= answer 15)"),
    ),
    ("z3", PAGES, build_integer_reply("n", "(! (= n 720) :named guess) ; 48 * 15\n")),
    ("z3", "It was 5 degrees and fell by 10. What is it now?", build_integer_reply("t", "(= t (- 5))")),
    (
        "z3",
        SEATS,
        build_integer_reply("ann bo cy", "(distinct ann bo cy)", "(= ann 3)", "(= bo 2)", "(= cy 1)"),
    ),
    (
        "z3",
        "The door is neither red nor blue. What is it?",
        build_program_reply(DOOR + "(assert (= door green))"),
    ),
    (
        "z3",
        "If it rains it is wet. It rains. Is it wet?",
        build_program_reply("(declare-const wet Bool)(assert wet)"),
    ),
    build_sympy_case(PAGES, "720"),
    build_sympy_case(PAGES, "pages = 48\nanswer = pages\nprint(answer)"),
    build_sympy_case(PAGES, "solve(Eq(Symbol('n'), 48), Symbol('n'))"),
    build_sympy_case(PAGES, "solve(n - 48, n)"),
    build_minizinc_case(PAGES, "var 0..1000: n; constraint n = 720; solve satisfy;"),
    build_minizinc_case(PAGES, "var 0..720: n; solve maximize n;"),
    build_minizinc_case(
        "Order 3 cards so that the first is the highest.",
        "array[1..3] of var 1..3: p; constraint p = [3, 1, 2];",
    ),
    build_prolog_case(PAGES, "answer(720).", "answer(N)"),
    build_prolog_case(PAGES, "answer(N) :- N is 48.", "answer(Pages)"),
    build_prolog_case(SEATS, "first(cy).", "first(Who)"),
]

DERIVED_CASES = [
    build_equations_case(PAGES, "n = 48 * 15"),
    build_equations_case("Add the whole numbers up to 100.", "n = 100 * 101 / 2"),
    build_equations_case("In how many ways can six books be arranged?", "n = 6 * 5 * 4 * 3 * 2"),
    build_equations_case("Twice a number is 4.", "2 * n = 4"),
    build_equations_case("A number plus 5 is 0.", "n + 5 = 0"),
    build_equations_case("x is 5, and y is 3 more. Find both.", "x = 5", "y = x + 3", answer="x,y"),
    build_equations_case("Two hundred and forty-five hens lay three dozen eggs each.", "n = 245 * 36"),
    build_equations_case("A coat of $1,250.50 is 20% off, plus 8 percent tax.", "n = 1250.50 * 0.8 * 1.08"),
    build_equations_case("She cycles 18 km in 1½ hours. How many metres a minute?", "n = 18000 / 90"),
    build_equations_case("Three quarters of 2.4 million people vote.", "n = 0.75 * 2400000"),
    build_equations_case("He saves $15 a week. How much in a year?", "weeks = 52", "n = 15 * weeks"),
    build_equations_case("Find the mean of 14, 19 and 30.", "n = (14 + 19 + 30) / 3"),
    build_equations_case("Convert 35 °C to Fahrenheit.", "n = 35 * 9 / 5 + 32"),
    build_equations_case("She works from 9:30 am to 5 pm. How long?", "n = 17 - 9.5"),
    build_equations_case(
        "Nickels and dimes make $2.75; there are 35 coins.", "n + d = 35", "5 * n + 10 * d = 275"
    ),
    build_equations_case(
        "A farm has hens and cows: 35 heads and 94 legs.", "n + cows = 35", "2 * n + 4 * cows = 94"
    ),
    build_equations_case("How many minutes are in a week?", "n = 7 * 24 * 60"),
    build_equations_case("What is −4 times 17?", "x = -4", "n = x * 17"),
    ("z3", XY_PROBLEM, build_integer_reply("x y", "(<= 0 x 5000)", "(= (+ x y) 10)", "(= (- x y) 4)")),
    (
        "z3",
        SEATS,
        build_integer_reply("ann bo cy", "(distinct ann bo cy)", "(<= 1 cy)", "(< cy bo ann)", "(<= ann 3)"),
    ),
    (
        "z3",
        "Find the smallest integer above 41.",
        build_program_reply("(declare-const n Int)(assert (> n 41))(minimize n)"),
    ),
    (
        "z3",
        "The door is neither red nor blue.",
        build_program_reply(DOOR + "(assert (distinct door red blue))"),
    ),
    (
        "z3",
        "If it rains it is wet. It rains. Is it wet?",
        build_program_reply(
            "(declare-const rain Bool)(declare-const wet Bool)(assert rain)(assert (=> rain wet))"
        ),
    ),
    build_sympy_case(PAGES, "48 * 15"),
    build_sympy_case("What is the square root of 144?", "sqrt(144)"),
    build_sympy_case("What is 2 factorial?", "factorial(2)"),
    build_sympy_case("Solve x² - 5x + 6 = 0.", "x = symbols('x')\nsolve(Eq(x**2 - 5*x + 6, 0), x)"),
    build_sympy_case(
        XY_PROBLEM, "x, y = symbols('x y')\neq1 = Eq(x + y, 10)\nsolve([eq1, Eq(x - y, 4)], [x, y])"
    ),
    build_minizinc_case(
        XY_PROBLEM, "var 0..20: x; var 0..20: y; constraint x + y = 10 /\\ x - y = 4; solve satisfy; % not 99"
    ),
    build_minizinc_case(PAGES, "int: pages = 48; var 0..9999: n; constraint n = pages * 15; solve satisfy;"),
    build_prolog_case(
        XY_PROBLEM,
        CLPFD_IMPORT + "pair(X, Y) :- [X, Y] ins 0..20, X + Y #= 10, X - Y #= 4, label([X, Y]).",
        "pair(X, Y)",
    ),
    build_prolog_case(
        "What is 5 factorial?", "f(0, 1).\nf(N, F) :- N > 0, M is N - 1, f(M, G), F is N * G.", "f(5, F)"
    ),
    build_prolog_case(
        "Socrates is a man. Men are mortal. Who is?", "man(socrates).\nmortal(X) :- man(X).", "mortal(X)"
    ),
    build_prolog_case("Tom is Bob's parent. Who is Tom's child?", "parent(tom, bob).", "parent(tom, X)"),
]


@pytest.mark.parametrize(("backend", "problem", "reply"), HARDCODED_CASES)
def test_hardcoded_answer_is_not_grounded(backend, problem, reply):
    result = solve_problem(ScriptedGenerator(reply), problem, load_backend(backend), max_proposals=1)
    assert (result.verified, result.proof.checks["grounded"].passed) == (False, False)


@pytest.mark.parametrize(("backend", "problem", "reply"), DERIVED_CASES)
def test_derived_answer_is_grounded(backend, problem, reply):
    result = solve_problem(ScriptedGenerator(reply), problem, load_backend(backend), max_proposals=1)
    assert (result.error, result.proof.checks["grounded"].passed) == (None, True)
