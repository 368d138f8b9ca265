"""Starts the runs of a schedule's ticks, and records the ticks that start none.

Beat advances an interval schedule. A cron schedule is advanced by a worker, after it has started the tick's
runs, so the tick stays due through an outage, a lost message or a crash.
"""

import itertools
import logging

from neuron_core.errors import SynapseError
from synapse_workers.cron import get_next_fire_time
from synapse_workers.errors import FleetFull, RedisUnavailable
from synapse_workers.ledger import hosts, maintenance
from synapse_workers.ledger.commands import submit_run
from synapse_workers.ledger.fleet_status import MissedTicks
from synapse_workers.ledger.projects import get_scoped_name
from synapse_workers.ledger.store import LedgerStore
from synapse_workers.payloads import Payload
from synapse_workers.settings import Settings
from synapse_workers.workflow.definition import Schedule, Workflow

logger = logging.getLogger("synapse")
# After an outage, this many of the most recent cron ticks run late. Older ones are recorded as missed.
_MAX_LATE_TICKS = 10
# Bounds the work for one message. Beat sends another while a tick is due.
_MAX_TICKS_PER_MESSAGE = 10_000


def build_message_kind(schedule: Schedule, *, hosts_only: bool) -> str:
    """Return the prefix of a tick message's id. With `hosts_only`, only registered hosts get runs."""
    return ("hosts" if hosts_only else "tick") + (":cron" if schedule.cron else "")


def handle_tick_message(store: LedgerStore, settings: Settings, workflow: Workflow, message_id: str) -> int:
    """Start the runs of `workflow` for the tick message `message_id`, and return their number."""
    flags, schedule = message_id.split(":"), workflow.schedule
    inputs = (
        hosts.read_tick_inputs(store, get_scoped_name(store, workflow))
        if schedule and schedule.each_host
        else []
    )
    if not inputs and "hosts" not in flags:
        inputs = [{}]
    if "cron" not in flags:
        return sum(submit_scheduled_run(store, settings, workflow, payload) for payload in inputs)
    return _start_cron_runs(store, settings, workflow, schedule, inputs) if schedule and schedule.cron else 0


def submit_scheduled_run(
    store: LedgerStore,
    settings: Settings,
    workflow: Workflow,
    payload: Payload,
    idempotency_key: str | None = None,
) -> bool:
    """Start a run of `workflow` whose input is the schedule's `input` updated with `payload`.

    Returns:
        Whether the run was accepted. A rejection is logged, and recorded as a missed tick.

    Raises:
        FleetFull: The fleet is full, and `idempotency_key` is given, so that the caller can try again.
    """
    schedule_input = workflow.schedule.input if workflow.schedule else {}
    try:
        submit_run(store, settings, workflow, {**schedule_input, **payload}, idempotency_key)
    except SynapseError as error:
        if isinstance(error, RedisUnavailable) or (idempotency_key and isinstance(error, FleetFull)):
            raise
        logger.error("A tick of %s started no run. %s", workflow.name, error)
        missed = MissedTicks(count=1, last_due=round(store.read_clock(), 3), reason=str(error))
        maintenance.record_missed_ticks(store, workflow, missed)
        return False
    return True


def _start_cron_runs(
    store: LedgerStore, settings: Settings, workflow: Workflow, schedule: Schedule, inputs: list[Payload]
) -> int:
    """Start a run with each of `inputs` for each due tick, oldest first, and return the number of runs."""
    if (first_due_at := maintenance.read_next_tick(store, workflow, schedule)) is None:
        return 0
    # Every time but the last is due.
    times, now = [first_due_at], store.read_clock()
    while times[-1] <= now and len(times) <= _MAX_TICKS_PER_MESSAGE:
        times.append(get_next_fire_time(str(schedule.cron), times[-1], schedule.timezone))
    if (missed_count := len(times) - 1 - _MAX_LATE_TICKS) > 0:
        reason = f"After an outage, only the last {_MAX_LATE_TICKS} ticks run late."
        missed = MissedTicks(count=missed_count, last_due=times[missed_count - 1], reason=reason)
        times = times[missed_count:]
        if not maintenance.advance_schedule(store, workflow, schedule, first_due_at, times[0], missed=missed):
            return 0
        logger.error("%d ticks of %s started no run. %s", missed_count, workflow.name, reason)
    if times[-1] <= now:
        return 0
    run_count = 0
    for due_at, next_due_at in itertools.pairwise(times):
        try:
            for payload in inputs:
                key = f"synapse:tick:{due_at}:{payload.get('host', '')}"
                run_count += submit_scheduled_run(store, settings, workflow, payload, key)
        except FleetFull as error:
            logger.warning("A tick of %s is postponed. %s", workflow.name, error)
            break
        if not maintenance.advance_schedule(store, workflow, schedule, due_at, next_due_at, has_fired=True):
            break
    return run_count
