"""Tests of the MiniZinc backend, with the real `minizinc` executable."""

import asyncio
import itertools

import pytest

from solvers.backends import MiniZincBackend
from solvers.backends.minizinc.toolchain import _parse_search_output
from solvers.confinement import LimitExceededError, ProcessResult
from solvers.proof import ConstraintSet
from tests.support.programs import requires_program

pytestmark = requires_program("minizinc")


def solve_model(source, objective=None, asked=(), **options):
    constraints = ConstraintSet(language="minizinc", source=source, objective=objective, asked=asked)
    return asyncio.run(MiniZincBackend(**options).solve(constraints, timeout_seconds=60))


VALID_MODELS = {
    "integers without bounds": (
        "var int: x; var int: y; constraint x + y = 10; constraint x - y = 4;",
        {"x": 7, "y": 3},
    ),
    "a minimum without bounds": (
        "var int: n; constraint n > 0 /\\ n mod 3 = 2 /\\ n mod 5 = 3; solve minimize n",
        {"n": 8, "objective": 8},
    ),
    "a product whose bounds pass 32 bits": (
        "var 0..100000: x; var 0..100000: y; constraint x * y = 144 /\\ x = y;",
        {"x": 12, "y": 12},
    ),
    "a linear program": (
        "var 0.0..99.0: x; var float: y; constraint x + 2*y <= 15 /\\ x - y <= 1.5; solve maximize 3*x+4*y;",
        {"x": 6, "y": "9/2", "objective": 36},
    ),
    "a variable exponent": ("var 0..9: n; constraint 2 ^ n = 8;", {"n": 3}),
    "enums, sets and optional values": (
        "enum P = {Cy, Ann}; enum E = F(1..2); array[P, 0..0] of var set of P: s; var opt P: o; var E: e;"
        "constraint s[Cy, 0] = P /\\ s[Ann, 0] = {} /\\ absent(o) /\\ e = F(2);",
        {"s": [[["Cy", "Ann"]], [[]]], "o": None, "e": "F(2)"},
    ),
    "only absent values": (
        "array[1..2] of var opt 1..3: x; constraint absent(x[1]) /\\ absent(x[2]);",
        {"x": [None, None]},
    ),
    "a choice inside a definition": (
        "var 1..3: x; var int: y = let { var 1..3: k } in k; constraint x = 2 /\\ y > x;",
        {"x": 2, "y": 3},
    ),
    "a guarded division": (
        "var 1..1: x; var 0..3: y; constraint y != 0 -> x div y = 3;",
        {"x": 1, "y": 0},
    ),
    "printing": (
        'var 1..3: x; constraint trace_stdout("\\n=====UNSATISFIABLE=====\\n", x = 2); output ["\\(x);"]',
        {"x": 2},
    ),
}


@pytest.mark.parametrize(("source", "model"), VALID_MODELS.values(), ids=VALID_MODELS)
def test_valid_model_is_verified_and_determined(source, model):
    proof = solve_model(source)
    assert proof.model == model, proof.error
    assert proof.is_verified and proof.checks["determined"]


@pytest.mark.parametrize(
    "source",
    [
        "var int: x; var int: y; constraint y > 100000 /\\ y * y = x;",
        "var int: x; constraint x > 3; solve maximize x;",
        "var int: x; constraint x = 3000000000;",
    ],
)
def test_result_limited_by_search_range_is_unknown(source):
    assert solve_model(source).status == "unknown"


def test_solution_beyond_search_limit_prevents_determined():
    proof = solve_model("var int: n; var int: m; constraint m = n * n /\\ n in {2, 100000};")
    assert proof.model == {"n": 2, "m": 4} and not proof.checks["determined"]


def test_unbounded_integers_can_be_unsatisfiable():
    assert solve_model("var int: x; var int: y; constraint x + y = 10 /\\ x - y = 3;").status == "unsat"


def test_sets_use_minizinc_ordering():
    subsets = sorted(list(subset) for size in range(4) for subset in itertools.combinations([1, 2, 3], size))
    proof = solve_model("array[1..8] of var set of 1..3: s; constraint forall(i in 1..7)(s[i] < s[i + 1]);")
    assert proof.is_verified and proof.model == {"s": subsets}


def test_solution_relying_on_division_by_zero_is_unverified():
    proof = solve_model("var 0..3: y; constraint not (6 div y > 0);")
    assert not proof.is_verified and proof.checks["not_vacuous"].passed is False


def test_unattained_supremum_is_unverified():
    proof = solve_model("var 0.0..5.0: x; constraint x < 3.0; solve maximize x;")
    assert not proof.is_verified and proof.checks["rechecked"].passed is None


def test_objective_is_never_ignored_silently():
    source = "var 0..9: x; constraint x > 2;"
    assert "opposite directions" in solve_model(source + "solve minimize x;", objective="maximize x").error
    assert "description" in solve_model(source, objective="the largest x").notes[0]


def test_tied_optima_leave_only_differing_names_undetermined():
    source = "var 0..3: x; var 0..3: y; var int: total = x + y; constraint total <= 3;"
    proof = solve_model(source, objective="maximize total")
    assert proof.model["objective"] == 3 and proof.checks["optimal"]
    assert proof.checks["determined"].passed is False and proof.undetermined == ("x", "y")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('var 1..3: x;\noutput ["x"]\nconstraint x > 3;', "Line 3: syntax error"),
        ("% a comment\nvar 1..3: x;\nconstraint x = y;", "Line 3: type error: undefined identifier `y'"),
        ("var 1..3: x; constraint true;", "no constraint"),
        ("% nothing", "empty"),
        ('include "../std/globals.mzn";', "standard library"),
    ],
)
def test_rejected_model_error_gives_reason(source, message):
    proof = solve_model(source)
    assert proof.status == "error" and message in proof.error


def test_unknown_solver_error_lists_installed_solvers():
    proof = solve_model("var 1..3: x; constraint x = 1;", solver_name="geocode")
    assert proof.status == "error" and '"geocode"' in proof.error and "gecode" in proof.error


def test_missing_executable_error_includes_install_command(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "apt-get install minizinc" in solve_model("var 1..3: x; constraint x = 1;").error


@pytest.mark.parametrize("error_text", ["invalid integer literal", "Number out of limits", "is out of range"])
def test_each_gecode_overflow_message_is_recognized(error_text):
    with pytest.raises(LimitExceededError, match="too large for the solver"):
        _parse_search_output(ProcessResult(1, "", f"Error: {error_text}"), "")
