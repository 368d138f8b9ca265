"""Counterexample replay of each kind of role's work: the concrete counterpart of `encoding/roles/`.

Expressions and schemas are evaluated by the code that a real run uses. No function, model or solver is
called: its result is read from the solver's assignment.
"""

from neuron_core.conditions import EvaluationError, parse_expression
from neuron_core.errors import SynapseError
from neuron_core.planners.conversation import to_message_text
from neuron_core.schema.pydantic_models import BoundSchema, SchemaMismatchError, validate_and_normalize
from synapse_workers.check.encoding.roles.base import RoleEncoder
from synapse_workers.check.encoding.roles.child import ChildEncoder
from synapse_workers.check.encoding.roles.llm import LlmEncoder
from synapse_workers.check.encoding.roles.rulebook import RulebookEncoder
from synapse_workers.check.encoding.roles.solve import HAS_PROBLEM_OR_SOURCE, SolveEncoder
from synapse_workers.check.encoding.roles.symbolic import ROLE_FUNCTION_INDEX, SymbolicRoleEncoder
from synapse_workers.check.encoding.roles.wait import WaitEncoder
from synapse_workers.check.encoding.roles.window import WindowEncoder
from synapse_workers.check.replay.child_runs import ReplayWorkflow, replay_child_run
from synapse_workers.check.replay.step import ReplayStep, concretize_valid_value
from synapse_workers.check.replay.tool_calls import ToolCallReplay
from synapse_workers.payloads import Payload, encode_json
from synapse_workers.roles.wait import build_wait_result, evaluate_deadline, normalize_signal_key
from synapse_workers.step_control import WorkResult
from synapse_workers.workflow.definition import RuleConfig
lazy from synapse_workers.check.replay.rulebook import replay_rulebook


def replay_work(step: ReplayStep, replay_workflow: ReplayWorkflow) -> WorkResult:
    """Replay the work of `step`. A kind of role without a case here gets its result from the assignment.

    Args:
        step: The step, after its input validation and approval.
        replay_workflow: Replays a child run that the work starts.

    Returns:
        The outcome and the output, before `carry` is applied.

    Raises:
        StepFailedError: The work fails on this payload.
        EndStep: An approver refuses a tool call.
        UnprovableError: A real run could not behave as the solver's assignment says.
    """
    encoder = step.visit.role_encoder
    assert isinstance(encoder, RoleEncoder)
    match encoder:
        case SymbolicRoleEncoder():
            return _replay_rules(step, encoder, ToolCallReplay(step, encoder.tool_calls, replay_workflow))
        case LlmEncoder():
            return _replay_llm(step, encoder, ToolCallReplay(step, encoder.tool_calls, replay_workflow))
        case ChildEncoder():
            return _replay_child(step, encoder, replay_workflow)
        case RulebookEncoder():
            return replay_rulebook(step, encoder)
        case SolveEncoder():
            return _replay_solve(step, encoder)
        case WaitEncoder():
            return _replay_wait(step, encoder)
        case WindowEncoder():
            return WorkResult("done", step.payload, written_fields=())
        case _:
            return _replay_external_result(step, encoder)


def _replay_external_result(step: ReplayStep, encoder: RoleEncoder) -> WorkResult:
    assert encoder.result
    output = step.assume_value(encoder.result, encoder.get_result_schema(), "it returns")
    outcomes = (name for name, condition in encoder.outcome_conditions.items() if step.assignment[condition])
    return WorkResult(next(outcomes, ""), output)


def _replay_rules(step: ReplayStep, encoder: SymbolicRoleEncoder, tool_calls: ToolCallReplay) -> WorkResult:
    role = encoder.role
    if role.call and encoder.function_result:
        tool_calls.replay_rule_call(ROLE_FUNCTION_INDEX, role.call, step.payload)
        step.payload = step.assume_value(
            encoder.function_result, encoder.get_function_schema(), "its function returns"
        )
    for index, rule in enumerate(role.rules):
        if rule.when is None or step.evaluate_expression(("rules", index, "when"), rule.when, "boolean"):
            step.rule_index = index
            if not (rule.tool and encoder.result):
                return WorkResult(rule.outcome, step.payload, written_fields=None if role.call else ())
            arguments = _evaluate_arguments(step, encoder, index, rule)
            if (output := tool_calls.replay_rule_call(index, rule.tool, arguments)) is None:
                schema = encoder.get_schema_before_carry()
                output = step.assume_value(encoder.result, schema, "its tool returns")
            return WorkResult(rule.outcome, output)
    if role.rules:
        step.has_rule_gap = True
        raise step.record_failure(None, "no rule applies")
    return WorkResult("done", step.payload)


def _evaluate_arguments(
    step: ReplayStep, encoder: SymbolicRoleEncoder, rule_index: int, rule: RuleConfig
) -> Payload:
    if rule.arguments is None:
        names = encoder.get_child_parameters(rule)
        return {name: value for name, value in step.payload.items() if names is None or name in names}
    return {
        name: step.evaluate_expression(("rules", rule_index, "arguments", name), argument)
        if isinstance(argument, str)
        else argument
        for name, argument in rule.arguments.items()
    }


def _replay_llm(step: ReplayStep, encoder: LlmEncoder, tool_calls: ToolCallReplay) -> WorkResult:
    assert encoder.result
    role = encoder.role
    if role.memory:
        with step.evaluating_at(("memory",)):
            key = parse_expression(role.memory).evaluate(step.item)
            if key is None or not str(key).strip():
                raise EvaluationError(f"{role.memory} is {encode_json(key)}, and a conversation needs a key")
    tool_calls.replay_model_calls()
    output = step.assume_value(encoder.result, encoder.get_result_schema(), "the model replies")
    tool_calls.confirm_finish(output)
    outcome = to_message_text(output.get(role.outcome_field)) if role.outcome_field else "done"
    return WorkResult(outcome, output)


def _replay_child(step: ReplayStep, encoder: ChildEncoder, replay_workflow: ReplayWorkflow) -> WorkResult:
    child_run = encoder.child_run
    schema, child_input = child_run.workflow.input, step.payload
    if isinstance(schema, BoundSchema):
        try:
            child_input = validate_and_normalize(schema, child_input, may_be_validated=True)
        except SchemaMismatchError as error:
            raise step.record_failure(
                ("workflow",), f"the payload does not fit its workflow: {error}"
            ) from None
    else:
        step.validate_payload("workflow", schema, child_input)
    output, step.child_taint = replay_child_run(step, child_run, child_input, step.taint, replay_workflow)
    return WorkResult("done", output)


def _replay_solve(step: ReplayStep, encoder: SolveEncoder) -> WorkResult:
    if not HAS_PROBLEM_OR_SOURCE.is_satisfied(step.payload):
        raise step.record_failure(
            ("solve",), 'a solve role needs "problem" or "source", and the payload has neither'
        )
    return _replay_external_result(step, encoder)


def _replay_wait(step: ReplayStep, encoder: WaitEncoder) -> WorkResult:
    wait = encoder.role.wait
    assert wait
    location = ("wait", "until" if wait.until else "key")
    if wait.starts and step.visit.workflow.input is None:
        # The signal that starts the run supplies its key.
        step.payload.setdefault("key", "k")
    if expression := wait.until or wait.key:
        value = step.evaluate_expression(location, expression)
        try:
            if wait.until:
                evaluate_deadline(wait, step.payload)
            else:
                normalize_signal_key(value)
        except SynapseError as error:
            raise step.record_failure(location, str(error).rstrip(".")) from None
    if not encoder.result:
        return WorkResult("done", step.payload, written_fields=())
    signal_data = concretize_valid_value(encoder.result, encoder.get_signals_schema(), step.assignment)
    step.is_input_determined = False
    received = {
        name: signal_data[name]
        for name, is_received in encoder.signal_received.items()
        if step.assignment[is_received]
    }
    result = build_wait_result(wait, step.payload, received)
    if received:
        step.notes.append(f"it gets the signals {encode_json(received)}")
    if result.reason:
        step.notes.append(result.reason)
    return result
