"""Conversation memory: the input, tool calls and answer of each earlier run of a conversation."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True)


class PastCall(_FrozenModel):
    """A tool call of an earlier run. It succeeded if `error` is None."""

    tool: str
    arguments: dict[str, Any]
    output: Any = None
    error: str | None = None


class Exchange(_FrozenModel):
    """One run of a conversation, in a form that is independent of the model provider.

    Rejected calls and answers are omitted, because a small model imitates its own earlier replies.

    Attributes:
        number: Its position in the conversation, starting at 1.
        input: The run's payload.
        calls: One list for each model reply that called tools.
        answer: The final text, or the structured output. None if the model gave no answer.
    """

    number: int
    input: dict[str, Any]
    calls: list[list[PastCall]] = []
    answer: str | dict[str, Any] | None = None
