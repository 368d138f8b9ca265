"""Tools whose annotations are evaluated lazily (PEP 649) and use names that do not exist at run time."""

import asyncio
import importlib.util
import sys
import textwrap

import pytest

from neuron_core import UsageError, tool
from neuron_core.tools.function import build_payload_tool

IMPORTS = """
import functools
from typing import TYPE_CHECKING, Annotated, TypedDict, Unpack
from pydantic import Field
if TYPE_CHECKING:
    import datetime
    from collections.abc import Mapping
    from datetime import date
    from sqlite3 import Connection
    from stub_only_package import Receipt
"""
# Each defines `book`, which has one visible parameter, `day`, and returns its year.
BOOK_DEFINITIONS = {
    "parameter": "def book(day: date): return day.year",
    "string": "def book(day: 'date') -> 'Receipt': return day.year",
    "module attribute": "def book(day: datetime.date): return day.year",
    "union": "def book(day: date | None): return day.year",
    "annotated": "def book(day: Annotated[date, Field(description='The day.')]): return day.year",
    "async": "async def book(day: date): return day.year",
    "unimportable return type": "def book(day: date) -> Receipt: return day.year",
    "invalid return type": "def book(day: date) -> functools.missing[int]: return day.year",
    "hidden client": "def book(day: date, database: Connection | None = None): return day.year",
    "lazy import": """
        lazy from datetime import date as Day
        def book(day: Day) -> Receipt: return day.year
    """,
    "partial": """
        def book_in(database: Connection, day: date) -> Receipt: return day.year
        book = functools.partial(book_in, None)
    """,
    "method": """
        class Diary:
            def book(self, day: date) -> Receipt: return day.year
        book = Diary().book
    """,
    "partial method": """
        class Diary:
            def book_in(self, database: Connection, day: date) -> Receipt: return day.year
            __call__ = functools.partialmethod(book_in, None)
        book = Diary()
    """,
    "callable object": """
        class Diary:
            def __call__(self, day: date) -> Receipt: return day.year
        book = Diary()
    """,
    "forwarding decorator": """
        def get_year(day: date) -> Receipt: return day.year
        @functools.wraps(get_year)
        def book(*args, **kwargs): return get_year(*args, **kwargs)
    """,
    "injecting decorator": """
        def book_in(database: Connection, day: date) -> Receipt: return day.year
        @functools.wraps(book_in)
        def book(day): return book_in(None, day)
    """,
    "unpacked keywords": """
        class Options(TypedDict):
            day: date
        def book(**options: Unpack[Options]) -> Receipt: return options["day"].year
    """,
}


@pytest.fixture
def load_module(tmp_path, monkeypatch):
    """Return a function that imports `IMPORTS` and the given source as a module."""

    def load_source(source):
        path = tmp_path / "deferred_tools.py"
        path.write_text(IMPORTS + textwrap.dedent(source))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, path.stem, module)
        spec.loader.exec_module(module)
        return module

    return load_source


@pytest.mark.parametrize("source", BOOK_DEFINITIONS.values(), ids=BOOK_DEFINITIONS)
def test_argument_is_converted_to_type_checking_import(load_module, source):
    book = tool(load_module(source).book)
    assert list(book.parameters["properties"]) == ["day"]
    result = asyncio.run(book.run(day="2025-01-31"))
    assert (result.output, result.error) == (2025, None)


def test_required_parameter_of_unimportable_type_is_usage_error(load_module):
    module = load_module("def archive(receipt: Receipt): ...")
    with pytest.raises(UsageError, match='"archive" has a parameter, "receipt"'):
        _ = tool(module.archive).parameters


@pytest.mark.parametrize("annotation", ["Mapping[str, int]", "Receipt"])
def test_payload_function_gets_whole_payload(load_module, annotation):
    module = load_module(f"def total(payload: {annotation}) -> Receipt: return sum(payload.values())")
    assert asyncio.run(build_payload_tool(module.total).run(net=10, tax=2)).output == 12


def test_defaults_are_read_from_signature_with_undefined_names(load_module):
    module = load_module("def book(day: date, rooms: tuple[int, ...] = (1, 2)) -> Receipt: ...")
    prepared = tool(module.book).prepare_call({"day": "2025-01-31"})
    assert prepared.arguments.values == {"day": "2025-01-31", "rooms": [1, 2]}
