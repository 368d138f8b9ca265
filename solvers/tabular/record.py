"""The record type that every input file parser yields, and the limits that the parsers share."""

import re
from typing import Any, NamedTuple

from neuron_core.serialization.json_values import MAX_BYTES

# A JSON escape has 6 characters, so a longer record exceeds `MAX_BYTES` however it is escaped.
MAX_RECORD_CHARACTERS = 6 * MAX_BYTES
# Replaces the text of a longer record, which is never kept in memory.
OVERSIZED_PLACEHOLDER = "\0too long\0"
OVERSIZED_MESSAGE = (
    f"the record is too large: the limit is {MAX_BYTES:,} bytes. "
    "Keep the data elsewhere and pass a reference to it"
)
# A Markdown code fence line, which surrounds data that was copied from a chat.
CODE_FENCE = re.compile(r"\s*(`{3,}|~{3,})[ \t]*[\w.+-]*\s*")


class InputRecord(NamedTuple):
    """One record of an input file. Exactly one of `payload` and `error` is set.

    Attributes:
        line: The 1-based number of the line on which the record starts.
        payload: The fields of the record, if it is valid.
        error: Why the record is invalid.
    """

    line: int
    payload: dict[str, Any] | None = None
    error: str | None = None
