"""Counterexample replay of a role's tool calls.

No tool is run. Policies, approvals and `finish` are evaluated on the concrete arguments, to confirm that the
engine would allow the calls in the solver's assignment.
"""

from contextlib import suppress

from neuron_core.conditions import EvaluationError, parse_expression
from neuron_core.tools.naming import get_short_name
from solvers.smt.concretization import concretize
from solvers.smt.terms import FALSE, TRUE, UnprovableError
from solvers.smt.variables import SymbolicVariable
from synapse_workers.check.encoding.policies import PolicyRules, get_subject_name
from synapse_workers.check.encoding.tool_calls import MAX_REPLAYED_CALLS, ToolCallEncoder
from synapse_workers.check.replay.approvals import replay_approval, replay_request
from synapse_workers.check.replay.child_runs import ReplayWorkflow, replay_child_run
from synapse_workers.check.replay.step import ReplayStep
from synapse_workers.payloads import Payload, encode_json
from synapse_workers.step_control import EndStep
from synapse_workers.workflow.concrete_taint import ConcreteTaintLabels
from synapse_workers.workflow.guarantees import build_call_scope

_APPROVAL_NOTE = "a person approves"


class ToolCallReplay:
    """Replays the tool calls of one step.

    Its methods raise `UnprovableError` if the engine would reject a call or the output, `EndStep` if an
    approver refuses a call, and `StepFailedError` if an expression, a schema or a child run fails.

    Args:
        step: The step that makes the calls.
        encoder: The encoding of those calls.
        replay_workflow: Replays a tool that is a child workflow.
    """

    def __init__(self, step: ReplayStep, encoder: ToolCallEncoder, replay_workflow: ReplayWorkflow) -> None:
        self._step, self._encoder, self._replay_workflow = step, encoder, replay_workflow

    def replay_rule_call(self, rule_index: int, tool_reference: str, arguments: Payload) -> Payload | None:
        """Replay the call of `tool_reference` with `arguments` that the rule at `rule_index` makes.

        Returns:
            The output if the tool is a child workflow, or else None.
        """
        step, encoder, tool = self._step, self._encoder, get_short_name(tool_reference)
        is_granted = is_refusable = False
        if approval := encoder.approvals.get(rule_index):
            arguments, is_granted, is_refusable = replay_approval(step, approval, arguments)
        if tool in encoder.modeled_tools:
            call_counts = encoder.count_calls_before_rule(tool)
            self._confirm_policies(encoder.get_policies(tool), arguments, encoder.tool_results, call_counts)
            self._start_call(tool, arguments, call_counts, is_granted, is_refusable)
        if rule_index not in encoder.child_runs:
            return None
        step.validate_payload("workflow", encoder.child_runs[rule_index].workflow.input, arguments)
        output, step.child_taint = self._replay_child(rule_index, tool, arguments)
        return output

    def replay_model_calls(self) -> None:
        """Replay every call that the model makes in the solver's assignment."""
        step, encoder, assignment = self._step, self._encoder, self._step.assignment
        # A refused call ends the step, so it is replayed last.
        for tool in sorted(
            encoder.model_calls, key=lambda tool: assignment[encoder.refusal_conditions.get(tool, FALSE)]
        ):
            call = encoder.model_calls[tool]
            if not assignment[call.is_made]:
                continue
            arguments = concretize(call.arguments, assignment)
            call_counts = {name: assignment[term] for name, term in call.previous_counts.items()}
            if (call_count := call_counts[tool] + 1) > MAX_REPLAYED_CALLS:
                raise UnprovableError(
                    f"the counterexample calls {tool} {call_count} times, more than {MAX_REPLAYED_CALLS}"
                )
            step.is_input_determined = False
            repetition = f" {call_count} times" if call_count > 1 else ""
            step.notes.append(f"the model calls {tool} with {encode_json(arguments)}{repetition}")
            for index in range(call_count):
                call_counts[tool] = index
                self._confirm_policies(
                    encoder.get_policies(tool), arguments, encoder.tool_results, call_counts
                )
                is_requested = self._needs_approval(tool, arguments)
                self._start_call(
                    tool, arguments, call_counts, is_requested, is_requested and index == call_count - 1
                )
            if tool in encoder.child_runs:
                output, taint = self._replay_child(tool, tool, arguments)
                output_taint = taint.keep_field_labels(step.taint.guarantee_index)
                step.record_violations(output_taint.find_exposed_fields([()], output))

    def confirm_finish(self, output: Payload) -> None:
        """Confirm that the model's `output` satisfies the role's `finish`, if it has one."""
        if finish := self._step.visit.role.finish:
            results, count_terms = self._encoder.final_state
            call_counts = {name: self._step.assignment[term] for name, term in count_terms.items()}
            self._confirm_policies([finish], output, results, call_counts)

    def _confirm_policies(
        self, rules: PolicyRules, subject: Payload, results: SymbolicVariable, call_counts: dict[str, int]
    ) -> None:
        """Raise `UnprovableError` unless `subject`, a call's arguments or the output, satisfies `rules`."""
        step = self._step
        scope = {
            **subject,
            "input": step.item,
            "results": concretize(results, step.assignment),
            "calls": call_counts,
        }
        with suppress(EvaluationError):
            if all(
                parse_expression(rule.require or "true").is_satisfied(
                    {**scope, get_subject_name(rule): subject}
                )
                for rule in rules
            ):
                return
        raise UnprovableError("the engine would reject a step of the counterexample")

    def _needs_approval(self, tool: str, arguments: Payload) -> bool:
        config = self._step.visit.role.approval
        if not (config and tool in config.tools):
            return False
        is_requested, _ = replay_request(self._step, config, arguments)
        return is_requested

    def _start_call(
        self, tool: str, arguments: Payload, call_counts: dict[str, int], is_granted: bool, is_refusable: bool
    ) -> None:
        """Check the guarantees at `tool` for one call, or end the step if an approver refuses the call."""
        step = self._step
        if is_refusable and step.assignment[self._encoder.refusal_conditions[tool]]:
            raise EndStep(step.resolve_refusal() or "denied", "")
        if is_granted and step.notes[-1:] != [_APPROVAL_NOTE]:
            step.notes.append(_APPROVAL_NOTE)
        taint = step.taint.propagate_to_call(step.role, tool, arguments, TRUE if is_granted else FALSE)
        results = concretize(self._encoder.tool_results, step.assignment)
        scope = {**arguments, **build_call_scope(arguments, step.item, results, call_counts)}
        step.record_start(f"{step.role}.{tool}", taint, scope)

    def _replay_child(
        self, key: int | str, tool: str, arguments: Payload
    ) -> tuple[Payload, ConcreteTaintLabels]:
        step = self._step
        taint = step.taint.propagate_to_call(step.role, tool, arguments, FALSE)
        return replay_child_run(step, self._encoder.child_runs[key], arguments, taint, self._replay_workflow)
