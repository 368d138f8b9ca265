"""Runs one tool call with a timeout and an idempotency key, and converts its result to storable JSON."""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable

from neuron_core.engine.host import Host
from neuron_core.redaction import redact_error_text
from neuron_core.serialization.json_values import NotJsonError, copy_as_json, to_canonical_json
from neuron_core.state import RunState
from neuron_core.steps import ToolStep
from neuron_core.tools.base import BaseTool, ToolResult
from neuron_core.tools.idempotency import current_key_provider

_MAX_ERROR_LENGTH = 2000
# Metadata may contain a traceback, so it gets this much space even if `max_bytes` is smaller.
_MIN_METADATA_BYTES = 64_000


async def call_tool(
    tool: BaseTool,
    call: ToolStep,
    state: RunState,
    host: Host,
    timeout_seconds: float | None,
    max_bytes: int,
    decimals_as_numbers: bool = False,
    run: Callable[[], Awaitable[ToolResult]] | None = None,
) -> ToolResult:
    """Run `call` and return its result. A timeout, an exception or an unusable output gives an error result.

    Args:
        tool: The tool to run.
        call: The tool call, with its arguments.
        state: The run, from which the idempotency key is derived.
        host: Resolves the idempotency key.
        timeout_seconds: The call's timeout, or None for no timeout.
        max_bytes: The maximum size of the output, as JSON.
        decimals_as_numbers: Whether a `Decimal` in the output becomes a number instead of a string.
        run: The `run` of the prepared call. Without it, `tool` validates the arguments of `call` itself.
    """
    timeout = None if timeout_seconds is None else asyncio.timeout(timeout_seconds)
    try:
        with provide_idempotency_key(call, state, host):
            async with timeout or contextlib.nullcontext():
                # The tool gets a copy, because it may mutate its arguments, which the run's events share.
                result = await (run() if run else tool.run(**copy_as_json(call.arguments)))
    except (Exception, SystemExit) as error:
        if timeout and timeout.expired():
            message = f'The tool "{tool.name}" timed out after {timeout_seconds:g} s.'
            return ToolResult(error=message, metadata={"interrupted": True})
        result = ToolResult.from_exception(error)
    return make_storable(
        result if isinstance(result, ToolResult) else ToolResult(result), tool, max_bytes, decimals_as_numbers
    )


def provide_idempotency_key(
    call: ToolStep, state: RunState, host: Host
) -> contextlib.AbstractContextManager[object]:
    """Return a context manager in which `idempotency_key()` returns the key of `call`."""
    return current_key_provider.set(
        lambda: host.resolve_idempotency_key(call, _compute_idempotency_key(call, state))
    )


def _compute_idempotency_key(call: ToolStep, state: RunState) -> str:
    # `call.id` is not used, because a planner that retries a failed call gives it a new id. Nor are the
    # normalized arguments, in which a generated default differs if a crash has lost them.
    first_call = state.find_first_try(call)
    identity = [state.run_id, call.name, first_call.proposed_arguments, state.count_successes(call)]
    return hashlib.sha256(to_canonical_json(identity).encode()).hexdigest()[:32]


def make_storable(
    result: ToolResult, tool: BaseTool, max_bytes: int, decimals_as_numbers: bool
) -> ToolResult:
    """Return `result` as JSON of at most `max_bytes`, with its error redacted and truncated."""
    error = result.error
    if error is not None:
        error = redact_error_text(str(error))[:_MAX_ERROR_LENGTH].encode(errors="replace").decode()
    try:
        max_metadata_bytes = max(max_bytes, _MIN_METADATA_BYTES)
        metadata = copy_as_json(result.metadata, max_metadata_bytes, convert=True) if result.metadata else {}
        return ToolResult(
            copy_as_json(result.output, max_bytes, convert=True, decimals_as_numbers=decimals_as_numbers),
            error,
            metadata,
        )
    except Exception as conversion_error:
        # Any exception is possible, because converting a user's object runs the user's code.
        return ToolResult.from_unusable_output(
            tool.name,
            conversion_error
            if isinstance(conversion_error, NotJsonError)
            else redact_error_text(repr(conversion_error)),
        )
