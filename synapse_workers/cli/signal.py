"""`synapse signal`: delivers an external event to the step that waits for it."""

import json

import click

from synapse_workers.cli._options import parse_json_option
from synapse_workers.cli._output import json_option, print_text
lazy from synapse_workers.client.sync_client import Client


@click.command()
@click.argument("workflow")
@click.argument("name")
@click.argument("key")
@click.option("--data", metavar="JSON", default="{}", help="The signal's data. Default: {}.")
@click.option("--idempotency-key", metavar="TEXT", help="Signals with the same key are delivered once.")
@json_option
def command(
    workflow: str, name: str, key: str, data: str, idempotency_key: str | None, as_json: bool
) -> None:
    """Send the signal NAME to the run that waits for it with KEY.

    WORKFLOW is a name or a file. If no step waits for the signal yet, it is buffered.
    """
    signal_data = parse_json_option(data, "--data")
    with Client() as client:
        run_id = client.signal(workflow, name, key, signal_data, idempotency_key)
    if as_json:
        click.echo(json.dumps({"run_id": run_id}))
    else:
        print_text(f"Run {run_id} took it." if run_id else "No step waits for it yet, so it is kept.")
