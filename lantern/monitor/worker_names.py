"""Allocates the host names of `lantern` commands' workers, with numbered lock files.

Concurrent commands on one Redis need different names, so that each collects and speaks for itself. A
restarted command needs its previous name, which is the key of its alert state. Each command therefore takes
the lowest number whose file is not locked.
"""

import contextlib
import fcntl
import itertools
import socket
import zlib
from collections.abc import Iterator
from pathlib import Path

from lantern.data_directory import ensure_data_directory

# A checksum of this directory's path is in every worker name, so renaming it would orphan stored alerts.
_LOCK_DIRECTORY_NAME = "seats"


@contextlib.contextmanager
def claim_worker_name(kind: str) -> Iterator[str]:
    """Yield the first free worker name for the command `kind`, and lock it until the context exits."""
    directory = ensure_data_directory(_LOCK_DIRECTORY_NAME)
    for number in itertools.count(1):
        lock_path = directory / f"{kind}{number}"
        with lock_path.open("a") as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            yield _build_worker_name(lock_path)
            return


def list_worker_names(kind: str) -> set[str]:
    """Return every worker name that the command `kind` has claimed, and the one that it claims first."""
    directory = ensure_data_directory(_LOCK_DIRECTORY_NAME)
    return {
        _build_worker_name(lock_path) for lock_path in [directory / f"{kind}1", *directory.glob(f"{kind}*")]
    }


def _build_worker_name(lock_path: Path) -> str:
    return f"{socket.gethostname()}.{zlib.crc32(bytes(lock_path.parent.resolve())):08x}.{lock_path.name}"
