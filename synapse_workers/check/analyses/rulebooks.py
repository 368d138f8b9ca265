"""Runs the rulebook checker on each rulebook that a workflow's roles use."""

from collections.abc import Iterator

from synapse_workers.workflow.definition import Workflow
from synapse_workers.workflow.diagnostics import Diagnostic
lazy from solvers.rulebooks.checker import check_rulebook
lazy from solvers.rulebooks.loader import build_line_index


def check_role_rulebooks(workflow: Workflow) -> Iterator[Diagnostic]:
    """Yield the findings of each rulebook in `workflow`, located at the first role that uses the rulebook."""
    first_roles = {
        role.rulebook.rules: name for name, role in reversed(workflow.roles.items()) if role.rulebook
    }
    for rules, role_name in first_roles.items():
        file, source_text = next(iter(rules.files.items()))
        line_index = build_line_index(file, source_text)
        for finding in check_rulebook(rules):
            message = f"{file}:{line_index.get_line(finding.location)}: {finding.message}"
            location = ("roles", role_name, "rulebook")
            yield Diagnostic(location, message, finding.code, role_name, finding.severity, finding.example)
