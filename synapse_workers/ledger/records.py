"""Typed views of the JSON records that the Lua scripts store and return.

Each alias is the key under which Redis stores the field, and must not change. `lua/prelude.lua` documents all
the stored fields, including those that Python does not read. Times are Unix milliseconds on Redis's clock.
"""

from functools import cached_property
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, Json

from synapse_workers.ledger.store import compute_digest
from synapse_workers.payloads import Payload
from synapse_workers.runs import ModelUsage, Parent, RunStatus, StepStatus
from synapse_workers.step_control import MemoryUpdate
from synapse_workers.workflow.bypassed_guards import PayloadGuard
from synapse_workers.workflow.guarantees import InheritedTaintPolicy
from synapse_workers.workflow.step_logic import Trail


class _FrozenRecord(BaseModel):
    model_config = ConfigDict(frozen=True)


class RunAncestry(Parent):
    """The step that started a child run, and what the child inherits from its ancestors.

    Attributes:
        root_run_id: The ancestor that has no parent.
        ancestor_visit_counts: How often each "WORKFLOW.ROLE" has started a child on the path to this run.
        inherited_guarantees: What the ancestors' guarantees require of this run.
        input_taint_labels: The taint labels of its input, for those guarantees.
        is_counted: Whether an ancestor's `at_most` counts this run's work.
        input_guards: The conditions and approvals that its input has passed in its ancestors.
        assignee: Who approves a repetition of its work, unless the role has an assignee of its own.
    """

    root_run_id: str = Field(alias="root")
    ancestor_visit_counts: dict[str, int] = Field(alias="above")
    inherited_guarantees: Json[InheritedTaintPolicy] | None = Field(default=None, alias="bequest")
    input_taint_labels: Json[Trail] | None = Field(default=None, alias="marks")
    is_counted: bool = Field(default=False, alias="counted")
    input_guards: Json[list[PayloadGuard]] | None = Field(default=None, alias="guards")
    assignee: str | None = None


class SignalSubscription(_FrozenRecord):
    """The signal names and the correlation key that a step waits for. Both are empty for a timer."""

    signals: tuple[str, ...] = ()
    key: str | None = None


class RunHeader(_FrozenRecord):
    """A run's metadata, without its steps and payloads.

    Attributes:
        format: The storage format in which it was written.
        version: The workflow version to which it is pinned.
        sort_key: Its creation time in microseconds, which orders the indexes and serves as a cursor.
        output_step_number: The step whose output is the run's.
        workflow_directory: In embedded mode, the directory of its workflow file.
        outcome_counts: The number of steps that have ended with each outcome.
        usage: The calls, tokens and cost of each model.
        traceparent: The W3C trace context of its submitter.
    """

    format: int
    workflow: str
    version: str
    status: RunStatus
    created_at_ms: int = Field(alias="created")
    sort_key: str = Field(alias="rank")
    step_count: int = Field(alias="steps")
    event_count: int = Field(alias="events")
    ended_at_ms: int | None = Field(default=None, alias="ended")
    output_step_number: int | None = Field(default=None, alias="output")
    workflow_directory: str = Field(default="", alias="folder")
    labels: dict[str, str] = {}
    outcome_counts: dict[str, int] = Field(default={}, alias="outcomes")
    usage: dict[str, ModelUsage] = {}
    traceparent: str | None = Field(default=None, alias="trace")
    retried_at_ms: int | None = Field(default=None, alias="retried")
    parent: RunAncestry | None = None


class StepRecord(_FrozenRecord):
    """The stored state of one step.

    Attributes:
        number: Its 1-based position in the run, by creation.
        predecessor_identity: The `identity` of the step that created it. None in storage format 1.
        window_name: Set if it is a window, which joins the outputs of several roles.
        original_queue_and_pool: "QUEUE POOL", from before the sweeper moved it to the control queue.
        source_step_number: The step whose output is its input; 0 for the run's input.
        parent_step_number: For an item of a fan-out, the step that fanned out.
        first_item_index: For an item that continues one of an earlier fan-out, its index there.
        arrival_count: For a window or a fan-out, the number of awaited steps that have ended.
        arrival_count_at_close: `arrival_count` when the window closed.
        route_state: The visit counts and taint labels that travel with its payload.
        start_order: Its 1-based position in the run, by first claim. None if it has not started.
        version_mismatch_count: How often a worker has rejected it because of its workflow version.
        queue_timeout_ms: How long it may stay queued, or 0 for no limit.
        abort_reason: Why it must fail without running: lost leases, the queue timeout, or oversized output.
        waiting_for: A description of its wait.
        is_held: A pause, a limit or a conversation lock keeps it out of its queue.
        approval_subject: What its pending approval question is about.
        question_id: Distinguishes that question from the step's other questions.
        wait_subjects: The subjects that can wake it.
        deadline_ms: When its approval question, signal wait or timer ends.
        child_run_id: The last child run that it started.
        is_dead_letter: It failed the run, and a retry resumes it.
    """

    number: int
    role: str
    status: StepStatus
    predecessor_identity: str | None = Field(default=None, alias="after")
    window_name: str | None = Field(default=None, alias="window")
    queue: str = ""
    pool: str = ""
    original_queue_and_pool: str | None = Field(default=None, alias="home")
    source_step_number: int | None = Field(default=None, alias="source")
    parent_step_number: int | None = Field(default=None, alias="parent")
    item_index: int | None = Field(default=None, alias="item")
    first_item_index: int | None = Field(default=None, alias="first_index")
    arrival_count: int = Field(default=0, alias="have")
    arrival_count_at_close: int | None = Field(default=None, alias="counted")
    route_state: Json[Trail] | None = Field(default=None, alias="trail")
    start_order: int | None = Field(default=None, alias="order")
    attempt_count: int = Field(default=0, alias="attempts")
    failure_count: int = Field(default=0, alias="failures")
    lost_lease_count: int = Field(default=0, alias="lost")
    version_mismatch_count: int = Field(default=0, alias="strangers")
    queue_timeout_ms: int = Field(default=0, alias="expires")
    abort_reason: Literal["lost", "expired", "size"] | None = Field(default=None, alias="fault")
    waiting_for: str | None = None
    is_held: bool = Field(default=False, alias="held")
    approval_subject: str | None = Field(default=None, alias="person")
    question_id: int = Field(default=0, alias="asked")
    wait_subjects: tuple[str, ...] = Field(default=(), alias="subjects")
    signal_subscription: SignalSubscription | None = Field(default=None, alias="listens")
    deadline_ms: int | None = Field(default=None, alias="due")
    child_run_id: str | None = Field(default=None, alias="child")
    conversation_name: str | None = Field(default=None, alias="memory")
    outcome: str | None = None
    started_at_ms: int | None = Field(default=None, alias="started")
    ended_at_ms: int | None = Field(default=None, alias="ended")
    is_dead_letter: bool = Field(default=False, alias="dead")

    @property
    def is_resumed_by_retry(self) -> bool:
        """Whether a retry of its failed run would resume this step."""
        return self.is_dead_letter or self.status == "halted"

    @cached_property
    def identity(self) -> str:
        """A digest of the step's path from the start of the run, from which idempotency keys derive.

        Unlike `number`, it is the same if a failover makes parallel branches end again in another order.
        """
        if self.predecessor_identity is None:  # Storage format 1.
            return str(self.number)
        item_index = self.item_index if self.first_item_index is None else self.first_item_index
        path = self.window_name or f"{self.predecessor_identity} {self.role} {item_index}"
        return compute_digest(path)[:16]

    @property
    def accepted_arrival_count(self) -> int:
        """The number of awaited steps that arrived before the window closed."""
        return self.arrival_count if self.arrival_count_at_close is None else self.arrival_count_at_close


class StepEvent(_FrozenRecord):
    """An event in a step's history, which the step replays when it resumes."""

    type: str
    data: dict[str, Any]


# A step that a window or a fan-out has waited for, and its output.
type Arrival = tuple[StepRecord, Payload]


class StepClaim(_FrozenRecord):
    """What a worker needs to run a step, as `claim_step` in `lua/lib/leases.lua` returns it.

    The fields that describe the run are those of its `RunHeader`.

    Attributes:
        history_length: The length of the step's stored list of event indexes; 0 if it has no history.
            `Lease.load_history` reads the events.
        arrivals: The first page of its arrivals. `Lease.load_history` appends the others.
    """

    run_id: str
    format: int
    workflow: str
    version: str
    workflow_directory: str = Field(alias="folder")
    project_scope: str = Field(default="", alias="scope")
    step: StepRecord
    input: Payload
    claimed_at_ms: int = Field(alias="now")
    history_length: int = Field(alias="past")
    arrivals: list[Arrival]
    traceparent: str | None = Field(default=None, alias="trace")
    retried_at_ms: int | None = Field(default=None, alias="retried")
    parent: RunAncestry | None = None

    @property
    def topic(self) -> str:
        """The name of the role's Celery task, "WORKFLOW.ROLE"."""
        return f"{self.workflow}.{self.step.role}"

    @property
    def ancestor_visit_count(self) -> int:
        """How often the step's role was visited in the ancestors of its run."""
        return self.parent.ancestor_visit_counts.get(self.topic, 0) if self.parent else 0


class FanOutSeries(NamedTuple):
    """Matches a fan-out's items to those of earlier ones. `lua/fan_out.lua` reads these fields by name.

    Attributes:
        series: The step number of the first fan-out that this one continues, or else its own.
        item_keys: For each item, a digest of its value, and how many equal items precede it.
    """

    series: int
    item_keys: list[str]


class StepCommit(NamedTuple):
    """The result of a step, for `commit_steps` to store.

    Attributes:
        outcome: The outcome by which it was routed.
        output_json: Its output, or "" if it has none.
        state_json: The new value of its keyed state, or "" to leave that unchanged.
        error: Why it failed, or None if it completed.
        route_state: The route state of its output.
        targets: The steps to start next, from `build_target`.
        completes_run: Its output is routed to `complete`.
        output_rank: Of several such outputs, the one with the lowest rank is the run's.
        is_dead_letter: No route handles its outcome, so the run fails.
        is_gathered: It is an item of a fan-out, whose output goes into the list of results.
        roles_to_cancel: The roles whose active steps are cancelled.
        conversation_update: The exchange to append to its conversation.
    """

    outcome: str
    output_json: str = ""
    state_json: str = ""
    error: str | None = None
    route_state: Trail | None = None
    targets: tuple[Payload, ...] = ()
    completes_run: bool = False
    output_rank: str = ""
    is_dead_letter: bool = False
    is_gathered: bool = False
    roles_to_cancel: frozenset[str] = frozenset()
    conversation_update: MemoryUpdate | None = None
