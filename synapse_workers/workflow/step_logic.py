"""Pure functions for the stages around a role's work: visit counts, windows, approvals, fan-out and `carry`.

Workers and the checker's replay both call them, so that the two decide alike.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any

from neuron_core.conditions import EvaluationError, parse_expression
from neuron_core.conditions.interpreter import get_json_type, to_rational
from neuron_core.conditions.tree import FieldPath, FieldReference
from neuron_core.serialization.json_values import format_excerpt
from synapse_workers.payloads import Payload
from synapse_workers.step_control import WorkResult
from synapse_workers.workflow.definition import ApprovalConfig, ForEachConfig, Role

# How often a payload has visited each window and each role with `max_visits`, by role name. It travels with
# the payload, so a window in a cycle is a new window in each iteration. `taint.py` stores its labels here
# too, and `runtime/fan_out.py` the fan-outs that a later visit continues.
Trail = dict[str, int]


def merge_trails(trails: Iterable[Trail]) -> Trail:
    """Return the trail of a payload that joins several: the maximum count of each entry in `trails`."""
    merged: Trail = {}
    for trail in trails:
        merged |= {name: max(visit_count, merged.get(name, 0)) for name, visit_count in trail.items()}
    return merged


def record_visit(trail: Trail, role_name: str, role: Role) -> Trail:
    """Return `trail` with one more visit to `role_name`, if `role` is one whose visits are counted."""
    return {**trail, role_name: trail.get(role_name, 0) + 1} if role.max_visits or role.aggregate else trail


def is_exhausted(trail: Trail, role_name: str, role: Role, ancestor_visits: int = 0) -> bool:
    """Return whether a visit exceeds the role's `max_visits`.

    Args:
        trail: The payload's visit counts, including this visit.
        role_name: The name of `role`.
        role: The role that is visited.
        ancestor_visits: The visits to the same role in the runs of which this run is a descendant.
    """
    return role.max_visits is not None and trail[role_name] + ancestor_visits > role.max_visits


def get_window_name(trail: Trail, role_name: str) -> str:
    """Return the name of the window of `role_name` that a payload with `trail` joins."""
    return f"{role_name}:{trail.get(role_name, 0)}"


def build_window_timeout(source_roles: list[str], received: Mapping[str, Payload]) -> WorkResult | None:
    """Return a window's `timeout` result if `received` lacks any of `source_roles`, and otherwise None."""
    if not (missing := [name for name in source_roles if name not in received]):
        return None
    reason = f"it received no payload from {', '.join(missing)} in time"
    return WorkResult("timeout", {**received, "missing": missing}, reason, cancels_upstream=True)


def needs_approval(approval: ApprovalConfig, values: Payload) -> bool:
    """Return whether `values`, a payload or a call's arguments, satisfy `approval.when`."""
    return approval.when is None or parse_expression(approval.when).is_satisfied(values)


def evaluate_assignee(approval: ApprovalConfig, scope: Payload) -> str | None:
    """Return the user or group that `approval.assignee` names in `scope`, or None if it has no `assignee`.

    Raises:
        EvaluationError: If the value is not a non-blank string. Ignoring it would let anybody approve.
    """
    if approval.assignee is None:
        return None
    name = parse_expression(approval.assignee).evaluate(scope)
    if not (isinstance(name, str) and name.strip()):
        raise EvaluationError(
            f"assignee must name a user or a group, but {approval.assignee} is {format_excerpt(name, 80)}."
        )
    return name


def get_list_path(for_each: ForEachConfig) -> FieldPath:
    """Return the path of the list that `for_each` iterates, or () if its expression is not a plain field."""
    tree = parse_expression(for_each.list).tree
    return (
        tree.path
        if isinstance(tree, FieldReference) and all(isinstance(key, str) for key in tree.path)
        else ()
    )


def split_fan_out(
    for_each: ForEachConfig, payload: Payload, *, has_partial_results: bool = False
) -> tuple[Payload, list[Any]]:
    """Return the fields of `payload` that every item of `for_each` receives, and the list of items.

    If `has_partial_results`, an earlier visit has added its partial results, which the items do not receive.

    Raises:
        EvaluationError: If `for_each.list` cannot be evaluated or is not a list.
    """
    items = parse_expression(for_each.list).evaluate(payload)
    if not isinstance(items, list):
        raise EvaluationError(f"for_each needs a list, but {for_each.list} is {format_excerpt(items, 80)}.")
    if has_partial_results:
        payload = _remove_field(payload, (get_partial_results_field(for_each),))
    return _remove_field(payload, get_list_path(for_each)), items


def ends_fan_out(role: Role, outcome: str) -> bool:
    """Return whether an item that ends with `outcome` ends the whole fan-out of `role` with that outcome."""
    return outcome in role.exceptional_outcomes and outcome != "unverified"


def get_partial_results_field(for_each: ForEachConfig) -> str:
    """Return the field for the finished items' outputs when the fan-out `for_each` ends exceptionally.

    It is `into`, unless that would overwrite the list, which a later visit needs.
    """
    is_list_source = any(path[:1] == (for_each.into,) for path in parse_expression(for_each.list).field_paths)
    return f"partial_{for_each.into}" if is_list_source else for_each.into


def build_item_keys(items: list[Any]) -> list[str]:
    """Return a key for each of `items`: a digest of its value, and how many equal items precede it."""
    counters: dict[str, Iterator[int]] = defaultdict(count)
    return [f"{digest}:{next(counters[digest])}" for digest in map(_digest_value, items)]


def _digest_value(value: Any) -> str:
    """Return a digest of the JSON `value` that is the same for equal values."""
    return hashlib.sha256(repr(canonicalize_value(value)).encode()).hexdigest()[:24]


def canonicalize_value(value: Any) -> Any:
    """Return a form of `value` whose `repr` is the same for equal values, such as 5 and 5.0."""
    match get_json_type(value):
        case "number":
            return to_rational(value).as_integer_ratio()
        case "array":
            return [canonicalize_value(item) for item in value]
        case "object":
            return {key: canonicalize_value(value[key]) for key in sorted(value)}
    return value


def merge_carried_fields(role: Role, payload: Payload, output: Payload) -> Payload:
    """Return `output` plus the fields of `payload` that the `carry` key of `role` selects."""
    return (
        {**_select_carried_fields(role, payload), **select_result_fields(role, payload, output)}
        if role.carry
        else output
    )


def select_result_fields(role: Role, payload: Payload, output: Payload) -> Payload:
    """Return `output` without the fields that `role` may not write over those it carries from `payload`."""
    if (overriding_names := role.spec.get_overriding_fields(role)) is None:
        return output
    carried = _select_carried_fields(role, payload)
    return {name: value for name, value in output.items() if name in overriding_names or name not in carried}


def _select_carried_fields(role: Role, payload: Payload) -> Payload:
    names = payload if role.carry is True else role.carry or ()
    return {name: payload[name] for name in names if name in payload}


def build_failure_payload(role_name: str, payload: Payload, error: str) -> Payload:
    """Return the output of a step of `role_name` that failed on `payload` with the message `error`."""
    return {**payload, "error": error, "failed_role": role_name}


def evaluate_key(expression: str, payload: Payload) -> str | None:
    """Evaluate a role's `host`, `state` or `memory` `expression` on `payload`.

    Returns:
        The value as a string, or None if it is null or cannot be evaluated.
    """
    try:
        key = parse_expression(expression).evaluate(payload)
    except EvaluationError:
        return None
    return None if key is None else str(key)


def _remove_field(payload: Any, path: FieldPath) -> Any:
    if not path:
        return payload
    if len(path) == 1:
        return {name: value for name, value in payload.items() if name != path[0]}
    return {**payload, path[0]: _remove_field(payload[path[0]], path[1:])}
