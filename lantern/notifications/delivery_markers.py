"""Marker files that keep a redelivered speaker step from repeating a message on this machine.

They are files because the ledger does not commit the state of a killed step. If they cannot be written, a
message may be repeated, which is preferable to losing it.
"""

import contextlib
import time

from lantern.data_directory import ensure_data_directory
from neuron_core import UsageError

_RETENTION_SECONDS = 3600


def has_marker(name: str) -> bool:
    """Return whether the marker `name` exists, or False if the directory is unusable."""
    try:
        return (ensure_data_directory("delivered") / name).exists()
    except OSError, UsageError:
        return False


def claim_marker(name: str) -> bool:
    """Delete expired markers and atomically create `name`. Return False only if it already existed."""
    with contextlib.suppress(OSError, UsageError):
        directory = ensure_data_directory("delivered")
        for marker_path in directory.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if time.time() - marker_path.stat().st_mtime > _RETENTION_SECONDS:
                    marker_path.unlink()
        try:
            (directory / name).touch(exist_ok=False)
        except FileExistsError:
            return False
    return True
