"""The routes that read and delete the stored conversations of roles with `memory`."""

from typing import Annotated

from fastapi import APIRouter, Query

from neuron_core import Exchange
from synapse_workers.web.auth import require_permissions
from synapse_workers.web.routes.common import READ_DEPENDENCIES, IdempotencyKey, describe_error_responses
from synapse_workers.web.routes.request_validation import REJECT_UNKNOWN_PARAMETERS
from synapse_workers.web.workflow_service import WorkflowService

ConversationKey = Annotated[str, Query(min_length=1, description="The value of the role's `memory`.")]


def create_router(service: WorkflowService) -> APIRouter:
    """Create the conversation routes for the workflows of `service`."""
    router = APIRouter(prefix="/{name}/memory", responses=describe_error_responses(404, 422))

    @router.get("/{role}", dependencies=READ_DEPENDENCIES)
    def get_conversation(name: str, role: str, key: ConversationKey) -> list[Exchange]:
        """Return the turns that the role has stored for `key`, oldest first."""
        return service.client.memory(service.get_workflow(name), role, key)

    @router.delete(
        "/{role}", status_code=204, dependencies=[require_permissions("operate"), REJECT_UNKNOWN_PARAMETERS]
    )
    def forget_conversation(
        name: str, role: str, key: ConversationKey, idempotency_key: IdempotencyKey = None
    ) -> None:
        """Delete the turns that the role has stored for `key`. Their runs remain until they expire."""
        service.client.forget(service.get_workflow(name), role, key, idempotency_key=idempotency_key)

    return router
