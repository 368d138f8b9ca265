"""The rule-based planner: it applies the first of an ordered list of rules whose condition is true."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict

from neuron_core.conditions import EvaluationError, Expression, parse_expression
from neuron_core.planners.base import Planner
from neuron_core.serialization.json_values import format_excerpt
from neuron_core.state import RunState
from neuron_core.steps import CompletionStep, Proposal, RunStopped, ToolStep
from neuron_core.tools.arguments import iter_fractions

Payload = dict[str, Any]


class SymbolicRule(BaseModel):
    """One rule of a `SymbolicPlanner`.

    Attributes:
        when: A condition on the payload. None always applies.
        outcome: The outcome with which the run completes.
        tool: The tool to call, whose result is the output. Without one, the output is the payload.
        arguments: An expression over the payload for each of the tool's parameters. A value that is not a
            string is a literal. Without `arguments`, the payload's fields fill the parameters by name.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    when: str | None = None
    outcome: str = "done"
    tool: str | None = None
    arguments: Payload | None = None


class SymbolicPlanner(Planner):
    """Applies the first rule whose condition is true of the payload. A rejected or failed step fails the run.

    Args:
        rules: The rules in order, as `SymbolicRule`s or mappings of their fields.
        call: The name of a tool to call first, on the run's input. The rules then test its result.
        build_payload: Maps the run's input and the result of `call` to the payload that the rules test.

    Raises:
        ConditionError: A condition or an argument expression cannot be parsed.
    """

    def __init__(
        self,
        rules: Iterable[SymbolicRule | Mapping[str, Any]] = (),
        call: str | None = None,
        *,
        build_payload: Callable[[Payload, Payload], Payload] = lambda _, result: result,
    ) -> None:
        self.rules = tuple(SymbolicRule.model_validate(rule) for rule in rules)
        self.call, self._build_payload = call, build_payload
        self._conditions = [None if rule.when is None else parse_expression(rule.when) for rule in self.rules]
        self._expressions: dict[str, Expression] = {
            source: parse_expression(source)
            for rule in self.rules
            for source in (rule.arguments or {}).values()
            if isinstance(source, str)
        }

    def propose(self, state: RunState) -> Proposal:
        if len(state.turns) > state.attempt_start_index:
            # A rejection or an error fails the run. Proposing again would give the same step, and later
            # rules were written for other payloads.
            last_turn = state.turns[-1]
            for rejection in last_turn.rejections.values():
                raise RunStopped(rejection.code, f"{rejection.code}: {rejection.reason}")
            for result in last_turn.results.values():
                if result.metadata.get("unusable"):  # Unlike "tool_error", this is never retried.
                    raise RunStopped("unusable_result", str(result.error))
                if result.error is not None:
                    raise RunStopped("tool_error", f"{last_turn.steps[0].name} failed: {result.error}")

        outputs = [to_payload(result.output) for _, result in state.successes()]
        payload = state.input
        if self.call:
            if not outputs:
                return Proposal([ToolStep(self.call, _select_arguments(self.call, payload, state))])
            payload = self._build_payload(payload, outputs.pop(0))
            if not self.rules:
                return Proposal([CompletionStep(payload)])

        for rule_number, (rule, condition) in enumerate(
            zip(self.rules, self._conditions, strict=True), start=1
        ):
            try:
                if condition is not None and not condition.is_satisfied(payload):
                    continue
                event_data: Payload = {"rule": rule_number, "when": rule.when}
                if rule.tool is None or outputs:
                    return Proposal(
                        [CompletionStep(outputs[0] if outputs else payload, rule.outcome)], event_data
                    )
                if rule.arguments is None:
                    return Proposal(
                        [ToolStep(rule.tool, _select_arguments(rule.tool, payload, state))], event_data
                    )
                arguments = {
                    name: self._evaluate_argument(source, payload) for name, source in rule.arguments.items()
                }
                if fractions := list(iter_fractions(arguments)):
                    event_data["fractions"] = fractions
                return Proposal([ToolStep(rule.tool, arguments)], event_data)
            except EvaluationError as error:
                excerpt = format_excerpt(payload, 1000)
                message = f"Rule {rule_number} cannot be applied: {error} The payload: {excerpt}"
                raise RunStopped("condition_error", message) from None
        raise RunStopped(
            "no_rule_applies",
            f"No rule applies to the payload {format_excerpt(payload, 1000)}. Add a rule that covers it.",
        )

    def _evaluate_argument(self, source: Any, payload: Payload) -> Any:
        return (
            self._expressions[source].evaluate(payload, is_exact=True) if isinstance(source, str) else source
        )


def to_payload(output: Any) -> Payload:
    """Return a tool's `output` as a payload. A value that is not an object becomes the field `result`."""
    """Return a tool's `output` as the payload that rules test."""
    return output if isinstance(output, dict) else {"result": output}


def _select_arguments(tool_name: str, payload: Payload, state: RunState) -> Payload:
    return select_arguments(state.tools[tool_name].parameters if tool_name in state.tools else {}, payload)


def select_arguments(parameters: Payload, payload: Payload) -> Payload:
    """Return the fields of `payload` that fill the `parameters` of a tool by name."""
    names = get_payload_parameter_names(parameters)
    return payload if names is None else {name: payload[name] for name in names if name in payload}


def get_payload_parameter_names(parameters: Payload) -> list[str] | None:
    """Return the payload fields that a tool with the schema `parameters` gets from a rule without
    `arguments`.

    None means every field.
    """
    takes_all = "properties" not in parameters or parameters.get("additionalProperties")
    return None if takes_all else list(parameters["properties"])
