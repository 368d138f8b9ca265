"""Keeps pydantic's aliases, defaults and validators from coming between a payload's guards and its call.

The role's own approver is shown the values that the function or the child workflow will get. Every other
guard has read the stored payload, so the step fails before the call if a change would bypass one.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import TypeAdapter

from neuron_core import BaseTool, ToolStep
from neuron_core.conditions import parse_expression
from neuron_core.conditions.tree import FieldReference
from neuron_core.planners.symbolic import select_arguments, to_payload
from neuron_core.schema.pydantic_models import BoundSchema, list_adapters
from neuron_core.schema.stored_fields import find_generated_keys
from synapse_workers.errors import InvalidInput
from synapse_workers.ledger.lease import Lease
from synapse_workers.payloads import Payload, encode_json, validate_payload
from synapse_workers.roles import RoleHandler
from synapse_workers.runtime.child_runs import ChildWorkflowTool
from synapse_workers.runtime.guarantee_monitor import GuaranteeMonitor
from synapse_workers.step_control import StepFailedError
from synapse_workers.workflow.bypassed_guards import Bypass, ChangedPayload, iter_child_guards
from synapse_workers.workflow.conversions import (
    ValueChange,
    apply_changes,
    denote_same_value,
    find_changes,
    get_value,
)
from synapse_workers.workflow.definition import RuleConfig


class ConversionGuard:
    """The guard of one step. A run in a storage format before 3 keeps its behaviour, and is not checked."""

    def __init__(self, lease: Lease, handler: RoleHandler, monitor: GuaranteeMonitor) -> None:
        self._lease, self._handler, self._monitor = lease, handler, monitor
        self._role_name, self._role = handler.role_name, handler.role
        self._is_enabled = lease.claim.format >= 3
        self._inherited_guards = (lease.claim.parent and lease.claim.parent.input_guards) or []

    def preview_payload(self, payload: Payload) -> Payload:
        """Return `payload` with the values that the role's function or child workflow will get for it.

        A value that is generated, such as a UUID, is left out, since it would differ in the call.
        """
        if not self._is_enabled or self._role.for_each:
            return payload
        # The work reports an invalid payload, or a function that cannot be imported.
        with contextlib.suppress(Exception):
            changes, adapters = self._find_role_changes(payload)
            generated_keys = {key for adapter in adapters for key in find_generated_keys(adapter)}
            visible_changes = [
                change
                for change in changes
                if change.is_replacement or not (change.is_from_alias or change.path[-1] in generated_keys)
            ]
            if visible_changes:
                repeated = {change.path: change for change in self._find_role_changes(payload)[0]}
                return apply_changes(
                    payload, (item for item in visible_changes if repeated.get(item.path) == item)
                )
        return payload

    def check_child(self, payload: Payload) -> None:
        """Check the start of the role's child workflow on `payload`. It raises as `check_call` does."""
        if self._is_enabled:
            with contextlib.suppress(InvalidInput):  # Starting the child reports it.
                self._check_changes(payload, self._find_role_changes(payload)[0])

    def build_child_context(self, child_input: Payload, tool_name: str | None) -> Payload:
        """Return the stored field from which a child run knows the guards that `child_input` has passed."""
        own_guards = iter_child_guards(self._handler.workflow, self._role_name, tool_name, child_input)
        guards = list(dict.fromkeys([*self._inherited_guards, *own_guards])) if self._is_enabled else []
        return {"guards": encode_json(guards)} if guards else {}

    def check_call(self, tool: BaseTool, call: ToolStep, payload: Payload) -> list[ValueChange]:
        """Check a `call` of `tool` that no model has proposed, in the step whose input is `payload`.

        Returns:
            What validation has changed in the call's arguments.

        Raises:
            StepFailedError: Validation changes a value so that it bypasses a rule or an approval.
            GuaranteeViolationError: A guarantee at the role is false of the changed values.
        """
        adapters = _list_tool_adapters(tool) if self._is_enabled else []
        changes = find_changes(call.proposed_arguments, call.arguments, adapters) if adapters else []
        if changes and (rule := self._find_selected_rule()):
            self._check_rule_call(rule, payload, changes)
        else:
            self._check_changes(payload, changes)
        return changes

    def _check_rule_call(self, rule: RuleConfig, payload: Payload, changes: list[ValueChange]) -> None:
        changes = list(_map_to_rule_input(rule, changes))
        if self._role.call:  # The rules have read the function's result, and no other guard has.
            results = (event.data for event in reversed(self._lease.history) if event.type == "tool_result")
            payload = to_payload(next(data["output"] for data in results if data["error"] is None))
        else:
            self._check_changes(payload, changes)
        changed = ChangedPayload(payload, changes)
        _raise_if_bypassed(changed.find_rule_bypasses(self._role_name, self._role, changes))

    def _check_changes(self, payload: Payload, changes: list[ValueChange]) -> None:
        if not changes:
            return
        changed, name = ChangedPayload(payload, changes), self._role_name
        _raise_if_bypassed(changed.find_upstream_bypasses(self._handler.workflow, name))
        _raise_if_bypassed(
            changed.find_inherited_bypasses(self._inherited_guards, self._handler.workflow, name)
        )
        if (approved_values := self._monitor.approved_values) is None:
            _raise_if_bypassed(changed.find_approval_bypasses(name, self._role, changes))
        else:
            _raise_if_bypassed(
                (f'the approval of "{name}"', change)
                for change in changes
                if change.is_replacement
                and not denote_same_value(get_value(approved_values, change.path), change.after)
            )
        self._monitor.check_converted_payload(changed)

    def _find_role_changes(self, payload: Payload) -> tuple[list[ValueChange], list[TypeAdapter[Any]]]:
        """Return what the role's function or child changes in `payload`, and the types that validate it."""
        if self._role.workflow:
            schema = self._handler.workflow.get_child(self._role.workflow).input
            if adapters := list_adapters(schema):
                converted = validate_payload(payload, schema, "its child's input", is_revalidation=True)
                return find_changes(payload, converted, adapters), adapters
        elif (function := self._handler.function) and (adapters := _list_tool_adapters(function)):
            arguments = select_arguments(function.parameters, payload)
            converted = function.prepare_call(arguments).arguments.values
            return find_changes(arguments, converted, adapters), adapters
        return [], []

    def _find_selected_rule(self) -> RuleConfig | None:
        """Return the rule that makes the current call, or None if the role's function is called."""
        proposals = (event.data for event in reversed(self._lease.history) if event.type == "proposed")
        rule_number = next(proposals, {}).get("rule")
        return self._role.rules[rule_number - 1] if rule_number else None


def _list_tool_adapters(tool: BaseTool) -> list[TypeAdapter[Any]]:
    if isinstance(tool, ChildWorkflowTool) and isinstance(tool.parameters, BoundSchema):
        return list_adapters(tool.parameters)
    return [adapter] if (adapter := tool.argument_adapter) else []


def _map_to_rule_input(rule: RuleConfig, changes: list[ValueChange]) -> Iterator[ValueChange]:
    """Yield each change to an argument that `rule` copies from a field, with the path of that field."""
    for change in changes:
        if rule.arguments is None:
            yield change
        elif isinstance(source := rule.arguments.get(str(change.path[0])), str) and isinstance(
            tree := parse_expression(source).tree, FieldReference
        ):
            yield change._replace(path=(*tree.path, *change.path[1:]))


def _raise_if_bypassed(bypasses: Iterable[Bypass]) -> None:
    for guard, change in bypasses:
        raise StepFailedError(
            f"{change}, which would bypass {guard}, so the call was not made. "
            "Apply the model where the value enters the workflow, such as in the workflow's input."
        )
