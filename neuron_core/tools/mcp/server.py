"""Exposes the tools of a Model Context Protocol (MCP) server, over stdio or streamable HTTP."""

import asyncio
import contextlib
import importlib
import json
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

lazy from mcp import Client
lazy from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
lazy from mcp.types import (
    CONNECTION_CLOSED,
    INTERNAL_ERROR,
    INVALID_REQUEST,
    PARSE_ERROR,
    REQUEST_TIMEOUT,
    CallToolResult,
    Tool,
)

from neuron_core.errors import SynapseError, UsageError
from neuron_core.io_loop import run_on_io_loop
from neuron_core.models.endpoint import Endpoint
from neuron_core.redaction import redact_secrets, sanitize_server_text, strip_url_credentials
from neuron_core.tools.base import BaseTool, ToolResult
from neuron_core.tools.idempotency import idempotency_key
lazy from neuron_core.tools.mcp.session import McpSession

_MIN_START_TIMEOUT_SECONDS = 15
_MAX_LISTING_PAGES = 1000


class McpError(SynapseError):
    """A request to an MCP server failed. If `interrupted` is true, the server may still have acted on it."""

    def __init__(self, message: str, *, interrupted: bool = False) -> None:
        super().__init__(message)
        self.interrupted = interrupted


class McpServer:
    """A client of one MCP server. It connects on first use, and reconnects after a timeout or a crash.

    Args:
        name: The server's name, for error messages and to prefix tool names that collide.
        command: The program and arguments of a stdio server. Give this or `url`.
        url: The address of a streamable HTTP server.
        env: Environment variables for `command`. Their values are redacted from errors.
        headers: HTTP headers for `url`. Their values are redacted from errors.
        timeout_seconds: The timeout of each request.
        cwd: The working directory of `command`.

    Raises:
        UsageError: Both or neither of `command` and `url` are given, or one is invalid.
    """

    def __init__(
        self,
        name: str,
        command: Sequence[str] | None = None,
        url: str | None = None,
        env: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout_seconds: float = 30,
        cwd: str | os.PathLike[str] | None = None,
    ) -> None:
        self.name = name
        self._label = f'MCP server "{name}"'
        if bool(command) == bool(url):
            raise UsageError(f"{self._label} needs either a command or a url.")
        if isinstance(command, str):
            raise UsageError(f'The command of {self._label} must be a list, such as ["python", "server.py"].')
        self._command = tuple(command or ())
        self._endpoint = Endpoint(self._label, url, "", setting="its url") if url else None
        self._url = strip_url_credentials(url.strip()) if url else ""
        self._env = dict(env or {})
        self._headers = {header: value.strip() for header, value in (headers or {}).items()}
        self._timeout_seconds = timeout_seconds
        self._cwd = Path(cwd) if cwd else None
        # Any value may be a secret, except existing paths and short words, which error messages need.
        secret_candidates = [
            value for value in (*self._env.values(), *self._headers.values()) if len(value) > 5
        ]
        self._secrets = [value.rpartition(" ")[2] for value in secret_candidates if not os.path.exists(value)]
        self._secrets += self._endpoint.secrets if self._endpoint else []
        self._tools: list[BaseTool] | None = None
        self._current_session: McpSession | None = None
        self._sessions: set[McpSession] = set()

    async def tools(self) -> list[BaseTool]:
        """Return all of the server's tools. The listing is fetched once.

        Raises:
            McpError: The server cannot be started or reached, or the listing fails.
        """
        if self._tools is None:
            definitions = await run_on_io_loop(self._send_request("list its tools", _list_all_tools))
            self._tools = [_McpTool(self, definition) for definition in definitions]
        return list(self._tools)

    async def aclose(self) -> None:
        """Disconnect, and wait for a stdio server's process to exit."""
        if self._sessions:
            await run_on_io_loop(self._close_sessions())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _close_sessions(self) -> None:
        sessions = list(self._sessions)
        for session in sessions:
            session.stop()
        for session in sessions:
            await session.wait_until_closed()

    async def _call_tool(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        meta: Any = None
        with contextlib.suppress(UsageError):  # Outside an engine, the call has no idempotency key.
            meta = {"synapse/idempotency_key": idempotency_key()}
        request = self._send_request(
            f"run {name}", lambda client: client.call_tool(name, arguments, meta=meta)
        )
        try:
            result = await run_on_io_loop(request)
        except McpError as error:
            return ToolResult(error=str(error), metadata={"interrupted": True} if error.interrupted else {})
        text = _extract_text(result)
        if result.is_error:
            return ToolResult(
                error=redact_secrets(text, self._secrets) or f"{name} failed and gave no reason."
            )
        if result.structured_content is not None:
            return ToolResult(result.structured_content)
        # Servers without output schemas send their objects as text, and rules need the fields.
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(text), dict):
                json.dumps(parsed, allow_nan=False)
                return ToolResult(parsed)
        return ToolResult(text)

    async def _get_session(self) -> McpSession:
        if self._current_session is None:
            # Importing the SDK takes about a second, which must not block the model calls on this loop.
            await asyncio.to_thread(importlib.import_module, "neuron_core.tools.mcp.session")

        previous = self._current_session
        if previous is not None and not previous.is_retired:
            return previous
        if previous is not None and not previous.active_request_count:
            previous.stop()
        session = self._current_session = McpSession()
        if self._endpoint:
            transport = session.open_http_transport(self._endpoint, self._url, self._headers)
        else:
            transport = session.open_stdio_transport(self._command, self._env, self._cwd)
        self._sessions.add(session)
        task = session.start(transport, self._start_timeout_seconds, previous)
        task.add_done_callback(lambda _: self._sessions.discard(session))
        return session

    @property
    def _start_timeout_seconds(self) -> float:
        return max(self._timeout_seconds, _MIN_START_TIMEOUT_SECONDS)

    async def _send_request[T](
        self, action: str, send: Callable[[Client], Awaitable[T]], may_retry: bool = True
    ) -> T:
        session = await self._get_session()

        http_statuses: list[int] = []
        session.active_request_count += 1
        try:
            client = await session.wait_for_client()
            async with asyncio.timeout(self._timeout_seconds):
                with session.collect_statuses(http_statuses):
                    return await send(client)
        except asyncio.CancelledError:
            # The caller's timeout may be shorter than `timeout_seconds`, so the server may be hung.
            session.is_retired |= session.has_started
            raise
        except Exception as error:
            failure = error
            is_connection_lost = isinstance(
                error, TimeoutError | ConnectionClosedError | SessionNotFoundError
            )
            session.is_retired |= is_connection_lost
        finally:
            # Other calls that are in flight on a retired server may still finish.
            session.active_request_count -= 1
            if session.is_retired and not session.active_request_count:
                session.stop()
        if isinstance(failure, SessionNotFoundError) and may_retry:
            # A restarted HTTP server does not know the session, so it has not run the request.
            return await self._send_request(action, send, may_retry=False)
        if isinstance(failure, ConnectionClosedError) and not session.active_request_count:
            await session.wait_until_closed()  # Collect the last of its standard error for the message.
        raise self._build_error(
            session,
            action,
            failure,
            interrupted=session.has_started and not _was_refused(failure, http_statuses),
        )

    def _build_error(
        self, session: McpSession, action: str, failure: BaseException, *, interrupted: bool
    ) -> McpError:
        failure = session.failure or failure
        while isinstance(failure, BaseExceptionGroup):
            failure = failure.exceptions[0]
        if isinstance(failure, TimeoutError):
            timeout_seconds = self._timeout_seconds if session.has_started else self._start_timeout_seconds
            cause = f"no answer in {timeout_seconds:g} s"
        else:
            cause = (
                sanitize_server_text(str(failure), self._secrets).removesuffix(".") or type(failure).__name__
            )
        if session.http_status:
            cause += f" (HTTP {session.http_status})"
        if not session.has_started:
            action = f"be reached at {self._url}" if self._url else "start"
        message = f"{self._label} could not {action}: {cause}."
        if session.is_retired and (
            lines := redact_secrets(session.stderr_tail, self._secrets).strip().splitlines()
        ):
            message += f" Its last output: {sanitize_server_text(' '.join(lines[-3:]), ())}"
        return McpError(message, interrupted=interrupted)


class _McpTool(BaseTool):
    def __init__(self, server: McpServer, definition: Tool) -> None:
        self._server = server
        self.name = self._name_on_server = definition.name
        self.description = definition.description or ""
        self.parameters = {"type": "object", "properties": {}, **definition.input_schema}
        # Without hints, the protocol assumes that a tool is destructive and not idempotent.
        hints = definition.annotations
        self.repeatable = bool(hints and (hints.read_only_hint or hints.idempotent_hint))

    def get_disambiguated_name(self, ordinal: int) -> str:
        return f"{self._server.name}_{self.name}"

    async def run(self, /, **arguments: Any) -> ToolResult:
        return await self._server._call_tool(self._name_on_server, arguments)


def _was_refused(failure: Exception, http_statuses: list[int]) -> bool:
    """Return whether `failure` and the request's `http_statuses` show that the server did not act on it."""
    if http_statuses and (status := http_statuses[-1]) >= 400:
        return status < 500 and status not in (408, 499)  # A gateway's timeout, or its closed connection.
    # The SDK also uses these codes for a response that is lost or unreadable.
    ambiguous_codes = (CONNECTION_CLOSED, INTERNAL_ERROR, INVALID_REQUEST, PARSE_ERROR, REQUEST_TIMEOUT)
    return isinstance(failure, MCPError) and failure.error.code not in ambiguous_codes


async def _list_all_tools(client: Client) -> list[Tool]:
    tools: dict[str, Tool] = {}
    seen_cursors: set[str] = set()
    cursor = None
    for _ in range(_MAX_LISTING_PAGES):
        page = await client.list_tools(cursor=cursor)
        for tool in page.tools:
            tools.setdefault(tool.name, tool)
        cursor = page.next_cursor
        if cursor is None or cursor in seen_cursors:
            return list(tools.values())
        seen_cursors.add(cursor)
    raise ValueError(f"its tool listing has more than {_MAX_LISTING_PAGES} pages")


def _extract_text(result: CallToolResult) -> str:
    def format_block(block: Any) -> str:
        content = getattr(block, "resource", block)
        if (text := getattr(content, "text", None)) is not None:
            return str(text)
        return f"[{block.type}: {getattr(content, 'uri', None) or content.mime_type}]"

    return "\n".join(map(format_block, result.content))
