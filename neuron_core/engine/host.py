"""The hooks through which the engine reaches the application that embeds it."""

import asyncio
import contextlib

from neuron_core.contract import RunEvent
from neuron_core.models.base import Model
from neuron_core.steps import RunStopped, ToolStep
from neuron_core.tools.base import BaseTool


class Host:
    """The engine's hooks, with defaults for use as a library.

    Subclass it to store events, share rate limits or ask for approvals. If a method raises `RunStopped`, the
    run fails with that reason. Any other exception propagates through the engine, and a later
    `run(history=...)` resumes from the last recorded event.
    """

    async def record(self, event: RunEvent) -> None:
        """Persist `event`. The engine awaits this for each event before it continues."""

    async def show(self, event: RunEvent) -> None:
        """Display a `text_delta` or `text_rejected` event. These events are not part of the run's history."""

    async def wait_before_retry(self, seconds: float) -> None:
        """Wait for `seconds` before a failed model call is retried."""
        await asyncio.sleep(seconds)

    def wrap_model_call(self, model: Model) -> contextlib.AbstractAsyncContextManager[object]:
        """Return a context manager that wraps a call of `model`, and sees any `ModelError`."""
        return contextlib.nullcontext()

    def resolve_idempotency_key(self, call: ToolStep, key: str) -> str:
        """Return what `idempotency_key()` gives the running `call`, for which the engine has derived `key`.

        It is called on the tool's thread, each time the tool asks for the key.
        """
        return key

    async def before_tool(self, tool: BaseTool, call: ToolStep, interrupted: bool) -> str | None:
        """Decide whether a call that the rules have approved may start.

        Args:
            tool: The tool to be called.
            call: The step, with its arguments.
            interrupted: Whether an equivalent call was started earlier and its result is unknown.

        Returns:
            None to allow the call, or a reason to reject it with the code "denied".

        Raises:
            RunStopped: By default, if the call was interrupted and the tool is not repeatable.
        """
        if interrupted and not tool.repeatable:
            raise RunStopped(
                "unsafe_to_repeat",
                f'The tool "{tool.name}" was interrupted and is not safe to repeat. '
                "A person must find out whether it took effect.",
            )
        return None
