"""Pydantic models of the input of a tick, which is one run of Lantern's workflow.

The settings are part of the input, because any worker may execute a step. The validators' messages follow a
field name (see `format_first_error`), and omit the value because it may be a secret.
"""

import re
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from neuron_core import to_single_line
from synapse_workers import parse_duration

_HINT_BY_ERROR_TYPE = {
    "float_parsing": "the value must be a number, such as 70 or 1.5",
    "tuple_type": "the value must be a list, in square brackets",
    "model_type": "the value must be a table, as in { name = value }",
}


def _parse_duration_or_zero(value: object) -> float:
    is_zero = re.fullmatch(
        r"0+(\.0*)? ?(m?s|secs?|seconds?|m|mins?|minutes?|h|d)?", str(value).strip().lower()
    )
    return 0 if is_zero else parse_duration(value)


def _normalize_threshold(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("the value must be a number. A percentage above 100 disables the signal")
    return value.strip().removesuffix("%") if isinstance(value, str) else value


Duration = Annotated[float, BeforeValidator(parse_duration)]
DurationOrZero = Annotated[float, BeforeValidator(_parse_duration_or_zero)]
ThresholdLevel = Annotated[float, BeforeValidator(_normalize_threshold), Field(ge=0)]


class FrozenModel(BaseModel):
    """The immutable base of Lantern's models. A field's alias, if it has one, is its stored JSON key."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        hide_input_in_errors=True,
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )


class Thresholds(FrozenModel):
    """Alert thresholds. `load` is per core. The others are percentages, which disable a signal above 100."""

    memory: ThresholdLevel = 70
    cpu: ThresholdLevel = 80
    disk: ThresholdLevel = 85
    load: ThresholdLevel = 2


class HealthCheck(FrozenModel):
    """Exactly one of a URL that must respond, a port that must be open, or a process that must be running."""

    url: str | None = None
    port: str | None = None
    process: str | None = Field(None, min_length=1)

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: str) -> str:
        if urlsplit(validate_http_url(url)).username is not None:
            raise ValueError("the URL must not contain a user or password, because every run stores it")
        return url

    @field_validator("port", mode="before")
    @classmethod
    def _normalize_port(cls, value: object) -> str:
        host, _, port = str(value).strip().rpartition(":")
        if not (port.isdecimal() and 0 < int(port) < 65536) or "/" in host or "@" in host:
            raise ValueError("the value must be PORT or HOST:PORT, with a port from 1 to 65535")
        return f"{host or 'localhost'}:{int(port)}"

    @model_validator(mode="after")
    def _require_one_target(self) -> Self:
        if sum(target is not None for target in (self.url, self.port, self.process)) != 1:
            raise ValueError("a check must have exactly one of url, port and process")
        return self

    @property
    def name(self) -> str:
        """The check's display name, which omits a URL's query."""
        if self.url:
            return self.url.partition("?")[0]
        return f"port {self.port}" if self.port else f"process {self.process}"


class WatchSettings(FrozenModel):
    """The monitoring settings of one host.

    Attributes:
        thresholds: The levels at which signals breach.
        hold: The seconds that a breach or a recovery must last before it is reported.
        remind: The seconds between reminders of a firing alert.
        mounts: The paths whose file systems to monitor. If it is empty, they are discovered.
        ignore_mounts: Glob patterns of discovered mount points to skip.
        checks: The user's health checks.
        mute: Whether to deliver messages without sound.
    """

    thresholds: Thresholds = Field(default_factory=Thresholds)
    hold: DurationOrZero = 60
    remind: Duration = 4 * 3600
    mounts: tuple[str, ...] = ()
    ignore_mounts: tuple[str, ...] = ()
    checks: tuple[HealthCheck, ...] = ()
    mute: bool = False


class SnoozeRequest(FrozenModel):
    """A request to suppress the messages of `host` for `seconds`. 0 ends a snooze."""

    host: str
    seconds: DurationOrZero


class TickInput(WatchSettings):
    """A run's input. An empty input monitors the machine of whichever worker executes the collectors.

    Attributes:
        host: The worker that runs the collectors. It is also the key of the gate's state.
        desktop: The worker that runs the speaker.
        machine: The machine's name, set only by a command that monitors its own machine.
        session: The id of that command's process.
        once: Whether to evaluate without a hold period and without the stored alerts.
        snooze: If set, the run only applies this request to the gate's state.
        everyone_snoozed_until: The Unix time at which the last global snooze ends, or 0 if it was cancelled.
    """

    # The gate validates a collector's output, which has the reading's fields beside the input's.
    model_config = ConfigDict(extra="ignore")

    host: str | None = None
    desktop: str | None = None
    machine: str | None = None
    session: str | None = None
    once: bool = False
    snooze: SnoozeRequest | None = None
    everyone_snoozed_until: float | None = None

    @property
    def is_remote(self) -> bool:
        """Whether the tick reads an agent's host, and not the watching command's own machine."""
        return self.host is not None and self.machine is None


def validate_http_url(url: str) -> str:
    """Return `url` if it is a well-formed HTTP or HTTPS URL, and otherwise raise `ValueError`."""
    try:
        url_parts = urlsplit(url)
        is_valid = url_parts.scheme in ("http", "https") and url_parts.hostname and url_parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or " " in url:
        raise ValueError("the URL must have the form http://HOST/PATH or https://HOST/PATH")
    return url


def format_first_error(error: ValidationError, model: type[BaseModel]) -> str:
    """Format the first problem in `error`, from validating `model`, as "field: problem".

    List indexes in the field's path start at 1. The input value is not added, because it may be a secret.
    """
    first_error = error.errors()[0]
    location = first_error["loc"]
    field = ".".join(str(part + 1 if isinstance(part, int) else part) for part in location)
    if first_error["type"] == "extra_forbidden":
        nested_models: dict[object, type[BaseModel]] = {"thresholds": Thresholds, "checks": HealthCheck}
        parent_model = nested_models.get(location[0], model)
        problem = f"no such name. Use one of: {', '.join(parent_model.model_fields)}"
    else:
        problem = _HINT_BY_ERROR_TYPE.get(first_error["type"]) or first_error["msg"].removeprefix(
            "Value error, "
        )
    return to_single_line(f"{field}: {problem.replace('Input should', 'the value should')}")
