"""Finds references to fields that no upstream schema declares, which are usually misspellings.

It reads only the field names of the symbolic payloads and needs no solver, so `load_workflow` runs it too.
"""

from collections.abc import Iterator
from functools import reduce
from operator import or_

from neuron_core.conditions import parse_expression
from neuron_core.conditions.tree import FieldPath, PresenceTest, find_references, format_field_path
from neuron_core.error_text import find_closest_match, format_suggestion_or_choices
from neuron_core.schema.schema_view import ExtraFields, FieldSet
from neuron_core.serialization.toml.line_index import Location
from solvers.smt.values import ABSENT, SymbolicValue
from synapse_workers.check.encoding.workflow_encoder import WorkflowEncoder
from synapse_workers.workflow.definition import Role
from synapse_workers.workflow.diagnostics import Diagnostic
from synapse_workers.workflow.guarantees import parse_field_keys
from synapse_workers.workflow.key_validation import collect_expressions


def find_unknown_fields(encoder: WorkflowEncoder, *, certain_only: bool = False) -> Iterator[Diagnostic]:
    """Yield an `unknown_field` finding for each undeclared field that a role or a label reads.

    Args:
        encoder: The encoded workflow.
        certain_only: Whether to report only a required field that resembles a declared one, or that the
            schema forbids. Any other may be present, because undeclared fields pass through roles.
    """
    for name, visits in encoder.visits.items():
        for location, payload_attribute, path, is_optional in dict.fromkeys(
            _iter_field_references(encoder.workflow.roles[name])
        ):
            values = [
                getattr(visit, payload_attribute) for visit in visits if visit.received_payload is not ABSENT
            ]
            if not values or not (unknown_key := _find_first_unknown_key(values, path)):
                continue
            parent_path, key, shape = unknown_key
            closest_match = find_closest_match(key, shape.names, cutoff=0.8)
            is_certain = not is_optional and (closest_match or shape.extra_fields == ExtraFields.NONE)
            if is_certain or (not certain_only and (closest_match or not is_optional)):
                hint = format_suggestion_or_choices(key, shape.names)
                if location[-1] == "assignee" and not (closest_match or parent_path):
                    hint = f"A fixed name needs inner quotes: assignee = \"'{key}'\"."
                elif shape.extra_fields == ExtraFields.UNDECLARED:
                    hint += " Or declare it, in input or in the output of the role that supplies it."
                field_name = format_field_path((*parent_path, key))
                message = f'"{name}" reads "{field_name}", which is not a known field. {hint}'
                yield Diagnostic(("roles", name, *location), message, "unknown_field", name)
    yield from _find_unknown_label_fields(encoder)


def _find_unknown_label_fields(encoder: WorkflowEncoder) -> Iterator[Diagnostic]:
    """Check the `labels`. A misspelled field only omits the label from a run, so nothing else reveals it."""
    for label, expression in encoder.workflow.labels.items():
        for parent_path, key, shape in filter(
            None,
            (
                _find_first_unknown_key([encoder.input], path)
                for path in parse_expression(expression).field_and_item_paths
            ),
        ):
            if shape.extra_fields == ExtraFields.NONE or find_closest_match(key, shape.names, cutoff=0.8):
                message = (
                    f'the label "{label}" reads "{format_field_path((*parent_path, key))}", '
                    f"which is not a field of the input. {format_suggestion_or_choices(key, shape.names)}"
                )
                yield Diagnostic(("labels", label), message, "unknown_field")


def find_misspelled_guarantee_fields(encoder: WorkflowEncoder, guarantee_index: int) -> Iterator[Diagnostic]:
    """Yield a finding for each field of the guarantee at `guarantee_index` that looks misspelled.

    A guarantee about a field that does not exist would hold vacuously.
    """
    guarantee = encoder.workflow.guarantees[guarantee_index]
    visits = [visit for role_visits in encoder.visits.values() for visit in role_visits]
    values = [start.values for visit in visits for start in visit.work_starts if start.at == guarantee.at]
    references: list[tuple[str, FieldPath]] = [
        ("not_from_model", parse_field_keys(name)) for name in guarantee.not_from_model
    ]
    if condition := guarantee.condition:
        references += [
            ("require", path)
            for path in condition.field_and_item_paths
            if path[0] not in guarantee.approval_predicates
        ]
        references += [
            ("require", path)
            for predicate in guarantee.approval_predicates.values()
            for path in predicate.fields
        ]
    unknown_references = [
        (key, *unknown_key)
        for key, path in references
        if values and (unknown_key := _find_first_unknown_key(values, path))
    ]
    suggestions = [
        (key, (*parent_path, name), find_closest_match(name, shape.names, cutoff=0.8))
        for key, parent_path, name, shape in unknown_references
    ]
    declared_names = {
        ".".join(keys[start:])
        for keys in encoder.workflow.guarantee_index.declared_fields
        for start in range(len(keys))
    }
    undeclared_hidden_names = (
        name
        for name in guarantee.hidden_from_models
        if ".".join(parse_field_keys(name)) not in declared_names
    )
    suggestions += [
        ("hidden_from_models", parse_field_keys(name), find_closest_match(name, declared_names, cutoff=0.8))
        for name in undeclared_hidden_names
    ]
    for key, path, closest_match in suggestions:
        if closest_match:
            message = (
                f'the guarantee names "{format_field_path(path)}", which is not a known field. '
                f'Did you mean "{closest_match}"?'
            )
            yield Diagnostic(
                ("guarantees", guarantee_index, key), message, "unknown_field", guarantee.role or None
            )


def _find_first_unknown_key(
    values: list[SymbolicValue], path: FieldPath
) -> tuple[FieldPath, str, FieldSet] | None:
    """Find the first key of `path` that none of `values` declares.

    Returns:
        The path before that key, the key, and the fields that are declared there. None if every key is
        declared, or if no schema describes the object that lacks the key.
    """
    for depth, key in enumerate(path):
        shape = reduce(or_, (value.shape for value in values))
        if isinstance(key, str) and key not in shape.names:
            return None if shape.extra_fields == ExtraFields.ANY else (path[:depth], key, shape)
        values = [value.get_child(key) for value in values]
    return None


def _iter_field_references(role: Role) -> Iterator[tuple[Location, str, FieldPath, bool]]:
    """Yield each field reference of `role`.

    Yields:
        Its location, the attribute of `SymbolicVisit` that has the payload it reads, the field's path, and
        whether the field may be absent.
    """
    expressions = {location: parse_expression(text) for location, text in collect_expressions(role).items()}
    presence_tests = [
        (location, node.path)
        for location, expression in expressions.items()
        for node in find_references(expression.tree)
        if isinstance(node, PresenceTest)
    ]
    reads = [
        (location, path)
        for location, expression in expressions.items()
        for path in expression.field_and_item_paths
    ]
    for location, path in reads + presence_tests:
        is_optional = any(path[: len(guard)] == guard for _, guard in presence_tests)
        if location[0] == "rules":
            yield location, "rule_input", path, is_optional
        elif location[0] in ("policies", "finish"):
            if path[0] == "input":
                yield location, "item", path[1:], is_optional
        elif location[0] in ("host", "state", "memory", "limit", "rulebook", "wait"):
            yield location, "item", path, is_optional or location[0] == "host"
        elif location[0] == "for_each" or not (role.approval and role.approval.tools):
            yield location, "payload", path, is_optional or location[1:2] == ("show",)
    for key in role.carry if isinstance(role.carry, tuple) else ():
        yield ("carry",), "item", (key,), True
    for key in role.sees or ():
        yield ("sees",), "item", (key,), True
    for key in (role.input or {}).get("required", ()):
        yield ("input",), "received_payload", (key,), True
