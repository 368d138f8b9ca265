"""The handler of a wait role (`wait = {...}`), which waits for signals with a key, or for a timer.

The handler suspends the step with a subscription, and the ledger resumes it with `signal` or `time_up`
events. The ledger and the checker share the pure functions in this module.
"""

import math
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from neuron_core.conditions import parse_expression
from neuron_core.schema.pydantic_models import (
    SchemaMismatchError,
    validate_and_normalize,
    validate_without_coercion,
)
from neuron_core.serialization.dates import parse_datetime
from neuron_core.serialization.json_values import format_excerpt
from synapse_workers.errors import InvalidInput
from synapse_workers.payloads import Payload
from synapse_workers.roles.base import RoleHandler
from synapse_workers.roles.context import StepContext
from synapse_workers.step_control import StepFailedError, SuspendStep, WaitRequest, WorkResult
from synapse_workers.workflow.wait_config import WaitConfig

_MAX_KEY_LENGTH = 500


class WaitHandler(RoleHandler):
    """Passes the payload through once the wait is over, adding each signal's data under its name."""

    async def run_work(self, context: StepContext) -> WorkResult:
        wait, payload = self.role.wait, context.payload
        assert wait
        if not wait.signals:
            if any(event.type == "time_up" for event in context.history):
                return WorkResult("done", payload, written_fields=())
            raise SuspendStep(WaitRequest(listen=_build_timer(wait, payload)))
        result = build_wait_result(wait, payload, _collect_signals(wait, context))
        # After a manual retry the step waits again, except if a `wait.starts` window has timed out: it would
        # join old signals with new ones.
        events = context.history if wait.starts else context.events_since_retry
        if result.outcome != "timeout" or any(event.type == "time_up" for event in events):
            return result
        key = parse_expression(wait.key).evaluate(payload) if wait.key else context.run_id
        raise SuspendStep(
            WaitRequest(listen=build_subscription(wait, normalize_signal_key(key), result.output["missing"]))
        )


def _collect_signals(wait: WaitConfig, context: StepContext) -> Payload:
    """Return the validated data of each received signal, by name.

    An invalid signal fails the step. After a manual retry it is omitted, so the step waits for another.

    Raises:
        InvalidInput: A signal is invalid, and the run has not been retried since that was reported.
    """
    signals: dict[str, Payload] = {}
    refused_names: set[str] = set()
    refused_before_retry: set[str] = set()
    for event in context.history:
        if event.type == "signal":
            signals[event.data["name"]] = event.data
            refused_names.discard(event.data["name"])
            refused_before_retry.discard(event.data["name"])
        elif event.type == "signal_refused":
            refused_names.add(event.data["name"])
        elif event.type == "step_retried":
            refused_before_retry |= refused_names
    received, error_messages = {}, []
    for name, signal in signals.items():
        try:
            # Validated again, since the run may be pinned to a version other than the one that the sender
            # validated against.
            received[name] = validate_signal_data(
                wait,
                name,
                signal["data"],
                validate_and_normalize if signal.get("raw") else validate_without_coercion,
            )
        except InvalidInput as error:
            if name not in refused_names:
                context.add_event("signal_refused", {"name": name, "reason": str(error)})
            if name not in refused_before_retry:
                error_messages.append(str(error))
    if error_messages:
        raise InvalidInput("; ".join(error_messages))
    return received


def build_wait_result(wait: WaitConfig, payload: Payload, received: Payload) -> WorkResult:
    """Return the result of `wait` on `payload` if no signals arrive other than `received`, given by name."""
    output = {**payload, **{name: received[name] for name in wait.signals if name in received}}
    missing = [name for name in wait.signals if name not in received]
    if received and (wait.any or not missing):
        return WorkResult(
            next(iter(received)) if wait.any else "done", output, written_fields=tuple(received)
        )
    reason = f"it did not get {_describe_signals(missing, wait.any)} in time"
    return WorkResult(
        "timeout", {**output, "missing": missing}, reason, written_fields=(*received, "missing")
    )


def validate_signal_data(
    wait: WaitConfig, name: str, data: Any, validator: Callable[[Payload, Any], Any]
) -> Any:
    """Validate `data` with `validator` against the schema, if any, of the signal `name` in `wait`.

    Raises:
        InvalidInput: If `data` does not match the schema.
    """
    try:
        return validator(schema, data) if (schema := wait.signals[name]) else data
    except SchemaMismatchError as error:
        raise InvalidInput(f'The signal "{name}" does not fit its schema: {error}') from None


def normalize_signal_key(key: object) -> str:
    """Return `key` as a string, so that the number 1042 in a payload matches "1042" in a URL.

    Raises:
        InvalidInput: If `key` is not a string or a number, or is empty or too long.
    """
    if isinstance(key, float | Decimal) and math.isfinite(key) and key == int(key):
        key = int(key)
    if isinstance(key, bool) or not isinstance(key, str | int | float | Decimal):
        raise InvalidInput(f"a signal's key must be text or a number, not {format_excerpt(key, 60)}.")
    if not 0 < len(text := str(key)) <= _MAX_KEY_LENGTH:
        raise InvalidInput(f"a signal's key must have 1 to {_MAX_KEY_LENGTH} characters, not {len(text):,}.")
    return text.encode(errors="replace").decode()


def build_subscription(wait: WaitConfig, key: str, missing: list[str]) -> Payload:
    """Return the `WaitRequest.listen` value that subscribes to the `missing` signals of `wait` with `key`."""
    description = _describe_signals(list(wait.signals), wait.any)
    return {
        "signals": list(wait.signals),
        "missing": missing,
        "key": key,
        "any": wait.any,
        "starts": wait.starts,
        "timeout": round(wait.timeout * 1000),
        "reason": f"{description} with the key {format_excerpt(key, 100)}",
    }


def evaluate_deadline(wait: WaitConfig, payload: Payload) -> datetime:
    """Return the UTC time that `wait.until` gives on `payload`. A time without an offset is taken as UTC.

    Raises:
        EvaluationError: If the expression cannot be evaluated.
        StepFailedError: If its value is not an ISO 8601 time.
    """
    value = parse_expression(wait.until or "").evaluate(payload)
    try:
        deadline = parse_datetime(value)
        return deadline.astimezone(UTC) if deadline.tzinfo else deadline.replace(tzinfo=UTC)
    except TypeError, ValueError, OverflowError:
        raise StepFailedError(
            f'until needs an ISO 8601 time such as "2030-01-31T09:00:00+01:00", but {wait.until} is '
            f"{format_excerpt(value, 60)}."
        ) from None


def _build_timer(wait: WaitConfig, payload: Payload) -> Payload:
    if wait.length:
        return {"missing": [], "timeout": round(wait.length * 1000), "reason": "its timer"}
    deadline = evaluate_deadline(wait, payload)
    # Lua's JSON encoder keeps 14 digits, which in milliseconds reach the year 5000.
    deadline_ms = min(max(round(deadline.timestamp() * 1000), 0), 10**14 - 1)
    return {"missing": [], "due": deadline_ms, "reason": f"the time {deadline:%Y-%m-%d %H:%M:%S} UTC"}


def _describe_signals(names: list[str], is_any: bool) -> str:
    if len(names) == 1:
        return f"the signal {names[0]}"
    return f"the signals {', '.join(names[:-1])} {'or' if is_any else 'and'} {names[-1]}"
