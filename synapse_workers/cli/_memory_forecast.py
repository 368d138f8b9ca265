"""Formats the forecast of Redis's memory use, for `synapse status` and `synapse doctor`."""

from pydantic import ByteSize

from synapse_workers.cli._output import format_duration
lazy from synapse_workers.ledger.memory_forecast import MemoryForecast


def format_memory_forecast(memory: MemoryForecast) -> str:
    """Return the use and the forecast in `memory` as one line."""
    usage = " of ".join(_format_bytes(count) for count in (memory.used_bytes, memory.limit_bytes) if count)
    if memory.seconds_until_full == 0:
        forecast = "Redis is full"
    elif memory.growth_bytes_per_day is None:
        forecast = "When Redis will be full is unknown until a worker has measured its growth"
    elif memory.growth_bytes_per_day <= 0:
        forecast = f"No growth in the last {format_duration(memory.measured_seconds)}"
    else:
        forecast = (
            f"It grew by {_format_bytes(memory.growth_bytes_per_day)} a day "
            f"in the last {format_duration(memory.measured_seconds)}"
        )
        if memory.seconds_until_full:
            forecast += f", so Redis will be full in {format_duration(memory.seconds_until_full)}"
    hint = ". Add memory, or set SYNAPSE_RETENTION" if memory.is_nearly_full else ""
    return f"{usage} used. {forecast}{hint}"


def _format_bytes(byte_count: float) -> str:
    return ByteSize(byte_count).human_readable(separator=" ")
