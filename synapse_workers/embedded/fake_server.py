"""Serves fakeredis on a unix socket, for machines without redis-server: fake_server.py SOCKET_PATH

Other users of the machine cannot connect to the socket, as they could to a TCP port. The handler uses
blocking I/O. fakeredis's own handler polls, which adds up to 10 ms to each message, and it drops the
connection on a large reply.
"""

import contextlib
import os
import socket
import sys
import threading
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingUnixStreamServer
from typing import Any

from fakeredis import FakeRedisConnection, FakeServer
from fakeredis._clients._tcp_server import encode_reply

_FAKE_SERVER = FakeServer(version=(7,))


class _ConnectionHandler(BaseRequestHandler):
    """Relays one client's commands to fakeredis, and its replies back from a second thread."""

    request: socket.socket

    def handle(self) -> None:
        connection: Any = FakeRedisConnection(server=_FAKE_SERVER, protocol=2)
        connection.connect()
        fake_socket = connection.get_socket()
        replies = fake_socket.responses
        threading.Thread(target=self._forward_replies, args=(fake_socket, replies), daemon=True).start()
        try:
            with contextlib.suppress(OSError):
                while data := self.request.recv(1 << 20):
                    fake_socket.sendall(data)
        finally:
            # The handler itself is the sentinel that stops `_forward_replies`.
            replies.put(self)
            connection.disconnect()

    def _forward_replies(self, fake_socket: Any, replies: Any) -> None:
        with contextlib.suppress(OSError):
            while (reply := replies.get()) is not self:
                self.request.sendall(encode_reply(reply, fake_socket._client_info.protocol_version))


if __name__ == "__main__":
    os.umask(0o077)
    Path(sys.argv[1]).unlink(missing_ok=True)
    ThreadingUnixStreamServer.request_queue_size = 128
    ThreadingUnixStreamServer(sys.argv[1], _ConnectionHandler).serve_forever()
