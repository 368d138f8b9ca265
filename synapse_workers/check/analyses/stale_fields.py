"""Finds fields that are computed before an approver corrects their source, and are used afterwards.

It is a forward data-flow analysis over the routes, and needs no solver.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any, NamedTuple

from neuron_core.conditions import parse_expression
from neuron_core.schema.pydantic_models import get_computed_names
from neuron_core.schema.schema_view import SchemaView
from neuron_core.tools.naming import get_short_name
from synapse_workers.workflow.definition import COMPLETE, START, Role, Workflow
from synapse_workers.workflow.diagnostics import Diagnostic
from synapse_workers.workflow.guarantees import FieldKeys, iter_declared_paths, strip_indexes
from synapse_workers.workflow.key_validation import collect_expressions
from synapse_workers.workflow.structure import find_reachable

# A window in a cycle nests its payload once per iteration, so the analysis needs a bound to terminate.
_MAX_PATH_LENGTH = 8


class _Derivation(NamedTuple):
    """A field of a payload that was computed from another.

    Attributes:
        field: The computed field.
        source: The field that it was computed from. The empty path is any number in the payload.
        producer: The role that computed it, or "" if it is a computed field of a pydantic model.
        corrector: The role whose approver may have corrected `source` since, or "".
    """

    field: FieldKeys
    source: FieldKeys
    producer: str
    corrector: str = ""


def find_stale_fields(workflow: Workflow) -> Iterator[Diagnostic]:
    """Yield a `stale_field` warning for each approval of `workflow` whose form can outdate a field."""
    if not any(role.approval and role.approval.form for role in workflow.roles.values()):
        return
    stale_uses: dict[str, _Derivation] = {}
    for derivation in sorted({*_iter_stale_uses(workflow), *_iter_stale_arguments(workflow)}):
        stale_uses.setdefault(derivation.corrector, derivation)
    for name, (field, source, producer, _) in stale_uses.items():
        field_name, source_name = ".".join(field), ".".join(source)
        subject = f'"{producer}" has used' if producer else "a pydantic model may have used"
        message = (
            f'an approver of "{name}" can correct "{source_name}" after {subject} it to compute '
            f'"{field_name}", which then keeps its old value. Compute "{field_name}" after the approval, or '
            f"put it in the form."
        )
        if producer and _has_unknown_reads(workflow.roles[producer]):
            message += f' If "{producer}" does not read "{source_name}", list what it reads in its input.'
        yield Diagnostic(("roles", name, "approval", "form"), message, "stale_field", name, "warning")


def _iter_stale_uses(workflow: Workflow) -> Iterator[_Derivation]:
    """Yield each derivation whose field a role reads, or a run outputs, after a correction of its source."""
    incoming: dict[str, set[_Derivation]] = defaultdict(set)
    input_derivations = set(_iter_computed_fields(workflow.input))
    for name in workflow.entry_roles:
        incoming[name] |= _route_derivations(workflow, START, name, input_derivations)
    pending = set(workflow.roles)
    while pending:
        role = workflow.roles[name := pending.pop()]
        derivations = {*incoming[name], *_apply_form(name, role, incoming[name])}
        yield from (derivation for derivation in derivations if _uses_stale_field(role, derivation))
        outputs = set(_propagate_derivations(name, role, derivations))
        for route in workflow.outgoing_routes[name]:
            # A step that is denied or fails outputs its payload, and does no work.
            sent = incoming[name] if route.when in role.exceptional_outcomes else outputs
            if route.target == COMPLETE:
                yield from (derivation for derivation in sent if derivation.corrector)
                continue
            sent = _route_derivations(workflow, name, route.target, sent)
            if not sent <= incoming[route.target]:
                incoming[route.target] |= sent
                pending.add(route.target)


def _route_derivations(
    workflow: Workflow, source_role: str, target_role: str, derivations: set[_Derivation]
) -> set[_Derivation]:
    """Return `derivations`, from the output of `source_role`, as they are in the payload of `target_role`.

    A window nests them under `source_role`, and joins them with the corrections on its other branches.
    """
    if not workflow.roles[target_role].aggregate:
        return derivations
    nested = {
        derivation._replace(field=(source_role, *derivation.field))
        for derivation in derivations
        if max(len(derivation.field), len(derivation.source)) < _MAX_PATH_LENGTH
    }
    graph = {**workflow.source_roles, target_role: []}
    upstream_roles = find_reachable(graph, workflow.source_roles[target_role])
    parallel_roles = upstream_roles - find_reachable(graph, [source_role]) - {START, target_role}
    return {
        *(item._replace(source=item.source and (source_role, *item.source)) for item in nested),
        *(item for name in parallel_roles for item in _apply_form(name, workflow.roles[name], nested)),
    }


def _iter_computed_fields(schema: dict[str, Any] | None, prefix: FieldKeys = ()) -> Iterator[_Derivation]:
    """Yield a derivation of each pydantic computed field in `schema` from each other field of its model.

    `prefix` is the path of the value that `schema` describes.
    """
    root = SchemaView.from_schema(schema)
    for path in [(), *iter_declared_paths(root)]:
        view, keys = reduce(SchemaView.get_child, path, root), (*prefix, *strip_indexes(path))
        computed_names = get_computed_names(view)
        for name in computed_names:
            for source in view.field_set.names - computed_names:
                yield _Derivation((*keys, name), (*keys, source), "")


def _iter_stale_arguments(workflow: Workflow) -> Iterator[_Derivation]:
    """Yield each argument of a rule's call that is computed from another one, which a form can correct."""
    for name, role in workflow.roles.items():
        if not (role.approval and role.approval.form):
            continue
        for rule in role.rules:
            if rule.tool and get_short_name(rule.tool) in role.approval.tools:
                reads = {key: _list_read_fields([text]) for key, text in (rule.arguments or {}).items()}
                form_names = SchemaView.from_schema(role.approval.form).field_set.names
                yield from (
                    _Derivation((key,), (source,), name, name)
                    for source in reads.keys() & form_names
                    for key in reads.keys() - form_names
                    if reads[source] and reads[source] <= reads[key]
                )


def _apply_form(name: str, role: Role, derivations: Iterable[_Derivation]) -> Iterator[_Derivation]:
    """Yield those of `derivations` whose source, but not whose field, the form of `role` can correct."""
    form = role.approval.form if role.approval and not role.approval.tools else None
    form_fields = _list_leaf_fields(form)
    for derivation in derivations:
        if not derivation.corrector and not _overlaps_any(derivation.field, form_fields):
            yield from (
                derivation._replace(source=keys, corrector=name)
                for keys, is_number in form_fields.items()
                if (_overlaps_any(keys, [derivation.source]) if derivation.source else is_number)
            )


def _uses_stale_field(role: Role, derivation: _Derivation) -> bool:
    """Return whether `derivation` is stale, and `role` reads its field instead of computing it again."""
    if not derivation.corrector or _overlaps_any(derivation.field, _list_results(role)):
        return False
    expressions = [text for location, text in collect_expressions(role).items() if location[0] != "approval"]
    read_fields = _list_read_fields(expressions) | _list_work_inputs(role)
    return _has_unknown_reads(role) or _overlaps_any(derivation.field, read_fields)


def _propagate_derivations(name: str, role: Role, derivations: set[_Derivation]) -> Iterator[_Derivation]:
    """Yield the derivations of the output of `role`, given the `derivations` of its payload."""
    results = _list_results(role)
    is_passthrough = role.kind in ("wait", "aggregate") or (
        role.kind == "symbolic" and not role.call and not all(rule.tool for rule in role.rules)
    )
    keeps_all = is_passthrough or role.for_each or role.carry is True
    carried_names = role.carry if isinstance(role.carry, tuple) else ()
    for derivation in derivations:
        if (keeps_all or derivation.field[0] in carried_names) and not _overlaps_any(
            derivation.field, results
        ):
            yield derivation
    if not is_passthrough:
        yield from _iter_computed_fields(role.output, (role.for_each.into,) if role.for_each else ())
    for signal_name, schema in role.wait.signals.items() if role.wait else ():
        yield from _iter_computed_fields(schema, (signal_name,))
    for field, sources in results.items():
        yield from (_Derivation(field, source, name) for source in sources if source != field)
        yield from (
            derivation._replace(field=field, producer=name)
            for derivation in derivations
            if not derivation.corrector and _overlaps_any(derivation.field, sources)
        )


def _list_results(role: Role) -> dict[FieldKeys, set[FieldKeys]]:
    """Map each field that the work of `role` writes to the payload fields that it is computed from."""
    inputs = _list_work_inputs(role)
    if role.for_each:
        return {(role.for_each.into,): inputs | _list_read_fields([role.for_each.list])}
    if config := role.rulebook:
        # Each value depends on its own facts, unless an expression computes them.
        return {
            ("values", name): inputs
            if config.text or config.facts
            else {(fact,) for fact in config.rules.get_fact_dependencies([name])}
            for name in config.rules.decides
        }
    if role.kind == "symbolic" and not (role.call or role.all_tools):
        return {}
    if not _has_unknown_reads(role):
        default_names = ["text"] if role.prompt else []
        names = SchemaView.from_schema(role.output).field_set.names or default_names
        return {(name,): inputs for name in names}
    # Code that may read anything is assumed to compute its numbers from the payload's numbers.
    leaf_fields = _list_leaf_fields(role.output)
    results: dict[FieldKeys, set[FieldKeys]] = {keys[:1]: set() for keys in leaf_fields}
    return results | {keys: {()} for keys, is_number in leaf_fields.items() if is_number}


def _list_work_inputs(role: Role) -> set[FieldKeys]:
    """Return the payload fields that the work of `role` is declared to read."""
    arguments = (value for rule in role.rules if not role.call for value in (rule.arguments or {}).values())
    return {
        *map(strip_indexes, role.spec.get_source_fields(role)),
        *((name,) for name in role.sees or ()),
        *(_list_leaf_fields(role.input) if _receives_whole_payload(role) else ()),
        *_list_read_fields(arguments),
    }


def _receives_whole_payload(role: Role) -> bool:
    has_unmapped_tool = any(rule.tool and rule.arguments is None for rule in role.rules)
    return bool(role.call or role.workflow or has_unmapped_tool or (role.prompt and role.sees is None))


def _has_unknown_reads(role: Role) -> bool:
    return _receives_whole_payload(role) and not role.input


def _list_read_fields(expressions: Iterable[Any]) -> set[FieldKeys]:
    """Return the fields that `expressions` read. An item that is not a string is a literal."""
    return {
        strip_indexes(path)
        for text in expressions
        if isinstance(text, str)
        for path in parse_expression(text).field_paths
    }


def _list_leaf_fields(schema: dict[str, Any] | None) -> dict[FieldKeys, bool]:
    """Map each field of `schema` that has no declared subfield to whether it can be a number."""
    root = SchemaView.from_schema(schema)
    fields = {}
    for path in iter_declared_paths(root):
        view = reduce(SchemaView.get_child, path, root)
        fields[strip_indexes(path)] = any(
            name in str(subschema.get("type"))
            for subschema in view.subschemas
            for name in ("number", "integer")
        )
    parents = {keys[:-1] for keys in fields}
    return {keys: is_number for keys, is_number in fields.items() if keys not in parents}


def _overlaps_any(keys: FieldKeys, fields: Iterable[FieldKeys]) -> bool:
    """Return whether the field `keys` is, contains or is contained in one of `fields`."""
    return any(keys[: len(other)] == other[: len(keys)] for other in fields)
