"""Gives a running tool the idempotency key of its call, through a context variable that the engine sets."""

from collections.abc import Callable
from contextvars import ContextVar

from neuron_core.errors import UsageError

# It holds a function, so that the key is computed only for a tool that asks for it.
current_key_provider: ContextVar[Callable[[], str]] = ContextVar("synapse_idempotency_key_provider")


def idempotency_key() -> str:
    """Return a key that is the same for every try of the current tool call, and differs for any other call.

    Pass it to the service that the tool calls, so that a retry does not repeat a side effect.

    Raises:
        UsageError: The caller is not a tool that an engine is running.
    """
    try:
        compute_key = current_key_provider.get()
    except LookupError:
        raise UsageError("idempotency_key() works only inside a tool that an engine is running.") from None
    return compute_key()
