"""Tests of a window's timeout while a limit holds one of its sources."""

import pytest

from synapse_workers import Workflow
from synapse_workers.testing import TestClient

LIMITED_ROLE = {"rules": [{}], "limit": {"per_minute": 0.5}}


def run_burst(source_role, *extra_routes):
    """Start four runs at once, and return them a day later."""
    workflow = Workflow(
        name="w",
        routes=["stock -> both", "credit -> both", "both -> complete", *extra_routes],
        roles={"stock": {"rules": [{}]}, "credit": source_role, "both": {"aggregate": {}}},
    )
    with TestClient() as client:
        run_ids = [client.submit(workflow, {}) for _ in range(4)]
        client.advance("1d")
        return [client.get(run_id) for run_id in run_ids]


def test_window_waits_for_source_that_limit_holds():
    assert [run.output for run in run_burst(LIMITED_ROLE)] == [{"stock": {}, "credit": {}}] * 4


def test_timeout_with_route_is_not_deferred():
    runs = run_burst(LIMITED_ROLE, "both -> complete [when=timeout]")
    assert [run.output.get("missing") for run in runs] == [None, ["credit"], ["credit"], ["credit"]]


@pytest.mark.parametrize("wait", [{"for": "1h"}, {"signals": ["paid"], "timeout": "2d"}])
def test_window_times_out_after_source_is_released(wait):
    runs = run_burst({"wait": wait, "limit": LIMITED_ROLE["limit"]})
    assert all("it received no payload from credit in time" in run.error for run in runs)
