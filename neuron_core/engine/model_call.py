"""Sends a planner's query to a model: trims memory, checks the token budget, retries, and falls back."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any

from neuron_core.engine.evaluator import Evaluator
from neuron_core.engine.host import Host
from neuron_core.engine.text_streamer import TextStreamer
from neuron_core.models.base import Model, ModelError
from neuron_core.models.retry import ModelFailure, RetryLoop, build_final_error, plan_retry
from neuron_core.planners.base import ModelQuery
from neuron_core.rules.token_budget import estimate_tokens
from neuron_core.state import RunState
from neuron_core.steps import Proposal, RunStopped


@dataclasses.dataclass
class ModelCall(RetryLoop[Proposal]):
    """The model call of one turn of the engine.

    Failures are counted from the run's `model_error` events, so a run that is suspended during a retry delay
    resumes with the same counts.

    Attributes:
        state: The run's state, which `emit` updates.
        host: Wraps each call, and waits between attempts.
        evaluator: Checks each request before it is sent.
        emit: Records an event, given its type and data.
        max_retries: The maximum number of retries for each model in this turn.
        deadline: The run's deadline on the event loop's clock, or None if it has none.
        live_text: Streams the reply's text, and retracts it if the attempt fails.
    """

    state: RunState
    host: Host
    evaluator: Evaluator
    emit: Callable[[str, dict[str, Any]], Awaitable[None]]
    max_retries: int
    deadline: float | None
    live_text: TextStreamer

    async def request_proposal(self, query: ModelQuery) -> Proposal:
        """Return the proposal from the first of `query.models` that replies.

        Raises:
            RunStopped: A rule rejected the request, or every model has failed permanently.
        """
        self._query = query
        return await self.run(query.models)

    def start_model(self, model: Model, index: int) -> bool:
        # Later turns skip a model that has failed permanently, so that they do not repeat its delays.
        if any(failure["gave_up"] for _, failure in self._get_failures(index)):
            return False
        # Each model gets an equal share of the remaining time, or a hung one would leave the fallback none.
        now, remaining_model_count = asyncio.get_running_loop().time(), len(self._query.models) - index
        self._model_deadline = (
            None if self.deadline is None else now + (self.deadline - now) / remaining_model_count
        )
        return True

    async def attempt_call(self, model: Model, index: int) -> Proposal:
        # The last model is limited by the timeout of the whole run.
        has_fallback = index < len(self._query.models) - 1
        try:
            async with asyncio.timeout_at(self._model_deadline if has_fallback else None) as timeout:
                capabilities = await model.capabilities()
                if any(failure["kind"] == "tools_unsupported" for _, failure in self._get_failures(index)):
                    capabilities = capabilities._replace(native_tools=False)
                while (prompt := self._query.prepare_request(model, capabilities)).excess_exchange_count:
                    await self._trim_memory(prompt.excess_exchange_count)
                rejection = self.evaluator.check_request(prompt.request, prompt.context_tokens, self.state)
                if rejection:
                    await self.emit("rejected", dataclasses.asdict(rejection))
                    raise RunStopped(rejection.code, rejection.reason)
                async with self.host.wrap_model_call(model):
                    if prompt.text_extractor:
                        reply = await self.live_text.stream_reply(
                            model, prompt.request, prompt.text_extractor.extract_partial_text
                        )
                    else:
                        reply = await model.chat(prompt.request)
        except TimeoutError:
            if not timeout.expired():
                raise
            message = f"{model.name} did not answer within its share of the time limit."
            raise ModelError(message, kind="timeout", retryable=False) from None
        proposal = prompt.parse_reply(reply)
        if prompt.text_extractor:
            await self.live_text.update_text(prompt.text_extractor.extract_final_text(reply, proposal))
        event_data = {
            **proposal.event_data,
            "model": model.name,
            "ending": reply.ending,
            "usage": reply.usage.model_dump(),
            "estimated_tokens": estimate_tokens(prompt.request),
        }
        return dataclasses.replace(proposal, event_data=event_data)

    async def record_failure(self, model: Model, index: int, error: ModelError) -> ModelFailure | None:
        # A request can overflow despite the budget check: token counts are estimates, and not every server
        # reports its context size. Drop the older half of the remembered exchanges and try again.
        if error.kind == "context_overflow" and (exchange_count := len(self.state.memory)):
            await self._trim_memory((exchange_count + 1) // 2)
            return None
        previous_failures = [
            failure for turn, failure in self._get_failures(index) if turn == len(self.state.turns)
        ]
        remaining_seconds = (
            None if self._model_deadline is None else self._model_deadline - asyncio.get_running_loop().time()
        )
        failure = plan_retry(model.name, error, previous_failures, remaining_seconds, self.max_retries)
        if error.kind == "tools_unsupported" and all(
            previous["kind"] != error.kind for previous in previous_failures
        ):
            # The next attempt describes the tools in the prompt instead.
            failure.update({"retry_in": 0, "gave_up": False})
        await self.live_text.retract_text("model_error", failure["error"])
        await self.emit("model_error", {**failure, "index": index})
        return failure

    async def wait_before_retry(self, delay_seconds: float) -> None:
        await self.host.wait_before_retry(delay_seconds)

    def build_error(self) -> RunStopped:
        error = build_final_error([failure for _, failure in self.state.model_errors])
        return RunStopped(
            "token_budget_exceeded" if error.kind == "context_overflow" else "model_error", str(error)
        )

    async def _trim_memory(self, exchange_count: int) -> None:
        await self.emit("memory_trimmed", self.state.build_trim_event_data(exchange_count))

    def _get_failures(self, index: int) -> list[tuple[int, dict[str, Any]]]:
        """Return the turn number and the event data of each failure of the model at `index`."""
        return [(turn, failure) for turn, failure in self.state.model_errors if failure["index"] == index]
