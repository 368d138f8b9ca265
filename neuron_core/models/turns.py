"""The provider-independent rules for parsing a model's turn and for sending it back in later requests."""

import hashlib
import json
import re
import uuid
from collections.abc import Sequence
from typing import Any

from neuron_core.models.base import (
    AssistantMessage,
    ChatRequest,
    FinishReason,
    Message,
    ModelReply,
    ToolCall,
    ToolMessage,
    Usage,
)

_WIRE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


def to_wire_name(name: str) -> str:
    """Return a form of the tool `name` that every provider accepts.

    MCP allows dots, slashes and longer names. Such a name is sanitized, and gets a hash suffix to keep it
    unique.
    """
    if _WIRE_NAME.fullmatch(name):
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:6]
    return f"{re.sub(r'^[^A-Za-z_]|[^A-Za-z0-9_-]', '_', name)[:57]}_{digest}"


def replace_lone_surrogates(value: Any) -> Any:
    """Return a copy of the JSON `value` with "?" for each lone surrogate, which UTF-8 cannot encode."""
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def format_tool_result(message: ToolMessage) -> str:
    """Return the text of `message`, with a prefix if it is an error, for APIs that have no error flag."""
    needs_prefix = message.is_error and not message.text.lower().startswith("error")
    return f"Error: {message.text}" if needs_prefix else message.text


def get_raw_turn(model_name: str, message: AssistantMessage) -> Any:
    """Return the provider's own form of `message` if `model_name` produced it with these calls, or None."""
    raw = message.raw or {}
    is_reusable = raw.get("model") == model_name and raw.get("calls") == [
        call.id for call in message.tool_calls
    ]
    return raw.get("turn") if is_reusable else None


def serialize_arguments(call: ToolCall, raw_arguments: Any) -> str:
    """Return the arguments of `call` as JSON text for the history.

    The model's own text, `raw_arguments`, is reused only if it is valid, because invalid JSON in the history
    fails every later request.
    """
    return raw_arguments if call.arguments and isinstance(raw_arguments, str) else json.dumps(call.arguments)


def group_by_sender(messages: Sequence[Message]) -> list[tuple[bool, list[Message]]]:
    """Group consecutive `messages` from the same side, and skip empty assistant messages.

    Returns:
        For each group, whether it is from the model, and its messages. A turn's tool results share a group.
    """
    groups: list[tuple[bool, list[Message]]] = []
    for message in messages:
        is_from_model = isinstance(message, AssistantMessage)
        if isinstance(message, AssistantMessage) and not (message.text.strip() or message.tool_calls):
            continue
        if not groups or groups[-1][0] != is_from_model:
            groups.append((is_from_model, []))
        groups[-1][1].append(message)
    return groups


def parse_usage(input_tokens: Any, output_tokens: Any) -> Usage:
    """Return the usage from a server's raw counts. Any that is not a non-negative integer becomes None."""

    def parse_count(value: Any) -> int | None:
        return value if type(value) is int and value >= 0 else None

    return Usage(input_tokens=parse_count(input_tokens), output_tokens=parse_count(output_tokens))


class ReplyBuilder:
    """Collects the tool calls of the reply of `model_name` to `request`, and builds the `ModelReply`."""

    def __init__(self, model_name: str, request: ChatRequest) -> None:
        self._model_name = model_name
        self._tool_names = {to_wire_name(tool.name): tool.name for tool in request.tools}
        self._used_call_ids = {
            message.call_id for message in request.messages if isinstance(message, ToolMessage)
        }
        self._calls: list[ToolCall] = []

    def add_call(self, call_id: Any, name: Any, arguments: Any) -> ToolCall:
        """Add a tool call from the server's raw values, and return it.

        Args:
            call_id: The call's id. A missing or duplicate id is replaced.
            name: The tool's wire name, which is mapped back to its real name.
            arguments: A JSON object, its text, or None. Anything else marks the call as malformed.
        """
        if not call_id or not isinstance(call_id, str) or call_id in self._used_call_ids:
            # Mistral's chat templates accept only ids of nine letters and digits.
            call_id = uuid.uuid4().hex[:9]
        self._used_call_ids.add(call_id)
        name = name if isinstance(name, str) else ""
        parsed_arguments = _parse_arguments(arguments)
        arguments_text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        call = ToolCall(
            id=call_id,
            name=self._tool_names.get(name, name),
            arguments=parsed_arguments or {},
            malformed=arguments_text if parsed_arguments is None else None,
        )
        self._calls.append(call)
        return call

    def build_reply(self, text: str, finish_reason: FinishReason, usage: Usage, raw_turn: Any) -> ModelReply:
        """Return the reply, with the calls that were added if it ended normally.

        Args:
            text: The reply's text.
            finish_reason: "stop" for any normal end. Providers differ in how they report tool calls, so
                "tool_calls" and "empty" are derived here.
            usage: The token counts.
            raw_turn: The reply in the provider's own format.
        """
        if finish_reason == "stop":
            finish_reason = "tool_calls" if self._calls else "stop" if text.strip() else "empty"
        if finish_reason not in ("stop", "tool_calls"):
            # The calls may be truncated, so they are neither run nor added to the history.
            return ModelReply(text=text, ending=finish_reason, usage=usage)
        raw = {"model": self._model_name, "calls": [call.id for call in self._calls], "turn": raw_turn}
        return ModelReply(
            text=text, tool_calls=tuple(self._calls), ending=finish_reason, usage=usage, raw=raw
        )


def _parse_arguments(arguments: Any) -> dict[str, Any] | None:
    """Return `arguments` as a dict, or None if they are not a valid JSON object."""
    try:
        if isinstance(arguments, str):
            arguments = json.loads(arguments.strip() or "{}")
        # Python parses NaN and 1e999, but they are not JSON and would defeat a policy's comparisons.
        json.dumps(arguments, allow_nan=False)
        arguments = replace_lone_surrogates({} if arguments is None else arguments)
    except ValueError, RecursionError:
        return None
    return arguments if isinstance(arguments, dict) else None
