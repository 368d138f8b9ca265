"""FastAPI dependencies that reject request parts that a route would silently ignore.

An ignored filter or role, such as a misspelled one, would make a route affect more than the caller intended.
"""

from fastapi import Depends, Request

from neuron_core.error_text import format_suggestion_or_choices
from neuron_core.errors import UsageError
from neuron_core.serialization.json_values import format_excerpt
from synapse_workers.web.request_body import RawBody, parse_object_body


def _reject_unknown_parameters(request: Request) -> None:
    (declared_parameters,) = (
        operation.get("parameters", ())
        for methods in request.app.openapi()["paths"].values()
        for operation in methods.values()
        if operation["operationId"] == request.scope["route"].name
    )
    known_names = [parameter["name"] for parameter in declared_parameters if parameter["in"] == "query"]
    for name in request.query_params:
        if name not in known_names:
            suggestion = format_suggestion_or_choices(name, known_names)
            raise UsageError(f"This route has no parameter {format_excerpt(name, 80)}. {suggestion}")
        if name != "label" and len(set(request.query_params.getlist(name))) > 1:
            values = format_excerpt(request.query_params.getlist(name), 200)
            raise UsageError(
                f"{name}: it is given several values, {values}, but this query parameter accepts one."
            )


def _reject_empty_parameters(request: Request) -> None:
    for name, value in request.query_params.multi_items():
        if not value:
            raise UsageError(f"{name}: it is empty. Give this query parameter a value, or omit it.")


def _reject_body(body: RawBody) -> None:
    if parse_object_body(body):
        raise UsageError("This route accepts no body. Send its parameters in the query string.")


# List these after the route's permission dependency, so that authorization is checked first. Routes without
# them ignore unknown parameters, for backward compatibility.
REJECT_UNKNOWN_PARAMETERS, REJECT_EMPTY_PARAMETERS, REJECT_BODY = (
    Depends(_reject_unknown_parameters),
    Depends(_reject_empty_parameters),
    Depends(_reject_body),
)
