"""Schemas for local servers' grammar compilers, and each provider's thinking and tool choice fields."""

import json

import pytest

from neuron_core import Engine, NeuroPlanner
from neuron_core.models import ToolSpec
from solvers.formalization import prompts
from tests.support.chat_requests import PAY_TOOL, capture_request
from tests.support.engine_runs import run_engine
from tests.support.wire_formats import ANTHROPIC, COMPATIBLE, GEMINI, OLLAMA, OPENAI

UNCOMPILABLE_SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": r"\d{3}"},
        "essay": {"type": "string", "maxLength": 2000},
        "note": {"description": "Anything."},
        "free": True,
    },
}


def assert_schema_is_compilable(schema):
    code, essay, note, free = schema["properties"].values()
    assert code == {"type": "string", "description": r'(pattern: "\\d{3}")'}
    assert essay == {"type": "string", "description": "(maxLength: 2000)"}
    assert {"type": "null"} in note["anyOf"] and {"type": "object"} in free["anyOf"]


def test_local_servers_get_only_compilable_keywords():
    assert_schema_is_compilable(capture_request(OLLAMA, schema=UNCOMPILABLE_SCHEMA)["format"])
    assert_schema_is_compilable(
        capture_request(COMPATIBLE, schema=UNCOMPILABLE_SCHEMA)["response_format"]["json_schema"]["schema"]
    )
    (tool_definition,) = capture_request(
        COMPATIBLE, tools=[ToolSpec(name="t", parameters=UNCOMPILABLE_SCHEMA)]
    )["tools"]
    assert_schema_is_compilable(tool_definition["function"]["parameters"])


@pytest.mark.parametrize(
    ("pattern", "is_kept"),
    [
        *((p, True) for p in ("^[A-Z]{2}-[0-9]+$", "^(ab|c[.]?)+(,[-+*/^]{1,3})*$", "^((a?b){2}x)?y$")),
        *((p, False) for p in (r"^\d+$", "[0-9]+", "^a|b$", "^.*$", "^[^a]$", "^[ -~]$", "^(?:a)$", "^a+?$")),
        *((p, False) for p in ("^(a*)*$", "^((a?)(b?))+$", "^a{201}$", "^((a{99})b){99}$", "^(a|)$", "^(a$")),
    ],
)
def test_pattern_is_kept_if_it_compiles(pattern, is_kept):
    assert (
        "pattern" in capture_request(OLLAMA, schema={"type": "string", "pattern": pattern})["format"]
    ) == is_kept


@pytest.mark.parametrize(
    "prompt", [prompts.build_equations_prompt("1 + 1?", "", 0), prompts.build_logic_prompt("Who won?", "", 0)]
)
def test_formalization_schemas_are_sent_unchanged(prompt):
    assert capture_request(OLLAMA, schema=prompt.schema)["format"] == prompt.schema


def test_adapted_schema_accepts_all_valid_values():
    schema = {"type": "object", "patternProperties": {"^x": {}}, "additionalProperties": False}
    assert capture_request(OLLAMA, schema=schema)["format"].keys() == {"type", "description"}


def test_boolean_schemas_are_removed():
    schema = {"type": "array", "prefixItems": [True], "items": {"anyOf": [False, {"$ref": "#/$defs/free"}]}}
    schema_text = json.dumps(capture_request(OLLAMA, schema={**schema, "$defs": {"free": True}})["format"])
    assert (
        "true" not in schema_text and "false" not in schema_text and '"$ref": "#/$defs/free"' in schema_text
    )


def test_rules_enforce_dropped_constraints():
    with OLLAMA.serve(*(OLLAMA.build_reply(json.dumps({"code": code})) for code in ("abc", "123"))) as server:
        run = run_engine(Engine(NeuroPlanner(OLLAMA.load_model(server), output_schema=UNCOMPILABLE_SCHEMA)))
    assert (run.rejection_codes, run.envelope.output) == (["output_schema_error"], {"code": "123"})


def test_long_input_is_sent_when_context_size_is_unknown():
    with OLLAMA.serve(pages={"/api/ps": {"models": []}}) as server:
        run = run_engine(Engine(NeuroPlanner(OLLAMA.load_model(server))), {"text": "word " * 9000})
    assert (run.envelope.output, server.requests[0]["truncate"]) == ({"text": "OK"}, False)


@pytest.mark.parametrize(
    ("wire", "field", "disabled_value"),
    [
        (OLLAMA, "think", False),
        (COMPATIBLE, "chat_template_kwargs", {"enable_thinking": False}),
        (OPENAI, "reasoning", {"effort": "none"}),
        (ANTHROPIC, "thinking", {"type": "disabled"}),
        (GEMINI, "generationConfig", {"thinkingConfig": {"thinkingBudget": 0}}),
    ],
)
def test_thinking_field_is_sent_only_when_set(wire, field, disabled_value):
    assert capture_request(wire).get(field) in (None, {})
    assert (
        capture_request(wire, thinking=False)[field]
        == disabled_value
        != capture_request(wire, thinking=True)[field]
    )


def test_must_call_uses_each_providers_tool_choice():
    fields = {"tools": [PAY_TOOL, ToolSpec(name="other")], "must_call": ["pay"]}
    assert capture_request(OPENAI, **fields)["tool_choice"] == {"type": "function", "name": "pay"}
    assert capture_request(GEMINI, **fields)["toolConfig"]["functionCallingConfig"][
        "allowedFunctionNames"
    ] == ["pay"]
    (call,) = capture_request(OLLAMA, **fields)["format"]["anyOf"]
    assert call["properties"]["name"] == {"enum": ["pay"]}
    assert "tool_choice" not in capture_request(ANTHROPIC, **fields)
