"""Finds a rule, a rulebook or an approval that decided on a value which validation later changes.

Those guards read the payload as it is stored, often in an earlier step, and so does the checker. A change is
harmless if each condition that reads the field still gives the same result, and no person has seen it.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

from neuron_core.conditions import EvaluationError, parse_expression
from neuron_core.conditions.tree import FieldPath, FieldReference
from synapse_workers.payloads import Payload
from synapse_workers.workflow.conversions import ValueChange, apply_changes, get_value
from synapse_workers.workflow.definition import START, Role, Workflow
from synapse_workers.workflow.guarantees import strip_indexes
from synapse_workers.workflow.structure import find_reachable

# A guard, as the subject of a sentence, and the change that bypasses it.
type Bypass = tuple[str, ValueChange]
# A guard's result without the changes, and with them.
type ResultPair = tuple[Any, Any]


class PayloadGuard(NamedTuple):
    """A condition that has been tested on a payload. A child run stores those of its ancestors.

    Attributes:
        subject: Names the guard in an error message.
        condition: The condition's text.
        is_approval: Whether a person has seen the whole payload if `condition` is true.
    """

    subject: str
    condition: str
    is_approval: bool = False


def iter_child_guards(
    workflow: Workflow, role_name: str, tool_name: str | None, child_input: Payload
) -> Iterator[PayloadGuard]:
    """Yield the guards that `child_input` has passed when `role_name` starts a child, perhaps as a tool."""
    role, names = workflow.roles[role_name], set[str]()
    if not role.prompt:
        names = {role_name}.union(*(_find_origins(workflow, role_name, (key,)) for key in child_input))
    for name in sorted(names - {START}):
        subject, approval = f'"{workflow.name}.{name}"', workflow.roles[name].approval
        for rule in workflow.roles[name].rules:
            if rule.when:
                yield PayloadGuard(f"the rules of {subject}", rule.when)
        if approval and not approval.tools:
            yield PayloadGuard(f"the approval of {subject}", approval.when or "true", is_approval=True)
    subject = f'"{workflow.name}.{role_name}"'
    if role.approval and tool_name in role.approval.tools:
        yield PayloadGuard(f"the approval of {subject}", role.approval.when or "true", is_approval=True)
    for policy in role.policies:
        if policy.tool == tool_name and policy.require:
            yield PayloadGuard(f"a policy of {subject}", policy.require)
    for guarantee in workflow.guarantees:
        if guarantee.require and guarantee.at in (f"{role_name}.{tool_name}", *names & {role_name}):
            yield PayloadGuard(f'the guarantee "{guarantee.title}" of {workflow.name}', guarantee.require)


class ChangedPayload:
    """A `payload` and the `changes` that a function gets with it.

    Attributes:
        converted: The payload with the changes applied.
    """

    def __init__(self, payload: Payload, changes: list[ValueChange]) -> None:
        self.payload, self.changes, self.converted = payload, changes, apply_changes(payload, changes)

    def find_upstream_bypasses(self, workflow: Workflow, role_name: str) -> Iterator[Bypass]:
        """Yield each guard of a role before `role_name` that a change bypasses."""
        sources, traced_changes = workflow.source_roles, self._trace_changes(workflow, role_name)
        for name in sorted(find_reachable(sources, sources[role_name]) & workflow.roles.keys()):
            role = workflow.roles[name]
            received = [change for change, origins in traced_changes if name in origins]
            yield from self.find_rule_bypasses(name, role, received)
            unchanged = [change for change in received if _passes_field(role, change.path)]
            yield from self.find_approval_bypasses(name, role, unchanged)
            for change in received if role.rulebook else ():
                if change.is_replacement and change.is_read_by(role.spec.get_source_fields(role)):
                    yield f'the rulebook of "{name}"', change

    def find_inherited_bypasses(
        self, guards: Iterable[PayloadGuard], workflow: Workflow, role_name: str
    ) -> Iterator[Bypass]:
        """Yield each of `guards`, which the run's input has passed, that a change at `role_name` bypasses."""
        received = [
            change for change, origins in self._trace_changes(workflow, role_name) if START in origins
        ]
        for guard in guards:
            yield from self._find_guard_bypasses(guard, received)

    def find_rule_bypasses(self, name: str, role: Role, seen: list[ValueChange]) -> Iterator[Bypass]:
        """Yield each change for which the role `name` would select another rule.

        Args:
            name: The name of `role`.
            role: The role whose rules are evaluated again.
            seen: The changes to values that the role has had. Each that its rules read counts if they
                cannot be evaluated on the payload any more.
        """
        paths = [path for rule in role.rules for path in _list_paths(rule.when)]
        for change in self._find_decisive_changes(partial(_select_rule, role), paths, seen):
            yield f'the rules of "{name}"', change

    def find_approval_bypasses(self, name: str, role: Role, seen: list[ValueChange]) -> Iterator[Bypass]:
        """Yield each change that needs the approval of the role `name`, or is among those `seen` by it."""
        if role.approval and not role.approval.tools:
            guard = PayloadGuard(f'the approval of "{name}"', role.approval.when or "true", is_approval=True)
            yield from self._find_guard_bypasses(guard, seen)

    def _find_guard_bypasses(self, guard: PayloadGuard, seen: list[ValueChange]) -> Iterator[Bypass]:
        decide, paths = partial(_is_satisfied, guard.condition), _list_paths(guard.condition)
        for change in self._find_decisive_changes(decide, paths, seen):
            yield guard.subject, change
        get_results = self._compare_results(decide)
        for change in seen if guard.is_approval else ():
            if change.is_replacement and (get_results(change.path) or [True])[0]:
                yield guard.subject, change

    def _find_decisive_changes(
        self, decide: Callable[[Payload], Any], paths: list[FieldPath], seen: list[ValueChange]
    ) -> Iterator[ValueChange]:
        """Yield each change that may alter the result of `decide`, which reads `paths`."""
        get_results, seen_paths = self._compare_results(decide), {change.path for change in seen}
        for change in self.changes:
            if change.is_read_by(paths):
                results = get_results(change.path)
                if (
                    results[0] != results[1]
                    if results
                    else change.is_replacement and change.path in seen_paths
                ):
                    yield change

    def _compare_results(self, decide: Callable[[Payload], Any]) -> Callable[[FieldPath], ResultPair | None]:
        """Return a function that gives the results of `decide` for the field at a path.

        It evaluates the outermost object around the field that it can, since a window nests payloads, and
        gives None if there is none. Each object is evaluated once, however many of its fields change.
        """

        @cache
        def evaluate_object(path: FieldPath) -> ResultPair | None:
            try:
                result = decide(get_value(self.payload, path))
            except EvaluationError:
                return None
            try:
                return result, decide(get_value(self.converted, path))
            except EvaluationError as error:
                return result, error

        return lambda path: next(
            filter(None, (evaluate_object(path[:end]) for end in range(len(path)))), None
        )

    def _trace_changes(self, workflow: Workflow, role_name: str) -> list[tuple[ValueChange, set[str]]]:
        """Return each change with the roles from which its field can reach `role_name` unchanged."""
        find_origins = cache(partial(_find_origins, workflow, role_name))
        return [(change, find_origins(strip_indexes(change.path))) for change in self.changes]


def _select_rule(role: Role, payload: Payload) -> tuple[Any, ...] | None:
    rules = (rule for rule in role.rules if _is_satisfied(rule.when, payload))
    return next(((rule.outcome, rule.tool, rule.arguments) for rule in rules), None)


def _is_satisfied(condition: str | None, payload: Payload) -> bool:
    return parse_expression(condition or "true", "approved").is_satisfied(payload)


def _list_paths(condition: str | None) -> list[FieldPath]:
    """Return the paths that `condition` reads, including those that it passes to `approved`."""
    expression = parse_expression(condition or "true", "approved")
    operands = (operand for _, operands in expression.calls for operand in operands)
    return [
        *expression.field_and_item_paths,
        *(operand.path for operand in operands if isinstance(operand, FieldReference)),
    ]


def _passes_field(role: Role, path: FieldPath) -> bool:
    """Return whether the output of `role` has the field at `path` from its input."""
    if role.carry is True or role.for_each or set(role.carry or ()) & set(path):
        return True
    return role.kind in ("symbolic", "wait", "aggregate") and not (role.call or role.all_tools)


def _find_origins(workflow: Workflow, target: str, path: FieldPath) -> set[str]:
    """Return the roles from whose output the field at `path` can reach `target` unchanged.

    `START` represents the run's input.
    """
    sources = {
        name: [*workflow.source_roles[name], *([START] if name in workflow.entry_roles else [])]
        for name in workflow.roles
    }
    passing_sources = {
        name: sources[name] for name, role in workflow.roles.items() if _passes_field(role, path)
    }
    return find_reachable(passing_sources, sources[target])
