"""Reads a streamed reply, sent as server-sent events or newline-delimited JSON, and merges its chunks."""

from collections.abc import AsyncIterator
from typing import Any, NamedTuple

lazy from httpx2 import EventSource, Response

type Chunk = dict[str, Any]


class StreamRequest(NamedTuple):
    """The target of a streaming request. `fields` are added to the usual request body."""

    url: str
    headers: dict[str, str]
    fields: dict[str, Any]


def get_sdk_headers(client: Any) -> dict[str, str]:
    """Return the headers that `client`, an OpenAI or Anthropic SDK client, would send."""
    headers = {**client.auth_headers, **client.default_headers}
    return {name: value for name, value in headers.items() if isinstance(value, str)}


def iter_chunk_texts(response: Response) -> AsyncIterator[str] | None:
    """Return the JSON text of each chunk of `response`, or None if a gateway sent it without streaming."""
    content_type = response.headers.get("content-type", "")
    return (
        _iter_event_data(response)
        if "event-stream" in content_type
        else _iter_json_lines(response)
        if "ndjson" in content_type
        else None
    )


async def _iter_event_data(response: Response) -> AsyncIterator[str]:
    # OpenAI's last event contains the entire reply, so the event size must be unlimited.
    async for event in EventSource(response, max_event_size=None):
        if event.data.strip() not in ("", "[DONE]"):
            yield event.data


async def _iter_json_lines(response: Response) -> AsyncIterator[str]:
    # `aiter_lines()` would also split at the Unicode line separators that a JSON string may contain.
    partial_line = ""
    async for text in response.aiter_text():
        *lines, partial_line = (partial_line + text).split("\n")
        for line in filter(str.strip, lines):
            yield line
    if partial_line.strip():
        yield partial_line


def merge_delta(accumulated: Chunk, delta: Chunk, replaced_keys: tuple[str, ...] = ()) -> None:
    """Merge `delta` into `accumulated` in place.

    Objects are merged recursively, and strings and lists are concatenated. Any other value is replaced,
    except by None or "". So are the values of `replaced_keys`, which servers repeat in every chunk.
    """
    for key, value in delta.items():
        current = accumulated.get(key)
        if isinstance(current, dict) and isinstance(value, dict):
            merge_delta(current, value, replaced_keys)
        elif isinstance(current, str | list) and type(value) is type(current) and key not in replaced_keys:
            accumulated[key] = current + value  # type: ignore[operator]
        elif value not in (None, "") or key not in accumulated:
            accumulated[key] = value
