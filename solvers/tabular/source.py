"""Reads a file as text that can be pinned in a workflow's version. A workbook becomes a data URL."""

import base64
import os
import re
from pathlib import Path

from neuron_core.errors import UsageError
from neuron_core.text_files import read_text
lazy from solvers.tabular.workbook import format_workbook

_WORKBOOK_PREFIX = "data:application/vnd.openxmlformats-officedocument.spreadsheetml.sheet;base64,"
_MAX_WORKBOOK_BYTES = 10 << 20


def split_sheet_name(reference: str) -> tuple[str, str | None]:
    """Split `book.xlsx#Fees` into the path and the name of the worksheet, which is None if there is none."""
    match = re.fullmatch(r"(.*?\.xls[xm])#(.+)", reference, re.IGNORECASE)
    return (match[1], match[2]) if match else (reference, None)


def is_workbook(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a readable regular file that starts as a ZIP archive does."""
    if not (os.path.isfile(path := os.path.expanduser(path)) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"PK\x03\x04"


def read_source(path: str | os.PathLike[str]) -> str:
    """Return the text of the file at `path`, or a Base64 data URL if it is a workbook.

    Raises:
        UsageError: If the file cannot be read, or is a workbook above the size limit.
    """
    if not is_workbook(path):
        return read_text(path)
    if (file := Path(path).expanduser()).stat().st_size > _MAX_WORKBOOK_BYTES:
        raise UsageError(
            f"{path} exceeds a workbook's limit of {_MAX_WORKBOOK_BYTES >> 20} MiB. Save it as CSV."
        )
    return _WORKBOOK_PREFIX + base64.b64encode(file.read_bytes()).decode()


def decode_workbook(contents: str) -> bytes | None:
    """Return the workbook that `read_source` encoded as `contents`, or None if `contents` is text."""
    is_encoded = contents.startswith(_WORKBOOK_PREFIX)
    return base64.b64decode(contents.removeprefix(_WORKBOOK_PREFIX)) if is_encoded else None


def format_source(contents: str) -> str:
    """Return `contents`, which `read_source` returned, as text that a person or a model can read."""
    return format_workbook(data) if (data := decode_workbook(contents)) else contents
