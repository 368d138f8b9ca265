"""`synapse solve` on word problems and solver programs: its output, exit status and usage errors."""

import json

import pytest
from click.testing import CliRunner

from neuron_core.errors import UsageError
from synapse_workers.cli import synapse
from tests.support.programs import requires_program
from tests.support.scripted_model import ScriptedModel, make_error_reply
from tests.support.solver_replies import XY_PROBLEM, XY_PROGRAM


@pytest.fixture
def invoke_solve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, **options: CliRunner().invoke(synapse, ["solve", *arguments], **options)


def test_problem_is_solved_by_two_agreeing_derivations(embedded):
    # Reply by the content of the request, because the two calls can arrive in either order.
    with ScriptedModel(
        lambda request: "x = 7 and y = 3" if "step by step" in str(request) else XY_PROGRAM
    ) as server:
        command_result = embedded.run_command("solve", XY_PROBLEM, "--json", **server.env)
    result = json.loads(command_result.stdout)
    assert (command_result.returncode, result["verified"], result["values"]) == (0, True, {"x": 7, "y": 3})
    assert {"answer", "backend", "attempts", "error", "constraints"} <= set(result)
    assert result["proof"]["checks"]["agreed"]["passed"]


def test_output_shows_answer_constraints_and_checks(invoke_solve):
    with ScriptedModel([XY_PROGRAM]) as server:
        command_result = invoke_solve("-", input=XY_PROBLEM, env=server.env)
    assert command_result.stdout.startswith("verified: x = 7, y = 3\n")
    for expected_text in (
        "(assert (= (+ x y) 10))",
        "passed  rechecked",
        "passed  grounded",
        "passed  agreed",
    ):
        assert expected_text in command_result.stdout


@pytest.mark.parametrize(("policy", "is_shown"), [("flag", True), ("reject", False)])
def test_unverified_answer_exits_1_and_is_escaped(invoke_solve, policy, is_shown):
    with ScriptedModel([XY_PROGRAM, "x = 3, y = 7 \x1b[2J"]) as server:
        command_result = invoke_solve(
            XY_PROBLEM, "--agreement", "1", "--on-unverified", policy, env=server.env, color=True
        )
    assert (command_result.exit_code, "Unverified answer" in command_result.stdout) == (1, is_shown)
    assert "\x1b[2J" not in command_result.output


def test_model_error_is_reported_as_json(invoke_solve):
    with ScriptedModel([make_error_reply(401, "bad key")]) as server:
        command_result = invoke_solve(XY_PROBLEM, "--json", env=server.env)
    assert command_result.exit_code == 1
    assert "bad key" in json.loads(command_result.stdout)["error"]


@pytest.mark.parametrize(
    ("name", "source", "extra_arguments", "values"),
    [
        ("a.SMT2", "(declare-const n Real)\r\n(assert (= (* 2 n) 15))", [], {"n": "15/2"}),
        ("a.py", "solve(2*n - 14, n)", [], {"n": 7}),
        ("a.txt", "6 * 7", ["--backend", "sympy"], {"result": 42}),
        pytest.param(
            "a.mzn", "var 1..9: n; constraint 2*n = 14;", [], {"n": 7}, marks=requires_program("minizinc")
        ),
        pytest.param(
            "a.pl", "p(ada, ben).", ["--query", "p(X, ben)"], {"X": "ada"}, marks=requires_program("swipl")
        ),
    ],
)
def test_program_file_requires_no_model(invoke_solve, tmp_path, name, source, extra_arguments, values):
    (tmp_path / name).write_bytes(source.encode("utf-16"))
    command_result = invoke_solve("--file", name, "--json", *extra_arguments)
    assert (command_result.exit_code, json.loads(command_result.stdout)["values"]) == (0, values)


def test_unsatisfiable_program_exits_1_and_names_conflict(invoke_solve, tmp_path):
    (tmp_path / "a.smt2").write_text("(declare-const n Int)(assert (> n 5))(assert (< n 3))")
    command_result = invoke_solve("--file", "a.smt2")
    assert command_result.exit_code == 1
    assert "(< n 3)" in command_result.stdout.splitlines()[0]


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ([], "either a problem"),
        ([XY_PROBLEM, "--file", "a.pl"], "either a problem"),
        ([XY_PROBLEM], "SYNAPSE_MODEL"),
        (["a.pl"], "--file a.pl"),
        (["--file", "missing.smt2"], "missing.smt2"),
        (["--file", "a.pl"], "--query"),
        (["--file", "a.txt"], "--backend"),
        ([XY_PROBLEM, "--query", "p"], "Prolog file"),
        ([XY_PROBLEM, "--backend", "simpy"], "sympy"),
        ([XY_PROBLEM, "--timeout", "soon"], "--timeout"),
    ],
)
def test_usage_error_explains_fix(invoke_solve, tmp_path, arguments, expected_text):
    for name in ("a.pl", "a.txt"):
        (tmp_path / name).write_text("p.")
    error = invoke_solve(*arguments).exception
    assert isinstance(error, UsageError)
    assert expected_text in str(error)
