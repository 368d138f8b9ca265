"""The routes that search, read, export, cancel and retry runs."""

from itertools import chain, islice
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from neuron_core.serialization.decimals import dump_json
from synapse_workers.runs import BulkResult, Run
from synapse_workers.web.auth import Caller, require_permissions
from synapse_workers.web.routes.common import READ_DEPENDENCIES, IdempotencyKey, describe_error_responses
from synapse_workers.web.routes.filters import FilterParameters
from synapse_workers.web.routes.request_validation import (
    REJECT_BODY,
    REJECT_EMPTY_PARAMETERS,
    REJECT_UNKNOWN_PARAMETERS,
)
from synapse_workers.web.run_previews import RunPreviews
from synapse_workers.web.schemas import RunPage, Trace
from synapse_workers.web.workflow_service import WorkflowService

_NDJSON_MEDIA_TYPE = "application/x-ndjson"
LatestParameter = Annotated[bool, Query(description="First migrate to the newest version of the workflow.")]
ConfirmParameter = Annotated[
    float | None,
    Query(gt=0, lt=1e11, description="The `as_of` of a dry run. Without it, the runs are only counted."),
]


def _accept_idempotency_key(idempotency_key: IdempotencyKey = None) -> None:
    """Declare the header for consistency with other routes. `confirm` already makes a bulk request
    idempotent.
    """


# Bulk routes also require "read", because their counts reveal which runs exist.
_BULK_DEPENDENCIES = [
    require_permissions("read", "operate"),
    Depends(_accept_idempotency_key),
    REJECT_UNKNOWN_PARAMETERS,
    REJECT_EMPTY_PARAMETERS,
    REJECT_BODY,
]


class Count(BaseModel):
    """The number of matching runs."""

    count: int


def create_router(service: WorkflowService) -> APIRouter:
    """Create the routes for the runs of `service`."""
    router = APIRouter()
    client, previews = service.client, RunPreviews(service)

    @router.get("", dependencies=READ_DEPENDENCIES)
    def list_runs(
        filters: FilterParameters,
        limit: Annotated[int, Query(ge=1, le=500)] = 20,
        before: Annotated[
            str | None, Query(pattern=r"^[0-9]{1,18}$", description="The previous page's `next`.")
        ] = None,
        brief: Annotated[bool, Query(description="Return previews instead of payloads and steps.")] = False,
    ) -> RunPage:
        """Return one page of the runs that match the filters, newest first."""
        page = service.get_run_page(filters, limit, before, brief)
        return previews.add_previews(page) if brief else page

    @router.get(
        "/count", dependencies=[*READ_DEPENDENCIES, REJECT_UNKNOWN_PARAMETERS, REJECT_EMPTY_PARAMETERS]
    )
    def count_runs(filters: FilterParameters) -> Count:
        """Count the runs that match the filters."""
        return Count(count=client.count(**service.scope_filters(filters)))

    @router.get(
        "/export",
        dependencies=[*READ_DEPENDENCIES, REJECT_UNKNOWN_PARAMETERS, REJECT_EMPTY_PARAMETERS],
        response_class=StreamingResponse,
        responses={
            200: {"description": "A run with its `events` on each line.", "content": {_NDJSON_MEDIA_TYPE: {}}}
        },
    )
    def export_runs(filters: FilterParameters) -> StreamingResponse:
        """Export every run that matches the filters, with its events, as JSON Lines."""
        runs = client.export(**service.scope_filters(filters))
        # Read the first run before the response starts, so that an error can still set the HTTP status.
        first_runs = list(islice(runs, 1))
        return StreamingResponse(
            (dump_json(run) + "\n" for run in chain(first_runs, runs)), media_type=_NDJSON_MEDIA_TYPE
        )

    @router.post("/cancel", dependencies=_BULK_DEPENDENCIES)
    def cancel_runs(filters: FilterParameters, confirm: ConfirmParameter = None) -> BulkResult:
        """Count the open runs that match the filters or, with `confirm`, cancel them."""
        return client.cancel_all(**service.scope_filters(filters), dry_run=confirm is None, as_of=confirm)

    @router.post("/retry", dependencies=_BULK_DEPENDENCIES)
    def retry_runs(
        filters: FilterParameters, latest: LatestParameter = False, confirm: ConfirmParameter = None
    ) -> BulkResult:
        """Count the failed runs that match the filters or, with `confirm`, retry them."""
        scoped_filters = service.scope_filters(filters)
        return client.retry_all(**scoped_filters, latest=latest, dry_run=confirm is None, as_of=confirm)

    @router.get("/{run_id}", dependencies=READ_DEPENDENCIES)
    def get_run(run_id: str) -> Run:
        """Return the run, as `synapse run --json` prints it."""
        return service.get_run(run_id)

    @router.get("/{run_id}/trace", dependencies=READ_DEPENDENCIES)
    def trace_run(run_id: str) -> Trace:
        """Return the run, its workflow's graph, and the data flow between its steps."""
        return service.get_trace(run_id)

    @router.post("/{run_id}/cancel", responses=describe_error_responses(409))
    def cancel_run(
        run_id: str,
        caller: Annotated[Caller, require_permissions("operate")],
        idempotency_key: IdempotencyKey = None,
    ) -> Run:
        """Cancel an open run."""
        service.get_summary(run_id)
        client.cancel(run_id, idempotency_key=idempotency_key)
        return caller.redact_run(client.get(run_id))

    @router.post("/{run_id}/retry", responses=describe_error_responses(409))
    def retry_run(
        run_id: str,
        caller: Annotated[Caller, require_permissions("operate")],
        latest: LatestParameter = False,
        idempotency_key: IdempotencyKey = None,
    ) -> Run:
        """Resume a failed run from the step that failed."""
        service.get_summary(run_id)
        client.retry(run_id, latest=latest, idempotency_key=idempotency_key)
        return caller.redact_run(client.get(run_id))

    return router
