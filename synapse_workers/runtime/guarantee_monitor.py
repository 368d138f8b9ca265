"""Enforces a workflow's guarantees while a step runs (runtime verification).

The checker proves guarantees from declared schemas, which a function can still violate. This monitor tracks
the step's concrete taint labels, and raises `GuaranteeViolationError` before violating work starts.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from neuron_core.planners.symbolic import to_payload
from neuron_core.tools.naming import get_short_name
from solvers.smt.terms import FALSE, TRUE
from synapse_workers.ledger.lease import Lease
from synapse_workers.payloads import Payload, encode_json
from synapse_workers.roles import RoleHandler
from synapse_workers.runtime.fan_out import is_item_finished
from synapse_workers.runtime.function_taint import get_copied_fields, label_copied_values
from synapse_workers.step_control import GuaranteeViolationError, WorkResult
from synapse_workers.workflow.bypassed_guards import ChangedPayload
from synapse_workers.workflow.concrete_taint import ConcreteTaintLabels
from synapse_workers.workflow.conversions import ValueChange
from synapse_workers.workflow.definition import COMPLETE, ForEachConfig
from synapse_workers.workflow.guarantees import build_call_scope, format_violation, parse_field_keys
from synapse_workers.workflow.step_logic import Trail, split_fan_out
from synapse_workers.workflow.taint import GuaranteeViolation


class GuaranteeMonitor:
    """The monitor of one step. Each `check_*` method raises `GuaranteeViolationError` on a violation.

    Attributes:
        taint_labels: The labels of the step's payload at first, and of its output after the work.
        stored_labels: The labels with which the step was queued.
        approved_values: The payload as the role's approver saw it, or None if nobody has approved it.
    """

    approved_values: Payload | None = None

    def __init__(self, lease: Lease, handler: RoleHandler, payload: Payload) -> None:
        self._lease, self._role_name, self._role = lease, handler.role_name, handler.role
        claim, parent, guarantee_index = lease.claim, lease.claim.parent, handler.workflow.guarantee_index
        self._guarantee_index = guarantee_index = (
            guarantee_index.with_inherited_policy(parent.inherited_guarantees)
            if parent and parent.inherited_guarantees
            else guarantee_index
        )

        def label_run_input(run_input: Payload) -> ConcreteTaintLabels:
            return ConcreteTaintLabels.from_trail(
                guarantee_index, parent.input_taint_labels if parent else None
            ).label_run_input(run_input)

        self.taint_labels = self.stored_labels = ConcreteTaintLabels.from_trail(
            guarantee_index, claim.step.route_state
        )
        if handler.role.aggregate:
            self.taint_labels = self.taint_labels.merge_window_labels(
                {
                    source.role: ConcreteTaintLabels.from_trail(guarantee_index, source.route_state)
                    if source.number
                    else label_run_input(output)
                    for source, output in claim.arrivals
                }
            )
        elif claim.step.source_step_number == 0:
            self.taint_labels = label_run_input(claim.input)
        if claim.step.parent_step_number is None:
            self.taint_labels = self.taint_labels.label_form_fields(handler.role, payload)
        self._labels_before_work = self.taint_labels

    @property
    def tracks_copied_values(self) -> bool:
        """Whether a model's value can pass through the role's functions. In formats 1 and 2 it cannot."""
        return (
            bool(self._guarantee_index.authorship_fields)
            and self._role.kind == "symbolic"
            and self._lease.claim.format >= 3
        )

    def record_approval(self, payload: Payload) -> None:
        """Record that a person approved `payload`."""
        self.approved_values = payload
        self.taint_labels = self._labels_before_work = self.taint_labels.label_approval(
            self._role_name, payload
        )

    def check_start(self, payload: Payload) -> None:
        """Check the guarantees at the role on `payload`, and count one start against `at_most`."""
        self._raise_if_violated(
            self._role_name,
            [
                *self.taint_labels.find_violations(self._role_name, payload),
                *self.taint_labels.find_leaks(self._role, payload),
            ],
        )
        self._count_starts(self._role_name)

    def check_converted_payload(self, changed: ChangedPayload) -> None:
        """Check the guarantees at the role again, on the values that its function or child gets."""
        target, labels = self._role_name, self.taint_labels
        # The payload of a fan-out's item lacks the list, so a guarantee about that fails without a change.
        undecidable = [
            violation.guarantee
            for violation in labels.find_violations(target, changed.payload)
            if violation.condition == TRUE
            and (condition := violation.guarantee.condition)
            and self._lease.step.parent_step_number is not None
            and not any(change.is_read_by(condition.field_and_item_paths) for change in changed.changes)
        ]
        violations = labels.find_violations(target, changed.converted)
        self._raise_if_violated(
            target, (item for item in violations if item.guarantee not in undecidable), changed.changes
        )

    def check_fan_out(self, for_each: ForEachConfig, payload: Payload, *, has_partial_results: bool) -> Trail:
        """Check all items of `for_each` in `payload` before any starts, and return the items' trail."""
        if not (self._guarantee_index.by_target or self._guarantee_index.tracks_fields):
            return {}
        item_taint, (shared_fields, items) = (
            self.taint_labels.propagate_to_item(for_each),
            split_fan_out(for_each, payload, has_partial_results=has_partial_results),
        )
        combined_taint = item_taint.add_labels(self.taint_labels.labels.items())
        for item in items:
            self._raise_if_violated(
                self._role_name,
                combined_taint.find_violations(self._role_name, {**payload, for_each.item: item}),
            )
            self._raise_if_violated(
                self._role_name, item_taint.find_leaks(self._role, {**shared_fields, for_each.item: item})
            )
        self._count_starts(self._role_name, start_count=len(items))
        return item_taint.write_to_trail({})

    def is_tool_monitored(self, tool_name: str) -> bool:
        """Return whether a guarantee applies to the role's calls of `tool_name`."""
        return f"{self._role_name}.{tool_name}" in self._guarantee_index.by_target

    def check_tool_call(
        self,
        tool_name: str,
        arguments: Payload,
        payload: Payload,
        is_approved: bool,
        changes: Sequence[ValueChange],
    ) -> None:
        """Check the guarantees on one call of `tool_name`, and count the call against `at_most`.

        Args:
            tool_name: The tool's name.
            arguments: The call's arguments, with the tool's defaults.
            payload: The step's input.
            is_approved: Whether a person approved this call.
            changes: What validation has changed in the arguments of a rule's call.
        """
        target, tool_results = f"{self._role_name}.{tool_name}", self._get_tool_results()
        results = {
            tool_result["tool"]: tool_result["output"]
            for tool_result in tool_results
            if tool_result["error"] is None
        }
        taint = self.taint_labels.propagate_to_call(
            self._role_name,
            tool_name,
            arguments,
            TRUE if is_approved else FALSE,
            self._label_function_result(payload),
        )
        # Calls are numbered as a policy's `calls` counts them. A rule makes only one call, so a repetition is
        # another attempt at call 0.
        call_counts = Counter(
            tool_result["tool"]
            for tool_result in tool_results
            if tool_result["error"] is None or tool_result["metadata"].get("interrupted")
        )
        if not self._role.spec.get_model_condition(self._role):
            call_counts = Counter(call_counts.keys() - {tool_name})
        counted_tools = [tool_name, *self._guarantee_index.list_counted_tools(self._role_name)]
        scope = build_call_scope(
            arguments, payload, results, {name: call_counts[name] for name in counted_tools}
        )
        self._raise_if_violated(
            target,
            taint.find_violations(target, {**arguments, **scope}),
            changes,
        )
        self._count_starts(target, call_index=call_counts[tool_name])

    def build_child_context(self, child_input: Payload, tool_name: str | None, payload: Payload) -> Payload:
        """Return the stored fields with which a child run continues this run's taint tracking.

        Args:
            child_input: The child's input.
            tool_name: The child's tool name, or None if the child is the role's own work.
            payload: The step's input.
        """
        if not self._guarantee_index.tracks_fields:
            return {}
        taint = (
            self.taint_labels.propagate_to_call(
                self._role_name, tool_name, child_input, FALSE, self._label_function_result(payload)
            )
            if tool_name
            else self.taint_labels
        )
        labels = taint.keep_field_labels(self._guarantee_index).write_to_trail({})
        return {"bequest": self._guarantee_index.child_policy.model_dump_json(), "marks": encode_json(labels)}

    def check_tool_results(self) -> None:
        """Check that no tool result of this step holds a hidden field, before a model reads them."""
        for tool_result in self._get_tool_results() if self._guarantee_index.hidden_fields else ():
            result, empty_taint = tool_result["output"], ConcreteTaintLabels(self._guarantee_index)
            taint = self._get_child_labels().get(tool_result["metadata"].get("child", ""))
            taint = taint or empty_taint.label_hidden_fields(result)
            self._raise_if_violated(
                f"{self._role_name}.{tool_result['tool']}", taint.find_exposed_fields([()], result)
            )

    def record_work(self, payload: Payload, result: WorkResult) -> None:
        """Propagate the labels of `payload` to the work's `result`."""
        child_taint = self._get_child_output_labels()
        if self.tracks_copied_values and not child_taint and result.written_fields is None:
            # A function's result brings its own labels, as a child's output does.
            child_taint = self._label_copied_values(payload, result.output)
        self.taint_labels = self.taint_labels.propagate_to_result(self._role, payload, result, child_taint)

    def record_item_results(self, results_field: str) -> None:
        """Merge the labels of the finished items, as `results_field`, into those of the fan-out's output."""
        items = (
            ConcreteTaintLabels.from_trail(self._guarantee_index, step.route_state)
            for step, _ in self._lease.claim.arrivals
            if is_item_finished(self._role, step)
        )
        self.taint_labels = self.taint_labels.merge_item_labels(
            results_field, ((taint, TRUE) for taint in items)
        )

    def record_failure(self) -> None:
        """Switch to the labels of the `failed` output, which is the payload plus an error message."""
        self.taint_labels = self._labels_before_work.propagate_to_failure(self._role)

    def check_exit(self, trail: Trail, outcome: str, output: Payload, *, completes_run: bool) -> Trail:
        """Return `trail` with the labels of `output`. If `completes_run`, check `complete` first.

        `outcome` decides whether the role counts as passed for an `after` guarantee.
        """
        taint = (
            self.taint_labels
            if self._lease.step.parent_step_number
            else self.taint_labels.label_outcome(self._role_name, outcome)
        )
        if completes_run:
            self._raise_if_violated(COMPLETE, taint.find_violations(COMPLETE, output))
            self._count_starts(COMPLETE)
        return taint.write_to_trail(trail)

    def _label_copied_values(self, payload: Payload, output: Payload) -> ConcreteTaintLabels:
        """Return the labels of the model's values in `output`, the result of the step's last call."""
        source, taint = payload, self.taint_labels
        last_results = [result for result in self._get_tool_results() if result["error"] is None][-1:]
        function_result = self._get_function_result()
        if function_result and function_result is not last_results[0]:
            source, taint = (
                to_payload(function_result["output"]),
                self._label_function_result(payload) or taint,
            )
        return label_copied_values(self._role, taint, source, output, get_copied_fields(last_results))

    def _label_function_result(self, payload: Payload) -> ConcreteTaintLabels | None:
        """Return the field labels of what the role's function has returned for `payload`, or None."""
        if not (self._guarantee_index.tracks_fields and (function_result := self._get_function_result())):
            return None
        output = to_payload(function_result["output"])
        taint = self.taint_labels if self.tracks_copied_values else self.taint_labels.clear_labels()
        copied_taint = label_copied_values(
            self._role, taint, payload, output, get_copied_fields([function_result])
        )
        return copied_taint.label_hidden_fields(output)

    def _get_function_result(self) -> Payload | None:
        """Return the data of the last successful `tool_result` event of the role's own function, if any."""
        rule_tools = set(map(get_short_name, self._role.all_tools))
        results = (
            result
            for result in reversed(self._get_tool_results() if self._role.call else [])
            if result["error"] is None and result["tool"] not in rule_tools
        )
        return next(results, None)

    def _get_child_labels(self) -> dict[str, ConcreteTaintLabels]:
        """Return the labels of each child run's output, by run id."""
        child_results = (event.data for event in self._lease.history if event.type == "child_ended")
        return {
            child_result["run_id"]: ConcreteTaintLabels.from_trail(
                self._guarantee_index, child_result.get("marks")
            )
            for child_result in child_results
        }

    def _get_child_output_labels(self) -> ConcreteTaintLabels | None:
        """Return the labels of the work's result if that is a child run's output, and otherwise None."""
        if not self._role.child_files or self._role.spec.get_model_condition(self._role):
            return None
        return next(reversed(self._get_child_labels().values()), None)

    def _get_tool_results(self) -> list[Payload]:
        return [event.data for event in self._lease.history if event.type == "tool_result"]

    def _count_starts(self, target: str, *, start_count: int = 1, call_index: int = 0) -> None:
        """Add `start_count` starts at `target` to the run's counter in the ledger, and enforce `at_most`."""
        if limiting_guarantees := [
            guarantee
            for guarantee in self._guarantee_index.by_target.get(target, ())
            if guarantee.at_most is not None
        ]:
            strictest = min(limiting_guarantees, key=lambda guarantee: guarantee.at_most or 0)
            limit = strictest.at_most or 0
            if (total := self._lease.count_starts(target, call_index, start_count, limit)) > limit:
                self._raise_if_violated(
                    target, [GuaranteeViolation(strictest, TRUE, strictest.describe_excess(total))]
                )

    def _raise_if_violated(
        self, target: str, violations: Iterable[GuaranteeViolation], changes: Sequence[ValueChange] = ()
    ) -> None:
        # A field's taint label says nothing about a value that arrives under another of its names.
        alias_violations = (
            GuaranteeViolation(guarantee, TRUE, f'an alias may supply "{name}".')
            for change in changes
            if change.is_from_alias
            for guarantee in self._guarantee_index.by_target.get(target, ())
            for name in guarantee.not_from_model
            if change.is_read_by([parse_field_keys(name)])
        )
        for guarantee, condition, reason, _ in itertools.chain(violations, alias_violations):
            if condition == TRUE:
                raise GuaranteeViolationError(
                    f'The guarantee "{guarantee.title}" would be broken: {format_violation(target, reason)}'
                    + "".join(f" Before the call, {change}." for change in changes[:3])
                )
