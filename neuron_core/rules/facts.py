"""What `PolicyRule` and `FinishRule` share: the run's facts that their conditions read, and partial
evaluation.
"""

import contextlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from neuron_core.conditions import EvaluationError, Expression, parse_expression
from neuron_core.conditions.interpreter import evaluate_boolean
from neuron_core.conditions.tree import (
    FieldPath,
    FieldReference,
    Node,
    Operation,
    PresenceTest,
    format_field_path,
    walk_tree,
)
from neuron_core.error_text import format_suggestion
from neuron_core.serialization.json_values import format_excerpt
from neuron_core.state import RunState

FACT_NAMES = ("input", "results", "calls")


def collect_facts(state: RunState) -> dict[str, Any]:
    """Return the facts of the run in `state`, as the variables of a condition.

    Returns:
        `input`, the run's payload; `results`, each tool's latest successful output; and `calls`, the number
        of each tool's calls that took effect or may have.
    """
    call_counts = dict.fromkeys(state.tools, 0)
    for call, result in state.iter_call_results():
        if call.name in call_counts and (result.error is None or result.metadata.get("interrupted")):
            call_counts[call.name] += 1
    results = {call.name: result.output for call, result in state.successes()}
    return {"calls": call_counts, "results": results, "input": state.payload}


def collect_known_values(
    require: Expression | None, fields: Mapping[str, Any], state: RunState
) -> dict[str, Any]:
    """Return the variables with which `rules_out` partially evaluates `require` for the candidate `fields`.

    The candidates that remain are offered to the model. If `require` reads a field that the model may not,
    they would reveal its value, so `input` is left unknown.
    """
    known_values = {**fields, **collect_facts(state)}
    if fields and require and reads_unseen_input(require, state):
        del known_values["input"]
    return known_values


def reads_unseen_input(require: Expression, state: RunState) -> bool:
    """Return whether `require` reads any part of `input` that is not in `state.visible_fields`."""
    return any(
        _is_unseen_path(reference.path, state)
        for reference in walk_tree(require.tree)
        if isinstance(reference, FieldReference | PresenceTest)
    )


def _is_unseen_path(path: FieldPath, state: RunState) -> bool:
    if path[0] != "input" or state.visible_fields is None:
        return False
    return len(path) == 1 or path[1] not in state.visible_fields


def evaluate_partially(node: Node, known_values: Mapping[str, Any]) -> bool | None:
    """Evaluate the condition `node` in three-valued logic, where only the top-level names in `known_values`
    are known.

    Returns:
        True or False, or None if the result depends on an unknown name or cannot be evaluated.
    """
    if isinstance(node, Operation) and node.operator in ("and", "or", "not"):
        values = [evaluate_partially(operand, known_values) for operand in node.operands]
        if node.operator == "not":
            return None if values[0] is None else not values[0]
        short_circuit_value = node.operator == "or"
        return (
            short_circuit_value
            if short_circuit_value in values
            else None
            if None in values
            else not short_circuit_value
        )
    if any(
        descendant.path[0] not in known_values
        for descendant in walk_tree(node)
        if isinstance(descendant, FieldReference | PresenceTest)
    ):
        return None
    try:
        return evaluate_boolean(node, known_values)
    except EvaluationError, OverflowError:
        return None


def describe_field_values(paths: Iterable[FieldPath], scope: dict[str, Any], state: RunState) -> str:
    """Return a clause such as ", but amount is 5" with the value in `scope` of each of `paths`, or "".

    A small model does not work out by itself why a condition is false. Input fields that are not in
    `state.visible_fields` are omitted.
    """
    descriptions = []
    for name in (format_field_path(path) for path in paths if not _is_unseen_path(path, state)):
        with contextlib.suppress(EvaluationError):
            descriptions.append(f"{name} is {format_excerpt(parse_expression(name).evaluate(scope), 80)}")
    return f", but {' and '.join(descriptions)}" if descriptions else ""


def parse_optional_condition(source: str | None) -> Expression | None:
    """Parse `source`, or return None if it is None. Raises ConditionError if it is invalid."""
    return None if source is None else parse_expression(source)


def to_name_tuple(names: Iterable[str]) -> tuple[str, ...]:
    """Return `names` as a tuple, treating a single string as one name."""
    return (names,) if isinstance(names, str) else tuple(names)


def describe_unknown_name(
    names: Iterable[str], known_names: Collection[str], expected_description: str = "one of the tools"
) -> str | None:
    """Describe the first of `names` that is not in `known_names`, or return None if all are known.

    Rules report this as an error, because a misspelled name would silently guard nothing.

    Args:
        names: The names that a rule refers to.
        known_names: The valid names.
        expected_description: Completes the phrase "which is not ...".
    """
    for name in names:
        if name not in known_names:
            suggestion = format_suggestion(name, known_names, inline=True)
            return f'"{name}", which is not {expected_description}{suggestion}'
    return None
