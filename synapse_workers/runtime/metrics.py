"""A worker's in-memory counters. Its periodic report flushes them to Redis, so no step waits for them.

A counter's key is its name followed by its labels:

    step_seconds    workflow, role, and "sum" or the upper bound of the one bucket that a step fell in
    rejections      workflow, rule
    tokens          workflow, "input" or "output"
    model_tokens    workflow, model, "input" or "output"
    model_calls     workflow, model
    model_cost      workflow, model
    answers         workflow, "verified" or "unverified"
"""

import bisect
import json
import math
import threading
from collections import defaultdict

from synapse_workers.ledger.records import StepEvent
from synapse_workers.payloads import Payload

DURATION_BUCKETS_SECONDS = (0.005, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, math.inf)


class WorkerMetrics:
    """Thread-safe counters of the increments since the last `drain_counts`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: defaultdict[tuple[str, ...], float] = defaultdict(float)

    def count_step(self, workflow: str, role: str, seconds: float, answer: str | None) -> None:
        """Count a step of `role` in `workflow` that took `seconds`, and its `answer` outcome, if any."""
        with self._lock:
            self._counts["step_seconds", workflow, role, "sum"] += seconds
            self._counts[
                "step_seconds",
                workflow,
                role,
                str(DURATION_BUCKETS_SECONDS[bisect.bisect_left(DURATION_BUCKETS_SECONDS, seconds)]),
            ] += 1
            if answer:
                self._counts["answers", workflow, answer] += 1

    def count_events(self, workflow: str, events: list[StepEvent]) -> None:
        """Count the rejections and the model calls in `events`, the new events of a step of `workflow`."""
        with self._lock:
            for event in events:
                if event.type == "rejected":
                    self._counts["rejections", workflow, event.data["rule"]] += 1
                if "usage" in event.data:
                    self._count_model_call(workflow, event.data)

    def _count_model_call(self, workflow: str, event_data: Payload) -> None:
        model = event_data.get("model", "")
        self._counts["model_calls", workflow, model] += 1
        if "cost" in event_data:
            self._counts["model_cost", workflow, model] += event_data["cost"]
        for direction in ("input", "output"):
            token_count = event_data["usage"][f"{direction}_tokens"] or 0
            self._counts["tokens", workflow, direction] += token_count
            self._counts["model_tokens", workflow, model, direction] += token_count

    def drain_counts(self) -> dict[str, float]:
        """Return the counters, each under the JSON text of its key, and reset them."""
        with self._lock:
            counts, self._counts = self._counts, defaultdict(float)
        return {json.dumps(key): count for key, count in counts.items()}
