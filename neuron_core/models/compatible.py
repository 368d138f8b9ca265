"""The provider "compatible": any server with OpenAI's Chat Completions API, such as llama.cpp or vLLM."""

import asyncio
import json
import os
from typing import Any

lazy from openai import AsyncOpenAI, omit

from neuron_core.errors import UsageError
from neuron_core.models import schema_transforms
from neuron_core.models.base import (
    Capabilities,
    ChatRequest,
    ErrorKind,
    FinishReason,
    Message,
    ModelReply,
    ToolMessage,
    ToolSpec,
    Traits,
    UserMessage,
)
from neuron_core.models.capability_discovery import (
    find_model_entry,
    get_nested,
    parse_ollama_capabilities,
    pick_context_size,
)
from neuron_core.models.remote import RemoteModel, drop_unset
from neuron_core.models.streaming import Chunk, StreamRequest, merge_delta
from neuron_core.models.turns import (
    ReplyBuilder,
    format_tool_result,
    get_raw_turn,
    parse_usage,
    serialize_arguments,
    to_wire_name,
)

# An alias is evaluated lazily, so naming it in the base class does not trigger the import.
type _Client = AsyncOpenAI

_FINISH_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(("stop", "tool_calls", "eos", "eos_token", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("length", "model_length", "max_tokens"), "truncated"),
    "content_filter": "refused",
}


class CompatibleModel(RemoteModel[_Client]):
    """A model on a self-hosted server or a gateway. It has no default URL."""

    provider = "compatible"
    default_base_url = ""
    base_url_variable = "OPENAI_BASE_URL"
    traits = Traits(self_hosted=True)
    optional_fields = (
        "temperature",
        "seed",
        "stop",
        "max_tokens",
        "response_format",
        "tool_choice",
        "chat_template_kwargs",
        "stream_options",
    )

    def __init__(
        self, model: str, *, base_url: str | None, api_key: str | None, timeout_seconds: float
    ) -> None:
        environment_url = os.environ.get(self.base_url_variable)
        if not (base_url or environment_url):
            raise UsageError(
                f"compatible:{model} needs its server's address. "
                "Set SYNAPSE_BASE_URL or base_url, such as http://127.0.0.1:8080/v1."
            )
        # Use OPENAI_API_KEY only with OPENAI_BASE_URL, so that the key never reaches another server.
        if not api_key and base_url in (None, "", environment_url):
            api_key = os.environ.get("OPENAI_API_KEY")
        super().__init__(model, base_url=base_url, api_key=api_key, timeout_seconds=timeout_seconds)
        self._endpoint.url = self._endpoint.url.removesuffix("/chat/completions")
        self._endpoint.set_default_path("/v1")

    def _create_client(self, http_client: Any) -> AsyncOpenAI:
        return AsyncOpenAI(
            api_key="unset",
            base_url=self._endpoint.url,
            default_query=self._endpoint.query,
            max_retries=0,
            http_client=http_client,
        )

    def _build_body(self, request: ChatRequest) -> dict[str, Any]:
        # A grammar for the reply would prevent the model from generating a tool call.
        if request.tools or "response_format" in self._rejected_fields:
            request = schema_transforms.move_schema_to_prompt(request)
        # Local servers read only `max_tokens`. OpenAI's newer models accept only `max_completion_tokens`.
        limit_field = "max_completion_tokens" if "max_tokens" in self._rejected_fields else "max_tokens"
        system = [{"role": "system", "content": request.system}] if request.system else []
        body = drop_unset(
            model=self._model_name,
            messages=[*system, *map(self._convert_message, request.messages)],
            tools=[{"type": "function", "function": _convert_tool(tool)} for tool in request.tools],
            # llama.cpp accepts no tool name here, so the planner narrows `tools` instead.
            tool_choice="required" if request.must_call else None,
            chat_template_kwargs=drop_unset(enable_thinking=request.thinking),
            temperature=request.temperature,
            seed=request.seed,
            stop=request.stop,
            **{limit_field: request.max_tokens},
        )
        if schema := request.reply_schema and schema_transforms.adapt_for_grammar(request.reply_schema):
            json_schema = {"name": "reply", "schema": schema, "strict": schema_transforms.is_strict(schema)}
            body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        return body

    def _convert_message(self, message: Message) -> Any:
        if isinstance(message, UserMessage):
            return {"role": "user", "content": message.text}
        if isinstance(message, ToolMessage):
            return {"role": "tool", "tool_call_id": message.call_id, "content": format_tool_result(message)}
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": to_wire_name(call.name), "arguments": json.dumps(call.arguments)},
            }
            for call in message.tool_calls
        ]
        converted = {"role": "assistant", "content": message.text, **drop_unset(tool_calls=calls)}
        return get_raw_turn(self.name, message) or converted

    async def _send_request(self, client: AsyncOpenAI, body: dict[str, Any]) -> str:
        omitted_headers = dict.fromkeys(("Authorization", "OpenAI-Organization", "OpenAI-Project"), omit)
        headers: dict[str, Any] = {**omitted_headers, **self._endpoint.headers}
        return await client.post("/chat/completions", cast_to=str, body=body, options={"headers": headers})

    def _build_stream_request(self, client: AsyncOpenAI) -> StreamRequest:
        fields = {"stream": True, "stream_options": {"include_usage": True}}
        return StreamRequest(f"{self._endpoint.url}/chat/completions", self._endpoint.headers, fields)

    def _merge_chunk(self, body: Chunk, chunk: Chunk) -> str:
        merged_choice = body.setdefault("choices", [{"message": {}}])[0]
        choice = (chunk.get("choices") or [{}])[0]
        delta = choice.get("delta") or {}
        for call_delta in delta.pop("tool_calls", None) or ():
            _merge_call_delta(merged_choice["message"].setdefault("tool_calls", []), call_delta)
        choice_delta = {"message": delta, "finish_reason": choice.get("finish_reason")}
        merge_delta(merged_choice, choice_delta, replaced_keys=("role", "finish_reason"))
        merge_delta(body, {"usage": chunk.get("usage")})
        return delta.get("content", "")  # type: ignore[no-any-return]

    def _is_complete(self, body: Chunk) -> bool:
        return any(choice["finish_reason"] for choice in body.get("choices", ()))

    def _parse_reply(self, body: dict[str, Any], builder: ReplyBuilder) -> ModelReply:
        choice = body["choices"][0]
        raw_turn = {**choice["message"], "role": "assistant"}
        for raw_call in raw_turn.get("tool_calls") or ():
            function = raw_call["function"]
            call = builder.add_call(raw_call.get("id"), function.get("name"), function.get("arguments"))
            function.update(
                name=to_wire_name(call.name), arguments=serialize_arguments(call, function.get("arguments"))
            )
            raw_call.update(id=call.id, type="function")
            raw_call.pop("index", None)
        if not raw_turn.get("tool_calls"):
            raw_turn.pop("tool_calls", None)
        text = raw_turn.get("content") or ""
        if isinstance(text, list):
            text = "".join(part["text"] for part in text if part.get("type") == "text")
        finish_reason = _FINISH_REASONS.get(choice.get("finish_reason"), "unknown")
        if raw_turn.get("refusal"):
            text, finish_reason = raw_turn["refusal"], "refused"
        usage = parse_usage(
            get_nested(body, "usage", "prompt_tokens"), get_nested(body, "usage", "completion_tokens")
        )
        return builder.build_reply(text, finish_reason, usage, raw_turn)

    async def _probe_capabilities(self, client: AsyncOpenAI) -> Capabilities:
        url = self._endpoint.url
        root_url = url.removesuffix("/v1")
        probe_urls = (f"{url}/models", f"{root_url}/props", f"{root_url}/api/ps", f"{root_url}/api/tags")
        model_list, llama_cpp_props, running_models, installed_models = await asyncio.gather(
            *map(self._endpoint.fetch_json, probe_urls)
        )
        model_entry = find_model_entry(get_nested(model_list, "data"), "id", self._model_name)
        ollama_capabilities = parse_ollama_capabilities(self._model_name, running_models, installed_models)
        context_tokens = pick_context_size(
            get_nested(llama_cpp_props, "default_generation_settings", "n_ctx"),
            ollama_capabilities.context_tokens,
            get_nested(model_entry, "meta", "n_ctx"),
            *(
                get_nested(model_entry, field)
                for field in ("max_model_len", "context_length", "context_window")
            ),
        )
        ignores_tools = get_nested(llama_cpp_props, "chat_template_caps", "supports_tools") is False
        return Capabilities(context_tokens, ollama_capabilities.native_tools and not ignores_tools)

    def _get_hint(self, kind: ErrorKind) -> str:
        if kind in ("not_found", "bad_reply") and not self._endpoint.url.endswith("/v1"):
            return "Check the model's name and the server's address, which usually ends in /v1."
        return super()._get_hint(kind)


def _merge_call_delta(calls: list[Chunk], delta: Chunk) -> None:
    """Merge a streamed tool call's `delta` into `calls`, or append it as a new call.

    Some servers give every call the same index, or none, so a new id also starts a new call.
    """
    calls_at_index = (call for call in reversed(calls) if call.get("index") == delta.get("index"))
    if (call := next(calls_at_index, None)) and delta.get("id") in (None, "", call.get("id")):
        merge_delta(call, delta, replaced_keys=("id", "type", "name"))
    else:
        calls.append(delta)


def _convert_tool(tool: ToolSpec) -> dict[str, Any]:
    parameters = schema_transforms.adapt_for_grammar({"type": "object", **tool.parameters})
    return {"name": to_wire_name(tool.name), "description": tool.description, "parameters": parameters}
