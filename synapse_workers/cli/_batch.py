"""Implements `synapse run --inputs`, which starts one run for each record of a file.

A producer thread submits the records into a bounded queue. The main thread consumes it, and prints the
results in the order of the records.
"""

import queue
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable
from itertools import islice

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from neuron_core.error_text import escape_unprintable
from neuron_core.serialization.json_values import format_excerpt
from synapse_workers.cli._output import format_status, print_pending_waits, print_text
from synapse_workers.errors import FleetFull, InvalidInput, UnknownRun
from synapse_workers.runs import OPEN_STATUSES, Run
from synapse_workers.workflow.definition import Workflow
lazy from solvers.tabular import InputRecord
lazy from synapse_workers.client.sync_client import Client

# The maximum lead of submission over reporting. It bounds the Redis memory that a file of any length uses.
_MAX_UNREPORTED_RUNS = 1000


class BatchRunner:
    """Submits input records to one workflow, and reports each result under a progress bar."""

    def __init__(self, client: Client, workflow: Workflow, *, as_json: bool, wait: bool) -> None:
        """Prepare a batch.

        Args:
            client: The connection to submit through.
            workflow: The workflow to run for each record.
            as_json: Whether to print each run as JSON instead of as a summary line.
            wait: Whether to wait for each run to end before reporting it.
        """
        self._client, self._workflow, self._as_json, self._wait = client, workflow, as_json, wait
        # Each entry is a line number with a run id or an error. Line 0 is a fatal error, and None is the end.
        self._submitted: queue.Queue[tuple[int, str | Exception] | None] = queue.Queue(_MAX_UNREPORTED_RUNS)
        self._counts: Counter[str] = Counter()
        self._printed_waits: set[str] = set()
        self._read_count = 0
        self._progress = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=Console(stderr=True, soft_wrap=True),
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            disable=not sys.stderr.isatty(),
        )

    def run(self, records: Iterable[InputRecord]) -> int:
        """Submit all `records`, and print one line for each and then a summary.

        Returns:
            The exit status: 2 if a record was invalid, or else 1 if a run was rejected or did not complete,
            or else 0.
        """
        start_time = time.monotonic()
        threading.Thread(target=self._submit_all, args=(records,), daemon=True).start()
        try:
            self._report_all()
        except KeyboardInterrupt, SystemExit, BrokenPipeError:
            consequence = (
                "resume when this workflow next has a worker" if self._client.embedded else "continue"
            )
            consequence += "; to see them: synapse runs list --status running"
            print_text(
                f"\nStopped with {self._read_count} records read and {self._counts.total()} reported. Their "
                f"unfinished runs {consequence if self._client.is_durable else 'were only in memory'}",
                err=True,
            )
            raise
        summary = ", ".join(f"{count} {status}" for status, count in self._counts.items()) or "nothing to run"
        total = self._counts.total()
        print_text(
            f"{total} record{'s' * (total != 1)} in {time.monotonic() - start_time:.1f} s: {summary}",
            err=True,
        )
        return 2 if self._counts["bad"] else int(total > self._counts["completed"] + self._counts["accepted"])

    def _report_all(self) -> None:
        with self._progress as progress:
            progress_task = progress.add_task("", total=None)
            while entry := self._submitted.get():
                progress.update(progress_task, total=self._read_count)
                self._report_record(*entry)
                progress.advance(progress_task)

    def _submit_all(self, records: Iterable[InputRecord]) -> None:
        try:
            for record in records:
                self._read_count += 1
                self._submitted.put((record.line, self._submit_record(record)))
        except Exception as error:  # The main thread raises it after reporting the earlier records.
            self._submitted.put((0, error))
        self._submitted.put(None)

    def _submit_record(self, record: InputRecord) -> str | Exception:
        if record.error:
            return InvalidInput(record.error)
        while True:
            try:
                return self._client.submit(self._workflow, record.payload)
            except InvalidInput as error:
                return error
            except FleetFull as error:
                # Retry only while other runs are in progress, because only they can free capacity.
                if not (self._wait and self._client.runs("running", limit=1)):
                    return error
                time.sleep(0.2)

    def _report_record(self, line_number: int, result: str | Exception) -> None:
        """Print one record's result, passing `sys.stdout` explicitly because the progress bar replaces the
        streams.
        """
        if isinstance(result, Exception):
            if not line_number:
                raise result
            self._counts["refused" if isinstance(result, FleetFull) else "bad"] += 1
            click.echo(escape_unprintable(f"line {line_number}: {result}"), file=sys.stderr)
            return
        try:
            run = self._wait_for_run(result) if self._wait else self._client.get(result)
        except UnknownRun as error:  # The run expired before its turn, or a Redis crash lost it.
            self._counts["unknown"] += 1
            click.echo(f"line {line_number}: {error}", file=sys.stderr)
            return
        self._counts[run.status if self._wait else "accepted"] += 1
        detail = escape_unprintable(
            run.error or ("" if run.output is None else format_excerpt(run.output, 200))
        )
        text = f"line {line_number}  {run.run_id}  {format_status(run.status, 9)}  {detail}".rstrip()
        click.echo(run.to_json() if self._as_json else text, file=sys.stdout)

    def _wait_for_run(self, run_id: str) -> Run:
        """Wait for the run to end, and meanwhile print the approvals and signals that the batch's runs wait
        for.
        """
        run = self._client.get(run_id)
        while run.status in OPEN_STATUSES:
            try:
                run = self._client.wait(run_id, timeout=1)
            except TimeoutError:
                self._progress.update(self._progress.task_ids[0], total=self._read_count)
                if waiting_runs := list(
                    islice(self._client.browse("waiting", self._workflow.workflow_tree), 50)
                ):
                    self._progress.live.stop()
                    for summary in waiting_runs:
                        print_pending_waits(self._client, summary.run_id, self._printed_waits)
                    self._progress.start()
        return run
