"""Runs a stdio MCP server, and kills its process group when the parent process exits or closes standard
input.

It is started as a script that leads its own process group: `python supervisor.py COMMAND...`. An MCP server
should exit when its input closes, but a hung one does not, and a worker that is killed cannot clean up.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys

_GRACE_SECONDS = 0.8


def main(command: list[str]) -> None:
    """Run `command` until it or the parent exits, then send SIGTERM and SIGKILL to the process group."""
    parent_pid = os.getppid()
    try:
        child = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    try:
        # Close this process's standard output, so that the client reads EOF when the server exits.
        os.close(1)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        stdin_poller = select.poll()
        stdin_poller.register(0, select.POLLHUP)
        while child.poll() is None and os.getppid() == parent_pid and not stdin_poller.poll(100):
            pass
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_SECONDS)
        if child.returncode:
            with contextlib.suppress(OSError):
                os.write(2, f"\n(exit status {child.returncode})\n".encode())
        os.killpg(os.getpid(), signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_SECONDS)
        child.kill()
        child.wait()
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1:])
