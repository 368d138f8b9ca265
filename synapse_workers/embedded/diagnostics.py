"""Builds error messages about the embedded Redis, for users who may not know that it exists.

`directory` is always the server's working directory, `SYNAPSE_HOME/redis`.
"""

import contextlib
import re
import shlex
import shutil
from pathlib import Path

from synapse_workers.errors import RedisUnavailable

# With less free space than this, Redis's writes have failed or are about to.
_MIN_FREE_BYTES = 256 * 1024


def is_disk_full(directory: Path) -> bool:
    """Return whether the file system of `directory` has too little free space for Redis."""
    return shutil.disk_usage(directory).free < _MIN_FREE_BYTES


def build_write_error(directory: Path, cause: str) -> RedisUnavailable:
    """Return the error for a failed write in `directory`. `cause` is a clause such as "its disk is full"."""
    return RedisUnavailable(
        f"Cannot keep runs in {directory.parent}: {cause}. The latest changes may not be stored. "
        "Free some space, or set SYNAPSE_HOME to a directory on another disk."
    )


def diagnose_stopped_server(directory: Path) -> RedisUnavailable:
    """Return an error that explains why the server in `directory` has exited, from its log and free space."""
    log_path, warnings = directory / "server.log", []
    with contextlib.suppress(OSError):
        # Redis marks its warnings with "#". Those that it prints at every start are excluded.
        warnings = re.findall(
            r"\d # +(?!WARNING|Server init|oO0|(?:Redis|Valkey) version|Config)(.*)",
            log_path.read_text("latin-1"),
        )
    if is_disk_full(directory) and not any("Bad file format" in line for line in warnings):
        return build_write_error(directory, "its disk is full")
    file_warnings = [line for line in warnings if re.search("append.?only|AOF|RDB", line, re.IGNORECASE)]
    if not file_warnings or "Permission denied" in file_warnings[-1]:
        detail = f" ({warnings[-1].rstrip('.')})" if warnings else ""
        return RedisUnavailable(f"The embedded Redis has stopped{detail}. See {log_path} for the cause.")
    aof_directory = directory / "appendonlydir"
    has_only_valkey = shutil.which("valkey-check-aof") and not shutil.which("redis-check-aof")
    repair_program = "valkey-check-aof" if has_only_valkey else "redis-check-aof"
    return RedisUnavailable(
        f"The append-only file that holds the runs is damaged, which a power failure can cause. {log_path} "
        f"has the details. Back up {aof_directory}. Then remove it to start with no runs or, "
        "to keep the data before the damage, run: "
        f"{repair_program} --fix {shlex.quote(str(aof_directory / 'appendonly.aof.manifest'))}"
    )
