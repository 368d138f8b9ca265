"""`synapse memory`: shows or deletes a conversation that a role with `memory` has stored."""

import click

from neuron_core.planners.conversation import to_message_text
from neuron_core.serialization.decimals import dump_json
from synapse_workers.cli._output import json_option, print_text
lazy from synapse_workers.client.sync_client import Client


@click.group()
def command() -> None:
    """Show or delete the conversation that a role stores for a key."""


@command.command("show")
@click.argument("workflow")
@click.argument("role")
@click.argument("key")
@json_option
def show_conversation(workflow: str, role: str, key: str, as_json: bool) -> None:
    """Print a conversation, oldest turn first. WORKFLOW is a name or a file."""
    with Client() as client:
        exchanges = client.memory(workflow, role, key)
    for exchange in exchanges:
        if as_json:
            click.echo(dump_json(exchange.model_dump()))
            continue
        print_text(f"{exchange.number:<3} input   {to_message_text(exchange.input)}")
        for call in (call for calls in exchange.calls for call in calls):
            result = call.error or to_message_text(call.output)
            print_text(f"    call    {call.tool} {to_message_text(call.arguments)} -> {result}")
        print_text(f"    answer  {'(none)' if exchange.answer is None else to_message_text(exchange.answer)}")
    if not exchanges:
        print_text(f"{role} remembers nothing for {key}.", err=True)


@command.command("forget")
@click.argument("workflow")
@click.argument("role")
@click.argument("key")
def forget_conversation(workflow: str, role: str, key: str) -> None:
    """Delete a conversation. Its runs remain stored until they expire."""
    with Client() as client:
        turn_count = client.forget(workflow, role, key)
    print_text(f"Forgot {turn_count} turn{'' if turn_count == 1 else 's'} of {key}.")
