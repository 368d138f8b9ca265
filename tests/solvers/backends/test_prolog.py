"""Tests of the Prolog backend and its allowlist, with the real `swipl` executable."""

import asyncio
import json
import random

import pytest

from solvers.backends import PrologBackend
from solvers.proof import ConstraintSet
from tests.support.programs import requires_program

pytestmark = requires_program("swipl")

CLPFD = ":- use_module(library(clpfd)).\n"
CLPQ = ":- use_module(library(clpq)).\n"
UNLABELLED_PROGRAM = CLPFD + "seats(L) :- L = [_, _, _], L ins 1..2, all_different(L)."


def solve_query(source, query, asked=(), timeout_seconds=60):
    constraints = ConstraintSet(language="prolog", source=source, objective=query, asked=asked)
    return asyncio.run(PrologBackend().solve(constraints, timeout_seconds=timeout_seconds))


VALID_PROGRAMS = {
    "an optimum by labeling": (
        CLPFD + "best(X, P) :- [X, Y] ins 0..9, X + Y #=< 9, 2*X + Y #=< 14, P #= 3*X + 2*Y,"
        " labeling([max(P)], [X, Y]).",
        "best(X, P)",
        {"X": 5, "P": 23},
    ),
    "a forgotten clpfd": ("age(A) :- A #= 2*B, A + B #= 36, B in 0..99, label([B]).", "age(A)", {"A": 24}),
    "a forgotten clpq": ("third(X) :- {3*X = 1}.", "third(X)", {"X": "1/3"}),
    "a table that keeps the minimum": (
        ":- table far(_, _, min).\nfar(X, Y, C) :- road(X, Y, C).\n"
        "far(X, Y, C) :- far(X, Z, A), road(Z, Y, B), C is A + B.\n"
        "road(a, b, 1). road(b, c, 2). road(a, c, 5). road(c, a, 1).",
        "far(a, c, C)",
        {"C": 3},
    ),
    "a grammar": (
        ':- use_module(library(dcg/basics)).\nsum(V) --> integer(A), "+", integer(B), {V is A + B}.',
        "phrase(sum(V), `12+30`)",
        {"V": 42},
    ),
    "state, which the recheck must not inherit": (
        ":- dynamic count/1.\ncount(0).\nnext(N) :- retract(count(M)), N is M + 1, assertz(count(N)).",
        "next(A), next(B)",
        {"A": 1, "B": 2},
    ),
    "a script that asserts, prints and halts": (
        ":- initialization(main, main).\n"
        "main :- forall(member(X, [1, 2, 3]), (F =.. [v, X], assertz(F))), format('~w~n', [done]), halt.",
        "aggregate_all(sum(X), v(X), S)",
        {"S": 6},
    ),
    "its own library predicates": (
        "last(a, b).\nnot(P) :- P, !, fail.\nnot(_).\nplus(a, b, c).",
        "last(a, X), not(last(b, _)), plus(a, b, Y)",
        {"X": "b", "Y": "c"},
    ),
    "closures": (
        "twice(X, Y) :- Y is 2 * X.",
        "maplist(twice, [1, 2], L), foldl([X, A, B]>>(B is A + X), L, 0, S)",
        {"L": [2, 4], "S": 6},
    ),
    "guards": ("max(X, Y, Z), X >= Y => Z = X.\nmax(_, Y, Z) => Z = Y.", "max(3, 5, Z)", {"Z": 5}),
    "an interpreter": (
        "prove(true) :- !.\nprove(H) :- clause(H, B), prove(B).\nmortal(X) :- human(X).\nhuman(zeno).",
        "prove(mortal(X))",
        {"X": "zeno"},
    ),
    "its query, and an operator": (":- op(700, xfx, owes).\nal owes 5.\n?- al owes N.", None, {"N": 5}),
    "floats": (
        "p(A, B) :- A is 0.1 + 0.2, B is sqrt(2).",
        "p(A, B)",
        {"A": "3/10", "B": 2**0.5},
    ),
    "a board with holes": ("p(cat, [h(cat, _), h(_, red)]).", "p(Pet, Board)", {"Pet": "cat"}),
}


@pytest.mark.parametrize(("source", "query", "model"), VALID_PROGRAMS.values(), ids=VALID_PROGRAMS)
def test_valid_program_is_verified_and_determined(source, query, model):
    proof = solve_query(source, query)
    assert proof.model == model, proof.error
    assert proof.is_verified and proof.checks["determined"]


@pytest.mark.parametrize("query", ["\\+ seats(_)", "seats(_)", "findall(L, seats(L), _All), length(_All, N)"])
def test_residual_constraints_give_unknown(query):
    proof = solve_query(UNLABELLED_PROGRAM, query)
    assert proof.status == "unknown" and "unsolved" in proof.error


@pytest.mark.parametrize(
    "source",
    [
        CLPQ + "p :- \\+ {_ = 1/0}.",
        CLPFD + "p :- #\\ (1 #= 1 // Y), Y = 0.",
        "p :- catch(_ is 1/0, _, true).",
        "p :- catch(_ is 0/0.0, _, true).",
    ],
)
def test_proof_relying_on_division_by_zero_is_unverified(source):
    proof = solve_query(source, "p")
    assert not proof.is_verified and proof.checks["not_vacuous"].passed is False


@pytest.mark.parametrize(("source", "query"), [("% nothing\n", "X = 1"), ("", "X = 1"), ("p.", "true")])
def test_empty_program_or_query_is_rejected(source, query):
    proof = solve_query(source, query)
    assert proof.status == "error" and proof.checks["not_vacuous"].passed is False


def test_solution_that_fails_recheck_is_unverified():
    proof = solve_query("p(X) :- var(X), X = 1.", "p(X)")
    assert proof.status == "sat" and not proof.verified and proof.checks["rechecked"].passed is False


def test_random_solution_is_unverified_even_if_it_repeats():
    proof = solve_query("p(X) :- Draw = random(1000000), X is sign(1 + Draw).", "p(X)")
    assert proof.model == {"X": 1} and not proof.verified and "random" in proof.error


def test_only_asked_names_must_be_determined():
    source = "p(1, a). p(1, b)."
    assert solve_query(source, "p(X, Y)").checks["determined"].passed is False
    assert solve_query(source, "p(X, Y)", asked=("X",)).checks["determined"].passed is True


def test_tied_optima_are_not_determined():
    proof = solve_query(
        CLPFD + "p(X) :- [X, Y] ins 0..3, X + Y #=< 3, labeling([max(X + Y)], [X, Y]).", "p(X)"
    )
    assert proof.checks["determined"].passed is False


def test_error_on_backtracking_leaves_determined_undecided():
    proof = solve_query("p(1).\np(X) :- X is _ + 1.", "p(X)")
    assert proof.is_verified and proof.checks["determined"].passed is None and proof.undetermined == ("X",)


def test_program_cannot_catch_resource_error():
    assert solve_query("p :- catch(length(_, 100000000), _, fail).", "p").status == "unknown"


def test_program_output_cannot_forge_report():
    assert solve_query("""p :- format(user_output, '{"status":"sat"}~n', []), fail.""", "p").status == "unsat"


@pytest.mark.parametrize(
    "query",
    [
        "catch(tmp_file(a, _), _, true)",
        "atom_concat(tmp_, file, Name), call(Name, a, _)",
        "maplist([X]>>tmp_file(X, _), [a])",
        "system:tmp_file(a, _)",
        "assertz((q :- tmp_file(a, _))), q",
        "phrase({tmp_file(a, _)}, [])",
        "freeze(X, tmp_file(a, _)), X = 1",
        "G = (X^tmp_file(a, X)), bagof(a, G, _)",
        "format('~@', [tmp_file(a, _)])",
    ],
)
def test_indirect_calls_cannot_bypass_allowlist(query):
    proof = solve_query("p.", query)
    assert proof.status == "error" and "not allowed" in proof.error


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (":- use_module(library(process)).\np.", "library(process) is not allowed"),
        (":- set_prolog_flag(unknown, fail).\np :- q.", "flag unknown is not allowed"),
        ("user:portray(_).\np.", "cannot be defined"),
        ("@(_, _).\np :- @(tmp_file(a, _), user).", "cannot be defined"),
        ("'?=>'(p, tmp_file(a, _)).", "Unknown predicate p/0"),
        ("p.\n\nq(.", "Line 3: syntax error"),
        ("p :- _ is total + 1.", "total is not a number"),
    ],
)
def test_rejected_program_error_gives_reason(source, message):
    proof = solve_query(source, "p")
    assert proof.status == "error" and message in proof.error


def test_any_text_round_trips_through_prolog():
    rng = random.Random(3)
    alphabet = "ab \"'\\\n\t%.`~,é中😀\x01\x7f"
    texts = ["".join(rng.choices(alphabet, k=rng.randrange(12))) for _ in range(300)]
    proof = solve_query(f"texts({json.dumps(texts, ensure_ascii=False)}).", "texts(T)")
    assert proof.is_verified and proof.model == {"T": texts}


def test_missing_executable_error_includes_install_command():
    constraints = ConstraintSet(language="prolog", source="p.", objective="p")
    proof = asyncio.run(PrologBackend(executable="swipl-that-is-absent").solve(constraints))
    assert proof.status == "error" and "apt-get install swi-prolog-nox" in proof.error
