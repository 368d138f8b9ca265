"""Checks a rulebook file, and reports the findings in the same form as those of a workflow."""

import os

from neuron_core.serialization.toml.parser import parse_toml
from neuron_core.text_files import read_text
from synapse_workers.check.report import Finding, Report
lazy from solvers.rulebooks.checker import check_rulebook as check_rules
lazy from solvers.rulebooks.dmn.document import is_dmn_file
lazy from solvers.rulebooks.loader import build_line_index, parse_rules


def is_rulebook(source: str) -> bool:
    """Return whether `source` is the path of a DMN file, or of a TOML file with a rulebook's keys."""
    if is_dmn_file(source):
        return True
    keys = parse_toml(read_text(source), source).keys() if os.path.isfile(source) else set()
    return "roles" not in keys and not keys.isdisjoint(("decides", "facts", "define", "program"))


def check_rulebook(source: str) -> Report:
    """Check the rulebook at the path `source`, and return its findings with their line numbers.

    Raises:
        UsageError: The file cannot be read, or is not a valid rulebook.
    """
    rules = parse_rules(source)
    diagnostics, line_index = check_rules(rules), build_line_index(source, rules.files[source])
    findings = [
        Finding(
            code=diagnostic.code,
            severity=diagnostic.severity,
            role=None,
            message=diagnostic.message,
            example=diagnostic.example,
            input=None,
            file=source,
            line=line_index.get_line(diagnostic.location),
        )
        for diagnostic in diagnostics
    ]
    ok = all(diagnostic.severity != "error" for diagnostic in diagnostics)
    return Report(
        ok=ok,
        proved=ok and all(diagnostic.code != "not_proved" for diagnostic in diagnostics),
        findings=tuple(sorted(findings, key=lambda finding: (finding.severity, finding.line or 0))),
    )
