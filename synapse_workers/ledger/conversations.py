"""Reads and deletes the conversations of roles with `memory`. `lua/commit_steps.lua` appends to them."""

from neuron_core import Exchange
from neuron_core.error_text import format_suggestion_or_choices
from neuron_core.errors import UsageError
from neuron_core.serialization.json_values import format_excerpt
from synapse_workers.ledger.idempotency import IdempotencyKey, IdempotentRequest, build_key_reused_error
from synapse_workers.ledger.projects import get_project_scope, get_scoped_name
from synapse_workers.ledger.store import LedgerStore
from synapse_workers.ledger.targets import get_conversation_name
from synapse_workers.ledger.versions import resolve_workflow
from synapse_workers.payloads import decode_json
from synapse_workers.workflow.definition import Workflow


def read_exchange_texts(store: LedgerStore, conversation_name: str) -> list[str]:
    """Return the exchanges of `conversation_name` as JSON text, oldest first."""
    key = f"synapse:memory:{conversation_name}"
    return list(store.call_with_retry(lambda: store.redis.lrange(key, 0, -1)))


def read_conversation(store: LedgerStore, workflow: Workflow | str, role: str, key: object) -> list[Exchange]:
    """Return the exchanges, oldest first, that `role` of `workflow` has stored for the memory `key`.

    Raises:
        UsageError: The workflow is unknown, or has no such role with `memory`.
    """
    conversation_name = _resolve_conversation_name(store, workflow, role, key)
    return [Exchange(**decode_json(text)) for text in read_exchange_texts(store, conversation_name)]


def delete_conversation(
    store: LedgerStore,
    workflow: Workflow | str,
    role: str,
    key: object,
    idempotency_key: IdempotencyKey | None,
) -> int:
    """Delete the conversation that `role` of `workflow` has stored for the memory `key`.

    Returns:
        The number of exchanges deleted. A repeat with the same `idempotency_key` returns the same number, and
        deletes nothing.

    Raises:
        UsageError: The workflow is unknown, or has no such role with `memory`.
    """
    definition = resolve_workflow(store, workflow)
    conversation_name = _resolve_conversation_name(store, definition, role, key)
    request = IdempotentRequest.from_key(idempotency_key, "forget", conversation_name)
    args = {
        "conversation_name": conversation_name,
        **request.build_script_args(get_scoped_name(store, definition)),
    }
    if (reply := store.run_script("delete_conversation", args, wait_for_replica=True)) == "key_reused":
        raise build_key_reused_error(f"another request to {definition.name}")
    return int(reply)


def _resolve_conversation_name(store: LedgerStore, workflow: Workflow | str, role: str, key: object) -> str:
    """Validate the names, since deleting under a misspelled one would appear to succeed."""
    definition = resolve_workflow(store, workflow)
    if role not in (role_names := [name for name, config in definition.roles.items() if config.memory]):
        raise UsageError(
            f"{definition.name} has no role {format_excerpt(role, 100)} with memory. "
            f"{format_suggestion_or_choices(role, role_names)}"
        )
    return get_project_scope(store, definition) + get_conversation_name(definition, role, key)
