"""Rulebooks, fact schemas and fixtures for the tests of rulebooks and fact extraction."""

import asyncio
import json
from pathlib import Path

import pytest

from solvers import Rulebook
from tests.support.extraction_model import ScriptedExtractionModel

CASES = Path(__file__).parents[1] / "solvers" / "cases" / "rulebooks"
LEAVE = (CASES / "leave.toml").read_text()
"""The TOML text of a rulebook that decides whether an employee qualifies for leave."""
BAGGAGE_PATH = Path(__file__).parents[2] / "benchmarks" / "baggage" / "rulebook.toml"

# Fact schemas, as TOML values.
NUMBER, INTEGER, BOOLEAN = '"number"', '"integer"', '"boolean"'
DATE = '{ type = "string", format = "date" }'
CITIES = '{ enum = ["York", "New York", "Bogotá"] }'


def build_unit_schema(unit):
    """Return the TOML schema of a number in `unit`."""
    return f'{{ type = "number", unit = "{unit}" }}'


def build_rulebook(rule, require=(), extra_toml="", **facts):
    """Return the TOML text of a rulebook that decides one value, `result`.

    Args:
        rule: The expression that defines `result`.
        require: The requirements.
        extra_toml: Text to append after the definition of `result`.
        **facts: The TOML schema of each fact.
    """
    declarations = "\n".join(f"{name} = {schema}" for name, schema in facts.items())
    header = f'decides = ["result"]\nrequire = {json.dumps(list(require))}\n'
    return f"{header}[facts]\n{declarations}\n[define]\nresult = {json.dumps(rule)}\n{extra_toml}"


DAMAGED = build_rulebook("damaged", damaged='{ type = "boolean", ask = "Did the parcel arrive damaged?" }')


def extract_value(decide, name, schema, text, copied):
    """Return the fact's value from `text` if the model always replies `copied`, or None if it is unknown."""
    llm = ScriptedExtractionModel({name: copied}, answers={"": str(copied)})
    return decide(build_rulebook(name, **{name: schema}), text=text, llm=llm).values.get("result")


@pytest.fixture
def write_rulebook(tmp_path):
    """Return a function that writes a rulebook and its sibling files. In a file's keyword, "_" stands for
    ".".
    """

    def write_files(toml, **sibling_files):
        for name, text in {"rules_toml": toml, **sibling_files}.items():
            (tmp_path / name.replace("_", ".")).write_text(text)
        return tmp_path / "rules.toml"

    return write_files


@pytest.fixture
def decide(write_rulebook):
    """Return a function that writes a rulebook, loads it and makes one decision."""

    def run_decision(toml, facts=None, *, sibling_files=None, text=None, **options):
        rulebook = Rulebook.load(write_rulebook(toml, **sibling_files or {}))
        return asyncio.run(rulebook.decide(text, facts=facts, **options))

    return run_decision
