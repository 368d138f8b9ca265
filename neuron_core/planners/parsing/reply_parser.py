"""Converts a model's reply to a `Proposal`: tool calls, a completion, or a rejection of the whole reply."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

from neuron_core.models.base import ModelReply, ToolCall
from neuron_core.models.turns import to_wire_name
from neuron_core.planners.conversation import to_message_text
from neuron_core.planners.parsing.fragments import is_fragment
from neuron_core.planners.parsing.markup import find_first_marker, strip_thinking
from neuron_core.planners.parsing.partial_reply import extract_visible_text
from neuron_core.planners.parsing.tool_call_parser import parse_json_object, parse_tool_calls
from neuron_core.planners.prompted_tools import FINISH_TOOL_NAMES
from neuron_core.schema.pydantic_models import BoundSchema, SchemaMismatchError, validate_and_normalize
from neuron_core.schema.validation import find_violation
from neuron_core.serialization.json_values import NotJsonError, copy_as_json, format_excerpt
from neuron_core.state import RunState
from neuron_core.steps import CompletionStep, Proposal, Rejection, Step, ToolStep

_RETRY_FEEDBACK = {
    "truncated": "The reply was cut off at the token limit. Give a shorter one.",
    "empty": "The reply was empty. Use a tool or give an answer.",
    "unknown": "The reply ended for an unknown reason, so it may not be whole. Give it again.",
}
_TRUNCATION_HINT = " Raise max_tokens or context_tokens, turn thinking off, or ask for a shorter answer."
_DENIES_HAVING_TOOLS = re.compile(
    r"\bI (?:do not|don['’]t) have (?:the |any |direct |real-time )*(?:ability|access|capability|tools)\b"
    r"|\bI(?: cannot| can['’]t| am unable to|['’]m unable to) (?:directly )?(?:access|browse|execute)\b"
    r"|\bas an? (?:text-based )?(?:AI|language model)\b",
    re.I,
)


@dataclass(frozen=True, slots=True)
class ReplyParser:
    """Parses the reply to one request. It also implements `ReplyTextExtractor`, for streaming.

    Attributes:
        output_schema: The JSON Schema of the answer, or None for a text answer.
        outcome_field: The field of the answer whose value is the outcome.
        tools_in_prompt: Whether the tools were described in the prompt instead of sent natively.
        tools_may_be_dropped: Whether the server may have silently ignored the native tools. If so, a reply
            that denies having tools is rejected as `tools_ignored`.
        bound_schema: The output schema with its pydantic classes, if it has any.
    """

    state: RunState
    output_schema: dict[str, Any] | None
    outcome_field: str | None
    tools_in_prompt: bool
    tools_may_be_dropped: bool
    bound_schema: BoundSchema | None = None

    def __call__(self, reply: ModelReply) -> Proposal:
        """Return the proposal that `reply` makes."""
        event_data: dict[str, Any] = {"text": reply.text, "raw": reply.raw}
        if reply.ending == "tool_calls":
            event_data["call_ids"] = [call.id for call in reply.tool_calls]
            return Proposal([_convert_native_call(call) for call in reply.tool_calls], event_data)
        text = strip_thinking(reply.text)
        steps = self._parse_steps(text) if reply.ending == "stop" and text else []
        if steps and isinstance(steps[0], ToolStep):
            return Proposal(steps, event_data)
        if self.tools_may_be_dropped and reply.ending != "refused" and _DENIES_HAVING_TOOLS.search(text):
            reason = "The model seems not to have been shown its tools. They now go in the prompt."
            return Proposal((), event_data, Rejection("tools_ignored", reason, "NeuroPlanner"))
        return Proposal(steps, event_data, None if steps else self._reject_unusable_reply(reply))

    def extract_final_text(self, reply: ModelReply, proposal: Proposal) -> str:
        """Return the visible text of the complete `reply`, which was parsed into `proposal`."""
        text, last_step = strip_thinking(reply.text), proposal.steps[-1] if proposal.steps else None
        if not isinstance(last_step, CompletionStep):
            return (
                text
                if reply.tool_calls and not find_first_marker(text)
                else self.extract_partial_text(reply.text)
            )
        if self.output_schema is None:
            return str(last_step.output["text"])
        return last_step.malformed or (to_message_text(last_step.output) if self.tools_in_prompt else text)

    def extract_partial_text(self, text: str) -> str:
        """Return the visible part of `text`, the raw reply so far."""
        return extract_visible_text(text, tools=self.state.tools, tools_in_prompt=self.tools_in_prompt)

    def _reject_unusable_reply(self, reply: ModelReply) -> Rejection:
        """Reject a reply that has no steps. A refusal, or the same problem twice in a row, is fatal."""
        if reply.ending == "refused":
            refusal_text = f": {format_excerpt(reply.text)}" if reply.text else "."
            return Rejection(
                "refused", f"The model refused to answer{refusal_text}", "NeuroPlanner", fatal=True
            )
        problem = "empty" if reply.ending == "stop" else reply.ending
        code = "unknown_ending" if problem == "unknown" else problem
        if any(turn.data.get("fault", {}).get("code") == code for turn in self.state.attempt_turns[-1:]):
            hint = _TRUNCATION_HINT if code == "truncated" else ""
            description = "not known to be whole" if problem == "unknown" else problem
            return Rejection(
                code, f"The model's reply was {description} twice in a row.{hint}", "NeuroPlanner", True
            )
        return Rejection(code, _RETRY_FEEDBACK[problem], "NeuroPlanner")

    def _parse_steps(self, text: str) -> list[Step]:
        tools = self.state.tools
        # A model writes the name that it was sent, which differs for a name that providers do not accept.
        tool_names_by_alias = {alias: name for name in tools for alias in (name, to_wire_name(name))}
        parsed_calls = parse_tool_calls(
            text, {alias: tools[name].parameters for alias, name in tool_names_by_alias.items()}
        )
        calls = [replace(call, name=tool_names_by_alias.get(call.name, call.name)) for call in parsed_calls]
        value = parse_json_object(text) if self.output_schema or self.tools_in_prompt else None
        if calls:
            first_call = calls[0]
            # This applies with native tools too: some models call `finish` even if no prompt describes it.
            if (
                len(calls) == 1
                and first_call.name in FINISH_TOOL_NAMES - tools.keys()
                and first_call.arguments
            ):
                return self._build_completion(first_call.arguments.get("answer", first_call.arguments))
            # A valid output may resemble a call, with fields `name` and `parameters`. That is an answer.
            if first_call.name in tools or find_first_marker(text) or not self._matches_output_schema(value):
                return list(calls)
        is_wrapped_answer = (
            self.tools_in_prompt and value is not None and value.keys() - {"done"} == {"answer"}
        )
        # Do not unwrap a valid output whose schema has a single field named `answer`.
        if (
            value
            and is_wrapped_answer
            and (not self._matches_output_schema(value) or self._matches_output_schema(value["answer"]))
        ):
            return self._build_completion(value["answer"])
        # With an output schema, `OutputSchemaRule` rejects a fragment, since it is not an object.
        if self.output_schema is None and is_fragment(text, has_tools=bool(tools)):
            return [ToolStep("", malformed=text)]
        return self._build_completion(value if self.output_schema and value is not None else text)

    def _matches_output_schema(self, value: Any) -> bool:
        schema = self.output_schema
        return schema is not None and isinstance(value, dict) and find_violation(schema, value) is None

    def _build_completion(self, value: Any) -> list[Step]:
        if isinstance(value, str) and not value.strip():
            return []
        if self.output_schema is None:
            return [CompletionStep({"text": to_message_text(value)})]
        if not isinstance(value, dict):
            return [CompletionStep({}, malformed=to_message_text(value))]
        try:
            value = validate_and_normalize(self.bound_schema, value) if self.bound_schema else value
        except SchemaMismatchError as error:
            return [CompletionStep(value, validation_error=str(error))]
        outcome = to_message_text(value.get(self.outcome_field)) if self.outcome_field else "done"
        return [CompletionStep(value, outcome)]


def _convert_native_call(call: ToolCall) -> ToolStep:
    try:
        return ToolStep(call.name, copy_as_json(call.arguments), call.malformed)
    except NotJsonError:
        return ToolStep(call.name, malformed=json.dumps(call.arguments))
