"""Tests the OpenTelemetry traces that real workers export to an OTLP receiver on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider

from tests.support.api_server import ApiServer
from tests.support.fleet import Fleet, RedisServer, wait_until
from tests.support.scripted_model import (
    ScriptedModel,
    make_error_reply,
    make_text_reply,
    make_tool_call_reply,
)

TRACE_ID, CALLER_SPAN_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
WORKFLOW_TOML = """
labels = { order = "order" }
routes = ["gate -> help [when=help]", "gate -> prove [when=prove]", "gate -> complete [when=pass]",
          "gate -> pass_on [when=child]", "help -> complete", "prove -> complete", "pass_on -> complete"]
roles.gate.rules = [
    { when = "has(question)", outcome = "help" },
    { when = "has(source)", outcome = "prove" },
    { when = "has(child)", outcome = "child" },
    { when = "order == 0", outcome = "pass" },
]
roles.help = { prompt = "Help.", tools = ["roles:look_up"] }
roles.prove.solve = {}
roles.pass_on.workflow = "child.toml"
models."compatible:scripted".price = { input = 1, output = 2 }
"""
ROLES_SOURCE = """
from opentelemetry import trace

def look_up(order: int):
    with trace.get_tracer("shop").start_as_current_span("SELECT orders"):
        return "shipped"
"""
STATUS_CODE_ERROR = 2


class OtlpReceiver(BaseHTTPRequestHandler):
    """Appends a summary of each exported span to `server.spans`."""

    def do_POST(self):
        assert self.path == "/v1/traces"
        request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.spans += [
            SimpleNamespace(
                name=span.name,
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                status=span.status.code,
                values={
                    attribute.key: getattr(attribute.value, attribute.value.WhichOneof("value"))
                    for attribute in span.attributes
                },
                text=str(span),
            )
            for resource in request.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        ]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def traced_fleet(tmp_path_factory):
    directory, receiver = tmp_path_factory.mktemp("traced"), HTTPServer(("127.0.0.1", 0), OtlpReceiver)
    fleet = Fleet(directory, RedisServer(directory))
    fleet.spans = receiver.spans = []
    threading.Thread(target=receiver.serve_forever, args=(0.02,), daemon=True).start()
    script = [
        make_error_reply(503, retry_after=0),
        make_tool_call_reply(("look_up", {"order": 7})),
        make_text_reply("It has shipped."),
    ]
    with ScriptedModel(script) as model:
        fleet.env |= {**model.env, "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{receiver.server_port}"}
        fleet.create_workflow(
            'routes = ["a -> complete"]\nroles.a.call = "roles:look_up"', ROLES_SOURCE, name="child"
        )
        fleet.workflow = fleet.create_workflow(WORKFLOW_TOML, ROLES_SOURCE)
        for pool in ("rules", "llm,solver"):
            fleet.start_worker(
                fleet.workflow,
                *(f"--pool={pool_name}" for pool_name in pool.split(",")),
                OTEL_BSP_SCHEDULE_DELAY="50",
            )
        yield fleet
        fleet.stop()
    receiver.shutdown()
    receiver.server_close()


def wait_for_trace(fleet, run_id, span_count):
    """Wait for `span_count` spans of the run, and return them and their sorted "parent > child" paths."""

    def find_spans():
        traces = {span.trace for span in fleet.spans if span.values.get("synapse.run_id") == run_id}
        assert len(traces) <= 1
        spans = [span for span in fleet.spans if span.trace in traces]
        return len(spans) >= span_count and spans

    spans = wait_until(find_spans)
    by_id = {span.id: span for span in spans}

    def format_span_path(span):
        return f"{format_span_path(by_id[span.parent])} > {span.name}" if span.parent in by_id else span.name

    return spans, sorted(map(format_span_path, spans))


def test_run_continues_its_callers_trace_through_steps_model_calls_and_tools(traced_fleet):
    payload = {"order": 7, "question": "Where is my parcel?"}
    run_id = traced_fleet.client.submit(
        traced_fleet.workflow, payload, traceparent=f"00-{TRACE_ID}-{CALLER_SPAN_ID}-01"
    )
    assert traced_fleet.client.wait(run_id, 60).status == "completed"
    wait_until(lambda: any(span.parent == CALLER_SPAN_ID for span in traced_fleet.spans))
    spans, paths = wait_for_trace(traced_fleet, run_id, 8)
    agent = "invoke_workflow flow > invoke_agent help"
    assert set(paths) == {
        "invoke_workflow flow",
        "invoke_workflow flow > step gate",
        agent,
        f"{agent} > chat scripted",
        f"{agent} > execute_tool look_up",
        f"{agent} > execute_tool look_up > SELECT orders",
    }
    (root,) = (span for span in spans if span.name == "invoke_workflow flow")
    assert (root.trace, root.parent, root.values["synapse.label.order"]) == (TRACE_ID, CALLER_SPAN_ID, "7")
    failed_span, *successful_spans = (span for span in spans if span.name == "chat scripted")
    assert failed_span.status == STATUS_CODE_ERROR and "error.type" in failed_span.values
    assert [span.values["gen_ai.usage.input_tokens"] for span in successful_spans] == [10, 10]
    assert sum(span.values["synapse.cost"] for span in successful_spans) == pytest.approx(
        traced_fleet.client.get(run_id).usage.cost
    )
    assert not any("parcel" in span.text or "shipped" in span.text for span in spans)


def test_run_without_caller_starts_new_trace_with_solver_span(traced_fleet):
    source = "(declare-const x Int) (assert (= x 2))"
    run_id = traced_fleet.client.submit(traced_fleet.workflow, {"source": source}, traceparent="not one")
    spans, paths = wait_for_trace(traced_fleet, run_id, 4)
    assert "invoke_workflow flow > step prove > solve z3" in paths
    assert [span.parent for span in spans if span.name == "invoke_workflow flow"] == [""]


def test_child_run_spans_nest_under_parent_step(traced_fleet):
    _, paths = wait_for_trace(
        traced_fleet, traced_fleet.client.submit(traced_fleet.workflow, {"child": True, "order": 2}), 8
    )
    child = "invoke_workflow flow > step pass_on > invoke_workflow child"
    assert f"{child} > step a > execute_tool look_up > SELECT orders" in paths


def test_failure_and_retry_are_separate_spans_under_current_span(traced_fleet):
    with TracerProvider().get_tracer("shop").start_as_current_span("checkout") as checkout:
        run_id = traced_fleet.client.submit(traced_fleet.workflow, {"order": 1})
    wait_for_trace(traced_fleet, run_id, 2)
    traced_fleet.client.retry(run_id)
    spans, paths = wait_for_trace(traced_fleet, run_id, 4)
    assert paths == ["invoke_workflow flow"] * 2 + ["invoke_workflow flow > step gate"] * 2
    assert len({span.id for span in spans}) == 4 and {span.status for span in spans} == {STATUS_CODE_ERROR}
    assert {int(span.trace, 16) for span in spans} == {checkout.get_span_context().trace_id}


def test_unsampled_trace_is_not_exported(traced_fleet):
    unsampled = traced_fleet.client.submit(
        traced_fleet.workflow, {"order": 0}, traceparent=f"00-{'1' * 32}-{CALLER_SPAN_ID}-00"
    )
    traced_fleet.client.wait(unsampled, 60)
    wait_for_trace(traced_fleet, traced_fleet.client.submit(traced_fleet.workflow, {"order": 0}), 2)
    assert not any(span.trace == "1" * 32 for span in traced_fleet.spans)


def test_worker_exports_span_of_run_cancelled_by_client(traced_fleet):
    traced_fleet.client.pause(traced_fleet.workflow, "help")
    run_id = traced_fleet.client.submit(traced_fleet.workflow, {"question": "Why?"})
    wait_for_trace(traced_fleet, run_id, 1)
    traced_fleet.client.cancel(run_id)
    traced_fleet.client.resume(traced_fleet.workflow)
    spans, paths = wait_for_trace(traced_fleet, run_id, 2)
    assert paths == ["invoke_workflow flow", "invoke_workflow flow > step gate"]
    assert spans[-1].values["synapse.status"] == "cancelled"


def test_api_propagates_traceparent_header(traced_fleet):
    with ApiServer(traced_fleet, traced_fleet.workflow.path, "--no-check") as server:
        headers = {"traceparent": f"00-{'2' * 32}-{CALLER_SPAN_ID}-01"}
        run = server.post("/api/workflows/flow/runs", json={"order": 0}, headers=headers).json()
    assert {span.trace for span in wait_for_trace(traced_fleet, run["run_id"], 2)[0]} == {"2" * 32}


def test_embedded_run_sends_its_whole_trace_before_the_command_ends(traced_fleet):
    settings = {"SYNAPSE_REDIS_URL": "", "OTEL_BSP_SCHEDULE_DELAY": "60000"}
    run = json.loads(
        traced_fleet.run_command(
            "run", "flow.toml", "--no-check", "--input", '{"order": 0}', "--json", **settings
        ).stdout
    )
    assert sum(span.values.get("synapse.run_id") == run["run_id"] for span in traced_fleet.spans) == 2


def test_worker_without_an_endpoint_loads_no_tracer(fleet):
    code = "import sys\ndef is_loaded(payload): return {'loaded': 'opentelemetry.sdk.trace' in sys.modules}"
    workflow = fleet.create_workflow('routes = ["a -> complete"]\nroles.a.call = "roles:is_loaded"', code)
    fleet.start_worker(workflow)
    assert fleet.run_workflow(workflow).output == {"loaded": False}
    assert not fleet.server.client.exists("synapse:ended")
