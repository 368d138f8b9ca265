"""One attempt at a step's work: the `StepContext` of its handler, and the `Host` of its engine.

It writes the engine's events to the ledger, and enforces approvals, guarantees and fleet-wide model limits
before each call. Every wait becomes a `SuspendStep`, so that the worker is released.
"""

import asyncio
import contextlib
import dataclasses
import itertools
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor

from neuron_core import BaseTool, Host, RunEvent, ToolStep
from neuron_core.models import Model, ModelError
from neuron_core.serialization.dates import are_dates_text
from neuron_core.tools.copied_fields import reports_copied_fields
from synapse_workers.ledger.lease import Lease
from synapse_workers.ledger.messages import get_pool_queue, get_role_queue
from synapse_workers.ledger.records import StepEvent
from synapse_workers.payloads import Payload
from synapse_workers.roles import RoleHandler
from synapse_workers.runtime import approvals, child_runs
from synapse_workers.runtime.conversion_guard import ConversionGuard
from synapse_workers.runtime.current_step import current_attempt
from synapse_workers.runtime.guarantee_monitor import GuaranteeMonitor
from synapse_workers.runtime.side_effects import SideEffectGuard
from synapse_workers.runtime.text_relay import TextRelay
from synapse_workers.step_control import SuspendStep, WaitRequest, WorkResult
from synapse_workers.tracing.step_spans import StepSpans, current_step_spans
from synapse_workers.workflow.definition import ModelSettings

# Blocking ledger calls get their own threads, since the user's tools could fill the loop's default executor.
_ledger_threads = ThreadPoolExecutor(8, thread_name_prefix="synapse-ledger")
_FALLBACK_CALL_ID = "fallback"

# The first storage format whose runs compare dates by time, and enforce their schemas' date formats.
FIRST_TYPED_DATES_FORMAT = 3


class StepAttempt(Host):
    """Connects a role's handler to a leased step. `roles/context.py` documents the `StepContext` members.

    Attributes:
        state: The role's keyed state, which `role_state()` returns, or None if the role has none.
        conversions: Checks what validation changes between the payload's guards and a call.
        spans: The step's tracing spans, which record nothing while tracing is off.
    """

    def __init__(
        self,
        lease: Lease,
        handler: RoleHandler,
        payload: Payload,
        state: Payload | None,
        monitor: GuaranteeMonitor,
    ) -> None:
        self._monitor, self.spans = monitor, current_step_spans.get()
        self.lease, self.handler, self.payload, self.state = lease, handler, payload, state
        if handler.role.approval and handler.role.approval.form:
            lease.history[:] = approvals.apply_call_corrections(lease.history)
        self.history, self.pool = lease.history, lease.step.pool
        self.step_id = f"{lease.claim.run_id}:{lease.step.identity}"
        self._model_call_counter = itertools.count()
        self._side_effects = SideEffectGuard(lease, handler, payload)
        self.conversions = ConversionGuard(lease, handler, monitor)
        self._is_tool_unrepeatable = self._is_tool_guarded = False
        self._text_relay: TextRelay | None = None
        self._serialize_turn: Callable[[str | None], str] | None = None

    async def run_work(self) -> WorkResult:
        """Run the handler's work with this attempt as the current one, and return its result."""
        current_attempt.set(self)
        are_dates_text.set(self.lease.claim.format < FIRST_TYPED_DATES_FORMAT)
        reports_copied_fields.set(self._monitor.tracks_copied_values)
        self.spans.begin_step(self.handler)
        return await self.handler.run_work(self)

    # `StepContext`, which handlers call.

    @property
    def run_id(self) -> str:
        return self.lease.claim.run_id

    @property
    def storage_format(self) -> int:
        return self.lease.claim.format

    @property
    def events_since_retry(self) -> list[StepEvent]:
        retry_positions = (
            position for position, event in enumerate(self.history, start=1) if event.type == "step_retried"
        )
        return self.history[max(retry_positions, default=0) :]

    @property
    def host(self) -> Host:
        return self

    @property
    def has_conversation(self) -> bool:
        return self.lease.step.conversation_name is not None

    async def read_conversation(self) -> list[str]:
        return await _run_in_ledger_thread(self.lease.read_conversation)

    def checkpoint_turn_with(self, serialize_turn: Callable[[str | None], str]) -> None:
        self._serialize_turn = serialize_turn

    def add_event(self, event_type: str, data: Payload) -> None:
        self.lease.add_event(event_type, data)

    def move_to_pool(self, pool: str) -> None:
        # The queue of a step that is pinned to a host has "@HOST" in its name.
        if pool != self.pool and "@" not in self.lease.step.queue:
            raise SuspendStep(self.build_pool_transfer(pool))

    def build_pool_transfer(self, pool: str) -> WaitRequest:
        handler = self.handler
        queue = (
            get_role_queue(handler.workflow, handler.role_name)
            if pool == handler.role.pool
            else get_pool_queue(handler.workflow.name, pool)
        )
        return WaitRequest(queue=queue, pool=pool)

    def run_child(self, file: str, payload: Payload, call: ToolStep | None = None) -> Payload:
        """As `StepContext.run_child`. If the child is a tool, each `call` of it has its own child run."""
        if call is None and not any(event.type == "child_ended" for event in self.history):
            self.conversions.check_child(payload)
        taint_context = self._monitor.build_child_context(payload, call.name if call else None, self.payload)
        taint_context |= self.conversions.build_child_context(payload, call.name if call else None)
        if self._side_effects.is_counted(call.name if call else None):
            taint_context = {**taint_context, "counted": True}
        if assignee := self._side_effects.resolve_assignee(payload):
            taint_context = {**taint_context, "assignee": assignee}
        call_id = (self._side_effects.get_call_identity(call) or call.id) if call else ""
        return child_runs.require_child_output(
            self.lease, self.handler, file, payload, call_id, taint_context
        )

    def is_tool_guarded(self, tool: BaseTool) -> bool:
        return self._side_effects.is_guarded(tool)

    async def start_fallback(self, function: BaseTool) -> Host:
        call = ToolStep(function.name, self.payload, id=_FALLBACK_CALL_ID)
        if self._side_effects.admit_fallback(function, call):
            self.add_event("fallback_started", {"id": call.id, "counted": True})
            await _run_in_ledger_thread(lambda: self.lease.flush_events(wait_for_replica=True))
        return _FallbackHost(self)

    def is_tool_observed(self, tool_name: str) -> bool:
        return type(self.spans) is not StepSpans or self._monitor.is_tool_monitored(tool_name)

    def trace_solver_job(self, backend_name: str) -> contextlib.AbstractContextManager[object]:
        return self.spans.trace_solver_job(backend_name)

    # `Host`, which the engine calls.

    async def record(self, event: RunEvent) -> None:
        """Add `event` to the step's history, and persist it now if a crash must not lose it."""
        if "usage" in event.data:
            event = self._add_cost(event)
        self.spans.record_event(event)
        if self._text_relay and event.type in ("proposed", "text_rejected"):
            event = await self._text_relay.finish_turn(event)
        is_guarded_start = event.type == "tool_started" and self._is_tool_guarded
        self.lease.add_event(event.type, {**event.data, "counted": True} if is_guarded_start else event.data)
        if self._serialize_turn and event.type in ("tool_started", "tool_result"):
            self.lease.pending_exchange = self._serialize_turn(None)
        if event.type == "tool_started":
            if self._is_tool_unrepeatable or self._is_tool_guarded:
                # If a failover lost this event, the tool would run again without anyone's approval.
                await _run_in_ledger_thread(lambda: self.lease.flush_events(wait_for_replica=True))
            elif self.lease.pending_exchange:
                await _run_in_ledger_thread(self.lease.flush_events)
        elif self.handler.must_persist_immediately(event.type):
            await _run_in_ledger_thread(self.lease.flush_events)

    async def show(self, event: RunEvent) -> None:
        """Relay a `text_delta` to the run's readers. Record any other `event`."""
        if event.type != "text_delta":
            return await self.record(event)
        self._text_relay = self._text_relay or TextRelay(
            lambda turn, text: _run_in_ledger_thread(lambda: self.lease.publish_partial_text(turn, text))
        )
        self._text_relay.append_delta(event)

    async def wait_before_retry(self, seconds: float) -> None:
        """Suspend the step for `seconds`, instead of sleeping on the worker."""
        raise SuspendStep(WaitRequest(seconds, "a retry of its model"))

    @contextlib.asynccontextmanager
    async def wrap_model_call(self, model: Model) -> AsyncIterator[None]:
        """Hold a slot of the fleet-wide concurrency and rate limits of `model` during one call.

        Raises:
            SuspendStep: If the step must first move to the `llm` pool, or wait for a slot.
            GuaranteeViolationError: If a tool result would show the model a hidden field.
        """
        self.move_to_pool("llm")
        self._monitor.check_tool_results()
        model_settings = self.handler.workflow.models.get(model.name, ModelSettings())
        fleet_settings = self.handler.registry.settings
        concurrency = model_settings.concurrency or fleet_settings.model_concurrency
        per_minute = model_settings.per_minute or fleet_settings.model_per_minute
        slot_name, call_index, cooldown_seconds = f"model:{model.name}", next(self._model_call_counter), 0.0
        interval_seconds = 60 / per_minute if per_minute else 0
        delay = await _run_in_ledger_thread(
            lambda: self.lease.acquire_slot(slot_name, call_index, concurrency, interval_seconds)
        )
        if isinstance(delay, WaitRequest):
            raise SuspendStep(delay._replace(reason=f"a turn at {model.name}"))
        try:
            await asyncio.sleep(delay)
            with self.spans.trace_model_call(model.name):
                yield
        except ModelError as error:
            # The cooldown blocks every role that uses the model, so this role's timeout caps `retry_after`.
            cooldown_seconds = min(error.retry_after or 0, self.handler.role.timeout)
            raise
        finally:
            if concurrency or cooldown_seconds:
                await _run_in_ledger_thread(
                    lambda: self.lease.release_slot(slot_name, call_index, cooldown_seconds)
                )

    async def before_tool(self, tool: BaseTool, call: ToolStep, interrupted: bool) -> str | None:
        """Get the approvals for `call`, move to the tool's pool, and check the guarantees on the tool.

        It never rejects the call by returning a reason. It raises to suspend, end or fail the step.
        """
        approval, is_approved = self.handler.role.approval, False
        arguments = call.arguments
        changes = [] if self.handler.role.prompt else self.conversions.check_call(tool, call, self.payload)
        if approval and tool.name in approval.tools:
            is_approved = approvals.require_call_approval(self.lease, approval, call, self.payload)
        self._is_tool_guarded = self.is_tool_guarded(tool)
        if self._is_tool_guarded:
            self._side_effects.admit_call(tool, call, arguments)
        elif interrupted and not tool.repeatable:
            assignee = self._side_effects.resolve_assignee(arguments)
            approvals.require_repeat_approval(self.lease, call.name, arguments, assignee)
        if tool.pool:
            self.move_to_pool(tool.pool)
        if self._monitor.is_tool_monitored(tool.name):
            await _run_in_ledger_thread(
                lambda: self._monitor.check_tool_call(
                    tool.name, arguments, self.payload, is_approved, changes
                )
            )
        if isinstance(tool, child_runs.ChildWorkflowTool):
            if self._serialize_turn:  # The child runs before the call's `tool_started` event.
                self.lease.pending_exchange = self._serialize_turn(call.id)
                await _run_in_ledger_thread(self.lease.flush_events)
            self.run_child(tool.reference, call.arguments, call)
        self._is_tool_unrepeatable = not tool.repeatable
        return None

    def resolve_idempotency_key(self, call: ToolStep, key: str) -> str:
        """Return the key of `call`. For counted work, first record that the call has taken it."""
        return self._side_effects.resolve_key(self.step_id, call, key)

    def _add_cost(self, event: RunEvent) -> RunEvent:
        """Add `cost` to `event` now, so that a later change of the price does not affect it."""
        price = self.handler.workflow.models.get(event.data.get("model", ""), ModelSettings()).price
        usage = event.data["usage"]
        input_tokens, output_tokens = usage["input_tokens"], usage["output_tokens"]
        if price is None or input_tokens is output_tokens is None:
            return event
        cost = ((input_tokens or 0) * price.input + (output_tokens or 0) * price.output) / 1e6
        return RunEvent(type=event.type, data={**event.data, "cost": cost})


class _FallbackHost(Host):
    """The host of a fallback function's engine, whose events stay out of the history of `attempt`."""

    def __init__(self, attempt: StepAttempt) -> None:
        self._attempt = attempt

    async def before_tool(self, tool: BaseTool, call: ToolStep, interrupted: bool) -> str | None:
        self._attempt.conversions.check_call(tool, call, self._attempt.payload)
        return None

    def resolve_idempotency_key(self, call: ToolStep, key: str) -> str:
        return self._attempt.resolve_idempotency_key(dataclasses.replace(call, id=_FALLBACK_CALL_ID), key)


async def _run_in_ledger_thread[T](operation: Callable[[], T]) -> T:
    if (loop := asyncio._get_running_loop()) is None:  # An inline step has its own thread.
        return operation()
    return await loop.run_in_executor(_ledger_threads, operation)
