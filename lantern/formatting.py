"""Formats numbers, sizes, times and lists for Lantern's messages."""

import time
from collections.abc import Sequence


def format_number(value: float) -> str:
    """Format `value` with at most two decimals and no trailing zeros."""
    return f"{value:.2f}".rstrip("0").rstrip(".")


def format_bytes(byte_count: float) -> str:
    """Format `byte_count` in TiB, GiB or MiB."""
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30)):
        if byte_count >= scale:
            return f"{format_number(round(byte_count / scale, 1))} {unit}"
    return f"{byte_count / 2**20:.0f} MiB"


def format_duration(seconds: float) -> str:
    """Format `seconds` in at most two units, such as "3 d 5 h" or "15 s"."""
    minutes = int(seconds // 60)
    if minutes >= 1440:
        return f"{minutes // 1440} d {minutes % 1440 // 60} h"
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min" if seconds >= 120 else f"{format_number(seconds)} s"


def format_timestamp(timestamp: float) -> str:
    """Format the Unix `timestamp` as a local time, with the date unless it is today."""
    local_time = time.localtime(timestamp)
    return time.strftime("%H:%M" if local_time[:3] == time.localtime()[:3] else "%a %d %b %H:%M", local_time)


def format_list(items: Sequence[str]) -> str:
    """Join `items` as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
