"""`synapse eval`: runs a model on a file of tasks with and without Synapse's guards, and compares the scores.

The `evaluation` package does the grading. This module has the options, the progress display and the table.
"""

import asyncio
import functools
from collections import Counter
from pathlib import Path

import click
lazy from rich.console import Console
lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from neuron_core.error_text import escape_unprintable
from neuron_core.errors import SynapseError, UsageError
from neuron_core.models import ModelError, RetryingModel
from synapse_workers.settings import Settings
lazy from solvers import NeuroSymbolicAgent
lazy from solvers.backends import load_backend
lazy from solvers.formalization.extractor import FormalizationForm
lazy from synapse_workers.evaluation.cache import CachedModel
lazy from synapse_workers.evaluation.report import EvaluationReport, Proportion, VariantSummary
lazy from synapse_workers.evaluation.rulebooks import CaseInput, RulebookCase
lazy from synapse_workers.evaluation.runner import evaluate_facts, evaluate_tasks
lazy from synapse_workers.evaluation.task_loader import read_tasks
lazy from synapse_workers.evaluation.verdict import TaskVerdict

_RETRY_SECONDS = 30
# The table rows that apply to only one kind of task.
_TASK_KIND_BY_ROW = {
    "invalid calls": "tool calls",
    "policy breaches": "whole tasks",
    "false claims": "whole tasks",
}


@click.command("eval", context_settings={"show_default": True})
@click.argument("paths", metavar="[RULEBOOK] FILE", nargs=-1, required=True)
@click.option(
    "--from",
    "case_input",
    type=click.Choice(["text", "facts"]),
    help="Use only the text or only the facts of each rulebook case. Default: both.",
)
@click.option("--locale", metavar="NAME", help="The locale of numbers and dates in FILE's cells, such as de.")
@click.option("--limit", type=click.IntRange(1), help="Run at most this many tasks, from the start of FILE.")
@click.option("--backend", metavar="NAME", default="z3", help="The solver backend for problems.")
@click.option(
    "--agreement", type=click.IntRange(1), default=2, help="The number of derivations that must agree."
)
@click.option("--max-proposals", type=click.IntRange(1), default=3, help="The maximum attempts per problem.")
@click.option(
    "--form",
    type=click.Choice(["auto", "equations", "native"]),
    default="auto",
    help="The formalization form, as in `synapse solve`.",
)
@click.option("--concurrency", type=click.IntRange(1), default=1, help="The number of tasks to run at once.")
@click.option(
    "--cache", type=click.Path(path_type=Path), help="The reply cache directory. Default: under SYNAPSE_HOME."
)
@click.option("--no-cache", is_flag=True, help="Do not read or write cached replies.")
@click.option("--details", is_flag=True, help="Also list each task's answers.")
@click.option("--json", "as_json", is_flag=True, help="Print the report, with each task, as one JSON object.")
def command(
    paths: tuple[str, ...],
    case_input: CaseInput | None,
    locale: str | None,
    limit: int | None,
    backend: str,
    agreement: int,
    max_proposals: int,
    form: FormalizationForm,
    concurrency: int,
    cache: Path | None,
    no_cache: bool,
    details: bool,
    as_json: bool,
) -> None:
    """Evaluate SYNAPSE_MODEL with and without guards.

    FILE has problems, tool calls or whole tasks, as JSON Lines, JSON, CSV or .xlsx. Replies are cached, so
    an interrupted evaluation resumes where it stopped. With a RULEBOOK, FILE has its cases, and cases without
    a text require no model.
    """
    *rulebook, path = paths
    if rulebook[1:] or path.lower().endswith((".toml", ".dmn")):
        raise UsageError("Give a file of tasks, or a rulebook and then a file of its cases.")
    tasks = read_tasks(path, *rulebook, locale=locale)[:limit]
    if cases := [task.restrict_input(case_input) for task in tasks if isinstance(task, RulebookCase)]:
        if not any(case.text for case in cases):
            return _print_report(asyncio.run(evaluate_facts(cases)), details, as_json)
        tasks = [*cases]
    elif case_input:
        raise UsageError(f"--from applies only to a rulebook's cases, and {path} has none. Remove it.")
    settings = Settings.load()
    if (model := settings.load_model()) is None:
        raise UsageError("There is no model to evaluate. Set SYNAPSE_MODEL, such as ollama:qwen2.5:7b.")
    cache_directory = None if no_cache else cache or settings.home / "replies"
    retrying_model = RetryingModel(model, deadline_seconds=_RETRY_SECONDS)
    create_agent = functools.partial(
        NeuroSymbolicAgent,
        verifier=load_backend(backend),
        agreement=agreement,
        max_proposals=max_proposals,
        form=form,
        retry_seconds=0,
    )
    console = Console(stderr=True)
    columns = (
        "{task.description:9}",
        BarColumn(20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        "{task.fields[grade_summary]}",
    )
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        variants = ("unguarded", "guarded")
        progress_tasks = {
            variant: progress.add_task(variant, total=len(tasks), grade_summary="") for variant in variants
        }
        grade_counts = {variant: Counter[str]() for variant in variants}

        def update_progress(variant: str, verdict: TaskVerdict) -> None:
            grade_counts[variant][verdict.grade] += 1
            grade_summary = ", ".join(
                f"{count} {grade}" for grade, count in sorted(grade_counts[variant].items())
            )
            progress.update(progress_tasks[variant], advance=1, grade_summary=grade_summary)
            if progress.disable:
                click.echo(
                    f"{variant} {grade_counts[variant].total()}/{len(tasks)}: {grade_summary}", err=True
                )

        evaluation = evaluate_tasks(
            tasks,
            create_model=lambda: CachedModel(
                retrying_model, cache_directory, server_url=settings.base_url or ""
            ),
            create_agent=create_agent,
            concurrency=concurrency,
            on_verdict=update_progress,
        )
        try:
            report = asyncio.run(evaluation)
        except ModelError as error:
            resume_hint = (
                " The replies so far are cached: run the command again to resume." if cache_directory else ""
            )
            raise SynapseError(f"{error}{resume_hint}") from None
    _print_report(report, details, as_json)


def _print_report(report: EvaluationReport, details: bool, as_json: bool) -> None:
    if as_json:
        click.echo(report.model_dump_json())
    else:
        _print_report_table(report, details)


def _print_report_table(report: EvaluationReport, details: bool) -> None:
    if details:
        for task in report.tasks:
            click.secho(escape_unprintable(task.id), bold=True)
            for variant, verdict in (("guarded", task.guarded), ("unguarded", task.unguarded)):
                if verdict:
                    answer_text = escape_unprintable(" ".join(verdict.answer.split())[:200])
                    click.echo(f"  {variant:9}  {verdict.grade:9}  {answer_text}")
        click.echo()
    count_text = f"{len(report.tasks)} {report.kind.removesuffix('s' * (len(report.tasks) == 1))}"
    if not (report.model and report.unguarded):
        click.secho(f"{count_text}, from their facts\n", bold=True)
        for row in ("right", "wrong", "abstained"):
            click.echo(f"{row:18}{_format_column(report.guarded)[row]}")
        return
    click.secho(f"{escape_unprintable(report.model)} on {count_text}\n", bold=True)
    guarded, unguarded = _format_column(report.guarded), _format_column(report.unguarded)
    click.secho(f"{'':18}{'guarded':28}unguarded", bold=True)
    for row in guarded:
        if _TASK_KIND_BY_ROW.get(row, report.kind) == report.kind:
            click.echo(f"{row:18}{guarded[row]:28}{unguarded[row]}")
    click.echo("\nBrackets show 95% confidence intervals. Cached replies count at their original cost.")


def _format_column(variant: VariantSummary) -> dict[str, str]:
    tokens = (
        "unknown" if count is None else f"{count:,}"
        for count in (variant.input_tokens, variant.output_tokens)
    )
    return {
        "right": _format_proportion(variant.right),
        "wrong": _format_proportion(variant.wrong),
        "abstained": _format_proportion(variant.abstained),
        "right if answered": _format_proportion(variant.precision),
        "invalid calls": str(variant.invalid_calls),
        "policy breaches": str(variant.policy_breaches),
        "false claims": str(variant.false_claims),
        "model calls": f"{variant.model_calls} ({variant.cached_calls} cached)",
        "tokens in, out": ", ".join(tokens),
        "model time": f"{variant.model_seconds:,.1f} s",
    }


def _format_proportion(proportion: Proportion) -> str:
    if not proportion.of:
        return "none answered"
    count_text = f"{proportion.count}/{proportion.of}".ljust(2 * len(str(proportion.of)) + 1)
    return (
        f"{count_text} {proportion.count / proportion.of:4.0%} [{proportion.low:.0%}, {proportion.high:.0%}]"
    )
