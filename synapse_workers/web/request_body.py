"""Reads a request body with a size limit, and parses it as JSON."""

import asyncio
import contextlib
import json
from typing import Annotated, Any

from fastapi import Depends
from starlette.requests import Request

from neuron_core.serialization.json_values import MAX_BYTES, format_excerpt
from solvers.tabular.json_records import parse_json
from synapse_workers.errors import InvalidInput, PayloadTooLarge
from synapse_workers.payloads import Payload

_DRAIN_TIMEOUT_SECONDS = 2


async def read_body(request: Request) -> bytes:
    """Read the body of `request`. Buffering stops at `MAX_BYTES`, whether or not Content-Length is declared.

    Raises:
        PayloadTooLarge: The body is longer than `MAX_BYTES`.
    """
    body, chunks = bytearray(), request.stream()
    if int(request.headers.get("content-length", 0)) <= MAX_BYTES:
        async for chunk in chunks:
            body += chunk
            if len(body) > MAX_BYTES:
                break
        else:
            return bytes(body)
    if body or "expect" not in request.headers:
        # Drain the remainder. Many clients read the response only after sending everything, and would
        # otherwise see a broken pipe instead of status 413.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_TIMEOUT_SECONDS):
                async for _ in chunks:
                    pass
    raise PayloadTooLarge(
        f"The body is too large: the limit is {MAX_BYTES:,} bytes. "
        "Store the data elsewhere and pass a reference to it."
    )


RawBody = Annotated[bytes, Depends(read_body)]


def describe_request_body(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the `openapi_extra` that documents a route's `RawBody` as JSON that matches `schema`."""
    return {"requestBody": {"content": {"application/json": {"schema": schema}}}}


def parse_json_body(body: bytes) -> Any:
    """Parse `body` as JSON regardless of its Content-Type, so that a plain `curl -d` works. An empty body is
    `{}`.

    Raises:
        InvalidInput: `body` is not valid JSON.
    """
    try:
        return parse_json(body.decode(json.detect_encoding(body)).strip() or "{}")
    except UnicodeDecodeError:
        raise InvalidInput("The request body is invalid: it is not UTF-8.") from None
    except ValueError as error:
        raise InvalidInput(f"The request body is invalid: {error}.") from None


def parse_object_body(body: bytes) -> Payload:
    """Parse `body` like `parse_json_body`, and raise `InvalidInput` unless it is a JSON object."""
    if not isinstance(value := parse_json_body(body), dict):
        raise InvalidInput(
            f'The body must be a JSON object such as {{"name": 1}}, not {format_excerpt(value, 60)}.'
        )
    return value
