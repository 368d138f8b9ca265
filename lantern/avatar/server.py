"""The avatar's loopback HTTP server: static files, a server-sent event stream, and JSON commands.

It uses `http.server`, because a web framework would add to the command's memory use. Every request must be
same-origin, and the `/speaker/` routes also need the bearer token.
"""

import contextlib
import json
import secrets
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import TCPServer
from typing import Any, Self

from lantern import preferences
from lantern.avatar.client import AvatarClient
from lantern.avatar.state import AvatarState
from neuron_core import SynapseError, UsageError

_PAGE_DIRECTORY = Path(__file__).with_name("page")
_STATIC_FILES = {
    "/": ("index.html", "text/html"),
    "/avatar.css": ("avatar.css", "text/css"),
    "/avatar.js": ("avatar.js", "text/javascript"),
    "/dom.js": ("dom.js", "text/javascript"),
    "/panels.js": ("panels.js", "text/javascript"),
    "/voice.js": ("voice.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}
_MAX_BODY_BYTES = 32 * 2**20
_MAX_SNOOZE_SECONDS = 30 * 86400


class AvatarServer(ThreadingHTTPServer):
    """A context manager that serves the avatar on a background thread.

    Attributes:
        state: The view that the pages display.
        snooze: Snoozes all hosts for a number of seconds, and returns the Unix time at which that ends.
        client: This server's port and token.
        url: The page's address.
    """

    def __init__(self, state: AvatarState, snooze: Callable[[float], float], port: int = 0) -> None:
        """Bind `port` on 127.0.0.1, or any free port if it is 0.

        Raises:
            UsageError: If `port` cannot be bound.
        """
        try:
            super().__init__(("127.0.0.1", port), _RequestHandler)
        except OSError as error:
            raise UsageError(
                f"Cannot listen on --port {port}: {error.strerror}. Choose another port, or omit the option."
            ) from None
        self.state, self.snooze = state, snooze
        self.client = AvatarClient(self.server_address[1], secrets.token_urlsafe())
        self.url = f"http://127.0.0.1:{self.client.port}/"

    def server_bind(self) -> None:
        # `HTTPServer.server_bind` resolves the host name, which can take seconds on an offline machine.
        TCPServer.server_bind(self)

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.state.close()
        self.shutdown()
        self.server_close()


class _RequestHandler(BaseHTTPRequestHandler):
    server: AvatarServer
    timeout = 30

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if not self._is_same_origin():
            self._write_response(HTTPStatus.FORBIDDEN)
        elif path in _STATIC_FILES:
            name, content_type = _STATIC_FILES[path]
            self._write_response(
                HTTPStatus.OK, (_PAGE_DIRECTORY / name).read_bytes(), f"{content_type}; charset=utf-8"
            )
        elif path == "/events":
            self._write_response(HTTPStatus.OK, None, "text/event-stream")
            for view in self.server.state.stream_views():
                self.wfile.write(
                    f"retry: 1000\ndata: {view}\n\n".encode() if view else b"event: pulse\ndata:\n\n"
                )
        elif wav := self.server.state.get_wav(path.removeprefix("/sound/")):
            self._write_response(HTTPStatus.OK, wav, "audio/wav")
        else:
            self._write_response(HTTPStatus.NOT_FOUND)

    def do_POST(self) -> None:
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        is_speaker = secrets.compare_digest(token.encode(), self.server.client.token.encode())
        route = self.path.split("/")[1:]
        if not self._is_same_origin() or (route[:1] == ["speaker"] and not is_speaker):
            return self._write_response(HTTPStatus.FORBIDDEN)
        try:
            content_length = int(self.headers.get("Content-Length", 0))
            if not 0 <= content_length <= _MAX_BODY_BYTES:
                return self._write_response(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
            response = self._dispatch_post(route, self.rfile.read(content_length))
        except ValueError, KeyError, TypeError:
            return self._write_response(HTTPStatus.BAD_REQUEST)
        except SynapseError as error:
            return self._write_response(
                HTTPStatus.SERVICE_UNAVAILABLE, json.dumps({"problem": str(error)}).encode()
            )
        self._write_response(
            HTTPStatus.NOT_FOUND if response is None else HTTPStatus.OK, json.dumps(response).encode()
        )

    def _dispatch_post(self, route: list[str], body: bytes) -> dict[str, Any] | None:
        """Execute the command at the path segments `route`. Return its response, or None if it is unknown."""
        state = self.server.state
        match route:
            case ["speaker", "caption", _]:
                return {"muted": state.show_caption(json.loads(body))}
            case ["speaker", "sound", key]:
                return {"played": state.offer_sound(key, body)}
            case ["speaker", "unheard", key]:
                state.record_sound_failure(key, json.loads(body)["problem"])
                return {}
            case ["sound", key]:
                return {"accepted": state.update_playback_status(key, json.loads(body)["status"])}
            case ["mute"]:
                is_muted = json.loads(body)["muted"] is True
                preferences.save_preference("muted", is_muted)
                state.update_view(muted=is_muted)
                return {}
            case ["snooze"]:
                seconds = float(json.loads(body)["seconds"])
                if not 0 <= seconds <= _MAX_SNOOZE_SECONDS:
                    raise ValueError(f"seconds must be from 0 to {_MAX_SNOOZE_SECONDS}, but is {seconds}.")
                state.set_snoozed_until(self.server.snooze(seconds))
                return {}
        return None

    def _is_same_origin(self) -> bool:
        """Return False for a foreign Host (DNS rebinding) or Origin (a cross-site request)."""
        host, port = self.headers.get("Host", "").lower(), self.server.client.port
        return (
            host in (f"127.0.0.1:{port}", f"localhost:{port}")
            and self.headers.get("Origin", f"http://{host}") == f"http://{host}"
            and self.headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin")
        )

    def _write_response(
        self, status: HTTPStatus, body: bytes | None = b"", content_type: str = "application/json"
    ) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Content-Security-Policy", "default-src 'self'; frame-ancestors 'none'")
        if body is not None:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, format: str, *args: Any) -> None:
        """Suppress the access log, which would mix with the alerts on the terminal."""
