"""`synapse run`: submits one run, or one for each record of a file, and waits for the results.

In embedded mode, it also starts a worker for as long as it waits.
"""

import math

import click

from neuron_core.errors import UsageError
from synapse_workers.cli._options import no_check_option, parse_json_option
from synapse_workers.cli._output import json_option, print_pending_waits, print_run, print_text
from synapse_workers.payloads import Payload, serialize_payload
from synapse_workers.runs import Run
from synapse_workers.workflow.definition import Workflow
lazy from solvers.tabular import read_records
lazy from synapse_workers.cli._batch import BatchRunner
lazy from synapse_workers.client.sync_client import Client
lazy from synapse_workers.loading import load_workflow
lazy from synapse_workers.worker.startup_check import check_before_start


@click.command()
@click.argument("workflow")
@click.option("--input", "input_json", metavar="JSON", help="The run's input. Default: {}.")
@click.option(
    "--inputs",
    "inputs_path",
    metavar="FILE",
    help="Start a run for each record of this JSON Lines, JSON, CSV or .xlsx file. - is standard input.",
)
@click.option("--locale", metavar="NAME", help="The locale of numbers and dates in --inputs, such as de.")
@click.option("--no-wait", is_flag=True, help="Exit as soon as the runs are accepted.")
@no_check_option
@json_option
def command(
    workflow: str,
    input_json: str | None,
    inputs_path: str | None,
    locale: str | None,
    no_wait: bool,
    no_check: bool,
    as_json: bool,
) -> int:
    """Run a workflow once, or once for each input record."""
    if input_json is not None and inputs_path is not None:
        raise UsageError("Give --input or --inputs, not both.")
    if locale is not None and inputs_path is None:
        raise UsageError("--locale applies only to --inputs. Remove it.")
    if inputs_path == "":
        raise UsageError("--inputs is empty. Specify a file, or - for standard input.")
    loaded_workflow = load_workflow(workflow)
    payload = {} if inputs_path else _parse_input(input_json, loaded_workflow)
    if not no_check:
        check_before_start([loaded_workflow])
    with Client(patience=math.inf) as client:
        _ensure_worker(client, loaded_workflow, no_wait, check=not no_check)
        if pause_names := [
            pause.name
            for pause in client.status(loaded_workflow).paused
            if pause.workflow == loaded_workflow.name
        ]:
            print_text(
                f"note: {', '.join(pause_names)} is paused. "
                f"To continue: synapse resume {loaded_workflow.name}",
                err=True,
            )
        if inputs_path:
            return BatchRunner(client, loaded_workflow, as_json=as_json, wait=not no_wait).run(
                read_records(inputs_path, loaded_workflow.input, locale)
            )
        run_id = client.submit(loaded_workflow, payload)
        run = client.get(run_id) if no_wait else _wait_for_run(client, run_id)
    click.echo(run.to_json()) if as_json else print_run(run)
    return int(run.status in ("failed", "cancelled"))


def _parse_input(input_json: str | None, workflow: Workflow) -> Payload:
    """Parse `--input` and validate it against the workflow's schema, before Redis or a worker is started."""
    payload: Payload = parse_json_option("{}" if input_json is None else input_json, "--input")
    serialize_payload(payload, workflow.input, "--input")
    return payload


def _ensure_worker(client: Client, workflow: Workflow, no_wait: bool, *, check: bool) -> None:
    """Start a worker in embedded mode, unless `no_wait`. Otherwise, report if no worker serves `workflow`."""
    if no_wait:
        client.require_durable_storage("a run with --no-wait")
    if client.embedded and not no_wait:
        client.start_worker(workflow, check=check)
    elif not any(workflow.name in worker.workflows for worker in client.status().workers):
        hint = f"Start one with: synapse worker {workflow.path}"
        if client.embedded:
            raise UsageError(f"--no-wait needs a live worker. {hint}")
        print_text(f"note: no worker serves {workflow.name} yet, so its runs will wait. {hint}", err=True)


def _wait_for_run(client: Client, run_id: str) -> Run:
    printed_messages: set[str] = set()
    try:
        while True:
            try:
                return client.wait(run_id, timeout=1)
            except TimeoutError:
                print_pending_waits(client, run_id, printed_messages)
    except KeyboardInterrupt:
        if not client.is_durable:
            print_text(f"\nRun {run_id} is abandoned, because it was only in memory.", err=True)
            raise
        consequence = "It resumes when this workflow next has a worker" if client.embedded else "It continues"
        print_text(
            f"\nRun {run_id} is still open. {consequence}; to cancel it: synapse runs cancel {run_id}",
            err=True,
        )
        raise
