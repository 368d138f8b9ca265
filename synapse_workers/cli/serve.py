"""`synapse serve`: runs the HTTP API and the console, and in embedded mode also a worker."""

import secrets

import click

from neuron_core.errors import UsageError
from synapse_workers.cli._options import no_check_option
from synapse_workers.cli._output import print_text
from synapse_workers.settings import Settings, reveal_secret
from synapse_workers.workflow.definition import Workflow
lazy from synapse_workers.client.sync_client import Client
lazy from synapse_workers.loading import load_workflow
lazy from synapse_workers.web.security_middleware import parse_host_name
lazy from synapse_workers.web.server import open_listener, run_server
lazy from synapse_workers.web.workflow_service import WorkflowService
lazy from synapse_workers.worker.startup_check import check_before_start

# Long enough to hide a brief Redis outage, and short enough that a caller gets 503 before its own timeout.
_RECONNECT_TIMEOUT_SECONDS = 1


@click.command()
@click.argument("workflows", nargs=-1, required=True)
@click.option(
    "--host",
    default="127.0.0.1",
    help="The address to listen on. Default: 127.0.0.1. A non-loopback one requires a configured token.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    help="The port to listen on. Default: 8000. 0 selects a free port.",
)
@click.option(
    "--allow-host",
    "aliases",
    metavar="NAME",
    multiple=True,
    help="An additional Host header to accept, such as the name of a proxy or a service. Repeatable.",
)
@no_check_option
def command(
    workflows: tuple[str, ...], host: str, port: int, aliases: tuple[str, ...], no_check: bool
) -> None:
    """Serve the HTTP API and the console for WORKFLOWS.

    Callers need a token. Without SYNAPSE_API_TOKEN or a user, one is generated and printed in a sign-in link.
    """
    loaded_workflows = _load_workflows(workflows)
    token = reveal_secret(Settings.load().api_token)
    if token and not (token.isascii() and token.isprintable()):
        raise UsageError("SYNAPSE_API_TOKEN is sent in an HTTP header, so it must be printable ASCII.")
    if malformed_aliases := [alias for alias in aliases if not parse_host_name(alias)]:
        raise UsageError(f"--allow-host takes a name such as api.example.com, not {malformed_aliases[0]!r}.")
    allowed_hosts = [name for name in map(parse_host_name, (host, *aliases)) if name]
    if not no_check:
        check_before_start(loaded_workflows)
    with Client(patience=_RECONNECT_TIMEOUT_SECONDS) as client:
        has_token = bool(token) or client.users.has_users()
        generated_token = None if has_token else secrets.token_hex(24)
        with open_listener(host, port, has_token=has_token) as listener:
            _ensure_workers(client, loaded_workflows, check=not no_check)
            run_server(
                WorkflowService(client, loaded_workflows),
                listener,
                token=token or generated_token,
                allowed_hosts=allowed_hosts,
                on_ready=lambda url: _print_addresses(url, generated_token),
            )


def _print_addresses(url: str, generated_token: str | None) -> None:
    message = f"The console is at {url} and the API's page at {url}/docs"
    if generated_token:
        # A browser sends a URL's fragment neither in the request nor in the Referer header.
        message += (
            "\nSign in with this link, which is valid until the server stops:"
            f"\n  {url}/#token={generated_token}"
            "\nAPI clients send its token in the header Authorization: Bearer TOKEN."
        )
    print_text(message, err=True)


def _load_workflows(sources: tuple[str, ...]) -> list[Workflow]:
    workflows_by_name: dict[str, Workflow] = {}
    for workflow in map(load_workflow, sources):
        if (existing := workflows_by_name.setdefault(workflow.name, workflow)).path != workflow.path:
            raise UsageError(
                f'{existing.path} and {workflow.path} are both named "{workflow.name}". Rename one.'
            )
    return list(workflows_by_name.values())


def _ensure_workers(client: Client, workflows: list[Workflow], *, check: bool) -> None:
    """Start a worker in embedded mode. Otherwise, warn about each of `workflows` that no worker serves."""
    if client.embedded:
        client.require_durable_storage("the runs that the API accepts")
        client.start_worker(*workflows, check=check)
        return
    served_names = {name for worker in client.status().workers for name in worker.workflows}
    for workflow in workflows:
        if workflow.name not in served_names:
            hint = f"Start one with: synapse worker {workflow.path}"
            print_text(f"note: no worker serves {workflow.name} yet, so its runs will wait. {hint}", err=True)
