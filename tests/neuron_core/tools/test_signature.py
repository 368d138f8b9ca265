"""Reading the signatures of partials, decorated functions, methods and callable objects as tools."""

import asyncio
import dataclasses
import datetime
import decimal
import enum
import functools
import json
import pathlib
import threading
import time
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, NotRequired, TypedDict, Unpack

import pytest
from pydantic import BaseModel, ConfigDict

from neuron_core import Engine, Evaluator, PolicyRule, SymbolicPlanner, ToolStep, UsageError, tool
from neuron_core.tools.function import build_payload_tool
from tests.support.engine_runs import ScriptedPlanner, get_tool_result, run_engine

if TYPE_CHECKING:
    from decimal import Decimal

    from not_installed import Reply  # type: ignore[import-not-found]


def call_tool(source, **arguments):
    return asyncio.run(tool(source).run(**arguments))


def orders(query: str, tenant: str, api_key: str = "", **filters: str) -> str:
    """Search the orders.

    Args:
        query: What to look for,
            in the customer's words.
    """
    return f"{query} of {tenant}"


def wrap_passthrough(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


ACME_ORDERS = functools.partial(orders, tenant="acme", api_key="made-up-key")


@pytest.mark.parametrize(
    "bound",
    [
        ACME_ORDERS,
        wrap_passthrough(ACME_ORDERS),
        functools.update_wrapper(functools.partial(ACME_ORDERS), orders),
        functools.partial(wrap_passthrough(functools.partial(orders, api_key="made-up-key")), tenant="acme"),
        functools.partial(tool(orders), tenant="acme", api_key="made-up-key"),
    ],
    ids=["plain", "decorated", "named", "nested", "of a tool"],
)
def test_bound_arguments_are_neither_shown_nor_settable(bound):
    function_tool = tool(bound)
    assert (function_tool.name, function_tool.description) == ("orders", "Search the orders.")
    assert function_tool.parameters["properties"] == {
        "query": {"type": "string", "description": "What to look for, in the customer's words."}
    }
    assert call_tool(function_tool, query="lamp").output == "lamp of acme"
    assert '"tenant" cannot be set' in call_tool(function_tool, query="lamp", tenant="globex").error


def test_tool_stays_unsafe_to_repeat_when_it_is_bound_or_renamed():
    unsafe = tool(orders, repeatable=False)
    assert not tool(functools.partial(unsafe, tenant="acme")).repeatable
    assert not tool(unsafe, name="other").repeatable


def inject_tenant(function):
    @functools.wraps(function)
    def call_with_tenant(day):
        return function("acme", day)

    return call_with_tenant


def get_sales(tenant: str, day: datetime.date):
    return [tenant, day.year]


@pytest.mark.parametrize(
    "decorated",
    [
        inject_tenant(get_sales),
        wrap_passthrough(inject_tenant(get_sales)),
        wrap_passthrough(functools.wraps(get_sales)(functools.partial(get_sales, "acme"))),
    ],
)
def test_argument_injected_by_decorator_is_hidden(decorated):
    assert list(tool(decorated).parameters["properties"]) == ["day"]
    assert call_tool(decorated, day="2025-01-31").output == ["acme", 2025]


def test_self_or_class_parameter_is_usage_error():
    class Shop:
        def find_order(self, query: str): ...

        def create_item(self, kind: type[int]): ...

    with pytest.raises(UsageError, match="method of a class"):
        Engine(ScriptedPlanner(), [Shop.find_order])
    with pytest.raises(UsageError, match='"kind", whose type cannot be described'):
        Engine(ScriptedPlanner(), [Shop().create_item])


def test_function_beside_its_partial_does_not_keep_the_shared_name():
    assert list(Engine(ScriptedPlanner(), [orders, ACME_ORDERS]).tools) == ["orders_1", "orders_2"]


def test_one_function_bound_twice_gives_two_tools_and_a_policy_must_name_one():
    tools = [functools.partial(orders, tenant=tenant) for tenant in ("acme", "globex")]
    step = ToolStep("orders_2", {"query": "lamp"})
    assert (
        run_engine(Engine(ScriptedPlanner(step), tools)).get_event_data("tool_result")[0]["output"]
        == "lamp of globex"
    )
    guarded_engine = Engine(
        ScriptedPlanner(step), tools, Evaluator.standard([PolicyRule("orders", require="false")])
    )
    assert run_engine(guarded_engine).envelope.stop_reason == "rule_error"


class Line(TypedDict):
    sku: str
    count: NotRequired[int]


def test_unpacked_keywords_are_the_tools_arguments():
    def add_line(**line: Unpack[Line]):
        return line

    schema = tool(add_line).parameters
    assert (list(schema["properties"]), schema["required"]) == (["sku", "count"], ["sku"])
    assert list(tool(functools.partial(add_line, sku="A")).parameters["properties"]) == ["count"]
    assert '"count"' in call_tool(add_line, sku="A", count="many").error


def test_decorated_method_binds_to_instance():
    class Shop:
        search = tool(orders)

        def __init__(self, tenant):
            self.tenant = tenant

        @tool(repeatable=False)
        def refund(self, order: str):
            return f"{order} of {self.tenant}"

    shop = Shop("acme")
    assert (list(shop.refund.parameters["properties"]), shop.refund.repeatable) == (["order"], False)
    assert call_tool(shop.refund, order="A1").output == shop.refund("A1") == "A1 of acme"
    assert shop.search("lamp", "globex") == "lamp of globex"


def test_invalid_partial_error_omits_bound_values():
    with pytest.raises(UsageError, match="unexpected keyword argument 'kee'") as raised:
        _ = tool(functools.partial(wrap_passthrough, kee="made-up-key")).parameters
    assert "made-up-key" not in str(raised.value)


def test_result_may_be_keyed_by_tuples():
    assert get_tool_result(lambda: {("Oslo", datetime.date(2025, 1, 2)): 3})["output"] == {
        "Oslo,2025-01-02": 3
    }


class Slot(BaseModel):
    model_config = ConfigDict(strict=True)

    day: datetime.date


def test_common_annotations_are_described_and_converted():
    def create_quote(
        price: Decimal,
        lines: list[Line] | None,
        slot: Slot,
        note: Annotated[str, "For the driver."] = "",
        rate: float = 0.5,
        clock: Callable[[], float] = time.time,
    ) -> Reply:
        return [type(price).__name__, lines, slot.day.year]

    fields = tool(create_quote).parameters["properties"]
    assert list(fields) == ["price", "lines", "slot", "note", "rate"]
    assert (fields["note"]["description"], fields["rate"]["default"]) == ("For the driver.", 0.5)
    assert fields["lines"]["anyOf"][0]["items"]["required"] == ["sku"]
    result = call_tool(create_quote, price="1.10", lines=[{"sku": "a"}], slot={"day": "2030-01-02"})
    assert result.output == ["Decimal", [{"sku": "a"}], 2030]


def test_default_of_none_allows_null():
    def list_page(limit: int = None):  # noqa: RUF013
        return [limit]

    assert call_tool(list_page, limit=None).output == [None]


def test_parameter_of_an_unknown_type_is_named():
    def send_answer(to: Reply) -> None: ...

    with pytest.raises(UsageError, match=r"\"to\".*'Reply' is not defined"):
        Engine(SymbolicPlanner(), [send_answer])


@dataclasses.dataclass
class Shipment:
    day: datetime.date


@pytest.mark.parametrize("model", [Slot, Shipment])
def test_whole_payload_arrives_as_the_model_that_the_function_names(model):
    def get_year(payload):
        return payload.day.year

    get_year.__annotations__["payload"] = model.__name__
    assert call_tool(build_payload_tool(get_year), day="2030-01-02", more=1).output == 2030
    assert '"day"' in call_tool(build_payload_tool(get_year), day="soon").error


@pytest.mark.parametrize(
    ("annotation", "argument", "expected_repr"),
    [
        ("Decimal", 1.1, "Decimal('1.1')"),
        (datetime.date | None, "2030-01-02", "datetime.date(2030, 1, 2)"),
        (uuid.UUID, "0" * 32, repr(uuid.UUID(int=0))),
        (Literal["a", 1], "a", "'a'"),
        (enum.Enum("Size", ["small"]), 1, "<Size.small: 1>"),
        (list[dict], [{}], "[{}]"),
        (Annotated[int, "how many"], 1, "1"),
        *(
            (object_type, 1, "{'value': 1}")
            for object_type in (dict, dict[str, int] | None, Any, object, "Unknown")
        ),
    ],
)
def test_single_non_object_parameter_is_filled_by_name(annotation, argument, expected_repr):
    def format_value(value):
        return repr(value)

    format_value.__annotations__["value"] = annotation
    assert call_tool(build_payload_tool(format_value), value=argument).output == expected_repr


def test_pydantic_serializable_output_is_converted():
    result = {
        "at": datetime.datetime(2025, 1, 2),
        "total": decimal.Decimal("19.90"),
        "id": uuid.UUID(int=0),
        "tags": {"b", "a"},
        "file": pathlib.PurePosixPath("a/b"),
        "by_day": {datetime.date(2025, 1, 2): b"ok"},
        "keys": {"k": 1}.keys(),
    }
    assert json.dumps(list(get_tool_result(lambda: result)["output"].values())) == json.dumps(
        [
            "2025-01-02T00:00:00",
            "19.90",
            str(uuid.UUID(int=0)),
            ["a", "b"],
            "a/b",
            {"2025-01-02": "ok"},
            ["k"],
        ]
    )
    assert get_tool_result(lambda: (n for n in range(3)))["output"] == [0, 1, 2]

    async def yield_pages():
        yield "first"

    assert get_tool_result(yield_pages)["output"] == ["first"]


@pytest.mark.parametrize("result", [threading.Event, lambda: (1 / count for count in (1, 0))])
def test_call_whose_result_is_unusable_is_not_made_again(result):
    send = tool(lambda: result(), name="send")
    run = run_engine(Engine(ScriptedPlanner(ToolStep("send"), ToolStep("send")), [send]))
    assert (run.started_tools, run.rejection_codes) == (["send"], ["redundant_tool_call"])
    assert run_engine(Engine(SymbolicPlanner(call="send"), [send])).envelope.stop_reason == "unusable_result"


def _search(self, query: str, tenant: str = "none", key: str = "none") -> str:
    return tenant


@functools.wraps(_search)
def _search_acme(self, query: str) -> str:
    return _search(self, query, "acme", "made-up-key")


@pytest.mark.parametrize(
    "method", [functools.partialmethod(_search, tenant="acme", key="made-up-key"), _search_acme]
)
def test_bound_arguments_of_callable_object_are_hidden(method):
    function_tool = tool(type("Shop", (), {"__call__": method})())
    assert (function_tool.name, list(function_tool.parameters["properties"])) == ("Shop", ["query"])
    assert call_tool(function_tool, query="lamp").output == "acme"
    assert call_tool(function_tool, query="lamp", tenant="globex").error
