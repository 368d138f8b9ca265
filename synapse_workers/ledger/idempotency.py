"""Validates idempotency keys, and derives the tokens and fingerprints that deduplicate clients' requests."""

import os
from decimal import Decimal
from typing import NamedTuple, Self
from uuid import UUID

from neuron_core.errors import UsageError
from neuron_core.schema.idempotence import contains_model_instance
from neuron_core.serialization.json_values import MAX_BYTES, copy_as_json, to_canonical_json
from synapse_workers.ledger.store import compute_digest
from synapse_workers.payloads import Payload, encode_json

# Without an idempotency key, a request is deduplicated only for as long as the client may be resending it.
_RESEND_TTL_MS = 86_400_000


class UserScopedKey(NamedTuple):
    """An idempotency key of the API user `user_name`, or of callers without a user if that is None."""

    text: str
    user_name: str | None = None

    @property
    def token(self) -> str:
        """The key's form in Redis. It ends with the digest of `text`, by which runs are indexed."""
        return (f"{compute_digest(self.user_name)}:" if self.user_name else "") + compute_digest(self.text)


type IdempotencyKey = str | int | float | Decimal | UUID | UserScopedKey


def parse_idempotency_key(key: IdempotencyKey) -> UserScopedKey:
    """Return `key` with its value as text.

    Raises:
        UsageError: `key` is blank, or is not a string, a number or a UUID.
    """
    value, user_name = key if isinstance(key, UserScopedKey) else (key, None)
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal | UUID):
        raise UsageError(f"idempotency_key must be a string or a number, not {value!r}.")
    if not (text := value if isinstance(value, str) else str(value)).strip():
        raise UsageError(f"idempotency_key is empty: {value!r}. Give each request its own key, or omit it.")
    return UserScopedKey(text, user_name)


def compute_fingerprint(value: object) -> str:
    """Return a digest that is the same for equal JSON values, regardless of key order and number format."""
    json_value = copy_as_json(value, 2 * MAX_BYTES, convert=True, decimals_as_numbers=True)
    return compute_digest(to_canonical_json(json_value))[:16]


def compute_input_fingerprint(original: object, validated: object) -> str:
    """Return the fingerprints of an input before and after validation, separated by a space.

    Two inputs are the same if either matches. Validation equates aliases and omitted defaults, but a default
    such as the current time differs at each call.
    """
    fingerprint = f"v{compute_fingerprint(validated)}"
    if contains_model_instance(original):
        return fingerprint
    return f"{fingerprint} o{compute_fingerprint(original)}"


class IdempotentRequest(NamedTuple):
    """Identifies a client's request, so that the ledger applies it once.

    Attributes:
        token: The token of the idempotency key, or a random value if there is none.
        fingerprint: A digest of the request's parameters, which detects a key reused for another request.
        legacy_token: `token` as storage formats 1 and 2 have it, without a user.
        legacy_fingerprint: `fingerprint` as those formats have it.
        has_key: Whether the client gave an idempotency key.
    """

    token: str
    fingerprint: str
    legacy_token: str
    legacy_fingerprint: str
    has_key: bool

    @classmethod
    def from_key(cls, idempotency_key: IdempotencyKey | None, *parameters: object) -> Self:
        """Build the request for `idempotency_key`, with a fingerprint of the JSON values `parameters`.

        Raises:
            UsageError: `idempotency_key` is invalid.
        """
        key = parse_idempotency_key(os.urandom(8).hex() if idempotency_key is None else idempotency_key)
        legacy_fingerprint = compute_digest(encode_json(parameters))[:12]
        return cls(
            key.token,
            compute_fingerprint(parameters),
            compute_digest(key.text),
            legacy_fingerprint,
            idempotency_key is not None,
        )

    def build_script_args(self, workflow_name: str) -> Payload:
        """Return the arguments of `lua/lib/requests.lua`, for a request to the workflow `workflow_name`."""
        return {
            "request_key": f"synapse:request:{workflow_name}:{self.token}",
            "legacy_request_key": f"synapse:request:{self.legacy_token}{self.legacy_fingerprint}",
            "fingerprint": self.fingerprint,
            "deduplication_ms": None if self.has_key else _RESEND_TTL_MS,
        }


def build_key_reused_error(earlier_use: str) -> UsageError:
    """Return the error for an idempotency key that was first used for `earlier_use`, a noun phrase."""
    return UsageError(f"That idempotency key was used for {earlier_use}. Use a new one.")
