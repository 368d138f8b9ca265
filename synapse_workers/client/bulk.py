"""Retries or cancels every run that matches a filter.

The operation is not atomic: each run is a separate ledger request. A cutoff time, `as_of`, excludes the runs
that started or failed later. A confirmed dry run therefore affects no run that it did not count, and
repeating an operation is safe.
"""

from collections.abc import Callable, Iterator

from neuron_core.errors import UsageError
from synapse_workers.errors import NewerFormatError, UnknownRun, WrongState
from synapse_workers.ledger import commands
from synapse_workers.ledger.search import find_runs
from synapse_workers.ledger.store import LedgerStore
from synapse_workers.ledger.versions import MigrationPlanner
from synapse_workers.loading import load_workflow
from synapse_workers.run_filters import RunFilter
from synapse_workers.runs import OPEN_STATUSES, BulkResult, RunStatus


def retry_all(
    store: LedgerStore, run_filter: RunFilter, as_of: float | None, *, latest: bool, dry_run: bool
) -> BulkResult:
    """Retry every failed run that matches `run_filter`.

    Args:
        store: The ledger connection.
        run_filter: Selects the runs.
        as_of: The cutoff in seconds since the epoch, or None for the current time.
        latest: Whether to migrate each run to the newest version of its workflow first.
        dry_run: Whether to only count the runs.

    Returns:
        The counts, and the reason for each run that could not be retried.

    Raises:
        UsageError: `run_filter` selects a status other than "failed".
    """
    planner, as_of = MigrationPlanner(store, load_workflow), as_of or store.read_clock()
    migrated_run_ids = set()

    def retry_run(run_id: str) -> None:
        migrations = planner.plan_migrations(run_id) if latest else []
        if not dry_run:
            commands.retry_run(store, run_id, migrations=migrations, as_of=as_of)
            if migrations:
                migrated_run_ids.add(run_id)

    result = _apply_to_runs(
        store, _restrict_statuses(run_filter, ("failed",), "retried"), as_of, retry_run, dry_run
    )
    return result.model_copy(update={"moved": len(migrated_run_ids)})


def cancel_all(
    store: LedgerStore, run_filter: RunFilter, as_of: float | None, *, dry_run: bool
) -> BulkResult:
    """Cancel every open run that matches `run_filter`. The arguments and the result are as for `retry_all`.

    Raises:
        UsageError: `run_filter` selects a status that is not open.
    """

    def cancel_run(run_id: str) -> None:
        if not dry_run:
            commands.cancel_run(store, run_id)

    return _apply_to_runs(
        store,
        _restrict_statuses(run_filter, OPEN_STATUSES, "cancelled"),
        as_of or store.read_clock(),
        cancel_run,
        dry_run,
    )


def _restrict_statuses(
    run_filter: RunFilter, allowed_statuses: tuple[RunStatus, ...], past_participle: str
) -> RunFilter:
    if not set(run_filter.status or ()) <= set(allowed_statuses):
        raise UsageError(
            f"status: only {' and '.join(allowed_statuses)} runs can be {past_participle}, "
            f"not {' or '.join(run_filter.status or ())} runs."
        )
    return run_filter.model_copy(update={"status": run_filter.status or allowed_statuses})


def _apply_to_runs(
    store: LedgerStore, run_filter: RunFilter, as_of: float, action: Callable[[str], None], dry_run: bool
) -> BulkResult:
    matched, skipped = 0, {}
    for matched, run_id in enumerate(_find_run_ids(store, run_filter, as_of), start=1):  # noqa: B007
        try:
            action(run_id)
        except (WrongState, UnknownRun, NewerFormatError) as error:
            skipped[run_id] = str(error)
    changed_count = 0 if dry_run else matched - len(skipped)
    return BulkResult(matched=matched, changed=changed_count, skipped=skipped, as_of=as_of)


def _find_run_ids(store: LedgerStore, run_filter: RunFilter, as_of: float) -> Iterator[str]:
    """Return the matching runs that neither started nor ended after `as_of`, oldest first to keep their
    order.
    """
    runs = find_runs(store, run_filter, cursor=str(round(as_of * 1e6)))
    return reversed([run.run_id for run in runs if (run.ended or 0) <= as_of])
