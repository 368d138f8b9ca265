"""The immutable views of runs, steps and events that `Client` and the HTTP API return.

Class names, field names and descriptions are published in the OpenAPI schema. All times are seconds since the
epoch, by Redis's clock.
"""

from collections.abc import Collection, Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from neuron_core.serialization.decimals import dump_json

RunStatus = Literal["running", "waiting", "completed", "failed", "cancelled"]
# A "halted" step was stopped because another step failed. A retry of the run resumes it.
StepStatus = Literal["queued", "running", "waiting", "completed", "failed", "cancelled", "halted"]
OPEN_STATUSES: tuple[RunStatus, ...] = ("running", "waiting")


class _FrozenView(BaseModel):
    model_config = ConfigDict(frozen=True)

    def to_json(self) -> str:
        """Serialize this object as one line of ASCII JSON, which is safe to print to any terminal."""
        return dump_json(self.model_dump())


class Question(_FrozenView):
    """A step's pending request for a person's approval."""

    id: int = Field(
        description="Send it with the answer, so that the answer cannot apply to a later question."
    )
    deadline: float | None = Field(description="When the approval times out. Null if it never does.")
    values: dict[str, Any] = Field(description="The payload, or the tool call's arguments, to approve.")
    tool: str | None = Field(None, description="The tool's name, if the approval is for a tool call.")
    when: str | None = Field(None, description="The condition that required the approval.")
    show: dict[str, Any] = Field({}, description="The expressions to display first, each with its value.")
    form: dict[str, Any] | None = Field(None, description="The JSON Schema of the correctable fields.")
    assignee: str | None = Field(None, description="The user or group that must answer. Null for anyone.")
    barred: list[str] = Field(
        [], description="Users who cannot answer, because they answered for another assignee in this run."
    )
    refused: str | None = Field(None, description="The reason why the last correction was rejected.")

    def can_be_answered_by(self, name: str, groups: Collection[str] = ()) -> bool:
        """Return whether the user `name`, who is a member of `groups`, is allowed to answer."""
        return self.assignee in (None, name, *groups) and name not in self.barred


class Waiting(_FrozenView):
    """A step's wait for signals, or for a timer if `signals` is empty.

    Attributes:
        signals: The names of the signals that the step waits for.
        missing: The names of those that have not arrived.
        key: The correlation key that a signal must have.
        deadline: When the timer fires or the wait times out.
    """

    signals: list[str]
    missing: list[str]
    key: str | None
    deadline: float


class Parent(_FrozenView):
    """Identifies the step of another run that started this run as its child."""

    run_id: str
    workflow: str
    step: int


class Step(_FrozenView):
    """One visit to a role within a run. Times are seconds since the epoch, by Redis's clock.

    Attributes:
        role: The role's name.
        status: The step's state. `halted` means that it was stopped because another step failed.
        outcome: How the step ended, which selects the routes that its output takes.
        output: The payload that the step produced.
        attempts: The number of attempts so far.
        number: The step's id within its run.
        error: The error message, if the step failed.
        waiting_for: A description of what the step waits for.
        needs_person: Whether the step waits for an approval.
        started: When the step started, or None if it has not.
        ended: When the step ended.
        items: The step for each list element, if the role has `for_each`.
        question: The pending approval.
        wait: The pending wait for signals or a timer.
        child: The id of the child run that the step started last.
    """

    role: str
    status: StepStatus
    outcome: str | None
    output: dict[str, Any] | None
    attempts: int
    number: int
    error: str | None
    waiting_for: str | None
    needs_person: bool
    started: float | None
    ended: float | None
    items: list[Step] = []
    question: Question | None = None
    wait: Waiting | None = None
    child: str | None = Field(None, description="The id of the child run that the step started last.")


class ModelUsage(_FrozenView):
    """The number of model calls, with their total tokens and cost."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = Field(None, description="Null if no price is configured.")


class Usage(ModelUsage):
    """A run's total model usage, with the usage of each model in `models`."""

    models: dict[str, ModelUsage] = {}

    @classmethod
    def from_models(cls, models: Mapping[str, ModelUsage]) -> Self:
        """Sum the usage of `models`, which is keyed by model name. The cost is None if no model has one."""
        costs = [usage.cost for usage in models.values() if usage.cost is not None]
        return cls(
            calls=sum(usage.calls for usage in models.values()),
            input_tokens=sum(usage.input_tokens for usage in models.values()),
            output_tokens=sum(usage.output_tokens for usage in models.values()),
            cost=sum(costs) if costs else None,
            models=dict(sorted(models.items())),
        )


class Run(_FrozenView):
    """A snapshot of one execution of a workflow. Times are seconds since the epoch, by Redis's clock.

    Attributes:
        run_id: The run's id.
        workflow: The workflow's name.
        status: The run's state. `waiting` means that a step waits for a person.
        input: The payload that the run was submitted with.
        output: The last payload that reached `complete`.
        error: The error message, if the run failed.
        steps: The steps, in the order in which they started.
        version: The hash of the workflow definition that the run is pinned to.
        created: When the run was submitted.
        ended: When the run ended, or None while it is open.
        held: The steps that are blocked from starting.
        labels: The values of the workflow's `labels`, by which the run can be searched.
        usage: The run's model calls, tokens and cost.
        parent: The step that started this run, if it is a child run.
    """

    run_id: str
    workflow: str
    status: RunStatus
    input: dict[str, Any]
    output: dict[str, Any] | None
    error: str | None
    steps: list[Step]
    version: str
    created: float
    ended: float | None
    held: list[Step] = Field(
        [], description="Steps that are blocked by a pause, a limit or an earlier turn of their conversation."
    )
    labels: dict[str, str] = {}
    usage: Usage = Usage()
    parent: Parent | None = None


class RunSummary(_FrozenView):
    """A run without its payloads and steps."""

    run_id: str
    workflow: str
    status: RunStatus
    created: float
    ended: float | None
    events: int = Field(description="The number of stored events.")
    cursor: str = Field(description="A pagination cursor, which stays valid after the run has expired.")
    labels: dict[str, str] = {}
    outcomes: list[str] = Field([], description="The outcomes that the run's steps have ended with.")
    usage: Usage = Usage()
    parent: Parent | None = None


class BulkResult(_FrozenView):
    """The result of retrying or cancelling all matching runs, or of a dry run that only counted them."""

    matched: int = Field(description="The number of matching runs, including the skipped ones.")
    changed: int = Field(description="The number of runs that were retried or cancelled. 0 for a dry run.")
    moved: int = Field(0, description="The number of changed runs that were migrated to a newer version.")
    skipped: dict[str, str] = Field(description="The reason why each skipped run cannot be changed, by id.")
    as_of: float = Field(description="The cutoff: runs that started or failed after this time are excluded.")


class Link(_FrozenView):
    """A step's data flow: the sources of its input and the targets of its output. Unstarted steps have one
    too.
    """

    number: int
    role: str
    status: str
    sources: list[int] = Field(description="The steps whose outputs form the input. 0 is the run's input.")
    input: dict[str, Any] | None = Field(description="Set only for a `for_each` item, which has no sources.")
    targets: list[str] = Field(description="The roles that the output was routed to, or `complete`.")


class Event(_FrozenView):
    """An entry in a run's history. `id` counts from 1 within the run, and `step` is a step's `number`."""

    id: int
    time: float
    type: str
    step: int | None = None
    role: str | None = None
    data: dict[str, Any]
