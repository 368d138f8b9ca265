"""Finds runs that an unrouted outcome ends early, so that a guarantee at `complete` never applies to them."""

from collections.abc import Iterator

from solvers.smt.terms import FALSE, TRUE, Term, all_of, any_of, negate
from synapse_workers.check.analyses.proof_context import ProofContext
from synapse_workers.check.encoding.visit import SymbolicVisit
from synapse_workers.workflow.definition import COMPLETE, Role, Workflow
from synapse_workers.workflow.diagnostics import Diagnostic
from synapse_workers.workflow.guarantees import Guarantee
from synapse_workers.workflow.routing import resolve_targets
from synapse_workers.workflow.taint import ROLE_COMPLETED


def find_early_endings(context: ProofContext, guarantee_index: int) -> Iterator[Diagnostic]:
    """Yield an `early_ending` warning if a run can bypass the guarantee at `guarantee_index`.

    Only `after` and `require` at `complete` say how a run ends. A step that fails is not reported, because
    any step can, and a retry resumes its run.
    """
    workflow = context.workflow
    guarantee = workflow.guarantees[guarantee_index]
    if guarantee.at != COMPLETE or not (guarantee.after or guarantee.require):
        return
    endings = [
        (name, outcome)
        for name, visits in context.encoder.visits.items()
        for outcome in _list_unrouted_outcomes(workflow, name)
        if context.is_satisfiable(any_of(*(_encode_bypass(visit, outcome, guarantee) for visit in visits)))
        is not False
    ]
    if endings:
        causes = " or ".join(f'"{name}" ends with "{outcome}"' for name, outcome in endings)
        reason = f"a run ends without reaching {COMPLETE} if {causes}."
        name, outcome = endings[0]
        message = (
            f'the guarantee "{guarantee.title}" does not cover every run: {reason} '
            f'Add a route such as "{name} -> ... [when={outcome}]".'
        )
        yield Diagnostic(
            ("guarantees", guarantee_index), message, "early_ending", name, "warning", reason=reason
        )


def _list_unrouted_outcomes(workflow: Workflow, role_name: str) -> list[str]:
    """Return the exceptional outcomes that `role_name` can have without a fault, and that have no route.

    They include `failed` if such an outcome ends one of its child runs.
    """
    role = workflow.roles[role_name]
    has_child_ending = any(
        not resolve_targets(descendant, name, outcome)
        for file in role.child_files
        if not role.spec.get_model_condition(role)  # A model is told of its tool's failure, and continues.
        for descendant in workflow.get_child(file).workflow_tree.values()
        for name, descendant_role in descendant.roles.items()
        for outcome in _list_expected_outcomes(descendant_role)
    )
    outcomes = [*_list_expected_outcomes(role), *(["failed"] if has_child_ending else [])]
    return [outcome for outcome in outcomes if not resolve_targets(workflow, role_name, outcome)]


def _list_expected_outcomes(role: Role) -> list[str]:
    causes = {
        "denied": role.approval,
        "timeout": role.approval or role.aggregate or (role.wait and role.wait.signals),
        "unverified": role.solve and not role.for_each,
        "exhausted": role.max_visits,
    }
    return [outcome for outcome, cause in causes.items() if cause]


def _encode_bypass(visit: SymbolicVisit, outcome: str, guarantee: Guarantee) -> Term:
    """Return the condition that `visit` can end with `outcome` before `guarantee` is satisfied."""
    can_occur = visit.is_reached
    if outcome == "exhausted":
        can_occur = visit.exceptional_outcomes.get(outcome, FALSE)
    elif visit.approval and (outcome == "denied" or (outcome == "timeout" and not visit.role.wait)):
        can_occur = all_of(visit.approval.path_condition, visit.approval.is_refusable)
    labels = visit.message.taint.labels
    has_prerequisites = all_of(*(labels.get((ROLE_COMPLETED, name), FALSE) for name in guarantee.after))
    return all_of(can_occur, TRUE if guarantee.require else negate(has_prerequisites))
