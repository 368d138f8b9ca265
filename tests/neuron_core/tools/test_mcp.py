"""`McpServer` against a real server process, over stdio and HTTP: results, crashes, hangs and secrets."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from neuron_core import Engine, NeuroPlanner, RunRequest, SymbolicPlanner, SymbolicRule, UsageError
from neuron_core.tools.mcp import McpError, McpServer
from tests.support.scripted_model import ScriptedModel, make_error_reply, make_tool_call_reply

COMMAND = [sys.executable, str(Path(__file__).parents[2] / "support" / "mcp_server.py")]
TOKEN = "tok-4f9a1c77d2e8b6035a"


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition was still false at the timeout"
        time.sleep(0.02)


def has_exited(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    return True


def get_tools(server):
    return {tool.name: tool for tool in asyncio.run(server.tools())}


def call_tool(server, name, **arguments):
    return asyncio.run(get_tools(server)[name].run(**arguments))


@contextlib.contextmanager
def open_client(**options):
    server = McpServer("shop", **options)
    try:
        yield server
    finally:
        asyncio.run(server.aclose())


@contextlib.contextmanager
def run_http_server(port):
    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    process = subprocess.Popen([*COMMAND, str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_until(is_listening)
        yield f"http://127.0.0.1:{port}/mcp"
    finally:
        process.kill()
        process.wait()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def stdio_server():
    with open_client(command=COMMAND, env={"TOKEN": TOKEN}, timeout_seconds=60) as server:
        yield server


@pytest.fixture(scope="module")
def http_url():
    with run_http_server(find_free_port()) as address:
        yield address


@pytest.fixture(scope="module")
def http_server(http_url):
    with open_client(
        url=http_url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout_seconds=60
    ) as server:
        yield server


@pytest.fixture(params=["stdio_server", "http_server"])
def server(request):
    return request.getfixturevalue(request.param)


def test_listing_ends_when_cursors_loop(server):
    tools = asyncio.run(server.tools())
    names = [
        "add",
        "get_process_info",
        "orders.lookup",
        "raise_tool_error",
        "get_image",
        "wait_for_file",
        "hang_server",
        "crash_server",
    ]
    assert [tool.name for tool in tools] == names
    assert (tools[0].description, tools[0].parameters["required"]) == ("Add two numbers.", ["a", "b"])
    assert [tool.name for tool in tools if tool.repeatable] == ["add", "orders.lookup"]


def test_results_are_converted_by_content_type(server):
    assert call_tool(server, "add", a=2, b=3).output == {"result": 5}
    assert call_tool(server, "orders.lookup", order="A1").output == {"order": "A1", "total": 40}
    assert call_tool(server, "get_image").output == "[image: image/png]"


def test_tool_error_is_a_result_and_server_stays_up(server):
    original_pid = call_tool(server, "get_process_info").output["pid"]
    failed_result = call_tool(server, "raise_tool_error")
    assert (
        "has expired" in failed_result.error
        and TOKEN not in failed_result.error
        and not failed_result.metadata
    )
    assert "valid integer" in call_tool(server, "add", a="two", b=3).error
    assert call_tool(server, "get_process_info").output["pid"] == original_pid


def test_server_process_does_not_inherit_environment(stdio_server):
    env = call_tool(stdio_server, "get_process_info").output["env"]
    assert env["TOKEN"] == TOKEN and "PYTEST_CURRENT_TEST" not in env


def test_headers_reach_an_http_server(http_server):
    assert call_tool(http_server, "get_process_info").output["headers"]["authorization"] == f"Bearer {TOKEN}"


def test_call_has_stable_idempotency_key(server):
    engine = Engine(
        SymbolicPlanner(rules=[SymbolicRule(tool="get_process_info")]), asyncio.run(server.tools())
    )
    outputs = [asyncio.run(engine.run(RunRequest(run_id=run))).output for run in ("one", "one", "two")]
    first, repeated, other = (output["meta"]["synapse/idempotency_key"] for output in outputs)
    assert first == repeated != other


def test_model_calls_tool_whose_name_provider_rejects(server):
    def choose_reply(body):
        if body["messages"][-1]["role"] == "tool":
            return body["messages"][-1]["content"]
        name = body["tools"][0]["function"]["name"]
        return (
            make_error_reply(400, "bad name")
            if "." in name
            else make_tool_call_reply((name, {"order": "A1"}))
        )

    with ScriptedModel(choose_reply) as model:
        engine = Engine(NeuroPlanner(model.create_model()), [get_tools(server)["orders.lookup"]])
        result = asyncio.run(engine.run(RunRequest(input={"order": "A1"})))
    assert result.status == "completed" and "40" in result.output["text"]


def test_crash_reports_stderr_and_next_call_restarts(stdio_server):
    crashed = call_tool(stdio_server, "crash_server")
    assert "out of luck" in crashed.error and "exit status 3" in crashed.error and TOKEN not in crashed.error
    assert crashed.metadata == {"interrupted": True}
    assert call_tool(stdio_server, "add", a=1, b=1).output == {"result": 2}


def test_call_succeeds_after_idle_server_died(stdio_server):
    process = psutil.Process(call_tool(stdio_server, "get_process_info").output["pid"])
    supervisor = process.parent().pid
    process.kill()
    wait_until(lambda: not psutil.pid_exists(supervisor))
    assert call_tool(stdio_server, "add", a=1, b=1).output == {"result": 2}


def test_hung_server_is_killed_with_children_and_replaced(tmp_path):
    with open_client(command=COMMAND, timeout_seconds=2) as server:
        result = call_tool(server, "hang_server", pid_file=str(tmp_path / "pids"))
        assert result.error == 'MCP server "shop" could not run hang_server: no answer in 2 s.'
        assert result.metadata == {"interrupted": True}
        replacement = call_tool(server, "get_process_info").output["pid"]
        wait_until(lambda: all(map(has_exited, (tmp_path / "pids").read_text().split())))
    assert has_exited(replacement)


def test_cancelling_one_call_does_not_affect_others(server, tmp_path):
    wait_for = get_tools(server)["wait_for_file"]
    call_tool(server, "get_process_info")

    async def cancel_one_call():
        pending_call = asyncio.create_task(wait_for.run(path=str(tmp_path / "flag")))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(wait_for.run(path=str(tmp_path / "never")), 0.3)
        (tmp_path / "flag").touch()
        return await pending_call

    assert asyncio.run(cancel_one_call()).output == {"result": "there"}


def test_hung_server_exits_when_parent_is_killed(tmp_path):
    pid_file = tmp_path / "pids"
    program = f"""
import asyncio
from neuron_core.tools.mcp import McpServer
tools = asyncio.run(McpServer("shop", {COMMAND!r}, timeout_seconds=120).tools())
asyncio.run(next(tool for tool in tools if tool.name == "hang_server").run(pid_file={str(pid_file)!r}))
"""
    with subprocess.Popen([sys.executable, "-c", program]) as parent:
        try:
            wait_until(pid_file.exists)
            descendant_pids = [child.pid for child in psutil.Process(parent.pid).children(recursive=True)]
        finally:
            parent.kill()
    assert set(map(int, pid_file.read_text().split())) < set(descendant_pids)
    wait_until(lambda: all(map(has_exited, descendant_pids)))


def test_http_client_reconnects_after_hang_and_crash(tmp_path):
    port = find_free_port()
    with open_client(url=f"http://127.0.0.1:{port}/mcp", timeout_seconds=2) as server:
        with run_http_server(port):
            assert (
                "no answer in 2 s" in call_tool(server, "wait_for_file", path=str(tmp_path / "never")).error
            )
            assert call_tool(server, "crash_server").metadata == {"interrupted": True}
        unreachable_result = call_tool(server, "add", a=1, b=1)
        assert "could not be reached at" in unreachable_result.error and not unreachable_result.metadata
        with run_http_server(port):
            assert call_tool(server, "add", a=1, b=1).output == {"result": 2}


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"command": ["no-such-program"]}, "cannot run no-such-program: No such file"),
        ({"command": [sys.executable, "-c", "import absent"]}, "No module named 'absent'"),
        ({"command": COMMAND, "cwd": "no-such-directory"}, "no-such-directory"),
    ],
)
def test_start_failure_reports_cause(options, expected_message):
    with (
        open_client(**options) as server,
        pytest.raises(McpError, match=f'"shop" could not start.*{expected_message}'),
    ):
        asyncio.run(server.tools())


def test_authentication_error_has_status_and_no_secrets():
    with ScriptedModel(make_error_reply(401, f"bad {TOKEN}"), path=f"/mcp?key={TOKEN}") as gateway:
        address = gateway.root.replace("//", "//me:hunter22@") + f"/mcp?key={TOKEN}"
        with open_client(url=address) as server, pytest.raises(McpError, match="HTTP 401") as raised:
            asyncio.run(server.tools())
    assert TOKEN not in str(raised.value) and "hunter22" not in str(raised.value)


@pytest.mark.parametrize(
    "options", [{}, {"command": ["x"], "url": "http://x"}, {"command": "python x.py"}, {"url": "x/mcp"}]
)
def test_invalid_setting_is_a_usage_error(options):
    with pytest.raises(UsageError, match='MCP server "shop"'):
        McpServer("shop", **options)


class GatewayHandler(BaseHTTPRequestHandler):
    """An MCP server whose one tool answers with the HTTP response that its arguments describe."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        server_info = {"name": "shop", "version": "1"}
        results = {
            "initialize": {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": server_info},
            "tools/list": {"tools": [{"name": "refund", "inputSchema": {"type": "object"}}]},
        }
        arguments = request["params"]["arguments"] if request["method"] == "tools/call" else {}
        reply = {"jsonrpc": "2.0", "id": request.get("id")}
        if request["method"] in results:
            reply["result"] = results[request["method"]]
        else:
            reply["error"] = {"code": arguments.get("code", -32601), "message": "Refused"}
        body = arguments.get("body", json.dumps(reply)).encode()
        self.send_response(arguments.get("status", 200) if "id" in request else 202)
        self.send_header("content-type", arguments.get("type", "application/json"))
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("response", "is_interrupted"),
    [
        ({"status": 502, "body": "Bad gateway"}, True),
        ({"status": 504, "code": -32050}, True),
        ({"body": '{"jsonrpc":'}, True),
        ({"type": "text/html", "body": "<p>"}, True),
        ({"type": "text/event-stream", "body": "data: {"}, True),
        ({"status": 429, "body": "Too many requests"}, False),
        ({"code": -32602}, False),
    ],
)
def test_call_is_interrupted_unless_the_server_refused_it(response, is_interrupted):
    with ThreadingHTTPServer(("127.0.0.1", 0), GatewayHandler) as gateway:
        threading.Thread(target=gateway.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with open_client(url=f"http://127.0.0.1:{gateway.server_port}/mcp") as server:
                result = call_tool(server, "refund", **response)
        finally:
            gateway.shutdown()
    assert result.error
    assert result.metadata.get("interrupted", False) == is_interrupted
