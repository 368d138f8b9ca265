"""Formats runs, steps and events for a terminal.

Payloads and model output are untrusted, so control characters in them are escaped and no markup is
interpreted.
"""

import contextlib
import json
import shlex
import time
from collections.abc import Iterable

import click

from neuron_core.contract import RunEvent
from neuron_core.engine.event_formatter import format_event
from neuron_core.error_text import escape_unprintable
from neuron_core.serialization.json_values import format_excerpt
from neuron_core.tracebacks import get_event_traceback
from synapse_workers.errors import UnknownRun
from synapse_workers.runs import Event, Run, Step
lazy from synapse_workers.client.sync_client import Client

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object per line.")

_STATUS_COLORS = {"completed": "green", "failed": "red", "waiting": "yellow", "running": "blue"}


def print_text(text: str = "", *, err: bool = False) -> None:
    """Print `text` with control characters other than newline escaped, to standard error if `err` is true."""
    click.echo(escape_unprintable(text, allowed_characters="\n"), err=err)


def format_status(status: str, width: int = 0) -> str:
    """Return `status` in its terminal color, padded to `width` characters."""
    return click.style(status.ljust(width), fg=_STATUS_COLORS.get(status))


def print_table(rows: list[list[str]]) -> None:
    """Print `rows` in aligned columns. The first row is the header, and cells may contain color codes."""
    widths = [max(len(click.unstyle(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row_index, row in enumerate(rows):
        cells = (
            cell + " " * (width - len(click.unstyle(cell))) for cell, width in zip(row, widths, strict=True)
        )
        click.echo(click.style("  ".join(cells).rstrip(), bold=row_index == 0 or None))


def format_duration(seconds: float) -> str:
    """Format `seconds` in a unit that suits its size, such as "3 d", "1.5 s" or "20 ms"."""
    for unit, unit_seconds in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= unit_seconds * 2:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def print_run(run: Run, events: Iterable[Event] | None = None) -> None:
    """Print the status of `run`, one line for each step, and its output or error.

    With `events`, also print the run's metadata and input, each step's history, and the items of a fan-out.
    """
    duration = f" in {format_duration(run.ended - run.created)}" if run.ended else ""
    click.echo(f"{click.style(run.workflow, bold=True)} {run.run_id}: {format_status(run.status)}{duration}")
    lines_by_step: dict[int | None, list[str]] = {}
    if events is not None:
        print_text(f"started {_format_timestamp(run.created)}")
        if parent := run.parent:
            print_text(f"parent: {parent.workflow} {parent.run_id}, step {parent.step}")
        if run.labels:
            print_text(
                "labels: " + " ".join(f"{name}={value!r}" for name, value in sorted(run.labels.items()))
            )
        for model, usage in run.usage.models.items():
            cost = "" if usage.cost is None else f", cost {usage.cost:.6f}".rstrip("0").rstrip(".")
            calls = f"{usage.calls:,} call{'s' * (usage.calls != 1)}"
            print_text(
                f"{model}: {calls}, {usage.input_tokens:,} tokens in, {usage.output_tokens:,} out{cost}"
            )
        print_text(f"input: {format_excerpt(run.input, 2000)}")
        # Print each distinct traceback once, because retries and fan-out items usually fail in the same way.
        seen_tracebacks = {""}
        for event in events:
            if event.type == "run_moved":
                print_text(f"moved from version {event.data['from']} to {event.data['to']}")
            lines_by_step.setdefault(event.step, []).extend(_format_event_lines(event))
            if (traceback := get_event_traceback(event.data)) not in seen_tracebacks:
                seen_tracebacks.add(traceback)
                lines_by_step[event.step] += [f"  {line}" for line in traceback.splitlines()]
    steps = [*run.steps, *run.held]
    width = max((len(step.role) for step in steps), default=0)
    for step in steps:
        _print_step(step, step.role.ljust(width), lines_by_step, "  ")
        for index, item in enumerate(step.items if events is not None else ()):
            _print_step(item, f"item {index}", lines_by_step, "    ")
    if run.output is not None:
        print_text(f"output: {json.dumps(run.output, indent=2, ensure_ascii=False)}")
    if run.error:
        print_text(f"error: {run.error}")


def print_pending_waits(client: Client, run_id: str, printed_messages: set[str]) -> None:
    """Print what a run and its child runs wait for to standard error, with the command that resolves each
    wait.

    Args:
        client: The connection to read the runs through.
        run_id: The run to inspect.
        printed_messages: The messages that earlier calls printed, which are skipped. New ones are added to
            it.
    """
    run = client.get(run_id, payloads=False)
    if run.status == "waiting":
        # An approval's question is read only with the payloads.
        run = client.get(run_id)
    for step in (
        candidate
        for parent_step in run.steps
        for candidate in (parent_step, *parent_step.items)
        if candidate.status == "waiting"
    ):
        if step.needs_person:
            hint = f"\n  {_format_approve_command(run.run_id, step)}   (or deny)"
        elif wait := step.wait:
            signal_commands = (
                ["synapse", "signal", run.workflow, name, wait.key or ""] for name in wait.missing
            )
            hint = f", until {_format_timestamp(wait.deadline)}" + "".join(
                f"\n  {shlex.join(arguments)}" for arguments in signal_commands
            )
        else:
            with contextlib.suppress(UnknownRun):
                if step.child:
                    print_pending_waits(client, step.child, printed_messages)
            continue
        if (line := f"Waiting for {step.waiting_for}{hint}") not in printed_messages:
            printed_messages.add(line)
            print_text(line, err=True)


def _format_timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _format_decision(event: Event) -> Iterable[str]:
    data = event.data
    if data["verdict"] == "timeout":
        yield "nobody answered in time"
        return
    author = f" by {data['by']}{' (name stated, not checked)' * data['stated']}" if data.get("by") else ""
    comment = f": {format_excerpt(data['comment'], 2000)}" if data.get("comment") else ""
    yield f"{data['verdict']}{author} at {_format_timestamp(event.time)}{comment}"
    if data.get("data"):
        yield f"changed {format_excerpt(data['before'], 1000)} to {format_excerpt(data['data'], 1000)}"


def _print_step(step: Step, label: str, lines_by_step: dict[int | None, list[str]], indent: str) -> None:
    notes = [
        f"-> {step.outcome}" if step.outcome and step.outcome != step.status else "",
        f"({len(step.items)} items)" if step.items else "",
        f"({step.attempts} attempts)" if step.attempts > 1 else "",
        f"for {step.waiting_for}" if step.waiting_for else "",
        f"(step {step.number})" if step.needs_person else "",
        f"(question {step.question.id})" if step.question else "",
    ]
    notes_text = escape_unprintable(" ".join(filter(None, notes)))
    click.echo(f"{indent}{label}  {format_status(step.status)} {notes_text}".rstrip())
    if lines_by_step:
        output = [] if step.output is None else [f"output: {format_excerpt(step.output, 300)}"]
        for line in (*lines_by_step.get(step.number, ()), *output):
            print_text(f"{indent}    {line}".replace("\n", " "))


def _format_event_lines(event: Event) -> Iterable[str]:
    data = event.data
    match event.type:
        case "attempt_failed":
            return [f"attempt failed, next in {format_duration(data['retry_in'])}: {data['error']}"]
        case "lease_lost":
            return ["its worker stopped sending heartbeats, so the step was requeued"]
        case "asked":
            rejection_lines = [data["refused"]] if "refused" in data else []
            return [
                *rejection_lines,
                " ".join(filter(None, ["asked", data.get("assignee"), "for", data["question"]])),
            ]
        case "decided":
            return _format_decision(event)
        case "waiting":
            return [f"waited for {data['for']}, until {_format_timestamp(data['deadline'])}"]
        case "signal" | "signal_repeated":
            repeat_note = " again, and kept the first" * (event.type != "signal")
            return [f"got the signal {data['name']}{repeat_note}: {format_excerpt(data['data'], 300)}"]
        case "signal_refused":
            return [f"rejected the signal {data['name']}: {data['reason']}"]
        case "time_up":
            return ["the time was up"]
        case "child_started":
            return [f"child: {data['workflow']} {data['run_id']}"]
        case "child_ended":
            return [f"its child {data['status']}"]
        case "step_retried":
            return ["retried on request"]
        case "fallback":
            return [f"fell back on {data['function']}: {data['reason']}"]
        case "fallback_failed":
            return [data["error"]]
        case "model_replied":
            return [f"{data['model']} replied: {format_excerpt(data['text'], 300)}"]
        case "solved":
            proof = data["proof"]
            detail = proof["error"] or format_excerpt(proof["model"], 300)
            return [f"{proof['backend']} says {proof['status']}: {detail}"]
        case "text_read":
            return [f"read {format_excerpt(data['text'], 300)}"]
        case "weighed":
            decision = data["decision"]
            missing_lines = [f"needs {', '.join(decision['missing'])}"] if decision["missing"] else []
            return missing_lines or [reason["says"] for reason in decision["because"]]
        case "finished":  # The step's status line already shows the outcome.
            return []
    return format_event(RunEvent(type=event.type, data=data))


def _format_approve_command(run_id: str, step: Step) -> str:
    """Return the command that approves the pending question of `step`, and no later one."""
    command = f"synapse runs approve {run_id} --step {step.number}"
    if question := step.question:
        command += f" --question {question.id}{' --by NAME' if question.assignee else ''}"
    return command
