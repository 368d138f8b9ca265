"""`synapse runs`: the subcommands that list, show, export, cancel, retry, approve and deny stored runs."""

import contextlib
import functools
import re
import textwrap
import time
from collections.abc import Callable
from itertools import islice
from pathlib import PurePath
from typing import Any

import click

from neuron_core.error_text import escape_unprintable, format_suggestion_or_choices
from neuron_core.errors import UsageError
from neuron_core.serialization.decimals import dump_json
from neuron_core.serialization.json_values import format_excerpt
from synapse_workers.cli._bulk import run_bulk_operation
from synapse_workers.cli._filters import add_filter_options
from synapse_workers.cli._options import parse_json_option
from synapse_workers.cli._output import (
    format_duration,
    format_status,
    json_option,
    print_run,
    print_table,
    print_text,
)
from synapse_workers.errors import UnknownRun
from synapse_workers.runs import OPEN_STATUSES, Run, RunSummary
lazy from synapse_workers.client.sync_client import Client
lazy from synapse_workers.ledger.versions import read_workflow_names

run_argument = click.argument("run_id")
by_option = click.option(
    "--by",
    metavar="NAME",
    help="The decider's name, recorded as unverified. An assigned approval requires it.",
)
comment_option = click.option("--comment", metavar="TEXT", help="A comment to record with the decision.")
step_option = click.option(
    "--step", type=int, help="The step's number. Optional for the run's first question."
)
question_option = click.option(
    "--question", type=int, metavar="ID", help="The question's id. Optional for the step's first question."
)
all_option = click.option(
    "--all", "all_matching", is_flag=True, help="Apply to every run that matches the filters."
)
yes_option = click.option(
    "--yes", "-y", "skip_confirmation", is_flag=True, help="With --all, do not ask for confirmation."
)

_UNSUCCESSFUL_OUTCOMES = ("denied", "exhausted", "failed", "timeout", "unverified")
_NO_NEWER_VERSION_NOTE = (
    "note: no newer version is known, so the retry uses the same version. If you have fixed the workflow, "
    "restart the workers with the fixed file, and then retry again."
)


@click.group()
def command() -> None:
    """Search and manage stored runs.

    A unique prefix of a run id is accepted wherever RUN_ID is.
    """


@command.command("list")
@add_filter_options
@click.option(
    "--limit", type=click.IntRange(1), help="The maximum number of runs. Default: 30, or all with --json."
)
@json_option
def list_runs(filters: dict[str, Any], limit: int | None, as_json: bool) -> None:
    """List runs, newest first."""
    rows = [["RUN", "WORKFLOW", "STATUS", "STARTED", "TOOK", "LABELS", "NOTE"]]
    with Client() as client:
        _warn_if_workflow_unknown(client, filters)
        summaries = client.browse(workflows=filters.pop("workflow", None), **filters)
        for summary in islice(summaries, limit or (None if as_json else 30)):
            with contextlib.suppress(UnknownRun):
                run = client.get(summary.run_id, payloads=as_json)
                click.echo(run.to_json()) if as_json else rows.append(_format_row(run, summary))
    if as_json:
        return
    if rows[1:]:
        # Omit the LABELS column, at index 5, if it is empty.
        has_labels = any(row[5] for row in rows[1:])
        print_table([row if has_labels else row[:5] + row[6:] for row in rows])
    else:
        print_text("No runs.")


def _format_row(run: Run, summary: RunSummary) -> list[str]:
    unsuccessful_outcomes = ", ".join(
        outcome for outcome in summary.outcomes if outcome in _UNSUCCESSFUL_OUTCOMES
    )
    steps_and_items = (part for step in (*run.steps, *run.held) for part in (step, *step.items))
    waits = (f"waits for {part.waiting_for}" for part in steps_and_items if part.waiting_for)
    note = run.error or next(waits, unsuccessful_outcomes and f"a step ended: {unsuccessful_outcomes}")
    labels = escape_unprintable(" ".join(f"{name}={value}" for name, value in sorted(run.labels.items())))
    return [
        run.run_id,
        run.workflow,
        format_status(run.status),
        time.strftime("%b %d %H:%M:%S", time.localtime(run.created)),
        format_duration(run.ended - run.created) if run.ended else "",
        labels if len(labels) <= 50 else f"{labels[:47]}...",
        textwrap.shorten(escape_unprintable(note), 60, placeholder="..."),
    ]


@command.command("export")
@add_filter_options
def export_runs(filters: dict[str, Any]) -> None:
    """Print runs with their events, as JSON Lines."""
    with Client() as client:
        _warn_if_workflow_unknown(client, filters)
        for run in client.export(**filters):
            click.echo(dump_json(run))


@command.command("show")
@run_argument
@json_option
def show_run(run_id: str, as_json: bool) -> None:
    """Show a run's history: each step, proposal, rejection and result."""
    with Client() as client:
        run_id = _resolve_run_id(client, run_id)
        run, events = client.get(run_id), list(client.events(run_id, follow=False))
    if as_json:
        click.echo(dump_json({**run.model_dump(), "events": [event.model_dump() for event in events]}))
    else:
        print_run(run, events)


@command.command("cancel")
@click.argument("run_id", required=False)
@all_option
@add_filter_options
@yes_option
@json_option
def cancel_runs(
    run_id: str | None, all_matching: bool, filters: dict[str, Any], skip_confirmation: bool, as_json: bool
) -> int:
    """Cancel one run, or all matching runs."""
    if single_run_id := _validate_run_selection(run_id, all_matching, filters):
        _apply_to_run(single_run_id, as_json, Client.cancel)
        return 0
    with Client() as client:
        _warn_if_workflow_unknown(client, filters)
        operation = functools.partial(client.cancel_all, **filters)
        result = run_bulk_operation(
            operation, "Cancel", "Cancelled", skip_confirmation=skip_confirmation, as_json=as_json
        )
        return int(bool(result.skipped))


@command.command("retry")
@click.argument("run_id", required=False)
@all_option
@add_filter_options
@click.option("--latest", is_flag=True, help="First migrate each run to the newest version of its workflow.")
@yes_option
@json_option
def retry_runs(
    run_id: str | None,
    all_matching: bool,
    filters: dict[str, Any],
    latest: bool,
    skip_confirmation: bool,
    as_json: bool,
) -> int:
    """Resume one failed run, or all matching runs, from the step that failed."""
    if single_run_id := _validate_run_selection(run_id, all_matching, filters):
        _apply_to_run(single_run_id, as_json, _retry_on_latest if latest else Client.retry)
        return 0
    with Client() as client:
        _warn_if_workflow_unknown(client, filters)
        operation = functools.partial(client.retry_all, latest=latest, **filters)
        result = run_bulk_operation(
            operation, "Retry", "Retried", skip_confirmation=skip_confirmation, as_json=as_json
        )
        if latest and result.changed and not result.moved:
            print_text(_NO_NEWER_VERSION_NOTE, err=True)
        if result.changed and not client.status().workers:
            print_text(
                "note: there is no worker. The runs continue when `synapse worker` serves them.", err=True
            )
    return int(bool(result.skipped))


@command.command("approve")
@run_argument
@step_option
@question_option
@by_option
@comment_option
@click.option("--data", metavar="JSON", help="New values for the fields of the approval's form.")
@json_option
def approve_step(run_id: str, data: str | None, as_json: bool, **answer: Any) -> None:
    """Approve a step that waits for a person."""
    corrections = None if data is None else parse_json_option(data, "--data")
    _apply_to_run(run_id, as_json, functools.partial(Client.approve, data=corrections, **answer))


@command.command("deny")
@run_argument
@step_option
@question_option
@by_option
@comment_option
@json_option
def deny_step(run_id: str, as_json: bool, **answer: Any) -> None:
    """Deny the approval that a step waits for."""
    _apply_to_run(run_id, as_json, functools.partial(Client.deny, **answer))


def _retry_on_latest(client: Client, run_id: str) -> None:
    version = client.get(run_id, payloads=False).version
    client.retry(run_id, latest=True)
    if client.get(run_id, payloads=False).version == version:
        print_text(_NO_NEWER_VERSION_NOTE, err=True)


def _warn_if_workflow_unknown(client: Client, filters: dict[str, Any]) -> None:
    if (name := filters.get("workflow")) is None:
        return
    known_names = read_workflow_names(client._store)
    if name not in known_names and not client.count(workflow=name):
        stem = PurePath(name).stem
        hint = (
            f'Did you mean "{stem}"?'
            if stem in known_names
            else format_suggestion_or_choices(stem, known_names)
        )
        print_text(f"note: no workflow is named {format_excerpt(name, 100)}. {hint}", err=True)


def _validate_run_selection(run_id: str | None, all_matching: bool, filters: dict[str, Any]) -> str | None:
    """Require exactly one of a run id and `--all`. Return the run id, which is None with `--all`."""
    if all_matching == bool(run_id) or (filters and not all_matching):
        raise click.UsageError("Give either a run's id, or --all with any filters.")
    return run_id


def _resolve_run_id(client: Client, id_or_prefix: str) -> str:
    """Expand a unique prefix to its run's id. Text that matches no run is returned unchanged."""
    is_prefix = re.fullmatch(r"[0-9a-fA-F]{1,19}", id_or_prefix)
    matching_ids = (
        [run.run_id for run in islice(client.browse(id_prefix=id_or_prefix), 2)] if is_prefix else []
    )
    if len(matching_ids) > 1:
        raise UsageError(
            f"Several runs start with {id_or_prefix}. To see them: synapse runs list --id {id_or_prefix}"
        )
    return matching_ids[0] if matching_ids else id_or_prefix


def _apply_to_run(run_id: str, as_json: bool, action: Callable[[Client, str], None]) -> None:
    """Call `action` for one run, and print the run's new status."""
    with Client() as client:
        run_id = _resolve_run_id(client, run_id)
        action(client, run_id)
        run = client.get(run_id)
        if run.status in OPEN_STATUSES and not any(
            run.workflow in worker.workflows for worker in client.status().workers
        ):
            print_text(
                f"note: no worker serves {run.workflow}. The run continues when `synapse worker` does.",
                err=True,
            )
    click.echo(run.to_json() if as_json else f"{run.workflow} {run.run_id}: {format_status(run.status)}")
