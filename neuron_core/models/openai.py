"""The provider "openai", through the Responses API.

Through Chat Completions, OpenAI's newer models reject requests that have both tools and reasoning.
"""

import json
from typing import Any

lazy from openai import AsyncOpenAI

from neuron_core.models import schema_transforms
from neuron_core.models.base import (
    ChatRequest,
    FinishReason,
    Message,
    ModelReply,
    ToolMessage,
    Traits,
    UserMessage,
)
from neuron_core.models.capability_discovery import get_nested
from neuron_core.models.remote import RemoteModel, drop_unset
from neuron_core.models.streaming import Chunk, StreamRequest, get_sdk_headers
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

_INCOMPLETE_REASONS: dict[str, FinishReason] = {"max_output_tokens": "truncated", "content_filter": "refused"}
_MIN_OUTPUT_TOKENS = 16


class OpenAIModel(RemoteModel[_Client]):
    """A model on OpenAI's API, or on a gateway that implements the Responses API."""

    provider = "openai"
    default_base_url = "https://api.openai.com/v1"
    base_url_variable = "OPENAI_BASE_URL"
    key_variables = ("OPENAI_API_KEY",)
    traits = Traits(signs_reasoning=True, large=True)
    optional_fields = ("temperature", "tool_choice", "reasoning")

    def _create_client(self, http_client: Any) -> AsyncOpenAI:
        endpoint = self._endpoint
        endpoint.set_default_path("/v1")
        return AsyncOpenAI(
            api_key=endpoint.key,
            base_url=endpoint.url,
            default_headers=endpoint.basic_auth_headers,
            default_query=endpoint.query,
            max_retries=0,
            http_client=http_client,
        )

    def _build_body(self, request: ChatRequest) -> dict[str, Any]:
        schema = request.reply_schema
        if schema and (schema.get("type") != "object" or schema.keys() & {"anyOf", "oneOf", "allOf"}):
            request = schema_transforms.move_schema_to_prompt(request)
        body = drop_unset(
            model=self._model_name,
            instructions=request.system,
            input=[item for message in request.messages for item in self._convert_message(message)],
            # Strict mode would make every optional argument required.
            tools=[
                {"type": "function", **tool.model_dump(), "name": to_wire_name(tool.name), "strict": False}
                for tool in request.tools
            ],
            max_output_tokens=request.max_tokens and max(request.max_tokens, _MIN_OUTPUT_TOKENS),
            temperature=request.temperature,
            store=False,
        )
        if request.thinking is not None:
            body["reasoning"] = {"effort": "medium" if request.thinking else "none"}
        if required_tools := [{"type": "function", "name": to_wire_name(name)} for name in request.must_call]:
            allowed_tools = {"type": "allowed_tools", "mode": "required", "tools": required_tools}
            body["tool_choice"] = allowed_tools if len(required_tools) > 1 else required_tools[0]
        if schema := request.reply_schema:
            json_schema = {"name": "reply", "schema": schema, "strict": schema_transforms.is_strict(schema)}
            body["text"] = {"format": {"type": "json_schema", **json_schema}}
        return body

    def _convert_message(self, message: Message) -> Any:
        if isinstance(message, UserMessage):
            return [{"role": "user", "content": message.text}]
        if isinstance(message, ToolMessage):
            return [
                {
                    "type": "function_call_output",
                    "call_id": message.call_id,
                    "output": format_tool_result(message),
                }
            ]
        text_items = [{"role": "assistant", "content": message.text}] if message.text else []
        calls = [
            {
                "type": "function_call",
                "call_id": call.id,
                "name": to_wire_name(call.name),
                "arguments": json.dumps(call.arguments),
            }
            for call in message.tool_calls
        ]
        return get_raw_turn(self.name, message) or text_items + calls

    async def _send_request(self, client: AsyncOpenAI, body: dict[str, Any]) -> str:
        return await client.post("/responses", cast_to=str, body=body)

    def _build_stream_request(self, client: AsyncOpenAI) -> StreamRequest:
        return StreamRequest(f"{self._endpoint.url}/responses", get_sdk_headers(client), {"stream": True})

    def _merge_chunk(self, body: Chunk, chunk: Chunk) -> str:
        if chunk["type"] in ("response.completed", "response.incomplete", "response.failed"):
            body.update(chunk["response"])
        return chunk["delta"] if chunk["type"] == "response.output_text.delta" else ""

    def _is_complete(self, body: Chunk) -> bool:
        return bool(body)

    def _parse_reply(self, body: dict[str, Any], builder: ReplyBuilder) -> ModelReply:
        if body.get("error"):
            raise ValueError("the response failed")
        finish_reason: FinishReason = "stop"
        if body.get("status") != "completed":
            finish_reason = _INCOMPLETE_REASONS.get(
                get_nested(body, "incomplete_details", "reason"), "unknown"
            )
        answer_parts: list[str] = []
        commentary_parts: list[str] = []
        for item in body["output"]:
            if item["type"] == "function_call":
                call = builder.add_call(item.get("call_id"), item.get("name"), item.get("arguments"))
                item.update(call_id=call.id, arguments=serialize_arguments(call, item.get("arguments")))
            elif item["type"] == "message":
                for part in item["content"]:
                    if part["type"] == "refusal":
                        finish_reason = "refused"
                    text = part.get("text") or part.get("refusal") or ""
                    (commentary_parts if item.get("phase") == "commentary" else answer_parts).append(text)
        usage = parse_usage(
            get_nested(body, "usage", "input_tokens"), get_nested(body, "usage", "output_tokens")
        )
        return builder.build_reply(
            "".join(answer_parts or commentary_parts), finish_reason, usage, body["output"]
        )
