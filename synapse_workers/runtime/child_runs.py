"""Starts a run of another workflow from a step, and collects its output.

The step is suspended while the child runs. The child's last commit adds a `child_ended` event to the step's
history and resumes it.
"""

from contextlib import suppress
from typing import Any

from neuron_core import BaseTool, ToolResult
from neuron_core.schema.pydantic_models import BoundSchema, SchemaMismatchError, validate_and_normalize
from neuron_core.tools.arguments import NormalizedArguments
from neuron_core.tools.base import PreparedCall
from synapse_workers.ledger.lease import Lease
from synapse_workers.payloads import Payload, serialize_payload
from synapse_workers.roles import RoleHandler
from synapse_workers.runtime.current_step import current_attempt
from synapse_workers.step_control import ChildRunFailedError, SuspendStep
from synapse_workers.workflow.definition import Workflow


def require_child_output(
    lease: Lease, handler: RoleHandler, reference: str, payload: Payload, call_id: str, taint_context: Payload
) -> Payload:
    """Return the output of a child run, starting the run if it does not exist yet.

    Args:
        lease: The parent step.
        handler: The handler of the parent step's role.
        reference: The child workflow's file, as the role names it.
        payload: The child's input.
        call_id: The id of the tool call that starts the child, or "". Each id has one child run.
        taint_context: What the child needs to continue the parent's taint tracking.

    Raises:
        SuspendStep: Until the child has ended.
        ChildRunFailedError: If the child failed, was cancelled or has expired.
        InvalidInput: If `payload` does not match the child's `input` schema.
    """
    child, run_id = handler.workflow.get_child(reference), lease.derive_child_run_id(call_id)
    end_data = None
    for event in lease.history:
        if event.type == "child_ended" and event.data["run_id"] == run_id:
            end_data = event.data
            if end_data["status"] == "completed":
                output: Payload = end_data["output"]
                return output
        elif event.type == "step_retried":
            end_data = None
    if end_data:
        status_text = "was cancelled" if end_data["status"] == "cancelled" else "has expired"
        permanent_error = (
            f"{status_text}. It is not started again, since it may have had effects: start a new run."
        )
        detail = f"failed: {end_data['error']}" if end_data["status"] == "failed" else permanent_error
        raise ChildRunFailedError(f"its child, run {run_id} of {child.name}, {detail}")
    serialized_input = serialize_payload(
        payload, child.input, f"the input of {child.name}", is_revalidation=True
    )
    directory = handler.registry.workflows.get(child.name, child).directory
    raise SuspendStep(
        lease.build_child_wait(
            handler.registry.settings, child, directory, run_id, serialized_input, taint_context
        )
    )


class ChildWorkflowTool(BaseTool):
    """A child workflow that is exposed as a tool.

    `StepAttempt.before_tool` runs the child and waits for it, so `run` only reads the output from the
    history.
    """

    repeatable = True

    def __init__(self, name: str, reference: str, child: Workflow) -> None:
        self.name, self.reference, self.description = name, reference, child.description
        self.parameters = child.input or {"type": "object"}

    def prepare_call(
        self, arguments: dict[str, Any], stored: NormalizedArguments | None = None
    ) -> PreparedCall:
        if stored is None and isinstance(self.parameters, BoundSchema):
            with suppress(SchemaMismatchError):  # Starting the child reports the mismatch.
                stored = NormalizedArguments(
                    validate_and_normalize(self.parameters, arguments, may_be_validated=True)
                )
        return super().prepare_call(arguments, stored)

    async def run(self, /, **arguments: Any) -> ToolResult:
        attempt = current_attempt.get()
        assert attempt
        history = attempt.lease.history
        end_data = next(event.data for event in reversed(history) if event.type == "child_ended")
        return ToolResult(end_data["output"], metadata={"child": end_data["run_id"]})
