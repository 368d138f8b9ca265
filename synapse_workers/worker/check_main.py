"""The process that `startup_check.py` starts: python -m synapse_workers.worker.check_main

It reads a JSON request from standard input. For each workflow it writes two lines to standard output: a
provisional `CheckResult`, and then the final one. SIGPROF kills it between them at the CPU limit.
"""

import gc
import json
import os
import signal
import sys

lazy from neuron_core.errors import UsageError
lazy from synapse_workers.check import check_workflow
lazy from synapse_workers.check.analyses.outcomes import check_outcome_routes
lazy from synapse_workers.check.finding_text import format_finding
lazy from synapse_workers.worker.startup_check import CheckResult
lazy from synapse_workers.workflow.definition import Workflow
lazy from synapse_workers.workflow.loader import raise_diagnostics, read_workflow


def check_files(paths: list[str], import_paths: list[str], cpu_limit_seconds: float) -> None:
    """Check workflow files, and write their results to standard output.

    Args:
        paths: The workflow files.
        import_paths: The `sys.path` of the parent process.
        cpu_limit_seconds: The CPU time that the check of one workflow may use.
    """
    # This precedes the lazy imports, which frequent garbage collections would slow down.
    gc.set_threshold(50_000)
    sys.path[:] = import_paths
    with open(os.dup(1), "w", buffering=1, encoding="utf-8") as output:
        # What a user's module prints must not mix with the results.
        os.dup2(2, 1)
        for workflow in map(read_workflow, paths):
            print(_build_provisional_result(workflow, cpu_limit_seconds).model_dump_json(), file=output)
            # The signal's default action also ends a long call into Z3, which a Python handler could not.
            signal.setitimer(signal.ITIMER_PROF, cpu_limit_seconds)
            report = check_workflow(workflow)
            signal.setitimer(signal.ITIMER_PROF, 0)
            findings = [format_finding(finding) for finding in report.findings]
            result = CheckResult(version=workflow.version, ok=report.ok, findings=findings)
            print(result.model_dump_json(), file=output)


def _build_provisional_result(workflow: Workflow, cpu_limit_seconds: float) -> CheckResult:
    """Return the result for a check of `workflow` that times out. Routing errors need no solver."""
    try:
        for member in workflow.workflow_tree.values():
            diagnostics = check_outcome_routes(member)
            raise_diagnostics(member, (item for item in diagnostics if item.severity == "error"))
    except UsageError as error:
        return CheckResult(version=workflow.version, ok=False, findings=[str(error)])
    warning = (
        f"warning: not proved that {workflow.name} is sound: its check exceeded {cpu_limit_seconds:g} s of "
        'CPU time. "synapse check" has no such limit. [not_proved]'
    )
    return CheckResult(version=workflow.version, ok=True, findings=[warning])


if __name__ == "__main__":
    check_files(**json.load(sys.stdin))
    # A thread that a user's module has started must not keep the process alive.
    os._exit(0)
