"""Runs one workflow under seeded fault injection, and checks exact counts of steps and side effects.

FAULT_RUNS sets the number of runs, and the number of faults grows with it. FAULT_SEED sets their order.
"""

import contextlib
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from synapse_workers import WrongState
from tests.support.fleet import Fleet, RedisServer, wait_until
from tests.support.redis_servers import FaultInjectingProxy, SentinelDeployment

RUN_COUNT, SEED = int(os.environ.get("FAULT_RUNS", 40)), int(os.environ.get("FAULT_SEED", 1))
ACCOUNT_COUNT, MAX_OPEN_RUNS, TIMEOUT_SECONDS = 1 + RUN_COUNT // 200, 100, 150

WORKFLOW_TOML = """
routes = '''
start -> each
start -> sort
sort -> solve [when=hard]
sort -> found [when=easy]
solve -> found
each -> both
found -> audit
audit -> both
start -> bank
bank -> both
both -> lap
lap -> again
again -> lap [when=more]
again -> manager [when=enough]
manager -> pay
pay -> complete
pay -> complete [when=denied]
'''
roles.each = { call = "roles:double", for_each = "list" }
roles.sort.rules = [{ when = "has(source)", outcome = "hard" }, { outcome = "easy" }]
roles.solve.solve = { backend = "z3" }
roles.found.call = "roles:extract_x"
roles.audit.workflow = "audit.toml"
roles.bank.wait = { signals = ["settled"], key = "n" }
roles.both.aggregate = { timeout = "1h" }
roles.lap = { call = "roles:lap", max_visits = 3 }
roles.again.rules = [{ when = "laps < 2", outcome = "more" }, { outcome = "enough" }]
roles.manager = { rules = [{}], approval = true }
roles.pay = { call = "roles:pay", approval = true, state = "each.account" }
guarantees = [{ at = "pay", at_most = 1 }]
"""
CHILD_WORKFLOW_TOML = 'routes = ["note -> complete"]\nroles.note.call = "roles:note"'
ROLES_SOURCE = """
import os, random, time
from neuron_core import idempotency_key
from synapse_workers import role_state

def record_effect(effect):
    key = idempotency_key()
    with open("effects", "a") as file:
        print(effect, key, file=file)
    # The bank honours keys: creating the link is atomic, and only a key's first request succeeds.
    try:
        os.symlink(effect, f"bank/{key}")
    except FileExistsError:
        return
    if random.Random(f"{SEED} {effect}").random() < 0.3:
        raise TimeoutError("The response was lost after the side effect.")

def double(payload):
    record_effect(f"{payload['n']}/{payload['item']}")
    while os.path.exists("hold"):
        open(f"holds-{os.getpid()}", "w").close()
        time.sleep(0.02)
    return {"twice": 2 * payload["item"]}

def extract_x(payload):
    return {"x": payload["values"]["x"] if "values" in payload else payload["n"]}

def note(payload):
    record_effect(f"{payload['x']}/note")
    return payload

def lap(payload):
    laps = payload.get("laps", 0) + 1
    record_effect(f"{payload['each']['n']}/lap{laps}")
    return {**payload, "laps": laps}

def pay(payload):
    record_effect(f"{payload['each']['n']}/pay")
    state = role_state()
    state["payments"] = state.get("payments", 0) + 1
    return {**payload, "payment": state["payments"]}
"""


def is_hard(run_index):
    return run_index % 5 == 0


def is_paid(run_index):
    return run_index % 4 != 3


class FaultScenario:
    """Submits runs and decides their approvals while it injects faults into the fleet."""

    def __init__(self, fleet, proxies):
        self.fleet, self.proxies, self.random = fleet, proxies, random.Random(SEED)
        fleet.write_file("audit.toml", CHILD_WORKFLOW_TOML)
        (fleet.directory / "bank").mkdir()
        self.workflow = fleet.create_workflow(WORKFLOW_TOML, f"SEED = {SEED}{ROLES_SOURCE}")
        self.workers = [fleet.start_worker(self.workflow) for _ in range(2)]
        self.run_ids, self.decision_counts, self.counts = [], Counter(), Counter()
        self.finished, loss_random = threading.Event(), random.Random(SEED)

        def should_drop_reply(request):
            # Approval decisions are rare among the scripts and matter most, so drop their replies more often.
            is_lost = b"EVALSHA" in request and loss_random.random() < (
                0.25 if b"verdict" in request else 0.02
            )
            self.counts["lost replies"] += is_lost
            return is_lost

        for proxy in proxies:
            proxy.should_drop_reply = should_drop_reply

    def submit_run(self):
        run_index = len(self.run_ids)
        payload = {"n": run_index, "account": run_index % ACCOUNT_COUNT, "list": [1, 2]}
        if is_hard(run_index):
            payload |= {
                "language": "smtlib",
                "source": f"(declare-const x Int) (assert (= (* 3 x) {3 * run_index}))",
            }
        self.run_ids.append(self.fleet.client.submit(self.workflow, payload))
        self.fleet.client.signal(self.workflow, "settled", run_index, {"n": run_index})

    def count_open_runs(self):
        counts = self.fleet.client.status().runs
        return counts["running"] + counts["waiting"]

    def decide_approvals(self):
        """Approve or deny each step that waits for a person, and count the accepted decisions."""
        client = self.fleet.client
        while not self.finished.wait(0.1):
            for run in [
                client.get(summary.run_id) for summary in islice(client.browse("waiting"), MAX_OPEN_RUNS)
            ]:
                for step in (step for step in run.steps if step.needs_person):
                    role, should_approve = step.role, step.role == "manager" or is_paid(run.input["n"])
                    # A failover can roll the approval request back for a moment.
                    with contextlib.suppress(WrongState):
                        if step.question and step.question.tool:
                            # `pay` was interrupted before it took its key, and so before its side effect.
                            client.approve(run.run_id, step=step.number, question=step.question.id)
                            continue
                        (client.approve if should_approve else client.deny)(run.run_id, step.number)
                        self.decision_counts[run.run_id, role] += 1

    def inject_faults(self, faults):
        """Inject `faults` in random order. Half of each one's runs are submitted before it, the rest during
        it.
        """
        self.random.shuffle(faults)
        with ThreadPoolExecutor(2) as executor, contextlib.ExitStack() as stack:
            stack.callback(self.finished.set)
            approver_future = executor.submit(self.decide_approvals)
            for fault_index, fault in enumerate(faults):
                self._submit_up_to(RUN_COUNT * (fault_index + 0.5) / len(faults))
                if fault in (self.kill_worker, self.freeze_worker):
                    fault(self._suspend_busy_worker())
                else:
                    fault_future = executor.submit(fault)
                    while (
                        len(self.run_ids) < RUN_COUNT * (fault_index + 1) // len(faults)
                        and not fault_future.done()
                    ):
                        self._submit_up_to(len(self.run_ids) + 1)
                        time.sleep(self.random.uniform(0, 0.1))
                    fault_future.result()
                self.counts[fault.__name__] += 1
            self._submit_up_to(RUN_COUNT)
            wait_until(lambda: approver_future.done() or not self.count_open_runs(), TIMEOUT_SECONDS)
        approver_future.result()

    def kill_worker(self, victim):
        victim.kill()
        self.workers[self.workers.index(victim)] = self.fleet.start_worker(self.workflow)

    def freeze_worker(self, victim):
        time.sleep(4)  # Longer than the lease.
        victim.send_signal(signal.SIGCONT)

    def silence_connections(self):
        assert sum(proxy.blackhole_connections() for proxy in self.proxies)

    def _suspend_busy_worker(self):
        """Send SIGSTOP to a worker that is executing a step, so that the fault interrupts that step."""
        hold_file = self.fleet.write_file("hold", "")
        self.submit_run()
        marker_files = wait_until(lambda: list(self.fleet.directory.glob("holds-*")), TIMEOUT_SECONDS)
        victim = self.random.choice(
            [
                worker
                for worker in self.workers
                if f"holds-{worker.pid}" in {marker.name for marker in marker_files}
            ]
        )
        victim.send_signal(signal.SIGSTOP)
        hold_file.unlink()
        time.sleep(0.1)
        for marker_file in self.fleet.directory.glob("holds-*"):
            marker_file.unlink()
        return victim

    def _submit_up_to(self, total):
        while len(self.run_ids) < total:
            if len(self.run_ids) % 20 == 0:
                wait_until(lambda: self.count_open_runs() < MAX_OPEN_RUNS or time.sleep(0.2), TIMEOUT_SECONDS)
            self.submit_run()

    def assert_exact_counts(self):
        client = self.fleet.client
        assert sorted(run.run_id for run in client.browse(workflows=["flow"])) == sorted(self.run_ids)
        status = client.status()
        assert (status.runs["completed"], sum(status.runs.values()), status.signals) == (
            2 * RUN_COUNT,
            2 * RUN_COUNT,
            [],
        )
        payments = {account: [] for account in range(ACCOUNT_COUNT)}
        for run_index, run in enumerate(map(client.get, self.run_ids)):
            assert run.status == "completed", run
            roles = Counter(["each", "sort", "found", "audit", "bank", "both", "manager", "pay"])
            roles += Counter(lap=2, again=2, solve=is_hard(run_index))
            assert Counter(step.role for step in run.steps) == roles, run
            output = run.output
            assert output["each"]["results"] == [{"twice": 2}, {"twice": 4}]
            assert (output["audit"], output["laps"], "payment" in output) == (
                {"x": run_index},
                2,
                is_paid(run_index),
            )
            assert output["bank"]["settled"] == {"n": run_index}
            payments[run_index % ACCOUNT_COUNT] += [output["payment"]] if is_paid(run_index) else []
            events = list(client.events(run.run_id))
            decisions = [event for event in events if event.type == "decided"]
            assert [event.role for event in decisions if event.data["subject"] == "role"] == [
                "manager",
                "pay",
            ]
            self.counts["failures after an effect"] += sum(event.type == "attempt_failed" for event in events)
            self.counts["steps taken over"] += sum(event.type == "lease_lost" for event in events)
        assert all(
            sorted(sequence_numbers) == list(range(1, len(sequence_numbers) + 1))
            for sequence_numbers in payments.values()
        )
        # No approval was requested again after its decision was accepted.
        assert self.decision_counts == {
            (run_id, role): 1 for run_id in self.run_ids for role in ("manager", "pay")
        }

        # An effect may repeat, but only under its original idempotency key, which no other effect has.
        effects = [line.split() for line in self.fleet.read_lines("effects")]
        expected = [
            f"{run_index}/{effect}"
            for run_index in range(RUN_COUNT)
            for effect in (1, 2, "note", "lap1", "lap2")
        ]
        expected += [f"{run_index}/pay" for run_index in range(RUN_COUNT) if is_paid(run_index)]
        assert sorted(effect for effect, _ in set(map(tuple, effects))) == sorted(expected)
        assert len({key for _, key in effects}) == len(expected)
        bank_records = [str(link.readlink()) for link in (self.fleet.directory / "bank").iterdir()]
        assert sorted(bank_records) == sorted(expected)
        assert self.counts["failures after an effect"]
        self.counts["effects repeated under their key"] = len(effects) - len(expected)
        print(f"{RUN_COUNT} runs, seed {SEED}: {dict(self.counts)}")
        assert self.counts["steps taken over"] and self.counts["lost replies"]


@pytest.mark.timeout(180 + RUN_COUNT)
def test_counts_are_exact_through_kills_lost_replies_silence_and_two_failovers(tmp_path):
    redis = SentinelDeployment(tmp_path)
    with contextlib.ExitStack() as stack:
        stack.callback((fleet := Fleet(tmp_path, redis)).stop)
        fleet.env["SYNAPSE_REDIS_URL"] = redis.start_proxies()
        scenario = FaultScenario(fleet, redis.proxies)

        def planned_failover():
            redis.wait_until_stable()
            redis.fail_over()

        def failover_after_kill():
            redis.wait_until_stable()
            redis.kill_primary(lag_seconds=2).start()

        rounds = 1 + RUN_COUNT // 2000
        scenario.inject_faults(
            [
                planned_failover,
                failover_after_kill,
                *[scenario.kill_worker, scenario.kill_worker, scenario.silence_connections] * rounds,
            ]
        )
        scenario.assert_exact_counts()


@pytest.mark.timeout(180 + RUN_COUNT)
def test_counts_are_exact_through_kills_a_freeze_and_restarts_of_standalone_redis(tmp_path):
    redis = RedisServer(tmp_path, "--appendfsync", "always")
    with contextlib.ExitStack() as stack:
        stack.callback((fleet := Fleet(tmp_path, redis)).stop)
        proxy = stack.enter_context(contextlib.closing(FaultInjectingProxy(redis.port)))
        fleet.env["SYNAPSE_REDIS_URL"] = proxy.url
        scenario = FaultScenario(fleet, [proxy])

        def restart_redis():
            redis.kill()
            redis.start()

        scenario.inject_faults(
            [scenario.kill_worker, scenario.freeze_worker, restart_redis] * (1 + RUN_COUNT // 200)
        )
        scenario.assert_exact_counts()
