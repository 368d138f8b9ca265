"""Tests of the validation of a run's input and a step's output, on one real worker."""

import pytest

from synapse_workers import InvalidInput, PayloadTooLarge
from tests.support.workflow_worker import run_named_workflow, serve_workflows

ROLES_MODULE = """
def return_value(payload):
    values = {"nan": float("nan"), "odd": object(), "text": "1", "huge": "a" * 5_000_000}
    return {"x": values[payload["kind"]]}
"""
WORKFLOWS = {
    "typed": """routes = ["give -> complete"]
        input = { kind = "string" }
        roles.give = { call = "roles:return_value", output = { x = "number" }, retries = 0 }""",
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with serve_workflows(tmp_path_factory.mktemp("payload_validation"), WORKFLOWS, ROLES_MODULE) as fleet:
        yield fleet


@pytest.mark.parametrize(
    ("kind", "expected_message"),
    [("nan", "NaN"), ("odd", "of type object"), ("text", "number"), ("huge", "limit")],
)
def test_invalid_output_fails_run_with_reason(fleet, kind, expected_message):
    assert expected_message in run_named_workflow(fleet, "typed", kind=kind).error


def test_invalid_input_is_rejected_at_submit(fleet):
    nested_payload = {}
    for _ in range(100):
        nested_payload = {"a": nested_payload}
    for payload, expected_message in [
        ({}, "kind"),
        ({"kind": "a", "n": float("inf")}, "Infinity"),
        (nested_payload, "nested"),
        ([], "object"),
    ]:
        with pytest.raises(InvalidInput, match=expected_message):
            fleet.client.submit(fleet.workflows["typed"], payload)
    with pytest.raises(PayloadTooLarge):
        fleet.client.submit(fleet.workflows["typed"], {"kind": "a" * 5_000_000})
