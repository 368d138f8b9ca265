"""The request body that each provider is sent, and the capabilities that are read from its server."""

import asyncio
import json

import pytest

from neuron_core import load_model
from neuron_core.models import ModelError, ToolMessage, ToolSpec, UserMessage
from tests.support.chat_requests import (
    AMOUNT_SCHEMA,
    HELLO_MESSAGES,
    PAY_SCHEMA,
    PAY_TOOL,
    capture_request,
    send_chat,
)
from tests.support.scripted_model import (
    ScriptedModel,
    ScriptedReply,
    make_disconnect_reply,
    make_error_reply,
    make_text_reply,
)
from tests.support.wire_formats import ANTHROPIC, API_KEY, COMPATIBLE, GEMINI, OLLAMA, OPENAI

DESCRIBED_PROPERTIES = {"max_amount": {"type": "integer", "description": "(maximum: 100)"}}
SETTINGS = {"system": "Be brief.", "max_tokens": 50, "temperature": 0, "seed": 0, "stop": ["END"]}


def capture_second_request(wire, first_reply):
    """Return the request body that follows the two tool calls of `first_reply`, of which the second fails."""
    with wire.serve(first_reply) as server:
        model = wire.load_model(server)
        reply = send_chat(model, tools=[PAY_TOOL])
        first_call, second_call = reply.tool_calls
        results = [
            ToolMessage(call_id=first_call.id, name="pay", text="paid"),
            ToolMessage(call_id=second_call.id, name="pay", text="too much", is_error=True),
        ]
        send_chat(
            model,
            [*HELLO_MESSAGES, reply.as_message(), *results, UserMessage(text="Finish.")],
            tools=[PAY_TOOL],
        )
    return server.requests[1]


def build_two_call_reply(wire, arguments, second_id="c2", text="Paying."):
    return wire.build_reply(text, [("c1", "pay", arguments), (second_id, "pay", arguments)])


def test_compatible_sends_chat_completions():
    assert capture_request(COMPATIBLE, schema=PAY_SCHEMA, **SETTINGS) == {
        "model": "m",
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "reply", "schema": PAY_SCHEMA, "strict": True},
        },
        "max_tokens": 50,
        "temperature": 0,
        "seed": 0,
        "stop": ["END"],
    }


def test_compatible_resends_unknown_fields():
    first_reply = build_two_call_reply(COMPATIBLE, '{"max_amount":1}')
    turn = first_reply.body["choices"][0]["message"]
    turn["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": "SIGNED"}}
    _, replayed, success_result, error_result, _ = capture_second_request(COMPATIBLE, first_reply)["messages"]
    assert replayed["tool_calls"] == [{**call, "type": "function"} for call in turn["tool_calls"]]
    assert success_result == {"role": "tool", "tool_call_id": "c1", "content": "paid"}
    assert error_result["content"] == "Error: too much"


def test_compatible_omits_fields_that_server_rejected():
    def choose_reply(body):
        if "max_tokens" in body:
            return make_error_reply(
                400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead."
            )
        return (
            make_error_reply(400, "This response_format type is unavailable")
            if "response_format" in body
            else "{}"
        )

    with ScriptedModel(choose_reply) as server:
        model = server.create_model()
        assert [send_chat(model, schema=PAY_SCHEMA, max_tokens=9).text for _ in range(2)] == ["{}", "{}"]
    assert len(server.requests) == 4 and server.requests[-1]["max_completion_tokens"] == 9
    assert json.dumps(PAY_SCHEMA) in server.requests[-1]["messages"][0]["content"]


def test_excessive_max_tokens_is_not_treated_as_unsupported_field():
    with ScriptedModel(
        make_error_reply(400, "max_tokens is too large: this model supports at most 8")
    ) as server:
        with pytest.raises(ModelError, match="too large"):
            send_chat(server.create_model(), max_tokens=9)
        assert len(server.requests) == 1


def test_compatible_uses_openai_key_only_with_openai_base_url(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    with ScriptedModel() as server:
        send_chat(server.create_model())
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        send_chat(load_model("compatible:m"))
    assert [request.headers.get("authorization") for request in server.received] == [
        None,
        f"Bearer {API_KEY}",
    ]


@pytest.mark.parametrize(
    ("wire", "address_variable", "key_variable"),
    [
        (OPENAI, "OPENAI_BASE_URL", "OPENAI_API_KEY"),
        (ANTHROPIC, "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
        (GEMINI, "GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY"),
        (OLLAMA, "OLLAMA_HOST", "OLLAMA_API_KEY"),
    ],
)
def test_provider_reads_its_environment_variables(monkeypatch, wire, address_variable, key_variable):
    with wire.serve() as server:
        monkeypatch.setenv(
            address_variable, server.root.removeprefix("http://") if wire is OLLAMA else server.url
        )
        monkeypatch.setenv(key_variable, f"{API_KEY}\n")
        assert send_chat(load_model(f"{wire.name}:m")).text == "OK"
    assert any(value.endswith(API_KEY) for value in server.received[0].headers.values())


def test_base_url_may_have_credentials_query_and_full_path():
    with ScriptedModel(path="/ai/chat/completions?api-version=7") as server:
        send_chat(load_model("compatible:m", server.root.replace("//", "//me:p%40ss@") + server.path))
    assert server.received[0].headers["authorization"] == "Basic bWU6cEBzcw=="


@pytest.mark.parametrize(
    ("wire", "reply", "text"),
    [
        (COMPATIBLE, make_text_reply(None, refusal="No."), "No."),
        (
            OPENAI,
            ScriptedReply(
                {
                    "status": "completed",
                    "output": [{"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}],
                }
            ),
            "No.",
        ),
        (GEMINI, ScriptedReply({"promptFeedback": {"blockReason": "SAFETY"}}), ""),
        (GEMINI, ScriptedReply({"candidates": [{"finishReason": "RECITATION"}]}), ""),
    ],
)
def test_refusal_is_recognized_in_every_format(wire, reply, text):
    with wire.serve(reply) as server:
        model_reply = send_chat(wire.load_model(server))
    assert (model_reply.ending, model_reply.text) == ("refused", text)


def test_ollama_request_disables_truncation():
    assert capture_request(OLLAMA, schema=PAY_SCHEMA, context_tokens=8192, **SETTINGS) == {
        "model": "m",
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}],
        "format": PAY_SCHEMA,
        "options": {"num_predict": 50, "num_ctx": 8192, "temperature": 0, "seed": 0, "stop": ["END"]},
        "stream": False,
        "truncate": False,
        "shift": False,
    }


def test_ollama_gets_inlined_references_and_described_bounds():
    first_reply = build_two_call_reply(OLLAMA, {"max_amount": 1})
    body = capture_second_request(OLLAMA, first_reply)
    assert body["tools"][0]["function"]["parameters"]["properties"] == DESCRIBED_PROPERTIES
    success_result = {"role": "tool", "content": "paid", "tool_name": "pay", "tool_call_id": "c1"}
    assert body["messages"][1:3] == [first_reply.body["message"], success_result]


def test_recursive_schema_is_inlined_once():
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}
    tool_spec = ToolSpec(name="walk", parameters={"$ref": "#/$defs/Node", "$defs": {"Node": node}})
    parameters = capture_request(OLLAMA, tools=[tool_spec])["tools"][0]["function"]["parameters"]
    assert parameters == {"type": "object", "properties": {"next": {}}}


@pytest.mark.parametrize(
    ("wire", "fields"),
    [
        *((wire, {"tools": [PAY_TOOL], "schema": PAY_SCHEMA}) for wire in (COMPATIBLE, OLLAMA, GEMINI)),
        (OPENAI, {"schema": {"type": "array"}}),
        (ANTHROPIC, {"schema": {"type": "object"}}),
    ],
)
def test_unenforceable_schema_moves_to_prompt(wire, fields):
    request_text = json.dumps(capture_request(wire, **fields))
    assert (
        "matching this schema" in request_text
        and "format" not in request_text
        and "responseJsonSchema" not in request_text
    )


def test_openai_stores_nothing_and_is_strict_only_where_the_schema_allows():
    assert capture_request(OPENAI, schema=PAY_SCHEMA, tools=[PAY_TOOL], **SETTINGS) == {
        "model": "m",
        "instructions": "Be brief.",
        "input": [{"role": "user", "content": "Hello"}],
        "tools": [
            {
                "type": "function",
                "name": "pay",
                "description": "Pay.",
                "parameters": PAY_SCHEMA,
                "strict": False,
            }
        ],
        "text": {"format": {"type": "json_schema", "name": "reply", "schema": PAY_SCHEMA, "strict": True}},
        "max_output_tokens": 50,
        "temperature": 0,
        "store": False,
    }
    assert capture_request(OPENAI, schema={**PAY_SCHEMA, "required": []})["text"]["format"]["strict"] is False


def test_openai_gets_every_output_item_back():
    first_reply = build_two_call_reply(OPENAI, '{"max_amount":1}')
    items = capture_second_request(OPENAI, first_reply)["input"]
    assert items[1:5] == first_reply.body["output"]
    assert items[5] == {"type": "function_call_output", "call_id": "c1", "output": "paid"}


@pytest.mark.parametrize("wire", [OPENAI, COMPATIBLE])
def test_rejected_temperature_is_omitted(wire):
    with wire.serve(
        make_error_reply(400, "Unsupported parameter: 'temperature' is not supported."),
        wire.build_reply("OK"),
    ) as server:
        model = wire.load_model(server)
        assert [send_chat(model, temperature=0).text for _ in range(2)] == ["OK", "OK"]
    assert ["temperature" in body for body in server.requests] == [True, False, False]


def test_claude_gets_no_sampling_settings_and_a_schema_without_bounds():
    schema = {
        "type": "object",
        "properties": DESCRIBED_PROPERTIES,
        "required": ["max_amount"],
        "additionalProperties": False,
    }
    assert capture_request(ANTHROPIC, schema=PAY_SCHEMA, tools=[PAY_TOOL], **SETTINGS) == {
        "model": "m",
        "system": "Be brief.",
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
        "tools": [{"name": "pay", "description": "Pay.", "input_schema": PAY_SCHEMA}],
        "output_config": {"format": {"type": "json_schema", "schema": schema}},
        "max_tokens": 50,
        "stop_sequences": ["END"],
    }
    assert capture_request(ANTHROPIC)["max_tokens"] == 8192
    assert capture_request(ANTHROPIC, max_tokens=32_000)["max_tokens"] == 32_000


def test_claude_gets_its_thinking_back_and_all_results_in_one_message():
    first_reply = build_two_call_reply(ANTHROPIC, {"max_amount": 1}, text="")
    thinking, _empty, *calls = first_reply.body["content"]
    _, replayed, results = capture_second_request(ANTHROPIC, first_reply)["messages"]
    assert replayed == {"role": "assistant", "content": [thinking, *calls]}
    assert results["content"] == [
        {"type": "tool_result", "tool_use_id": "c1", "content": "paid", "is_error": False},
        {"type": "tool_result", "tool_use_id": "c2", "content": "too much", "is_error": True},
        {"type": "text", "text": "Finish."},
    ]


def test_gemini_gets_json_schema_and_not_the_openapi_subset():
    inlined = {key: value for key, value in PAY_SCHEMA.items() if key != "$defs"} | {
        "properties": {"max_amount": AMOUNT_SCHEMA}
    }
    assert capture_request(GEMINI, schema=PAY_SCHEMA, **SETTINGS) == {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": [{"role": "user", "parts": [{"text": "Hello"}]}],
        "generationConfig": {
            "maxOutputTokens": 50,
            "temperature": 0,
            "seed": 0,
            "stopSequences": ["END"],
            "responseMimeType": "application/json",
            "responseJsonSchema": inlined,
        },
    }
    declared = {"name": "pay", "description": "Pay.", "parametersJsonSchema": PAY_SCHEMA}
    assert capture_request(GEMINI, tools=[PAY_TOOL])["tools"] == [{"functionDeclarations": [declared]}]


def test_gemini_gets_back_its_signatures_and_only_its_own_ids():
    first_reply = build_two_call_reply(GEMINI, {"max_amount": 1}, second_id=None)
    _, replayed, results = capture_second_request(GEMINI, first_reply)["contents"]
    assert replayed == first_reply.body["candidates"][0]["content"]
    assert [part["functionResponse"] for part in results["parts"][:2]] == [
        {"name": "pay", "response": {"output": "paid"}, "id": "c1"},
        {"name": "pay", "response": {"error": "too much"}},
    ]


def test_gemini_gets_placeholder_signature_for_foreign_call():
    with OLLAMA.serve(build_two_call_reply(OLLAMA, {})) as server:
        turn = send_chat(OLLAMA.load_model(server)).as_message()
    parts = capture_request(GEMINI, messages=[*HELLO_MESSAGES, turn])["contents"][1]["parts"]
    assert parts[1]["thoughtSignature"] == "skip_thought_signature_validator"


def test_geminis_latest_aliases_use_the_beta_api():
    with ScriptedModel(
        GEMINI.build_reply("OK"), path="/v1beta/models/flash-latest:generateContent"
    ) as server:
        assert send_chat(load_model("gemini:flash-latest", server.root, API_KEY)).text == "OK"


RUNNING_MODELS = {
    "models": [{"name": "other:latest", "context_length": 9}, {"name": "m:latest", "context_length": 2048}]
}
LLAMA_CPP_PROPS = {
    "default_generation_settings": {"n_ctx": 256},
    "chat_template_caps": {"supports_tools": False},
}


@pytest.mark.parametrize(
    ("wire", "pages", "expected"),
    [
        (COMPATIBLE, {"/props": LLAMA_CPP_PROPS}, (256, False)),
        (COMPATIBLE, {"/v1/models": {"data": [{"id": "m", "max_model_len": 8192}]}}, (8192, True)),
        (COMPATIBLE, {"/api/ps": RUNNING_MODELS}, (2048, True)),
        (
            COMPATIBLE,
            {
                "/props": "<html>",
                "/v1/models": {"data": [3]},
                "/api/ps": [],
                "/api/tags": make_disconnect_reply(),
            },
            (None, True),
        ),
        (COMPATIBLE, {"/props": ScriptedReply(LLAMA_CPP_PROPS, delay=600)}, (None, True)),
        (
            OLLAMA,
            {
                "/api/ps": RUNNING_MODELS,
                "/api/tags": {"models": [{"name": "m", "capabilities": ["completion"]}]},
            },
            (2048, False),
        ),
        (ANTHROPIC, {"/v1/models/m": {"max_input_tokens": 200_000}}, (200_000, True)),
        (GEMINI, {"/v1/models/m": {"inputTokenLimit": 32_768}}, (32_768, True)),
    ],
)
def test_capabilities_come_from_server(wire, pages, expected):
    with wire.serve(pages=pages) as server:
        assert asyncio.run(wire.load_model(server).capabilities()) == expected
    assert all(any(API_KEY in value for value in request.headers.values()) for request in server.received)


def test_ollama_context_size_is_probed_again_after_first_call():
    with OLLAMA.serve() as server:
        model = OLLAMA.load_model(server)
        assert asyncio.run(model.capabilities()).context_tokens is None
        server.pages["/api/ps"] = RUNNING_MODELS
        send_chat(model)
        assert asyncio.run(model.capabilities()).context_tokens == 2048
