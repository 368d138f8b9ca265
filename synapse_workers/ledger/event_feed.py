"""Follows a run: its new stored events, interleaved with deltas of the text that its models are streaming.

The ledger stores no deltas, only each running step's text so far, so every reader computes its own. The end
of a text comes from the stored "proposed" event, and so a slow reader misses none of it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from synapse_workers.ledger import queries
from synapse_workers.ledger.store import LedgerStore
from synapse_workers.payloads import decode_json
from synapse_workers.runs import OPEN_STATUSES, Event

_INTERRUPTION_DATA = {
    "code": "interrupted",
    "reason": "The model was stopped before it had finished this text.",
}
_TEXT_ENDING_EVENT_TYPES = ("proposed", "text_rejected")


class _PartialText(NamedTuple):
    """The text of one model turn so far. The field names are those of `lua/store_partial_text.lua`."""

    step: int
    role: str | None
    turn: int
    text: str
    time: float


class EventFeed:
    """A cursor over a run's events that adds synthetic "text_delta" and "text_rejected" events.

    A synthetic event has the id of the last stored event before it.

    Args:
        store: The ledger.
        run_id: The run to follow.
        after_event_id: The feed begins after this event; 0 for the start.

    Attributes:
        is_open: False once a read has found that the run has ended.
    """

    def __init__(self, store: LedgerStore, run_id: str, after_event_id: int) -> None:
        self._store, self._run_id, self._last_event_id = store, run_id, after_event_id
        self._emitted_texts: dict[int, _PartialText] = {}
        self._has_read = False
        self.is_open = True

    def read_new_events(self) -> list[Event]:
        """Return the events since the previous call, and update `is_open`.

        Raises:
            UnknownRun: The run does not exist.
        """
        # Events are read last. If the run has ended or a text has gone, they then include the cause.
        store = self._store
        is_open = queries.read_summary(store, self._run_id).status in OPEN_STATUSES
        live_texts = store.call_with_retry(lambda: store.redis.hvals(f"synapse:live:{self._run_id}"))
        stored_events = queries.read_events(store, self._run_id, self._last_event_id)
        live_entries = [decode_json(text) for text in live_texts if is_open]
        events = list(self._merge_text_deltas(stored_events, live_entries))
        self.is_open, self._has_read = is_open, True
        return events

    def _merge_text_deltas(self, events: list[Event], live_entries: list[dict[str, Any]]) -> Iterator[Event]:
        ending_ids = {event.step: event.id for event in events if event.type in _TEXT_ENDING_EVENT_TYPES}
        live_steps = {entry["step"] for entry in live_entries}
        for interrupted_step in sorted(self._emitted_texts.keys() - ending_ids.keys() - live_steps):
            yield self._retract_text(interrupted_step)
        for event in events:
            if (step_number := event.step) and event.type in _TEXT_ENDING_EVENT_TYPES:
                if self._has_read and (turn := event.data.get("streamed")):
                    final_text = event.data.get("words", event.data["text"])
                    yield from self._advance_text(
                        _PartialText(step_number, event.role, turn, final_text, event.time)
                    )
                self._emitted_texts.pop(step_number, None)
            self._last_event_id = event.id
            yield event
        for entry in live_entries:
            # "after" is the run's event count when the text was stored. An earlier text is out of date.
            if entry.pop("after") >= ending_ids.get(entry["step"], 0):
                yield from self._advance_text(_PartialText(**{**entry, "time": entry["time"] / 1000}))

    def _advance_text(self, current: _PartialText) -> Iterator[Event]:
        """Yield the delta to `current`, after retracting any emitted text that it does not continue."""
        previous = self._emitted_texts.get(current.step)
        if previous and not (previous.turn == current.turn and current.text.startswith(previous.text)):
            yield self._retract_text(current.step)
            previous = None
        offset = len(previous.text) if previous else 0
        if delta := current.text[offset:]:
            self._emitted_texts[current.step] = current
            yield self._build_text_event("text_delta", current, {"offset": offset, "text": delta})

    def _retract_text(self, step_number: int) -> Event:
        return self._build_text_event(
            "text_rejected", self._emitted_texts.pop(step_number), _INTERRUPTION_DATA
        )

    def _build_text_event(self, event_type: str, text: _PartialText, data: dict[str, Any]) -> Event:
        data = {"turn": text.turn, **data}
        return Event(
            id=self._last_event_id, time=text.time, type=event_type, step=text.step, role=text.role, data=data
        )
