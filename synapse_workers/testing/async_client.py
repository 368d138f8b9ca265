"""`AsyncTestClient`: the asyncio wrapper of `TestClient`, for code that expects an `AsyncClient`."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

from neuron_core.models import ChatRequest
from synapse_workers.client.async_client import AsyncClient, wrap_as_async_generator, wrap_as_coroutine
from synapse_workers.client.sync_client import WorkflowSource
from synapse_workers.runs import Run
from synapse_workers.testing.client import TestClient
from synapse_workers.testing.script import ScriptedReply


class AsyncTestClient(AsyncClient):
    """A `TestClient` with the awaitable methods of `AsyncClient`. It takes the arguments of `TestClient`."""

    _delegate: TestClient

    def __init__(
        self,
        *,
        replies: Mapping[str, Sequence[ScriptedReply]] | None = None,
        calls: Mapping[str, Callable[..., Any]] | None = None,
        now: datetime | None = None,
        context_tokens: int | None = None,
    ) -> None:
        self._attach_client(TestClient(replies=replies, calls=calls, now=now, context_tokens=context_tokens))

    @property
    def now(self) -> datetime:
        """The time on the simulated clock."""
        return self._delegate.now

    @property
    def requests(self) -> Mapping[str, list[ChatRequest]]:
        """The requests that each role's model has received, under the keys of `replies`."""
        return self._delegate.requests

    advance = wrap_as_coroutine(TestClient.advance)
    wait = wrap_as_coroutine(TestClient.wait)
    # One event at a time, since the caller's loop body may cause further events.
    events = wrap_as_async_generator(TestClient.events, batch_size=1)

    def watch(self, workflow: WorkflowSource) -> AsyncGenerator[Run]:
        """Yield each run of `workflow` that ends after this call, and stop when no further run has ended."""
        runs = self._delegate.watch(workflow)

        async def iter_ended_runs() -> AsyncGenerator[Run]:
            while run := await self._run_in_thread(lambda: next(runs, None)):
                yield run

        return iter_ended_runs()
