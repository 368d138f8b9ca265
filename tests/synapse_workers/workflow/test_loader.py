"""Tests of reading workflow files: accepted syntax, and the line and hint of each error."""

import subprocess
import sys
from pathlib import Path

import pytest

from neuron_core.errors import UsageError
from synapse_workers.loading import load_workflow
from synapse_workers.workflow.definition import Workflow

CASES_DIRECTORY = Path(__file__).parents[1] / "cases" / "workflows"
VALID_WORKFLOW = """
name = "w"
schedule = 60
input = { n = "number" }
routes = ["a -> b [when=big]", "b -> complete"]

[roles.a]
rules = [{ when = "n > 1", outcome = "big" }]

[roles.b]
call = "never_imported:f"
"""


@pytest.fixture
def load_text(tmp_path, monkeypatch):
    """Return a function that writes a workflow's text to the working directory and loads it."""
    monkeypatch.chdir(tmp_path)

    def write_and_load(text, name="w.toml", encoding="utf-8"):
        Path(name).write_bytes(text.encode(encoding))
        return load_workflow(name)

    return write_and_load


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("a -> b [when=big]", "a->b[when=big]"),
        ("a -> b [when=big]", " a  →  b [ when = 'big' ] "),
        ('["a -> b [when=big]", "b -> complete"]', '"""\n  a -> b [when=big], # why\n\n  b -> complete\n"""'),
        ("60", '"1 min"'),
        ("60", '"60s"'),
        ('{ n = "number" }', '{\n  n = "number",\n}'),
        ('{ n = "number" }', '{ type = "object", properties = { n = "number" }, required = ["n"] }'),
        ('name = "w"', ""),
        ("\n", "\r\n"),
    ],
)
def test_equivalent_syntax_gives_same_version(load_text, old, new):
    assert (
        load_text(VALID_WORKFLOW.replace(old, new), encoding="utf-16").version
        == load_text(VALID_WORKFLOW).version
    )


@pytest.mark.parametrize(
    ("old", "new", "line", "expected_message"),
    [
        ("schedule", "shedule", 3, 'Did you mean "schedule"?'),
        ("routes", "route", 5, 'Did you mean "routes"?'),
        ("outcome", "outcom", 8, 'Did you mean "outcome"?'),
        ("[roles.b]", '[roles.b]\nschedule = "1s"', 11, "move it above"),
        ("60", '"soon"', 3, "not a duration"),
        ("60", "15s", 3, "Put text in quotes"),
        ("60", "2025-01-31 09:00:00", 3, "in quotes"),
        ("60", "nan", 3, "not a finite number"),
        ('"number"', '"float"', 4, 'Did you mean "number"?'),
        ('"number"', '{ type = "number", minimun = 1 }', 4, 'Did you mean "minimum"?'),
        ('"number"', '{ "$ref" = "https://example.com/n" }', 4, "not in this schema"),
        ('"number"', '{ type = "string", pattern = "(" }', 4, "regular expression"),
        ("b -> complete", "b > complete", 5, "not a route"),
        ("b -> complete", "b -> compelte", 5, 'Did you mean "complete"?'),
        ('["a -> b [when=big]", "b -> complete"]', '"""\na -> b\n# c\nb -> c\n"""', 8, "unknown_role"),
        ("n > 1", "n = 1", 8, 'Write "=="'),
        ('"n > 1"', "“n > 1”", 8, "straight quotes"),
        ("rules = [{", 'planner_mode = "symbolc"\nrules = [{', 8, 'Did you mean "symbolic"?'),
        ('call = "never_imported:f"', "", 10, "does nothing"),
        ("never_imported:f", "tools.py:f", 11, "not module:function"),
        ("[roles.b]", '[roles.b]\nprompt = "Hello"', 12, "is for symbolic roles"),
        ("[roles.b]", '[roles.b]\ntools = ["read_fiel"]', 11, 'Did you mean "read_file"?'),
        ("[roles.b]", '[roles.b]\ntools = ["mcp:shop"]', 11, "no [mcp.shop] table"),
        ("[roles.b]", '[roles.b]\ntools = ["m:refund"]\npolicies = [{ tool = "refnud" }]', 12, '"refund"?'),
        ("[roles.b]", "[roles.b]\ncarry = 3", 11, "true, or a list"),
        ("[roles.b]", "[roles.complete]", 10, "Rename"),
        ("[roles.b]", '[roles.c]\nsolve = { backend = "minizink" }\n[roles.b]', 11, '"minizinc"?'),
        (
            'rules = [{ when = "n > 1", outcome = "big" }]',
            '[[roles."a".rules]]\n[[roles.a.rules]]\nwen = "n"',
            10,
            '"when"?',
        ),
    ],
)
def test_error_gets_one_message_with_line_and_hint(load_text, old, new, line, expected_message):
    with pytest.raises(UsageError) as error:
        load_text(VALID_WORKFLOW.replace(old, new))
    assert str(error.value).startswith(f"w.toml:{line}: ")
    assert str(error.value).count("w.toml:") == 1
    assert expected_message in str(error.value)


def test_field_names_may_equal_schema_keywords(load_text):
    fields = 'type = "string", n = "number", items = [{ type = "string", id = "integer" }], title = "string"'
    workflow = load_text(VALID_WORKFLOW.replace('n = "number"', fields))
    assert workflow.input["required"] == ["type", "n", "items", "title"]
    assert workflow.input["properties"]["items"]["items"]["required"] == ["type", "id"]
    assert Workflow.model_validate_json(workflow.stored_json).stored_json == workflow.stored_json


@pytest.mark.parametrize("other", ["description", "title", "format", "items"])
def test_nested_table_of_type_names_declares_fields(load_text, other):
    workflow = load_text(
        VALID_WORKFLOW.replace('n = "number"', f'n = "number", e = {{ type = "string", {other} = "string" }}')
    )
    assert workflow.input["properties"]["e"]["required"] == ["type", other]


def test_condition_may_read_undeclared_field(load_text):
    assert load_text(VALID_WORKFLOW.replace("n > 1", "extra > 1")).roles["a"].rules[0].when == "extra > 1"


def test_file_stem_becomes_valid_name(load_text):
    assert load_text(VALID_WORKFLOW.replace('name = "w"', ""), "my flow (2).toml").name == "my-flow-2"


def test_installed_workflow_loads_by_name_and_missing_file_gets_suggestion(load_text):
    load_text(VALID_WORKFLOW, "triage.toml")
    assert load_workflow("lantern").name == "lantern"
    with pytest.raises(UsageError, match=r'Did you mean "triage\.toml"'):
        load_workflow("triage")


def test_load_rejects_only_structural_errors_and_does_not_import_z3():
    script = """
import sys, pathlib
from neuron_core.errors import UsageError
from synapse_workers import load_workflow
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    try:
        load_workflow(path)
    except UsageError:
        print(path.stem)
print("z3" in sys.modules)
"""
    stdout = subprocess.check_output([sys.executable, "-c", script, CASES_DIRECTORY], text=True)
    assert stdout.split() == ["cycle", "dead_end", "misspelt_field", "misspelt_role", "False"]
