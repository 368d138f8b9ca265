"""Tests that common pydantic types reach a function unchanged from each position in a workflow."""

import json
import sys
from collections import deque
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, Flag, IntEnum, IntFlag, StrEnum
from fractions import Fraction
from ipaddress import IPv4Address
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Literal, NamedTuple, TypedDict
from uuid import UUID

import pytest
from pydantic import BaseModel, ConfigDict, Field, HttpUrl, RootModel, computed_field, create_model

from synapse_workers.testing import TestClient

Zone = IntEnum("Zone", "DOMESTIC EXPORT")
Color = StrEnum("Color", "RED BLUE")
Rate = Enum("Rate", {"LOW": 0.5, "HIGH": 1.5})
Level = Enum("Level", "LOW HIGH")
Access = Flag("Access", "READ WRITE")
Option = IntFlag("Option", list("ABCDEFGH"))


class Order(BaseModel):
    model_config = ConfigDict(extra="forbid")
    kind: Literal["order"] = "order"
    net: Decimal

    @computed_field
    @property
    def gross(self) -> Decimal:
        return self.net + 20


class Aliased(BaseModel):
    kind: Literal["aliased"] = "aliased"
    unit_price: Decimal = Field(alias="unitPrice")


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    day: date
    amount: Decimal
    pair: tuple[int, Zone]


class Tree(BaseModel):
    children: list[Tree] = []


@dataclass
class Point:
    x: Decimal


class Pair(NamedTuple):
    left: int
    right: Decimal


class Address(TypedDict):
    since: date


CASES = {
    "int enum keys": (dict[Zone, float], {Zone(1): 0.5}),
    "str enum keys": (dict[Color, Decimal], {Color.RED: Decimal("1.10")}),
    "plain enum keys": (dict[Level, int], {Level.HIGH: 1}),
    "literal keys": (dict[Literal[1, 2], int], {1: 1}),
    "int keys": (dict[Annotated[int, Field(gt=0)], Decimal], {1: Decimal("2.50")}),
    "date keys": (dict[date, Decimal], {date(2026, 1, 31): Decimal("2.50")}),
    "decimal keys": (dict[Decimal, int], {Decimal("0.19"): 1}),
    "bool keys": (dict[bool, int], {True: 1}),
    "float enum": (Rate, Rate.HIGH),
    "flag": (Access, Access.READ | Access.WRITE),
    "empty flag": (Access, Access(0)),
    "wide flag": (Option, Option.A | Option.H),
    "computed": (list[Order | None], [Order(net=Decimal("100.10"))]),
    "tagged union": (Annotated[Order | Aliased, Field(discriminator="kind")], Order(net=1)),
    "alias": (Aliased, Aliased(unitPrice=Decimal("1.10"))),
    "strict": (Strict, Strict(day=date(2026, 1, 31), amount=Decimal("1.10"), pair=(1, Zone(2)))),
    "recursive": (Tree | None, Tree(children=[Tree(children=[Tree()])])),
    "root model": (RootModel[list[Decimal]], RootModel[list[Decimal]]([Decimal("1.10")])),
    "dataclass": (Point, Point(Decimal("1.10"))),
    "named tuple": (Pair, Pair(1, Decimal("1.10"))),
    "typed dict": (Address, {"since": date(2026, 1, 31)}),
    "sets": (tuple[set[Color], frozenset[Decimal]], (set(Color), frozenset(map(Decimal, ("1.5", "2.5"))))),
    "deque": (deque[Decimal], deque([Decimal("1.10")])),
    "times": (
        tuple[datetime, time, timedelta],
        (datetime(2026, 1, 31, 10, tzinfo=UTC), time(9, 30), timedelta(days=1, seconds=5)),
    ),
    "text types": (
        tuple[UUID, HttpUrl, Path, IPv4Address, bytes],
        (UUID(int=1), HttpUrl("https://example.com"), Path("a/b"), IPv4Address("192.0.2.1"), b"text"),
    ),
    "numbers": (
        tuple[Decimal, Fraction, int],
        (Decimal("12345678901234567.89"), Fraction(1, 3), 2**70),
    ),
}
# Each has an approval, so that the value is stored, shown and compared before the call.
TAKE = 'roles.take = { call = "shop:take_model", approval = {} }'
POSITIONS = {
    "input": f'input = "shop:Box"\nroutes = ["take -> complete"]\n{TAKE}',
    "role input and keyword": """
        input = "shop:Box"
        routes = ["review -> take", "take -> complete"]
        roles.review = { rules = [{}], approval = {}, input = "shop:Box" }
        roles.take.call = "shop:take_field"
    """,
    "function output": f"""
        routes = ["make -> take", "take -> complete"]
        roles.make = {{ call = "shop:make", output = "shop:Box" }}
        {TAKE}
    """,
    "function result": """
        routes = ["make -> review", "review -> take", "take -> complete"]
        roles.make.call = "shop:make"
        roles.review = { rules = [{}], approval = {} }
        roles.take.call = "shop:take_model"
    """,
    "child": 'input = "shop:Box"\nroutes = ["take -> complete"]\nroles.take.workflow = "child.toml"',
    "model output": f"""
        routes = ["agent -> take", "take -> complete"]
        roles.agent = {{ prompt = "Read.", output = "shop:Box" }}
        {TAKE}
    """,
    "tool": """
        routes = ["agent -> complete"]
        roles.agent = { prompt = "Call.", tools = ["shop:take_field"], approval = { tools = ["take_field"] } }
    """,
}


@pytest.mark.parametrize("position", POSITIONS)
@pytest.mark.parametrize("case", CASES)
def test_type_reaches_function(write_project, monkeypatch, case, position):
    value_type, value = CASES[case]
    box_type, received = create_model("Box", value=value_type), []
    box = box_type(value=value)
    definitions = SimpleNamespace(Box=box_type, Value=value_type, box=box, received=received)
    monkeypatch.setitem(sys.modules, "shop_definitions", definitions)
    write_project(POSITIONS["input"], name="child")
    file = write_project(
        POSITIONS[position],
        shop="""
            from shop_definitions import Box, Value, box, received
            def make(): return box
            def take_model(box: Box): received.append(box.value)
            def take_field(*, value: Value): received.append(value)
        """,
    )
    text = box.model_dump_json(by_alias=True, round_trip=True)
    replies = {"model output": [text], "tool": [["take_field", json.loads(text)], "Done."]}.get(position)
    with TestClient(replies={"agent": replies} if replies else {}) as client:
        run_id = client.submit(file, json.loads(text))
        assert client.get(run_id).error is None
        client.approve(next(iter(client.runs(workflow="child"))).run_id if position == "child" else run_id)
        assert (client.get(run_id).error, received) == (None, [value])


def test_recursive_model_inside_any_of_is_validated(write_project):
    file = write_project(
        """
        input = { tree = { anyOf = [{ x-model = "trees:Tree" }, { type = "null" }] } }
        routes = ["count -> complete"]
        roles.count.rules = [{ when = "tree.children[0].children[0].size == 1" }]
        """,
        trees="""
            from pydantic import BaseModel
            class Tree(BaseModel):
                size: int = 1
                children: list[Tree] = []
        """,
    )
    with TestClient() as client:
        assert (
            client.get(client.submit(file, {"tree": {"children": [{"children": [{}]}]}})).status
            == "completed"
        )
