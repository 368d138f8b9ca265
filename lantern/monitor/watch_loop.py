"""The main loops of `lantern` and `lantern --once`.

Both start a worker for this machine and print the results of its ticks. A tick is one run of Lantern's
workflow.
"""

import contextlib
import math
import os
import socket
import time
import uuid
from collections.abc import Iterator
from typing import Any

import click

from lantern import WORKFLOW, preferences
from lantern.config import LanternConfig
from lantern.formatting import format_duration
from lantern.monitor.desktop import Desktop
from lantern.monitor.fleet import GLOBAL_SNOOZE_KEY
from lantern.monitor.run_outputs import get_message, get_report
from lantern.monitor.terminal import Terminal
from lantern.monitor.watchdog import Watchdog
from lantern.monitor.worker_names import claim_worker_name
from lantern.speaker import COMMAND_PRINTS_ENV_VAR
from lantern.tick import TickInput
from neuron_core import UsageError
from synapse_workers import Client, Run, WrongState, load_workflow
lazy from lantern.avatar.server import AvatarServer
lazy from lantern.avatar.window import open_window

# An open page tries to reconnect every second.
_PAGE_RECONNECT_TIMEOUT_SECONDS = 3


def run_single_tick(config: LanternConfig, terminal: Terminal) -> bool:
    """Run one stateless tick with `config`, print it to `terminal`, and return whether it completed."""
    workflow = load_workflow(WORKFLOW)
    with claim_worker_name("once") as worker_name, Client(ephemeral=True) as client:
        tick_input = _prepare_session(client, config, worker_name) | {"once": True}
        # The packaged workflow is checked before each release, and an uncached check would delay the tick.
        client.start_worker(workflow, host=worker_name, check=False)
        run = _follow_run(client, client.submit(workflow, tick_input), terminal)
        if terminal.as_json:
            click.echo(run.to_json())
        terminal.print_run_warnings(run, client)
        return run.status == "completed"


def run_watch_loop(config: LanternConfig, terminal: Terminal, *, show_avatar: bool, port: int) -> None:
    """Schedule ticks and print their results until the process is interrupted.

    Args:
        config: The command's settings.
        terminal: The console output.
        show_avatar: Whether to serve and open the avatar.
        port: The avatar's port, or 0 for the previous port or any free one.
    """
    workflow = load_workflow(WORKFLOW)
    with contextlib.ExitStack() as stack:
        worker_name = stack.enter_context(claim_worker_name("watch"))
        # `client` waits indefinitely for Redis. `fail_fast_client` does not, so it can report an outage.
        client, fail_fast_client = (
            stack.enter_context(Client(patience=seconds, ephemeral=True)) for seconds in (math.inf, 0)
        )
        stack.callback(terminal.clear_status_line)
        tick_input = _prepare_session(client, config, worker_name)
        desktop = Desktop(fail_fast_client, workflow, config, worker_name, terminal)
        if show_avatar:
            stack.enter_context(_serve_avatar(desktop, worker_name, port))
        desktop.subscribe_to_alerts()
        runs = client.watch(workflow)
        client.start_worker(workflow, host=worker_name, beat=True, every=config.every, input=tick_input)
        watchdog = stack.enter_context(
            Watchdog(fail_fast_client, workflow, worker_name, config.every, desktop.handle_watchdog_poll)
        )
        hold_notice = (
            f" Trouble is reported once it lasts {format_duration(config.hold)}." if config.hold >= 1 else ""
        )
        terminal.print_to_stderr(
            f"Watching every {format_duration(config.every)}.{hold_notice} Ctrl-C stops."
        )
        is_first_report = True
        for run in runs:
            if run.status == "completed" and run.input.get("snooze") and GLOBAL_SNOOZE_KEY in run.input:
                desktop.handle_global_snooze(TickInput.model_validate(run.input).everyone_snoozed_until or 0)
            if run.input.get("desktop") != worker_name:
                continue
            message = get_message(run)
            # Skip the ticks of an earlier command with this worker name, unless they have a message.
            if not message and run.input.get("session", tick_input["session"]) != tick_input["session"]:
                continue
            if terminal.as_json:
                click.echo(run.to_json())
            report = get_report(run)
            if report and not report.remote and is_first_report:
                terminal.print_readings(report)
                is_first_report = False
            if message and not message.get("overtaken"):
                terminal.print_timestamped_message(message)
            terminal.print_run_warnings(run, client)
            if report and not report.remote:
                terminal.update_status_line(report)
                watchdog.record_report(report)
            if report:
                desktop.handle_report(run.run_id, report)


def _prepare_session(client: Client, config: LanternConfig, worker_name: str) -> dict[str, Any]:
    """Set the worker's environment, cancel its stale runs, and return the input for its ticks."""
    config.export_to_environment()
    os.environ[COMMAND_PRINTS_ENV_VAR] = "1"
    # Cancel the unfinished collections and `once` runs of the previous command with this worker name. Other
    # runs may still have a message to deliver.
    for run in client.runs("running", "lantern", limit=200):
        is_collecting = any(step.role.endswith("_collector") and not step.outcome for step in run.steps)
        if run.input.get("host") == worker_name and (is_collecting or run.input.get("once")):
            with contextlib.suppress(WrongState):
                client.cancel(run.run_id)
    routing_fields = {
        "host": worker_name,
        "desktop": worker_name,
        "machine": socket.gethostname(),
        "session": uuid.uuid4().hex[:8],
    }
    return config.to_run_input() | routing_fields


def _follow_run(client: Client, run_id: str, terminal: Terminal) -> Run:
    """Poll the run `run_id` until it ends, printing the readings and the message as soon as each exists."""
    has_printed_readings = has_printed_message = False
    while True:
        run = client.get(run_id)
        if not has_printed_readings and (report := get_report(run)):
            has_printed_readings = True
            terminal.print_readings(report)
            terminal.print_line("All is well." if report.verdict == "healthy" else "")
        if not has_printed_message and (message := get_message(run)):
            has_printed_message = True
            terminal.print_message(message)
        if run.ended is not None:
            return run
        time.sleep(0.05)


@contextlib.contextmanager
def _serve_avatar(desktop: Desktop, worker_name: str, port: int) -> Iterator[None]:
    """Serve the avatar on `port`, or else on its previous port if free, so that an open page reconnects."""
    preference_name = f"port.{worker_name}"
    last_port = preferences.load_preference(preference_name, 0)
    try:
        server = AvatarServer(desktop.avatar, desktop.snooze_all_hosts, port or last_port)
    except UsageError:
        if port:
            raise
        server = AvatarServer(desktop.avatar, desktop.snooze_all_hosts)
    if preferences.load_preference("muted", False):
        desktop.avatar.update_view(muted=True)
    with server:
        server.client.export_to_environment()
        preferences.save_preference(preference_name, server.client.port)
        click.echo(f"The avatar is at {server.url}", err=True)
        timeout_seconds = _PAGE_RECONNECT_TIMEOUT_SECONDS if server.client.port == last_port else 0
        open_window(server.url, is_already_open=lambda: desktop.avatar.wait_for_page(timeout_seconds))
        yield
