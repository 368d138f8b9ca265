"""Keeps the embedded Redis running until no command holds a shared lock on the users' lock file.

The kernel releases a process's locks however it ends, so the server never outlives its users. This file runs
as a script, with only the standard library: server_supervisor.py USERS_LOCK SERVER_COMMAND...
"""

import fcntl
import os
import queue
import signal
import subprocess
import sys
import threading
import time


def supervise_server(users_lock_path: str, command: list[str]) -> None:
    """Run the server `command`, and restart it if it exits.

    Returns after SIGTERM, when the file `users_lock_path` has no other lock, or after three consecutive
    failures to start.
    """
    # Receives the server's exit status, or None to stop. A signal could be missed just before a wait.
    events: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    def stop_when_unused() -> None:
        # This exclusive lock is never released, so a new command blocks until the server has exited.
        fcntl.flock(os.open(users_lock_path, os.O_RDONLY), fcntl.LOCK_EX)
        events.put(None)

    signal.signal(signal.SIGTERM, lambda *_: events.put(None))
    threading.Thread(target=stop_when_unused, daemon=True).start()
    failure_count = 0
    while failure_count < 3:
        started_at = time.monotonic()
        # The server inherits the lock on server.lock, so no second server can start on the same files.
        server = subprocess.Popen(command, close_fds=False)
        wait_thread = threading.Thread(target=lambda process: events.put(process.wait()), args=[server])
        wait_thread.start()
        if (exit_status := events.get()) is None:
            server.terminate()
            # A server that does not exit would block every later command.
            wait_thread.join(10)
            server.kill()
            wait_thread.join()
            return
        # Status 1 means that it rejected a corrupt data file, however long it took to read it.
        failure_count = failure_count + 1 if exit_status == 1 or time.monotonic() - started_at < 1 else 0


if __name__ == "__main__":
    supervise_server(sys.argv[1], sys.argv[2:])
