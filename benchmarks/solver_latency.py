"""Measures the latency of small, sandboxed, verified solves, and memory growth over many of them.

    python benchmarks/solver_latency.py [--solves 1000]

Every program has different numbers, so that no cache applies, and every result is checked.
"""

import argparse
import asyncio
import statistics
import time

import psutil

from solvers.backends import load_backend
from solvers.confinement.sandbox import find_bubblewrap
from solvers.proof import ConstraintSet

PROGRAMS = {
    "z3": "(declare-const x Int) (declare-const y Int) (assert (= (+ x y) {0})) (assert (= (- x y) {1}))",
    "sympy": "solve([Eq(x + y, {0}), Eq(x - y, {1})], [x, y])",
}


def measure_memory_mib():
    """Return the resident memory of this process, and the total of its solver processes."""
    current_process = psutil.Process()
    solver_bytes = sum(child.memory_info().rss for child in current_process.children(recursive=True))
    return current_process.memory_info().rss / 2**20, solver_bytes / 2**20


async def measure_backend(backend_name, solve_count):
    """Print the cold latency of `backend_name`, and its latency and memory over `solve_count` warm solves."""
    backend, latencies_ms, memory_samples = load_backend(backend_name), [], []
    for index in range(solve_count + 1):
        x, y = 7 + 3 * index, 3 + index
        constraints = ConstraintSet(
            language=backend.language, source=PROGRAMS[backend_name].format(x + y, x - y)
        )
        started_at = time.perf_counter()
        proof = await backend.solve(constraints)
        latencies_ms.append((time.perf_counter() - started_at) * 1000)
        assert proof.is_verified and proof.checks["determined"] and proof.model == {"x": x, "y": y}, proof
        if index in (solve_count // 10, solve_count // 2, solve_count):
            memory_samples.append((index, *measure_memory_mib()))
    cold_ms, warm_ms = latencies_ms[0], sorted(latencies_ms[1:])
    median, p95 = statistics.median(warm_ms), warm_ms[int(len(warm_ms) * 0.95)]
    print(f"{backend_name}: cold {cold_ms:.0f} ms; warm median {median:.1f} ms, p95 {p95:.1f} ms")
    for index, caller_mib, solvers_mib in memory_samples:
        print(
            f"  after {index:5} solves: caller {caller_mib:.1f} MiB, "
            f"all solver processes {solvers_mib:.1f} MiB"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--solves", type=int, default=1000)
    parser.add_argument("--backend", choices=PROGRAMS, action="append")
    options = parser.parse_args()
    print(f"bubblewrap: {find_bubblewrap() or 'not available'}; {psutil.cpu_count()} cores")
    for name in options.backend or PROGRAMS:
        asyncio.run(measure_backend(name, max(options.solves, 10)))
