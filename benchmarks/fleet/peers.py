"""Compares Synapse with a Celery canvas and LangGraph on the same graph, each with its default settings."""

import contextlib
import functools
import itertools
import operator
import os
import statistics
import uuid
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple, TypedDict

import psutil
lazy from langgraph.checkpoint.sqlite import SqliteSaver
lazy from langgraph.graph import END, START, StateGraph

from benchmarks.fleet.harness import (
    BenchmarkHarness,
    list_process_trees,
    measure_latencies_ms,
    measure_rss_mib,
    wait_until,
)
from benchmarks.fleet.roles import COLLECTOR_ROLES, SEQUENTIAL_ROLES, do_nothing
from synapse_workers import Workflow

# This import must stay lazy: the module reads SYNAPSE_REDIS_URL, which `start_celery_canvas` sets.
lazy from benchmarks.fleet.canvas import app, submit_canvas

STEPS_PER_RUN, SINGLE_RUNS, BULK_RUNS, ROUNDS = 10, 40, 200, 5
type Figures = dict[str, float]


class SystemUnderTest(NamedTuple):
    """One running system.

    Attributes:
        workers: The processes whose CPU and memory are measured.
        run_one: Executes one run and waits for it.
        run_many: Executes the given number of runs and waits for all.
    """

    workers: list[psutil.Process]
    run_one: Callable[[], object]
    run_many: Callable[[int], object]


def create_fan_in_workflow(
    harness: BenchmarkHarness, function: str = "do_nothing", width: int = 6, name: str = ""
) -> Workflow:
    """Create a workflow of `width` parallel collectors, an aggregation window and three sequential roles.

    Every role but the window calls `function` from `benchmarks.fleet.roles`. `name` overrides the workflow's
    generated name.
    """
    collectors = [f"collector_{index}" for index in range(width)]
    routes = [f"{name} -> window" for name in collectors]
    routes += [
        f"{source} -> {target}"
        for source, target in itertools.pairwise(["window", *SEQUENTIAL_ROLES, "complete"])
    ]
    roles = dict.fromkeys([*collectors, *SEQUENTIAL_ROLES], f'call = "benchmarks.fleet.roles:{function}"')
    return harness.create_workflow(
        name or f"{function}{width}", routes, {**roles, "window": "aggregate = {}"}
    )


@contextlib.contextmanager
def start_synapse(harness: BenchmarkHarness, process_count: int) -> Iterator[SystemUnderTest]:
    """Yield Synapse with `process_count` worker processes."""
    workflow, client = create_fan_in_workflow(harness, name=f"on{process_count}"), harness.client
    options = ["--processes", process_count] if process_count > 1 else []
    with harness.start_processes("synapse", "worker", workflow.path, *options) as workers:
        wait_until(
            lambda: (
                sum(workflow.name in worker.workflows for worker in client.status().workers) == process_count
            )
        )
        yield SystemUnderTest(
            list_process_trees(workers),
            lambda: client.wait(client.submit(workflow)),
            lambda run_count: harness.submit_and_wait(workflow, run_count),
        )


@contextlib.contextmanager
def start_celery_canvas(harness: BenchmarkHarness) -> Iterator[SystemUnderTest]:
    """Yield a stock Celery worker that runs the graph as a canvas."""
    os.environ["SYNAPSE_REDIS_URL"] = harness.url

    def run_many(count: int) -> None:
        for result in [submit_canvas() for _ in range(count)]:
            # Poll, as for Synapse. With many pending results, `get` can block indefinitely.
            wait_until(result.ready)

    with harness.start_processes("celery", "-A", "benchmarks.fleet.canvas", "worker") as workers:
        run_many(1)  # The worker's child processes are running once it has returned a result.
        yield SystemUnderTest(list_process_trees(workers), lambda: submit_canvas().get(timeout=30), run_many)
        # A result that outlived Redis would try to unsubscribe from it, and print a traceback.
        app.backend.result_consumer.subscribed_to.clear()


class _GraphState(TypedDict):
    outputs: Annotated[list[Any], operator.add]


@contextlib.contextmanager
def start_langgraph(harness: BenchmarkHarness, *, durable: bool) -> Iterator[SystemUnderTest]:
    """Yield LangGraph in this process, with SQLite checkpoints if `durable` is true."""
    builder = StateGraph(_GraphState)
    for name in (*COLLECTOR_ROLES, "window", *SEQUENTIAL_ROLES):
        builder.add_node(name, lambda state: {"outputs": [do_nothing(state)]})
    for name in COLLECTOR_ROLES:
        builder.add_edge(START, name)
    builder.add_edge(COLLECTOR_ROLES, "window")
    for source, target in itertools.pairwise(["window", *SEQUENTIAL_ROLES, END]):
        builder.add_edge(source, target)
    with SqliteSaver.from_conn_string(str(harness.directory / "checkpoints.db")) as saver:
        graph = builder.compile(checkpointer=saver if durable else None)

        def run_one() -> None:
            graph.invoke({"outputs": []}, {"configurable": {"thread_id": uuid.uuid4().hex}})

        yield SystemUnderTest([psutil.Process()], run_one, lambda count: [run_one() for _ in range(count)])


def _measure_systems(harness: BenchmarkHarness, systems: dict[str, SystemUnderTest]) -> dict[str, Figures]:
    """Measure `systems` in interleaved rounds, so that drift in the machine's speed affects all equally."""
    latencies_ms: dict[str, list[float]] = {name: [] for name in systems}
    costs: dict[str, list[Figures]] = {name: [] for name in systems}
    for system in systems.values():
        system.run_many(30)
    for _, (name, system) in itertools.product(range(ROUNDS), systems.items()):
        latencies_ms[name] += measure_latencies_ms(system.run_one, SINGLE_RUNS)
        costs[name].append(
            harness.measure_cost(system.workers, functools.partial(system.run_many, BULK_RUNS))
        )
    results = {}
    for name, system in systems.items():
        median_cost = sorted(costs[name], key=operator.itemgetter("seconds"))[ROUNDS // 2]
        results[name] = {
            **{
                kind: median_cost[kind] / BULK_RUNS / STEPS_PER_RUN
                for kind in ("cpu", "redis_cpu", "commands")
            },
            "p50": statistics.median(latencies_ms[name]),
            "p99": statistics.quantiles(latencies_ms[name], n=100)[98],
            "rate": BULK_RUNS / median_cost["seconds"],
            "memory": measure_rss_mib(system.workers),
        }
    return results


def compare_systems(harness: BenchmarkHarness) -> None:
    """Print a Markdown table of each system's latency, throughput and resource use, and their ratios."""
    systems = {
        "Synapse, one process": start_synapse(harness, 1),
        "Synapse, two processes": start_synapse(harness, 2),
        "Celery canvas": start_celery_canvas(harness),
        "LangGraph, SQLite": start_langgraph(harness, durable=True),
        "LangGraph, in memory": start_langgraph(harness, durable=False),
    }
    with contextlib.ExitStack() as stack:
        results = _measure_systems(
            harness, {name: stack.enter_context(system) for name, system in systems.items()}
        )
    one_process, two_processes, canvas, sqlite, in_memory = results.values()
    # LangGraph uses no Redis, and shares this process's memory with the other systems' clients.
    for figure in ("redis_cpu", "commands", "memory"):
        del sqlite[figure], in_memory[figure]
    columns = {
        "p50": "p50 ms",
        "p99": "p99 ms",
        "rate": "runs/s",
        "cpu": "worker CPU ms a step",
        "redis_cpu": "Redis CPU ms a step",
        "commands": "Redis commands a step",
        "memory": "worker MiB",
    }
    print("| |", " | ".join(columns.values()), "|")
    for system, figures in results.items():
        print(
            f"| {system} |",
            " | ".join(f"{figures[column]:.3g}" if column in figures else "-" for column in columns),
            "|",
        )
    print(f"throughput of two processes: {two_processes['rate'] / canvas['rate']:.2f} x the canvas's")
    speedup = two_processes["rate"] / in_memory["rate"]
    print(f"throughput of two processes: {speedup:.2f} x LangGraph's in memory")
    print(f"p50 of one process: {one_process['p50'] / sqlite['p50']:.2f} x LangGraph's with SQLite")
    print(f"Redis's CPU for a step: {two_processes['redis_cpu'] / canvas['redis_cpu']:.2f} x the canvas's")
