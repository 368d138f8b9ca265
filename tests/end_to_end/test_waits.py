"""Runs the payables and sensors examples on real workers, with approvals, child runs and signals."""

import contextlib
import os
import signal
import sqlite3
from pathlib import Path

from tests.support.api_server import ApiServer
from tests.support.fleet import wait_until
from tests.support.scripted_model import ScriptedModel

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
PAYABLES_PATH = EXAMPLES_DIRECTORY / "payables" / "payables.toml"
INVOICE = {"number": "INV-88", "vendor": "Paper Mill", "order_number": "PO-7001", "total": 12010}


def test_payables_pays_once_over_http_with_a_worker_killed_at_every_wait(fleet):
    client = fleet.client
    clerk, manager = (
        {"Authorization": f"Bearer {client.users.add(user_name)}"}
        for user_name in ("clerk", "office-manager")
    )
    server = ApiServer(fleet, PAYABLES_PATH)
    # The pause guarantees that the parent is still waiting for its child at the second kill.
    client.pause(PAYABLES_PATH.with_name("pay.toml"), "transfer")

    def post_twice(path, caller, **options):
        first, second = (
            server.post(path, headers={**caller, "Idempotency-Key": "k"}, **options) for _ in "12"
        )
        assert first.is_success and second.is_success, (first.text, second.text)
        return first.json()

    def kill_worker_at_wait(field):
        """Start a worker, kill it once the run's last step waits with `field` set, and return that step."""
        worker = fleet.start_worker(PAYABLES_PATH, **model.env)

        def find_waiting_step():
            steps = server.get(f"/api/runs/{run_id}", headers=clerk).json()["steps"]
            return steps and steps[-1]["status"] == "waiting" and steps[-1][field] and steps[-1]

        step = wait_until(find_waiting_step)
        os.killpg(worker.pid, signal.SIGKILL)
        return step

    with ScriptedModel([INVOICE]) as model:
        run_id = post_twice("/api/workflows/payables/runs", clerk, json={"text": "An invoice."})["run_id"]
        step = kill_worker_at_wait("question")
        approve_path = f"/api/runs/{run_id}/approve?step={step['number']}&question={step['question']['id']}"
        assert server.post(approve_path, headers=clerk).status_code == 403
        assert server.post(approve_path, headers=manager, json={"data": {"vendor": "X"}}).status_code == 422
        post_twice(approve_path, manager, json={"comment": "Misread.", "data": {"total": 1201}})

        child_run_id = kill_worker_at_wait("child")["child"]
        client.resume("pay")

        key = kill_worker_at_wait("wait")["wait"]["key"]
        post_twice(
            "/api/workflows/payables/signals/settled", clerk, params={"key": key}, json={"date": "today"}
        )
        fleet.start_worker(PAYABLES_PATH)
        assert client.wait(run_id, 60).output["state"] == "paid"
        assert len(model.requests) == 1

    with contextlib.closing(sqlite3.connect(fleet.directory / "payables.db")) as database:
        assert database.execute("SELECT account, cents FROM transfers").fetchall() == [("ACCOUNT-1", 120100)]
    assert client.status().signals == []
    run_details = fleet.run_command("runs", "show", run_id).stdout
    assert (
        "approved by office-manager at " in run_details
        and 'changed {"total": 12010} to {"total": 1201}' in run_details
    )
    assert f"child: pay {child_run_id}" in run_details
    assert f"parent: payables {run_id}" in fleet.run_command("runs", "show", child_run_id).stdout


def test_concurrent_sensors_start_one_run_per_machine(embedded):
    result = embedded.run_command(EXAMPLES_DIRECTORY / "sensors" / "post_readings.py", program="python")
    documented_output = (
        (EXAMPLES_DIRECTORY / "sensors" / "README.md")
        .read_text()
        .split("post_readings.py\n")[1]
        .split("```")[0]
    )
    assert result.stdout == documented_output, result.stderr
