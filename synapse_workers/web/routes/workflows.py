"""The routes that describe, check, start, pause and resume the served workflows."""

import functools
from typing import Annotated

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Header, Query, Response

from synapse_workers.check import Report, check_workflow
from synapse_workers.ledger.fleet_status import Pause
from synapse_workers.runs import Run
from synapse_workers.web.auth import Caller, require_permissions
from synapse_workers.web.request_body import RawBody, describe_request_body, parse_object_body
from synapse_workers.web.routes.common import READ_DEPENDENCIES, IdempotencyKey, describe_error_responses
from synapse_workers.web.routes.request_validation import REJECT_BODY, REJECT_UNKNOWN_PARAMETERS
from synapse_workers.web.schemas import Graph
from synapse_workers.web.workflow_service import WorkflowService

RoleParameter = Annotated[str | None, Query(min_length=1, description="Apply only to this role.")]
_PAUSE_DEPENDENCIES = [require_permissions("operate"), REJECT_UNKNOWN_PARAMETERS, REJECT_BODY]


def create_router(service: WorkflowService) -> APIRouter:
    """Create the routes for the workflows of `service`. Checks run one at a time, and their reports are
    cached.
    """
    router = APIRouter()
    get_report = functools.cache(lambda name: check_workflow(service.visible_workflows[name]))
    checker_limiter = CapacityLimiter(1)

    @router.get("", dependencies=READ_DEPENDENCIES)
    def list_workflows() -> list[Graph]:
        """List the workflows that this server was started with, followed by their child workflows."""
        return [service.build_graph(workflow) for workflow in service.visible_workflows.values()]

    @router.get("/{name}", dependencies=READ_DEPENDENCIES, responses=describe_error_responses(404, 422))
    def get_workflow(name: str) -> Graph:
        """Return a workflow's input schema, roles and routes."""
        return service.build_graph(service.get_workflow(name))

    @router.get(
        "/{name}/check",
        name="check",
        dependencies=READ_DEPENDENCIES,
        responses=describe_error_responses(404, 422),
    )
    async def get_check_report(name: str) -> Report:
        """Return the report of `synapse check` for the workflow."""
        return await to_thread.run_sync(get_report, service.get_workflow(name).name, limiter=checker_limiter)

    @router.post(
        "/{name}/runs",
        status_code=202,
        response_description="The run, which continues in the background. `Location` has its URL.",
        responses=describe_error_responses(404, 413, 422, 429),
        openapi_extra=describe_request_body({"type": "object", "description": "The run's input."}),
    )
    def start_run(
        name: str,
        caller: Annotated[Caller, require_permissions("start")],
        body: RawBody,
        response: Response,
        idempotency_key: IdempotencyKey = None,
        traceparent: Annotated[str | None, Header(description="The trace that the run continues.")] = None,
    ) -> Run:
        """Start a run with the body as its input, and return it without waiting."""
        workflow, payload = service.get_startable_workflow(name), parse_object_body(body)
        run_id = service.client.submit(
            workflow, payload, idempotency_key=idempotency_key, traceparent=traceparent
        )
        response.headers["Location"] = f"/api/runs/{run_id}"
        return caller.redact_run(service.client.get(run_id))

    def list_pauses(name: str) -> list[Pause]:
        return [
            pause
            for pause in service.client.status(service.get_workflow(name)).paused
            if pause.workflow == name
        ]

    @router.post(
        "/{name}/pause",
        name="pause",
        dependencies=_PAUSE_DEPENDENCIES,
        responses=describe_error_responses(404, 422),
    )
    def pause_workflow(
        name: str, role: RoleParameter = None, idempotency_key: IdempotencyKey = None
    ) -> list[Pause]:
        """Stop all workers from starting the workflow's steps, and return the workflow's pauses."""
        service.client.pause(service.get_workflow(name), role, idempotency_key=idempotency_key)
        return list_pauses(name)

    @router.post(
        "/{name}/resume",
        name="resume",
        dependencies=_PAUSE_DEPENDENCIES,
        responses=describe_error_responses(404, 422),
    )
    def resume_workflow(
        name: str, role: RoleParameter = None, idempotency_key: IdempotencyKey = None
    ) -> list[Pause]:
        """End one role's pause or all of the workflow's pauses, and return those that remain."""
        service.client.resume(service.get_workflow(name), role, idempotency_key=idempotency_key)
        return list_pauses(name)

    return router
