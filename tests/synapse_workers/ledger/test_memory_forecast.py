"""Tests of the forecast of when Redis will be full."""

import pytest

from synapse_workers.cli._memory_forecast import format_memory_forecast
from tests.support.ledger_driver import LedgerDriver


@pytest.mark.parametrize("max_memory", [0, 100_000_000])
def test_status_extrapolates_memory_growth(fleet, max_memory):
    driver = LedgerDriver(fleet.server.url)
    assert driver.client.status().memory.growth_bytes_per_day is None
    driver.run_sweep()
    sampled_at_ms, sampled_bytes = map(int, driver.redis.hget("synapse:sweeps", "baseline").split())
    driver.redis.hset("synapse:sweeps", "baseline", f"{sampled_at_ms - 86_400_000} {sampled_bytes}")
    driver.redis.setrange("filler", 20_000_000, "x")
    driver.redis.config_set("maxmemory", max_memory)
    try:
        memory = driver.client.status().memory
    finally:
        driver.redis.config_set("maxmemory", 0)
    expected_limit = 0.8 * max_memory or driver.redis.info("memory")["total_system_memory"]
    assert memory.limit_bytes == expected_limit
    assert memory.growth_bytes_per_day == pytest.approx(20_000_000, rel=0.2)
    assert memory.seconds_until_full / 86400 == pytest.approx(expected_limit / 20_000_000 - 1, rel=0.3)
    assert "Redis will be full in" in format_memory_forecast(memory)
