"""The `synapse serve` process: startup errors, shutdown, overload and Redis outages."""

import contextlib
import signal
import socket

import psutil
import pytest

from tests.support.api_server import WORKFLOWS, ApiServer, parse_sse_events, write_workflows
from tests.support.fleet import find_processes_with_env, wait_until


def test_embedded_server_binds_loopback_and_sigint_stops_all_processes(embedded):
    server = ApiServer(embedded, *write_workflows(embedded, "pay"))
    sockets = psutil.Process(server.process.pid).net_connections()
    assert {connection.laddr.ip for connection in sockets if connection.status == "LISTEN"} == {"127.0.0.1"}
    run_id = server.start_run("pay")
    server.wait_for_status(run_id, "waiting")
    with server.stream("GET", f"/api/runs/{run_id}/events") as stream:
        server.process.send_signal(signal.SIGINT)
        assert list(parse_sse_events(stream.iter_lines()))[-1]["type"] == "asked"
    assert server.process.wait(60) == 130
    assert "Traceback" not in server.process.log.read_text()
    wait_until(lambda: not find_processes_with_env("SYNAPSE_HOME", embedded.env["SYNAPSE_HOME"]))


def test_many_streams_block_neither_requests_nor_sigterm(fleet):
    server = ApiServer(fleet, *write_workflows(fleet, "pay"))
    cancelled_id, open_id = server.start_run("pay"), server.start_run("pay")
    with contextlib.ExitStack() as stack:
        # Each group has more streams than the server has request threads.
        cancelled_streams, open_streams = (
            [stack.enter_context(server.stream("GET", f"/api/runs/{run_id}/events")) for _ in range(60)]
            for run_id in (cancelled_id, open_id)
        )
        assert server.post(f"/api/runs/{cancelled_id}/cancel").status_code == 200
        assert {list(parse_sse_events(stream.iter_lines()))[-1]["type"] for stream in cancelled_streams} == {
            "run_cancelled"
        }
        server.process.terminate()
        # A stream that was aborted, instead of ended cleanly, would raise here.
        assert {list(parse_sse_events(stream.iter_lines()))[-1]["type"] for stream in open_streams} == {
            "run_started"
        }
    assert server.process.wait(60) == 128 + signal.SIGTERM
    assert "Traceback" not in server.process.log.read_text()


def test_sigterm_does_not_wait_for_stalled_request_body(fleet):
    server = ApiServer(fleet, *write_workflows(fleet, "pay"))
    with socket.create_connection(("127.0.0.1", server.port)) as stalled_socket:
        stalled_socket.sendall(
            b"POST /api/workflows/pay/runs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
        )
        assert server.get("/healthz").status_code == 200
        server.process.terminate()
        server.process.wait(60)
    assert "Traceback" not in server.process.log.read_text()


def test_full_backlog_returns_429_and_reports_queue_metrics(fleet):
    server = ApiServer(fleet, *write_workflows(fleet, "pay"), SYNAPSE_MAX_BACKLOG="2")
    assert "no worker serves pay" in server.process.log.read_text()
    server.start_run("pay"), server.start_run("pay")
    response = server.post("/api/workflows/pay/runs")
    assert response.status_code == 429
    assert int(response.headers["Retry-After"]) > 0
    metrics = dict(line.rsplit(" ", 1) for line in server.get("/metrics").text.splitlines())
    for pool, depth in {"rules": 2, "llm": 0, "solver": 0}.items():
        assert float(metrics[f'synapse_queue_depth{{pool="{pool}"}}']) == depth
        assert (float(metrics[f'synapse_queue_age_seconds{{pool="{pool}"}}']) > 0) == bool(depth)


def test_redis_outage_returns_503_and_open_stream_survives(fleet):
    server = ApiServer(fleet, *write_workflows(fleet, "pay"))
    run_id = server.start_run("pay")
    with server.stream("GET", f"/api/runs/{run_id}/events") as stream:
        fleet.server.client.shutdown()
        fleet.server.process.wait()
        for response in (server.post("/api/workflows/pay/runs"), server.get("/healthz")):
            assert response.status_code == 503
            assert int(response.headers["Retry-After"]) > 0
        assert str(fleet.server.port) not in response.text
        fleet.server.start()
        assert server.post(f"/api/runs/{run_id}/cancel").status_code == 200
        assert [event["type"] for event in parse_sse_events(stream.iter_lines())] == [
            "run_started",
            "run_cancelled",
        ]


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--port", "TAKEN"], "Choose another --port"),
        (["twin.toml"], 'both named "pay"'),
        (["--allow-host", "https://api.example"], "--allow-host takes a name"),
    ],
)
def test_invalid_arguments_print_one_line_error(embedded, arguments, expected_text):
    embedded.create_workflow('name = "pay"\n' + WORKFLOWS["echo"], name="twin")
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        resolved_arguments = [
            occupied_socket.getsockname()[1] if argument == "TAKEN" else argument for argument in arguments
        ]
        result = embedded.run_command("serve", *write_workflows(embedded, "pay"), *resolved_arguments)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert expected_text in line
