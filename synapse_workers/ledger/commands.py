"""The changes that a client can request: submit, cancel, retry, and record an approval decision.

Each is one idempotent Lua script, so it takes effect once however often it is sent. Each also waits for a
replica, if there is one, and raises `RedisUnavailable` if Redis stays unreachable.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel

from synapse_workers.errors import FleetFull, NewerFormatError, NotAssignee, UnknownRun, WrongState
from synapse_workers.ledger.blobs import BlobExtractor
from synapse_workers.ledger.idempotency import (
    IdempotencyKey,
    IdempotentRequest,
    build_key_reused_error,
    compute_fingerprint,
    compute_input_fingerprint,
    parse_idempotency_key,
)
from synapse_workers.ledger.projects import get_project_scope, get_scoped_name, is_embedded_url
from synapse_workers.ledger.records import StepRecord
from synapse_workers.ledger.store import LedgerStore, compute_digest, is_run_id, to_milliseconds
from synapse_workers.ledger.targets import build_target
from synapse_workers.payloads import Payload, decode_json, encode_json, serialize_payload
from synapse_workers.redaction import redact_record
from synapse_workers.run_filters import evaluate_labels
from synapse_workers.settings import Settings
from synapse_workers.workflow.definition import Workflow

# The estimated Redis memory for a step's record, events and message, excluding its payload.
_STEP_OVERHEAD_BYTES = 1500


class RunMigration(NamedTuple):
    """A plan to move a failed run to another version of its workflow.

    Attributes:
        run_id: The run.
        target_workflow: The version to move it to.
        expected_event_count: The run's event count when the plan was made. The retry is rejected if it has
            changed (optimistic concurrency control).
        step_placements: By step number, the new queue, pool, timeouts and flow controls of each step for
            which the versions differ.
    """

    run_id: str
    target_workflow: Workflow
    expected_event_count: int
    step_placements: dict[int, Payload]


def build_new_run(
    store: LedgerStore, settings: Settings, workflow: Workflow, payload: Payload, payload_json: str
) -> Payload:
    """Build the `new_run` argument of `start_run` and `check_admission` in the Lua scripts.

    Args:
        store: The ledger.
        settings: Supplies the default retention and the backlog limit.
        workflow: The workflow to run.
        payload: The validated input.
        payload_json: `payload` as JSON text.

    Returns:
        A random run `id`, the initial `header` (see `lua/prelude.lua`), the entry steps as `targets`, and
        the inputs of admission control.
    """
    header: Payload = {
        "workflow": workflow.name,
        "version": workflow.version,
        "room": len(workflow.roles) * (_STEP_OVERHEAD_BYTES + len(payload_json)),
    }
    if retention := workflow.retention or settings.retention:
        header["retention"] = to_milliseconds(retention)
    if labels := evaluate_labels(workflow.labels, payload):
        header["labels"] = labels
    if is_embedded_url(store.url) or not settings.redis_url:
        # The embedded Redis serves all of a user's projects, so the directory identifies the project. In a
        # fleet, each machine may have the files at a different path.
        header["folder"] = workflow.directory
    if scope := get_project_scope(store, workflow):
        header["scope"] = scope
    return {
        "id": os.urandom(10).hex(),
        "header": header,
        "targets": [build_target(workflow, role_name, payload, {}) for role_name in workflow.entry_roles],
        "input_bytes": len(payload_json),
        "max_backlog": settings.max_backlog,
        "supports_info": store.supports_info,
    }


def submit_run(
    store: LedgerStore,
    settings: Settings,
    workflow: Workflow,
    payload: Payload | BaseModel,
    idempotency_key: IdempotencyKey | None = None,
    traceparent: str | None = None,
) -> str:
    """Validate `payload` and start a run of `workflow` with it.

    Args:
        store: The ledger.
        settings: Supplies the default retention and the backlog limit.
        workflow: The workflow to run.
        payload: The run's input.
        idempotency_key: If a stored run of this workflow has the same key, no new run starts.
        traceparent: The W3C trace context of the caller.

    Returns:
        The id of the new run, or of the existing run with that key.

    Raises:
        InvalidInput: `payload` does not match the workflow's input schema.
        FleetFull: Admission control rejected the run.
        UsageError: `idempotency_key` is invalid, or started a run with a different input.
    """
    input_json = serialize_payload(payload, workflow.input, "The input")
    new_run = build_new_run(store, settings, workflow, decode_json(input_json), input_json)
    if idempotency_key is not None:
        key = parse_idempotency_key(idempotency_key)
        key_prefix = f"synapse:once:{get_scoped_name(store, workflow)}:"
        new_run["header"]["once"] = key_prefix + key.token
        new_run["legacy_once"] = key_prefix + compute_digest(key.text)
        new_run["fingerprint"] = compute_input_fingerprint(payload, decode_json(input_json))
    extractor = BlobExtractor()
    input_json = extractor.extract_blobs(input_json)
    new_run["blobs"] = extractor.blobs
    if traceparent:
        new_run["header"]["trace"] = traceparent
    result_code, run_id = run_admission_script(
        workflow,
        lambda *definition: store.run_script(
            "submit_run", new_run, input_json, *definition, wait_for_replica=True
        ),
    )
    if result_code == "key_reused":
        raise build_key_reused_error(f"run {run_id}, which has a different input")
    return str(run_id)


def run_admission_script(
    workflow: Workflow, run_script: Callable[..., Any], request_kind: str = "run"
) -> tuple[str, Any]:
    """Run a script that may start a run, and handle the rejections of `lua/lib/admission.lua`.

    Args:
        workflow: The workflow of the run.
        run_script: Runs the script. It is called without arguments, and again with the workflow's definition
            if Redis lacks that.
        request_kind: What to call the request in error messages.

    Returns:
        The script's result code and value.

    Raises:
        FleetFull: The backlog or Redis's memory is at its limit.
    """
    result_code, value = run_script()
    if result_code == "definition_missing":
        result_code, value = run_script(workflow.stored_json)
    if result_code == "backlog_full":
        raise FleetFull(
            f"The {request_kind} was refused: the backlog is at its limit of {value:,} runs. "
            "Try again later, add workers, or raise SYNAPSE_MAX_BACKLOG."
        )
    if result_code == "memory_full":
        raise FleetFull(
            f"The {request_kind} was refused: Redis is near its memory limit, and the remaining memory is "
            "reserved for accepted runs. Try again later, raise maxmemory, or set SYNAPSE_RETENTION."
        )
    return result_code, value


def cancel_run(store: LedgerStore, run_id: str, idempotency_key: IdempotencyKey | None = None) -> None:
    """Cancel run `run_id` and its children. Cancelling a cancelled run does nothing.

    Raises:
        UnknownRun: The run does not exist.
        WrongState: The run has completed or failed.
        UsageError: `idempotency_key` was used for a different request on this run.
    """
    request = IdempotentRequest.from_key(idempotency_key, "cancel")
    if status := apply_run_request(store, "cancel_run", run_id, request):
        raise WrongState(f"Run {run_id} cannot be cancelled: it has already {status}.")


def retry_run(
    store: LedgerStore,
    run_id: str,
    idempotency_key: IdempotencyKey | None = None,
    migrations: Sequence[RunMigration] = (),
    as_of: float | None = None,
    *,
    latest: bool = False,
) -> None:
    """Reopen a failed run at its failed and halted steps.

    Args:
        store: The ledger.
        run_id: The run. A child run is reopened through its root run.
        idempotency_key: Makes a repeated call do nothing.
        migrations: Moves to other workflow versions, which are applied first.
        as_of: A Unix time. If given, a run that has been retried since then is left unchanged.
        latest: Whether the caller asked for the latest version, which is a different request.

    Raises:
        UnknownRun: The run does not exist.
        WrongState: The run has no failed step, its parent has handled the failure, or it has changed since
            `migrations` were planned.
        UsageError: `idempotency_key` was used for a different request on this run.
    """
    definitions = {
        migration.target_workflow.version: migration.target_workflow.stored_json for migration in migrations
    }
    args = {
        "as_of_ms": as_of and int(as_of * 1000),
        "versions": list(definitions),
        "migrations": [
            {
                "run_id": migration.run_id,
                "target_version": migration.target_workflow.version,
                "expected_event_count": migration.expected_event_count,
                "step_placements": migration.step_placements,
            }
            for migration in migrations
        ],
    }
    request = IdempotentRequest.from_key(idempotency_key, "retry")
    request = request._replace(fingerprint=compute_fingerprint(["retry", latest]))
    rejection = apply_run_request(store, "retry_run", run_id, request, args, *definitions.values())
    if rejection == "concurrent_change":
        raise WrongState(f"Run {run_id} changed while it was being moved to the latest version. Try again.")
    if rejection == "handled_by_parent":
        raise WrongState(
            f"Run {run_id} cannot be retried: its parent has handled its failure, and may have undone the "
            "related work. Retry the parent if that has failed, or start a new run."
        )
    if rejection:
        raise WrongState(f"Run {run_id} is {rejection}. Only a run with a failed step can be retried.")


def record_decision(
    store: LedgerStore,
    run_id: str,
    request: IdempotentRequest,
    step: StepRecord,
    decision: Payload,
    displayed_decision: Payload | None = None,
) -> None:
    """Record a decision on an approval question, and resume its step.

    Args:
        store: The ledger.
        run_id: The run.
        request: Makes a repeated call do nothing.
        step: The step as the caller read it. The decision applies only to the question pending then.
        decision: The data of the "decided" event, including who decided (`by`) and for which `assignee`.
        displayed_decision: `decision`, with the reviewed values as the worker redacted them.

    Raises:
        UnknownRun: The run does not exist.
        NotAssignee: The same user has decided for a different assignee in this tree of runs.
        WrongState: That question is no longer pending.
    """
    user_name, assignee = decision["by"], decision["assignee"]
    args = {
        "step_number": step.number,
        "question_id": step.question_id,
        "decider": assignee and user_name,
        "assignee": assignee,
    }
    event_json = encode_json(
        redact_record(
            {"type": "decided", "data": decision}, "data", displayed={"data": displayed_decision or decision}
        )
    )
    rejection = apply_run_request(store, "record_decision", run_id, request, args, event_json)
    if rejection == "decider_conflict":
        raise NotAssignee(
            f"{user_name} has answered another approval of this run, its parents or its children, for "
            f"another assignee. Someone else must answer for {assignee}."
        )
    if rejection:
        raise WrongState(f"Step {step.number} of run {run_id} is no longer waiting for that answer.")


def apply_run_request(
    store: LedgerStore,
    script_name: str,
    run_id: str,
    request: IdempotentRequest,
    args: Payload | None = None,
    *texts: str,
) -> str | None:
    """Run a script that changes one run through `lua/lib/idempotency.lua`.

    Args:
        store: The ledger.
        script_name: The script.
        run_id: The run.
        request: If the run has already applied this, the script changes nothing.
        args: The script's other arguments.
        *texts: Its ARGV[2...].

    Returns:
        None on success, or else the script's own rejection code.

    Raises:
        UnknownRun: The run does not exist.
        NewerFormatError: A newer release stored the run.
        UsageError: The request's token was used for a different request on this run.
    """
    args = {
        "run_id": run_id,
        "request_token": request.token,
        "fingerprint": request.fingerprint,
        "legacy_token": request.legacy_token,
        "legacy_fingerprint": request.legacy_fingerprint,
        **(args or {}),
    }
    reply = (
        store.run_script(script_name, args, *texts, wait_for_replica=True)
        if is_run_id(run_id)
        else "unknown_run"
    )
    if reply == "unknown_run":
        raise UnknownRun.from_run_id(run_id)
    if reply == "newer_format":
        raise NewerFormatError.from_run_id(run_id)
    if reply == "key_reused":
        raise build_key_reused_error(f"another request on run {run_id}")
    return None if reply == "done" else str(reply)
