"""`TestClient`: a client that runs workflows inside a test, on fakeredis and a simulated clock."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from neuron_core.errors import UsageError
from neuron_core.models import ChatRequest
from synapse_workers.client.sync_client import Client, WorkflowSource
from synapse_workers.durations import parse_duration
from synapse_workers.embedded.memory_only import MemoryOnlyGuard
from synapse_workers.payloads import Payload
from synapse_workers.runs import OPEN_STATUSES, Event, Run
from synapse_workers.settings import Settings
from synapse_workers.testing.fleet import DrainingStore, InProcessFleet
from synapse_workers.testing.script import Script, ScriptedReply, ScriptMismatch
from synapse_workers.workflow.definition import Schedule, Workflow


class TestClient(Client):
    """Runs workflows in this process, with the same executor and ledger scripts as a real fleet.

    Each method returns once nothing more can happen without a person, a signal or the passing of time.

    Args:
        replies: The replies of each role's model, in order, keyed by `ROLE` or `WORKFLOW.ROLE`.
        calls: Stubs that replace roles' functions, under the same keys. `ROLE.TOOL` replaces a tool.
        now: The initial time of the clock, which only `advance` and `wait` move. By default, the real time.
        context_tokens: The context window that the models' servers report. By default they report none, so
            a role has its own `context_tokens`, or 4,096, as on a worker.
    """

    __test__ = False  # Stops pytest from collecting this class because of its name.

    def __init__(
        self,
        *,
        replies: Mapping[str, Sequence[ScriptedReply]] | None = None,
        calls: Mapping[str, Callable[..., Any]] | None = None,
        now: datetime | None = None,
        context_tokens: int | None = None,
    ) -> None:
        # The settings are not read from the environment, which may name a real fleet and a real model.
        self._settings, self.embedded = Settings(model="compatible:scripted"), True
        self._script = Script(replies or {}, calls or {}, context_tokens)
        self._fleet = InProcessFleet(self._settings, self._script, now.timestamp() if now else time.time())
        self._store, self._exit_stack = DrainingStore(self._fleet), contextlib.ExitStack()
        self._exit_stack.callback(self._fleet.close)
        self._guard = MemoryOnlyGuard(self._store, is_enabled=False)

    def __exit__(self, *exception: object) -> None:
        try:
            self.close()
        except ScriptMismatch as mismatch:
            if not isinstance(failure := exception[1], BaseException):
                raise
            # The mismatch may be the cause of the test's own exception, so it is attached to it instead of
            # replacing it.
            failure.add_note(str(mismatch))

    def close(self) -> None:
        """Close the client.

        Raises:
            ScriptMismatch: If a reply is unused, or a key of `replies` or `calls` matches nothing.
        """
        super().close()
        if unused := list(self._script.describe_unused_entries(self._fleet.registry.workflows.values())):
            raise ScriptMismatch("\n".join(unused))

    @property
    def now(self) -> datetime:
        """The time on the simulated clock."""
        return datetime.fromtimestamp(self._fleet.server.microseconds // 1000 / 1000, UTC)

    @property
    def requests(self) -> Mapping[str, list[ChatRequest]]:
        """The requests that each role's model has received, under the keys of `replies`."""
        return self._script.requests

    def advance(self, duration: str | float | timedelta) -> None:
        """Move the clock forward by `duration`, such as "3d", firing each deadline, timer and retry in order.

        Raises:
            UsageError: If `duration` is invalid.
        """
        try:
            seconds = parse_duration(
                duration.total_seconds() if isinstance(duration, timedelta) else duration
            )
        except ValueError as error:
            raise UsageError(f"{error}.") from None
        self._fleet.advance_clock(self._fleet.server.now + seconds)

    def wait(self, run_id: str, timeout: float | None = None) -> Run:
        """Move the clock forward until the run `run_id` has ended, and return the run.

        Raises:
            TimeoutError: If it is still open after `timeout` simulated seconds, or no timer remains.
        """
        fleet = self._fleet
        fleet.advance_clock(
            math.inf if timeout is None else fleet.server.now + timeout,
            lambda: (
                self.get(run_id).status not in OPEN_STATUSES
                or (timeout is None and not fleet.get_next_timer())
            ),
        )
        if (run := self.get(run_id)).status in OPEN_STATUSES:
            detail = ", and no time will end it" if timeout is None else f" after {timeout:g} s"
            raise TimeoutError(f"Run {run_id} is still {run.status}{detail}.")
        return run

    def events(self, run_id: str, after: int = 0, *, follow: bool = True) -> Iterator[Event]:
        """Yield the events of `run_id` after the id `after`, and with `follow` those the caller causes."""
        while events := list(super().events(run_id, after, follow=False)):
            yield from events
            if not follow:
                return
            after = events[-1].id

    def watch(self, workflow: WorkflowSource) -> Iterator[Run]:
        """Yield each run of `workflow` that ends after this call, and stop when no further run has ended."""
        name = self._resolve_workflow(workflow).name

        def list_ended_run_ids() -> list[str]:
            runs = [run for run in self.browse(workflows=[name]) if run.ended]
            return [run.run_id for run in sorted(runs, key=lambda run: (run.ended, run.cursor))]

        def iter_new_runs(seen_ids: set[str]) -> Iterator[Run]:
            while new_ids := [run_id for run_id in list_ended_run_ids() if run_id not in seen_ids]:
                seen_ids.update(new_ids)
                yield from map(self.get, new_ids)

        return iter_new_runs(set(list_ended_run_ids()))

    def get_counters(self) -> dict[tuple[str, ...], float]:
        self._fleet.flush_metrics()
        return super().get_counters()

    def start_worker(
        self,
        *workflows: WorkflowSource,
        pools: Sequence[str] = (),
        roles: Sequence[str] = (),
        host: str | None = None,
        beat: bool = False,
        every: float | None = None,
        input: Payload | None = None,
        check: bool = True,
    ) -> None:
        """Register `workflows` and, with `beat`, start their scheduled runs as the clock advances.

        Every role is served without this call, so `pools`, `roles` and `host` are ignored. `every` replaces
        each schedule with an interval in seconds, and `input` is passed to the scheduled runs. `check` is
        also ignored, so that a test can run a workflow that has errors.
        """
        for workflow in map(self._resolve_workflow, workflows):
            if beat and (schedule := Schedule(every=every) if every else workflow.schedule):
                self._fleet.add_schedule(workflow, schedule, input or {})
        self._fleet.run_until_idle()

    def _resolve_workflow(self, workflow: WorkflowSource) -> Workflow:
        loaded = super()._resolve_workflow(workflow)
        self._fleet.registry.add_workflows([loaded])
        return loaded
