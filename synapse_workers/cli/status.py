"""`synapse status`: prints the state of the fleet, and warns about queues that no worker serves."""

import time

import click

from neuron_core.error_text import escape_unprintable
from synapse_workers.cli._memory_forecast import format_memory_forecast
from synapse_workers.cli._output import format_duration, json_option, print_table, print_text
lazy from synapse_workers.client.sync_client import Client
lazy from synapse_workers.ledger.fleet_status import Status


@click.command()
@json_option
def command(as_json: bool) -> None:
    """Show workers, queues, buffered signals, pauses, dead letters, ticks and memory use."""
    with Client() as client:
        status = client.status()
    if as_json:
        click.echo(status.model_dump_json())
    else:
        _print_tables(status)
        _print_totals(status)
    for queue in status.queues:
        if not queue.served:
            print_text(f"warning: no worker serves the queue {queue.name} (pool {queue.pool}).", err=as_json)


def _print_tables(status: Status) -> None:
    """Print the tables of workers, queues and buffered signals."""
    if worker_rows := [
        [escape_unprintable(worker.name), ", ".join(worker.pools), ", ".join(worker.workflows)]
        for worker in status.workers
    ]:
        print_table([["WORKER", "POOLS", "WORKFLOWS"], *worker_rows])
    else:
        print_text("No workers.")
    print_text()
    if queue_rows := [
        [queue.name, queue.pool, str(queue.depth), format_duration(queue.oldest_seconds)]
        for queue in status.queues
    ]:
        print_table([["QUEUE", "POOL", "DEPTH", "OLDEST STEP"], *queue_rows])
    else:
        print_text("No step is queued.")
    print_text()
    if signal_rows := [
        [
            signal.workflow,
            signal.name,
            escape_unprintable(signal.key),
            str(signal.count),
            format_duration(signal.oldest_seconds),
        ]
        for signal in status.signals
    ]:
        print_table([["WORKFLOW", "SIGNAL THAT NOBODY TOOK", "KEY", "KEPT", "OLDEST"], *signal_rows])
        unlisted_count = status.signal_keys - len(signal_rows)
        print_text(f"and {unlisted_count:,} more\n" if unlisted_count > 0 else "")


def _print_totals(status: Status) -> None:
    """Print the pauses, the counts of held steps and of runs, ticks, expired signals and memory use."""
    for pause in status.paused:
        paused_at = time.strftime("%b %d %H:%M:%S", time.localtime(pause.since))
        print_text(f"paused: {pause.name}, since {paused_at}")
    if status.held:
        held_counts = ", ".join(f"{name} {count:,}" for name, count in status.held.items())
        print_text(f"steps held back by a pause or a limit: {held_counts}")
    print_text("runs: " + ", ".join(f"{count} {name}" for name, count in status.runs.items()))
    hint = " (synapse runs list --status failed)" if status.dead_letters else ""
    print_text(f"dead letters: {status.dead_letters}{hint}")
    tick_ages = ", ".join(f"{name} {format_duration(age)} ago" for name, age in status.ticks.items())
    print_text(f"last tick: {tick_ages or 'none'}")
    for name, missed in status.missed_ticks.items():
        due_at = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(missed.last_due))
        reason = escape_unprintable(missed.reason)
        print_text(f"missed ticks: {name} {missed.count:,}, the last at {due_at}. {reason}")
    for name, expired in status.expired_signals.items():
        expired_at = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(expired.last_expired))
        print_text(
            f"expired signals: {name} {expired.count:,}, the last ({expired.last_name}) at {expired_at}"
        )
    if status.memory:
        print_text(f"memory: {format_memory_forecast(status.memory)}")
