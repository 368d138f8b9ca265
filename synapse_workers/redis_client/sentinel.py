"""Tracks which Redis server is the primary, by polling every Sentinel.

redis-py's own Sentinel client trusts the first Sentinel that responds, and queries only when it connects.
In a planned failover the old primary stays writable for ten more seconds, and writes sent to it then are
lost. This module therefore queries every Sentinel, twice a second while Redis is in use, and provides no
address during a failover.
"""

import math
import time
from typing import Any, NamedTuple

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from synapse_workers.redis_client.addresses import RedisAddress

_VIEW_TTL_SECONDS = 0.5
_QUERY_TIMEOUT_SECONDS = 1
# A Sentinel that has timed out would delay every refresh, so it is skipped for this long.
_COOLDOWN_SECONDS = 15

type HostAndPort = tuple[str, int]


class FailoverInProgressError(redis.ConnectionError):
    """The primary is being replaced."""


class SentinelView(NamedTuple):
    """The topology as one Sentinel reports it. By field order, the greatest view is the latest.

    Attributes:
        epoch: Sentinel's configuration epoch, which each failover increments.
        is_failing_over: A failover has begun, and has not promoted a replica yet.
        other_server_count: The number of servers besides the primary that are up.
        replica_count: How many of those act as replicas.
        primary: The primary's address.
    """

    epoch: int
    is_failing_over: bool
    other_server_count: int
    replica_count: int
    primary: HostAndPort


class SentinelMonitor:
    """Caches the latest view of the Sentinels that a `RedisAddress` lists.

    Attributes:
        addresses: The host and port of each Sentinel.
    """

    def __init__(self, address: RedisAddress) -> None:
        self._primary_name, self.addresses = address.primary_name, address.sentinel_addresses
        options = parse_url(address.server_url)  # type: ignore[no-untyped-call]
        self._tls_options = {
            key: options[key] for key in options if key.startswith(("ssl_", "connection_class"))
        }
        self._credentials = {key: options[key] for key in ("username", "password") if key in options}
        if address.sentinel_password:
            self._credentials = {"password": address.sentinel_password}
        self._clients = {sentinel: self._create_client(sentinel) for sentinel in self.addresses}
        self._skipped_until = dict.fromkeys(self.addresses, -math.inf)
        self._view: SentinelView | None = None
        self._refreshed_at = -math.inf

    def get_primary(self) -> HostAndPort:
        """Return the primary's address.

        Raises:
            FailoverInProgressError: A new primary is being chosen.
            redis.ConnectionError: No Sentinel has ever responded.
        """
        view = self.get_view()
        if view.is_failing_over:
            raise FailoverInProgressError("Sentinel is choosing a new primary")
        return view.primary

    def get_view(self) -> SentinelView:
        """Return the cached view, after calling `refresh_view` if it is older than half a second."""
        if not self._view or time.monotonic() > self._refreshed_at + _VIEW_TTL_SECONDS:
            self.refresh_view()
        assert self._view
        return self._view

    def refresh_view(self) -> bool:
        """Query the Sentinels and cache the latest view.

        If none responds, the previous view is kept, since the primary may still be up.

        Returns:
            Whether every Sentinel responded.

        Raises:
            redis.ConnectionError: No Sentinel has ever responded. It is a `redis.AuthenticationError` if one
                rejected the credentials.
        """
        self._refreshed_at = time.monotonic()
        responses = self.query_sentinels(
            [
                address
                for address in self.addresses
                if not self._view or self._skipped_until[address] < self._refreshed_at
            ]
        )
        self._view = max(
            (view for view in responses.values() if isinstance(view, SentinelView)), default=self._view
        )
        if self._view is None:
            errors = {str(error).rstrip("."): error for error in responses.values()}
            is_unauthorized = any(isinstance(error, redis.AuthenticationError) for error in errors.values())
            error_class = redis.AuthenticationError if is_unauthorized else redis.ConnectionError
            raise error_class(f'no Sentinel names the primary "{self._primary_name}" ({"; ".join(errors)})')
        return all(isinstance(responses.get(address), SentinelView) for address in self.addresses)

    def query_sentinels(
        self, addresses: list[HostAndPort]
    ) -> dict[HostAndPort, SentinelView | redis.RedisError]:
        """Return the view of each Sentinel in `addresses`, or the error that querying it raised."""
        responses: dict[HostAndPort, SentinelView | redis.RedisError] = {}
        for address in addresses:
            try:
                try:
                    responses[address] = self._query_sentinel(address)
                except redis.AuthenticationError:
                    # Credentials are sent only on demand, because a Sentinel with no password rejects them.
                    self._clients[address] = self._create_client(address, **self._credentials)
                    responses[address] = self._query_sentinel(address)
            except redis.RedisError as error:
                responses[address] = error
                if isinstance(error, redis.TimeoutError):
                    self._skipped_until[address] = time.monotonic() + _COOLDOWN_SECONDS
        return responses

    def _query_sentinel(self, address: HostAndPort) -> SentinelView:
        pipeline = self._clients[address].pipeline(transaction=False)
        for subcommand in ("MASTER", "GET-MASTER-ADDR-BY-NAME", "REPLICAS"):
            pipeline.execute_command("SENTINEL", subcommand, self._primary_name)
        replies = pipeline.execute(raise_on_error=False)
        if isinstance(replies[0], redis.RedisError):
            raise replies[0]
        primary_info, (host, port) = _parse_field_list(replies[0]), replies[1]
        other_servers = [info for info in map(_parse_field_list, replies[2]) if "s_down" not in info["flags"]]
        # GET-MASTER-ADDR-BY-NAME returns a promoted replica at once, while MASTER describes the old primary
        # until the other replicas have been reconfigured.
        is_promoted = (primary_info["ip"], primary_info["port"]) != (host, port)
        return SentinelView(
            epoch=int(primary_info["config-epoch"]),
            is_failing_over="failover_in_progress" in primary_info["flags"] and not is_promoted,
            other_server_count=len(other_servers),
            replica_count=sum(info["role-reported"] == "slave" for info in other_servers),
            primary=(host, int(port)),
        )

    def _create_client(self, address: HostAndPort, **credentials: Any) -> Any:
        pool = redis.ConnectionPool(
            host=address[0],
            port=address[1],
            protocol=2,
            decode_responses=True,
            socket_connect_timeout=_QUERY_TIMEOUT_SECONDS,
            socket_timeout=_QUERY_TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 1),
            max_connections=10_000,
            **self._tls_options,
            **credentials,
        )
        return redis.Redis.from_pool(pool)


def _parse_field_list(names_and_values: list[str]) -> dict[str, str]:
    return dict(zip(names_and_values[::2], names_and_values[1::2], strict=True))
