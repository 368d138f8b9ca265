"""A worker's lease on a step, and the writes that only the lease's holder can make.

Each write carries the lease's fencing token. The Lua scripts reject it once the step has been cancelled or
leased to another worker, so a stalled worker cannot overwrite its successor's work.
"""

import math
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from pydantic import TypeAdapter

from neuron_core.errors import SynapseError
from neuron_core.serialization.json_values import MAX_BYTES
from synapse_workers.errors import NewerFormatError
from synapse_workers.ledger.blobs import BlobExtractor, inline_blobs, read_blobs
from synapse_workers.ledger.commands import build_new_run
from synapse_workers.ledger.conversations import read_exchange_texts
from synapse_workers.ledger.history_cache import CachedHistory
from synapse_workers.ledger.projects import get_project_scope
from synapse_workers.ledger.queries import read_events
from synapse_workers.ledger.records import Arrival, FanOutSeries, StepClaim, StepEvent
from synapse_workers.ledger.store import LedgerStore, compute_digest, to_milliseconds
from synapse_workers.payloads import Payload, decode_json, encode_json
from synapse_workers.redaction import (
    get_original_record,
    redact_partial_text,
    redact_record,
    redact_secrets,
    serialize_event,
)
from synapse_workers.settings import Settings
from synapse_workers.step_control import ChildRunRequest, WaitRequest
from synapse_workers.traceparent import resolve_traceparent
from synapse_workers.workflow.definition import Workflow
from synapse_workers.workflow.step_logic import Trail

_ARRIVALS_ADAPTER = TypeAdapter(list[Arrival])


class LeaseLostError(SynapseError):
    """The step was cancelled, or another worker has taken it over."""


class LeaseHolder(NamedTuple):
    """The terms on which a worker claims a step. `lua/lib/leases.lua` reads these fields by name.

    Attributes:
        worker_name: The worker.
        lease_ms: The lease's duration until its first renewal.
        token: The fencing token. It is random, because a Redis that has lost its latest writes would repeat
            the values of a counter.
        is_tracing: Whether the worker exports traces.
    """

    worker_name: str
    lease_ms: int
    token: str
    is_tracing: bool = False


class Lease:
    """A claimed step. Every method that runs a fenced script raises `LeaseLostError` if the lease has ended.

    Args:
        store: The ledger.
        holder: The terms of the claim.
        claim_json: The claim as `lua/lib/leases.lua` returns it, with blob references.

    Attributes:
        claim: The step's input and the facts about its run.
        step: The step's record when it was claimed.
        history: The step's events: those loaded by `load_history`, then those added by `add_event`.
        resumed_event_count: How many of `history` were loaded.
        pending_events: Events that the next write stores.
        pending_exchange: The step's unfinished turn, which `flush_events` stores in its conversation.
        locked_state_name: The name of the keyed state that the step has locked, if any.
        can_defer_commit: False once the step has started work that must not be repeated.
    """

    def __init__(self, store: LedgerStore, holder: LeaseHolder, claim_json: str) -> None:
        self._store, self.holder, self.token = store, holder, holder.token
        # Only blobs stored before the claim. A failover could lose a later one without losing the lease.
        self._blobs: dict[str, str] = {}
        self._run_id = claim_json[len('{"run_id":"') :].partition('"')[0]
        self.claim = StepClaim.model_validate(decode_json(self._resolve_blobs([claim_json])[0]))
        self.step = self.claim.step
        self.history: list[StepEvent] = []
        self.resumed_event_count = 0
        self.pending_events: list[StepEvent] = []
        self.pending_exchange: str | None = None
        self._fence = {"run_id": self.claim.run_id, "step_number": self.step.number, "token": self.token}
        self.locked_state_name: str | None = None
        self.can_defer_commit = True

    @classmethod
    def claim_step(
        cls,
        store: LedgerStore,
        message_id: str,
        queue: str,
        worker_name: str,
        lease_seconds: float,
        *,
        is_tracing: bool = False,
    ) -> Self | None:
        """Lease the step that a Celery message names.

        Args:
            store: The ledger.
            message_id: The message's id, which starts with "RUN_ID:STEP_NUMBER".
            queue: The queue from which the message was taken.
            worker_name: The claiming worker.
            lease_seconds: The lease's duration until its first renewal.
            is_tracing: Whether the worker exports traces.

        Returns:
            The lease, or None if the step is no longer in `queue`, as for a duplicate message.

        Raises:
            NewerFormatError: A newer release stored the run.
        """
        holder = LeaseHolder(worker_name, to_milliseconds(lease_seconds), os.urandom(8).hex(), is_tracing)
        reply = store.run_script("claim_step", {"message_id": message_id, "queue": queue, **holder._asdict()})
        if reply == "newer_format":
            raise NewerFormatError.from_run_id(message_id.partition(":")[0])
        return cls(store, holder, reply) if reply else None

    def load_history(self, cached_history: CachedHistory) -> CachedHistory:
        """Fill `history` and `claim.arrivals`, page by page.

        Args:
            cached_history: What this worker has already read of the step's history.

        Returns:
            The whole history, to cache for the step's next claim.
        """
        loaded, arrivals = cached_history, self.claim.arrivals
        # At least one page is read, to verify the cached events.
        while self.claim.history_length and (
            loaded is cached_history or loaded.offset < self.claim.history_length
        ):
            offset, previous_event, *page = self._run_fenced_script("read_history", {"offset": loaded.offset})
            if previous_event != (loaded.last_event_text or ""):
                # A failover has lost some of the cached events.
                loaded = CachedHistory()
                continue
            texts = self._resolve_blobs(page)
            events = (
                *loaded.events,
                *(StepEvent.model_validate(get_original_record(decode_json(text))) for text in texts),
            )
            last_event_text = page[-1] if page else loaded.last_event_text
            loaded = CachedHistory(events, offset, last_event_text, loaded.size_bytes + sum(map(len, texts)))
        if self.claim.history_length:
            self.history += loaded.events
            self.resumed_event_count = len(self.history)
        if self.history and self.history[-1].type == "decided":
            # Wait for the approval decision to replicate before acting on it.
            self.flush_events(wait_for_replica=True)
        while len(arrivals) < self.step.accepted_arrival_count and not self.step.abort_reason:
            page = self._run_fenced_script("read_arrivals", {"first_position": len(arrivals) + 1})
            arrivals += _ARRIVALS_ADAPTER.validate_python(decode_json(self._resolve_blobs([page])[0]))
        return loaded

    def add_event(self, event_type: str, data: dict[str, Any]) -> None:
        """Append an event of `event_type` with `data` to `history`. The next write stores it."""
        event = StepEvent(type=event_type, data=data)
        self.history.append(event)
        self.pending_events.append(event)

    def flush_events(self, *, is_isolated: bool = False, wait_for_replica: bool = False) -> None:
        """Store `pending_events` now, as a checkpoint from which another worker can resume.

        Args:
            is_isolated: No other step runs in this process, so a crash can be attributed to this one.
            wait_for_replica: Return only once a replica has the events, if there is a replica.
        """
        args = {"batch_id": os.urandom(4).hex(), "is_isolated": is_isolated or None}
        if self.pending_exchange:
            args["exchange"], self.pending_exchange = self.pending_exchange, None
        self._run_with_pending_events("append_events", args, wait_for_replica=wait_for_replica)

    def store_event(self, event_type: str, data: dict[str, Any]) -> None:
        """Store and replicate an event of `event_type` with `data`, and append it to `history`.

        It does not touch `pending_events`, so a tool's thread may call it.
        """
        args, text = {"batch_id": os.urandom(4).hex()}, serialize_event(event_type, data)
        self._run_fenced_script("append_events", args, text, wait_for_replica=True)
        self.history.append(StepEvent(type=event_type, data=data))

    def publish_partial_text(self, turn: int, text: str) -> None:
        """Store `text`, all that the model has streamed so far in `turn`, for clients that follow the run."""
        self._run_fenced_script("store_partial_text", {"turn": turn}, encode_json(redact_partial_text(text)))

    def read_conversation(self) -> list[str]:
        """Return the exchanges of the step's conversation as JSON text, oldest first."""
        return read_exchange_texts(self._store, self.step.conversation_name or "")

    def suspend_step(self, wait: WaitRequest) -> None:
        """Store `pending_events` and end the lease. The step is enqueued again when `wait` is over."""
        child_run, question_or_input, child_definition = wait.child or (
            None,
            encode_json(redact_record(wait.question, "values", "refused")) if wait.question else "",
            "",
        )
        args = {
            "delay_ms": None if wait.seconds == math.inf else to_milliseconds(wait.seconds),
            "reason": redact_secrets(wait.reason),
            "subject": wait.subject,
            "slot_limit": wait.limit,
            "subscription": wait.listen,
            "child_run": child_run,
            "queue": wait.queue,
            "pool": wait.pool,
            "cause": wait.cause,
            "state_name": self.locked_state_name,
        }
        self._run_with_pending_events("suspend_step", args, question_or_input, child_definition)

    def read_fan_out_decisions(self) -> list[Payload]:
        """Return the data of the `decided` events of the fan-out step to which this item belongs."""
        return [
            event.data
            for event in read_events(self._store, self.claim.run_id, 0)
            if event.type == "decided" and event.step == self.step.parent_step_number
        ]

    def derive_child_run_id(self, call_id: str) -> str:
        """Return the run id of the child for `call_id`, which is the same in every attempt of the step."""
        return compute_digest(f"{self.claim.run_id}:{self.step.identity}:{call_id}")[:20]

    def build_child_wait(
        self,
        settings: Settings,
        child: Workflow,
        workflow_directory: str,
        run_id: str,
        input_json: str,
        guarantee_context: Payload,
    ) -> WaitRequest:
        """Build the request that starts a child run and waits for it.

        The child is part of a run that was accepted, so admission control does not apply.

        Args:
            settings: Supplies the default retention.
            child: The child's workflow.
            workflow_directory: The directory of that workflow's file. It is stored only in embedded mode.
            run_id: The result of `derive_child_run_id`.
            input_json: The child's validated input.
            guarantee_context: Further stored fields of its `RunAncestry`, for the ancestors' guarantees.
        """
        claim = self.claim
        new_run = build_new_run(self._store, settings, child, decode_json(input_json), input_json)
        visit_counts = {
            **(claim.parent.ancestor_visit_counts if claim.parent else {}),
            claim.topic: claim.ancestor_visit_count + 1,
        }
        # The keys are the aliases of `RunAncestry`.
        ancestry = {
            "run_id": claim.run_id,
            "workflow": claim.workflow,
            "step": self.step.number,
            "root": claim.parent.root_run_id if claim.parent else claim.run_id,
            "above": visit_counts,
            **guarantee_context,
        }
        new_run["header"] |= {"parent": ancestry, "folder": claim.workflow_directory and workflow_directory}
        if scope := get_project_scope(self._store, child, workflow_directory):
            new_run["header"]["scope"] = scope
        # If the worker exports traces, the child's span is nested under this step's.
        if traceparent := resolve_traceparent(None) or claim.traceparent:
            new_run["header"]["trace"] = traceparent
        request = ChildRunRequest({**new_run, "id": run_id}, input_json, child.stored_json)
        return WaitRequest(reason=f"its child, run {run_id} of {child.name}", child=request)

    def fan_out(
        self,
        item_inputs: Sequence[str],
        series: FanOutSeries,
        trail: Trail | None = None,
        item_flow_controls: Sequence[Payload] = (),
    ) -> None:
        """Start one step for each item, and end the lease. This step resumes when all of them have ended.

        Args:
            item_inputs: Each item's input, as JSON text.
            series: Identifies the items that an earlier fan-out has started.
            trail: The route state of the items.
            item_flow_controls: Each item's result of `build_flow_controls`, or empty if there are none.
        """
        extractor = BlobExtractor(self._blobs)
        texts = [extractor.extract_blobs(text) for text in item_inputs]
        args = {
            **series._asdict(),
            "max_bytes": MAX_BYTES,
            "flow_controls": item_flow_controls or None,
            "route_state": encode_json(trail) if trail else None,
            "identity": self.step.identity,
            "blobs": extractor.blobs or None,
        }
        self._run_fenced_script("fan_out", args, *texts)

    def count_starts(self, location: str, call_index: int, start_count: int, limit: int) -> int:
        """Count starts of work that a guarantee limits with `at_most`.

        Args:
            location: The role or tool that the guarantee limits.
            call_index: Identifies the call within the step. A repeated call is not counted again.
            start_count: The number of starts to add.
            limit: The maximum for the run. A total above it is not stored.

        Returns:
            The run's total, including these starts.
        """
        args = {"location": location, "call_index": call_index, "start_count": start_count, "limit": limit}
        return int(self._run_fenced_script("count_starts", args)[0])

    def acquire_slot(
        self, name: str, call_index: int, slot_limit: int | None, interval_seconds: float
    ) -> WaitRequest | float:
        """Acquire a slot of a fleet-wide semaphore, and a reservation from its rate limiter.

        Args:
            name: The name of the semaphore and the rate limiter.
            call_index: Identifies the call within this lease.
            slot_limit: The number of slots, or None for no concurrency limit.
            interval_seconds: The minimum time between two reservations, or 0 for no rate limit.

        Returns:
            On success, the seconds to sleep before starting. Otherwise a request to suspend the step, after
            which it must call again.
        """
        args = {
            "name": name,
            "call_index": call_index,
            "slot_limit": slot_limit,
            "interval_ms": to_milliseconds(interval_seconds),
        }
        verdict, delay_ms = self._run_fenced_script("acquire_slot", args)
        if verdict == "full":
            return WaitRequest(86400, subject=name, limit=slot_limit)
        return WaitRequest(delay_ms / 1000) if verdict == "later" else float(delay_ms / 1000)

    def release_slot(self, name: str, call_index: int, cooldown_seconds: float) -> None:
        """Release the slot of `name` for `call_index`, and delay all callers by `cooldown_seconds`."""
        args = {"name": name, "call_index": call_index, "cooldown_ms": to_milliseconds(cooldown_seconds)}
        self._store.run_script("release_slot", {**self._fence, **args})

    def lock_state(self, key: str | None) -> WaitRequest | Payload:
        """Lock the role's keyed state for `key` until the lease ends.

        Returns:
            The state, or a request to wait if another step has locked it.
        """
        workflow_name = self.claim.project_scope + self.claim.workflow
        name = f"state:{workflow_name}:{self.step.role}:{compute_digest(encode_json(key))}"
        if isinstance(wait := self.acquire_slot(name, 0, 1, 0), WaitRequest):
            return wait
        self.locked_state_name, store = name, self._store
        state: Payload = decode_json(
            store.call_with_retry(lambda: store.redis.get(f"synapse:{name}")) or "{}"
        )
        return state

    def serialize_pending_writes(self, *payloads: str) -> tuple[Payload, list[str]]:
        """Prepare the JSON texts `payloads`, followed by `pending_events`, for a script that stores them.

        Returns:
            The script's arguments (the fence, the model usage and the new blobs), and the texts with their
            large values replaced by blob references.
        """
        extractor, events = BlobExtractor(self._blobs), self.pending_events
        event_texts = (serialize_event(event.type, event.data) for event in events)
        texts = list(map(extractor.extract_blobs, (*payloads, *event_texts)))
        model_calls = [_extract_model_usage(event.data) for event in events if "usage" in event.data]
        return {**self._fence, "model_calls": model_calls or None, "blobs": extractor.blobs or None}, texts

    def _run_with_pending_events(
        self, script_name: str, args: dict[str, Any], *texts: str, wait_for_replica: bool = False
    ) -> Any:
        event_args, event_texts = self.serialize_pending_writes()
        self.pending_events = []
        return self._run_fenced_script(
            script_name, {**args, **event_args}, *texts, *event_texts, wait_for_replica=wait_for_replica
        )

    def _resolve_blobs(self, texts: list[str]) -> list[str]:
        self._blobs = read_blobs(self._store, self._run_id, texts, self._blobs)
        return [inline_blobs(text, self._blobs.__getitem__) for text in texts]

    def _run_fenced_script(
        self, script_name: str, args: dict[str, Any], *texts: str, wait_for_replica: bool = False
    ) -> Any:
        reply = self._store.run_script(
            script_name, {**self._fence, **args}, *texts, wait_for_replica=wait_for_replica
        )
        if not reply:
            raise LeaseLostError
        return reply


def _extract_model_usage(event_data: Payload) -> Payload:
    amounts = {"calls": 1, **event_data["usage"], "cost": event_data.get("cost")}
    return {
        "model": event_data.get("model", ""),
        "amounts": {name: amount for name, amount in amounts.items() if amount is not None},
    }


def renew_leases(store: LedgerStore, leases: Iterable[Lease], lease_seconds: float) -> list[str]:
    """Extend `leases` to `lease_seconds` from now, and return the tokens of those that are lost.

    Raises:
        RedisUnavailable: Redis is unreachable. The call is not retried.
    """
    if not (fences := [lease._fence for lease in leases]):
        return []
    args = {"leases": fences, "lease_ms": to_milliseconds(lease_seconds)}
    lost_tokens: list[str] = store.run_script("renew_leases", args, outage_timeout_seconds=0)
    return lost_tokens
