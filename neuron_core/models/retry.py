"""Retries failed model calls with exponential backoff and jitter, and then switches to a fallback model.

`plan_retry` is the policy, a pure function of the failures so far. `RetryLoop` is the one loop that applies
it. Its subclasses decide where failures are stored and how to wait: `RetryingModel` uses a list and sleeps,
while the engine and workflow steps record events, so that they can be suspended during the delay.
"""

import asyncio
import math
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from neuron_core.models.base import Capabilities, ChatRequest, ErrorKind, Model, ModelError, ModelReply

_FIRST_DELAY_SECONDS = 0.5
_MAX_DELAY_SECONDS = 30.0

# Stored `ModelFailure` records, which may have extra keys that their caller added.
type _Failures = Sequence[Mapping[str, Any]]


class ModelFailure(TypedDict):
    """One failed attempt and the decision about it. It is the data of a `model_error` event.

    Attributes:
        model: The name of the model that failed.
        kind: The category of the error.
        error: The error's message.
        retry_in: The delay in seconds before the next attempt, or None if there is no next attempt.
        gave_up: Whether this model gets no further attempt.
    """

    model: str
    kind: ErrorKind
    error: str
    retry_in: float | None
    gave_up: bool


def plan_retry(
    model_name: str,
    error: ModelError,
    previous_failures: _Failures,
    remaining_seconds: float | None,
    max_retries: float = 5,
) -> ModelFailure:
    """Decide whether and when to retry a call that failed with `error`.

    Args:
        model_name: The name of the model that failed.
        error: The error of the latest attempt.
        previous_failures: This model's earlier failures of the same call.
        remaining_seconds: The time until this model's deadline, or None if it has no deadline.
        max_retries: The maximum number of retries. It is multiplied by four for a rate limit that comes with
            `retry_after`, if there is a deadline.

    Returns:
        The record of this failure, with the decision in `retry_in` and `gave_up`.
    """
    # A server that sends Retry-After is up, so it gets more retries and a delay that does not grow.
    has_retry_after = error.kind == "rate_limit" and bool(error.retry_after) and remaining_seconds is not None
    delay_seconds = round(compute_backoff(error, 1 if has_retry_after else len(previous_failures) + 1), 3)
    is_exhausted = len(previous_failures) >= max_retries * (4 if has_retry_after else 1)
    gave_up = (
        not error.retryable
        or is_exhausted
        or (remaining_seconds is not None and delay_seconds >= remaining_seconds)
    )
    return ModelFailure(
        model=model_name,
        kind=error.kind,
        error=str(error),
        retry_in=None if gave_up else delay_seconds,
        gave_up=gave_up,
    )


def compute_backoff(error: ModelError, failure_count: int) -> float:
    """Return the seconds to wait after `failure_count` consecutive failures, at least `error.retry_after`."""
    backoff = min(_FIRST_DELAY_SECONDS * 2.0 ** min(failure_count - 1, 16), _MAX_DELAY_SECONDS)
    # The jitter keeps calls that were rejected together from retrying together.
    return max(error.retry_after or 0.0, backoff * random.uniform(0.5, 1.0))


def sum_retry_delays(failures: _Failures) -> float:
    """Return the total delay, in seconds, that was planned after `failures`."""
    return sum(failure["retry_in"] or 0.0 for failure in failures)


def build_final_error(failures: _Failures) -> ModelError:
    """Return a non-retryable error that joins the last message of each model in `failures`."""
    final_failures = [failure for failure in failures if failure["gave_up"]]
    message = " The fallback failed too: ".join(failure["error"] for failure in final_failures)
    return ModelError(message, kind=final_failures[-1]["kind"], retryable=False)


class RetryLoop[Result](ABC):
    """The retry and fallback loop of one model call.

    In each method, `index` is the position of `model` among the models that `run` was given.
    """

    async def run(self, models: Iterable[Model]) -> Result:
        """Call each of `models` in turn, with retries, and return the first successful result.

        Raises:
            Exception: The one from `build_error`, if every model has failed permanently.
        """
        for index, model in enumerate(models):
            if not self.start_model(model, index):
                continue
            while True:
                try:
                    return await self.attempt_call(model, index)
                except ModelError as error:
                    last_error = error
                if (failure := await self.record_failure(model, index, last_error)) is None:
                    continue
                if failure["gave_up"]:
                    break
                if failure["retry_in"]:
                    await self.wait_before_retry(failure["retry_in"])
        raise self.build_error()

    @abstractmethod
    def start_model(self, model: Model, index: int) -> bool:
        """Prepare for the attempts on `model`. Return False to skip it, as when it has failed permanently."""

    @abstractmethod
    async def attempt_call(self, model: Model, index: int) -> Result:
        """Call `model` once and return the result, or raise `ModelError`."""

    @abstractmethod
    async def record_failure(self, model: Model, index: int, error: ModelError) -> ModelFailure | None:
        """Store and return the decision of `plan_retry` about `error`.

        Return None instead if the cause has been removed, to retry at once without counting a failure.
        """

    @abstractmethod
    async def wait_before_retry(self, delay_seconds: float) -> None:
        """Wait for `delay_seconds`, or raise an exception that suspends the caller for that long."""

    @abstractmethod
    def build_error(self) -> Exception:
        """Return the exception to raise when every model has failed permanently."""


class RetryingModel(Model):
    """A model wrapper that retries rate limits and outages, and then tries a fallback model.

    Use it outside an engine, which does its own retrying. The deadline prevents new attempts but does not
    cancel a running one: a slow reply is not an outage, and each model has its own timeout.

    Args:
        model: The model to try first.
        fallback: The model to try once `model` has failed permanently.
        deadline_seconds: How long to keep retrying each of the two models.
    """

    def __init__(self, model: Model, fallback: Model | None = None, *, deadline_seconds: float = 60) -> None:
        self.name = model.name
        self._models = [model] if fallback is None else [model, fallback]
        self._deadline_seconds = deadline_seconds

    async def capabilities(self) -> Capabilities:
        return await self._models[0].capabilities()

    async def chat(self, request: ChatRequest) -> ModelReply:
        return await _InMemoryRetryLoop(request, self._deadline_seconds).run(self._models)


class _InMemoryRetryLoop(RetryLoop[ModelReply]):
    """Keeps the failures in a list, sleeps between attempts, and limits retries by time alone."""

    def __init__(self, request: ChatRequest, deadline_seconds: float) -> None:
        self._request, self._deadline_seconds = request, deadline_seconds
        self._failures: list[ModelFailure] = []

    def start_model(self, model: Model, index: int) -> bool:
        self._first_failure_index = len(self._failures)
        self._deadline = time.monotonic() + self._deadline_seconds
        return True

    async def attempt_call(self, model: Model, index: int) -> ModelReply:
        return await model.chat(self._request)

    async def record_failure(self, model: Model, index: int, error: ModelError) -> ModelFailure:
        previous_failures = self._failures[self._first_failure_index :]
        failure = plan_retry(
            model.name, error, previous_failures, self._deadline - time.monotonic(), math.inf
        )
        self._failures.append(failure)
        self._last_error = error
        return failure

    async def wait_before_retry(self, delay_seconds: float) -> None:
        await asyncio.sleep(delay_seconds)

    def build_error(self) -> ModelError:
        # The last error keeps its class, `retryable` and `retry_after`, and gets both models' messages.
        self._last_error.args = build_final_error(self._failures).args
        return self._last_error
