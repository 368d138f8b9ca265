"""Renders a conversation's earlier exchanges as messages, and computes how many fit the context window."""

from collections.abc import Iterator, Sequence

from neuron_core.memory import Exchange, PastCall
from neuron_core.models.base import AssistantMessage, ChatRequest, Message, UserMessage
from neuron_core.planners import prompted_tools
from neuron_core.planners.conversation import to_redacted_text, turns_to_messages
from neuron_core.rules.token_budget import estimate_tokens, get_token_undercount
from neuron_core.state import RunState, Turn
from neuron_core.steps import Step, ToolStep
from neuron_core.tools.base import ToolResult

# Fractions of the context window. Above the high one, exchanges are dropped down to the low one. Dropping
# several at once keeps the prompt's prefix, which servers cache, unchanged for the next few runs.
_HIGH_WATERMARK, _LOW_WATERMARK = 0.75, 0.5
_UNKNOWN_RESULT_TEXT = "The result of this call is unknown: it may have taken effect."
# Providers require an assistant message between a tool's result and the next user message.
_NO_ANSWER_TEXT = "[This turn ended before I answered. The calls above were made.]"


def build_past_call(call: Step, result: ToolResult | None) -> PastCall:
    """Return the memory entry of the started `call`. `result` is None if the call has not returned."""
    if result is None:
        return PastCall(tool=call.name, arguments=call.arguments, error=_UNKNOWN_RESULT_TEXT)
    is_unknown = result.metadata.get("interrupted") and not result.took_effect
    error = f"{result.error} {_UNKNOWN_RESULT_TEXT}" if is_unknown else result.error
    return PastCall(tool=call.name, arguments=call.arguments, output=result.output, error=error)


def exchange_to_messages(
    exchange: Exchange, exchange_index: int, state: RunState, tools_in_prompt: bool
) -> Iterator[Message]:
    """Yield the messages of one earlier exchange: its input, its tool calls with their results, and its
    answer.

    Args:
        exchange: The exchange to render.
        exchange_index: Its index in memory, which makes its call ids unique.
        state: The current run, for the names of its tools.
        tools_in_prompt: Whether calls and answers are JSON in text instead of native messages.
    """
    yield UserMessage(text=to_redacted_text(exchange.input))
    turns: list[Turn] = []
    for calls in exchange.calls:
        first_call_index = sum(len(turn.steps) for turn in turns)
        # Providers require ids that are unique in a request, and one requires nine alphanumeric characters.
        call_ids = [f"m{exchange_index:05}{first_call_index + index:03}" for index in range(len(calls))]
        calls_by_id = dict(zip(call_ids, calls, strict=True))
        steps: list[Step] = [
            ToolStep(call.tool, call.arguments, id=call_id) for call_id, call in calls_by_id.items()
        ]
        results = {call_id: ToolResult(call.output, call.error) for call_id, call in calls_by_id.items()}
        turns.append(Turn(steps, {"call_ids": call_ids}, results))
    yield from turns_to_messages(turns, use_native_calls=not tools_in_prompt)
    answer = _NO_ANSWER_TEXT if exchange.answer is None else exchange.answer
    if tools_in_prompt:  # The answer has the form that `build_reply_schema` requires at that point.
        answer = (
            {"done": True, "answer": answer}
            if turns
            else prompted_tools.build_finish_call(answer, state.tools)
        )
    yield AssistantMessage(text=to_redacted_text(answer))


def count_excess_exchanges(
    request: ChatRequest, exchange_messages: Sequence[Sequence[Message]], context_tokens: int, state: RunState
) -> int:
    """Return how many of the oldest exchanges must be dropped for `request` to fit.

    Args:
        request: The request, including all of `exchange_messages`.
        exchange_messages: The messages of each exchange in memory, oldest first.
        context_tokens: The model's context window.
        state: The run, whose last reported token count corrects the estimate.
    """
    if not exchange_messages:
        return 0
    token_count = estimate_tokens(request) + get_token_undercount(state)
    token_limit = min(context_tokens * _HIGH_WATERMARK, context_tokens - (request.max_tokens or 0))
    if token_count <= token_limit:
        return 0
    for drop_count, messages in enumerate(exchange_messages):
        is_newest = drop_count == len(exchange_messages) - 1
        if token_count <= (token_limit if is_newest else token_limit * _LOW_WATERMARK / _HIGH_WATERMARK):
            return drop_count
        token_count -= estimate_tokens(ChatRequest(messages=tuple(messages)))
    return len(exchange_messages)
