"""Validates and serializes payloads: the JSON objects that pass from step to step."""

import functools
import json
from typing import Any

from pydantic import BaseModel

from neuron_core.schema.idempotence import contains_model_instance
from neuron_core.schema.pydantic_models import (
    BoundSchema,
    SchemaMismatchError,
    validate_and_normalize,
    validate_without_coercion,
)
from neuron_core.serialization import decimals
from neuron_core.serialization.json_values import MAX_BYTES, NotJsonError, copy_as_json, format_excerpt
from synapse_workers.errors import InvalidInput, PayloadTooLarge

Payload = dict[str, Any]

# Compact JSON that preserves the digits of a `Decimal`.
encode_json = functools.partial(
    decimals.encode_json, json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
)
decode_json = decimals.load_json


def serialize_payload(
    value: object, schema: Payload | None, subject: str, *, is_revalidation: bool = False
) -> str:
    """Validate and normalize `value` as `validate_payload` does, and return it as JSON text.

    Raises:
        InvalidInput: If `value` is invalid.
        PayloadTooLarge: If the text exceeds `MAX_BYTES`.
    """
    text = encode_json(validate_payload(value, schema, subject, is_revalidation=is_revalidation))
    if (byte_count := len(text.encode())) > MAX_BYTES:
        raise PayloadTooLarge(
            f"{subject} is too large: {byte_count:,} bytes, and the limit is {MAX_BYTES:,}. "
            "Keep the data elsewhere and pass a reference to it."
        )
    return text


def validate_payload(
    value: object,
    schema: Payload | None,
    subject: str,
    *,
    is_passthrough: bool = False,
    is_revalidation: bool = False,
) -> Payload:
    """Validate `value`, and return a JSON copy with the conversions and defaults of its pydantic models.

    Args:
        value: A dict, or an instance of a pydantic model.
        schema: The schema to validate against, or None to require only a JSON object.
        subject: Names the value at the start of an error message, such as "its input".
        is_passthrough: Apply no conversions or defaults, so that the checker's proofs about the value hold.
        is_revalidation: The value may have been through the pydantic models before.

    Raises:
        InvalidInput: If `value` is not a JSON object or does not match `schema`.
    """
    if not isinstance(value, dict | BaseModel):
        raise InvalidInput(
            f'{subject} must be a JSON object such as {{"name": 1}}, not {format_excerpt(value, 60)}.'
        )
    try:
        # A pydantic model accepts dates and `Decimal` values, so callers may pass them.
        uses_pydantic = isinstance(schema, BoundSchema) or isinstance(value, BaseModel)
        payload: Payload = copy_as_json(value, convert=uses_pydantic, decimals_as_numbers=uses_pydantic)
        if schema and is_passthrough:
            payload = validate_without_coercion(schema, payload)
        elif schema:
            payload = validate_and_normalize(
                schema,
                payload,
                may_be_validated=uses_pydantic and (is_revalidation or contains_model_instance(value)),
            )
        return payload
    except NotJsonError as error:
        raise InvalidInput(f"{subject} is refused: {error}.") from None
    except SchemaMismatchError as error:
        raise InvalidInput(f"{subject} does not fit its schema: {error}") from None
