"""A workflow file keeps the version hash and the stored JSON that each release gave it."""

import json
from pathlib import Path

import pytest

from synapse_workers import Workflow, load_workflow
from tests.support.stored_formats import WORKFLOWS_DIRECTORY

VERSIONS = {
    path.stem: json.loads(path.read_text())
    for path in sorted(Path(__file__).with_name("versions").glob("*.json"))
}


@pytest.mark.parametrize(
    ("release", "file_name"),
    [(release, file_name) for release in VERSIONS for file_name in VERSIONS[release]],
)
def test_workflow_keeps_version_and_stored_form(release, file_name):
    expected = VERSIONS[release][file_name]
    for workflow in (
        load_workflow(WORKFLOWS_DIRECTORY / file_name),
        Workflow.model_validate_json(expected["stored"]),
    ):
        assert {"version": workflow.version, "stored": workflow.stored_json} == expected
