"""Dead code detection: roles that no input reaches, and rules that are never selected."""

from collections.abc import Iterator
from functools import partial

from neuron_core.conditions import EvaluationError, parse_expression
from solvers.smt.terms import any_of
from synapse_workers.check.analyses.proof_context import (
    UNDECIDED_REASON,
    ProofContext,
    attach_counterexample,
    build_not_proved_warning,
)
from synapse_workers.check.replay.step import ReplayStep
from synapse_workers.workflow.definition import RuleConfig
from synapse_workers.workflow.diagnostics import Diagnostic
from synapse_workers.workflow.routing import resolve_targets
from synapse_workers.workflow.structure import find_reachable


def find_dead_code(context: ProofContext) -> Iterator[Diagnostic]:
    """Yield `unreachable_role` and `shadowed_rule` findings for the workflow in `context`.

    Code downstream of `context.blocking_roles` may be dead only because of the defect there, so it is
    reported only if it has a counterexample. Every outcome of a rulebook needs a route, so code that handles
    a decision is not dead merely because this workflow's facts never lead to that decision.
    """
    blocked_roles = find_reachable(context.graph, context.blocking_roles)
    downstream_roles = {target for name in blocked_roles for target in context.graph[name]}
    # Query the last role first: a run that reaches it also shows that the roles on its path are reachable.
    reachability = {
        name: context.is_satisfiable_for_any_facts(any_of(*(visit.is_reached for visit in visits)))
        for name, visits in reversed(context.encoder.visits.items())
        if name not in downstream_roles
    }
    unreachable = {name for name, is_reachable in reachability.items() if is_reachable is False}
    # A final rule without `when` is a defensive default, so neither it nor the roles that only it leads to
    # are reported.
    roles = context.workflow.roles
    roles_with_default = {
        name for name in reachability if _is_default_rule(roles[name].rules, len(roles[name].rules) - 1)
    }
    default_only_roles = {
        target
        for name in roles_with_default - unreachable
        for target in resolve_targets(context.workflow, name, roles[name].rules[-1].outcome)
    }
    default_only_roles = find_reachable(
        {name: context.graph[name] for name in unreachable}, default_only_roles & unreachable
    )
    for name, is_reachable in reachability.items():
        if is_reachable is None:
            yield build_not_proved_warning(name, (), f'some input gets to "{name}"', UNDECIDED_REASON)
        elif not is_reachable and name not in default_only_roles:
            message = f'no input gets to "{name}": the rules and schemas before it close every route to it.'
            yield Diagnostic(("roles", name), message, "unreachable_role", name)
    for name in context.encoder.visits:
        if reachability.get(name, True):
            for index in range(len(rules := roles[name].rules)):
                if _is_default_rule(rules, index):
                    continue
                diagnostics = _check_rule_reachable(context, name, index, unreachable)
                yield from (
                    diagnostic
                    for diagnostic in diagnostics
                    if name not in blocked_roles or diagnostic.example is not None
                )


def _is_default_rule(rules: tuple[RuleConfig, ...], index: int) -> bool:
    """Return whether the rule at `index` is the last of several and the only one without `when`."""
    return 0 < index == len(rules) - 1 and [rule.when is None for rule in rules] == [False] * index + [True]


def _check_rule_reachable(
    context: ProofContext, role_name: str, index: int, unreachable: set[str]
) -> Iterator[Diagnostic]:
    """Yield a finding if the rule at `index` is never selected, or if the solver cannot decide that."""
    visits, rule = context.encoder.visits[role_name], context.workflow.roles[role_name].rules[index]
    subject = f'rule {index + 1} of "{role_name}"'

    def build_diagnostic(reason: str) -> Diagnostic:
        return Diagnostic(
            ("roles", role_name, "rules", index),
            f"{subject} never applies: {reason}",
            "shadowed_rule",
            role_name,
        )

    if (
        can_be_selected := context.is_satisfiable_for_any_facts(
            any_of(*(visit.rule_selected[index] for visit in visits))
        )
    ) is None:
        yield build_not_proved_warning(
            role_name, ("rules", index), f"{subject} ever applies", UNDECIDED_REASON
        )
    if can_be_selected is not False:
        return
    rule_matches = any_of(*(visit.rule_matches[index] for visit in visits))
    hint = "Move it up, or remove it." if rule.when else "The rules before it cover everything: remove it."
    if counterexample := context.find_counterexample(
        rule_matches, partial(_is_rule_shadowed, role_name, rule.when)
    ):
        winning_rule_number = (counterexample[1].rule_index or 0) + 1
        yield attach_counterexample(
            build_diagnostic(
                f"an earlier rule always wins (rule {winning_rule_number}, in the example). {hint}"
            ),
            counterexample,
        )
    elif context.is_satisfiable(rule_matches) is not False:
        yield build_diagnostic(f"an earlier rule always wins. {hint}")
    elif unreachable.isdisjoint(resolve_targets(context.workflow, role_name, rule.outcome)):
        yield build_diagnostic(
            "a schema, an earlier role's rule or its own condition excludes it. Fix or remove it."
        )


def _is_rule_shadowed(role_name: str, when: str | None, step: ReplayStep) -> bool:
    """Return whether `step` selected a rule of `role_name` on a payload that also satisfies `when`."""
    try:
        return (
            step.role == role_name
            and step.rule_index is not None
            and (not when or parse_expression(when).is_satisfied(step.payload))
        )
    except EvaluationError:
        return False
