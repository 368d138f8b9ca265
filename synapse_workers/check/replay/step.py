"""The concrete state of one step during counterexample replay."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from neuron_core.conditions import EvaluationError, parse_expression
from neuron_core.schema.validation import find_violation
from neuron_core.serialization.toml.line_index import Location
from solvers.smt.concretization import concretize
from solvers.smt.terms import FALSE, TRUE, Assignment, UnprovableError
from solvers.smt.variables import SymbolicVariable
from synapse_workers.check.encoding.visit import SymbolicVisit
from synapse_workers.payloads import Payload, encode_json
from synapse_workers.step_control import StepFailedError
from synapse_workers.workflow.concrete_taint import ConcreteTaintLabels
from synapse_workers.workflow.guarantees import Guarantee
from synapse_workers.workflow.taint import GuaranteeViolation


@dataclass(eq=False)
class ReplayStep:
    """One step of a replayed run. The analyses inspect it to confirm that a suspected defect really occurs.

    Attributes:
        visit: The symbolic visit whose variables supply the step's external values.
        assignment: The solver's value for each term.
        item: The payload that the work gets. In a fan-out it is that of one item.
        taint: The taint labels of `item`.
        is_input_determined: Whether `payload` depends on the run's input alone.
        predecessors: The steps whose outputs it received.
        start_counts: How often the work at each guarantee's `at` has started. The run's steps share it.
        notes: What the environment did in this step, as clauses for the report.
        rule_index: The index of the rule that was selected.
        has_rule_gap: Whether no rule matched.
        error: The location and the message of the expression or schema that failed.
        missing_sources: For a window, the source roles that never sent a message.
        concurrent_step: An earlier step of the same role on a parallel branch.
        other_final_step: If it reaches `complete`, an earlier step of another role that did so too.
        finished_items: For a fan-out that has ended exceptionally, the items that a later visit reuses.
        has_partial_results: True from a fan-out's exceptional end until a visit to its role succeeds.
        child_taint: The taint labels of the work's result, if that is the output of a child run.
        decision: For a rulebook role, the `status` and the `values` of its decision.
        started_locations: Each `at` whose work this step has started.
        violations: For each violated guarantee, the reason and the notes up to the violation.
        role: The role's name.
        payload: The value that expressions read: `item`, or later the result of the role's function.
        received_payload: The payload before any correction.
    """

    visit: SymbolicVisit
    assignment: Assignment
    item: Payload
    taint: ConcreteTaintLabels
    is_input_determined: bool
    predecessors: tuple[ReplayStep, ...]
    start_counts: Counter[str]
    outcome: str = "failed"
    notes: list[str] = field(default_factory=list)
    rule_index: int | None = None
    has_rule_gap: bool = False
    error: tuple[Location, str] | None = None
    missing_sources: list[str] = field(default_factory=list)
    concurrent_step: ReplayStep | None = None
    other_final_step: ReplayStep | None = None
    finished_items: dict[str, tuple[Payload, ConcreteTaintLabels]] = field(default_factory=dict)
    has_partial_results: bool = False
    child_taint: ConcreteTaintLabels | None = None
    decision: Payload | None = None
    output: Payload = field(default_factory=dict)
    started_locations: set[str] = field(default_factory=set)
    violations: dict[Guarantee, tuple[str, list[str]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.role, self.payload, self.received_payload = self.visit.name, self.item, self.item

    def assume_value(self, variable: SymbolicVariable, schema: dict[str, Any] | None, note: str) -> Any:
        """Return the solver's value for the external `variable`, and append it to `note` in `notes`.

        Raises:
            UnprovableError: The value does not match `schema`.
        """
        value, self.is_input_determined = concretize_valid_value(variable, schema, self.assignment), False
        self.notes += [f"{note} {encode_json(value)}"] if value else []
        return value

    def evaluate_expression(self, location: Location, expression: str, expected_type: str = "present") -> Any:
        """Evaluate `expression` on `payload`, as a condition if `expected_type` is "boolean".

        Raises:
            StepFailedError: The evaluation fails. The error is recorded at `location`.
        """
        with self.evaluating_at(location):
            return (
                parse_expression(expression).is_satisfied(self.payload)
                if expected_type == "boolean"
                else parse_expression(expression).evaluate(self.payload, is_exact=True)
            )

    @contextmanager
    def evaluating_at(self, location: Location) -> Iterator[None]:
        """Convert an `EvaluationError` in the block to a `StepFailedError` that is recorded at `location`."""
        try:
            yield
        except EvaluationError as error:
            raise self.record_failure(location, str(error)) from None

    def validate_payload(self, key: str, schema: dict[str, Any] | None, payload: Payload) -> None:
        """Raise `StepFailedError`, recorded at the role's `key`, unless `payload` matches `schema`."""
        if schema and (violation := find_violation(schema, payload)):
            raise self.record_failure((key,), f"the payload does not fit its {key}: {violation}")

    def record_failure(self, location: Location | None, message: str) -> StepFailedError:
        """Record `message` as the error at `location`, if there is one, and return the exception to raise."""
        self.error = (location, message) if location else None
        return StepFailedError(message)

    def has_exceptional_outcome(self, outcome: str) -> bool:
        """Return whether the solver's assignment ends this step with the exceptional `outcome`."""
        return bool(self.assignment[self.visit.exceptional_outcomes.get(outcome, FALSE)])

    def resolve_refusal(self) -> str | None:
        """Return and note "denied" or "timeout" if the approver refuses, or return None if they approve."""
        outcome = next(filter(self.has_exceptional_outcome, ("denied", "timeout")), None)
        self.notes += {"denied": ["a person denies it"], "timeout": ["nobody answers"]}.get(outcome or "", [])
        return outcome

    def record_start(self, at: str, taint: ConcreteTaintLabels, values: Payload) -> None:
        """Count a start of the work at `at`, and check its guarantees against `values` and their `taint`.

        Unlike a real run, a replay continues after a violation, so that one violation does not hide another.
        """
        self.record_violations(taint.find_violations(at, values))
        self.start_counts[at] += 1
        self.started_locations.add(at)
        for guarantee in taint.guarantee_index.by_target.get(at, ()):
            if guarantee.at_most is not None and self.start_counts[at] > guarantee.at_most:
                self.record_violations(
                    [GuaranteeViolation(guarantee, TRUE, guarantee.describe_excess(self.start_counts[at]))]
                )

    def record_violations(self, violations: Iterable[GuaranteeViolation]) -> None:
        """Record those of `violations` whose condition is true, keeping only the first for each guarantee."""
        for guarantee, condition, reason, _ in violations:
            if condition == TRUE:
                self.violations.setdefault(guarantee, (reason, list(self.notes)))


def concretize_valid_value(
    variable: SymbolicVariable, schema: dict[str, Any] | None, assignment: Assignment
) -> Any:
    """Return the value of `variable` in `assignment`.

    Raises:
        UnprovableError: The value violates a keyword of `schema` that the formula does not encode.
    """
    value = concretize(variable, assignment)
    if schema and find_violation(schema, value):
        raise UnprovableError("the counterexample violates a schema keyword that is not encoded for Z3")
    return value
