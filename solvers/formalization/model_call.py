"""Sends a `Prompt` to either kind of `llm`: a Synapse `Model`, or any object with `generate`."""

import re
from dataclasses import dataclass
from typing import Any, Protocol

from neuron_core.errors import UsageError
from neuron_core.models.base import AssistantMessage, ChatRequest, Message, Model, ModelError, UserMessage
from neuron_core.models.registry import get_traits
from neuron_core.planners.parsing.markup import strip_thinking
from solvers.errors import ProgramRejectedError

_SMALL_MODEL_MAX_BILLIONS = 9
# A small model may never stop generating, so its first reply has a low token limit. Later variants leave room
# for a model that emits reasoning first.
_FIRST_REPLY_TOKENS = 400
_RETRY_REPLY_TOKENS = 1200
_UNUSABLE_REPLY_KINDS = ("truncated", "refused", "empty", "unknown")


class TextGenerator(Protocol):
    """The minimal interface of a language model."""

    async def generate(self, prompt: str) -> str:
        """Return the model's reply to `prompt`."""


@dataclass(frozen=True)
class Prompt:
    """One request to a model. Only `question` varies by problem, so a server can cache the prefix.

    Attributes:
        instruction: The system prompt.
        question: The final user message.
        examples: Few-shot examples, as (question, reply) pairs.
        schema: A JSON Schema that constrains the reply, where the model supports that.
        variant: The sampling seed. Above 0 a small model's reply is sampled, because greedy decoding would
            repeat the same reply.
    """

    instruction: str
    question: str
    examples: tuple[tuple[str, str], ...] = ()
    schema: dict[str, Any] | None = None
    variant: int = 0


def is_small_model(llm: TextGenerator) -> bool | None:
    """Return whether `llm` is too small to write a solver's language, or None if its size is unknown."""
    if not isinstance(llm, Model):
        return None
    if get_traits(llm.name.lower()).large:
        return False
    name = llm.name.lower().partition(":")[2]
    if size_match := re.search(r"(?<![a-z0-9.])e?([0-9]+(?:\.[0-9]+)?)([bm])(?![a-z])", name):
        return size_match[2] == "m" or float(size_match[1]) <= _SMALL_MODEL_MAX_BILLIONS
    return None


async def request_reply(llm: TextGenerator, prompt: Prompt) -> str:
    """Send `prompt` to `llm`, and return the reply's text without any thinking block.

    Raises:
        ProgramRejectedError: The reply is empty, truncated or refused.
        ModelError: The call failed for another reason.
        UsageError: `llm.generate` returned something other than text.
    """
    if isinstance(llm, Model):
        reply = await llm.chat(_build_chat_request(llm, prompt))
        if reply.ending != "stop":
            hint = " Raise max_tokens, or turn thinking off." if reply.ending == "truncated" else ""
            raise ProgramRejectedError(f'The model gave no whole reply: it ended as "{reply.ending}".{hint}')
        text: object = reply.text
    else:
        examples = [f"{question}\n{answer}" for question, answer in prompt.examples]
        example_section = ["Examples:", *examples, "Now this one:"] if examples else []
        try:
            text = await llm.generate("\n\n".join([prompt.instruction, *example_section, prompt.question]))
        except ModelError as error:
            if error.kind not in _UNUSABLE_REPLY_KINDS:
                raise
            raise ProgramRejectedError(str(error)) from None
    if not isinstance(text, str | None):
        raise UsageError(f"llm.generate must return a string, but returned {type(text).__name__}.")
    reply_text = strip_thinking(text or "")
    if not reply_text:
        raise ProgramRejectedError("The model's reply was empty.")
    return reply_text.encode(errors="replace").decode()


def _build_chat_request(model: Model, prompt: Prompt) -> ChatRequest:
    messages: list[Message] = []
    for question, answer in prompt.examples:
        messages += [UserMessage(text=question), AssistantMessage(text=answer)]
    # Larger models keep their default settings, because many of them reject a temperature.
    is_small = is_small_model(model)
    return ChatRequest(
        system=prompt.instruction,
        messages=(*messages, UserMessage(text=prompt.question)),
        reply_schema=prompt.schema,
        max_tokens=(_RETRY_REPLY_TOKENS if prompt.variant else _FIRST_REPLY_TOKENS) if is_small else None,
        # Thinking would exhaust max_tokens before the reply began.
        thinking=False if is_small else None,
        temperature=(0.5 if prompt.variant else 0) if is_small else None,
        seed=prompt.variant or None,
    )
