"""The `Planner` interface, and the values through which a planner asks the engine to call a model."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from neuron_core.models.base import Capabilities, ChatRequest, Model, ModelReply
from neuron_core.state import RunState
from neuron_core.steps import Proposal, Step


class ReplyTextExtractor(Protocol):
    """Extracts the part of a model's reply that a user may see, for streaming."""

    def extract_partial_text(self, text: str) -> str:
        """Return the visible part of `text`, the raw reply so far."""

    def extract_final_text(self, reply: ModelReply, proposal: Proposal) -> str:
        """Return the visible text of the complete `reply`, which was parsed into `proposal`."""


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    """A request that is prepared for one model, with the parser of its reply.

    Attributes:
        context_tokens: The context window that `request` must fit.
        parse_reply: Converts the model's reply to a proposal.
        text_extractor: If set, the reply is streamed.
        excess_exchange_count: How many of the oldest exchanges must be dropped from memory. If it is not 0,
            the engine drops them and prepares the request again.
    """

    request: ChatRequest
    context_tokens: int
    parse_reply: Callable[[ModelReply], Proposal]
    text_extractor: ReplyTextExtractor | None = None
    excess_exchange_count: int = 0
    """How many of the oldest exchanges must be dropped from the memory before it is sent."""


@dataclass(frozen=True, slots=True)
class ModelQuery:
    """Asks the engine to call a model, so that the planner itself does no I/O.

    Attributes:
        models: The primary model, then its fallbacks. The first that replies is used.
        prepare_request: Builds the request for a model and its capabilities.
    """

    models: Sequence[Model]
    prepare_request: Callable[[Model, Capabilities], PreparedRequest]


type Plan = Step | Proposal | ModelQuery


class Planner(ABC):
    """Proposes the next steps of a run. It keeps no state between calls, so any process can resume the run.

    Attributes:
        output_schema: If set, the engine rejects each completion whose output does not match this JSON
            Schema.
    """

    output_schema: dict[str, Any] | None = None
    """If set, the engine rejects each completion that does not fit it."""

    @abstractmethod
    def propose(self, state: RunState) -> Plan | Awaitable[Plan]:
        """Return the next step, a `Proposal` of several, or a `ModelQuery`. An override may be async.

        Args:
            state: The run's turns so far, with their results and rejections.

        Raises:
            RunStopped: To fail the run with a stop reason.
        """
