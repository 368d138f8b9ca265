"""Assembles the FastAPI application from routes, static pages and middleware, and maps errors to statuses."""

from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from redis import RedisError
from starlette.requests import ClientDisconnect

from neuron_core.errors import SynapseError, UsageError
from synapse_workers import errors
from synapse_workers.redaction import redact_secrets
from synapse_workers.web.auth import PermissionDeniedError, TokenAuthenticator
from synapse_workers.web.event_streams import EventStreams
from synapse_workers.web.routes import create_api_router
from synapse_workers.web.routes.common import describe_error_responses
from synapse_workers.web.schemas import Health
from synapse_workers.web.security_middleware import SecurityMiddleware
from synapse_workers.web.workflow_service import UnknownWorkflowError, WorkflowService

_STATIC_DIRECTORY = Path(__file__).with_name("static")
# An error gets the status of its most specific class that is listed here, or else 500.
_STATUS_BY_ERROR_TYPE: dict[type, int] = {
    PermissionDeniedError: 403,
    errors.NotAssignee: 403,
    errors.UnknownRun: 404,
    errors.UnknownSignalError: 404,
    UnknownWorkflowError: 404,
    errors.WrongState: 409,
    errors.NewerFormatError: 409,
    errors.PayloadTooLarge: 413,
    UsageError: 422,
    errors.FleetFull: 429,
    errors.RedisUnavailable: 503,
}


def create_app(
    service: WorkflowService,
    streams: EventStreams,
    *,
    token: str | None,
    allowed_hosts: Iterable[str],
    is_exposed: bool,
) -> FastAPI:
    """Create the ASGI application.

    Args:
        service: The served workflows and their runs.
        streams: Produces the server-sent event streams.
        token: The shared bearer token, if there is one.
        allowed_hosts: The host names to accept in the Host header, besides localhost.
        is_exposed: Whether the server listens on a non-loopback address.
    """
    # FastAPI's built-in documentation pages load scripts from a CDN, so /docs uses a packaged Swagger UI
    # instead.
    app = FastAPI(
        title="Synapse",
        description="Start, follow and approve runs of the served workflows. The console uses this API. "
        "Send your token as `Authorization: Bearer TOKEN`.",
        version=version("neuron-synapse"),
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={
            SynapseError: _handle_synapse_error,
            RedisError: _handle_redis_error,
            RequestValidationError: _handle_validation_error,
            ClientDisconnect: _handle_client_disconnect,
        },
    )
    app.add_middleware(
        SecurityMiddleware,
        authenticator=TokenAuthenticator(service.client.users, token),
        allowed_hosts=allowed_hosts,
        is_exposed=is_exposed,
    )
    app.include_router(create_api_router(service, streams))
    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))
    app.mount("/viewer", StaticFiles(packages=[("fastapi_swagger", "resources")]))

    @app.get("/healthz", tags=["Fleet"], responses=describe_error_responses(503))
    def get_health() -> Health:
        """Check that the server can reach Redis. No token is required."""
        try:
            service.client.ping()
        except errors.RedisUnavailable, RedisError:
            # The original message contains Redis's address, and this caller is not authenticated.
            raise errors.RedisUnavailable("Redis is unavailable.") from None
        return Health()

    @app.get("/", include_in_schema=False)
    async def get_console_page() -> FileResponse:
        return FileResponse(_STATIC_DIRECTORY / "console.html")

    @app.get("/docs", include_in_schema=False)
    async def get_reference_page() -> FileResponse:
        return FileResponse(_STATIC_DIRECTORY / "reference.html")

    return app


async def _handle_synapse_error(_: Request, error: SynapseError) -> Response:
    status = next(
        (
            _STATUS_BY_ERROR_TYPE[error_type]
            for error_type in type(error).__mro__
            if error_type in _STATUS_BY_ERROR_TYPE
        ),
        500,
    )
    headers = {"Retry-After": "5"} if status in (429, 503) else None
    return JSONResponse({"detail": redact_secrets(str(error))}, status, headers)


async def _handle_redis_error(request: Request, error: RedisError) -> Response:
    return await _handle_synapse_error(
        request, errors.RedisUnavailable(f"Redis refused the request: {error}")
    )


async def _handle_validation_error(_: Request, error: RequestValidationError) -> Response:
    messages = [f"{detail['loc'][-1]}: {detail['msg']}." for detail in error.errors()]
    return JSONResponse({"detail": " ".join(messages)}, 422)


async def _handle_client_disconnect(_: Request, error: ClientDisconnect) -> Response:
    return Response(status_code=400)
