"""The ledger's Redis client, which runs the Lua scripts and retries commands through an outage."""

import hashlib
import logging
import math
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import redis
from pydantic_core import to_json

from synapse_workers.errors import RedisUnavailable
from synapse_workers.ledger.scripts import load_script
from synapse_workers.redaction import redact_secrets
from synapse_workers.redis_client.connections import WriteRejectedError, get_endpoint
from synapse_workers.redis_client.replication import ReplicationBarrier
from synapse_workers.redis_client.sentinel import FailoverInProgressError

# Redis is unreachable, still loading its data, or temporarily unable to write.
OUTAGE_ERRORS = (redis.ConnectionError, redis.TimeoutError, redis.OutOfMemoryError)

logger = logging.getLogger("synapse")


class LedgerStore:
    """A thread-safe client of the ledger's Redis. It resends after an outage, so calls must be idempotent.

    Args:
        url: A Redis URL, as for `SYNAPSE_REDIS_URL`.
        outage_timeout_seconds: How long a call keeps retrying by default.
        socket_timeout_seconds: The timeout of each read and write.

    Attributes:
        redis: The redis-py client. Use it inside `call_with_retry`.
        display_url: `url` without credentials.
        supports_info: Whether the server supports INFO, which fakeredis and some hosted services do not.

    Raises:
        RedisUnavailable: The server is unreachable, is a cluster node, or is a Sentinel.
    """

    def __init__(self, url: str, outage_timeout_seconds: float, socket_timeout_seconds: float = 10) -> None:
        self.url, self.outage_timeout_seconds, self.endpoint = url, outage_timeout_seconds, get_endpoint(url)
        self.display_url = self.endpoint.address.display_url
        try:
            self.redis: Any = self._create_client(socket_timeout_seconds)
            self.supports_info = "maxmemory" in self._probe_server()
        except (redis.RedisError, OSError, ValueError, TypeError) as error:
            raise self.build_unavailable_error(error) from None
        self._replication_barrier = ReplicationBarrier(
            self.endpoint.sentinel_monitor, supports_info=self.supports_info
        )
        self._outage_logged = threading.Event()
        # Keyed by process id, because a forked child must not use its parent's sockets.
        self._idle_connections: defaultdict[int, list[Any]] = defaultdict(list)

    def call_with_retry[T](
        self, operation: Callable[[], T], outage_timeout_seconds: float | None = None
    ) -> T:
        """Return the result of `operation()`, calling it again every 0.1 s during an outage.

        Args:
            operation: An idempotent function that uses `redis`.
            outage_timeout_seconds: Overrides the store's timeout. With 0 there is no retry.

        Raises:
            RedisUnavailable: The outage has exceeded the timeout, or the user lacks a permission.
        """
        started_at = time.monotonic()
        while True:
            try:
                result = operation()
            except (*OUTAGE_ERRORS, redis.exceptions.NoPermissionError) as error:
                if self.should_stop_retrying(error, time.monotonic() - started_at, outage_timeout_seconds):
                    raise self.build_unavailable_error(error) from None
                if not self._outage_logged.is_set():
                    self._outage_logged.set()
                    logger.warning(
                        "Redis at %s is unavailable (%s). Waiting for it.",
                        self.display_url,
                        _describe_error(error),
                    )
                time.sleep(0.1)
            else:
                if self._outage_logged.is_set():
                    self._outage_logged.clear()
                return result

    def run_script(
        self,
        name: str,
        args: dict[str, Any],
        *texts: str,
        outage_timeout_seconds: float | None = None,
        wait_for_replica: bool = False,
    ) -> Any:
        """Run a Lua script through `call_with_retry`, and return its reply.

        Args:
            name: The script's file name in `lua/`, without the extension.
            args: Becomes the script's `args`, without the entries that are None.
            *texts: Become ARGV[2...].
            outage_timeout_seconds: Overrides the store's timeout.
            wait_for_replica: Resend the script until a replica has its writes, if there is a replica.

        Raises:
            RedisUnavailable: As for `call_with_retry`.
            redis.ResponseError: The script failed.
        """
        source, sha1 = load_script(name)
        args_json = to_json(drop_nulls(args))

        def evaluate_script() -> Any:
            try:
                return self._send_command(
                    b"EVALSHA", sha1, b"0", args_json, *texts, wait_for_replica=wait_for_replica
                )
            except redis.exceptions.NoScriptError:
                return self._send_command(
                    b"EVAL", source, b"0", args_json, *texts, wait_for_replica=wait_for_replica
                )

        return self.call_with_retry(evaluate_script, outage_timeout_seconds)

    def run_replicated_command(self, *command: str) -> Any:
        """Send `command` through `call_with_retry` until a replica has its write, if there is a replica."""
        return self.call_with_retry(lambda: self._send_command(*command, wait_for_replica=True))

    def read_clock(self) -> float:
        """Return the Redis server's Unix time in seconds."""
        seconds, microseconds = self.call_with_retry(self.redis.time)
        return float(seconds + microseconds / 1e6)

    def should_stop_retrying(
        self, error: Exception, elapsed_seconds: float, outage_timeout_seconds: float | None
    ) -> bool:
        """Return whether `call_with_retry` should give up on `error`, `elapsed_seconds` after it began."""
        if outage_timeout_seconds is None:
            outage_timeout_seconds = self.outage_timeout_seconds
        # A permission error is not transient. Only workers, whose timeout is infinite, retry it, because
        # they have finished work to store.
        is_denied = (
            isinstance(error, redis.exceptions.NoPermissionError) and outage_timeout_seconds < math.inf
        )
        return is_denied or elapsed_seconds >= outage_timeout_seconds

    def build_unavailable_error(self, error: Exception) -> RedisUnavailable:
        """Return the user-facing error for the redis-py `error`, with a hint on how to fix it."""
        if isinstance(error, WriteRejectedError):
            hint = error.hint
        elif isinstance(error, redis.AuthenticationError):
            hint = "Check the password in SYNAPSE_REDIS_URL."
        elif isinstance(error, redis.exceptions.NoPermissionError):
            hint = "To see which permissions its user lacks, run: synapse doctor"
        elif isinstance(error, redis.OutOfMemoryError):
            hint = "Raise maxmemory, or shorten SYNAPSE_RETENTION."
        else:
            hint = "Start it, or check SYNAPSE_REDIS_URL."
        return RedisUnavailable(f"Cannot use Redis at {self.display_url}: {_describe_error(error)}. {hint}")

    def _create_client(self, socket_timeout_seconds: float) -> Any:
        return self.endpoint.create_client(socket_timeout_seconds)

    def _send_command(self, *command: bytes | str, wait_for_replica: bool) -> Any:
        """Send `command` on a connection kept outside redis-py's pool, whose overhead exceeds a script's."""
        idle_connections = self._idle_connections[os.getpid()]
        try:
            connection = idle_connections.pop()
        except IndexError:
            connection = self.redis.connection_pool.get_connection()

        def execute_command(*arguments: object) -> Any:
            connection.send_command(*arguments)
            return connection.read_response()

        def execute_and_replicate() -> Any:
            reply = execute_command(*command)
            if wait_for_replica:
                self._replication_barrier.wait_for_replication(connection, execute_command)
            return reply

        try:
            return connection.retry.call_with_retry(execute_and_replicate, lambda _: connection.disconnect())
        except BaseException as error:
            # After any other error the reply may still arrive, and the next command would read it.
            if not isinstance(error, redis.ResponseError):
                connection.disconnect()
            raise
        finally:
            idle_connections.append(connection)

    def _probe_server(self) -> dict[str, Any]:
        """Return the server's INFO, or {}. Wait up to 60 s for a start or a failover, but not otherwise."""
        deadline = time.monotonic() + 60
        while True:
            try:
                self.redis.ping()
                break
            except OUTAGE_ERRORS as error:
                if time.monotonic() > deadline or not self._is_recovering(error):
                    raise
                time.sleep(0.1)
        try:
            info: dict[str, Any] = self.redis.info()
        except redis.ResponseError:
            return {}
        if info.get("cluster_enabled"):
            hint = "Use a single primary (cluster-enabled no), with replicas and Sentinel for failover."
            raise WriteRejectedError("it runs in cluster mode, where one script cannot reach all keys", hint)
        if info.get("redis_mode") == "sentinel":
            raise WriteRejectedError(
                "it is a Sentinel", "Write its address as sentinel://HOST:PORT/PRIMARY/DB."
            )
        return info

    def _is_recovering(self, error: Exception) -> bool:
        if isinstance(error, redis.BusyLoadingError | FailoverInProgressError):
            return True
        monitor = self.endpoint.sentinel_monitor
        is_unreachable = not isinstance(error, redis.AuthenticationError | WriteRejectedError)
        # Sentinels that respond will replace an unreachable primary. If none has, `get_view` raises.
        return bool(is_unreachable and self.outage_timeout_seconds and monitor and monitor.get_view())


def _describe_error(error: Exception) -> str:
    return str(redact_secrets(str(error))).partition(" script: ")[0].rstrip(".")


def drop_nulls(args: dict[str, Any]) -> dict[str, Any]:
    """Return `args` without its None values, which Lua's cjson would decode to a truthy sentinel."""
    return {key: value for key, value in args.items() if value is not None}


def compute_digest(text: str) -> str:
    """Return 32 hexadecimal digits of the SHA-256 of `text`, to represent it in a Redis key."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def is_run_id(text: str) -> bool:
    """Return whether `text` has the form of a run id: 20 lowercase hexadecimal digits."""
    return re.fullmatch(r"[0-9a-f]{20}", text) is not None


def to_milliseconds(seconds: float) -> int:
    """Round `seconds` to whole milliseconds, the unit of the Lua scripts."""
    return round(seconds * 1000)
