"""Which tool calls count as repeats, given default arguments, and when a failing tool is withdrawn."""

import datetime

import pytest

from neuron_core import (
    CompletionStep,
    Engine,
    Evaluator,
    FinishRule,
    ToolResult,
    ToolStep,
    idempotency_key,
    tool,
)
from tests.support.engine_runs import ScriptedPlanner, get_offered_tools, run_engine, run_with_scripted_model
from tests.support.scripted_model import make_tool_call_reply

INTERRUPTED_RESULT = ToolResult(error="No answer.", metadata={"interrupted": True})
CALL_WITHOUT_DEFAULTS = ToolStep("send", {"to": "ann"})


def send(
    to: str, copies: int | None = 1, cc: str | None = None, on: datetime.date = datetime.date(2030, 1, 2)
) -> str:
    return "sent"


def make_send_step(**extra_arguments):
    return ToolStep("send", {"to": "ann", **extra_arguments})


@pytest.mark.parametrize("default", [{"copies": 1}, {"cc": None}, {"on": "2030-01-02"}])
def test_explicit_default_is_the_same_call(default):
    for steps in (
        [CALL_WITHOUT_DEFAULTS, make_send_step(**default)],
        [make_send_step(**default), CALL_WITHOUT_DEFAULTS],
    ):
        run = run_engine(Engine(ScriptedPlanner(*steps), [send]))
        assert (run.started_tools, run.rejection_codes) == (["send"], ["redundant_tool_call"])


@pytest.mark.parametrize("arguments", [{"copies": 2}, {"copies": None}, {"cc": ""}])
def test_non_default_value_is_a_different_call(arguments):
    assert run_engine(
        Engine(ScriptedPlanner(CALL_WITHOUT_DEFAULTS, make_send_step(**arguments)), [send])
    ).started_tools == [
        "send",
        "send",
    ]


def test_explicit_default_does_not_repeat_unsafe_call():
    unsafe_tool = tool(lambda to, copies=1: INTERRUPTED_RESULT, name="send", repeatable=False)
    run = run_engine(Engine(ScriptedPlanner(CALL_WITHOUT_DEFAULTS, make_send_step(copies=1)), [unsafe_tool]))
    assert (run.started_tools, run.envelope.stop_reason) == (["send"], "unsafe_to_repeat")


def test_retry_with_explicit_default_keeps_key_and_counts_once():
    keys = []

    def send(to: str, copies: int = 1):
        keys.append(idempotency_key())
        return "sent" if keys[1:] else INTERRUPTED_RESULT

    planner = ScriptedPlanner(CALL_WITHOUT_DEFAULTS, make_send_step(copies=1), CompletionStep({"sent": 1}))
    run = run_engine(Engine(planner, [send], Evaluator.standard([FinishRule(require="sent == calls.send")])))
    assert (keys[0], run.envelope.output) == (keys[1], {"sent": 1})


def find(order: str) -> str:
    if order.startswith("bad"):
        raise LookupError("No such order.")
    return "found"


def make_find_replies(*orders):
    return [make_tool_call_reply(("find", {"order": order})) for order in orders]


def test_tool_is_withdrawn_when_the_same_call_keeps_failing():
    run = run_with_scripted_model(
        [*make_find_replies("bad", "bad", "bad"), "I cannot find it."], [find, send]
    )
    assert [get_offered_tools(request) for request in run.requests[2:]] == [["find", "send"], ["send"]]
    assert run.envelope.status == "completed"


def test_withdrawn_tool_still_runs_if_called():
    run = run_with_scripted_model([*make_find_replies(*["bad"] * 6, "A"), "Found it."], [find])
    assert (len(run.started_tools), run.envelope.status) == (7, "completed")


@pytest.mark.parametrize(
    ("orders", "polls"),
    [
        (["bad"] * 6, True),
        ([f"bad {index}" for index in range(6)], False),
        (["bad", "bad", "A", "bad", "bad"], False),
    ],
    ids=["polling", "other arguments", "a success between"],
)
def test_unrelated_failures_do_not_withdraw_tool(orders, polls):
    run = run_with_scripted_model([*make_find_replies(*orders), "Done."], [tool(find, polls=polls)])
    assert run.envelope.status == "completed" and all(map(get_offered_tools, run.requests))
