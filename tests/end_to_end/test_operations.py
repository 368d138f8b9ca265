"""Tests beat, Flower, Celery's own commands, `status`, `doctor`, and Redis with TLS or ACLs."""

import contextlib
import json
import shlex
import subprocess
import time

import psutil
import pytest
from celery import Celery

from synapse_workers.ledger.health_check import check_ledger_health
from synapse_workers.ledger.store import LedgerStore
from synapse_workers.worker.beat import compute_next_tick
from synapse_workers.workflow.definition import Schedule
from tests.support.fleet import Fleet, RedisServer, find_free_port, parse_json_lines, wait_until
from tests.support.http_requests import fetch_json
from tests.support.programs import find_program_or_skip

WORKFLOW_TOML = """
schedule = "1s"
routes = ["a -> b", "b -> complete"]
roles.a.rules = [{ outcome = "done" }]
roles.b.rules = [{ outcome = "done" }]
"""
CELERY_APP_FLAGS = ("-A", "synapse_workers.app")


def test_concurrent_beats_start_one_run_per_tick(fleet):
    workflow = fleet.create_workflow(WORKFLOW_TOML)
    fleet.start_worker(workflow)
    fleet.start_command("beat", workflow.path)
    fleet.start_command(*CELERY_APP_FLAGS, "beat", program="celery", SYNAPSE_WORKFLOWS="flow.toml")
    runs = wait_until(lambda: len(listed_runs := fleet.client.runs(limit=100)) >= 7 and listed_runs)
    assert all(process.poll() is None for process in fleet.processes)
    assert len(runs) <= runs[0].created - runs[-1].created + 2


def test_unserved_ticks_do_not_accumulate(fleet):
    workflow = fleet.create_workflow(WORKFLOW_TOML)
    beat = fleet.start_command("beat", workflow.path)
    wait_until(lambda: fleet.client.status().ticks)
    time.sleep(3)
    assert fleet.server.client.llen("flow._tick") <= 1
    beat.terminate()
    beat.wait()
    fleet.start_worker(workflow)
    fleet.run_workflow(workflow)
    assert len(fleet.client.runs()) <= 2


@pytest.mark.parametrize(
    ("schedule", "due_at", "now", "expected"),
    [
        ("15s", None, 100, (True, 115)),
        ("15s", 115, 110, (False, 115)),
        ("15s", 115, 116, (True, 130)),
        ("15s", 115, 900, (True, 915)),
        ("0 * * * *", None, 100, (False, 3600)),
        ("0 * * * *", 3600, 3601, (True, 7200)),
        ("0 * * * *", 3600, 9000, (True, 10800)),
    ],
)
def test_schedule_does_not_drift_and_fires_overdue_tick(schedule, due_at, now, expected):
    assert compute_next_tick(Schedule.model_validate(schedule), due_at, now) == expected


def test_cron_schedule_starts_run_when_due(fleet):
    schedule = '{ cron = "@yearly", timezone = "Asia/Tokyo", input = { why = "new year" } }'
    workflow = fleet.create_workflow(WORKFLOW_TOML.replace('"1s"', schedule))
    fleet.start_worker(workflow)
    fleet.start_command("beat", workflow.path)
    (key,) = wait_until(lambda: fleet.server.client.keys("synapse:tick:*"))
    assert fleet.client.runs() == []
    assert (
        time.strftime("%m-%d %H:%M", time.gmtime(int(fleet.server.client.get(key)) / 1000)) == "12-31 15:00"
    )
    fleet.server.client.set(key, int(time.time() * 1000))
    assert wait_until(lambda: fleet.client.runs("completed"))[0].output == {"why": "new year"}


def test_flower_shows_tasks_and_queue_lengths_and_leaks_no_key(fleet):
    workflow, port = fleet.create_workflow(WORKFLOW_TOML), find_free_port()
    api_url = f"http://127.0.0.1:{port}/api"
    worker = fleet.start_worker(workflow)
    fleet.start_command("flower", "--port", port)
    wait_until(
        lambda: "enabled by remote" in worker.log.read_text() and fetch_json(f"{api_url}/workers?refresh=1")
    )
    fleet.run_workflow(workflow)
    succeeded_tasks = wait_until(
        lambda: len(tasks := fetch_json(f"{api_url}/tasks?state=SUCCESS")) == 2 and tasks
    )
    assert {task["name"] for task in succeeded_tasks.values()} == {"flow.a", "flow.b"}
    redis = fleet.server.client
    read_binding_sizes = lambda: {key: redis.scard(key) for key in redis.keys("_kombu.binding.*")}  # noqa: E731
    before = read_binding_sizes()
    for _ in range(3):
        fetch_json(f"{api_url}/workers?refresh=1")
    wait_until(lambda: all(size <= before.get(key, 0) for key, size in read_binding_sizes().items()))
    assert [key for key in redis.keys("*pidbox") if redis.type(key) == "list" and redis.ttl(key) == -1] == []
    worker.kill()
    worker.wait()
    for _ in range(3):
        fleet.client.submit(workflow)
    assert {"name": "flow.a", "messages": 3} in fetch_json(f"{api_url}/queues/length")["active_queues"]


def test_celery_inspect_sees_step_chained_on_same_thread(fleet):
    workflow = fleet.create_workflow(
        'routes = ["a -> b", "b -> complete"]\nroles.a.rules = [{}]\nroles.b.call = "roles:block"',
        "import time\ndef block(payload): open('began', 'w').close(); time.sleep(600)",
    )
    fleet.start_worker(workflow)
    run_id = fleet.client.submit(workflow)
    wait_until((fleet.directory / "began").exists)
    inspect = Celery(broker=fleet.server.url, set_as_current=False).control.inspect(timeout=10, limit=1)
    ((task,),), (stats,) = inspect.active().values(), inspect.stats().values()
    assert (task["name"], task["id"].split(":")[0]) == ("flow.b", run_id)
    assert stats["total"] == {"flow.a": 1, "flow.b": 1}


def test_flower_needs_a_password_off_loopback(fleet):
    failed_result, port = fleet.run_command("flower", "--host", "0.0.0.0"), find_free_port()
    assert failed_result.returncode == 2 and "SYNAPSE_FLOWER_PASSWORD" in failed_result.stderr
    fleet.start_command("flower", "--port", port, SYNAPSE_FLOWER_PASSWORD="a:b,c")
    assert wait_until(lambda: fetch_json(f"http://127.0.0.1:{port}/api/tasks")) == 401
    assert fetch_json(f"http://127.0.0.1:{port}/api/tasks", "a:b,c") == {}


def test_stock_flower_listens_on_loopback_and_uses_the_password(fleet):
    arguments = (*CELERY_APP_FLAGS, "flower", f"--port={(port := find_free_port())}")
    failed_result = fleet.run_command(*arguments, "--address=0.0.0.0", program="celery")
    assert failed_result.returncode == 2 and "SYNAPSE_FLOWER_PASSWORD" in failed_result.stderr
    process = fleet.start_command(*arguments, program="celery", SYNAPSE_FLOWER_PASSWORD="secret")
    assert wait_until(lambda: fetch_json(f"http://127.0.0.1:{port}/api/tasks")) == 401
    assert fetch_json(f"http://127.0.0.1:{port}/api/tasks", "secret") == {}
    sockets = psutil.Process(process.pid).net_connections()
    assert {connection.laddr.ip for connection in sockets if connection.status == "LISTEN"} == {"127.0.0.1"}


@pytest.mark.parametrize("flags", [(), ("--pool", "solo", "-c", "2")])
def test_stock_celery_worker_inspect_and_flower_commands_work(fleet, flags):
    workflow, port = fleet.create_workflow(WORKFLOW_TOML), find_free_port()
    fleet.env["SYNAPSE_WORKFLOWS"] = "flow.toml"
    fleet.start_command(*CELERY_APP_FLAGS, "worker", *flags, program="celery")
    assert fleet.run_workflow(workflow, {"n": 1}).output == {"n": 1}
    if flags:
        assert (
            "flow.a"
            in fleet.run_command(
                *CELERY_APP_FLAGS, "inspect", "-t", "4", "registered", program="celery"
            ).stdout
        )
        control = Celery(broker=fleet.server.url, set_as_current=False).control
        for reply, expected_hint in [
            (control.rate_limit("flow.a", "1/m", reply=True, limit=1, timeout=30), "per_minute"),
            (control.time_limit("flow.a", 1, 2, reply=True, limit=1, timeout=30), "timeout"),
            (control.revoke("a", reply=True, limit=1, timeout=30), "synapse runs cancel"),
        ]:
            (answer,) = reply[0].values()
            assert "no effect" in answer["error"] and expected_hint in answer["error"]
    else:
        fleet.start_command(
            *CELERY_APP_FLAGS,
            "flower",
            "--address=127.0.0.1",
            f"--port={port}",
            program="celery",
            FLOWER_UNAUTHENTICATED_API="1",
        )
        assert wait_until(lambda: fetch_json(f"http://127.0.0.1:{port}/api/workers?refresh=1"))


def test_status_warns_of_a_queue_that_no_worker_serves(fleet):
    workflow = fleet.create_workflow(WORKFLOW_TOML)
    worker = fleet.start_worker(workflow, "--pool", "llm")
    accepted = fleet.run_command("run", workflow.path, "--no-wait", "--json")
    assert parse_json_lines(accepted.stdout)[0]["status"] == "running"
    text = fleet.run_command("status").stdout
    assert f"synapse-{worker.pid}@" in text and "no worker serves the queue flow.a" in text
    (queue,) = parse_json_lines(fleet.run_command("status", "--json").stdout)[0]["queues"]
    assert (queue["depth"], queue["served"]) == (1, False)


def test_rules_worker_logs_json_with_ids_and_loads_no_heavy_library(fleet):
    code = """import sys
def list_heavy_modules():
    return {'found': sorted({'z3', 'sympy', 'openai', 'mcp'} & set(sys.modules))}"""
    workflow = fleet.create_workflow(
        'routes = ["a -> complete"]\nroles.a.call = "roles:list_heavy_modules"', code
    )
    worker = fleet.start_worker(workflow, "--pool", "rules")
    run = fleet.run_workflow(workflow)
    assert run.output == {"found": []}
    wait_until(lambda: run.run_id in worker.log.read_text())
    assert (
        parse_json_lines(worker.log.read_text())[-1].items()
        >= {"run_id": run.run_id, "step": 1, "role": "a"}.items()
    )


def test_tls_and_a_password_work_and_the_password_is_never_shown(tmp_path):
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=localhost"
    command = [find_program_or_skip("openssl"), *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    options = "--port 0 --tls-port {port} --tls-cert-file cert --tls-key-file key --tls-auth-clients no"
    url = f"rediss://:p%40ss-word@127.0.0.1:{{port}}/2?ssl_ca_certs={tmp_path}/cert"
    fleet = Fleet(tmp_path, RedisServer(tmp_path, *options.split(), "--requirepass", "p@ss-word", url=url))
    with contextlib.ExitStack() as stack:
        stack.callback(fleet.stop)
        workflow = fleet.create_workflow(WORKFLOW_TOML)
        worker = fleet.start_worker(workflow)
        assert fleet.run_workflow(workflow).status == "completed"
        wrong_password_result = fleet.run_command(
            "status", SYNAPSE_REDIS_URL=fleet.server.url.replace("p%40", "x")
        )
        untrusted_result = fleet.run_command("status", SYNAPSE_REDIS_URL=fleet.server.url.partition("?")[0])
        assert (wrong_password_result.returncode, untrusted_result.returncode) == (2, 2)
        assert "password" in wrong_password_result.stderr and "certificate" in untrusted_result.stderr
        assert (
            "ss-word" not in wrong_password_result.stderr + untrusted_result.stderr + worker.log.read_text()
        )


def test_worker_keeps_caller_details_in_role_log_records(fleet):
    code = """import logging
def inspect_log_record():
    records, log = [], logging.getLogger("mine")
    log.addFilter(records.append)
    log.warning("here")
    return {"line": records[0].lineno, "known": bool(records[0].thread and records[0].process)}"""
    workflow = fleet.create_workflow(
        'routes = ["a -> complete"]\nroles.a.call = "roles:inspect_log_record"', code
    )
    fleet.start_worker(workflow)
    assert fleet.run_workflow(workflow).output == {"line": 5, "known": True}


def find_broken_doctor_findings(fleet, **env):
    findings = json.loads(fleet.run_command("doctor", "--json", **env).stdout)["findings"]
    return {finding["name"]: finding["detail"] for finding in findings if finding["state"] == "broken"}


@pytest.mark.parametrize(
    ("rules", "missing_permission"),
    [
        ("~* +@all", "channels"),
        ("~synapse:* &* +@all", "keys"),
        ("~other:* &* +@all", "keys"),
        ("~* &* +@all -zadd -brpop", "commands"),
        ("~* &* +@all -@pubsub", "commands"),
        ("~* &* +@all -@scripting", "commands"),
    ],
)
def test_missing_acl_permissions_are_reported_with_working_fix(fleet, rules, missing_permission):
    redis, url = fleet.server.client, fleet.server.url.replace("//", "//app:password1@")
    redis.execute_command("ACL", "SETUSER", "app", "on", ">password1", *rules.split())

    def list_problems():
        findings = check_ledger_health(LedgerStore(url, 0))
        return [finding.detail for finding in findings if finding.state == "broken"]

    (detail,) = list_problems()
    assert missing_permission in detail
    redis.execute_command(*shlex.split(detail.partition("redis-cli")[2]))
    assert list_problems() == []


def test_worker_requires_acl_permissions_and_warns_of_eviction_like_doctor(fleet):
    workflow, redis = fleet.create_workflow(WORKFLOW_TOML), fleet.server.client
    redis.execute_command("ACL", "SETUSER", "app", "on", ">password1", "~*", "+@all", "-@dangerous", "+info")
    redis.config_set("maxmemory-policy", "allkeys-lru")
    fleet.env["SYNAPSE_REDIS_URL"] = fleet.server.url.replace("//", "//app:password1@")
    findings, failed_result = find_broken_doctor_findings(fleet), fleet.run_command("worker", workflow.path)
    assert failed_result.returncode == 2 and findings["rights"] in failed_result.stderr
    redis.execute_command("ACL", "SETUSER", "app", "&*")
    worker = fleet.start_worker(workflow)
    assert "noeviction" in findings["eviction"] and findings["eviction"] in worker.log.read_text()
    assert fleet.run_workflow(workflow).status == "completed"


def test_worker_of_earlier_release_is_reported(fleet):
    old_registration = {
        "name": "synapse-7@old",
        "workflows": ["flow"],
        "pools": ["rules"],
        "queues": ["flow.a"],
    }
    fleet.server.client.zadd("synapse:workers", {json.dumps(old_registration): (time.time() + 600) * 1000})
    worker = fleet.start_worker(fleet.create_workflow(WORKFLOW_TOML))
    findings = {
        finding.name: finding.detail for finding in check_ledger_health(LedgerStore(fleet.server.url, 5))
    }
    assert (
        findings["workers"].endswith("upgrade synapse-7@old")
        and findings["workers"] in worker.log.read_text()
    )


def test_cluster_mode_is_rejected_with_hint(tmp_path):
    options = ("--cluster-enabled", "yes", "--cluster-port", str(find_free_port()))
    fleet = Fleet(tmp_path, RedisServer(tmp_path, *options))
    try:
        failed_result = fleet.run_command("worker", fleet.create_workflow(WORKFLOW_TOML).path)
        assert failed_result.returncode == 2 and "cluster-enabled no" in failed_result.stderr
        assert "cluster-enabled no" in find_broken_doctor_findings(fleet)["redis"]
    finally:
        fleet.stop()
