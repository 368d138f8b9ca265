"""Renders a workflow as a Mermaid flowchart, with each role colored by its worker pool."""

from synapse_workers.workflow.definition import COMPLETE, START, Role, Workflow

_STYLES = {
    "rules": "fill:#dbeafe,stroke:#2563eb,color:#172554",
    "llm": "fill:#fef3c7,stroke:#d97706,color:#451a03",
    "solver": "fill:#dcfce7,stroke:#16a34a,color:#052e16",
}


def render_flowchart(workflow: Workflow) -> str:
    """Return the Mermaid source for `workflow`. Routes of exceptional outcomes are dashed."""
    # Mermaid has reserved words, such as `end`, so a role's name is used only as a label and never as an id.
    node_ids = {name: f"r{index}" for index, name in enumerate(workflow.roles)} | {
        START: START,
        COMPLETE: COMPLETE,
    }
    lines = [f"{START}([{START}])"]
    for name, role in workflow.roles.items():
        opening, closing = ("{{", "}}") if role.aggregate else ("[[", "]]") if role.for_each else ("[", "]")
        label = "<br/>".join(map(_escape_label, [name, *_describe_role(role)]))
        lines.append(f'{node_ids[name]}{opening}"{label}"{closing}:::{role.pool}')
    lines.append(f"{COMPLETE}([{COMPLETE}])")
    lines += [f"{START} --> {node_ids[name]}" for name in workflow.entry_roles]
    for route in dict.fromkeys(route for route in workflow.routes if route.source != START):
        arrow = "-.->" if route.when in workflow.roles[route.source].exceptional_outcomes else "-->"
        label = f'|"{_escape_label(route.label)}"|' if route.label else ""
        lines.append(f"{node_ids[route.source]} {arrow}{label} {node_ids[route.target]}")
    lines += [f"classDef {pool} {style}" for pool, style in _STYLES.items()]
    return "\n    ".join(["flowchart TD", *lines])


def _describe_role(role: Role) -> list[str]:
    notes = [
        role.for_each and f"for each of {role.for_each.list}",
        role.wait
        and f"waits for {(' or ' if role.wait.any else ' and ').join(role.wait.signals) or 'a time'}",
        role.workflow and f"runs {role.workflow}",
        role.approval and "needs approval",
        role.max_visits and f"visit limit {role.max_visits}",
    ]
    return [note for note in notes if note]


def _escape_label(text: str) -> str:
    return "".join(char if char.isalnum() or char in " _-." else f"#{ord(char)};" for char in text)
