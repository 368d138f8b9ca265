"""Lint warnings about workflows that are valid but probably do not do what their author intends."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

from neuron_core.conditions.tree import format_field_path
from neuron_core.schema.pydantic_models import MODEL_KEYWORD
from neuron_core.schema.schema_view import SchemaView
from neuron_core.serialization.dates import get_allowed_kinds
from solvers.smt.terms import FALSE, all_of, any_of, negate
from synapse_workers.check.analyses.proof_context import (
    ProofContext,
    attach_counterexample,
    build_not_proved_warning,
    build_path,
)
from synapse_workers.check.encoding.roles import ROLE_ENCODERS
from synapse_workers.check.replay.step import ReplayStep
from synapse_workers.workflow.definition import COMPLETE, Role, Workflow
from synapse_workers.workflow.diagnostics import Diagnostic
from synapse_workers.workflow.guarantees import iter_declared_paths
from synapse_workers.workflow.routing import resolve_targets
from synapse_workers.workflow.structure import build_successor_graph, find_reachable


def find_unrouted_exhaustion(context: ProofContext) -> Iterator[Diagnostic]:
    """Yield a warning for each role in `context` that can exceed `max_visits` with no route for that."""
    for name, visits in context.encoder.visits.items():
        is_exhausted = any_of(*(visit.exceptional_outcomes.get("exhausted", FALSE) for visit in visits))
        query = all_of(is_exhausted, negate(context.encoder.environment.allow_failures))
        if resolve_targets(context.workflow, name, "exhausted") or context.is_satisfiable(query) is False:
            continue
        counterexample = context.find_counterexample(query, partial(_is_exhausted, name))
        message = (
            f'"{name}" {"can" if counterexample else "may"} use up its max_visits, and that fails the run. '
            f'Add a route such as "{name} -> {COMPLETE} [when=exhausted]".'
        )
        diagnostic = Diagnostic(("roles", name, "max_visits"), message, "unrouted_outcome", name, "warning")
        yield attach_counterexample(diagnostic, counterexample) if counterexample else diagnostic


def find_repeated_roles(context: ProofContext) -> Iterator[Diagnostic]:
    """Yield a `runs_twice` warning for each role in `context` where parallel branches first meet.

    A guarantee with an `at_most` above 1 marks the repetition as intended, for its role and those upstream.
    """
    workflow = context.workflow
    intentionally_repeated = [
        guarantee.role
        for guarantee in workflow.guarantees
        if (guarantee.at_most or 0) > 1 and not guarantee.tool
    ]
    skipped_roles = find_reachable(workflow.source_roles, intentionally_repeated)
    for name, arrival_conditions in context.encoder.concurrent_arrivals.items():
        if (
            name in skipped_roles
            or context.is_satisfiable(runs_twice := any_of(*arrival_conditions)) is False
        ):
            continue
        skipped_roles |= find_reachable(context.graph, [name])
        if not (
            counterexample := context.find_counterexample(runs_twice, partial(_has_concurrent_step, name))
        ):
            yield build_not_proved_warning(
                name, (), f'"{name}" runs only once', context.explain_missing_counterexample(runs_twice)
            )
            continue
        replay, step = counterexample
        steps = replay.get_causal_path(step, step.concurrent_step or step)
        hint = f'Join them in a window or, if it is meant, give "{name}" a guarantee with at_most.'
        yield Diagnostic(
            ("roles", name),
            f'two branches lead to "{name}", so it can run twice. {hint}',
            "runs_twice",
            name,
            "warning",
            example=replay.input,
            input=replay.input,
            path=build_path(steps),
        )


def find_waits_exceeding_window(workflow: Workflow, window_name: str) -> Iterator[Diagnostic]:
    """Yield a warning for each role of `workflow` that may still be waiting when `window_name` times out."""
    aggregate = workflow.roles[window_name].aggregate
    assert aggregate
    graph = {**build_successor_graph(workflow), window_name: []}
    upstream_roles = find_reachable(
        {**workflow.source_roles, window_name: []}, workflow.source_roles[window_name]
    )
    for name in sorted(upstream_roles & workflow.roles.keys() - {window_name}):
        role = workflow.roles[name]
        descendants = [
            descendant
            for file in role.child_files
            for descendant in workflow.get_child(file).workflow_tree.values()
        ]
        descendant_roles = [other for descendant in descendants for other in descendant.roles.values()]
        max_wait_seconds = _get_max_wait_seconds(role) + max(
            map(_get_max_wait_seconds, descendant_roles), default=0
        )
        # Without a `timeout` route, the ledger defers the timeout while a limit holds a step of this run.
        waits_for_limit = (
            (role.limit and resolve_targets(workflow, window_name, "timeout"))
            or any(other.limit for other in descendant_roles)
            or _has_model_limit(workflow, role)
            or any(_has_model_limit(child, other) for child in descendants for other in child.roles.values())
        )
        if max_wait_seconds < aggregate.timeout and not waits_for_limit:
            continue
        # The window's timeout starts with its first message, so some message must be able to arrive without
        # passing through this role.
        reachable_without_role = find_reachable({**graph, name: []}, workflow.entry_roles) - {name}
        sources, downstream_roles = set(workflow.source_roles[window_name]), find_reachable(graph, [name])
        if reachable_without_role & sources and (sources - downstream_roles or name in sources):
            duration, hint = f"{max_wait_seconds:g} s", "Give the window the longer timeout."
            if max_wait_seconds < aggregate.timeout:
                duration = "for a limit as long as a burst of runs lasts"
                hint = f'Put the limit on "{name}" itself, and give the window no route for timeout.'
            message = (
                f'"{name}" may wait {duration}, but the window "{window_name}" times out after '
                f"{aggregate.timeout:g} s. {hint}"
            )
            yield Diagnostic(("roles", window_name, "aggregate"), message, "outlasts_window", name, "warning")


def find_unenforced_formats(workflow: Workflow) -> Iterator[Diagnostic]:
    """Yield a warning for each `format` in the schemas of `workflow` that nothing validates."""
    schemas: dict[tuple[str, ...], dict[str, Any] | None] = {("input",): workflow.input}
    for name, role in workflow.roles.items():
        schemas |= {("roles", name, "input"): role.input, ("roles", name, "output"): role.output}
    for location, schema in schemas.items():
        for path in iter_declared_paths(schema_view := SchemaView.from_schema(schema)):
            views_on_path = list(accumulate(path, SchemaView.get_child, initial=schema_view))
            if any(MODEL_KEYWORD in subschema for view in views_on_path for subschema in view.subschemas):
                continue  # Pydantic enforces it.
            for subschema in views_on_path[-1].subschemas:
                is_enforced = "pattern" in subschema or get_allowed_kinds(subschema)
                if isinstance(subschema.get("format"), str) and not is_enforced:
                    message = (
                        f'the format "{subschema["format"]}" of "{format_field_path(path)}" is not enforced, '
                        "so any text passes. Give the field a pattern."
                    )
                    role_name = location[1] if location[1:] else None
                    yield Diagnostic((*location, *path), message, "unenforced_format", role_name, "warning")


def _has_model_limit(workflow: Workflow, role: Role) -> bool:
    """Return whether `workflow` limits the model of `role`, and the role has no `limit` to wait in first."""
    settings = workflow.models.get(role.model or "")
    return bool(settings and (settings.concurrency or settings.per_minute) and not role.limit)


def _get_max_wait_seconds(role: Role) -> float:
    return ROLE_ENCODERS[role.kind].get_max_wait_seconds(role) + (
        role.approval.timeout if role.approval else 0
    )


def _is_exhausted(role_name: str, step: ReplayStep) -> bool:
    return (step.role, step.outcome) == (role_name, "exhausted")


def _has_concurrent_step(role_name: str, step: ReplayStep) -> bool:
    return step.role == role_name and step.concurrent_step is not None
