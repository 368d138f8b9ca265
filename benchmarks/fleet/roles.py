"""The role names and the functions that every benchmarked system executes."""

import time
from typing import Any

COLLECTOR_ROLES = [f"collector_{index}" for index in range(6)]
SEQUENTIAL_ROLES = ["gate", "notifier", "speaker"]


def do_nothing(payload: dict[str, Any]) -> dict[str, Any]:
    """Return at once, so that only the system's overhead is measured."""
    return {"ok": True}


def simulate_io(payload: dict[str, Any]) -> dict[str, Any]:
    """Sleep for 200 ms."""
    time.sleep(0.2)
    return {"ok": True}


def block_worker(payload: dict[str, Any]) -> None:
    """Sleep for ten minutes, so that the worker can be killed while it holds the lease."""
    time.sleep(600)
