"""Tests of `NeuroSymbolicAgent` with scripted replies: reply parsing, retries, policies and arguments."""

import asyncio
import json
import pickle

import pytest

from neuron_core.errors import UsageError
from neuron_core.models import ModelError
from solvers import (
    ConstraintExtractor,
    NeuroSymbolicAgent,
    NeuroSymbolicResult,
    VerificationFailure,
    Z3Backend,
)
from tests.support.scripted_model import ScriptedModel, make_error_reply, make_text_reply
from tests.support.solver_replies import (
    XY_PROBLEM,
    XY_PROGRAM,
    ScriptedGenerator,
    build_equations_reply,
    build_integer_reply,
    build_program_reply,
    solve_problem,
)

CORRECT_ANSWER, SWAPPED_ANSWER = "x = 7 and y = 3", "x = 3 and y = 7"
UNDERDETERMINED_PROGRAM = build_integer_reply("x y", "(= (+ x y) 10)")
UNSATISFIABLE_PROGRAM = build_integer_reply("x y", "(= (+ x y) 10)", "(= (+ x y) 4)")


def test_program_and_correct_wording_are_verified_in_two_calls():
    llm = ScriptedGenerator(XY_PROGRAM, CORRECT_ANSWER)
    result = solve_problem(llm)
    assert (result.verified, result.answer, result.values) == (True, CORRECT_ANSWER, {"x": 7, "y": 3})
    assert (result.attempts, result.error, result.backend, len(llm.prompts)) == (1, None, "z3", 2)
    assert {"rechecked", "determined", "grounded", "answer_matches"} <= set(result.proof.checks)
    assert NeuroSymbolicResult.model_validate_json(result.model_dump_json()) == result


@pytest.mark.parametrize(
    "reply",
    [
        f"Here it is {{as asked}}:\n```json\n{XY_PROGRAM}\n```\nDone.",
        f"<think>Perhaps {UNDERDETERMINED_PROGRAM}</think>{XY_PROGRAM}",
        XY_PROGRAM.replace("\\n", "\n"),
        XY_PROGRAM.replace("smtlib", "SMT-LIB2"),
        f"```smt2\n{json.loads(XY_PROGRAM)['source']}\n```",
        build_equations_reply("x + y = 10", "x - y = 4", answer="x,y"),
        build_program_reply("x + y = 10\nx - y = 4", language="equations"),
        "x + y = 10\nx − y = 4\nFind x and y.",
    ],
)
def test_program_is_parsed_in_any_form_and_wrapping(reply):
    assert solve_problem(ScriptedGenerator(reply, CORRECT_ANSWER), on_unverified="flag").values == {
        "x": 7,
        "y": 3,
    }


@pytest.mark.parametrize(
    ("first_reply", "expected_feedback"),
    [
        ("I would rather not.", "no valid JSON"),
        ("", "empty"),
        ('{"source": 5}', '"source" must be text'),
        (UNSATISFIABLE_PROGRAM, "(= (+ x y) 4)"),
        (build_integer_reply("x", "(= (+ x mystery) 10)"), "mystery"),
        (build_program_reply("x = 1", language="cobol"), "cobol"),
        (build_integer_reply("x y", "(= x 7)", "(= y 3)"), "only states"),
        (ModelError("It was cut short.", kind="truncated"), "cut short"),
    ],
)
def test_retry_prompt_includes_previous_error(first_reply, expected_feedback):
    llm = ScriptedGenerator(first_reply, XY_PROGRAM, CORRECT_ANSWER)
    result = solve_problem(llm)
    assert (result.verified, result.attempts) == (True, 2)
    assert expected_feedback in llm.prompts[1]


def test_exhausted_attempts_request_no_wording():
    llm = ScriptedGenerator(UNSATISFIABLE_PROGRAM)
    result = solve_problem(llm, max_proposals=2)
    assert (result.verified, result.attempts, result.proof.status, len(llm.prompts)) == (False, 2, "unsat", 2)
    assert "conflict" in result.error


def test_wrong_wording_is_retried_without_new_program():
    result = solve_problem(ScriptedGenerator(XY_PROGRAM, SWAPPED_ANSWER, CORRECT_ANSWER))
    assert (result.verified, result.answer, result.attempts) == (True, CORRECT_ANSWER, 2)


@pytest.mark.parametrize("wording", [SWAPPED_ANSWER, XY_PROGRAM, ModelError("Down.", kind="unavailable")])
def test_failed_wording_falls_back_to_formatted_values(wording):
    result = solve_problem(ScriptedGenerator(XY_PROGRAM, wording))
    assert (result.verified, result.answer) == (True, "x = 7, y = 3")


def test_flag_policy_returns_first_failure():
    llm = ScriptedGenerator(XY_PROGRAM, SWAPPED_ANSWER, CORRECT_ANSWER)
    result = solve_problem(llm, on_unverified="flag")
    assert (result.verified, result.answer, result.values, len(llm.prompts)) == (False, SWAPPED_ANSWER, {}, 2)
    assert result.error
    assert not result.proof.checks["answer_matches"]


@pytest.mark.parametrize(
    ("replies", "status"),
    [((XY_PROGRAM, SWAPPED_ANSWER), "sat"), ((UNSATISFIABLE_PROGRAM,), "unsat"), (("No.",), "error")],
)
def test_reject_policy_raises_immediately_with_proof(replies, status):
    llm = ScriptedGenerator(*replies)
    with pytest.raises(VerificationFailure) as raised:
        solve_problem(llm, on_unverified="reject")
    proof = pickle.loads(pickle.dumps(raised.value)).proof
    assert (proof.status, proof.is_verified, len(llm.prompts)) == (status, False, len(replies))


@pytest.mark.parametrize(
    ("problem", "is_accepted"),
    [
        ("Find x and y with x + y = 10.", False),
        ("Find a and b, called x and y, with a sum of 10.", False),
        ("Without any other facts, what are x and y if x + y = 10?", False),
        ("Find any integers x and y with x + y = 10.", True),
        ("Give one solution of x + y = 10.", True),
        ("Find a pair with x + y = 10.", True),
        ("x + y = 10. Any values will do.", True),
    ],
)
def test_undetermined_value_is_rejected_unless_any_solution_is_requested(problem, is_accepted):
    result = solve_problem(ScriptedGenerator(UNDERDETERMINED_PROGRAM), problem, max_proposals=1)
    assert (result.verified, bool(result.proof.checks["determined"])) == (is_accepted, is_accepted)


def test_only_asked_value_must_be_determined():
    reply = build_equations_reply("x + y = 10", answer="2 * x + 2 * y")
    assert solve_problem(ScriptedGenerator(reply), "x + y = 10. What is 2x + 2y?").values == {"answer": 20}


@pytest.mark.parametrize(
    ("name", "required_field", "has_examples"),
    [("qwen2.5:1.5b", "equations", True), ("llama-3.3-70b", "source", False), ("mystery", None, True)],
)
def test_requested_form_depends_on_model_size(name, required_field, has_examples):
    with ScriptedModel([XY_PROGRAM, CORRECT_ANSWER]) as server:
        assert solve_problem(server.create_model(name)).verified
    request = server.requests[0]
    assert (len(request["messages"]) > 2) == has_examples
    if required_field:
        assert required_field in request["response_format"]["json_schema"]["schema"]["required"]
    else:
        assert "response_format" not in request


def test_truncated_reply_is_not_solved():
    with ScriptedModel([make_text_reply(XY_PROGRAM, finish_reason="length")]) as server:
        result = solve_problem(server.create_model(), on_unverified="flag")
    assert not result.verified
    assert "truncated" in result.error


def test_outage_is_retried_and_authentication_error_is_raised():
    with ScriptedModel([make_error_reply(503), XY_PROGRAM, CORRECT_ANSWER]) as server:
        assert solve_problem(server.create_model()).attempts == 1
    with ScriptedModel([make_error_reply(401)]) as server, pytest.raises(ModelError):
        solve_problem(server.create_model())


def test_extractor_works_without_agent():
    constraints = asyncio.run(
        ConstraintExtractor(ScriptedGenerator(XY_PROGRAM)).extract(XY_PROBLEM, "smtlib")
    )
    assert constraints.source == json.loads(XY_PROGRAM)["source"]


@pytest.mark.parametrize(
    "options",
    [
        {"on_unverified": "ignore"},
        {"max_proposals": 0},
        {"agreement": 0},
        {"timeout_seconds": float("nan")},
        {"form": "prose"},
        {"verifier": Z3Backend},
        {"llm": "ollama:qwen"},
    ],
)
def test_usage_error_names_invalid_argument(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        NeuroSymbolicAgent(**{"llm": ScriptedGenerator(XY_PROGRAM), **options})


def test_empty_problem_is_rejected_before_model_call():
    with pytest.raises(UsageError, match="empty"):
        solve_problem(ScriptedGenerator(AssertionError()), "  ")
