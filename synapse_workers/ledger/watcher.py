"""Notifies asyncio coroutines when runs change. One thread subscribes and polls on behalf of all of them."""

import asyncio
import contextlib
import itertools
import threading
import time
from collections.abc import Iterator

from synapse_workers.ledger.status_changes import StatusChange, StatusChangeSubscription
from synapse_workers.ledger.store import LedgerStore

POLL_INTERVAL_SECONDS = 0.1
# Status changes are published, so they are polled only every Nth interval, in case an outage has lost one.
_STATUS_POLL_PERIOD = 10
_NOT_POLLED = object()


class RunListener:
    """A coroutine's queue of notifications. It must be created in that coroutine's event loop.

    Args:
        run_id: The run to watch, or None to receive the status changes of all runs.
        include_events: Also notify of the run's new events and streamed text, not only of its status.

    Attributes:
        last_header: The run's stored header when the watcher last polled it.
    """

    def __init__(self, run_id: str | None, *, include_events: bool = False) -> None:
        self.run_id, self.include_events = run_id, include_events
        self.last_header: object = _NOT_POLLED
        self._loop = asyncio.get_running_loop()
        self._notifications: asyncio.Queue[StatusChange | Exception | None] = asyncio.Queue()

    def notify(self, notification: StatusChange | Exception | None = None) -> None:
        """Queue `notification` from any thread. None means "the run has changed", and is coalesced."""
        if self.run_id and notification is None and not self._notifications.empty():
            return
        with contextlib.suppress(RuntimeError):  # The event loop has closed.
            self._loop.call_soon_threadsafe(self._notifications.put_nowait, notification)

    async def wait_for_change(self) -> StatusChange | None:
        """Return the next notification, which is None if `run_id` is set, or raise it if it is an error."""
        if isinstance(notification := await self._notifications.get(), Exception):
            raise notification
        return notification


class RunWatcher:
    """Dispatches changes to `RunListener`s, from a thread that runs only while there are listeners.

    Attributes:
        subscribed: Set while the subscription is active, so that no status change can be missed.
    """

    def __init__(self, store: LedgerStore) -> None:
        # The lock is reentrant, because the garbage collector may call `remove_listener`.
        self._store, self._lock = store, threading.RLock()
        self._listeners: dict[str | None, set[RunListener]] = {}
        self._thread: threading.Thread | None = None
        self.subscribed = threading.Event()

    def add_listener(self, listener: RunListener) -> None:
        """Start notifying `listener`. One for a single run is also notified after the first poll."""
        with self._lock:
            self._listeners.setdefault(listener.run_id, set()).add(listener)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run_thread, name="synapse-watcher", daemon=True)
                self._thread.start()

    def remove_listener(self, listener: RunListener) -> None:
        """Stop notifying `listener`, if it is registered."""
        with self._lock:
            self._listeners.get(listener.run_id, set()).discard(listener)
            if not self._listeners.get(listener.run_id):
                self._listeners.pop(listener.run_id, None)

    @contextlib.contextmanager
    def register_listener(self, listener: RunListener) -> Iterator[RunListener]:
        """Notify `listener` for the duration of a `with` block, and yield it."""
        self.add_listener(listener)
        try:
            yield listener
        finally:
            self.remove_listener(listener)

    def fail_listeners(self, error: Exception) -> None:
        """Remove every listener, and make its `wait_for_change` raise `error`."""
        with self._lock:
            listeners, self._listeners = self._listeners, {}
        for listener in itertools.chain(*listeners.values()):
            listener.notify(error)

    def _run_thread(self) -> None:
        while True:
            try:
                with contextlib.closing(StatusChangeSubscription(self._store)) as subscription:
                    self.subscribed.set()
                    self._dispatch_changes(subscription)
            except Exception as error:
                self.fail_listeners(error)
                time.sleep(POLL_INTERVAL_SECONDS)
            finally:
                self.subscribed.clear()
            with self._lock:
                if not self._listeners:
                    self._thread = None
                    return

    def _dispatch_changes(self, subscription: StatusChangeSubscription) -> None:
        """Alternate between listening and polling, until no listener remains."""
        for iteration in itertools.count(1):
            for change in subscription.listen_for(POLL_INTERVAL_SECONDS):
                with self._lock:
                    run_listeners = [*self._listeners.get(change.run_id, ())]
                    global_listeners = [*self._listeners.get(None, ())]
                for listener in run_listeners:
                    listener.notify()
                for listener in global_listeners:
                    listener.notify(change)
            with self._lock:
                listeners = [*itertools.chain(*self._listeners.values())]
            is_full_poll = iteration % _STATUS_POLL_PERIOD == 0
            if is_full_poll and not listeners:
                return
            self._poll_headers(
                [
                    listener
                    for listener in listeners
                    if listener.run_id
                    and (is_full_poll or listener.include_events or listener.last_header is _NOT_POLLED)
                ]
            )

    def _poll_headers(self, listeners: list[RunListener]) -> None:
        run_ids = list({listener.run_id for listener in listeners})

        def read_headers() -> list[str | None]:
            pipeline = self._store.redis.pipeline(transaction=False)
            for run_id in run_ids:
                pipeline.hget(f"synapse:run:{run_id}", "head")
            return list(pipeline.execute())

        headers = dict(zip(run_ids, self._store.call_with_retry(read_headers), strict=True))
        for listener in listeners:
            if headers[listener.run_id] != listener.last_header:
                listener.last_header = headers[listener.run_id]
                listener.notify()
