"""Measures how Synapse scales with workers, backlog and window width, and behaves under load and kills."""

import functools
import statistics
import time

from benchmarks.fleet.harness import BenchmarkHarness, measure_latencies_ms, measure_rss_mib, wait_until
from benchmarks.fleet.peers import create_fan_in_workflow
from tests.support.scripted_model import ScriptedModel, make_text_reply

# No integers whose cubes sum to 114 are known, so the solver runs until it is cancelled.
NONTERMINATING_PROGRAM = {
    "language": "smtlib",
    "source": "(declare-const a Int) (declare-const b Int) (declare-const c Int)"
    "(assert (= (+ (* a a a) (* b b b) (* c c c)) 114))",
}


def measure_worker_scaling(harness: BenchmarkHarness) -> None:
    """Print the throughput of 200 ms roles on one worker and on four."""
    workflow, rates = create_fan_in_workflow(harness, "simulate_io"), []
    for worker_count in (1, 4):
        with harness.start_workers(workflow, count=worker_count) as workers:
            harness.submit_and_wait(workflow, 4 * worker_count)
            run_count = 100 * worker_count
            cost = harness.measure_cost(
                workers, functools.partial(harness.submit_and_wait, workflow, run_count)
            )
            rates.append(run_count / cost["seconds"])
    print(
        f"200 ms roles: {rates[0]:.1f} runs/s on one worker, {rates[1]:.1f} on four: "
        f"{rates[1] / rates[0]:.2f} x"
    )


def measure_backlog_cost(harness: BenchmarkHarness) -> None:
    """Print the CPU and memory per run with 1,000 and with 10,000 runs queued."""
    workflow, costs = create_fan_in_workflow(harness), []
    for run_count in (1_000, 10_000):
        with harness.start_workers(workflow) as (worker,):
            harness.submit_and_wait(workflow, 30)
            worker.suspend()
            for _ in range(run_count):
                harness.client.submit(workflow)
            worker.resume()
            cost = harness.measure_cost(
                [worker], functools.partial(_wait_for_completed_runs, harness, 30 + run_count)
            )
            costs.append((cost["cpu"] + cost["redis_cpu"]) / run_count)
            kib_per_run = harness.redis.info("memory")["used_memory"] / run_count / 1024
            print(
                f"{run_count:,} runs queued: {costs[-1]:.2f} ms of CPU a run, "
                f"worker {measure_rss_mib([worker]):.0f} MiB, {kib_per_run:.1f} KiB of Redis a run"
            )
    print(f"cost of a run at 10,000 queued: {costs[1] / costs[0]:.2f} x that at 1,000")


def measure_waiting_runs(harness: BenchmarkHarness, run_count: int = 100_000) -> None:
    """Print the idle cost of `run_count` runs that wait for a signal, and the latency of waking one."""
    role = 'wait = { signals = ["paid"], key = "order", timeout = "3d" }'
    workflow, client = (
        harness.create_workflow("waiting", ["bank -> complete"], {"bank": role}),
        harness.client,
    )
    with harness.start_workers(workflow) as workers:

        def measure_idle_load() -> tuple[float, int]:
            commands = harness.measure_cost(workers, lambda: time.sleep(10))["commands"]
            return commands / 10, harness.redis.info("memory")["used_memory"]

        baseline_commands, baseline_memory = measure_idle_load()
        for order in range(run_count):
            client.submit(workflow, {"order": order})
        wait_until(lambda: int(harness.redis.hget("synapse:backlog", "idle") or 0) == run_count)
        commands, memory = measure_idle_load()
        (wake_latency_ms,) = measure_latencies_ms(
            lambda: client.wait(client.signal(workflow, "paid", run_count // 2) or ""), 1
        )
    print(
        f"{run_count:,} waiting runs: {commands:.0f} Redis commands a second, "
        f"against {baseline_commands:.0f} with none; "
        f"{(memory - baseline_memory) / run_count / 1024:.1f} KiB each; "
        f"a signal ended one in {wake_latency_ms:.0f} ms"
    )


def measure_window_width(harness: BenchmarkHarness) -> None:
    """Print the CPU per step with aggregation windows of 6 and of 60 sources."""
    costs = []
    for width in (6, 60):
        workflow, run_count = create_fan_in_workflow(harness, width=width), 10_000 // (width + 4)
        with harness.start_workers(workflow) as workers:
            harness.submit_and_wait(workflow, 10)
            cost = harness.measure_cost(
                workers, functools.partial(harness.submit_and_wait, workflow, run_count)
            )
        costs.append((cost["cpu"] + cost["redis_cpu"]) / run_count / (width + 4))
    print(
        f"CPU a step: {costs[0]:.2f} ms with a window of 6, {costs[1]:.2f} with 60: "
        f"{costs[1] / costs[0]:.2f} x"
    )


def measure_solver_isolation(harness: BenchmarkHarness) -> None:
    """Print the latency of an LLM run while the solver pool is idle and while it is saturated."""
    llm_workflow = harness.create_workflow("ask", ["ask -> complete"], {"ask": 'prompt = "Say yes."'})
    solve_workflow = harness.create_workflow(
        "solve", ["solve -> complete"], {"solve": 'solve.timeout = "5 min"'}
    )
    client = harness.client
    with (
        ScriptedModel([make_text_reply("Yes.", delay=0.1)]) as model,
        harness.start_workers(llm_workflow, solve_workflow, **model.env) as (worker,),
    ):

        def run_llm_workflow() -> None:
            client.wait(client.submit(llm_workflow))

        run_llm_workflow()
        idle_ms = statistics.median(measure_latencies_ms(run_llm_workflow, 40))
        solve_run_ids = [client.submit(solve_workflow, NONTERMINATING_PROGRAM) for _ in range(20)]
        wait_until(lambda: any(child.cpu_times().user > 1 for child in worker.children(recursive=True)))
        busy_ms = statistics.median(measure_latencies_ms(run_llm_workflow, 40))
        for run_id in solve_run_ids:
            client.cancel(run_id)
    print(
        f"LLM run, 100 ms model: {idle_ms:.0f} ms idle, {busy_ms:.0f} ms with the solver pool full: "
        f"{busy_ms / idle_ms:.2f} x"
    )


def measure_model_concurrency(harness: BenchmarkHarness) -> None:
    """Print the peak number of concurrent model calls from one worker."""
    llm_workflow = harness.create_workflow("ask", ["ask -> complete"], {"ask": 'prompt = "Say yes."'})
    with ScriptedModel(delay=3) as model, harness.start_workers(llm_workflow, **model.env):
        harness.submit_and_wait(llm_workflow, 1)
        harness.submit_and_wait(llm_workflow, 128)
    print(f"one worker held {model.max_in_flight} model calls in flight")


def measure_lease_takeover(harness: BenchmarkHarness) -> None:
    """Print the longest delay until another worker takes over the step of a killed one."""
    role = 'call = "benchmarks.fleet.roles:block_worker"'
    workflow, lease_seconds = harness.create_workflow("hang", ["a -> complete"], {"a": role}), 3
    client, delays = harness.client, []

    def list_lease_holders(run_id: str) -> list[str]:
        events = client.events(run_id, follow=False)
        return [event.data["worker"] for event in events if event.type == "step_started"]

    with harness.start_workers(workflow, count=5, SYNAPSE_LEASE_SECONDS=str(lease_seconds)) as workers:
        run_id = client.submit(workflow)
        wait_until(lambda: list_lease_holders(run_id))
        for _ in range(4):
            holder = list_lease_holders(run_id)[-1]
            next(worker for worker in workers if f"-{worker.pid}@" in holder).kill()
            killed_at = time.monotonic()
            wait_until(lambda holder=holder: list_lease_holders(run_id)[-1] != holder)
            delays.append(time.monotonic() - killed_at)
        client.cancel(run_id)
    print(f"takeover under a {lease_seconds} s lease: at most {max(delays):.2f} s in 4 kills")


def _wait_for_completed_runs(harness: BenchmarkHarness, run_count: int) -> None:
    wait_until(lambda: harness.count_completed_runs() >= run_count)
