"""Builds snapshots as Lantern's aggregator emits them, and evaluates them on a simulated clock."""

from lantern.alerts.gate import evaluate_snapshot
from lantern.alerts.policy import AlertState

FAILED_READING = {"error": "it did not answer"}
TOP_PROCESSES = [{"name": "chrome", "bytes": 5 * 2**30}, {"name": "java", "bytes": 700 * 2**20}]


def make_mount(path="/", percent=40, inodes=5):
    """Return the reading of the file system at `path`, with its space and inode use in percent."""
    return {"mount": path, "percent": percent, "inodes_percent": inodes, "free_bytes": 2**36}


def make_snapshot(memory=30, cpu=10, disk=40, load=0.3, checks=(), read_at=0, silent=False, **tick):
    """Return an aggregator output.

    Args:
        memory: A value or `FAILED_READING`, as are `cpu`, `disk` and `load`. `disk` may also be a list of
            mounts.
        checks: A (name, problem) pair for each health check.
        read_at: The host's time.
        silent: Whether every reading failed.
        **tick: Fields of the run's input.
    """
    results = [{"name": name, "ok": not problem, "problem": problem} for name, problem in checks]
    readings = {
        "memory": {"percent": memory, "used_bytes": 2**32, "total_bytes": 2**34, "top": TOP_PROCESSES},
        "cpu": {"percent": cpu, "cores": 8, "top": [{"name": "ffmpeg", "percent": 64}]},
        "disk": {"file_systems": disk if isinstance(disk, list) else [make_mount(percent=disk)]},
        "load": {"per_core": load, "load": 2.4, "cores": 8},
        "uptime": {"seconds": 280_000, "hostname": "workbench", "read_at": read_at},
        "health": {"results": [{"name": "loopback", "ok": True, "problem": None}, *results]},
    }
    requested_values = {"memory": memory, "cpu": cpu, "disk": disk, "load": load}
    return {
        f"signal_{name}_collector": tick
        | (FAILED_READING if silent or requested_values.get(name) is FAILED_READING else reading)
        for name, reading in readings.items()
    }


class GateDriver:
    """Calls the gate's logic every `every` simulated seconds, with `tick` as the run's input.

    Attributes:
        now: The simulated Unix time.
        stored: The alert state as JSON, as the role would store it.
    """

    def __init__(self, every=15, now=1_000_000.0, **tick):
        self.every, self.now, self.settings = every, now, tick
        self.stored = "{}"

    def run_tick(self, **readings):
        """Advance the clock, evaluate `make_snapshot(**readings)`, and return the report."""
        self.now += self.every
        snapshot = make_snapshot(**{"read_at": self.now, **self.settings, **readings})
        report, state = evaluate_snapshot(snapshot, AlertState.model_validate_json(self.stored), self.now)
        self.stored = state.model_dump_json(exclude_defaults=True)
        return report

    def collect_verdicts(self, tick_count, **readings):
        """Run `tick_count` ticks with the same `readings`, and return their verdicts."""
        return [self.run_tick(**readings).verdict for _ in range(tick_count)]
