"""The host registry of scheduled workflows. With `each_host`, every tick starts one run for each host."""

import json

from synapse_workers.ledger.store import LedgerStore, to_milliseconds
from synapse_workers.payloads import Payload, serialize_payload


def register_host(store: LedgerStore, workflow: str, host: str, payload: Payload) -> None:
    """Add `host` to `workflow`, with `payload` as the input of its runs. Registering again replaces it.

    Raises:
        InvalidInput: `payload` is not a valid JSON payload.
    """
    payload_json = serialize_payload(payload, None, "A host's input")
    store.call_with_retry(lambda: store.redis.hset(f"synapse:hosts:{workflow}", host, payload_json))


def unregister_host(store: LedgerStore, workflow: str, host: str) -> None:
    """Remove `host` from `workflow`, if it is registered."""
    store.call_with_retry(lambda: store.redis.hdel(f"synapse:hosts:{workflow}", host))


def set_shared_input(store: LedgerStore, workflow: str, payload: Payload | None, ttl_seconds: float) -> None:
    """Add `payload` to the input of every host of `workflow` for `ttl_seconds`, replacing any earlier one.

    Raises:
        InvalidInput: `payload` is not a valid JSON payload.
    """
    payload_json = serialize_payload(payload or {}, None, "The shared input")
    ttl_ms = max(to_milliseconds(ttl_seconds), 1)
    store.call_with_retry(lambda: store.redis.set(f"synapse:shared:{workflow}", payload_json, px=ttl_ms))


def read_tick_inputs(store: LedgerStore, workflow: str) -> list[Payload]:
    """Return a run input for each host of `workflow`: the shared input, the host's own, and its `host`."""
    shared_input = json.loads(
        store.call_with_retry(lambda: store.redis.get(f"synapse:shared:{workflow}")) or "{}"
    )
    return [
        {**shared_input, **host_input, "host": host}
        for host, host_input in read_hosts(store, workflow).items()
    ]


def read_hosts(store: LedgerStore, workflow: str) -> dict[str, Payload]:
    """Return the registered hosts of `workflow`, each with its input."""
    inputs_by_host = store.call_with_retry(lambda: store.redis.hgetall(f"synapse:hosts:{workflow}"))
    return {host: json.loads(text) for host, text in inputs_by_host.items()}
