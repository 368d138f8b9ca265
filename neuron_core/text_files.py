"""Opens users' text: a file in the encoding that chardet detects, and standard input as UTF-8."""

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

lazy import chardet

from neuron_core.errors import UsageError

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_SAMPLE_BYTES = 1 << 22


@contextmanager
def open_text(
    path: str | os.PathLike[str], name: str | None = None, opener: Callable[[str, int], int] | None = None
) -> Iterator[TextIO]:
    """Open a text file for streaming, with universal newlines.

    Args:
        path: The file. Its first 4 MiB determine the encoding.
        name: What error messages call the file. Defaults to `path`.
        opener: Passed to `open`.

    Raises:
        UsageError: The file cannot be opened, is binary, or changes its encoding after the sample.
    """
    name = name or os.fspath(path)
    try:
        file = io.BufferedReader(io.FileIO(Path(path).expanduser(), opener=opener), _SAMPLE_BYTES)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror or error}.") from None
    with file:
        detected = chardet.detect(file.peek(), max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS)
        if detected["encoding"] is None:
            raise UsageError(f"{name} is not a text file. Save it as plain text (CSV, for a spreadsheet).")
        with _decode_stream(file, detected["encoding"], name) as stream:
            yield stream


def open_standard_input() -> AbstractContextManager[TextIO]:
    """Open standard input as UTF-8, without closing it on exit. Other bytes raise `UsageError`."""
    return _decode_stream(sys.stdin.buffer, "utf-8-sig", "Standard input")


def read_text(path: str | os.PathLike[str]) -> str:
    """Return the contents of the text file at `path`. Raises `UsageError` as `open_text` does."""
    with open_text(path) as stream:
        return stream.read()


def read_standard_input() -> str:
    """Return all of standard input. Raises `UsageError` unless it is UTF-8."""
    with open_standard_input() as stream:
        return stream.read()


@contextmanager
def _decode_stream(file: BinaryIO, encoding: str, name: str) -> Iterator[TextIO]:
    stream = io.TextIOWrapper(file, encoding)
    try:
        yield stream
    except UnicodeDecodeError as error:
        raise UsageError(f"{name} is not valid {error.encoding}: {error.reason}. Save it as UTF-8.") from None
    finally:
        stream.detach()
