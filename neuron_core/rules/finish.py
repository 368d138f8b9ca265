"""The rule that rejects a completion until required tools have succeeded and the output agrees with the run's
facts.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from neuron_core.conditions import EvaluationError, Expression
from neuron_core.conditions.tree import Constant, FieldReference, Node, Operation, walk_tree
from neuron_core.rules.base import Rule
from neuron_core.rules.facts import (
    FACT_NAMES,
    collect_facts,
    collect_known_values,
    describe_field_values,
    describe_unknown_name,
    evaluate_partially,
    parse_optional_condition,
    to_name_tuple,
)
from neuron_core.state import RunState
from neuron_core.steps import CompletionStep, Rejection, Step

_MAX_CLAIMED_CALLS = 4


class FinishRule(Rule):
    """Approves a completion only if all of the given requirements are met.

    Args:
        after: The tools that must have succeeded in this run.
        require: A condition over the output's fields, and the facts `input`, `results` and `calls`. If a call
            was interrupted, it must be true whether or not that call took effect.
        message: Appended to the reason of each rejection.

    Raises:
        ConditionError: `require` cannot be parsed.
    """

    def __init__(
        self, *, after: Iterable[str] = (), require: str | None = None, message: str | None = None
    ) -> None:
        self.after = to_name_tuple(after)
        self.require = parse_optional_condition(require)
        self.message = message
        paths = self.require.field_paths if self.require else ()
        tool_paths = (path for path in paths if path[0] in ("calls", "results") and len(path) > 1)
        self._referenced_tools = list(dict.fromkeys(str(path[1]) for path in tool_paths))
        self._tools_with_reported_count = (
            set(_find_tools_with_reported_count(self.require.tree)) if self.require else set()
        )
        nodes = walk_tree(self.require.tree) if self.require else ()
        self.literals = [node.value for node in nodes if isinstance(node, Constant)]

    def rules_out(self, tool: str | None, fields: Mapping[str, Any], state: RunState) -> bool:
        if tool is not None:
            return False
        known_values = collect_known_values(self.require, fields, state)
        if any(name not in known_values["results"] for name in self.after):
            return True
        scopes = ({**known_values, "calls": call_counts} for call_counts in _iter_possible_call_counts(state))
        return bool(
            self.require and any(evaluate_partially(self.require.tree, scope) is False for scope in scopes)
        )

    def check(self, step: Step, state: RunState) -> Rejection | None:
        if unknown_name := describe_unknown_name((*self.after, *self._referenced_tools), state.tools):
            return Rejection("rule_error", f"finish names {unknown_name}.", fatal=True)
        if not isinstance(step, CompletionStep):
            return None
        # The run's facts come last, so that a model cannot shadow them with fields of the same names.
        scope = {**step.output, "output": step.output, **collect_facts(state)}
        if missing_tools := [name for name in self.after if name not in scope["results"]]:
            return self._build_rejection(
                f"It is too early to answer. First call {' and '.join(missing_tools)}.", missing_tools
            )
        if self.require is None:
            return None
        possible_scopes = [
            {**scope, "calls": call_counts} for call_counts in _iter_possible_call_counts(state)
        ]
        failing_scopes = [
            possible_scope
            for possible_scope in possible_scopes
            if not _is_satisfied(self.require, possible_scope)
        ]
        if not failing_scopes:
            return None
        reason = f"The answer must meet {self.require.source}"
        if len(possible_scopes) > 1:
            return self._build_rejection(
                f"{reason}, whether or not the call that was interrupted took effect."
            )
        reason += f"{describe_field_values(self.require.field_paths, failing_scopes[0], state)}."
        claimed_tools = self._infer_claimed_calls(self.require, failing_scopes[0])
        if required_tools := [name for name in claimed_tools if not state.rules_out(name)]:
            return self._build_rejection(
                f"{reason} You have not done that yet. Call {' and '.join(required_tools)}.", required_tools
            )
        forbidden_clause = f" {' and '.join(claimed_tools)} may not run." if claimed_tools else ""
        return self._build_rejection(f"{reason}{forbidden_clause} Say only what really happened.")

    def _infer_claimed_calls(self, require: Expression, scope: dict[str, Any]) -> list[str]:
        """Return the tools of the smallest set of further calls that would satisfy `require`, if that set is
        unique.
        """
        for call_count in range(1, _MAX_CLAIMED_CALLS + 1):
            solutions = set()
            for added_calls in itertools.combinations_with_replacement(self._referenced_tools, call_count):
                call_counts = {
                    name: count + added_calls.count(name) for name, count in scope["calls"].items()
                }
                # A second refund also changes `calls.refund == 1`, but the output does not claim one.
                if any(
                    call_counts[name] > 1 and name not in self._tools_with_reported_count
                    for name in added_calls
                ):
                    continue
                value = evaluate_partially(require.tree, {**scope, "calls": call_counts})
                # The result of a tool that has not run yet is unknown, so it may satisfy the condition.
                result_tools = {
                    path[1] for path in require.field_paths if path[0] == "results" and len(path) > 1
                }
                if value or (
                    value is None and result_tools.intersection(added_calls) - scope["results"].keys()
                ):
                    solutions.add(tuple(dict.fromkeys(added_calls)))
            if solutions:
                return list(solutions.pop()) if len(solutions) == 1 else []
        return []

    def _build_rejection(self, reason: str, required_tools: Iterable[str] = ()) -> Rejection:
        reason = f"{reason} {self.message}" if self.message else reason
        return Rejection("finish_violation", reason, cure=tuple(required_tools))


def _find_tools_with_reported_count(tree: Node) -> Iterator[str]:
    """Yield the tools whose call count an output field must equal, as in `invited == calls.invite`."""
    for node in walk_tree(tree):
        match node:
            case Operation(
                "==",
                (FieldReference(("calls", name)), FieldReference(other_path))
                | (FieldReference(other_path), FieldReference(("calls", name))),
            ):
                if other_path[0] not in FACT_NAMES:
                    yield str(name)


def find_string_comparisons(require: Expression) -> Iterator[tuple[str, str]]:
    """Yield `(field name, string)` for each `==` or `!=` in `require` between an output field and a string
    literal.
    """
    for node in walk_tree(require.tree):
        if isinstance(node, Operation) and node.operator in ("==", "!="):
            for pair in (node.operands, node.operands[::-1]):
                match pair:
                    case (FieldReference((str(name),) | ("output", str(name))), Constant(str(text))):
                        yield name, text


def _is_satisfied(require: Expression, scope: dict[str, Any]) -> bool:
    try:
        return require.is_satisfied(scope)
    except EvaluationError:
        return False


def _iter_possible_call_counts(state: RunState) -> Iterator[dict[str, int]]:
    """Yield each possible `calls` fact, since an interrupted call may or may not have taken effect.

    Retries of one call count once.
    """
    confirmed_counts: Counter[str] = Counter()
    interrupted_calls: list[Step] = []
    for call, result in state.iter_call_results():
        unrelated_calls = [other for other in interrupted_calls if not state.is_equivalent_call(call, other)]
        if result.took_effect:
            confirmed_counts[call.name] += 1
            interrupted_calls = unrelated_calls
        elif result.metadata.get("interrupted"):
            interrupted_calls = [*unrelated_calls, call]
    interrupted_counts = Counter(call.name for call in interrupted_calls)
    ranges = (
        range(confirmed_counts[name], confirmed_counts[name] + interrupted_counts[name] + 1)
        for name in state.tools
    )
    return (dict(zip(state.tools, counts, strict=True)) for counts in itertools.product(*ranges))
