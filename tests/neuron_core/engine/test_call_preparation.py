"""Rules, duplicate detection, the idempotency key and the function all get one normalized value."""

import asyncio
import dataclasses
import itertools
from datetime import date
from decimal import Decimal
from typing import Annotated, TypedDict
from uuid import UUID, uuid4

import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, field_serializer

from neuron_core import (
    BaseTool,
    Engine,
    Evaluator,
    Host,
    PolicyRule,
    RunRequest,
    ToolResult,
    ToolStep,
    idempotency_key,
    tool,
)
from tests.support.engine_runs import ScriptedPlanner, run_engine


class AliasedOrder(BaseModel):
    model_config = ConfigDict(populate_by_name=True)
    total_amount: float = Field(0, alias="total")


class RenamedOrder(BaseModel):
    total_amount: float = Field(0, validation_alias="total", serialization_alias="sum", exclude=True)


class MaskedOrder(BaseModel):
    total: Annotated[float, AfterValidator(abs)]

    @field_serializer("total")
    def mask_total(self, _):
        return 0


class GeneratedOrder(BaseModel):
    total: Decimal = Field(default_factory=lambda: Decimal(9000))


class OrderDict(TypedDict):
    total_amount: Annotated[Decimal, Field(alias="total")]


@dataclasses.dataclass
class OrderRecord:
    total: float = dataclasses.field(default_factory=lambda: 9000)


@pytest.mark.parametrize(
    ("order_type", "order"),
    [
        (AliasedOrder, {"total_amount": 9000}),
        (RenamedOrder, {"total": 9000}),
        (MaskedOrder, {"total": -9000}),
        (GeneratedOrder, {}),
        (OrderDict, {"total": "9000"}),
        (OrderRecord, {}),
    ],
)
@pytest.mark.parametrize(("limit", "expected_tools"), [(8999, []), (9000, ["buy"])])
def test_policy_reads_the_value_that_the_function_gets(order_type, order, limit, expected_tools):
    def buy(order: order_type) -> str:
        return "ordered"

    evaluator = Evaluator.standard([PolicyRule("buy", require=f"order.total <= {limit}")])
    run = run_engine(Engine(ScriptedPlanner(ToolStep("buy", {"order": order})), [buy], evaluator))
    assert run.started_tools == expected_tools
    assert run.rejection_codes == ([] if expected_tools else ["policy_violation"])


class Options(BaseModel):
    currency: str = "EUR"
    request_id: UUID = Field(default_factory=uuid4)
    token: SecretStr = SecretStr("default-token")


def run_refunds(*changes, failure_count=1):
    """Call `refund` once for each of `changes`. Return the run, and each call's key and request id."""
    calls = []

    def refund(order: str, amount: Decimal, options: Options, payee: str = "", reason: str = "") -> str:
        calls.append((idempotency_key(), options.request_id))
        if len(calls) <= failure_count:
            raise TimeoutError("No response.")
        return "paid"

    arguments = {"order": "A-1", "amount": 5, "options": {}}
    steps = [ToolStep("refund", arguments | change) for change in changes]
    return run_engine(Engine(ScriptedPlanner(*steps), [refund])), calls


@pytest.mark.parametrize("change", [{}, {"amount": "5.00"}, {"options": {"currency": "EUR"}}])
def test_equal_call_is_redundant_however_it_is_spelled(change):
    run, calls = run_refunds({}, change, failure_count=0)
    assert (len(calls), run.rejection_codes) == (1, ["redundant_tool_call"])


@pytest.mark.parametrize(
    "change", [{"amount": "5"}, {"options": {"currency": "EUR"}}, {"reason": "It arrived damaged."}]
)
def test_retry_keeps_its_key_and_generated_defaults(change):
    first = {"reason": "Damaged"}
    run, calls = run_refunds(first, first | change, first)
    assert calls == [calls[0]] * 2
    assert run.rejection_codes == ["redundant_tool_call"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"order": "A-2"}),
        ({}, {"amount": "5.000000000000000000001"}),
        ({"payee": "Ann Lee"}, {"payee": "Bob Ray"}),
        ({"reason": "Item 1 is damaged"}, {"reason": "Item 2 is damaged"}),
    ],
)
def test_different_call_does_not_inherit_the_key_of_a_failed_one(first, second):
    _, calls = run_refunds(first, second)
    assert calls[0][0] != calls[1][0]


def test_call_with_another_comment_after_a_success_has_its_own_key():
    _, calls = run_refunds({"reason": "Damaged"}, {"reason": "Broken"}, {"reason": "Late"})
    assert calls[0][0] == calls[1][0] != calls[2][0]


@pytest.mark.parametrize("raises", [False, True])
def test_reworded_retry_of_unrepeatable_call_needs_approval(raises):
    @tool(repeatable=False)
    def refund(order: str, reason: str) -> ToolResult:
        if raises:
            raise TimeoutError
        return ToolResult(error="No response.", metadata={"interrupted": True})

    steps = [ToolStep("refund", {"order": "A-1", "reason": reason}) for reason in ("Damaged", "Broken")]
    run = run_engine(Engine(ScriptedPlanner(*steps), [refund]))
    assert (run.started_tools, run.envelope.stop_reason) == (["refund"], "unsafe_to_repeat")


class CrashingHost(Host):
    """Stores the events, and raises instead of storing a tool's result."""

    def __init__(self):
        self.events = []

    async def record(self, event):
        if event.type == "tool_result":
            raise ConnectionError
        self.events.append(event)


def test_resumed_call_gets_the_stored_values():
    rates, days, calls = itertools.count(2), itertools.count(1), []

    def pay(
        amount: Annotated[Decimal, AfterValidator(lambda amount: amount * next(rates))],
        options: Options,
        day: date = Field(default_factory=lambda: date(2030, 1, next(days))),  # noqa: B008
    ) -> str:
        calls.append((amount, options, day, idempotency_key()))
        return "paid"

    engine = Engine(ScriptedPlanner(ToolStep("pay", {"amount": "5.10", "options": {}})), [pay])
    request, host = RunRequest(), CrashingHost()
    with pytest.raises(ConnectionError):
        asyncio.run(engine.run(request, host=host))
    asyncio.run(engine.run(request, history=host.events))
    assert calls == [calls[0]] * 2
    assert calls[0][0] == Decimal("10.20")
    assert "default-token" not in repr(host.events)


def test_reworded_call_that_an_earlier_format_recorded_keeps_its_own_key():
    keys = []

    def refund(order: str, reason: str) -> str:
        keys.append(idempotency_key())
        raise TimeoutError

    async def collect_events(history=()):
        return [event async for event in engine.stream(RunRequest(run_id="run"), history=history)]

    steps = [ToolStep("refund", {"order": "A-1", "reason": reason}) for reason in ("Damaged", "Broken")]
    engine = Engine(ScriptedPlanner(*steps), [refund])
    history = asyncio.run(collect_events())[:5]
    del history[3].data["after_error"]
    asyncio.run(collect_events(history))
    assert keys[0] == keys[1] != keys[2]


def test_invalid_arguments_reach_neither_the_host_nor_the_function():
    def reject_amount(_):
        raise KeyError("no rate")

    def pay(amount: Annotated[int, AfterValidator(reject_amount)]) -> str:
        return "paid"

    planner = ScriptedPlanner(ToolStep("pay", {"amount": 1}))
    run = run_engine(Engine(planner, [pay]))
    assert run.started_tools == []
    assert [event.data["error"] for event in run.events if event.type == "tool_result"] == [
        "KeyError: 'no rate'"
    ]


def test_tool_with_its_own_schema_gets_its_valid_defaults():
    calls = []

    class SearchTool(BaseTool):
        name = "search"
        parameters = {  # noqa: RUF012
            "type": "object",
            "properties": {
                "limit": {"type": "integer", "default": 10},
                "offset": {"type": "integer", "default": "none"},
            },
        }

        async def run(self, /, **arguments):
            calls.append(arguments)
            return ToolResult("found")

    run_engine(Engine(ScriptedPlanner(ToolStep("search")), [SearchTool()]))
    assert calls == [{"limit": 10}]
