"""Redacts this process's API keys and passwords from logs, events and error messages.

A reader may lack the writer's environment, so a stored record is redacted when it is written. The members
that this changes are also stored unchanged under `ORIGINAL_KEY`, for the step that resumes from them.
"""

import logging
from collections.abc import Callable
from typing import Any

from neuron_core.redaction import get_environment_secrets, redact_environment_secrets
from neuron_core.serialization.json_values import iter_leaves
from synapse_workers.payloads import Payload, encode_json

ORIGINAL_KEY = "original"
# No step acts on the text of these events, so their secrets are not stored at all.
_DIAGNOSTIC_EVENT_TYPES = frozenset(
    {"asked", "attempt_failed", "fallback", "fallback_failed", "finished", "model_error", "text_rejected"}
)


def redact_secrets(value: Any) -> Any:
    """Return the JSON `value` with each secret in its strings replaced by "[hidden]"."""
    return _map_strings(value, redact_environment_secrets)


def redact_partial_text(text: str) -> str:
    """Redact `text`, which is still being streamed, and withhold a suffix that may begin a secret."""
    text = str(redact_secrets(text))
    prefix_lengths = (
        length
        for secret in get_environment_secrets()
        for length in range(1, len(secret))
        if text.endswith(secret[:length])
    )
    return text[: len(text) - max(prefix_lengths, default=0)]


def redact_record(record: Payload, *names: str, displayed: Payload | None = None) -> Payload:
    """Return `record` as it is stored: redacted, with the original of each changed member.

    Args:
        record: The JSON object to store.
        names: The members to redact.
        displayed: `record` with another process's secrets already redacted.
    """
    redacted = {name: redact_secrets((displayed or record)[name]) for name in names if name in record}
    original = {name: _map_strings(record[name], str) for name in redacted if redacted[name] != record[name]}
    return {**record, **redacted, **({ORIGINAL_KEY: original} if original else {})}


def get_original_record(stored: Payload) -> Payload:
    """Return the record from which `redact_record` made `stored`. It must not be displayed."""
    return {**get_redacted_record(stored), **stored[ORIGINAL_KEY]} if ORIGINAL_KEY in stored else stored


def get_redacted_record(stored: Payload) -> Payload:
    """Return the displayable members of `stored`, a result of `redact_record`."""
    return {name: value for name, value in stored.items() if name != ORIGINAL_KEY}


def restore_redacted_strings(value: Any, redacted: Any, original: Any) -> Any:
    """Return `value`, with each string copied from `redacted` replaced by its match in `original`."""
    pairs = zip(
        iter_leaves(redacted, include_keys=False), iter_leaves(original, include_keys=False), strict=True
    )
    originals = {text: original_text for text, original_text in pairs if text != original_text}
    return _map_strings(value, lambda text: originals.get(text, text))


def serialize_event(event_type: str, data: dict[str, Any]) -> str:
    """Return the JSON text in which an event of `event_type` with `data` is stored."""
    stored = redact_record({"type": event_type, "data": data}, "data")
    return encode_json(get_redacted_record(stored) if event_type in _DIAGNOSTIC_EVENT_TYPES else stored)


def redact_log_record(record: logging.LogRecord) -> bool:
    """Redact the message and the traceback of `record` in place, and return True to keep it.

    As a logger's filter, it also covers the handlers of a program that runs steps in its own process.
    """
    record.msg, record.args = redact_secrets(record.getMessage()), None
    if record.exc_info:
        record.exc_text = redact_secrets(logging.Formatter().formatException(record.exc_info))
    return True


def _map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    """Apply `transform` to each string in `value`, and replace lone surrogates, which Redis cannot store."""
    if isinstance(value, str):
        return transform(value).encode(errors="replace").decode()
    if isinstance(value, dict):
        return {key: _map_strings(item, transform) for key, item in value.items()}
    return [_map_strings(item, transform) for item in value] if isinstance(value, list | tuple) else value
