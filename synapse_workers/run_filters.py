"""Validated filters for searching runs, and the normalization of the labels that those filters match."""

import contextlib
import json
import re
from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from typing import Annotated, Any, Self, TypedDict

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from neuron_core.conditions import EvaluationError, parse_expression
from neuron_core.error_text import format_suggestion_or_choices
from neuron_core.errors import UsageError
from neuron_core.serialization.dates import parse_datetime
from synapse_workers.durations import parse_duration
from synapse_workers.runs import RunStatus

_MAX_LABEL_LENGTH = 200


class RunFilterOptions(TypedDict, total=False):
    """The filter keywords of the `Client` methods that search runs. A run must match all that are given.

    Attributes:
        labels: The value that each of these labels must have.
        outcome: An outcome that at least one step ended with.
        since: The earliest start time: a `datetime`, ISO 8601 text, seconds since the epoch, or an age such
            as "1h".
        until: The time before which the run started, in the same formats.
        idempotency_key: The key that the run was submitted with.
        id_prefix: A prefix of the run's id.
        search: The value of any label, a label as NAME=VALUE, the idempotency key, or a prefix of the id.
    """

    labels: Mapping[str, object] | None
    outcome: str | None
    since: datetime | timedelta | float | str | None
    until: datetime | timedelta | float | str | None
    idempotency_key: str | None
    id_prefix: str | None
    search: str | None


def format_label_value(value: object) -> str:
    """Convert `value` to the truncated text in which labels are stored and compared.

    Comparing text lets "1042" on a command line match the number 1042 in a payload.
    """
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    is_json = value is None or isinstance(value, bool | list | dict)
    text = json.dumps(value, ensure_ascii=False, default=str) if is_json else str(value)
    return text[:_MAX_LABEL_LENGTH].encode(errors="replace").decode()


def evaluate_labels(expressions: Mapping[str, str], payload: Mapping[str, Any]) -> dict[str, str]:
    """Evaluate the label `expressions` on `payload`, and omit each label whose expression fails or gives
    None.
    """
    labels = {}
    for name, source in expressions.items():
        with contextlib.suppress(EvaluationError):
            if (value := parse_expression(source).evaluate(payload)) is not None:
                labels[name] = format_label_value(value)
    return labels


def parse_label_pairs(pairs: Collection[str]) -> dict[str, str]:
    """Parse NAME=VALUE `pairs` from a command line or a query string into a dictionary.

    Raises:
        UsageError: A pair is malformed, or one name has two different values.
    """
    labels: dict[str, str] = {}
    for pair in pairs:
        name, separator, value = pair.partition("=")
        if not (name and separator):
            raise UsageError(f"label: {pair!r} is not NAME=VALUE, such as order=1042.")
        if labels.setdefault(name, value) != value:
            raise UsageError(
                f"label: a run has one value for {name}, but the filter gives {labels[name]!r} and {value!r}."
            )
    return labels


def _parse_time(value: object) -> float | timedelta:
    """Parse `value` as a timestamp or an age. Ten digits are a timestamp: no useful age is that long."""
    if isinstance(value, timedelta | datetime):
        return value if isinstance(value, timedelta) else value.timestamp()
    text = str(value).strip()
    try:
        if re.match(r"\d{4}-", text):
            return parse_datetime(text).timestamp()
        if re.fullmatch(r"\d{10}(\.\d*)?", text):
            return float(text)
        return timedelta(seconds=parse_duration(text))
    except ValueError, OverflowError:
        raise ValueError(
            f'{text!r} is not a time. Use an age, such as "1h", or a date, such as "2026-03-01 09:30"'
        ) from None


def _validate_id_prefix(text: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{1,20}", text):
        raise ValueError(
            f"{text!r} is not the start of a run's id, which has 20 of the characters 0-9 and a-f"
        )
    return text.lower()


_LabelValue = Annotated[str, BeforeValidator(format_label_value)]
_TimeBound = Annotated[float | timedelta, BeforeValidator(_parse_time)]


class RunFilter(BaseModel):
    """The validated form of `RunFilterOptions`, together with the statuses and workflow names to match."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    # For `status` and `workflow`, None matches every run and an empty tuple matches none.
    status: tuple[RunStatus, ...] | None = None
    workflow: tuple[str, ...] | None = None
    labels: dict[str, _LabelValue] = {}
    outcome: _LabelValue | None = None
    since: _TimeBound | None = None
    until: _TimeBound | None = None
    idempotency_key: str | None = None
    id_prefix: Annotated[str, AfterValidator(_validate_id_prefix)] | None = None
    search: str | None = Field(None, min_length=1)

    @classmethod
    def from_arguments(
        cls, status: str | None, workflow: str | Collection[str] | None, filters: Mapping[str, Any]
    ) -> Self:
        """Validate the `status`, `workflow` and `filters` arguments of a `Client` method. None means no
        filter.

        Raises:
            UsageError: A filter is unknown or has an invalid value.
        """
        options = {name: value for name, value in filters.items() if value is not None}
        workflows = [workflow] if isinstance(workflow, str) else None if workflow is None else [*workflow]
        try:
            return cls(status=status and [status], workflow=workflows, **options)
        except ValidationError as error:
            first_error = error.errors()[0]
            name, message = str(first_error["loc"][0]), first_error["msg"].removeprefix("Value error, ") + "."
            if first_error["type"] == "extra_forbidden":
                suggestion = format_suggestion_or_choices(name, RunFilterOptions.__annotations__)
                message = f"there is no such filter. {suggestion}"
            raise UsageError(f"{name}: {message}") from None
