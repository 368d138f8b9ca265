"""Finds roles that can wait for a permit or a lock that their own ancestor holds. It needs no solver."""

from collections.abc import Iterator

from synapse_workers.workflow.definition import Workflow
from synapse_workers.workflow.diagnostics import Diagnostic


def find_self_deadlocks(workflow: Workflow) -> Iterator[Diagnostic]:
    """Yield a `self_deadlock` warning for each `concurrency` or `memory` of a recursive role of `workflow`.

    A step keeps its permit and its conversation lock while it waits for a child. No `concurrency` is high
    enough, because concurrent runs can hold every permit.
    """
    for name, role in workflow.roles.items():
        recursive_files = [
            file for file in role.child_files if workflow.name in workflow.get_child(file).workflow_tree
        ]
        if not recursive_files:
            continue
        resources = {
            "limit": role.limit and role.limit.concurrency and ("a permit of its limit", role.limit.key),
            "memory": role.memory and ("the lock of its conversation", role.memory),
        }
        for key, resource in resources.items():
            if resource:
                description, key_expression = resource
                condition = f" if {key_expression} has the same value there" if key_expression else ""
                message = (
                    f'"{name}" can deadlock: it holds {description} while it waits for {recursive_files[0]}, '
                    f'which leads to "{name}" again and needs one too{condition}. '
                    f"Move {key} to a role that does not start this workflow."
                )
                yield Diagnostic(("roles", name, key), message, "self_deadlock", name, "warning")
