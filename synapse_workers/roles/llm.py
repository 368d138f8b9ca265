"""The handler of an LLM role (`prompt = "..."`): an agent loop in which a model proposes each step.

The step moves to another worker pool for a tool that belongs there, and back to the `llm` pool for the next
model call. If no model is configured or the loop fails, the role's `fallback` function supplies the output.
"""

import itertools
from functools import cached_property, partial
from typing import NoReturn

from neuron_core import (
    CompletionEnvelope,
    CompletionStep,
    Engine,
    FinishRule,
    Model,
    NeuroPlanner,
    Planner,
    RunEvent,
    RunState,
    SymbolicPlanner,
)
from neuron_core.planners.conversation import to_message_text
from neuron_core.tools.function import build_payload_tool, with_idempotent_validation
from neuron_core.tracebacks import append_error_location
from synapse_workers.payloads import Payload, validate_payload
from synapse_workers.roles.context import StepContext
from synapse_workers.roles.conversation import StoredConversation
from synapse_workers.roles.engine_handler import EngineHandler, build_run_request, get_last_tool_metadata
from synapse_workers.step_control import (
    ChildRunFailedError,
    StepFailedError,
    SuspendStep,
    WaitRequest,
    WorkResult,
)

NO_MODEL_MESSAGE = (
    "it needs a model, and none is set. Set SYNAPSE_MODEL, such as ollama:qwen2.5:7b, where the worker runs."
)
_DEFAULT_TOOL_TIMEOUT_SECONDS = 60


class LlmHandler(EngineHandler):
    """Runs the engine with a `NeuroPlanner`, and appends the turn to the role's conversation, if any."""

    is_inline = False

    async def run_work(self, context: StepContext) -> WorkResult:
        role = self.role
        conversation = await StoredConversation.load(context, role.memory) if role.memory else None
        request = build_run_request(
            context, context.payload, conversation.exchanges if conversation else (), role.sees
        )
        if conversation:
            context.checkpoint_turn_with(partial(conversation.serialize_turn, request))
        is_in_tool_pool = context.pool != role.pool
        if is_in_tool_pool not in self._engines and (
            is_in_tool_pool or role.model or self.registry.settings.model
        ):
            planner = (
                _PoolTransferPlanner(context.build_pool_transfer(role.pool))
                if is_in_tool_pool
                else self.build_planner(*self._load_models())
            )
            tools = await self.registry.load_tools(self.workflow, role)
            self._engines[is_in_tool_pool] = self.build_engine(
                planner,
                [*tools.values()],
                max_steps=role.max_steps,
                tool_timeout_seconds=_DEFAULT_TOOL_TIMEOUT_SECONDS,
            )
        if role.fallback and (model_error := _find_unfinished_fallback(context)):
            return await self._run_fallback(role.fallback, context, model_error)
        try:
            if is_in_tool_pool not in self._engines:
                raise StepFailedError(NO_MODEL_MESSAGE)
            result = await self.run_engine(self._engines[is_in_tool_pool], context, request, context.history)
        except StepFailedError as error:
            if not role.fallback or isinstance(error, ChildRunFailedError):
                raise
            # The conversation keeps the turn's calls but not this answer, which may quote hidden fields.
            context.add_event("fallback", {"function": role.fallback, "reason": str(error)})
            return await self._run_fallback(role.fallback, context, str(error))
        if conversation is None:
            return result
        answer = result.output if role.output else result.output["text"]
        return result._replace(memory_update=conversation.build_update(request, answer))

    def must_persist_immediately(self, event_type: str) -> bool:
        return event_type in ("proposed", "arguments_normalized", "tool_result", "text_rejected")

    def build_planner(self, model: Model, fallback_model: Model | None = None) -> NeuroPlanner:
        """Build the planner that prompts `model`, or `fallback_model` if that fails."""
        role = self.role
        return NeuroPlanner(
            model,
            role.prompt,
            output_schema=role.output,
            outcome_field=role.outcome_field,
            context_tokens=role.context_tokens,
            fallback_model=fallback_model,
            examples=role.examples,
            native_tools=role.native_tools,
            temperature=role.temperature,
            max_tokens=role.max_tokens,
            thinking=role.thinking,
            stream=role.stream,
        )

    @cached_property
    def _engines(self) -> dict[bool, Engine]:
        """The engines built so far, keyed by whether they run in a tool's pool instead of the `llm` pool."""
        return {}

    def _load_models(self) -> list[Model]:
        names = (self.role.model or self.registry.settings.model, self.role.fallback_model)
        return [self.registry.get_model(self.workflow, name) for name in names if name]

    async def _run_fallback(self, reference: str, context: StepContext, model_error: str) -> WorkResult:
        """Call the function `reference` with the payload, and validate its result like a model's."""
        function = build_payload_tool(self.registry.resolve_reference(self.workflow, reference))
        uses_pydantic = bool(self.workflow.pydantic_model_names)
        function = with_idempotent_validation(function) if uses_pydantic else function
        engine = Engine(
            SymbolicPlanner(call=function.name),
            [function],
            decimals_as_numbers=uses_pydantic or context.storage_format >= 3,
        )
        host = await context.start_fallback(function)
        # These events stay out of the step's history, from which the model's conversation is resumed.
        events = [
            event async for event in engine.stream(build_run_request(context, context.payload), host=host)
        ]
        envelope = CompletionEnvelope(**events[-1].data)
        if (output := envelope.output) is None:
            metadata = get_last_tool_metadata(events)
            context.add_event("fallback_failed", {"error": envelope.error, "metadata": metadata})
            raise StepFailedError(
                append_error_location(f"{model_error} Its fallback failed too: {envelope.error}", metadata)
            )
        output = validate_payload(
            output, self.role.output, "the output of its fallback", is_revalidation=True
        )
        if reason := await self._find_finish_violation(context, output):
            raise StepFailedError(f"{model_error} The output of its fallback does not meet finish: {reason}")
        field = self.role.outcome_field
        return WorkResult(to_message_text(output.get(field)) if field else envelope.outcome, output)

    async def _find_finish_violation(self, context: StepContext, output: Payload) -> str | None:
        """Return why the fallback's `output` violates the role's `finish` condition, or None.

        The fallback does not know which tools the model called, so its output can misreport them too.
        """
        if not self.role.finish:
            return None
        tools = {
            tool.name: tool for tool in (await self.registry.load_tools(self.workflow, self.role)).values()
        }
        state = RunState(build_run_request(context, context.payload, visible_fields=self.role.sees), tools)
        for event in context.history:
            state.apply_event(RunEvent(type=event.type, data=event.data))
        rejection = FinishRule(**self.role.finish.model_dump()).check(CompletionStep(output), state)
        return rejection.reason if rejection else None


def _find_unfinished_fallback(context: StepContext) -> str | None:
    """Return the model's error if a counted fallback has started or has requested an approval."""
    for event, next_event in itertools.pairwise(context.events_since_retry):
        if event.type == "fallback" and next_event.type in ("fallback_started", "asked"):
            return str(event.data["reason"])
    return None


class _PoolTransferPlanner(Planner):
    """The planner in a tool's pool, which has no model. Asked for a step, it requeues for the `llm` pool."""

    def __init__(self, transfer: WaitRequest) -> None:
        self._transfer = transfer

    def propose(self, state: RunState) -> NoReturn:
        raise SuspendStep(self._transfer)
