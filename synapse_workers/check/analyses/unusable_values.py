"""Finds valid payloads for which an expression has no usable value, in the cases that are only warnings.

`obligations.py` reports the expressions that fail a step by an error or a wrong type. This module covers the
others: a string that is blank or is not a time, and an error that the runtime tolerates. Z3 does not model a
`pattern`, which may exclude such a string, so only a replayed counterexample is reported.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

from neuron_core.conditions import EvaluationError, parse_expression
from neuron_core.conditions.interpreter import evaluate_node, follow_path
from neuron_core.conditions.tree import (
    Aggregation,
    Node,
    Operation,
    find_references,
    format_field_path,
)
from neuron_core.schema.schema_view import SchemaView
from neuron_core.serialization.toml.line_index import Location
from solvers.smt.dates import encode_is_date
from solvers.smt.expression_encoder import ExpressionEncoder
from solvers.smt.terms import FALSE, TRUE, Term, all_of, any_of, encode_string, equal_terms, negate
from solvers.smt.values import ABSENT, SymbolicObject, SymbolicValue
from synapse_workers.check.analyses.proof_context import ProofContext, attach_counterexample
from synapse_workers.check.encoding.visit import SymbolicVisit
from synapse_workers.check.replay.step import ReplayStep
from synapse_workers.payloads import Payload
from synapse_workers.workflow.definition import Workflow
from synapse_workers.workflow.diagnostics import Diagnostic
from synapse_workers.workflow.key_validation import collect_expressions
from synapse_workers.workflow.routing import resolve_targets

_BLANK_HINT = "Give the field pattern = '\\S', or add a route for failed."
_TIME_HINT = (
    "Test it with is_date() in an earlier rule, give it the format date-time, or add a route for failed."
)
# The effect of an evaluation error, by the first key of the expression's location.
_TOLERATED_ERROR_EFFECTS = {
    "host": "the step runs on any host",
    "limit": "the step shares the limit of the payloads without a key",
    "approval": "the approver is not shown that value",
    "labels": "the run does not get the label",
}
# The operators for which a null operand is an error.
_STRICT_OPERATORS = {"+", "-", "*", "/", "//", "%", "<", "<=", ">", ">="}


class _Suspicion(NamedTuple):
    """A way in which an expression may have no usable value in one visit.

    Attributes:
        location: The expression's key in the workflow file.
        condition: It occurs.
        describe_error: Returns the error that a replayed step shows, or None.
        explanation: The end of the finding's message.
    """

    location: Location
    condition: Term
    describe_error: Callable[[ReplayStep], str | None]
    explanation: str


def find_unusable_values(context: ProofContext, role_name: str) -> Iterator[Diagnostic]:
    """Yield an `unusable_value` warning for each expression of `role_name` that a valid payload defeats.

    The workflow's `labels` are checked with its first entry role, whose payload is the run's input.
    """
    visits = [visit for visit in context.encoder.visits[role_name] if visit.received_payload is not ABSENT]
    # Every visit has the same suspicions in the same order, except that only the first has those of labels.
    reported: set[Location] = set()
    for group in zip_longest(*map(_iter_suspicions, visits)):
        location, _, describe_error, explanation = group[0]
        query = any_of(*(suspicion.condition for suspicion in group if suspicion))
        if location not in reported and (
            counterexample := context.find_counterexample(query, partial(_shows_error, role_name, group[0]))
        ):
            reported.add(location)
            key = ".".join(key for key in location[2:] if isinstance(key, str))
            subject = f'the {key} of "{role_name}"' if key else f'the label "{location[1]}"'
            error = str(describe_error(counterexample[1])).rstrip(".")
            message = f"some valid input fails {subject}: {error}. {explanation}"
            diagnostic = Diagnostic(location, message, "unusable_value", role_name, "warning")
            yield attach_counterexample(diagnostic, counterexample)


def _shows_error(role_name: str, suspicion: _Suspicion, step: ReplayStep) -> bool:
    return step.role == role_name and suspicion.describe_error(step) is not None


def _iter_suspicions(visit: SymbolicVisit) -> Iterator[_Suspicion]:
    workflow, has_failure_route = visit.workflow, resolve_targets(visit.workflow, visit.name, "failed")
    for location, text in collect_expressions(visit.role).items():
        match location:
            case ("wait", "key") if visit.role.wait and visit.role.wait.starts:
                pass  # The signal that starts the run supplies its key.
            case ("memory",) | ("wait", _) | ("approval", "assignee") if not has_failure_route:
                yield _suspect_invalid_string(visit, location, text)
            case ("host",) | ("limit", "key") | ("approval", "show", _):
                yield _suspect_tolerated_error(visit, ("roles", visit.name, *location), text)
            case ("policies", _, "require") | ("finish", "require"):
                yield from _suspect_guard_errors(visit, location, parse_expression(text).tree, ())
    if visit.name == workflow.entry_roles[0] and visit.number == 1:
        for label, text in workflow.labels.items():
            yield _suspect_tolerated_error(visit, ("labels", label), text)


def _encode_has_item(visit: SymbolicVisit) -> Term:
    """Return the condition that `visit` is reached and, if it is a fan-out, has an item."""
    return all_of(visit.is_reached, f"(> {visit.start_count} 0.0)" if visit.role.for_each else TRUE)


def _is_fan_out_parent(step: ReplayStep) -> bool:
    for_each = step.visit.role.for_each
    return for_each is not None and for_each.item not in step.item


def _suspect_invalid_string(visit: SymbolicVisit, location: Location, text: str) -> _Suspicion:
    """Suspect that the expression `text` is blank or, for `until`, is not a time."""
    expression, approval = parse_expression(text), visit.role.approval
    is_payload_level = location[0] == "approval" and visit.approval is not None
    payload = visit.payload if is_payload_level else visit.item
    encoder = ExpressionEncoder(visit.formula, payload)
    is_defined, value = encoder.encode_value(expression.tree)
    is_evaluated = _encode_has_item(visit)
    if location[0] == "approval" and approval:
        when = parse_expression(approval.when or "true").tree
        is_evaluated = all_of(visit.is_reached, *(encoder.encode_condition(when) if is_payload_level else ()))
    blanks = ("",) if location == ("wait", "key") else ("", " ")
    is_invalid = (
        negate(encode_is_date(visit.formula, value))
        if location == ("wait", "until")
        else any_of(*(equal_terms(value["text"], encode_string(blank)) for blank in blanks))
    )
    fields = {path: payload.get_path(path) for path in expression.field_and_item_paths}
    # A function is trusted to return a usable string. A caller, a model, a signal and an approver are not.
    untrusted_names = _list_untrusted_names(visit.workflow)
    is_untrusted = any_of(
        *(TRUE if untrusted_names.intersection(path) else field["given"] for path, field in fields.items()),
        FALSE if fields else TRUE,
    )
    are_declared = (field["declared"] for field in fields.values())

    def describe_error(step: ReplayStep) -> str | None:
        return step.error[1] if step.error and step.error[0] == location else None

    return _Suspicion(
        ("roles", visit.name, *location),
        all_of(is_evaluated, is_defined, value["string"], is_invalid, is_untrusted, *are_declared),
        describe_error,
        _TIME_HINT if location == ("wait", "until") else _BLANK_HINT,
    )


def _list_untrusted_names(workflow: Workflow) -> set[str]:
    """Return the top-level fields that the models, signals and approvers of `workflow` can supply."""
    names: set[str] = set()
    for role in workflow.roles.values():
        names.update(role.spec.get_overriding_fields(role) or (), role.wait.signals if role.wait else ())
        names.update(SchemaView.from_schema(role.approval.form if role.approval else None).field_set.names)
    return names


def _suspect_tolerated_error(visit: SymbolicVisit, location: Location, text: str) -> _Suspicion:
    """Suspect that the expression `text` fails although its fields are present. They may all be optional."""
    expression, key = parse_expression(text), str(location[2] if location[0] == "roles" else location[0])
    reads_item = key == "limit"
    payload = visit.item if reads_item else visit.received_payload
    is_defined, _ = ExpressionEncoder(visit.formula, payload).encode_value(expression.tree)
    fields = [payload.get_path(path) for path in expression.field_and_item_paths]

    def describe_error(step: ReplayStep) -> str | None:
        values = step.item if reads_item else step.received_payload
        has_fields = all(follow_path(values, path)[1] == len(path) for path in expression.field_paths)
        return _describe_evaluation_error(expression.tree, values) if has_fields else None

    return _Suspicion(
        location,
        all_of(
            _encode_has_item(visit) if reads_item else visit.is_reached,
            negate(is_defined),
            *(all_of(field["declared"], field["present"]) for field in fields),
        ),
        describe_error,
        f"Then {_TOLERATED_ERROR_EFFECTS[key]}.",
    )


def _suspect_guard_errors(
    visit: SymbolicVisit,
    location: Location,
    node: Node,
    guards: tuple[tuple[Node, bool], ...],
    *,
    rejects_null: bool = False,
) -> Iterator[_Suspicion]:
    """Suspect each part of a policy or of `finish` that reads only `input`, which a model cannot change.

    Args:
        visit: The visit, whose payload is `input`.
        location: The condition's key within the role.
        node: The part of the condition to search.
        guards: The conditions on `input` that precede `node`, each with the value that leads to it.
        rejects_null: Whether it is an error if the value of `node` is null.
    """
    if _reads_only_input(node):
        yield _suspect_input_error(visit, location, node, guards, rejects_null)
    elif isinstance(node, Aggregation):
        yield from _suspect_guard_errors(visit, location, node.items, guards, rejects_null=True)
    elif isinstance(node, Operation):
        for index, operand in enumerate(node.operands):
            if node.operator in ("and", "or"):
                earlier = [(other, node.operator == "and") for other in node.operands[:index]]
            else:
                earlier = [(node.operands[0], index == 1)] if node.operator == "if" and index else []
            # A guard that also reads the model's values may test `input`, and so exclude the error.
            if not any(_has_input_condition(guard) for guard, _ in earlier):
                yield from _suspect_guard_errors(
                    visit,
                    location,
                    operand,
                    (*guards, *(guard for guard in earlier if _reads_only_input(guard[0]))),
                    rejects_null=node.operator in _STRICT_OPERATORS,
                )


def _suspect_input_error(
    visit: SymbolicVisit,
    location: Location,
    node: Node,
    guards: tuple[tuple[Node, bool], ...],
    rejects_null: bool,
) -> _Suspicion:
    scope: SymbolicValue = SymbolicObject({"input": visit.item})
    encoder = ExpressionEncoder(visit.formula, scope)
    is_evaluated = _encode_has_item(visit)
    for guard, expected in guards:
        is_guard_defined, is_true = encoder.encode_condition(guard)
        is_evaluated = all_of(is_evaluated, is_guard_defined, is_true if expected else negate(is_true))
    is_defined, value = encoder.encode_value(node)
    paths = [reference.path for reference in find_references(node)]

    def describe_error(step: ReplayStep) -> str | None:
        values = {"input": step.item}
        if _is_fan_out_parent(step) or any(
            _describe_evaluation_error(guard, values) or evaluate_node(guard, values) != expected
            for guard, expected in guards
        ):
            return None
        if (error := _describe_evaluation_error(node, values)) or not rejects_null:
            return error
        return f"{format_field_path(paths[0])} is null" if evaluate_node(node, values) is None else None

    return _Suspicion(
        ("roles", visit.name, *location),
        all_of(
            is_evaluated,
            any_of(negate(is_defined), value["null"] if rejects_null else FALSE),
            *(scope.get_path(path)["declared"] for path in paths),
        ),
        describe_error,
        f"Then the condition rejects every {'reply' if location[0] == 'finish' else 'call'} that reaches it.",
    )


def _reads_only_input(node: Node) -> bool:
    return {reference.path[0] for reference in find_references(node)} == {"input"}


def _has_input_condition(node: Node) -> bool:
    """Return whether `node` has a condition on `input` alone, although it also reads other values."""
    if _reads_only_input(node) or not isinstance(node, Operation):
        return False
    return node.operator in ("and", "or", "not", "if") and any(
        _reads_only_input(operand) or _has_input_condition(operand) for operand in node.operands
    )


def _describe_evaluation_error(node: Node, values: Payload) -> str | None:
    try:
        evaluate_node(node, values)
    except EvaluationError as error:
        return str(error)
    return None
