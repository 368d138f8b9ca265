"""The protocols through which a role handler reaches the worker that runs it.

`runtime/attempt.py` implements `StepContext`, and `runtime/registry.py` implements `ResourceRegistry`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from neuron_core import BaseTool, Host, Model
from synapse_workers.payloads import Payload
from synapse_workers.step_control import WaitRequest
from synapse_workers.workflow.definition import Role, Workflow
lazy from synapse_workers.settings import Settings


class HistoryEvent(Protocol):
    """An event in a step's history."""

    @property
    def type(self) -> str:
        """The event type, such as `tool_result`."""

    @property
    def data(self) -> Payload:
        """The event's JSON fields, which depend on its type."""


class StepContext(Protocol):
    """One attempt at one step, as its handler sees it.

    A step never blocks a worker while it waits. It raises `SuspendStep`, and later its handler runs again
    from the start, possibly on another machine, and recovers its progress from `history`.
    """

    @property
    def payload(self) -> Payload:
        """The step's validated input."""

    @property
    def run_id(self) -> str:
        """The id of the run that the step belongs to."""

    @property
    def step_id(self) -> str:
        """An id that is the same in every attempt at the step, from which idempotency keys are derived."""

    @property
    def storage_format(self) -> int:
        """The storage format of the step's run. An earlier format keeps the behaviour of its release."""

    @property
    def pool(self) -> str:
        """The worker pool that runs this attempt."""

    @property
    def history(self) -> Sequence[HistoryEvent]:
        """All events of the step, oldest first. It grows as this attempt adds events."""

    @property
    def events_since_retry(self) -> Sequence[HistoryEvent]:
        """The part of `history` after the last manual retry of the run."""

    @property
    def host(self) -> Host:
        """The engine's host, which persists events and enforces approvals, guarantees and model limits."""

    @property
    def has_conversation(self) -> bool:
        """Whether the role's `memory` expression gave a conversation key for this payload."""

    async def read_conversation(self) -> list[str]:
        """Return the stored exchanges of the step's conversation as JSON texts, oldest first."""

    def checkpoint_turn_with(self, serialize_turn: Callable[[str | None], str]) -> None:
        """Store the result of `serialize_turn` in the step's conversation before and after each tool call.

        Its argument is the id of a call that is starting without a `tool_started` event, or None.
        """

    def add_event(self, event_type: str, data: Payload) -> None:
        """Append an event to `history`. It is persisted with the step's next write to the ledger."""

    def move_to_pool(self, pool: str) -> None:
        """Continue the step in `pool`. Return if it is there already, or is pinned to a host.

        Raises:
            SuspendStep: To requeue the step for a worker of `pool`.
        """

    def build_pool_transfer(self, pool: str) -> WaitRequest:
        """Return the wait request that requeues the step for a worker of `pool`."""

    def run_child(self, file: str, payload: Payload) -> Payload:
        """Return the output of the step's child run of the workflow in `file`, whose input is `payload`.

        Raises:
            SuspendStep: Until the child run has ended. The first suspension starts it.
            ChildRunFailedError: If the child run failed, was cancelled or has expired.
        """

    def is_tool_guarded(self, tool: BaseTool) -> bool:
        """Return whether `at_most` counts the calls of `tool`, and nothing declares them repeatable."""

    async def start_fallback(self, function: BaseTool) -> Host:
        """Record that the role's fallback `function` starts, and return the host for its engine.

        Raises:
            SuspendStep: To wait for an approval, if the function could repeat a counted side effect.
            RunStopped: If that approval is denied.
        """

    def is_tool_observed(self, tool_name: str) -> bool:
        """Return whether a trace or a guarantee needs every call of `tool_name` to go through `host`."""

    def trace_solver_job(self, backend_name: str) -> AbstractContextManager[object]:
        """Return a context manager that records a tracing span for one job of the solver `backend_name`."""


class ResourceRegistry(Protocol):
    """The source of the functions, tools and models that a workflow refers to by name."""

    @property
    def settings(self) -> Settings:
        """The worker's settings, which name the default model."""

    @property
    def workflows(self) -> Mapping[str, Workflow]:
        """The workflows that the worker has loaded from files, by name."""

    def resolve_reference(self, workflow: Workflow, reference: str) -> Any:
        """Import and return the object that `reference`, a `module:name` in `workflow`, refers to."""

    async def load_tools(self, workflow: Workflow, role: Role) -> dict[str, BaseTool]:
        """Return the tools of `role`, keyed by their full references."""

    def get_model(self, workflow: Workflow, name: str) -> Model:
        """Return the client for the model `name`, configured by `workflow` and the worker's settings."""
