"""What the solver-based analyses share: satisfiability queries, counterexample replay, and finding builders.

The formula over-approximates the real runs, so a satisfying assignment may be spurious. It is reported as a
counterexample only if replaying it through the real interpreter shows the defect.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from neuron_core.conditions.tree import FieldPath, format_field_path
from neuron_core.serialization.toml.line_index import Location
from solvers.smt.concretization import prefer_printable
from solvers.smt.terms import Term, UnprovableError, all_of
from synapse_workers.check.encoding.workflow_encoder import WorkflowEncoder
from synapse_workers.check.replay.run_replay import RunReplay
from synapse_workers.check.replay.step import ReplayStep
from synapse_workers.workflow.diagnostics import Diagnostic, PathStep
from synapse_workers.workflow.structure import build_successor_graph
lazy from solvers.smt.prover import Prover  # Importing it loads Z3.

UNDECIDED_REASON = "Z3 could not decide it in time. Conditions without products of fields are easier"
UNCONFIRMED_REASON = "Z3 suspects a fault, but none of its examples failed in the real interpreter"
# A replayed run, and its step that shows the defect.
type Counterexample = tuple[RunReplay, ReplayStep]


class ProofContext:
    """A prover for one encoded workflow.

    Attributes:
        encoder: The workflow's encoding.
        graph: The successors of each role.
        is_satisfiable_for_any_facts: Like `is_satisfiable`, but each rulebook may get any facts.
        blocking_roles: The roles with a reported defect that may make the roles downstream unreachable.
    """

    def __init__(self, encoder: WorkflowEncoder) -> None:
        self.encoder, self.workflow = encoder, encoder.workflow
        self.graph = build_successor_graph(encoder.workflow)
        self._prover = Prover(encoder.formula)
        self.is_satisfiable_for_any_facts = self._prover.is_satisfiable
        self.blocking_roles: set[str] = set()

    def is_satisfiable(self, term: Term) -> bool | None:
        """Return whether some run makes `term` true, or None if Z3 cannot decide it in time."""
        return self._prover.is_satisfiable(self._link_facts(term))

    def _link_facts(self, term: Term) -> Term:
        return all_of(term, self.encoder.environment.links_facts)

    def close(self) -> None:
        """Free the prover's memory. No query may follow."""
        self._prover.close()

    def find_counterexample(
        self, term: Term, is_faulty_step: Callable[[ReplayStep], bool]
    ) -> Counterexample | None:
        """Replay assignments that satisfy `term` until one has a step for which `is_faulty_step` is true.

        Returns:
            The replayed run and that step, or None if no assignment is confirmed.
        """
        if self.is_satisfiable(term):
            for assignment in prefer_printable(self._prover.find_assignments(self._link_facts(term))):
                with suppress(UnprovableError):
                    replay = RunReplay(self.encoder, assignment).run()
                    if step := next(filter(is_faulty_step, replay.steps), None):
                        return replay, step
        return None

    def explain_missing_counterexample(self, term: Term) -> str:
        """Return why `term`, which is not proved unsatisfiable, has no counterexample."""
        return UNCONFIRMED_REASON if self.is_satisfiable(term) else UNDECIDED_REASON


def attach_counterexample(diagnostic: Diagnostic, counterexample: Counterexample) -> Diagnostic:
    """Return a copy of `diagnostic` with the `example`, `input` and `path` of `counterexample`."""
    replay, step = counterexample
    return replace(
        diagnostic,
        example=replay.input if step.is_input_determined else step.payload,
        input=replay.input,
        path=build_path(replay.get_causal_path(step)),
    )


def build_path(steps: list[ReplayStep]) -> tuple[PathStep, ...]:
    """Convert `steps`, which must include all of their predecessors, to the path of a finding."""
    step_numbers = {step: number for number, step in enumerate(steps, start=1)}
    return tuple(
        PathStep(
            role=step.role,
            payload=step.received_payload,
            sources=tuple(step_numbers[predecessor] for predecessor in step.predecessors),
            outcome=step.outcome,
            note=", and ".join(step.notes),
        )
        for step in steps
    )


def describe_undeclared_fields(paths: Iterable[FieldPath]) -> str:
    """Return the `not_proved` reason that no schema describes the fields at `paths`."""
    fields = ", ".join(f'"{format_field_path(path)}"' for path in dict.fromkeys(paths)) or "what it reads"
    return f"no schema describes {fields}. Declare it in input, or in the output of the role that supplies it"


def build_not_proved_warning(role_name: str, location: Location, claim: str, reason: str) -> Diagnostic:
    """Return a warning, at `location` within `role_name`, that `claim` is not proved because of `reason`."""
    message = f"not proved that {claim}: {reason}."
    return Diagnostic(("roles", role_name, *location), message, "not_proved", role_name, "warning")
