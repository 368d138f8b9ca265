"""The entry points that run a worker, a supervisor of several workers, or beat in this process."""

import contextlib
import os
import socket
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from celery import signals
from celery.beat import Service
from celery.exceptions import SecurityWarning

from neuron_core.errors import UsageError
from synapse_workers.embedded.server import open_embedded_redis
from synapse_workers.payloads import Payload
from synapse_workers.settings import Settings, reveal_secret
from synapse_workers.worker import logs
from synapse_workers.worker.beat import get_schedules
from synapse_workers.worker.celery_app import SynapseApp
from synapse_workers.worker.node import validate_workflow_code
from synapse_workers.worker.options import WorkerOptions
from synapse_workers.worker.supervisor import ChildWorker, supervise_workers
from synapse_workers.workflow.definition import Workflow


def run_worker(
    *workflows: Workflow | str | Path,
    pools: Sequence[str] = (),
    roles: Sequence[str] = (),
    host: str | None = None,
    concurrency: int | None = None,
    beat: bool = False,
    every: float | None = None,
    input: Payload | None = None,
    log_level: str = "warning",
    processes: int | None = None,
    check: bool = True,
) -> None:
    """Serve workflows until SIGTERM or Ctrl-C. Call it from the main thread.

    Args:
        *workflows: Workflow files, or workflows that were loaded from files.
        pools: The pools to serve; all of them by default.
        roles: If given, the only roles to serve.
        host: The worker's host name for roles that are pinned to a host; the machine's by default.
        concurrency: The number of slots in each pool.
        beat: Also run the workflows' schedules.
        every: With `beat`, an interval in seconds that overrides the schedules.
        input: With `beat`, start scheduled runs with this input, regardless of other beat processes.
        log_level: The minimum level to log.
        processes: Run this many workers as child processes, and restart any that exits.
        check: Whether to check the workflows first. Pass False only to finish runs on a file with errors.

    Raises:
        UsageError: An argument, a workflow file or a role's code is invalid, or the check finds an error.
        RedisUnavailable: Redis is unreachable at the start.
    """
    options = WorkerOptions.for_workflows(
        workflows,
        pools=pools,
        roles=roles,
        host=host,
        concurrency=concurrency,
        beat=beat,
        every=every,
        input=input,
        check=check,
    )
    if processes is not None and processes < 1:
        raise UsageError(f"processes must be 1 or more, not {processes}.")
    with open_app(options) as app:
        if processes is None:
            serve_app(app, log_level)
            return
        app.check_workflows()
        # Only the first child runs beat, since with `input` each beat would start runs of its own.
        all_options = [options, *[options.model_copy(update={"beat": False})] * (processes - 1)]
        supervise_workers(
            [ChildWorker(child_options, app.redis_url, log_level) for child_options in all_options]
        )


@contextlib.contextmanager
def open_app(options: WorkerOptions) -> Iterator[SynapseApp]:
    """Yield the Celery app for `options`, on `SYNAPSE_REDIS_URL` or else on the embedded Redis."""
    settings = Settings.load()
    fleet_url = reveal_secret(settings.redis_url)
    with (
        contextlib.nullcontext(fleet_url)
        if fleet_url
        else open_embedded_redis(settings.home, "the runs of a worker or a schedule")
    ) as redis_url:
        yield SynapseApp(options, settings, redis_url)


def validate_app(app: SynapseApp) -> None:
    """Raise the `UsageError` with which the workflow files of `app` would stop a worker from starting."""
    app.check_workflows()
    validate_workflow_code(app.registry, app.options)
    if app.options.beat:
        get_schedules(app)


def serve_app(app: SynapseApp, log_level: str, on_ready: Callable[[], None] = lambda: None) -> None:
    """Run a Celery worker in this process until it stops.

    Args:
        app: The app to serve.
        log_level: The minimum level to log.
        on_ready: Called once the worker is consuming.

    Raises:
        UsageError: The worker cannot start.
        SystemExit: The worker stopped with a nonzero exit status.
    """
    name = f"synapse-{os.getpid()}@{app.options.host or socket.gethostname()}"
    app.prepare_worker(name, None)
    if app.options.beat:
        # This raises now if there is no schedule, rather than later on beat's thread.
        get_schedules(app)

    def handle_worker_ready(**_: object) -> None:
        if app.options.beat:
            threading.Thread(
                target=Service(app, scheduler_cls=app.conf.beat_scheduler).start, daemon=True
            ).start()
        on_ready()

    signals.worker_ready.connect(handle_worker_ready)
    # Celery warns against running as root because of pickle, which this app never accepts.
    warnings.filterwarnings("ignore", category=SecurityWarning)
    # Mingle and gossip support revocation and elections, which the ledger does not need.
    worker = app.Worker(
        hostname=name, loglevel=log_level.upper(), quiet=True, without_mingle=True, without_gossip=True
    )
    worker.start()
    if worker.exitcode:
        raise SystemExit(worker.exitcode)


def run_beat(app: SynapseApp) -> None:
    """Run only the scheduler of `app` in this process, until it is interrupted."""
    logs.configure_logging()
    Service(app, scheduler_cls=app.conf.beat_scheduler).start()
