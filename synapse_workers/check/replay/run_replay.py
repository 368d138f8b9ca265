"""Replays a counterexample as a concrete run, so that the checker reports only faults that can occur.

The solver's assignment supplies the run's input and everything that functions, models and people do. This
module simulates the ledger in memory (a message queue, and the windows that join branches), passes each step
to the step pipeline, and routes the outcomes with the router that real runs use.
"""

from collections import Counter, defaultdict, deque
from typing import NamedTuple, Self

from neuron_core.schema.pydantic_models import BoundSchema, SchemaMismatchError, validate_without_coercion
from solvers.smt.terms import FALSE, Assignment, UnprovableError
from synapse_workers.check.encoding.visit import SymbolicVisit
from synapse_workers.check.encoding.workflow_encoder import WorkflowEncoder
from synapse_workers.check.replay.roles import replay_work
from synapse_workers.check.replay.step import ReplayStep, concretize_valid_value
from synapse_workers.check.replay.step_replay import ReplayPipeline
from synapse_workers.payloads import Payload
from synapse_workers.step_control import WorkResult
from synapse_workers.workflow import step_logic
from synapse_workers.workflow.concrete_taint import ConcreteTaintLabels
from synapse_workers.workflow.definition import COMPLETE, START
from synapse_workers.workflow.routing import rank_output, resolve_targets
from synapse_workers.workflow.step_logic import Trail

_MAX_STEPS = 2_000


class _Message(NamedTuple):
    """A payload in transit to the role `target`. `sender` is None for the run's input."""

    sender: ReplayStep | None
    target: str
    payload: Payload
    trail: Trail
    taint: ConcreteTaintLabels
    # Whether the run's input alone determines `payload`.
    is_input_determined: bool


class RunReplay:
    """One simulated run. Call `run()`, and then read the attributes.

    Args:
        encoder: The symbolic encoding of the workflow.
        assignment: The solver's assignment to the variables of that encoding.
        run_input: For a child run, the input from its parent. By default it is read from `assignment`.
        taint_labels: For a child run, the labels of `run_input`.

    Attributes:
        input: The run's input.
        steps: The steps in the order in which they ran, including fan-out items.
        route_counts: How often each route was taken, keyed by its source and target.
        completion: The run's output and its labels, or None if the run failed or did not complete.
        is_partial: Whether `assignment` gave some step no realistic way to continue. The steps that were
            replayed are still valid.

    Raises:
        UnprovableError: If the input in `assignment` is one that the workflow would reject.
    """

    def __init__(
        self,
        encoder: WorkflowEncoder,
        assignment: Assignment,
        run_input: Payload | None = None,
        taint_labels: ConcreteTaintLabels | None = None,
    ) -> None:
        self._encoder, self._assignment, self._workflow = encoder, assignment, encoder.workflow
        if run_input is None:
            run_input = concretize_valid_value(encoder.input, encoder.workflow.input, assignment)
            _validate_example_input(encoder.workflow.input, run_input)
        self.input: Payload = run_input
        taint_labels = (taint_labels or ConcreteTaintLabels(encoder.guarantee_index)).label_run_input(
            self.input
        )
        self.steps: list[ReplayStep] = []
        self.route_counts = Counter((START, name) for name in encoder.workflow.entry_roles)
        self.completion: tuple[Payload, ConcreteTaintLabels] | None = None
        self.is_partial = False
        self._has_failed = False
        # Each step that has reached `complete`, after the rank of its output and before that output's labels.
        self._final_steps: list[tuple[tuple[int, int], ReplayStep, ConcreteTaintLabels]] = []
        self._queue = deque(
            _Message(None, name, self.input, {}, taint_labels, True) for name in encoder.workflow.entry_roles
        )
        # For each open window, the first message from each of its sources.
        self._open_windows: dict[str, dict[str, _Message]] = {}
        self._closed_windows: set[str] = set()
        self._steps_by_role: dict[str, list[ReplayStep]] = defaultdict(list)
        self._used_visits: set[SymbolicVisit] = set()
        self._start_counts: Counter[str] = Counter()

    def run(self) -> Self:
        """Replay steps until none is left or `_MAX_STEPS` is reached, and return this object."""
        role_ranks = {name: rank for rank, name in enumerate(self._encoder.visits)}
        while (self._queue or (self._open_windows and not self.is_partial)) and len(self.steps) < _MAX_STEPS:
            try:
                if self._queue:
                    self._deliver_message(self._queue.popleft())
                else:  # No more messages can arrive, so the window that is furthest upstream times out.
                    self._close_window(
                        min(self._open_windows, key=lambda name: role_ranks.get(name.partition(":")[0], 0))
                    )
            except UnprovableError:
                self.is_partial = True
        if self._final_steps and not self._has_failed:
            self._select_output()
        return self

    def get_causal_path(self, *last_steps: ReplayStep) -> list[ReplayStep]:
        """Return those of `last_steps` that have run and all their transitive predecessors, in run order."""
        included = {*last_steps, *(predecessor for step in last_steps for predecessor in step.predecessors)}
        for step in reversed(self.steps):
            included.update(step.predecessors if step in included else ())
        return [step for step in self.steps if step in included]

    def _select_output(self) -> None:
        best_rank, step, taint = min(self._final_steps, key=lambda final_step: final_step[0])
        self.completion = step.output, taint
        # The ledger breaks a tie by the steps' identities, which a replay does not have.
        self.is_partial |= any(
            rank == best_rank and other.output != step.output for rank, other, _ in self._final_steps
        )

    def _deliver_message(self, message: _Message) -> None:
        if self._workflow.roles[message.target].aggregate:
            self._add_to_window(message)
            return
        predecessors = (message.sender,) if message.sender else ()
        step = ReplayStep(
            self._select_visit(message.target, predecessors, message.trail),
            self._assignment,
            message.payload,
            message.taint,
            message.is_input_determined,
            predecessors,
            self._start_counts,
        )
        self._replay_step(step, message.trail)

    def _add_to_window(self, message: _Message) -> None:
        window_name = step_logic.get_window_name(message.trail, message.target)
        if window_name not in self._closed_windows:
            messages = self._open_windows.setdefault(window_name, {})
            messages.setdefault(message.sender.role if message.sender else START, message)
            if len(messages) >= len(self._workflow.source_roles[message.target]):
                self._close_window(window_name)

    def _close_window(self, window_name: str) -> None:
        """Replay the window's step on the messages that, according to the assignment, arrived in time."""
        messages, role_name = self._open_windows.pop(window_name), window_name.partition(":")[0]
        self._closed_windows.add(window_name)
        visit = self._select_visit(role_name, _get_senders(messages), {})
        in_time = {
            source: message
            for source, message in messages.items()
            if self._assignment[visit.arrived_in_time[source]]
        } or messages
        step = ReplayStep(
            visit,
            self._assignment,
            {source: message.payload for source, message in in_time.items()},
            ConcreteTaintLabels(self._encoder.guarantee_index).merge_window_labels(
                {source: message.taint for source, message in in_time.items()}
            ),
            all(message.is_input_determined for message in in_time.values()),
            _get_senders(in_time),
            self._start_counts,
        )
        step.missing_sources = [
            source for source in self._workflow.source_roles[role_name] if source not in messages
        ]
        self._replay_step(step, step_logic.merge_trails(message.trail for message in in_time.values()))

    def _select_visit(
        self, role_name: str, predecessors: tuple[ReplayStep, ...], trail: Trail
    ) -> SymbolicVisit:
        """Return the symbolic visit whose variables describe this step.

        A role in a cycle or on parallel branches has several. The best is an unused one that the assignment
        links to `predecessors`. Iterations beyond those that the encoding unrolls reuse the last visit.
        """
        assignment, sender_visits = self._assignment, [step.visit for step in predecessors]
        if not (visits := self._encoder.all_visits.get(role_name)):
            raise UnprovableError("the example took an unforeseen route")
        if not visits[1:]:
            return visits[0]
        role = self._workflow.roles[role_name]
        is_exhausted = step_logic.is_exhausted(
            step_logic.record_visit(trail, role_name, role), role_name, role
        )
        reached = [
            visit
            for visit in visits
            if assignment[visit.is_reached]
            and assignment[visit.exceptional_outcomes.get("exhausted", FALSE)] == is_exhausted
        ]
        unused = [visit for visit in reached if visit not in self._used_visits]
        linked = (
            visit
            for visit in unused
            if any(sender in sender_visits and assignment[is_sent] for is_sent, sender in visit.senders)
        )
        selected = next(linked, None) or next(iter(unused), None) or (reached or visits)[-1]
        self._used_visits.add(selected)
        return selected

    def _replay_step(self, step: ReplayStep, trail: Trail) -> None:
        """Take `step` through the pipeline, and send its output along the routes of its outcome."""
        role_name, role = step.role, step.visit.role
        if earlier_steps := self._steps_by_role[role_name]:
            ancestors = set(self.get_causal_path(step))
            step.concurrent_step = next((other for other in earlier_steps if other not in ancestors), None)
        earlier_steps.append(step)
        self.steps.append(step)
        trail = step_logic.record_visit(trail, role_name, role)
        result, taint = ReplayPipeline(
            step, self._assignment, trail, _replay_role_work, self.steps.append
        ).replay()
        step.outcome, step.output = result.outcome, result.output
        taint = taint.label_outcome(role_name, result.outcome)
        is_input_determined = (
            step.is_input_determined
            and not role.for_each
            and step.outcome not in ("failed", "timeout", "denied")
        )
        targets = resolve_targets(self._workflow, role_name, step.outcome)
        self._has_failed |= not targets
        for target in targets:
            self.route_counts[role_name, target] += 1
            if target == COMPLETE:
                step.record_start(COMPLETE, taint, result.output)
                step.other_final_step = next(
                    (other for _, other, _ in self._final_steps if other.role != role_name), None
                )
                rank = rank_output(self._workflow, role_name, step.outcome, trail)
                self._final_steps.append((rank, step, taint))
            else:
                self._queue.append(_Message(step, target, result.output, trail, taint, is_input_determined))


def _replay_role_work(step: ReplayStep) -> WorkResult:
    # `_replay_child` is passed in, because importing this module from `roles.py` would be a cycle.
    return replay_work(step, _replay_child)


def _replay_child(
    encoder: WorkflowEncoder, assignment: Assignment, run_input: Payload, taint_labels: ConcreteTaintLabels
) -> RunReplay:
    return RunReplay(encoder, assignment, run_input, taint_labels).run()


def _get_senders(messages: dict[str, _Message]) -> tuple[ReplayStep, ...]:
    return tuple(message.sender for message in messages.values() if message.sender)


def _validate_example_input(schema: Payload | None, run_input: Payload) -> None:
    """Raise `UnprovableError` if a pydantic validator rejects `run_input`, since no run could have it."""
    try:
        if isinstance(schema, BoundSchema):
            validate_without_coercion(schema, run_input)
    except SchemaMismatchError:
        raise UnprovableError("the input's model refuses the example") from None
