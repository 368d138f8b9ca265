"""The scheduler for Celery beat. Redis stores each schedule's next tick, so several beats send it only once.

A tick is a message that makes a worker start the workflow's scheduled runs.
"""

import math
from typing import Any

from celery.beat import Scheduler

from neuron_core.errors import UsageError
from synapse_workers.cron import get_next_fire_time
from synapse_workers.ledger import maintenance
from synapse_workers.ledger.store import LedgerStore
from synapse_workers.worker.scheduled_runs import build_message_kind, submit_scheduled_run
from synapse_workers.workflow.definition import Schedule, Workflow


def get_schedules(app: Any) -> list[tuple[Workflow, Schedule]]:
    """Return each scheduled workflow of the `SynapseApp` `app`. Its `every` option overrides all schedules.

    Raises:
        UsageError: No workflow has a schedule.
    """
    override = app.options.every and Schedule(every=app.options.every)
    workflows_by_name = {workflow.name: workflow for workflow in app.registry.root_workflows}
    schedules = [
        (workflow, override or workflow.schedule)
        for workflow in workflows_by_name.values()
        if override or workflow.schedule
    ]
    if not schedules:
        raise UsageError('No workflow has a schedule. Add one, such as schedule = "15s".')
    return schedules


def compute_next_tick(schedule: Schedule, due_at: float | None, now: float) -> tuple[bool, float]:
    """Decide whether a schedule fires now, and when it is next due.

    Args:
        schedule: An interval or a cron schedule.
        due_at: The Unix time at which it was due, or None at the first call. An interval then fires at once.
        now: The current Unix time.

    Returns:
        Whether it fires, and the next `due_at`. Overdue ticks fire as one.
    """
    if due_at is not None and now < due_at:
        return False, due_at
    if schedule.every:
        # An interval keeps its phase, unless the tick is more than half an interval late.
        return True, (due_at if due_at and now < due_at + schedule.every / 2 else now) + schedule.every
    next_due_at = get_next_fire_time(str(schedule.cron), now, schedule.timezone)
    return due_at is not None, next_due_at


def send_due_tick(store: LedgerStore, workflow: Workflow, schedule: Schedule, *, hosts_only: bool) -> float:
    """Send a tick message if `schedule` of `workflow` is due, and return the seconds until its next tick.

    A cron schedule stays due until a worker advances it, so each call until then replaces the message. With
    `hosts_only`, the message starts runs only for registered hosts.
    """
    due_at, now = maintenance.read_next_tick(store, workflow, schedule), store.read_clock()
    should_fire, next_due_at = compute_next_tick(schedule, due_at, now)
    if next_due_at != due_at:
        maintenance.advance_schedule(
            store,
            workflow,
            schedule,
            due_at,
            due_at if schedule.cron and due_at else next_due_at,
            has_fired=not schedule.cron,
            message_kind=build_message_kind(schedule, hosts_only=hosts_only) if should_fire else None,
        )
    return next_due_at - now


class LedgerScheduler(Scheduler):  # type: ignore[misc]
    """Sends the ticks of the app's workflows, by Redis's clock.

    A beat with the `input` option also starts runs of its own with that input, regardless of other beats. Its
    shared ticks then start runs only for registered hosts.
    """

    def setup_schedule(self) -> None:
        self._schedules = get_schedules(self.app)
        self._store = LedgerStore(self.app.redis_url, outage_timeout_seconds=math.inf)
        self._local_due_times: dict[str, float] = {}

    def tick(self, *_: Any, **__: Any) -> float:
        """Fire the schedules that are due, and return the seconds that beat may sleep."""
        delays, has_input = [1.0], self.app.options.input is not None
        for workflow, schedule in self._schedules:
            delays.append(send_due_tick(self._store, workflow, schedule, hosts_only=has_input))
            if has_input:
                delays.append(self._advance_local_schedule(workflow, schedule))
        return min(delays)

    def _advance_local_schedule(self, workflow: Workflow, schedule: Schedule) -> float:
        now = self._store.read_clock()
        should_fire, next_due_at = compute_next_tick(schedule, self._local_due_times.get(workflow.name), now)
        self._local_due_times[workflow.name] = next_due_at
        if should_fire:
            submit_scheduled_run(self._store, self.app.registry.settings, workflow, self.app.options.input)
        return next_due_at - now
