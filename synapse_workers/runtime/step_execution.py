"""Executes one claimed step on a worker, and returns the single ledger write that ends its lease.

The order of the stages is in `workflow/step_pipeline.py`. This module supplies their real effects (approval
requests, fan-out, state locks, the role's handler), retries failures with exponential backoff, and routes the
outcome to the next steps.
"""

import logging

from neuron_core.errors import SynapseError
from neuron_core.serialization.dates import are_dates_text
from neuron_core.serialization.json_values import MAX_BYTES
from synapse_workers.errors import RedisUnavailable
from synapse_workers.ledger.lease import Lease, LeaseLostError
from synapse_workers.ledger.records import StepClaim
from synapse_workers.ledger.targets import build_flow_controls, build_target
from synapse_workers.payloads import Payload, decode_json, encode_json, serialize_payload, validate_payload
from synapse_workers.roles import RoleHandler
from synapse_workers.runtime import approvals, fan_out
from synapse_workers.runtime.attempt import FIRST_TYPED_DATES_FORMAT, StepAttempt
from synapse_workers.runtime.attempt_runner import AttemptRunner
from synapse_workers.runtime.conversion_guard import ConversionGuard
from synapse_workers.runtime.guarantee_monitor import GuaranteeMonitor
from synapse_workers.runtime.results import (
    StepCompletion,
    StepFailure,
    StepFanOut,
    StepResult,
    StepSuspension,
)
from synapse_workers.runtime.side_effects import SideEffectGuard
from synapse_workers.step_control import (
    EndStep,
    GuaranteeViolationError,
    StepFailedError,
    SuspendStep,
    WaitRequest,
    WorkResult,
)
from synapse_workers.workflow import step_logic
from synapse_workers.workflow.definition import COMPLETE, ForEachConfig
from synapse_workers.workflow.routing import find_exclusive_upstream_roles, rank_output, resolve_targets
from synapse_workers.workflow.step_pipeline import StepPipeline

logger = logging.getLogger("synapse")
_MAX_BACKOFF_SECONDS = 300


def execute_step(lease: Lease, handler: RoleHandler, runner: AttemptRunner) -> StepResult:
    """Take a claimed step through the step pipeline.

    Args:
        lease: The claim on the step, with its history loaded.
        handler: The handler of the step's role, in the workflow version that the run is pinned to.
        runner: Runs the handler's work under its timeout.

    Returns:
        The result for the caller to write to the ledger. A failure of the step is a result too.

    Raises:
        LeaseLostError: If the step was cancelled or another worker has claimed it.
        RedisUnavailable: If the ledger cannot be reached.
    """
    with are_dates_text.set(lease.claim.format < FIRST_TYPED_DATES_FORMAT):
        pipeline = _WorkerPipeline(lease, handler, runner)
        try:
            return pipeline.build_result()
        except GuaranteeViolationError as violation:
            return StepFailure("failed", error=str(violation), is_dead_letter=True)


class _StartFanOut(BaseException):
    """Leaves the pipeline so that the ledger can create one step for each item."""

    def __init__(self, fan_out: StepFanOut) -> None:
        self.fan_out = fan_out


class _WorkerPipeline(StepPipeline):
    """The stages of a real step. After a suspension, a new instance starts again from the first stage."""

    def __init__(self, lease: Lease, handler: RoleHandler, runner: AttemptRunner) -> None:
        claim, step = lease.claim, lease.step
        self._lease, self._handler, self._runner = lease, handler, runner
        self._is_fan_out_item = step.parent_step_number is not None
        trail = step_logic.merge_trails(
            record.route_state
            for record in (step, *(source for source, _ in claim.arrivals))
            if record.route_state
        )
        if not self._is_fan_out_item:
            trail = step_logic.record_visit(trail, step.role, handler.role)
        payload = _join_window_payloads(claim, handler) if handler.role.aggregate else claim.input
        payload = approvals.apply_role_corrections(lease, handler.role, payload)
        super().__init__(handler.workflow, handler.role_name, payload)
        self._monitor = GuaranteeMonitor(lease, handler, payload)
        self._trail = self._monitor.stored_labels.write_to_trail(trail)
        # The role's keyed state. The work changes it in place, and it is saved only if the work returns.
        self._state: Payload | None = None
        self._state_to_save: Payload | None = None

    def build_result(self) -> StepResult:
        """Run the stages, and convert their result or their exception into a ledger write."""
        try:
            return self._build_completion(self.run_stages(is_fan_out_item=self._is_fan_out_item))
        except SuspendStep as suspension:
            return StepSuspension(suspension.wait)
        except _StartFanOut as start:
            return start.fan_out
        except LeaseLostError, RedisUnavailable:
            raise
        except SynapseError as error:
            return self._retry_or_fail(error)
        except Exception as error:
            logger.exception("unexpected error", extra={"fields": {"run_id": self._lease.claim.run_id}})
            return self._retry_or_fail(StepFailedError(f"{type(error).__name__}: {error}", is_retryable=True))

    def raise_if_aborted(self) -> None:
        """Raise `StepFailedError` if the ledger recorded lost leases, oversized output or queue expiry."""
        step = self._lease.step
        if step.abort_reason == "lost":
            raise StepFailedError(f"its worker died or froze {step.lost_lease_count} times while running it.")
        if step.abort_reason == "size":
            self._lease.add_event("outputs_discarded", {})
            raise StepFailedError(
                f"its items' outputs are too large together: the limit is {MAX_BYTES:,} bytes. "
                "Keep the data elsewhere and pass references to it."
            )
        if step.abort_reason == "expired":
            queue = (step.original_queue_and_pool or step.queue).split()[0]
            raise StepFailedError(
                f"no worker took it from the queue {queue} within {step.queue_timeout_ms / 1000:g} s."
            )

    def exceeds_visit_limit(self) -> bool:
        return step_logic.is_exhausted(
            self._trail, self.role_name, self.role, self._lease.claim.ancestor_visit_count
        )

    def validate_input(self, schema: Payload, payload: Payload) -> Payload:
        return validate_payload(payload, schema, "its input", is_passthrough=True)

    def require_approval(self, payload: Payload) -> Payload:
        # `__init__` has already applied the approver's corrections to `payload`.
        values = ConversionGuard(self._lease, self._handler, self._monitor).preview_payload(payload)
        if approvals.require_role_approval(self._lease, self.role, payload, values):
            self._monitor.record_approval(values)
        return payload

    def run_items(self, for_each: ForEachConfig, payload: Payload) -> list[Payload]:
        """Start one step for each item or, when resumed with their results, return their outputs."""
        role, arrivals = self.role, self._lease.claim.arrivals
        series_key = fan_out.get_series_key(self.role_name)
        has_partial_results = series_key in self._trail
        if not arrivals and (
            inputs := fan_out.encode_item_inputs(for_each, payload, has_partial_results=has_partial_results)
        ):
            flow_controls = [
                build_flow_controls(self.workflow, self.role_name, decode_json(text))
                for text in inputs
                if role.limit or role.memory
            ]
            item_trail = self._monitor.check_fan_out(
                for_each, payload, has_partial_results=has_partial_results
            )
            first_step_number = self._trail.get(series_key, self._lease.step.number)
            series = fan_out.build_series(for_each, payload, first_step_number)
            SideEffectGuard(self._lease, self._handler, payload).admit_fan_out()
            raise _StartFanOut(StepFanOut(inputs, series, item_trail, flow_controls))
        try:
            outputs = fan_out.collect_item_outputs(role, arrivals)
        except EndStep:
            self._keep_partial_results()
            raise
        self._monitor.record_item_results(for_each.into)
        self._trail.pop(series_key, None)
        return outputs

    def _keep_partial_results(self) -> None:
        """In a fan-out, put the finished items in the output, and let a later visit reuse them."""
        role, claim = self.role, self._lease.claim
        if not role.for_each or self._is_fan_out_item or claim.format < 3:
            return
        self.partial_results = fan_out.collect_partial_results(role, claim.arrivals)
        self._monitor.record_item_results(step_logic.get_partial_results_field(role.for_each))
        self._trail.setdefault(fan_out.get_series_key(self.role_name), claim.step.number)

    def check_guarantees(self, payload: Payload) -> None:
        self._monitor.check_start(self._monitor.approved_values or payload)

    def lock_state(self, key_expression: str, payload: Payload) -> None:
        state = self._lease.lock_state(step_logic.evaluate_key(key_expression, payload))
        if isinstance(state, WaitRequest):
            raise SuspendStep(state._replace(reason="another step with the same state"))
        self._state = state

    def run_work(self, payload: Payload) -> WorkResult:
        attempt = StepAttempt(self._lease, self._handler, payload, self._state, self._monitor)
        result = self._runner.run_attempt(attempt)
        self._state_to_save = self._state
        return result

    def propagate_taint(self, payload: Payload, result: WorkResult) -> None:
        self._monitor.record_work(payload, result)

    def validate_output(self, output: Payload) -> Payload:
        schema = self._handler.get_output_schema()
        return validate_payload(output, schema, "its output", is_passthrough=True) if schema else output

    def _build_completion(self, result: WorkResult) -> StepResult:
        """Route `result`. If no route takes its outcome, the run fails at this step."""
        workflow, role_name, outcome = self.workflow, self.role_name, result.outcome
        serialized_output = serialize_payload(result.output, None, "its output")
        targets = resolve_targets(workflow, role_name, outcome)
        if not targets and not self._is_fan_out_item:
            cause = result.reason and f" because {result.reason}"
            message = (
                f'Role "{role_name}" ended with the outcome "{outcome}"{cause}, '
                f'and no route takes that. To handle it, add a route "{role_name} -> ... [when={outcome}]".'
            )
            # The state is not saved, because a retry of the run would apply the change a second time.
            return StepFailure(outcome, serialized_output, error=message, is_dead_letter=True)
        state = self._state_to_save
        serialized_state = "" if state is None else serialize_payload(state, None, "its state")
        upstream_roles = find_exclusive_upstream_roles(workflow, role_name) if result.cancels_upstream else ()
        return StepCompletion(
            outcome,
            serialized_output,
            serialized_state,
            None,
            *self._build_next_steps(outcome, result.output, targets),
            is_gathered=not step_logic.ends_fan_out(self.role, outcome),
            roles_to_cancel=frozenset(upstream_roles),
            conversation_update=result.memory_update,
        )

    def _retry_or_fail(self, error: SynapseError) -> StepResult:
        """Schedule another attempt if `error` allows one. Otherwise end with the outcome `failed`."""
        role, failure_count = self.role, self._lease.step.failure_count
        if isinstance(error, StepFailedError) and error.is_retryable and failure_count < role.retries:
            delay_seconds = min(role.backoff * 2 ** min(failure_count, 30), _MAX_BACKOFF_SECONDS)
            self._lease.add_event("attempt_failed", {"error": str(error), "retry_in": delay_seconds})
            return StepSuspension(WaitRequest(delay_seconds, "a retry", cause="failure"))
        message = f'Role "{self.role_name}" failed: {error}'
        if not (targets := resolve_targets(self.workflow, self.role_name, "failed")):
            return StepFailure("failed", error=message, is_dead_letter=True)
        self._monitor.record_failure()
        self._keep_partial_results()
        # This output is exempt from the size limit, so that reporting a failure cannot itself fail.
        output = self.build_failure_output(message)
        return StepFailure(
            "failed", encode_json(output), "", message, *self._build_next_steps("failed", output, targets)
        )

    def _build_next_steps(
        self, outcome: str, output: Payload, targets: list[str]
    ) -> tuple[step_logic.Trail, tuple[Payload, ...], bool, str]:
        """Return the output's trail, the steps to start, whether it reaches `complete`, and its rank there.

        A fan-out item starts no steps: its output goes to its parent step.
        """
        names = [] if self._is_fan_out_item else targets
        trail = self._monitor.check_exit(self._trail, outcome, output, completes_run=COMPLETE in names)
        steps = tuple(build_target(self.workflow, name, output, trail) for name in names if name != COMPLETE)
        if COMPLETE not in names:
            return trail, steps, False, ""
        route_index, visit_rank = rank_output(self.workflow, self.role_name, outcome, trail)
        # The ledger compares ranks as text. The identity depends on the step's path and not on timing.
        return trail, steps, True, f"{route_index:06}{10**9 + visit_rank:010}{self._lease.step.identity}"


def _join_window_payloads(claim: StepClaim, handler: RoleHandler) -> Payload:
    """Return `{source_role: output}` for the sources that reached the window in time, in route order."""
    outputs = {step.role: output for step, output in claim.arrivals}
    source_roles = handler.workflow.source_roles[handler.role_name]
    return {name: outputs[name] for name in source_roles if name in outputs}
