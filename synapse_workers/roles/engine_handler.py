"""The base handler of the roles that run on `neuron_core`'s agent engine: symbolic roles and LLM roles.

It builds an engine from the role's tools and rules, resumes it from the step's events, and classifies its
failures as retryable or permanent.
"""

from collections.abc import Sequence

from neuron_core import (
    BaseTool,
    CompletionEnvelope,
    Engine,
    Evaluator,
    Exchange,
    FinishRule,
    Planner,
    PolicyRule,
    RunEvent,
    RunRequest,
)
from neuron_core.serialization.json_values import MAX_BYTES
from neuron_core.tracebacks import append_error_location
from synapse_workers.payloads import Payload
from synapse_workers.roles.base import RoleHandler
from synapse_workers.roles.context import HistoryEvent, StepContext
from synapse_workers.step_control import StepFailedError, WorkResult


class EngineHandler(RoleHandler):
    """A handler whose work is a run of the engine. Subclasses supply the planner."""

    # The engine enforces the role's timeout itself, unless a tool blocks the event loop.
    timeout_grace_seconds = 2

    def select_events_to_persist[E: HistoryEvent](self, events: list[E]) -> list[E]:
        return [event for event in events if event.type != "finished"]

    def build_engine(
        self,
        planner: Planner,
        tools: list[BaseTool],
        *,
        max_steps: int,
        tool_timeout_seconds: float | None = None,
    ) -> Engine:
        """Build an engine that enforces the role's policies, `finish` condition and custom rules.

        Args:
            planner: Proposes the engine's steps.
            tools: The tools that the planner may call.
            max_steps: The engine's step limit.
            tool_timeout_seconds: The timeout of one tool call, if the role sets no `tool_timeout`.

        Raises:
            StepFailedError: If a policy, an approval or a guarantee names a tool that is not in `tools`.
        """
        role, tool_names = self.role, [tool.name for tool in tools]
        guarded_names = [
            *(policy.tool for policy in role.policies),
            *(role.approval.tools if role.approval else ()),
            *self.workflow.guarantee_index.monitored_tools[self.role_name],
        ]
        if unknown_names := [name for name in guarded_names if name not in tool_names]:
            raise StepFailedError(
                f'a policy, approval or guarantee names "{unknown_names[0]}", '
                f"but its tools are: {', '.join(tool_names)}."
            )
        rules: list[object] = [PolicyRule(**policy.model_dump()) for policy in role.policies]
        rules += [FinishRule(**role.finish.model_dump())] if role.finish else []
        rules += [self.registry.resolve_reference(self.workflow, reference) for reference in role.evaluator]
        return Engine(
            planner,
            tools,
            Evaluator.standard(rules),
            max_steps=max_steps,
            max_rejections=role.max_rejections,
            timeout_seconds=None if self.is_inline else role.timeout,
            tool_timeout_seconds=role.tool_timeout or tool_timeout_seconds,
            max_result_bytes=MAX_BYTES,
            decimals_as_numbers=True,
        )

    async def run_engine(
        self,
        engine: Engine,
        context: StepContext,
        run_request: RunRequest,
        prior_events: Sequence[HistoryEvent],
    ) -> WorkResult:
        """Run `engine` on `run_request`, resuming after `prior_events`, and return its outcome and output.

        Raises:
            StepFailedError: If the engine stops without an output.
        """
        history = [RunEvent(type=event.type, data=event.data) for event in prior_events]
        envelope = await engine.run(run_request, history=history, host=context.host)
        if envelope.output is None:
            is_retryable = _is_retryable(envelope, engine, context.history)
            message = f"{envelope.error} ({envelope.stop_reason})"
            if envelope.stop_reason == "tool_error":
                message = append_error_location(message, get_last_tool_metadata(context.history))
            raise StepFailedError(message, is_retryable=is_retryable)
        return WorkResult(envelope.outcome, envelope.output)


def build_run_request(
    context: StepContext,
    payload: Payload,
    memory: tuple[Exchange, ...] = (),
    visible_fields: tuple[str, ...] | None = None,
) -> RunRequest:
    """Build the engine request for the step in `context`, with the input `payload` and earlier `memory`.

    The planner gets only the `visible_fields` of `payload`, or all if that is None.
    """
    # `model_construct` skips validation, which the payload passed when it was stored.
    return RunRequest.model_construct(
        input=payload, run_id=context.step_id, memory=memory, visible_fields=visible_fields
    )


def are_tools_repeatable(engine: Engine) -> bool:
    """Return whether every tool of `engine` is safe to call a second time."""
    return all(tool.repeatable for tool in engine.tools.values())


def get_last_tool_metadata(events: Sequence[HistoryEvent]) -> Payload:
    """Return the metadata of the last `tool_result` in `events`, or an empty dict if there is none."""
    return next((event.data["metadata"] for event in reversed(events) if event.type == "tool_result"), {})


def _is_retryable(envelope: CompletionEnvelope, engine: Engine, history: Sequence[HistoryEvent]) -> bool:
    if envelope.stop_reason == "tool_error" and not are_tools_repeatable(engine):
        # Only a person may repeat such a tool. After an interrupted call, the next attempt asks for
        # approval, as it does for counted work. After any other error, the person has to retry the run.
        starts = [event.data for event in history if event.type == "tool_started"]
        is_counted = bool(starts) and "counted" in starts[-1]
        return is_counted or bool(get_last_tool_metadata(history).get("interrupted"))
    return envelope.stop_reason in ("tool_error", "timeout")
