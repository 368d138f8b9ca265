"""Guarantees: the safety properties that a workflow declares for every run.

`Guarantee` models a `[[guarantees]]` table. `GuaranteeIndex` derives from them which roles, approvals and
fields taint tracking (`taint.py`) has to follow, in a run and in the checker alike.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from neuron_core.conditions import ConditionError, Expression, parse_expression, tree
from neuron_core.schema.schema_view import SchemaView
from neuron_core.tools.naming import get_short_name
from synapse_workers.workflow.role import Role

# A field path without list indexes: ("lines", "price") is the price of any item of `lines`.
FieldKeys = tuple[str, ...]
_CONSTRAINT_KEYS = ("require", "at_most", "after", "not_from_model", "hidden_from_models")
_MAX_FIELD_DEPTH = 6


class ApprovalPredicate(NamedTuple):
    """A call of `approved('ROLE', FIELD...)` in a guarantee's condition.

    It is true if a person approved at `role`, and `fields` still have the values that were approved.
    """

    role: str
    fields: tuple[tree.FieldPath, ...]


class Guarantee(BaseModel):
    """One `[[guarantees]]` table. Every constraint that it sets must hold whenever `at` starts.

    Attributes:
        name: The name by which reports refer to it.
        at: Its target: a role, `ROLE.TOOL` or `complete`.
        require: A condition on the payload, or on a tool's arguments.
        at_most: How many times the target may start in one run.
        after: The roles that must have ended with an ordinary outcome on the payload's path.
        not_from_model: The fields that no model may have written.
        hidden_from_models: The fields that no model may read. It applies to every role, and stands alone.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str | None = None
    at: str | None = None
    require: str | None = None
    at_most: int | None = Field(None, ge=0, strict=True)
    after: tuple[str, ...] = ()
    not_from_model: tuple[str, ...] = ()
    hidden_from_models: tuple[str, ...] = ()

    @field_validator("require")
    @classmethod
    def _validate_condition(cls, text: str | None) -> str | None:
        try:
            _parse_approval_predicates(parse_expression(text, "approved")) if text is not None else None
        except ConditionError as error:
            raise ValueError(str(error)) from None
        return text

    @model_validator(mode="after")
    def _validate_constraints(self) -> Self:
        set_keys = [key for key in _CONSTRAINT_KEYS if getattr(self, key) not in (None, ())]
        if not set_keys:
            raise ValueError(f"the guarantee has no constraint. Set one of: {', '.join(_CONSTRAINT_KEYS)}")
        if self.hidden_from_models and (self.at or len(set_keys) > 1):
            raise ValueError(
                "hidden_from_models applies to every role: give it a table of its own, without at"
            )
        if not self.hidden_from_models and not self.at:
            raise ValueError(f'{set_keys[0]} needs at, which is a role, "ROLE.TOOL" or "complete"')
        return self

    @property
    def role(self) -> str:
        """The part of `at` before any dot: a role, `complete`, or "" without `at`."""
        return (self.at or "").partition(".")[0]

    @property
    def tool(self) -> str:
        """The tool in `at`, or "" if the target is not a tool."""
        return (self.at or "").partition(".")[2]

    @property
    def condition(self) -> Expression | None:
        """The parsed `require` expression."""
        return None if self.require is None else parse_expression(self.require, "approved")

    @cached_property
    def approval_predicates(self) -> dict[str, ApprovalPredicate]:
        """The `approved()` calls in the condition, keyed by the placeholder field that replaces each."""
        return _parse_approval_predicates(self.condition) if self.condition else {}

    def describe_excess(self, start_count: int) -> str:
        """Return the reason why `start_count` starts in one run violate `at_most`."""
        return f"that makes {start_count} in one run, and the limit is {self.at_most}"

    @property
    def title(self) -> str:
        """The guarantee's name or, without one, its statement."""
        return self.name or self.statement

    @property
    def statement(self) -> str:
        """The guarantee as an English sentence."""
        if self.hidden_from_models:
            return f"no model is shown {' or '.join(self.hidden_from_models)}"
        clauses = {
            f"only if {self.require}": self.require,
            "at most once" if self.at_most == 1 else f"at most {self.at_most} times": self.at_most
            is not None,
            f"only after {' and '.join(self.after)}": self.after,
            f"with no {' or '.join(self.not_from_model)} from a model": self.not_from_model,
        }
        verb = "is called" if self.tool else "is reached" if self.at == "complete" else "starts"
        return f"{self.at} {verb} " + ", and ".join(text for text, is_set in clauses.items() if is_set)


class InheritedTaintPolicy(BaseModel):
    """The taint tracking that a run requires of its child runs. It is stored as JSON with each child.

    Attributes:
        authored: The fields for which to track whether a model wrote them.
        hidden: Each name in a `hidden_from_models`, with the fields that it matches.
        guarantees: The `hidden_from_models` guarantees, which the child must enforce too.
    """

    model_config = ConfigDict(frozen=True)

    authored: tuple[FieldKeys, ...] = ()
    hidden: tuple[tuple[str, tuple[FieldKeys, ...]], ...] = ()
    guarantees: tuple[Guarantee, ...] = ()


class _IndexedWorkflow(Protocol):
    """The part of `Workflow` that `GuaranteeIndex` reads. `definition.py` imports this module."""

    @property
    def input(self) -> dict[str, Any] | None: ...
    @property
    def roles(self) -> Mapping[str, Role]: ...
    @property
    def guarantees(self) -> tuple[Guarantee, ...]: ...
    @property
    def children(self) -> Mapping[str, _IndexedWorkflow]: ...
    @property
    def workflow_tree(self) -> Mapping[str, _IndexedWorkflow]: ...
    @property
    def source_roles(self) -> Mapping[str, list[str]]: ...
    def get_child(self, file: str) -> _IndexedWorkflow: ...


_NO_INHERITED_POLICY = InheritedTaintPolicy()


class GuaranteeIndex:
    """What a workflow's guarantees refer to. Nothing else is labeled, so a workflow without any has no cost.

    Attributes:
        by_target: The guarantees for each value of `at`. Those of `hidden_from_models` are under None.
        approval_predicates: The `approved()` calls about each role or `ROLE.TOOL`.
        monitored_tools: For each role, its tools that are the target of a guarantee.
        counted_targets: The values of `at` that some `at_most` counts.
        prerequisite_roles: The roles that some `after` lists.
        authorship_fields: The fields of every `not_from_model`, including those of descendants and ancestors.
        own_hidden_names: The names in this workflow's own `hidden_from_models`.
        hidden_fields: The fields that each hidden name matches, including the inherited names.
        window_sources: The roles that have a route to a window.
    """

    def __init__(
        self, workflow: _IndexedWorkflow, inherited: InheritedTaintPolicy = _NO_INHERITED_POLICY
    ) -> None:
        self.workflow, guarantees = workflow, (*workflow.guarantees, *inherited.guarantees)
        self._child_indexes: dict[InheritedTaintPolicy, GuaranteeIndex] = {}
        self.by_target: dict[str | None, list[Guarantee]] = {}
        self.approval_predicates: dict[str, set[ApprovalPredicate]] = defaultdict(set)
        for guarantee in guarantees:
            self.by_target.setdefault(guarantee.at, []).append(guarantee)
            for predicate in guarantee.approval_predicates.values():
                self.approval_predicates[predicate.role].add(predicate)
        self.monitored_tools = {
            name: [guarantee.tool for guarantee in guarantees if guarantee.role == name and guarantee.tool]
            for name in workflow.roles
        }
        self.counted_targets = {guarantee.at for guarantee in guarantees if guarantee.at_most is not None}
        self.prerequisite_roles = {role for guarantee in guarantees for role in guarantee.after}
        # A field that a model writes in this workflow may reach a child that has a guarantee about it.
        tree_guarantees = (
            guarantee for member in (workflow, *workflow.children.values()) for guarantee in member.guarantees
        )
        self.authorship_fields = {
            *inherited.authored,
            *(parse_field_keys(name) for guarantee in tree_guarantees for name in guarantee.not_from_model),
        }
        self.own_hidden_names = {
            name for guarantee in workflow.guarantees for name in guarantee.hidden_from_models
        }
        # The name "card" also matches every nested field of that name that a schema declares, such as
        # customer.card.
        own_hidden_fields = {
            name: tuple(
                sorted({parse_field_keys(name), *self._find_fields_with_suffix(parse_field_keys(name))})
            )
            for name in sorted(self.own_hidden_names)
        }
        self.hidden_fields = own_hidden_fields | dict(inherited.hidden)
        self.window_sources = {
            source
            for name, role in workflow.roles.items()
            if role.aggregate
            for source in workflow.source_roles[name]
        }

    @property
    def tracks_fields(self) -> bool:
        """Whether any guarantee needs labels on individual fields."""
        return bool(self.authorship_fields or self.hidden_fields)

    @cached_property
    def child_policy(self) -> InheritedTaintPolicy:
        """The policy that this workflow's child runs inherit."""
        hiding_guarantees = tuple(dict.fromkeys(self.by_target.get(None, ())))
        return InheritedTaintPolicy(
            authored=tuple(sorted(self.authorship_fields)),
            hidden=tuple(self.hidden_fields.items()),
            guarantees=hiding_guarantees,
        )

    def with_inherited_policy(self, inherited: InheritedTaintPolicy) -> GuaranteeIndex:
        """Return the cached index for a run of this workflow whose parent run passes on `inherited`."""
        if inherited not in self._child_indexes:
            self._child_indexes[inherited] = GuaranteeIndex(self.workflow, inherited)
        return self._child_indexes[inherited]

    @cached_property
    def declared_fields(self) -> set[FieldKeys]:
        """Every field that a schema of the workflow or of its descendants declares."""
        members = (self.workflow, *self.workflow.children.values())
        return {
            keys
            for member in members
            for keys in _collect_schema_fields(member.input) | _collect_role_fields(member)
        }

    def list_counted_tools(self, role_name: str) -> list[str]:
        """Return the keys of `calls` for the guarantees on the tools of `role_name`, if any reads it."""
        role = self.workflow.roles[role_name]
        paths = [
            path
            for guarantee in self.workflow.guarantees
            if guarantee.role == role_name and guarantee.tool and guarantee.condition
            for path in guarantee.condition.field_paths
            if path[0] == "calls"
        ]
        tools = [get_short_name(tool) for tool in (*role.all_tools, role.call) if tool and paths]
        if any(tool.startswith("mcp:") for tool in role.all_tools):  # Only the server knows its tools.
            tools += [str(path[1]) for path in paths if path[1:]]
        return tools

    def get_child_hidden_names(self, role: Role) -> list[str]:
        """Return the hidden names whose fields the child workflows of `role` can obtain by themselves."""
        members = (
            member
            for file in role.child_files
            if self.hidden_fields
            for member in self.workflow.get_child(file).workflow_tree.values()
        )
        child_fields = {keys for member in members for keys in _collect_role_fields(member)}
        return [name for name, fields in self.hidden_fields.items() if not child_fields.isdisjoint(fields)]

    def _find_fields_with_suffix(self, keys: FieldKeys) -> Iterator[FieldKeys]:
        return (field_keys for field_keys in self.declared_fields if field_keys[-len(keys) :] == keys)


def _collect_role_fields(workflow: _IndexedWorkflow) -> set[FieldKeys]:
    """Return the fields that the roles' input, output, form and signal schemas declare."""
    fields: set[FieldKeys] = set()
    for role in workflow.roles.values():
        fields |= (
            _collect_schema_fields(role.input)
            | _collect_schema_fields(role.output)
            | _collect_schema_fields(role.approval.form if role.approval else None)
        )
        for name, schema in role.wait.signals.items() if role.wait else ():
            fields |= {(name, *keys) for keys in ((), *_collect_schema_fields(schema))}
    return fields


def _collect_schema_fields(schema: dict[str, Any] | None) -> set[FieldKeys]:
    return {strip_indexes(path) for path in iter_declared_paths(SchemaView.from_schema(schema))}


def iter_declared_paths(schema_view: SchemaView, path: tree.FieldPath = ()) -> Iterator[tree.FieldPath]:
    """Yield the path of each field that `schema_view` declares, under the prefix `path`.

    Index 0 stands for every item of a list. Paths stop at `_MAX_FIELD_DEPTH`, since a schema can be
    recursive.
    """
    item_keys: list[str | int] = (
        [0] if any("items" in subschema for subschema in schema_view.subschemas) else []
    )
    for key in [*sorted(schema_view.field_set.names), *item_keys] if len(path) < _MAX_FIELD_DEPTH else []:
        yield (*path, key)
        yield from iter_declared_paths(schema_view.get_child(key), (*path, key))


def parse_field_keys(name: str) -> FieldKeys:
    """Convert a dotted field `name`, such as `lines[0].price`, to its keys without list indexes."""
    return tuple(key.strip(" `") for key in re.sub(r"\[.*?\]", "", name).split("."))


def strip_indexes(path: tree.FieldPath) -> FieldKeys:
    """Return `path` without its list indexes."""
    return tuple(key for key in path if isinstance(key, str))


def build_call_scope(arguments: Any, input: Any, results: Any, calls: Any) -> dict[str, Any]:
    """Return the names that a guarantee on a tool can read, as a policy can, besides each argument's own.

    Args:
        arguments: All arguments of the call.
        input: The step's payload.
        results: The latest successful result of each tool.
        calls: The number of earlier calls of each tool.
    """
    return {"arguments": arguments, "input": input, "results": results, "calls": calls}


def format_violation(target: str, reason: str) -> str:
    """Return the end of a sentence which says that a guarantee is violated at `target` for `reason`."""
    return f'at "{target}", {reason}' + ("" if reason.endswith("?") else ".")


def _parse_approval_predicates(condition: Expression) -> dict[str, ApprovalPredicate]:
    predicates = {}
    for key, operands in condition.calls:
        match operands:
            case (tree.Constant(str(role)), *fields) if all(
                isinstance(operand, tree.FieldReference) for operand in fields
            ):
                predicates[key] = ApprovalPredicate(
                    role,
                    tuple(operand.path for operand in fields if isinstance(operand, tree.FieldReference)),
                )
            case _:
                raise ConditionError(
                    "approved() takes a quoted role, and then plain fields: approved('review', amount)"
                )
    return predicates
