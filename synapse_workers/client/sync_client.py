"""`Client`, the blocking API for submitting, inspecting and controlling runs.

It is a facade over the ledger, the record of all runs in Redis. It executes no steps itself: workers do.
"""

import atexit
import contextlib
import math
import time
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Self, Unpack

from pydantic import BaseModel

from neuron_core import Exchange
from neuron_core.errors import UsageError
from synapse_workers.client import bulk
from synapse_workers.client.approvals import ApprovalAnswer, submit_answer
from synapse_workers.embedded.memory_only import MemoryOnlyGuard
from synapse_workers.embedded.store import open_embedded_store
from synapse_workers.errors import UnknownRun
from synapse_workers.ledger import commands, conversations, hosts, pauses, queries, search, signals
from synapse_workers.ledger.event_feed import EventFeed
from synapse_workers.ledger.fleet_status import Pause, Status, read_counters, read_status, select_projects
from synapse_workers.ledger.idempotency import IdempotencyKey
from synapse_workers.ledger.projects import get_scoped_name, is_embedded_url
from synapse_workers.ledger.status_changes import StatusChangeSubscription
from synapse_workers.ledger.store import LedgerStore
from synapse_workers.ledger.users import User, UserRepository
from synapse_workers.ledger.versions import MigrationPlanner, resolve_embedded_name
from synapse_workers.ledger.watcher import POLL_INTERVAL_SECONDS
from synapse_workers.loading import load_workflow
from synapse_workers.payloads import Payload
from synapse_workers.run_filters import RunFilter, RunFilterOptions
from synapse_workers.runs import OPEN_STATUSES, BulkResult, Event, Link, Run, RunStatus, RunSummary
from synapse_workers.settings import Settings, reveal_secret
from synapse_workers.traceparent import resolve_traceparent
from synapse_workers.worker.options import WorkerOptions
from synapse_workers.worker.supervisor import ChildWorker
from synapse_workers.workflow.definition import Workflow

# A loaded workflow, or the path of its TOML file.
type WorkflowSource = Workflow | str | Path
# The name of one workflow, the names of several, or None for all workflows.
type WorkflowNames = str | Collection[str] | None


class Client:
    """A thread-safe connection to a fleet's Redis, or to the embedded Redis.

    Use it in a `with` block: closing it stops the workers that it started. Any method raises
    `RedisUnavailable` if an outage lasts longer than `patience`.

    A `workflow` argument is a `Workflow` or the path of its file, unless the method says otherwise. A request
    that is repeated with the same `idempotency_key` takes effect once. A number is taken as text. A key that
    is blank, or that was used for a different request, raises `UsageError`.

    Attributes:
        embedded: Whether the client uses the embedded Redis, where the application usually has to call
            `start_worker`.
    """

    def __init__(
        self, redis_url: str | None = None, *, patience: float = 300, ephemeral: bool = False
    ) -> None:
        """Connect to Redis.

        Args:
            redis_url: The fleet's Redis. The default is `SYNAPSE_REDIS_URL`, or else the embedded Redis,
                which is started if necessary.
            patience: How many seconds each call keeps retrying during a Redis outage.
            ephemeral: Whether its runs and state may be lost when the process exits. If not, and no
                Redis server is installed, a request whose effect would be lost raises `UsageError`.

        Raises:
            RedisUnavailable: Redis is unreachable or rejects the password.
            UsageError: `redis_url` or a `SYNAPSE_*` variable is invalid.
        """
        self._settings = Settings.load(redis_url)
        url = reveal_secret(self._settings.redis_url)
        self.embedded = url is None
        with contextlib.ExitStack() as stack:
            data_directory = self._settings.home
            self._store = (
                LedgerStore(url, patience)
                if url
                else stack.enter_context(open_embedded_store(data_directory, patience))
            )
            stack.callback(self._store.redis.close)
            # A role's own client gets the embedded Redis's URL from its worker's environment.
            is_guarded = redis_url is None and not (self.is_durable or ephemeral)
            self._guard = MemoryOnlyGuard(self._store, is_enabled=is_guarded)
            if is_guarded:
                atexit.register(self.close)
                stack.callback(atexit.unregister, self.close)
            self._exit_stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        if any(exception_info):
            self._exit_stack.close()
        else:
            self.close()

    def close(self) -> None:
        """Stop the workers that `start_worker` started, and release the connection to Redis.

        On a machine without a Redis server, it first waits for the runs that this client started.
        """
        with self._exit_stack:
            self._guard.wait_for_runs()

    @property
    def is_durable(self) -> bool:
        """False if no Redis server is installed, so that embedded mode has runs only in memory."""
        return self._store.supports_info or not is_embedded_url(self._store.url)

    def require_durable_storage(self, subject: str) -> None:
        """Raise `UsageError`, which names `subject` and the install command, if there is no Redis server."""
        self._guard.require_server(subject)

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
        """Start a worker in a child process, which is restarted after a crash and stopped by `close`.

        Args:
            *workflows: The workflows to serve. Each must have been loaded from a file.
            pools: The pools to serve. By default, all.
            roles: The roles to serve. By default, all.
            host: The worker's name for roles that are pinned to a host. By default, the machine's name.
            beat: Whether the worker also runs the workflows' schedules.
            every: With `beat`, the interval in seconds to use instead of the schedules' own.
            input: With `beat`, the input of the runs that this scheduler starts, independently of other
                schedulers.
            check: Whether to check the workflows first. Pass False only to finish runs on a file with errors.

        Raises:
            UsageError: No workflow is given, a workflow has no file, an option is invalid, or the check finds
                an error.
        """
        options = WorkerOptions.for_workflows(
            workflows, pools=pools, roles=roles, host=host, beat=beat, every=every, input=input, check=check
        )
        if beat:
            self._guard.require_server("a schedule")
        child_worker = ChildWorker(options, self._store.url)
        self._exit_stack.callback(child_worker.stop)
        child_worker.start()
        if self.embedded and not (pools or roles):
            for workflow in workflows:
                self._guard.add_served_workflow(self._resolve_workflow(workflow))

    def submit(
        self,
        workflow: WorkflowSource,
        input: Payload | BaseModel | None = None,
        *,
        idempotency_key: IdempotencyKey | None = None,
        traceparent: str | None = None,
    ) -> str:
        """Start a run, without waiting for it to end.

        Args:
            workflow: The workflow to run.
            input: The run's input. By default, an empty object.
            idempotency_key: If a stored run of this workflow was started with the same key, no new run is
                started.
            traceparent: The W3C trace context that the run's trace continues. By default, this process's
                current span.

        Returns:
            The id of the new run, or of the earlier run that has this `idempotency_key`.

        Raises:
            InvalidInput: `input` is too large, is not a JSON object, or does not match the workflow's schema.
            FleetFull: The backlog or Redis's memory is at its limit.
        """
        payload, caller_traceparent = {} if input is None else input, resolve_traceparent(traceparent)
        resolved_workflow = self._resolve_workflow(workflow)
        self._guard.validate_start(resolved_workflow, has_key=idempotency_key is not None)
        run_id = commands.submit_run(
            self._store, self._settings, resolved_workflow, payload, idempotency_key, caller_traceparent
        )
        self._guard.track_run(run_id)
        return run_id

    def get(self, run_id: str, *, payloads: bool = True) -> Run:
        """Return the current state of a run.

        Args:
            run_id: The id that `submit` returned.
            payloads: If False, the input is empty and no output is read, so large payloads cost nothing.

        Raises:
            UnknownRun: The run does not exist or has expired.
        """
        return queries.StoredRun(self._store, run_id, include_payloads=payloads).to_run()

    def get_summaries(self, run_ids: Sequence[str]) -> list[RunSummary]:
        """Read the summaries of `run_ids` in one request. Runs that do not exist are omitted."""
        return queries.read_summaries(self._store, run_ids)

    def get_trace(self, run_id: str) -> tuple[Run, Workflow, list[Link]]:
        """Return the run `run_id`, the workflow version that it is pinned to, and the data flow between its
        steps.

        Raises:
            UnknownRun: The run does not exist or has expired.
        """
        stored_run = queries.StoredRun(self._store, run_id)
        workflow = queries.read_definition(self._store, stored_run.header.version)
        return stored_run.to_run(), workflow, stored_run.build_links(workflow)

    def wait(self, run_id: str, timeout: float | None = None) -> Run:
        """Block until a run has completed, failed or been cancelled, and return it.

        Args:
            run_id: The id that `submit` returned.
            timeout: The maximum wait in seconds, or None for no limit.

        Raises:
            TimeoutError: The run is still open after `timeout` seconds. It is not cancelled.
            UnknownRun: The run does not exist or has expired.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with contextlib.closing(StatusChangeSubscription(self._store)) as subscription:
            while (status := queries.read_summary(self._store, run_id).status) in OPEN_STATUSES:
                if (remaining_seconds := deadline - time.monotonic()) <= 0:
                    raise TimeoutError(f"Run {run_id} is still {status} after {timeout:g} s.")
                new_statuses = (
                    change.status
                    for change in subscription.listen_for(min(remaining_seconds, 1))
                    if change.run_id == run_id
                )
                # "completed" is final. Any other status is read again, because a retry can reopen a failed
                # run.
                if next(new_statuses, None) == "completed":
                    break
        return self.get(run_id)

    def events(self, run_id: str, after: int = 0, *, follow: bool = True) -> Iterator[Event]:
        """Yield a run's events in order.

        Args:
            run_id: The id that `submit` returned.
            after: Only events with a greater id are yielded.
            follow: Whether to also yield each new event until the run ends. That includes `text_delta`
                events, which are not stored and repeat the id of the preceding event.

        Raises:
            UnknownRun: The run does not exist or has expired.
        """
        if not follow:
            queries.read_summary(self._store, run_id)  # Raises UnknownRun if there is no such run.
            yield from queries.read_events(self._store, run_id, after)
            return
        feed = EventFeed(self._store, run_id, after)
        yield from feed.read_new_events()
        while feed.is_open:
            time.sleep(POLL_INTERVAL_SECONDS)
            yield from feed.read_new_events()

    def watch(self, workflow: WorkflowSource) -> Iterator[Run]:
        """Return an endless iterator of the runs of `workflow` that end after this call.

        Runs that end during a Redis outage are missed.
        """
        name, subscription = self._resolve_workflow(workflow).name, StatusChangeSubscription(self._store)

        def iter_ended_runs() -> Iterator[Run]:
            with contextlib.closing(subscription):
                while True:
                    for change in subscription.listen_for(60):
                        if change.workflow == name and change.status not in OPEN_STATUSES:
                            with contextlib.suppress(UnknownRun):
                                yield self.get(change.run_id)

        return iter_ended_runs()

    def runs(
        self,
        status: RunStatus | None = None,
        workflow: str | None = None,
        limit: int = 20,
        before: str | None = None,
        **filters: Unpack[RunFilterOptions],
    ) -> list[Run]:
        """Return one page of matching runs, newest first.

        Args:
            status: The status to match, or None for any.
            workflow: The name of the workflow to match, or None for any.
            limit: The maximum number of runs.
            before: The id of the last run of the previous page.
            **filters: Further conditions. See `RunFilterOptions`.

        Raises:
            UnknownRun: The run `before` does not exist or has expired.
            UsageError: A filter is unknown or invalid.
        """
        cursor = before and queries.read_summary(self._store, before).cursor
        return list(islice(self._load_runs(self.browse(status, workflow, cursor, **filters)), max(limit, 0)))

    def browse(
        self,
        status: RunStatus | None = None,
        workflows: WorkflowNames = None,
        cursor: str | None = None,
        **filters: Unpack[RunFilterOptions],
    ) -> Iterator[RunSummary]:
        """Iterate over the summaries of all matching runs, newest first, without reading their payloads.

        Args:
            status: The status to match, or None for any.
            workflows: The name or names of the workflows to match, or None for any.
            cursor: The `cursor` of a summary. Iteration resumes after that run.
            **filters: Further conditions. See `RunFilterOptions`.

        Raises:
            UsageError: A filter is unknown or invalid.
        """
        return search.find_runs(self._store, RunFilter.from_arguments(status, workflows, filters), cursor)

    def count(
        self,
        status: RunStatus | None = None,
        workflow: WorkflowNames = None,
        **filters: Unpack[RunFilterOptions],
    ) -> int:
        """Count the runs that match `status`, `workflow` and `filters`, which are as for `browse`."""
        return search.count_runs(self._store, RunFilter.from_arguments(status, workflow, filters))

    def export(
        self,
        status: RunStatus | None = None,
        workflow: WorkflowNames = None,
        **filters: Unpack[RunFilterOptions],
    ) -> Iterator[Payload]:
        """Iterate over matching runs, newest first, as dictionaries that also have their `events`.

        `status`, `workflow` and `filters` select the runs, as for `browse`.
        """
        return search.export_runs(self._store, RunFilter.from_arguments(status, workflow, filters))

    def cancel(self, run_id: str, *, idempotency_key: IdempotencyKey | None = None) -> None:
        """Cancel the run `run_id`. Side effects that it has already caused are not undone.

        Raises:
            UnknownRun: The run does not exist or has expired.
            WrongState: The run has already ended.
        """
        commands.cancel_run(self._store, run_id, idempotency_key)

    def retry(
        self, run_id: str, *, latest: bool = False, idempotency_key: IdempotencyKey | None = None
    ) -> None:
        """Resume a failed run from the step that failed.

        Args:
            run_id: The id that `submit` returned.
            latest: Whether to migrate the run to the newest version of its workflow first.
            idempotency_key: Makes a repeat of this request have no further effect.

        Raises:
            UnknownRun: The run does not exist or has expired.
            WrongState: The run has no failed step, cannot be migrated, or is a child whose failure its parent
                has handled.
        """
        migrations = MigrationPlanner(self._store, load_workflow).plan_migrations(run_id) if latest else []
        commands.retry_run(self._store, run_id, idempotency_key, migrations, latest=latest)

    def cancel_all(
        self,
        status: RunStatus | None = None,
        workflow: WorkflowNames = None,
        *,
        dry_run: bool = False,
        as_of: float | None = None,
        **filters: Unpack[RunFilterOptions],
    ) -> BulkResult:
        """Cancel every open run that matches.

        Args:
            status: "running" or "waiting", or None for both.
            workflow: The name or names of the workflows to match, or None for any.
            dry_run: Whether to only count the runs.
            as_of: Runs that started after this time are excluded. Pass a dry run's `as_of` to affect only the
                runs that it counted.
            **filters: Further conditions. See `RunFilterOptions`.

        Returns:
            The counts, and the reason for each run that was skipped.

        Raises:
            UsageError: `status` is not an open status, or a filter is unknown or invalid.
        """
        return bulk.cancel_all(
            self._store, RunFilter.from_arguments(status, workflow, filters), as_of, dry_run=dry_run
        )

    def retry_all(
        self,
        status: RunStatus | None = None,
        workflow: WorkflowNames = None,
        *,
        latest: bool = False,
        dry_run: bool = False,
        as_of: float | None = None,
        **filters: Unpack[RunFilterOptions],
    ) -> BulkResult:
        """Retry every failed run that matches.

        Args:
            status: "failed" or None, which are equivalent.
            workflow: The name or names of the workflows to match, or None for any.
            latest: Whether to migrate each run to the newest version of its workflow first.
            dry_run: Whether to only count the runs.
            as_of: Runs that failed after this time are excluded. Pass a dry run's `as_of` to affect only the
                runs that it counted.
            **filters: Further conditions. See `RunFilterOptions`.

        Returns:
            The counts, and the reason for each run that was skipped.

        Raises:
            UsageError: `status` is not "failed", or a filter is unknown or invalid.
        """
        run_filter = RunFilter.from_arguments(status, workflow, filters)
        return bulk.retry_all(self._store, run_filter, as_of, latest=latest, dry_run=dry_run)

    def pause(
        self,
        workflow: WorkflowSource,
        role: str | None = None,
        *,
        idempotency_key: IdempotencyKey | None = None,
    ) -> None:
        """Stop all workers from starting a workflow's steps. Running steps finish, and new runs are accepted.

        Args:
            workflow: The workflow, its file or its name.
            role: The only role to pause, or None for the whole workflow.
            idempotency_key: Makes a repeat of this request have no further effect.

        Raises:
            UsageError: The workflow's name or `role` is unknown.
        """
        self._guard.require_server("a pause")
        pauses.pause_workflow(self._store, self._resolve_name_or_workflow(workflow), role, idempotency_key)

    def resume(
        self,
        workflow: WorkflowSource,
        role: str | None = None,
        *,
        idempotency_key: IdempotencyKey | None = None,
    ) -> list[Pause]:
        """End pauses that `pause` created.

        Args:
            workflow: The workflow, its file or its name.
            role: The role whose pause to end, or None for the pauses of the workflow and of all its roles.
            idempotency_key: Makes a repeat of this request have no further effect.

        Returns:
            The pauses that this call ended.
        """
        return pauses.resume_workflow(
            self._store, self._resolve_name_or_workflow(workflow), role, idempotency_key
        )

    def signal(
        self,
        workflow: WorkflowSource,
        name: str,
        key: str | int,
        data: object = None,
        idempotency_key: IdempotencyKey | None = None,
    ) -> str | None:
        """Send a signal to the step that waits for it.

        Args:
            workflow: The workflow, its file or its name.
            name: The signal's name.
            key: The correlation key, which must equal the value of the wait's `key`.
            data: The signal's JSON data.
            idempotency_key: Makes a repeat of this request have no further effect.

        Returns:
            The id of the run that received the signal, or None if it is buffered until a step waits for it.

        Raises:
            UnknownSignalError: No role of the workflow waits for a signal with this `name`.
            InvalidInput: `data` is too large or does not match the signal's schema.
            FleetFull: The fleet has no capacity for the signal.
        """
        resolved_workflow = self._resolve_name_or_workflow(workflow)
        self._guard.validate_start(resolved_workflow, has_key=idempotency_key is not None, is_signal=True)
        run_id = signals.send_signal(
            self._store, self._settings, resolved_workflow, name, key, data, idempotency_key
        )
        self._guard.track_run(run_id)
        return run_id

    def discard_signals(
        self,
        workflow: WorkflowSource,
        name: str,
        key: str | int | None,
        *,
        idempotency_key: IdempotencyKey | None = None,
    ) -> int:
        """Delete the buffered signals `name` of `workflow` with `key`, or with any key if it is None.

        Returns:
            The number of signals that this call deleted. A repeat with the same `idempotency_key` deletes
            no signal that was sent after the first call.

        Raises:
            UnknownSignalError: No role waits for `name`, and no such signal is buffered.
        """
        return signals.discard_signals(
            self._store, self._resolve_name_or_workflow(workflow), name, key, idempotency_key
        )

    def approve(
        self,
        run_id: str,
        step: int | None = None,
        by: User | str | None = None,
        comment: str | None = None,
        data: Payload | BaseModel | None = None,
        *,
        question: int | None = None,
        idempotency_key: IdempotencyKey | None = None,
    ) -> None:
        """Approve a step that waits for a person, so that it continues.

        Args:
            run_id: The id that `submit` returned.
            step: The step's `number`. It may be omitted only for the run's first question.
            by: A user that `users.authenticate` returned, or a name, which is recorded as unverified. An
                assigned approval requires it, and refuses a registered user who is not the assignee.
            comment: Free text for the audit record.
            data: Corrections to the fields of the approval's form.
            question: The `id` of the step's `question`. It is required if the step has asked an earlier
                question, for which the answer could be meant.
            idempotency_key: Makes a repeat of this request have no further effect.

        Raises:
            UnknownRun: The run does not exist or has expired.
            WrongState: `step` and `question` do not identify exactly one pending approval.
            NotAssignee: `by` is not allowed to answer this approval.
            InvalidInput: `data` does not match the approval's form or the role's input schema.
        """
        submit_answer(
            self._store,
            run_id,
            ApprovalAnswer("approved", step, question, by, comment, data),
            idempotency_key,
        )

    def deny(
        self,
        run_id: str,
        step: int | None = None,
        by: User | str | None = None,
        comment: str | None = None,
        *,
        question: int | None = None,
        idempotency_key: IdempotencyKey | None = None,
    ) -> None:
        """Deny the approval that a step waits for.

        The arguments and the errors are those of `approve`, except that a denial has no `data`.
        """
        submit_answer(
            self._store, run_id, ApprovalAnswer("denied", step, question, by, comment), idempotency_key
        )

    def memory(self, workflow: WorkflowSource, role: str, key: object) -> list[Exchange]:
        """Return the stored turns of a conversation, oldest first.

        Args:
            workflow: The workflow, its file or its name.
            role: The name of a role that has `memory`.
            key: The value of that role's `memory` expression, which identifies the conversation.

        Raises:
            UsageError: The workflow has no such role with `memory`.
        """
        return conversations.read_conversation(
            self._store, self._resolve_name_or_workflow(workflow), role, key
        )

    def forget(
        self,
        workflow: WorkflowSource,
        role: str,
        key: object,
        *,
        idempotency_key: IdempotencyKey | None = None,
    ) -> int:
        """Delete the conversation that `memory` returns for the same `workflow`, `role` and `key`.

        A turn that is in progress is still saved when it ends.

        Returns:
            The number of turns that were deleted.
        """
        return conversations.delete_conversation(
            self._store, self._resolve_name_or_workflow(workflow), role, key, idempotency_key
        )

    @property
    def users(self) -> UserRepository:
        """The accounts that can use the HTTP API and the console."""
        return UserRepository(self._store)

    def status(self, *workflows: WorkflowSource) -> Status:
        """Return the fleet's workers, queues, pauses and run counts, as `synapse status` shows them.

        In embedded mode, `workflows` hide the pauses, signals and ticks of other projects with their names.
        """
        return select_projects(read_status(self._store), list(map(self._resolve_scoped_name, workflows)))

    def get_counters(self) -> dict[tuple[str, ...], float]:
        """Return the workers' metric counters. Each key is a counter's name followed by its label values."""
        return read_counters(self._store)

    def ping(self) -> None:
        """Check the connection to Redis once, without retries.

        Raises:
            RedisUnavailable: Redis is unreachable.
        """
        self._store.call_with_retry(self._store.redis.ping, outage_timeout_seconds=0)

    def join(self, workflow: WorkflowSource, host: str, input: Payload | None = None) -> None:
        """Register a host, so that each tick of a schedule with `each_host` starts a run for it.

        Args:
            workflow: The workflow that has the schedule.
            host: The host's name. It stays registered until `leave` is called.
            input: Fields to add to the input of this host's runs.

        Raises:
            UsageError: `host` is blank or has unprintable characters.
        """
        if not host.strip() or not host.isprintable():
            raise UsageError(f"{host!r} is not a host's name. The name must be printable and not blank.")
        self._guard.require_server("a host's registration")
        hosts.register_host(self._store, self._resolve_scoped_name(workflow), host, input or {})

    def share(self, workflow: WorkflowSource, input: Payload | None, seconds: float = 60) -> None:
        """Temporarily add fields to the input of every registered host's scheduled runs.

        Args:
            workflow: The workflow that has the schedule.
            input: The fields, which replace any that were shared before. None removes them.
            seconds: How long the fields stay in effect.
        """
        hosts.set_shared_input(self._store, self._resolve_scoped_name(workflow), input, seconds)

    def leave(self, workflow: WorkflowSource, host: str) -> None:
        """Unregister `host` from the schedule of `workflow`. It is not an error if `host` has not joined."""
        hosts.unregister_host(self._store, self._resolve_scoped_name(workflow), host)

    def hosts(self, workflow: WorkflowSource) -> dict[str, Payload]:
        """Return the `input` of each host that has joined `workflow`, by host name."""
        return hosts.read_hosts(self._store, self._resolve_scoped_name(workflow))

    def _load_runs(self, summaries: Iterator[RunSummary]) -> Iterator[Run]:
        """Yield the run of each summary, and skip any that has expired since the summary was read."""
        for summary in summaries:
            with contextlib.suppress(UnknownRun):
                yield self.get(summary.run_id)

    def _resolve_name_or_workflow(self, workflow: WorkflowSource) -> Workflow | str:
        """Like `_resolve_workflow`, but return a string that is not a file's path unchanged, as a workflow
        name.
        """
        is_name = (
            isinstance(workflow, str) and not workflow.endswith(".toml") and not Path(workflow).is_file()
        )
        if is_name and is_embedded_url(self._store.url):
            return resolve_embedded_name(self._store, str(workflow), load_workflow)
        return str(workflow) if is_name else self._resolve_workflow(workflow)

    def _resolve_scoped_name(self, workflow: WorkflowSource) -> str:
        return get_scoped_name(self._store, self._resolve_workflow(workflow))

    def _resolve_workflow(self, workflow: WorkflowSource) -> Workflow:
        return workflow if isinstance(workflow, Workflow) else load_workflow(workflow)
