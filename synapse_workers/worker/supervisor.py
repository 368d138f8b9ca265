"""Supervises workers in child processes: acts as their watchdog, restarts them, and reloads them on SIGHUP.

`child_main.py` is the child's side. A child stops when its standard input closes, so it never outlives its
parent.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

from neuron_core.errors import UsageError
from synapse_workers.worker.options import WorkerOptions
from synapse_workers.worker.startup_check import get_passed_keys, record_passed_keys
from synapse_workers.worker.watchdog import WatchdogConfig, log_error, read_handshake, watch_worker

# A worker that is not stuck stops within 5 s.
_STOP_TIMEOUT_SECONDS = 10
# Passed instead of a log level, it makes the child only validate its files. On success the child echoes it,
# followed by the cache keys of the workflows that passed the check.
DRY_RUN = "dry-run:"


class ChildWorker:
    """A worker in a child process, which a thread restarts whenever it exits.

    Args:
        options: What the worker serves.
        redis_url: The Redis to which it connects.
        log_level: The minimum level to log. With None it is a background worker: it logs only errors, its
            standard output goes to standard error, and its shutdown grace period is short.
    """

    def __init__(self, options: WorkerOptions, redis_url: str, log_level: str | None = None) -> None:
        self._options = options if log_level else options.model_copy(update={"shutdown_grace_seconds": 0.5})
        self._redis_url, self._log_level = redis_url, log_level
        self._lock, self._stop_requested = threading.RLock(), threading.Event()
        self._process: subprocess.Popen[bytes] | None = None
        self._thread: threading.Thread | None = None
        self._is_restart_requested = False

    def start(self) -> None:
        """Start the worker and wait until it is ready, or raise `UsageError` with its error message."""
        self.spawn_process()
        self.wait_until_ready()

    def spawn_process(self) -> None:
        """Start the child process without waiting for it."""
        self._pipe, child_pipe = os.pipe()
        options = self._options.model_copy(update={"passed_check_keys": get_passed_keys()})
        arguments = [options.model_dump_json(), self._log_level or "error", str(child_pipe)]
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.child_main", *arguments],
                env={**os.environ, "SYNAPSE_REDIS_URL": self._redis_url},
                stdin=subprocess.PIPE,
                # What a role prints must not mix with the parent's JSON output.
                stdout=None if self._log_level else 2,
                pass_fds=[child_pipe],
                # Ctrl-C then reaches only the parent, which stops its children in an orderly way.
                start_new_session=True,
            )
        except OSError:
            os.close(self._pipe)
            raise
        finally:
            os.close(child_pipe)

    def wait_until_ready(self) -> None:
        """Wait for the spawned child's handshake, and then start supervising it.

        Raises:
            UsageError: The child exited instead.
        """
        if isinstance(handshake := read_handshake(self._pipe), str):
            raise UsageError(handshake or "The worker ended before it was ready.")
        self._thread = threading.Thread(
            target=self._restart_until_stopped, args=(handshake,), name="synapse-supervisor"
        )
        self._thread.daemon = True
        self._thread.start()

    def send_signal(self, signal_number: int, *, is_final: bool = False) -> None:
        """Send `signal_number` to the child. With `is_final`, it is not restarted when it exits."""
        with self._lock:
            if is_final:
                self._stop_requested.set()
            if self._process:
                self._process.send_signal(signal_number)

    def restart(self) -> None:
        """Ask the child to stop gracefully, so that a new one replaces it."""
        with self._lock:
            self._is_restart_requested = self._process is not None
            self.send_signal(signal.SIGTERM)

    def create_dry_run(self) -> _DryRunWorker:
        """Return an unstarted child with the same options, which only validates the workflow files."""
        return _DryRunWorker(self._options, self._redis_url, DRY_RUN)

    def stop(self, timeout_seconds: float = _STOP_TIMEOUT_SECONDS) -> None:
        """Stop the child gracefully, and kill it if it has not exited after `timeout_seconds`."""
        with self._lock:
            if not self._stop_requested.is_set() and self._process and self._process.stdin:
                self._process.stdin.close()
            self._stop_requested.set()
        if self._thread:
            self._thread.join(max(timeout_seconds, 0))
            self.send_signal(signal.SIGKILL)
            self._thread.join()
        else:
            self._reap_process(0)

    def _restart_until_stopped(self, config: WatchdogConfig) -> None:
        # A string is the error of a child that failed to start.
        handshake: WatchdogConfig | str = config
        backoff_seconds = 0.0
        while True:
            if isinstance(handshake, WatchdogConfig):
                watch_worker(self._pipe, handshake)
            exit_description = self._reap_process(_STOP_TIMEOUT_SECONDS)
            # A child that cannot start, as during a Redis outage, is retried with linear backoff.
            backoff_seconds = 0 if isinstance(handshake, WatchdogConfig) else min(backoff_seconds + 1, 5)
            is_expected_exit, self._is_restart_requested = (
                self._is_restart_requested and exit_description == "ended with status 0",
                False,
            )
            if (self._log_level or backoff_seconds) and not (
                is_expected_exit or self._stop_requested.is_set()
            ):
                reason = handshake if isinstance(handshake, str) else ""
                log_error(f"A worker process {exit_description}, and is started again. {reason}".strip())
            self._stop_requested.wait(backoff_seconds)
            with self._lock:
                if self._stop_requested.is_set():
                    return
                try:
                    self.spawn_process()
                except OSError as error:
                    handshake = str(error)
                    continue
            handshake = read_handshake(self._pipe)

    def _reap_process(self, timeout_seconds: float) -> str:
        """Wait up to `timeout_seconds` for the child, kill its process group, and describe how it exited."""
        if not (process := self._process):
            return "could not start"
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout_seconds)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        exit_status = process.wait()
        with self._lock:
            self._process = None
            assert process.stdin
            process.stdin.close()
            os.close(self._pipe)
        return f"got signal {-exit_status}" if exit_status < 0 else f"ended with status {exit_status}"


class _DryRunWorker(ChildWorker):
    """Loads and checks the workflows, and exits. The supervisor cannot: it has imported the old code."""

    def fileno(self) -> int:
        """Return the pipe that becomes readable when the dry run has a result."""
        return self._pipe

    def read_error(self) -> str | None:
        """Wait for the dry run to end, and return its error message, or None if it succeeded."""
        handshake = read_handshake(self._pipe)
        exit_description = self._reap_process(0 if handshake else 1)
        if isinstance(handshake, str) and handshake.startswith(DRY_RUN):
            record_passed_keys(handshake.split()[1:])
            return None
        return str(handshake) or f"The process that read them {exit_description}."


def _reload_workers(children: Sequence[ChildWorker], signal_pipe: int) -> None:
    """Restart `children` if a dry run succeeds. It may hang, so another signal aborts it."""
    dry_run = children[0].create_dry_run()
    try:
        dry_run.spawn_process()
        error_message = "Another signal came while they were being read."
        if dry_run.fileno() in select.select([dry_run.fileno(), signal_pipe], [], [])[0]:
            error_message = dry_run.read_error() or ""
    except OSError as error:
        error_message = str(error)
    finally:
        dry_run.stop()
    if error_message:
        log_error(
            f"SIGHUP: the files were not loaded, so the worker processes go on as they were. {error_message}"
        )
        return
    for child in children:
        child.restart()


def supervise_workers(children: Sequence[ChildWorker]) -> None:
    """Run `children` until SIGTERM, SIGINT or SIGQUIT. Call it from the main thread.

    SIGHUP reloads the workflow files, and SIGUSR1 is forwarded to the children.

    Raises:
        UsageError: A child failed to start.
    """
    stop_signals = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT}
    # As for a single worker, SIGHUP on a terminal means that the terminal has closed.
    stop_signals |= {signal.SIGHUP} if sys.stdout.isatty() else set()
    # A self-pipe: the handlers only write the signal's number, and the loop below acts on it.
    signal_reader, signal_writer = os.pipe()
    try:
        for child in children:
            child.spawn_process()
        for child in children:
            child.wait_until_ready()
        for handled_signal in (*stop_signals, signal.SIGHUP, signal.SIGUSR1):
            signal.signal(handled_signal, lambda number, _: os.write(signal_writer, bytes([number])))
        while True:
            signal_number = os.read(signal_reader, 1)[0]
            if signal_number == signal.SIGHUP and signal_number not in stop_signals:
                _reload_workers(children, signal_reader)
                continue
            forwarded_signal = (
                signal_number if signal_number in (signal.SIGQUIT, signal.SIGUSR1) else signal.SIGTERM
            )
            for child in children:
                child.send_signal(forwarded_signal, is_final=signal_number in stop_signals)
            if signal_number in stop_signals:
                return
    finally:
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        for child in children:
            child.stop(deadline - time.monotonic())
