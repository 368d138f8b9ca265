"""`synapse check`: runs the static checker on a workflow or a rulebook, and prints its report.

The exit status is 1 if the report has an error, or if an open run is incompatible with the file.
"""

import json
from collections import Counter
from collections.abc import Sequence

import click

from neuron_core.error_text import escape_unprintable, to_single_line
from synapse_workers.workflow.definition import Workflow
lazy from synapse_workers.check import (
    Comparison,
    Report,
    check_workflow,
    compare_workflows,
)
lazy from synapse_workers.check.finding_text import format_finding, format_json
lazy from synapse_workers.check.rulebook_report import check_rulebook, is_rulebook
lazy from synapse_workers.client.sync_client import Client
lazy from synapse_workers.loading import load_workflow
lazy from synapse_workers.upgrades import IncompatibleRun, find_incompatible_runs
lazy from synapse_workers.workflow.loader import read_workflow

_LABEL_COLORS = {"proved": "green", "ok": "green", "broken": "red", "error": "red", "stranded": "red"}


@click.command("check")
@click.argument("source", metavar="WORKFLOW")
@click.option(
    "--against",
    metavar="OLD",
    help="Compare with this workflow file, and show an input for each changed route.",
)
@click.option("--running", is_flag=True, help="List the open runs that workers with this file cannot finish.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as one JSON object.")
@click.option(
    "--strict", is_flag=True, help="Also exit with status 1 on warnings, undecided checks and changed routes."
)
def command(source: str, against: str | None, running: bool, as_json: bool, strict: bool) -> None:
    """Verify a workflow and its guarantees, or show a counterexample.

    The analysis is static: it calls none of the workflow's functions or models. WORKFLOW can also be a
    rulebook.
    """
    comparison = stranded_runs = None
    if is_rulebook(source):
        if against or running:
            raise click.UsageError(f"--against and --running are for workflows, but {source} is a rulebook.")
        name, report, proved_properties = (
            source,
            check_rulebook(source),
            "to decide for all facts that it admits",
        )
    else:
        workflow, old_workflow = read_workflow(source), load_workflow(against) if against else None
        name, report = workflow.name, check_workflow(workflow)
        proved_properties = "free of rule gaps, starved joins and endless cycles"
        if old_workflow and not any(finding.code == "unknown_role" for finding in report.findings):
            comparison = compare_workflows(workflow, old_workflow)
        stranded_runs = _find_stranded_runs(workflow, old_workflow) if running else None
    if as_json:
        json_report = report.model_dump(exclude=None if report.guarantees else {"guarantees"})
        json_report |= {"against": comparison.model_dump()} if comparison else {}
        if stranded_runs is not None:
            json_report["stranded"] = [
                {"run_id": run.run_id, "version": run.version, "needs": run.missing_requirements}
                for run in stranded_runs
            ]
        click.echo(json.dumps(json_report))
    else:
        _print_report(escape_unprintable(name), report, proved_properties)
        if comparison:
            _print_comparison(str(against), comparison)
        if stranded_runs is not None:
            _print_stranded_runs(stranded_runs)
    if (
        not report.ok
        or stranded_runs
        or (strict and (report.findings or (comparison and not comparison.same)))
    ):
        raise SystemExit(1)


def _find_stranded_runs(workflow: Workflow, old_workflow: Workflow | None) -> list[IncompatibleRun]:
    """Return the open runs that need a role or code that `workflow` no longer has."""
    with Client() as client:
        return list(
            find_incompatible_runs(client, workflow, old_workflow.name if old_workflow else workflow.name)
        )


def _print_comparison(old_source: str, comparison: Comparison) -> None:
    for change in comparison.changes:
        change_description = (
            "now taken"
            if not change.old
            else "no longer taken"
            if not change.new
            else f"taken {change.new} times, not {change.old}"
        )
        summary = (
            f"{change.rulebook_role} decides differently"
            if change.rulebook_role
            else f"{change.route} is {change_description}"
        )
        click.echo(f"{_format_label('changed')}: {escape_unprintable(summary)}")
        click.echo(f"    example: {format_json(change.input)}")
        for label, path in (("before", change.old_path), ("now", change.new_path)):
            steps = (f"{step.role} ({'; '.join(filter(None, (step.note, step.outcome)))})" for step in path)
            click.echo(f"    {label}: {to_single_line(', '.join(steps)) or 'the input is refused'}")
    for open_question in comparison.open:
        click.echo(f"{_format_label('open')}: {escape_unprintable(open_question)}")
    if comparison.same:
        click.echo(f"Proved: every run takes the same routes as in {escape_unprintable(old_source)}.")


def _print_stranded_runs(runs: Sequence[IncompatibleRun]) -> None:
    for run in runs:
        requirements = escape_unprintable(", ".join(run.missing_requirements))
        click.echo(f"{_format_label('stranded')}: the run {run.run_id} may need {requirements}")
    if runs:
        click.echo("Keep a worker on the old file until these runs have ended, or cancel them.")
    else:
        click.echo("No run in flight would be stranded.")


def _print_report(name: str, report: Report, proved_properties: str) -> None:
    for finding in report.findings:
        click.echo(format_finding(finding, _format_label))
    for verdict in report.guarantees:
        click.echo(f"{_format_label(verdict.status.replace('_', ' '))}: {escape_unprintable(verdict.name)}")
    for assumption in dict.fromkeys(text for verdict in report.guarantees for text in verdict.assumes):
        click.echo(f"assumed: {escape_unprintable(assumption)}")
    if report.findings:
        counts = Counter(finding.severity for finding in report.findings)
        summary = ", ".join(f"{count} {severity}{'s' * (count > 1)}" for severity, count in counts.items())
        click.echo(f"{name}: {summary}" + ("; not proved." if report.ok and not report.proved else "."))
    else:
        click.echo(f"{name}: {_format_label('ok')}. Proved {proved_properties}.")


def _format_label(label: str) -> str:
    return click.style(label, fg=_LABEL_COLORS.get(label, "yellow"), bold=True)
