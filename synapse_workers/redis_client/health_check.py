"""Health checks of a Redis deployment: the server's role, its durability settings and its Sentinels."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import redis

from synapse_workers.redis_client.sentinel import SentinelMonitor, SentinelView


class HealthFinding(NamedTuple):
    """The result of one health check.

    Attributes:
        name: What was checked.
        state: "ok", "missing" for something optional that is absent, or "broken" for something that is
            configured and does not work.
        detail: What was found, and how to fix it.
    """

    name: str
    state: str
    detail: str


def check_server_role(info: Mapping[str, Any], display_url: str) -> HealthFinding:
    """Check that the server at `display_url`, whose INFO reply is `info`, is not a replica."""
    if info.get("role") == "slave":
        hint = "Point SYNAPSE_REDIS_URL at the primary, or at its Sentinels"
        return HealthFinding("redis", "broken", f"{display_url} is a replica. {hint}")
    return HealthFinding("redis", "ok", f"{display_url} {info.get('redis_version', '')}")


def read_fsync_policy(client: Any) -> str | None:
    """Return `appendfsync` through the redis-py `client`, or None if CONFIG is unavailable."""
    try:
        policy: str | None = client.config_get("appendfsync").get("appendfsync")
    except redis.ResponseError:
        return None
    return policy


def check_durability(info: Mapping[str, Any], fsync_policy: str | None) -> Iterator[HealthFinding]:
    """Yield a finding for each setting in the INFO reply `info`, or `fsync_policy`, that can lose data."""
    if info.get("aof_enabled") == 0:
        yield HealthFinding(
            "durability",
            "broken",
            "a crash loses runs. Run: redis-cli config set appendonly yes appendfsync always",
        )
    elif fsync_policy not in ("always", None):
        hint = "Run: redis-cli config set appendfsync always"
        yield HealthFinding(
            "durability",
            "broken",
            f"a power loss loses accepted runs, as appendfsync is {fsync_policy}. {hint}",
        )
    elif info and fsync_policy is None:
        yield HealthFinding(
            "durability", "missing", "CONFIG GET is not allowed. Check that appendfsync is always"
        )
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        hint = "Run: redis-cli config set maxmemory-policy noeviction"
        yield HealthFinding(
            "eviction", "broken", f"Redis may drop runs, as its eviction policy is {policy}. {hint}"
        )


def check_sentinels(monitor: SentinelMonitor) -> HealthFinding:
    """Check that every Sentinel of `monitor` responds, and that there is a replica to fail over to."""
    addresses, view = list(monitor.addresses), monitor.get_view()
    responses = monitor.query_sentinels(addresses)
    unresponsive = [
        f"{host}:{port}"
        for (host, port), response in responses.items()
        if not isinstance(response, SentinelView)
    ]
    detail = (
        f"{len(addresses) - len(unresponsive)} of {len(addresses)} answer. "
        f"The primary is {view.primary[0]}:{view.primary[1]}, and its replicas number {view.replica_count}"
    )
    if unresponsive:
        return HealthFinding("sentinels", "missing", f"{detail}. Start or check {', '.join(unresponsive)}")
    if not view.replica_count:
        return HealthFinding("sentinels", "missing", f"{detail}. Start one, or no failover can happen")
    return HealthFinding("sentinels", "ok", detail)
