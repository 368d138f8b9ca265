"""The guards for small models: calls written as text, tools in the prompt, and tool withdrawal."""

import json
from pathlib import Path

import pytest

from neuron_core import BaseTool, Evaluator, PolicyRule, ToolResult
from tests.support.engine_runs import (
    PAGES_WITHOUT_NATIVE_TOOLS,
    get_offered_tools,
    get_reply_choices,
    run_with_scripted_model,
)
from tests.support.scripted_model import make_error_reply, make_text_reply, make_tool_call_reply

# Real replies of SmolLM2-1.7B-Instruct, with model-labelled faults.
CASES = [json.loads(line) for line in (Path(__file__).parent / "small_model_replies.jsonl").open()]
CALL = '{"name": "add", "arguments": {"a": 1, "b": 2}}'


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def negate(a: int) -> int:
    return -a


class StubTool(BaseTool):
    """A tool with the given schema and a fixed result."""

    def __init__(self, name, description, parameters):
        self.name, self.description, self.parameters = name, description, parameters

    async def run(self, /, **arguments):
        return ToolResult("63% used")


@pytest.mark.parametrize("pages", [None, PAGES_WITHOUT_NATIVE_TOOLS], ids=["native", "prompted"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["fault"].split()[0])
def test_real_faulty_reply_is_recovered_or_rejected_with_a_reason(case, pages):
    label, text = case["fault"], case["reply"]["content"]
    earlier_replies = [message["content"] for message in case["messages"] if message["role"] == "assistant"]
    tools = [
        StubTool(**definition["function"])
        for definition in case["tools"]
        if definition["function"]["name"] != "finish"
    ]
    policies = [
        PolicyRule("read_file", grounded=["path"]),
        PolicyRule("search_text", grounded=["pattern", "path"]),
    ]
    # With tools in the prompt, the reply schema allows this text only if the reply was truncated.
    reply = make_text_reply(text, finish_reason="length") if pages and "dropped" in label else text
    run = run_with_scripted_model(
        [*earlier_replies, reply, "Finished."],
        tools,
        {"task": case["task"]},
        pages=pages,
        evaluator=Evaluator.standard(extra=policies),
    )
    if "dropped" in label:
        expected = ["truncated" if pages else "tools_ignored"]
    elif "cut at" in label:
        expected = ["tool_schema_error"]
    elif "repeat" in label:
        expected = ["redundant_tool_call"]
    else:
        expected = [] if label == "call_as_text" else ["policy_violation"]
    assert run.rejection_codes == expected
    assert len(run.started_tools) == len(earlier_replies) + (not expected)
    assert run.envelope.output == {"text": "Finished."}


@pytest.mark.parametrize(
    "text",
    [
        CALL,
        f"[{CALL}]",
        f"<tool_call>{CALL}</tool_call>",
        f"Let me see.\n<tool_call>\n[{CALL}]",
        f"<tool_call>```json\n{CALL}\n```</tool_call>",
        f"I will add them:\n```json\n{CALL}\n```\nOne moment.",
        f"```\n[{CALL}]\n```",
        f'<think>Perhaps {{"name": "negate", "arguments": {{"a": 1}}}}</think>\n{CALL}',
        f"I should add.</think>{CALL}",
        f"[TOOL_CALLS] [{CALL}]",
        f"{CALL}\nThat should do it.",
        CALL.replace("arguments", "parameters"),
        CALL.replace("{", '{"done": false, ', 1),
        json.dumps({"name": "add", "arguments": '{"a": 1, "b": 2}'}),
        f'{{"tool_calls": [{{"type": "function", "function": {CALL}}}]}}',
    ],
)
def test_text_call_runs_and_is_replayed_as_native(text):
    run = run_with_scripted_model([text, "3"], [add, negate])
    assert (run.started_tools, run.rejection_codes) == (["add"], [])
    assistant, result = run.requests[1]["messages"][-2:]
    assert (result["tool_call_id"], result["content"]) == (assistant["tool_calls"][0]["id"], "3")


@pytest.mark.parametrize(
    "template", ["[{}, {}]", "{}\n{}", "<tool_call>{}</tool_call><tool_call>{}</tool_call>"]
)
def test_several_text_calls_all_run(template):
    text = template.format(CALL, '{"name": "negate", "arguments": {"a": 1}}')
    assert run_with_scripted_model([text, "Done."], [add, negate]).started_tools == ["add", "negate"]


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ('{"name": "delete", "arguments": {}}', "tool_not_allowed"),
        ('{"name": "add", "arguments": {"a": 1}}', "tool_schema_error"),
        ('{"name": "add", "arguments": [1, 2]}', "tool_schema_error"),
        ('{"name": "add", "arguments": {"a": 1, "b": 1e999}}', "tool_schema_error"),
        (CALL[:-3], "tool_schema_error"),
        (CALL.replace('"', "'"), "tool_schema_error"),
        ("<tool_call>add(1, 2, 3)</tool_call>", "tool_schema_error"),
        ("<tool_call>" + '{"a":' * 3000, "tool_schema_error"),
    ],
    ids=lambda value: value[:50],
)
def test_rules_check_text_calls(text, code):
    run = run_with_scripted_model([text, "Sorry."], [add], planner={"context_tokens": 100_000})
    assert (run.started_tools, run.rejection_codes) == ([], [code])


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ann", "age": 30}',
        f"You could send {CALL} to the server yourself.",
        "Use ```print({1: 2})``` for that.",
        "The set {1, 2} has two members.",
    ],
)
def test_answer_that_only_resembles_a_call_stays_an_answer(text):
    assert run_with_scripted_model([text], [add]).envelope.output == {"text": text}


def test_output_with_the_fields_of_a_call_stays_an_output():
    schema = {"type": "object", "required": ["name", "parameters"]}
    output = {"name": "report", "parameters": {"pages": 2}}
    assert (
        run_with_scripted_model([output], [add], planner={"output_schema": schema}).envelope.output == output
    )


@pytest.mark.parametrize(
    ("initial_replies", "pages"),
    [
        ([], PAGES_WITHOUT_NATIVE_TOOLS),
        ([make_error_reply(400, "smollm does not support tools")], None),
        (["I'm sorry, but I don't have access to a calculator."], None),
    ],
    ids=["announced", "refused", "dropped"],
)
def test_prompted_tools_replace_unsupported_native_calls(initial_replies, pages):
    run = run_with_scripted_model(
        [*initial_replies, CALL, {"done": True, "answer": "It is 3."}], [add], pages=pages
    )
    assert (run.started_tools, run.envelope.output) == (["add"], {"text": "It is 3."})
    last_request = run.requests[-1]
    assert (get_offered_tools(last_request), get_reply_choices(last_request)) == ([], ["answer", "add"])
    assert get_reply_choices(run.requests[-2]) == ["add", "finish"]
    assert "add: Add two numbers.\n- a (integer)" in last_request["messages"][0]["content"]
    assert [message["role"] for message in last_request["messages"]] == [
        "system",
        "user",
        "assistant",
        "user",
    ]


@pytest.mark.parametrize(
    "reply",
    [{"answer": {"answer": 3}}, {"answer": 3}, {"name": "finish", "arguments": {"answer": {"answer": 3}}}],
)
def test_prompted_model_can_give_a_structured_answer(reply):
    schema = {"type": "object", "properties": {"answer": {"type": "integer"}}, "required": ["answer"]}
    run = run_with_scripted_model(
        [reply], [add], planner={"output_schema": schema}, pages=PAGES_WITHOUT_NATIVE_TOOLS
    )
    assert run.envelope.output == {"answer": 3}


def test_repeat_withdraws_its_tool_and_a_second_repeat_leaves_only_the_answer():
    run = run_with_scripted_model(
        [CALL, CALL, CALL, {"answer": "3"}], [add, negate], pages=PAGES_WITHOUT_NATIVE_TOOLS
    )
    assert [get_reply_choices(request) for request in run.requests[1:]] == [
        ["answer", "add", "negate"],
        ["answer", "negate"],
        ["answer"],
    ]
    assert len({request["messages"][0]["content"] for request in run.requests}) == 1
    assert (run.started_tools, run.envelope.output) == (["add"], {"text": "3"})


def test_withdrawn_tool_comes_back_after_progress():
    policy = Evaluator.standard(extra=[PolicyRule("add", after=["negate"])])
    run = run_with_scripted_model(
        [CALL, make_tool_call_reply(("negate", {"a": 1})), CALL, "3"], [add, negate], evaluator=policy
    )
    assert [get_offered_tools(request) for request in run.requests[1:3]] == [["negate"], ["add", "negate"]]
    assert run.started_tools == ["negate", "add"]


def test_repeated_invalid_call_withdraws_tool_then_fails_run():
    run = run_with_scripted_model([make_tool_call_reply(("add", {"a": 1}))], [add, negate], max_rejections=9)
    assert [get_offered_tools(request) for request in run.requests] == [["add", "negate"]] * 2 + [["negate"]]
    assert (run.envelope.stop_reason, "tool_schema_error" in run.envelope.error) == ("no_progress", True)
