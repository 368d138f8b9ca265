"""The route that streams a run's events as server-sent events."""

from typing import Annotated

from fastapi import APIRouter, Header, Query, Response
from fastapi.responses import StreamingResponse

from synapse_workers.runs import OPEN_STATUSES, Event
from synapse_workers.web.event_streams import EventStreams, format_sse_message
from synapse_workers.web.routes.common import MAX_INTEGER_PARAMETER, READ_DEPENDENCIES
from synapse_workers.web.workflow_service import WorkflowService

_SSE_MEDIA_TYPE = "text/event-stream"
_EVENTS_DESCRIPTION = """Each message has an `id`, and this object as JSON in `data`. New types may be added.

| `type` | When |
|---|---|
| `run_started`, `run_completed`, `run_failed`, `run_cancelled`, `run_retried` | The run's status changes |
| `run_moved` | A retry migrates the run to another workflow version |
| `step_started`, `step_completed`, `step_failed`, `step_retried` | A step starts, ends or is reopened |
| `attempt_failed`, `lease_lost` | The step will be retried |
| `asked`, `decided` | An approval is requested, and is answered or times out |
| `waiting`, `signal`, `signal_repeated`, `time_up` | A wait starts, gets a signal or reaches its deadline |
| `signal_refused` | A worker's validator rejects a signal, which fails the step |
| `child_started`, `child_ended` | A step's child run starts or ends |
| `proposed`, `rejected`, `tool_result`, `finished` | An agent's proposals and their results |
| `tool_started`, `fallback_started`, `key_taken` | A call starts, or takes its key if it is counted |
| `outputs_discarded` | A fan-out fails because its items' outputs are too large |
| `model_error`, `fallback`, `fallback_failed` | A model call fails, or a fallback function replaces it |
| `model_chosen`, `model_replied`, `solved` | A `solve` role's calls |
| `text_read`, `weighed` | A `rulebook` role's `text`, and its `decision` on the facts known so far |
| `text_delta`, `text_rejected` | Streamed text is extended or retracted. A delta has no `id` line |
| `memory_trimmed` | A role with `memory` drops the oldest turns of its conversation |
"""


def create_router(service: WorkflowService, streams: EventStreams) -> APIRouter:
    """Create the event route for the runs of `service`. Live events come from `streams`."""
    router, client = APIRouter(), service.client

    @router.get(
        "/{run_id}/events",
        dependencies=READ_DEPENDENCIES,
        response_class=StreamingResponse,
        responses={
            200: {
                "description": _EVENTS_DESCRIPTION,
                "content": {_SSE_MEDIA_TYPE: {"schema": Event.model_json_schema()}},
            },
            204: {"description": "The run has ended, and no event is left."},
        },
    )
    def follow_events(
        run_id: str,
        last_event_id: Annotated[
            int | None,
            Header(
                alias="Last-Event-ID", ge=0, le=MAX_INTEGER_PARAMETER, description="Resume after this id."
            ),
        ] = None,
        after: Annotated[
            int,
            Query(ge=0, le=MAX_INTEGER_PARAMETER, description="Like `Last-Event-ID`, for a first request."),
        ] = 0,
        follow: Annotated[
            bool, Query(description="Whether to wait for new events. This page always sends false.")
        ] = True,
    ) -> Response:
        """Stream the run's stored events, and then each new one until the run ends, as server-sent events."""
        summary, after = service.get_summary(run_id), after if last_event_id is None else last_event_id
        if summary.status not in OPEN_STATUSES and after >= summary.events:
            # Status 204 tells a browser's EventSource to stop reconnecting.
            return Response(status_code=204)
        if not follow:
            events = client.events(run_id, after, follow=False)
            return Response(
                "".join(format_sse_message(event, after) for event in events), media_type=_SSE_MEDIA_TYPE
            )
        return StreamingResponse(
            streams.stream_events(run_id, after), 200, {"X-Accel-Buffering": "no"}, _SSE_MEDIA_TYPE
        )

    return router
