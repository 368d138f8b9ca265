"""Bearer token authentication, and the FastAPI dependency that checks a route's permissions."""

import secrets
from typing import Annotated, Any

from fastapi import Depends, Request, Security
from fastapi.security import HTTPBearer, SecurityScopes
from pydantic import BaseModel, ConfigDict, Field

from neuron_core.errors import UsageError
from synapse_workers.ledger.users import PERMISSIONS, Permission, User, UserRepository
from synapse_workers.runs import Run

# `SecurityMiddleware` verifies the token. This object only declares the scheme in OpenAPI.
_BEARER = HTTPBearer(
    scheme_name="token",
    auto_error=False,
    description="The header `Authorization: Bearer TOKEN`, with a user's token, `SYNAPSE_API_TOKEN`, "
    "or the token that the server printed.",
)


class PermissionDeniedError(UsageError):
    """The authenticated caller lacks a permission that the route requires."""


class Caller(BaseModel):
    """The identity of a request's sender, and their permissions in `can`."""

    model_config = ConfigDict(frozen=True)

    user: User | None = Field(None, description="Null for the shared token.")
    can: tuple[Permission, ...] = PERMISSIONS

    def redact_run(self, run: Run) -> Run:
        """Return `run`, without its payloads, error and steps if this caller lacks the `read` permission."""
        redacted_fields: dict[str, Any] = {
            "input": {},
            "output": None,
            "error": None,
            "steps": [],
            "held": [],
        }
        return run if "read" in self.can else run.model_copy(update=redacted_fields)


class TokenAuthenticator:
    """Maps bearer tokens to callers. No request is anonymous."""

    def __init__(self, users: UserRepository, shared_token: str | None) -> None:
        self._users, self._shared_token = users, shared_token

    def authenticate_caller(self, authorization: str) -> Caller | None:
        """Return the caller that the `authorization` header identifies, or None if the request must be
        rejected.

        The shared token has all permissions.
        """
        scheme, _, credentials = authorization.partition(" ")
        token = credentials.strip() if scheme.lower() == "bearer" else ""
        if self._shared_token and secrets.compare_digest(
            token.encode("latin-1"), self._shared_token.encode()
        ):
            return Caller()
        user = self._users.authenticate(token)
        return Caller(user=user, can=user.can) if user else None


async def _authorize_caller(
    request: Request, required: SecurityScopes, _: Annotated[Any, Depends(_BEARER)]
) -> Caller:
    caller: Caller = request.state.caller
    if caller.user and (missing_permissions := [name for name in required.scopes if name not in caller.can]):
        raise PermissionDeniedError(
            f'This request needs the permission "{missing_permissions[0]}", '
            f"but {caller.user.name} has only: {', '.join(caller.can)}."
        )
    return caller


def require_permissions(*permissions: Permission) -> Any:
    """Return a dependency that provides the `Caller`, and that enforces `permissions` and lists them in
    OpenAPI.
    """
    return Security(_authorize_caller, scopes=permissions)
