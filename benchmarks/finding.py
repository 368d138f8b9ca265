"""Measures the CPU and Redis commands of each kind of run search, and the size of the search indexes.

    python -m benchmarks.finding [RUNS]...

Each RUNS is a number of stored runs. The defaults are 10,000 and 100,000.
"""

import functools
import itertools
import sys

import psutil

from benchmarks.fleet.harness import measure_latencies_ms, start_harness
from synapse_workers import load_workflow

WORKFLOW_TOML = """
labels = { order = "order", tenant = "tenant" }
routes = ["gate -> complete [when=refused]"]
roles.gate.rules = [{ outcome = "refused" }]
"""
REPEAT_COUNT = 200

with start_harness() as harness:
    client = harness.client
    for name in ("busy", "rare"):
        (harness.directory / f"{name}.toml").write_text(WORKFLOW_TOML)
    busy_workflow, rare_workflow = (
        load_workflow(harness.directory / f"{name}.toml") for name in ("busy", "rare")
    )
    # Search for the oldest run, which a newest-first scan would find last.
    with harness.start_workers(rare_workflow):
        oldest_run = client.wait(
            client.submit(rare_workflow, {"order": 0, "tenant": "t0"}, idempotency_key="first")
        )
    searches = {
        "label": {"labels": {"order": 0}},
        "two labels": {"labels": {"tenant": "t0", "order": 0}},
        "idempotency key": {"idempotency_key": "first"},
        "outcome": {"outcome": "refused"},
        "rare workflow": {"workflow": "rare"},
        "time": {"until": oldest_run.created + 0.001},
        "id prefix": {"id_prefix": oldest_run.run_id[:8]},
        "free text": {"search": oldest_run.run_id[:8]},
    }
    stored_count = 1
    for size in sorted(map(int, sys.argv[1:])) or (10_000, 100_000):
        for order in range(stored_count, size):
            client.submit(
                busy_workflow, {"order": order, "tenant": f"t{order % 10}"}, idempotency_key=f"web-{order}"
            )
        stored_count = size
        for name, filters in searches.items():
            search = functools.partial(client.runs, **filters)
            assert search() == [oldest_run], name
            cost = harness.measure_cost(
                [psutil.Process()], functools.partial(measure_latencies_ms, search, REPEAT_COUNT)
            )
            cpu_ms, commands = (
                (cost["cpu"] + cost["redis_cpu"]) / REPEAT_COUNT,
                cost["commands"] / REPEAT_COUNT,
            )
            print(f"{size:,} runs, by {name}: {cpu_ms:.1f} ms of CPU, {commands:.0f} commands", flush=True)

    # Delete the indexes, which an earlier release did not write, to measure their size and rebuild time.
    bytes_with_indexes = harness.redis.info("memory")["used_memory"]
    keys = itertools.chain(["synapse:ids", "synapse:terms"], harness.redis.scan_iter("synapse:index:*", 1000))
    while page := list(itertools.islice(keys, 1000)):
        harness.redis.delete(*page)
    size = (bytes_with_indexes - harness.redis.info("memory")["used_memory"]) / stored_count
    cost = harness.measure_cost([], lambda: client.count(workflow="rare"))
    print(f"Indexes: {size:.0f} bytes a run, and {cost['redis_cpu'] / 1000:.1f} s of Redis's CPU to build")
