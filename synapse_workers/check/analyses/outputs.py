"""Finds runs in which several branches reach `complete`, although only one payload can be the output."""

from collections import defaultdict
from collections.abc import Iterator

from solvers.smt.terms import FALSE, Term, all_of, any_of
from synapse_workers.check.analyses.proof_context import ProofContext, build_path
from synapse_workers.workflow.definition import COMPLETE
from synapse_workers.workflow.diagnostics import Diagnostic
from synapse_workers.workflow.routing import get_output_route_index


def find_multiple_outputs(context: ProofContext) -> Iterator[Diagnostic]:
    """Yield a `multiple_outputs` warning if two roles in `context` can reach `complete` in one run.

    A guarantee at `complete` with an `at_most` above 1 marks that as intended. One role that reaches
    `complete` on two branches is reported as `runs_twice`.
    """
    workflow = context.workflow
    if any(guarantee.at == COMPLETE and (guarantee.at_most or 0) > 1 for guarantee in workflow.guarantees):
        return
    conditions_by_role: dict[str, list[Term]] = defaultdict(list)
    for name, _, message in context.encoder.iter_final_messages():
        conditions_by_role[name].append(message.is_sent)
    has_one = has_two = FALSE
    for conditions in conditions_by_role.values():
        has_two = any_of(has_two, all_of(has_one, any_of(*conditions)))
        has_one = context.encoder.formula.intern_term(any_of(has_one, *conditions))
    counterexample = context.find_counterexample(has_two, lambda step: step.other_final_step is not None)
    if not counterexample:
        return
    replay, last_step = counterexample
    assert last_step.other_final_step
    selected, discarded = sorted(
        (last_step.other_final_step, last_step),
        key=lambda step: get_output_route_index(workflow, step.role, step.outcome),
    )
    yield Diagnostic(
        ("routes", get_output_route_index(workflow, discarded.role, discarded.outcome)),
        f'"{selected.role}" and "{discarded.role}" can both reach {COMPLETE} in one run. The route of '
        f'"{selected.role}" is listed first, so the output omits the payload of "{discarded.role}". '
        "Join them in a window.",
        "multiple_outputs",
        discarded.role,
        "warning",
        example=replay.input,
        input=replay.input,
        path=build_path(replay.get_causal_path(selected, discarded)),
    )
