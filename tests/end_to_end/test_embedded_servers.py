"""Tests embedded mode with redis-server, with only valkey-server, and with neither."""

import pytest

from synapse_workers import Client
from synapse_workers.ledger.health_check import check_ledger_health
from synapse_workers.ledger.store import LedgerStore
from tests.support.fleet import BIN_DIRECTORY
from tests.support.programs import find_program_or_skip

WORKFLOW_TOML = 'routes = ["a -> complete"]\n[roles.a]\n'
RULES = "rules = [{}]\n"
INSTALL_COMMAND = "apt-get install redis-server"


@pytest.mark.parametrize("program", ["redis-server", "valkey-server"])
def test_either_server_syncs_every_write_and_keeps_runs(embedded, monkeypatch, program):
    (embedded.directory / program).symlink_to(find_program_or_skip("redis-server"))
    monkeypatch.setenv("PATH", str(embedded.directory))
    monkeypatch.setenv("SYNAPSE_HOME", embedded.env["SYNAPSE_HOME"])
    embedded.write_file("flow.toml", WORKFLOW_TOML + RULES)
    with Client() as client:
        run_id = client.submit(embedded.directory / "flow.toml")
        assert client._store.redis.config_get("appendfsync") == {"appendfsync": "always"}
    with Client() as client:
        assert client.get(run_id).status == "running"


def test_weaker_fsync_is_reported_and_worker_still_starts(fleet):
    fleet.server.client.config_set("appendfsync", "everysec")
    findings = {finding.name: finding for finding in check_ledger_health(LedgerStore(fleet.server.url, 5))}
    assert findings["durability"].state == "broken"
    worker = fleet.start_worker(fleet.create_workflow(WORKFLOW_TOML + RULES))
    assert "appendfsync is everysec" in worker.log.read_text()


@pytest.mark.parametrize(
    ("role_toml", "arguments", "subject"),
    [
        (RULES, ["run", "flow.toml", "--no-wait"], "--no-wait"),
        (RULES, ["worker", "flow.toml"], "a worker"),
        (RULES, ["pause", "flow.toml"], "a pause"),
        (RULES, ["users", "add", "ann"], "a user"),
        (RULES + "approval = true", ["run", "flow.toml", "--inputs", "-"], "the approval of flow.a"),
        ('call = "copy:copy"\nstate = "user"', ["run", "flow.toml"], "the keyed state of flow.a"),
        ('wait.signals = ["paid"]', ["run", "flow.toml"], "the signals of flow.a"),
        ('wait.signals = ["paid"]', ["signal", "flow.toml", "paid", "k"], "a signal"),
    ],
)
def test_without_server_lost_work_is_refused(embedded, role_toml, arguments, subject):
    embedded.write_file("flow.toml", WORKFLOW_TOML + role_toml)
    result = embedded.run_command(*arguments, input="{}\n", PATH=str(BIN_DIRECTORY))
    assert result.returncode == 2
    assert subject in result.stderr and INSTALL_COMMAND in result.stderr.partition("error")[2]


def test_without_server_client_needs_its_own_worker_and_finishes_its_runs(embedded):
    embedded.create_workflow(
        WORKFLOW_TOML + 'call = "roles:write_marker"',
        "import time\ndef write_marker(payload):\n    time.sleep(1)\n    open('marker', 'w').close()\n"
        "    return {}",
    )
    program = "from synapse_workers import Client\nclient = Client()\n{}\nclient.submit('flow.toml')"
    refused, accepted = (
        embedded.run_command("-c", program.format(statement), program="python", PATH=str(BIN_DIRECTORY))
        for statement in ("", "client.start_worker('flow.toml')")
    )
    assert refused.returncode == 1 and "has not started a worker" in refused.stderr
    assert accepted.returncode == 0 and (embedded.directory / "marker").exists()
