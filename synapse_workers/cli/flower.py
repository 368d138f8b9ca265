"""`synapse flower`: runs Flower, Celery's monitoring web application, against the configured Redis."""

import os

import click
lazy from flower.app import Flower
lazy from flower.options import options
lazy from flower.urls import settings

from neuron_core.errors import UsageError
from synapse_workers.settings import Settings, reveal_secret
lazy from synapse_workers.ledger.store import LedgerStore
lazy from synapse_workers.worker.celery_adapter import patch_flower_broker_url
lazy from synapse_workers.worker.flower_access import restrict_flower_access
lazy from synapse_workers.worker.main import open_app
lazy from synapse_workers.worker.options import WorkerOptions


@click.command()
@click.option(
    "--host", "--address", "host", default="127.0.0.1", show_default=True, help="The address to listen on."
)
@click.option(
    "--port", type=click.IntRange(1, 65535), default=5555, show_default=True, help="The port to listen on."
)
def command(host: str, port: int) -> None:
    """Run Flower, the Celery monitor.

    A non-loopback --host requires SYNAPSE_FLOWER_PASSWORD, which is the password of the user "synapse".
    """
    password = reveal_secret(Settings.load().flower_password)
    options.address, options.port = host or "0.0.0.0", port
    restrict_flower_access(options, password)
    if not password:
        os.environ.setdefault("FLOWER_UNAUTHENTICATED_API", "true")
    with open_app(WorkerOptions(workflows=())) as app:
        # Connect once, so that an unreachable Redis is reported before Flower starts.
        LedgerStore(app.redis_url, outage_timeout_seconds=0)
        patch_flower_broker_url()
        flower = Flower(capp=app, options=options, **settings)
        try:
            flower.start_http_server()
        except OSError as error:
            raise UsageError(
                f"Flower cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host."
            ) from None
        click.echo(f"Flower is at http://{host}:{port}", err=True)
        try:
            flower.start()
        finally:
            flower.stop()
