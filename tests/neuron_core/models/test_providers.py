"""The behaviour that all providers share: replies, errors, retries, settings and lazy imports."""

import asyncio
import json
import logging
import subprocess
import sys
import time
import traceback
from email.utils import formatdate

import pytest

from neuron_core import Engine, NeuroPlanner, RunRequest, UsageError, load_model, tool
from neuron_core.models import ChatRequest, ModelError, RetryingModel, ToolMessage, Usage, UserMessage
from tests.support.scripted_model import ScriptedModel, ScriptedReply, make_disconnect_reply, make_error_reply
from tests.support.wire_formats import API_KEY, OLLAMA, WIRE_FORMATS

HELLO_REQUEST = ChatRequest(messages=[UserMessage(text="Hello")])


@pytest.fixture(params=WIRE_FORMATS, ids=lambda wire: wire.name)
def wire(request):
    return request.param


def send_request(model, request=HELLO_REQUEST):
    return asyncio.run(model.chat(request))


def capture_error(model):
    with pytest.raises(ModelError) as raised:
        send_request(model)
    return raised.value


def build_follow_up_request(reply):
    results = [ToolMessage(call_id=call.id, name=call.name, text="done") for call in reply.tool_calls]
    request = ChatRequest(messages=[*HELLO_REQUEST.messages, reply.as_message(), *results])
    # A resumed run reads it from JSON.
    return ChatRequest.model_validate_json(request.model_dump_json())


def test_reply_has_text_and_usage_on_any_event_loop(wire):
    with wire.serve(wire.build_reply("Hi")) as server:
        model = wire.load_model(server)
        reply = send_request(model)
        assert asyncio.run(model.generate("Hello")) == "Hi"
    assert (reply.text, reply.ending, reply.usage) == ("Hi", "stop", Usage(input_tokens=10, output_tokens=5))
    assert any(API_KEY in value for value in server.received[0].headers.values())
    assert not any(word in json.dumps(server.requests) for word in ("temperature", "seed", "tool", "think"))


def test_engine_runs_tool_through_each_provider(wire):
    def add(a: int, b: int) -> int:
        return a + b

    with wire.serve(
        wire.build_reply(calls=[("c1", "add", {"a": 1200, "b": 34})]), wire.build_reply("Done")
    ) as server:
        result = asyncio.run(Engine(NeuroPlanner(wire.load_model(server)), [tool(add)]).run(RunRequest()))
    assert result.output == {"text": "Done"} and "1234" in json.dumps(server.requests[1])


def test_abnormal_finish_reason_is_mapped_and_drops_calls(wire):
    calls = [("c1", "pay", {"amount": 1})]
    expected_endings = {
        wire.truncated_reason: "truncated",
        wire.refused_reason: "refused",
        "something_new": "unknown",
    }
    for reason, ending in expected_endings.items():
        if reason:
            with wire.serve(wire.build_reply("Part", calls, reason)) as server:
                reply = send_request(wire.load_model(server))
                assert (reply.ending, reply.tool_calls, reply.usage.output_tokens) == (ending, (), 5)
                with pytest.raises(ModelError, match=ending):
                    asyncio.run(wire.load_model(server).generate("Hello"))
    with wire.serve(wire.build_reply(" \n")) as server:
        assert send_request(wire.load_model(server)).ending == "empty"


def test_missing_usage_is_unknown_and_not_zero(wire):
    body = {
        key: value
        for key, value in wire.build_reply("Hi").body.items()
        if "usage" not in key and "count" not in key
    }
    with wire.serve(ScriptedReply(body)) as server:
        assert send_request(wire.load_model(server)).usage == Usage(input_tokens=None, output_tokens=None)


def test_calls_get_distinct_ids_and_malformed_arguments_are_not_resent(wire):
    malformed_arguments = ['{"a": BROKEN', '["BROKEN"]', '{"BROKEN": NaN}']
    raw_calls = [
        ("c1", "f", {"a": 1}),
        ("c1", "f", '{"a": 2}'),
        (None, "f", None),
        *((None, "f", text) for text in malformed_arguments),
    ]
    with wire.serve(wire.build_reply(calls=raw_calls)) as server:
        model = wire.load_model(server)
        first = send_request(model)
        second = send_request(model, build_follow_up_request(first))
    assert [call.arguments for call in first.tool_calls] == [{"a": 1}, {"a": 2}, {}, {}, {}, {}]
    assert [call.malformed for call in first.tool_calls] == [None, None, None, *malformed_arguments]
    assert len({call.id for call in first.tool_calls + second.tool_calls}) == 12
    assert "BROKEN" not in json.dumps(server.requests[1])


def test_other_model_gets_calls_without_signed_reasoning(wire):
    with (
        OLLAMA.serve(OLLAMA.build_reply(calls=[("c1", "lookup", {"order": "A1"})])) as first,
        wire.serve() as second,
    ):
        send_request(
            wire.load_model(second),
            build_follow_up_request(send_request(load_model("ollama:other", first.root))),
        )
    request_text = json.dumps(second.requests[0])
    assert (
        "lookup" in request_text
        and "A1" in request_text
        and "done" in request_text
        and "SIGNED" not in request_text
    )


def test_lone_surrogate_is_replaced_in_request_and_reply(wire):
    with wire.serve(wire.build_reply("a\ud83d")) as server:
        assert asyncio.run(wire.load_model(server).generate("b\udc00")) == "a?"


ERROR_CASES = [
    (make_error_reply(429, retry_after=7), "rate_limit", True),
    (make_error_reply(500), "unavailable", True),
    (make_error_reply(529), "unavailable", True),
    (ScriptedReply("<h1>Bad Gateway</h1>", 502), "unavailable", True),
    (make_disconnect_reply(), "unavailable", True),
    (ScriptedReply({}), "bad_reply", True),
    (ScriptedReply([]), "bad_reply", True),
    (ScriptedReply("<html>Log in</html>"), "bad_reply", True),
    (make_error_reply(200, "upstream died"), "bad_reply", True),
    (make_error_reply(401), "auth", False),
    (make_error_reply(400, details=[{"reason": "API_KEY_INVALID"}]), "auth", False),
    (make_error_reply(404), "not_found", False),
    (make_error_reply(400), "bad_request", False),
    (make_error_reply(429, code="insufficient_quota"), "quota", False),
    (make_error_reply(429, details={"error_code": "enforced_spend_limit_reached"}), "quota", False),
    (make_error_reply(400, code="context_length_exceeded"), "context_overflow", False),
    (make_error_reply(400, type="exceed_context_size_error"), "context_overflow", False),
    (make_error_reply(400, "prompt is too long: 9 tokens > 8 maximum"), "context_overflow", False),
    (make_error_reply(400, "The input token count (9) exceeds the maximum"), "context_overflow", False),
    (ScriptedReply({"error": "the input length exceeds the context length"}, 400), "context_overflow", False),
    (ScriptedReply({"error": "m does not support tools"}, 400), "tools_unsupported", False),
    (make_error_reply(500, "tools param requires --jinja flag"), "tools_unsupported", False),
]


def test_each_error_is_classified_without_retry(wire):
    with wire.serve(*(reply for reply, _, _ in ERROR_CASES)) as server:
        model = wire.load_model(server)
        errors = [capture_error(model) for _ in ERROR_CASES]
        assert asyncio.run(model.capabilities()).native_tools is False
    assert [(error.kind, error.retryable) for error in errors] == [
        error_case[1:] for error_case in ERROR_CASES
    ]
    assert errors[0].retry_after == 7 and len(server.requests) == len(ERROR_CASES)


def test_hung_server_times_out_and_stopped_server_is_unavailable(wire):
    with wire.serve(held=True) as server:
        assert capture_error(wire.load_model(server, timeout_seconds=0.1)).kind == "timeout"
    error = capture_error(wire.load_model(server))
    assert error.kind == "unavailable" and server.root in str(error)


def test_echoed_key_is_redacted_from_errors_and_logs(wire, caplog):
    caplog.set_level(logging.INFO)
    echoing_replies = [
        make_error_reply(401, f"Bad key {API_KEY}"),
        make_error_reply(500, f"{API_KEY[:20]}..."),
        ScriptedReply(f"<p>{API_KEY}\x1b[2J</p>"),
    ]
    with wire.serve(*echoing_replies) as server:
        model = wire.load_model(server, base_url=server.root.replace("//", "//me:hunter22@"))
        output_text = "".join(
            line for _ in echoing_replies for line in traceback.format_exception(capture_error(model))
        )
    output_text += caplog.text + repr(model)
    assert "Bad key [hidden]" in output_text
    assert not any(secret in output_text for secret in (API_KEY[8:20], "hunter22", "\x1b"))


def test_one_model_supports_64_concurrent_calls(wire):
    async def run_concurrent_calls(server):
        model = wire.load_model(server)
        replies = asyncio.gather(*(model.generate("Hello") for _ in range(64)))
        await asyncio.to_thread(server.wait_for_requests, 64)
        server.release()
        return await replies

    with wire.serve(held=True) as server:
        assert asyncio.run(run_concurrent_calls(server)) == ["OK"] * 64
    assert server.max_in_flight == 64


def test_capabilities_are_probed_once_with_get(wire):
    with wire.serve() as server:
        model = wire.load_model(server)
        assert asyncio.run(model.capabilities()) == (None, True)
        probes = list(server.received)
        assert asyncio.run(model.capabilities()) == (None, True)
    assert server.received == probes and all(probe.method == "GET" for probe in probes)


@pytest.mark.parametrize(
    ("reply", "seconds"),
    [
        (ScriptedReply({}, 429, {"retry-after-ms": "1500", "Retry-After": "2"}), 1.5),
        (make_error_reply(429, details=[{"retryDelay": "41s"}]), 41),
        (make_error_reply(429, retry_after="soon"), None),
        (make_error_reply(429, retry_after="inf"), None),
    ],
)
def test_retry_after_is_parsed_in_every_format(reply, seconds):
    with ScriptedModel(reply) as server:
        assert capture_error(server.create_model()).retry_after == seconds


def test_retry_after_may_be_date():
    with ScriptedModel(
        make_error_reply(503, retry_after=formatdate(time.time() + 1000, usegmt=True))
    ) as server:
        assert 800 < capture_error(server.create_model()).retry_after <= 1000


def test_rate_limit_is_retried_before_fallback():
    with (
        ScriptedModel([make_error_reply(429, retry_after=0.6), "first"]) as first,
        ScriptedModel("second") as second,
    ):
        started_at = time.monotonic()
        assert send_request(RetryingModel(first.create_model(), second.create_model())).text == "first"
    assert time.monotonic() - started_at >= 0.6 and not second.requests


@pytest.mark.parametrize("error_reply", [make_error_reply(429, retry_after=3600), make_error_reply(401)])
def test_error_that_outlasts_deadline_uses_fallback_immediately(error_reply):
    with (
        ScriptedModel(error_reply) as first,
        ScriptedModel(["second", make_error_reply(400, "also down")]) as second,
    ):
        model = RetryingModel(first.create_model(), second.create_model())
        assert send_request(model).text == "second" and len(first.requests) == 1
        assert "scripted failure" in str(error := capture_error(model)) and "also down" in str(error)


@pytest.mark.parametrize(
    ("spec", "options", "expected_message"),
    [
        ("olama:qwen", {}, 'Did you mean "ollama"'),
        ("gpt-6", {}, "PROVIDER:NAME"),
        ("ollama:", {}, "names no model"),
        ("compatible:m", {}, "SYNAPSE_BASE_URL"),
        ("compatible:m", {"base_url": "localhost:8080"}, "not a URL"),
        ("compatible:m", {"base_url": "http://localhost:port"}, "not a URL"),
        ("openai:m", {}, "OPENAI_API_KEY"),
        ("anthropic:m", {}, "ANTHROPIC_API_KEY"),
        ("gemini:m", {}, "GEMINI_API_KEY"),
        ("openai:m", {"api_key": "sk-a\nb"}, "Copy it again"),
    ],
)
def test_invalid_setting_raises_usage_error_with_hint(spec, options, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        load_model(spec, **options)


def test_missing_extra_names_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "anthropic", None)
    with pytest.raises(UsageError, match=r"pip install 'neuron-synapse\[anthropic\]'"):
        load_model("anthropic:m", api_key=API_KEY)


def test_sdk_is_imported_at_first_call_off_event_loop():
    program = """
import asyncio, sys
from neuron_core import load_model
from neuron_core.tools import files, mcp

def watch(event, arguments):
    if event == "import" and arguments[0] in ("openai", "httpx2"):
        assert asyncio._get_running_loop() is None

model = load_model("compatible:m", sys.argv[1])
assert not sys.modules.keys() & {"openai", "httpx2", "mcp", "regex"}
sys.addaudithook(watch)
print(asyncio.run(model.generate("Hello")))
"""
    with ScriptedModel("Hi") as server:
        result = subprocess.run([sys.executable, "-c", program, server.url], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("Hi\n", "")
