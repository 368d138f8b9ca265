"""Memoizes model calls and solver jobs in a step's history, so that work can move between worker pools.

Solve and rulebook roles do not run on the engine, and cannot be resumed midway. After each move their work
runs again from the start (deterministic replay), and every call that has finished is answered from its event.
"""

import asyncio
import functools
import hashlib
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from neuron_core import Host, RunEvent
from neuron_core.models import Capabilities, ChatRequest, Model, ModelError, ModelReply
from neuron_core.models.retry import (
    ModelFailure,
    RetryLoop,
    build_final_error,
    plan_retry,
    sum_retry_delays,
)
from neuron_core.redaction import redact_environment_secrets
from solvers.backends import Backend, load_backend
from solvers.proof import ConstraintSet, ProofTrace
from synapse_workers.payloads import Payload
from synapse_workers.roles.base import RoleHandler
from synapse_workers.roles.context import StepContext
from synapse_workers.roles.llm import NO_MODEL_MESSAGE
from synapse_workers.step_control import StepFailedError, SuspendStep

_load_cached_backend = functools.cache(load_backend)


class StoredCalls:
    """Supplies one attempt with a model and a solver backend whose calls run once, each in its own pool."""

    def __init__(self, handler: RoleHandler, context: StepContext) -> None:
        self._role, self._context = handler.role, context
        self._default_model_name = handler.registry.settings.model
        self._load_model = functools.partial(handler.registry.get_model, handler.workflow)
        self._stored_events = [event for event in context.events_since_retry if "call" in event.data]
        self._request_counts: Counter[str] = Counter()
        self._active_call_count = 0
        self._pending_suspension: SuspendStep | None = None

    async def get_model(self) -> Model:
        """Return a proxy for the role's model, whose replies are stored.

        Raises:
            SuspendStep: If the step must first move to the `llm` pool to select the model.
            StepFailedError: If neither the role nor the worker names a model.
        """

        async def select_model(_call_id: str) -> Payload:
            # Selected in the `llm` pool, so that only its workers need the model's name and API key.
            self._context.move_to_pool("llm")
            if not (name := self._role.model or self._default_model_name):
                raise StepFailedError(NO_MODEL_MESSAGE)
            return {"model": name, **(await self._load_model(name).capabilities())._asdict()}

        role, model = self._role, _StoredModel(self, await self.call_once("model_chosen", "", select_model))
        return model.with_settings(
            thinking=role.thinking, max_tokens=role.max_tokens, context_tokens=role.context_tokens
        )

    def get_backend(self, name: str) -> Backend:
        """Return a proxy for the solver backend `name`, whose proofs are stored."""

        async def solve_once(constraints: ConstraintSet, timeout_seconds: float = 10) -> ProofTrace:
            async def run_solver(_call_id: str) -> Payload:
                self._context.move_to_pool("solver")
                with self._context.trace_solver_job(name):
                    proof = await _load_cached_backend(name).solve(
                        constraints, timeout_seconds=timeout_seconds
                    )
                return {
                    "constraints": constraints.model_dump(mode="json"),
                    "proof": proof.model_dump(mode="json"),
                }

            event_data = await self.call_once("solved", constraints.model_dump_json(), run_solver)
            return ProofTrace.model_validate(event_data["proof"])

        return _load_cached_backend(name).with_solve(solve_once)

    async def call_once(
        self, event_type: str, request_key: str, make_call: Callable[[str], Awaitable[Payload]]
    ) -> Payload:
        """Return the stored result of a call, or make the call and store its result as an event.

        Args:
            event_type: The type of the event that holds the result.
            request_key: Identifies the request. The nth use of a key in an attempt is a call of its own.
            make_call: Makes the call, given its id, and returns the event's data.

        Raises:
            SuspendStep: If this call, or a concurrent one, must wait or move to another pool.
        """
        digest = hashlib.sha256(request_key.encode()).hexdigest()[:16]
        self._request_counts[digest] += 1
        call_id = f"{digest}.{self._request_counts[digest]}"
        if stored_results := self._find_stored_data(event_type, call_id):
            return stored_results[0]
        if self._pending_suspension:
            raise self._pending_suspension
        self._active_call_count += 1
        try:
            try:
                event_data = {"call": call_id, **await make_call(call_id)}
                await self._context.host.record(RunEvent(type=event_type, data=event_data))
                return event_data
            finally:
                self._active_call_count -= 1
        except SuspendStep as suspension:
            # Before the step leaves this pool, let concurrent calls start here and finish.
            await asyncio.sleep(0.005)
            while self._active_call_count:
                await asyncio.sleep(0.02)
            self._pending_suspension = self._pending_suspension or suspension
            raise

    async def call_model(self, model_name: str, request: ChatRequest, call_id: str) -> Payload:
        """Send `request` to `model_name` and then to the fallback model, and return the reply's event data.

        Retries continue from the failures that are stored under `call_id`.

        Raises:
            SuspendStep: To move to the `llm` pool, or to wait for a slot or a retry.
            ModelError: If every model has failed for good.
        """
        self._context.move_to_pool("llm")
        # Redacted only now, because `call_id` must be the same in pools with different environments.
        request = _redact_request(request)
        models = map(self._load_model, filter(None, (model_name, self._role.fallback_model)))
        failures = self._find_stored_data("model_error", call_id)
        return await _StoredRetryLoop(self._context.host, request, call_id, failures, self._role.timeout).run(
            models
        )

    def _find_stored_data(self, event_type: str, call_id: str) -> list[Payload]:
        return [
            event.data
            for event in self._stored_events
            if event.type == event_type and event.data["call"] == call_id
        ]


def _redact_request(request: ChatRequest) -> ChatRequest:
    """Return `request` without the environment's secrets in its system prompt and its messages."""
    redact_text = functools.partial(redact_environment_secrets, keep_plain_words=True)
    messages = tuple(
        message.model_copy(update={"text": redact_text(message.text)}) for message in request.messages
    )
    return request.model_copy(update={"system": redact_text(request.system), "messages": messages})


@dataclass
class _StoredRetryLoop(RetryLoop[Payload]):
    """Stores each failure as an event, and suspends the step for each retry delay."""

    host: Host
    request: ChatRequest
    call_id: str
    failures: list[Payload]
    timeout_seconds: float

    def start_model(self, model: Model, index: int) -> bool:
        return not any(failure["gave_up"] for failure in self._get_failures(model))

    async def attempt_call(self, model: Model, index: int) -> Payload:
        async with self.host.wrap_model_call(model):
            reply = await model.chat(self.request)
        return {"model": model.name, **reply.model_dump(include={"text", "ending", "usage"})}

    async def record_failure(self, model: Model, index: int, error: ModelError) -> ModelFailure:
        previous_failures = self._get_failures(model)
        remaining_seconds = self.timeout_seconds - sum_retry_delays(previous_failures)
        failure = plan_retry(model.name, error, previous_failures, remaining_seconds)
        self.failures.append({"call": self.call_id, **failure})
        await self.host.record(RunEvent(type="model_error", data=self.failures[-1]))
        return failure

    async def wait_before_retry(self, delay_seconds: float) -> None:
        await self.host.wait_before_retry(delay_seconds)

    def build_error(self) -> ModelError:
        return build_final_error(self.failures)

    def _get_failures(self, model: Model) -> list[Payload]:
        return [failure for failure in self.failures if failure["model"] == model.name]


class _StoredModel(Model):
    """A model proxy that works in any pool. `selection` is the data of the `model_chosen` event."""

    def __init__(self, calls: StoredCalls, selection: Payload) -> None:
        self.name, self._calls, self._selection = selection["model"], calls, selection

    async def capabilities(self) -> Capabilities:
        return Capabilities(
            **{name: self._selection[name] for name in Capabilities._fields if name in self._selection}
        )

    async def chat(self, request: ChatRequest) -> ModelReply:
        make_call = functools.partial(self._calls.call_model, self.name, request)
        event_data = await self._calls.call_once("model_replied", request.model_dump_json(), make_call)
        return ModelReply(text=event_data["text"], ending=event_data["ending"], usage=event_data["usage"])
