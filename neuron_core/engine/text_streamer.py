"""Streams the user-visible text of a model's reply as events, and retracts text that proves not to be the
answer.
"""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from neuron_core.models.base import ChatRequest, Model, ModelError, ModelReply

type PublishEvent = Callable[[str, dict[str, Any]], Awaitable[None]]

# Each delta parses the whole text again. To avoid quadratic time, that waits until it has grown by 1/200.
_REPARSE_GROWTH_DIVISOR = 200


class TextStreamer:
    """Publishes the text of one turn as `text_delta` and `text_rejected` events.

    Args:
        publish: Called with each event's type and data.
        turn_number: The turn's number in the run, starting at 1.
    """

    def __init__(self, publish: PublishEvent, turn_number: int) -> None:
        self._publish, self._turn_number = publish, turn_number
        self._published_text = ""

    async def stream_reply(
        self, model: Model, request: ChatRequest, extract_visible_text: Callable[[str], str]
    ) -> ModelReply:
        """Stream `request` from `model`, publish the visible text as it arrives, and return the complete
        reply.

        Args:
            model: The model to call.
            request: The request to send.
            extract_visible_text: Maps the raw text so far to the part that a user may see.

        Raises:
            ModelError: The call failed, or the stream ended without a reply.
        """
        raw_text, parsed_length = "", 0
        async with contextlib.aclosing(model.stream(request)) as chunks:
            async for chunk in chunks:
                if isinstance(chunk, ModelReply):
                    return chunk
                raw_text += chunk
                if len(raw_text) - parsed_length > parsed_length // _REPARSE_GROWTH_DIVISOR:
                    parsed_length = len(raw_text)
                    # A chunk may end in the middle of a surrogate pair.
                    visible_text = extract_visible_text(
                        raw_text.encode("utf-16", "surrogatepass").decode("utf-16", "ignore")
                    )
                    if not self._published_text.startswith(visible_text):
                        await self.update_text(visible_text)
        raise ModelError(f"The stream of {model.name} ended without a reply.", kind="bad_reply")

    async def update_text(self, text: str) -> None:
        """Publish the delta that extends the published text to `text`. If it is not a prefix, retract it
        first.
        """
        if not text.startswith(self._published_text):
            await self.retract_text("not_the_answer", "The streamed text is not part of the answer.")
        if delta := text[len(self._published_text) :]:
            await self._publish(
                "text_delta", {"turn": self._turn_number, "offset": len(self._published_text), "text": delta}
            )
        self._published_text = text

    async def retract_text(self, code: str, reason: str) -> None:
        """Publish a `text_rejected` event with `code` and `reason`, if any text has been published."""
        if self._published_text:
            self._published_text = ""
            await self._publish("text_rejected", {"turn": self._turn_number, "code": code, "reason": reason})
