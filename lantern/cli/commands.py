"""The `lantern` command and its subcommands, defined with click. Their docstrings are the help text."""

import json
import socket
from typing import Any

import click
from pydantic import ValidationError

from lantern import WORKFLOW
from lantern.cli.options import add_watch_options, load_config_from_flags
from lantern.formatting import format_timestamp
from lantern.monitor import fleet, watch_loop
from lantern.monitor.terminal import Terminal
from lantern.monitor.worker_names import claim_worker_name, list_worker_names
from lantern.notifications import history
from lantern.tick import SnoozeRequest
from neuron_core import UsageError, to_single_line
from synapse_workers import Client, load_workflow

_RECONNECT_TIMEOUT_SECONDS = 3


@click.group(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--once", is_flag=True, help="Run one tick, with no hold and no stored state.")
@click.option("--every", metavar="TIME", help="The time between ticks.  [default: 15s]")
@add_watch_options
@click.option("--mute", is_flag=True, help="Make no sound. Messages are still printed, shown and posted.")
@click.option("--voice", metavar="COMMAND", help="Turns standard input or {text} into the WAV file {wav}.")
@click.option("--webhook", metavar="URL", help="Post each message there as JSON.")
@click.option("--avatar", is_flag=True, help="Open the desktop window.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    help="The avatar's port on loopback.  [default: the last one]",
)
@click.option("--json", "as_json", is_flag=True, help="Print each tick's run as one line of JSON.")
@click.version_option(package_name="neuron-synapse")
def lantern(once: bool, avatar: bool, port: int, as_json: bool, **flags: Any) -> int:
    """Watch this machine's health, and say so when something is wrong.

    With SYNAPSE_REDIS_URL set, it also ticks every `lantern agent` there and receives their alerts.
    """
    if subcommand := click.get_current_context().invoked_subcommand:
        if once or avatar or port or as_json or any(flags.values()):
            raise UsageError(f'Options go after "{subcommand}". See: lantern {subcommand} --help')
        return 0
    if once and avatar:
        raise UsageError("--avatar runs continuously, so it cannot be used with --once.")
    if port and not avatar:
        raise UsageError("--port is the avatar's port. Add --avatar, or use --check-port to watch a port.")
    config, terminal = load_config_from_flags(**flags), Terminal(as_json)
    if once:
        return 0 if watch_loop.run_single_tick(config, terminal) else 1
    watch_loop.run_watch_loop(config, terminal, show_avatar=avatar, port=port)
    return 0


@lantern.command("agent")
@click.option("--name", "--host", help="This host's name in the fleet.  [default: the machine's]")
@add_watch_options
def run_agent(name: str | None, **flags: Any) -> None:
    """Join the fleet's Redis and take this host's readings."""
    fleet.run_agent(load_config_from_flags(**flags), name or socket.gethostname())


@lantern.command("snooze")
@click.argument("length", default="1h")
@click.option("--host", "hosts", multiple=True, help="Only this agent.  [default: all, and this machine]")
def snooze_alerts(length: str, hosts: tuple[str, ...]) -> None:
    """Suppress messages for LENGTH (1h). "off" ends the snooze."""
    try:
        seconds = SnoozeRequest.model_validate(
            {"host": "", "seconds": 0 if length == "off" else length}
        ).seconds
    except ValidationError:
        raise UsageError(
            f'LENGTH "{to_single_line(length)}" is not a duration. Write 30m, 2h or off.'
        ) from None
    workflow = load_workflow(WORKFLOW)
    with Client(patience=_RECONNECT_TIMEOUT_SECONDS) as client:
        # A running monitor keeps even an in-memory ledger, and so the snooze, for as long as it runs.
        if not client.status().workers:
            client.require_durable_storage("a snooze")
    with (
        claim_worker_name("snooze") as worker_name,
        Client(patience=_RECONNECT_TIMEOUT_SECONDS, ephemeral=True) as client,
    ):
        joined_hosts = client.hosts(workflow)
        _require_joined(hosts, joined_hosts)
        roles = [*workflow.entry_roles, "signal_aggregator", "signal_policy_gate"]
        client.start_worker(workflow, roles=roles, host=worker_name)
        target_hosts = hosts or [*list_worker_names("watch"), *joined_hosts]
        until = fleet.snooze_hosts(client, workflow, worker_name, target_hosts, seconds, is_global=not hosts)
    click.echo(f"Snoozed until {format_timestamp(until)}." if until else "Awake.")


@lantern.command("history")
@click.option(
    "--limit", "-n", type=click.IntRange(1), default=30, show_default=True, help="The number of messages."
)
@click.option("--json", "as_json", is_flag=True, help="Print each message as one line of JSON.")
def show_history(limit: int, as_json: bool) -> None:
    """List recent messages, including those that a snooze suppressed."""
    entries, terminal = history.read_recent_entries(min(limit, history.MAX_ENTRIES)), Terminal(as_json)
    for entry in entries:
        if as_json:
            click.echo(json.dumps(entry.model_dump()))
        else:
            terminal.print_history_entry(entry)
    if not entries:
        terminal.print_to_stderr("This machine's history has no messages yet.")


@lantern.command("hosts")
@click.option("--json", "as_json", is_flag=True, help="Print each host and its settings as JSON.")
def list_hosts(as_json: bool) -> None:
    """List the hosts that have joined."""
    with fleet.create_fleet_client() as client:
        for name, settings in sorted(client.hosts(WORKFLOW).items()):
            click.echo(json.dumps({"host": name, "input": settings}) if as_json else to_single_line(name))


@lantern.command("forget")
@click.argument("names", nargs=-1, required=True, metavar="HOST...")
def forget_hosts(names: tuple[str, ...]) -> None:
    """Stop expecting readings from a host whose agent has stopped."""
    with fleet.create_fleet_client() as client:
        _require_joined(names, client.hosts(WORKFLOW))
        for name in names:
            client.leave(WORKFLOW, name)


def _require_joined(names: tuple[str, ...], joined_hosts: dict[str, Any]) -> None:
    for name in names:
        if name not in joined_hosts:
            raise UsageError(f'No host called "{to_single_line(name)}" has joined. See: lantern hosts')
