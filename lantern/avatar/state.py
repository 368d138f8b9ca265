"""The avatar's view model, and the protocol that decides which page plays a message's audio.

The view is one JSON object that is replaced on each change and streamed whole to every open page. The
`status` of its `sound` starts as "offered". It becomes "playing" and then "ended" if a page claims the sound,
"system" if none does, or "failed" if it cannot be played at all.
"""

import json
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from lantern.alerts.gate import GateReport
from neuron_core import to_single_line

_PLAYBACK_CLAIM_TIMEOUT_SECONDS = 3
_PLAYBACK_TIMEOUT_SECONDS = 60
_KEEP_ALIVE_SECONDS = 4
_MAX_TICK_SECONDS = 60
# The minimum interval between views, which coalesces a fleet's simultaneous reports.
_THROTTLE_SECONDS = 0.1


class AvatarState:
    """The thread-safe view that the server's request handlers and the watch loop share."""

    def __init__(self, machine: str, *, muted: bool, tick_interval_seconds: float) -> None:
        self._changed = threading.Condition()
        self._view: dict[str, Any] = {"machine": machine, "muted": muted, "hosts": {}, "history": []}
        self._tick_interval_seconds = tick_interval_seconds
        self._snoozed_at = 0.0
        self._wav = b""
        self._page_count = 0
        self._blocked_page_count = 0
        self._is_closed = False

    def apply_report(self, report: GateReport) -> None:
        """Display `report` for its host, unless a newer report is already displayed."""
        host_view = report.model_dump(
            mode="json", include={"verdict", "at", "firing", "readings", "snoozed_until"}
        )
        with self._changed:
            hosts = self._view["hosts"]
            if report.at < (hosts.get(report.machine, {}) if report.remote else self._view).get("at", 0):
                return
            if report.remote:
                # Ticks that were in flight when a host was forgotten must not add it again.
                if report.machine in hosts:
                    self.update_view(hosts=hosts | {report.machine: host_view})
                return
            # A report from before the last `set_snoozed_until` has a stale `snoozed_until`.
            if report.at <= self._snoozed_at:
                del host_view["snoozed_until"]
            self.update_view(**host_view)

    def set_hosts(self, names: Iterable[str]) -> None:
        """List the hosts in `names`, and drop stale readings, as when another desktop gets the reports."""
        with self._changed:
            cutoff_time = self._view.get("at", 0) - 3 * self._tick_interval_seconds - _MAX_TICK_SECONDS
            recent_hosts = {
                name: host for name, host in self._view["hosts"].items() if host.get("at", 0) > cutoff_time
            }
            self.update_view(hosts={name: recent_hosts.get(name, {}) for name in map(to_single_line, names)})

    def update_view(self, **changes: Any) -> None:
        """Merge `changes` into the view, and wake the pages' streams if that changed it."""
        with self._changed:
            if (view := self._view | changes) != self._view:
                self._view = view
                self._changed.notify_all()

    def wait_for_page(self, timeout_seconds: float) -> bool:
        """Return whether a page is connected, or connects within `timeout_seconds`."""
        with self._changed:
            return self._changed.wait_for(lambda: self._page_count > 0, timeout_seconds)

    def set_snoozed_until(self, until: float) -> None:
        """Display a snooze that ends at the Unix time `until`, or none if it is 0."""
        self._snoozed_at = time.time()
        self.update_view(snoozed_until=until)

    def show_caption(self, message: dict[str, Any]) -> bool:
        """Display `message` as the caption, and return whether sound is muted."""
        caption = {field: message[field] for field in ("text", "details", "machine", "verdict", "decided_at")}
        # A watchdog message has empty `news`. The page displays it from the view's `blind` field.
        self.update_view(caption={**caption, "at": time.time()} if message["news"] else None)
        return bool(self._view["muted"])

    def offer_sound(self, key: str, wav: bytes) -> bool:
        """Offer the audio `wav` of the message `key` to the pages, and block until playback ends.

        Returns:
            Whether a page played it. If none did, the caller uses the system's player, and the pages only
            animate the mouth.
        """
        with self._changed:
            self._wav, self._blocked_page_count = wav, 0
            self.update_view(sound={"id": key, "status": "offered"})
            self._changed.wait_for(
                lambda: self._sound_status != "offered" or self._blocked_page_count >= self._page_count,
                _PLAYBACK_CLAIM_TIMEOUT_SECONDS,
            )
            if self._sound_status == "offered":
                self.update_view(sound={"id": key, "status": "system"})
                return False
            self._changed.wait_for(
                lambda: self._sound_status != "playing" or not self._page_count, _PLAYBACK_TIMEOUT_SECONDS
            )
            return True

    def record_sound_failure(self, key: str, problem: str) -> None:
        """Display `problem` as the reason that the message `key` was not spoken."""
        had_wav = self.get_wav(key) is not None
        self.update_view(sound={"id": key, "status": "failed", "problem": problem, "had_wav": had_wav})

    def update_playback_status(self, key: str, status: str) -> bool:
        """Apply a page's playback `status` ("playing", "blocked" or "ended") for the message `key`.

        Returns:
            Whether the transition is valid. Only the first page to send "playing" while the sound is offered
            gets True.
        """
        with self._changed:
            expected_status = {"playing": "offered", "blocked": "offered", "ended": "playing"}.get(status)
            if self._view.get("sound") != {"id": key, "status": expected_status}:
                return False
            if status == "blocked":
                self._blocked_page_count += 1
                self._changed.notify_all()
            else:
                self.update_view(sound={"id": key, "status": status})
            return True

    def get_wav(self, key: str) -> bytes | None:
        """Return the stored audio if `key` identifies the current sound, and otherwise None."""
        with self._changed:
            return self._wav if self._view.get("sound", {}).get("id") == key else None

    def stream_views(self) -> Iterator[str | None]:
        """Yield the view as JSON, now and after each change, and None as a keep-alive while it is idle.

        The caller counts as one connected page until the generator ends.
        """
        last_sent_view = None
        with self._changed:
            self._page_count += 1
            self._changed.notify_all()
        try:
            while not self._is_closed:
                with self._changed:
                    if self._view is last_sent_view:
                        self._changed.wait(_KEEP_ALIVE_SECONDS)
                    view = self._view
                yield None if view is last_sent_view else json.dumps(view)
                last_sent_view = view
                time.sleep(_THROTTLE_SECONDS)
        finally:
            with self._changed:
                self._page_count -= 1
                self._changed.notify_all()

    def close(self) -> None:
        """End every page's stream."""
        self._is_closed = True
        self.update_view(closed=True)

    @property
    def _sound_status(self) -> str:
        return str(self._view["sound"]["status"])
