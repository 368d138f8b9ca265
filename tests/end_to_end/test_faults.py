"""Tests recovery from killed and suspended workers, and from a restarted or full Redis."""

import re
import signal
import time

import pytest

from synapse_workers import FleetFull
from tests.support.blocking_workflow import (
    BLOCKING_ROLES_SOURCE,
    BLOCKING_WORKFLOW_TOML,
    start_blocked_run,
    unblock_and_wait,
)
from tests.support.fleet import parse_json_lines, wait_until


def test_killed_workers_step_is_taken_over_without_beat(fleet):
    workflow, first_worker, run_id = start_blocked_run(fleet)
    second_worker = fleet.start_worker(workflow)
    first_worker.kill()
    first_worker.wait()
    run = unblock_and_wait(fleet, run_id)
    assert (run.output, run.steps[0].attempts) == ({"pid": second_worker.pid}, 2)


def test_step_that_lasts_ten_leases_runs_once(fleet):
    _, _, run_id = start_blocked_run(fleet, SYNAPSE_LEASE_SECONDS="1")
    time.sleep(10)
    assert unblock_and_wait(fleet, run_id).steps[0].attempts == 1
    assert len(fleet.read_lines("started")) == 1


def test_resumed_worker_with_lost_lease_cannot_commit(fleet):
    workflow, frozen_worker, run_id = start_blocked_run(fleet)
    frozen_worker.send_signal(signal.SIGSTOP)
    second_worker = fleet.start_worker(workflow)
    assert unblock_and_wait(fleet, run_id).output == {"pid": second_worker.pid}
    frozen_worker.send_signal(signal.SIGCONT)
    wait_until(lambda: "lease lost" in frozen_worker.log.read_text())
    assert fleet.client.get(run_id).steps[0].output == {"pid": second_worker.pid}
    assert len(fleet.read_lines("after")) == 1


def test_sigterm_requeues_step_before_lease_expires(fleet):
    workflow, first_worker, run_id = start_blocked_run(fleet, SYNAPSE_LEASE_SECONDS="600")
    first_worker.terminate()
    assert first_worker.wait(30) == 0
    second_worker = fleet.start_worker(workflow)
    assert unblock_and_wait(fleet, run_id).output == {"pid": second_worker.pid}


def test_sigterm_lets_a_short_step_finish(fleet):
    _, worker, run_id = start_blocked_run(fleet)
    worker.terminate()
    fleet.write_file("go", "")
    assert worker.wait(30) == 0
    assert fleet.client.get(run_id).steps[0].status == "completed"


def test_sigterm_stops_worker_while_redis_is_unavailable(fleet):
    _, worker, _ = start_blocked_run(fleet)
    fleet.server.kill()
    wait_until(lambda: "Connection to broker lost" in worker.log.read_text())
    worker.terminate()
    assert worker.wait(40) == 0


@pytest.mark.parametrize(
    ("verb", "status", "start_count"), [("approve", "completed", 2), ("deny", "failed", 1)]
)
def test_interrupted_non_repeatable_tool_waits_for_approval(fleet, verb, status, start_count):
    workflow, first_worker, run_id = start_blocked_run(
        fleet, BLOCKING_WORKFLOW_TOML.replace("roles:block", "roles:unsafe")
    )
    first_worker.kill()
    fleet.start_worker(workflow)
    wait_until(lambda: fleet.client.get(run_id).status == "waiting")
    assert len(fleet.read_lines("started")) == 1
    getattr(fleet.client, verb)(run_id)
    assert (unblock_and_wait(fleet, run_id).status, len(fleet.read_lines("started"))) == (status, start_count)


def test_poison_step_is_dead_lettered_without_failing_other_runs(embedded):
    embedded.create_workflow(
        'routes = ["a -> complete"]\nroles.a.call = "roles:poison"', BLOCKING_ROLES_SOURCE
    )
    records = "".join(f'{{"poison": {flag}}}\n' for flag in ("false", "true", "false", "false"))
    result = embedded.run_command(
        "run", "flow.toml", "--inputs", "-", "--json", input=records, SYNAPSE_LEASE_SECONDS="1"
    )
    runs = parse_json_lines(result.stdout)
    assert [run["status"] for run in runs] == ["completed", "failed", "completed", "completed"]
    assert "died or froze 5 times" in runs[1]["error"]
    assert result.returncode == 1


def test_worker_and_a_waiting_command_survive_a_redis_restart(fleet):
    workflow = fleet.create_workflow(BLOCKING_WORKFLOW_TOML, BLOCKING_ROLES_SOURCE)
    worker = fleet.start_worker(workflow)
    command = fleet.start_command("run", workflow.path, "--json")
    wait_until(lambda: fleet.read_lines("started"))
    fleet.server.kill()
    time.sleep(4)  # Longer than the lease.
    fleet.server.start()
    fleet.write_file("go", "")
    assert command.wait(60) == 0
    (run,) = parse_json_lines(command.out.read_text())
    assert (run["output"], run["steps"][0]["attempts"]) == ({"pid": worker.pid}, 1)


def test_full_redis_rejects_new_runs_while_accepted_runs_finish(fleet):
    workflow, redis = (
        fleet.create_workflow(BLOCKING_WORKFLOW_TOML, BLOCKING_ROLES_SOURCE),
        fleet.server.client,
    )
    redis.config_set("maxmemory", redis.info()["used_memory"] + 3_000_000)
    accepted = []
    with pytest.raises(FleetFull, match="memory limit"):
        for _ in range(1000):
            accepted.append(fleet.client.submit(workflow, {"padding": "x" * 20_000}))
    redis.config_set("maxmemory", 1)
    worker = fleet.start_worker(workflow)
    assert accepted and {unblock_and_wait(fleet, run_id).status for run_id in accepted} == {"completed"}
    assert fleet.run_command("run", workflow.path).returncode == 1
    assert worker.poll() is None


def test_run_in_flight_finishes_on_its_original_version(fleet):
    old_workflow = fleet.create_workflow(BLOCKING_WORKFLOW_TOML, BLOCKING_ROLES_SOURCE)
    run_id = fleet.client.submit(old_workflow)
    new_workflow = fleet.create_workflow(
        BLOCKING_WORKFLOW_TOML.replace("after -> complete", "later -> complete")
        .replace("> after", "> later")
        .replace("roles.after", "roles.later")
    )
    fleet.start_worker(new_workflow)
    assert [step.role for step in unblock_and_wait(fleet, run_id).steps] == ["block", "after"]
    assert [step.role for step in fleet.run_workflow(new_workflow).steps] == ["block", "later"]


def test_worker_calls_only_functions_named_in_its_own_file(fleet):
    text = 'routes = ["a -> complete"]\nroles.a.call = "roles:{}"'
    run_id = fleet.client.submit(fleet.create_workflow(text.format("after"), BLOCKING_ROLES_SOURCE))
    fleet.start_worker(fleet.create_workflow(text.format("work")))
    assert "needs roles:after" in fleet.client.wait(run_id, 90).error
    assert fleet.read_lines("after") == []


def test_backlog_is_consumed_evenly_across_window_sources(fleet):
    """A source that ran ahead would open windows that time out before the other sources arrive."""
    routes = ["a -> join", "b -> join", "c -> later", "later -> join", "join -> last", "last -> complete"]
    roles = "".join(f"roles.{name}.rules = [{{}}]\n" for name in ("a", "b", "c", "later", "last"))
    workflow = fleet.create_workflow(f"routes = {routes}\n{roles}roles.join.aggregate = {{}}")
    run_ids = [fleet.client.submit(workflow) for _ in range(250)]
    worker = fleet.start_worker(workflow)
    assert fleet.client.wait(run_ids[-1], 90).status == "completed"
    completed_counts, max_lead = dict.fromkeys("abc", 0), 0
    for role in re.findall(r'"role": "([abc])"', worker.log.read_text()):
        completed_counts[role] += 1
        max_lead = max(max_lead, max(completed_counts.values()) - min(completed_counts.values()))
    assert min(completed_counts.values()) > 200 and max_lead < 100, max_lead
