"""Tests role code that exits, forks or holds the GIL, and the supervisor of worker processes."""

import os
import signal
import time

import psutil

from tests.support.blocking_workflow import BLOCKING_ROLES_SOURCE, unblock_and_wait
from tests.support.fleet import find_processes_with_env, parse_json_lines, wait_until
from tests.support.ledger_driver import LedgerDriver

ROLES_SOURCE = f"""{BLOCKING_ROLES_SOURCE}
import asyncio, ctypes, multiprocessing, subprocess, sys

async def misbehave(payload):
    async def run_task():
        if payload["how"] == "exit":
            sys.exit(3)
        if payload["how"] == "interrupt":
            raise KeyboardInterrupt
        if payload["how"] == "stop":
            asyncio.get_running_loop().stop()
        if payload["how"] == "block":
            time.sleep(600)
    await asyncio.gather(run_task())
    return payload

def fork():
    child = multiprocessing.Process(target=time.sleep, args=(600,))
    child.start()
    child.terminate()
    child.join()
    with multiprocessing.Pool(2) as pool:
        pool.apply_async(time.sleep, (600,))
        return {{"status": child.exitcode, "sum": sum(pool.map(abs, [-1, -2]))}}

def hold_gil(payload):
    record_pid("started")
    # PyDLL holds the GIL for the whole call.
    ctypes.PyDLL(None).sleep(payload["seconds"])
    return payload

def return_large_output(payload):
    return {{**block(payload), "slow to store": list(range(300_000))}}

def crash():
    os.kill(os.getpid(), signal.SIGKILL)

def spawn_child(payload):
    subprocess.Popen(["sleep", "600"])
    return block(payload)
"""


def create_single_role_workflow(fleet, name, extra_toml=""):
    return fleet.create_workflow(
        f'routes = ["a -> complete"]\n[roles.a]\ncall = "roles:{name}"\n{extra_toml}', ROLES_SOURCE, name
    )


def list_registered_worker_pids(fleet):
    return {int(worker.name.partition("@")[0].rpartition("-")[2]) for worker in fleet.client.status().workers}


def find_leftover_processes(fleet):
    processes = find_processes_with_env("SYNAPSE_HOME", fleet.env["SYNAPSE_HOME"])
    return [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]


def test_role_that_exits_or_forks_does_not_affect_later_runs(fleet):
    exiting_workflow, forking_workflow = (
        create_single_role_workflow(fleet, "misbehave", "retries = 0"),
        create_single_role_workflow(fleet, "fork"),
    )
    worker = fleet.start_worker(exiting_workflow, forking_workflow)
    assert "sys.exit(3)" in fleet.run_workflow(exiting_workflow, {"how": "exit"}).error
    assert "KeyboardInterrupt" in fleet.run_workflow(exiting_workflow, {"how": "interrupt"}).error
    assert [fleet.run_workflow(exiting_workflow, {"how": how}).status for how in ("stop", "stay")] == [
        "completed"
    ] * 2
    assert fleet.run_workflow(forking_workflow).output == {"status": -signal.SIGTERM, "sum": 3}
    worker.terminate()
    assert worker.wait(30) == 0
    wait_until(lambda: not find_leftover_processes(fleet))


def test_call_that_holds_gil_past_lease_runs_once_and_worker_stays_registered(fleet):
    workflow = create_single_role_workflow(fleet, "hold_gil")
    workers = {fleet.start_worker(workflow, SYNAPSE_LEASE_SECONDS="2.9").pid for _ in range(2)}
    # Wait until each watchdog process has finished its imports.
    watchdogs = [child for pid in workers for child in psutil.Process(pid).children()]
    wait_until(lambda: not any(watchdog.cpu_percent(0.5) for watchdog in watchdogs))
    run_id = fleet.client.submit(workflow, {"seconds": 9})
    wait_until(lambda: fleet.read_lines("started"))
    time.sleep(7)  # Longer than the lifetime of a worker's registration.
    assert list_registered_worker_pids(fleet) == workers
    assert fleet.client.wait(run_id, 60).steps[0].attempts == 1


def test_isolated_step_commits_before_another_step_can_kill_its_worker(fleet):
    slow_workflow, crashing_workflow = (
        create_single_role_workflow(fleet, "return_large_output"),
        create_single_role_workflow(fleet, "crash"),
    )
    driver = LedgerDriver(fleet.server.url)
    run_id = driver.client.submit(slow_workflow)
    for _ in range(4):
        driver.claim_step("return_large_output.a", lease_seconds=0.001)
        driver.sweep_until(lambda: driver.redis.exists("return_large_output.a"))
    worker = fleet.start_worker(slow_workflow, crashing_workflow)
    wait_until(lambda: fleet.read_lines("started"))
    crash_run_id = fleet.client.submit(crashing_workflow)
    wait_until(lambda: fleet.client.get(crash_run_id).steps)
    fleet.write_file("go", "")
    assert worker.wait(60) == -signal.SIGKILL
    assert fleet.client.get(run_id).status == "completed"


def test_permanently_blocked_worker_is_killed_and_logs_reason(fleet):
    exiting_workflow = create_single_role_workflow(fleet, "misbehave", "timeout = 1\nretries = 0")
    worker = fleet.start_worker(exiting_workflow, SYNAPSE_LEASE_SECONDS="1")
    fleet.client.submit(exiting_workflow, {"how": "block"})
    assert worker.wait(60) == -signal.SIGKILL
    assert "blocks inside async def" in parse_json_lines(worker.log.read_text())[-1]["message"]


def test_supervisor_restarts_dead_worker_forwards_signals_and_leaves_no_orphan(fleet):
    workflow = create_single_role_workflow(fleet, "spawn_child")
    supervisor = fleet.start_worker(workflow, "--processes", "2", SYNAPSE_LEASE_SECONDS="2")
    list_child_pids = lambda: {child.pid for child in psutil.Process(supervisor.pid).children()}  # noqa: E731
    initial_pids = wait_until(lambda: len(pids := list_registered_worker_pids(fleet)) == 2 and pids)
    assert initial_pids == list_child_pids()
    run_id = fleet.client.submit(workflow)
    victim = psutil.Process(int(wait_until(lambda: fleet.read_lines("started"))[0]))
    (victim_child,) = victim.children()
    victim.kill()
    wait_until(
        lambda: len(fleet.read_lines("started")) == 2 and victim_child not in find_leftover_processes(fleet)
    )
    wait_until(lambda: len(list_child_pids() & list_registered_worker_pids(fleet)) == 2)
    assert "got signal 9, and is started again" in supervisor.log.read_text()
    assert unblock_and_wait(fleet, run_id).status == "completed"

    before = list_child_pids()
    supervisor.send_signal(signal.SIGHUP)
    wait_until(lambda: len((list_child_pids() - before) & list_registered_worker_pids(fleet)) == 2)
    assert fleet.run_workflow(workflow).status == "completed"
    assert "ended with status" not in supervisor.log.read_text()
    supervisor.terminate()
    assert supervisor.wait(30) == 0
    wait_until(lambda: not find_leftover_processes(fleet))


def test_sighup_keeps_the_processes_if_the_files_do_not_load(fleet):
    text, code = 'routes = ["a -> complete"]\nroles.a.call = "roles:work"\n', "def work(): return {}"
    workflow = fleet.create_workflow(text, code)
    supervisor = fleet.start_worker(workflow, "--processes", "1")
    before = list_registered_worker_pids(fleet)
    for new_text, new_code, reason in [(text + "junk [", code, "flow.toml"), (text, "", 'no "work"')]:
        fleet.write_file("flow.toml", new_text)
        fleet.write_file("roles.py", new_code)
        supervisor.send_signal(signal.SIGHUP)
        wait_until(
            lambda reason=reason: any(
                "go on as they were" in line["message"] and reason in line["message"]
                for line in parse_json_lines(supervisor.log.read_text())
            )
        )
    assert fleet.run_workflow(workflow).status == "completed" and list_registered_worker_pids(fleet) == before

    fleet.write_file("roles.py", "import time\nopen('importing', 'w').close()\ntime.sleep(600)")
    supervisor.send_signal(signal.SIGHUP)
    wait_until((fleet.directory / "importing").exists)
    supervisor.terminate()
    assert supervisor.wait(30) == 0
    wait_until(lambda: not find_leftover_processes(fleet))


def test_workers_of_killed_supervisor_requeue_steps_and_exit(fleet):
    workflow = create_single_role_workflow(fleet, "spawn_child")
    supervisor = fleet.start_worker(workflow, "--processes", "1", SYNAPSE_LEASE_SECONDS="600")
    run_id = fleet.client.submit(workflow)
    wait_until(lambda: fleet.read_lines("started"))
    os.kill(supervisor.pid, signal.SIGKILL)
    supervisor.wait()
    wait_until(lambda: not find_leftover_processes(fleet))
    assert fleet.client.get(run_id).steps[0].status == "queued"


def test_supervisor_reports_worker_startup_failure_once(fleet):
    failed_result = fleet.run_command(
        "worker", create_single_role_workflow(fleet, "absent").path, "--processes", "2"
    )
    assert failed_result.returncode == 2 and failed_result.stderr.count('no "absent"') == 1, (
        failed_result.stderr
    )
    wait_until(lambda: not find_leftover_processes(fleet))
