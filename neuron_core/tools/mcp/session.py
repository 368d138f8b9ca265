"""The lifecycle of one connection to an MCP server, and its stdio and HTTP transports. It runs on the I/O
loop.
"""

import asyncio
import contextlib
import logging
import os
import sys
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from neuron_core.models.endpoint import Endpoint

# Without a handler, each stray line that a server prints puts a traceback on the user's terminal.
logging.getLogger("mcp").addHandler(logging.NullHandler())

_STDERR_TAIL_BYTES = 4000

# Collects the HTTP statuses of one request. The SDK sends each request in a copy of its caller's context.
_request_statuses: ContextVar[list[int]] = ContextVar("synapse_mcp_request_statuses")


class McpSession:
    """One connection. A dedicated task owns the client, since the SDK must be entered and exited in one task.

    Attributes:
        is_retired: Whether new requests must use a new session.
        active_request_count: The number of requests in flight.
        failure: The exception that ended the connection, if any.
        http_status: The status code of the last HTTP POST, if it was an error.
    """

    def __init__(self) -> None:
        self.is_retired = False
        self.active_request_count = 0
        self.failure: BaseException | None = None
        self.http_status: int | None = None
        self._client: Client | None = None
        self._connect_finished = asyncio.Event()
        self._stderr = b""
        self._task: asyncio.Task[None] | None = None
        self._is_stopping = False

    def start(
        self, transport: Any, timeout_seconds: float, previous_session: McpSession | None
    ) -> asyncio.Task[None]:
        """Start the task that owns the connection, and return it.

        Args:
            transport: The result of `open_stdio_transport` or `open_http_transport`.
            timeout_seconds: The timeout for connecting.
            previous_session: The session that this one replaces. If it is stopping, it is awaited first.
        """
        self._task = asyncio.create_task(self._hold_connection(transport, timeout_seconds, previous_session))
        self._task.add_done_callback(lambda _: self._connect_finished.set())
        return self._task

    def collect_statuses(self, statuses: list[int]) -> contextlib.AbstractContextManager[object]:
        """Return a context manager that appends the HTTP status of each request sent in it to `statuses`."""
        return _request_statuses.set(statuses)

    async def wait_for_client(self) -> Client:
        """Wait for the connection and return its client, or raise the exception that prevented it."""
        await self._connect_finished.wait()
        if self._client is None:
            raise self.failure or ConnectionError("the session was closed before it connected")
        return self._client

    @property
    def has_started(self) -> bool:
        """Whether the connection was established, even if it has closed since."""
        return self._client is not None

    @property
    def stderr_tail(self) -> str:
        """The last `_STDERR_TAIL_BYTES` of the server's standard error."""
        return self._stderr.decode(errors="replace")

    def stop(self) -> None:
        """Retire the session and begin to close its connection, without waiting."""
        self.is_retired = True
        # Cancel only once, because a second cancellation would interrupt the SDK's cleanup.
        if self._task and not self._is_stopping:
            self._is_stopping = True
            self._task.cancel()

    async def wait_until_closed(self) -> None:
        """Wait for the task that owns the connection to end."""
        if self._task:
            await asyncio.wait([self._task])

    async def _hold_connection(
        self, transport: Any, timeout_seconds: float, previous_session: McpSession | None
    ) -> None:
        try:
            # The server that this one replaces may hold a port or a lock.
            if previous_session is not None and previous_session._is_stopping:
                await previous_session.wait_until_closed()
            del previous_session
            # If the SDK validated results, an invalid one would look like a failed call and be retried.
            unvalidated_client = Client(transport, cache=None, validate_tool_results=False)
            async with asyncio.timeout(timeout_seconds) as start_timeout, unvalidated_client as client:
                start_timeout.reschedule(None)
                self._client = client
                self._connect_finished.set()
                await asyncio.Event().wait()
        except Exception as error:
            self.failure = error
        finally:
            self.is_retired = True

    @contextlib.asynccontextmanager
    async def open_stdio_transport(
        self, command: Sequence[str], env: Mapping[str, str], cwd: Path | None
    ) -> AsyncIterator[Any]:
        """Start `command` with `env` in `cwd`, under `supervisor.py` on POSIX, and yield its streams."""
        if os.name == "posix":  # On Windows the SDK's job object does the same.
            command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("supervisor.py")), *command]
        parameters = StdioServerParameters(command=command[0], args=list(command[1:]), env=dict(env), cwd=cwd)
        read_descriptor, write_descriptor = os.pipe()
        stderr_reader = threading.Thread(target=self._read_stderr, args=(read_descriptor,), daemon=True)
        stderr_reader.start()
        try:
            with open(write_descriptor, "w") as stderr_file:
                async with stdio_client(parameters, stderr_file) as streams:
                    stderr_file.close()
                    yield streams
        finally:
            await asyncio.to_thread(stderr_reader.join, 1)

    def _read_stderr(self, descriptor: int) -> None:
        with open(descriptor, "rb", buffering=0) as pipe:
            while chunk := pipe.read(65536):
                self._stderr = (self._stderr + chunk)[-_STDERR_TAIL_BYTES:]
        # The pipe closes when the server exits, so the next call starts a new one instead of failing.
        self.is_retired = True

    @contextlib.asynccontextmanager
    async def open_http_transport(
        self, endpoint: Endpoint, url: str, headers: Mapping[str, str]
    ) -> AsyncIterator[Any]:
        """Connect to `url` with `headers` and the credentials and proxy setting of `endpoint`, and yield the
        streams.
        """

        async def record_status(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                self.http_status = response.status_code if response.is_error else None
                _request_statuses.get([]).append(response.status_code)

        http_client = await asyncio.to_thread(
            httpx2.AsyncClient,
            headers={**endpoint.basic_auth_headers, **headers},
            params=endpoint.query,
            timeout=httpx2.Timeout(None, connect=10),
            trust_env=not endpoint.bypasses_proxy,
            event_hooks={"response": [record_status]},
        )
        async with http_client, streamable_http_client(url, http_client=http_client) as streams:
            yield streams
