"""The provider-neutral model interface: messages, requests, replies, errors, and the `Model` base class."""

import operator
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from neuron_core.errors import SynapseError

FinishReason = Literal["stop", "tool_calls", "truncated", "refused", "empty", "unknown"]
"""Why a reply ended. Only "stop" and "tool_calls" mean that it is complete and usable."""

ErrorKind = Literal[
    "rate_limit",
    "unavailable",
    "timeout",
    "bad_reply",
    "auth",
    "quota",
    "not_found",
    "context_overflow",
    "tools_unsupported",
    "bad_request",
    "truncated",
    "refused",
    "empty",
    "unknown",
]

_RETRYABLE_KINDS = frozenset({"rate_limit", "unavailable", "timeout", "bad_reply"})


class ModelError(SynapseError):
    """A model call failed.

    Args:
        message: The description, which must not contain an API key.
        kind: The category of the failure.
        retryable: Whether the same call may succeed later. By default it is true for a rate limit, an outage,
            a timeout or an unreadable reply.
        retry_after: The delay in seconds that the server asked for, if any.
    """

    def __init__(
        self,
        message: str,
        *,
        kind: ErrorKind = "unknown",
        retryable: bool | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.retryable = kind in _RETRYABLE_KINDS if retryable is None else retryable
        self.retry_after = retry_after


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Usage(_FrozenModel):
    """The token counts of a call. None means that the server did not report the count, and is not zero."""

    input_tokens: int | None = None
    output_tokens: int | None = None

    def __add__(self, other: Usage) -> Usage:
        def sum_known(*counts: int | None) -> int | None:
            known_counts = [count for count in counts if count is not None]
            return sum(known_counts) if known_counts else None

        return Usage(
            input_tokens=sum_known(self.input_tokens, other.input_tokens),
            output_tokens=sum_known(self.output_tokens, other.output_tokens),
        )


class ToolSpec(_FrozenModel):
    """The description of a tool that is sent to a model. `parameters` is the JSON Schema of its arguments."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class ToolCall(_FrozenModel):
    """A tool call that a model requests.

    If the model's arguments were not a JSON object, `arguments` is empty and `malformed` has their text. Such
    a call must be answered with an error and never run.
    """

    id: str
    name: str
    arguments: dict[str, Any] = {}
    malformed: str | None = None


class UserMessage(_FrozenModel):
    """A message from the user to the model."""

    role: Literal["user"] = "user"
    text: str


class AssistantMessage(_FrozenModel):
    """An earlier reply of the model.

    The model that produced `raw` is sent `raw` unchanged. Any other model is sent `text` and `tool_calls`.
    """

    role: Literal["assistant"] = "assistant"
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    raw: dict[str, Any] | None = None


class ToolMessage(_FrozenModel):
    """The result of one tool call. Each call of a reply needs one, in order, before any other message."""

    role: Literal["tool"] = "tool"
    call_id: str
    name: str
    text: str
    is_error: bool = False


Message = Annotated[UserMessage | AssistantMessage | ToolMessage, Field(discriminator="role")]


class ChatRequest(_FrozenModel):
    """The input of one model call. A setting that is None is not sent.

    Attributes:
        system: The system prompt.
        reply_schema: A JSON Schema that the reply's text must match. Pass it as `schema=`.
        stop: Sequences at which the model stops generating.
        context_tokens: The requested context size. Only a provider with the trait `sets_window` obeys it.
        thinking: Turns the model's own reasoning on or off.
        must_call: Forces the reply to call one of these tools, if the provider supports that.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    system: str = ""
    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...] = ()
    # Pydantic reserves the attribute name `schema`.
    reply_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    max_tokens: int | None = None
    temperature: float | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    context_tokens: int | None = None
    # `thinking` and `must_call` are omitted from the JSON unless they are set, because stored calls are
    # looked up by a hash of that JSON.
    thinking: bool | None = Field(default=None, exclude_if=lambda value: value is None)
    must_call: tuple[str, ...] = Field(default=(), exclude_if=operator.not_)


class ModelReply(_FrozenModel):
    """The output of one model call.

    Attributes:
        tool_calls: The requested calls. It is empty unless `ending` is "tool_calls".
        ending: The finish reason.
        raw: The reply in the provider's own JSON format, because signed reasoning must be sent back
            unchanged.
    """

    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    ending: FinishReason = "stop"
    usage: Usage = Usage()
    raw: dict[str, Any] | None = None

    def as_message(self) -> AssistantMessage:
        """Return this reply as a message for the history of the next request."""
        return AssistantMessage(text=self.text, tool_calls=self.tool_calls, raw=self.raw)


class Capabilities(NamedTuple):
    """What a server reports about one model.

    Attributes:
        context_tokens: The context size, or None if it is unknown.
        native_tools: Whether the API accepts tool definitions. If not, tools are described in the prompt.
    """

    context_tokens: int | None = None
    native_tools: bool = True


class Traits(NamedTuple):
    """The properties of all of a provider's models. A provider declares them in its class attribute `traits`.

    Attributes:
        signs_reasoning: The provider rejects its earlier reasoning if the tools or the system prompt have
            changed, so they must stay the same during a run.
        sets_window: The provider obeys `ChatRequest.context_tokens`.
        self_hosted: SYNAPSE_BASE_URL and SYNAPSE_API_KEY apply to it even if SYNAPSE_MODEL is not set.
        large: None of its models is treated as a small model, whatever size its name suggests.
        sdk: The module name and the package name of its SDK, if that is an optional dependency.
    """

    signs_reasoning: bool = False
    sets_window: bool = False
    self_hosted: bool = False
    large: bool = False
    sdk: tuple[str, str] | None = None


class Model(ABC):
    """A language model. It may be used from any event loop, and for many concurrent calls.

    A subclass sets `name` and implements `chat`.
    """

    name: str

    @abstractmethod
    async def chat(self, request: ChatRequest) -> ModelReply:
        """Send `request` once, without retrying, and return the reply.

        Raises:
            ModelError: The call failed.
        """

    async def stream(self, request: ChatRequest) -> AsyncGenerator[str | ModelReply]:
        """Send `request` like `chat`, but yield the reply's text in chunks and then the `ModelReply`.

        The default implementation yields all of the text in one chunk.
        """
        reply = await self.chat(request)
        if reply.text:
            yield reply.text
        yield reply

    async def capabilities(self) -> Capabilities:
        """Return what the server reports about the model, or the defaults if it reports nothing."""
        return Capabilities()

    def with_settings(
        self,
        *,
        thinking: bool | None = None,
        max_tokens: int | None = None,
        context_tokens: int | None = None,
    ) -> Model:
        """Return a view of this model that overrides fields of every request. None leaves a field unchanged.

        Args:
            thinking: Whether the model reasons before it answers. True also removes each request's own
                `max_tokens`.
            max_tokens: The maximum number of tokens in a reply.
            context_tokens: The context size.
        """
        arguments = {"thinking": thinking, "max_tokens": max_tokens, "context_tokens": context_tokens}
        settings = {name: value for name, value in arguments.items() if value is not None}
        # A request's own `max_tokens` does not allow for thinking tokens.
        return (
            _ModelWithSettings(self, {"max_tokens": None, **settings} if thinking else settings)
            if settings
            else self
        )

    async def generate(self, prompt: str) -> str:
        """Send `prompt` as one user message, and return the text of the reply.

        Raises:
            ModelError: The call failed, or the reply was truncated, refused or empty.
        """
        reply = await self.chat(ChatRequest(messages=(UserMessage(text=prompt),)))
        if reply.ending == "stop":
            return reply.text
        kind: ErrorKind = "unknown" if reply.ending == "tool_calls" else reply.ending
        raise ModelError(f'{self.name} returned no complete answer: its reply ended as "{kind}".', kind=kind)


class _ModelWithSettings(Model):
    """Applies `settings` to each request before it delegates to `model`."""

    def __init__(self, model: Model, settings: dict[str, Any]) -> None:
        self.name, self._model, self._settings = model.name, model, settings

    async def chat(self, request: ChatRequest) -> ModelReply:
        return await self._model.chat(request.model_copy(update=self._settings))

    def stream(self, request: ChatRequest) -> AsyncGenerator[str | ModelReply]:
        return self._model.stream(request.model_copy(update=self._settings))

    async def capabilities(self) -> Capabilities:
        return await self._model.capabilities()
