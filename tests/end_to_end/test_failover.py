"""Tests real workers and clients against a Redis that fails over, rejects writes or stops responding."""

import contextlib
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from neuron_core.errors import UsageError
from synapse_workers import Client, RedisUnavailable
from synapse_workers.ledger.status_changes import StatusChangeSubscription
from synapse_workers.ledger.store import LedgerStore
from synapse_workers.redis_client.addresses import parse_address
from tests.support.api_server import ApiServer
from tests.support.blocking_workflow import (
    BLOCKING_ROLES_SOURCE,
    BLOCKING_WORKFLOW_TOML,
    start_blocked_run,
    unblock_and_wait,
)
from tests.support.fleet import Fleet, find_free_port, wait_until
from tests.support.http_requests import fetch_json
from tests.support.redis_servers import FaultInjectingProxy, SentinelDeployment, start_replica

QUICK_WORKFLOW_TOML = 'routes = ["a -> complete"]\nroles.a.rules = [{}]\n'


@pytest.fixture
def proxy(fleet):
    """Yield a proxy through which the fleet's commands and client reach Redis."""
    with contextlib.closing(FaultInjectingProxy(fleet.server.port)) as proxy:
        fleet.env["SYNAPSE_REDIS_URL"] = proxy.url
        yield proxy


@pytest.fixture
def replica(fleet):
    fleet.server.client.config_set("repl-diskless-sync-delay", 0)
    server = start_replica(fleet.directory / "replica", fleet.server.port)
    wait_until(lambda: "online" in str(fleet.server.client.info("replication")))
    yield server
    server.kill()


def test_worker_and_client_follow_address_to_promoted_replica_without_repeating_work(fleet, proxy, replica):
    workflow, worker, run_id = start_blocked_run(fleet)
    wait_until(lambda: Client(replica.url).get(run_id).steps)
    replica.client.replicaof("NO", "ONE")
    proxy.target = replica.port
    fleet.server.client.replicaof("127.0.0.1", replica.port)
    run = unblock_and_wait(fleet, run_id)
    assert (run.output, len(fleet.read_lines("started"))) == ({"pid": worker.pid}, 1)
    assert fleet.run_workflow(workflow).status == "completed"


def test_each_write_rejection_is_an_outage_with_hint_and_loses_no_work(fleet):
    workflow, worker, run_id = start_blocked_run(fleet, SYNAPSE_LEASE_SECONDS="60")
    redis, fail_fast_client, unused_port = (
        fleet.server.client,
        Client(fleet.server.url, patience=0.2),
        find_free_port(),
    )

    def assert_submit_rejected(expected_hint):
        with pytest.raises(RedisUnavailable, match=expected_hint):
            fail_fast_client.submit(workflow)

    redis.config_set("min-replicas-to-write", 1)
    assert_submit_rejected("min-replicas-to-write")
    fleet.write_file("go", "")
    redis.replicaof("127.0.0.1", unused_port)
    redis.config_set("min-replicas-to-write", 0)
    assert_submit_rejected("read only replica.*at the primary")
    redis.config_set("replica-serve-stale-data", "no")
    assert_submit_rejected("at the primary")
    redis.config_set("replica-serve-stale-data", "yes")
    # A directory at the snapshot's path makes BGSAVE fail.
    (fleet.directory / "dump.rdb").mkdir()
    redis.config_set("save", "3600 1")
    redis.bgsave()
    wait_until(lambda: redis.info("persistence")["rdb_last_bgsave_status"] == "err")
    redis.replicaof("NO", "ONE")
    assert_submit_rejected("cannot write to its disk")
    redis.config_set("save", "")
    assert unblock_and_wait(fleet, run_id).output == {"pid": worker.pid}
    assert (len(fleet.read_lines("started")), len(fleet.client.runs())) == (1, 1)
    assert fleet.run_workflow(workflow).status == "completed"


def test_worker_and_subscriber_recover_from_silent_connections(fleet, proxy):
    quick_workflow, workflow = (
        fleet.create_workflow(QUICK_WORKFLOW_TOML, name="quick"),
        fleet.create_workflow(BLOCKING_WORKFLOW_TOML, BLOCKING_ROLES_SOURCE),
    )
    fleet.start_worker(workflow, quick_workflow, SYNAPSE_LEASE_SECONDS="10")
    direct_client = Client(fleet.server.url)
    blocked_run_id = direct_client.submit(workflow)
    wait_until(lambda: fleet.read_lines("started"))
    with contextlib.closing(StatusChangeSubscription(LedgerStore(proxy.url, 60))) as changes:
        assert proxy.blackhole_connections() >= 4
        wait_until(lambda: direct_client.submit(quick_workflow) and any(changes.listen_for(2)))
    assert direct_client.wait(direct_client.submit(quick_workflow), 60).status == "completed"
    fleet.write_file("go", "")
    assert direct_client.wait(blocked_run_id, 60).steps[0].attempts == 1


def test_run_is_accepted_only_after_replication(fleet, replica):
    workflow, client = fleet.create_workflow(QUICK_WORKFLOW_TOML), Client(fleet.server.url, patience=0.5)
    replica.process.send_signal(signal.SIGSTOP)
    # The second submit writes nothing, but the first one's write is still unconfirmed.
    for sender in (client, Client(fleet.server.url, patience=0)):
        with pytest.raises(RedisUnavailable, match=r"no replica has confirmed.*may yet take effect"):
            sender.submit(workflow, idempotency_key="once")
    replica.process.send_signal(signal.SIGCONT)
    run_id = fleet.client.submit(workflow, idempotency_key="once")
    assert [run.run_id for run in Client(replica.url).runs()] == [run_id]


@pytest.mark.parametrize("role", ['call = "roles:unsafe"', 'call = "roles:block", approval = true'])
def test_unsafe_call_and_approval_wait_for_replication(fleet, replica, role):
    workflow = fleet.create_workflow(
        f'routes = ["a -> complete"]\nroles.a = {{ {role} }}', BLOCKING_ROLES_SOURCE
    )
    run_id = fleet.client.submit(workflow)
    replica.process.send_signal(signal.SIGSTOP)
    worker = fleet.start_worker(workflow)
    if "approval" in role:
        wait_until(lambda: fleet.client.get(run_id).status == "waiting")
        with pytest.raises(RedisUnavailable, match="may yet take effect"):
            Client(fleet.server.url, patience=0).approve(run_id)
    wait_until(lambda: "no replica has confirmed" in worker.log.read_text())
    assert not fleet.read_lines("started")
    replica.process.send_signal(signal.SIGCONT)
    assert (unblock_and_wait(fleet, run_id).status, len(fleet.read_lines("started"))) == ("completed", 1)


def test_adding_and_removing_a_user_wait_for_replication(fleet, replica):
    users = Client(fleet.server.url, patience=0).users
    users.add("dana")
    replica.process.send_signal(signal.SIGSTOP)
    # The second removal finds no user on the primary, but the replica still has one.
    for change, name in [(users.add, "erik"), (users.remove, "dana"), (users.remove, "dana")]:
        with pytest.raises(RedisUnavailable, match="no replica has confirmed"):
            change(name)
    replica.process.send_signal(signal.SIGCONT)
    fleet.client.users.remove("erik")
    assert Client(replica.url).users.list() == []


def test_every_command_follows_sentinel_through_planned_failover_and_kill(tmp_path):
    redis = SentinelDeployment(tmp_path)
    fleet, flower_port = Fleet(tmp_path, redis), find_free_port()
    with contextlib.ExitStack() as stack:
        stack.callback(fleet.stop)
        workflow, scheduled_workflow = (
            fleet.create_workflow(QUICK_WORKFLOW_TOML),
            fleet.create_workflow(f'schedule = "1s"\n{QUICK_WORKFLOW_TOML}', name="ticking"),
        )
        fleet.start_command("beat", scheduled_workflow.path)
        server = ApiServer(fleet, workflow.path)
        fleet.start_command("flower", "--port", flower_port)
        worker = fleet.start_worker(workflow, scheduled_workflow)
        wait_until(lambda: fetch_json(f"http://127.0.0.1:{flower_port}/api/queues/length"))
        accepted = []
        for fault in (redis.fail_over, redis.kill_primary):
            with ThreadPoolExecutor(1) as executor:
                fault_future = executor.submit(fault)
                while not fault_future.done():
                    accepted.append(fleet.client.submit(workflow))
                    time.sleep(0.02)
                accepted.append(fleet.client.submit(workflow))
                fault_future.result()
            if fault == redis.fail_over:
                redis.wait_until_stable()
        # Two Sentinels suffice, even if the first one in the URL is down.
        redis.sentinels[0].kill()
        assert {fleet.client.wait(run_id, 90).status for run_id in accepted} == {"completed"}
        since = time.time()
        wait_until(lambda: fleet.client.runs("completed", "ticking")[0].created > since)
        assert server.get(f"/api/runs/{accepted[-1]}").json()["status"] == "completed"
        tasks = f"http://127.0.0.1:{flower_port}/api/tasks?state=SUCCESS"
        wait_until(lambda: any(task["succeeded"] > since for task in fetch_json(tasks).values()))
        wait_until(lambda: fetch_json(f"http://127.0.0.1:{flower_port}/api/workers?refresh=1"))
        worker.kill()
        worker.wait()
        fleet.client.submit(workflow)
        lengths = fetch_json(f"http://127.0.0.1:{flower_port}/api/queues/length")["active_queues"]
        assert {"name": "flow.a", "messages": 1} in lengths
        findings = {
            finding["name"]: finding
            for finding in json.loads(fleet.run_command("doctor", "--json").stdout)["findings"]
        }
        assert findings["redis"]["state"] == "ok" and "2 of 3" in findings["sentinels"]["detail"]
        for replacement, cause in ((("/main/", "/other/"), "No such master"), (("p%40", "x"), "password")):
            failed_result = fleet.run_command("status", SYNAPSE_REDIS_URL=redis.url.replace(*replacement))
            assert (
                failed_result.returncode == 2
                and cause in failed_result.stderr
                and "ss-word" not in failed_result.stderr
            )
        with pytest.raises(RedisUnavailable, match="it is a Sentinel"):
            Client(f"redis://127.0.0.1:{redis.ports[1]}")
        assert not any("ss-word" in process.log.read_text() for process in fleet.processes)


@pytest.mark.parametrize(
    ("url", "server", "sentinels"),
    [
        ("sentinel://a:1,b:2/main/4", "redis://a:1/4?", (("a", 1), ("b", 2))),
        ("sentinel://:p%2Cw@a, b:2/main", "redis://:p%2Cw@a/0?", (("a", 26379), ("b", 2))),
        ("sentinel://me:pw@[::1]:1,[::2]:2/m.1/", "redis://me:pw@[::1]:1/0?", (("::1", 1), ("::2", 2))),
        (
            "sentinel://a/m/0?ssl=true&sentinel_password=pw&ssl_ca_certs=f",
            "rediss://a/0?ssl_ca_certs=f",
            None,
        ),
    ],
)
def test_sentinel_address_is_parsed(url, server, sentinels):
    address = parse_address(url)
    assert (address.server_url, address.sentinel_addresses) == (server, sentinels or (("a", 26379),))
    assert "pw" not in address.display_url and "%2C" not in address.display_url


@pytest.mark.parametrize(
    "address_suffix", ["a:1", "a:1,/main/0", "a:port/main/0", "a:1/main/first", "/main/0"]
)
def test_invalid_sentinel_address_error_shows_format_and_hides_password(address_suffix):
    with pytest.raises(UsageError, match="HOST:PORT,HOST:PORT/PRIMARY/DB") as caught:
        Client(f"sentinel://:secret@{address_suffix}")
    assert "secret" not in str(caught.value)
