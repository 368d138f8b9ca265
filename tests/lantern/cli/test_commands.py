"""Tests the `lantern` command and its subcommands in embedded mode."""

import json
import re
import signal
import sys

import click
import pytest

from lantern.cli.commands import lantern
from lantern.data_directory import ensure_data_directory
from lantern.monitor.terminal import Terminal
from lantern.notifications import history
from lantern.speaker import compose_message, deliver_message
from neuron_core import UsageError
from tests.support.fleet import find_processes_with_env, wait_until
from tests.support.lantern_commands import (
    COLLECTOR_ROLES,
    find_step,
    make_threshold_flags,
    read_messages,
    read_ticks,
)
from tests.support.lantern_snapshots import GateDriver
from tests.support.scripted_model import ScriptedModel


def test_once_prints_readings_with_thresholds_and_leaves_no_process(embedded):
    result = embedded.run_command("--once", "--mute", *make_threshold_flags(memory=0), program="lantern")
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(r"memory +[\d.]+% +limit 0% +high", result.stdout)
    assert re.search(r"load +[\d.]+ +limit 10000 +ok", result.stdout)
    assert all(f"  {name} " in result.stdout for name in ("cpu", "disk", "uptime", "health"))
    assert result.stdout.count("My memory is at") == 1
    assert "per core" in result.stdout and "1 passing" in result.stdout
    wait_until(lambda: not find_processes_with_env("SYNAPSE_HOME", embedded.env["SYNAPSE_HOME"]))


@pytest.mark.parametrize(
    ("is_terminal", "printed"),
    [
        (True, "My memory goes mostly to\npython3 (50 MiB).\n"),
        (False, "My memory goes mostly to python3 (50 MiB).\n"),
    ],
)
def test_long_message_wraps_only_on_terminal(capsys, monkeypatch, is_terminal, printed):
    monkeypatch.setenv("COLUMNS", "30")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    text = "My memory goes mostly to python3 (50 MiB)."
    Terminal(as_json=False).print_message({"verdict": "alert", "text": text, "details": []})
    assert click.unstyle(capsys.readouterr().out) == printed


def test_snooze_works_without_running_monitor(embedded):
    result = embedded.run_command("snooze", "2d", program="lantern")
    assert (result.returncode, result.stdout[:13]) == (0, "Snoozed until")
    assert re.search(r"until \w+ \d\d \w+ \d\d:\d\d", result.stdout)


def test_history_deduplicates_and_keeps_newest_messages(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SYNAPSE_HOME", str(tmp_path))
    monkeypatch.setattr(history, "MAX_ENTRIES", 3)
    for number in (1, 2, 3, 4, 4):
        message = {"machine": "a", "verdict": "alert", "text": f"Text {number}.", "details": ["Cause"]}
        history.record_message(str(number), message | {"decided_at": number}, snoozed=number == 3)
    assert len(history.read_recent_entries(10)) == 3
    lantern.main(["history", "-n", "2"], standalone_mode=False)
    printed = capsys.readouterr().out
    assert re.fullmatch(r".*:03  \(snoozed\) Text 3.\n +Cause\n.*:04  Text 4.\n +Cause\n", printed)


def test_corrupt_history_is_reported_and_does_not_block_delivery(tmp_path, monkeypatch):
    monkeypatch.setenv("SYNAPSE_HOME", str(tmp_path))
    (ensure_data_directory("history") / "messages.sqlite").write_text("not a database, whatever it is")
    message = compose_message(GateDriver(hold=0).run_tick(memory=90).model_dump())
    assert deliver_message("key", message, mute=True) == {"audio": "muted", "problems": []}
    with pytest.raises(UsageError, match=r"messages\.sqlite.*Delete it"):
        history.read_recent_entries(1)


def test_watch_alerts_once_shares_redis_and_keeps_state_after_kill(embedded):
    options = ["--json", "--mute", "--every=0.6s", "--hold=1s"]
    first_process = embedded.start_command(*options, *make_threshold_flags(memory=0), program="lantern")
    wait_until(lambda: read_messages(first_process))
    assert find_step(read_ticks(first_process)[0], "policy_gate")["outcome"] == "quiet"

    with ScriptedModel(path="/hook/s3cret") as webhook_server:
        webhook = f"--webhook={webhook_server.root}/hook/s3cret"
        result = embedded.run_command(
            "--once", "--json", "--mute", webhook, *make_threshold_flags(load=0), program="lantern"
        )
    run = json.loads(result.stdout)
    roles = [step["role"] for step in run["steps"]]
    assert set(roles[:6]) == COLLECTOR_ROLES
    assert roles[6:] == ["signal_aggregator", "signal_policy_gate", "signal_notifier", "signal_speaker"]
    assert (run["output"]["source"], run["output"]["audio"]) == ("template", "muted")
    assert [message["text"] for message in webhook_server.requests] == [run["output"]["text"]]
    assert run["output"]["text"].startswith("My load is at")
    assert "s3cret" not in result.stdout + result.stderr
    assert len(read_messages(first_process)) == 1

    first_process.kill()
    first_process.wait()
    wait_until(lambda: not find_processes_with_env("SYNAPSE_HOME", embedded.env["SYNAPSE_HOME"]))
    second_process = embedded.start_command(*options, *make_threshold_flags(), program="lantern")
    assert wait_until(lambda: read_messages(second_process))[0].startswith("My memory is back down to")
    second_process.send_signal(signal.SIGINT)
    assert second_process.wait(30) == 130
    assert "Traceback" not in second_process.log.read_text()
