"""Runs the examples in the pages on workflows, waits, checking, guarantees and the client."""

import json
import re
from typing import get_args

from pydantic import BaseModel

from synapse_workers import Workflow, load_workflow
from synapse_workers.check import check_workflow
from tests.support.docs_pages import DOCS_DIRECTORY, find_code_blocks
from tests.support.fleet import wait_until
from tests.support.scripted_model import ScriptedModel, make_tool_call_reply

REFERENCE = (DOCS_DIRECTORY / "workflows.md").read_text() + (DOCS_DIRECTORY / "waits.md").read_text()


def parse_directives(text):
    """Return (directive, JSON text) for each comment in `text` that scripts an example's run."""
    return re.findall(r"^# (input|output|model|signal|approve|deny): +(.*)", text, re.MULTILINE)


def test_every_example_passes_check_and_produces_documented_output(fleet):
    fleet.write_file("roles.py", "\n\n".join(find_code_blocks(REFERENCE, "python")))
    texts = find_code_blocks(REFERENCE, "toml")
    workflows = [load_workflow(fleet.write_file(text.split()[1], text)) for text in texts]
    replies = [json.loads(value) for key, value in parse_directives(REFERENCE) if key == "model"]
    with ScriptedModel(
        [make_tool_call_reply(reply) if isinstance(reply, list) else reply for reply in replies]
    ) as model:
        fleet.start_worker(*workflows, check=True, **model.env)
        for workflow, text in zip(workflows, texts, strict=True):
            assert check_workflow(workflow).findings == ()
            assert parse_directives(text)[-1][0] == "output"
            for key, value in parse_directives(text):
                if key == "input":
                    run_id = fleet.client.submit(workflow, json.loads(value))
                elif key == "signal":
                    fleet.client.signal(workflow, *json.loads(value))
                elif key in ("approve", "deny"):
                    wait_until(lambda run_id=run_id: fleet.client.get(run_id).status == "waiting")
                    getattr(fleet.client, key)(run_id, **json.loads(value))
                elif key == "output":
                    run = fleet.client.wait(run_id, timeout=90)
                    assert (run.error, run.output) == (None, json.loads(value)), workflow.name
        assert "credit requires" in json.dumps(model.requests[-1])


def iterate_toml_keys(model_class):
    for name, field in model_class.model_fields.items():
        yield field.alias or name
        for nested_type in (field.annotation, *get_args(field.annotation)):
            if (
                isinstance(nested_type, type)
                and issubclass(nested_type, BaseModel)
                and name not in ("routes", "children")
            ):
                yield from iterate_toml_keys(nested_type)


def test_reference_documents_every_key():
    assert [key for key in iterate_toml_keys(Workflow) if f"`{key}`" not in REFERENCE] == [
        "child_names",
        "children",
        "path",
    ]


def test_checking_page_matches_command_output(embedded):
    page = (DOCS_DIRECTORY / "checking.md").read_text()
    embedded.write_file("fees.toml", find_code_blocks(page, "toml")[0])
    command, expected_output = find_code_blocks(page, "console")[0].split("\n", 1)
    result = embedded.run_command(*command.split()[2:])
    assert (result.returncode, result.stdout) == (1, expected_output)

    documented_report, report = (
        json.loads(find_code_blocks(page, "json")[0]),
        json.loads(embedded.run_command("check", "fees.toml", "--json").stdout),
    )
    report["findings"][0]["message"] = "..."
    assert report == documented_report


def test_guarantees_page_matches_command_output(embedded):
    page = (DOCS_DIRECTORY / "guarantees.md").read_text()
    embedded.write_file("payout.toml", find_code_blocks(page, "toml")[0])
    command, expected_output = find_code_blocks(page, "console")[0].split("\n", 1)
    assert embedded.run_command(*command.split()[2:]).stdout == expected_output


def test_client_example_runs(embedded):
    embedded.write_file("expenses.toml", find_code_blocks(REFERENCE, "toml")[0])
    embedded.write_file("roles.py", find_code_blocks(REFERENCE, "python")[0])
    result = embedded.run_command(
        "-c", find_code_blocks((DOCS_DIRECTORY / "client.md").read_text(), "python")[0], program="python"
    )
    assert result.stdout.splitlines()[-1] == "completed {'note': '250 needs a receipt'}", result.stderr
