"""The location and traceback that are recorded for an exception in the user's code."""

import inspect
import json

import pytest
from pydantic import TypeAdapter

from neuron_core import Engine, Evaluator, SymbolicPlanner
from neuron_core.engine.event_formatter import format_event
from tests.support.engine_runs import run_engine, run_with_scripted_model
from tests.support.scripted_model import make_text_reply, make_tool_call_reply


def raise_key_error():
    return {}["missing"]


async def raise_in_coroutine():
    return 1 / 0


def raise_in_helper():
    return raise_key_error()


def raise_in_standard_library():
    return json.loads("{")


def raise_in_third_party_library():
    return TypeAdapter(int).validate_python("many")


def recurse_forever():
    return recurse_forever()


def raise_oversized_error():
    raise ValueError("postgres://app:" + "hunter2" + "@db \ud800" + "x" * 1_000_000)


def raise_chained_error():
    try:
        raise_key_error()
    except KeyError as error:
        raise LookupError("no such order") from error


def get_last_line_location(function):
    lines, first_line_number = inspect.getsourcelines(function)
    return f"test_tracebacks.py:{first_line_number + len(lines) - 1}"


def get_failed_result_event(function):
    host = run_engine(Engine(SymbolicPlanner(call=function.__name__), [function], max_result_bytes=100))
    assert host.envelope.stop_reason == "tool_error"
    return next(event for event in host.events if event.type == "tool_result")


@pytest.mark.parametrize(
    "function",
    [
        raise_key_error,
        raise_in_coroutine,
        raise_in_helper,
        raise_in_standard_library,
        raise_in_third_party_library,
        recurse_forever,
    ],
)
def test_location_is_innermost_user_frame(function):
    event, location = (
        get_failed_result_event(function),
        get_last_line_location(raise_key_error if function is raise_in_helper else function),
    )
    assert event.data["metadata"]["place"] == location
    assert event.data["metadata"]["traceback"].splitlines()[1].endswith(f"in {function.__name__}")
    assert format_event(event)[0].endswith(f"See {location}.")


def test_traceback_keeps_the_cause():
    traceback_text = get_failed_result_event(raise_chained_error).data["metadata"]["traceback"]
    assert "KeyError: 'missing'" in traceback_text and traceback_text.endswith("LookupError: no such order")


def test_traceback_is_bounded_and_hides_passwords():
    traceback_text = get_failed_result_event(raise_oversized_error).data["metadata"]["traceback"]
    assert len(traceback_text.encode()) < 10_000 and "postgres://app:[hidden]@db" in traceback_text


def test_model_gets_error_without_traceback():
    request_json = json.dumps(
        run_with_scripted_model(
            [make_tool_call_reply(("raise_key_error", {})), make_text_reply("Sorry.")], [raise_key_error]
        ).requests
    )
    assert "KeyError" in request_json and "test_tracebacks" not in request_json


def test_rule_exception_reports_its_location():
    engine = Engine(SymbolicPlanner([{}]), [], Evaluator.standard([lambda step, state: raise_key_error()]))
    assert run_engine(engine).envelope.error.endswith(f"See {get_last_line_location(raise_key_error)}.")
