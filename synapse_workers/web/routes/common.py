"""Shared route declarations: the read permission, the idempotency header and error responses."""

from typing import Annotated, Any

from fastapi import Depends, Header, Request

from synapse_workers.ledger.idempotency import UserScopedKey
from synapse_workers.web.auth import require_permissions
from synapse_workers.web.schemas import Problem

MAX_INTEGER_PARAMETER = 2**31
READ_DEPENDENCIES = [require_permissions("read")]
_IdempotencyHeader = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        min_length=1,
        description="A repeated request with this key has no further effect. A different one gets 422.",
    ),
]
_STATUS_DESCRIPTIONS = {
    401: "The token is missing or invalid.",
    403: "The user lacks the permission, or the Host or Origin header is not allowed.",
    404: "This server has no such run, workflow or signal.",
    409: "The run's state does not allow the operation.",
    413: "The body is too large.",
    422: "The input is invalid. The message names the field.",
    429: "The fleet is at capacity. Try again after `Retry-After` seconds.",
    503: "Redis is unavailable. Try again after `Retry-After` seconds.",
}


async def _scope_idempotency_key(request: Request, key: _IdempotencyHeader = None) -> UserScopedKey | None:
    user = request.state.caller.user
    return None if key is None else UserScopedKey(key, user and user.name)


IdempotencyKey = Annotated[UserScopedKey | None, Depends(_scope_idempotency_key)]


def describe_error_responses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Return a route's `responses` argument, which documents the HTTP error `statuses` in OpenAPI."""
    return {status: {"model": Problem, "description": _STATUS_DESCRIPTIONS[status]} for status in statuses}
