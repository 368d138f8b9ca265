"""A pool of sandboxed Python processes that are reused between solver jobs.

Importing Z3 or SymPy takes longer than most solves, so each process imports its library once. `warm_main.py`
is the script that they run, and describes the protocol.
"""

import asyncio
import atexit
import importlib.util
import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

from neuron_core import error_text
from solvers.confinement.process import ConfinedProcess, LimitExceededError
from solvers.errors import ProgramRejectedError
from solvers.proof import ConstraintSet, ProofTrace

MAX_PROCESSES = max(4, 2 * (os.cpu_count() or 1))
# Startup has its own timeout. If it counted against the job's, the result would depend on whether an idle
# process was available.
_STARTUP_TIMEOUT_SECONDS = 60
_READY_MARKER, _DONE_MARKER, _RECYCLE_MARKER = b"ready\n", b"done\n", b"recycle\n"


class WarmPool:
    """Runs the jobs of one module in reusable sandboxed processes, at most `MAX_PROCESSES` at a time.

    The module's `run_job(request)` yields increasingly complete proofs. The last one that arrives before the
    timeout is the result.
    """

    def __init__(self, module_name: str, libraries: dict[str, str]) -> None:
        """Create an empty pool. Processes start on demand.

        Args:
            module_name: The dotted name of the module that defines `run_job`.
            libraries: The distribution name of each third-party package that the module imports, by import
                name.
        """
        self._module_name, self._libraries = module_name, libraries
        self._reset_state()
        os.register_at_fork(after_in_child=self._reset_state)
        atexit.register(self.close)

    def _reset_state(self) -> None:
        self._idle_processes: list[ConfinedProcess] = []
        self._slots = threading.Semaphore(MAX_PROCESSES)

    async def solve(self, constraints: ConstraintSet, timeout_seconds: float) -> ProofTrace:
        """Solve `constraints` in an idle or new process, and return the job's last proof.

        Neither the wait for a free slot nor the startup of a process counts against `timeout_seconds`.

        Raises:
            LimitExceededError: The process timed out or died before it wrote a proof, or wrote too much
                output.
            ProgramRejectedError: A library is not installed, or the process failed to start.
        """
        # The semaphore is polled, because callers run on different event loops and threads.
        while not self._slots.acquire(blocking=False):
            await asyncio.sleep(0.005)
        try:
            return ProofTrace.model_validate(await self._run_job(constraints, timeout_seconds))
        finally:
            self._slots.release()

    async def _run_job(self, constraints: ConstraintSet, timeout_seconds: float) -> Any:
        startup_deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
        process, is_reusable = self._acquire_process(), False
        output = process.stdout
        try:
            if not await process.communicate(
                b"", startup_deadline, until=lambda: output.endswith(_READY_MARKER)
            ):
                raise LimitExceededError(
                    f"The solver's process did not start within {_STARTUP_TIMEOUT_SECONDS} s."
                )
            if not output.endswith(_READY_MARKER):
                raise ProgramRejectedError(
                    f"The solver's process could not start: {_get_last_stderr_line(process)}"
                )
            output.clear()
            process.stderr.clear()
            request = (
                json.dumps({**constraints.model_dump(), "timeout_seconds": timeout_seconds}).encode() + b"\n"
            )
            has_ended = await process.communicate(
                request,
                time.monotonic() + timeout_seconds,
                until=lambda: output.endswith((_DONE_MARKER, _RECYCLE_MARKER)),
            )
            proof_lines = [line for line in output.split(b"\n")[:-1] if line.startswith(b"{")]
            if is_reusable := output.endswith(_DONE_MARKER):
                output[:] = _READY_MARKER
            if proof_lines:
                return json.loads(proof_lines[-1])
            if not has_ended:
                raise LimitExceededError.for_timeout(timeout_seconds)
            raise LimitExceededError(
                f"The solver stopped, perhaps at its memory limit: {_get_last_stderr_line(process)}"
            )
        finally:
            if is_reusable:
                self._idle_processes.append(process)
            else:
                process.kill()

    def _acquire_process(self) -> ConfinedProcess:
        while True:
            try:
                process = self._idle_processes.pop()
            except IndexError:
                return self._start_process()
            if process.returncode is None:
                return process
            process.kill()

    def _start_process(self) -> ConfinedProcess:
        package_directories = []
        for library, distribution in self._libraries.items():
            spec = importlib.util.find_spec(library)
            if spec is None or spec.origin is None:
                raise ProgramRejectedError(
                    f"{library} is not installed. Install it with: pip install {distribution}"
                )
            package_directories.append(Path(spec.origin).parent)
        script_directory = Path(__file__).parent
        python_path = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
        library_directories = [str(package.parent) for package in package_directories]
        # The hash seed is fixed, so that the same program gives the same proof in every process.
        env = {"PYTHONHASHSEED": "0", "MALLOC_ARENA_MAX": "2"}
        env |= {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
        return ConfinedProcess(
            [
                python_path,
                "-PSB",
                str(script_directory / "warm_main.py"),
                self._module_name,
                *library_directories,
            ],
            readable=[
                python_path,
                sys.base_prefix,
                os.path.realpath(sys.base_prefix),
                error_text.__file__,
                *map(str, [script_directory.parent, *package_directories]),
            ],
            env=env,
        )

    def close(self) -> None:
        """Kill the idle processes. The pool remains usable: the next job starts a new process."""
        idle, self._idle_processes = self._idle_processes, []
        for process in idle:
            process.kill()


def _get_last_stderr_line(process: ConfinedProcess) -> str:
    lines = process.stderr.decode(errors="replace").strip().splitlines()
    return lines[-1][:300] if lines else "it gave no reason."
