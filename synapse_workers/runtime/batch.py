"""Batches of short steps, which one thread claims together to save round trips to Redis.

The thread runs the steps in sequence. One commit then stores all their results and claims the next batch.
"""

import functools
import math
import random
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from synapse_workers.ledger.commits import PrefetchedStep, PrefetchRequest
from synapse_workers.ledger.lease import Lease
from synapse_workers.ledger.messages import get_role_queue
from synapse_workers.ledger.records import StepCommit
from synapse_workers.roles import RoleHandler
from synapse_workers.workflow.routing import find_window_peers

MAX_BATCH_SIZE = 15
_RANDOM = random.Random()


class FinishedStep(NamedTuple):
    """A step whose work is done and whose result has not been stored yet.

    Attributes:
        commit: The write that ends the step.
        elapsed_seconds: The step's wall-clock duration.
        busy_seconds: The duration without waits for a CPU core, so that load does not make it look long.
    """

    lease: Lease
    handler: RoleHandler
    commit: StepCommit
    elapsed_seconds: float
    busy_seconds: float


class StepBatch:
    """The steps that one thread holds. This base class claims no more; the worker's subclass does.

    Another thread may remove steps from either deque at any time.

    Attributes:
        pending: The steps that are claimed and have not run yet.
        finished: The steps that have run and await their commit.
    """

    def __init__(self, queue: str = "") -> None:
        self.pending, self.finished = deque[PrefetchedStep](), deque[FinishedStep]()
        # The queues from which to refill the batch, starting with that of its first step, and the steps run
        # from each.
        self._source_queues, self._step_counts = {queue}, Counter[str]()

    def plan_next_claim(self, finished: Sequence[FinishedStep]) -> PrefetchRequest | None:
        """Return which steps the commit of the `finished` steps should also claim, or None for none."""
        return None

    def add_claimed(self, claimed: Sequence[PrefetchedStep]) -> None:
        """Append the steps that a commit has `claimed` to `pending`."""
        self.pending += claimed

    def list_next_queues(self, finished: Sequence[FinishedStep], max_steps: int) -> list[str]:
        """List the queues to claim from: those that `finished` sends to, then `max_steps` or more others.

        Upstream of a window, the latter are the queues of the window's sources and of the workflow's entry
        roles, least used first. A source that got ahead of a backlog would open windows that time out.
        """
        target_queues: list[str] = []
        for lease, handler, commit, *_ in finished:
            self._step_counts[lease.step.queue] += 1
            self._source_queues |= _get_window_peer_queues(handler)
            target_queues += (step["queue"] for step in commit.targets)
        # Ties are broken at random. Under load batches are short, and a fixed order would favor one queue in
        # each.
        source_queues = sorted(
            self._source_queues, key=lambda queue: self._step_counts[queue] + _RANDOM.random()
        )
        return target_queues + source_queues * math.ceil(max_steps / len(source_queues))


@functools.lru_cache(maxsize=4096)
def _get_window_peer_queues(handler: RoleHandler) -> frozenset[str]:
    return frozenset(
        get_role_queue(handler.workflow, name)
        for name in find_window_peers(handler.workflow, handler.role_name)
    )


def drain_deque[T](steps: deque[T]) -> list[T]:
    """Remove and return all items of `steps`. Another thread may remove some concurrently."""
    items = []
    try:
        while True:
            items.append(steps.popleft())
    except IndexError:
        return items
