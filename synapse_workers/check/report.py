"""The checker's entry point: runs every analysis on a workflow and its descendants, and builds the report."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from neuron_core.errors import UsageError
from neuron_core.serialization.toml.line_index import LineIndex, Location
from solvers.smt.terms import UnprovableError
from synapse_workers.check.analyses import warnings
from synapse_workers.check.analyses.dead_code import find_dead_code
from synapse_workers.check.analyses.deadlocks import find_self_deadlocks
from synapse_workers.check.analyses.early_endings import find_early_endings
from synapse_workers.check.analyses.guarantees import list_assumptions, prove_guarantee
from synapse_workers.check.analyses.obligations import check_obligations, find_rule_gaps
from synapse_workers.check.analyses.outcomes import check_outcome_routes
from synapse_workers.check.analyses.outputs import find_multiple_outputs
from synapse_workers.check.analyses.proof_context import ProofContext
from synapse_workers.check.analyses.rulebooks import check_role_rulebooks
from synapse_workers.check.analyses.stale_fields import find_stale_fields
from synapse_workers.check.analyses.starvation import find_starvation
from synapse_workers.check.analyses.unknown_fields import (
    find_misspelled_guarantee_fields,
    find_unknown_fields,
)
from synapse_workers.check.analyses.unusable_values import find_unusable_values
from synapse_workers.check.encoding.workflow_encoder import WorkflowEncoder
from synapse_workers.workflow.definition import Workflow
from synapse_workers.workflow.diagnostics import Diagnostic, PathStep
from synapse_workers.workflow.guarantees import Guarantee
from synapse_workers.workflow.loader import format_path, read_line_index
from synapse_workers.workflow.structure import find_structural_errors, find_unknown_roles

# The warnings that make `Report.proved` false, because a run may still fail in an unintended way.
_INCONCLUSIVE_CODES = ("not_proved", "starved_join", "early_ending", "self_deadlock")


class Finding(BaseModel):
    """An error or a warning about a workflow or a rulebook.

    Attributes:
        code: The kind of finding, such as "rule_gap".
        role: The role that it is about, if any.
        example: The run's input if that alone causes the defect, or else the payload that causes it.
        input: The input of the counterexample run.
        path: The steps of that run that lead to the defect.
    """

    model_config = ConfigDict(frozen=True)

    code: str
    severity: Literal["error", "warning"]
    role: str | None
    message: str
    example: dict[str, Any] | None
    input: dict[str, Any] | None
    file: str | None
    line: int | None
    path: tuple[PathStep, ...] = ()


class Verdict(BaseModel):
    """The result of checking one guarantee.

    Attributes:
        name: The guarantee's name.
        statement: What it guarantees, in English.
        at: The role or tool that it is about, or "complete".
        reason: Why it is broken or not proved.
        assumes: The assumptions about user code that its proof relies on.
        input: If it is broken, the input of a run that violates it.
        path: The steps of that run that lead to the violation.
    """

    model_config = ConfigDict(frozen=True)

    name: str
    statement: str
    at: str | None
    status: Literal["proved", "broken", "not_proved"]
    reason: str | None
    assumes: tuple[str, ...]
    input: dict[str, Any] | None
    path: tuple[PathStep, ...]
    line: int | None


class Report(BaseModel):
    """The result of a check.

    Attributes:
        ok: Whether no finding is an error.
        proved: Whether, in addition, every analysis was conclusive.
        findings: The errors and warnings.
        guarantees: The verdict on each guarantee, including those of descendant workflows.
    """

    model_config = ConfigDict(frozen=True)

    ok: bool
    proved: bool
    findings: tuple[Finding, ...]
    guarantees: tuple[Verdict, ...] = ()


def check_workflow(workflow: Workflow) -> Report:
    """Check `workflow` and its descendants, and return the findings and the verdicts on their guarantees.

    It is safe to call from any thread, and it calls none of the workflow's functions or models.
    """
    report, diagnostics = _check_single_workflow(workflow)
    findings, verdicts, ok, proved = [*report.findings], [*report.guarantees], report.ok, report.proved
    for role_name, child in _iter_descendants(workflow):
        child_report, _ = _check_single_workflow(child)
        # Drop the child's `input`, which would not start this workflow, and attribute the finding to the role
        # that starts the child, because this workflow's graph does not have the child's roles.
        findings += [
            finding.model_copy(update={"role": role_name, "input": None}) for finding in child_report.findings
        ]
        for guarantee, verdict in zip(child.guarantees, child_report.guarantees, strict=True):
            parent_diagnostics = [
                diagnostic
                for diagnostic in diagnostics
                if diagnostic.location == _locate_child_guarantee(role_name, child, guarantee)
            ]
            update = (
                _build_status_fields(parent_diagnostics) if verdict.status == "proved" else {"input": None}
            )
            if verdict.status != "proved":  # The child's own finding already reports it.
                duplicate_messages = {diagnostic.message for diagnostic in parent_diagnostics}
                findings = [
                    finding
                    for finding in findings
                    if finding not in report.findings or finding.message not in duplicate_messages
                ]
            verdicts.append(
                verdict.model_copy(update={**update, "name": f"{child.name}: {verdict.name}", "line": None})
            )
        ok, proved = ok and child_report.ok, proved and child_report.proved
    return Report(ok=ok, proved=proved, findings=tuple(findings), guarantees=tuple(verdicts))


def _check_single_workflow(workflow: Workflow) -> tuple[Report, list[Diagnostic]]:
    """Return the report on `workflow` without its descendants' findings, and the diagnostics behind it."""
    # A misspelled role disconnects the graph, and any other finding would be a consequence of that.
    diagnostics = list(find_unknown_roles(workflow)) or _collect_diagnostics(workflow)
    try:
        line_index = read_line_index(workflow.path) if workflow.path else None
    except UsageError, ValueError:
        line_index = None  # The file was deleted or changed after it was loaded.
    findings = {
        (diagnostic.location, diagnostic.message): Finding(
            **{key: getattr(diagnostic, key) for key in Finding.model_fields.keys() - {"file", "line"}},
            file=format_path(workflow.path) if workflow.path else None,
            line=line_index.get_line(diagnostic.location) if line_index else None,
        )
        for diagnostic in diagnostics
    }
    ok = all(diagnostic.severity != "error" for diagnostic in diagnostics)
    report = Report(
        ok=ok,
        proved=ok and all(diagnostic.code not in _INCONCLUSIVE_CODES for diagnostic in diagnostics),
        findings=tuple(sorted(findings.values(), key=lambda finding: (finding.severity, finding.line or 0))),
        guarantees=tuple(
            _build_verdict(workflow, index, diagnostics, line_index)
            for index in range(len(workflow.guarantees))
        ),
    )
    return report, diagnostics


def _iter_descendants(workflow: Workflow) -> Iterator[tuple[str, Workflow]]:
    """Yield each descendant workflow once, after the first role of `workflow` that leads to it."""
    seen_names = {workflow.name}
    for role_name, role in workflow.roles.items():
        for file in role.child_files:
            for descendant in workflow.get_child(file).workflow_tree.values():
                if descendant.name not in seen_names:
                    seen_names.add(descendant.name)
                    yield role_name, descendant


def _locate_child_guarantee(role_name: str, child: Workflow, guarantee: Guarantee) -> Location:
    """Return the location at which to report that a parent violates `guarantee` of `child`.

    Only a prefix of it exists in the parent's file. The rest identifies the guarantee.
    """
    return "roles", role_name, "workflow", child.name, child.guarantees.index(guarantee)


def _build_status_fields(diagnostics: list[Diagnostic]) -> dict[str, Any]:
    """Return the fields of a `Verdict` that follow from the `diagnostics` about its guarantee."""
    violation = next(
        (diagnostic for diagnostic in diagnostics if diagnostic.code == "broken_guarantee"), None
    )
    diagnostic = violation or next(iter(diagnostics), None)
    return {
        "status": "broken" if violation else "not_proved" if diagnostic else "proved",
        "reason": diagnostic and (diagnostic.reason or diagnostic.message),
        "input": violation and violation.input,
        "path": violation.path if violation else (),
        **({"assumes": ()} if diagnostic else {}),
    }


def _build_verdict(
    workflow: Workflow, index: int, diagnostics: list[Diagnostic], line_index: LineIndex | None
) -> Verdict:
    guarantee, location = workflow.guarantees[index], ("guarantees", index)
    relevant_diagnostics = [
        diagnostic
        for diagnostic in diagnostics
        if diagnostic.location[:2] in (location, ()) or diagnostic.code == "unknown_role"
    ]
    status_fields: dict[str, Any] = {
        "assumes": () if relevant_diagnostics else tuple(list_assumptions(workflow, guarantee)),
        **_build_status_fields(relevant_diagnostics),
    }
    return Verdict(
        name=guarantee.title,
        statement=guarantee.statement,
        at=guarantee.at,
        line=line_index.get_line(location) if line_index else None,
        **status_fields,
    )


def _collect_diagnostics(workflow: Workflow) -> list[Diagnostic]:
    diagnostics = [
        *find_structural_errors(workflow),
        *check_outcome_routes(workflow),
        *warnings.find_unenforced_formats(workflow),
        *find_self_deadlocks(workflow),
        *find_stale_fields(workflow),
    ]
    diagnostics += check_role_rulebooks(workflow)
    try:
        encoder = WorkflowEncoder(workflow)
        diagnostics += find_unknown_fields(encoder)
        with closing(ProofContext(encoder)) as context:
            diagnostics += _run_solver_analyses(context, list(diagnostics))
    except (UnprovableError, RecursionError) as error:
        reason = error if isinstance(error, UnprovableError) else "its paths are too long"
        diagnostics.append(
            Diagnostic((), f"not proved that the workflow is sound: {reason}.", "not_proved", None, "warning")
        )
    return diagnostics


def _run_solver_analyses(
    context: ProofContext, earlier_diagnostics: list[Diagnostic]
) -> Iterator[Diagnostic]:
    encoder = context.encoder
    roles_with_unknown_fields = {
        diagnostic.role
        for diagnostic in earlier_diagnostics
        if diagnostic.role and diagnostic.code == "unknown_field"
    }
    context.blocking_roles |= roles_with_unknown_fields | {
        diagnostic.role
        for diagnostic in earlier_diagnostics
        if diagnostic.role and diagnostic.code == "unrouted_outcome"
    }
    for name in encoder.visits:
        if encoder.workflow.roles[name].aggregate:
            yield from list(find_starvation(context, name)) or warnings.find_waits_exceeding_window(
                encoder.workflow, name
            )
        if name not in roles_with_unknown_fields:
            yield from find_rule_gaps(context, name)
            yield from check_obligations(context, name)
            if name not in context.blocking_roles:
                yield from find_unusable_values(context, name)
    yield from find_dead_code(context)
    # In a cycle that never ends, these two warnings would only be consequences of that error.
    if not any(diagnostic.code in ("dead_end", "unbounded_cycle") for diagnostic in earlier_diagnostics):
        yield from warnings.find_unrouted_exhaustion(context)
        yield from warnings.find_repeated_roles(context)
        yield from find_multiple_outputs(context)
    for index, guarantee in enumerate(encoder.workflow.guarantees):
        yield from find_misspelled_guarantee_fields(encoder, index)
        yield from prove_guarantee(context, guarantee, ("guarantees", index))
        yield from find_early_endings(context, index)
    for role_name, child in _iter_descendants(encoder.workflow):
        for guarantee in (guarantee for guarantee in child.guarantees if guarantee.not_from_model):
            yield from prove_guarantee(
                context, guarantee, _locate_child_guarantee(role_name, child, guarantee)
            )
