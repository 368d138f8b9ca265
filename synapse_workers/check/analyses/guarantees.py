"""Proves a guarantee by showing that its violation is unsatisfiable, or else finds a run that violates it."""

from collections.abc import Iterable, Iterator

from neuron_core.conditions import parse_expression
from neuron_core.conditions.tree import FieldPath, Operation, format_field_path, walk_tree
from neuron_core.rules.facts import FACT_NAMES
from neuron_core.schema.schema_view import ExtraFields
from neuron_core.serialization.toml.line_index import Location
from solvers.smt.terms import FALSE, Term, all_of, any_of, encode_number, if_then_else, negate, sum_terms
from solvers.smt.values import SymbolicValue
from synapse_workers.check.analyses.proof_context import Counterexample, ProofContext, build_path
from synapse_workers.check.encoding.policies import encode_any_missing
from synapse_workers.check.encoding.visit import SymbolicVisit
from synapse_workers.workflow.definition import COMPLETE, Workflow
from synapse_workers.workflow.diagnostics import Diagnostic, PathStep
from synapse_workers.workflow.guarantees import Guarantee, format_violation
from synapse_workers.workflow.structure import find_reachable

_UNDECLARED_REASON = (
    "it depends on what no schema describes. Declare the fields that it reads in input, "
    "and give output to each function before it"
)
# A schema can be recursive.
_MAX_FREE_FORM_DEPTH = 4
_UNCOUNTED_REASON = (
    "the role is in a long cycle, or on many parallel branches, whose starts are not counted one by one"
)


def prove_guarantee(context: ProofContext, guarantee: Guarantee, location: Location) -> Iterator[Diagnostic]:
    """Yield a `broken_guarantee` or a `not_proved` finding, or nothing if `guarantee` is proved.

    Args:
        context: The encoded workflow and its prover.
        guarantee: A guarantee of that workflow or of a descendant. A descendant's guarantee is checked only
            for the taint of the fields that it receives from this workflow.
        location: Where to report the finding. It starts with "guarantees" for one of the workflow's own.
    """
    encoder, is_own = context.encoder, location[0] == "guarantees"
    visits = [visit for role_visits in encoder.visits.values() for visit in role_visits]
    violation_conditions = [
        violation.condition
        for visit in visits
        for violation in visit.violations
        if violation.guarantee is guarantee
    ]
    exceeds_limit, may_exceed_limit = _encode_limit_exceeded(guarantee, visits if is_own else [])
    is_violated = any_of(*violation_conditions, exceeds_limit)
    may_be_violated, reason = any_of(is_violated, may_exceed_limit), None
    if context.is_satisfiable(may_be_violated) is not False:
        for query in dict.fromkeys(
            all_of(term, negate(encoder.environment.allow_undeclared))
            for term in (is_violated, may_be_violated)
        ):
            if counterexample := context.find_counterexample(
                query, lambda step: guarantee in step.violations
            ):
                yield _build_violation_diagnostic(guarantee, location, counterexample)
                return
        reason = (
            _UNDECLARED_REASON
            if context.is_satisfiable(query) is False
            else context.explain_missing_counterexample(query)
        )
        if reason == _UNDECLARED_REASON and guarantee.not_from_model:
            reason += ". A function may return a model's field unchanged, so give its own result another name"
        reason = _UNCOUNTED_REASON if context.is_satisfiable(is_violated) is False else reason
    if is_own and not reason:
        reason = next(_describe_unknown_defaults(context, guarantee), None)
    if is_own and not reason and guarantee.hidden_from_models:
        reason = next(_describe_free_form_inputs(context, visits), None)
    tracks_fields = guarantee.not_from_model or guarantee.hidden_from_models
    for name in (
        sorted(_find_upstream_roles(context.workflow, guarantee)) if is_own else context.workflow.roles
    ):
        for incompleteness in (
            incompleteness
            for visit in encoder.all_visits.get(name, ())
            for incompleteness in visit.incompleteness
        ):
            if (
                not reason
                and (tracks_fields or not incompleteness.is_taint_only)
                and context.is_satisfiable(incompleteness.condition) is not False
            ):
                reason = incompleteness.reason
    if reason:
        message = f'not proved that "{guarantee.title}" holds: {reason}.'
        yield Diagnostic(
            location,
            message,
            "not_proved",
            (guarantee.role or None) if is_own else str(location[1]),
            "warning",
            reason=f"{reason}.",
        )


def _describe_unknown_defaults(context: ProofContext, guarantee: Guarantee) -> Iterator[str]:
    """Yield a reason for each argument that `guarantee` reads and a rule's call may omit.

    The checker does not know the tool's defaults. That is harmless for a model's call, whose arguments are
    arbitrary and so include the defaults.
    """
    condition, visits = guarantee.condition, context.encoder.visits.get(guarantee.role, ())
    if not (guarantee.tool and condition):
        return
    starts = [
        start
        for visit in visits
        if visit.role.kind == "symbolic"
        for start in visit.work_starts
        if start.at == guarantee.at
    ]
    for path in condition.field_paths:
        if path[0] in (*FACT_NAMES, *guarantee.approval_predicates):
            continue
        is_omitted = any_of(
            *(all_of(start.condition, encode_any_missing(start.values, [path])) for start in starts)
        )
        if context.is_satisfiable(is_omitted) is not False:
            yield (
                f'a rule may call {guarantee.tool} without "{format_field_path(path)}", '
                "and only the tool knows its default. Give it in the rule's arguments"
            )


def _describe_free_form_inputs(context: ProofContext, visits: list[SymbolicVisit]) -> Iterator[str]:
    """Yield a reason for each part of the run's input that a model `sees`, and that may have any field."""
    for visit in (member for parent in visits for member in (parent, *parent.descendant_visits)):
        for key in visit.role.sees or ():
            for path, value in _iter_free_form_values(visit.item.get_child(key), (key,)):
                is_shown = all_of(visit.is_reached, value["given"], value["declared"], value["object"])
                if context.is_satisfiable(is_shown) is not False:
                    yield (
                        f'"{visit.name}" sees "{format_field_path(path)}", which may contain any field. '
                        "Declare its fields in input"
                    )


def _iter_free_form_values(
    value: SymbolicValue, path: FieldPath
) -> Iterator[tuple[FieldPath, SymbolicValue]]:
    """Yield `value`, which is at `path`, or its outermost parts, if their schema allows any field."""
    if value.shape.extra_fields == ExtraFields.ANY:
        yield path, value
    elif len(path) < _MAX_FREE_FORM_DEPTH:
        keys: list[str | int] = [*sorted(value.shape.names), *([0] if value["array"] != FALSE else [])]
        for key in keys:
            yield from _iter_free_form_values(value.get_child(key), (*path, key))


def list_assumptions(workflow: Workflow, guarantee: Guarantee) -> Iterator[str]:
    """Yield a sentence for each assumption about user code that the proof of `guarantee` relies on."""
    roles = {
        name: workflow.roles[name]
        for name in sorted(_find_upstream_roles(workflow, guarantee) - {guarantee.role})
    }
    descendants = (
        descendant
        for role in roles.values()
        for file in role.child_files
        for descendant in workflow.get_child(file).workflow_tree.values()
    )
    roles |= {f"{child.name}.{name}": role for child in descendants for name, role in child.roles.items()}
    function_roles = {
        name: role for name, role in roles.items() if role.call or any(rule.tool for rule in role.rules)
    }
    if guarantee.hidden_from_models:
        hidden_fields = " or ".join(guarantee.hidden_from_models)
        yield f"No function or tool passes on {hidden_fields}, except as a field of that name in its output."
        yield f"No value has {hidden_fields} in a nested field that its schema omits, or the run fails."
        return
    if guarantee.at == COMPLETE and (guarantee.after or guarantee.require):
        yield "A run in which a step fails is retried until it ends."
    if guarantee.not_from_model and function_roles:
        role_names = _format_role_names(function_roles)
        yield f"What {role_names} returns is trusted, unless a run finds a model's value in it unchanged."
        yield (
            f"{role_names} does not return a model's boolean, null, enum member, single character or integer "
            "from -1,024 to 1,024 under a new name, which a run cannot detect."
        )
    for name, role in function_roles.items():
        if role.carry and role.output:
            yield f'"{name}" returns the fields that its output lists, and replaces no other.'
    if guarantee.tool and guarantee.require and workflow.roles[guarantee.role].kind == "symbolic":
        yield f"{guarantee.tool} has a parameter for each field that the guarantee reads."
        if any(
            _has_division(text)
            for rule in workflow.roles[guarantee.role].rules
            for text in (rule.arguments or {}).values()
        ):
            yield "A quotient rounded to a Decimal argument satisfies the guarantee, or the run fails."
    if guarantee.at_most and guarantee.at != COMPLETE:
        role, subject = workflow.roles[guarantee.role], guarantee.tool or f'"{guarantee.role}"'
        if role.repeatable:
            yield f"{subject} is safe to repeat, as repeatable = true declares."
        elif role.function_references or role.all_tools or role.child_files:
            yield f"{subject} is safe to repeat if it takes idempotency_key() or is declared repeatable."


def _encode_limit_exceeded(guarantee: Guarantee, visits: list[SymbolicVisit]) -> tuple[Term, Term]:
    """Return the conditions under which `guarantee.at_most` is certainly exceeded, and possibly exceeded.

    It is possibly exceeded if the work starts in a visit that represents several.
    """
    if guarantee.at_most is None or not visits:
        return FALSE, FALSE
    starts = [(visit, start) for visit in visits for start in visit.work_starts if start.at == guarantee.at]
    total_count = sum_terms(*(if_then_else(start.condition, start.start_count, "0.0") for _, start in starts))
    repeated_starts = (
        all_of(start.condition, visit.message.is_one_of_many if start.is_final else visit.is_repeated)
        for visit, start in starts
    )
    return f"(> {total_count} {encode_number(guarantee.at_most)})", any_of(*repeated_starts)


def _build_violation_diagnostic(
    guarantee: Guarantee, location: Location, counterexample: Counterexample
) -> Diagnostic:
    replay, step = counterexample
    earlier_steps = replay.steps[: replay.steps.index(step)]
    counted_steps = [
        other
        for other in earlier_steps
        if guarantee.at_most is not None and guarantee.at in other.started_locations
    ]
    path, (reason, notes) = (
        build_path(replay.get_causal_path(*counted_steps, step)),
        step.violations[guarantee],
    )
    if guarantee.at == COMPLETE and location[0] == "guarantees":
        path += (PathStep(role=COMPLETE, payload=step.output, sources=(len(path),), outcome=None, note=""),)
    else:
        path = (*path[:-1], path[-1].model_copy(update={"outcome": None, "note": ", and ".join(notes)}))
    reason = format_violation(guarantee.at or step.role, reason)
    return Diagnostic(
        location,
        f'the guarantee "{guarantee.title}" is broken: {reason}',
        "broken_guarantee",
        step.role,
        example=replay.input,
        input=replay.input,
        path=path,
        reason=reason,
    )


def _find_upstream_roles(workflow: Workflow, guarantee: Guarantee) -> set[str]:
    """Return the roles from which the target of `guarantee` is reachable, or all roles if it has none."""
    targets = [guarantee.role] if guarantee.at else workflow.roles
    return find_reachable(workflow.source_roles, targets) & workflow.roles.keys()


def _format_role_names(names: Iterable[str]) -> str:
    quoted = [f'"{name}"' for name in names]
    return " or ".join(quoted) if len(quoted) < 4 else "a function"


def _has_division(argument: object) -> bool:
    """Return whether a rule's `argument` is an expression that divides."""
    return isinstance(argument, str) and any(
        isinstance(node, Operation) and node.operator == "/"
        for node in walk_tree(parse_expression(argument).tree)
    )
