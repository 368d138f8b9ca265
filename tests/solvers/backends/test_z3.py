"""Tests of the Z3 backend: dialect, optimization, checks and error messages."""

import asyncio

import pytest
import z3

from solvers.backends import Z3Backend
from solvers.backends.z3.problem import Z3Problem
from solvers.backends.z3.recheck import recheck_model
from solvers.backends.z3.script import build_query
from solvers.proof import ConstraintSet

DECLARE_INTS = "(declare-const x Int) (declare-const y Int)\n"
DECLARE_REALS = DECLARE_INTS.replace("Int", "Real")


def solve_script(source, **fields):
    return asyncio.run(Z3Backend().solve(ConstraintSet(language="smtlib", source=source, **fields), 60))


@pytest.mark.parametrize(
    ("source", "values"),
    [
        (DECLARE_REALS + "(assert (= x 1/4)) (assert (= y (max 1 -3/2 2)))", {"x": "1/4", "y": 2}),
        (
            DECLARE_INTS
            + "(assert ((_ divisible 7) x)) (assert (< 0 x 15)) (assert (!= x 7)) (assert (= y 1))",
            {"x": 14, "y": 1},
        ),
        ("(define-fun rate () Real 3) (declare-const r Real) (assert (= r (sqrt (* rate 3))))", {"r": 3}),
        ("(define-sort bv () Int) (declare-const v bv) (assert (= v 2))", {"v": 2}),
        ("(define-fun total () Int (* 8 125)) (check-sat) (get-value (total))", {"total": 1000}),
        ('(declare-const größe String) (assert (= (str.++ größe "!") "é;)!"))', {"größe": "é;)"}),
        ("(declare-const r Real) (assert (< r 0)) (assert (= (* r r) 2))", {"r": "-sqrt(2)"}),
        (
            "(declare-datatypes () ((P ann))) (declare-fun age (P) Int) (assert (= (age ann) 3))",
            {"age(ann)": 3},
        ),
        (
            "(declare-const n Int) (assert (> n 9)) (reset-assertions) (check-sat-assuming ((= n 2)))",
            {"n": 2},
        ),
        (DECLARE_INTS + "(assert (= x 3)) (assert (= y (ite (= x 3) 0 (div 6 (- x 3)))))", {"x": 3, "y": 0}),
        (
            DECLARE_INTS + "(assert (= y 0)) (assert (= x 1)) (assert (=> (> y 0) (= (mod x y) 0)))",
            {"x": 1, "y": 0},
        ),
        (DECLARE_INTS + "(assert (<= 0 y 3)) (assert (= x 12)) (assert (= (div x y) 4))", {"x": 12, "y": 3}),
        (
            "(define-fun-rec g ((a Int) (b Int)) Int (ite (= b 0) a (g b (mod a b))))"
            "(declare-const n Int) (assert (= n (g 12 18)))",
            {"n": 6},
        ),
        ("(declare-const n Int) (assert (let ((div0 5)) (= n div0)))", {"n": 5}),
        ("(declare-const n Int) (define-fun ok () Bool (= n 5)) (assert ok)", {"n": 5}),
    ],
)
def test_valid_script_is_verified_and_determined(source, values):
    proof = solve_script(source)
    assert proof.is_verified, proof.error
    assert proof.values == values
    assert proof.checks["determined"]


@pytest.mark.parametrize(
    ("source", "objective", "values"),
    [
        (DECLARE_INTS + "(assert (= (+ x y) 10)) (maximize (* x y))", None, {"x": 5, "y": 5}),
        (
            DECLARE_INTS + "(assert (<= 0 x 5)) (assert (<= (+ x y) 7)) (maximize x) (maximize y)",
            None,
            {"x": 5, "y": 2},
        ),
        ("(declare-const n Int) (assert-soft (= n 4) :weight 2) (assert-soft (= n 1))", None, {"n": 4}),
        ("(declare-const b (_ BitVec 8)) (assert (bvult b #x0A)) (maximize b)", None, {"b": 9}),
        ("(declare-const n Int) (assert (< 2 n 9)) (check-sat)", "(minimize n)", {"n": 3}),
        ("(declare-const n Int) (assert (< 2 n 9))", "maximise n", {"n": 8}),
    ],
)
def test_optimum_is_found_and_proved(source, objective, values):
    proof = solve_script(source, objective=objective)
    assert proof.is_verified and proof.checks["optimal"]
    assert proof.values == values


def test_objective_contradicting_source_is_rejected():
    source = "(declare-const n Int) (assert (< 2 n 9)) (minimize n)"
    assert "opposite directions" in solve_script(source, objective="maximize n").error
    assert solve_script(source, objective="minimize n").values == {"n": 3}


def test_unattained_bound_is_not_an_optimum():
    proof = solve_script("(declare-const r Real) (assert (< r 1)) (maximize r)")
    assert (proof.status, proof.model) == ("unknown", {})
    assert "never reached" in proof.error


def test_non_unique_value_is_sat_but_not_determined():
    source = DECLARE_INTS + "(declare-const z Int) (assert (= (+ x y) 10)) (assert (= z (* 2 (+ x y))))"
    proof = solve_script(source)
    assert proof.is_verified
    assert (proof.checks["determined"].passed, proof.undetermined) == (False, ("x", "y"))
    narrowed = solve_script(source, asked=("z",))
    assert narrowed.checks["determined"] and narrowed.values == {"z": 20}


def test_answer_may_omit_givens_and_intermediate_values():
    source = "(declare-const pay Int) (assert (= x 16)) (assert (= y (- x 7))) (assert (= pay (* 2 y)))"
    constraints, proof = (
        ConstraintSet(language="smtlib", source=DECLARE_INTS + source),
        solve_script(DECLARE_INTS + source),
    )
    assert proof.values == {"x": 16, "y": 9, "pay": 18}
    for answer, is_verified in {
        "She gets $18.": True,
        "She gets $9.": False,
        "y = 16, pay = 18": False,
    }.items():
        assert asyncio.run(Z3Backend().verify(constraints, answer, proof)).is_verified == is_verified


def test_unsat_core_excludes_irrelevant_assertions():
    proof = solve_script(DECLARE_INTS + "(assert (> x 5)) (assert (> y 0)) (assert (< x 3))")
    assert proof.unsat_core == ("(assert (> x 5))", "(assert (< x 3))")


def test_quantifier_stays_sat_but_unverified():
    proof = solve_script(
        "(declare-const n Int) (assert (= n 2)) (assert (forall ((k Int)) (>= (* k k) (- n 2))))"
    )
    assert (proof.status, proof.verified, proof.checks["rechecked"].passed) == ("sat", False, None)


@pytest.mark.parametrize(
    "assertion", ["(= (* 2 x) 14)", "(= ((_ int2bv 8) x) #x07)", "(= (div 7 (- x 3)) 1)"]
)
def test_recheck_rejects_model_that_violates_assertion(assertion):
    problem = Z3Problem(build_query(f"(declare-const x Int) (assert {assertion})"))
    solver = z3.Solver(ctx=problem.context)
    solver.add(problem.terms["x"] == 3)
    solver.check()
    assert recheck_model(problem, solver.model())["passed"] is False


@pytest.mark.parametrize(
    "source",
    [
        "(assert true)",
        DECLARE_INTS + "(assert (= x x))",
        "(declare-const b (_ BitVec 8)) (assert (= (bvudiv #x01 b) #xff))",
        "(declare-const r Real) (assert (= r (^ (- 4.0) 0.5)))",
        "(declare-const f Float32) (assert (= f (fp.div RNE ((_ to_fp 8 24) RNE 1.0) (_ +zero 8 24))))",
        "(declare-const b (_ BitVec 8)) (assert (= b (bvudiv_i #x04 #x00)))",
        "(declare-const n Int) (assert (= n 3 (div0 7 0)))",
        "(define-fun-rec f ((n Int)) Int (div 1 n)) (declare-const n Int) (assert (= n (f 0)))",
        DECLARE_INTS + "(assert (= y 0)) (check-sat) (get-value ((div 1 y)))",
    ],
)
def test_vacuous_script_is_not_verified(source):
    proof = solve_script(source)
    assert not proof.is_verified and proof.error


def test_statement_without_variables_is_not_vacuous():
    assert solve_script("(assert (= (+ 1 2) 3))").is_verified
    assert solve_script("(assert (= (+ 1 2) 4))").status == "unsat"


@pytest.mark.parametrize(
    ("commands", "expected_error"),
    [
        ("(assert (= x (+ 3y 1)))", 'line 2: "3y" is neither a number nor a name'),
        ("(assert (x = 3))", "operator first"),
        ("\n(assert (= z 3))", "line 3: unknown constant z. Declare it"),
        ("(asert (= x 3))", 'Did you mean "assert"?'),
        ("(assert (> x 1)) (check-sat) (assert (= x 2))", "after the last (check-sat)"),
        ("(assert (> x 1)) (exit) (check-sat)", "after (exit)"),
        ("(assert (> x 1)) (pop)", "no matching push"),
        ("(set-option :opt.priority box) (maximize x)", "not allowed"),
        ("(set-option :trace-file-name out) (assert (> x 1))", "not allowed"),
        ("(declare-const s (FiniteSet Int)) (assert (= x (set.size s)))", "finite sets"),
        ('(set-info :smt-lib-version 2.5) (assert (= x (str.len "\\x41")))', "string escapes"),
        ('(assert (and (include "other.smt2")))', "not allowed"),
    ],
)
def test_invalid_script_error_says_what_to_change(commands, expected_error):
    proof = solve_script(DECLARE_INTS + commands)
    assert proof.status == "error" and expected_error in proof.error


def test_ignored_commands_are_listed_in_notes():
    proof = solve_script(
        DECLARE_INTS + "(set-option :timeout 5) (check-sat) (assert (= x y 1)) (check-sat)",
        objective="Find it",
    )
    assert proof.is_verified
    assert len(proof.notes) == 3 and ":timeout" in proof.notes[0]
