"""Tests of what a run reports in its errors, events and logs, on one real worker."""

import pytest

from tests.support.fleet import wait_until
from tests.support.workflow_worker import run_named_workflow, serve_workflows

ROLES_MODULE = """
import os, time

def square(payload):
    if payload["n"] == 13 and not os.path.exists("fixed"):
        raise ValueError("cannot square 13")
    time.sleep(0.2 if payload["n"] == 1 else 0)
    return {"square": payload["n"] ** 2}

def raise_with_secret(payload):
    raise RuntimeError("refused " + os.environ["SYNAPSE_API_KEY"])
"""
WORKFLOWS = {
    "squares": """routes = ["each -> complete"]
        roles.each = { call = "roles:square", for_each = { list = "numbers", item = "n" }, retries = 0 }""",
    "secret_error": """routes = ["leak -> complete"]
        roles.leak = { call = "roles:raise_with_secret", retries = 0 }""",
    "prompted": """routes = ["say -> complete"]
        roles.say.prompt = "Say it." """,
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with serve_workflows(
        tmp_path_factory.mktemp("reporting"), WORKFLOWS, ROLES_MODULE, SYNAPSE_API_KEY="sk-very-secret"
    ) as fleet:
        yield fleet


def test_api_key_is_redacted_from_errors_events_and_logs(fleet):
    failed = run_named_workflow(fleet, "secret_error")
    wait_until(lambda: failed.run_id in fleet.worker_process.log.read_text())
    stored = failed.to_json() + "".join(event.to_json() for event in fleet.client.events(failed.run_id))
    assert "refused [hidden]" in failed.error
    assert "very-secret" not in stored + fleet.worker_process.log.read_text()


def test_llm_role_without_model_names_variable_to_set(fleet):
    assert "SYNAPSE_MODEL" in run_named_workflow(fleet, "prompted").error


def test_events_stream_until_run_ends_and_resume_from_id(fleet):
    run_id = fleet.client.submit(fleet.workflows["squares"], {"numbers": [1]})
    events = list(fleet.client.events(run_id))
    assert (events[0].type, events[-1].type) == ("run_started", "run_completed")
    assert list(fleet.client.events(run_id, after=events[1].id)) == events[2:]
