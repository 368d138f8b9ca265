"""`synapse graph`: prints a workflow's roles and routes as a Mermaid flowchart."""

import click

lazy from synapse_workers.workflow.loader import raise_diagnostics, read_workflow
lazy from synapse_workers.workflow.mermaid import render_flowchart
lazy from synapse_workers.workflow.structure import find_unknown_roles


@click.command("graph")
@click.argument("source", metavar="WORKFLOW")
def command(source: str) -> None:
    """Print a workflow as a Mermaid flowchart, colored by pool.

    Rules are blue, models amber and solvers green. GitHub renders the output in a ```mermaid block.
    """
    # A diagram is most useful for an invalid workflow, so only routes to unknown roles are rejected.
    workflow = read_workflow(source)
    raise_diagnostics(workflow, find_unknown_roles(workflow))
    click.echo(render_flowchart(workflow))
