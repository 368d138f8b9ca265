"""Reads the fleet's workers, queues, pauses and counters, for `synapse status`, the console and metrics.

The models' field names are JSON fields of the HTTP API, and `WorkerStatus` is also stored in Redis.
"""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict

from synapse_workers.ledger.memory_forecast import MemoryForecast, read_memory_forecast
from synapse_workers.ledger.store import LedgerStore

_MAX_LISTED_SIGNALS = 50


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True)


class WorkerStatus(_FrozenModel):
    """What a live worker serves.

    Attributes:
        versions: The versions of its workflow files.
        storage_format: The format that it writes, or None if that is earlier than 3.
    """

    name: str
    workflows: list[str]
    pools: list[str]
    queues: list[str]
    versions: list[str] = []
    storage_format: int | None = None


class QueueStatus(_FrozenModel):
    """A queue that contains steps.

    Attributes:
        depth: The number of unclaimed steps.
        oldest_seconds: How long the oldest of them has been queued.
        served: Whether a live worker consumes the queue.
    """

    name: str
    pool: str
    depth: int
    oldest_seconds: float
    served: bool


class Pause(_FrozenModel):
    """A paused role, or a whole paused workflow if `role` is None. `since` is a Unix time."""

    workflow: str
    role: str | None
    since: float

    @property
    def name(self) -> str:
        """The name of what is paused: "WORKFLOW.ROLE" or "WORKFLOW"."""
        return f"{self.workflow}.{self.role}" if self.role else self.workflow


class KeptSignals(_FrozenModel):
    """The buffered signals with one name and key, which no step has consumed."""

    workflow: str
    name: str
    key: str
    count: int
    oldest_seconds: float


class ExpiredSignals(_FrozenModel):
    """The buffered signals that `keep` has deleted, with the name and the Unix time of the last expiry."""

    count: int
    last_name: str
    last_expired: float


class MissedTicks(_FrozenModel):
    """The ticks of a schedule that started no run, with the Unix time and the `reason` of the last one."""

    count: int
    last_due: float
    reason: str


class Status(_FrozenModel):
    """A snapshot of the fleet.

    Attributes:
        runs: The number of runs with each status.
        dead_letters: The number of failed runs.
        ticks: For each scheduled workflow, the seconds since its last tick.
        held: For each "WORKFLOW.ROLE", the number of steps that a pause or a limit keeps out of its queue.
        signals: The oldest buffered signals.
        signal_keys: The number of combinations of name and key that have buffered signals.
        missed_ticks: For each scheduled workflow that has any, the ticks that started no run.
        memory: When Redis will be full, or None if it does not report its memory use.
        expired_signals: For each workflow that has any, the buffered signals that expired unconsumed.
    """

    workers: list[WorkerStatus]
    queues: list[QueueStatus]
    runs: dict[str, int]
    dead_letters: int
    ticks: dict[str, float]
    paused: list[Pause] = []
    held: dict[str, int] = {}
    signals: list[KeptSignals] = []
    signal_keys: int = 0
    missed_ticks: dict[str, MissedTicks] = {}
    memory: MemoryForecast | None = None
    expired_signals: dict[str, ExpiredSignals] = {}


def read_pauses(store: LedgerStore) -> list[Pause]:
    """Return the current pauses in `store`, sorted by name."""
    times_by_name = json.loads(store.call_with_retry(lambda: store.redis.get("synapse:paused")) or "{}")
    entries = ((name.partition("."), int(time_ms) / 1000) for name, time_ms in sorted(times_by_name.items()))
    return [
        Pause(workflow=workflow, role=role or None, since=since) for (workflow, _, role), since in entries
    ]


def read_workers(store: LedgerStore) -> list[WorkerStatus]:
    """Return the latest status of each worker whose last report to `store` has not expired."""
    now_ms = store.read_clock() * 1000
    texts = store.call_with_retry(lambda: store.redis.zrangebyscore("synapse:workers", f"({now_ms}", "+inf"))
    workers = map(WorkerStatus.model_validate_json, texts)
    return list({worker.name: worker for worker in workers}.values())


def read_status(store: LedgerStore) -> Status:
    """Return a snapshot of the fleet that uses `store`. The reads are not atomic."""
    workers, now = read_workers(store), store.read_clock()
    served_queues = {queue for worker in workers for queue in worker.queues}
    pools_by_queue = store.call_with_retry(lambda: store.redis.hgetall("synapse:queues"))
    statuses = ("running", "waiting", "completed", "failed", "cancelled")

    def read_counts() -> Any:
        pipeline = store.redis.pipeline(transaction=False)
        pipeline.hgetall("synapse:ticks").hgetall("synapse:held").zcard("synapse:mailboxes")
        pipeline.hgetall("synapse:missed").hgetall("synapse:expired:signals")
        for status in statuses:
            pipeline.zcard(f"synapse:runs:{status}")
        for name in pools_by_queue:
            pipeline.zcard(f"synapse:sent:{name}").zrange(f"synapse:sent:{name}", 0, 0, withscores=True)
        return iter(pipeline.execute())

    replies = store.call_with_retry(read_counts)
    tick_ages = {name: max(now - int(time_ms) / 1000, 0) for name, time_ms in next(replies).items()}
    held_counts, signal_key_count = dict(sorted(next(replies).items())), next(replies)
    missed_ticks = {name: MissedTicks.model_validate_json(text) for name, text in next(replies).items()}
    expired_signals = {name: ExpiredSignals.model_validate_json(text) for name, text in next(replies).items()}
    run_counts = {status: next(replies) for status in statuses}
    # Two replies remain for each queue.
    queues = [
        QueueStatus(
            name=name,
            pool=pool,
            depth=depth,
            oldest_seconds=max(now - oldest[0][1] / 1000, 0),
            served=name in served_queues,
        )
        for (name, pool), depth, oldest in zip(pools_by_queue.items(), replies, replies, strict=True)
        if oldest
    ]
    queues.sort(key=lambda queue: queue.name)
    return Status(
        workers=workers,
        queues=queues,
        runs=run_counts,
        dead_letters=run_counts["failed"],
        ticks=tick_ages,
        paused=read_pauses(store),
        held=held_counts,
        signals=_read_buffered_signals(store, now) if signal_key_count else [],
        signal_keys=signal_key_count,
        missed_ticks=missed_ticks,
        memory=read_memory_forecast(store),
        expired_signals=expired_signals,
    )


def select_projects(status: Status, scoped_names: list[str]) -> Status:
    """Return `status` with `scoped_names` unscoped, and without other projects' workflows of those names."""
    plain_names = {scoped_name.rpartition("/")[2] for scoped_name in scoped_names}

    def get_visible_name(stored_name: str) -> str | None:
        workflow_name = stored_name.partition(".")[0]
        if workflow_name in scoped_names:
            return stored_name.rpartition("/")[2]
        return None if workflow_name.rpartition("/")[2] in plain_names else stored_name

    selected_fields: dict[str, Any] = {}
    for field in ("paused", "signals"):
        selected_fields[field] = [
            entry.model_copy(update={"workflow": name})
            for entry in getattr(status, field)
            if (name := get_visible_name(entry.workflow))
        ]
    for field in ("ticks", "missed_ticks", "held", "expired_signals"):
        selected_fields[field] = {
            name: value for key, value in getattr(status, field).items() if (name := get_visible_name(key))
        }
    return status.model_copy(update=selected_fields)


def _read_buffered_signals(store: LedgerStore, now: float) -> list[KeptSignals]:
    oldest_buffers = store.call_with_retry(
        lambda: store.redis.zrange("synapse:mailboxes", 0, _MAX_LISTED_SIGNALS - 1, withscores=True)
    )

    def read_lengths() -> Any:
        pipeline = store.redis.pipeline(transaction=False)
        for subject, _ in oldest_buffers:
            pipeline.llen(f"synapse:mail:{subject}")
        return pipeline.execute()

    buffers = []
    for (subject, sent_at_ms), count in zip(oldest_buffers, store.call_with_retry(read_lengths), strict=True):
        _, workflow, name, key = subject.split(":", 3)
        age = max(now - sent_at_ms / 1000, 0)
        buffers.append(KeptSignals(workflow=workflow, name=name, key=key, count=count, oldest_seconds=age))
    return buffers


def read_counters(store: LedgerStore) -> dict[tuple[str, ...], float]:
    """Return the fleet's counters in `store` by (name, *label values). `runtime/metrics.py` lists them."""
    counters = store.call_with_retry(lambda: store.redis.hgetall("synapse:metrics"))
    return {tuple(json.loads(key)): float(value) for key, value in counters.items()}
