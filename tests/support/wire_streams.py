"""Splits the response bodies of `wire_formats` into the chunks that each provider's servers stream."""

import dataclasses
import json

from tests.support.scripted_model import ScriptedReply, StreamedBody


def split_text(text):
    """Split `text` into fragments of three characters."""
    return [text[start : start + 3] for start in range(0, len(text), 3)]


def iter_compatible_chunks(body):
    def build_chunk(delta, reason=None):
        return {"object": "chat.completion.chunk", "choices": [{"delta": delta, "finish_reason": reason}]}

    (choice,) = body["choices"]
    yield build_chunk({"role": "assistant", "content": ""})
    yield from (build_chunk({"content": fragment}) for fragment in split_text(choice["message"]["content"]))
    for index, call in enumerate(choice["message"]["tool_calls"]):
        function = call["function"]
        yield build_chunk(
            {"tool_calls": [{**call, "index": index, "function": {**function, "arguments": ""}}]}
        )
        for fragment in split_text(function["arguments"]):
            yield build_chunk({"tool_calls": [{"index": index, "function": {"arguments": fragment}}]})
    yield build_chunk({}, choice["finish_reason"])
    yield from ({"choices": [], "usage": body["usage"]}, "[DONE]")


def iter_ollama_chunks(body):
    def build_chunk(**fields):
        return {"message": {"role": "assistant", "content": "", **fields}, "done": False}

    message = body["message"]
    yield from (build_chunk(thinking=fragment) for fragment in split_text(message["thinking"]))
    yield from (build_chunk(content=fragment) for fragment in split_text(message["content"]))
    yield from (build_chunk(tool_calls=[call]) for call in message["tool_calls"])
    yield {**body, "message": build_chunk()["message"]}


def iter_openai_chunks(body):
    yield {"type": "response.created", "response": {"status": "in_progress", "output": []}}
    yield {"type": "response.reasoning_summary_text.delta", "delta": "Thinking."}
    for index, item in enumerate(body["output"]):
        texts = [part["text"] for part in item.get("content", ())]
        for kind, text in (
            ("output_text", "".join(texts)),
            ("function_call_arguments", item.get("arguments")),
        ):
            for fragment in split_text(text or ""):
                yield {"type": f"response.{kind}.delta", "output_index": index, "delta": fragment}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{body['status']}", "response": body}


def iter_anthropic_chunks(body):
    usage = {**body["usage"], "output_tokens": 1}
    yield {"type": "message_start", "message": {"content": [], "stop_reason": None, "usage": usage}}
    yield {"type": "ping"}
    for index, block in enumerate(body["content"]):
        field, empty_value, delta_type, delta_key = {
            "thinking": ("signature", "", "signature_delta", "signature"),
            "text": ("text", "", "text_delta", "text"),
            "tool_use": ("input", {}, "input_json_delta", "partial_json"),
        }[block["type"]]
        yield {"type": "content_block_start", "index": index, "content_block": {**block, field: empty_value}}
        value = block[field]
        for fragment in (
            [value]
            if delta_key == "signature"
            else split_text(value if delta_key == "text" else json.dumps(value))
        ):
            yield {
                "type": "content_block_delta",
                "index": index,
                "delta": {"type": delta_type, delta_key: fragment},
            }
        yield {"type": "content_block_stop", "index": index}
    final_delta = {"stop_reason": body["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": final_delta, "usage": {"input_tokens": None, "output_tokens": 5}}
    yield {"type": "message_stop"}


def iter_gemini_chunks(body):
    def build_chunk(*parts, **fields):
        return {"candidates": [{"content": {"role": "model", "parts": parts}, **fields}]}

    (candidate,) = body["candidates"]
    for part in candidate["content"]["parts"]:
        parts = (
            [{**part, "text": fragment} for fragment in split_text(part["text"])]
            if "text" in part
            else [part]
        )
        yield from (
            {**build_chunk(fragment_part), "usageMetadata": {"promptTokenCount": 10}}
            for fragment_part in parts
        )
    yield {**build_chunk(finishReason=candidate["finishReason"]), "usageMetadata": body["usageMetadata"]}


_CHUNK_GENERATORS = {
    "compatible": iter_compatible_chunks,
    "ollama": iter_ollama_chunks,
    "openai": iter_openai_chunks,
    "anthropic": iter_anthropic_chunks,
    "gemini": iter_gemini_chunks,
}


def to_streamed_reply(wire, reply):
    """Return the scripted `reply` as a stream in the format of `wire`."""
    content_type = "application/x-ndjson" if wire.name == "ollama" else "text/event-stream"
    return ScriptedReply(StreamedBody(list(_CHUNK_GENERATORS[wire.name](reply.body)), content_type))


def to_streaming_format(wire):
    """Return a copy of `wire` whose path is that of the provider's streaming endpoint."""
    path = wire.path.replace(":generateContent", ":streamGenerateContent?alt=sse")
    return dataclasses.replace(wire, path=path)
