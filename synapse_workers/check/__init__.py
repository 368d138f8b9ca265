"""The static checker: verifies a workflow by symbolic execution with taint tracking, before it runs.

Imports run one way. `report` runs the `analyses`, which query Z3 about the formula that `encoding` builds,
and confirm each counterexample with `replay`.
"""

from synapse_workers.check.analyses.version_comparison import Change, Comparison, compare_workflows
from synapse_workers.check.report import Finding, Report, Verdict, check_workflow
from synapse_workers.workflow.diagnostics import PathStep

__all__ = [
    "Change",
    "Comparison",
    "Finding",
    "PathStep",
    "Report",
    "Verdict",
    "check_workflow",
    "compare_workflows",
]
