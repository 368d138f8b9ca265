"""The exceptions that the client raises to its callers."""

from neuron_core.errors import SynapseError, UsageError


class InvalidInput(UsageError):
    """A payload, a signal or a correction is not valid JSON data, or does not match its schema."""


class PayloadTooLarge(InvalidInput):
    """A payload exceeds the size limit."""


class RedisUnavailable(UsageError):
    """Redis cannot be reached, or rejects the password."""


class UnknownRun(UsageError):
    """No run has the given id, or the run has expired."""

    @classmethod
    def from_run_id(cls, run_id: str) -> UnknownRun:
        """Create the error for the unknown `run_id`."""
        return cls(f"There is no run {run_id!r}. It may have expired; `synapse runs list` shows the others.")


class UnknownSignalError(UsageError):
    """No role of the workflow waits for a signal with the given name."""


class NotAssignee(UsageError):
    """The user is not an assignee of the approval, and may not decide it."""


class NewerFormatError(SynapseError):
    """A newer release stored the run, so this release neither reads nor changes it."""

    @classmethod
    def from_run_id(cls, run_id: str) -> NewerFormatError:
        """Create the error for the run `run_id`."""
        return cls(f"Run {run_id} was stored by a newer Synapse, and is left alone. Upgrade this one.")


class WrongState(UsageError):
    """The run's status does not allow the requested operation."""


class FleetFull(SynapseError):
    """A new run was rejected so that the accepted ones can finish. The caller may try again later."""
