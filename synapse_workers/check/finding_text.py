"""Formats findings as text, for `synapse check` and for the check at startup."""

import json
from collections.abc import Callable, Sequence

from neuron_core.error_text import escape_unprintable, to_single_line
from synapse_workers.check.report import Finding
from synapse_workers.workflow.diagnostics import PathStep

_MAX_PATH_LINES = 24


def format_finding(finding: Finding, format_severity: Callable[[str], str] = str) -> str:
    """Return the text of `finding` and its counterexample. `format_severity` can add a style."""
    location = escape_unprintable(f"{finding.file}:{finding.line}")
    message = escape_unprintable(finding.message)
    lines = [f"{location}: {format_severity(finding.severity)}: {message} [{finding.code}]"]
    if finding.example is not None:
        lines.append(f"    example: {format_json(finding.example)}")
    if finding.input and finding.input != finding.example:
        lines.append(f"    in a run with the input: {format_json(finding.input)}")
    if finding.code in ("broken_guarantee", "runs_twice", "multiple_outputs"):
        lines += _format_path(finding.path, finding.input)
    return "\n".join(lines)


def _format_path(path: Sequence[PathStep], input: object) -> list[str]:
    """Format a counterexample's steps. The notes describe each change, so only a changed final payload is
    shown.
    """
    lines = []
    for number, step in enumerate(path, start=1):
        parts = [
            f"gets {format_json(step.payload)}" if number == len(path) and step.payload != input else "",
            step.note,
        ]
        parts += [f'ends with "{step.outcome}"' if step.outcome else "breaks the guarantee"]
        predecessors = " and ".join(map(str, step.sources)) or "the start"
        role = (
            step.role
            if step.sources == (number - 1,) or number == 1
            else f"{step.role}, after {predecessors}"
        )
        lines.append(f"    {number}. {to_single_line(role + ': ' + '; '.join(filter(None, parts)))}")
    if len(lines) > _MAX_PATH_LINES:
        lines[_MAX_PATH_LINES // 2 : -_MAX_PATH_LINES // 2] = ["    ... (--json has every step)"]
    return lines


def format_json(payload: object) -> str:
    """Return `payload` as JSON, with Unicode escapes only if it has an unprintable character."""
    text = json.dumps(payload, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(payload)
