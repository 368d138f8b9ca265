"""`synapse discard`: deletes buffered signals."""

import json

import click

from synapse_workers.cli._output import json_option, print_text
lazy from synapse_workers.client.sync_client import Client


@click.command()
@click.argument("workflow")
@click.argument("name")
@click.argument("key", required=False)
@click.option("--all-keys", is_flag=True, help="Delete the signals NAME with any key.")
@json_option
def command(workflow: str, name: str, key: str | None, all_keys: bool, as_json: bool) -> None:
    """Delete the buffered signals NAME with KEY.

    WORKFLOW is a name or a file. `synapse status` lists the buffered signals.
    """
    if all_keys == (key is not None):
        raise click.UsageError("Pass either KEY or --all-keys.")
    with Client() as client:
        discarded_count = client.discard_signals(workflow, name, key)
    if as_json:
        click.echo(json.dumps({"discarded": discarded_count}))
    else:
        print_text(f"Buffered signals discarded: {discarded_count:,}")
