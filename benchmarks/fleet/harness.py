"""Starts a temporary Redis and worker processes for the benchmarks, and measures their resource use."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import redis

from synapse_workers import Client, Workflow, load_workflow

BIN_DIRECTORY = Path(sys.executable).parent
REPOSITORY_ROOT = Path(__file__).parents[2]


class BenchmarkHarness:
    """A running Redis server and a directory for workflow files and logs.

    Attributes:
        directory: The temporary directory.
        url: The server's URL.
        server: The redis-server process.
        redis: A redis-py client.
        client: A Synapse client.
    """

    def __init__(self, directory: Path, url: str, server: psutil.Process) -> None:
        self.directory, self.url, self.server = directory, url, server
        self.redis: Any = redis.Redis.from_url(url)
        wait_until(self._is_responding)
        self.client = Client(url)

    def create_workflow(self, name: str, routes: list[str], roles: dict[str, str]) -> Workflow:
        """Write and load the workflow `name` with `routes`. `roles` maps a role to one `key = value` line."""
        lines = [f"routes = {routes}", *(f"roles.{role}.{text}" for role, text in roles.items())]
        (path := self.directory / f"{name}.toml").write_text("\n".join(lines))
        return load_workflow(path)

    @contextlib.contextmanager
    def start_processes(self, *command: object, count: int = 1, **env: str) -> Iterator[list[psutil.Process]]:
        """Yield `count` processes that run `command` with `env` added, and terminate them on exit."""
        environment = {**os.environ, "SYNAPSE_REDIS_URL": self.url, "PYTHONPATH": str(REPOSITORY_ROOT), **env}
        with (self.directory / "workers.log").open("a") as log:
            arguments = [str(BIN_DIRECTORY / str(command[0])), *map(str, command[1:])]
            processes = [
                psutil.Popen(arguments, env=environment, stdout=log, stderr=log) for _ in range(count)
            ]
        try:
            yield list(processes)
        finally:
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.terminate()
            psutil.wait_procs(processes)

    @contextlib.contextmanager
    def start_workers(
        self, *workflows: Workflow, count: int = 1, **env: str
    ) -> Iterator[list[psutil.Process]]:
        """Flush Redis, and yield `count` workers for `workflows` once all have registered."""
        self.redis.flushall()
        with self.start_processes(
            "synapse", "worker", *(workflow.path for workflow in workflows), count=count, **env
        ) as workers:
            wait_until(lambda: len(self.client.status().workers) == count)
            yield workers

    def count_completed_runs(self) -> int:
        """Return the number of completed runs. Raise `RuntimeError` if any run has failed."""
        if self.redis.zcard("synapse:runs:failed"):
            raise RuntimeError(self.client.runs("failed")[0].error)
        return int(self.redis.zcard("synapse:runs:completed"))

    def submit_and_wait(self, workflow: Workflow, run_count: int) -> None:
        """Submit `run_count` runs of `workflow`, and wait until that many more runs have completed."""
        target_count = self.count_completed_runs() + run_count
        for _ in range(run_count):
            self.client.submit(workflow)
        wait_until(lambda: self.count_completed_runs() >= target_count)

    def measure_cost(self, workers: list[psutil.Process], action: Callable[[], object]) -> dict[str, float]:
        """Call `action` and measure it.

        Returns:
            The elapsed `seconds`, the `cpu` of `workers` and the `redis_cpu` in milliseconds, and the number
            of Redis `commands`, including those that Lua scripts issue.
        """

        def read_counters() -> dict[str, float]:
            return {
                "seconds": time.perf_counter(),
                "cpu": 1000 * sum(sum(process.cpu_times()[:2]) for process in workers),
                "redis_cpu": 1000 * sum(self.server.cpu_times()[:2]),
                "commands": self.redis.info("stats")["total_commands_processed"],
            }

        initial_counters = read_counters()
        action()
        return {name: value - initial_counters[name] for name, value in read_counters().items()}

    def _is_responding(self) -> bool:
        with contextlib.suppress(redis.ConnectionError):
            return bool(self.redis.ping())
        return False


@contextlib.contextmanager
def start_harness() -> Iterator[BenchmarkHarness]:
    """Start redis-server on a free loopback port, yield a harness for it, and stop it on exit."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:
        command = [
            "redis-server",
            "--port",
            str(port),
            "--bind",
            "127.0.0.1",
            "--appendonly",
            "yes",
            "--save",
            "",
        ]
        server = psutil.Popen(command, cwd=directory, stdout=subprocess.DEVNULL)
        try:
            yield BenchmarkHarness(Path(directory), f"redis://127.0.0.1:{port}/0", server)
        finally:
            server.terminate()
            server.wait()


def wait_until(condition: Callable[[], object]) -> None:
    """Poll `condition` until it is true. Raise `TimeoutError` after 600 s."""
    deadline = time.monotonic() + 600
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"The benchmark's condition {condition} is still false after 600 s.")
        time.sleep(0.02)


def list_process_trees(processes: list[psutil.Process]) -> list[psutil.Process]:
    """Return `processes` and all their descendants."""
    return [member for process in processes for member in (process, *process.children(recursive=True))]


def measure_rss_mib(processes: list[psutil.Process]) -> float:
    """Return the total resident memory of `processes`."""
    return sum(process.memory_info().rss for process in processes) / 2**20


def measure_latencies_ms(action: Callable[[], object], count: int) -> list[float]:
    """Call `action` `count` times, and return the duration of each call."""
    latencies_ms = []
    for _ in range(count):
        started_at = time.perf_counter()
        action()
        latencies_ms.append(1000 * (time.perf_counter() - started_at))
    return latencies_ms
