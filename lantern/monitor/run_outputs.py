"""Extracts the gate's report and the speaker's message from a run of Lantern's workflow."""

from typing import Any

from lantern.alerts.gate import GateReport
from lantern.speaker import compose_message
from synapse_workers import Run


def get_role_output(run: Run, role: str) -> dict[str, Any] | None:
    """Return the output of the completed step of `role` in `run`, or None if there is none."""
    return next((step.output for step in run.steps if step.role == role and step.status == "completed"), None)


def get_message(run: Run) -> dict[str, Any] | None:
    """Return the message of `run`, or None if it has none yet.

    The speaker can be slow or fail, so until it completes the message is built from the notifier's output.
    """
    notifier_output = next((step.output for step in run.steps if step.role == "signal_notifier"), None)
    speaker_output = get_role_output(run, "signal_speaker")
    return speaker_output or (compose_message(notifier_output) if notifier_output else None)


def get_report(run: Run) -> GateReport | None:
    """Return the gate's report in `run`, or None if the gate has not completed."""
    output = get_role_output(run, "signal_policy_gate")
    return None if output is None else GateReport.model_validate(output)
