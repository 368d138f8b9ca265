"""The workflow's functions. Each takes a payload and returns the next one."""

import re
import textwrap
from typing import Any

ALARM_WORDS = {"down", "outage", "urgent", "broken"}


def count_alarm_words(payload: dict[str, Any]) -> dict[str, Any]:
    """Return the message's `text`, and in `alarms` the number of its words that suggest urgency."""
    text = payload.get("text", "")
    return {"text": text, "alarms": sum(word in ALARM_WORDS for word in re.findall(r"\w+", text.lower()))}


def shorten_text(payload: dict[str, Any]) -> dict[str, Any]:
    """Summarize the message by truncating it. This is the fallback if no model is set or it fails."""
    return {"text": "Urgent: " + textwrap.shorten(payload["text"], 60)}
