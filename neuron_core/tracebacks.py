"""Locates an exception in the user's code, for logs and error messages. Models never see tracebacks."""

import sys
import traceback
from collections.abc import Mapping
from pathlib import PurePath
from types import FrameType
from typing import Any

from neuron_core.redaction import redact_error_text

_MAX_CHARACTERS = 8000
_SYNAPSE_PACKAGES = frozenset({"neuron_core", "solvers", "synapse_workers"})


def extract_traceback(error: BaseException) -> dict[str, str]:
    """Return the location and the traceback of `error`, in the form that events store.

    Returns:
        `place`, as "file:line", and `traceback`, with secrets redacted. It is empty if every frame is
        in Synapse or the standard library.
    """
    first_external_entry = error.__traceback__
    while first_external_entry and not _is_external_frame(first_external_entry.tb_frame):
        first_external_entry = first_external_entry.tb_next
    if first_external_entry is None:
        return {}
    locations = [
        (PurePath(frame.f_code.co_filename), line_number)
        for frame, line_number in traceback.walk_tb(first_external_entry)
        if _is_external_frame(frame)
    ]
    # Prefer the innermost frame in the user's own files to the library frame that raised the exception.
    file, line = next(
        (location for location in reversed(locations) if _is_user_file(location[0])), locations[0]
    )
    text = redact_error_text("".join(traceback.format_exception(type(error), error, first_external_entry)))
    if len(text) > _MAX_CHARACTERS:
        text = f"{text[: _MAX_CHARACTERS // 2]}\n[...]\n{text[-_MAX_CHARACTERS // 2 :]}"
    name = f"{file.parent.name}/{file.name}" if file.stem == "__init__" else file.name
    return {"place": f"{name}:{line}", "traceback": text.rstrip().encode(errors="replace").decode()}


def append_error_location(message: str, traceback_data: Mapping[str, Any]) -> str:
    """Append "See file:line." to `message`, if `traceback_data` has the keys from `extract_traceback`."""
    if "traceback" not in traceback_data or "place" not in traceback_data:
        return message
    return f"{message.removesuffix('.')}. See {traceback_data['place']}."


def get_event_traceback(event_data: Mapping[str, Any]) -> str:
    """Return the traceback in the metadata of `event_data`, or "" if there is none."""
    return str(event_data.get("metadata", {}).get("traceback", ""))


def _is_external_frame(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package not in _SYNAPSE_PACKAGES and package not in sys.stdlib_module_names


def _is_user_file(file: PurePath) -> bool:
    return not file.name.startswith("<") and {"site-packages", "dist-packages"}.isdisjoint(file.parts)
