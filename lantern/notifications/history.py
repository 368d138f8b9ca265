"""Stores this machine's recent messages in SQLite, where they are readable while Redis is unavailable."""

import contextlib
import sqlite3
from collections.abc import Iterator
from typing import Any

from lantern.data_directory import ensure_data_directory
from lantern.tick import FrozenModel
from neuron_core import UsageError

MAX_ENTRIES = 500


class HistoryEntry(FrozenModel):
    """One stored message.

    Attributes:
        time: The Unix time at which the message was decided.
        machine: The host that it is about.
        verdict: "alert" or "recovered".
        text: The message.
        details: Causes that `text` omits.
        snoozed: Whether a snooze suppressed its delivery.
    """

    time: float
    machine: str
    verdict: str
    text: str
    details: tuple[str, ...] = ()
    snoozed: bool = False


def record_message(key: str, message: dict[str, Any], *, snoozed: bool = False) -> None:
    """Store `message` unless the idempotency `key` is already stored, and keep the newest `MAX_ENTRIES`.

    `snoozed` marks a suppressed message. A storage error, such as a full disk, is ignored so that it cannot
    prevent delivery.
    """
    entry_fields = {field: message[field] for field in ("machine", "verdict", "text", "details")}
    entry = HistoryEntry(time=message["decided_at"], snoozed=snoozed, **entry_fields)
    with contextlib.suppress(UsageError), _open_database() as database:
        database.execute("INSERT OR IGNORE INTO messages VALUES (?, ?)", (key, entry.model_dump_json()))
        database.execute("DELETE FROM messages WHERE rowid <= last_insert_rowid() - ?", (MAX_ENTRIES,))


def read_recent_entries(limit: int) -> list[HistoryEntry]:
    """Return the newest `limit` entries, oldest first.

    Raises:
        UsageError: If the database cannot be read.
    """
    with _open_database() as database:
        rows = database.execute("SELECT entry FROM messages ORDER BY rowid DESC LIMIT ?", (limit,)).fetchall()
    return sorted((HistoryEntry.model_validate_json(text) for (text,) in rows), key=lambda entry: entry.time)


@contextlib.contextmanager
def _open_database() -> Iterator[sqlite3.Connection]:
    path = ensure_data_directory("history") / "messages.sqlite"
    try:
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS messages (key TEXT UNIQUE, entry TEXT)")
            yield database
    except sqlite3.Error as error:
        raise UsageError(
            f"Cannot use the history in {path}: {error}. Delete it to start a new one."
        ) from None
