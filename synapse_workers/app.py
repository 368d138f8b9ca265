"""The app for Celery's own commands: `SYNAPSE_WORKFLOWS=triage.toml celery -A synapse_workers.app worker`.

Importing this module builds `app` from `SYNAPSE_REDIS_URL`, `SYNAPSE_WORKFLOWS` and `SYNAPSE_POOLS`. If they
are invalid, it prints the error and exits with status 2.
"""

import os
import sys
from typing import Any, NoReturn

lazy from flower.app import Flower

from neuron_core.errors import UsageError
from synapse_workers.settings import Settings, reveal_secret
from synapse_workers.worker.celery_adapter import patch_flower_broker_url
from synapse_workers.worker.celery_app import SynapseApp
from synapse_workers.worker.flower_access import restrict_flower_access
from synapse_workers.worker.options import WorkerOptions


def _create_app_from_environment() -> SynapseApp:
    settings = Settings.load()
    if not (redis_url := reveal_secret(settings.redis_url)):
        raise UsageError("Celery's own commands cannot use the embedded Redis. Set SYNAPSE_REDIS_URL.")
    workflows = tuple(filter(None, map(str.strip, os.environ.get("SYNAPSE_WORKFLOWS", "").split(","))))
    pools = os.environ.get("SYNAPSE_POOLS", "").replace(",", " ").split()
    # Commands such as `inspect` and `flower` need no workflows.
    options = (
        WorkerOptions.for_workflows(workflows, pools=pools) if workflows else WorkerOptions(workflows=())
    )
    if "flower.app" in sys.modules:
        patch_flower_broker_url()
        _patch_flower_startup(reveal_secret(settings.flower_password))
    return SynapseApp(options, settings, redis_url)


def _patch_flower_startup(password: str | None) -> None:
    """Restrict access just before Flower listens. It parses its options only after it imports this module."""
    start_http_server = Flower.start_http_server

    def start_restricted_server(flower: Flower) -> Any:
        try:
            restrict_flower_access(flower.options, password)
        except UsageError as error:
            _exit_with_error(error)
        return start_http_server(flower)

    Flower.start_http_server = start_restricted_server


def _exit_with_error(error: UsageError) -> NoReturn:
    print(f"error: {error}", file=sys.stderr)
    sys.exit(2)


try:
    app = _create_app_from_environment()
except UsageError as error:
    _exit_with_error(error)
