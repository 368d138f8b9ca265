"""The agent loop: the planner proposes steps, the evaluator's rules check them, and approved steps run.

The loop is event-sourced. Every change is a `RunEvent` that is applied to the `RunState` and passed to the
`Host`, so a run can be resumed in any process by replaying its events.
"""

import asyncio
import contextlib
import dataclasses
import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any

from neuron_core.contract import CompletionEnvelope, RunEvent, RunRequest
from neuron_core.engine.call_preparation import prepare_call
from neuron_core.engine.evaluator import Evaluator
from neuron_core.engine.host import Host
from neuron_core.engine.model_call import ModelCall
from neuron_core.engine.text_streamer import TextStreamer
from neuron_core.engine.tool_invocation import call_tool, make_storable
from neuron_core.errors import UsageError
from neuron_core.models.retry import sum_retry_delays
from neuron_core.planners.base import ModelQuery, Planner
from neuron_core.redaction import redact_error_text
from neuron_core.rules.output_schema import OutputSchemaRule
from neuron_core.serialization.json_values import copy_as_json
from neuron_core.state import RunState, Turn, serialize_step
from neuron_core.steps import CompletionStep, Proposal, Rejection, RunStopped, Step, ToolStep
from neuron_core.tools.arguments import InvalidArgumentsError, are_equal, restore_fractions
from neuron_core.tools.base import BaseTool, PreparedCall, ToolResult
from neuron_core.tools.function import tool
from neuron_core.tools.naming import index_tools_by_name
from neuron_core.tracebacks import append_error_location, extract_traceback

# `max_steps` counts proposals, so without this limit one proposal could make any number of calls.
_MAX_CALLS_PER_TURN = 32
_DEFAULT_HOST = Host()


class Engine:
    """A guarded agent loop. It keeps no run state, so it can serve concurrent runs on any event loop.

    Args:
        planner: Proposes the steps of each turn.
        tools: The tools that steps may call. A plain function is wrapped by `tool`.
        evaluator: The rules that check each step. The default is `Evaluator.standard()`.
        max_steps: The maximum number of proposals in one attempt, including rejected ones.
        max_rejections: How many consecutive proposals may be rejected before the next rejection fails the
            run.
        timeout_seconds: The timeout of a run, or None for no timeout.
        tool_timeout_seconds: The timeout of one tool call, or None for no timeout.
        max_model_retries: The maximum number of retries of one model call.
        max_result_bytes: The maximum size of one tool result, as JSON.
        decimals_as_numbers: Whether a `Decimal` in a tool result becomes an exact number instead of a string.

    Raises:
        UsageError: A tool has no valid parameter schema, or two tools have the same name.
    """

    def __init__(
        self,
        planner: Planner,
        tools: Iterable[BaseTool | Callable[..., Any]] = (),
        evaluator: Evaluator | None = None,
        *,
        max_steps: int = 10,
        max_rejections: int = 3,
        timeout_seconds: float | None = 300,
        tool_timeout_seconds: float | None = 60,
        max_model_retries: int = 5,
        max_result_bytes: int = 1024 * 1024,
        decimals_as_numbers: bool = False,
    ) -> None:
        self.planner = planner
        self.tools = index_tools_by_name(tool(source) for source in tools)
        for registered_tool in self.tools.values():
            if not isinstance(registered_tool.parameters, dict):
                raise UsageError(
                    f'The parameters of the tool "{registered_tool.name}" must be a JSON Schema.'
                )
        self.evaluator = evaluator or Evaluator.standard()
        if planner.output_schema is not None:
            # The schema rule runs first, so that the user's rules see only valid outputs.
            self.evaluator = Evaluator([OutputSchemaRule(planner.output_schema), self.evaluator])
        self.max_steps = max_steps
        self.max_rejections = max_rejections
        self.timeout_seconds = timeout_seconds
        self.tool_timeout_seconds = tool_timeout_seconds
        self.max_model_retries = max_model_retries
        self.max_result_bytes = max_result_bytes
        self.decimals_as_numbers = decimals_as_numbers

    async def run(
        self, request: RunRequest, *, history: Sequence[RunEvent] = (), host: Host | None = None
    ) -> CompletionEnvelope:
        """Run `request` until it completes or fails.

        Args:
            request: The payload, the run id and any conversation memory.
            history: The recorded events of this run, to resume it. No finished model or tool call is
                repeated.
            host: Receives the events and hooks. An exception from it propagates, unless it is `RunStopped`.

        Returns:
            The run's result. A failed run is returned too, with `status="failed"`.
        """
        return await _RunLoop(self, request, history, host or _DEFAULT_HOST).run_to_completion()

    async def stream(
        self, request: RunRequest, *, history: Sequence[RunEvent] = (), host: Host | None = None
    ) -> AsyncIterator[RunEvent]:
        """Run `request` with the same arguments as `run`, and yield each new event.

        The last event has the type "finished". Closing the iterator cancels the run.
        """
        events: asyncio.Queue[RunEvent | None] = asyncio.Queue()
        run = _RunLoop(self, request, history, host or _DEFAULT_HOST, events.put_nowait)
        task = asyncio.create_task(run.run_to_completion())
        task.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while event := await events.get():
                yield event
            task.result()
        finally:
            task.cancel()


class _RunLoop:
    """The mutable state and the control flow of one call of `Engine.run` or `Engine.stream`."""

    def __init__(
        self,
        engine: Engine,
        request: RunRequest,
        history: Sequence[RunEvent],
        host: Host,
        listener: Callable[[RunEvent], None] | None = None,
    ) -> None:
        self._engine = engine
        self._host = host
        self._listener = listener
        self._state = RunState(request, engine.tools, engine.evaluator.iter_rules())
        self._deadline: float | None = None
        self._completed_envelope: CompletionEnvelope | None = None
        self._streamer: TextStreamer | None = None
        for event in history:
            self._state.apply_event(event)
            if event.type == "finished" and event.data["status"] == "completed":
                self._completed_envelope = CompletionEnvelope(usage=self._state.usage, **event.data)

    async def run_to_completion(self) -> CompletionEnvelope:
        """Run the remaining turns under the run's timeout, and return the result."""
        if self._completed_envelope:
            return self._completed_envelope
        remaining_seconds = self._engine.timeout_seconds
        if remaining_seconds is not None:
            remaining_seconds -= sum_retry_delays([failure for _, failure in self._state.model_errors])
            self._deadline = asyncio.get_running_loop().time() + remaining_seconds
        # Without a timeout, the run needs no event loop, so an `InlineRunner` can drive it.
        timeout = None if remaining_seconds is None else asyncio.timeout_at(self._deadline)
        try:
            async with timeout or contextlib.nullcontext():
                step = await self._run_turns()
        except RunStopped as stop:
            return await self._finish_run("failed", "failed", None, stop.stop_reason, str(stop))
        except TimeoutError:
            if not (timeout and timeout.expired()):
                raise
            return await self._finish_run("failed", "failed", None, "timeout", self._format_timeout_message())
        return await self._finish_run("completed", step.outcome, step.output, "completed", None)

    def _format_timeout_message(self) -> str:
        turn = self._state.turns[-1] if self._state.turns else None
        running_tools = (
            [step.name for step in turn.pending_steps if step.id in turn.started_ids] if turn else []
        )
        tool_clause = f' while "{running_tools[0]}" ran' if running_tools else ""
        return f"The run timed out{tool_clause}: its time limit is {self._engine.timeout_seconds:g} s."

    async def _finish_run(
        self, status: str, outcome: str, output: dict[str, Any] | None, stop_reason: str, error: str | None
    ) -> CompletionEnvelope:
        if error and self._streamer:
            await self._streamer.retract_text(stop_reason, error)
        usage = self._state.usage
        data: dict[str, Any] = {
            "status": status,
            "outcome": outcome,
            "output": output,
            "stop_reason": stop_reason,
            "error": error,
        }
        # The event omits `usage`, which the model calls' events have, so a sum over events counts it once.
        await self._record_event("finished", data)
        return CompletionEnvelope(usage=usage, **data)

    async def _record_event(self, event_type: str, data: dict[str, Any]) -> None:
        event = RunEvent(type=event_type, data=data)
        self._state.apply_event(event)
        await self._host.record(event)
        if self._listener:
            self._listener(event)
        if event_type == "rejected" and self._streamer:
            await self._streamer.retract_text(data["code"], data["reason"])

    async def _publish_text_event(self, event_type: str, data: dict[str, Any]) -> None:
        event = RunEvent(type=event_type, data=data)
        await self._host.show(event)
        if self._listener:
            self._listener(event)

    async def _run_turns(self) -> CompletionStep:
        """Finish the latest turn's pending steps, then request proposals until a completion is approved."""
        state = self._state
        while True:
            if len(state.turns) > state.attempt_start_index:
                turn = state.turns[-1]
                # "fault" is the stored key of `Proposal.rejection`, which rejects the whole turn.
                if "fault" in turn.data and not turn.rejections:
                    await self._record_event("rejected", {"id": str(len(state.turns)), **turn.data["fault"]})
                for rejection in turn.rejections.values():
                    if rejection.fatal:
                        raise RunStopped(rejection.code, rejection.reason)
                for step in turn.pending_steps:
                    if await self._process_step(step, turn) and isinstance(step, CompletionStep):
                        return step
                if turn.rejections:
                    self._enforce_rejection_limit()
            await self._request_proposal()

    async def _request_proposal(self) -> None:
        engine, state = self._engine, self._state
        if len(state.turns) - state.attempt_start_index >= engine.max_steps:
            message = f"The run reached its step limit (max_steps = {engine.max_steps}) without an answer."
            raise RunStopped("max_steps", message + _describe_last_rejection(state.turns[-1:]))
        try:
            plan = engine.planner.propose(state)
            if not isinstance(plan, Proposal) and inspect.isawaitable(plan):
                plan = await plan
            if not isinstance(plan, Proposal | ModelQuery):
                plan = Proposal([_normalize_step(plan)])
        except RunStopped:
            raise
        except Exception as error:
            message = redact_error_text(f"The planner raised {type(error).__name__}: {error}")
            raise RunStopped(
                "planner_error", append_error_location(message, extract_traceback(error))
            ) from error
        turn_number = len(state.turns) + 1
        if isinstance(plan, ModelQuery):
            streamer = self._streamer = TextStreamer(self._publish_text_event, turn_number)
            max_retries, deadline = engine.max_model_retries, self._deadline
            model_call = ModelCall(
                state, self._host, engine.evaluator, self._record_event, max_retries, deadline, streamer
            )
            plan = await model_call.request_proposal(plan)
        steps = [
            serialize_step(step, f"{turn_number}.{index}") for index, step in enumerate(plan.steps, start=1)
        ]
        data = {"steps": steps, **plan.event_data}
        if any(result.error is not None for turn in state.turns for result in turn.results.values()):
            data["after_error"] = True
        if plan.rejection:
            data["fault"] = dataclasses.asdict(plan.rejection)
        await self._record_event("proposed", data)

    async def _process_step(self, step: Step, turn: Turn) -> bool:
        """Check `step` against the rules, run it if it is an approved tool call, and return whether it was
        approved.
        """
        engine, state = self._engine, self._state
        if len(turn.results) >= _MAX_CALLS_PER_TURN:
            reason = f"At most {_MAX_CALLS_PER_TURN} calls are made at once."
            return await self._reject_step(step, Rejection("too_many_calls", reason, "Engine"))
        prepared = await self._prepare_call(step, turn) if isinstance(step, ToolStep) else None
        if isinstance(step, ToolStep) and isinstance(prepared, PreparedCall):
            earlier_try_ids = tuple(earlier.id for earlier in state.list_earlier_tries(step))
            step = dataclasses.replace(state.get_normalized_call(step), earlier_try_ids=earlier_try_ids)
            if fractions := turn.data.get("fractions"):
                step = dataclasses.replace(step, arguments=restore_fractions(step.arguments, fractions))
        if rejection := engine.evaluator.check(step, state):
            return await self._reject_step(step, rejection)
        if isinstance(step, CompletionStep):
            return True
        if isinstance(prepared, ToolResult):
            result = prepared
        else:
            assert prepared
            requested_tool = engine.tools[step.name]
            if denial_reason := await self._host.before_tool(
                requested_tool, step, state.was_interrupted(step)
            ):
                return await self._reject_step(
                    step, Rejection("denied", denial_reason, "Host", withdraw=True)
                )
            await self._record_event("tool_started", {"id": step.id, "tool": step.name})
            result = await call_tool(
                requested_tool,
                step,
                state,
                self._host,
                engine.tool_timeout_seconds,
                engine.max_result_bytes,
                engine.decimals_as_numbers,
                prepared.run,
            )
        result_data = {"output": result.output, "error": result.error, "metadata": result.metadata}
        await self._record_event("tool_result", {"id": step.id, "tool": step.name, **result_data})
        return True

    async def _prepare_call(self, call: ToolStep, turn: Turn) -> PreparedCall | ToolResult:
        """Normalize the arguments of `call`, and record them if they differ from the proposed ones.

        Returns:
            The prepared call or, if it cannot run, its error result. A rule's rejection takes precedence.
        """
        engine, state = self._engine, self._state
        requested_tool = engine.tools.get(call.name)
        if requested_tool is None or call.malformed is not None:
            return ToolResult(
                error="The arguments are not JSON." if requested_tool else "There is no such tool."
            )
        try:
            prepared = prepare_call(requested_tool, call, state, self._host)
        except (Exception, SystemExit) as error:  # A user's validator may raise any exception.
            result = (
                ToolResult.from_invalid_arguments(call.name, error)
                if isinstance(error, InvalidArgumentsError)
                else ToolResult.from_exception(error)
            )
            if call.id in turn.started_ids:
                result.metadata["interrupted"] = True
            return make_storable(result, requested_tool, engine.max_result_bytes, engine.decimals_as_numbers)
        arguments = prepared.arguments
        if call.id not in state.stored_arguments and not are_equal(arguments.values, call.arguments):
            defaulted = sorted(map(list, arguments.defaulted_paths), key=repr)
            await self._record_event(
                "arguments_normalized",
                {"id": call.id, "tool": call.name, "arguments": arguments.values, "defaulted": defaulted},
            )
        return prepared

    async def _reject_step(self, step: Step, rejection: Rejection) -> bool:
        await self._record_event(
            "rejected", {"id": step.id, "tool": step.name, **dataclasses.asdict(rejection)}
        )
        if rejection.fatal:
            raise RunStopped(rejection.code, rejection.reason)
        return False

    def _enforce_rejection_limit(self) -> None:
        rejected_turns: list[Turn] = []
        for turn in self._state.attempt_turns:
            rejected_turns = [*rejected_turns, turn] if turn.is_rejected else []
        max_rejections = self._engine.max_rejections
        if len(rejected_turns) > max_rejections:
            message = (
                f"{len(rejected_turns)} proposals in a row were rejected (max_rejections = {max_rejections})."
            )
            raise RunStopped("max_rejections", message + _describe_last_rejection(rejected_turns))


def _normalize_step(step: object) -> Step:
    if isinstance(step, ToolStep):
        return dataclasses.replace(step, arguments=copy_as_json(dict(step.arguments)))
    if isinstance(step, CompletionStep):
        return dataclasses.replace(step, output=copy_as_json(dict(step.output)))
    raise TypeError(f"propose() must return a ToolStep or a CompletionStep, not {type(step).__name__}")


def _describe_last_rejection(turns: list[Turn]) -> str:
    rejections = [rejection for turn in turns for rejection in turn.rejections.values()]
    return f" The last rejection was {rejections[-1].code}: {rejections[-1].reason}" if rejections else ""
