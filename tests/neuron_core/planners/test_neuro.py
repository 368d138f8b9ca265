"""`NeuroPlanner` against a scripted server: native tool calls, output schemas, token budgets, retries and
fallback.
"""

import json

import pytest

from neuron_core import Engine, NeuroPlanner, UsageError
from tests.support.engine_runs import get_offered_tools, run_engine, run_with_scripted_model
from tests.support.scripted_model import (
    ScriptedModel,
    make_disconnect_reply,
    make_error_reply,
    make_text_reply,
    make_tool_call_reply,
)

ADD_REPLY = make_tool_call_reply(("add", {"a": 1, "b": 2}))
VERDICT_SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["bug", "praise"]}, "score": {"type": "integer"}},
    "required": ["score"],
}


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def test_tools_are_sent_natively_and_results_go_back_as_tool_messages():
    run = run_with_scripted_model([ADD_REPLY, "It is 3."], [add], {"question": "1 + 2?"})
    assert run.envelope.output == {"text": "It is 3."}
    assert run.envelope.usage.model_dump() == {"input_tokens": 20, "output_tokens": 10}
    assert sum("usage" in event.data for event in run.events) == 2
    first, second = run.requests
    assert (get_offered_tools(first), "temperature" in first, "response_format" in first) == (
        ["add"],
        False,
        False,
    )
    system, user, assistant, result = second["messages"]
    assert (system["content"], json.loads(user["content"])) == ("Help.", {"question": "1 + 2?"})
    assert (result["tool_call_id"], result["content"]) == (assistant["tool_calls"][0]["id"], "3")


def test_missing_usage_is_unknown_not_zero():
    assert run_with_scripted_model([make_text_reply("Hi.", usage=None)]).envelope.usage.input_tokens is None


@pytest.mark.parametrize(
    ("name", "arguments", "code"),
    [
        ("add", {"a": 1}, "tool_schema_error"),
        ("add", {"a": 1, "b": "two"}, "tool_schema_error"),
        ("add", '{"a": 1, "b":', "tool_schema_error"),
        ("add", '{"a": 1, "b": NaN}', "tool_schema_error"),
        ("add", '{"a": ' + "[" * 300 + "]" * 300 + "}", "tool_schema_error"),
        ("delete", {}, "tool_not_allowed"),
    ],
    ids=["omitted", "wrong type", "broken", "nan", "deep", "forbidden"],
)
def test_invalid_call_is_rejected_with_feedback(name, arguments, code):
    run = run_with_scripted_model([make_tool_call_reply((name, arguments)), ADD_REPLY, "3"], [add])
    assert (run.rejection_codes, run.started_tools, run.envelope.status) == ([code], ["add"], "completed")
    feedback = run.requests[1]["messages"][-1]
    assert (feedback["role"], code in feedback["content"]) == ("tool", True)
    assert get_offered_tools(run.requests[1]) == ["add"]


def test_every_call_of_a_turn_gets_a_result_in_order():
    add_call = ("add", {"a": 1, "b": 2})
    run = run_with_scripted_model(
        [make_tool_call_reply(add_call, ("add", {}), add_call, ("add", {"a": 2, "b": 2})), "Done."], [add]
    )
    assistant, *results = run.requests[1]["messages"][2:]
    assert [result["tool_call_id"] for result in results] == [call["id"] for call in assistant["tool_calls"]]
    assert (results[0]["content"], results[3]["content"]) == ("3", "4")
    assert run.rejection_codes == ["tool_schema_error", "redundant_tool_call"]


def test_one_reply_cannot_make_unlimited_calls():
    run = run_with_scripted_model(
        [make_tool_call_reply(*(("add", {"a": number, "b": 0}) for number in range(34))), "Done."], [add]
    )
    assert (len(run.started_tools), run.rejection_codes) == (32, ["too_many_calls"] * 2)


def test_tool_error_goes_back_to_the_model():
    def add(a: int, b: int) -> int:
        raise ValueError("out of order")

    run = run_with_scripted_model([ADD_REPLY, "Sorry."], [add])
    assert run.requests[1]["messages"][-1]["content"] == "Error: ValueError: out of order"


@pytest.mark.parametrize(
    "text", ["word " * 2000, "0123456789" * 120, "漢字" * 600], ids=["words", "digits", "kanji"]
)
def test_oversized_request_is_never_sent(text):
    def add(a: int, b: int) -> str:
        return text

    run = run_with_scripted_model([ADD_REPLY, "3"], [add], planner={"context_tokens": 1000})
    assert (run.envelope.stop_reason, len(run.requests)) == ("token_budget_exceeded", 1)
    assert run.get_event_data("rejected")[0]["rule"] == "PlannerTokenBudgetRule"


def test_budget_uses_server_window_and_token_count():
    pages = {"/props": {"default_generation_settings": {"n_ctx": 500}}}
    run = run_with_scripted_model(
        [make_tool_call_reply(("add", {"a": 1, "b": 2}), usage=(445, 9)), "3"], [add], pages=pages
    )
    assert (run.envelope.stop_reason, len(run.requests)) == ("token_budget_exceeded", 1)


def test_output_schema_is_enforced_like_any_rule():
    script = ["A bug, I think.", {"score": 1}, 'Here:\n```json\n{"kind": "bug", "score": 1}\n```']
    run = run_with_scripted_model(script, planner={"output_schema": VERDICT_SCHEMA, "outcome_field": "kind"})
    assert (run.envelope.outcome, run.envelope.output) == ("bug", {"kind": "bug", "score": 1})
    assert run.rejection_codes == ["output_schema_error"] * 2
    assert '"kind" is required' in run.requests[2]["messages"][-1]["content"]
    assert run.requests[0]["response_format"]["type"] == "json_schema"


@pytest.mark.parametrize(
    "text", ['{"score": 1, "x": NaN}', '{"score": 1} or {"score": 2}', '{"a": {"score": 1}, "b":', "[1]"]
)
def test_invalid_or_ambiguous_output_fails_run(text):
    assert (
        run_with_scripted_model([text], planner={"output_schema": VERDICT_SCHEMA}).envelope.status == "failed"
    )


def test_outcome_field_must_be_in_the_schema():
    with ScriptedModel() as server, pytest.raises(UsageError, match="outcome_field"):
        NeuroPlanner(server.create_model(), output_schema=VERDICT_SCHEMA, outcome_field="knid")


def test_examples_come_before_the_input():
    run = run_with_scripted_model(["Hot."], payload={"t": 9}, planner={"examples": [({"t": 1}, "Cold.")]})
    assert [message["content"] for message in run.requests[0]["messages"][1:]] == [
        '{"t": 1}',
        "Cold.",
        '{"t": 9}',
    ]


@pytest.mark.parametrize(
    ("reply", "stop_reason", "request_count"),
    [
        (make_text_reply("It is", finish_reason="length"), "truncated", 2),
        (make_tool_call_reply(("add", {"a": 1, "b": 2}), finish_reason="length"), "truncated", 2),
        (make_text_reply(None, refusal="No."), "refused", 1),
        (make_text_reply(""), "empty", 2),
        (make_text_reply("<think>Hmm.</think>"), "empty", 2),
        (make_text_reply("It is 3.", finish_reason="surprise"), "unknown_ending", 2),
    ],
)
def test_abnormal_finish_reason_fails_run(reply, stop_reason, request_count):
    run = run_with_scripted_model([reply], [add])
    assert (run.envelope.status, run.envelope.stop_reason) == ("failed", stop_reason)
    assert (run.started_tools, len(run.requests)) == ([], request_count)


def test_truncated_reply_is_retried_once():
    run = run_with_scripted_model([make_text_reply("It " * 500, finish_reason="length"), "3"])
    assert run.envelope.output == {"text": "3"}
    assert "truncated" in run.requests[1]["messages"][-1]["content"]


def test_rate_limits_and_outages_are_retried():
    run = run_with_scripted_model(
        [make_error_reply(429, retry_after=7), make_error_reply(503), make_disconnect_reply(), "Up."]
    )
    assert (run.envelope.output, run.waits[0], len(run.waits)) == ({"text": "Up."}, 7, 3)


@pytest.mark.parametrize(
    ("reply", "request_count"),
    [(make_error_reply(500), 6), (make_error_reply(401), 1), (make_error_reply(429, retry_after=3600), 1)],
)
def test_retries_stop_at_limit_or_deadline(reply, request_count):
    run = run_with_scripted_model([reply])
    assert (run.envelope.stop_reason, len(run.requests)) == ("model_error", request_count)


def test_fallback_continues_conversation_mid_run():
    second_reply = make_tool_call_reply(("add", {"a": 3, "b": 4}))
    with (
        ScriptedModel([ADD_REPLY, make_error_reply(500)]) as primary_server,
        ScriptedModel([second_reply, "7"]) as fallback_server,
    ):
        planner = NeuroPlanner(
            primary_server.create_model(), fallback_model=fallback_server.create_model("spare")
        )
        run = run_engine(Engine(planner, [add], max_model_retries=1))
    assert (run.envelope.output, len(primary_server.requests)) == ({"text": "7"}, 3)
    assert [turn["model"] for turn in run.get_event_data("proposed")][1:] == ["compatible:spare"] * 2
    assert fallback_server.requests[0]["messages"][-1]["content"] == "3"


def test_hung_model_leaves_time_for_the_fallback():
    with ScriptedModel(held=True) as hung_server, ScriptedModel(["Here."]) as fallback_server:
        fallback = fallback_server.create_model()
        run_engine(Engine(NeuroPlanner(fallback)))  # Loads the SDK, which is slow on a busy machine.
        run = run_engine(
            Engine(NeuroPlanner(hung_server.create_model(), fallback_model=fallback), timeout_seconds=6)
        )
    assert run.envelope.output == {"text": "Here."}
