"""A fake OpenAI-compatible model server on loopback, which returns scripted replies.

    with ScriptedModel([make_tool_call_reply(("add", {"a": 1, "b": 2})), "It is 3."]) as server:
        model = server.create_model()  # or server.env for a worker, or server.url
        ...
        assert server.requests[0]["messages"][0]["role"] == "system"

The script is a list of replies, whose last one repeats, or a function from a request's body to a reply. A
reply is text, a dict (sent as JSON text), or the result of a `make_*_reply` function. `ScriptedReply(body)`
sends any body unchanged, which is how other providers' formats are scripted.
"""

import contextlib
import json
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import Any

lazy from neuron_core.models import load_model

_call_numbers = count(1)


@dataclass
class ScriptedReply:
    """One HTTP response.

    Attributes:
        body: A `StreamedBody`, a string that is sent as HTML, or a value that is sent as JSON.
        status: The status code, or None to close the connection without a response.
        headers: Additional response headers.
        delay: The seconds to wait before responding.
    """

    body: Any
    status: int | None = 200
    headers: dict = field(default_factory=dict)
    delay: float = 0


@dataclass
class StreamedBody:
    """A streamed body. A chunk is a JSON value, raw text, or a `threading.Event` that pauses the stream."""

    chunks: list
    content_type: str = "text/event-stream"

    def frame_chunk(self, chunk):
        """Encode `chunk` as an NDJSON line or a server-sent event, according to `content_type`."""
        text = chunk if isinstance(chunk, str) else json.dumps(chunk, ensure_ascii=False)
        if "ndjson" in self.content_type:
            return f"{text}\n"
        event_line = f"event: {chunk['type']}\n" if isinstance(chunk, dict) and "type" in chunk else ""
        return f"{event_line}data: {text}\n\n"


@dataclass
class ReceivedRequest:
    """A request that the server received, with lowercase header names and a parsed JSON body."""

    method: str
    path: str
    headers: dict
    body: Any


def make_text_reply(text, *, finish_reason="stop", usage=(10, 5), delay=0, **message):
    """Return a completion with `text`. `usage` is (input, output) tokens, and `message` adds fields."""
    choice = {"index": 0, "message": {"role": "assistant", "content": text, **message}}
    body = {"object": "chat.completion", "choices": [{**choice, "finish_reason": finish_reason}]}
    if usage:
        body["usage"] = {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    return ScriptedReply(body, delay=delay)


def make_tool_call_reply(*requested_calls, text=None, finish_reason="tool_calls", **options):
    """Return a completion with a native tool call for each (name, arguments) pair in `requested_calls`.

    String arguments are sent unchanged, so they can be malformed JSON. `options` go to `make_text_reply`.
    """
    tool_calls = [
        {
            "id": f"call_{next(_call_numbers)}",
            "type": "function",
            "function": {
                "name": name,
                "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments),
            },
        }
        for name, arguments in requested_calls
    ]
    return make_text_reply(text, finish_reason=finish_reason, tool_calls=tool_calls, **options)


def make_streamed_reply(*pieces, finish_reason="stop"):
    """Return a stream of the text `pieces`. A `threading.Event` among them pauses it until it is set."""

    def make_chunk(delta, reason=None):
        return {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

    chunks = [make_chunk({"content": piece}) if isinstance(piece, str) else piece for piece in pieces]
    return ScriptedReply(StreamedBody([*chunks, make_chunk({}, finish_reason), "[DONE]"]))


def make_error_reply(status, message="scripted failure", *, retry_after=None, delay=0, **error):
    """Return an error with the HTTP `status`, a Retry-After header if given, and more fields in `error`."""
    headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
    return ScriptedReply({"error": {"message": message, **error}}, status, headers, delay)


def make_disconnect_reply():
    """Return a reply that closes the connection without a response."""
    return ScriptedReply(None, status=None)


class ScriptedModel:
    """A running model server. As a context manager, it closes on exit.

    Attributes:
        requests: The body of each model call.
        received: Every `ReceivedRequest`, including those for other paths.
        max_in_flight: The highest number of concurrent model calls so far.
        root: The server's origin, without a path.
        url: The API's base URL.
        env: The environment variables that make a worker use this server.
    """

    def __init__(self, script=("OK",), *, delay=0, held=False, pages=None, path="/v1/chat/completions"):
        """Start the server.

        Args:
            script: One reply, a list of replies, or a function from a request's body to a reply.
            delay: The seconds to wait before every model reply.
            held: Whether model calls block until `release` is called.
            pages: Responses for other paths, such as {"/props": {...}}.
            path: The path at which a POST is a model call.
        """
        self.script = [script] if isinstance(script, str | dict | ScriptedReply) else script
        self.delay = delay
        self.pages = pages or {}
        self.path = path
        self.requests = []
        self.received = []
        self.in_flight = 0
        self.max_in_flight = 0
        self._changed = threading.Condition()
        self._released = threading.Event()
        self._closed = threading.Event()
        if not held:
            self._released.set()
        self._server = _ConnectionTrackingServer(("127.0.0.1", 0), _RequestHandler)
        self._server.owner = self
        self.root = f"http://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.root}/v1"
        self.env = {"SYNAPSE_MODEL": "compatible:scripted", "SYNAPSE_BASE_URL": self.url}
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def create_model(self, name="scripted", **options):
        """Return a model called `name` that uses this server. `options` go to `load_model`."""
        return load_model(f"compatible:{name}", base_url=self.url, **options)

    def release(self):
        """Unblock the pending model calls and all later ones."""
        self._released.set()

    def hold(self):
        """Block model calls until `release` is called."""
        self._released.clear()

    def wait_for_requests(self, number, timeout=60):
        """Wait until `number` model calls have arrived. Fail the test after `timeout` seconds."""
        with self._changed:
            have_arrived = self._changed.wait_for(lambda: len(self.requests) >= number, timeout)
        assert have_arrived, f"{len(self.requests)} of {number} model calls arrived"

    def close(self):
        """Stop the server and close its open connections."""
        self._closed.set()
        self.release()
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._server.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _handle_request(self, received):
        self.received.append(received)
        if received.method != "POST" or received.path != self.path:
            page = self.pages.get(received.path, make_error_reply(404, "no such page"))
            page = page if isinstance(page, ScriptedReply) else ScriptedReply(page)
            self._closed.wait(page.delay)
            return page
        with self._changed:
            request_index = len(self.requests)
            self.requests.append(received.body)
            self.in_flight += 1
            self.max_in_flight = max(self.max_in_flight, self.in_flight)
            self._changed.notify_all()
        try:
            script = self.script
            reply = script(received.body) if callable(script) else script[min(request_index, len(script) - 1)]
            if not isinstance(reply, ScriptedReply):
                reply = make_text_reply(reply if isinstance(reply, str) else json.dumps(reply))
            self._released.wait()
            self._closed.wait(self.delay + reply.delay)
            return reply
        finally:
            with self._changed:
                self.in_flight -= 1


class _ConnectionTrackingServer(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.connections = set()


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        # Many tests deliberately time out or kill the client.
        with contextlib.suppress(ConnectionError):
            super().handle()
        self.server.connections.discard(self.connection)

    def do_POST(self):
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = self.server.owner._handle_request(
            ReceivedRequest(self.command, self.path, headers, json.loads(request_body or "null"))
        )
        if reply.status is None:
            self.close_connection = True
            return
        if isinstance(reply.body, StreamedBody):
            self._write_stream(reply.body)
            return
        is_html = isinstance(reply.body, str)
        content = (reply.body if is_html else json.dumps(reply.body)).encode()
        self.send_response(reply.status)
        self.send_header("Content-Type", "text/html" if is_html else "application/json")
        self.send_header("Content-Length", str(len(content)))
        for name, value in reply.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def _write_stream(self, body):
        self.send_response(200)
        self.send_header("Content-Type", body.content_type)
        self.send_header("Connection", "close")
        self.end_headers()
        for chunk in body.chunks:
            if isinstance(chunk, threading.Event):
                chunk.wait(60)
            else:
                self.wfile.write(body.frame_chunk(chunk).encode(errors="backslashreplace"))

    def log_message(self, *_):
        pass
