"""Runs the fleet benchmarks, or only the named parts: python -m benchmarks.fleet [PART]...

It needs redis-server, the `benchmark` extra, and an otherwise idle machine.
"""

import sys

from benchmarks.fleet import ceiling, peers, scaling
from benchmarks.fleet.harness import start_harness

PARTS = {
    "peers": peers.compare_systems,
    "ceiling": ceiling.measure_redis_ceiling,
    "waiting": scaling.measure_waiting_runs,
    "workers": scaling.measure_worker_scaling,
    "backlog": scaling.measure_backlog_cost,
    "width": scaling.measure_window_width,
    "solvers": scaling.measure_solver_isolation,
    "calls": scaling.measure_model_concurrency,
    "takeover": scaling.measure_lease_takeover,
}

if unknown_parts := set(sys.argv[1:]) - set(PARTS):
    sys.exit(f"There is no part {unknown_parts.pop()}. Choose from: {', '.join(PARTS)}.")
with start_harness() as harness:
    for name in sys.argv[1:] or PARTS:
        PARTS[name](harness)
