"""Runs an untrusted program in a sandboxed subprocess with limits on time, memory and output.

I/O uses non-blocking pipes that are registered with the event loop only during a wait, so one process can be
used from different event loops. A watchdog shell kills the process if its parent dies.
"""

import asyncio
import contextlib
import math
import os
import shutil
import signal
import subprocess
import tempfile
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

lazy import psutil

from solvers.confinement import sandbox
from solvers.errors import ProgramRejectedError

DEFAULT_MEMORY_MB = 2048
DEFAULT_OUTPUT_BYTES = 4_000_000
_MEMORY_POLL_SECONDS = 0.1

# The watchdog reads the job's process id and then blocks until its stdin closes, which happens when this
# process dies, even by SIGKILL. It then kills the job's process group and removes the working directory.
# SIGTERM comes first so that a driver such as minizinc can stop a solver that it started in another process
# group.
_WATCHDOG_SCRIPT = (
    'read job || exit; read _; kill -TERM "-$job"; sleep 0.2; kill -KILL "-$job"; [ -z "$1" ] || rm -r "$1"'
)


class LimitExceededError(Exception):
    """A job exceeded its time, memory or output limit. The proof's status becomes "unknown".

    Attributes:
        stdout: What the job had written before a timeout.
    """

    def __init__(self, message: str, stdout: str = "") -> None:
        super().__init__(message)
        self.stdout = stdout

    @classmethod
    def for_timeout(cls, timeout_seconds: float, stdout: str = "") -> LimitExceededError:
        """Create the error for a job that had written `stdout` when `timeout_seconds` elapsed."""
        return cls(f"The solver timed out: it did not finish within {timeout_seconds:.3g} s.", stdout)


@dataclass(frozen=True)
class ProcessResult:
    """The exit code and the decoded output of a process that ran to completion."""

    returncode: int
    stdout: str
    stderr: str


class ConfinedProcess:
    """A sandboxed subprocess with resource limits and a minimal environment, which cannot outlive its parent.

    Attributes:
        stdout: The standard output that `communicate` has read. The caller may consume it in place.
        stderr: The same for standard error.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        working_directory: str | None = None,
        readable: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        memory_mb: int = DEFAULT_MEMORY_MB,
        cpu_seconds: int | None = None,
    ) -> None:
        """Start the process and its watchdog.

        Args:
            command: The executable and its arguments.
            working_directory: The only directory that is writable under bubblewrap. The watchdog removes it
                if the parent dies.
            readable: The paths that are readable under bubblewrap, besides the system directories.
            env: Variables to add to the minimal environment.
            memory_mb: The memory limit of each process, in MiB.
            cpu_seconds: The CPU time limit, or None for no limit.
        """
        self.stdout, self.stderr = bytearray(), bytearray()
        self._memory_mb = memory_mb
        home_directory = working_directory or "/nonexistent"
        minimal_env = {
            "PATH": "/usr/local/bin:/usr/bin:/bin",
            "LANG": "C.UTF-8",
            "HOME": home_directory,
            "TMPDIR": home_directory,
        }
        sandbox_command = sandbox.build_sandbox_command(
            command,
            working_directory=working_directory,
            readable=readable,
            memory_mb=memory_mb,
            cpu_seconds=cpu_seconds,
        )
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "synapse-watchdog", working_directory or ""],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=minimal_env,
            bufsize=0,
            start_new_session=True,
        )
        self._process = subprocess.Popen(
            sandbox_command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**minimal_env, **(env or {})},
            cwd=working_directory or "/",
            bufsize=0,
            start_new_session=True,
        )
        assert self._watchdog.stdin and self._process.stdin and self._process.stdout and self._process.stderr
        self._watchdog.stdin.write(b"%d\n" % self._process.pid)
        self._pipes = (self._process.stdin, self._process.stdout, self._process.stderr, self._watchdog.stdin)
        for pipe in self._pipes:
            os.set_blocking(pipe.fileno(), False)
        self._open_buffers = {
            self._process.stdout.fileno(): self.stdout,
            self._process.stderr.fileno(): self.stderr,
        }
        _running_processes.add(self)

    @property
    def returncode(self) -> int | None:
        """The exit code, or None while the process is running."""
        return self._process.poll()

    async def communicate(
        self,
        data: bytes,
        deadline: float,
        *,
        until: Callable[[], bool] | None = None,
        max_output_bytes: int = DEFAULT_OUTPUT_BYTES,
    ) -> bool:
        """Write `data` to stdin, and read output into `stdout` and `stderr`.

        Args:
            data: The bytes to send.
            deadline: The `time.monotonic()` value at which to stop waiting.
            until: Stops the reading when it returns True. Without it, stdin is closed after `data`.
            max_output_bytes: The limit on the combined size of `stdout` and `stderr`.

        Returns:
            True if `until` was satisfied or the output ended, and False if `deadline` passed first.

        Raises:
            LimitExceededError: The process exceeded the output limit, or the memory limit where that is
                polled.
        """
        loop, stdin, unsent = asyncio.get_running_loop(), self._pipes[0], memoryview(data)
        next_memory_check = (
            math.inf if sandbox.HAS_ADDRESS_SPACE_LIMIT else time.monotonic() + _MEMORY_POLL_SECONDS
        )
        while True:
            try:
                unsent = unsent[os.write(stdin.fileno(), unsent) :] if unsent else unsent
            except BlockingIOError:
                pass
            except BrokenPipeError:
                unsent = memoryview(b"")
            if not unsent and until is None:
                stdin.close()
            self._read_available_output(max_output_bytes)
            if not self._open_buffers or (until and until()):
                return True
            if time.monotonic() >= deadline:
                return False
            if time.monotonic() >= next_memory_check:
                self._enforce_memory_limit()
                next_memory_check = time.monotonic() + _MEMORY_POLL_SECONDS
            # The descriptors are registered only during this wait, so the next call may come from another
            # event loop.
            wakeup = asyncio.Event()
            timer = loop.call_later(min(deadline, next_memory_check) - time.monotonic(), wakeup.set)
            readers, writers = list(self._open_buffers), [stdin.fileno()] if unsent else []
            for descriptor in readers:
                loop.add_reader(descriptor, wakeup.set)
            for descriptor in writers:
                loop.add_writer(descriptor, wakeup.set)
            try:
                await wakeup.wait()
            finally:
                timer.cancel()
                for descriptor in readers:
                    loop.remove_reader(descriptor)
                for descriptor in writers:
                    loop.remove_writer(descriptor)

    def _read_available_output(self, max_output_bytes: int) -> None:
        for descriptor, buffer in list(self._open_buffers.items()):
            with contextlib.suppress(BlockingIOError):
                if chunk := os.read(descriptor, 1 << 20):
                    buffer += chunk
                else:
                    del self._open_buffers[descriptor]
        if len(self.stdout) + len(self.stderr) > max_output_bytes:
            raise LimitExceededError(f"The solver wrote more than the limit of {max_output_bytes:,} bytes.")

    def _enforce_memory_limit(self) -> None:
        """Poll the resident memory of the process tree, on platforms that cannot limit the address space."""

        with contextlib.suppress(psutil.Error):
            root_process = psutil.Process(self._process.pid)
            if any(
                process.memory_info().rss > self._memory_mb << 20
                for process in (root_process, *root_process.children(recursive=True))
            ):
                raise LimitExceededError(
                    f"The solver ran out of memory: its limit is {self._memory_mb:,} MiB."
                )

    def kill(self) -> None:
        """Kill the process, its descendants and the watchdog, and close the pipes."""
        if self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                descendants = psutil.Process(self._process.pid).children(recursive=True)
                for process in reversed(descendants):
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                # Give the process time to reap its descendants: a container may have no init process that
                # does.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(0.2 if descendants else 0)
        if self in _running_processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._watchdog.kill()
        self._process.wait()
        self._watchdog.wait()
        self.close_pipes()

    def close_pipes(self) -> None:
        """Close this side of the pipes, and stop tracking the process."""
        _running_processes.discard(self)
        for pipe in self._pipes:
            pipe.close()


_running_processes: weakref.WeakSet[ConfinedProcess] = weakref.WeakSet()


def _close_inherited_pipes() -> None:
    # If a forked child kept the pipes open, the watchdogs would not detect the parent's death.
    for process in list(_running_processes):
        process.close_pipes()


os.register_at_fork(after_in_child=_close_inherited_pipes)


def find_program(executable: str, install_command: str) -> str:
    """Return the real path of `executable`, searching PATH.

    Raises:
        ProgramRejectedError: It is not installed. The message includes `install_command`.
    """
    path = shutil.which(executable)
    if path is None:
        raise ProgramRejectedError(f"{executable} is not installed. Install it with: {install_command}")
    return os.path.realpath(path)


async def run_confined(
    command: Sequence[str],
    *,
    timeout_seconds: float,
    stdin: str = "",
    files: Mapping[str, str] | None = None,
    readable: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    memory_mb: int = DEFAULT_MEMORY_MB,
    output_bytes: int = DEFAULT_OUTPUT_BYTES,
) -> ProcessResult:
    """Run a program once in the sandbox, in a new temporary directory. Cancelling the call kills the program.

    Args:
        command: The executable and its arguments.
        timeout_seconds: The wall-clock time limit.
        stdin: The text to send to standard input.
        files: The files to create in the temporary directory, as text by file name.
        readable: The paths that are readable under bubblewrap, besides that directory and the system's
            programs and libraries.
        env: Variables to add to the minimal environment.
        memory_mb: The memory limit of each process, in MiB.
        output_bytes: The limit on the combined size of standard output and standard error.

    Returns:
        The exit code and the output. A non-zero exit code raises no error.

    Raises:
        LimitExceededError: The program exceeded the time or output limit, or the memory limit where that is
            polled.
    """
    deadline = time.monotonic() + timeout_seconds
    with tempfile.TemporaryDirectory(prefix="synapse-solver-") as directory:
        for name, text in (files or {}).items():
            Path(directory, name).write_text(text, encoding="utf-8")
        process = ConfinedProcess(
            command,
            working_directory=directory,
            readable=readable,
            env=env,
            memory_mb=memory_mb,
            cpu_seconds=math.ceil(timeout_seconds) + 1,
        )
        try:
            await process.communicate(stdin.encode(), deadline, max_output_bytes=output_bytes)
            while (returncode := process.returncode) is None and time.monotonic() < deadline:
                await asyncio.sleep(0.001)
        finally:
            process.kill()
    stdout = process.stdout.decode(errors="replace")
    if returncode is None:
        raise LimitExceededError.for_timeout(timeout_seconds, stdout)
    return ProcessResult(returncode, stdout, process.stderr.decode(errors="replace"))
