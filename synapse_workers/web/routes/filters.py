"""The run filter query parameters that the list, count, export and bulk routes share."""

from typing import Annotated, Any

from fastapi import Depends, Query

from synapse_workers.run_filters import parse_label_pairs
from synapse_workers.runs import RunStatus

_TIME_FORMATS = "The format is an age such as `1h`, ISO 8601, or seconds since the epoch."


def _collect_filters(
    status: RunStatus | None = None,
    workflow: str | None = None,
    label: Annotated[list[str] | None, Query(description="A label as `NAME=VALUE`. Repeatable.")] = None,
    outcome: Annotated[str | None, Query(description="An outcome that any step ended with.")] = None,
    since: Annotated[str | None, Query(description=f"The earliest start time. {_TIME_FORMATS}")] = None,
    until: Annotated[str | None, Query(description=f"The start is before this time. {_TIME_FORMATS}")] = None,
    key: Annotated[str | None, Query(description="The run's idempotency key.")] = None,
    prefix: Annotated[str | None, Query(description="A prefix of the run id.")] = None,
    q: Annotated[
        str | None, Query(description="A label's value, `NAME=VALUE`, an idempotency key or an id prefix.")
    ] = None,
) -> dict[str, Any]:
    return {
        "status": status,
        "workflow": workflow,
        "labels": parse_label_pairs(label or []),
        "outcome": outcome,
        "since": since,
        "until": until,
        "idempotency_key": key,
        "id_prefix": prefix,
        "search": q or None,
    }


# The filters, as keyword arguments for the search methods of `Client`.
FilterParameters = Annotated[dict[str, Any], Depends(_collect_filters)]
