"""The routes that list pending approvals, and that approve or deny a step."""

from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from neuron_core.serialization.json_values import format_excerpt
from synapse_workers.errors import InvalidInput
from synapse_workers.ledger.users import User
from synapse_workers.runs import Run
from synapse_workers.web.auth import Caller, require_permissions
from synapse_workers.web.inbox import Inbox
from synapse_workers.web.request_body import RawBody, describe_request_body, parse_object_body
from synapse_workers.web.routes.common import MAX_INTEGER_PARAMETER, IdempotencyKey, describe_error_responses
from synapse_workers.web.schemas import InboxPage
from synapse_workers.web.workflow_service import WorkflowService

StepNumber = Annotated[
    int | None,
    Query(
        ge=1,
        le=MAX_INTEGER_PARAMETER,
        description="The step's `number`. Optional for the run's first question.",
    ),
]
QuestionId = Annotated[
    int | None,
    Query(
        ge=0,
        description="The `id` of the step's `question`. If the step has another one, the status is 409. "
        "Optional for the step's first question.",
    ),
]
Approver = Annotated[Caller, require_permissions("approve")]


class Denial(BaseModel):
    """The request body that denies an approval."""

    model_config = ConfigDict(frozen=True, extra="forbid", json_schema_extra={"examples": [{"comment": ""}]})

    by: str | None = Field(
        None,
        description="A name, recorded as unverified, which an assigned approval requires. "
        "A user's token supplies its own.",
    )
    comment: str | None = None

    def resolve_author(self, caller: Caller) -> User | str | None:
        """Return who decides: the user of `caller`, or else the unverified name in `by`.

        Raises:
            InvalidInput: `by` differs from the authenticated user's name.
        """
        if caller.user and self.by not in (None, caller.user.name):
            raise InvalidInput(
                f'The token belongs to {caller.user.name}, so "by" cannot name another person.'
            )
        return caller.user or self.by or None


class Approval(Denial):
    """The request body that grants an approval."""

    data: dict[str, Any] | None = Field(None, description="Corrections to the fields that the `form` lists.")


def _parse_answer[A: Denial](model_type: type[A], body: bytes) -> A:
    try:
        return model_type.model_validate(parse_object_body(body))
    except ValidationError as error:
        first_error = error.errors()[0]
        name, known_fields = format_excerpt(first_error["loc"][0], 80), ", ".join(model_type.model_fields)
        if first_error["type"] != "extra_forbidden":
            raise InvalidInput(f"{name}: {first_error['msg']}.") from None
        raise InvalidInput(
            f"The body accepts {known_fields}, but not {name}. "
            'Only an approval can correct a field, inside "data".'
        ) from None


def create_router(service: WorkflowService) -> APIRouter:
    """Create the approval routes for the runs of `service`."""
    router, client, inbox = APIRouter(), service.client, Inbox(service)
    error_responses = describe_error_responses(404, 409, 413, 422)

    @router.get("/inbox", responses=describe_error_responses(422))
    def get_inbox(
        caller: Annotated[Caller, require_permissions("read")],
        limit: Annotated[int, Query(ge=0, le=500)] = 20,
    ) -> InboxPage:
        """List the pending approvals that the caller can answer, earliest deadline first."""
        return (
            inbox.get_page(caller.user, limit) if "approve" in caller.can else InboxPage(waiting=[], count=0)
        )

    @router.post(
        "/runs/{run_id}/approve",
        responses=error_responses,
        openapi_extra=describe_request_body(Approval.model_json_schema()),
    )
    def approve_step(
        run_id: str,
        caller: Approver,
        body: RawBody,
        step: StepNumber = None,
        question: QuestionId = None,
        idempotency_key: IdempotencyKey = None,
    ) -> Run:
        """Approve the step that waits for a person, optionally with corrections."""
        service.get_summary(run_id)
        answer = _parse_answer(Approval, body)
        author = answer.resolve_author(caller)
        client.approve(
            run_id,
            step,
            author,
            answer.comment,
            answer.data,
            question=question,
            idempotency_key=idempotency_key,
        )
        return caller.redact_run(client.get(run_id))

    @router.post(
        "/runs/{run_id}/deny",
        responses=error_responses,
        openapi_extra=describe_request_body(Denial.model_json_schema()),
    )
    def deny_step(
        run_id: str,
        caller: Approver,
        body: RawBody,
        step: StepNumber = None,
        question: QuestionId = None,
        idempotency_key: IdempotencyKey = None,
    ) -> Run:
        """Deny the approval that a step waits for."""
        service.get_summary(run_id)
        answer = _parse_answer(Denial, body)
        author = answer.resolve_author(caller)
        client.deny(run_id, step, author, answer.comment, question=question, idempotency_key=idempotency_key)
        return caller.redact_run(client.get(run_id))

    return router
