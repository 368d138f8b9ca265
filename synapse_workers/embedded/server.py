"""Starts and stops the embedded Redis that all commands with the same `SYNAPSE_HOME` share.

The commands coordinate through files in `SYNAPSE_HOME/redis`:

- users.lock: each command holds a shared lock on it. The last to release it stops the server.
- start.lock: a mutex around starting the server.
- server.lock: locked by the server and its supervisor for as long as either runs.
- server.json: the server's `socket` path, its process `group`, and whether it is `durable`.
"""

import contextlib
import errno
import fcntl
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from neuron_core.errors import UsageError
from synapse_workers.embedded import diagnostics
from synapse_workers.embedded.memory_only import INSTALL_HINT, build_no_server_error
from synapse_workers.ledger.projects import EMBEDDED_SOCKET_NAME

NOT_DURABLE_WARNING = (
    f"note: redis-server is not installed, so runs are kept in memory and are not durable. {INSTALL_HINT}"
)


def find_server_program() -> str | None:
    """Return the path of `redis-server`, or else of `valkey-server`, or None if neither is installed."""
    return shutil.which("redis-server") or shutil.which("valkey-server")


def get_redis_directory(data_directory: Path) -> Path:
    """Return the server's absolute working directory under `data_directory`, which is `SYNAPSE_HOME`."""
    return data_directory.expanduser().absolute() / "redis"


@contextlib.contextmanager
def open_embedded_redis(data_directory: Path, durable_subject: str | None = None) -> Iterator[str]:
    """Start the server for `data_directory` unless it is running, and keep it running for a `with` block.

    Without a server program it starts fakeredis, and prints a warning that runs are not durable.

    Args:
        data_directory: The value of `SYNAPSE_HOME`.
        durable_subject: A noun phrase for what the caller stores, if fakeredis must be refused.

    Yields:
        The server's unix:// URL.

    Raises:
        UsageError: The directory is not writable, or `durable_subject` is given and the server is fakeredis.
        RedisUnavailable: The disk is full, or the server failed to start.
    """
    directory = get_redis_directory(data_directory)
    with _translate_os_errors(directory):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        users_lock = (directory / "users.lock").open("a")
    with users_lock:
        fcntl.flock(users_lock, fcntl.LOCK_SH)
        supervisor = None
        try:
            with _translate_os_errors(directory), (directory / "start.lock").open("a") as start_lock:
                fcntl.flock(start_lock, fcntl.LOCK_EX)
                supervisor = _start_unless_running(directory)
                server_info = _wait_for_server(directory)
            if not server_info["durable"]:
                if durable_subject:
                    raise build_no_server_error(durable_subject)
                print(NOT_DURABLE_WARNING, file=sys.stderr)
            yield f"unix://{server_info['socket']}"
        finally:
            _release_server(directory, users_lock)
            if supervisor:
                supervisor.poll()


@contextlib.contextmanager
def _translate_os_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise diagnostics.build_write_error(directory, f"its disk is full ({error.strerror})") from None
        raise UsageError(
            f"Cannot keep runs in {directory.parent}: {error.strerror}. "
            "Set SYNAPSE_HOME to a writable directory."
        ) from None


def _start_unless_running(directory: Path) -> subprocess.Popen[bytes] | None:
    """Return the new supervisor process, or None if a server is already running."""
    with (
        (directory / "server.lock").open("a") as server_lock,
        (directory / "server.log").open("a") as log_file,
    ):
        if not _try_lock(server_lock):
            return None
        log_file.truncate(0)
        socket_path = str(directory / EMBEDDED_SOCKET_NAME)
        # A socket's path is limited to about 100 bytes, and must be valid in a URL.
        if not re.fullmatch(r"[\w/.-]{1,100}", socket_path, re.ASCII):
            socket_path = f"{tempfile.mkdtemp(prefix='synapse-', dir='/tmp')}/{EMBEDDED_SOCKET_NAME}"
        if executable := find_server_program():
            options = {
                "port": "0",
                "unixsocket": socket_path,
                "unixsocketperm": "600",
                "appendonly": "yes",
                "appendfsync": "always",
                "save": "",
            }
            arguments = (argument for name, value in options.items() for argument in (f"--{name}", value))
            command = [executable, *arguments]
        else:
            command = [sys.executable, "-I", str(Path(__file__).with_name("fake_server.py")), socket_path]
        supervisor_script = str(Path(__file__).with_name("server_supervisor.py"))
        supervisor = subprocess.Popen(
            [sys.executable, "-I", "-S", supervisor_script, "users.lock", *command],
            cwd=directory,
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            pass_fds=[server_lock.fileno()],
            start_new_session=True,
        )
        server_info = {"socket": socket_path, "group": supervisor.pid, "durable": bool(executable)}
        (directory / "server.json").write_text(json.dumps(server_info))
        return supervisor


def _wait_for_server(directory: Path) -> dict[str, Any]:
    """Return server.json once the server replies to PING. It accepts connections before it has loaded."""
    deadline = time.monotonic() + 60
    while is_server_running(directory) and time.monotonic() < deadline:
        with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as probe:
            server_info: dict[str, Any] = json.loads((directory / "server.json").read_text())
            probe.settimeout(60)
            probe.connect(server_info["socket"])
            probe.sendall(b"*1\r\n$4\r\nPING\r\n")
            if (reply := probe.recv(100)).startswith(b"-LOADING"):
                deadline = time.monotonic() + 60
            elif reply:
                return server_info
        time.sleep(0.01)
    raise diagnostics.diagnose_stopped_server(directory)


def _release_server(directory: Path, users_lock: IO[str]) -> None:
    """Release `users_lock`. If this was the last user, stop the server and remove a temporary socket."""
    fcntl.flock(users_lock, fcntl.LOCK_UN)
    with contextlib.suppress(OSError, ValueError):
        server_info = json.loads((directory / "server.json").read_text())
        if not _try_lock(users_lock):
            # This returns at once if other commands use the server, and blocks while its supervisor stops it.
            fcntl.flock(users_lock, fcntl.LOCK_SH)
        elif is_server_running(directory):
            os.killpg(server_info["group"], signal.SIGTERM)
            deadline = time.monotonic() + 30
            while is_server_running(directory) and time.monotonic() < deadline:
                time.sleep(0.005)
        if not is_server_running(directory) and Path(server_info["socket"]).parent != directory:
            Path(server_info["socket"]).unlink(missing_ok=True)
            Path(server_info["socket"]).parent.rmdir()


def is_server_running(directory: Path) -> bool:
    """Return whether a server or its supervisor holds the lock on server.lock in `directory`."""
    with (directory / "server.lock").open("a") as server_lock:
        return not _try_lock(server_lock)


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
