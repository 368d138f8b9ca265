"""Tests both outcomes of the solve role with solver programs, which need no model. Run with `pytest`."""

import json
from pathlib import Path

from synapse_workers.testing import TestClient

WORKFLOW = Path(__file__).with_name("verified_solve.toml")
SOLVABLE, IMPOSSIBLE = map(json.loads, WORKFLOW.with_name("programs.jsonl").read_text().splitlines())


def test_satisfiable_program_is_answered():
    with TestClient() as client:
        output = client.get(client.submit(WORKFLOW, SOLVABLE)).output
    assert (output["verified"], output["values"]) == (True, {"x": 7, "y": 3})


def test_unsatisfiable_program_is_referred_to_person():
    with TestClient() as client:
        output = client.get(client.submit(WORKFLOW, IMPOSSIBLE)).output
    assert output["verified"] is False
    assert output["needs_a_person"]
