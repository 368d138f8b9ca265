"""Read-only queries that convert stored runs, events and definitions into the public models.

`lua/prelude.lua` documents the hash fields that are read here, such as "N:out" for the output of step N.
"""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from neuron_core.errors import SynapseError
from synapse_workers.errors import NewerFormatError, UnknownRun
from synapse_workers.ledger.blobs import inline_blobs, read_blobs
from synapse_workers.ledger.idempotency import IdempotentRequest
from synapse_workers.ledger.records import RunHeader, StepRecord
from synapse_workers.ledger.scripts import STORAGE_FORMAT
from synapse_workers.ledger.store import LedgerStore, is_run_id
from synapse_workers.payloads import decode_json
from synapse_workers.redaction import get_original_record, get_redacted_record
from synapse_workers.runs import Event, Link, Parent, Question, Run, RunSummary, Step, Usage, Waiting
from synapse_workers.workflow.definition import Workflow
from synapse_workers.workflow.routing import resolve_targets


class StoredRun:
    """A snapshot of one run.

    Args:
        store: The ledger.
        run_id: The run to read.
        include_payloads: If False, inputs, outputs and approval questions are not read.

    Attributes:
        header: The run's header.
        steps: Its steps in order of creation, so that step N is `steps[N - 1]`.

    Raises:
        UnknownRun: The run does not exist.
        NewerFormatError: A newer release stored the run.
    """

    def __init__(self, store: LedgerStore, run_id: str, *, include_payloads: bool = True) -> None:
        self._store, key = store, f"synapse:run:{run_id}"
        fields = is_run_id(run_id) and store.call_with_retry(
            lambda: (
                store.redis.hgetall(key) if include_payloads else _read_fields_without_payloads(store, key)
            )
        )
        if not fields:
            raise UnknownRun.from_run_id(run_id)
        if json.loads(fields["head"])["format"] > STORAGE_FORMAT:
            raise NewerFormatError.from_run_id(run_id)
        self.run_id, self._fields, self.header = run_id, fields, RunHeader.model_validate_json(fields["head"])
        self.steps = [
            StepRecord.model_validate_json(fields[str(index + 1)]) for index in range(self.header.step_count)
        ]

    def to_run(self) -> Run:
        """Return the public `Run`: the started steps in start order, each fan-out with its items."""
        header = self.header
        steps_by_parent: dict[int | None, list[StepRecord]] = {}
        for record in self.steps:
            if record.start_order or record.parent_step_number:
                steps_by_parent.setdefault(record.parent_step_number, []).append(record)

        def build_step(record: StepRecord) -> Step:
            return Step(
                role=record.role,
                status=record.status,
                outcome=record.outcome,
                output=self._decode_field(f"{record.number}:out"),
                attempts=record.attempt_count,
                number=record.number,
                error=self._decode_field(f"{record.number}:error"),
                waiting_for=record.waiting_for,
                needs_person=record.approval_subject is not None,
                started=_to_seconds(record.started_at_ms),
                ended=_to_seconds(record.ended_at_ms),
                items=[build_step(item) for item in steps_by_parent.get(record.number, ())],
                question=self.get_question(record),
                wait=_build_wait_status(record),
                child=record.child_run_id,
            )

        top_level_steps = sorted(steps_by_parent.get(None, ()), key=lambda record: record.start_order or 0)
        is_completed = header.status == "completed"
        return Run(
            run_id=self.run_id,
            workflow=header.workflow,
            status=header.status,
            input=self._decode_field("0:out") or {},
            output=self._decode_field(f"{header.output_step_number}:out") if is_completed else None,
            error=self._decode_field("error"),
            steps=[build_step(record) for record in top_level_steps],
            held=[
                build_step(record)
                for record in self.steps
                if record.is_held and not (record.start_order or record.parent_step_number)
            ],
            version=header.version,
            created=header.created_at_ms / 1000,
            ended=_to_seconds(header.ended_at_ms),
            labels=header.labels,
            usage=Usage.from_models(header.usage),
            parent=_build_parent(header),
        )

    def get_question(self, step: StepRecord) -> Question | None:
        """Return the pending approval question of `step`, or None.

        It is also None without `include_payloads`, and for a question stored in format 1.
        """
        if not (
            step.approval_subject
            and (step.deadline_ms or step.question_id)
            and (fields := self._decode_field(f"{step.number}:question"))
        ):
            return None
        # A user who has decided for one assignee may not decide for another.
        barred_users = [
            user_name
            for user_name, assignee in self._assignees_by_decider.items()
            if fields.get("assignee") not in (None, assignee)
        ]
        return Question(
            **get_redacted_record(fields),
            id=step.question_id,
            deadline=step.deadline_ms and step.deadline_ms / 1000,
            barred=sorted(barred_users),
        )

    def get_original_values(self, step: StepRecord) -> dict[str, Any]:
        """Return the `values` of the pending question of `step`, without redaction."""
        return dict(get_original_record(self._decode_field(f"{step.number}:question"))["values"])

    @cached_property
    def _assignees_by_decider(self) -> dict[str, str]:
        """The root run stores this for its whole tree of runs."""
        store, parent = self._store, self.header.parent
        root_deciders = parent and store.call_with_retry(
            lambda: store.redis.hget(f"synapse:run:{parent.root_run_id}", "deciders")
        )
        return dict(json.loads(root_deciders or self._fields.get("deciders", "{}")))

    def get_input(self, step: StepRecord | None) -> Any:
        """Return the input of `step`, or of the run if `step` is None. A window's input is empty."""
        source = 0 if step is None else step.source_step_number
        return self._decode_field(f"{step.number}:in" if step and source is None else f"{source}:out") or {}

    def build_links(self, workflow: Workflow) -> list[Link]:
        """Return each step's source steps and target roles. `workflow` is the run's pinned version."""
        return [
            Link(
                number=step.number,
                role=step.role,
                status=step.status,
                sources=[
                    self._decode_field(f"{step.number}:signal:{index + 1}")
                    for index in range(step.accepted_arrival_count)
                ]
                if step.source_step_number is None
                else [step.source_step_number],
                input=self._decode_field(f"{step.number}:in"),
                targets=resolve_targets(workflow, step.role, step.outcome)
                if step.outcome and not step.parent_step_number
                else [],
            )
            for step in self.steps
        ]

    def has_applied_request(self, request: IdempotentRequest) -> bool:
        """Return whether the run has applied a request with the idempotency key of `request`."""
        return (
            f"request:{request.token}" in self._fields
            or self._fields.get(f"request:{request.legacy_token}") == request.legacy_fingerprint
        )

    def _decode_field(self, field: str) -> Any:
        text = inline_blobs(self._fields.get(field, "null"), lambda digest: self._fields[f"blob:{digest}"])
        return decode_json(text)


def _read_fields_without_payloads(store: LedgerStore, key: str) -> dict[str, str]:
    if not (header_json := store.redis.hget(key, "head")):
        return {}
    step_numbers = range(1, json.loads(header_json).get("steps", 0) + 1)
    names = ["error", *(f"{number}{suffix}" for number in step_numbers for suffix in ("", ":error"))]
    fields = {name: text for name, text in zip(names, store.redis.hmget(key, names), strict=True) if text}
    # `fields` is empty if the run has expired between the two reads.
    return fields and {**fields, "head": header_json}


def read_summaries(store: LedgerStore, run_ids: Sequence[str]) -> list[RunSummary]:
    """Return the summaries of `run_ids` in the same order, omitting runs that do not exist."""
    run_ids = list(filter(is_run_id, run_ids))

    def read_headers() -> Any:
        pipeline = store.redis.pipeline(transaction=False)
        for run_id in run_ids:
            pipeline.hget(f"synapse:run:{run_id}", "head")
        return pipeline.execute()

    headers = zip(run_ids, store.call_with_retry(read_headers), strict=True)
    return [_build_summary(run_id, RunHeader.model_validate_json(text)) for run_id, text in headers if text]


def read_summary(store: LedgerStore, run_id: str) -> RunSummary:
    """Return the summary of run `run_id`, or raise `UnknownRun` if it does not exist."""
    for summary in read_summaries(store, [run_id]):
        return summary
    raise UnknownRun.from_run_id(run_id)


def read_events(store: LedgerStore, run_id: str, after_event_id: int) -> list[Event]:
    """Return the events of run `run_id` after `after_event_id`. Ids start at 1, so 0 returns all."""
    texts = store.call_with_retry(lambda: store.redis.lrange(f"synapse:events:{run_id}", after_event_id, -1))
    blobs = read_blobs(store, run_id, texts, {})
    events = (decode_json(inline_blobs(text, blobs.__getitem__)) for text in texts)
    return [
        Event(**{**get_redacted_record(event), "id": event_id, "time": event["time"] / 1000})
        for event_id, event in enumerate(events, start=after_event_id + 1)
    ]


def read_definition(store: LedgerStore, version: str, context: dict[str, Any] | None = None) -> Workflow:
    """Return the stored workflow `version`, validated with the pydantic validation `context`.

    Raises:
        SynapseError: That version has expired.
    """
    definition_json = store.call_with_retry(lambda: store.redis.hget(f"synapse:definition:{version}", "json"))
    if definition_json is None:
        raise SynapseError(f"Version {version} of the workflow is no longer in Redis.")
    return Workflow.model_validate_json(definition_json, context=context)


def _build_summary(run_id: str, header: RunHeader) -> RunSummary:
    return RunSummary(
        run_id=run_id,
        workflow=header.workflow,
        status=header.status,
        created=header.created_at_ms / 1000,
        ended=_to_seconds(header.ended_at_ms),
        events=header.event_count,
        cursor=header.sort_key,
        labels=header.labels,
        outcomes=sorted(header.outcome_counts),
        usage=Usage.from_models(header.usage),
        parent=_build_parent(header),
    )


def _build_parent(header: RunHeader) -> Parent | None:
    return (
        Parent.model_validate(header.parent.model_dump(include=set(Parent.model_fields)))
        if header.parent
        else None
    )


def _build_wait_status(step: StepRecord) -> Waiting | None:
    if not (step.signal_subscription and step.deadline_ms):
        return None
    # A signal's subject is "signal:WORKFLOW:NAME:KEY".
    missing = [subject.split(":")[2] for subject in step.wait_subjects if subject.startswith("signal:")]
    return Waiting(
        signals=list(step.signal_subscription.signals),
        missing=missing,
        key=step.signal_subscription.key,
        deadline=step.deadline_ms / 1000,
    )


def _to_seconds(milliseconds: int | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000
