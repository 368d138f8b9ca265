"""Prevents a second side effect of counted work: the work that an `at_most` guarantee counts.

After an exception, a timeout or a lost lease, a call may have had its side effect. The `tool_started` or
`fallback_started` event of a counted call is replicated before the call starts, and its `key_taken` event
before `idempotency_key()` returns. A later call that could repeat the side effect runs with the same key, or
else needs a person's approval.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from neuron_core import BaseTool, ToolStep
from neuron_core.tools.base import ARGUMENT_ERROR_PREFIX
from neuron_core.tools.naming import get_short_name
from synapse_workers.ledger.lease import Lease
from synapse_workers.ledger.records import StepEvent
from synapse_workers.ledger.store import compute_digest
from synapse_workers.payloads import Payload
from synapse_workers.roles import RoleHandler
from synapse_workers.runtime import approvals

# Runs in earlier storage formats keep the retries and the idempotency keys with which they started.
_FIRST_GUARDED_FORMAT = 3


@dataclass
class _StartedCall:
    """A call in a step's history.

    Attributes:
        tool_name: The tool's name, or None for the role's fallback.
        call_id: The id of the call.
        is_counted: Whether it was counted work when it started.
        key: The idempotency key, if the call took it.
        has_succeeded: Whether its stored result is a success.
        is_child_run: Whether its stored result is the output of a child run.
    """

    tool_name: str | None
    call_id: str
    is_counted: bool
    key: str | None = None
    has_succeeded: bool = False
    is_child_run: bool = False


class SideEffectGuard:
    """Decides whether the calls of one attempt may start, and resolves their idempotency keys.

    Args:
        lease: The step.
        handler: The handler of the step's role.
        payload: The step's input.
    """

    def __init__(self, lease: Lease, handler: RoleHandler, payload: Payload) -> None:
        self._payload = payload
        self._lease, self._handler, self._role = lease, handler, handler.role
        self._is_guarded_format = lease.claim.format >= _FIRST_GUARDED_FORMAT
        self._is_symbolic = handler.role.kind == "symbolic"
        # By call id, the key of the earlier call that a call repeats.
        self._inherited_keys: dict[str, str] = {}
        self._unrecorded_key_call_ids: set[str] = set()

    def is_counted(self, tool_name: str | None = None) -> bool:
        """Return whether `at_most` counts the role or `tool_name`, and the role is not `repeatable`."""
        if self._role.repeatable or not self._is_guarded_format:
            return False
        parent, role_name = self._lease.claim.parent, self._handler.role_name
        targets = self._handler.workflow.guarantee_index.counted_targets
        return bool(parent and parent.is_counted) or bool(
            targets and (role_name in targets or f"{role_name}.{tool_name}" in targets)
        )

    def is_guarded(self, tool: BaseTool) -> bool:
        """Return whether calls of `tool` are counted work that is not declared repeatable."""
        return self.is_counted(tool.name) and not tool.declared_repeatable

    def admit_call(self, tool: BaseTool, call: ToolStep, arguments: Payload) -> None:
        """Return if `call` of the guarded `tool` may start. The approver sees `arguments`.

        Raises:
            SuspendStep: To wait for the approval to repeat.
            RunStopped: If that approval is denied.
        """
        earlier_calls = [
            earlier
            for earlier in _list_latest_calls(self._lease.history)
            if self._may_repeat(tool.name, earlier)
        ]
        self._admit(tool, call, arguments, earlier_calls)
        self._begin_call(call)

    def admit_fallback(self, function: BaseTool, call: ToolStep) -> bool:
        """Like `admit_call`, for the role's fallback `function`. Return whether the function is guarded.

        The fallback replaces the model's work, so it may repeat any counted call that has started. If it is
        declared repeatable, only a call with an unknown result requires the approval.
        """
        earlier_calls = [
            earlier
            for earlier in _list_latest_calls(self._lease.history)
            if (earlier.is_counted and not earlier.has_succeeded)
            or (not function.declared_repeatable and self._has_counted_effect(earlier))
        ]
        self._admit(function, call, call.arguments, earlier_calls, is_fallback=True)
        if is_guarded := self._has_counted_work and not function.declared_repeatable:
            self._begin_call(call)
        return is_guarded

    def admit_fan_out(self) -> None:
        """Like `admit_call`, for a fan-out of the step's input.

        If the earlier items' outputs were too large, a retry runs those items again without their history.
        """
        if any(event.type == "outputs_discarded" for event in self._lease.history) and self._has_counted_work:
            self._require_approval(self._handler.role_name, self._payload)

    def resolve_assignee(self, arguments: Payload) -> str | None:
        """Return the user or group that must approve a repetition of a call with `arguments`, if any."""
        return approvals.resolve_repeat_assignee(self._lease, self._role, self._payload, arguments)

    def resolve_key(self, step_id: str, call: ToolStep, engine_key: str) -> str:
        """Return the idempotency key of `call` in the step `step_id`, recording its use by a guarded call.

        It blocks until that record is replicated.

        Raises:
            LeaseLostError: If the lease has ended, so that the caller does not reach its side effect.
        """
        identity = self.get_call_identity(call)
        key = self._inherited_keys.get(call.id) or (
            compute_digest(f"{step_id}:{identity}") if identity else engine_key
        )
        if call.id in self._unrecorded_key_call_ids:
            self._lease.store_event("key_taken", {"id": call.id, "key": key})
            self._unrecorded_key_call_ids.discard(call.id)
        return key

    def get_call_identity(self, call: ToolStep) -> str | None:
        """Return a name for `call` that is the same in every workflow version, or None for a model's call.

        A symbolic step makes at most one call of the role's function and one of a rule's tool. Their
        arguments and turn numbers can change with a retry, so neither is part of the name.
        """
        if not (self._is_symbolic and self._is_guarded_format):
            return None
        reference = self._handler.get_tool_reference(call.name)
        return f"tool {get_short_name(reference)}" if reference else "function"

    @property
    def _has_counted_work(self) -> bool:
        monitored_tools = self._handler.workflow.guarantee_index.monitored_tools[self._handler.role_name]
        return any(map(self.is_counted, [None, *monitored_tools]))

    def _has_counted_effect(self, call: _StartedCall) -> bool:
        """Return whether `call` is counted work that another function must not do again.

        A repeatable tool is taken to be read-only, unless `at_most` names it or it runs a child workflow.
        """
        counted_targets = self._handler.workflow.guarantee_index.counted_targets
        is_named = f"{self._handler.role_name}.{call.tool_name}" in counted_targets
        return call.is_counted or (self.is_counted(call.tool_name) and (is_named or call.is_child_run))

    def _require_approval(
        self, name: str, arguments: Payload, succeeded_tool_name: str | None = None
    ) -> None:
        approvals.require_repeat_approval(
            self._lease,
            name,
            arguments,
            self.resolve_assignee(arguments),
            can_time_out=False,
            succeeded_tool_name=succeeded_tool_name,
        )

    def _begin_call(self, call: ToolStep) -> None:
        self._unrecorded_key_call_ids.add(call.id)
        # If a deferred commit were lost, a person would have to decide about a call that succeeded.
        self._lease.can_defer_commit = False

    def _may_repeat(self, tool_name: str, earlier: _StartedCall) -> bool:
        """Return whether a call of `tool_name` could repeat the side effect of `earlier`."""
        if self._is_symbolic:
            # A call with an unknown result fails the attempt, so a later call of any tool replaces it.
            return earlier.tool_name == tool_name or (earlier.is_counted and not earlier.has_succeeded)
        is_counted_fallback = earlier.tool_name is None and earlier.is_counted
        return is_counted_fallback or (earlier.tool_name == tool_name and not earlier.has_succeeded)

    def _admit(
        self,
        tool: BaseTool,
        call: ToolStep,
        arguments: Payload,
        earlier_calls: list[_StartedCall],
        *,
        is_fallback: bool = False,
    ) -> None:
        needs_approval = False
        for earlier in earlier_calls:
            if is_fallback or earlier.tool_name is None:
                is_same_call = is_fallback and earlier.tool_name is None
            elif self._is_symbolic:
                is_same_call = earlier.tool_name == tool.name
            else:
                is_same_call = earlier.call_id in call.earlier_try_ids
            if earlier.key and is_same_call:
                self._inherited_keys[call.id] = earlier.key
            needs_approval |= not (earlier.key and is_same_call and tool.repeatable)
        if needs_approval:
            has_known_results = is_fallback and all(earlier.has_succeeded for earlier in earlier_calls)
            self._require_approval(
                tool.name, arguments, earlier_calls[-1].tool_name if has_known_results else None
            )


def _list_latest_calls(history: Iterable[StepEvent]) -> list[_StartedCall]:
    """Return the latest call of each tool and of the fallback, ignoring calls with invalid arguments."""
    calls: list[_StartedCall] = []
    calls_by_id: dict[str, _StartedCall] = {}
    for event in history:
        data = event.data
        match event.type:
            case "tool_started" | "fallback_started":
                calls.append(_StartedCall(data.get("tool"), data["id"], data.get("counted", False)))
                calls_by_id[data["id"]] = calls[-1]
            case "key_taken":
                calls_by_id[data["id"]].key = data["key"]
            case "tool_result" if call := calls_by_id.get(data["id"]):
                call.has_succeeded = data["error"] is None
                call.is_child_run = "child" in data["metadata"]
                if (data["error"] or "").startswith(ARGUMENT_ERROR_PREFIX) and not data["metadata"]:
                    calls = [other for other in calls if other is not call]
    return list({call.tool_name: call for call in calls}.values())
