"""Integrates the lanes of `lanes.py` with Celery. No other module uses Celery's or kombu's private API.

tests/synapse_workers/worker/test_celery_contract.py checks each private name. Run it after an upgrade.
"""

import contextlib
import functools
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import kombu
from celery import signals
from celery.concurrency.base import BasePool, apply_target
from celery.worker.consumer import Consumer
from celery.worker.control import Panel, nok
from celery.worker.request import Request
from celery.worker.state import maybe_shutdown, task_accepted, task_ready
from kombu.connection import ConnectionPool
from kombu.transport.redis import Channel, Transport
from redis.exceptions import OutOfMemoryError
lazy from flower.app import Flower

from synapse_workers.ledger.messages import CONTROL_POOL, TICK_ROLE, build_message
from synapse_workers.redis_client.connections import RedisEndpoint
from synapse_workers.worker.lanes import DispatchContext, Lane, TimeSlice

# Remote control commands that Celery would report as successful, although they would have no effect here.
_UNSUPPORTED_COMMAND_HINTS = {
    "rate_limit": "Give the role limit = { per_minute = 60 }, which applies across the fleet.",
    "time_limit": "Set the role's timeout.",
    **dict.fromkeys(("revoke", "revoke_by_stamped_headers", "terminate"), "Use: synapse runs cancel"),
    **dict.fromkeys(("pool_grow", "pool_shrink", "autoscale"), "Restart it with another --concurrency."),
}
_TASK_SIGNALS = (
    signals.task_received,
    signals.task_prerun,
    signals.task_postrun,
    signals.task_success,
    signals.task_failure,
)


def reject_unsupported_commands() -> None:
    """Make the remote control commands that have no effect reply with an error that names an alternative."""

    def reject_command(name: str, /, *_: Any, **__: Any) -> Any:
        return nok(f"{name} has no effect on a Synapse worker. {_UNSUPPORTED_COMMAND_HINTS[name]}")

    Panel.data.update({name: functools.partial(reject_command, name) for name in _UNSUPPORTED_COMMAND_HINTS})


class EarlyAckRequest(Request):  # type: ignore[misc]
    """A request that needs no acknowledgement: once its message is taken, the ledger handles redelivery."""

    def acknowledge(self) -> None:
        self.acknowledged = True


class _LazyRequest:
    """Represents a running task in Celery's state, and builds the `Request` only for `celery inspect`."""

    def __init__(self, message_id: str, name: str, consumer: Any, create_message: Callable[[], Any]) -> None:
        self.id, self.name, self._consumer, self._create_message = message_id, name, consumer, create_message
        self._started_at = time.time()

    def __getattr__(self, name: str) -> Any:
        app = self._consumer.app
        # A role from another version may have no task yet. The tick task has the same settings.
        task = app.tasks.get(self.name) or app.tasks[f"{self.name.partition('.')[0]}.{TICK_ROLE}"]
        request = EarlyAckRequest(
            self._create_message(), app=app, task=task, hostname=self._consumer.hostname
        )
        request.time_start, request.worker_pid, request.acknowledged = self._started_at, os.getpid(), True
        return getattr(request, name)


class LanePool(BasePool):  # type: ignore[misc]
    """A Celery pool that runs each task on its queue's lane, and sets the task's `request.dispatch`."""

    body_can_be_buffer = True
    signal_safe = False

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._node = self.app.node
        self.limit = sum(lane.slot_count for pool, lane in self._node.lanes.items() if pool != CONTROL_POOL)

    def register_with_event_loop(self, loop: Any) -> None:
        for lane in self._node.lanes.values():
            lane.event_loop = loop

    def on_apply(
        self, target: Any, args: Any, kwargs: Any, callback: Any = None, accept_callback: Any = None, **_: Any
    ) -> None:
        job = functools.partial(apply_target, target, args, kwargs, callback, accept_callback)
        request = args[2]
        if isinstance(dispatch := request.get("dispatch"), DispatchContext):
            # The step was prefetched, so this is already its time slice's thread.
            job()
            return
        queue = request["delivery_info"]["routing_key"]
        lane = self._node.get_lane(queue)
        dispatch = request["dispatch"] = DispatchContext(TimeSlice(lane, queue, job))
        lane.start_slice(dispatch.time_slice)

    def on_stop(self) -> None:
        self._node.stop()

    on_terminate = on_stop


class LaneConsumer(kombu.Consumer):  # type: ignore[misc]
    """A kombu consumer with one channel for each lane, which polls only while that lane has a free slot."""

    # The ledger pushes directly to the lists. Declaring queues would only add writes that fail at maxmemory.
    auto_declare = False

    def __init__(self, worker_consumer: WorkerConsumer, connection: Any, **options: Any) -> None:
        self._worker_consumer, self._node = worker_consumer, worker_consumer.app.node
        self._connection = connection
        self._channels: dict[Lane, Any] = {}
        super().__init__(connection, **options)

    def _basic_consume(self, queue: Any, *_: Any, **__: Any) -> str:
        if queue.name not in self._active_tags:
            lane = self._node.get_lane(queue.name)
            if lane not in self._channels:
                channel = self._channels[lane] = self._connection.channel()
                # `_in_poll` is set while a BRPOP is outstanding, whose reply must be read.
                channel.qos.can_consume = lambda: lane.can_accept_message(is_polling=bool(channel._in_poll))
                channel.basic_ack = lambda *_, **__: None
                lane.dispatch_prefetched = functools.partial(self._dispatch_prefetched, channel)
            lane.queues.add(queue.name)
            self._channels[lane].basic_consume(queue.name, True, self._receive_callback, self._add_tag(queue))
        return str(self._active_tags[queue.name])

    def _dispatch_prefetched(self, channel: Any, message_id: str, dispatch: DispatchContext) -> None:
        """Run a step that a commit has claimed.

        Celery's message handler and tracer take a quarter of a short step's time, so they are bypassed unless
        something listens to task events.
        """
        assert dispatch.lease
        claim = dispatch.lease.claim

        def create_message() -> Any:
            payload = json.loads(build_message(claim.topic, claim.step.queue, message_id))
            payload["headers"]["dispatch"] = dispatch
            return channel.Message(payload, channel)

        if self._worker_consumer.has_listeners():
            self._receive_callback(create_message())
            return
        task_accepted(request := _LazyRequest(message_id, claim.topic, self._worker_consumer, create_message))
        try:
            self._node.run_step(message_id, claim.step.queue, dispatch)
        finally:
            task_ready(request)

    def cancel_by_queue(self, queue: Any) -> None:
        name = getattr(queue, "name", queue)
        if tag := self._active_tags.get(name):
            self._stop_consuming(name, tag)
        super().cancel_by_queue(name)

    def cancel(self) -> None:
        for name, tag in self._active_tags.items():
            self._stop_consuming(name, tag)
        self._active_tags.clear()
        for channel in self._channels.values():
            # This aborts the outstanding BRPOP. The sweeper resends a message that was already in transit.
            with contextlib.suppress(AttributeError):
                channel.client.connection.disconnect()

    close = cancel

    def _stop_consuming(self, queue: str, tag: str) -> None:
        lane = self._node.get_lane(queue)
        lane.queues.discard(queue)
        self._channels[lane].basic_cancel(tag)


def create_broker_connection_class(endpoint: RedisEndpoint) -> type:
    """Return a subclass of `kombu.Connection` that follows `endpoint`'s primary, as the ledger does."""

    class FailoverChannel(Channel):  # type: ignore[misc]
        def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
            options = super()._connparams(asynchronous)
            # Without kombu's keepalive options, redis-py enables TCP keepalive by default. Nothing else
            # detects a dead connection in Flower's event listener.
            return endpoint.add_failover_handling(
                {key: options[key] for key in options if "keepalive" not in key}
            )

        @contextlib.contextmanager
        def conn_or_acquire(self, client: Any = None) -> Iterator[Any]:
            """Ignore the failure of remote control's writes at maxmemory, so that steps are still served."""
            with contextlib.suppress(OutOfMemoryError), super().conn_or_acquire(client) as redis_client:
                yield redis_client

    class FailoverTransport(Transport):  # type: ignore[misc]
        Channel = FailoverChannel

    class FailoverPool(ConnectionPool):  # type: ignore[misc]
        def new(self) -> Any:
            connection = super().new()
            connection.get_transport_cls = self.connection.get_transport_cls
            return connection

    # Naming the transport in Celery's settings instead would change the URL that logs and Flower show.
    class FailoverConnection(kombu.Connection):  # type: ignore[misc]
        def get_transport_cls(self) -> type:
            return FailoverTransport

        def Pool(self, limit: int | None = None, **options: Any) -> Any:
            return FailoverPool(self, limit, **options)

    return FailoverConnection


def patch_flower_broker_url() -> None:
    """Make Flower look up the current primary whenever it reads queue lengths, instead of caching its URL."""
    Flower.broker_uri_with_password = property(lambda flower: flower.capp.get_primary_url())


class WorkerConsumer(Consumer):  # type: ignore[misc]
    """Celery's consumer, changed to use `LaneConsumer` and to start the app's `WorkerNode` when ready."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.app.amqp.Consumer = functools.partial(LaneConsumer, self)

    def on_unknown_task(self, body: Any, message: Any, error: Exception) -> None:
        """Register a task on first use for a role that exists only in another version of a workflow."""
        name = message.headers["task"]
        if name.partition(".")[0] not in self.app.registry.workflows:
            super().on_unknown_task(body, message, error)
            return
        self.app.add_task(name)
        self.update_strategies()
        self.task_consumer.on_message(message)

    def ensure_connected(self, connection: Any) -> Any:
        """Retry every second. Celery's backoff grows to 30 s, which would delay recovery after an outage."""
        connection.ensure_connection(
            max_retries=None, interval_start=1, interval_step=0, callback=maybe_shutdown
        )
        return super().ensure_connected(connection)

    def has_listeners(self) -> bool:
        """Return whether task events are enabled, as Flower does, or a task signal has a receiver."""
        dispatcher = self.event_dispatcher
        is_sending_events = (
            dispatcher and dispatcher.enabled and (not dispatcher.groups or "task" in dispatcher.groups)
        )
        return bool(is_sending_events) or any(signal.receivers for signal in _TASK_SIGNALS)

    def on_ready(self) -> None:
        # Celery clears `init_callback` after the first connection, so a reconnect does not start the node.
        if self.init_callback:
            self.app.node.start(functools.partial(self.call_soon, self.add_task_queue))
        super().on_ready()
