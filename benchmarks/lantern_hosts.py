"""Measures whether many Lantern hosts finish each 15-second tick, and the resource use of one agent.

    python -m benchmarks.lantern_hosts [--hosts 100] [--ticks 8]

It starts redis-server, `synapse worker`, `synapse beat` and one `lantern agent`. One more process simulates
the other hosts: it joins under each name, consumes each host's queues, and runs the real collectors on this
machine. Redis therefore handles every host's steps, but not the connections and heartbeats of that many
agents.
"""

import argparse
import contextlib
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import time

import psutil

from benchmarks.fleet.harness import BIN_DIRECTORY, start_harness
from lantern import WORKFLOW
from synapse_workers import Client, Workflow, load_workflow
from synapse_workers.ledger.messages import get_role_queue
from synapse_workers.worker.main import open_app, serve_app
from synapse_workers.worker.options import WorkerOptions

TICK_INTERVAL_SECONDS = 15
# The benchmark's own load would otherwise trigger every host's CPU alert.
THRESHOLDS = {"cpu": 101, "load": 1000}


class MultiHostWorkerOptions(WorkerOptions):
    """Options for one worker that consumes the queues of every host in `names`."""

    names: tuple[str, ...]

    def get_queues(self, workflow: Workflow) -> dict[str, str]:
        return {get_role_queue(workflow, role, name): "rules" for role in self.roles for name in self.names}


def simulate_hosts(names: list[str]) -> None:
    """Join as each of `names`, and run all their collectors until this process is killed."""
    with Client() as client:
        for name in names:
            client.join(WORKFLOW, name, {"thresholds": THRESHOLDS})
    with open_app(
        MultiHostWorkerOptions.for_workflows(
            [WORKFLOW], roles=load_workflow(WORKFLOW).entry_roles, names=names
        )
    ) as app:
        serve_app(app, "error")


def start_process(stack: contextlib.ExitStack, *command: object) -> subprocess.Popen[bytes]:
    """Start `command` with its output discarded, and kill it when `stack` closes."""
    devnull = subprocess.DEVNULL
    process = subprocess.Popen(list(map(str, command)), stdout=devnull, stderr=devnull)
    stack.callback(process.wait)
    stack.callback(process.kill)
    return process


def read_cpu_seconds(*processes: psutil.Process) -> float:
    """Return the total CPU time of `processes` and their terminated children."""
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def measure_ticks(stack: contextlib.ExitStack, host_count: int, tick_count: int) -> None:
    """Start `host_count` hosts, and print figures for `tick_count` ticks. `stack` stops the processes."""
    harness = stack.enter_context(start_harness())
    os.environ.update(
        SYNAPSE_REDIS_URL=harness.url,
        SYNAPSE_HOME=str(harness.directory),
        SYNAPSE_MODEL="",
        LANTERN_CONFIG=os.devnull,
    )
    start_process(stack, BIN_DIRECTORY / "synapse", "worker", "lantern")
    flags = [f"--threshold={name}={level}" for name, level in THRESHOLDS.items()]
    agent = psutil.Process(
        start_process(stack, BIN_DIRECTORY / "lantern", "agent", "--name=real", *flags).pid
    )
    names = [f"host-{index}" for index in range(1, host_count)]
    simulator = multiprocessing.get_context("spawn").Process(target=simulate_hosts, args=(names,))
    simulator.start()
    stack.callback(simulator.kill)

    client = stack.enter_context(harness.client)
    deadline = time.monotonic() + 60
    while len(client.status().workers) < 3:
        if time.monotonic() > deadline:
            sys.exit("Fewer than 3 workers started within 60 s.")
        time.sleep(1)
    ended_runs = client.watch(WORKFLOW)
    start_process(stack, BIN_DIRECTORY / "synapse", "beat", "lantern")

    tick_durations, on_time_count = [], 0
    # Tick 0 imports the collectors' modules, so it is excluded.
    for tick in range(tick_count + 1):
        runs = [next(ended_runs) for _ in range(host_count)]
        tick_seconds = max(run.ended or 0 for run in runs) - min(run.created for run in runs)
        completed_hosts = {
            run.input["host"] for run in runs if all(step.status == "completed" for step in run.steps)
        }
        print(
            f"tick {tick}: {len(completed_hosts)} of {host_count} hosts read in {tick_seconds:.1f} s",
            flush=True,
        )
        if tick_seconds > 4 * TICK_INTERVAL_SECONDS:
            sys.exit(
                f"Tick {tick} took {tick_seconds:.0f} s. This machine is too slow for {host_count} hosts."
            )
        if tick:
            tick_durations.append(tick_seconds)
            on_time_count += len(completed_hosts) == host_count and tick_seconds < TICK_INTERVAL_SECONDS
        else:
            all_processes = psutil.Process().children()
            started_at, initial_agent_cpu, initial_total_cpu = (
                time.monotonic(),
                read_cpu_seconds(agent),
                read_cpu_seconds(*all_processes),
            )

    agent_core_fraction = (read_cpu_seconds(agent) - initial_agent_cpu) / (time.monotonic() - started_at)
    redis_bytes = harness.redis.info("memory")["used_memory"]
    print(f"{on_time_count} of {tick_count} ticks were complete and on time: ", end="")
    print(f"median {statistics.median(tick_durations):.1f} s, slowest {max(tick_durations):.1f} s")
    cpu_per_tick = (read_cpu_seconds(*all_processes) - initial_total_cpu) / tick_count
    print(f"all processes, Redis too: {cpu_per_tick:.1f} CPU seconds a tick")
    print(
        f"one agent: {agent.memory_info().rss / 2**20:.0f} MiB resident, {agent_core_fraction:.2%} of a core"
    )
    print(f"Redis: {redis_bytes / 2**20:.0f} MiB with {host_count * (tick_count + 1)} runs")


def main() -> None:
    """Parse the command line and run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hosts", type=int, default=100)
    parser.add_argument("--ticks", type=int, default=8)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with contextlib.ExitStack() as stack:
        measure_ticks(stack, options.hosts, options.ticks)


if __name__ == "__main__":
    main()
