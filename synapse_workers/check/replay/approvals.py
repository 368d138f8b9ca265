"""Counterexample replay of an approval.

The runtime's own functions evaluate `when` and `assignee` and validate a correction. The approver does what
the solver's assignment says.
"""

from solvers.smt.concretization import concretize
from solvers.smt.terms import UnprovableError
from synapse_workers.check.encoding.approvals import (
    ASSIGNEE_LOCATION,
    WHEN_LOCATION,
    get_correction_schema,
    is_assignee_modeled,
)
from synapse_workers.check.encoding.visit import SymbolicApproval
from synapse_workers.check.replay.step import ReplayStep
from synapse_workers.errors import InvalidInput
from synapse_workers.payloads import Payload, encode_json, validate_payload
from synapse_workers.workflow.corrections import apply_correction, validate_correction
from synapse_workers.workflow.definition import ApprovalConfig
from synapse_workers.workflow.step_logic import evaluate_assignee, needs_approval


def replay_approval(
    step: ReplayStep, approval: SymbolicApproval, values: Payload
) -> tuple[Payload, bool, bool]:
    """Replay `approval` in `step` for `values`, which are the payload or a tool call's arguments.

    Returns:
        The concrete `values`, `is_granted` and `is_refusable` of `SymbolicApproval`.

    Raises:
        StepFailedError: `when` or `assignee` cannot be evaluated.
        UnprovableError: A real run would reject the correction in the solver's assignment.
    """
    config = approval.config
    is_requested, assignee = replay_request(step, config, values)
    correction = None
    if is_requested and approval.correction is not None and step.assignment[approval.is_corrected]:
        correction = concretize(approval.correction, step.assignment)
    if not correction:
        return values, is_requested, is_requested
    try:
        validate_correction(config.form, values, correction)
        schema = get_correction_schema(step.visit, config)
        corrected = validate_payload(apply_correction(values, correction), schema, "", is_passthrough=True)
    except InvalidInput:
        raise UnprovableError("a run would reject the counterexample's correction") from None
    step.is_input_determined = False
    step.notes.append(f"a person corrects it to {encode_json(correction)}")
    step.payload = step.payload if config.tools else corrected
    is_requested_again, new_assignee = replay_request(step, config, corrected, needs_assignee=True)
    is_reassigned = new_assignee != assignee
    return corrected, is_requested_again or not is_reassigned, is_requested_again and is_reassigned


def replay_request(
    step: ReplayStep, config: ApprovalConfig, values: Payload, *, needs_assignee: bool = False
) -> tuple[bool, str | None]:
    """Evaluate the `when` and the `assignee` of an approval.

    Args:
        step: The step that requests it.
        config: The role's `approval` table.
        values: The payload or the tool call's arguments.
        needs_assignee: Whether to evaluate `assignee` even if `when` is false.

    Returns:
        Whether approval is required, and the assignee, or None if that is not evaluated or not modeled.

    Raises:
        StepFailedError: One of the expressions cannot be evaluated.
    """
    with step.evaluating_at(WHEN_LOCATION):
        is_requested = needs_approval(config, values)
    if not ((is_requested or needs_assignee) and is_assignee_modeled(step.visit, config)):
        return is_requested, None
    with step.evaluating_at(ASSIGNEE_LOCATION):
        return is_requested, evaluate_assignee(config, step.item if config.tools else values)
