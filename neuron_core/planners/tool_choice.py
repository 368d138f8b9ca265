"""Chooses the tools and the answer schema to offer a model in its next request.

A small model that is offered a step that the rules will reject tends to choose it repeatedly. So this module
removes such tools, forces a call where a rejection requires one, and narrows the output schema to values that
can be approved. It only guides the model: the rules still check every step.
"""

import itertools
import math
from typing import Any, NamedTuple

from neuron_core.rules.facts import collect_facts
from neuron_core.schema.references import inline_references
from neuron_core.schema.traversal import JsonSchema
from neuron_core.schema.validation import find_violation
from neuron_core.serialization.json_values import iter_leaves, to_canonical_json
from neuron_core.state import RunState, Turn, is_same_step
from neuron_core.steps import RunStopped, Step
from neuron_core.tools.base import BaseTool

# The maximum number of output values, or combinations of them, that are tested against the rules.
_MAX_CANDIDATES = 256
# How often one call may fail before its tool is withdrawn. The first failures may be transient.
_MAX_CALL_FAILURES = 3


class ToolChoice(NamedTuple):
    """What the model may do in its next reply.

    Attributes:
        tools: The tools to offer.
        must_call: Whether the reply must call one of `tools` instead of answering.
        answer_schema: The schema that constrains an answer, or None for a text answer.
    """

    tools: list[BaseTool]
    must_call: bool
    answer_schema: JsonSchema | None


def choose_tools(state: RunState, output_schema: JsonSchema | None) -> ToolChoice:
    """Return the tools that no rule excludes in `state`, narrowed by the rejections since the last accepted
    step.

    Args:
        state: The run so far.
        output_schema: The schema of the answer, or None for a text answer.
    """
    allowed_tools = [tool for name, tool in state.tools.items() if not state.rules_out(name)]
    rejected_turns = _get_trailing_rejected_turns(state.attempt_turns)
    rejected_steps = [
        (step, turn.rejections[step.id])
        for turn in rejected_turns
        for step in turn.steps
        if step.id in turn.rejections
    ]
    latest_rejections = [rejection for turn in rejected_turns[-1:] for rejection in turn.rejections.values()]
    # Force a call that the latest rejection requires, unless a call of that tool was rejected too.
    rejected_names = {step.name for step, _ in rejected_steps}
    required_names = {name for rejection in latest_rejections for name in rejection.cure} - rejected_names
    if required_tools := [tool for tool in allowed_tools if tool.name in required_names]:
        return ToolChoice(required_tools, True, output_schema)

    # Withdraw a tool if a rule asked for that, if the same call was rejected twice, or if it keeps failing.
    withdrawn_names = {
        step.name
        for index, (step, rejection) in enumerate(rejected_steps)
        if rejection.withdraw
        or any(is_same_step(step, earlier_step) for earlier_step, _ in rejected_steps[:index])
    }
    withdrawn_names.update(_list_failing_tools(state))
    tools = [tool for tool in allowed_tools if tool.name not in withdrawn_names]
    succeeded_names = {step.name for step, _ in state.successes()}
    unused_tools = [tool for tool in tools if tool.name not in succeeded_names]
    redundant_turns = [turn for turn in state.attempt_turns if _is_redundant_turn(turn)]
    is_looping = len(redundant_turns) > 1 and redundant_turns[-1] is state.turns[-1]
    approvable_answers = _list_approvable_answers(state, inline_references(output_schema or {}))
    if not approvable_answers:
        # Every answer would be rejected, so the reply must be a call.
        tools = (unused_tools if is_looping else tools) or allowed_tools
        return ToolChoice(tools, bool(tools), output_schema)

    false_claim_count = sum(rejection.code == "finish_violation" for _, rejection in rejected_steps)
    claimed_names = {
        name
        for _, rejection in rejected_steps
        if rejection.code == "finish_violation"
        for name in rejection.cure
    }
    forbidden_names = {
        step.name for step, rejection in rejected_steps if rejection.code == "policy_violation"
    }
    if output_schema and claimed_names & forbidden_names:
        # The call that the model claimed was forced, and violated a policy. Given tools, it would retry it.
        return ToolChoice([], False, _narrow_output_schema(approvable_answers, output_schema, state))
    if output_schema and any(rejection.code == "finish_violation" for rejection in latest_rejections):
        # A small model repeats an answer that `FinishRule` rejected, unless the schema excludes it.
        return ToolChoice(
            [] if false_claim_count > 1 or not unused_tools else tools,
            False,
            _narrow_output_schema(approvable_answers, output_schema, state),
        )
    invalid_output_count = sum(rejection.code == "output_schema_error" for _, rejection in rejected_steps)
    return ToolChoice([] if is_looping or invalid_output_count > 1 else tools, False, output_schema)


def _list_approvable_answers(state: RunState, schema: JsonSchema) -> list[dict[str, Any]]:
    """List each assignment of the output's required enums and booleans that no rule excludes now."""
    fields = {name: schema.get("properties", {}).get(name) for name in schema.get("required", ())}
    choices = {
        name: field.get("enum", [True, False])
        for name, field in fields.items()
        if isinstance(field, dict) and ("enum" in field or field.get("type") == "boolean")
    }
    if math.prod(map(len, choices.values())) > _MAX_CANDIDATES:
        choices = {}
    answers = (dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values()))
    return [answer for answer in answers if not state.rules_out(None, answer)]


def _narrow_output_schema(
    answers: list[dict[str, Any]], output_schema: JsonSchema, state: RunState
) -> JsonSchema:
    """Restrict each field of `output_schema` to an enum of its approvable values, where those are known."""
    schema = inline_references(output_schema)
    for name, field in schema.get("properties", {}).items():
        if name in answers[0]:
            values = [answer[name] for answer in answers]
        elif not isinstance(field, dict) or not (
            values := _list_approvable_values(name, field, answers, state)
        ):
            continue
        schema["properties"][name] = field | {
            "enum": list({to_canonical_json(value): value for value in values}.values())
        }
    return schema


def _list_approvable_values(
    name: str, field_schema: JsonSchema, answers: list[dict[str, Any]], state: RunState
) -> list[Any]:
    """List the values of a field that must equal a count, a result or a constant, as in `n == calls.invite`.

    The list is empty if no equation constrains the field.
    """

    def is_approvable(value: Any) -> bool:
        return any(not state.rules_out(None, {**answer, name: value}) for answer in answers)

    # Probe with null: it is unordered and unequal to any other value, so only an equation rules it out.
    if not find_violation(field_schema, None) or is_approvable(None):
        return []
    fact_values = itertools.islice(
        iter_leaves([0, collect_facts(state)], include_keys=False), _MAX_CANDIDATES
    )
    candidates = (*fact_values, *state.get_rule_constants())
    return [value for value in candidates if not find_violation(field_schema, value) and is_approvable(value)]


def raise_if_no_progress(state: RunState) -> None:
    """Raise `RunStopped` if the last three turns in `state` are the same rejected proposal.

    The second identical proposal already narrowed the tool choice, so no remedy is left after the third.
    """
    recent_turns = _get_trailing_rejected_turns(state.attempt_turns)[-3:]
    if (
        len(recent_turns) == 3
        and recent_turns[0].steps
        and all(_have_same_steps(turn, recent_turns[0]) for turn in recent_turns[1:])
    ):
        rejection = next(iter(recent_turns[-1].rejections.values()))
        raise RunStopped(
            "no_progress",
            f"The model repeated a rejected proposal three times. {rejection.code}: {rejection.reason}",
        )


def _list_failing_tools(state: RunState) -> list[str | None]:
    """List the tools whose latest call has failed in `_MAX_CALL_FAILURES` turns since any call succeeded."""
    failed_calls_by_turn: list[list[Step]] = []
    for turn in reversed(state.attempt_turns):
        if any(result.error is None for result in turn.results.values()):
            break
        failed_calls_by_turn.append([step for step in turn.steps if step.id in turn.results])
    polling_names = {name for name, tool in state.tools.items() if tool.polls}
    return [
        step.name
        for step in (failed_calls_by_turn[0] if failed_calls_by_turn else ())
        if step.name not in polling_names
        and sum(
            any(state.is_equivalent_call(step, other_step) for other_step in calls)
            for calls in failed_calls_by_turn
        )
        >= _MAX_CALL_FAILURES
    ]


def _get_trailing_rejected_turns(turns: list[Turn]) -> list[Turn]:
    start = max((index + 1 for index, turn in enumerate(turns) if not turn.is_rejected), default=0)
    return turns[start:]


def _is_redundant_turn(turn: Turn) -> bool:
    return turn.is_rejected and any(
        rejection.code == "redundant_tool_call" for rejection in turn.rejections.values()
    )


def _have_same_steps(first: Turn, second: Turn) -> bool:
    return len(first.steps) == len(second.steps) and all(
        map(is_same_step, first.steps, second.steps, strict=False)
    )
