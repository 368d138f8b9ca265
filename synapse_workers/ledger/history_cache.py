"""A worker's cache of step histories, so that a resumed step reads only its new events from Redis."""

import threading
from typing import NamedTuple

from synapse_workers.ledger.records import StepEvent

_MAX_CACHE_BYTES = 4_000_000


class CachedHistory(NamedTuple):
    """A prefix of a step's history.

    Attributes:
        events: The events read so far.
        offset: Where `lua/read_history.lua` continues.
        last_event_text: The last event as it is stored, for detecting that a failover has lost it.
        size_bytes: The total length of the events' JSON.
    """

    events: tuple[StepEvent, ...] = ()
    offset: int = 0
    last_event_text: str | None = None
    size_bytes: int = 0


_EMPTY_HISTORY = CachedHistory()


class HistoryCache:
    """A thread-safe, size-bounded cache by (run id, step number). It evicts the least recently written."""

    def __init__(self) -> None:
        self._histories: dict[tuple[str, int], CachedHistory] = {}
        self._size_bytes, self._lock = 0, threading.Lock()

    def get_history(self, step_key: tuple[str, int]) -> CachedHistory:
        """Return the history cached for `step_key`, or an empty one."""
        return self._histories.get(step_key, _EMPTY_HISTORY)

    def put_history(self, step_key: tuple[str, int], history: CachedHistory) -> None:
        """Cache `history` for `step_key`, and evict entries until the cache is within its size limit."""
        with self._lock:
            self._size_bytes += history.size_bytes - self._histories.pop(step_key, _EMPTY_HISTORY).size_bytes
            self._histories[step_key] = history
            while self._size_bytes > _MAX_CACHE_BYTES:
                self._size_bytes -= self._histories.pop(next(iter(self._histories))).size_bytes
