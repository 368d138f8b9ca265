"""Attaches to a workflow all the workflows that it can start.

`Workflow.children` is a flat table of all descendants, and its entries have no `children` themselves. A
recursive workflow therefore still has a finite JSON form.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol


class _WorkflowModel(Protocol):
    """The part of `Workflow` that this module uses. `definition.py` imports this module."""

    @property
    def child_names(self) -> Mapping[str, str]: ...

    @property
    def model_fields_set(self) -> set[str]: ...

    @property
    def model_construct(self) -> Callable[..., Any]: ...


def attach_descendants[W: _WorkflowModel](workflows: Mapping[str, W], name: str) -> W:
    """Return a copy of `workflows[name]` whose `children` are the other `workflows` that it can reach.

    The children are sorted by name, so the version does not depend on which file was loaded first.
    """
    reached, pending = {name}, [name]
    while pending:
        new_names = set(workflows[pending.pop()].child_names.values()) - reached
        reached |= new_names
        pending += new_names
    children = {other: rebuild_workflow(workflows[other]) for other in sorted(reached - {name})}
    return rebuild_workflow(workflows[name], **({"children": children} if children else {}))


def rebuild_workflow[W: _WorkflowModel](workflow: W, **fields: Any) -> W:
    """Return a copy of `workflow` without its `children`, and with the additional `fields`.

    `model_copy` would not do, because it keeps cached properties such as `version`.
    """
    set_fields = {name: getattr(workflow, name) for name in workflow.model_fields_set - {"children"}}
    rebuilt: W = workflow.model_construct(**set_fields, **fields)
    return rebuilt
