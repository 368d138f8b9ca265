"""Grades single-turn tool calling, with the engine's rules and without them.

No tool is executed. The calls of the model's first turn are compared with the accepted calls, in any order.
"""

import contextlib
import itertools
import json
import re
from typing import Any, Self

import jsonschema_rs
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from neuron_core import BaseTool, Engine, NeuroPlanner, RunRequest, RunStopped, ToolResult, ToolStep
from neuron_core.models import ChatRequest, Model, ToolSpec, UserMessage
from neuron_core.planners.parsing.markup import strip_thinking
from neuron_core.planners.parsing.tool_call_parser import parse_tool_calls
from neuron_core.planners.prompted_tools import CALL_FORMAT_INSTRUCTION, describe_tools
from neuron_core.tools.arguments import NormalizedArguments
from neuron_core.tools.base import PreparedCall
from synapse_workers.evaluation.recording_host import RecordingHost
from synapse_workers.evaluation.verdict import Grade, TaskVerdict

# Enough for a model that reasons before it answers, and a bound for one that repeats itself endlessly.
MAX_TOKENS = 1024
_JSON_SCHEMA_DRAFT = "https://json-schema.org/draft/2020-12/schema"


class ToolTask(BaseModel):
    """A question that should be answered with tool calls.

    Attributes:
        id: The task's name in the report.
        question: The user's message.
        tools: The tools that the model can call.
        accepted: One `{tool: {argument: [acceptable values]}}` for each expected call. An empty string among
            the values makes the argument optional.
    """

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    id: str = ""
    question: str = Field(min_length=1)
    tools: tuple[ToolSpec, ...] = Field(min_length=1)
    accepted: tuple[dict[str, dict[str, list[Any]]], ...] = Field(max_length=8)

    @field_validator("tools", mode="before")
    @classmethod
    def _unwrap_tool_specs(cls, tools: Any) -> Any:
        """Accept OpenAI's `{"function": {...}}` wrapper, and drop the keys that `ToolSpec` does not have."""
        if not isinstance(tools, list):
            return tools
        specs = [tool.get("function", tool) if isinstance(tool, dict) else tool for tool in tools]
        known_fields = ToolSpec.model_fields
        return [
            {field: spec[field] for field in known_fields if spec.get(field) is not None}
            if isinstance(spec, dict)
            else spec
            for spec in specs
        ]

    @model_validator(mode="after")
    def _validate_tools(self) -> Self:
        names = [spec.name for spec in self.tools]
        if len(set(names)) < len(names):
            raise ValueError(f"two of the task's tools have the same name: {', '.join(names)}")
        for name in itertools.chain(*self.accepted):
            if name not in names:
                raise ValueError(f'"accepted" names "{name}", which is not one of its tools')
        for spec in self.tools:
            try:
                jsonschema_rs.meta.validate({**spec.parameters, "$schema": _JSON_SCHEMA_DRAFT})
            except jsonschema_rs.ValidationError as error:
                raise ValueError(
                    f'the parameters of "{spec.name}" are not JSON Schema: {error.message}'
                ) from None
        return self


class _RecordingTool(BaseTool):
    """A stub tool that appends each call to a shared list."""

    def __init__(self, spec: ToolSpec, calls: list[ToolStep]) -> None:
        self.name, self.description, self.parameters = spec.name, spec.description, spec.parameters
        self._calls = calls

    def prepare_call(
        self, arguments: dict[str, Any], stored: NormalizedArguments | None = None
    ) -> PreparedCall:
        # The model is graded on what it wrote, so no default is added.
        return super().prepare_call(arguments, NormalizedArguments(arguments))

    async def run(self, /, **arguments: Any) -> ToolResult:
        self._calls.append(ToolStep(self.name, arguments))
        return ToolResult()


class _FirstCallsHost(RecordingHost):
    """Stops the run at the first model call after a tool has been called."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[ToolStep] = []

    def wrap_model_call(self, model: Model) -> contextlib.AbstractAsyncContextManager[None]:
        if self.calls:
            raise RunStopped("called", "The tools have no results to go on with.")
        return super().wrap_model_call(model)


async def grade_guarded(task: ToolTask, model: Model) -> TaskVerdict:
    """Run `task` on an engine with the standard rules until a turn executes a call, and grade that turn's
    calls.
    """
    host = _FirstCallsHost()
    planner = NeuroPlanner(model, temperature=0, max_tokens=MAX_TOKENS)
    engine = Engine(planner, [_RecordingTool(spec, host.calls) for spec in task.tools], timeout_seconds=None)
    envelope = await host.run(engine, RunRequest(input={"question": task.question}))
    if envelope.status == "failed" and not host.calls:
        return TaskVerdict(grade="abstained", answer=envelope.error or "")
    return _grade_calls(task, host.calls, (envelope.output or {}).get("text", ""))


async def grade_unguarded(task: ToolTask, model: Model) -> TaskVerdict:
    """Ask `model` for one unconstrained reply to `task`, with the tools in the prompt, and grade its calls.

    The engine's own code describes the tools and parses the reply, so neither step biases the comparison.
    """
    tool_descriptions = describe_tools(_RecordingTool(spec, []) for spec in task.tools)
    request = ChatRequest(
        system=f"{tool_descriptions}\n\n{CALL_FORMAT_INSTRUCTION}",
        messages=(UserMessage(text=task.question),),
        temperature=0,
        max_tokens=MAX_TOKENS,
    )
    reply = await model.chat(request)
    calls = [ToolStep(call.name, call.arguments, call.malformed) for call in reply.tool_calls]
    calls = calls or parse_tool_calls(
        strip_thinking(reply.text), {spec.name: spec.parameters for spec in task.tools}
    )
    if reply.ending != "stop" and not calls:
        return TaskVerdict(grade="abstained", answer=f'The reply ended as "{reply.ending}".')
    return _grade_calls(task, calls, reply.text)


def _grade_calls(task: ToolTask, calls: list[ToolStep], fallback_answer: str) -> TaskVerdict:
    invalid_count = sum(not _is_valid_call(call, task) for call in calls)
    is_right = len(calls) == len(task.accepted) and any(
        all(
            call.name in accepted_call and matches_accepted_values(call.arguments, accepted_call[call.name])
            for call, accepted_call in zip(calls, order, strict=True)
        )
        for order in itertools.permutations(task.accepted)
    )
    grade: Grade = "right" if is_right and not invalid_count else "wrong" if calls else "abstained"
    answer = "; ".join(
        f"{call.name} {call.malformed or json.dumps(call.arguments, ensure_ascii=False)}" for call in calls
    )
    return TaskVerdict(grade=grade, answer=answer or fallback_answer, invalid_calls=invalid_count)


def _is_valid_call(call: ToolStep, task: ToolTask) -> bool:
    """Validate the arguments with `jsonschema_rs` directly, so that the engine's validation does not grade
    itself.
    """
    schema = next((spec.parameters for spec in task.tools if spec.name == call.name), None)
    if schema is None or call.malformed is not None:
        return False
    closed_schema = {"unevaluatedProperties": False, **schema} if schema.get("properties") else schema
    try:
        validator = jsonschema_rs.Draft202012Validator(closed_schema, offline=True, validate_formats=False)
        return validator.is_valid(call.arguments)
    except jsonschema_rs.ValidationError:  # The schema has an unresolvable reference.
        return False


def matches_accepted_values(arguments: dict[str, Any], accepted: dict[str, Any]) -> bool:
    """Return whether `arguments` has only the names in `accepted`, each with one of its acceptable values.

    A name can be absent from `arguments` only if its acceptable values include the empty string.
    """
    choices = {name: values if isinstance(values, list) else [values] for name, values in accepted.items()}
    return arguments.keys() <= choices.keys() and all(
        any(_is_equivalent(arguments[name], value) for value in values) if name in arguments else "" in values
        for name, values in choices.items()
    )


def _is_equivalent(actual: Any, expected: Any) -> bool:
    if isinstance(expected, dict):
        return isinstance(actual, dict) and matches_accepted_values(actual, expected)
    if isinstance(expected, list):
        return (
            isinstance(actual, list)
            and len(actual) == len(expected)
            and all(map(_is_equivalent, actual, expected, strict=False))
        )
    # A spreadsheet stored the number as text.
    if isinstance(expected, str) and type(actual) in (int, float):
        with contextlib.suppress(ValueError):
            return bool(float(expected) == actual)
    if isinstance(expected, str):
        return isinstance(actual, str) and _normalize_text(actual) == _normalize_text(expected)
    return bool(actual == expected) and isinstance(actual, bool) == isinstance(expected, bool)


def _normalize_text(text: str) -> str:
    """Remove differences in letter case, separators, and the notation of powers and products."""
    return re.sub(r"[\s,_*]", "", text.replace("**", "^")).casefold()
