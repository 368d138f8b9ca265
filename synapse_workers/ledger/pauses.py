"""Pauses and resumes workflows and roles. `lua/lib/flow_control.lua` holds the steps of a paused one."""

import os

from neuron_core.error_text import format_suggestion_or_choices
from neuron_core.errors import UsageError
from neuron_core.serialization.json_values import format_excerpt
from synapse_workers.ledger.fleet_status import Pause, read_pauses, read_workers
from synapse_workers.ledger.idempotency import IdempotencyKey, IdempotentRequest, build_key_reused_error
from synapse_workers.ledger.maintenance import read_nonempty_queues
from synapse_workers.ledger.projects import get_scoped_name
from synapse_workers.ledger.store import LedgerStore
from synapse_workers.ledger.versions import build_unknown_workflow_error, read_latest_version
from synapse_workers.workflow.definition import Workflow


def pause_workflow(
    store: LedgerStore, workflow: Workflow | str, role: str | None, idempotency_key: IdempotencyKey | None
) -> None:
    """Stop steps from starting. Running steps continue.

    Args:
        store: The ledger.
        workflow: The workflow, or its name.
        role: The role to pause, or None for the whole workflow.
        idempotency_key: Makes a repeated call do nothing.

    Raises:
        UsageError: The fleet knows no such workflow or role. A misspelled pause would appear to succeed.
    """
    name = workflow if isinstance(workflow, str) else workflow.name
    definition = read_latest_version(store, workflow) if isinstance(workflow, str) else workflow
    # Runs on other versions may have other roles, which the queue names "WORKFLOW.ROLE[@HOST]" reveal.
    queues = [
        *read_nonempty_queues(store),
        *(queue for worker in read_workers(store) for queue in worker.queues),
    ]
    topics = [queue.partition("@")[0].partition(".") for queue in queues if "._" not in queue]
    role_names = {
        *(definition.roles if definition else ()),
        *(role_name for workflow_name, _, role_name in topics if workflow_name == name),
    }
    if not role_names:
        raise build_unknown_workflow_error(store, name)
    if role is not None and role not in role_names:
        hint = format_suggestion_or_choices(role, sorted(role_names))
        raise UsageError(f"{name} has no role {format_excerpt(role, 100)}. {hint}")
    name = get_scoped_name(store, workflow)
    request = IdempotentRequest.from_key(idempotency_key, "pause", name, role)
    _update_pauses(store, name, request, pause_name=f"{name}.{role}" if role else name)


def resume_workflow(
    store: LedgerStore, workflow: Workflow | str, role: str | None, idempotency_key: IdempotencyKey | None
) -> list[Pause]:
    """End the pause of `role`, or every pause of `workflow` and its roles if `role` is None.

    Returns:
        The pauses that ended. It is empty for a repeat with the same `idempotency_key`.
    """
    workflow_name = get_scoped_name(store, workflow)
    pauses = [
        pause
        for pause in read_pauses(store)
        if pause.workflow == workflow_name and role in (None, pause.role)
    ]
    request = IdempotentRequest.from_key(idempotency_key, "resume", workflow_name, role)
    resume_names = [pause.name for pause in pauses]
    if not _update_pauses(store, workflow_name, request, resume_names=resume_names):
        return []
    return [pause.model_copy(update={"workflow": workflow_name.rpartition("/")[2]}) for pause in pauses]


def _update_pauses(
    store: LedgerStore, workflow_name: str, request: IdempotentRequest, **args: object
) -> bool:
    """Run `lua/update_pauses.lua`, and return False if an earlier call has already applied `request`."""
    call_id = os.urandom(8).hex()
    first_call_id = store.run_script(
        "update_pauses",
        {**request.build_script_args(workflow_name), "call_id": call_id, **args},
        wait_for_replica=True,
    )
    if first_call_id == "key_reused":
        raise build_key_reused_error(f"another request to {workflow_name}")
    return bool(first_call_id == call_id)
