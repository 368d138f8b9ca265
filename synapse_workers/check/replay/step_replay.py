"""Replays one step of a counterexample through the step pipeline that real runs use.

No function, model or person is called. Each effect takes the value that the solver's assignment gives it,
within its declared schema. Conditions, rules and taint propagation are evaluated on concrete values.
"""

from collections.abc import Callable
from contextlib import suppress

from solvers.smt.terms import TRUE, Assignment, Term, UnprovableError
from synapse_workers.check.replay.approvals import replay_approval
from synapse_workers.check.replay.step import ReplayStep
from synapse_workers.payloads import Payload
from synapse_workers.step_control import EndStep, StepFailedError, WorkResult
from synapse_workers.workflow import step_logic
from synapse_workers.workflow.concrete_taint import ConcreteTaintLabels
from synapse_workers.workflow.definition import ForEachConfig
from synapse_workers.workflow.step_pipeline import StepPipeline

_FAILED_BEFORE_APPROVAL_NOTE = (
    "fails before anyone is asked, as when its worker keeps dying or it expires in its queue"
)


class ReplayPipeline(StepPipeline):
    """The stages of a replayed step. They write their notes and guarantee violations to the `ReplayStep`.

    Args:
        step: The step to replay.
        assignment: The solver's values for the variables of the step's symbolic visit.
        trail: The payload's visit counts, including this visit.
        replay_work: Returns the result of the role's own work for a step.
        add_item_step: Adds the step of a fan-out item to the replayed run.
    """

    def __init__(
        self,
        step: ReplayStep,
        assignment: Assignment,
        trail: step_logic.Trail,
        replay_work: Callable[[ReplayStep], WorkResult],
        add_item_step: Callable[[ReplayStep], None],
    ) -> None:
        super().__init__(step.visit.workflow, step.role, step.item)
        self._step, self._assignment, self._trail = step, assignment, trail
        self._replay_work, self._add_item_step = replay_work, add_item_step
        # None until the work or the fan-out has produced an output.
        self._output_taint: ConcreteTaintLabels | None = None
        self._item_taints: list[tuple[ConcreteTaintLabels, Term]] = []
        # True for an item that finishes although its fan-out fails.
        self._must_finish = False

    def replay(self) -> tuple[WorkResult, ConcreteTaintLabels]:
        """Run the stages, and return the result and its taint labels. A failure is the outcome `failed`.

        Raises:
            UnprovableError: If the assignment gives the step no value that a real run could have.
        """
        step = self._step
        if self.role.for_each and (previous := _find_previous_visit(step)):
            step.finished_items = previous.finished_items
            step.has_partial_results = previous.has_partial_results
        try:
            result = self.run_stages()
        except StepFailedError as error:
            self.partial_results = self.partial_results or []
            step.has_partial_results = True
            taint = self._label_partial_results(step.taint.propagate_to_failure(self.role))
            return WorkResult("failed", self.build_failure_output(str(error))), taint
        if result.cancels_upstream:  # A window timed out, and the reason names its missing sources.
            step.notes.append(result.reason)
        return result, self._output_taint or self._label_partial_results(step.taint)

    def raise_if_aborted(self) -> None:
        step = self._step
        if self._assignment[step.visit.fails_early]:
            step.notes += [_FAILED_BEFORE_APPROVAL_NOTE] if self.role.approval else []
            raise StepFailedError("it failed")

    def exceeds_visit_limit(self) -> bool:
        step = self._step
        return step_logic.is_exhausted(self._trail, self.role_name, self.role) or bool(
            self._assignment[step.visit.is_exhausted_by_parents]
        )

    def validate_input(self, schema: Payload, payload: Payload) -> Payload:
        self._step.validate_payload("input", schema, payload)
        return payload

    def require_approval(self, payload: Payload) -> Payload:
        step = self._step
        assert step.visit.approval
        payload, is_granted, is_refusable = replay_approval(step, step.visit.approval, payload)
        self.payload = step.item = payload
        step.taint = step.taint.label_form_fields(self.role, payload)
        if is_refusable and (outcome := step.resolve_refusal()):
            raise EndStep(outcome, "")
        if is_granted:
            step.notes.append("a person approves")
            step.taint = step.taint.label_approval(self.role_name, payload)
        return payload

    def run_items(self, for_each: ForEachConfig, payload: Payload) -> list[Payload]:
        step, visit = self._step, self._step.visit
        item_taint = step.taint.propagate_to_item(for_each)
        with step.evaluating_at(("for_each", "list")):
            shared_fields, items = step_logic.split_fan_out(
                for_each, payload, has_partial_results=step.has_partial_results
            )
        inputs = [{**shared_fields, for_each.item: item} for item in items]
        keys, reused = step_logic.build_item_keys(items), step.finished_items
        finished: dict[str, tuple[Payload, ConcreteTaintLabels]] = {}
        has_failed, outcomes = step.has_exceptional_outcome("failed"), list[str]()
        is_external = False
        # In a failed fan-out the solver chooses the items that finish.
        partial_results = self._assume_partial_results() if has_failed else []
        for index, (key, item_input) in enumerate(zip(keys, inputs, strict=True)):
            if key in reused:
                # The guarantees at the role cover every item of the list, as in a real run.
                step.record_start(
                    self.role_name, item_taint.add_labels(step.taint.labels.items()), payload | item_input
                )
                finished[key] = reused[key]
                continue
            is_assumed = index < len(partial_results) and partial_results[index] is not None
            try:
                result, taint = self._replay_item(item_input, item_taint, must_finish=is_assumed)
            except StepFailedError:
                has_failed = True
            except EndStep as end:
                outcomes.append(end.outcome)
            else:
                if step_logic.ends_fan_out(self.role, result.outcome):
                    outcomes.append(result.outcome)
                else:
                    finished[key] = result.output, taint
                    is_external |= result.written_fields is None and not (
                        self.role.workflow or self.role.rulebook
                    )
        # The encoding has one variable for the whole list of results, which later conditions read.
        if is_external and visit.fan_out_results:
            assumed_outputs = (
                partial_results
                if has_failed or outcomes
                else step.assume_value(
                    visit.fan_out_results, visit.fan_out_results.schema_view.definite, "its items return"
                )
            )
            for key, item_input, output in zip(keys, inputs, assumed_outputs, strict=False):
                if key in finished and key not in reused and output is not None:
                    finished[key] = (
                        step_logic.merge_carried_fields(self.role, item_input, output),
                        finished[key][1],
                    )
        self._item_taints = [(taint, TRUE) for _, taint in finished.values()]
        step.has_partial_results = has_failed or bool(outcomes)
        if step.has_partial_results:
            step.finished_items = reused | finished
            self.partial_results = [finished[key][0] if key in finished else None for key in keys]
            raise StepFailedError("an item failed") if has_failed else EndStep(outcomes[0], "")
        step.finished_items = {}
        self._output_taint = step.taint.merge_item_labels(for_each.into, self._item_taints)
        return [finished[key][0] for key in keys]

    def _assume_partial_results(self) -> list[Payload | None]:
        """Return the solver's outputs for a failed fan-out's items, or [] if they do not match the schema."""
        if variable := self._step.visit.partial_results:
            with suppress(UnprovableError):
                return list(
                    self._step.assume_value(variable, variable.schema_view.definite, "its items return")
                )
        return []

    def _label_partial_results(self, taint: ConcreteTaintLabels) -> ConcreteTaintLabels:
        if self.partial_results is None or not self.role.for_each:
            return taint
        results_field = step_logic.get_partial_results_field(self.role.for_each)
        return taint.merge_item_labels(results_field, self._item_taints)

    def check_guarantees(self, payload: Payload) -> None:
        self._record_start(self._step.taint, payload)

    def lock_state(self, key_expression: str, payload: Payload) -> None:
        # A run uses the default key if the expression fails, so the error is recorded but the step continues.
        with suppress(StepFailedError):
            self._step.evaluate_expression(("state",), key_expression)

    def run_work(self, payload: Payload) -> WorkResult:
        result = self._replay_work(self._step)
        if self._step.has_exceptional_outcome("failed") and not self._must_finish:
            raise StepFailedError("it failed")
        return result

    def propagate_taint(self, payload: Payload, result: WorkResult) -> None:
        step = self._step
        self._output_taint = step.taint.propagate_to_result(self.role, payload, result, step.child_taint)

    def validate_output(self, output: Payload) -> Payload:
        if not self.role.spec.validates_output:
            self._step.validate_payload("output", self.role.output, output)
        return output

    def _replay_item(
        self, item_input: Payload, item_taint: ConcreteTaintLabels, *, must_finish: bool
    ) -> tuple[WorkResult, ConcreteTaintLabels]:
        """Replay one fan-out item as a step of its own, and return its result and taint labels."""
        step = self._step
        item_step = ReplayStep(
            step.visit,
            self._assignment,
            item_input,
            item_taint,
            step.is_input_determined,
            step.predecessors,
            step.start_counts,
        )
        self._add_item_step(item_step)
        pipeline = ReplayPipeline(
            item_step, self._assignment, self._trail, self._replay_work, self._add_item_step
        )
        pipeline._must_finish = must_finish
        # A guarantee at the role can read both the whole payload and the item.
        pipeline._record_start(item_taint.add_labels(step.taint.labels.items()), self.payload | item_input)
        result = pipeline.run_work_stages(item_input)
        item_step.outcome = result.outcome
        assert pipeline._output_taint
        return result, pipeline._output_taint

    def _record_start(self, taint: ConcreteTaintLabels, scope: Payload) -> None:
        """Record the violations of the role's guarantees on `scope`, and any leak to the role's model."""
        step = self._step
        step.record_start(self.role_name, taint, scope)
        step.record_violations(step.taint.find_leaks(self.role, step.item))


def _find_previous_visit(step: ReplayStep) -> ReplayStep | None:
    """Return the nearest predecessor of `step` that has the same role."""
    predecessors = list(step.predecessors)
    while predecessors:
        if nearest := next((other for other in predecessors if other.role == step.role), None):
            return nearest
        predecessors = list(
            dict.fromkeys(earlier for other in predecessors for earlier in other.predecessors)
        )
    return None
