"""Graph analysis of a workflow's routes: unknown roles, unreachable roles, dead ends and unbounded cycles.

These checks need no solver, so `load_workflow` makes them too.
"""

from collections.abc import Iterable, Iterator, Mapping

from neuron_core.error_text import find_closest_match, format_suggestion_or_choices
from neuron_core.tools.naming import get_short_name
from synapse_workers.workflow.definition import COMPLETE, START, Workflow
from synapse_workers.workflow.diagnostics import Diagnostic

type Graph = Mapping[str, Iterable[str]]


def find_unknown_roles(workflow: Workflow) -> Iterator[Diagnostic]:
    """Yield a diagnostic for each route or guarantee of `workflow` that names an undefined role or tool."""
    for index, route in enumerate(workflow.routes):
        for name, endpoint in ((route.source, START), (route.target, COMPLETE)):
            if name != endpoint and name not in workflow.roles:
                hint = format_suggestion_or_choices(name, [*workflow.roles, endpoint])
                if name in (START, COMPLETE):
                    hint = f'"{name}" can only {"begin" if name == START else "end"} a route.'
                message = f'route "{route}" names no role "{name}". {hint}'
                yield Diagnostic(("routes", index), message, "unknown_role", name)
    for index, guarantee in enumerate(workflow.guarantees):
        targets = [("at", guarantee.at)] if guarantee.at not in (None, COMPLETE) else []
        targets += [("require", predicate.role) for predicate in guarantee.approval_predicates.values()]
        for key, target in targets + [("after", name) for name in guarantee.after]:
            if description := _describe_unknown_target(workflow, str(target), may_be_tool=key != "after"):
                message = f"the guarantee names {description}"
                yield Diagnostic(("guarantees", index, key), message, "unknown_role", target)


def _describe_unknown_target(workflow: Workflow, target: str, *, may_be_tool: bool) -> str | None:
    name, _, tool = target.partition(".") if may_be_tool else (target, "", "")
    if not (role := workflow.roles.get(name)):
        return f'no role "{name}". {format_suggestion_or_choices(name, workflow.roles)}'
    known_tools = {get_short_name(reference) for reference in (*role.all_tools, role.call) if reference}
    # An LLM role's tools may have names that only their server or their code declares. A worker checks those.
    may_have_other_tools = role.kind == "llm" and any(":" in reference for reference in role.all_tools)
    if (
        target == name
        or tool in known_tools
        or (tool and may_have_other_tools and not find_closest_match(tool, known_tools, cutoff=0.8))
    ):
        return None
    return f'no tool "{tool}" of "{name}". {format_suggestion_or_choices(tool, known_tools)}'


def find_structural_errors(workflow: Workflow) -> Iterator[Diagnostic]:
    """Yield a diagnostic for each unreachable role, dead end and unbounded cycle in `workflow`.

    `find_unknown_roles` must have found nothing in it.
    """
    graph = build_successor_graph(workflow)
    reached = find_reachable(graph, workflow.entry_roles)
    for name in workflow.roles:
        if name not in reached:
            hint = f'Route to it, or make it an entry with "{START} -> {name}".'
            yield Diagnostic(("roles", name), f'no input gets to "{name}". {hint}', "unreachable_role", name)
        if not workflow.outgoing_routes[name]:
            message = f'no route leads on from "{name}". Add one, such as "{name} -> {COMPLETE}".'
            yield Diagnostic(("roles", name), message, "dead_end", name)
    for cycle in find_cycles(graph):
        if all(route.target in cycle for name in cycle for route in workflow.outgoing_routes[name]):
            message = f"no route leads out of the cycle through {_format_names(cycle)}. Add one."
            yield Diagnostic(("roles", cycle[0]), message, "dead_end", cycle[0])
    # A role with `max_visits` bounds every cycle through it, except one that continues from `exhausted`.
    unbounded_graph = {
        name: [
            route.target
            for route in workflow.outgoing_routes[name]
            if route.target != COMPLETE and (role.max_visits is None or route.when == "exhausted")
        ]
        for name, role in workflow.roles.items()
    }
    for cycle in find_cycles(unbounded_graph):
        index = max(
            route_index
            for route_index, route in enumerate(workflow.routes)
            if route.source in cycle and route.target in cycle
        )
        message = (
            f"the cycle through {_format_names(cycle)} has no visit limit. Give one of its roles "
            "max_visits = 3, and route that role's [when=exhausted] out of the cycle."
        )
        yield Diagnostic(("routes", index), message, "unbounded_cycle", cycle[0])
    yield from _find_unbounded_recursion(workflow)


def _find_unbounded_recursion(workflow: Workflow) -> Iterator[Diagnostic]:
    """Find recursion through child workflows that no `max_visits`, which counts ancestor runs, bounds."""
    children_by_role = {
        (member.name, name): [
            member.child_names[file] for file in role.child_files if file in member.child_names
        ]
        for member in (workflow, *workflow.children.values())
        for name, role in member.roles.items()
        if role.max_visits is None
    }
    graph: dict[str, list[str]] = {}
    for (caller, _), children in children_by_role.items():
        graph.setdefault(caller, []).extend(children)
    for (caller, name), children in children_by_role.items():
        if caller == workflow.name and caller in find_reachable(graph, children):
            message = (
                f'"{name}" can start {caller} recursively without a limit. Give it max_visits = 3, '
                "which limits the depth, and route its [when=exhausted]."
            )
            yield Diagnostic(("roles", name), message, "unbounded_cycle", name)


def build_successor_graph(workflow: Workflow) -> dict[str, list[str]]:
    """Map each role of `workflow` to the roles that its routes lead to, omitting `complete`."""
    return {
        name: list(
            dict.fromkeys(
                route.target for route in workflow.outgoing_routes[name] if route.target != COMPLETE
            )
        )
        for name in workflow.roles
    }


def find_reachable(graph: Graph, starts: Iterable[str]) -> set[str]:
    """Return `starts` and every node of `graph` that is reachable from them."""
    reached, pending = set(starts), list(starts)
    while pending:
        new_nodes = set(graph.get(pending.pop(), ())) - reached
        reached |= new_nodes
        pending += new_nodes
    return reached


def find_strong_components(graph: Graph, starts: Iterable[str] = ()) -> list[list[str]]:
    """Return the strongly connected components of `graph` in topological order, by Kosaraju's algorithm.

    The depth-first search begins at `starts`. Nodes are in reverse postorder, so that only the edges which
    close a cycle point backwards.
    """
    postorder: list[str] = []
    seen: set[str] = set()
    stack: list[tuple[str | None, Iterator[str]]] = [(None, iter([*starts, *graph]))]
    while stack:
        name, successors = stack[-1]
        if (unvisited := next((other for other in successors if other not in seen), None)) is not None:
            seen.add(unvisited)
            stack.append((unvisited, iter(graph[unvisited])))
        else:
            stack.pop()
            postorder += [] if name is None else [name]
    rank = {name: index for index, name in enumerate(reversed(postorder))}
    predecessors: dict[str, list[str]] = {name: [] for name in graph}
    for name, targets in graph.items():
        for target in targets:
            predecessors[target].append(name)
    components = []
    for name in rank:
        if name in predecessors:
            component = sorted(
                find_reachable(predecessors, [name]) & predecessors.keys(), key=rank.__getitem__
            )
            components.append(component)
            for member in component:
                del predecessors[member]
    return components


def find_cycles(graph: Graph) -> list[list[str]]:
    """Return the strongly connected components of `graph` that contain a cycle, including self-loops."""
    return [
        component
        for component in find_strong_components(graph)
        if len(component) > 1 or component[0] in graph[component[0]]
    ]


def _format_names(names: list[str]) -> str:
    return ", ".join(f'"{name}"' for name in names[:8]) + (", ..." if len(names) > 8 else "")
