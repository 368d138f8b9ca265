"""Tests Lantern's workflow, watchdog and agents on a separate Redis with two `synapse worker` processes."""

import json
import time

import pytest

from lantern import WORKFLOW
from lantern.monitor.watchdog import Watchdog
from synapse_workers import Workflow, load_workflow
from tests.support.fleet import Fleet, RedisServer, parse_json_lines, wait_until
from tests.support.lantern_commands import (
    COLLECTOR_ROLES,
    UNREACHABLE_THRESHOLDS,
    find_step,
    make_threshold_flags,
    read_messages,
    read_ticks,
)
from tests.support.scripted_model import ScriptedModel, make_error_reply, make_text_reply

MEMORY_ALERT_INPUT = {"mute": True, "thresholds": UNREACHABLE_THRESHOLDS | {"memory": 0}}


@pytest.fixture(scope="module")
def server():
    with ScriptedModel() as server:
        yield server


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, server):
    directory = tmp_path_factory.mktemp("lantern")
    fleet = Fleet(directory, RedisServer(directory))
    workers = [fleet.start_command("worker", "lantern", **server.env) for _ in range(2)]
    wait_until(lambda: all(" ready." in worker.log.read_text() for worker in workers))
    yield fleet
    fleet.stop()


@pytest.fixture
def model(server):
    server.script = [make_error_reply(400)]
    server.requests.clear()
    yield server
    server.release()


def override_roles(role_names, **changes):
    """Return Lantern's workflow with `changes`, such as shorter timeouts, applied to `role_names`."""
    stored = json.loads(load_workflow(WORKFLOW).stored_json)
    for name in role_names:
        stored["roles"][name] |= changes
    return Workflow.model_validate(stored)


def test_workflow_passes_the_checker(fleet):
    report = json.loads(fleet.run_command("check", "lantern", "--json").stdout)
    assert (report["ok"], report["findings"]) == (True, [])


def test_beat_ticks_with_no_input_and_no_joined_host(fleet):
    beat = fleet.start_command("beat", "lantern")
    [run] = wait_until(lambda: [run for run in fleet.client.runs("completed") if run.input == {}])
    beat.terminate()
    beat.wait()
    assert {step.role for step in run.steps if step.status == "completed"} > COLLECTOR_ROLES
    assert len(run.output["readings"]) == 6


def test_healthy_tick_ends_at_gate_without_model_call(fleet, model):
    run = fleet.run_workflow(WORKFLOW, {"once": True, "thresholds": UNREACHABLE_THRESHOLDS})
    assert (run.status, run.steps[-1].role, run.steps[-1].outcome) == (
        "completed",
        "signal_policy_gate",
        "healthy",
    )
    assert model.requests == []


@pytest.mark.parametrize(
    ("script", "call_count", "source"),
    [
        (["My memory is over my limit of 0%."], 1, "model"),
        (["My memory is at 123456%.", "My memory is over my limit of 0%."], 2, "model"),
        (["My memory is at 123456%."], 2, "template"),
        (["I feel odd.", "Memory. So. Full."], 2, "template"),
        ([make_error_reply(401)], 1, "template"),
    ],
)
def test_rejected_sentence_is_retried_once_then_replaced_by_template(
    fleet, model, script, call_count, source
):
    model.script = script
    output = fleet.run_workflow(WORKFLOW, MEMORY_ALERT_INPUT | {"once": True}).output
    assert (len(model.requests), output["source"]) == (call_count, source)
    assert (output["text"] == script[-1]) == (source == "model")
    assert "biggest user" in output["text"] or output["details"][0].startswith("Most memory")


def test_model_timeout_falls_back_to_template(fleet, model):
    model.hold()
    run = fleet.run_workflow(
        override_roles(["signal_notifier"], timeout=0.5), MEMORY_ALERT_INPUT | {"once": True}
    )
    assert (run.status, run.output["source"]) == ("completed", "template")


def test_slow_model_delays_no_tick_and_superseded_message_is_dropped(fleet, model):
    model.script = lambda request: (
        make_error_reply(400)
        if "Recovered" in request["messages"][-1]["content"]
        else make_text_reply("My memory is full.")
    )
    model.hold()
    # An approval delays the first run's speaker, as a slow model would, until the recovery is delivered.
    slow_run_id = fleet.client.submit(
        override_roles(["signal_speaker"], approval=True), MEMORY_ALERT_INPUT | {"hold": 0}
    )
    model.wait_for_requests(1)
    assert [
        fleet.run_workflow(WORKFLOW, MEMORY_ALERT_INPUT | {"hold": 0}).steps[-1].outcome for _ in range(2)
    ] == ["quiet"] * 2
    assert len(model.requests) == 1
    model.release()
    assert (
        "back down"
        in fleet.run_workflow(
            WORKFLOW, {"mute": True, "hold": 0, "thresholds": UNREACHABLE_THRESHOLDS}
        ).output["text"]
    )
    wait_until(lambda: fleet.client.get(slow_run_id).status == "waiting")
    fleet.client.approve(slow_run_id)
    assert fleet.client.wait(slow_run_id, timeout=60).output["overtaken"]


def test_silent_host_raises_one_alert_and_builds_no_backlog(fleet, model):
    workflow = override_roles(COLLECTOR_ROLES, expires=0.3)
    run_ids = [fleet.client.submit(workflow, {"host": "gone", "hold": 0, "mute": True}) for _ in range(5)]
    outputs = [fleet.client.wait(run_id, timeout=60).output for run_id in run_ids]
    assert [output["text"] for output in outputs if "text" in output] == [
        "gone: I am silent and not answering."
    ]
    # The sweeper deletes the expired steps' messages in its next pass.
    wait_until(lambda: not list(fleet.server.client.scan_iter("*gone*", _type="list")))


@pytest.mark.parametrize(
    ("tick", "cause"),
    [
        (None, "my worker is not running"),
        (None, "my ticks are paused"),
        ({"thresholds": {"ram": 1}}, "my ticks fail"),
    ],
)
def test_watchdog_diagnoses_missing_readings_while_redis_responds(fleet, monkeypatch, tick, cause):
    monkeypatch.setattr("lantern.monitor.watchdog._MAX_TICK_SECONDS", 0)
    if tick:
        assert (
            fleet.run_workflow(override_roles(COLLECTOR_ROLES, expires=0.1), tick | {"host": "desk"}).status
            == "failed"
        )
    if "paused" in cause:
        fleet.client.pause(load_workflow(WORKFLOW))
    outages = []
    with Watchdog(
        fleet.client, load_workflow(WORKFLOW), "desk", 0.1, lambda _, outage: outages.append(outage)
    ):
        first_outage = wait_until(lambda: next(filter(None, outages), None))
    fleet.client.resume("lantern")
    assert first_outage.cause == cause


def test_agent_collects_locally_and_desktop_delivers_its_alert(fleet, model):
    options = ["--json", "--mute", "--every=1s", "--hold=0"]
    desktop = fleet.start_command(*options, *make_threshold_flags(), program="lantern")
    wait_until(lambda: read_ticks(desktop))
    agent = fleet.start_command("agent", "--name=web-3", *make_threshold_flags(memory=0), program="lantern")
    assert wait_until(lambda: read_messages(desktop))[0].startswith("web-3: My memory is at")

    [run] = [run for run in read_ticks(desktop) if find_step(run, "speaker")]
    events = fleet.client.events(run["run_id"])
    hosts = {
        event.role: event.data["worker"].partition("@")[2] for event in events if event.type == "step_started"
    }
    assert {role for role, host in hosts.items() if host == "web-3"} == COLLECTOR_ROLES
    assert hosts["signal_speaker"] == run["input"]["desktop"]

    assert fleet.run_command("snooze", "2h", "--host=web-3", program="lantern").returncode == 0
    snoozed_runs = wait_until(
        lambda: [run for run in read_ticks(desktop) if run["output"].get("snoozed_until")]
    )
    assert {run["output"]["machine"] for run in snoozed_runs} == {"web-3"}
    assert snoozed_runs[0]["output"]["snoozed_until"] > time.time() + 7000

    assert fleet.run_command("snooze", "1h", program="lantern").returncode == 0
    wait_until(lambda: read_ticks(desktop)[-1]["input"].get("everyone_snoozed_until"))
    earlier_messages = read_messages(desktop)
    late_agent = fleet.start_command(
        "agent", "--name=web-4", *make_threshold_flags(load=0), program="lantern"
    )
    [suppressed_run] = wait_until(
        lambda: [tick_run for tick_run in read_ticks(desktop) if tick_run["output"].get("unsaid")]
    )
    assert (suppressed_run["output"]["machine"], read_messages(desktop)) == ("web-4", earlier_messages)
    entries = parse_json_lines(fleet.run_command("history", "--json", program="lantern").stdout)
    assert [entry["text"][:20] for entry in entries if entry["snoozed"]] == ["web-4: My load is at"]
    assert earlier_messages[0] in [entry["text"] for entry in entries]

    for process in (agent, late_agent, desktop):
        process.terminate()
        process.wait(30)
    assert sorted(fleet.client.hosts(WORKFLOW)) == ["web-3", "web-4"]
    assert fleet.run_command("forget", "web-3", "web-4", program="lantern").returncode == 0
    assert fleet.client.hosts(WORKFLOW) == {}
