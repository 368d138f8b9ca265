"""The state of a run, which is computed only by folding its events, so that any process can rebuild it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from neuron_core.contract import RunEvent, RunRequest
from neuron_core.models.base import Usage
from neuron_core.serialization.json_values import to_canonical_json
from neuron_core.steps import CompletionStep, Rejection, Step, ToolStep
from neuron_core.tools.arguments import NormalizedArguments, are_equal
from neuron_core.tools.base import BaseTool, ToolResult
from neuron_core.tools.rewording import is_rewording

_NO_USAGE = Usage()


@dataclass(slots=True)
class Turn:
    """One proposal of the planner, and what happened to each of its steps.

    Attributes:
        steps: The steps, with their arguments as they were proposed.
        data: The data of the `proposed` event.
        results: The result of each finished tool call, by step id.
        rejections: The rejections, by step id. A rejection of the whole proposal has the turn's number as its
            id.
        started_ids: The ids of the tool calls that were started.
    """

    steps: list[Step]
    data: dict[str, Any]
    results: dict[str, ToolResult] = field(default_factory=dict)
    rejections: dict[str, Rejection] = field(default_factory=dict)
    started_ids: set[str] = field(default_factory=set)

    @property
    def pending_steps(self) -> list[Step]:
        """The steps that have neither a result nor a rejection."""
        return [step for step in self.steps if step.id not in self.results and step.id not in self.rejections]

    @property
    def is_rejected(self) -> bool:
        """Whether the proposal, or every step of it, was rejected."""
        return bool(self.rejections) and len(self.rejections) >= len(self.steps)


class RunState:
    """The run so far, as planners and rules read it. Only the engine changes it, through `apply_event`.

    Resuming a failed run starts a new attempt, which keeps every result and resets the limits.

    Args:
        request: The run's request.
        tools: The engine's tools, by name.
        rules: The evaluator's rules. Those that have a `rules_out` method are consulted by `rules_out`.

    Attributes:
        payload: The request's whole input.
        visible_fields: The fields of `payload` that a model may read, or None for all.
        input: `payload`, restricted to `visible_fields`.
        memory: The earlier exchanges of the conversation that have not been trimmed.
        turns: The turns of all attempts.
        usage: The tokens of all model calls.
        attempt_start_index: The index in `turns` of the current attempt's first turn.
        model_errors: For each `model_error` event of this attempt, the index of the turn that it delayed, and
            its data.
        stored_arguments: The arguments of each `arguments_normalized` event, by step id.
        superseded_arguments: The same for each call that has been corrected since.
    """

    def __init__(self, request: RunRequest, tools: Mapping[str, BaseTool], rules: Iterable[Any] = ()) -> None:
        self.run_id = request.run_id
        self.payload = self.input = request.input
        self.visible_fields = request.visible_fields
        if self.visible_fields is not None:
            self.input = {name: self.payload[name] for name in self.visible_fields if name in self.payload}
        self.tools = tools
        self.memory = list(request.memory)
        self._predictive_rules = [rule for rule in rules if hasattr(rule, "rules_out")]
        self.turns: list[Turn] = []
        self.usage = _NO_USAGE
        self.attempt_start_index = 0
        self.model_errors: list[tuple[int, dict[str, Any]]] = []
        self.stored_arguments: dict[str, NormalizedArguments] = {}
        self.superseded_arguments: dict[str, NormalizedArguments] = {}
        # Both caches are keyed by step id.
        self._normalized_arguments: dict[str, tuple[dict[str, Any], NormalizedArguments]] = {}
        self._first_tries: dict[str, ToolStep] = {}

    @property
    def attempt_turns(self) -> list[Turn]:
        """The turns of the current attempt."""
        return self.turns[self.attempt_start_index :]

    def iter_call_results(self) -> Iterator[tuple[ToolStep, ToolResult]]:
        """Yield each finished tool call, normalized, with its result or error, oldest first."""
        for turn in self.turns:
            for step in turn.steps:
                if step.id in turn.results and isinstance(step, ToolStep):
                    yield self.get_normalized_call(step), turn.results[step.id]

    def successes(self) -> Iterator[tuple[ToolStep, ToolResult]]:
        """Yield each successful tool call with its result, oldest first."""
        return ((step, result) for step, result in self.iter_call_results() if result.error is None)

    def rules_out(self, tool: str | None, fields: Mapping[str, Any] | None = None) -> bool:
        """Return whether a rule would now reject every call of `tool` that has the arguments in `fields`.

        If `tool` is None, the question is about every completion whose output has `fields`.
        """
        return any(rule.rules_out(tool, fields or {}, self) for rule in self._predictive_rules)

    def get_rule_instructions(self) -> list[str]:
        """Return the system-prompt sentences about the tools that rules withhold. They are the same in every
        turn.
        """
        instructions = (
            rule.describe_availability()
            for rule in self._predictive_rules
            if hasattr(rule, "describe_availability")
        )
        return list(dict.fromkeys(filter(None, instructions)))

    def get_rule_constants(self) -> list[Any]:
        """Return the literals in the conditions that rules apply to the output."""
        return [value for rule in self._predictive_rules for value in getattr(rule, "literals", ())]

    def get_normalized_call(self, call: ToolStep) -> ToolStep:
        """Return `call` with the arguments that its tool gets."""
        values = self._get_normalized_arguments(call).values
        return replace(call, arguments=values, original_arguments=call.proposed_arguments)

    def set_normalized_arguments(self, call: ToolStep, arguments: NormalizedArguments) -> None:
        """Cache the result of normalizing `call`, so that its validators do not run again."""
        self._normalized_arguments[call.id] = call.proposed_arguments, arguments

    def _get_normalized_arguments(self, call: ToolStep) -> NormalizedArguments:
        if stored := self.stored_arguments.get(call.id):
            return stored
        proposed, arguments = self._normalized_arguments.get(call.id, (None, None))
        if arguments is None or proposed is not call.proposed_arguments:
            arguments = NormalizedArguments(call.proposed_arguments)
            if call.name in self.tools and call.malformed is None:
                with suppress(Exception, SystemExit):  # Invalid arguments are compared as they were proposed.
                    arguments = self.tools[call.name].prepare_call(call.proposed_arguments).arguments
            self.set_normalized_arguments(call, arguments)
        return arguments

    def is_equivalent_call(self, call: Step, other: Step) -> bool:
        """Return whether `call` and `other` are tries of one logical call, as `find_first_try` defines it."""
        if not (isinstance(call, ToolStep) and isinstance(other, ToolStep)):
            return is_same_step(call, other)
        return call.name == other.name and self._have_equal_arguments(
            self.find_first_try(call), self.find_first_try(other)
        )

    def find_first_try(self, call: ToolStep) -> ToolStep:
        """Return the earliest started call that `call` repeats, or else `call` itself.

        It repeats a call that has equal arguments after normalization. It also repeats a call that it
        rewords, if that ended in an error in an earlier turn and no other try of it has succeeded.
        """
        if first_try := self._first_tries.get(call.id):
            return first_try
        own_turn = next(
            (turn for turn in self.turns if any(step.id == call.id for step in turn.steps)), Turn([], {})
        )
        first_try = self._search_first_try(call, own_turn)
        if call.id in own_turn.results:
            self._first_tries[call.id] = first_try
        return first_try

    def _search_first_try(self, call: ToolStep, own_turn: Turn) -> ToolStep:
        # A turn that storage format 1 or 2 recorded has no such key, and its calls must keep their keys.
        may_be_reworded = own_turn.data.get("after_error", False)
        failed_tries: dict[str, ToolStep] = {}
        for turn, step in self._iter_started_calls(call):
            result = turn.results.get(step.id)
            has_failed = turn is not own_turn and result is not None and result.error is not None
            if self._have_equal_arguments(call, step):
                common_names = call.proposed_arguments.keys() & step.proposed_arguments.keys()
                is_respelled = any(
                    call.proposed_arguments[name] != step.proposed_arguments[name] for name in common_names
                )
                if may_be_reworded or not (has_failed and is_respelled):
                    return self.find_first_try(step)
            if may_be_reworded and has_failed:
                failed_tries[self.find_first_try(step).id] = step
            elif may_be_reworded and result is not None and result.error is None:
                failed_tries.pop(self.find_first_try(step).id, None)
        for step in reversed(failed_tries.values()):
            if is_rewording(self._get_normalized_arguments(step), self._get_normalized_arguments(call)):
                return self.find_first_try(step)
        return call

    def _iter_started_calls(self, call: ToolStep) -> Iterator[tuple[Turn, ToolStep]]:
        """Yield each started call of the same tool that precedes `call`, with its turn, oldest first."""
        for turn in self.turns:
            for step in turn.steps:
                if step.id == call.id:
                    return
                if isinstance(step, ToolStep) and step.name == call.name and step.id in turn.started_ids:
                    yield turn, step

    def _have_equal_arguments(self, call: ToolStep, other: ToolStep) -> bool:
        return call.malformed == other.malformed and (
            are_equal(call.proposed_arguments, other.proposed_arguments)
            or self._get_normalized_arguments(call).is_equivalent(self._get_normalized_arguments(other))
        )

    def list_earlier_tries(self, call: ToolStep) -> list[ToolStep]:
        """Return the started calls that `call` repeats, oldest first."""
        return [step for _, step in self._iter_started_calls(call) if self.is_equivalent_call(call, step)]

    def find_retried_arguments(self, call: ToolStep) -> NormalizedArguments | None:
        """Return the arguments of the previous try of `call`, unless there is none or it succeeded."""
        tries = self.list_earlier_tries(call)
        if not tries or any(step.id == tries[-1].id for step, _ in self.successes()):
            return None
        return self._get_normalized_arguments(tries[-1])

    def count_successes(self, call: ToolStep) -> int:
        """Return how many calls that are equivalent to `call` have succeeded."""
        return sum(self.is_equivalent_call(call, step) for step, _ in self.successes())

    def was_interrupted(self, call: ToolStep) -> bool:
        """Return whether the latest started call that is equivalent to `call` has an unknown result.

        Such a call may have had its side effect. So may one that raised an exception, but a new attempt is a
        deliberate retry of it.
        """
        for index, turn in reversed(list(enumerate(self.turns))):
            for step in reversed(turn.steps):
                if step.id in turn.started_ids and self.is_equivalent_call(call, step):
                    result = turn.results.get(step.id)
                    if result is None or result.metadata.get("interrupted"):
                        return True
                    has_raised = result.error is not None and "traceback" in result.metadata
                    return has_raised and index >= self.attempt_start_index
        return False

    def apply_event(self, event: RunEvent) -> None:
        """Update the state with `event`. Of an event of any other type than those below, only the usage
        counts.
        """
        data = event.data
        if data.get("usage"):
            self.usage += Usage(**data["usage"])
        match event.type:
            case "proposed":
                self.turns.append(Turn([_deserialize_step(step) for step in data["steps"]], data))
            case "arguments_normalized":
                arguments = NormalizedArguments(data["arguments"], frozenset(map(tuple, data["defaulted"])))
                target = self.superseded_arguments if data.get("superseded") else self.stored_arguments
                target[data["id"]] = arguments
            case "tool_started":
                self.turns[-1].started_ids.add(data["id"])
            case "tool_result":
                result = ToolResult(data["output"], data["error"], data["metadata"])
                self.turns[-1].results[data["id"]] = result
            # A request that was too large to send belongs to no turn, and has no id.
            case "rejected" if "id" in data:
                required_tools = tuple(data.get("cure", ()))
                self.turns[-1].rejections[data["id"]] = Rejection(
                    data["code"],
                    data["reason"],
                    data["rule"],
                    data["fatal"],
                    data["withdraw"],
                    required_tools,
                )
            case "memory_trimmed":
                self.memory = [exchange for exchange in self.memory if exchange.number > data["through"]]
            case "model_error":
                self.model_errors.append((len(self.turns), data))
            case "finished" if data["status"] == "failed":
                self._start_attempt()

    def build_trim_event_data(self, drop_count: int) -> dict[str, int]:
        """Return the data of the `memory_trimmed` event that drops the oldest `drop_count` exchanges."""
        last_dropped_number = self.memory[drop_count - 1].number
        return {"dropped": drop_count, "kept": len(self.memory) - drop_count, "through": last_dropped_number}

    def _start_attempt(self) -> None:
        self.attempt_start_index = len(self.turns)
        self.model_errors = []
        last_turn = self.turns[-1] if self.turns else None
        # The new attempt finishes an incomplete turn, because providers require a result for every call.
        if last_turn and (
            last_turn.pending_steps or ("fault" in last_turn.data and not last_turn.rejections)
        ):
            self.attempt_start_index -= 1
            last_turn.rejections = {
                step_id: replace(rejection, fatal=False)
                for step_id, rejection in last_turn.rejections.items()
            }


def is_same_step(first: Step, second: Step) -> bool:
    """Return whether `first` and `second` are the same call or have the same output, without applying
    defaults.
    """
    if first.name != second.name or first.malformed != second.malformed:
        return False
    if isinstance(first, CompletionStep) and isinstance(second, CompletionStep):
        return first.output == second.output
    return to_canonical_json(first.arguments) == to_canonical_json(second.arguments)


def serialize_step(step: Step, step_id: str) -> dict[str, Any]:
    """Return `step`, with the id `step_id`, in the form that a `proposed` event stores."""
    data: dict[str, Any]
    if isinstance(step, ToolStep):
        data = {"id": step_id, "tool": step.name, "arguments": step.arguments}
    else:
        data = {"id": step_id, "outcome": step.outcome, "output": step.output}
        if step.validation_error:
            data["misfit"] = step.validation_error
    if step.malformed is not None:
        data["malformed"] = step.malformed
    return data


def _deserialize_step(data: dict[str, Any]) -> Step:
    if "tool" in data:
        return ToolStep(data["tool"], data["arguments"], data.get("malformed"), data["id"])
    return CompletionStep(
        data["output"], data["outcome"], data.get("malformed"), data["id"], data.get("misfit")
    )
