"""The provider "gemini": Google's models, through the generateContent API."""

from typing import Any
from urllib.parse import quote

lazy from google.genai import Client, types

from neuron_core.models import schema_transforms
from neuron_core.models.base import (
    AssistantMessage,
    Capabilities,
    ChatRequest,
    FinishReason,
    ModelReply,
    ToolMessage,
    Traits,
    UserMessage,
)
from neuron_core.models.capability_discovery import get_nested, pick_context_size
from neuron_core.models.remote import RemoteModel, drop_unset
from neuron_core.models.streaming import Chunk, StreamRequest
from neuron_core.models.turns import ReplyBuilder, get_raw_turn, group_by_sender, parse_usage, to_wire_name
from neuron_core.schema.references import inline_references

# An alias is evaluated lazily, so naming it in the base class does not trigger the import.
type _Client = Client

_FINISH_REASONS: dict[str, FinishReason] = {
    "STOP": "stop",
    **dict.fromkeys(("MAX_TOKENS", "CONTINUATION"), "truncated"),
    **dict.fromkeys(("SAFETY", "RECITATION", "PROHIBITED_CONTENT", "BLOCKLIST", "SPII"), "refused"),
}
_THINKING_SETTINGS = {None: None, True: {"thinkingBudget": -1}, False: {"thinkingBudget": 0}}
# Gemini rejects an unsigned call in the history. It accepts this value for calls that another model made.
_PLACEHOLDER_SIGNATURE = "skip_thought_signature_validator"


class GeminiModel(RemoteModel[_Client]):
    """A Gemini model. It needs the `gemini` extra."""

    provider = "gemini"
    default_base_url = "https://generativelanguage.googleapis.com"
    base_url_variable = "GOOGLE_GEMINI_BASE_URL"
    key_variables = ("GEMINI_API_KEY", "GOOGLE_API_KEY")
    traits = Traits(signs_reasoning=True, large=True, sdk=("google.genai", "google-genai"))

    def _split_base_url(self) -> tuple[str, str]:
        """Return the server's URL and the API version: the URL's own, or else the one that has this model."""
        root_url, _, last_segment = self._endpoint.url.rpartition("/")
        if last_segment in ("v1", "v1beta", "v1alpha"):
            return root_url, last_segment
        return self._endpoint.url, "v1beta" if self._model_name.endswith("-latest") else "v1"

    @property
    def _model_url(self) -> str:
        return "/".join(
            (*self._split_base_url(), "models", quote(self._model_name.removeprefix("models/"), safe=""))
        )

    @property
    def _headers(self) -> dict[str, str]:
        return {"x-goog-api-key": self._endpoint.key, **self._endpoint.basic_auth_headers}

    def _create_client(self, http_client: Any) -> Client:
        root_url, version = self._split_base_url()
        options = types.HttpOptions(
            base_url=root_url,
            api_version=version,
            headers=self._endpoint.basic_auth_headers,
            httpx_async_client=http_client,
        )
        return Client(vertexai=False, api_key=self._endpoint.key, http_options=options)

    def _build_body(self, request: ChatRequest) -> dict[str, Any]:
        # Only the newest models accept a response schema together with tools.
        if request.tools:
            request = schema_transforms.move_schema_to_prompt(request)
        schema = request.reply_schema
        functions = [
            {
                "name": to_wire_name(tool.name),
                "description": tool.description,
                "parametersJsonSchema": tool.parameters,
            }
            for tool in request.tools
        ]
        required_names = [to_wire_name(name) for name in request.must_call]
        return drop_unset(
            contents=self._convert_messages(request),
            systemInstruction=request.system and {"parts": [{"text": request.system}]},
            tools=functions and [{"functionDeclarations": functions}],
            toolConfig=required_names
            and {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": required_names}},
            generationConfig=drop_unset(
                maxOutputTokens=request.max_tokens,
                temperature=request.temperature,
                seed=request.seed,
                thinkingConfig=_THINKING_SETTINGS[request.thinking],
                stopSequences=request.stop,
                responseMimeType=schema and "application/json",
                responseJsonSchema=schema and inline_references(schema),
            ),
        )

    def _convert_messages(self, request: ChatRequest) -> list[dict[str, Any]]:
        contents = []
        sent_call_ids: set[str | None] = set()
        for is_from_model, messages in group_by_sender(request.messages):
            parts: list[dict[str, Any]] = []
            for message in messages:
                if isinstance(message, UserMessage):
                    parts.append({"text": message.text or "(empty)"})
                elif isinstance(message, ToolMessage):
                    response = {"error" if message.is_error else "output": message.text}
                    id_field = {"id": message.call_id} if message.call_id in sent_call_ids else {}
                    parts.append(
                        {
                            "functionResponse": {
                                "name": to_wire_name(message.name),
                                "response": response,
                                **id_field,
                            }
                        }
                    )
                else:
                    parts += get_raw_turn(self.name, message) or _build_assistant_parts(message)
                    sent_call_ids.update(get_nested(part, "functionCall", "id") for part in parts)
            contents.append({"role": "model" if is_from_model else "user", "parts": parts})
        return contents

    async def _send_request(self, client: Client, body: dict[str, Any]) -> str:
        # Send and receive plain JSON, because the SDK's types would re-encode the thought signatures.
        response = await client.aio.models.generate_content(
            model=self._model_name,
            contents="replaced by extra_body",
            config={
                "http_options": {"extra_body": body},
                "should_return_http_response": True,
                "automatic_function_calling": {"disable": True},
            },
        )
        return (response.sdk_http_response and response.sdk_http_response.body) or ""

    def _build_stream_request(self, client: Client) -> StreamRequest:
        return StreamRequest(f"{self._model_url}:streamGenerateContent?alt=sse", self._headers, {})

    def _merge_chunk(self, body: Chunk, chunk: Chunk) -> str:
        candidate = (chunk.pop("candidates", None) or [{}])[0]
        body.update(chunk)
        if not candidate:
            return ""
        merged_candidate = body.setdefault("candidates", [{"content": {"parts": []}}])[0]
        merged_candidate["finishReason"] = candidate.get("finishReason") or merged_candidate.get(
            "finishReason"
        )
        parts, new_parts = (
            merged_candidate["content"]["parts"],
            get_nested(candidate, "content", "parts") or [],
        )
        for part in new_parts:
            # Merge only plain text parts: a part with a signature must be sent back unchanged.
            if parts and part.keys() == parts[-1].keys() <= {"text", "thought"}:
                parts[-1] = {**part, "text": parts[-1]["text"] + part["text"]}
            else:
                parts.append(part)
        return _join_answer_text(new_parts)

    def _is_complete(self, body: Chunk) -> bool:
        has_finish_reason = any(candidate["finishReason"] for candidate in body.get("candidates", ()))
        return has_finish_reason or bool(get_nested(body, "promptFeedback", "blockReason"))

    def _parse_reply(self, body: dict[str, Any], builder: ReplyBuilder) -> ModelReply:
        token_counts = body.get("usageMetadata")
        usage = parse_usage(
            get_nested(token_counts, "promptTokenCount"), get_nested(token_counts, "candidatesTokenCount")
        )
        usage += parse_usage(None, get_nested(token_counts, "thoughtsTokenCount"))
        if get_nested(body, "promptFeedback", "blockReason"):
            return builder.build_reply("", "refused", usage, None)
        if token_counts and not body.get("candidates"):
            return builder.build_reply("", "empty", usage, None)
        candidate = body["candidates"][0]
        parts = get_nested(candidate, "content", "parts") or []
        for part in parts:
            if raw_call := part.get("functionCall"):
                call = builder.add_call(raw_call.get("id"), raw_call.get("name"), raw_call.get("args"))
                raw_call.update(
                    {
                        key: value
                        for key, value in (("id", call.id), ("args", call.arguments))
                        if key in raw_call
                    }
                )
        finish_reason = _FINISH_REASONS.get(candidate.get("finishReason"), "unknown")
        return builder.build_reply(_join_answer_text(parts), finish_reason, usage, parts)

    async def _probe_capabilities(self, client: Client) -> Capabilities:
        model_info = await self._endpoint.fetch_json(self._model_url, self._headers)
        return Capabilities(pick_context_size(get_nested(model_info, "inputTokenLimit")))


def _join_answer_text(parts: list[dict[str, Any]]) -> str:
    return "".join(part.get("text", "") for part in parts if not part.get("thought"))


def _build_assistant_parts(message: AssistantMessage) -> list[dict[str, Any]]:
    calls = [
        {
            "functionCall": {"name": to_wire_name(call.name), "args": call.arguments},
            "thoughtSignature": _PLACEHOLDER_SIGNATURE,
        }
        for call in message.tool_calls
    ]
    return [{"text": message.text}, *calls] if message.text else calls
