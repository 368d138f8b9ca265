"""`synapse resume`: ends pauses that `synapse pause` created."""

import click

from neuron_core.errors import UsageError
from synapse_workers.cli._output import print_text
lazy from synapse_workers.client.sync_client import Client


@click.command()
@click.argument("workflow", required=False)
@click.option("--role", help="End only this role's pause.")
def command(workflow: str | None, role: str | None) -> None:
    """End the pauses of a workflow and of its roles.

    WORKFLOW is a name or a file. It is optional if only one workflow has a pause.
    """
    with Client() as client:
        workflow_names = (
            [workflow] if workflow else sorted({pause.workflow for pause in client.status().paused})
        )
        if len(workflow_names) > 1:
            raise UsageError(
                f"Several workflows are paused. Specify the one to resume: {', '.join(workflow_names)}."
            )
        ended_pauses = client.resume(workflow_names[0], role) if workflow_names else []
        remaining_pauses = client.status().paused
    print_text(
        f"Resumed {', '.join(pause.name for pause in ended_pauses)}."
        if ended_pauses
        else "There is no such pause."
    )
    if remaining_pauses:
        print_text(f"Still paused: {', '.join(pause.name for pause in remaining_pauses)}.")
