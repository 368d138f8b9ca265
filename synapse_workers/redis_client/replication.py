"""Waits with Redis's WAIT command until a replica has a write, so that a failover cannot lose it."""

import math
import time
from collections.abc import Callable
from typing import Any

from synapse_workers.redis_client.connections import WriteRejectedError
from synapse_workers.redis_client.sentinel import SentinelMonitor

# The absence of replicas is cached for this long, which keeps consecutive writes fast.
_NO_REPLICAS_TTL_SECONDS = 0.1
_UNCONFIRMED_WRITE_HINT = (
    "The change may yet take effect. Restore a replica or remove it, "
    "then send the change again with the same idempotency key."
)


class ReplicationBarrier:
    """Blocks until a connection's writes are replicated, if the server has replicas.

    Args:
        sentinel_monitor: The endpoint's monitor, or None without Sentinel.
        supports_info: Whether the server supports the INFO command.
    """

    def __init__(self, sentinel_monitor: SentinelMonitor | None, *, supports_info: bool) -> None:
        self._monitor, self._supports_info = sentinel_monitor, supports_info
        self._no_replicas_until = -math.inf

    def wait_for_replication(self, connection: Any, execute_command: Callable[..., Any]) -> None:
        """Return once everything that `connection` has written would survive a failover.

        Args:
            connection: A connection of a `RedisEndpoint`.
            execute_command: Sends a command on `connection`, and returns its reply.

        Raises:
            redis.ConnectionError: Replication was not confirmed in time, or the primary has changed.
        """
        if time.monotonic() < self._no_replicas_until:
            return
        online_count = (
            execute_command("INFO", "replication").count("state=online") if self._supports_info else 0
        )
        view = self._monitor.get_view() if self._monitor else None
        if not online_count and not (view and view.other_server_count):
            self._no_replicas_until = time.monotonic() + _NO_REPLICAS_TTL_SECONDS
            return
        # WAIT covers only this connection's writes, and a resent script may have made none. PUBLISH is
        # replicated, so it serves as one.
        execute_command("PUBLISH", "synapse:replicated", "")
        # If every replica has the write, it does not matter which is promoted, or whether one has been.
        if (
            view
            and 0 < view.other_server_count <= online_count
            and execute_command("WAIT", view.other_server_count, 20) >= view.other_server_count
        ):
            return
        if (online_count or (view and view.replica_count)) and not execute_command("WAIT", 1, 1000):
            raise WriteRejectedError("no replica has confirmed the change", _UNCONFIRMED_WRITE_HINT)
        if self._monitor:
            # The replica that did not confirm may just have been promoted, which only one Sentinel knows yet.
            is_view_complete = self._monitor.refresh_view()
            connection.raise_if_stale()
            server_count = self._monitor.get_view().other_server_count
            if (
                not is_view_complete
                and server_count
                and execute_command("WAIT", server_count, 1000) < server_count
            ):
                raise WriteRejectedError(
                    "a replica and a Sentinel are not responding, so a failover may be in progress",
                    _UNCONFIRMED_WRITE_HINT,
                )
