"""The public functions through which a role's Python code learns about the step that calls it.

The running attempt is kept in a context variable, which the engine passes on to the threads of its tools.
"""

from contextvars import ContextVar
from typing import NamedTuple, Protocol

from neuron_core.errors import UsageError

# Lazy, because user modules import this one and must not load Redis by doing so.
lazy from synapse_workers.ledger.lease import Lease
lazy from synapse_workers.payloads import Payload


class RunningAttempt(Protocol):
    """The part of a `StepAttempt` that functions and tools can reach."""

    @property
    def lease(self) -> Lease:
        """The claim on the step, with its history."""

    @property
    def state(self) -> Payload | None:
        """The role's keyed state, or None if the role has none."""


current_attempt: ContextVar[RunningAttempt | None] = ContextVar("synapse_attempt", default=None)


class CurrentRun(NamedTuple):
    """Identifies the step that is running.

    Attributes:
        run_id: The id of the step's run.
        workflow: The name of the run's workflow.
        role: The name of the step's role.
        attempt: The number of this attempt at the step, starting at 1.
    """

    run_id: str
    workflow: str
    role: str
    attempt: int


def current_run() -> CurrentRun:
    """Return the run, role and attempt on whose behalf the calling function or tool is running.

    Raises:
        UsageError: If no role is running the caller.
    """
    if (attempt := current_attempt.get()) is None:
        raise UsageError("current_run() works only in a function that a workflow's role is running.")
    claim = attempt.lease.claim
    return CurrentRun(claim.run_id, claim.workflow, claim.step.role, claim.step.attempt_count)


def role_state() -> Payload:
    """Return the keyed state of the running role, as a dict to read and to change in place.

    Steps with the same `state` key run one at a time, and their changes are saved only if they complete.

    Raises:
        UsageError: If the caller is not the function of a role that has `state`.
    """
    attempt = current_attempt.get()
    if attempt is None or attempt.state is None:
        raise UsageError('role_state() works only in the function of a role that has `state = "KEY"`.')
    return attempt.state
