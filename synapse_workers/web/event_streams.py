"""Streams a run's events as server-sent events (SSE).

Each stream has a reader task that fills a bounded queue, so a slow HTTP client applies backpressure.
"""

import asyncio
from collections.abc import AsyncIterator

from synapse_workers.client.async_client import AsyncClient
from synapse_workers.errors import RedisUnavailable, UnknownRun
from synapse_workers.runs import Event
from synapse_workers.web.workflow_service import WorkflowService

# The interval of keep-alive comments. Proxies close idle connections.
_KEEP_ALIVE_SECONDS = 15
_MAX_BUFFERED_MESSAGES = 500


class EventStreams:
    """Creates a server's event streams, and ends them at shutdown."""

    def __init__(self, service: WorkflowService) -> None:
        # An `AsyncClient` has its own threads, so a burst of events cannot delay other requests.
        self._client = AsyncClient.from_client(service.client)
        self._readers: set[asyncio.Task[None]] = set()
        self._is_closed = False

    def close(self) -> None:
        """End every stream. Clients can resume later, or on another server, with `Last-Event-ID`."""
        self._is_closed = True
        for reader in self._readers:
            reader.cancel()

    async def stream_events(self, run_id: str, after: int) -> AsyncIterator[str]:
        """Yield SSE text for the events of `run_id` with an id greater than `after`, until the run ends."""
        yield ": open\n\n"
        if self._is_closed:
            return
        buffer: asyncio.Queue[str] = asyncio.Queue(_MAX_BUFFERED_MESSAGES)
        reader = asyncio.create_task(self._read_events(run_id, after, buffer))
        # The empty message wakes the loop below when the reader ends.
        reader.add_done_callback(lambda _: None if buffer.full() else buffer.put_nowait(""))
        self._readers.add(reader)
        try:
            while not (reader.done() and buffer.empty()):
                try:
                    first_message = await asyncio.wait_for(buffer.get(), _KEEP_ALIVE_SECONDS)
                except TimeoutError:
                    first_message = ": waiting\n\n"
                yield first_message + "".join(buffer.get_nowait() for _ in range(buffer.qsize()))
        finally:
            self._readers.remove(reader)
            reader.cancel()

    async def _read_events(self, run_id: str, after: int, buffer: asyncio.Queue[str]) -> None:
        while True:
            try:
                async for event in self._client.events(run_id, after):
                    await buffer.put(format_sse_message(event, after))
                    after = event.id
                return
            except UnknownRun:
                return
            except RedisUnavailable:
                await asyncio.sleep(0.1)


def format_sse_message(event: Event, after: int) -> str:
    """Format `event` as an SSE message. It has an `id` line only if it is stored: its id is greater than
    `after`.
    """
    return (f"id: {event.id}\n" if event.id > after else "") + f"data: {event.to_json()}\n\n"
