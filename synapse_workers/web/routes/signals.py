"""The routes that deliver a signal, an external event, to its step, and that discard buffered signals."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from synapse_workers.errors import InvalidInput
from synapse_workers.web.auth import require_permissions
from synapse_workers.web.request_body import RawBody, describe_request_body, parse_json_body
from synapse_workers.web.routes.common import IdempotencyKey, describe_error_responses
from synapse_workers.web.routes.request_validation import REJECT_UNKNOWN_PARAMETERS
from synapse_workers.web.workflow_service import WorkflowService


class Delivery(BaseModel):
    """The result of sending a signal."""

    run_id: str | None = Field(
        description="The run that received the signal. Null if the signal is buffered."
    )


class DiscardResult(BaseModel):
    """The result of discarding buffered signals."""

    discarded: int = Field(description="The number of signals that this request deleted.")


def create_router(service: WorkflowService) -> APIRouter:
    """Create the signal routes for the workflows of `service`."""
    router = APIRouter()

    @router.post(
        "/{name}/signals/{signal}",
        status_code=202,
        dependencies=[require_permissions("start"), REJECT_UNKNOWN_PARAMETERS],
        responses=describe_error_responses(404, 413, 422, 429),
        openapi_extra=describe_request_body({"description": "The signal's data.", "examples": [{}]}),
    )
    def send_signal(
        name: str,
        signal: str,
        key: Annotated[str, Query(description="The correlation key: the value of the wait's `key`.")],
        body: RawBody,
        idempotency_key: IdempotencyKey = None,
    ) -> Delivery:
        """Wake the step that waits for this signal and key, or start a run if its wait has `starts`."""
        workflow, data = service.get_workflow(name), parse_json_body(body)
        return Delivery(run_id=service.client.signal(workflow, signal, key, data, idempotency_key))

    @router.post(
        "/{name}/signals/{signal}/discard",
        dependencies=[require_permissions("operate"), REJECT_UNKNOWN_PARAMETERS],
        responses=describe_error_responses(404, 422),
    )
    def discard_signals(
        name: str,
        signal: str,
        key: Annotated[str | None, Query(description="The correlation key of the signals.")] = None,
        all_keys: Annotated[bool, Query(description="Selects the signals with any key.")] = False,
        idempotency_key: IdempotencyKey = None,
    ) -> DiscardResult:
        """Delete the buffered signals with this name and key."""
        workflow = service.get_workflow(name)
        if all_keys == (key is not None):
            raise InvalidInput('Pass either "key" or "all_keys=true".')
        count = service.client.discard_signals(workflow, signal, key, idempotency_key=idempotency_key)
        return DiscardResult(discarded=count)

    return router
