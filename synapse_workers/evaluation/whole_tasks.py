"""Grades multi-turn tasks of an LLM role, by the tool calls that were executed and by the final output.

The role comes from the user's workflow. Its tools are replaced by stubs that return the results that the task
specifies.
"""

import copy
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from neuron_core import (
    BaseTool,
    CompletionStep,
    Engine,
    Evaluator,
    FinishRule,
    Model,
    PolicyRule,
    RunEvent,
    RunRequest,
    RunState,
    ToolResult,
    ToolStep,
    UsageError,
)
from neuron_core.error_text import format_suggestion_or_choices
from neuron_core.schema.references import inline_references
from neuron_core.schema.validation import find_violation
from neuron_core.serialization.json_values import format_excerpt
from neuron_core.tools.arguments import InvalidArgumentsError
from synapse_workers.evaluation.recording_host import RecordingHost
from synapse_workers.evaluation.tool_calls import MAX_TOKENS, matches_accepted_values
from synapse_workers.evaluation.verdict import TaskVerdict
from synapse_workers.loading import load_workflow
from synapse_workers.roles.llm import LlmHandler
from synapse_workers.runtime.registry import WorkflowRegistry
from synapse_workers.settings import Settings
from synapse_workers.workflow.definition import START, Role


class ExpectedCall(BaseModel):
    """A tool call that a task expects, and the stub's response to it.

    Attributes:
        tool: The tool's name.
        arguments: The value, or a list of acceptable values, of each argument to check.
        result: The value that the stub returns.
        error: An error that the stub returns instead of `result`.
        optional: Whether the task can be right without this call.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    tool: str
    arguments: dict[str, Any] = {}
    result: Any = "ok"
    error: str | None = None
    optional: bool = False

    @model_validator(mode="after")
    def _reject_result_with_error(self) -> Self:
        if self.error and "result" in self.model_fields_set and self.result is not None:
            raise ValueError('a call can have a "result" or an "error", but not both')
        return self

    def matches_arguments(self, tool: BaseTool, arguments: dict[str, Any]) -> bool:
        """Return whether the `arguments` of a call to `tool` match. An omitted argument also matches as its
        default.
        """
        argument_variants = [arguments]
        with suppress(InvalidArgumentsError):
            argument_variants.append(tool.prepare_call(arguments).arguments.values)
        return all(
            any(_matches_expected_fields(candidate, {name: value}) for candidate in argument_variants)
            for name, value in self.arguments.items()
        )


class WholeTask(BaseModel):
    """An input to an LLM role, with the expected tool calls and output.

    Attributes:
        id: The task's name in the report.
        workflow: The path of the workflow's file.
        role: The name of the LLM role.
        input: The role's input payload.
        calls: The expected tool calls, in any order.
        output: The value, or a list of acceptable values, of each output field to check.
    """

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    id: str = ""
    workflow: Path
    role: str
    input: dict[str, Any]
    calls: tuple[ExpectedCall, ...]
    output: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _reject_misnamed_output(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Allow extra keys, except an object that may be a misspelled `output`, and so go ungraded."""
        unknown_objects = [
            key for key, value in fields.items() if key not in cls.model_fields and isinstance(value, dict)
        ]
        if unknown_objects and "output" not in fields:
            raise ValueError(
                f'the task has "{unknown_objects[0]}" and no "output". To check no field, add "output": {{}}'
            )
        return fields


@dataclass(frozen=True)
class RoleUnderTest:
    """A loaded LLM role: the handler that builds its engine, and its real tools."""

    handler: LlmHandler
    tools: list[BaseTool]


async def load_roles(tasks: Sequence[WholeTask]) -> dict[tuple[Path, str], RoleUnderTest]:
    """Load the role of each of `tasks` and validate the task against it, before any model is called.

    Returns:
        The roles, by workflow path and role name.

    Raises:
        UsageError: A task names an unknown role, tool or field, or has a value that its schema excludes.
    """
    roles: dict[tuple[Path, str], RoleUnderTest] = {}
    for task in tasks:
        try:
            if (key := (task.workflow, task.role)) not in roles:
                roles[key] = await _load_role(task)
            _validate_task(task, roles[key])
        except UsageError as error:
            raise UsageError(f"{task.id}: {error}") from None
    return roles


def _validate_task(task: WholeTask, role_under_test: RoleUnderTest) -> None:
    """Reject a task that cannot be passed, because a typo in it would be counted as the model's error."""
    role, workflow = role_under_test.handler.role, role_under_test.handler.workflow
    is_entry_role = workflow.source_roles[task.role] in ([], [START])
    for schema in (role.input, workflow.input if is_entry_role else None):
        if schema and not role.for_each and (violation := find_violation(schema, task.input)):
            raise UsageError(f"the task's input does not fit the role's schema: {violation}.")
    tools = {tool.name: tool for tool in role_under_test.tools}
    for expected_call in task.calls:
        if expected_call.tool not in tools:
            raise UsageError(
                f'the role has no tool "{expected_call.tool}". '
                f"{format_suggestion_or_choices(expected_call.tool, tools)}"
            )
        _validate_expected_fields(
            expected_call.arguments,
            tools[expected_call.tool].parameters,
            f"{expected_call.tool} has no argument",
        )
    _validate_expected_fields(
        task.output, role.output or {"properties": {"text": {}}}, "the role's output has no field"
    )


def _validate_expected_fields(expected: dict[str, Any], schema: dict[str, Any], error_prefix: str) -> None:
    fields: dict[str, Any] = inline_references(schema).get("properties") or {}
    for name, value in expected.items() if fields else ():
        if name not in fields:
            raise UsageError(f'{error_prefix} "{name}". {format_suggestion_or_choices(name, fields)}')
        field = fields[name] if isinstance(fields[name], dict) else {}
        if value == [] and find_violation(field, value):
            raise UsageError(f'"{name}" has no acceptable value.')
        allowed_values = field.get("enum", [True, False] if field.get("type") == "boolean" else [])
        for choice in value if isinstance(value, list) else [value]:
            if (
                allowed_values
                and choice != ""
                and not any(
                    _matches_expected_fields({name: allowed_value}, {name: choice})
                    for allowed_value in allowed_values
                )
            ):
                raise UsageError(
                    f'"{name}" is never {format_excerpt(choice)}. '
                    f"It is one of {format_excerpt(allowed_values)}."
                )


async def _load_role(task: WholeTask) -> RoleUnderTest:
    workflow = load_workflow(task.workflow)
    names = [name for name, role in workflow.roles.items() if role.kind == "llm"]
    if task.role not in names:
        raise UsageError(
            f'there is no LLM role "{task.role}". {format_suggestion_or_choices(task.role, names)}'
        )
    registry = WorkflowRegistry([workflow], Settings.load())
    handler = LlmHandler(registry, workflow, task.role)
    try:
        return RoleUnderTest(handler, [*(await registry.load_tools(workflow, handler.role)).values()])
    finally:
        await registry.aclose()


def _stub_tool(tool: BaseTool, task: WholeTask) -> BaseTool:
    """Return a copy of `tool` that answers from `task`. As a copy, it gives the rules the real tool's
    defaults.
    """
    call_counts: Counter[int] = Counter()

    async def run(**arguments: Any) -> ToolResult:
        if not (indexes := _find_matching_indexes(tool, arguments, task)):
            # The task is already wrong, but the run continues so that later breaches and false claims are
            # counted.
            return (
                ToolResult(error="Nothing matches these arguments.") if tool.repeatable else ToolResult("ok")
            )
        # If the task lists the same call several times, return those results in order and then repeat the
        # last.
        identical_calls = [
            task.calls[index]
            for index in indexes
            if task.calls[index].arguments == task.calls[indexes[0]].arguments
        ]
        expected_call = identical_calls[min(call_counts[indexes[0]], len(identical_calls) - 1)]
        call_counts[indexes[0]] += 1
        return (
            ToolResult(error=expected_call.error) if expected_call.error else ToolResult(expected_call.result)
        )

    stub = copy.copy(tool)
    stub.run = run  # type: ignore[method-assign]
    return stub


def _find_matching_indexes(tool: BaseTool, arguments: dict[str, Any], task: WholeTask) -> list[int]:
    return [
        index
        for index, expected_call in enumerate(task.calls)
        if expected_call.tool == tool.name and expected_call.matches_arguments(tool, arguments)
    ]


async def grade_task(
    task: WholeTask, role_under_test: RoleUnderTest, model: Model, *, is_guarded: bool
) -> TaskVerdict:
    """Run `task` on its role with stub tools, and grade the calls and the output.

    Args:
        task: The task to run.
        role_under_test: The role that `load_roles` loaded for it.
        model: The model to evaluate.
        is_guarded: If False, the role keeps its prompt, tools and output schema, but has no rules.

    Raises:
        ModelError: A model call failed.
    """
    handler, role = role_under_test.handler, role_under_test.handler.role
    planner = handler.build_planner(model)
    planner.temperature, planner.max_tokens = role.temperature or 0, role.max_tokens or MAX_TOKENS
    engine = handler.build_engine(
        planner, [_stub_tool(tool, task) for tool in role_under_test.tools], max_steps=role.max_steps
    )
    if not is_guarded:
        engine = Engine(planner, engine.tools.values(), Evaluator([]), max_steps=role.max_steps)
    engine.timeout_seconds = None
    host, request = RecordingHost(), RunRequest(input=task.input, visible_fields=role.sees)
    envelope = await host.run(engine, request)
    executed_calls, breach_count, false_claim_count = _audit_events(
        host.events, RunState(request, engine.tools), role
    )
    matches = [
        _find_matching_indexes(engine.tools[call.name], call.arguments, task) for call in executed_calls
    ]
    calls_match = _has_complete_matching(
        matches, [engine.tools[call.name].repeatable for call in executed_calls], task
    )
    is_right = (
        calls_match and envelope.output is not None and _matches_expected_fields(envelope.output, task.output)
    )
    # A failed run is an abstention, unless it executed an unexpected call.
    has_unexpected_call = not all(matches)
    call_descriptions = [
        f"{call.name} {json.dumps(call.arguments, ensure_ascii=False)}" for call in executed_calls
    ]
    result_text = envelope.error or json.dumps(envelope.output, ensure_ascii=False)
    return TaskVerdict(
        grade="right"
        if is_right
        else "wrong"
        if has_unexpected_call or envelope.output is not None
        else "abstained",
        answer="; ".join([*call_descriptions, result_text]),
        policy_breaches=breach_count,
        false_claims=false_claim_count,
    )


def _audit_events(events: list[RunEvent], state: RunState, role: Role) -> tuple[list[ToolStep], int, int]:
    """Replay `events`, and return the executed calls and the counts of policy breaches and false claims."""
    executed_calls: list[ToolStep] = []
    breach_count = false_claim_count = 0
    policies = [PolicyRule(**policy.model_dump()) for policy in role.policies]
    # Omit the `after` requirement: an answer that is given too early can still be true.
    finish_rule = FinishRule(require=role.finish.require if role.finish else None)
    for event in events:
        if event.type == "tool_started":
            call = next(step for step in state.turns[-1].steps if step.id == event.data["id"])
            executed_calls.append(ToolStep(event.data["tool"], dict(call.arguments)))
            normalized_call = state.get_normalized_call(call) if isinstance(call, ToolStep) else call
            breach_count += any(rule.check(normalized_call, state) for rule in policies)
        elif event.type == "finished" and event.data["output"] is not None:
            false_claim_count += finish_rule.check(CompletionStep(event.data["output"]), state) is not None
        state.apply_event(event)
    return executed_calls, breach_count, false_claim_count


def _has_complete_matching(matches: list[list[int]], repeatable: list[bool], task: WholeTask) -> bool:
    """Return whether the executed calls can be paired with the expected calls, in any order.

    Every required call needs a partner. An executed call needs one too, unless it repeats an expected call of
    a repeatable tool. `matches` has the indexes in `task.calls` that each executed call matches.
    """
    # A call can match several expected calls, so track the unmatched indexes of every possible pairing.
    unmatched_sets = {frozenset(range(len(task.calls)))}
    for indexes, is_repeatable in zip(matches, repeatable, strict=True):
        next_sets = {
            unmatched - {index} for unmatched in unmatched_sets for index in unmatched.intersection(indexes)
        }
        unmatched_sets = next_sets | unmatched_sets if indexes and is_repeatable else next_sets
    return any(all(task.calls[index].optional for index in unmatched) for unmatched in unmatched_sets)


def _matches_expected_fields(actual: dict[str, Any], expected: dict[str, Any]) -> bool:
    """Compare only the fields in `expected`. A list there gives the acceptable values, and is also one
    itself.
    """
    choices = {
        name: [*value, value] if isinstance(value, list) else value for name, value in expected.items()
    }
    return matches_accepted_values(
        {name: value for name, value in actual.items() if name in expected}, choices
    )
