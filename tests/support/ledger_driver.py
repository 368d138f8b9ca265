"""Runs the ledger's scripts one at a time, without a worker, so that tests control their order."""

import json

from synapse_workers import Client, Workflow
from synapse_workers.ledger import maintenance
from synapse_workers.ledger.commits import PrefetchRequest, commit_steps
from synapse_workers.ledger.lease import Lease, LeaseLostError
from synapse_workers.ledger.store import LedgerStore
from synapse_workers.runtime.batch import StepBatch
from synapse_workers.runtime.executor import StepExecutor
from synapse_workers.runtime.registry import WorkflowRegistry
from synapse_workers.settings import Settings
from tests.support.fleet import wait_until

PASSTHROUGH_ROLE = {"rules": [{"outcome": "done"}]}
LINEAR_WORKFLOW = Workflow(
    name="line", routes=["a -> b", "b -> complete"], roles={"a": PASSTHROUGH_ROLE, "b": PASSTHROUGH_ROLE}
)


def build_join_workflow(timeout, *extra_routes):
    """Return a workflow whose window "join" waits up to `timeout` seconds for the roles "a" and "b"."""
    routes = ["a -> join", "b -> join", "join -> complete", *extra_routes]
    return Workflow(
        name="join",
        routes=routes,
        roles={"a": PASSTHROUGH_ROLE, "b": PASSTHROUGH_ROLE, "join": {"aggregate": {"timeout": timeout}}},
    )


class GreedyBatch(StepBatch):
    """A batch whose commits prefetch as many steps as they can, up to `max_steps`."""

    def __init__(self, queue, max_steps=10):
        super().__init__(queue)
        self.max_steps = max_steps

    def plan_next_claim(self, finished):
        if self.pending:
            return None
        return PrefetchRequest(self.list_next_queues(finished, self.max_steps), self.max_steps)

    def run_to_completion(self, executor):
        """Run and commit steps on `executor` until the batch is empty."""
        while self.pending or self.finished:
            if self.pending:
                executor.execute_step(self.pending.popleft().lease, self)
            else:
                executor.commit_batch(self)


class LedgerDriver:
    """Performs a worker's actions on demand, as the worker "driver". It empties the Redis at `url`."""

    def __init__(self, url):
        self.client, self.store = Client(url), LedgerStore(url, 5)
        self.redis = self.store.redis
        self.redis.flushall()

    def pop_message(self, queue):
        """Remove the next message from `queue` and return its id, or None if there is none."""
        message = self.redis.rpop(queue)
        return message and json.loads(message)["headers"]["id"]

    def claim_step(self, queue, lease_seconds=30):
        """Lease the step of the next message in `queue` for `lease_seconds`. Return None if that fails."""
        return Lease.claim_step(self.store, self.pop_message(queue), queue, "driver", lease_seconds)

    def commit_step(self, lease, commit):
        """Store the result `commit` under `lease`, or raise `LeaseLostError`."""
        if commit_steps(self.store, [(lease, commit)])[0] != [True]:
            raise LeaseLostError

    def create_executor(self, workflow):
        """Return a step executor that knows only `workflow`."""
        return StepExecutor(self.store, WorkflowRegistry([workflow], Settings()), "driver")

    def run_step(self, workflow, queue, message_id=None):
        """Run the step of `message_id`, or the next in `queue`, and return its result or "duplicate"."""
        executor = self.create_executor(workflow)
        lease = executor.claim_step(message_id or self.pop_message(queue), queue)
        return executor.execute_step(lease).result if lease else "duplicate"

    def run_sweep(self, lease_seconds=0.1):
        """Run the sweeper once, as a worker with leases of `lease_seconds` would, and return its result."""
        return maintenance.run_sweep(self.store, lease_seconds)

    def sweep_until(self, condition):
        """Run the sweeper repeatedly until `condition()` is true."""

        def sweep_and_check():
            # On a slow machine, the sweeper would mistake the time since its last run for a Redis outage.
            self.redis.hdel("synapse:sweeps", "last")
            self.run_sweep()
            return condition()

        wait_until(sweep_and_check)

    def drain_queues(self, workflow):
        """Run the steps of `workflow` until every queue is empty."""
        executor = self.create_executor(workflow)
        while messages := [
            (message_id, queue)
            for queue in self.redis.hkeys("synapse:queues")
            if (message_id := self.pop_message(queue))
        ]:
            for lease in filter(None, (executor.claim_step(*message) for message in messages)):
                executor.execute_step(lease)

    def dump_database(self):
        """Return the value of every key in Redis."""
        readers = {
            "hash": self.redis.hgetall,
            "list": lambda key: self.redis.lrange(key, 0, -1),
            "zset": lambda key: self.redis.zrange(key, 0, -1, withscores=True),
            "set": self.redis.smembers,
            "string": self.redis.get,
        }
        return {key: readers[self.redis.type(key)](key) for key in self.redis.keys()}  # noqa: SIM118
