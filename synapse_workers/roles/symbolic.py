"""The handler of a symbolic role: a Python function (`call`), ordered `rules`, or both.

The engine runs the role with a `SymbolicPlanner`, so that policies, approvals and guarantees apply as they do
to a model's tool calls. Two fast paths keep short steps cheap: an inline role needs no event loop, and a role
that is a single unguarded function bypasses the engine's loop.
"""

import copy
import dataclasses
from functools import cached_property

from neuron_core import BaseTool, Engine, RunState, SymbolicPlanner, ToolStep, tool
from neuron_core.engine.tool_invocation import call_tool
from neuron_core.schema.pydantic_models import BoundSchema
from neuron_core.schema.schema_view import SchemaView
from neuron_core.state import serialize_step
from neuron_core.tools.function import FunctionTool, build_payload_tool, with_idempotent_validation
from synapse_workers.payloads import Payload, validate_payload
from synapse_workers.roles.context import HistoryEvent, StepContext
from synapse_workers.roles.engine_handler import EngineHandler, are_tools_repeatable, build_run_request
from synapse_workers.step_control import WorkResult

# The planner proposes at most the role's function, one rule's tool and the completion.
_MAX_ENGINE_STEPS = 3


class SymbolicHandler(EngineHandler):
    """Calls the role's function, if any, and then takes the outcome from the first rule that matches."""

    _engine: Engine | None = None
    _tool_references: dict[str, str]

    @cached_property
    def is_inline(self) -> bool:
        """Whether a step calls at most one function, which is blocking, repeatable and has no own timeout."""
        role = self.role
        tools = (
            tool(self.registry.resolve_reference(self.workflow, reference))
            for reference in role.function_references
        )
        return (
            not (role.evaluator or role.tool_timeout or (role.call and role.all_tools))
            and set(role.all_tools) <= set(role.function_references)
            and all(
                type(function) is FunctionTool and function.repeatable and not function.is_async
                for function in tools
            )
        )

    @cached_property
    def function(self) -> BaseTool | None:
        if not self.role.call:
            return None
        return self._adapt_tool(
            build_payload_tool(self.registry.resolve_reference(self.workflow, self.role.call))
        )

    def _adapt_tool(self, source: BaseTool) -> BaseTool:
        return with_idempotent_validation(source) if self.workflow.pydantic_model_names else source

    async def run_work(self, context: StepContext) -> WorkResult:
        engine = self._engine = self._engine or await self._create_engine()
        if context.storage_format < 3 and not (self.workflow.pydantic_model_names or self.role.policies):
            engine = copy.copy(engine)
            engine.decimals_as_numbers = False  # The run's later roles expect a `Decimal` as a string.
        if self._can_bypass_engine and not context.history:
            output = await _call_without_engine(engine, context)
            if output is not None:
                return WorkResult("done", output)
        # A manual retry follows a fix, possibly of the function, so a repeatable function runs again.
        # Counted work with two calls keeps the first one's result, so that only the second is repeated.
        has_two_calls = self.role.call and self.role.all_tools
        keeps_results = not are_tools_repeatable(engine) or (
            has_two_calls and any(map(context.is_tool_guarded, engine.tools.values()))
        )
        prior_events = context.history if keeps_results else context.events_since_retry
        request = build_run_request(context, context.payload)
        result = await self.run_engine(engine, context, request, prior_events)
        is_passthrough = not any(event.type == "tool_result" for event in context.history)
        return result._replace(written_fields=()) if is_passthrough else result

    def get_output_schema(self) -> Payload | None:
        # `_normalize_result` has run the pydantic validators, and a plain dict does not run them again.
        return dict(self.role.output or {}) if self._has_pydantic_output else self.role.output

    def get_tool_reference(self, tool_name: str) -> str | None:
        return self._tool_references.get(tool_name)

    def must_persist_immediately(self, event_type: str) -> bool:
        # The step's commit follows at once, unless a rule's tool is called after the role's function.
        return event_type == "tool_result" and bool(self.role.call and self.role.all_tools)

    def select_events_to_persist[E: HistoryEvent](self, events: list[E]) -> list[E]:
        # Events that only duplicate the step's input and output would triple its size in Redis.
        role = self.role
        # A result is kept if its `tool_started` event is already stored, as for counted work.
        event_types = {event.type for event in events}
        is_start_stored = "tool_result" in event_types and "tool_started" not in event_types
        has_metadata = any(event.data.get("metadata") for event in events)
        if role.call and not (role.all_tools or is_start_stored or has_metadata):
            return [event for event in events if "rule" in event.data]
        return super().select_events_to_persist(events)

    @cached_property
    def _can_bypass_engine(self) -> bool:
        """Whether the role is only a function of the plain payload, so that nothing can reject the call."""
        role = self.role
        is_guarded = role.rules or role.all_tools or role.policies or (role.approval and role.approval.tools)
        if is_guarded or self._has_pydantic_output or not (self.is_inline and self._engine):
            return False
        return all(
            function.parameters == {"type": "object"} and not function.argument_adapter
            for function in self._engine.tools.values()
        )

    @property
    def _has_pydantic_output(self) -> bool:
        """Whether the output is the function's result, and its schema is a pydantic model."""
        role = self.role
        return (
            bool(role.call)
            and isinstance(role.output, BoundSchema)
            and not any(rule.tool for rule in role.rules)
        )

    async def _create_engine(self) -> Engine:
        role, tools = self.role, await self.registry.load_tools(self.workflow, self.role)
        function = self.function
        names = {reference: loaded_tool.name for reference, loaded_tool in tools.items()}
        self._tool_references = {name: reference for reference, name in names.items()}
        rules = [{**rule.model_dump(), "tool": names.get(rule.tool or "", rule.tool)} for rule in role.rules]
        planner = SymbolicPlanner(
            rules, function.name if function else None, build_payload=self._normalize_result
        )
        engine_tools = [*map(self._adapt_tool, tools.values()), *([function] if function else [])]
        return self.build_engine(planner, engine_tools, max_steps=_MAX_ENGINE_STEPS)

    def _normalize_result(self, payload: Payload, result: Payload) -> Payload:
        """Pass the function's `result` through the pydantic output model, with the carried fields it needs.

        This precedes the rules, so that they test the same values that the next role receives.
        """
        if not self._has_pydantic_output:
            return result
        carry = self.role.carry
        absent_names = SchemaView.from_schema(self.role.output).field_set.names - result.keys()
        carried = {
            name: value
            for name, value in payload.items()
            if name in absent_names and (carry is True or name in (carry or ()))
        }
        output = validate_payload({**carried, **result}, self.role.output, "its output", is_revalidation=True)
        return {name: value for name, value in output.items() if name not in carried}


async def _call_without_engine(engine: Engine, context: StepContext) -> Payload | None:
    """Call the engine's only tool directly. The engine's loop costs a fifth of a short step.

    Returns:
        The result, if it is a JSON object without an error or metadata. Otherwise None, and the engine must
        run: a call that was made is then in the history, as the events that the engine would have recorded.
    """
    (function,) = engine.tools.values()
    if context.is_tool_observed(function.name) or context.is_tool_guarded(function):
        return None
    call = ToolStep(function.name, context.payload, id="1.1")
    state = RunState(build_run_request(context, context.payload), {})
    result = await call_tool(
        function, call, state, context.host, None, engine.max_result_bytes, engine.decimals_as_numbers
    )
    if result.error is None and not result.metadata and isinstance(result.output, dict):
        return result.output
    call_fields = {"id": call.id, "tool": call.name}
    context.add_event("proposed", {"steps": [serialize_step(call, call.id)]})
    context.add_event("tool_started", call_fields)
    context.add_event("tool_result", {**call_fields, **dataclasses.asdict(result)})
    return None
