"""Tests the `agreed` check: voting between formal and reasoned derivations of one problem."""

import asyncio

import pytest

from neuron_core.models import Model, ModelReply
from solvers import Z3Backend
from solvers.request import solve_request
from tests.support.scripted_model import ScriptedModel
from tests.support.solver_replies import (
    XY_PROBLEM,
    XY_PROGRAM,
    ScriptedGenerator,
    build_equations_reply,
    build_integer_reply,
    solve_problem,
)

PENS_PROBLEM = "A crate holds 12 boxes of 15 pens, and 8 pens are broken. How many work?"
CORRECT_REPLY = build_equations_reply("pens = 12 * 15", answer="pens - 8")
WRONG_REPLY = build_equations_reply("pens = 12 * 15", answer="pens + 8")


@pytest.mark.parametrize(
    "second_reply",
    [
        "12 * 15 = 180, less 8.\nThe answer is 172 pens.",
        "So we get\n#### 172",
        "**Final answer:** $\\boxed{172}$",
        "The answer is n = 172.\nI hope that helps.",
        build_equations_reply("working + 8 = 15 * 12", answer="working"),
    ],
)
def test_second_derivation_of_either_kind_confirms_first(second_reply):
    result = solve_problem(
        ScriptedGenerator(CORRECT_REPLY, second_reply, "The answer is 172."),
        PENS_PROBLEM,
        agreement=2,
        max_proposals=1,
    )
    assert (result.verified, result.values) == (True, {"answer": 172})
    assert result.proof.checks["agreed"]


@pytest.mark.parametrize(
    "second_reply",
    [
        "172 is tempting, but\nThe answer is 188.",
        "The answer is not 172.",
        "The answer is -172.",
        "The answer is 172 or 188.",
        "The answer is 172.4",
        "The answer is 172 thousand.",
        WRONG_REPLY,
    ],
)
def test_disagreement_is_unverified_and_lists_candidates(second_reply):
    result = solve_problem(
        ScriptedGenerator(CORRECT_REPLY, second_reply), PENS_PROBLEM, agreement=2, on_unverified="flag"
    )
    assert (result.verified, result.answer, result.values) == (False, "", {})
    assert not result.proof.checks["agreed"]
    assert len(result.candidates) == 2
    assert all(candidate.answer in result.error for candidate in result.candidates)


@pytest.mark.parametrize(
    ("conclusion", "agrees"), [("3.33", True), ("10/3", True), ("3.3", False), ("3", False)]
)
def test_reasoning_may_round_to_two_decimals(conclusion, agrees):
    llm = ScriptedGenerator(
        build_equations_reply("3 * share = 10", answer="share"),
        f"The answer is {conclusion}.",
        "share = 10/3",
    )
    assert solve_problem(llm, "Split 10 by 3.", agreement=2, max_proposals=1).verified == agrees


@pytest.mark.parametrize(
    "second_reply",
    ["The answer is x = 3 and y = 7.", build_integer_reply("x y", "(= (+ x y) 10)", "(= (- y x) 4)")],
)
def test_swapped_values_do_not_agree(second_reply):
    assert not solve_problem(
        ScriptedGenerator(XY_PROGRAM, second_reply), agreement=2, on_unverified="flag"
    ).verified


def test_reasoned_derivations_alone_do_not_verify():
    assert not solve_problem(ScriptedGenerator("The answer is 172."), PENS_PROBLEM, agreement=2).verified


def test_retry_resolves_disagreement_without_seeing_results():
    llm = ScriptedGenerator(WRONG_REPLY, "The answer is 172.", CORRECT_REPLY)
    result = solve_problem(llm, PENS_PROBLEM, agreement=2)
    assert (result.verified, result.values, result.attempts) == (True, {"answer": 172}, 2)
    assert len(set(llm.prompts)) == len(llm.prompts) == 3
    assert not any("172" in prompt or "188" in prompt for prompt in llm.prompts)


def test_plurality_without_majority_is_unverified():
    result = solve_problem(
        ScriptedGenerator(WRONG_REPLY, "The answer is 90.", CORRECT_REPLY, "The answer is 172."),
        PENS_PROBLEM,
        agreement=2,
    )
    assert not result.verified and "The derivations disagree" in result.error


def test_repeated_program_does_not_outvote_reasoning():
    llm = ScriptedGenerator(WRONG_REPLY, "The answer is 172.", WRONG_REPLY, "The answer is 172.")
    assert not solve_problem(llm, PENS_PROBLEM, agreement=2).verified


@pytest.mark.parametrize(
    "conclusion", ["I cannot say.", "The answer is impossible.", "It cannot be determined."]
)
def test_conclusion_without_values_dissents_until_another_supports(conclusion):
    assert not solve_problem(
        ScriptedGenerator(CORRECT_REPLY, conclusion, CORRECT_REPLY), PENS_PROBLEM, agreement=2
    ).verified
    assert solve_problem(
        ScriptedGenerator(CORRECT_REPLY, conclusion, CORRECT_REPLY, "The answer is 172."),
        PENS_PROBLEM,
        agreement=2,
    ).verified


def test_agreement_of_three_needs_three_derivations():
    replies = CORRECT_REPLY, "The answer is 172."
    assert not solve_problem(
        ScriptedGenerator(*replies, WRONG_REPLY), PENS_PROBLEM, agreement=3, max_proposals=1
    ).verified
    assert solve_problem(
        ScriptedGenerator(*replies, CORRECT_REPLY), PENS_PROBLEM, agreement=3, max_proposals=1
    ).verified


def test_derivations_run_concurrently():
    with ScriptedModel([XY_PROGRAM], held=True) as server:

        async def solve_after_two_requests():
            solve_task = asyncio.create_task(
                solve_request({"problem": XY_PROBLEM}, llm=server.create_model(), verifier=Z3Backend())
            )
            await asyncio.to_thread(server.wait_for_requests, 2)
            server.release()
            return await solve_task

        assert asyncio.run(solve_after_two_requests())["values"] == {"x": 7, "y": 3}


class SuspendSolve(BaseException):
    pass


class SuspendingModel(Model):
    """Suspends the solve after each new request, and replies to that request from a cache on the next
    attempt.
    """

    name = "compatible:tiny-1b"

    def __init__(self, *replies):
        self.replies = list(replies)
        self.reply_cache = {}

    async def chat(self, request):
        key = request.model_dump_json()
        if key not in self.reply_cache:
            self.reply_cache[key] = ModelReply(text=self.replies.pop(0))
            raise SuspendSolve
        return self.reply_cache[key]


def test_suspended_solve_replays_same_requests():
    llm = SuspendingModel("Hm.", "The answer is 172.", WRONG_REPLY, CORRECT_REPLY)
    for _ in range(3):
        with pytest.raises(SuspendSolve):
            asyncio.run(solve_request({"problem": PENS_PROBLEM}, llm=llm, verifier=Z3Backend()))
    result = asyncio.run(solve_request({"problem": PENS_PROBLEM}, llm=llm, verifier=Z3Backend()))
    assert (result["verified"], result["values"], llm.replies) == (True, {"answer": 172}, [])
