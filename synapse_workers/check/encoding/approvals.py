"""Encodes an approval: whether a person is asked, who is assigned, and what they may correct.

It is the symbolic counterpart of the approval stage of a real step.
"""

from neuron_core.conditions import parse_expression
from neuron_core.schema.schema_view import SchemaView
from solvers.smt.containers import encode_equality
from solvers.smt.schema_encoder import encode_schema
from solvers.smt.terms import FALSE, Term, all_of, any_of, equal_terms, implies, negate
from solvers.smt.values import ABSENT, SymbolicObject, SymbolicValue, choose_first
from synapse_workers.check.encoding.payloads import CorrectedObject
from synapse_workers.check.encoding.visit import SymbolicApproval, SymbolicVisit
from synapse_workers.payloads import Payload
from synapse_workers.workflow.definition import ApprovalConfig

WHEN_LOCATION, ASSIGNEE_LOCATION = ("approval", "when"), ("approval", "assignee")


def encode_approval(
    visit: SymbolicVisit, config: ApprovalConfig, values: SymbolicValue, path_condition: Term
) -> SymbolicApproval:
    """Encode the approval of `values`, including a correction through the approval's form.

    Args:
        visit: The visit, which gets the proof obligations of `when` and `assignee`.
        config: The role's `approval` table.
        values: The role's payload, or the arguments of a call that a rule makes.
        path_condition: The path condition before the approval.

    Returns:
        The terms of the approval. The caller adds the `denied` and `timeout` exits.
    """
    formula = visit.formula
    path_condition, is_requested, assignee = _encode_request(visit, config, values, path_condition)
    if not config.form:
        return SymbolicApproval(config, values, path_condition, is_requested, is_requested)

    submits_correction = formula.get_uninterpreted(visit.make_key("corrects"))
    formula.soft_constraints.append(negate(submits_correction))
    is_corrected = formula.intern_term(all_of(is_requested, submits_correction))
    partial_form = {**config.form, "required": []}
    correction = visit.environment.get_variable(visit.make_key("correction"), partial_form)
    corrected = CorrectedObject(
        formula, values, correction, SchemaView.from_schema(config.form), is_corrected
    )
    submitted_fields = {
        name: choose_first(
            formula, [(correction.get_child(name)["present"], corrected.get_child(name))], ABSENT
        )
        for name in sorted(correction.shape.names)
    }
    is_valid = all_of(
        encode_schema(formula, SymbolicObject(submitted_fields), partial_form),
        encode_schema(formula, corrected, get_correction_schema(visit, config)),
    )
    path_condition = formula.intern_term(all_of(path_condition, implies(is_corrected, is_valid)))
    path_condition, is_requested_again, new_assignee = _encode_request(
        visit, config, corrected, path_condition, is_corrected
    )

    # A correction that changes the assignee voids the approval. This correction may be the last of several,
    # so an earlier one may have changed the assignee even if the first and the last assignee are equal.
    assignee_paths = parse_expression(config.assignee or "null").field_paths
    is_reassigned = FALSE
    if any(path[0] in correction.shape.names for path in assignee_paths):
        was_reassigned_earlier = formula.get_uninterpreted(visit.make_key("reassigned"))
        formula.soft_constraints.append(negate(was_reassigned_earlier))
        assignee_differs = negate(encode_equality(formula, assignee, new_assignee))
        is_reassigned = all_of(is_corrected, any_of(assignee_differs, was_reassigned_earlier))
    is_granted = formula.intern_term(all_of(is_requested, implies(is_reassigned, is_requested_again)))
    is_refusable = formula.intern_term(
        all_of(is_requested, implies(is_corrected, all_of(is_reassigned, is_requested_again)))
    )
    return SymbolicApproval(
        config, corrected, path_condition, is_granted, is_refusable, is_corrected, correction
    )


def encode_assignee(
    visit: SymbolicVisit, config: ApprovalConfig, path_condition: Term, values: SymbolicValue
) -> tuple[Term, SymbolicValue]:
    """Encode `config.assignee` for an approval of `values`.

    Returns:
        `path_condition` restricted to runs in which the assignee is a non-empty string, and the assignee.
        If the assignee is not modeled, they are `path_condition` itself and `ABSENT`.
    """
    if not is_assignee_modeled(visit, config):
        return path_condition, ABSENT
    scope = visit.item if config.tools else values
    path_condition, assignee = visit.encode_expression(
        ASSIGNEE_LOCATION, str(config.assignee), scope, path_condition, "string"
    )
    return all_of(path_condition, negate(equal_terms(assignee["text"], '""'))), assignee


def is_assignee_modeled(visit: SymbolicVisit, config: ApprovalConfig) -> bool:
    """Return whether `config` has an `assignee` that the checker can encode for `visit`.

    It cannot encode one that reads a tool call's arguments, because only the tool knows their schema.
    """
    if config.assignee is None:
        return False
    return not config.tools or all(
        path[0] in visit.item.shape.names for path in parse_expression(config.assignee).field_paths
    )


def get_correction_schema(visit: SymbolicVisit, config: ApprovalConfig) -> Payload | None:
    """Return the role's `input`, which a corrected payload must match, or None if `config` is for tools."""
    return None if config.tools else visit.role.input


def _encode_request(
    visit: SymbolicVisit,
    config: ApprovalConfig,
    values: SymbolicValue,
    path_condition: Term,
    needs_assignee: Term = FALSE,
) -> tuple[Term, Term, SymbolicValue]:
    """Return the new path condition, the value of `when`, and the assignee.

    The assignee is evaluated if `when` or `needs_assignee` is true.
    """
    path_condition, when_value = visit.encode_expression(
        WHEN_LOCATION, config.when or "true", values, path_condition, "boolean"
    )
    needs_assignee = any_of(when_value["flag"], needs_assignee)
    has_assignee, assignee = encode_assignee(visit, config, all_of(path_condition, needs_assignee), values)
    path_condition = visit.formula.intern_term(all_of(path_condition, implies(needs_assignee, has_assignee)))
    return path_condition, when_value["flag"], assignee
