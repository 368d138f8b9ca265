"""Estimates when Redis will be full, from its memory use now and a sample that `lua/sweep.lua` stored."""

from pydantic import BaseModel, ConfigDict, computed_field

from synapse_workers.ledger.store import LedgerStore

# `lua/lib/admission.lua` rejects new runs at this fraction of `maxmemory`.
_ADMISSION_FRACTION = 0.8
_MIN_MEASURED_SECONDS = 5
_WARNING_HORIZON_SECONDS = 30 * 86400
# A shorter measurement is dominated by start-up allocations, so it causes no warning while memory is ample.
_RELIABLE_MEASURED_SECONDS = 3600


class MemoryForecast(BaseModel):
    """Redis's memory use, and its linear extrapolation.

    Attributes:
        limit_bytes: 80% of `maxmemory`, or else the memory of Redis's machine. None if neither is known.
        measured_seconds: The period over which the growth was measured.
        growth_bytes_per_day: The rate of growth, or None if no worker has sampled it yet.
        seconds_until_full: The time until `limit_bytes` is reached, or None if that cannot be projected.
    """

    model_config = ConfigDict(frozen=True)

    used_bytes: int
    limit_bytes: int | None
    measured_seconds: float
    growth_bytes_per_day: float | None
    seconds_until_full: float | None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def is_nearly_full(self) -> bool:
        """Whether Redis will be full within 30 days."""
        if self.seconds_until_full is None or self.seconds_until_full > _WARNING_HORIZON_SECONDS:
            return False
        is_half_full = 2 * self.used_bytes >= (self.limit_bytes or 0)
        return is_half_full or self.measured_seconds >= _RELIABLE_MEASURED_SECONDS


def read_memory_forecast(store: LedgerStore) -> MemoryForecast | None:
    """Return the forecast for the Redis of `store`, or None if it does not report its memory use."""
    if not store.supports_info:
        return None
    info = store.call_with_retry(lambda: store.redis.info("memory"))
    used_bytes = info["used_memory"]
    limit_bytes = int(_ADMISSION_FRACTION * info["maxmemory"]) or info.get("total_system_memory") or None
    measured_seconds, bytes_per_second, seconds_until_full = 0.0, None, None
    if baseline := store.call_with_retry(lambda: store.redis.hget("synapse:sweeps", "baseline")):
        sampled_at_ms, sampled_bytes = map(int, baseline.split())
        measured_seconds = max(store.read_clock() - sampled_at_ms / 1000, 0)
        if measured_seconds >= _MIN_MEASURED_SECONDS:
            bytes_per_second = (used_bytes - sampled_bytes) / measured_seconds
    if limit_bytes and used_bytes >= limit_bytes:
        seconds_until_full = 0.0
    elif limit_bytes and bytes_per_second and bytes_per_second > 0:
        seconds_until_full = (limit_bytes - used_bytes) / bytes_per_second
    return MemoryForecast(
        used_bytes=used_bytes,
        limit_bytes=limit_bytes,
        measured_seconds=measured_seconds,
        growth_bytes_per_day=bytes_per_second and bytes_per_second * 86400,
        seconds_until_full=seconds_until_full,
    )
