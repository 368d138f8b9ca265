"""Symbolic execution of one step: the stages that are the same for every kind of role.

The stages are in the order of the runtime's step pipeline: visit limit, window timeout, input validation,
approval, fan-out, work, and `carry`. Each stage narrows the path condition, and may add an exit with an
exceptional outcome. The role's `RoleEncoder` encodes the work itself.
"""

from typing import Any

from neuron_core.schema.schema_view import SchemaView
from solvers.smt.containers import choose_any_item
from solvers.smt.schema_encoder import encode_schema
from solvers.smt.terms import FALSE, TRUE, Term, all_of, any_of, equal_terms, negate
from solvers.smt.values import SymbolicObject, SymbolicValue, encode_constant
from solvers.smt.variables import SymbolicVariable
from synapse_workers.check.encoding.approvals import encode_approval
from synapse_workers.check.encoding.payloads import (
    MixedObject,
    ObjectWithoutField,
    OverlayObject,
    ValidatedValue,
)
from synapse_workers.check.encoding.roles import ROLE_ENCODERS
from synapse_workers.check.encoding.roles.base import RoleEncoder
from synapse_workers.check.encoding.taint import SymbolicTaint
from synapse_workers.check.encoding.visit import SymbolicMessage, SymbolicResult, SymbolicVisit
from synapse_workers.workflow.definition import COMPLETE, ForEachConfig
from synapse_workers.workflow.routing import resolve_targets
from synapse_workers.workflow.step_logic import ends_fan_out, get_list_path, get_partial_results_field
from synapse_workers.workflow.structure import build_successor_graph, find_reachable

# An outcome, and the message that is sent with it.
type _Exit = tuple[str, SymbolicMessage]
# A payload and its taint labels.
type _Output = tuple[SymbolicValue, SymbolicTaint]

_ERROR_SCHEMA = {"properties": {"error": {"type": "string"}}, "required": ["error"]}


def encode_visit(visit: SymbolicVisit) -> SymbolicVisit:
    """Fill in the exits, proof obligations and guarantee violations of `visit`, and return it."""
    role, environment = visit.role, visit.environment
    visit.role_encoder = role_encoder = ROLE_ENCODERS[role.kind](visit)
    path_condition = role_encoder.encode_arrival()
    if role.max_visits:
        path_condition = _encode_visit_limit(visit, role.max_visits, path_condition)
    path_condition = _add_failure_exit(visit, path_condition, "early", visit.received_payload)
    visit.fails_early = visit.exceptional_outcomes.get("failed", FALSE)
    path_condition, payload = role_encoder.encode_timeout(path_condition)
    path_condition, visit.payload = visit.require_schema("input", role.input, payload, path_condition)

    is_denied = is_unanswered = FALSE
    if role.approval:
        is_denied = visit.encode_possible_outcome("denied", environment.allow_refusals)
        is_unanswered = visit.encode_possible_outcome("timeout", environment.allow_failures)
    visit.approver_refuses = any_of(is_denied, is_unanswered)

    def add_refusal_exits(path_condition: Term, is_refusable: Term, message: _Output) -> Term:
        for outcome, occurs in (("denied", is_denied), ("timeout", is_unanswered)):
            path_condition = _add_exceptional_exit(
                visit, outcome, path_condition, all_of(is_refusable, occurs), *message
            )
        return path_condition

    if role.approval and not role.approval.tools:
        visit.approval = approval = encode_approval(visit, role.approval, visit.payload, path_condition)
        visit.payload, visit.taint = approval.values, visit.taint.label_form_fields(role, approval.values)
        path_condition = add_refusal_exits(
            approval.path_condition, approval.is_refusable, (visit.payload, visit.taint)
        )
        visit.taint = visit.taint.label_approval(visit.name, visit.payload, approval.is_granted)

    payload_taint, visit.item = visit.taint, visit.payload
    work_exits = (
        _encode_fan_out(role_encoder, role.for_each, path_condition)
        if role.for_each
        else _encode_work(role_encoder, path_condition, visit.payload, "1.0")
    )
    if results := visit.partial_results:
        is_valid = encode_schema(visit.formula, results, results.schema_view.definite)
        path_condition = all_of(path_condition, is_valid)
    # After its work has started, a step can still fail, or an approver can refuse one of its tool calls.
    failed_payload = visit.payload if visit.approval else visit.received_payload
    visit.taint = payload_taint if role.for_each else visit.taint
    path_condition = _add_failure_exit(visit, path_condition, "late", failed_payload)
    visit.taint = payload_taint
    path_condition = add_refusal_exits(
        path_condition, visit.is_call_refused, _add_partial_results(visit, visit.payload, payload_taint)
    )
    visit.exits += [
        (outcome, message._replace(is_sent=all_of(path_condition, message.is_sent)))
        for outcome, message in work_exits
    ]

    visit.exits = [
        (
            outcome,
            SymbolicMessage(
                visit.formula.intern_term(message.is_sent),
                message.payload,
                message.taint.label_outcome(visit.name, outcome),
                visit.message.is_one_of_many,
            ),
        )
        for outcome, message in visit.exits
    ]
    for outcome, message in visit.exits:
        if COMPLETE in (targets := resolve_targets(visit.workflow, visit.name, outcome)):
            visit.record_start(
                COMPLETE, message.is_sent, message.taint, message.payload, is_final=len(targets) == 1
            )
    return visit


def _encode_visit_limit(visit: SymbolicVisit, max_visits: int, path_condition: Term) -> Term:
    """Add the `exhausted` exit, and return the path condition of the runs that are within `max_visits`."""
    is_exhausted, visit.taint = visit.taint.count_visit(visit.name, max_visits)
    workflow = visit.workflow
    # If the role starts its own workflow again, the ancestor runs' visits count too.
    if any(workflow.name in workflow.get_child(file).workflow_tree for file in visit.role.child_files):
        visit.is_exhausted_by_parents = visit.formula.get_uninterpreted(
            visit.make_key("exhausted by parents")
        )
        visit.formula.soft_constraints.append(negate(visit.is_exhausted_by_parents))
    is_exhausted = any_of(is_exhausted, visit.is_exhausted_by_parents)
    return _add_exceptional_exit(visit, "exhausted", path_condition, is_exhausted, visit.received_payload)


def _add_exceptional_exit(
    visit: SymbolicVisit,
    outcome: str,
    path_condition: Term,
    occurs: Term,
    payload: SymbolicValue,
    taint: SymbolicTaint | None = None,
) -> Term:
    """End the runs in which `occurs` is true with `outcome`, and return the path condition of the others."""
    if occurs == FALSE:
        return path_condition
    is_taken = visit.formula.intern_term(all_of(path_condition, occurs))
    visit.exceptional_outcomes[outcome] = any_of(visit.exceptional_outcomes.get(outcome, FALSE), is_taken)
    visit.exits.append((outcome, SymbolicMessage(is_taken, payload, taint or visit.taint)))
    return visit.formula.intern_term(all_of(path_condition, negate(occurs)))


def _add_failure_exit(visit: SymbolicVisit, path_condition: Term, stage: str, payload: SymbolicValue) -> Term:
    """Add a `failed` exit, whose output is `payload` plus `error` and `failed_role`."""
    if (fails := visit.encode_possible_outcome("failed", visit.environment.allow_failures, stage)) == FALSE:
        return path_condition
    error = visit.environment.get_variable(visit.make_key("error"), _ERROR_SCHEMA).get_child("error")
    error_fields = SymbolicObject({"error": error, "failed_role": encode_constant(visit.name)})
    payload, taint = _add_partial_results(visit, payload, visit.taint.propagate_to_failure(visit.role))
    output = OverlayObject(visit.formula, error_fields, payload)
    return _add_exceptional_exit(visit, "failed", path_condition, fails, output, taint)


def _add_partial_results(visit: SymbolicVisit, payload: SymbolicValue, taint: SymbolicTaint) -> _Output:
    """Return `payload` and `taint` plus, in a fan-out, the outputs of the items that have finished."""
    if not visit.role.for_each:
        return payload, taint
    results_field = get_partial_results_field(visit.role.for_each)
    results = SymbolicObject({results_field: visit.partial_results or encode_constant([])})
    has_finished_item = (
        choose_any_item(visit.formula, visit.partial_results, visit.make_key("finished item"))["object"]
        if visit.partial_results
        else FALSE
    )
    taint = taint.merge_item_labels(
        results_field, ((item, all_of(is_output, has_finished_item)) for item, is_output in visit.item_taints)
    )
    return OverlayObject(visit.formula, results, payload), taint.retain_item_labels(visit.name, results_field)


def _may_receive_partial_results(visit: SymbolicVisit) -> bool:
    """Return whether the route of an exceptional outcome can lead back to the role of `visit`."""
    targets = [
        route.target
        for route in visit.workflow.outgoing_routes[visit.name]
        if route.when in visit.role.exceptional_outcomes and route.target != COMPLETE
    ]
    return visit.name in {*targets, *find_reachable(build_successor_graph(visit.workflow), targets)}


def _encode_fan_out(role_encoder: RoleEncoder, for_each: ForEachConfig, path_condition: Term) -> list[_Exit]:
    """Encode the work once, for an arbitrary item of the list, which represents every item."""
    visit = role_encoder.visit
    formula, role, payload, taint = visit.formula, visit.role, visit.payload, visit.taint
    path_condition, items = visit.encode_expression(
        ("for_each", "list"), for_each.list, payload, path_condition, "array"
    )
    item_field = SymbolicObject({for_each.item: choose_any_item(formula, items, visit.make_key())})
    list_path = get_list_path(for_each)
    shared_fields = ObjectWithoutField(formula, payload, list_path) if list_path else payload
    if _may_receive_partial_results(visit):
        # The field is removed only after an exceptional end, so both cases are possible.
        reduced_fields = ObjectWithoutField(formula, shared_fields, (get_partial_results_field(for_each),))
        shared_fields = MixedObject(formula, [shared_fields, reduced_fields])
    visit.item = OverlayObject(formula, item_field, shared_fields)
    visit.taint = taint.propagate_to_item(for_each)
    has_items = all_of(path_condition, items.get_child(0)["present"])
    item_exits = _encode_work(
        role_encoder, has_items, OverlayObject(formula, item_field, payload), items["size"], taint
    )
    item_outputs = [message for outcome, message in item_exits if not ends_fan_out(role, outcome)]

    item_schema: dict[str, Any] = {
        "type": "object",
        **(role_encoder.get_result_schema() or {}),
        **({"additionalProperties": True} if role.carry else {}),
    }
    definitions = {key: value for key, value in item_schema.items() if key in ("$defs", "definitions")}
    results_schema = {"type": "array", "items": item_schema, **definitions}
    visit.fan_out_results = results = SymbolicVariable(formula, SchemaView.from_schema(results_schema))
    is_done = all_of(
        path_condition,
        any_of(equal_terms(items["size"], "0.0"), *(message.is_sent for message in item_outputs)),
        encode_schema(formula, results, results_schema),
        equal_terms(results["size"], items["size"]),
    )
    output = OverlayObject(formula, SymbolicObject({for_each.into: results}), payload)
    visit.item_taints = [(message.taint, message.is_sent) for message in item_outputs]
    visit.item_taints.append((taint.get_retained_item_labels(visit.name), has_items))
    output_taint = taint.merge_item_labels(for_each.into, visit.item_taints)
    if any(route.when in role.exceptional_outcomes for route in visit.workflow.outgoing_routes[visit.name]):
        partial_schema = {**results_schema, "items": {"anyOf": [item_schema, {"type": "null"}]}}
        visit.partial_results = SymbolicVariable(formula, SchemaView.from_schema(partial_schema))
        formula.soft_constraints.append(equal_terms(visit.partial_results["size"], items["size"]))
    early_exits = [
        (outcome, SymbolicMessage(message.is_sent, *_add_partial_results(visit, payload, taint)))
        for outcome, message in item_exits
        if ends_fan_out(role, outcome)
    ]
    return [*early_exits, ("done", SymbolicMessage(is_done, output, output_taint))]


def _encode_work(
    role_encoder: RoleEncoder,
    path_condition: Term,
    guarantee_scope: SymbolicValue,
    start_count: Term,
    fan_out_taint: SymbolicTaint | None = None,
) -> list[_Exit]:
    """Encode the guarantees at the role and its work on `visit.item`.

    Args:
        role_encoder: The encoder of the visit's work.
        path_condition: The work starts.
        guarantee_scope: The fields that a guarantee at this role can read.
        start_count: How many times the work starts.
        fan_out_taint: In a fan-out, the labels of the whole payload, which guarantees can also read.
    """
    visit = role_encoder.visit
    role, taint = visit.role, visit.taint
    visit.start_count = start_count
    scope_taint = taint.add_labels(fan_out_taint.labels.items()) if fan_out_taint else taint
    visit.record_start(visit.name, path_condition, scope_taint, guarantee_scope, start_count)
    visit.record_violations(taint.find_leaks(role, visit.item), path_condition)
    if role.state:
        # The path condition is not narrowed: a step without a state key continues with a shared state.
        visit.encode_expression(("state",), role.state, visit.item, path_condition)
    results = role_encoder.encode_work(path_condition)
    # Results with the same value share one output, which keeps the merged payloads downstream small.
    distinct_results = {(result.value, result.carries_all): result for result in results}
    outputs = {key: _encode_output(visit, result) for key, result in distinct_results.items()}
    exits = []
    for result in results:
        output = outputs[result.value, result.carries_all]
        is_sent = all_of(result.condition, output.is_sent)
        if result.value is None:
            is_sent, _ = visit.require_schema("output", role.output, visit.item, result.condition)
        exits.append((result.outcome, output._replace(is_sent=is_sent)))
    return exits


def _encode_output(visit: SymbolicVisit, result: SymbolicResult) -> SymbolicMessage:
    """Merge `result` with the carried fields. The message is sent if that matches the role's `output`."""
    role, formula, item = visit.role, visit.formula, visit.item
    if result.value is None:
        output = ValidatedValue(item, SchemaView.from_schema(role.output)) if role.output else item
        return SymbolicMessage(TRUE, output, visit.taint)
    carry = True if result.carries_all else role.carry
    merged = OverlayObject(
        formula,
        result.value,
        item,
        lambda key: carry is True or key in (carry or ()),
        role.spec.get_overriding_fields(role),
    )
    output = merged if carry else result.value
    written_fields = visit.taint.get_written_fields(result.value, merged.is_from_top, result.child_taint)
    needs_validation = carry and not role.spec.validates_output
    is_valid = encode_schema(formula, output, role.output) if needs_validation else TRUE
    taint = visit.taint.propagate_to_output(role, item, output, written_fields, result.child_taint)
    return SymbolicMessage(is_valid, output, taint)
