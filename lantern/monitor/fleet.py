"""Multi-host monitoring: the agent process that serves one host's collectors, and snoozing of hosts."""

import contextlib
import shlex
import threading
import time
from collections.abc import Iterable

import click

from lantern import WORKFLOW, preferences
from lantern.config import LanternConfig
from neuron_core import SynapseError, UsageError
from synapse_workers import Client, RedisUnavailable, Settings, Workflow, load_workflow
lazy from synapse_workers import run_worker  # It imports Celery.

# The name of the tick field and of the preference that store the end of a global snooze.
GLOBAL_SNOOZE_KEY = "everyone_snoozed_until"
_REJOIN_INTERVAL_SECONDS = 60


def create_fleet_client() -> Client:
    """Return a client for the fleet's Redis.

    Raises:
        UsageError: If `SYNAPSE_REDIS_URL` is not set.
    """
    if Settings.load().redis_url is None:
        raise UsageError(
            "This command needs the fleet's Redis. Set SYNAPSE_REDIS_URL, as in redis://HOST:6379/0."
        )
    return Client()


def run_agent(config: LanternConfig, host_name: str) -> None:
    """Join the fleet as `host_name` with the settings in `config`, and run its collectors until stopped.

    The host stays joined afterwards, so that a shutdown is reported as a silent host.
    """
    workflow = load_workflow(WORKFLOW)
    # The desktop decides whether to mute.
    settings = {field: value for field, value in config.to_run_input().items() if field != "mute"}
    with create_fleet_client() as client:

        def rejoin_periodically() -> None:
            """Restore the host's registration in case Redis loses its data."""
            while True:
                time.sleep(_REJOIN_INTERVAL_SECONDS)
                with contextlib.suppress(RedisUnavailable):
                    client.join(workflow, host_name, settings)

        client.join(workflow, host_name, settings)
        threading.Thread(target=rejoin_periodically, daemon=True).start()
        click.echo(
            f"{host_name} has joined. To remove it permanently, run: lantern forget {shlex.quote(host_name)}",
            err=True,
        )
        run_worker(workflow, roles=workflow.entry_roles, host=host_name)


def snooze_hosts(
    client: Client,
    workflow: Workflow,
    worker_name: str,
    hosts: Iterable[str],
    seconds: float,
    *,
    is_global: bool,
) -> float:
    """Submit one snooze run for each host, and wait until all have completed.

    Args:
        client: The client that submits the runs.
        workflow: Lantern's workflow.
        worker_name: The local worker, whose collectors pass the request to each host's gate.
        hosts: The hosts to snooze.
        seconds: The duration, or 0 to end a snooze.
        is_global: Whether the snooze also applies to hosts that join later.

    Returns:
        The Unix time at which the snooze ends, or 0.

    Raises:
        SynapseError: If a run fails, or does not end within 60 s.
    """
    until = time.time() + seconds if seconds else 0.0
    # A desktop that sees this field shares it with the hosts that join later.
    global_fields = {GLOBAL_SNOOZE_KEY: until} if is_global else {}
    ticks = [
        {"host": worker_name, "snooze": {"host": host, "seconds": seconds}, **global_fields} for host in hosts
    ]
    for run_id in [client.submit(workflow, tick) for tick in ticks]:
        try:
            run = client.wait(run_id, timeout=60)
        except TimeoutError as error:
            raise SynapseError(f"No worker processed the snooze run {run_id}. {error}") from None
        if run.status != "completed":
            raise SynapseError(f"The snooze run {run_id} failed: {run.error}")
    if is_global:
        preferences.save_preference(GLOBAL_SNOOZE_KEY, until)
    return until
