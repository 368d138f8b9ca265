"""An engine host for evaluations, which records events and separates server failures from task failures."""

import contextlib
from collections.abc import AsyncIterator

from neuron_core import CompletionEnvelope, Engine, Host, Model, ModelError, RunEvent, RunRequest


class RecordingHost(Host):
    """Collects the events of an engine run in `events`."""

    def __init__(self) -> None:
        self.events: list[RunEvent] = []
        self._model_error: ModelError | None = None

    async def run(self, engine: Engine, request: RunRequest) -> CompletionEnvelope:
        """Run `request` on `engine` with this host, and return the result.

        Raises:
            ModelError: The run stopped because a model call failed, so it must not be graded.
        """
        envelope = await engine.run(request, host=self)
        if self._model_error and envelope.stop_reason == "model_error":
            raise self._model_error
        return envelope

    async def record(self, event: RunEvent) -> None:
        self.events.append(event)

    def wrap_model_call(self, model: Model) -> contextlib.AbstractAsyncContextManager[None]:
        return self._capture_model_error()

    @contextlib.asynccontextmanager
    async def _capture_model_error(self) -> AsyncIterator[None]:
        try:
            yield
        except ModelError as error:
            self._model_error = error
            raise
