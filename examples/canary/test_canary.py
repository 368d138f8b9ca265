"""Tests the canary's schedule on a simulated clock. Run with `pytest`."""

from pathlib import Path

from synapse_workers.testing import TestClient

WORKFLOW = Path(__file__).with_name("canary.toml")


def test_a_run_is_verified_every_minute():
    with TestClient() as client:
        client.start_worker(WORKFLOW, beat=True)
        client.advance("150s")
        runs = client.runs()
    assert [(run.status, run.output["values"]) for run in runs] == [("completed", {"x": 7})] * 3
    assert round(runs[0].created - runs[1].created) == 60
