"""The routes for the caller's identity, the fleet's status and Prometheus metrics."""

from typing import Annotated

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from synapse_workers.ledger.fleet_status import Status
from synapse_workers.web.auth import Caller, require_permissions
from synapse_workers.web.metrics import FleetMetrics
from synapse_workers.web.routes.common import READ_DEPENDENCIES
from synapse_workers.web.workflow_service import WorkflowService


def create_router(service: WorkflowService) -> APIRouter:
    """Create the identity, status and metrics routes for the fleet that `service` is connected to."""
    router = APIRouter()

    @router.get("/api/me")
    def get_caller(caller: Annotated[Caller, require_permissions()]) -> Caller:
        """Return the user and the permissions of the request's token."""
        return caller

    @router.get("/api/status", dependencies=READ_DEPENDENCIES)
    def get_status() -> Status:
        """Return workers, queues and run counts, as `synapse status --json` prints them."""
        return service.client.status(*service.visible_workflows.values())

    @router.get("/metrics", dependencies=READ_DEPENDENCIES, response_class=PlainTextResponse)
    def get_metrics() -> Response:
        """Return the fleet's metrics in the Prometheus text format."""
        return Response(FleetMetrics(service).render_text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
