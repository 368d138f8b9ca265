"""Tests that schemas, the checker and real runs agree on dates."""

import json

import pytest
from pydantic import AwareDatetime, BaseModel, NaiveDatetime

from neuron_core.conditions import parse_expression
from neuron_core.schema.pydantic_models import SchemaMismatchError, build_model_schema, validate_and_normalize
from synapse_workers import InvalidInput, Workflow
from synapse_workers.check import check_workflow
from synapse_workers.testing import TestClient
from tests.support.checked_workflows import list_findings, make_rules_role

DATE, INSTANT = {"type": "string", "format": "date"}, {"type": "string", "format": "date-time"}


class Shift(BaseModel):
    start: AwareDatetime
    local_end: NaiveDatetime


def make_gate_workflow(condition, left, right):
    roles = {"gate": make_rules_role(condition, None)}
    return Workflow(name="w", input={"x": left, "y": right}, routes=["gate -> complete"], roles=roles)


@pytest.mark.parametrize(
    ("condition", "left", "right"),
    [
        ("x <= y", INSTANT, INSTANT),
        ("years_between(x, y) >= 18", DATE, INSTANT),
        ("date(y) <= add_days(x, 30) or x == '2025-01-31'", DATE, INSTANT),
        ("x == y or x < y", "string", "string"),
    ],
)
def test_comparable_dates_have_no_finding(condition, left, right):
    assert list_findings(check_workflow(make_gate_workflow(condition, left, right))) == []


@pytest.mark.parametrize("condition", ["x <= y", "x == y", "y > '2025-01-31'", "x < '2025'"])
def test_incomparable_dates_are_reported_with_real_dates(condition):
    [finding] = check_workflow(make_gate_workflow(condition, DATE, INSTANT)).findings
    assert finding.severity == "error"
    assert parse_expression("is_date(x) and is_date(y)").is_satisfied(finding.example)


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        ({"x": "2025-02-30", "y": "2025-01-31T09:00:00Z"}, '"x" must be a date such as'),
        ({"x": "2025-01-31", "y": "2025-01-31T09:00:00"}, '"y" must be a time with a UTC offset'),
    ],
)
def test_date_formats_are_enforced(payload, message):
    with TestClient() as client, pytest.raises(InvalidInput, match=message):
        client.submit(make_gate_workflow("x < date(y)", DATE, INSTANT), payload)


def test_model_accepts_zone_suffix_and_keeps_its_offset_rules():
    schema, start = build_model_schema(Shift), "2027-05-10T15:00:00+03:00"
    shift = {"start": start, "local_end": "2027-05-10T18:00:00"}
    assert validate_and_normalize(schema, shift | {"start": f"{start}[Europe/Athens]"}) == shift
    with pytest.raises(SchemaMismatchError, match="local_end"):
        validate_and_normalize(schema, shift | {"local_end": start})


@pytest.mark.parametrize(("storage_format", "expected_status"), [(2, "completed"), (3, "failed")])
def test_run_of_earlier_format_keeps_dates_as_text(storage_format, expected_status):
    roles = {
        "pause": {"wait": {"signals": {"go": "boolean"}, "timeout": "1d"}},
        "gate": make_rules_role("x < y", None, input={"x": DATE, "y": DATE}),
    }
    workflow = Workflow(name="w", routes=["pause -> gate", "gate -> complete"], roles=roles)
    with TestClient() as client:
        run_id = client.submit(workflow, {"x": "2025-01-31", "y": "soon"})
        redis, key = client._store.redis, f"synapse:run:{run_id}"
        redis.hset(key, "head", json.dumps(json.loads(redis.hget(key, "head")) | {"format": storage_format}))
        client.signal(workflow, "go", run_id, True)
        assert client.get(run_id).status == expected_status
