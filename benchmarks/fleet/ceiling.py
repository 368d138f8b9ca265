"""Measures the step throughput limit of one Redis, by recording a worker's commands and replaying them."""

from collections.abc import Sequence
from typing import Any

from benchmarks.fleet.harness import BenchmarkHarness
from benchmarks.fleet.peers import STEPS_PER_RUN, create_fan_in_workflow
from synapse_workers.ledger import commands
from synapse_workers.ledger.commits import PrefetchRequest
from synapse_workers.ledger.store import LedgerStore
from synapse_workers.runtime.batch import MAX_BATCH_SIZE, FinishedStep, StepBatch
from synapse_workers.runtime.executor import StepExecutor
from synapse_workers.runtime.registry import WorkflowRegistry
from synapse_workers.settings import Settings

RUN_COUNT, CONCURRENT_RUNS = 1000, 50


class _RecordingStore(LedgerStore):
    """A store that records every command that it sends."""

    def __init__(self, url: str) -> None:
        super().__init__(url, outage_timeout_seconds=5)
        self.recorded_commands: list[tuple[bytes | str, ...]] = []

    def _send_command(self, *command: bytes | str, wait_for_replica: bool) -> Any:
        reply = super()._send_command(*command, wait_for_replica=wait_for_replica)
        self.recorded_commands.append(command)
        return reply


class _SaturatedBatch(StepBatch):
    """A batch whose every commit claims the maximum number of next steps, as a busy worker's does."""

    def plan_next_claim(self, finished: Sequence[FinishedStep]) -> PrefetchRequest:
        return PrefetchRequest(self.list_next_queues(finished, MAX_BATCH_SIZE), MAX_BATCH_SIZE)


def record_commands(harness: BenchmarkHarness, run_count: int) -> list[tuple[bytes | str, ...]]:
    """Execute `run_count` runs in this process, and return the Redis commands that they sent."""
    workflow, store, settings = (
        create_fan_in_workflow(harness),
        _RecordingStore(harness.url),
        Settings.load(harness.url),
    )
    executor = StepExecutor(store, WorkflowRegistry([workflow], settings), "ceiling")
    queues = [f"{workflow.name}.{role}" for role in workflow.roles]
    harness.redis.flushall()
    for _ in range(run_count // CONCURRENT_RUNS):
        for _ in range(CONCURRENT_RUNS):
            commands.submit_run(store, settings, workflow, {})
        for queue in queues:
            for message in store.redis.zrange(f"synapse:sent:{queue}", 0, -1):
                if lease := executor.claim_step(message, queue):
                    executor.execute_step(lease, batch := _SaturatedBatch(queue))
                    while batch.pending:
                        executor.execute_step(batch.pending.popleft().lease, batch)
    assert harness.count_completed_runs() == run_count
    return store.recorded_commands


def replay_commands(
    harness: BenchmarkHarness, recorded_commands: list[tuple[bytes | str, ...]]
) -> dict[str, float]:
    """Flush Redis, pipeline `recorded_commands` to it, and return the result of `measure_cost`."""
    harness.redis.flushall()
    connection = harness.redis.connection_pool.get_connection()
    chunks = [recorded_commands[offset : offset + 500] for offset in range(0, len(recorded_commands), 500)]
    packed_chunks = [(connection.pack_commands(chunk), len(chunk)) for chunk in chunks]

    def send_chunks() -> None:
        for data, reply_count in packed_chunks:
            connection.send_packed_command(data)
            for _ in range(reply_count):
                connection.read_response()

    return harness.measure_cost([], send_chunks)


def measure_redis_ceiling(harness: BenchmarkHarness) -> None:
    """Print the steps per second that Redis executes when no worker limits it."""
    cost = replay_commands(harness, record_commands(harness, RUN_COUNT))
    assert harness.count_completed_runs() == RUN_COUNT
    print(
        f"one Redis, driven directly: {RUN_COUNT * STEPS_PER_RUN / cost['seconds']:,.0f} steps a second, "
        f"at {cost['redis_cpu'] / cost['seconds'] / 10:.0f}% of a core"
    )
