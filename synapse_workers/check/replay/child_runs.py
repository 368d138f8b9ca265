"""Counterexample replay of a child run, whose steps are summarized in a note on the parent's step."""

from collections.abc import Callable, Sequence
from typing import Protocol

from solvers.smt.terms import Assignment, UnprovableError
from synapse_workers.check.encoding.child_runs import ChildRunEncoder
from synapse_workers.check.encoding.workflow_encoder import WorkflowEncoder
from synapse_workers.check.replay.step import ReplayStep
from synapse_workers.payloads import Payload
from synapse_workers.step_control import StepFailedError
from synapse_workers.workflow.concrete_taint import ConcreteTaintLabels


class ReplayedRun(Protocol):
    """The part of a finished `RunReplay`, which imports this module, that its parent's step reads."""

    steps: list[ReplayStep]
    is_partial: bool
    completion: tuple[Payload, ConcreteTaintLabels] | None

    def get_causal_path(self, *last_steps: ReplayStep) -> list[ReplayStep]:
        """Return `last_steps` and all of their transitive predecessors, in execution order."""


# Replays a whole child run, given its encoding, the solver's assignment, its input and the input's labels.
type ReplayWorkflow = Callable[[WorkflowEncoder, Assignment, Payload, ConcreteTaintLabels], ReplayedRun]


def replay_child_run(
    step: ReplayStep,
    child_run: ChildRunEncoder,
    child_input: Payload,
    taint: ConcreteTaintLabels,
    replay_workflow: ReplayWorkflow,
) -> tuple[Payload, ConcreteTaintLabels]:
    """Replay a child run, and copy its guarantee violations to the parent's step.

    Args:
        step: The parent's step.
        child_run: The child's encoding.
        child_input: The child's input.
        taint: The taint labels of `child_input`.
        replay_workflow: Replays the child's steps, if it was inlined.

    Returns:
        The child's output and its taint labels.

    Raises:
        StepFailedError: The child run fails.
        UnprovableError: The solver's assignment does not lead to the end of the child run.
    """
    if not (encoder := child_run.inlined_run):
        output = step.assume_value(child_run.external_output, child_run.external_schema, "its child returns")
        return output, ConcreteTaintLabels(taint.guarantee_index)
    assert isinstance(encoder, WorkflowEncoder)

    def format_note(step_descriptions: Sequence[str]) -> str:
        return f"its child {child_run.workflow.name} runs {', '.join(step_descriptions)}"

    input_taint = taint.keep_field_labels(encoder.guarantee_index)
    replay = replay_workflow(encoder, step.assignment, child_input, input_taint)
    for child_step in replay.steps:
        for guarantee, (reason, notes) in child_step.violations.items():
            earlier_steps = replay.get_causal_path(child_step)[:-1]
            note = format_note([*map(_describe_step, earlier_steps), _describe_step(child_step, notes)])
            step.violations.setdefault(guarantee, (reason, [*step.notes, note]))
    step.notes.append(format_note([*map(_describe_step, replay.steps)]))
    step.is_input_determined &= all(child_step.is_input_determined for child_step in replay.steps)
    if replay.is_partial:
        raise UnprovableError("the counterexample does not reach the end of the child run")
    if replay.completion is None:
        raise StepFailedError("its child failed")
    return replay.completion


def _describe_step(step: ReplayStep, notes_so_far: list[str] | None = None) -> str:
    """Describe `step` by its notes and outcome, or by `notes_so_far` if it is shown before it ends."""
    details = [*step.notes, step.outcome] if notes_so_far is None else notes_so_far
    return f"{step.role} ({'; '.join(details)})" if details else step.role
