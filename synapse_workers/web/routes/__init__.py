"""The API's routes, with one module for each resource.

A route's name, by default that of its function, is its OpenAPI operation id. The function's docstring is the
operation's description.
"""

from fastapi import APIRouter

from synapse_workers.web.event_streams import EventStreams
from synapse_workers.web.routes import approvals, events, fleet, memory, runs, signals, workflows
from synapse_workers.web.routes.common import describe_error_responses
from synapse_workers.web.workflow_service import WorkflowService


def create_api_router(service: WorkflowService, streams: EventStreams) -> APIRouter:
    """Combine all routers. They read through `service`, and the event route streams through `streams`."""
    router = APIRouter(responses=describe_error_responses(401, 403, 503))
    router.include_router(workflows.create_router(service), prefix="/api/workflows", tags=["Workflows"])
    router.include_router(signals.create_router(service), prefix="/api/workflows", tags=["Signals"])
    router.include_router(memory.create_router(service), prefix="/api/workflows", tags=["Memory"])
    for run_router in (runs.create_router(service), events.create_router(service, streams)):
        router.include_router(
            run_router, prefix="/api/runs", tags=["Runs"], responses=describe_error_responses(404, 422)
        )
    router.include_router(approvals.create_router(service), prefix="/api", tags=["Approvals"])
    router.include_router(fleet.create_router(service), tags=["Fleet"])
    return router
