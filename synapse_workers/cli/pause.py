"""`synapse pause`: stops all workers from starting the steps of a workflow or of one role."""

import click

from synapse_workers.cli._output import print_text
lazy from synapse_workers.client.sync_client import Client


@click.command()
@click.argument("workflow")
@click.option("--role", help="Pause only this role.")
def command(workflow: str, role: str | None) -> None:
    """Pause a workflow's steps on all workers.

    WORKFLOW is a name or a file. Running steps finish. New runs are accepted, and wait.
    """
    with Client() as client:
        client.pause(workflow, role)
    role_option = f" --role {role}" if role else ""
    target = f"{role} of {workflow}" if role else workflow
    print_text(f"Paused {target}. To continue: synapse resume {workflow}{role_option}")
