"""The values and exceptions with which a role's work ends, waits or fails.

`SuspendStep`, `EndStep` and `GuaranteeViolationError` derive from `BaseException`, so that the
`except Exception` handlers of engines and tools let them through to the step pipeline.
"""

from typing import Literal, NamedTuple

from neuron_core.errors import SynapseError
from synapse_workers.payloads import Payload


class MemoryUpdate(NamedTuple):
    """A change to the step's conversation.

    Attributes:
        exchange: The exchange to append, as JSON text.
        keep_count: How many of the newest exchanges to keep, including this one.
    """

    exchange: str
    keep_count: int


class WorkResult(NamedTuple):
    """The result of a role's work.

    Attributes:
        outcome: The outcome, which selects the routes.
        output: The payload that those routes carry.
        reason: Completes the sentence "the role ended with this outcome because ...".
        cancels_upstream: Whether to cancel the open steps that lead only to this one, after a window's
            timeout.
        written_fields: The output fields that the work wrote, if it passed the others through from its
            payload. None means that it wrote all of them.
        memory_update: The change to the role's conversation, if it has `memory`.
    """

    outcome: str
    output: Payload
    reason: str = ""
    cancels_upstream: bool = False
    written_fields: tuple[str, ...] | None = None
    memory_update: MemoryUpdate | None = None


class ChildRunRequest(NamedTuple):
    """A child run to start, unless it exists already.

    Attributes:
        run: The new run's record, as the ledger's script takes it.
        input: The run's input, as JSON text.
        definition: The child workflow, as JSON text.
    """

    run: Payload
    input: str
    definition: str


class WaitRequest(NamedTuple):
    """Releases a step's worker until `subject` wakes the step or `seconds` have passed, whichever is first.

    The field names are also the argument names of the ledger's `suspend` script.

    Attributes:
        seconds: The timeout of the wait, or `math.inf` for none.
        reason: Completes the sentence "the step waits for ...".
        subject: The name of an approval request or of a semaphore.
        question: If `subject` is an approval request, what the approver is shown.
        limit: If `subject` is a semaphore, its number of slots.
        listen: Instead of `subject` and `seconds`, the signals or the timer that `roles/wait.py` subscribes
            to.
        child: Instead of `subject` and `seconds`, a child run to start and wait for.
        queue: The queue in which the step continues, if it moves.
        pool: The worker pool of that queue.
        cause: "failure" and "interruption" begin a new attempt. "stranger" means that this worker may not run
            the step, because it has another workflow version or project directory.
    """

    seconds: float = 0
    reason: str | None = None
    subject: str | None = None
    question: Payload | None = None
    limit: int | None = None
    listen: Payload | None = None
    child: ChildRunRequest | None = None
    queue: str | None = None
    pool: str | None = None
    cause: Literal["failure", "interruption", "stranger"] | None = None


class SuspendStep(BaseException):
    """Releases the worker until `wait` is over. The step then resumes from its stored events."""

    def __init__(self, wait: WaitRequest) -> None:
        self.wait = wait


class EndStep(BaseException):
    """Ends the step with `outcome`, for `reason`, without further work. Its payload becomes its output."""

    def __init__(self, outcome: str, reason: str) -> None:
        self.outcome, self.reason = outcome, reason


class GuaranteeViolationError(BaseException):
    """The work would violate a guarantee. The run fails, and no route, retry or fallback applies."""


class StepFailedError(SynapseError):
    """An attempt failed. It is retried only if `is_retryable`, since most errors would recur.

    The message is appended to 'Role "NAME" failed: ', so "it" in a message refers to the role.
    """

    def __init__(self, message: str, *, is_retryable: bool = False) -> None:
        super().__init__(message)
        self.is_retryable = is_retryable


class ChildRunFailedError(StepFailedError):
    """A child run did not complete. It may have had side effects, so no model or fallback may replace it."""
