"""Implements the `--all` option of `synapse runs retry` and `cancel`: a dry run, a prompt, then the
operation.
"""

import sys
from collections.abc import Callable

import click

from neuron_core.errors import UsageError
from synapse_workers.cli._output import print_text
from synapse_workers.runs import BulkResult

_MAX_LISTED_RUN_IDS = 5


def run_bulk_operation(
    operation: Callable[..., BulkResult],
    verb: str,
    past_tense: str,
    *,
    skip_confirmation: bool,
    as_json: bool,
) -> BulkResult:
    """Confirm and apply a bulk operation, and print its result. Exit with status 1 if the user declines.

    Args:
        operation: `Client.retry_all` or `Client.cancel_all`, with its filters already bound.
        verb: The operation's name in the prompt, such as "Retry".
        past_tense: Its name in the result, such as "Retried".
        skip_confirmation: Whether to omit the dry run and the prompt.
        as_json: Whether to print the result as JSON.

    Raises:
        UsageError: Standard input ended before the prompt was answered.
    """
    as_of = None
    if not skip_confirmation:
        dry_run_result = operation(dry_run=True)
        as_of = dry_run_result.as_of
        if eligible_count := dry_run_result.matched - len(dry_run_result.skipped):
            _print_skipped_runs(dry_run_result, "Cannot be " + past_tense.lower())
            _confirm_or_exit(f"{verb} {_format_run_count(eligible_count)}?")
    result = operation(as_of=as_of)
    if as_json:
        click.echo(result.to_json())
    else:
        _print_skipped_runs(result, "Left out")
        print_text(
            f"{past_tense} {_format_run_count(result.changed)}." if result.matched else "No run matches."
        )
    return result


def _confirm_or_exit(prompt: str) -> None:
    try:
        is_confirmed = click.confirm(prompt, err=True)
    except click.Abort:
        if sys.stdin.isatty():
            raise
        click.echo(err=True)
        raise UsageError(
            "The prompt got no answer, so nothing was changed. To skip the confirmation, add --yes."
        ) from None
    if not is_confirmed:
        print_text("Nothing was changed.", err=True)
        sys.exit(1)


def _print_skipped_runs(result: BulkResult, heading: str) -> None:
    run_ids_by_reason: dict[str, list[str]] = {}
    for run_id, reason in result.skipped.items():
        run_ids_by_reason.setdefault(reason.replace(f"Run {run_id}", "The run"), []).append(run_id)
    for reason, run_ids in run_ids_by_reason.items():
        overflow_note = (
            f" and {len(run_ids) - _MAX_LISTED_RUN_IDS:,} more" if len(run_ids) > _MAX_LISTED_RUN_IDS else ""
        )
        print_text(
            f"{heading}: {', '.join(run_ids[:_MAX_LISTED_RUN_IDS])}{overflow_note}\n  {reason}", err=True
        )


def _format_run_count(count: int) -> str:
    return f"{count:,} run{'s' * (count != 1)}"
