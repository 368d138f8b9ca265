"""The HTTP API: starting, listing and changing runs, event streams, traces and metrics."""

import json
import re
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.api_server import TOKEN, WORKFLOWS, parse_sse_events
from tests.support.fleet import wait_until

START_URL = "/api/workflows/echo/runs"
MAX_BODY_BYTES = 4 * 2**20


def test_start_returns_immediately_and_run_matches_cli_json(server, tmp_path):
    payload = {"name": "Zoë", "big": 2**70, "until": str(tmp_path / "go")}
    response = server.post(START_URL, json=payload)
    run_id = response.json()["run_id"]
    assert (response.status_code, response.json()["status"]) == (202, "running")
    assert response.headers["Location"] == f"/api/runs/{run_id}"
    (tmp_path / "go").touch()
    run = server.wait_for_status(run_id, "completed")
    assert run["output"] == payload
    assert run == json.loads(server.fleet.client.get(run_id).to_json())


def test_concurrent_requests_with_same_idempotency_key_start_one_run(server):
    def start_with_key(key):
        return server.post(START_URL, json={"name": "a"}, headers={"Idempotency-Key": key}).json()["run_id"]

    with ThreadPoolExecutor(8) as pool:
        (run_id,) = set(pool.map(start_with_key, ["order-1"] * 8))
    assert start_with_key("order-2") != run_id


@pytest.mark.parametrize(
    ("body", "expected_text"),
    [
        (b'{"name": 1}', '"name"'),
        (b"", '"name"'),
        (b'{"name": "a", "level": NaN}', "level"),
        (b'{"name": "a", "level": 1e999}', "level"),
        (b'{"name": "\\ud800"}', "name"),
        (b'{"name": "a", "name": "b"}', "twice"),
        (b'{"name": ', "not valid JSON"),
        (b"[1]", "object"),
        (b"null", "object"),
        (b'{"name": "\xe9"}', "UTF-8"),
        pytest.param(b"[" * 100_000, "deep", id="deep"),
    ],
)
def test_invalid_input_returns_422_with_reason(server, body, expected_text):
    response = server.post(START_URL, content=body)
    assert response.status_code == 422
    assert expected_text in response.json()["detail"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_body_is_parsed_regardless_of_content_type_and_encoding(server, encoding):
    form_headers = {"Content-Type": "application/x-www-form-urlencoded"}
    response = server.post(START_URL, content='{"name": "é"}\r\n'.encode(encoding), headers=form_headers)
    assert response.json()["input"] == {"name": "é"}


@pytest.mark.parametrize("query", ["status=done", "limit=0", "limit=x", "before=yesterday"])
def test_error_names_invalid_query_parameter(server, query):
    response = server.get(f"/api/runs?{query}")
    assert response.status_code == 422
    assert response.json()["detail"].startswith(query.partition("=")[0])


def test_empty_idempotency_key_is_rejected(server):
    response = server.post(START_URL, json={"name": "a"}, headers={"Idempotency-Key": ""})
    assert response.status_code == 422
    assert "Idempotency-Key" in response.json()["detail"]


def test_oversized_body_returns_413(server):
    body = json.dumps({"name": "x" * 3 * MAX_BODY_BYTES}).encode()
    assert server.post(START_URL, content=body).status_code == 413
    assert (
        server.post(START_URL, content=iter([body[:MAX_BODY_BYTES], body[MAX_BODY_BYTES:]])).status_code
        == 413
    )
    # urllib closes the connection, and reads the response only after it has sent the whole body.
    request = urllib.request.Request(server.url + START_URL, body, {"Authorization": f"Bearer {TOKEN}"})
    with pytest.raises(urllib.error.HTTPError, match="413"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)


@pytest.mark.parametrize("name", ["absent", "echo.toml", "roles:hold", "..%2Fecho.toml"])
def test_unserved_workflow_cannot_be_started(server, name):
    assert server.post(f"/api/workflows/{name}/runs", json={"name": "a"}).status_code == 404


def test_unknown_or_unserved_run_returns_404(server):
    unserved_run_id = server.fleet.client.submit(
        server.fleet.create_workflow(WORKFLOWS["pay"], name="unserved")
    )
    for run_id in (unserved_run_id, "0" * 20, "nonsense"):
        for suffix in ("", "/events", "/trace"):
            assert server.get(f"/api/runs/{run_id}{suffix}").status_code == 404
        for action in ("cancel", "retry", "approve", "deny"):
            assert server.post(f"/api/runs/{run_id}/{action}").status_code == 404
    assert unserved_run_id not in server.get("/api/runs").text
    assert server.fleet.client.get(unserved_run_id).status == "running"
    server.fleet.client.cancel(unserved_run_id)


def test_pagination_is_stable_while_runs_are_added(server):
    started_ids = [server.start_run("echo", {"name": str(number)}) for number in range(5)]
    received, query = [], {"workflow": "echo", "limit": 2}
    while query.get("before", "") is not None:
        page = server.get("/api/runs", params=query).json()
        received += [run["run_id"] for run in page["runs"]]
        assert 1 <= len(page["runs"]) <= 2
        query["before"] = page["next"]
        server.start_run("echo", {"name": "late"})
    assert received[:5] == started_ids[::-1]
    assert len(received) == len(set(received))


@pytest.mark.parametrize(
    ("action", "status", "outcome"),
    [("approve", "completed", "done"), ("deny", "completed", "denied"), ("cancel", "cancelled", None)],
)
def test_waiting_run_accepts_one_decision(server, action, status, outcome):
    run_id = server.start_run("pay")
    server.wait_for_status(run_id, "waiting")
    waiting_runs = server.get("/api/runs?status=waiting&brief=true").json()["runs"]
    assert run_id in [run["run_id"] for run in waiting_runs]
    assert {run["status"] for run in waiting_runs} == {"waiting"}
    assert server.post(f"/api/runs/{run_id}/approve?step=9").status_code == 409
    assert server.post(f"/api/runs/{run_id}/{action}").json()["run_id"] == run_id
    assert server.wait_for_status(run_id, status)["steps"][0]["outcome"] == outcome
    assert server.post(f"/api/runs/{run_id}/approve").status_code == 409


def test_repeated_request_with_idempotency_key_applies_once(server, tmp_path):
    def post_twice(action, run_id, expected_status):
        for _ in range(2):
            response = server.post(f"/api/runs/{run_id}/{action}", headers={"Idempotency-Key": action})
            assert response.status_code == 200, response.text
            run = server.wait_for_status(run_id, expected_status)
        return run

    run_id = server.start_run("gates", {"amount": 1})
    server.wait_for_status(run_id, "waiting")
    assert [step["status"] for step in post_twice("approve", run_id, "waiting")["steps"]] == [
        "completed",
        "waiting",
    ]
    assert server.post(f"/api/runs/{run_id}/deny", headers={"Idempotency-Key": "approve"}).status_code == 422
    post_twice("cancel", run_id, "cancelled")
    run_id = server.start_run("fragile", {"path": str(tmp_path / "absent")})
    server.wait_for_status(run_id, "failed")
    post_twice("retry", run_id, "failed")
    assert [event.type for event in server.fleet.client.events(run_id)].count("run_retried") == 1


def test_openapi_lists_idempotency_header_and_documented_events(server):
    paths = server.get("/openapi.json").json()["paths"]
    for path, methods in paths.items():
        if "post" in methods:
            assert "Idempotency-Key" in [parameter["name"] for parameter in methods["post"]["parameters"]], (
                path
            )
    events_section = (Path(__file__).parents[3] / "docs/client.md").read_text().partition("## Events")[2]
    event_types = re.findall(r"`[a-z_]+`", "".join(re.findall(r"^\| `.*?\|", events_section, re.MULTILINE)))
    description = paths["/api/runs/{run_id}/events"]["get"]["responses"]["200"]["description"]
    assert event_types and [name for name in event_types if name not in description] == []


def test_failed_run_can_be_retried(server, tmp_path):
    run_id = server.start_run("fragile", {"path": str(tmp_path / "late")})
    server.wait_for_status(run_id, "failed")
    (tmp_path / "late").write_text("here")
    assert server.post(f"/api/runs/{run_id}/retry").status_code == 200
    assert server.wait_for_status(run_id, "completed")["output"] == {"text": "here"}
    assert server.post(f"/api/runs/{run_id}/retry").status_code == 409


def test_interrupted_stream_resumes_without_gaps_or_duplicates(server):
    run_id = server.start_run("pay", {"note": "a\n\ndata: b\u2028c"})
    url, received = f"/api/runs/{run_id}/events", []
    with server.stream("GET", url) as stream:
        assert stream.headers["Content-Type"].startswith("text/event-stream")
        for event in parse_sse_events(stream.iter_lines()):
            received.append(event)
            if event["type"] == "asked":
                break
    with server.stream("GET", url, headers={"Last-Event-ID": str(len(received))}) as stream:
        server.post(f"/api/runs/{run_id}/approve")
        received += parse_sse_events(stream.iter_lines())
    assert received == [event.model_dump() for event in server.fleet.client.events(run_id)]
    assert received[-1]["type"] == "run_completed"
    assert server.get(url, headers={"Last-Event-ID": str(len(received))}).status_code == 204
    assert server.get(url, headers={"Last-Event-ID": "-1"}).status_code == 422


def test_trace_uses_pinned_workflow_version(server):
    old_version = server.fleet.create_workflow('name = "pay"\n' + WORKFLOWS["echo"], name="older")
    run_id = server.fleet.client.submit(old_version, {"name": "a"})
    trace = server.get(f"/api/runs/{run_id}/trace").json()
    assert [role["name"] for role in trace["graph"]["roles"]] == ["first", "second"]
    assert (trace["links"][0]["role"], trace["links"][0]["sources"]) == ("first", [0])
    server.post(f"/api/runs/{run_id}/cancel")


def test_metrics_reflect_run_activity(server, tmp_path):
    def read_metrics():
        families = text_string_to_metric_families(server.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {
            (sample.name.removeprefix("synapse_"), *sorted(sample.labels.values())): sample.value
            for sample in samples
        }

    server.wait_for_status(server.start_run("refunds"), "completed")
    server.wait_for_status(server.start_run("solve", {"source": "(assert false)"}), "completed")
    server.wait_for_status(server.start_run("fragile", {"path": str(tmp_path / "absent")}), "failed")
    run_count = len(server.fleet.client.runs(workflow="refunds"))
    wait_until(lambda: read_metrics()["answers_total", "solve", "unverified"])
    wait_until(lambda: read_metrics()["answers_total", "refunds", "verified"] == run_count)
    metrics = read_metrics()
    assert metrics["rejections_total", "PolicyRule", "refunds"] == run_count
    assert metrics["tokens_total", "input", "refunds"] == 30 * run_count
    assert metrics["tokens_total", "output", "refunds"] == 15 * run_count
    assert metrics["model_tokens_total", "compatible:scripted", "input", "refunds"] == 30 * run_count
    assert metrics["model_calls_total", "compatible:scripted", "refunds"] == 3 * run_count
    assert metrics["answers_total", "refunds", "verified"] == run_count
    assert metrics["answers_total", "refunds", "unverified"] == 0
    assert metrics["step_seconds_bucket", "+Inf", "prove", "refunds"] == run_count
    assert metrics["step_seconds_sum", "prove", "refunds"] > 0
    assert metrics["dead_letters",] == len(server.fleet.client.runs("failed")) > 0
