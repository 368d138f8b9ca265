"""`synapse users`: manages the accounts and tokens of the HTTP API and the console."""

import json

import click

from synapse_workers.cli._output import json_option, print_table, print_text
from synapse_workers.ledger.users import DEFAULT_PERMISSIONS, PERMISSIONS
lazy from synapse_workers.client.sync_client import Client


@click.group()
def command() -> None:
    """Manage the users of the HTTP API and the console."""


@command.command("add")
@click.argument("name")
@click.option(
    "--group",
    "groups",
    multiple=True,
    metavar="GROUP",
    help="A group that an approval's `assignee` can name.",
)
@click.option(
    "--can",
    multiple=True,
    default=[",".join(DEFAULT_PERMISSIONS)],
    metavar="LIST",
    help=f"The user's permissions, from {','.join(PERMISSIONS)}. Default: {','.join(DEFAULT_PERMISSIONS)}.",
)
def add_user(name: str, groups: tuple[str, ...], can: tuple[str, ...]) -> None:
    """Add a user, and print their token."""
    permissions = [
        permission for option_value in can for permission in option_value.lower().replace(",", " ").split()
    ]
    with Client() as client:
        client.require_durable_storage("a user")
        click.echo(client.users.add(name, groups, permissions))
    print_text(
        f"That is the token of {name}, who can {', '.join(permissions)}. It is not shown again.", err=True
    )


@command.command("list")
@json_option
def list_users(as_json: bool) -> None:
    """List the users, with their groups and permissions."""
    with Client() as client:
        users = client.users.list()
    if as_json:
        for user in users:
            click.echo(json.dumps(user.model_dump()))
    elif users:
        print_table(
            [
                ["NAME", "GROUPS", "CAN"],
                *([user.name, ", ".join(user.groups), ", ".join(user.can)] for user in users),
            ]
        )
    else:
        print_text("No users. Add one with: synapse users add NAME")


@command.command("remove")
@click.argument("name")
def remove_user(name: str) -> None:
    """Remove a user, and revoke their token immediately."""
    with Client() as client:
        client.users.remove(name)
    print_text(f"Removed {name}.")
