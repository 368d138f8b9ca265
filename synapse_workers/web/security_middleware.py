"""ASGI middleware that validates each request's Host, Origin and token, and adds security headers.

The Host check prevents DNS rebinding, and the Origin check prevents cross-site request forgery.
"""

import ipaddress
import re
import socket
from collections.abc import Iterable

from anyio import to_thread
from redis import RedisError
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from synapse_workers.errors import RedisUnavailable
from synapse_workers.web.auth import TokenAuthenticator

# These paths return no run data. Every other path is authenticated, so a new route is protected by default.
_PUBLIC_PATH_PATTERN = re.compile(r"/|/docs|/openapi\.json|/healthz|/(static|viewer)/[\w.-]+")
_HOST_PATTERN = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+?)\.?)(?::[0-9]+)?")
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; "
    "form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def parse_host_name(header: str) -> str | None:
    """Return the lower-case host of `header`, which is `HOST[:PORT]`, or None if it is malformed."""
    match = _HOST_PATTERN.fullmatch(header.lower())
    return match[1] or match[2] if match else None


class SecurityMiddleware:
    """Rejects untrusted requests, and stores the `Caller` of each authenticated one in
    `request.state.caller`.
    """

    def __init__(
        self, app: ASGIApp, authenticator: TokenAuthenticator, allowed_hosts: Iterable[str], is_exposed: bool
    ) -> None:
        """Wrap `app`.

        Args:
            app: The application to protect.
            authenticator: Verifies bearer tokens.
            allowed_hosts: The host names to accept, besides localhost and loopback addresses.
            is_exposed: Whether the server listens on a non-loopback address. If so, the machine's name and
                any IP address are accepted too.
        """
        self._app, self._authenticator, self._is_exposed = app, authenticator, is_exposed
        self._allowed_hosts = {
            "localhost",
            *allowed_hosts,
            *([socket.gethostname().lower()] if is_exposed else []),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        await (await self._check_request(scope) or self._app)(scope, receive, send_with_headers)

    async def _check_request(self, scope: Scope) -> JSONResponse | None:
        """Return the error response for the request, or None if it is allowed."""
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        is_public = _PUBLIC_PATH_PATTERN.fullmatch(scope["path"]) is not None
        if not self._is_allowed_host(parse_host_name(host)):
            hint = "To accept that name, start the server with --allow-host NAME."
            return JSONResponse({"detail": f"This server does not accept the host {host!r}. {hint}"}, 403)
        # Browsers send no Origin for an image or a script, so Sec-Fetch-Site is checked too. A link on
        # another site can still open a public page.
        is_page_navigation = is_public and headers.get("sec-fetch-mode") == "navigate"
        is_cross_site = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        origin = headers.get("origin", f"http://{host}").lower()
        if origin not in (f"http://{host}", f"https://{host}") or (is_cross_site and not is_page_navigation):
            return JSONResponse({"detail": "Cross-origin requests are not allowed."}, 403)
        return (
            None if is_public else await self._authenticate_request(scope, headers.get("authorization", ""))
        )

    async def _authenticate_request(self, scope: Scope, authorization: str) -> JSONResponse | None:
        try:
            caller = await to_thread.run_sync(self._authenticator.authenticate_caller, authorization)
        except RedisUnavailable, RedisError:
            # The original message contains Redis's address, and this caller is not authenticated.
            return JSONResponse({"detail": "Redis is unavailable."}, 503, {"Retry-After": "5"})
        if caller is None:
            message = "The token is missing or invalid. Send the header Authorization: Bearer TOKEN."
            return JSONResponse({"detail": message}, 401, {"WWW-Authenticate": "Bearer"})
        scope.setdefault("state", {})["caller"] = caller
        return None

    def _is_allowed_host(self, name: str | None) -> bool:
        if name in self._allowed_hosts:
            return True
        try:
            # An exposed server accepts any IP address: DNS rebinding requires a name, and a server behind NAT
            # cannot know its own addresses.
            return ipaddress.ip_address(name or "").is_loopback or self._is_exposed
        except ValueError:
            return False
