"""Requests a person's approval of a step or a tool call, and applies the approver's corrections.

A request is an `asked` event plus a suspension. The ledger resumes the step with a `decided` event, and the
same function then finds the verdict in the history. A request's subject is "role", "call ID" or "repeat N".
"""

import math
from collections.abc import Iterator
from contextlib import suppress

from neuron_core import RunStopped, ToolStep
from neuron_core.conditions import EvaluationError, parse_expression
from neuron_core.schema.pydantic_models import BoundSchema
from neuron_core.serialization.json_values import format_excerpt, format_json_path, to_canonical_json
from synapse_workers.errors import InvalidInput
from synapse_workers.ledger.lease import Lease
from synapse_workers.ledger.records import StepEvent
from synapse_workers.payloads import Payload, validate_payload
from synapse_workers.redaction import redact_secrets
from synapse_workers.step_control import EndStep, SuspendStep, WaitRequest
from synapse_workers.workflow.corrections import apply_correction
from synapse_workers.workflow.definition import ApprovalConfig, Role
from synapse_workers.workflow.step_logic import evaluate_assignee, get_list_path, needs_approval

_REPEAT_APPROVAL_TIMEOUT_SECONDS = 7 * 86400
# In a run of an earlier storage format, anybody may answer an approval to repeat.
_FIRST_ASSIGNED_REPEAT_FORMAT = 3
# Each of these events uses up an approval to repeat.
_EFFECT_EVENT_TYPES = ("tool_started", "fallback_started", "outputs_discarded")


def apply_role_corrections(lease: Lease, role: Role, payload: Payload) -> Payload:
    """Return `payload` with the corrections in the history of `lease`, skipping those invalid for `role`."""
    for correction in _iter_corrections(lease.history, "role"):
        with suppress(InvalidInput):
            payload = _validate_corrected_input(role, apply_correction(payload, correction))
    return payload


def require_role_approval(lease: Lease, role: Role, payload: Payload, values: Payload) -> bool:
    """Require approval of the step in `lease`, if the `when` condition of `role` applies to `payload`.

    If a pydantic validator rejects the latest correction, the approver is asked again and shown the error.

    Args:
        lease: The step.
        role: The step's role.
        payload: The step's input.
        values: `payload` as the role's function will get it. The approver sees this, and `when` tests both.

    Returns:
        True if a person approved `values`, and False if no approval is required.

    Raises:
        SuspendStep: To wait for a decision.
        EndStep: With the outcome `denied` or `timeout`.
    """
    assert role.approval
    correction_error = None
    try:
        for correction in list(_iter_corrections(lease.history, "role"))[-1:]:
            _validate_corrected_input(role, apply_correction(payload, correction))
    except InvalidInput as error:
        correction_error = str(error)
    is_required = needs_approval(role.approval, payload) or needs_approval(role.approval, values)
    return _require_approval(
        lease, role.approval, "role", values, values, {"refused": correction_error}, is_required
    )


def require_call_approval(lease: Lease, approval: ApprovalConfig, call: ToolStep, payload: Payload) -> bool:
    """Require approval of one tool call, if `approval.when` applies to its arguments.

    Args:
        lease: The step that makes the call.
        approval: The role's `approval` table.
        call: The call, with its normalized arguments.
        payload: The step's input, which `assignee` and `show` can read.

    Returns:
        True if a person approved the call, and False if no approval is required.

    Raises:
        SuspendStep: To wait for a decision.
        EndStep: With the outcome `denied` or `timeout`.
    """
    arguments, subject = call.arguments, f"call {call.id}"
    # If a validator changes a corrected value, the approver must see the result, whatever `when` says.
    is_required = any(_iter_corrections(lease.history, subject))
    # Also tested without the defaults, so that a default cannot bypass `when = "not has(limit)"`.
    with suppress(EvaluationError):
        is_required = is_required or needs_approval(approval, call.proposed_arguments)
    is_required = is_required or needs_approval(approval, arguments)
    # The payload takes precedence over the arguments, so that a model cannot choose its own approver.
    scope = {**arguments, **payload}
    return _require_approval(lease, approval, subject, arguments, scope, {"tool": call.name}, is_required)


def apply_call_corrections(history: list[StepEvent]) -> list[StepEvent]:
    """Return `history` with each corrected call rewritten in its `proposed` event.

    The engine then normalizes the corrected call, and its rules evaluate the result.
    """
    events, proposal_index = list(history), 0
    for index, event in enumerate(history):
        if event.type == "proposed":
            proposal_index = index
        elif event.type == "decided" and event.data.get("data") and event.data["subject"] != "role":
            steps = [
                {**step, "arguments": apply_correction(step["arguments"], event.data["data"])}
                if event.data["subject"] == f"call {step['id']}"
                else step
                for step in events[proposal_index].data["steps"]
            ]
            events[proposal_index] = StepEvent(
                type="proposed", data={**events[proposal_index].data, "steps": steps}
            )
            for earlier_index in range(proposal_index, index):
                earlier = events[earlier_index]
                if (
                    earlier.type == "arguments_normalized"
                    and event.data["subject"] == f"call {earlier.data['id']}"
                ):
                    events[earlier_index] = StepEvent(
                        type=earlier.type, data={**earlier.data, "superseded": True}
                    )
    return events


def require_repeat_approval(
    lease: Lease,
    tool_name: str,
    arguments: Payload,
    assignee: str | None,
    *,
    can_time_out: bool = True,
    succeeded_tool_name: str | None = None,
) -> None:
    """Require approval of a call of `tool_name` that could repeat the side effect of an earlier call.

    Args:
        lease: The step that made the call.
        tool_name: The tool's name.
        arguments: The call's arguments, which the approver sees.
        assignee: The result of `resolve_repeat_assignee`.
        can_time_out: If false, the request stays open until a person answers it.
        succeeded_tool_name: The tool of the earlier call if that succeeded, or None if its result is unknown.

    Raises:
        SuspendStep: To wait for a decision.
        RunStopped: If the repetition is denied or the request times out.
    """
    subject = f"repeat {sum(event.type in _EFFECT_EVENT_TYPES for event in lease.history)}"
    question = {"tool": tool_name, "values": arguments, "assignee": assignee}
    if (verdict := _find_verdict(lease, subject, question)) is None:
        call_text = f"{tool_name} for {format_excerpt(redact_secrets(arguments), 400)}"
        description = (
            f"approval to run {call_text}, which may repeat the effect of a successful {succeeded_tool_name}"
            if succeeded_tool_name
            else f"approval to repeat {call_text}, which was interrupted and may have had its effect"
        )
        raise _record_approval_request(
            lease,
            subject,
            description,
            question,
            _REPEAT_APPROVAL_TIMEOUT_SECONDS if can_time_out else math.inf,
        )
    if verdict != "approved":
        cause = (
            f"may repeat the effect of {succeeded_tool_name}" if succeeded_tool_name else "was interrupted"
        )
        raise RunStopped("unsafe_to_repeat", f"{tool_name} {cause}, and nobody approved repeating it.")


def resolve_repeat_assignee(lease: Lease, role: Role, payload: Payload, arguments: Payload) -> str | None:
    """Return the user or group that must approve a repetition of the work of `role`, or None for anybody.

    That is the assignee of the role's approval, or else the one that the run inherits from its parent.

    Args:
        lease: The step.
        role: The step's role.
        payload: The step's input.
        arguments: The arguments of the call, which the `assignee` of a tool's approval can read.
    """
    approval, parent = role.approval, lease.claim.parent
    inherited_assignee = parent.assignee if parent else None
    if not (approval and approval.assignee and lease.claim.format >= _FIRST_ASSIGNED_REPEAT_FORMAT):
        return inherited_assignee
    decisions = [event.data for event in lease.history if event.type == "decided"]
    if role.for_each and lease.step.parent_step_number is not None and not approval.tools:
        # An item's input lacks the list and adds the item, so it cannot reproduce an assignee that uses them.
        changed_fields = {role.for_each.item, *get_list_path(role.for_each)[:1]}
        if any(path[0] in changed_fields for path in parse_expression(approval.assignee).field_paths):
            decisions = lease.read_fan_out_decisions()
    recorded_assignee = next(filter(None, (item.get("assignee") for item in reversed(decisions))), None)
    if approval.tools or not recorded_assignee:
        # Work that needed no approval may lack the fields that `assignee` reads.
        with suppress(EvaluationError):
            return evaluate_assignee(approval, {**arguments, **payload} if approval.tools else payload)
    return recorded_assignee or inherited_assignee


def _require_approval(
    lease: Lease,
    approval: ApprovalConfig,
    subject: str,
    values: Payload,
    scope: Payload,
    details: Payload,
    is_required: bool,
) -> bool:
    """Act on the verdict about `values` under `subject`, or request one. Expressions read `scope`."""
    if not (is_required or any(_iter_corrections(lease.history, subject))):
        return False
    name = details.get("tool", lease.step.role)
    question = {**details, "values": values, "assignee": evaluate_assignee(approval, scope)}
    match _find_verdict(lease, subject, question):
        case "approved":
            return True
        case "denied":
            raise EndStep("denied", f"a person denied {name}")
        case "timeout":
            raise EndStep("timeout", f"nobody approved {name} within {approval.timeout:g} s")
    if not is_required:
        return False
    # Here `values` take precedence, because the approver must see what will run.
    shown_values = redact_secrets(dict(_evaluate_shown_values(approval, {**scope, **values})))
    question |= {"when": approval.when, "show": shown_values, "form": approval.form}
    description = f"approval of {name} for {format_excerpt({**shown_values, **redact_secrets(values)}, 400)}"
    raise _record_approval_request(lease, subject, description, question, approval.timeout)


def _find_verdict(lease: Lease, subject: str, question: Payload) -> str | None:
    """Return "approved", "denied" or "timeout" if the history answers `question`, and otherwise None.

    A manual retry of the step discards every verdict but "approved".
    """
    verdict = None
    for event in lease.history:
        if event.type == "decided" and event.data["subject"] == subject:
            verdict = event.data["verdict"] if _is_decision_for(event.data, question) else None
        elif event.type == "step_retried" and verdict != "approved":
            verdict = None
    return verdict


def _is_decision_for(decision: Payload, question: Payload) -> bool:
    """Return whether `decision` was about the values and the assignee in `question`.

    A `decided` event stores the reviewed values as `saw`, and the approver's correction as `data`. A
    correction can change the assignee, and a retry can change the values.
    """
    if decision.get("saw") is None:  # A timeout, or a decision in storage format 1, which has no `saw`.
        return True
    if decision["verdict"] == "denied" and decision["subject"].startswith("repeat "):
        return True  # It also rules out a fallback, which has other values.
    decided_values = [apply_correction(decision["saw"], decision["data"] or {}), decision["assignee"]]
    return to_canonical_json(decided_values) == to_canonical_json(
        [question["values"], question.get("assignee")]
    )


def _record_approval_request(
    lease: Lease, subject: str, description: str, question: Payload, timeout_seconds: float
) -> SuspendStep:
    """Record the `asked` event, and return the suspension for the caller to raise."""
    optional_fields = {key: question[key] for key in ("assignee", "refused") if question.get(key)}
    lease.add_event("asked", {"subject": subject, "question": description, **optional_fields})
    return SuspendStep(WaitRequest(timeout_seconds, description, subject, question=question))


def _evaluate_shown_values(approval: ApprovalConfig, scope: Payload) -> Iterator[tuple[str, object]]:
    condition_paths = parse_expression(approval.when).field_paths if approval.when else ()
    for expression in approval.show or [format_json_path(list(path)) for path in condition_paths]:
        with suppress(EvaluationError, ValueError):
            yield expression, parse_expression(expression).evaluate(scope)


def _iter_corrections(history: list[StepEvent], subject: str) -> Iterator[Payload]:
    decisions = (event.data for event in history if event.type == "decided")
    return (
        decision["data"] for decision in decisions if decision["subject"] == subject and decision.get("data")
    )


def _validate_corrected_input(role: Role, payload: Payload) -> Payload:
    """Validate a corrected `payload` with pydantic's validators, which only a worker can import and run."""
    form = role.approval and role.approval.form
    if isinstance(form, BoundSchema):
        form_fields = {name: value for name, value in payload.items() if name in form.get("properties", ())}
        validate_payload(form_fields, form, "The correction", is_passthrough=True)
    return validate_payload(payload, role.input, "The corrected input", is_passthrough=True)
