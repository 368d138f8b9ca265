"""Discharges proof obligations: finds valid inputs that match no rule, or fail an expression or a schema.

A failure is an error only if it has a replayed counterexample. One that depends on fields that no schema
describes is a `not_proved` warning.
"""

from collections.abc import Iterator
from functools import partial

from neuron_core.conditions import parse_expression
from neuron_core.conditions.tree import FieldPath
from neuron_core.serialization.toml.line_index import Location
from solvers.smt.terms import FALSE, TRUE, all_of, any_of, negate
from synapse_workers.check.analyses.proof_context import (
    ProofContext,
    attach_counterexample,
    build_not_proved_warning,
    describe_undeclared_fields,
)
from synapse_workers.check.encoding.visit import ProofObligation
from synapse_workers.check.replay.step import ReplayStep
from synapse_workers.workflow.diagnostics import Diagnostic
from synapse_workers.workflow.routing import resolve_targets


def find_rule_gaps(context: ProofContext, role_name: str) -> Iterator[Diagnostic]:
    """Yield a `rule_gap` or `not_proved` finding unless every payload matches a rule of `role_name`."""
    visits = context.encoder.visits[role_name]
    if context.is_satisfiable(any_of(*(visit.no_rule_matches for visit in visits))) is False:
        return
    # Require the fields to be declared or to come from the run's input. A function without a schema may never
    # return the value that Z3 chooses, but a caller can send any input.
    gap_conditions = []
    for visit in visits:
        fields = map(visit.rule_input.get_path, _get_rule_field_paths(context, role_name))
        gap_conditions.append(
            all_of(visit.no_rule_matches, *(any_of(field["declared"], field["given"]) for field in fields))
        )
    query = any_of(*gap_conditions)
    if counterexample := context.find_counterexample(
        query, lambda step: step.role == role_name and step.has_rule_gap
    ):
        message = (
            f'some valid input matches no rule of "{role_name}". Cover it, or add a last rule without "when".'
        )
        yield attach_counterexample(
            Diagnostic(("roles", role_name, "rules"), message, "rule_gap", role_name), counterexample
        )
    else:
        reason = (
            _describe_undeclared_rule_fields(context, role_name)
            if context.is_satisfiable(query) is False
            else context.explain_missing_counterexample(query)
        )
        yield _build_unproved_coverage_warning(role_name, reason)


def check_obligations(context: ProofContext, role_name: str) -> Iterator[Diagnostic]:
    """Yield a finding for each proof obligation of `role_name` that is violated or not proved.

    Stop at the first counterexample, because one missing field tends to violate the later obligations too.
    """
    all_obligations = [
        obligation for visit in context.encoder.visits[role_name] for obligation in visit.obligations
    ]
    for location in dict.fromkeys(obligation.location for obligation in all_obligations):
        obligations = [obligation for obligation in all_obligations if obligation.location == location]
        if (
            context.is_satisfiable(any_of(*(obligation.failure_condition for obligation in obligations)))
            is False
        ):
            continue
        first, is_rule = obligations[0], location[0] == "rules" and len(location) == 3
        query = (
            FALSE
            if first.hint
            else any_of(
                *(
                    all_of(obligation.failure_condition, *obligation.declared_fields.values())
                    for obligation in obligations
                )
            )
        )
        counterexample = context.find_counterexample(query, partial(_fails_at, role_name, location))
        if counterexample and counterexample[1].error:
            context.blocking_roles.add(role_name)
            problem, code = ("matches no rule of", "rule_gap") if is_rule else ("fails", first.code)
            error = counterexample[1].error[1]
            message = f'some valid input {problem} "{role_name}": {error}{"" if error.endswith("?") else "."}'
            # If `failed` has a route, the `input` schema may be meant to reject some payloads.
            is_handled = location == ("input",) and resolve_targets(context.workflow, role_name, "failed")
            diagnostic = Diagnostic(
                ("roles", role_name, *location),
                message,
                code,
                role_name,
                "warning" if is_handled else "error",
            )
            yield attach_counterexample(diagnostic, counterexample)
            return
        if context.is_satisfiable(query) is not False:
            reason = context.explain_missing_counterexample(query)
        elif is_rule:
            reason = _describe_undeclared_rule_fields(context, role_name)
        else:
            reason = first.hint or describe_undeclared_fields(_find_undeclared_fields(context, obligations))
        yield (
            _build_unproved_coverage_warning(role_name, reason)
            if is_rule
            else build_not_proved_warning(role_name, location, first.claim, reason)
        )


def _find_undeclared_fields(context: ProofContext, obligations: list[ProofObligation]) -> Iterator[FieldPath]:
    """Yield the outermost fields that no schema describes in some run that violates an obligation."""
    for obligation in obligations:
        for path, is_declared in obligation.declared_fields.items():
            has_undeclared_parent = any(
                obligation.declared_fields.get(path[:depth], TRUE) != TRUE for depth in range(len(path))
            )
            if not has_undeclared_parent and context.is_satisfiable(
                all_of(obligation.failure_condition, negate(is_declared))
            ):
                yield path


def _fails_at(role_name: str, location: Location, step: ReplayStep) -> bool:
    return step.role == role_name and step.error is not None and step.error[0] == location


def _get_rule_field_paths(context: ProofContext, role_name: str) -> list[FieldPath]:
    rules = context.workflow.roles[role_name].rules
    return list(
        dict.fromkeys(
            path for rule in rules if rule.when for path in parse_expression(rule.when).field_and_item_paths
        )
    )


def _describe_undeclared_rule_fields(context: ProofContext, role_name: str) -> str:
    rule_inputs = [visit.rule_input for visit in context.encoder.visits[role_name]]
    return describe_undeclared_fields(
        path
        for path in _get_rule_field_paths(context, role_name)
        if any(rule_input.get_path(path)["declared"] != TRUE for rule_input in rule_inputs)
    )


def _build_unproved_coverage_warning(role_name: str, reason: str) -> Diagnostic:
    return build_not_proved_warning(
        role_name, ("rules",), f'every input matches a rule of "{role_name}"', reason
    )
