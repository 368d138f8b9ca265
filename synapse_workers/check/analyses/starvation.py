"""Finds starved joins: windows that wait for a source role which the run's routing skips."""

from collections.abc import Iterator
from dataclasses import replace

from solvers.smt.terms import TRUE, all_of, any_of, negate
from synapse_workers.check.analyses.proof_context import (
    Counterexample,
    ProofContext,
    attach_counterexample,
    build_not_proved_warning,
)
from synapse_workers.check.replay.step import ReplayStep
from synapse_workers.workflow.diagnostics import Diagnostic
from synapse_workers.workflow.routing import resolve_targets
from synapse_workers.workflow.structure import find_reachable


def find_starvation(context: ProofContext, window_name: str) -> Iterator[Diagnostic]:
    """Yield at most one `starved_join` or `not_proved` finding for the window `window_name`.

    Ordinary runs are searched first, then runs with refusals, and then runs with failures.
    """
    is_starved = any_of(*(visit.is_starved for visit in context.encoder.visits[window_name]))
    if context.is_satisfiable(is_starved) is False:
        return
    no_failure = negate(context.encoder.environment.allow_failures)
    no_refusal = negate(context.encoder.environment.allow_refusals)
    hints_by_assumption = {all_of(no_failure, no_refusal): "Let alternatives meet in an ordinary role first."}
    # A timeout route handles a source that was denied or failed, but not one that ordinary routing skips.
    if not resolve_targets(context.workflow, window_name, "timeout"):
        hint = f'Route that outcome towards the window too, or add "{window_name} -> ... [when=timeout]".'
        hints_by_assumption |= {no_failure: hint, TRUE: hint}
    for assumption, hint in hints_by_assumption.items():
        if context.is_satisfiable(query := all_of(is_starved, assumption)) is False:
            continue
        if assumption != TRUE:
            context.blocking_roles.add(window_name)
        if counterexample := context.find_counterexample(
            query, lambda step: step.role == window_name and bool(step.missing_sources)
        ):
            # No input forces a step to fail, so starvation that needs a failure is only a warning.
            diagnostic = _build_diagnostic(context, counterexample, hint)
            yield replace(diagnostic, severity="warning") if assumption == TRUE else diagnostic
        else:
            claim = f'the window "{window_name}" always hears from every role'
            yield build_not_proved_warning(
                window_name, ("aggregate",), claim, context.explain_missing_counterexample(query)
            )
        return


def _build_diagnostic(context: ProofContext, counterexample: Counterexample, hint: str) -> Diagnostic:
    replay, window = counterexample
    diverting_step = _find_diverting_step(context, replay.steps, window)
    cause = (
        f'when "{diverting_step.role}" ends with "{diverting_step.outcome}"'
        if diverting_step
        else "in that round of the cycle"
    )
    message = (
        f'the window "{window.role}" waits for every role with a route to it, '
        f'but "{window.missing_sources[0]}" sends it nothing {cause}. '
        + (hint if diverting_step else "Bring that role into the cycle, or move the window out of it.")
    )
    diagnostic = Diagnostic(("roles", window.role, "aggregate"), message, "starved_join", window.role)
    return attach_counterexample(diagnostic, (replay, diverting_step or window))


def _find_diverting_step(
    context: ProofContext, steps: list[ReplayStep], window: ReplayStep
) -> ReplayStep | None:
    """Return the last step that could have routed the run towards the missing source role and did not."""
    sources = {**context.workflow.source_roles, window.role: []}
    upstream_roles = find_reachable(sources, window.missing_sources[:1]) - {window.role}
    for step in reversed(steps[: steps.index(window)]):
        if step.role in upstream_roles:
            useful_targets = {window.role} if step.role == window.missing_sources[0] else upstream_roles
            skipped_targets = set(context.graph[step.role]) - set(
                resolve_targets(context.workflow, step.role, step.outcome)
            )
            if skipped_targets & useful_targets:
                return step
    return None
