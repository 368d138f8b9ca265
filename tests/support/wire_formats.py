"""Each provider's response bodies, as its servers send them, and a scripted server for each provider.

Each `build_*_body` function takes the reply's text, its tool calls as (id, name, arguments), and the
provider's finish reason.
"""

from collections.abc import Callable
from dataclasses import dataclass

from neuron_core import load_model
from tests.support.scripted_model import ScriptedModel, ScriptedReply

API_KEY = "sk-test-7Qm2Xv9LpR4tZ8nB1cK6"


def build_compatible_body(text, calls, reason):
    raw_calls = [
        {"id": call_id, "function": {"name": name, "arguments": arguments}}
        for call_id, name, arguments in calls
    ]
    choice = {
        "message": {"role": "assistant", "content": text, "tool_calls": raw_calls},
        "finish_reason": reason,
    }
    return {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 5}}


def build_ollama_body(text, calls, reason):
    raw_calls = [
        {"id": call_id, "function": {"name": name, "arguments": arguments}}
        for call_id, name, arguments in calls
    ]
    message = {"role": "assistant", "content": text, "tool_calls": raw_calls, "thinking": "SIGNED"}
    return {"message": message, "done": True, "done_reason": reason, "prompt_eval_count": 10, "eval_count": 5}


def build_openai_body(text, calls, reason):
    output = [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "SIGNED"},
        {
            "type": "message",
            "role": "assistant",
            "phase": "final_answer",
            "content": [{"type": "output_text", "text": text}],
        },
        *(
            {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}
            for call_id, name, arguments in calls
        ),
    ]
    status = {"status": "incomplete", "incomplete_details": {"reason": reason}} if reason else {}
    return {
        "status": "completed",
        "error": None,
        "output": output,
        "usage": {"input_tokens": 10, "output_tokens": 5},
        **status,
    }


def build_anthropic_body(text, calls, reason):
    content = [
        {"type": "thinking", "thinking": "", "signature": "SIGNED"},
        {"type": "text", "text": text},
        *(
            {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
            for call_id, name, arguments in calls
        ),
    ]
    usage = {
        "input_tokens": 1,
        "cache_creation_input_tokens": 2,
        "cache_read_input_tokens": 7,
        "output_tokens": 5,
    }
    return {"type": "message", "content": content, "stop_reason": reason, "usage": usage}


def build_gemini_body(text, calls, reason):
    raw_calls = [
        {"functionCall": {"name": name, "args": arguments, **({"id": call_id} if call_id else {})}}
        for call_id, name, arguments in calls
    ]
    for part in raw_calls[:1]:
        part["thoughtSignature"] = "SIGNED+/8="
    parts = [{"text": "Thinking.", "thought": True}, {"text": text}, *raw_calls]
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 2, "thoughtsTokenCount": 3}
    return {
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": reason}],
        "usageMetadata": usage,
    }


@dataclass
class WireFormat:
    """One provider's HTTP API.

    Attributes:
        name: The provider's name.
        build_body: Builds a response body.
        path: The path of the chat endpoint.
        stop_reason: The provider's finish reason for a normal end.
        truncated_reason: Its finish reason for a reply that reached the token limit.
        refused_reason: Its finish reason for a refusal, if it has one.
    """

    name: str
    build_body: Callable
    path: str
    stop_reason: str | None
    truncated_reason: str
    refused_reason: str | None

    def build_reply(self, text="", calls=(), reason=None):
        """Return a scripted reply with `text`, the tool `calls`, and the finish `reason` or a normal end."""
        return ScriptedReply(self.build_body(text, calls, reason or self.stop_reason))

    def serve(self, *script, **options):
        """Return a server that sends the replies in `script`, or "OK". `options` go to `ScriptedModel`."""
        return ScriptedModel(script or [self.build_reply("OK")], path=self.path, **options)

    def load_model(self, server, **options):
        """Return this provider's model for `server`. `options` override the arguments of `load_model`."""
        return load_model(f"{self.name}:m", **{"base_url": server.root, "api_key": API_KEY, **options})


COMPATIBLE = WireFormat(
    "compatible", build_compatible_body, "/v1/chat/completions", "stop", "length", "content_filter"
)
OLLAMA = WireFormat("ollama", build_ollama_body, "/api/chat", "stop", "length", None)
OPENAI = WireFormat("openai", build_openai_body, "/v1/responses", None, "max_output_tokens", "content_filter")
ANTHROPIC = WireFormat("anthropic", build_anthropic_body, "/v1/messages", "end_turn", "max_tokens", "refusal")
GEMINI = WireFormat(
    "gemini", build_gemini_body, "/v1/models/m:generateContent", "STOP", "MAX_TOKENS", "SAFETY"
)
WIRE_FORMATS = [COMPATIBLE, OLLAMA, OPENAI, ANTHROPIC, GEMINI]
