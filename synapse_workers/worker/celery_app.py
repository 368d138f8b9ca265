"""The Celery app for a set of workflows, with one task and one queue for each role.

A message contains only a step's id. The ledger, not Celery, stores its input and result and redelivers it.
"""

import os
import sys
from typing import Any
from urllib.parse import parse_qs, urlsplit

import click
from celery import Celery, Task, signals
from kombu import Queue

from neuron_core.errors import UsageError
from synapse_workers.ledger.messages import TICK_ROLE, get_role_queue
from synapse_workers.ledger.projects import get_project_scope, is_embedded_url
from synapse_workers.ledger.store import LedgerStore
from synapse_workers.loading import load_workflow
from synapse_workers.redis_client.connections import get_endpoint
from synapse_workers.runtime.registry import WorkflowRegistry
from synapse_workers.settings import Settings
from synapse_workers.step_control import StepFailedError
from synapse_workers.worker import logs
from synapse_workers.worker.celery_adapter import (
    EarlyAckRequest,
    LanePool,
    WorkerConsumer,
    create_broker_connection_class,
    reject_unsupported_commands,
)
from synapse_workers.worker.fork_signals import restore_signals_after_fork
from synapse_workers.worker.node import WorkerNode
from synapse_workers.worker.options import WorkerOptions
from synapse_workers.worker.startup_check import check_before_start, record_passed_keys
from synapse_workers.worker.watchdog import WatchdogConfig, start_liveness_pings


class _RoleTask(Task):  # type: ignore[misc]
    """The task "WORKFLOW.ROLE". It runs one step, or starts scheduled runs if ROLE is `TICK_ROLE`."""

    Request = EarlyAckRequest
    throws = (StepFailedError,)

    def run(self) -> object:
        node: WorkerNode = self.app.node
        workflow_name, _, role = self.name.partition(".")
        if role == TICK_ROLE:
            return node.run_tick(workflow_name, self.request.id)
        queue = self.request.delivery_info["routing_key"]
        report = node.run_step(self.request.id, queue, self.request.dispatch)
        # The result and the error are only for Flower to show.
        if report.error:
            raise StepFailedError(report.error)
        return report.result


class SynapseApp(Celery):  # type: ignore[misc]
    """A Celery app that serves the workflows of `options`, with the ledger's Redis as its broker.

    Args:
        options: What to serve.
        settings: The environment's settings.
        redis_url: The URL of the fleet's Redis, or of the embedded one.

    Attributes:
        registry: The loaded workflows.
        node: The worker's state. It exists only after `prepare_worker`.
        supervisor_pipe: The file descriptor for liveness pings, if a supervisor is this worker's watchdog.

    Raises:
        UsageError: A workflow file is invalid.
    """

    node: WorkerNode
    supervisor_pipe: int | None = None

    def __init__(self, options: WorkerOptions, settings: Settings, redis_url: str) -> None:
        super().__init__("synapse", fixups=[])
        self.options, self.redis_url = options, redis_url
        self._endpoint = get_endpoint(redis_url)
        self._root_workflows = [load_workflow(path) for path in options.workflows]
        self.registry = WorkflowRegistry(self._root_workflows, settings)
        # Celery would otherwise read the option from the environment too.
        self.user_options["worker"].add(
            click.Option(
                ["--no-check"],
                is_flag=True,
                allow_from_autoenv=False,
                help="Skip Synapse's check of the workflows.",
            )
        )
        workflows = self.registry.workflows.values()
        # A fleet's Redis need not be reachable yet, and has no projects.
        store = LedgerStore(redis_url, outage_timeout_seconds=60) if is_embedded_url(redis_url) else None
        queues = [
            Queue(name)
            for workflow in workflows
            for name in options.get_queues(workflow, get_project_scope(store, workflow) if store else "")
        ]
        self.conf.update(
            **_build_broker_settings(self._endpoint.address.server_url),
            broker_transport_options={
                "ack_emulation": False,
                "priority_steps": [0],
                "socket_connect_timeout": 3,
                # With these two, a poll for messages on a dead connection is abandoned within 11 s.
                "socket_timeout": 5,
                "health_check_interval": 5,
            },
            broker_connection_retry_on_startup=True,
            broker_connection_max_retries=None,
            # At maxmemory Redis rejects some of Celery's own writes, which must not stop the worker.
            broker_channel_error_retry=True,
            accept_content=["json"],
            task_ignore_result=True,
            task_queues=queues,
            worker_pool=LanePool,
            worker_consumer=WorkerConsumer,
            worker_disable_rate_limits=True,
            worker_enable_prefetch_count_reduction=False,
            # This applies only to late acknowledgement, so it cancels nothing. Celery warns if it is unset.
            worker_cancel_long_running_tasks_on_connection_loss=True,
            worker_detect_quorum_queues=False,
            worker_redirect_stdouts=False,
            beat_scheduler="synapse_workers.worker.beat:LedgerScheduler",
        )
        self.amqp.Connection = create_broker_connection_class(self._endpoint)
        for workflow in workflows:
            for role in (*workflow.roles, TICK_ROLE):
                self.add_task(get_role_queue(workflow, role))
        signals.setup_logging.connect(logs.configure_logging)

    def get_primary_url(self) -> str:
        """Return the broker URL of the current primary, including its password."""
        with self.connection() as connection:
            if monitor := self._endpoint.sentinel_monitor:
                connection.hostname, connection.port = monitor.get_view().primary
            return str(connection.as_uri(include_password=True))

    def add_task(self, name: str) -> None:
        """Register the task `name`, which is "WORKFLOW.ROLE"."""
        self.register_task(type(name, (_RoleTask,), {"name": name})())

    def check_workflows(self) -> None:
        """Run `check_before_start` on the app's workflows, unless `options.check` is false."""
        if self.options.check:
            record_passed_keys(self.options.passed_check_keys)
            check_before_start(self._root_workflows)

    def prepare_worker(self, name: str, concurrency: int | None) -> None:
        """Create `node` for the worker `name`. `concurrency`, if given, overrides the app's option.

        Raises:
            UsageError: The check finds an error, a role's code is invalid, there is nothing to serve, or
                Redis denies a permission.
            RedisUnavailable: Redis is unreachable.
        """
        self.check_workflows()
        options = self.options.model_copy(update={"concurrency": concurrency or self.options.concurrency})
        self.node = WorkerNode(self, self.registry, options, name)
        reject_unsupported_commands()


@signals.celeryd_init.connect  # type: ignore[untyped-decorator]
def _prepare_celery_cli_worker(sender: str, instance: Any, options: dict[str, Any], **_: Any) -> None:
    """Call `prepare_worker` for a worker that Celery's own command has started."""
    if isinstance(instance.app, SynapseApp) and not hasattr(instance.app, "node"):
        if options.get("no_check"):
            instance.app.options = instance.app.options.model_copy(update={"check": False})
        try:
            instance.app.prepare_worker(sender, options.get("concurrency"))
        except UsageError as error:
            # Celery would log an exception from a signal handler and continue.
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2)


@signals.worker_ready.connect  # type: ignore[untyped-decorator]
def _start_process_safeguards(sender: Any, **_: Any) -> None:
    """Protect the worker from roles that fork or that block the interpreter."""
    if isinstance(app := sender.app, SynapseApp):
        restore_signals_after_fork()
        roles = [role for workflow in app.registry.workflows.values() for role in workflow.roles.values()]
        config = WatchdogConfig(
            worker_name=sender.hostname,
            pid=os.getpid(),
            redis_url=app.redis_url,
            lease_seconds=app.registry.settings.lease_seconds,
            max_step_seconds=max(role.timeout for role in roles),
        )
        start_liveness_pings(config, app.supervisor_pipe)


@signals.worker_init.connect  # type: ignore[untyped-decorator]
def _force_lane_pool(sender: Any, **_: Any) -> None:
    """Override `--pool`, because Celery's own pools ignore time limits or orphan solver processes."""
    if isinstance(sender.app, SynapseApp):
        sender.pool_cls = LanePool


def _build_broker_settings(url: str) -> dict[str, Any]:
    """Translate the redis-py `url` into Celery's settings."""
    parts = urlsplit(url)
    query = {name: values[-1] for name, values in parse_qs(parts.query).items()}
    if parts.scheme == "unix":
        return {"broker_url": f"redis+socket://{parts.netloc}{parts.path}?virtual_host={query.get('db', 0)}"}
    settings: dict[str, Any] = {
        "broker_url": parts._replace(scheme="redis", query="", path=parts.path or "/0").geturl()
    }
    if parts.scheme == "rediss":
        # By default, kombu does not verify the server's certificate.
        tls_options = {name: value for name, value in query.items() if name.startswith("ssl_")}
        check_hostname = tls_options.pop("ssl_check_hostname", "true").lower() not in ("0", "false", "no")
        settings["broker_use_ssl"] = {
            "ssl_cert_reqs": "required",
            **tls_options,
            "ssl_check_hostname": check_hostname,
        }
    return settings
