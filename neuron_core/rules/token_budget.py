"""Estimates the tokens of a model request, and rejects one that would not fit the context window."""

import json
import math
import re

from neuron_core.models.base import AssistantMessage, ChatRequest
from neuron_core.rules.base import Rule
from neuron_core.state import RunState
from neuron_core.steps import Rejection

_TOKENS_PER_MESSAGE = 5
# A common word is one token. Digits, hashes and non-Latin scripts cost up to one token per character, which
# the usual estimate of four characters per token undercounts by a factor of four.
_APPROXIMATE_TOKEN = re.compile(r"[A-Z]?[a-z]{1,6}|[A-Z]{1,2}|[!-/:-@\[-`{-~]{1,2}|\s{2,8}|[^ ]")


def estimate_tokens(request: ChatRequest) -> int:
    """Estimate the number of tokens in `request`, without the model's tokenizer."""
    texts = [request.system, *(json.dumps(spec.model_dump(), ensure_ascii=False) for spec in request.tools)]
    for message in request.messages:
        texts.append(message.text)
        if isinstance(message, AssistantMessage):
            texts += (
                call.name + json.dumps(call.arguments, ensure_ascii=False) for call in message.tool_calls
            )
    return sum(
        max(_APPROXIMATE_TOKEN.subn("", text)[1], len(text.encode()) // 4) + _TOKENS_PER_MESSAGE
        for text in texts
    )


class PlannerTokenBudgetRule(Rule):
    """Fails the run if a request would leave too little of the context window for the reply.

    Args:
        context_tokens: The context window. The default is the planner's.
        share: The fraction of the window that a request may fill.
    """

    def __init__(self, context_tokens: int | None = None, *, share: float = 0.9) -> None:
        self._context_tokens = context_tokens
        self._share = share

    def check_request(self, request: ChatRequest, context_tokens: int, state: RunState) -> Rejection | None:
        window_tokens = self._context_tokens or context_tokens
        token_count = estimate_tokens(request) + get_token_undercount(state)
        if token_count <= math.floor(window_tokens * self._share):
            return None
        reason = (
            f"The token budget is spent: the next request needs about {token_count:,} tokens, and the "
            f"context window holds {window_tokens:,}, reply included. Raise context_tokens if the model "
            "allows more, or make the input and the tools' results shorter."
        )
        return Rejection("token_budget_exceeded", reason, fatal=True)


def get_token_undercount(state: RunState) -> int:
    """Return by how many tokens the server's count of the last request in `state` exceeded the estimate, or
    0.
    """
    last_event_data = state.turns[-1].data if state.turns else {}
    reported_tokens = (last_event_data.get("usage") or {}).get("input_tokens") or 0
    return max(0, int(reported_tokens - last_event_data.get("estimated_tokens", reported_tokens)))
