"""Fault injection for every Lua script: a lost reply must not repeat it, nor a denied write half-apply it."""

import contextlib
import re
from collections import Counter
from pathlib import Path

import pytest

from synapse_workers import RedisUnavailable, Workflow, ledger
from synapse_workers.ledger import maintenance
from synapse_workers.ledger.fleet_status import WorkerStatus
from synapse_workers.ledger.lease import renew_leases
from synapse_workers.ledger.scripts import load_script
from synapse_workers.workflow.definition import Schedule
from tests.support.fleet import RedisServer
from tests.support.ledger_driver import LINEAR_WORKFLOW, PASSTHROUGH_ROLE, GreedyBatch, LedgerDriver
from tests.support.redis_servers import FaultInjectingProxy

LUA_DIRECTORY = Path(ledger.__file__).parent / "lua"
SCRIPT_NAMES = sorted({path.stem for path in LUA_DIRECTORY.glob("*.lua")} - {"prelude"})
APPROVAL_ROLE = {**PASSTHROUGH_ROLE, "approval": True}
FAN_OUT_WORKFLOW = Workflow(
    name="all",
    routes=["each -> first", "first -> second", "second -> complete"],
    roles={
        "each": {**PASSTHROUGH_ROLE, "for_each": "items", "state": "'one'"},
        "first": APPROVAL_ROLE,
        "second": APPROVAL_ROLE,
    },
    guarantees=[{"at": "each", "at_most": 2}],
)
SIGNAL_WORKFLOW = Workflow(
    name="window",
    routes=["open -> then", "then -> child", "child -> complete"],
    roles={
        "open": {"wait": {"signals": ["a", "b"], "starts": True}},
        "then": {"wait": {"signals": ["early"], "key": "key"}},
        "child": {"workflow": "line.toml"},
    },
    child_names={"line.toml": "line"},
    children={"line": LINEAR_WORKFLOW},
)
CHAT_WORKFLOW = Workflow(
    name="chat", routes=["chat -> complete"], roles={"chat": {"prompt": "Help.", "memory": "user"}}
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    yield server
    server.kill()


def run_all_scripts(driver, paginate_arrivals=False):
    """Run a scenario that calls every script, and return its events, counts and tick queue length."""
    client, executor = driver.client, driver.create_executor(FAN_OUT_WORKFLOW)

    def drain_in_batches():
        while messages := [
            (message_id, queue)
            for queue in sorted(driver.redis.hkeys("synapse:queues"))
            if (message_id := driver.pop_message(queue))
        ]:
            for lease in filter(None, (executor.claim_step(*message) for message in messages)):
                executor.execute_step(lease, batch := GreedyBatch(lease.step.queue))
                batch.run_to_completion(executor)

    # A JSON key is never extracted as a blob, so a long one makes one item's output fill a page of arrivals.
    run_ids = [
        client.submit(
            FAN_OUT_WORKFLOW, {"n" * (1_000_001 if paginate_arrivals else 1): 0, "items": ["x" * 5000, "y"]}
        )
    ]

    def deny_waiting_step(run_id):
        client.deny(run_id, next(step.number for step in client.get(run_id).steps if step.needs_person))

    for change_run in (client.approve, deny_waiting_step, client.retry, client.cancel):
        drain_in_batches()
        change_run(run_ids[0])

    client.signal(SIGNAL_WORKFLOW, "early", "unused")
    client.discard_signals(SIGNAL_WORKFLOW, "early", "unused")
    assert client.status().signals == []
    client.signal(SIGNAL_WORKFLOW, "early", "k")
    run_ids += {client.signal(SIGNAL_WORKFLOW, name, "k") for name in "aab"}
    driver.drain_queues(SIGNAL_WORKFLOW)

    run_ids.append(client.submit(LINEAR_WORKFLOW))
    client.pause(LINEAR_WORKFLOW, "b")
    client.resume(LINEAR_WORKFLOW)
    driver.redis.delete("synapse:ids", "synapse:index:workflow:line")
    assert client.count(workflow="line") == 2
    lease = driver.claim_step("line.a")
    lease.add_event("remark", {})
    lease.publish_partial_text(1, "So far")
    lease.flush_events()
    client.forget(CHAT_WORKFLOW, "chat", "ann")
    assert lease.acquire_slot("model:m", 0, 1, 60) == 0
    assert 30 < lease.acquire_slot("model:m", 1, None, 60).seconds <= 60
    lease.release_slot("model:m", 0, 0)
    assert renew_leases(driver.store, [lease], 60) == []
    driver.run_sweep()
    maintenance.report_worker(
        driver.store, WorkerStatus(name="w", workflows=[], pools=[], queues=[]), 60, {'["n"]': 1}
    )
    next_tick_at = driver.store.read_clock() + 60
    maintenance.advance_schedule(
        driver.store, LINEAR_WORKFLOW, Schedule(every=60), None, next_tick_at, message_kind="tick"
    )

    events = [
        [(event.type, event.step) for event in client.events(run_id, follow=False)] for run_id in run_ids
    ]
    return events, client.status().runs, client.get_counters(), driver.redis.llen("line._tick")


def test_scripts_are_idempotent_when_reply_is_lost(server):
    expected = run_all_scripts(LedgerDriver(server.url))
    with contextlib.closing(FaultInjectingProxy(server.port)) as proxy:
        for name in SCRIPT_NAMES:
            sha1, request_counts = load_script(name).sha1.encode(), Counter()

            def is_first_attempt(request, sha1=sha1, request_counts=request_counts):
                request_counts[sha1 in request] += 1
                return sha1 in request and request_counts[True] % 2 == 1

            proxy.should_drop_reply = is_first_attempt
            assert (
                run_all_scripts(LedgerDriver(proxy.url), paginate_arrivals=name == "read_arrivals")
                == expected
            ), name
            assert request_counts[True] >= 2, f"The scenario never calls {name}.lua."


def test_scripts_are_atomic_when_write_is_denied(server, monkeypatch):
    """Each script starts with its write commands denied, and each denial grants one of them."""
    source = "".join(path.read_text() for path in LUA_DIRECTORY.rglob("*.lua"))
    # The commands that move messages are excluded, since the sweeper recovers from their failure.
    commands = set(re.findall(r"plan_write[(,]\s*'([A-Z]+)'", source)) - {"DEL", "RPUSH", "RPOP", "PEXPIREAT"}
    admin, denial_counts = server.client, Counter()

    def set_acl_rules(*rules):
        admin.execute_command("ACL", "SETUSER", "app", *rules)

    def count_changes():
        return admin.info("persistence")["rdb_changes_since_last_save"]

    def wrap_with_denials(run_script):
        def run_with_denials(name, *arguments, **options):
            # The sweeper is exempt, because it makes each change in a separate transaction.
            set_acl_rules(*(f"-{command}" for command in commands if name != "sweep"))
            initial_change_count = count_changes()
            while True:
                try:
                    reply = run_script(name, *arguments, **options)
                except RedisUnavailable as error:
                    assert count_changes() == initial_change_count, error
                    denial_counts[name] += 1
                    set_acl_rules("+" + re.search(r"may not run (\w+)", str(error))[1])
                else:
                    set_acl_rules("+@all")
                    return reply

        return run_with_denials

    set_acl_rules("on", ">secret", "~*", "+@all", "resetchannels")
    driver = LedgerDriver(server.url.replace("//", "//app:secret@"))
    for store in (driver.store, driver.client._store):
        monkeypatch.setattr(store, "run_script", wrap_with_denials(store.run_script))
    assert run_all_scripts(driver) == run_all_scripts(LedgerDriver(server.url))
    assert set(SCRIPT_NAMES) - set(denial_counts) == {"sweep", "read_history", "read_arrivals"}


def test_wrong_type_at_queue_key_loses_no_run(server):
    driver = LedgerDriver(server.url)
    driver.redis.set("line.b", "unrelated value")
    run_id = driver.client.submit(LINEAR_WORKFLOW)
    driver.run_step(LINEAR_WORKFLOW, "line.a")
    driver.redis.delete("line.b")
    driver.sweep_until(lambda: driver.redis.llen("line.b"))
    driver.drain_queues(LINEAR_WORKFLOW)
    assert driver.client.get(run_id).status == "completed"
