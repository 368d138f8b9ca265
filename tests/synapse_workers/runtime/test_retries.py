"""Tests of failing steps: automatic retries, tracebacks and manual retries, on one real worker."""

import pytest

from tests.support.fleet import parse_json_lines
from tests.support.workflow_worker import run_named_workflow, serve_workflows

ROLES_MODULE = """
import pathlib
from neuron_core import idempotency_key, tool

def append_line(name, text="x"):
    with open(name, "a") as file:
        print(text, file=file)
    return len(pathlib.Path(name).read_text().split())

def fail_at_first(payload):
    if append_line(payload["file"], idempotency_key()) <= payload["failures"]:
        raise RuntimeError("not yet")
    return {"ok": True}

def log_call(payload):
    append_line(payload["file"] + ".first")
    return payload

@tool(repeatable=False)
def charge(payload):
    append_line("charged")
    raise RuntimeError("the bank said no")
"""
WORKFLOWS = {
    "retrying": """routes = ["first -> flaky", "flaky -> complete"]
        roles.first.call = "roles:log_call"
        roles.flaky = { call = "roles:fail_at_first", retries = 2, backoff = "20ms" }""",
    "unrepeatable": """routes = ["charge -> complete"]
        roles.charge.call = "roles:charge" """,
    "parallel": """routes = ["flaky -> join", "first -> join", "join -> complete"]
        roles.first.call = "roles:log_call"
        roles.flaky = { call = "roles:fail_at_first", retries = 0 }
        roles.join.aggregate = {}""",
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with serve_workflows(tmp_path_factory.mktemp("retries"), WORKFLOWS, ROLES_MODULE) as fleet:
        yield fleet


def test_failing_step_is_retried_with_backoff_and_same_idempotency_key(fleet):
    finished = run_named_workflow(fleet, "retrying", file="a", failures=2)
    assert (finished.status, finished.steps[1].attempts) == ("completed", 3)
    assert len(set(fleet.read_lines("a"))) == 1
    delays = [
        event.data["retry_in"]
        for event in fleet.client.events(finished.run_id)
        if event.type == "attempt_failed"
    ]
    assert delays == [0.02, 0.04]


def test_exception_reports_its_line_and_stores_traceback(fleet):
    failed = run_named_workflow(fleet, "retrying", file="traced", failures=4)
    source = 'raise RuntimeError("not yet")'
    line = [text.strip() for text in fleet.read_lines("roles.py")].index(source) + 1
    assert failed.error.endswith(f"See roles.py:{line}.")
    results = [event.data for event in fleet.client.events(failed.run_id) if event.type == "tool_result"]
    assert [source in result["metadata"]["traceback"] for result in results] == [True] * 3
    assert fleet.run_command("runs", "show", failed.run_id).stdout.count(source) == 1
    log_records = [
        line
        for line in parse_json_lines(fleet.worker_process.log.read_text())
        if line.get("run_id") == failed.run_id
    ]
    assert any(source in line.get("traceback", "") for line in log_records)


def test_dead_letter_resumes_from_its_step_when_retried(fleet):
    failed = run_named_workflow(fleet, "retrying", file="b", failures=4)
    assert failed.status == "failed" and "RuntimeError: not yet" in failed.error
    assert fleet.run_command("runs", "retry", failed.run_id).returncode == 0
    finished = fleet.client.wait(failed.run_id, 60)
    assert (finished.status, finished.error, finished.steps[1].attempts) == ("completed", None, 5)
    assert fleet.read_lines("b.first") == ["x"]


def test_retry_reopens_window_halted_by_failure(fleet):
    failed = run_named_workflow(fleet, "parallel", file="c", failures=1)
    assert failed.status == "failed"
    fleet.client.retry(failed.run_id)
    assert set(fleet.client.wait(failed.run_id, 60).output) == {"first", "flaky"}
    assert fleet.read_lines("c.first") == ["x"]


def test_unrepeatable_tool_is_not_retried_automatically(fleet):
    assert run_named_workflow(fleet, "unrepeatable").status == "failed"
    assert fleet.read_lines("charged") == ["x"]
