"""Opens the listening socket, and runs the application on it with Uvicorn until SIGTERM or Ctrl-C."""

import asyncio
import ipaddress
import socket
from collections.abc import Callable, Iterable

import uvicorn

from neuron_core.errors import UsageError
from synapse_workers.web.app import create_app
from synapse_workers.web.event_streams import EventStreams
from synapse_workers.web.workflow_service import WorkflowService

_SHUTDOWN_GRACE_SECONDS = 3


def open_listener(host: str, port: int, *, has_token: bool) -> socket.socket:
    """Return a listening TCP socket.

    Args:
        host: The name or address to bind. An empty string binds all IPv4 addresses.
        port: The port, or 0 for a free one.
        has_token: Whether a shared token or a user is configured, which a non-loopback address requires.

    Raises:
        UsageError: The address cannot be bound, or it is not loopback and `has_token` is False.
    """
    try:
        address_infos = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
        # Prefer IPv4: a client of "localhost" tries both families, but a client of 127.0.0.1 tries only IPv4.
        family, _, _, _, address = min(address_infos, key=lambda entry: entry[0] != socket.AF_INET)
        if not has_token and not ipaddress.ip_address(address[0]).is_loopback:
            raise UsageError(
                f"A server on {host or 'all addresses'} needs a configured token, because a generated one "
                "would be printed to its log. Set SYNAPSE_API_TOKEN, run `synapse users add`, or omit --host."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise UsageError(
            f"Cannot listen on {host}:{port}: {reason}. Choose another --port or --host."
        ) from None
    # Accepted connections inherit TCP_NODELAY. Without it, each response on a keep-alive connection waits for
    # a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run_server(
    service: WorkflowService,
    listener: socket.socket,
    *,
    token: str | None,
    allowed_hosts: Iterable[str],
    on_ready: Callable[[str], None],
) -> None:
    """Serve the API and the console, and block until the process gets SIGTERM or SIGINT.

    Args:
        service: The served workflows and their runs.
        listener: The socket from `open_listener`.
        token: The shared bearer token, if there is one.
        allowed_hosts: The host names to accept in the Host header, besides localhost.
        on_ready: Called with the server's URL when it accepts requests.
    """
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    display_host = "localhost" if address.is_unspecified else f"[{host}]" if address.version == 6 else host
    streams = EventStreams(service)

    class GracefulServer(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            on_ready(f"http://{display_host}:{port}")

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            # Uvicorn waits for every response to end, and an event stream would stay open.
            streams.close()
            asyncio.get_running_loop().call_later(_SHUTDOWN_GRACE_SECONDS, self._abort_connections)
            await super().shutdown(sockets)

        def _abort_connections(self) -> None:
            """End stalled requests as client disconnects. Cancelling them instead would log a traceback."""
            for connection in list(self.server_state.connections):
                connection.transport.abort()

    config = uvicorn.Config(
        create_app(
            service, streams, token=token, allowed_hosts=allowed_hosts, is_exposed=not address.is_loopback
        ),
        lifespan="off",
        ws="none",
        log_level="warning",
        server_header=False,
        timeout_graceful_shutdown=3 * _SHUTDOWN_GRACE_SECONDS,
    )
    GracefulServer(config).run([listener])
