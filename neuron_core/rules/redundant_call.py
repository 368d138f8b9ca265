"""The rule that rejects a repeat of a tool call that has already taken effect."""

from neuron_core.rules.base import Rule
from neuron_core.state import RunState
from neuron_core.steps import Rejection, Step, ToolStep


class RedundantSuccessfulToolCallRule(Rule):
    """Rejects a second call with the same normalized arguments, unless the tool polls."""

    def check(self, step: Step, state: RunState) -> Rejection | None:
        if not isinstance(step, ToolStep):
            return None
        earlier_results = [
            result
            for call, result in state.iter_call_results()
            if result.took_effect and state.is_equivalent_call(step, call)
        ]
        if not earlier_results or state.tools[step.name].polls:
            return None
        reason = (
            f"{step.name} already succeeded with these arguments. Do not repeat it: "
            f"{'' if earlier_results[-1].error else 'use its result and '}give your final answer."
        )
        return Rejection("redundant_tool_call", reason, withdraw=True)
