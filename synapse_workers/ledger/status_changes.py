"""Subscribes to the Redis pub/sub channel on which the ledger's scripts publish run status changes."""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

from synapse_workers.ledger.store import OUTAGE_ERRORS, LedgerStore

# A subscriber cannot distinguish an idle channel from a dead connection, so it pings the server.
_PING_INTERVAL_SECONDS = 5


class StatusChange(NamedTuple):
    """A run's transition to a new `status`."""

    workflow: str
    run_id: str
    status: str


class StatusChangeSubscription:
    """A subscription to the status changes of all runs, which reconnects after an outage.

    Messages published during an outage are lost, so callers must also poll occasionally.
    """

    def __init__(self, store: LedgerStore) -> None:
        self._pubsub = store.redis.pubsub()
        store.call_with_retry(lambda: self._pubsub.subscribe("synapse:changed"))
        # Wait for the confirmation, after which no message is missed.
        with contextlib.suppress(*OUTAGE_ERRORS):
            self._pubsub.get_message(timeout=5)
        self._last_activity_at, self._is_ping_pending = time.monotonic(), False

    def listen_for(self, seconds: float) -> Iterator[StatusChange]:
        """Yield the changes that arrive within the next `seconds`."""
        deadline = time.monotonic() + seconds
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            try:
                if not (message := self._pubsub.get_message(timeout=min(remaining_seconds, 1))):
                    self._check_connection()
                    continue
            except OUTAGE_ERRORS:
                time.sleep(min(remaining_seconds, 0.1))
                continue
            self._last_activity_at, self._is_ping_pending = time.monotonic(), False
            if message["type"] == "message":
                yield StatusChange(*message["data"].split())

    def close(self) -> None:
        """Unsubscribe, and return the connection to its pool if it is healthy.

        redis-py would disconnect it, and reconnecting would add a tenth to the duration of a short run.
        """
        pubsub = self._pubsub
        with contextlib.suppress(*OUTAGE_ERRORS):
            if pubsub.connection and pubsub.connection.is_connected:
                pubsub.unsubscribe()
                while pubsub.subscribed and pubsub.get_message(timeout=0.1):
                    pass
                if not pubsub.subscribed:
                    connection, pubsub.connection = pubsub.connection, None
                    connection.deregister_connect_callback(pubsub.on_connect)
                    pubsub.connection_pool.release(connection)
        pubsub.close()

    def _check_connection(self) -> None:
        """Ping an idle connection, or disconnect it if the previous ping got no reply."""
        if time.monotonic() < self._last_activity_at + _PING_INTERVAL_SECONDS:
            return
        has_ping_timed_out = self._is_ping_pending
        self._last_activity_at, self._is_ping_pending = time.monotonic(), not has_ping_timed_out
        if has_ping_timed_out:
            # The next read reconnects and resubscribes.
            self._pubsub.connection.disconnect()
        else:
            self._pubsub.ping()
