"""Exposes the fleet's metrics to Prometheus. They are stored in Redis, so all servers agree."""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from synapse_workers.ledger.fleet_status import Status
from synapse_workers.ledger.messages import CONTROL_POOL
from synapse_workers.runtime.metrics import DURATION_BUCKETS_SECONDS
from synapse_workers.web.workflow_service import WorkflowService
from synapse_workers.workflow.definition import POOLS

# For each counter: its labels after "workflow", the label values to export even at zero, and its help text.
_COUNTERS = {
    "rejections": (["rule"], (), "Proposals that a rule rejected."),
    "tokens": (["kind"], ("input", "output"), "Input and output tokens of all models."),
    "model_tokens": (["model", "kind"], (), "Input and output tokens of each model."),
    "model_calls": (["model"], (), "Completed calls to each model."),
    "model_cost": (["model"], (), "The token cost of each model that has a price."),
    "answers": (["outcome"], ("verified", "unverified"), "Answers of solve roles."),
}


class FleetMetrics(Collector):
    """A Prometheus collector that reads the fleet's gauges and counters from Redis on each scrape."""

    def __init__(self, service: WorkflowService) -> None:
        self._service = service

    def render_text(self) -> bytes:
        """Collect all metrics, and return them in the Prometheus text format."""
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from _build_gauges(self._service.client.status())
        counts: defaultdict[str, dict[tuple[str, ...], float]] = defaultdict(dict)
        for key, count in self._service.client.get_counters().items():
            counts[key[0]][key[1:]] = count
        yield _build_step_histogram(counts["step_seconds"])
        for name, (label_names, default_label_values, description) in _COUNTERS.items():
            counter = CounterMetricFamily(f"synapse_{name}", description, labels=["workflow", *label_names])
            zero_counts = {
                (workflow, value): 0
                for workflow in self._service.startable_workflows
                for value in default_label_values
            }
            for labels, count in sorted((zero_counts | counts[name]).items()):
                counter.add_metric(labels, count)
            yield counter


def _build_gauges(status: Status) -> Iterator[Metric]:
    depth = GaugeMetricFamily("synapse_queue_depth", "Steps that wait for a worker.", labels=["pool"])
    age = GaugeMetricFamily(
        "synapse_queue_age_seconds", "The age of the oldest queued step.", labels=["pool"]
    )
    for pool in (*POOLS, CONTROL_POOL):
        queues = [queue for queue in status.queues if queue.pool == pool]
        depth.add_metric([pool], sum(queue.depth for queue in queues))
        age.add_metric([pool], max((queue.oldest_seconds for queue in queues), default=0))
    workers = GaugeMetricFamily("synapse_workers", "Live workers.", labels=["pool"])
    for pool in POOLS:
        workers.add_metric([pool], sum(pool in worker.pools for worker in status.workers))
    runs = GaugeMetricFamily("synapse_runs", "Stored runs.", labels=["status"])
    for name, count in status.runs.items():
        runs.add_metric([name], count)
    held_steps = GaugeMetricFamily(
        "synapse_held_steps", "Steps that are blocked by a pause or a limit.", labels=["workflow", "role"]
    )
    for name, count in status.held.items():
        held_steps.add_metric(name.split(".", 1), count)
    paused = GaugeMetricFamily("synapse_paused", "1 for each pause.", labels=["workflow", "role"])
    for pause in status.paused:
        paused.add_metric([pause.workflow, pause.role or ""], 1)
    yield from (depth, age, workers, runs, held_steps, paused)
    yield GaugeMetricFamily("synapse_dead_letters", "Stored failed runs.", status.dead_letters)


def _build_step_histogram(counts: dict[tuple[str, ...], float]) -> Metric:
    """Build the histogram from `counts`, whose keys are a workflow, a role, and a bucket's bound or "sum"."""
    histogram = HistogramMetricFamily(
        "synapse_step_seconds", "The execution time of steps on a worker.", labels=["workflow", "role"]
    )
    for labels in sorted({key[:2] for key in counts}):
        buckets, cumulative_count = [], 0.0
        for bound in DURATION_BUCKETS_SECONDS:
            cumulative_count += counts.get((*labels, str(bound)), 0)
            buckets.append((floatToGoString(bound), cumulative_count))  # type: ignore[no-untyped-call]
        histogram.add_metric(labels, buckets, counts.get((*labels, "sum"), 0))
    return histogram
