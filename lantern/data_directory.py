"""Locates the directories under `SYNAPSE_HOME` in which Lantern stores local files."""

from pathlib import Path

from neuron_core import UsageError
from synapse_workers import Settings


def ensure_data_directory(name: str) -> Path:
    """Return the directory `SYNAPSE_HOME`/lantern/`name`, and create it if it is missing.

    Raises:
        UsageError: If it cannot be created.
    """
    directory = Settings.load().home / "lantern" / name
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot create {directory}: {error.strerror}. Set SYNAPSE_HOME.") from None
    return directory
