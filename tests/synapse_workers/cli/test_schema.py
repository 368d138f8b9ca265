"""Tests of `synapse schema`, against the project's own workflows and rulebooks."""

import json
import tomllib
from functools import cache

import jsonschema_rs
import pytest
from click.testing import CliRunner

from synapse_workers.cli import synapse
from tests.support.docs_pages import DOCS_DIRECTORY, find_code_blocks

ROOT = DOCS_DIRECTORY.parent
WORKFLOW = 'routes = ["a -> complete"]\n{}\n[roles.a]\n{}'
RULEBOOK = 'decides = "a"\n{}'


@cache
def get_schema(kind):
    return json.loads(CliRunner().invoke(synapse, ["schema", kind], catch_exceptions=False).stdout)


def find_errors(kind, data):
    validator = jsonschema_rs.validator_for(get_schema(kind))
    return [error.message for error in validator.iter_errors(json.loads(json.dumps(data, default=str)))]


def iterate_documents():
    for directory in (
        "examples",
        "benchmarks",
        "lantern",
        "synapse_workers",
        "tests/solvers/cases/rulebooks",
    ):
        yield from ((path, path.read_text()) for path in (ROOT / directory).rglob("*.toml"))
    # The blocks on Lantern's page are its configuration file.
    for page in {*DOCS_DIRECTORY.glob("*.md"), ROOT / "README.md"} - {DOCS_DIRECTORY / "lantern.md"}:
        yield from ((page, block) for block in find_code_blocks(page.read_text(), "toml"))


def test_every_example_and_documented_block_is_valid():
    kinds = []
    for path, text in iterate_documents():
        data = tomllib.loads(text)
        if "project" in data:  # A pyproject.toml.
            continue
        # A block may be a fragment of a file, without the required keys.
        if data.keys() & {"decides", "facts", "define", "tables", "decision_tables"}:
            kind, required = "rulebook", {"decides": "a"}
        else:
            kind, required = "workflow", {"routes": [], "roles": {"a": {}}}
        assert find_errors(kind, required | data) == [], (path, text)
        kinds.append(kind)
    assert kinds.count("workflow") > 20
    assert kinds.count("rulebook") > 3


@pytest.mark.parametrize(
    ("top_level", "role"),
    [
        ('schedule = "5m"', 'for_each = "items"\napproval = true\ntimeout = "1h 30m"'),
        ("schedule = 60", 'rulebook = "rules.toml"\ncarry = true'),
        ('input = "models:Invoice"', 'wait = { signals = ["paid"] }'),
        ('input = { type = "string", tags = ["string"] }', 'wait = { signals = { paid = "number" } }'),
        ('input = { a = { type = "string", x-note = 1 } }', "wait = { for = 5 }"),
    ],
)
def test_shorthands_are_valid(top_level, role):
    assert find_errors("workflow", tomllib.loads(WORKFLOW.format(top_level, role))) == []


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("workflow", WORKFLOW.format('shedule = "5m"', "")),
        ("workflow", WORKFLOW.format("children = {}", "")),
        ("workflow", WORKFLOW.format('input = { a = "strng" }', "")),
        ("workflow", WORKFLOW.format('input = { a = { type = "string", minLenght = 1 } }', "")),
        ("workflow", WORKFLOW.format("", 'promt = "Hi"')),
        ("workflow", WORKFLOW.format("", 'timeout = "soon"')),
        ("workflow", WORKFLOW.format("", "approval = { timout = 5 }")),
        ("workflow", WORKFLOW.format("", 'rules = [{ wen = "true" }]')),
        ("workflow", WORKFLOW.format("", '[roles."a b"]')),
        ("rulebook", RULEBOOK.format('decision_tables.a = { file = "a.csv", hit_polcy = "first" }')),
        ("rulebook", RULEBOOK.format('decision_tables.a = { file = "a.csv", hit_policy = "frist" }')),
        ("rulebook", RULEBOOK.format('requires = "a"')),
        ("rulebook", RULEBOOK.format('facts = { a = { type = "number", aks = "How many?" } }')),
    ],
)
def test_misspelled_key_or_invalid_value_is_rejected(kind, text):
    assert len(find_errors(kind, tomllib.loads(text))) == 1


@pytest.mark.parametrize("kind", ["workflow", "rulebook"])
def test_every_key_has_a_description(kind):
    schema = get_schema(kind)
    assert jsonschema_rs.meta.is_valid(schema)
    assert [
        (name, key)
        for name, model in {kind: schema, **schema["$defs"]}.items()
        for variant in model.get("anyOf", [model])
        for key, field in variant.get("properties", {}).items()
        if name != "Schema" and not field.get("description")
    ] == []


def test_init_refers_to_a_schema_that_accepts_its_workflow(tmp_path):
    CliRunner().invoke(synapse, ["init", str(tmp_path)], catch_exceptions=False)
    text = (tmp_path / "workflow.toml").read_text()
    directive, schema_path = text.splitlines()[0].split()
    assert directive == "#:schema"
    assert jsonschema_rs.is_valid(json.loads((tmp_path / schema_path).read_text()), tomllib.loads(text))
