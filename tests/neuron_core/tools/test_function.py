"""Functions as tools: schemas, argument conversion, exceptions, unusable results and timeouts."""

import asyncio
import contextvars
import dataclasses
import datetime
import functools
import itertools
import subprocess
import sys
import threading
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from neuron_core import BaseTool, Engine, SymbolicPlanner, UsageError, tool
from tests.support.engine_runs import get_tool_result, run_engine


class Address(BaseModel):
    city: str
    title: str = ""


@tool
def ship(
    to: Address,
    day: datetime.date,
    count: Annotated[int, Field(ge=1)],
    speed: Literal["slow", "fast"] = "slow",
    note: str | None = None,
) -> str:
    """Send a parcel.

    Args:
        day: When it leaves.
    """
    return f"{count} to {to.city} in {day.year}, {speed}"


def test_schema_comes_from_annotations_and_docstring():
    assert ship.description == "Send a parcel."
    assert ship.parameters["required"] == ["to", "day", "count"]
    fields = ship.parameters["properties"]
    assert list(fields["to"]["properties"]) == ["city", "title"]
    assert fields["day"] == {"type": "string", "format": "date", "description": "When it leaves."}
    assert fields["count"] == {"type": "integer", "minimum": 1}
    assert fields["speed"] == {"type": "string", "enum": ["slow", "fast"], "default": "slow"}


def test_arguments_arrive_as_their_annotated_types():
    valid_result = asyncio.run(ship.run(to={"city": "Oslo"}, day="2030-01-02", count=2.0))
    assert valid_result.output == "2 to Oslo in 2030, slow"
    assert '"day"' in asyncio.run(ship.run(to={"city": "Oslo"}, day="soon", count=2)).error


def test_tool_is_still_a_function():
    assert ship(Address(city="Rome"), datetime.date(2031, 1, 1), 1) == "1 to Rome in 2031, slow"


def test_parameters_may_have_any_name_or_kind():
    def list_arguments(
        first: int, /, self: int, schema: int, *, _hidden: int = 4, **extra_arguments: int
    ) -> list[int]:
        return [first, self, schema, _hidden, *extra_arguments.values()]

    assert asyncio.run(tool(list_arguments).run(first=1, self=2, schema=3, more=5)).output == [1, 2, 3, 4, 5]


def test_non_json_parameter_type_is_usage_error():
    def join_thread(thread: threading.Thread) -> None: ...

    with pytest.raises(UsageError, match='"join_thread" has a parameter'):
        Engine(SymbolicPlanner(), [join_thread])


def test_async_function_behind_sync_decorator_is_awaited():
    async def get_number() -> int:
        return 7

    assert get_tool_result(functools.wraps(get_number)(lambda: get_number()))["output"] == 7


def test_thread_sees_the_callers_context():
    variable = contextvars.ContextVar("variable")
    variable.set("mine")
    assert get_tool_result(lambda: variable.get())["output"] == "mine"


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("error", "expected_message"),
    [
        (KeyError("order"), "KeyError: 'order'"),
        (SystemExit(3), "sys.exit(3)"),
        (TimeoutError(), "TimeoutError"),
        (asyncio.CancelledError(), "CancelledError"),
        (StopIteration(), "StopIteration"),
        (OSError("no route to redis://ann:p@ss@db:6379"), "redis://ann:[hidden]@db:6379"),
    ],
)
def test_tool_exception_becomes_error_result(error, expected_message, is_async):
    def raise_sync() -> None:
        raise error

    async def raise_async() -> None:
        raise error

    assert expected_message in get_tool_result(raise_async if is_async else raise_sync)["error"]


def test_tool_class_that_exits_becomes_an_error_result():
    class ExitingTool(BaseTool):
        name = "exits"

        async def run(self, /, **arguments):
            sys.exit("bye")

    envelope = run_engine(Engine(SymbolicPlanner(call="exits"), [ExitingTool()])).envelope
    assert (envelope.stop_reason, "sys.exit('bye')" in envelope.error) == ("tool_error", True)


def make_cyclic_list():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("make_output", "expected_message"),
    [
        (lambda: {"cpu": [1.0, float("nan")]}, '"cpu[1]" is NaN'),
        (lambda: float("-inf"), "it is -Infinity"),
        (lambda: {"lock": threading.Event()}, '"lock" is of type Event'),
        (lambda: b"\xff", "of type bytes"),
        (lambda: (0 for _ in itertools.count()), "larger than the limit"),
        (lambda: {frozenset([1]): 3}, "key that is not a string"),
        (lambda: "\udcff", "not valid Unicode"),
        (lambda: 10**5000, "too long"),
        (lambda: "x" * 2_000_000, "larger than the limit of 1,048,576 bytes"),
        (lambda: [[0] * 1000] * 1_000_000, "larger than the limit"),
        (make_cyclic_list, "contains itself"),
    ],
)
def test_result_that_cannot_be_stored_is_a_clear_error(make_output, expected_message):
    result = get_tool_result(make_output)
    assert expected_message in result["error"]
    assert result["output"] is None


def test_models_dataclasses_and_tuples_become_json():
    point = dataclasses.make_dataclass("Point", ["xy"])((1, 2))
    output = get_tool_result(lambda: {1: point, "to": Address(city="Oslo")})["output"]
    assert output == {"1": {"xy": [1, 2]}, "to": {"city": "Oslo", "title": ""}}


def test_busy_loop_times_out_and_is_interrupted():
    stopped = threading.Event()

    def loop_until_stopped() -> None:
        try:
            while not stopped.wait(0.001):
                pass
        finally:
            stopped.set()

    assert "timed out after 0.5 s" in get_tool_result(loop_until_stopped, tool_timeout_seconds=0.5)["error"]
    assert stopped.wait(30)


def test_async_tool_that_swallows_its_cancellation_still_times_out():
    async def suppress_cancellation() -> None:
        try:
            await asyncio.sleep(600)
        except asyncio.CancelledError:
            await asyncio.sleep(600)

    assert "timed out" in get_tool_result(suppress_cancellation, tool_timeout_seconds=0.05)["error"]


def test_hung_tools_neither_starve_others_nor_keep_the_process_alive():
    script = """
import asyncio, time
from neuron_core import Engine, RunRequest, SymbolicPlanner
def hang(): time.sleep(3600)
def quick(): return 1
async def main():
    hung = Engine(SymbolicPlanner(call="hang"), [hang], tool_timeout_seconds=0.2)
    ended = await asyncio.gather(*(hung.run(RunRequest()) for _ in range(50)))
    print({envelope.stop_reason for envelope in ended})
    print((await Engine(SymbolicPlanner(call="quick"), [quick]).run(RunRequest())).output)
asyncio.run(main())
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (process.stdout.splitlines(), process.stderr) == (["{'tool_error'}", "{'result': 1}"], "")
