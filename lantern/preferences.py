"""Persists user choices, such as mute and the avatar's port, as one JSON file each. Errors are ignored."""

import contextlib
import json
import os

from lantern.data_directory import ensure_data_directory
from neuron_core import UsageError


def load_preference[T: (bool, int, float)](name: str, default: T) -> T:
    """Return the preference `name` as the type of `default`, or `default` if it is missing or invalid."""
    try:
        return type(default)(json.loads((ensure_data_directory("preferences") / name).read_bytes()))
    except OSError, UsageError, ValueError, TypeError:
        return default


def save_preference[T: (bool, int, float)](name: str, value: T) -> None:
    """Atomically replace the preference `name` with `value`, if the data directory is writable."""
    with contextlib.suppress(OSError, UsageError):
        temporary_path = ensure_data_directory("preferences") / f"{name}.{os.getpid()}"
        temporary_path.write_text(json.dumps(value))
        temporary_path.replace(temporary_path.with_name(name))
