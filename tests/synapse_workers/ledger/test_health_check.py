"""Tests of the detection of workers that write an earlier storage format."""

import json

from synapse_workers.ledger.health_check import check_ledger_health
from synapse_workers.ledger.store import LedgerStore
from tests.support.fleet import wait_until


def test_only_format_2_worker_is_reported_as_outdated(fleet):
    fleet.start_worker(fleet.create_workflow('routes = ["a -> complete"]\nroles.a.rules = [{}]'))
    wait_until(lambda: fleet.client.status().workers)
    store = LedgerStore(fleet.server.url, 5)
    report = {"name": "format-2", "workflows": ["flow"], "pools": [], "queues": [], "versions": ["0" * 16]}
    store.redis.zadd("synapse:workers", {json.dumps(report): (store.read_clock() + 60) * 1000})
    (finding,) = (finding for finding in check_ledger_health(store) if finding.name == "workers")
    assert finding.state == "broken"
    assert finding.detail.endswith("Stop or upgrade format-2")
