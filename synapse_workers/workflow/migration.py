"""Decides whether a failed run can be migrated to another version of its workflow.

It can if the new version could have produced the run's steps so far. Otherwise the run would skip something
that the new version requires, such as an approval, or wait at a window for a step that never comes.
"""

from collections.abc import Iterable
from typing import NamedTuple

from synapse_workers.workflow.definition import Role, Workflow
from synapse_workers.workflow.routing import resolve_targets


class StepProgress(NamedTuple):
    """How far one step of the run has got. Fan-out items are not listed.

    Attributes:
        role: The step's role.
        outcome: The step's outcome, or None if it has yet to end or will run again.
        has_started: Whether it has stored events or items from which it would resume.
    """

    role: str
    outcome: str | None
    has_started: bool


def find_migration_conflict(old: Workflow, new: Workflow, steps: Iterable[StepProgress]) -> str | None:
    """Return why a run with `steps` cannot move from version `old` to `new`, or None if it can.

    In the returned clause, "it" and "there" refer to the new version.
    """
    if set(old.entry_roles) != set(new.entry_roles):
        return (
            f"it starts at {_format_names(new.entry_roles)}, "
            f"and the run started at {_format_names(old.entry_roles)}"
        )
    old_guarantees = [guarantee.model_dump(exclude={"name"}) for guarantee in old.guarantees]
    added_titles = [
        guarantee.title
        for guarantee in new.guarantees
        if guarantee.model_dump(exclude={"name"}) not in old_guarantees
    ]
    for name, outcome, has_started in dict.fromkeys(steps):
        if name not in new.roles:
            return f'it has no role "{name}", which the run has reached'
        old_role, new_role = old.roles[name], new.roles[name]
        if outcome is None:
            if _get_join_signature(old, name) != _get_join_signature(new, name):
                return f'"{name}" waits for other roles there, or runs on other items'
            if has_started and old_role.kind != new_role.kind:
                return f'"{name}" is of the kind {new_role.kind} there, and its step began as {old_role.kind}'
            if has_started and (
                removed_children := set(_list_child_names(old, name)) - set(_list_child_names(new, name))
            ):
                child_names = _format_names(sorted(removed_children))
                return f'"{name}" does not start {child_names} there, as its step may have done'
        elif set(old_targets := resolve_targets(old, name, outcome)) != set(
            new_targets := resolve_targets(new, name, outcome)
        ):
            return (
                f'it routes the outcome "{outcome}" of "{name}" to {_format_names(new_targets)}, '
                f"and the run has gone on to {_format_names(old_targets)}"
            )
        elif new_role.approval and new_role.approval != old_role.approval:
            return f'"{name}" needs an approval there, which the run has passed without'
        elif new.guarantees and _get_semantic_fields(old_role) != _get_semantic_fields(new_role):
            return f'its guarantees were proved for another "{name}" than the one that the run has passed'
        # A run has taint labels and counters only for the guarantees of its own version.
        if added_titles and (
            outcome is not None or (has_started and (old_role.for_each or old_role.all_tools))
        ):
            return f'its guarantee "{added_titles[0]}" is new, and "{name}" has done its work without it'
    return None


def _get_join_signature(workflow: Workflow, name: str) -> object:
    role = workflow.roles[name]
    return role.aggregate and set(workflow.source_roles[name]), role.for_each


def _list_child_names(workflow: Workflow, name: str) -> list[str]:
    return [workflow.child_names[file] for file in workflow.roles[name].child_files]


def _get_semantic_fields(role: Role) -> object:
    return role.model_dump(exclude={"description", "timeout", "retries", "backoff", "expires", "limit"})


def _format_names(roles: list[str]) -> str:
    return ", ".join(f'"{name}"' for name in roles) or "nothing"
