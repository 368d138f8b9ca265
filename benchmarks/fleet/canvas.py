"""The benchmark's ten steps as a Celery chord and chain, with Celery's default settings.

`SYNAPSE_REDIS_URL` must be set before this module is imported.
"""

import os
from typing import Any

from celery import Celery, chain, chord

from benchmarks.fleet.roles import COLLECTOR_ROLES, SEQUENTIAL_ROLES, do_nothing

REDIS_URL = os.environ["SYNAPSE_REDIS_URL"]
app = Celery("canvas", broker=REDIS_URL, backend=REDIS_URL)
noop_task = app.task(do_nothing, name="step")


def submit_canvas() -> Any:
    """Start one run, and return its `AsyncResult`."""
    return chain(
        chord([noop_task.s({}) for _ in COLLECTOR_ROLES], noop_task.s()),
        *(noop_task.s() for _ in SEQUENTIAL_ROLES),
    ).apply_async()
