"""Pure queries on a workflow's routes, which workers and the checker share."""

from synapse_workers.workflow.definition import COMPLETE, Route, Workflow
from synapse_workers.workflow.step_logic import Trail
from synapse_workers.workflow.structure import find_reachable


def resolve_targets(workflow: Workflow, role_name: str, outcome: str) -> list[str]:
    """Return the roles, or `complete`, that `outcome` of `role_name` is routed to. If none, the run fails."""
    return list(dict.fromkeys(route.target for route in _select_routes(workflow, role_name, outcome)))


def get_output_route_index(workflow: Workflow, role_name: str, outcome: str) -> int:
    """Return the index in `workflow.routes` of the first route that takes `outcome` to `complete`."""
    route = next(route for route in _select_routes(workflow, role_name, outcome) if route.target == COMPLETE)
    return next(index for index, other in enumerate(workflow.routes) if other is route)


def rank_output(workflow: Workflow, role_name: str, outcome: str, trail: Trail) -> tuple[int, int]:
    """Return the sort key of a payload that reaches `complete`. The lowest is the run's output.

    The first listed route wins. On one route, the `trail` with the most visits wins: the last iteration.
    """
    visit_count = sum(count for name, count in trail.items() if name in workflow.roles)
    return get_output_route_index(workflow, role_name, outcome), -visit_count


def find_exclusive_upstream_roles(workflow: Workflow, window_role: str) -> set[str]:
    """Return the roles that reach `complete` only through `window_role`, so are unneeded once it closes."""
    upstream_roles = _find_ancestors(workflow, window_role, excluded=window_role)
    bypassing_roles = _find_ancestors(workflow, COMPLETE, excluded=window_role)
    return upstream_roles - bypassing_roles


def find_window_peers(workflow: Workflow, role_name: str) -> set[str]:
    """Return the sources of every window downstream of `role_name` and, if there is one, the entry roles."""
    windows = (name for name, role in workflow.roles.items() if role.aggregate)
    downstream_windows = [
        name for name in windows if role_name in _find_ancestors(workflow, name, excluded=name)
    ]
    return {
        other
        for name in downstream_windows
        for other in (*workflow.source_roles[name], *workflow.entry_roles)
    }


def _select_routes(workflow: Workflow, role_name: str, outcome: str) -> list[Route]:
    is_ordinary = outcome not in workflow.roles[role_name].exceptional_outcomes
    routes = workflow.outgoing_routes[role_name]
    return [route for route in routes if route.when == outcome or (is_ordinary and not route.when)]


def _find_ancestors(workflow: Workflow, target: str, *, excluded: str) -> set[str]:
    """Return the roles with a path to `target` that does not pass through the role `excluded`."""
    predecessors = {**workflow.source_roles, excluded: []}
    return find_reachable(predecessors, workflow.source_roles.get(target, ())) - {excluded}
