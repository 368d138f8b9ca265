"""The validated URL and credentials of an HTTP server, and the connection pool that all endpoints share."""

import asyncio
import base64
import functools
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

lazy import httpx2

from neuron_core.errors import UsageError
from neuron_core.redaction import strip_url_credentials

CONNECT_TIMEOUT_SECONDS = 10
_PROBE_TIMEOUT_SECONDS = 2


class Endpoint:
    """The URL and the credentials of a model server or an MCP server.

    A user name and password in the URL are moved to a header, so that logs do not show them.

    Args:
        owner: The name of the model or server, for error messages.
        address: The URL, which may have credentials and a query string.
        key: The API key, or "" if there is none.
        setting: The setting that `address` came from, for error messages.

    Attributes:
        url: The URL without credentials, query string or trailing slash.
        query: The parameters of the query string.
        secrets: The strings to redact from error messages.
        basic_auth_headers: The header for the URL's credentials, if it has any.
        headers: `basic_auth_headers`, or else a bearer token header for `key`.
        bypasses_proxy: Whether to ignore the proxy settings in the environment.

    Raises:
        UsageError: `address` is not an HTTP URL, or `key` is not printable ASCII.
    """

    def __init__(
        self, owner: str, address: str, key: str, setting: str = "SYNAPSE_BASE_URL or base_url"
    ) -> None:
        address = address.strip()
        try:
            parts = urlsplit(address)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or not address.isprintable() or " " in address:
            raise UsageError(
                f"The address of {owner} is not a URL. Set {setting} "
                "to http://HOST:PORT or https://HOST, with the server's path if it has one."
            )
        self.key = key.strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise UsageError(
                f"The API key of {owner} contains non-ASCII or unprintable characters. Copy it again."
            )
        self.url = strip_url_credentials(address).rstrip("/")
        self.query = dict(parse_qsl(parts.query))
        self.secrets = [self.key, *self.query.values()]
        self.basic_auth_headers: dict[str, str] = {}
        if parts.username or parts.password:
            user, password = unquote(parts.username or ""), unquote(parts.password or "")
            token = base64.b64encode(f"{user}:{password}".encode()).decode()
            self.secrets += [password or user, token]
            self.basic_auth_headers = {"Authorization": f"Basic {token}"}
        self.headers = self.basic_auth_headers or (
            {"Authorization": f"Bearer {self.key}"} if self.key else {}
        )
        self.bypasses_proxy = _is_local(address)

    def set_default_path(self, path: str) -> None:
        """Append `path` to `url`, unless that already has a path."""
        if not urlsplit(self.url).path:
            self.url += path

    def get_http_client(self, loop: asyncio.AbstractEventLoop) -> httpx2.AsyncClient:
        """Return the shared client for `loop`. The first call is slow, so make it on another thread."""
        return _get_shared_client(loop, self.bypasses_proxy)

    async def fetch_json(self, url: str, headers: dict[str, str] | None = None) -> Any:
        """Return the JSON at `url`, or None on any failure, since metadata endpoints are optional.

        Args:
            url: The full URL to get.
            headers: The headers to send instead of the endpoint's own.
        """
        http_client = self.get_http_client(asyncio.get_running_loop())
        # Close the connection, or a server that accepts one connection at a time would stay blocked.
        headers = {**(headers or self.headers), "Connection": "close"}
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT_SECONDS):
                response = await http_client.get(url, headers=headers, params=self.query)
            return response.json() if response.is_success else None
        except httpx2.HTTPError, httpx2.InvalidURL, TimeoutError, ValueError:
            return None


def _is_local(url: str) -> bool:
    """Return whether `url` is plain HTTP on this machine, which a configured proxy could not reach."""
    parts = urlsplit(url)
    return parts.scheme == "http" and parts.hostname in ("localhost", "127.0.0.1", "::1", "0.0.0.0")


@functools.cache
def _get_shared_client(loop: asyncio.AbstractEventLoop, bypasses_proxy: bool) -> httpx2.AsyncClient:
    # Redirects stay disabled, because one could send the API key to another host.
    return httpx2.AsyncClient(
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=64),
        timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT_SECONDS),
        trust_env=not bypasses_proxy,
    )
