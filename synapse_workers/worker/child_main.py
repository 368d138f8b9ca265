"""The process that a `ChildWorker` starts: python -m synapse_workers.worker.child_main OPTIONS LOG_LEVEL PIPE

It reports to its parent on the file descriptor PIPE, and stops when its standard input closes. So it never
outlives its parent.
"""

import gc
import json
import os
import signal
import sys
import threading

lazy from neuron_core.errors import UsageError
lazy from synapse_workers.worker.main import open_app, serve_app, validate_app
lazy from synapse_workers.worker.options import WorkerOptions
lazy from synapse_workers.worker.startup_check import get_passed_keys
lazy from synapse_workers.worker.supervisor import DRY_RUN


def run_child_worker(options_json: str, log_level: str, pipe: int) -> None:
    """Run a supervised worker.

    Args:
        options_json: Its `WorkerOptions`.
        log_level: The minimum level to log, or `DRY_RUN` to validate the workflow files and exit.
        pipe: Receives the handshake (see `watchdog.read_handshake`), and then the liveness pings.
    """
    # This precedes the lazy imports, which frequent garbage collections would slow down.
    gc.set_threshold(50_000)
    # Roles get /dev/null as their standard input, and their subprocesses inherit neither pipe.
    parent_pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(pipe, False)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    ready = threading.Event()

    def handle_ready() -> None:
        # On SIGHUP Celery would re-execute the process, without the pipes. So the supervisor restarts it.
        signal.signal(signal.SIGHUP, signal.getsignal(signal.SIGTERM))
        ready.set()

    try:
        with open_app(WorkerOptions.model_validate_json(options_json)) as app:

            def exit_with_parent() -> None:
                os.read(parent_pipe, 1)
                if ready.is_set():
                    app.node.stop()
                # Killing the whole process group also ends any process that a role has left running.
                os.killpg(0, signal.SIGKILL)

            threading.Thread(target=exit_with_parent, daemon=True).start()
            if log_level == DRY_RUN:
                validate_app(app)
                os.write(pipe, json.dumps(" ".join([DRY_RUN, *get_passed_keys()])).encode() + b"\n")
                return
            app.supervisor_pipe = pipe
            serve_app(app, log_level, handle_ready)
    except UsageError as error:
        os.write(pipe, json.dumps(str(error)).encode() + b"\n")
        sys.exit(2)


if __name__ == "__main__":
    run_child_worker(sys.argv[1], sys.argv[2], int(sys.argv[3]))
