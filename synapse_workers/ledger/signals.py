"""Sends signals, which `lua/send_signal.lua` delivers or buffers, and discards buffered signals."""

import functools
import math
from itertools import batched

from neuron_core.error_text import format_suggestion_or_choices
from neuron_core.errors import UsageError
from neuron_core.schema.idempotence import contains_model_instance
from neuron_core.schema.pydantic_models import has_unbound_models, validate_and_normalize
from neuron_core.serialization.json_values import MAX_BYTES, NotJsonError, copy_as_json, format_excerpt
from synapse_workers.errors import FleetFull, InvalidInput, UnknownSignalError
from synapse_workers.ledger.commands import build_new_run, run_admission_script
from synapse_workers.ledger.idempotency import (
    IdempotencyKey,
    IdempotentRequest,
    UserScopedKey,
    build_key_reused_error,
    compute_input_fingerprint,
)
from synapse_workers.ledger.projects import get_scoped_name
from synapse_workers.ledger.store import LedgerStore, compute_digest, to_milliseconds
from synapse_workers.ledger.versions import resolve_workflow
from synapse_workers.payloads import Payload, decode_json, encode_json, serialize_payload
from synapse_workers.roles.wait import build_subscription, normalize_signal_key, validate_signal_data
from synapse_workers.settings import Settings
from synapse_workers.workflow.definition import Workflow

# The limit for each combination of signal name and key.
_MAX_BUFFERED_SIGNALS = 100
# Without an idempotency key, a signal is deduplicated only for as long as the client may be resending it.
_DEDUPLICATION_SECONDS = 900
_DISCARD_BATCH_SIZE = 100


def send_signal(
    store: LedgerStore,
    settings: Settings,
    workflow: Workflow | str,
    name: str,
    key: object,
    data: object,
    idempotency_key: IdempotencyKey | None,
) -> str | None:
    """Send a signal to the step that waits for it.

    If no step waits, the signal starts a run if its wait role has `starts`, and is buffered otherwise.

    Args:
        store: The ledger.
        settings: Supplies the default retention and the backlog limit.
        workflow: The workflow, or its name. The wait role may be in one of its child workflows.
        name: The signal's name.
        key: The correlation key, which selects the run.
        data: The signal's payload, or None for an empty one.
        idempotency_key: Makes a repeated call do nothing.

    Returns:
        The id of the run that consumed the signal, or None if it was buffered.

    Raises:
        UnknownSignalError: No role waits for `name`.
        UsageError: The workflow is unknown, several of its children wait for `name`, or
            `idempotency_key` is invalid or was used for this signal with different data.
        InvalidInput: `key` or `data` is invalid.
        FleetFull: A limit on buffered signals, the backlog or memory has been reached.
    """
    workflow, key = _find_receiver(resolve_workflow(store, workflow), name), normalize_signal_key(key)
    waits = {role: wait for role, wait in workflow.waits.items() if name in wait.signals}
    original_data = data
    try:
        data = copy_as_json({} if data is None else data, MAX_BYTES, convert=True, decimals_as_numbers=True)
    except NotJsonError as error:
        raise InvalidInput(f"The signal's data is refused: {error}.") from None
    is_validated = contains_model_instance(original_data)
    for wait in waits.values():
        data = validate_signal_data(
            wait, name, data, functools.partial(validate_and_normalize, may_be_validated=is_validated)
        )
    # In both durations, infinity means no expiry.
    buffer_ttl_seconds = max(wait.keep or math.inf for wait in waits.values())
    deduplication_seconds = (
        _DEDUPLICATION_SECONDS
        if idempotency_key is None
        else max(
            workflow.retention or settings.retention or math.inf, *(wait.keep or 0 for wait in waits.values())
        )
    )
    request, scoped_name = IdempotentRequest.from_key(idempotency_key), get_scoped_name(store, workflow)
    key_value = idempotency_key.text if isinstance(idempotency_key, UserScopedKey) else idempotency_key
    legacy_key_value = key_value if isinstance(key_value, int | float) else str(key_value)
    legacy_token = compute_digest(encode_json([scoped_name, name, key, legacy_key_value]))
    args: Payload = {
        "workflow": scoped_name,
        "name": name,
        "key": key,
        "request_key": f"synapse:request:{scoped_name}:{name}:{compute_digest(key)}:{request.token}",
        "legacy_request_key": None if idempotency_key is None else f"synapse:signalled:{legacy_token}",
        "fingerprint": compute_input_fingerprint({} if original_data is None else original_data, data),
        "deduplication_ms": _to_ttl_ms(deduplication_seconds),
        "buffer_ttl_ms": _to_ttl_ms(buffer_ttl_seconds),
        "max_buffered": _MAX_BUFFERED_SIGNALS,
        "max_keys": settings.max_backlog,
        "supports_info": store.supports_info,
    }
    signal = {"name": name, "key": key, "data": data}
    # A workflow read from Redis has no pydantic classes, so "raw" asks a worker to run their validators.
    if not is_validated and any(has_unbound_models(wait.signals[name]) for wait in waits.values()):
        signal["raw"] = True
    texts = [encode_json({"type": "signal", "data": signal})]
    for role, wait in waits.items():
        if wait.starts:
            texts.append(
                serialize_payload({"key": key}, workflow.input, "The input of the run that the signal starts")
            )
            args["start"] = {
                "new_run": build_new_run(store, settings, workflow, decode_json(texts[1]), texts[1]),
                "role": role,
                "subscription": build_subscription(wait, key, list(wait.signals)),
            }
    result_code, value = run_admission_script(
        workflow,
        lambda *definition: store.run_script("send_signal", args, *texts, *definition, wait_for_replica=True),
        "signal",
    )
    if result_code == "key_reused":
        raise build_key_reused_error(f'a "{name}" signal with the same key and different data')
    if result_code != "accepted":
        counted = f'"{name}" signals with this key' if result_code == "buffer_full" else "keys with signals"
        raise FleetFull(
            f"The signal was refused: {value:,} {counted} are kept already, and no step has taken them. "
            "List them with `synapse status`, and delete them with `synapse discard`."
        )
    return str(value) or None


def discard_signals(
    store: LedgerStore,
    workflow: Workflow | str,
    name: str,
    key: object,
    idempotency_key: IdempotencyKey | None,
) -> int:
    """Delete the buffered signals `name` of `workflow` with `key`, or with any key if it is None.

    Returns:
        The number of signals that this call deleted.

    Raises:
        UnknownSignalError: No role waits for `name`, and no such signal is buffered.
        UsageError: The workflow is unknown, or `idempotency_key` was used for other signals.
    """
    workflow, key = resolve_workflow(store, workflow), None if key is None else normalize_signal_key(key)
    # A signal can stay buffered after its role has been removed from the workflow.
    subjects = _list_subjects(store, workflow, name, key) or _list_subjects(
        store, _find_receiver(workflow, name), name, key
    )
    token = IdempotentRequest.from_key(idempotency_key).token
    args = {
        "request_key": f"synapse:request:discard:{get_scoped_name(store, workflow)}:{token}",
        "fingerprint": compute_digest(encode_json([name, key])),
        "deduplication_ms": _to_ttl_ms(_DEDUPLICATION_SECONDS if idempotency_key is None else math.inf),
    }
    discarded_count = 0
    for batch in list(batched(subjects, _DISCARD_BATCH_SIZE, strict=False)) or [()]:
        result = store.run_script("discard_signals", {**args, "subjects": list(batch)}, wait_for_replica=True)
        if result == "key_reused":
            raise build_key_reused_error("a request to discard other signals")
        discarded_count += result
    return discarded_count


def _list_subjects(store: LedgerStore, workflow: Workflow, name: str, key: str | None) -> list[str]:
    """Return the subjects of the buffers for the signal `name` with `key`, or with any key if it is None."""
    prefix = f"signal:{get_scoped_name(store, workflow)}:{name}:"
    if key is not None:
        is_buffered = store.call_with_retry(lambda: store.redis.exists(f"synapse:mail:{prefix}{key}"))
        return [prefix + key] if is_buffered else []
    entries = store.call_with_retry(lambda: dict(store.redis.zscan_iter("synapse:mailboxes", count=1000)))
    return [subject for subject in entries if subject.startswith(prefix)]


def _to_ttl_ms(seconds: float) -> int | None:
    return None if math.isinf(seconds) else max(to_milliseconds(seconds), 1)


def _find_receiver(workflow: Workflow, name: str) -> Workflow:
    """Return `workflow` if it waits for the signal `name`, or else its one descendant that does."""
    signals_by_workflow = {
        member.name: {signal for wait in member.waits.values() for signal in wait.signals}
        for member in workflow.workflow_tree.values()
    }
    receivers = (
        [workflow.name]
        if name in signals_by_workflow[workflow.name]
        else [member_name for member_name, signals in signals_by_workflow.items() if name in signals]
    )
    if len(receivers) > 1:
        raise UsageError(f'{" and ".join(receivers)} each wait for "{name}". Send it to one of them.')
    if not receivers:
        hint = format_suggestion_or_choices(name, sorted(set().union(*signals_by_workflow.values())))
        raise UnknownSignalError(
            f"No role of {workflow.name} waits for a signal {format_excerpt(name, 100)}. {hint}".strip()
        )
    return workflow.workflow_tree[receivers[0]]
