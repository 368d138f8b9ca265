"""redis-py connections that disconnect from a server that times out, rejects writes or stops being primary.

The ledger and Celery both use them, through one `RedisEndpoint` for each URL, so all the connections of a
process fail over together.
"""

import functools
import math
import time
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from synapse_workers.redis_client.addresses import parse_address
from synapse_workers.redis_client.sentinel import FailoverInProgressError, SentinelMonitor

_NOT_PRIMARY_HINT = "Point SYNAPSE_REDIS_URL at the primary, or at its Sentinels."
# Error codes that mean "retry later or on another server", each with a hint for when the error persists.
_HINTS_BY_ERROR_CODE = {
    "READONLY": _NOT_PRIMARY_HINT,
    "MASTERDOWN": _NOT_PRIMARY_HINT,
    "UNBLOCKED": _NOT_PRIMARY_HINT,
    "NOREPLICAS": "Restore its replicas, or lower min-replicas-to-write.",
    "MISCONF": "It cannot write to its disk: free some space there.",
    "BUSY": "Wait for the script that blocks it, or run: redis-cli script kill",
}


class WriteRejectedError(redis.ConnectionError):
    """Redis is reachable, but cannot accept or confirm a write at present.

    Attributes:
        hint: What an operator should do if the error persists.
    """

    def __init__(self, message: str, hint: str) -> None:
        super().__init__(message)
        self.hint = hint


class RedisEndpoint:
    """The state that all of a process's connections to one Redis URL share. Use `get_endpoint` to get one.

    Attributes:
        address: The parsed URL.
        sentinel_monitor: Tracks the primary, or None if the URL names a single server.
        last_timeout_at: The monotonic time of the last read timeout on any connection. Connections opened
            before it are replaced, since the same network fault has probably affected them.
    """

    def __init__(self, url: str) -> None:
        self.address = parse_address(url)
        self.sentinel_monitor = SentinelMonitor(self.address) if self.address.sentinel_addresses else None
        self.last_timeout_at = -math.inf

    def create_client(self, timeout_seconds: float) -> Any:
        """Return a `redis.Redis` with its own connection pool, and `timeout_seconds` as socket timeout."""
        pool_options = {
            "connection_class": redis.Connection,
            "decode_responses": True,
            "protocol": 2,
            "socket_connect_timeout": min(3, timeout_seconds),
            "socket_timeout": timeout_seconds,
            "retry": Retry(NoBackoff(), 1),
            "max_connections": 10_000,
            **parse_url(self.address.server_url),  # type: ignore[no-untyped-call]
        }
        return redis.Redis.from_pool(redis.ConnectionPool(**self.add_failover_handling(pool_options)))

    def add_failover_handling(self, pool_options: dict[str, Any]) -> dict[str, Any]:
        """Return a copy of `pool_options` whose `connection_class` follows this endpoint's primary."""
        connection_class = type(
            "Connection", (_FailoverAwareConnection, pool_options["connection_class"]), {"endpoint": self}
        )
        return {**pool_options, "connection_class": connection_class}


@functools.cache
def get_endpoint(url: str) -> RedisEndpoint:
    """Return this process's one `RedisEndpoint` for `url`."""
    return RedisEndpoint(url)


class _FailoverAwareConnection(redis.connection.AbstractConnection):
    """A mixin that reports a stale or read-only server as `redis.ConnectionError`, so callers reconnect."""

    endpoint: RedisEndpoint
    host: str
    port: int

    def connect_check_health(self, *args: Any, **options: Any) -> None:
        if not self.is_connected:
            self._opened_at = time.monotonic()
            if monitor := self.endpoint.sentinel_monitor:
                self.host, self.port = monitor.get_primary()
        super().connect_check_health(*args, **options)

    def send_packed_command(self, command: Any, check_health: bool = True) -> None:
        if self.is_connected:
            self.raise_if_stale()
        super().send_packed_command(command, check_health)  # type: ignore[no-untyped-call]

    def read_response(self, *args: Any, **options: Any) -> Any:
        try:
            return super().read_response(*args, **options)
        except redis.TimeoutError:
            self.endpoint.last_timeout_at = time.monotonic()
            raise
        except redis.ResponseError as error:
            code = "READONLY" if "cannot be used with replica" in str(error) else error.status_code
            if code not in _HINTS_BY_ERROR_CODE:
                raise
            # The same address may lead to a different server by now.
            self.disconnect()  # type: ignore[no-untyped-call]
            raise WriteRejectedError(str(error), _HINTS_BY_ERROR_CODE[code]) from None

    def raise_if_stale(self) -> None:
        """Disconnect and raise `redis.ConnectionError` after a failover, or a timeout on any connection."""
        try:
            if self._opened_at < self.endpoint.last_timeout_at:
                raise redis.ConnectionError("another connection timed out")
            monitor = self.endpoint.sentinel_monitor
            if monitor and monitor.get_primary() != (self.host, self.port):
                raise FailoverInProgressError("the primary has changed")
        except redis.ConnectionError:
            self.disconnect()  # type: ignore[no-untyped-call]
            raise
