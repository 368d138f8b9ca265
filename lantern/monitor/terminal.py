"""Prints the `lantern` command's output: reading tables, messages, warnings and a status line."""

import shutil
import sys
import textwrap
import time
from typing import Any, TextIO

import click

from lantern.alerts.gate import GateReport
from lantern.alerts.reading_rows import ReadingRow
from lantern.monitor.run_outputs import get_role_output
from lantern.notifications.history import HistoryEntry
from neuron_core import to_single_line
from synapse_workers import Client, Run, Settings

_COLOR_BY_STATUS = {"ok": "green", "high": "red", "failed": "red", "unknown": "yellow"}


class Terminal:
    """The command's console output.

    Attributes:
        as_json: Whether standard output is reserved for JSON. If so, text for it is dropped, and warnings and
            watchdog messages still go to standard error.
    """

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self._has_status_line = False
        self._printed_warnings: set[str] = set()

    def print_readings(self, report: GateReport) -> None:
        """Print the rows of `report` as a table."""
        self.print_line(click.style(report.machine, bold=True))
        for row in report.readings:
            limit = f"limit {row.limit}" if row.limit and row.status != "off" else ""
            status = click.style(f"{row.status:<8}", fg=_COLOR_BY_STATUS.get(row.status))
            cells = f"  {row.signal:<7}{row.display_value:>12}  {limit:<12} {status} "
            self.print_line((cells + _wrap_text(row.detail, len(click.unstyle(cells)), sys.stdout)).rstrip())

    def print_message(self, message: dict[str, Any], *, prefix: str = "") -> None:
        """Print the `text` of `message` after `prefix`, and its `details` indented below it."""
        color = "red" if message["verdict"] == "alert" else "green"
        self.print_line(
            prefix + click.style(_wrap_text(message["text"], len(prefix), sys.stdout), fg=color, bold=True)
        )
        for line in message["details"]:
            self.print_line(f"{' ' * len(prefix)}  {_wrap_text(line, len(prefix) + 2, sys.stdout)}")

    def print_timestamped_message(self, message: dict[str, Any]) -> None:
        """Print `message` after the current time."""
        self.print_message(message, prefix=time.strftime("%H:%M:%S "))

    def print_watchdog_message(self, message: dict[str, Any]) -> None:
        """Print `message`, which belongs to no run and so goes to standard error in JSON mode."""
        if self.as_json:
            self.print_to_stderr(" ".join([message["text"], *message["details"]]))
        self.print_timestamped_message(message)

    def print_history_entry(self, entry: HistoryEntry) -> None:
        """Print `entry` with its date and time."""
        text = f"(snoozed) {entry.text}" if entry.snoozed else entry.text
        prefix = time.strftime("%a %d %b %H:%M:%S  ", time.localtime(entry.time))
        self.print_message(entry.model_dump() | {"text": text}, prefix=prefix)

    def update_status_line(self, report: GateReport) -> None:
        """Overwrite the status line with a summary of `report`, if standard output is a terminal."""
        if sys.stdout.isatty() and not self.as_json:
            verdict = "over a limit" if report.verdict == "quiet" else report.verdict
            state = "snoozed" if report.snoozed_until else "alert" if report.firing else verdict
            line = "  ".join([time.strftime("%H:%M:%S"), state, *map(_summarize_row, report.readings[:4])])
            click.echo(
                f"\r\x1b[K{click.style(line[: shutil.get_terminal_size().columns - 1], dim=True)}", nl=False
            )
            self._has_status_line = True

    def print_run_warnings(self, run: Run, client: Client) -> None:
        """Warn if `run` failed, fell back from a configured model, or had delivery problems.

        `client` reads the reason for a fallback from the run's events.
        """
        warnings = [f"A tick failed: {run.error}"] if run.status == "failed" else []
        speaker_output = get_role_output(run, "signal_speaker") or {}
        if speaker_output.get("source") == "template" and Settings.load().model:
            events = client.events(run.run_id, follow=False)
            warnings += [
                f"Used the template: {event.data['reason']}" for event in events if event.type == "fallback"
            ]
        self.print_warnings(warnings + speaker_output.get("problems", []))

    def print_warnings(self, warnings: list[str]) -> None:
        """Print those of `warnings` that are new. A missing audio device would repeat at every alert."""
        for warning in warnings:
            if warning not in self._printed_warnings:
                self._printed_warnings.add(warning)
                self.print_to_stderr(to_single_line(warning))

    def print_line(self, line: str) -> None:
        """Print `line` to standard output, except in JSON mode."""
        if not self.as_json:
            self.clear_status_line()
            click.echo(line)

    def print_to_stderr(self, line: str) -> None:
        """Print `line` to standard error."""
        self.clear_status_line()
        click.echo(_wrap_text(line, 0, sys.stderr), err=True)

    def clear_status_line(self) -> None:
        """Erase the status line, if one is displayed."""
        if self._has_status_line:
            click.echo("\r\x1b[K", nl=False)
            self._has_status_line = False


def _wrap_text(text: str, column: int, stream: TextIO) -> str:
    """Word-wrap `text`, which starts at `column`, if `stream` is a terminal. A log keeps one line."""
    if not stream.isatty():
        return text
    width = max(shutil.get_terminal_size().columns - column, 20)
    lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
    return f"\n{' ' * column}".join(lines)


def _summarize_row(row: ReadingRow) -> str:
    return f"{row.signal} {row.display_value}{' per core' if row.signal == 'load' else ''}"
