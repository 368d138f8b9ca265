"""The base class of the built-in providers, which call a model over HTTP.

It resolves the URL and the API key, makes one attempt under a timeout, reads streams, caches the model's
capabilities, and converts every failure to a `ModelError` whose message contains no secret.
"""

import asyncio
import importlib.util
import json
import os
import re
import threading
import time
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any, ClassVar
from urllib.parse import urlencode

lazy import httpx2

from neuron_core.errors import UsageError
from neuron_core.io_loop import run_on_io_loop
from neuron_core.models import http_errors
from neuron_core.models.base import (
    Capabilities,
    ChatRequest,
    ErrorKind,
    Model,
    ModelError,
    ModelReply,
    Traits,
)
from neuron_core.models.endpoint import Endpoint
from neuron_core.models.streaming import Chunk, StreamRequest, iter_chunk_texts
from neuron_core.models.turns import ReplyBuilder, replace_lone_surrogates
from neuron_core.redaction import sanitize_server_text

type TextCallback = Callable[[str], object]

_PROBE_CACHE_SECONDS = 300
_UNSUPPORTED_FIELD_PATTERN = re.compile(
    r"not support|unsupported|unavailable|unknown|unrecognized|not permitted", re.IGNORECASE
)
# SDKs have circular imports, so a concurrent import on another thread could see a partly initialized module.
_sdk_import_lock = threading.Lock()
_MALFORMED_REPLY_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class RemoteModel[Client](Model):
    """A model behind an HTTP API. A subclass implements the provider's client and wire format.

    Args:
        model: The provider's name for the model.
        base_url: The server's URL. By default it is read from `base_url_variable`, or is `default_base_url`.
        api_key: The API key. By default it is read from `key_variables`.
        timeout_seconds: The time limit of one attempt.

    Attributes:
        provider: The prefix of the model's `name`.
        base_url_variable: The environment variable for the server's URL.
        key_variables: The environment variables for the API key. If there are any, the provider's own server
            requires a key.
        optional_fields: Request fields that some of the provider's models reject, and that can be omitted.

    Raises:
        UsageError: The SDK is not installed, the key is missing, or the URL or the key is malformed.
    """

    provider: ClassVar[str]
    default_base_url: ClassVar[str]
    base_url_variable: ClassVar[str]
    key_variables: ClassVar[tuple[str, ...]] = ()
    traits: ClassVar[Traits]
    optional_fields: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self, model: str, *, base_url: str | None, api_key: str | None, timeout_seconds: float
    ) -> None:
        self.name = f"{self.provider}:{model}"
        if self.traits.sdk and not _is_installed(self.traits.sdk[0]):
            raise UsageError(f"{self.name} needs its SDK. Run: pip install 'neuron-synapse[{self.provider}]'")
        url = base_url or os.environ.get(self.base_url_variable) or self.default_base_url
        key = api_key or next(filter(None, map(os.environ.get, self.key_variables)), "")
        if self.key_variables and not key.strip():
            if url == self.default_base_url:
                raise UsageError(f"{self.name} needs a key. Set {self.key_variables[0]} or SYNAPSE_API_KEY.")
            key = "unset"  # A gateway may need no key, but the SDKs require one.
        self._model_name = model
        self._endpoint = Endpoint(self.name, url, key)
        self._timeout_seconds = timeout_seconds
        self._rejects_tools = False
        self._rejected_fields: set[str] = set()
        self._has_answered = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._client_future: asyncio.Future[Client] | None = None
        self._probe_future: asyncio.Future[Capabilities] | None = None
        self._probed_at = 0.0

    def __repr__(self) -> str:
        return f"<{self.name} at {self._endpoint.url}>"

    @abstractmethod
    def _create_client(self, http_client: Any) -> Client:
        """Import the SDK, and create its client on the shared `http_client`. It runs on a worker thread."""

    @abstractmethod
    def _build_body(self, request: ChatRequest) -> dict[str, Any]:
        """Convert `request` to the provider's JSON request body."""

    @abstractmethod
    async def _send_request(self, client: Client, body: dict[str, Any]) -> str:
        """Post `body` and return the response's text, which is parsed here because SDKs validate little."""

    @abstractmethod
    def _parse_reply(self, body: dict[str, Any], builder: ReplyBuilder) -> ModelReply:
        """Convert the provider's JSON response `body` to a reply, through `builder`."""

    @abstractmethod
    def _build_stream_request(self, client: Client) -> StreamRequest:
        """Return the URL, the headers and the extra body fields of a streaming request."""

    @abstractmethod
    def _merge_chunk(self, body: Chunk, chunk: Chunk) -> str:
        """Merge `chunk` into the `body` that `_parse_reply` will get, and return the text that it adds."""

    @abstractmethod
    def _is_complete(self, body: Chunk) -> bool:
        """Return whether `body` includes the final chunk of the reply."""

    async def _probe_capabilities(self, client: Client) -> Capabilities:
        """Query the server for the model's context size and tool support."""
        return Capabilities()

    async def chat(self, request: ChatRequest) -> ModelReply:
        return await run_on_io_loop(self._attempt_call(request))

    async def stream(self, request: ChatRequest) -> AsyncGenerator[str | ModelReply]:
        text_chunks: asyncio.Queue[str | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def on_text(text: str) -> None:
            loop.call_soon_threadsafe(text_chunks.put_nowait, text)

        attempt = asyncio.ensure_future(run_on_io_loop(self._attempt_call(request, on_text)))
        attempt.add_done_callback(lambda _: text_chunks.put_nowait(None))
        try:
            while text_chunk := await text_chunks.get():
                yield text_chunk
            yield attempt.result()
        finally:
            attempt.cancel()

    async def capabilities(self) -> Capabilities:
        capabilities = await run_on_io_loop(self._get_cached_capabilities())
        return capabilities._replace(native_tools=False) if self._rejects_tools else capabilities

    async def _get_client(self) -> Client:
        """Return the client for the running event loop, and create it on first use."""
        loop = asyncio.get_running_loop()

        def create_client() -> Client:
            with _sdk_import_lock:
                return self._create_client(self._endpoint.get_http_client(loop))

        if self._client_future is None or self._loop is not loop:
            self._loop, self._probe_future = loop, None
            self._client_future = loop.run_in_executor(None, create_client)
        try:
            return await asyncio.shield(self._client_future)
        except Exception as error:
            self._client_future = None
            model_error = self._build_error(
                "bad_request", "could not be set up", f"{type(error).__name__}: {error}"
            )
        raise model_error

    async def _get_cached_capabilities(self) -> Capabilities:
        client = await self._get_client()
        if self._probe_future is None or time.monotonic() - self._probed_at > _PROBE_CACHE_SECONDS:
            self._probed_at = time.monotonic()
            self._probe_future = asyncio.ensure_future(self._probe_capabilities(client))
        return await asyncio.shield(self._probe_future)

    async def _attempt_call(self, request: ChatRequest, on_text: TextCallback | None = None) -> ModelReply:
        """Send `request`, as a stream if there is an `on_text` callback, and return the reply."""
        client = await self._get_client()
        stream_request = on_text and self._build_stream_request(client)
        fields = self._build_body(request) | (stream_request.fields if stream_request else {})
        body = replace_lone_surrogates(
            {field: value for field, value in fields.items() if field not in self._rejected_fields}
        )
        response_text = None
        try:
            async with asyncio.timeout(self._timeout_seconds):
                response_text = await (
                    self._read_stream(stream_request, body, on_text)
                    if stream_request and on_text
                    else self._send_request(client, body)
                )
        except Exception as error:
            model_error = self._convert_exception(error)
        if response_text is not None:
            try:
                reply = self._parse_reply(
                    replace_lone_surrogates(json.loads(response_text)), ReplyBuilder(self.name, request)
                )
            except _MALFORMED_REPLY_ERRORS:
                model_error = self._build_bad_reply_error(response_text)
            else:
                self._record_success()
                return reply
        if model_error.kind == "bad_request" and _UNSUPPORTED_FIELD_PATTERN.search(
            error_text := str(model_error)
        ):
            # Only a rejection reveals which fields a model accepts. Omit the named fields from now on.
            rejected_fields = {
                field
                for field in self.optional_fields
                if field in body and re.search(rf"\b{field}\b", error_text)
            }
            if rejected_fields:
                self._rejected_fields |= rejected_fields
                return await self._attempt_call(request, on_text)
        if model_error.kind == "tools_unsupported":
            self._rejects_tools = True
        # Raise it outside `except`, so that the SDK's exception, which may contain the key, is not chained.
        raise model_error

    async def _read_stream(
        self, stream_request: StreamRequest, request_body: dict[str, Any], on_text: TextCallback
    ) -> str:
        """Return the equivalent non-streaming response body, or the first chunk that is an error or
        malformed.
        """
        endpoint = self._endpoint
        url = (
            f"{stream_request.url}{'&' if '?' in stream_request.url else '?'}{urlencode(endpoint.query)}"
            if endpoint.query
            else stream_request.url
        )
        http_client = endpoint.get_http_client(asyncio.get_running_loop())
        async with http_client.stream(
            "POST", url, json=request_body, headers=stream_request.headers
        ) as response:
            if not response.is_success or (chunk_texts := iter_chunk_texts(response)) is None:
                await response.aread()
                return response.raise_for_status().text
            body: Chunk = {}
            async for chunk_text in chunk_texts:
                try:
                    chunk = json.loads(chunk_text)
                    if chunk.get("error") or chunk.get("type") == "error":
                        return chunk_text
                    added_text = self._merge_chunk(body, chunk)
                except _MALFORMED_REPLY_ERRORS:
                    return chunk_text
                if added_text and isinstance(added_text, str):
                    on_text(added_text)
        if not self._is_complete(body):
            raise ConnectionError("its stream ended before the reply was complete")
        return json.dumps(body)

    def _record_success(self) -> None:
        # After the first success, probe again if the context size is unknown: the server may have been down,
        # or may not have loaded the model.
        probe = self._probe_future
        if not self._has_answered and probe and probe.done() and probe.result().context_tokens is None:
            self._probe_future = None
        self._has_answered = True

    def _convert_exception(self, error: Exception) -> ModelError:
        response = getattr(error, "response", None)
        if isinstance(response, httpx2.Response) and not response.is_success:
            return self._build_http_error(response.status_code, response.headers, response.text)
        if isinstance(error, TimeoutError):
            return self._build_error("timeout", f"did not answer in {self._timeout_seconds:g} s")
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, httpx2.RequestError | OSError):
            cause = cause.__cause__
        if cause is not None:
            detail = str(cause) or type(cause).__name__
            return self._build_error(
                "unavailable", "could not be reached", detail, "Check that its server is up."
            )
        if isinstance(error, json.JSONDecodeError):
            return self._build_bad_reply_error(error.doc)
        return self._build_error("bad_request", "could not be called", f"{type(error).__name__}: {error}")

    def _build_http_error(self, status: int, headers: Mapping[str, str], body: str) -> ModelError:
        kind = http_errors.classify_error(status, body)
        error = self._build_error(
            kind, f"answered {status}", http_errors.extract_error_message(body), self._get_hint(kind)
        )
        error.retry_after = http_errors.parse_retry_after(headers, body)
        return error

    def _build_bad_reply_error(self, body: str) -> ModelError:
        # A gateway that has already sent status 200 reports a later failure in the body.
        kind = http_errors.classify_error(500, body) if '"error"' in body else "unavailable"
        kind = "bad_reply" if kind == "unavailable" else kind
        return self._build_error(
            kind, "sent no chat reply", http_errors.extract_error_message(body), self._get_hint(kind)
        )

    def _get_hint(self, kind: ErrorKind) -> str:
        return http_errors.ERROR_HINTS.get(kind, "")

    def _build_error(self, kind: ErrorKind, summary: str, detail: str = "", hint: str = "") -> ModelError:
        """Return an error that names the model and its URL. Secrets are redacted from `detail`."""
        detail = sanitize_server_text(detail, self._endpoint.secrets).removesuffix(".")
        message = f"{self.name} at {self._endpoint.url} {summary}{': ' if detail else ''}{detail}. {hint}"
        return ModelError(message.strip(), kind=kind)


def drop_unset(**settings: Any) -> dict[str, Any]:
    """Return `settings` without the values that are None or empty. Zero and False are kept."""
    return {name: value for name, value in settings.items() if value not in (None, "", (), [], {})}


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False
