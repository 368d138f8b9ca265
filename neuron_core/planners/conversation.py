"""Converts a run's turns to chat messages, with tool calls in the provider's native form or as text."""

from collections.abc import Iterator
from typing import Any

from neuron_core.models.base import AssistantMessage, Message, ToolCall, ToolMessage, UserMessage
from neuron_core.redaction import redact_environment_secrets
from neuron_core.serialization.decimals import dump_json
from neuron_core.state import Turn
from neuron_core.steps import Rejection, ToolStep

_MAX_QUOTED_LENGTH = 200


def to_message_text(value: Any) -> str:
    """Return `value` itself if it is a non-empty string, else its JSON."""
    return value if isinstance(value, str) and value else dump_json(value, ensure_ascii=False)


def to_redacted_text(value: Any) -> str:
    """Return `to_message_text(value)` without the environment's secrets, for data that a model gets."""
    return redact_environment_secrets(to_message_text(value), keep_plain_words=True)


def turns_to_messages(turns: list[Turn], *, use_native_calls: bool) -> Iterator[Message]:
    """Yield the model's reply in each of `turns`, followed by the tool results or rejections that it got.

    Args:
        turns: Turns that have no pending steps.
        use_native_calls: Whether calls are native tool-call messages instead of JSON in text.
    """
    for turn in turns:
        calls = [step for step in turn.steps if isinstance(step, ToolStep)]
        if not calls:
            yield from _render_rejected_answer(turn)
        elif use_native_calls:
            yield from _render_native_calls(turn, calls)
        else:
            yield from _render_text_calls(turn, calls)


def _render_rejected_answer(turn: Turn) -> Iterator[Message]:
    text = turn.data.get("text", "")
    if turn.steps:
        yield AssistantMessage(text=text, raw=turn.data.get("raw"))
    elif turn.data["fault"]["code"] == "tools_ignored":
        # The turn is omitted, because a model that sees itself deny having tools denies it again.
        return
    else:
        # In full, a reply that reached the token limit would leave no context for the next one.
        yield AssistantMessage(text=f"{text[:_MAX_QUOTED_LENGTH]}...")
    yield UserMessage(text="\n".join(map(_format_rejection, turn.rejections.values())))


def _render_native_calls(turn: Turn, calls: list[ToolStep]) -> Iterator[Message]:
    # A call that the model wrote as text is rendered as a native call, to show it the correct form.
    native_ids = turn.data.get("call_ids")
    call_ids = native_ids or ["c{:0>4}{:0>4}".format(*call.id.split(".")) for call in calls]
    calls_with_ids = list(zip(call_ids, calls, strict=True))
    yield AssistantMessage(
        text=turn.data.get("text", "") if native_ids else "",
        tool_calls=tuple(
            ToolCall(id=call_id, name=call.name or "unnamed", arguments=call.arguments)
            for call_id, call in calls_with_ids
        ),
        raw=turn.data.get("raw") if native_ids else None,
    )
    for call_id, call in calls_with_ids:
        text, is_error = _format_call_result(turn, call)
        yield ToolMessage(call_id=call_id, name=call.name or "unnamed", text=text, is_error=is_error)


def _render_text_calls(turn: Turn, calls: list[ToolStep]) -> Iterator[Message]:
    yield AssistantMessage(
        text="\n".join(to_message_text({"name": call.name, "arguments": call.arguments}) for call in calls)
    )
    results = [(call.name, *_format_call_result(turn, call)) for call in calls]
    lines = [text if is_error else f"Result of {name}: {text}" for name, text, is_error in results]
    if not any(is_error for *_, is_error in results):
        lines.append(
            'Is the whole task done? If so: {"done": true, "answer": ...}. If not, use the next tool.'
        )
    yield UserMessage(text="\n".join(lines))


def _format_call_result(turn: Turn, call: ToolStep) -> tuple[str, bool]:
    """Return the text that the model gets for `call`, and whether it is an error."""
    if rejection := turn.rejections.get(call.id):
        return _format_rejection(rejection), True
    result = turn.results[call.id]
    if result.error is not None:
        return f"Error: {result.error}", True
    return to_redacted_text(result.output), False


def _format_rejection(rejection: Rejection) -> str:
    return (
        f"Rejected ({rejection.code}): {redact_environment_secrets(rejection.reason, keep_plain_words=True)}"
    )
