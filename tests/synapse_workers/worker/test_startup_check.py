"""The check with which `run`, `worker` and `serve` start."""

import signal

import psutil
import pytest

from neuron_core.errors import UsageError
from synapse_workers.worker import startup_check
from tests.support.fleet import wait_until

VALID_TOML = """
input = { amount = "number" }
routes = ["gate -> complete"]
roles.gate.rules = [{ when = "amount > 100" }, { when = "amount <= 100" }]
"""
RULE_GAP_TOML = VALID_TOML.replace("<=", "<")
WARNING_TOML = VALID_TOML.replace('"gate -> complete"', '"gate -> complete", "gate -> complete [when=x]"')
PARENT_TOML = 'routes = ["child -> complete"]\nroles.child.workflow = "flow.toml"\n'
CELERY_WORKER_ARGUMENTS = ("-A", "synapse_workers.app", "worker", "--loglevel", "info")


@pytest.mark.parametrize(
    "arguments",
    [("run", "--input", '{"amount": 1}'), ("worker",), ("worker", "--processes", 2), ("serve", "--port", 0)],
)
def test_error_stops_the_start(fleet, arguments):
    fleet.create_workflow(RULE_GAP_TOML)
    result = fleet.run_command(*arguments, "flow.toml")
    assert result.returncode == 2
    assert "flow.toml:4: error: " in result.stderr
    assert '[rule_gap]\n    example: {"amount": 100}' in result.stderr
    assert not fleet.client.runs()


def test_error_in_a_child_stops_start_worker(fleet):
    fleet.create_workflow(RULE_GAP_TOML)
    parent = fleet.create_workflow(PARENT_TOML, name="parent")
    with pytest.raises(UsageError, match=r"flow\.toml:4: error: .*rule_gap"):
        fleet.client.start_worker(parent)


def test_celery_worker_is_checked_unless_its_option_is_given(fleet):
    workflow = fleet.create_workflow(RULE_GAP_TOML)
    env = {"SYNAPSE_WORKFLOWS": "flow.toml", "CELERY_WORKER_NO_CHECK": "1"}
    result = fleet.run_command(*CELERY_WORKER_ARGUMENTS, program="celery", **env)
    assert (result.returncode, "[rule_gap]" in result.stderr) == (2, True)
    fleet.start_command(*CELERY_WORKER_ARGUMENTS, "--no-check", program="celery", **env)
    assert fleet.run_workflow(workflow, {"amount": 1}).status == "completed"


def test_no_check_runs_a_workflow_with_errors(embedded):
    embedded.create_workflow(RULE_GAP_TOML)
    assert embedded.run_command("run", "flow.toml", "--no-check", "--input", '{"amount": 1}').returncode == 0


def test_warning_is_printed_once_with_an_unwritable_cache(embedded):
    path = embedded.create_workflow(WARNING_TOML).path
    result = embedded.run_command("run", path, "--input", '{"amount": 1}', SYNAPSE_CACHE_DIR=str(path))
    assert (result.returncode, result.stderr.count("[unknown_outcome]")) == (0, 1)


def test_result_is_cached_until_the_workflow_changes(fleet):
    fleet.create_workflow(WARNING_TOML)
    fleet.env["SYNAPSE_CACHE_DIR"] = str(fleet.directory / "cache")
    arguments = ("run", "flow.toml", "--no-wait", "--input", '{"amount": 1}')
    assert "[unknown_outcome]" in fleet.run_command(*arguments).stderr
    (entry,) = fleet.directory.glob("cache/checks/*")
    entry.write_text(entry.read_text().replace("unknown_outcome", "cached"))
    assert "[cached]" in fleet.run_command(*arguments).stderr
    entry.write_text("{")
    assert "[unknown_outcome]" in fleet.run_command(*arguments).stderr
    fleet.create_workflow(RULE_GAP_TOML)
    assert "[rule_gap]" in fleet.run_command(*arguments).stderr


def test_supervisor_checks_once_and_rejects_a_reload_with_errors(fleet):
    workflow = fleet.create_workflow(WARNING_TOML)
    supervisor = fleet.start_worker(workflow, "--processes", 2, "--pool", "rules", check=True)
    wait_until(lambda: supervisor.log.read_text().count(" ready.") == 2)
    assert supervisor.log.read_text().count("[unknown_outcome]") == 1
    parent = psutil.Process(supervisor.pid)
    for process in (parent, *parent.children()):
        assert not any("libz3" in mapping.path for mapping in process.memory_maps())
    assert fleet.run_workflow(workflow, {"amount": 1}).status == "completed"
    fleet.create_workflow(RULE_GAP_TOML)
    supervisor.send_signal(signal.SIGHUP)
    wait_until(lambda: "[rule_gap]" in supervisor.log.read_text())
    assert fleet.run_workflow(workflow, {"amount": 100}).status == "completed"
    fleet.create_workflow(WARNING_TOML.replace("100", "200"))
    supervisor.send_signal(signal.SIGHUP)
    wait_until(lambda: supervisor.log.read_text().count(" ready.") == 4)
    assert supervisor.log.read_text().count("[unknown_outcome]") == 2


def test_cpu_limit_gives_a_warning_but_routing_errors_still_stop_the_start(embedded, monkeypatch, capsys):
    monkeypatch.setattr(startup_check, "_CPU_LIMIT_SECONDS", 0.001)
    startup_check.check_before_start([embedded.create_workflow(VALID_TOML, name=name) for name in "ab"])
    assert capsys.readouterr().err.count("[not_proved]") == 2
    unrouted = embedded.create_workflow(VALID_TOML.replace("complete", "complete [when=x]"))
    with pytest.raises(UsageError, match="unrouted_outcome"):
        startup_check.check_before_start([unrouted])
