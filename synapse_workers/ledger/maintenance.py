"""Fleet-wide housekeeping by workers and beat processes: sweeps, heartbeats and schedule ticks.

The schedule functions retry through an outage. The others run periodically, so they raise `RedisUnavailable`
at once.
"""

import os
from typing import NamedTuple

from synapse_workers.ledger.fleet_status import MissedTicks, WorkerStatus
from synapse_workers.ledger.messages import get_tick_queue
from synapse_workers.ledger.projects import get_project_scope, get_scoped_name
from synapse_workers.ledger.records import RunHeader
from synapse_workers.ledger.store import LedgerStore, to_milliseconds
from synapse_workers.workflow.definition import Schedule, Workflow

# A step fails after losing this many leases, or sooner if it loses one while it runs alone in its process.
_MAX_LOST_LEASES = 20


class SweepResult(NamedTuple):
    """When the next sweep is needed, and an error message for each run or queue that could not be swept."""

    seconds_to_next_timer: float
    errors: list[str]


def run_sweep(store: LedgerStore, lease_seconds: float, *, has_retention: bool = False) -> SweepResult:
    """Run `lua/sweep.lua`, which fires due timers and recovers expired leases and lost messages.

    Args:
        store: The ledger.
        lease_seconds: The fleet's lease duration. It scales the grace period in which expired leases can be
            renewed after Redis has been unavailable.
        has_retention: Whether `SYNAPSE_RETENTION` is set. If so, runs of earlier formats keep their expiry.
    """
    args = {
        "max_lost_leases": _MAX_LOST_LEASES,
        "max_gap_ms": to_milliseconds(min(lease_seconds / 2, 2)),
        "grace_ms": to_milliseconds(min(lease_seconds, 3)),
        "has_retention": has_retention,
        "supports_info": store.supports_info,
    }
    next_timer_ms, errors = store.run_script("sweep", args, outage_timeout_seconds=0)
    return SweepResult(next_timer_ms / 1000, errors)


def report_worker(
    store: LedgerStore, worker: WorkerStatus, ttl_seconds: float, counter_increments: dict[str, float]
) -> None:
    """Record a worker's heartbeat.

    Args:
        store: The ledger.
        worker: What the worker serves.
        ttl_seconds: How long it counts as alive; 0 when it stops.
        counter_increments: The amounts to add to the fleet's counters.
    """
    args = {
        "worker_name": worker.name,
        "report_token": os.urandom(8).hex(),
        "ttl_ms": to_milliseconds(ttl_seconds),
        "counter_increments": counter_increments,
    }
    store.run_script("report_worker", args, worker.model_dump_json(), outage_timeout_seconds=0)


def pop_ended_runs(store: LedgerStore) -> list[tuple[str, RunHeader]]:
    """Remove and return the id and final header of up to 500 traced runs, for this worker to export."""
    entries = store.call_with_retry(lambda: store.redis.rpop("synapse:ended", 500), outage_timeout_seconds=0)
    # Each entry is a 20-character run id, a space and the header.
    return [(entry[:20], RunHeader.model_validate_json(entry[21:])) for entry in entries or []]


def read_nonempty_queues(store: LedgerStore) -> dict[str, str]:
    """Return the pool of each queue in `store` that contains steps."""
    return dict(
        store.call_with_retry(lambda: store.redis.hgetall("synapse:queues"), outage_timeout_seconds=0)
    )


def read_next_tick(store: LedgerStore, workflow: Workflow, schedule: Schedule) -> float | None:
    """Return the Unix time at which `schedule` of `workflow` fires next, or None if none is stored."""
    time_ms = store.call_with_retry(lambda: store.redis.get(_get_schedule_key(store, workflow, schedule)))
    return int(time_ms) / 1000 if time_ms else None


def advance_schedule(
    store: LedgerStore,
    workflow: Workflow,
    schedule: Schedule,
    expected_tick_at: float | None,
    next_tick_at: float,
    *,
    has_fired: bool = False,
    message_kind: str | None = None,
    missed: MissedTicks | None = None,
) -> bool:
    """Set a schedule's next tick by compare-and-swap, and optionally send a tick message.

    Args:
        store: The ledger.
        workflow: The scheduled workflow.
        schedule: Its schedule.
        expected_tick_at: The result of `read_next_tick`.
        next_tick_at: The Unix time of the next tick.
        has_fired: Record the current time as that of the workflow's last tick.
        message_kind: If given, a tick message is sent whose id starts with this text.
        missed: The ticks to add to the workflow's missed ticks.

    Returns:
        False if another process has already advanced the schedule, in which case nothing is changed.
    """
    args = {
        "schedule_key": _get_schedule_key(store, workflow, schedule),
        "expected_tick_at": str(to_milliseconds(expected_tick_at)) if expected_tick_at else "",
        "next_tick_at": to_milliseconds(next_tick_at),
        "workflow": get_scoped_name(store, workflow),
        "queue": get_tick_queue(workflow, get_project_scope(store, workflow)),
        "has_fired": has_fired,
        "message_kind": message_kind,
        "missed": missed and missed.model_dump(),
    }
    return bool(store.run_script("advance_schedule", args))


def record_missed_ticks(store: LedgerStore, workflow: Workflow, missed: MissedTicks) -> None:
    """Add `missed` to the missed ticks of `workflow`, which `synapse status` shows."""
    store.run_script(
        "advance_schedule", {"workflow": get_scoped_name(store, workflow), "missed": missed.model_dump()}
    )


def _get_schedule_key(store: LedgerStore, workflow: Workflow, schedule: Schedule) -> str:
    zone_suffix = f" {schedule.timezone}" if schedule.timezone else ""
    return f"synapse:tick:{get_scoped_name(store, workflow)}:{schedule.cron or schedule.every}{zone_suffix}"
