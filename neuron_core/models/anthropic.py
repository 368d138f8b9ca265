"""The provider "anthropic": Claude, through the Messages API."""

import re
from typing import Any
from urllib.parse import quote

lazy from anthropic import AsyncAnthropic

from neuron_core.models import schema_transforms
from neuron_core.models.base import (
    AssistantMessage,
    Capabilities,
    ChatRequest,
    FinishReason,
    Message,
    ModelReply,
    ToolMessage,
    Traits,
    UserMessage,
)
from neuron_core.models.capability_discovery import get_nested, pick_context_size
from neuron_core.models.remote import RemoteModel, drop_unset
from neuron_core.models.streaming import Chunk, StreamRequest, get_sdk_headers, merge_delta
from neuron_core.models.turns import ReplyBuilder, get_raw_turn, group_by_sender, parse_usage, to_wire_name

# An alias is evaluated lazily, so naming it in the base class does not trigger the import.
type _Client = AsyncAnthropic

# "pause_turn" maps to "unknown": it occurs only with server-side tools, which are never offered.
_FINISH_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(("end_turn", "stop_sequence", "tool_use"), "stop"),
    **dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "truncated"),
    "refusal": "refused",
}
_THINKING_SETTINGS = {None: None, True: {"type": "adaptive"}, False: {"type": "disabled"}}
_DEFAULT_MAX_TOKENS = 8192


class AnthropicModel(RemoteModel[_Client]):
    """A Claude model. It needs the `anthropic` extra."""

    provider = "anthropic"
    default_base_url = "https://api.anthropic.com"
    base_url_variable = "ANTHROPIC_BASE_URL"
    key_variables = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
    optional_fields = ("thinking",)
    traits = Traits(signs_reasoning=True, large=True, sdk=("anthropic", "anthropic"))

    def _create_client(self, http_client: Any) -> AsyncAnthropic:
        endpoint = self._endpoint
        return AsyncAnthropic(
            api_key=endpoint.key,
            base_url=endpoint.url.removesuffix("/v1"),
            default_headers=endpoint.basic_auth_headers,
            default_query=endpoint.query,
            max_retries=0,
            http_client=http_client,
        )

    def _build_body(self, request: ChatRequest) -> dict[str, Any]:
        schema = schema_transforms.adapt_for_claude(request.reply_schema) if request.reply_schema else None
        if schema is None:
            request = schema_transforms.move_schema_to_prompt(request)
        # `temperature` and `tool_choice` are not sent, because current models reject each with status 400.
        return drop_unset(
            model=self._model_name,
            max_tokens=request.max_tokens or _DEFAULT_MAX_TOKENS,
            system=request.system,
            thinking=_THINKING_SETTINGS.get(request.thinking),
            messages=[
                {
                    "role": "assistant" if is_from_model else "user",
                    "content": [block for message in messages for block in self._convert_message(message)],
                }
                for is_from_model, messages in group_by_sender(request.messages)
            ],
            tools=[
                {
                    "name": to_wire_name(tool.name),
                    "description": tool.description,
                    "input_schema": tool.parameters,
                }
                for tool in request.tools
            ],
            stop_sequences=[stop for stop in request.stop if stop.strip()],
            output_config=schema and {"format": {"type": "json_schema", "schema": schema}},
        )

    def _convert_message(self, message: Message) -> Any:
        if isinstance(message, UserMessage):
            return [{"type": "text", "text": _replace_blank(message.text)}]
        if isinstance(message, ToolMessage):
            result = {"content": _replace_blank(message.text), "is_error": message.is_error}
            return [{"type": "tool_result", "tool_use_id": _sanitize_call_id(message.call_id), **result}]
        blocks = get_raw_turn(self.name, message) or _build_assistant_blocks(message)
        # Claude sometimes returns an empty text block, and then rejects a history that contains one.
        return [block for block in blocks if block["type"] != "text" or block["text"].strip()]

    async def _send_request(self, client: AsyncAnthropic, body: dict[str, Any]) -> str:
        return await client.post("/v1/messages", cast_to=str, body=body)

    def _build_stream_request(self, client: AsyncAnthropic) -> StreamRequest:
        url = f"{self._endpoint.url.removesuffix('/v1')}/v1/messages"
        return StreamRequest(url, get_sdk_headers(client), {"stream": True})

    def _merge_chunk(self, body: Chunk, chunk: Chunk) -> str:
        match chunk["type"]:
            case "message_start":
                body.update(chunk["message"])
            case "content_block_start":
                body["content"].append(chunk["content_block"])
            case "content_block_delta":
                delta = {key: value for key, value in chunk["delta"].items() if key != "type"}
                merge_delta(body["content"][chunk["index"]], delta)
                return str(delta.get("text", ""))
            case "message_delta":
                merge_delta(body, {**chunk["delta"], "usage": chunk.get("usage")})
        return ""

    def _is_complete(self, body: Chunk) -> bool:
        return bool(body.get("stop_reason"))

    def _parse_reply(self, body: dict[str, Any], builder: ReplyBuilder) -> ModelReply:
        blocks = body["content"]
        for block in blocks:
            if block["type"] == "tool_use":
                arguments = block.pop("partial_json", None) or block.get("input")
                call = builder.add_call(block.get("id"), block.get("name"), arguments)
                block.update(id=_sanitize_call_id(call.id), input=call.arguments)
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        usage = parse_usage(
            get_nested(body, "usage", "input_tokens"), get_nested(body, "usage", "output_tokens")
        )
        for cache_field in ("cache_creation_input_tokens", "cache_read_input_tokens"):
            usage += parse_usage(get_nested(body, "usage", cache_field), None)
        return builder.build_reply(
            text, _FINISH_REASONS.get(body.get("stop_reason", ""), "unknown"), usage, blocks
        )

    async def _probe_capabilities(self, client: AsyncAnthropic) -> Capabilities:
        url = f"{self._endpoint.url.removesuffix('/v1')}/v1/models/{quote(self._model_name, safe='')}"
        model_info = await self._endpoint.fetch_json(url, get_sdk_headers(client))
        return Capabilities(pick_context_size(get_nested(model_info, "max_input_tokens")))


def _build_assistant_blocks(message: AssistantMessage) -> list[dict[str, Any]]:
    calls = [
        {
            "type": "tool_use",
            "id": _sanitize_call_id(call.id),
            "name": to_wire_name(call.name),
            "input": call.arguments,
        }
        for call in message.tool_calls
    ]
    return [{"type": "text", "text": message.text}, *calls]


def _replace_blank(text: str) -> str:
    return text if text.strip() else "(empty)"


def _sanitize_call_id(call_id: str) -> str:
    """Replace the characters that Claude rejects, which the id of another model's call may contain."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", call_id)
