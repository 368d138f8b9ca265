"""Soundness tests: programs on which an unchecked solver gives a wrong or an incomplete answer."""

import asyncio

import pytest

from solvers import ConstraintSet, SympyBackend, Z3Backend, verified_tool
from solvers.backends import load_backend
from solvers.errors import ProgramRejectedError
from solvers.formalization.equations import compile_equations
from tests.support.programs import requires_program


def make_case(language, source, *expected, query=None):
    marks = {"minizinc": [requires_program("minizinc")], "prolog": [requires_program("swipl")]}.get(
        language, []
    )
    constraints = ConstraintSet(language=language, source=source, objective=query)
    return pytest.param(constraints, *expected, marks=marks, id=source[-60:])


def make_prolog_case(source, *expected):
    return make_case("prolog", source, *expected, query="s(X)")


def solve_constraints(constraints):
    return asyncio.run(load_backend(constraints.language).solve(constraints, 60))


DECLARE_N = "(declare-const n Int)"
EXACT_CASES = [
    make_case("smtlib", DECLARE_N + "(assert (= n (to_int (/ 10.0 2.5))))", {"n": 4}),
    make_case("smtlib", DECLARE_N + "(assert (= n (mod (^ 2 10) 7)))", {"n": 2}),
    make_case(
        "smtlib",
        DECLARE_N + "(declare-const a (Array Int Int))(assert (= 5 n (select a 1)))(get-value (n))",
        {"n": 5},
    ),
    make_case("smtlib", DECLARE_N + '(assert (= n (str.indexof (str.substr "banana" 1 4) "n" 2)))', {"n": 3}),
    make_case(
        "smtlib",
        DECLARE_N + "(assert (= n (bv2nat (bvashr (concat #xF ((_ extract 3 0) #x10)) #x02))))",
        {"n": 252},
    ),
    make_case(
        "smtlib",
        DECLARE_N + "(declare-sort P 0)(declare-fun f (P) Int)(declare-const p P)(assert (= n (f p) 4))",
        {"n": 4},
    ),
    make_case(
        "smtlib",
        DECLARE_N
        + "(declare-datatype L ((nil) (cons (hd Int) (tl L))))(assert (= n (hd (tl (cons 1 (cons 2 nil))))))",
        {"n": 2},
    ),
    make_case(
        "smtlib",
        DECLARE_N + "(declare-datatypes () ((P a b)))(declare-fun f (P) Int)"
        "(assert (forall ((p P)) (= (f p) 3)))(assert (= n (f b)))",
        {"n": 3},
    ),
    make_case("sympy", "x = symbols('x', real=True)\nsolve(Eq(log(x**2 - 6), log(x)), x)", {"x": 3}),
    make_case("sympy", "solve(sqrt(x**2 - 6) - sqrt(x))", {"x": 3}),
    make_case("sympy", "x = symbols('x', real=True)\nsolve(Eq(cbrt(x), -2), x)", {"x": -8}),
    make_case("sympy", "solve(x**(2/3) - 4)", {"solutions": [{"x": -8}, {"x": 8}]}),
    make_case("sympy", "cbrt(-27) + (-32)**(1/5) + root(x, 3).subs(x, -1)", {"result": -6}),
    make_case("sympy", "limit((1 + 1/n)**n, n, oo)", {"result": "E"}),
    make_case("sympy", "limit(1/x, x, 0, '+')", {"result": "oo"}),
    make_case("sympy", "limit(x*log(x), x, 0, '+')", {"result": 0}),
    make_case("sympy", "summation(1/k**2, (k, 1, oo))", {"result": "pi**2/6"}),
    make_case("sympy", "summation(k, (k, 1, n))", {"result": "n**2/2 + n/2"}),
    make_case("sympy", "summation(k, (k, 1, 10**6)) + product(k, (k, 1, 4))", {"result": 500000500024}),
    make_case("sympy", "diff(x**3*y, x, 2)", {"result": "6*x*y"}),
    make_case("sympy", "series(sin(x), x, 0, 4).removeO()", {"result": "-x**3/6 + x"}),
    make_case("sympy", "integrate(x*y, (x, 0, y), (y, 0, 2)) + integrate(x, (x, -1, 1))", {"result": 2}),
    make_case("sympy", "a, b = solve(x**2 - 5*x - 14)\na + b", {"result": 5}),
    make_case("sympy", "r = solve(x**2 - 5*x - 14)\nmax(r) - min(r)", {"result": 9}),
    make_case("sympy", "f = x**3 - 3*x\nmax(f.subs(x, c) for c in solve(diff(f)))", {"result": 2}),
    make_case("sympy", "sorted([9, 2, 5])[1] + max(1, 3)", {"result": 8}),
    make_prolog_case("p(b). p(a).\ns(X) :- findall(P, p(P), X).", {"X": ["b", "a"]}),
    make_prolog_case("q(a, 4). q(b, 3). q(c, 4).\ns(X) :- setof(N-P, q(P, N), [_-X|_]).", {"X": "b"}),
    make_prolog_case("q(9). q(2). q(5).\ns(X) :- findall(N, q(N), L), msort(L, [_, X, _]).", {"X": 5}),
    make_prolog_case("q(a, 1). q(a, 2).\ns(X) :- bagof(N, P^q(P, N), L), sum_list(L, X).", {"X": 3}),
    make_prolog_case("s(X) :- assertz(n(2)), findall(N, n(N), L), sum_list(L, X).", {"X": 2}),
    make_prolog_case(
        "d(N) :- N mod 6 =:= 0.\ns(X) :- numlist(1, 20, L), include(d, L, M), sum_list(M, X).", {"X": 36}
    ),
    make_prolog_case("s(X) :- subtract([ann, bo, cy], [ann], X).", {"X": ["bo", "cy"]}),
    make_case("sympy", "[n for n in range(1, 21) if n % 12 == 0][0]", {"result": 12}),
    make_case("sympy", "min(n for n in range(1, 21) if n % 6 == 0)", {"result": 6}),
    make_prolog_case("s(X) :- X is ceiling(100 * 1.1).", {"X": 110}),
    make_prolog_case("s(X) :- (0.1 + 0.2 =< 0.3 -> X = yes ; X = no).", {"X": "yes"}),
    make_prolog_case(
        "s(X) :- sum_list([1.1, 2.2], S), X is floor(S * 10 / 3 * 3) + floor(sqrt(16)).", {"X": 37}
    ),
    make_prolog_case("s(price(2.5, -0.04)).", {"X": "price(2.5,-0.04)"}),
    make_prolog_case("m(A, B, A) :- A >= B, !.\nm(_, B, B).\ns(X) :- m(5, 3, X).", {"X": 5}),
    make_prolog_case(
        "s(X) :- aggregate_all(count, (member(A, [1, 2]), once(between(A, 5, _))), X).", {"X": 2}
    ),
    make_case("minizinc", "var int: n = ceil(100 * 1.125) + ceil(100 / 4); solve satisfy;", {"n": 138}),
    make_case("minizinc", "var 0..99: n; constraint 0.3 * n <= 10; solve maximize n;", {"n": 33}),
]
UNVERIFIED_CASES = [
    make_case("smtlib", DECLARE_N + "(assert (= n (div 10.0 2.5)))"),
    make_case(
        "smtlib",
        DECLARE_N + "(declare-const r Real)(assert (= r 7.5))(assert (= n (+ (to_int r) (mod r 2))))",
    ),
    make_case("smtlib", DECLARE_N + "(define-fun twice ((a Int)) Int (* 2 a))(assert (= n (twice 2.5)))"),
    make_case("smtlib", DECLARE_N + "(define-fun-rec f ((a Real)) Int (div a 2.5))(assert (= n (f 10.0)))"),
    make_case("smtlib", '(declare-const s String)(assert (str.in_re s (str.to_re "a")))'),
    make_case("sympy", "n, k = symbols('n k')\nlimit(3/n*summation(exp(3*k/n), (k, 1, n)), n, oo)"),
    make_case("sympy", "solve(sqrt(x)**2 + 4)"),
    make_prolog_case("s(X) :- X is floor(log(1000) / log(10))."),
    make_case("minizinc", "var int: n = ceil(100 * 1.1); solve satisfy;"),
    make_case("minizinc", "var 0..999: n; constraint n >= 100 * (1 + 10 / 100); solve minimize n;"),
]
DISCARDED_SOLUTION_CASES = [
    make_case("sympy", "first, second = solve(Eq(x**2, 5*x + 14), x)\nfirst"),
    make_case("sympy", "[s + 1 for s in solve(x**2 - 5*x + 6) if s > 0][0]"),
    make_case("sympy", "solve(x**2 - 4)[::-1][0]"),
    make_case("sympy", "sorted(solve(x**2 - 4))[0]"),
    make_case("sympy", "Max(*solve(x**2 - 4))"),
    make_case("sympy", "a, b = solve(x**2 - 4)\n3 * min(a, b)"),
    make_case("sympy", "max(s[x] for s in solve([x*y - 6, x + y - 5], dict=True))"),
    make_case("sympy", "([*solve(x**2 - 4)] + [])[0]"),
    make_prolog_case("p(a). p(b). p(c).\ns(X) :- findall(P, p(P), [_, X, _])."),
    make_prolog_case("p(a). p(b).\ns(X) :- setof(P, p(P), L), last(L, X)."),
    make_prolog_case("p(1). p(2).\ns(X) :- aggregate_all(set(P), p(P), [X|_])."),
    *(
        make_prolog_case(f"q(a, 4). q(b, 3). q(c, 3).\ns(X) :- {tie}.")
        for tie in (
            "aggregate_all(min(N, P), q(P, N), min(_, X))",
            "findall(N-P, q(P, N), L), keysort(L, [_-X|_])",
            "findall(N-P, q(P, N), L), sort(L, [_-X|_])",
            "findall(N-P, q(P, N), L), min_member(_-X, L)",
        )
    ),
    make_prolog_case("s(X) :- (between(1, 20, N), N mod 6 =:= 0 -> X = N ; X = none)."),
    make_prolog_case("s(X) :- between(1, inf, X), X mod 6 =:= 0, !."),
    make_prolog_case("s(X) :- memberchk(X-red, [a-red, b-red])."),
    make_prolog_case("p(1). p(2).\ns(X) :- once(p(X))."),
    make_prolog_case("d(N) :- N mod 6 =:= 0.\ns(X) :- numlist(1, 20, L), include(d, L, [X|_])."),
    make_prolog_case("away(ann).\ns(X) :- exclude(away, [ann, bo, cy], [X|_])."),
    make_prolog_case("s(X) :- intersection([2, 4, 6, 12], [3, 6, 12], L), last(L, X)."),
    make_prolog_case("s(X) :- subtract([ann, bo, cy], [ann], [X|_])."),
    make_case("sympy", "[n for n in range(1, 21) if n % 6 == 0][0]"),
    make_case("sympy", "list(n for n in range(1, 21) if n % 6 == 0)[-1]"),
]


@pytest.mark.parametrize(("constraints", "values"), EXACT_CASES)
def test_exact_answer_is_verified_and_determined(constraints, values):
    proof = solve_constraints(constraints)
    assert proof.is_verified and proof.checks["determined"], proof
    assert values.items() <= proof.model.items()


@pytest.mark.parametrize("constraints", UNVERIFIED_CASES)
def test_wrong_or_uncheckable_result_is_not_verified(constraints):
    proof = solve_constraints(constraints)
    assert not proof.is_verified and proof.status != "unsat" and proof.error


@pytest.mark.parametrize("constraints", DISCARDED_SOLUTION_CASES)
def test_discarded_solution_fails_determined(constraints):
    assert solve_constraints(constraints).checks["determined"].passed is False


@pytest.mark.parametrize(
    "constraints",
    [
        make_case("smtlib", DECLARE_N + "(declare-const m Int)(assert (= (+ (* 4 n) (* 6 m)) 23))"),
        make_case("smtlib", "(declare-const r Real)(assert (= (* r r) (- 1)))"),
        make_case("sympy", "solve([x + y - 1, x + y - 2])"),
        make_case("minizinc", "var 0..9: a; var 0..9: b; constraint 4*a + 6*b = 23;"),
        make_prolog_case("s(X) :- between(1, 5, X), X > 7."),
    ],
)
def test_contradiction_is_confirmed_by_second_search(constraints):
    proof = solve_constraints(constraints)
    assert proof.status == "unsat" and proof.checks["refuted"] and not proof.is_verified


@pytest.mark.parametrize("equation", ["2/3(x - 6) = 4", "1/2x = 4", "2^2x = 16", "x = 2^3^2", "x = 80 - 20%"])
def test_ambiguous_equation_is_rejected(equation):
    with pytest.raises(ProgramRejectedError, match="two ways"):
        compile_equations([equation], ["x"], "smtlib")


@pytest.mark.parametrize(
    ("backend", "check_template"),
    [
        (SympyBackend(), "isprime({})"),
        (SympyBackend(), "ok = [isprime({}), True]"),
        (SympyBackend(), "prime = isprime({0})\nsmall = {0} < 10"),
        (SympyBackend(), "negative = {0} < 0\nok = And(Not(negative), isprime({0}))"),
        (Z3Backend(), "(define-fun ok () Bool (= {} 7))"),
    ],
)
def test_tool_output_is_withheld_when_check_is_false(backend, check_template):
    @verified_tool(
        backend,
        lambda _, output: ConstraintSet(language=backend.language, source=check_template.format(output)),
    )
    def echo(n: int) -> int:
        return n

    assert [asyncio.run(echo.run(n=n)).output for n in (7, 9)] == [7, None]
