"""Publishes a model's streamed text to the ledger from a background task, so that the stream never blocks.

Each write replaces the turn's whole text, so deltas that arrive between two writes are coalesced.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from neuron_core import RunEvent
from neuron_core.errors import SynapseError

_SEND_INTERVAL_SECONDS = 0.05


class TextRelay:
    """Relays the streamed text of one attempt. `send(turn, text)` stores all of a turn's text so far."""

    def __init__(self, send: Callable[[int, str], Awaitable[None]]) -> None:
        self._send = send
        self._turn, self._text, self._sent_text = 0, "", ""
        self._send_lock = asyncio.Lock()
        self._send_task: asyncio.Task[None] | None = None

    def append_delta(self, delta: RunEvent) -> None:
        """Append the text of the `text_delta` event `delta`, and schedule a write."""
        self._turn, self._text = delta.data["turn"], self._text + delta.data["text"]
        if self._send_task is None or self._send_task.done():
            self._send_task = asyncio.create_task(self._send_pending_text())

    async def finish_turn(self, event: RunEvent) -> RunEvent:
        """Stop relaying the current text, before `event`, which ends it, is stored.

        Returns:
            `event`. After streamed text, a `proposed` event gains the turn number as `streamed`, and the text
            as `words` if it differs from the event's own, so that readers can complete the stream.
        """
        text = self._text
        if text:
            async with self._send_lock:
                self._text = self._sent_text = ""
        if not (text and event.type == "proposed"):
            return event
        streamed_text = {} if text == event.data["text"] else {"words": text}
        return RunEvent(type=event.type, data={**event.data, "streamed": self._turn, **streamed_text})

    async def _send_pending_text(self) -> None:
        # A lost lease or an outage is ignored here, since the step's next write raises it again.
        with contextlib.suppress(SynapseError):
            while self._text != self._sent_text:
                async with self._send_lock:
                    self._sent_text = self._text
                    await self._send(self._turn, self._sent_text)
                await asyncio.sleep(_SEND_INTERVAL_SECONDS)
