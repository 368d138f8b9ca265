"""The provider "ollama". It uses Ollama's native API, the only one that can disable silent truncation."""

import asyncio
import os
from typing import Any

lazy from httpx2 import AsyncClient

from neuron_core.models import schema_transforms
from neuron_core.models.base import (
    Capabilities,
    ChatRequest,
    ErrorKind,
    FinishReason,
    Message,
    ModelReply,
    ToolMessage,
    Traits,
    UserMessage,
)
from neuron_core.models.capability_discovery import get_nested, parse_ollama_capabilities
from neuron_core.models.remote import RemoteModel, drop_unset
from neuron_core.models.streaming import Chunk, StreamRequest, merge_delta
from neuron_core.models.turns import ReplyBuilder, format_tool_result, get_raw_turn, parse_usage, to_wire_name

# An alias is evaluated lazily, so naming it in the base class does not trigger the import.
type _Client = AsyncClient

_FINISH_REASONS: dict[str, FinishReason] = {"stop": "stop", "length": "truncated"}


class OllamaModel(RemoteModel[_Client]):
    """A model on an Ollama server. It needs no SDK."""

    provider = "ollama"
    default_base_url = "http://127.0.0.1:11434"
    base_url_variable = "OLLAMA_HOST"
    traits = Traits(sets_window=True, self_hosted=True)

    def __init__(
        self, model: str, *, base_url: str | None, api_key: str | None, timeout_seconds: float
    ) -> None:
        url = (base_url or os.environ.get(self.base_url_variable, "")).strip()
        if url and "://" not in url:
            # OLLAMA_HOST usually has no scheme: it is a host, a host and a port, or only a port.
            host, slash, path = url.partition("/")
            port = "" if ":" in host.rpartition("]")[2] else ":11434"
            url = f"http://{'127.0.0.1' if host.startswith(':') else ''}{host}{port}{slash}{path}"
        api_key = api_key or os.environ.get("OLLAMA_API_KEY")
        super().__init__(model, base_url=url, api_key=api_key, timeout_seconds=timeout_seconds)
        for suffix in ("/v1", "/api/chat", "/api"):
            self._endpoint.url = self._endpoint.url.removesuffix(suffix)

    def _create_client(self, http_client: AsyncClient) -> AsyncClient:
        return http_client

    def _build_body(self, request: ChatRequest) -> dict[str, Any]:
        # A grammar for the reply would prevent the model from generating a tool call.
        if request.tools:
            request = schema_transforms.move_schema_to_prompt(request)
        schema = request.reply_schema
        if request.must_call:  # Ollama has no `tool_choice`, so a grammar forces the call's JSON.
            required_tools = (tool for tool in request.tools if tool.name in request.must_call)
            calls = (
                schema_transforms.build_call_properties(to_wire_name(tool.name), tool.parameters)
                for tool in required_tools
            )
            schema = {"anyOf": [schema_transforms.build_closed_object(**fields) for fields in calls]}
        system = [{"role": "system", "content": request.system}] if request.system else []
        functions = [
            {
                "name": to_wire_name(tool.name),
                "description": tool.description,
                "parameters": schema_transforms.adapt_for_ollama_tool(tool.parameters),
            }
            for tool in request.tools
        ]
        return drop_unset(
            model=self._model_name,
            messages=[*system, *map(self._convert_message, request.messages)],
            tools=[{"type": "function", "function": function} for function in functions],
            format=schema and schema_transforms.adapt_for_grammar(schema),
            think=request.thinking,
            options=drop_unset(
                num_predict=request.max_tokens,
                num_ctx=request.context_tokens,
                temperature=request.temperature,
                seed=request.seed,
                stop=request.stop,
            ),
            stream=False,
            # If enabled, these drop the oldest messages, including the task, and still return status 200.
            truncate=False,
            shift=False,
        )

    def _convert_message(self, message: Message) -> Any:
        if isinstance(message, UserMessage):
            return {"role": "user", "content": message.text}
        if isinstance(message, ToolMessage):
            call_fields = {"tool_name": to_wire_name(message.name), "tool_call_id": message.call_id}
            return {"role": "tool", "content": format_tool_result(message), **call_fields}
        calls = [
            {"id": call.id, "function": {"name": to_wire_name(call.name), "arguments": call.arguments}}
            for call in message.tool_calls
        ]
        converted = {"role": "assistant", "content": message.text, **drop_unset(tool_calls=calls)}
        return get_raw_turn(self.name, message) or converted

    async def _send_request(self, client: AsyncClient, body: dict[str, Any]) -> str:
        endpoint = self._endpoint
        response = await client.post(
            f"{endpoint.url}/api/chat", json=body, headers=endpoint.headers, params=endpoint.query
        )
        return response.raise_for_status().text

    def _build_stream_request(self, client: AsyncClient) -> StreamRequest:
        return StreamRequest(f"{self._endpoint.url}/api/chat", self._endpoint.headers, {"stream": True})

    def _merge_chunk(self, body: Chunk, chunk: Chunk) -> str:
        text: str = get_nested(chunk, "message", "content")
        merge_delta(body, chunk, replaced_keys=("model", "created_at", "role"))
        return text

    def _is_complete(self, body: Chunk) -> bool:
        return bool(body.get("done"))

    def _parse_reply(self, body: dict[str, Any], builder: ReplyBuilder) -> ModelReply:
        raw_turn = {**body["message"], "role": "assistant"}
        for raw_call in raw_turn.get("tool_calls") or ():
            function = raw_call["function"]
            call = builder.add_call(raw_call.get("id"), function.get("name"), function.get("arguments"))
            raw_call["id"], function["arguments"] = call.id, call.arguments
        # Old servers send no `done_reason` for a reply that ends normally.
        finish_reason = _FINISH_REASONS.get(
            body.get("done_reason", "stop" if body.get("done") else ""), "unknown"
        )
        usage = parse_usage(body.get("prompt_eval_count"), body.get("eval_count"))
        return builder.build_reply(raw_turn.get("content") or "", finish_reason, usage, raw_turn)

    async def _probe_capabilities(self, client: AsyncClient) -> Capabilities:
        probe_urls = (f"{self._endpoint.url}/api/{path_segment}" for path_segment in ("ps", "tags"))
        return parse_ollama_capabilities(
            self._model_name, *await asyncio.gather(*map(self._endpoint.fetch_json, probe_urls))
        )

    def _get_hint(self, kind: ErrorKind) -> str:
        if kind == "not_found":
            return f"Check the address, or run: ollama pull {self._model_name}"
        if kind == "context_overflow":
            return (
                "Shorten the input, or raise the role's context_tokens or the server's OLLAMA_CONTEXT_LENGTH."
            )
        return super()._get_hint(kind)
