"""Interprets an HTTP error response from any provider: its category, its message and its retry delay."""

import contextlib
import json
import math
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

from neuron_core.models.base import ErrorKind

_CONTEXT_OVERFLOW_PATTERN = re.compile(
    r"context_length_exceeded|exceed_context_size|prompt (is )?too long|maximum context length"
    r"|exceeds? (the )?(\S+ ){0,2}context|longer than the context|input token count.{0,40}exceeds",
    re.IGNORECASE,
)
_TOOLS_UNSUPPORTED_PATTERN = re.compile(
    r"not support (tool|function)|(tools?|tool (use|calling)|function calling)\W+ ?(is |are )?not supported"
    r"|tools param requires|enable-auto-tool-choice|support tool use"
    r"|(unsupported|unknown|unrecognized) (param|field|request argument)[\w ]*\W+tools",
    re.IGNORECASE,
)
_QUOTA_PATTERN = re.compile(r"insufficient_quota|enforced_spend_limit_reached|credit balance is too low")

ERROR_HINTS: dict[ErrorKind, str] = {
    "auth": "Check the API key.",
    "quota": "Check the account's credit and spending limit.",
    "not_found": "Check the model's name and the server's address.",
    "context_overflow": "Shorten the input, or give the model a larger context.",
}


def classify_error(status: int, body: str) -> ErrorKind:
    """Return the category of an error response that has this `status` code and `body` text."""
    if status == 402 or _QUOTA_PATTERN.search(body):
        return "quota"
    if status == 429:
        return "rate_limit"
    # Gemini reports an invalid key with status 400.
    if status in (401, 403) or "API_KEY_INVALID" in body:
        return "auth"
    # Local servers report these two errors with status 400, 404 or 500, so the body decides.
    if status == 413 or _CONTEXT_OVERFLOW_PATTERN.search(body):
        return "context_overflow"
    if _TOOLS_UNSUPPORTED_PATTERN.search(body):
        return "tools_unsupported"
    if status in (404, 405, 501) or 300 <= status < 400:
        return "not_found"
    if status in (408, 409) or status >= 500:
        return "unavailable"
    return "bad_request"


def extract_error_message(body: str) -> str:
    """Return the message in the JSON error `body`, or all of `body` if it has none."""
    try:
        value = json.loads(body)
    except ValueError, RecursionError:
        return body
    for key in ("error", "detail", "message"):
        if isinstance(value, dict) and value.get(key):
            value = value[key]
    return value if isinstance(value, str) else body


def parse_retry_after(headers: Mapping[str, str], body: str) -> float | None:
    """Return the delay in seconds that a response asks for, or None.

    It is read from `headers`, as milliseconds, seconds or a date, or from Gemini's `retryDelay` in `body`.
    """
    body_match = re.search(r'"retryDelay":\s*"([\d.]+)s"', body)
    header = headers.get("retry-after", "")
    for text, unit_seconds in (
        (headers.get("retry-after-ms"), 0.001),
        (header, 1),
        (body_match and body_match[1], 1),
    ):
        with contextlib.suppress(ValueError):
            if text and math.isfinite(seconds := float(text) * unit_seconds):
                return max(0.0, seconds)
    with contextlib.suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return None
