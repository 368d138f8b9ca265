"""The rule that enforces a user's preconditions on the calls of one tool."""

from collections.abc import Iterable, Mapping
from typing import Any

from neuron_core.conditions import EvaluationError
from neuron_core.rules.base import Rule
from neuron_core.rules.facts import (
    FACT_NAMES,
    collect_facts,
    collect_known_values,
    describe_field_values,
    describe_unknown_name,
    evaluate_partially,
    parse_optional_condition,
    reads_unseen_input,
    to_name_tuple,
)
from neuron_core.rules.provenance import find_ungrounded_values
from neuron_core.serialization.json_values import format_excerpt
from neuron_core.state import RunState
from neuron_core.steps import Rejection, Step, ToolStep


class PolicyRule(Rule):
    """Approves a call of `tool` only if all of the given requirements are met.

    Args:
        tool: The name of the tool to guard.
        require: A condition over the call's arguments, `input`, `results.TOOL` (the latest output) and
            `calls.TOOL` (how many calls succeeded, or were interrupted and may have).
        after: The tools that must have succeeded in this run.
        grounded: The arguments whose values must appear in the visible input or in a tool's result.
        message: Appended to the reason of each rejection.

    Raises:
        ConditionError: `require` cannot be parsed.
    """

    def __init__(
        self,
        tool: str,
        *,
        require: str | None = None,
        after: Iterable[str] = (),
        grounded: Iterable[str] = (),
        message: str | None = None,
    ) -> None:
        self.tool = tool
        self.require = parse_optional_condition(require)
        self.after = to_name_tuple(after)
        self.grounded = to_name_tuple(grounded)
        self.message = message

    def rules_out(self, tool: str | None, fields: Mapping[str, Any], state: RunState) -> bool:
        if tool != self.tool:
            return False
        known_values = collect_known_values(self.require, fields, state)
        has_missing_tools = any(name not in known_values["results"] for name in self.after)
        return has_missing_tools or (
            self.require is not None and evaluate_partially(self.require.tree, known_values) is False
        )

    def describe_availability(self) -> str | None:
        """Return a system-prompt sentence that says when the tool becomes available, or None without `after`.

        Without it, a model that is not offered the tool tells the user that there is none.
        """
        if not self.after:
            return None
        prerequisites = " and ".join(self.after)
        return f"The tool {self.tool} becomes available after a successful call of {prerequisites}."

    def check(self, step: Step, state: RunState) -> Rejection | None:
        if unknown_name := self._describe_unknown_name(state):
            return Rejection("rule_error", f"A policy names {unknown_name}.", fatal=True)
        if not isinstance(step, ToolStep) or step.name != self.tool:
            return None
        scope = _build_scope(step, state)
        if missing_tools := [name for name in self.after if name not in scope["results"]]:
            reason = f"{self.tool} may run only after {' and '.join(missing_tools)} succeeded."
            # The model is forced to call the missing tools only if all of them are repeatable.
            are_repeatable = all(state.tools[name].repeatable for name in missing_tools)
            return self._build_rejection(reason, True, tuple(missing_tools) if are_repeatable else ())
        for name in self.grounded:
            # The model must have copied the value. A default or a validator's result is the user's own.
            if ungrounded_values := find_ungrounded_values(step.proposed_arguments.get(name, []), state):
                excerpt = format_excerpt(ungrounded_values[0], 80)
                return self._build_rejection(
                    f'"{name}" must come from the input or a tool\'s result, and {excerpt} '
                    "is in neither. Copy the value exactly."
                )
        try:
            if self.require is None or self.require.is_satisfied(scope):
                return None
        except EvaluationError as error:
            # An evaluation error quotes operand values and field names.
            if not (self.require and reads_unseen_input(self.require, state)):
                return self._build_rejection(f"{self.tool} may not run: {error}.")
            return self._build_rejection(f"{self.tool} may not run: cannot evaluate {self.require.source!r}.")
        values_clause = describe_field_values(
            (path for path in self.require.field_paths if path[0] in FACT_NAMES), scope, state
        )
        reason = f"{self.tool} requires {self.require.source}{values_clause}."
        return self._build_rejection(reason, self.rules_out(self.tool, {}, state))

    def _build_rejection(
        self, reason: str, withdraw: bool = False, required_tools: tuple[str, ...] = ()
    ) -> Rejection:
        reason = f"{reason} {self.message}" if self.message else reason
        return Rejection("policy_violation", reason, withdraw=withdraw, cure=required_tools)

    def _describe_unknown_name(self, state: RunState) -> str | None:
        if unknown_name := describe_unknown_name((self.tool, *self.after), state.tools):
            return unknown_name
        parameters = state.tools[self.tool].parameters.get("properties")
        return (
            describe_unknown_name(self.grounded, parameters, f"an argument of {self.tool}")
            if parameters
            else None
        )


def _build_scope(step: ToolStep, state: RunState) -> dict[str, Any]:
    # The run's facts come last, so that a model cannot shadow them with arguments of the same names.
    return {**step.arguments, "arguments": step.arguments, **collect_facts(state)}
