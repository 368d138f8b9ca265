"""The built-in tools `read_file`, `list_files` and `search_text`, which are confined to one root directory.

The names, parameters, docstrings and error messages of those three methods are text that a model reads.
"""

import math
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any, TextIO

from pydantic import Field
lazy import regex

from neuron_core.error_text import format_suggestion
from neuron_core.errors import UsageError
from neuron_core.text_files import open_text
from neuron_core.tools.base import BaseTool
from neuron_core.tools.function import tool

_MAX_READ_CHARACTERS = 20_000
_MAX_LISTED_FILES = 500
_MAX_MATCHES = 100
_MATCH_WIDTH = 200
_MAX_CHUNK_CHARACTERS = 1_000_000
_SEARCH_TIMEOUT_SECONDS = 10
_LINE_TIMEOUT_SECONDS = 1
_MAX_REPEAT_PRODUCT = 100_000
_SKIPPED_DIRECTORIES = frozenset({".git", ".hg", ".venv", "__pycache__", "node_modules"})


def file_tools(root: str | os.PathLike[str], *, dotfiles: bool = False) -> list[BaseTool]:
    """Return the tools `read_file`, `list_files` and `search_text` for the directory `root`.

    They only read, and follow no symbolic link that leads outside `root`.

    Args:
        root: The directory to which the tools are confined.
        dotfiles: Whether they may use files and directories below `root` whose names begin with a dot.

    Raises:
        UsageError: `root` is not a directory.
    """
    directory = _RootDirectory(root, dotfiles)
    methods = (directory.read_file, directory.list_files, directory.search_text)
    return [tool(method, repeatable=True) for method in methods]


class _RootDirectory:
    def __init__(self, root: str | os.PathLike[str], allows_dotfiles: bool) -> None:
        self._allows_dotfiles = allows_dotfiles
        self._root = Path(os.path.realpath(os.path.expanduser(root)))
        if not self._root.is_dir():
            raise UsageError(f"The root of the file tools, {root}, is not a directory.")

    def read_file(self, path: str, start_line: Annotated[int, Field(ge=1)] = 1) -> str:
        """Read a text file. The path is relative to the root folder."""
        output_lines: list[str] = []
        remaining_characters, line_number = _MAX_READ_CHARACTERS, 0
        with self._open_text_file(self._resolve_path(path), path) as stream:
            for line_number, line in _iter_numbered_lines(stream):
                if line_number < start_line or (output_lines and line_number == start_line):
                    continue
                if len(line) > remaining_characters and output_lines:
                    return (
                        f"{''.join(output_lines)}[The file goes on: read it with start_line={line_number}.]"
                    )
                output_line = (
                    f"{line[:remaining_characters]}\n[Line {line_number} is cut short.]\n"
                    if len(line) > remaining_characters
                    else line
                )
                output_lines.append(output_line)
                remaining_characters -= len(line)
        if start_line > max(line_number, 1):
            raise UsageError(f'"{path}" ends at line {line_number}, before start_line={start_line}.')
        return "".join(output_lines)

    def list_files(self, path: str = ".", recursive: bool = False) -> dict[str, Any]:
        """List the files in a folder. Folders end with a slash. The root folder is "."."""
        names: list[str] = []
        for entry, is_directory in self._walk_entries(self._resolve_path(path), recursive):
            if len(names) == _MAX_LISTED_FILES:
                return {"files": names, "incomplete": f"Only the first {_MAX_LISTED_FILES} are listed."}
            names.append(self._format_path(entry) + "/" * is_directory)
        return {"files": names}

    def search_text(self, pattern: str, path: str = ".", ignore_case: bool = False) -> dict[str, Any]:
        """Find the lines that match a regular expression, in a file or in every file under a folder."""
        expression = _compile_search_pattern(pattern, ignore_case)
        start_path = self._resolve_path(path)
        deadline = time.monotonic() + _SEARCH_TIMEOUT_SECONDS
        matches: list[dict[str, Any]] = []
        last_matched_line = None
        for file, line_number, line in self._iter_search_lines(start_path):
            if time.monotonic() > deadline:
                return {"matches": matches, "incomplete": "Time ran out. Search a smaller folder."}
            try:
                # `concurrent` releases the GIL, so that a worker's heartbeat thread keeps running.
                match = line_number and expression.search(
                    line, timeout=_LINE_TIMEOUT_SECONDS, concurrent=True
                )
            except TimeoutError, MemoryError:
                location = f"{self._format_path(file)}:{line_number}"
                raise UsageError(f"The pattern takes too long on {location}. Write a simpler one.") from None
            if match and (file, line_number) != last_matched_line:
                last_matched_line = file, line_number
                if len(matches) == _MAX_MATCHES:
                    return {"matches": matches, "incomplete": f"Only the first {_MAX_MATCHES} are shown."}
                excerpt_start = max(0, min(match.start() - _MATCH_WIDTH // 4, len(line) - _MATCH_WIDTH))
                matches.append(
                    {
                        "path": self._format_path(file),
                        "line": line_number,
                        "text": line[excerpt_start : excerpt_start + _MATCH_WIDTH],
                    }
                )
        return {"matches": matches}

    def _iter_search_lines(self, start: Path) -> Iterator[tuple[Path, int, str]]:
        """Yield `(file, line number, text)`. Each entry first yields a line 0, so that the caller can check
        its deadline.
        """
        for file, is_directory in self._walk_entries(start, recursive=True):
            yield file, 0, ""
            if is_directory:
                continue
            try:
                with self._open_text_file(Path(os.path.realpath(file)), self._format_path(file)) as stream:
                    for line_number, line in _iter_numbered_lines(stream):
                        yield file, line_number, line.removesuffix("\n")
            except UsageError:
                if file == start:
                    raise

    def _resolve_path(self, path: str) -> Path:
        try:
            resolved_path = Path(os.path.realpath(self._root / path))
        except ValueError:
            raise UsageError(f"{path!r} is not a path.") from None
        # Check this first, so that no error reveals which paths exist outside the root. At a symbolic link
        # loop, `realpath` leaves the remainder unresolved, which the second call detects.
        if not resolved_path.is_relative_to(self._root) or os.path.realpath(resolved_path) != str(
            resolved_path
        ):
            raise UsageError(f'"{path}" is outside the root folder. Give a path relative to it, or ".".')
        # This precedes the existence check, so that no error reveals which dotfiles exist.
        if self._is_excluded(resolved_path) or self._is_excluded(self._root / path):
            raise UsageError(f'"{path}" is not available: names that begin with a dot are excluded.')
        if not os.path.exists(resolved_path):
            raise UsageError(f'"{path}" does not exist. {self._suggest_paths(resolved_path)}')
        return resolved_path

    def _is_excluded(self, path: Path) -> bool:
        """Return whether `path` has a component below the root that is a dotfile, and none is allowed."""
        if self._allows_dotfiles or not path.is_relative_to(self._root):
            return False
        return any(part.startswith(".") and part != ".." for part in path.relative_to(self._root).parts)

    def _suggest_paths(self, missing_path: Path) -> str:
        """Name the closest existing paths. Small models invent paths, and this saves them a call."""
        directory = next((parent for parent in missing_path.parents if os.path.isdir(parent)), self._root)
        names = [
            self._format_path(entry) + "/" * is_directory
            for entry, is_directory in self._list_entries(directory)
        ]
        if suggestion := format_suggestion(
            self._format_path(missing_path), names[:_MAX_LISTED_FILES], cutoff=0.75
        ):
            return suggestion.strip()
        listing = ", ".join(names[:20]) + ", ..." * (len(names) > 20)
        return f'"{self._format_path(directory)}" holds: {listing or "nothing"}'

    def _open_text_file(self, file: Path, display_path: str) -> AbstractContextManager[TextIO]:
        try:
            mode = os.stat(file).st_mode
            if stat.S_ISDIR(mode):
                raise UsageError(f'"{display_path}" is a folder. Use list_files to see what it holds.')
            # Opening a named pipe or a device could block indefinitely.
            if not stat.S_ISREG(mode) or not file.is_relative_to(self._root) or self._is_excluded(file):
                raise UsageError(f'"{display_path}" is not an ordinary file.')
        except OSError as error:
            raise UsageError(f'"{display_path}" cannot be read: {error.strerror}.') from None
        return open_text(file, f'"{display_path}"', _open_without_following_links)

    def _walk_entries(self, start: Path, recursive: bool) -> Iterator[tuple[Path, bool]]:
        if not start.is_dir():
            yield start, False
            return
        if not os.access(start, os.R_OK | os.X_OK):
            raise UsageError(f'"{self._format_path(start)}" cannot be read: Permission denied.')
        stack = self._list_entries(start)[::-1]
        while stack:
            entry, is_directory = stack.pop()
            yield entry, is_directory
            # A link to a directory is not followed: its target is inside the root, and may be an ancestor.
            if (
                recursive
                and is_directory
                and entry.name not in _SKIPPED_DIRECTORIES
                and not entry.is_symlink()
            ):
                stack += self._list_entries(entry)[::-1]

    def _list_entries(self, directory: Path) -> list[tuple[Path, bool]]:
        def is_target_allowed(link: Path) -> bool:
            target = Path(os.path.realpath(link))
            return (
                os.path.exists(link) and target.is_relative_to(self._root) and not self._is_excluded(target)
            )

        try:
            with os.scandir(directory) as entries:
                return sorted(
                    (Path(entry), entry.is_dir())
                    for entry in entries
                    if not self._is_excluded(Path(entry))
                    and (not entry.is_symlink() or is_target_allowed(Path(entry)))
                )
        except OSError:
            return []

    def _format_path(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix().encode(errors="replace").decode()


def _open_without_following_links(name: str, flags: int) -> int:
    """Open `name`, which was just resolved. If it is a symbolic link now, it was replaced since then."""
    return os.open(name, flags | getattr(os, "O_NOFOLLOW", 0))


def _iter_numbered_lines(stream: TextIO) -> Iterator[tuple[int, str]]:
    """Yield `(line number, text)`. A very long line comes in several chunks with the same number."""
    line_number = 1
    while chunk := stream.readline(_MAX_CHUNK_CHARACTERS):
        yield line_number, chunk
        line_number += chunk.endswith("\n")


def _compile_search_pattern(pattern: str, ignore_case: bool) -> Any:
    # Compilation has no timeout, and unrolls each counted repeat: (a{9999}){9999} would take gigabytes.
    repeat_counts = re.findall(r"\{(\d+)", re.sub(r"\s", "", pattern)) if len(pattern) <= 1000 else None
    if (
        repeat_counts is None
        or math.prod(max(int(count), 1) for count in repeat_counts) > _MAX_REPEAT_PRODUCT
    ):
        raise UsageError("The pattern is too large. Write a shorter one, with smaller repeat counts.")
    try:
        return regex.compile(pattern, regex.IGNORECASE if ignore_case else 0, cache_pattern=False)
    except (regex.error, RecursionError, ValueError) as error:
        raise UsageError(
            f"The pattern is not a regular expression: {error}. "
            "Put a backslash before ( [ * + or ? to find that character."
        ) from None
