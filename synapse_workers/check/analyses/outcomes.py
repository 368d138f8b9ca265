"""Matches each role's possible outcomes against its outgoing routes. It needs no solver."""

from collections.abc import Collection, Iterator

from neuron_core.error_text import find_closest_match, format_suggestion_or_choices
from synapse_workers.workflow.definition import COMPLETE, Workflow
from synapse_workers.workflow.diagnostics import Diagnostic
from synapse_workers.workflow.routing import resolve_targets


def check_outcome_routes(workflow: Workflow) -> Iterator[Diagnostic]:
    """Yield `ambiguous_route`, `unrouted_outcome` and `unknown_outcome` findings for `workflow`."""
    for name, role in workflow.roles.items():
        if not (routes := workflow.outgoing_routes[name]):
            continue  # The structural checks report it as a dead end.
        declared_outcomes = {"done": ()} if role.for_each else role.spec.get_outcomes(role)
        yield from _find_ambiguous_routes(workflow, name, declared_outcomes)
        if declared_outcomes is None:
            continue  # A model may choose any outcome, so a proof obligation checks the routes.
        possible_outcomes = {*declared_outcomes, *role.exceptional_outcomes}
        unknown_outcomes = {
            route.when for route in routes if route.when and route.when not in possible_outcomes
        }
        for outcome, location in declared_outcomes.items():
            if not resolve_targets(workflow, name, outcome):
                hint = f'Add one, such as "{name} -> {COMPLETE} [when={outcome}]".'
                if outcome in role.exceptional_outcomes:
                    hint += " A route without [when] does not carry an outcome of that name."
                if closest_match := find_closest_match(outcome, unknown_outcomes):
                    hint = f"Is the route with [when={closest_match}] meant for it?"
                    unknown_outcomes.remove(closest_match)
                message = f'the outcome "{outcome}" of "{name}" has no route. {hint}'
                yield Diagnostic(("roles", name, *location), message, "unrouted_outcome", name)
        for route in routes:
            if route.when and route.when in unknown_outcomes:
                hint = format_suggestion_or_choices(route.when, declared_outcomes)
                message = f'route "{route}" is never taken: "{name}" has no such outcome. {hint}'
                yield Diagnostic(
                    ("routes", workflow.routes.index(route)), message, "unknown_outcome", name, "warning"
                )


def _find_ambiguous_routes(
    workflow: Workflow, role_name: str, declared_outcomes: Collection[str] | None
) -> Iterator[Diagnostic]:
    """Yield an error for each plain route that is also taken for an ordinary outcome with its own route.

    Args:
        workflow: The workflow to check.
        role_name: The source of the routes.
        declared_outcomes: The role's outcomes, or None if a model may choose any.
    """
    routes = workflow.outgoing_routes[role_name]
    routed_outcomes = dict.fromkeys(route.when for route in routes if route.when)
    ordinary_outcomes = [
        outcome
        for outcome in (routed_outcomes if declared_outcomes is None else declared_outcomes)
        if outcome not in workflow.roles[role_name].exceptional_outcomes
    ]
    if declared_outcomes is not None and len(ordinary_outcomes) == 1:
        return  # A plain route can only be meant for that outcome.
    for route in (route for route in routes if not route.label):
        # An outcome that is explicitly routed to the same target is meant to reach it.
        explicit_outcomes = {other.when for other in routes if other.target == route.target}
        overlapping_outcomes = [
            outcome for outcome in ordinary_outcomes if outcome in routed_outcomes.keys() - explicit_outcomes
        ]
        if not overlapping_outcomes:
            continue
        replacements = " and ".join(
            f'"{route} [when={outcome}]"' for outcome in ordinary_outcomes if outcome not in routed_outcomes
        )
        hint = f"Write {replacements}" if replacements else "Name its outcomes with [when=...]"
        message = (
            f'route "{route}" is also taken for the outcome "{overlapping_outcomes[0]}", which has its own '
            f'route. {hint}, or write "{route} [when=*]" to take it for every ordinary outcome.'
        )
        yield Diagnostic(("routes", workflow.routes.index(route)), message, "ambiguous_route", role_name)
