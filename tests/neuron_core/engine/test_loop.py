"""The agent loop with symbolic and scripted planners: outcomes, limits, streaming and concurrency."""

import asyncio
import subprocess
import sys

import pytest
from pydantic import ValidationError

from neuron_core import (
    CompletionStep,
    Engine,
    Evaluator,
    Planner,
    RunEvent,
    RunRequest,
    SymbolicPlanner,
    SymbolicRule,
    ToolStep,
    UsageError,
    tool,
)
from neuron_core.engine.event_formatter import format_event
from neuron_core.tools.function import build_payload_tool
from tests.support.engine_runs import ScriptedPlanner, run_engine

MEMORY_PLANNER = SymbolicPlanner(
    [
        SymbolicRule(when="memory >= 70", outcome="alert"),
        SymbolicRule(when="memory >= 50 and host == 'db'", outcome="watch"),
        SymbolicRule(when="memory >= 0", outcome="healthy"),
    ]
)


def add(a: int, b: int = 1) -> int:
    return a + b


@pytest.mark.parametrize(
    ("memory", "outcome", "rule"), [(70, "alert", 1), (69.9, "watch", 2), (49, "healthy", 3)]
)
def test_first_matching_rule_wins_and_outputs_payload(memory, outcome, rule):
    run = run_engine(Engine(MEMORY_PLANNER), {"memory": memory, "host": "db"})
    assert (run.envelope.status, run.envelope.outcome) == ("completed", outcome)
    assert run.envelope.output == {"memory": memory, "host": "db"}
    assert run.get_event_data("proposed")[0]["rule"] == rule


def test_run_fails_and_shows_the_payload_when_no_rule_applies():
    envelope = run_engine(Engine(MEMORY_PLANNER), {"memory": -5}).envelope
    assert (envelope.status, envelope.outcome, envelope.stop_reason) == (
        "failed",
        "failed",
        "no_rule_applies",
    )
    assert '{"memory": -5}' in envelope.error


def test_missing_field_fails_the_run_instead_of_falling_through():
    envelope = run_engine(Engine(MEMORY_PLANNER), {"memroy": 99}).envelope
    assert envelope.stop_reason == "condition_error"
    assert '"memory" is missing' in envelope.error


def test_rule_supplies_arguments_by_name_or_expression():
    by_name_engine = Engine(SymbolicPlanner([SymbolicRule(tool="add")]), [add])
    assert run_engine(by_name_engine, {"a": 2, "other": 9}).envelope.output == {"result": 3}
    rule = SymbolicRule(tool="add", arguments={"a": "order.total * 2", "b": 5}, outcome="summed")
    envelope = run_engine(Engine(SymbolicPlanner([rule]), [add]), {"order": {"total": 10}}).envelope
    assert (envelope.outcome, envelope.output) == ("summed", {"result": 25})


def test_rules_check_symbolic_steps():
    run = run_engine(Engine(SymbolicPlanner([{"tool": "add"}, {"outcome": "fine"}]), [add]), {"a": "two"})
    assert run.started_tools == []
    assert run.envelope.stop_reason == "tool_schema_error"
    assert '"a" must be an integer' in run.envelope.error


def test_rules_test_call_result_and_input_is_not_mutated():
    def probe(payload):
        payload["seen"].append("probe")
        return {"memory": 80, **payload}

    engine = Engine(SymbolicPlanner(MEMORY_PLANNER.rules, call="probe"), [build_payload_tool(probe)])
    run = run_engine(engine, {"seen": [], "self": 1})
    assert (run.envelope.outcome, run.envelope.output["seen"]) == ("alert", ["probe"])
    events = asyncio.run(collect_events(engine, {"seen": []}))
    assert events[0].data["steps"][0]["arguments"] == {"seen": []}


@pytest.mark.parametrize(("function", "output"), [(lambda: {"up": True}, {"up": True}), (add, {"result": 5})])
def test_call_takes_no_payload_or_named_fields(function, output):
    payload_tool = build_payload_tool(function)
    assert (
        run_engine(Engine(SymbolicPlanner(call=payload_tool.name), [payload_tool]), {"a": 4}).envelope.output
        == output
    )


async def collect_events(engine, payload):
    return [event async for event in engine.stream(RunRequest(input=payload))]


def test_streamed_events_format_as_printable_lines():
    engine = Engine(ScriptedPlanner(ToolStep("add", {"a": "\x1b[2J\x9b"}), ToolStep("add", {"a": 1})), [add])
    events = asyncio.run(collect_events(engine, {}))
    assert [event.type for event in events] == [
        *("proposed", "rejected", "proposed", "arguments_normalized", "tool_started", "tool_result"),
        *("proposed", "finished"),
    ]
    lines = [line for event in events for line in format_event(event)]
    assert lines[1].startswith("ToolSchemaValidationRule rejected it (tool_schema_error)")
    assert lines[2:5] == [
        'the planner proposed add {"a": 1}',
        'normalized the arguments of add to {"a": 1, "b": 1}',
        "add returned 2",
    ]
    assert all(line.isprintable() for line in lines)
    assert format_event(RunEvent(type="from_a_later_version")) == []


def test_closing_a_stream_stops_its_run():
    async def close_stream_during_call():
        stopped = asyncio.Event()
        running = asyncio.Event()

        async def wait_forever() -> None:
            running.set()
            try:
                await asyncio.Event().wait()
            finally:
                stopped.set()

        stream = Engine(ScriptedPlanner(ToolStep("wait_forever")), [wait_forever]).stream(RunRequest())
        await anext(stream)
        await running.wait()
        await stream.aclose()
        return await asyncio.wait_for(stopped.wait(), 30)

    assert asyncio.run(close_stream_during_call())


def test_engine_runs_requests_concurrently():
    engine = Engine(SymbolicPlanner([{"tool": "add"}]), [add])

    async def run_concurrently():
        return await asyncio.gather(*(engine.run(RunRequest(input={"a": number})) for number in range(50)))

    assert [envelope.output["result"] for envelope in asyncio.run(run_concurrently())] == list(range(1, 51))


def test_step_limit_ends_a_loop():
    run = run_engine(
        Engine(ScriptedPlanner(*(ToolStep("add", {"a": number}) for number in range(9))), [add], max_steps=3)
    )
    assert (run.envelope.stop_reason, len(run.started_tools)) == ("max_steps", 3)


def test_only_consecutive_rejections_count_towards_their_limit():
    invalid_step, valid_step = ToolStep("add"), ToolStep("add", {"a": 1})
    assert (
        run_engine(
            Engine(
                ScriptedPlanner(invalid_step, invalid_step, valid_step, invalid_step, invalid_step),
                [add],
                max_rejections=2,
            )
        ).envelope.error
        is None
    )
    envelope = run_engine(
        Engine(ScriptedPlanner(invalid_step, invalid_step, invalid_step), [add], max_rejections=2)
    ).envelope
    assert envelope.stop_reason == "max_rejections"
    assert "tool_schema_error" in envelope.error


def test_timeout_fails_run_and_names_tool():
    async def sleep_long() -> None:
        await asyncio.sleep(600)

    envelope = run_engine(
        Engine(ScriptedPlanner(ToolStep("sleep_long")), [sleep_long], timeout_seconds=0.05)
    ).envelope
    assert envelope.stop_reason == "timeout"
    assert '"sleep_long"' in envelope.error


@pytest.mark.parametrize("plan", [lambda: 1 / 0, lambda: None, lambda: CompletionStep({"x": {1}})])
def test_broken_planner_fails_the_run(plan):
    class FaultyPlanner(Planner):
        async def propose(self, state):
            return plan()

    assert run_engine(Engine(FaultyPlanner())).envelope.stop_reason == "planner_error"


def test_unknown_tool_is_an_error_result_even_without_rules():
    run = run_engine(Engine(ScriptedPlanner(ToolStep("nothing")), evaluator=Evaluator([])))
    assert run.get_event_data("tool_result")[0]["error"] == "There is no such tool."


def test_two_tools_cannot_share_a_name():
    with pytest.raises(UsageError, match="Two tools"):
        Engine(MEMORY_PLANNER, [add, tool(lambda: 1, name="add")])


def test_request_rejects_nan():
    with pytest.raises(ValidationError, match=r'"a.b\[1\]" is NaN'):
        RunRequest(input={"a": {"b": [1, float("nan")]}})


def test_symbolic_run_loads_no_heavy_library():
    script = """
import asyncio, sys
from neuron_core import Engine, RunRequest, SymbolicPlanner
def add(a: int) -> int: return a + 1
print(asyncio.run(Engine(SymbolicPlanner([{"tool": "add"}]), [add]).run(RunRequest(input={"a": 1}))).output)
print({"celery", "redis", "openai", "httpx2", "jsonschema", "mcp", "z3"} & set(sys.modules))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert process.stdout.splitlines() == ["{'result': 2}", "set()"]
