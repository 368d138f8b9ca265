"""Streamed replies from each provider, and the text deltas that the engine emits for them."""

import asyncio
import json
import threading

import pytest

from neuron_core import Engine, Evaluator, ModelError, NeuroPlanner, RunRequest
from neuron_core.models import ChatRequest
from tests.support.call_markup import FORMS, weather
from tests.support.chat_requests import HELLO_MESSAGES, PAY_TOOL, send_chat
from tests.support.engine_runs import RecordingHost
from tests.support.scripted_model import (
    ScriptedModel,
    ScriptedReply,
    StreamedBody,
    make_error_reply,
    make_streamed_reply,
)
from tests.support.wire_formats import API_KEY, COMPATIBLE, OPENAI, WIRE_FORMATS
from tests.support.wire_streams import split_text, to_streamed_reply, to_streaming_format

for_each_wire_format = pytest.mark.parametrize("wire", WIRE_FORMATS, ids=lambda wire: wire.name)
TEXT = "Paying\u2028Zoë now 😀."


def stream_reply(wire, *script):
    async def collect_chunks(model):
        return [piece async for piece in model.stream(ChatRequest(messages=HELLO_MESSAGES, tools=[PAY_TOOL]))]

    with to_streaming_format(wire).serve(*script) as server:
        *texts, reply = asyncio.run(collect_chunks(wire.load_model(server)))
    return texts, reply, server


@for_each_wire_format
def test_streamed_reply_equals_unstreamed_reply(wire):
    arguments = '{"max_amount": 5}' if wire in (COMPATIBLE, OPENAI) else {"max_amount": 5}
    unstreamed_reply = wire.build_reply(TEXT, [("c1", "pay", arguments), ("c2", "pay", arguments)])
    with wire.serve(unstreamed_reply) as server:
        expected = send_chat(wire.load_model(server), tools=[PAY_TOOL])
    texts, reply, server = stream_reply(wire, to_streamed_reply(wire, unstreamed_reply))
    assert (texts, reply) == (split_text(TEXT), expected)
    assert server.requests[0].get("stream") is (None if wire.name == "gemini" else True)
    assert any(API_KEY in value for value in server.received[0].headers.values())


@for_each_wire_format
def test_interrupted_stream_is_retryable_error(wire):
    truncated_reply = to_streamed_reply(wire, wire.build_reply(TEXT))
    del truncated_reply.body.chunks[-4:]
    with pytest.raises(ModelError, match="ended before the reply was complete") as caught:
        stream_reply(wire, truncated_reply)
    assert caught.value.retryable


@for_each_wire_format
def test_errors_are_classified_before_and_during_stream(wire):
    failing_stream = to_streamed_reply(wire, wire.build_reply(TEXT))
    failing_stream.body.chunks[3:] = [{"type": "error", "error": {"message": f"Overloaded for {API_KEY}"}}]
    for reply, kind in ((make_error_reply(429, retry_after=7), "rate_limit"), (failing_stream, "bad_reply")):
        with pytest.raises(ModelError) as caught:
            stream_reply(wire, reply)
        assert (caught.value.kind, API_KEY in str(caught.value)) == (kind, False)
    assert (
        stream_reply(wire, to_streamed_reply(wire, wire.build_reply(TEXT, reason=wire.truncated_reason)))[
            1
        ].ending
        == "truncated"
    )


def test_calls_with_same_index_are_not_merged():
    def make_call_chunk(call_id):
        function = {"name": "pay", "arguments": "{}"}
        return {"choices": [{"delta": {"tool_calls": [{"index": 0, "id": call_id, "function": function}]}}]}

    _, reply, _ = stream_reply(COMPATIBLE, make_streamed_reply(make_call_chunk("a"), make_call_chunk("b")))
    assert [(tool_call.id, tool_call.malformed) for tool_call in reply.tool_calls] == [
        ("a", None),
        ("b", None),
    ]


class TextRecordingHost(RecordingHost):
    """Records each text delta, and the code of each retraction, in `deltas`."""

    def __init__(self, on_text=lambda: None):
        super().__init__()
        self.deltas, self.on_text = [], on_text

    async def show(self, event):
        self.deltas.append(event.data.get("text") or (event.data["code"],))
        self.on_text()


def run_streaming_engine(script, tools=(), evaluator=None, host=None, **options):
    with ScriptedModel(script) as server:
        planner = NeuroPlanner(server.create_model(), stream=True, **options)
        return (host or TextRecordingHost()).run_engine(Engine(planner, tools, evaluator))


def test_deltas_are_emitted_during_reply_and_not_recorded():
    delta_received = threading.Event()
    is_before_events = []
    host = TextRecordingHost(lambda: (is_before_events.append(not host.events), delta_received.set()))
    run_streaming_engine([make_streamed_reply("It", delta_received, " rains.")], host=host)
    assert (host.deltas, is_before_events[0]) == (["It", " rains."], True)
    assert [event.type for event in host.events] == ["proposed", "finished"]


def test_deltas_have_turn_and_offset():
    async def collect_deltas(model):
        engine = Engine(NeuroPlanner(model, stream=True))
        return [event.data async for event in engine.stream(RunRequest()) if event.type == "text_delta"]

    with ScriptedModel([make_streamed_reply("A \ud83d", "\ude00!")]) as server:
        deltas = asyncio.run(collect_deltas(server.create_model()))
    assert deltas == [{"turn": 1, "offset": 0, "text": "A"}, {"turn": 1, "offset": 1, "text": " 😀!"}]


def test_rejected_text_is_retracted():
    evaluator = Evaluator.standard(
        [lambda step, state: "Be polite." if "No" in step.output["text"] else None]
    )
    assert run_streaming_engine(
        [make_streamed_reply("No"), make_streamed_reply("Sorry")], evaluator=evaluator
    ).deltas == [
        "No",
        ("rule_violation",),
        "Sorry",
    ]


def test_text_of_failed_call_is_retracted():
    truncated_reply = ScriptedReply(StreamedBody(make_streamed_reply("Hel").body.chunks[:1]))
    assert run_streaming_engine([truncated_reply, make_streamed_reply("Hello")]).deltas == [
        "Hel",
        ("model_error",),
        "Hello",
    ]


def test_server_that_does_not_stream_gives_one_delta():
    assert run_streaming_engine(["Hello there."]).deltas == ["Hello there."]


def test_thinking_and_call_markup_are_not_streamed():
    forms_with_prose = ("qwen coder", "gemma 3", "llama list among prose")
    script = [make_streamed_reply(*text) for name, text in FORMS.items() if name not in forms_with_prose]
    for reply in script:
        deltas = run_streaming_engine(
            [reply, make_streamed_reply(*"<think>Hm.</think>\n[Rain] < snow.<|im_end|>")], [weather]
        ).deltas
        assert "".join(deltas) == "[Rain] < snow."


def test_thinking_without_opening_tag_is_retracted():
    assert run_streaming_engine([make_streamed_reply("Hm.", "</think>", "Rain.")]).deltas == [
        "Hm.",
        ("not_the_answer",),
        "Rain.",
    ]


def test_answer_is_streamed_from_prompted_tools_json():
    call = {"name": "weather", "arguments": {"city": "Oslo"}}
    answer = {"done": True, "answer": 'It "rains"\nin Oslo é.'}
    script = [make_streamed_reply(*split_text(json.dumps(reply))) for reply in (call, answer)]
    deltas = run_streaming_engine(script, [weather], native_tools=False).deltas
    assert "".join(deltas) == answer["answer"] and len(deltas) > 5
