"""Finds runs by intersecting the sorted-set indexes that `lua/lib/indexes.lua` maintains.

Each criterion of a filter is a union of indexes. The smallest union is scanned, newest first, and its runs
are looked up in the others, one page at a time. So no command blocks Redis for long, and the cost is
proportional to the most selective criterion.
"""

import contextlib
import heapq
import re
from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import groupby, islice
from typing import Any, NamedTuple

from neuron_core.errors import UsageError
from synapse_workers.errors import UnknownRun
from synapse_workers.ledger.queries import StoredRun, read_events, read_summaries
from synapse_workers.ledger.store import LedgerStore, compute_digest
from synapse_workers.payloads import Payload
from synapse_workers.run_filters import RunFilter, format_label_value
from synapse_workers.runs import RunSummary

_RUNS_KEY, _IDS_KEY = "synapse:runs", "synapse:ids"
_PAGE_SIZE = 250
# Shorter search text, such as "7", is rarely meant as an id prefix, and would match a sixteenth of all runs.
_ID_PREFIX_PATTERN = re.compile(r"[0-9a-f]{4,20}")


class _IndexEntry(NamedTuple):
    """A run in an index. `sort_key` is its creation time in microseconds."""

    sort_key: int
    run_id: str


class _IndexUnion(NamedTuple):
    """The runs that are in any of `index_keys`, or whose id starts with `id_prefix`."""

    index_keys: Sequence[str] = ()
    id_prefix: str | None = None


def find_runs(store: LedgerStore, run_filter: RunFilter, cursor: str | None = None) -> Iterator[RunSummary]:
    """Yield the runs that match `run_filter`, newest first, starting after the run whose cursor is `cursor`.

    Raises:
        UsageError: The filter's `since` is later than its `until`.
    """
    for run_ids in _IndexQuery(store, run_filter, cursor).iterate_pages():
        runs = (run for run in read_summaries(store, run_ids) if _matches_unindexed_criteria(run, run_filter))
        yield from (run for run in runs if _matches_search_text(store, run, run_filter.search or ""))


def count_runs(store: LedgerStore, run_filter: RunFilter) -> int:
    """Return the number of runs that match `run_filter`, from the indexes alone where they suffice."""
    if run_filter.labels or run_filter.outcome == "done" or "=" in (run_filter.search or ""):
        return sum(1 for _ in find_runs(store, run_filter))
    return _IndexQuery(store, run_filter, None).count_matches()


def export_runs(store: LedgerStore, run_filter: RunFilter) -> Iterator[Payload]:
    """Yield each run that matches `run_filter` as the fields of a `Run` plus its `events`, newest first."""
    for summary in find_runs(store, run_filter):
        with contextlib.suppress(UnknownRun):
            run = StoredRun(store, summary.run_id)
            # Later events are dropped, to match the snapshot. There are none if the run has just expired.
            events = read_events(store, run.run_id, 0)[: run.header.event_count]
            if events:
                yield {**run.to_run().model_dump(), "events": [event.model_dump() for event in events]}


def _matches_unindexed_criteria(run: RunSummary, run_filter: RunFilter) -> bool:
    """Check label names, since only their values are indexed, and the outcome, since "done" is not."""
    return run_filter.labels.items() <= run.labels.items() and run_filter.outcome in (None, *run.outcomes)


def _matches_search_text(store: LedgerStore, run: RunSummary, text: str) -> bool:
    """Match `text` with an "=" as NAME=VALUE of a label, as a whole label value, or as an idempotency key."""
    name, separator, value = text.partition("=")
    if (
        not separator
        or run.labels.get(name) == format_label_value(value)
        or format_label_value(text) in run.labels.values()
    ):
        return True
    index_key = _get_index_key("key", compute_digest(text))
    return bool(store.call_with_retry(lambda: store.redis.zscore(index_key, run.run_id)))


def _build_index_unions(run_filter: RunFilter) -> Iterator[_IndexUnion]:
    if run_filter.status is not None:
        yield _IndexUnion([f"{_RUNS_KEY}:{status}" for status in set(run_filter.status)])
    if run_filter.workflow is not None:
        yield _IndexUnion([_get_index_key("workflow", name) for name in set(run_filter.workflow)])
    for value in run_filter.labels.values():
        yield _IndexUnion([_get_index_key("label", value)])
    if run_filter.outcome not in (None, "done"):
        yield _IndexUnion([_get_index_key("outcome", str(run_filter.outcome))])
    if run_filter.idempotency_key is not None:
        yield _IndexUnion([_get_index_key("key", compute_digest(run_filter.idempotency_key))])
    if run_filter.id_prefix:
        yield _IndexUnion(id_prefix=run_filter.id_prefix)
    if text := run_filter.search:
        id_prefix = text.lower() if _ID_PREFIX_PATTERN.fullmatch(text.lower()) else None
        label_keys = (_get_index_key("label", value) for value in {text, text.split("=", 1)[-1]})
        yield _IndexUnion([*label_keys, _get_index_key("key", compute_digest(text))], id_prefix)


def _get_index_key(kind: str, value: str) -> str:
    return f"synapse:index:{kind}:{format_label_value(value)}"


class _IndexQuery:
    """The query plan for a filter: one union to scan, others to probe, and a half-open range of sort keys."""

    def __init__(self, store: LedgerStore, run_filter: RunFilter, cursor: str | None) -> None:
        self._store, self._redis = store, store.redis
        self._lower_bound = 0 if run_filter.since is None else self._to_sort_key(run_filter.since)
        until = None if run_filter.until is None else self._to_sort_key(run_filter.until)
        if run_filter.since is not None and until is not None and self._lower_bound > until:
            raise UsageError("since: it is later than until, so no run could match. Swap the two.")
        upper_bounds = [int(cursor) if cursor else None, until]
        self._upper_bound = min((bound for bound in upper_bounds if bound is not None), default=2**62)
        unions = list(_build_index_unions(run_filter)) or [_IndexUnion([_RUNS_KEY])]
        if run_filter.model_dump(exclude={"status", "since", "until"}, exclude_defaults=True):
            self._repair_indexes()
        sizes = [self._count_entries(union) for union in unions]
        self._scanned_size = min(sizes)
        self._scanned_union, self._probed_unions = unions.pop(sizes.index(self._scanned_size)), unions
        self._is_size_exact = not (unions or run_filter.search or run_filter.id_prefix)

    def count_matches(self) -> int:
        """Return the number of unexpired runs that are in every union."""
        indexed_count = self._scanned_size if self._is_size_exact else sum(map(len, self.iterate_pages()))
        return max(indexed_count - self._count_expired(), 0)

    def iterate_pages(self) -> Iterator[list[str]]:
        """Yield the ids of the runs that are in every union, newest first. A page may be empty."""
        scans = [self._scan_index(index_key) for index_key in self._scanned_union.index_keys]
        if self._scanned_union.id_prefix:
            scans.append(self._scan_id_prefix(self._scanned_union.id_prefix))
        run_ids = (entry.run_id for entry, _ in groupby(heapq.merge(*scans, reverse=True)))
        while page := list(islice(run_ids, _PAGE_SIZE)):
            yield self._filter_by_membership(self._probed_unions, page)

    def _count_expired(self) -> int:
        """Expired runs stay indexed until a worker sweeps, and in embedded mode no worker may be running."""
        (run_ids,) = self._execute_pipeline(
            ("ZRANGEBYSCORE", "synapse:expiring", 0, self._store.read_clock() * 1000)
        )
        unions = [self._scanned_union, *self._probed_unions]
        pages = (run_ids[start : start + _PAGE_SIZE] for start in range(0, len(run_ids), _PAGE_SIZE))
        return sum(
            len(self._filter_by_membership(unions, [entry.run_id for entry in entries]))
            for entries in map(self._get_entries_in_range, pages)
        )

    def _repair_indexes(self) -> None:
        """Bring the indexes up to date if a release without them has stored or deleted runs."""
        indexed_count, stored_count = self._execute_pipeline(("ZCARD", _IDS_KEY), ("ZCARD", _RUNS_KEY))
        cursor: Any = None
        while indexed_count != stored_count and (
            cursor := self._store.run_script("repair_indexes", {"cursor": cursor})
        ):
            pass

    def _to_sort_key(self, time_or_age: float | timedelta) -> int:
        if isinstance(time_or_age, timedelta):
            time_or_age = self._store.read_clock() - time_or_age.total_seconds()
        return round(time_or_age * 1e6)

    def _execute_pipeline(self, *commands: tuple[Any, ...]) -> list[Any]:
        def send_commands() -> Any:
            pipeline = self._redis.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            return pipeline.execute()

        return list(self._store.call_with_retry(send_commands))

    def _count_entries(self, union: _IndexUnion) -> int:
        commands: list[tuple[Any, ...]] = [
            ("ZCOUNT", key, self._lower_bound, f"({self._upper_bound}") for key in union.index_keys
        ]
        if union.id_prefix:
            commands.append(("ZLEXCOUNT", _IDS_KEY, f"[{union.id_prefix}", f"({union.id_prefix}~"))
        return sum(self._execute_pipeline(*commands))

    def _scan_index(self, index_key: str) -> Iterator[_IndexEntry]:
        upper_bound = self._upper_bound

        def read_page() -> Any:
            return self._redis.zrevrangebyscore(
                index_key, f"({upper_bound}", self._lower_bound, 0, _PAGE_SIZE, True
            )

        while page := self._store.call_with_retry(read_page):
            yield from (_IndexEntry(int(score), run_id) for run_id, score in page)
            upper_bound = int(page[-1][1])

    def _scan_id_prefix(self, id_prefix: str) -> Iterator[_IndexEntry]:
        (members,) = self._execute_pipeline(("ZRANGEBYLEX", _IDS_KEY, f"[{id_prefix}", f"({id_prefix}~"))
        return iter(self._get_entries_in_range([member.partition(" ")[0] for member in members]))

    def _get_entries_in_range(self, run_ids: list[str]) -> list[_IndexEntry]:
        """Return the entries of the `run_ids` that were created in the query's time range, newest first."""
        (scores,) = self._execute_pipeline(("ZMSCORE", _RUNS_KEY, *run_ids)) if run_ids else [[]]
        entries = (
            _IndexEntry(int(score), run_id) for run_id, score in zip(run_ids, scores, strict=True) if score
        )
        return sorted(
            (entry for entry in entries if self._lower_bound <= entry.sort_key < self._upper_bound),
            reverse=True,
        )

    def _filter_by_membership(self, unions: list[_IndexUnion], run_ids: list[str]) -> list[str]:
        for index_keys, id_prefix in unions:
            scores_by_index = (
                self._execute_pipeline(*(("ZMSCORE", key, *run_ids) for key in index_keys)) if run_ids else []
            )
            run_ids = [
                run_id
                for run_id, *scores in zip(run_ids, *scores_by_index, strict=True)
                if any(scores) or (id_prefix and run_id.startswith(id_prefix))
            ]
        return run_ids
