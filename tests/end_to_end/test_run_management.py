"""Tests searching, retrying, pausing and cancelling runs through the CLI and the API, with real workers."""

import json
import time

from tests.support.api_server import ApiServer
from tests.support.fleet import parse_json_lines, wait_until

REFUNDS_TOML = """
labels = { order = "order" }
routes = ["gate -> pay [when=small]", "pay -> complete"]
roles.gate.rules = [{ when = "amount < 100", outcome = "small" }]
roles.pay.rules = [{ outcome = "done" }]
"""
LIMITED_TOML = """
routes = ["draft -> complete"]
roles.draft = { call = "roles:draft", limit = { key = "tenant", concurrency = 2 } }
"""
DRAFT_ROLE_SOURCE = """
import os, time

def draft(tenant: str, number: int) -> dict:
    with open("started", "a") as file:
        file.write(f"{tenant} {number} {os.getpid()}\\n")
    while tenant == "busy" and not os.path.exists("go"):
        time.sleep(0.02)
    return {}
"""


def test_failed_runs_are_found_and_retried_on_latest_version(fleet):
    workflow = fleet.create_workflow(REFUNDS_TOML, name="refunds")
    worker = fleet.start_worker(workflow)
    paid_run_id, *failed_run_ids = (
        fleet.run_workflow(workflow, {"order": order_index, "amount": 90 * order_index}).run_id
        for order_index in (1, 2, 3)
    )
    (listed_run,) = parse_json_lines(
        fleet.run_command("runs", "list", "--label", "order=2", "--since", "1h", "--json").stdout
    )
    (exported,) = parse_json_lines(fleet.run_command("runs", "export", "--outcome", "small").stdout)
    assert (listed_run["run_id"], exported["run_id"]) == (failed_run_ids[0], paid_run_id)
    assert exported == json.loads(fleet.run_command("runs", "show", paid_run_id[:8], "--json").stdout)
    for command, name in [("list", "refunts"), ("export", "flows/refunds.toml")]:
        assert 'Did you mean "refunds"' in fleet.run_command("runs", command, "--workflow", name).stderr
    for selection in ([failed_run_ids[0]], ["--all", "--yes"]):
        assert "restart the workers" in fleet.run_command("runs", "retry", *selection, "--latest").stderr
        wait_until(lambda: fleet.client.count("failed") == 2)

    worker.kill()
    assert fleet.run_command("pause", "refunds", "--role", "pay").returncode == 0
    fleet.start_worker(fleet.create_workflow(REFUNDS_TOML.replace("100", "1000"), name="refunds"))
    unconfirmed = fleet.run_command("runs", "retry", "--all", "--latest")
    assert (unconfirmed.returncode, fleet.client.count("failed")) == (2, 2) and "--yes" in unconfirmed.stderr
    confirmed = fleet.run_command("runs", "retry", "--all", "--latest", input="y\n")
    assert "Retry 2 runs?" in confirmed.stderr and "Retried 2 runs." in confirmed.stdout
    assert "no newer version" not in confirmed.stderr

    wait_until(lambda: fleet.client.status().held == {"refunds.pay": 2})
    list_result = fleet.run_command("runs", "list", "--workflow", "refunds", "--search", "order=2")
    assert list_result.stdout.count("waits for refunds.pay to be resumed") == 1 and not list_result.stderr
    assert (
        "waiting for refunds.pay to be resumed" in fleet.run_command("runs", "show", failed_run_ids[0]).stdout
    )
    assert "paused: refunds.pay" in fleet.run_command("status").stdout
    assert fleet.run_command("runs", "cancel", "--all", "--label", "order=3", "--yes").returncode == 0
    assert fleet.run_command("resume").returncode == 0
    assert [fleet.client.wait(run_id, 60).status for run_id in failed_run_ids] == ["completed", "cancelled"]


def test_api_previews_bulk_actions_and_affects_only_served_workflows(fleet):
    workflow = fleet.create_workflow(REFUNDS_TOML, name="refunds")
    other_workflow_run_id = fleet.client.submit(
        fleet.create_workflow(REFUNDS_TOML, name="other"), {"order": 1, "amount": 1}
    )
    with ApiServer(fleet, workflow.path, "--no-check") as server:
        idempotency_headers = {"Idempotency-Key": "stop-1"}
        assert server.post("/api/workflows/refunds/pause?role=pai").status_code == 422
        assert (
            server.post("/api/workflows/refunds/pause", headers=idempotency_headers).json()[0]["role"] is None
        )
        first_run_id, second_run_id = (
            server.start_run("refunds", {"order": order_index, "amount": 500}) for order_index in (1, 2)
        )
        assert 'synapse_held_steps{role="gate",workflow="refunds"} 2' in server.get("/metrics").text
        assert [run["run_id"] for run in server.get("/api/runs?q=1&brief=true").json()["runs"]] == [
            first_run_id
        ]
        assert server.get("/api/runs/count?label=order=1").json() == {"count": 1}
        assert [run["run_id"] for run in parse_json_lines(server.get("/api/runs/export").text)] == [
            second_run_id,
            first_run_id,
        ]
        for query in ("label=order", "since=soon", "prefix=xyz", "since=1h&until=2h"):
            assert server.get(f"/api/runs/export?{query}").status_code == 422

        preview = server.post("/api/runs/cancel?label=order=1").json()
        assert (preview["matched"], preview["changed"]) == (1, 0)
        late_run_id = server.start_run("refunds", {"order": 1, "amount": 1})
        assert (
            server.post(f"/api/runs/cancel?label=order=1&confirm={preview['as_of']}").json()["changed"] == 1
        )
        statuses = [
            fleet.client.get(run_id).status for run_id in (first_run_id, late_run_id, other_workflow_run_id)
        ]
        assert statuses == ["cancelled", "running", "running"]

        assert server.post("/api/workflows/refunds/resume").json() == []
        assert server.post("/api/workflows/refunds/pause", headers=idempotency_headers).json() == []
        fleet.start_worker(fleet.create_workflow(REFUNDS_TOML.replace("gate", "door"), name="refunds"))
        server.wait_for_status(second_run_id, "failed")
        response = server.post(f"/api/runs/{second_run_id}/retry?latest=true")
        assert response.status_code == 409 and 'starts at "door"' in response.json()["detail"]
        assert list(server.post("/api/runs/retry?latest=true").json()["skipped"]) == [second_run_id]
        reader = server.add_user("reader", can=["read"])
        for path in ("runs/retry", "runs/cancel", "workflows/refunds/pause", "workflows/refunds/resume"):
            assert server.post(f"/api/{path}", headers=reader).status_code == 403


def test_api_rejects_typo_that_would_widen_request(fleet):
    workflow = fleet.create_workflow(REFUNDS_TOML, name="refunds")
    with ApiServer(fleet, workflow.path, "--no-check") as server:
        run_id = server.start_run("refunds", {"order": 1, "amount": 1})
        confirm = f"confirm={server.post('/api/runs/cancel').json()['as_of']}"
        for method, path, body, expected_detail in [
            ("post", f"runs/cancel?lable=order=2&{confirm}", None, 'Did you mean "label"'),
            ("post", f"runs/cancel?workflow=&{confirm}", None, "workflow: it is empty"),
            ("post", f"runs/cancel?q=&{confirm}", None, "q: it is empty"),
            ("post", f"runs/cancel?q=2&q=1&{confirm}", None, "q: it is given several"),
            ("post", f"runs/cancel?{confirm}", {"label": "order=2"}, "no body"),
            ("post", "runs/retry?lates=true", None, 'Did you mean "latest"'),
            ("get", "runs/count?q=", None, "q: it is empty"),
            ("get", "runs/export?sinse=1h", None, 'Did you mean "since"'),
            ("post", "workflows/refunds/pause?rol=pay", None, 'Did you mean "role"'),
            ("post", "workflows/refunds/pause", {"role": "pay"}, "no body"),
            ("post", "workflows/refunds/resume?rol=pay", None, 'Did you mean "role"'),
            ("post", "workflows/refunds/signals/paid?key=1&amount=2", None, '"amount"'),
            ("delete", "workflows/refunds/memory/pay?key=1&turn=2", None, '"turn"'),
        ]:
            reply = server.request(method, f"/api/{path}", json=body)
            assert reply.status_code == 422 and expected_detail in reply.json()["detail"], path
        assert (fleet.client.get(run_id).status, fleet.client.status().paused) == ("running", [])
        assert server.get("/api/runs/count?label=order=1&label=tenant=b").json() == {"count": 0}
        assert len(server.get("/api/runs?workflow=&nonce=1").json()["runs"]) == 1
        assert server.post(f"/api/runs/{run_id}/cancel?nonce=1").status_code == 200


def test_tenant_backlog_delays_no_other_tenant_and_limit_survives_kill(fleet):
    workflow = fleet.create_workflow(LIMITED_TOML, DRAFT_ROLE_SOURCE)
    workers = {worker.pid: worker for worker in (fleet.start_worker(workflow), fleet.start_worker(workflow))}
    backlog = [
        fleet.client.submit(workflow, {"tenant": "busy", "number": order_index}) for order_index in range(60)
    ]

    def read_started_steps():
        return [line.split()[1:] for line in fleet.read_lines("started") if line.startswith("busy")]

    assert fleet.run_workflow(workflow, {"tenant": "quiet", "number": 0}).status == "completed"
    wait_until(lambda: len(read_started_steps()) == 2)
    workers[int(read_started_steps()[0][1])].kill()
    wait_until(lambda: len(read_started_steps()) > 2)
    time.sleep(0.3)
    assert {number for number, _ in read_started_steps()} == {"0", "1"}
    (fleet.directory / "go").touch()
    assert {fleet.client.wait(run_id, 60).status for run_id in backlog} == {"completed"}
