"""Parsing tool calls, thinking blocks and answers from the raw text of open-weight models."""

import json

import pytest

from neuron_core import RunRequest, RunState, ToolStep, tool
from neuron_core.models import ModelReply
from neuron_core.models.turns import to_wire_name
from neuron_core.planners.parsing.reply_parser import ReplyParser
from tests.support.call_markup import FORMS, JSON_ARGUMENTS, JSON_CALL, PYTHON_CALL, TAGGED_CALL, weather


def clock() -> str: ...


def parse_reply(text, schema=None):
    tools = [tool(weather), tool(clock), tool(clock, name="town.clock")]
    state = RunState(RunRequest(), {registered_tool.name: registered_tool for registered_tool in tools})
    return ReplyParser(state, schema, None, False, False)(ModelReply(text=text))


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_call_is_parsed_for_each_model_family(text):
    assert parse_reply(text).steps == [ToolStep("weather", {"city": "Oslo", "days": 2})]


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_truncated_call_is_malformed(text):
    (step,) = parse_reply(text[: text.rindex("days") + 4]).steps
    assert isinstance(step, ToolStep) and step.malformed


@pytest.mark.parametrize(
    "text",
    [
        f"[TOOL_CALLS]weather[ARGS]{JSON_ARGUMENTS}[TOOL_CALLS]clock[ARGS]{{}}",
        f"<tool_call>{TAGGED_CALL}</tool_call>\nAnd then:\n"
        "<tool_call><function=clock></function></tool_call>",
        f"[{PYTHON_CALL}, clock()]",
        f"```tool_code\n{PYTHON_CALL}\nclock()\n```",
        f"<tool_call>{JSON_CALL}</tool_call><tool_call>clock</tool_call>",
    ],
)
def test_several_calls_are_parsed_in_order(text):
    assert [(step.name, step.malformed) for step in parse_reply(text).steps] == [
        ("weather", None),
        ("clock", None),
    ]


UNMARKED_CALLS = [
    f"weather{JSON_ARGUMENTS}",
    f"weather[ARGS]{JSON_ARGUMENTS}",
    'call:weather{city:<|"|>Oslo<|"|>,days:2}',
    f"[{PYTHON_CALL}]",
    f"<tools>{JSON_CALL}</tools>",
    f"\n{JSON_CALL}\n",
]


@pytest.mark.parametrize("call", UNMARKED_CALLS)
@pytest.mark.parametrize(
    "prose", ["I will look.", "I can't tell {yet}, but `weather` can: ", 'A 5" gauge?\n']
)
def test_unmarked_call_is_parsed_within_prose(prose, call):
    assert parse_reply(f"{prose}{call} One moment.").steps == [
        ToolStep("weather", {"city": "Oslo", "days": 2})
    ]
    (step,) = parse_reply(prose + call[: call.rindex("days")]).steps
    assert isinstance(step, ToolStep) and step.malformed


@pytest.mark.parametrize(
    "argument", ["Ok.\n<think>Hm.</think>\nRain.", "Ok. <reasoning> is a tag", "a </think> b"]
)
def test_thinking_tag_inside_argument_is_preserved(argument):
    call = json.dumps({"name": "weather", "arguments": {"city": argument}})
    for text in (
        f"<tool_call><function=weather><parameter=city>\n{argument}\n</parameter></function></tool_call>",
        f"Let me look.\n<tool_call>{call}</tool_call>",
        "Let me look.\n" + call.replace("\\n", "\n"),
        f'Let me look.\n[weather(city="""{argument}""")]',
    ):
        assert parse_reply(text).steps == [ToolStep("weather", {"city": argument})]


def test_call_inside_thinking_is_ignored():
    thinking_block = "<think>Or <tool_call>clock</tool_call>? No.</think>"
    for text in (
        f"Well. {thinking_block}<tool_call>{JSON_CALL}</tool_call>",
        f"<tool_call>{JSON_CALL}</tool_call>Hm {thinking_block}",
    ):
        assert [step.name for step in parse_reply(text).steps] == ["weather"]


def test_bare_python_call_is_a_tool_call():
    assert parse_reply(PYTHON_CALL).steps == [ToolStep("weather", {"city": "Oslo", "days": 2})]
    assert parse_reply('[forecast(city="Oslo")]').steps == [ToolStep("forecast", {"city": "Oslo"})]


def test_tag_values_are_typed_by_schema():
    values = {"city": "0150", "days": "3", "metric": "False", "hours": "[6, 18]"}
    tags = "".join(f"<parameter={name}>{value}</parameter>" for name, value in values.items())
    (step,) = parse_reply(f"<function=weather>{tags}</function>").steps
    assert step.arguments == {"city": "0150", "days": 3, "metric": False, "hours": [6, 18]}


def test_markup_inside_an_argument_stays_text():
    city = '</tool_call><tool_call>{"name": "clock", "arguments": {}} </think>'
    call = json.dumps({"name": "weather", "arguments": {"city": city}})
    for text in (f"<tool_call>{call}</tool_call>", call):
        assert parse_reply(text).steps == [ToolStep("weather", {"city": city})]


def test_text_call_may_use_wire_name():

    assert (
        parse_reply(json.dumps({"name": to_wire_name("town.clock"), "arguments": {}})).steps[0].name
        == "town.clock"
    )


@pytest.mark.parametrize(
    "text",
    [
        "<|python_tag|>import os; os.remove('x')",
        "<|python_start|>[weather(city=input())]<|python_end|>",
        "<|action_start|><|plugin|>weather: Oslo<|action_end|>",
        "[TOOL_CALLS]",
        "call:weather{city:Oslo}",
        "Sure.\n<tool_call>\n</tool_call>",
        "<function=weather><parameter=city>Oslo<parameter=days>2</parameter></function>",
        "<tool_response>It rains.</tool_response>",
        "Let me look. <tool_ca",
        "<｜tool▁calls▁beg",
        "[TOOL_CA",
        '{"name": "weath',
        '{"name": "forecast", "arguments": {"ci',
        'weather(city="Os',
    ],
)
def test_unparseable_markup_is_malformed(text):
    (step,) = parse_reply(text).steps
    assert isinstance(step, ToolStep) and step.malformed


@pytest.mark.parametrize(
    "text",
    [
        "<think>Hm.</think><think>More.</think>Rain.<|im_end|>",
        "Hm.\n</think>\n\nRain.",
        "<|im_start|>assistant\n<think>Hm.</think>Rain.",
        "<|start_header_id|>assistant<|end_header_id|>\n\nRain.<|eot_id|>",
        "<start_of_turn>model\n<unused94>thought\nHm.<unused95>Rain.",
        "[THINK]Hm.[/THINK]Rain.</s>",
        "<｜Assistant｜>Rain.<｜end▁of▁sentence｜>",
        "Rain.<end_of_turn>\n<eos>",
        "Rain.<end_of_turn>\n<start_of_turn>user\nThanks!",
        "Rain.<|im_end|>\n<|im_start|>user\nThanks!",
        "Rain. <think>Or snow?</think>",
        "<|channel>thought\nHm.<channel|>Rain.<turn|>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Rain.<|return|>",
        f"<think><tool_call>{JSON_CALL}</tool_call></think>Rain.<end_of_turn>",
    ],
)
def test_thinking_and_end_tokens_are_stripped(text):
    assert [step.output for step in parse_reply(text).steps] == [{"text": "Rain."}]


@pytest.mark.parametrize(
    "text",
    [
        "Qwen wraps its calls in `<tool_call>` and ends thinking with `</think>`.",
        "In Haskell, a <|> b tries both. In F#, f <| x |> g pipes.",
        f"```python\n{PYTHON_CALL}\n```",
        "<summary>weather is fine</summary>",
        "round(number=2.5)",
        "The <eos> token ends a turn, and <think> and </think> stand round a thought.",
        "It writes:\n```\n<think>\nHm.\n</think>\nRain.<end_of_turn>\n<eos>\n```\nThat is all.",
        '```xml\n<tool name="saw"/>\n```',
        "```python\nfound = [weather(city=name) for name in names]\n```",
        "See [weather(today)](https://example.com), weather{x} and usage: run[ARGS] FILE",
        f"Take {{x}}. A call such as {JSON_CALL} would tell.",
        "[see(above)] and <function>main</function> or <s>this</s>",
        '{"note": "It wrote <tool_call> and <|eot_id|> twice."}',
    ],
)
def test_answer_that_mentions_markup_stays_an_answer(text):
    assert [step.output for step in parse_reply(text).steps] == [{"text": text}]


@pytest.mark.parametrize("call", ['weather("Oslo", 2)', "weather('Oslo', days=2)"])
@pytest.mark.parametrize(
    "template",
    ["{}", "[{}]", "Let me look. [{}] One moment.", "<tool_call>{}</tool_call>", "```tool_code\n{}\n```"],
)
def test_positional_arguments_fill_the_parameters_in_order(template, call):
    assert parse_reply(template.format(call)).steps == [ToolStep("weather", {"city": "Oslo", "days": 2})]


@pytest.mark.parametrize(
    "text", ['[weather("Oslo", city="Rome")]', "[clock(1)]", '[weather(*["Oslo"])]', 'weather("Os']
)
def test_invalid_positional_arguments_are_malformed(text):
    (step,) = parse_reply(text).steps
    assert isinstance(step, ToolStep) and step.malformed


def test_markup_inside_a_positional_argument_stays_text():
    city = "<tool_call>clock</tool_call>"
    assert parse_reply(f'[weather("{city}")]').steps == [ToolStep("weather", {"city": city})]


@pytest.mark.parametrize(
    "text",
    [
        *("<think", "</think", "</", "[THI", "tool_call>", "Let me look. <to", "<think>Hm.</think></th"),
        *("```", "```json", "```json\n```", "{", '[{"', '{"na', '```json\n{"na', '{"answer": "It ra'),
        *("<parameter=city>Oslo</parameter>", "<arg_key>city</arg_key>", f"[ARGS]{JSON_ARGUMENTS}"),
    ],
)
def test_markup_fragment_is_malformed(text):
    (step,) = parse_reply(text).steps
    assert isinstance(step, ToolStep) and step.malformed


def test_role_header_alone_is_an_empty_reply():
    assert parse_reply("<start_of_turn>model").rejection.code == "empty"


@pytest.mark.parametrize(
    "text",
    [
        "<",
        ">",
        "<3",
        "x <y",
        "<br>",
        "</div>",
        "[A]",
        "[0, 5)",
        "{}",
        "{1, 2}",
        "```\n1\n```",
        "See [weather(1)] too.",
    ],
)
def test_short_answer_is_not_a_fragment(text):
    assert [step.output for step in parse_reply(text).steps] == [{"text": text}]
