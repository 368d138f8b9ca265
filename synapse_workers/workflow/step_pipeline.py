"""The order of a step's stages, written once as a template method.

A step is one visit of a payload to a role. Whatever the kind of role, it passes these stages:

1. Visit limit (`max_visits`). It comes first, so that it also bounds a cycle through a `failed` route.
2. Abort check: the step may have failed before it got here, such as by expiring in its queue.
3. Window timeout, if a source of a window is missing.
4. Validation against the `input` schema.
5. Approval by a person.
6. With `for_each`, a fan-out whose items each pass stages 7 to 11. Otherwise, the guarantees at the role.
7. The lock on keyed state.
8. The role's work.
9. Taint propagation from the payload to the result.
10. Carried fields (`carry`).
11. Validation against the `output` schema.

Two subclasses supply the effects. `runtime/step_execution.py` runs a step on a worker, and
`check/replay/step_replay.py` replays a step of the checker's counterexample. Because both follow this order,
a counterexample that replays is one that a real run can take. This module performs no I/O.
"""

from abc import ABC, abstractmethod

from synapse_workers.payloads import Payload
from synapse_workers.step_control import EndStep, WorkResult
from synapse_workers.workflow.definition import ForEachConfig, Workflow
from synapse_workers.workflow.step_logic import (
    build_failure_payload,
    build_window_timeout,
    get_partial_results_field,
    merge_carried_fields,
)


class StepPipeline(ABC):
    """Takes one step through its stages. Any stage may raise `EndStep` to skip the remaining ones.

    Attributes:
        payload: The step's input, with an approver's corrections. It is the output if the step ends early.
        partial_results: For a fan-out that ends exceptionally, each item's output, or None if it is
            unfinished. A subclass sets it, and it is added to the output.
    """

    def __init__(self, workflow: Workflow, role_name: str, payload: Payload) -> None:
        self.workflow, self.role_name, self.role = workflow, role_name, workflow.roles[role_name]
        self.payload = payload
        self.partial_results: list[Payload | None] | None = None

    def run_stages(self, *, is_fan_out_item: bool = False) -> WorkResult:
        """Run the stages in order.

        Args:
            is_fan_out_item: Skip stages 1 and 3 to 6, which the fan-out's parent step has passed.

        Returns:
            The outcome and the output, which the caller routes.

        Raises:
            StepFailedError: If a stage fails. Every other exception of a stage but `EndStep` propagates too.
        """
        try:
            if not is_fan_out_item and self.exceeds_visit_limit():
                raise EndStep("exhausted", f"it has had its {self.role.max_visits} visits")
            self.raise_if_aborted()
            return self.run_work_stages(self.payload) if is_fan_out_item else self._run_visit_stages()
        except EndStep as end:
            return WorkResult(end.outcome, self._add_partial_results(self.payload), end.reason)

    def build_failure_output(self, error: str) -> Payload:
        """Return the output of the outcome `failed`, with the message `error`."""
        return build_failure_payload(self.role_name, self._add_partial_results(self.payload), error)

    def _add_partial_results(self, payload: Payload) -> Payload:
        if self.partial_results is None or not self.role.for_each:
            return payload
        return {**payload, get_partial_results_field(self.role.for_each): self.partial_results}

    def run_work_stages(self, payload: Payload) -> WorkResult:
        """Run stages 7 to 11 on `payload`, and return the result with its carried fields."""
        role = self.role
        if role.state:
            self.lock_state(role.state, payload)
        result = self.run_work(payload)
        self.propagate_taint(payload, result)
        output = merge_carried_fields(role, payload, result.output)
        return result._replace(output=self.validate_output(output))

    def _run_visit_stages(self) -> WorkResult:
        role, payload = self.role, self.payload
        if role.aggregate and (
            timeout_result := build_window_timeout(self.workflow.source_roles[self.role_name], payload)
        ):
            return timeout_result
        if role.input:
            payload = self.validate_input(role.input, payload)
        if role.approval and not role.approval.tools:
            payload = self.require_approval(payload)
        if role.for_each:
            return WorkResult("done", {**payload, role.for_each.into: self.run_items(role.for_each, payload)})
        self.check_guarantees(payload)
        return self.run_work_stages(payload)

    @abstractmethod
    def raise_if_aborted(self) -> None:
        """Raise `StepFailedError` if the step failed before a worker could run it."""

    @abstractmethod
    def exceeds_visit_limit(self) -> bool:
        """Return whether this visit exceeds `max_visits`, counting the visits in ancestor runs."""

    @abstractmethod
    def validate_input(self, schema: Payload, payload: Payload) -> Payload:
        """Return `payload` after validating it against the role's input `schema`."""

    @abstractmethod
    def require_approval(self, payload: Payload) -> Payload:
        """Return the payload to work on, or raise `EndStep` if `payload` is denied or the request expires."""

    @abstractmethod
    def run_items(self, for_each: ForEachConfig, payload: Payload) -> list[Payload]:
        """Run the work stages for each item of the list in `payload`, and return the outputs in order."""

    @abstractmethod
    def check_guarantees(self, payload: Payload) -> None:
        """Check the guarantees that apply when the role's work starts on `payload`."""

    @abstractmethod
    def lock_state(self, key_expression: str, payload: Payload) -> None:
        """Lock the role's state for the key that `key_expression` gives on `payload`."""

    @abstractmethod
    def run_work(self, payload: Payload) -> WorkResult:
        """Do the work that is specific to the kind of role, and return its result for `payload`."""

    @abstractmethod
    def propagate_taint(self, payload: Payload, result: WorkResult) -> None:
        """Derive the output's taint labels from those of `payload`. `result` has no carried fields yet."""

    @abstractmethod
    def validate_output(self, output: Payload) -> Payload:
        """Return `output` after validating it against the role's `output` schema, unless the work has."""
