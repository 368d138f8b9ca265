"""The pydantic model of a role's `wait` table. Its field names are hashed into workflow versions."""

from typing import Any, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from neuron_core.schema.shorthand import ValueSchema
from synapse_workers.durations import Duration
from synapse_workers.workflow.section import ConfigSection, Name


class WaitConfig(ConfigSection):
    """A wait for external signals, or a timer. Exactly one of `signals`, `for` and `until` is set.

    Attributes:
        signals: The signal names, each with the schema of its data or None.
        key: An expression for the key that a signal must carry. The default is the run's id or, with
            `starts`, the input's `key` field.
        timeout: How long to wait for the signals.
        any: End at the first signal, whose name becomes the outcome, instead of waiting for all.
        starts: Let a signal start a run if none is waiting for its key.
        keep: How long a signal is kept if it arrives before the step waits, or None for no limit.
        length: The timer's duration. Its TOML key is `for`.
        until: An expression for the ISO 8601 time at which the timer ends.
    """

    model_config = ConfigDict(serialize_by_alias=True)

    signals: dict[Name, ValueSchema | None] = Field({}, max_length=100)
    key: str | None = None
    timeout: Duration = 86400
    any: bool = False
    starts: bool = False
    keep: Duration | None = None

    length: Duration | None = Field(None, alias="for")
    until: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _set_default_key(cls, value: Any) -> Any:
        return {"key": "key", **value} if isinstance(value, dict) and value.get("starts") else value

    @field_validator("signals", mode="before", json_schema_input_type=list[Name] | dict[Name, ValueSchema])
    @classmethod
    def _expand_signal_names(cls, value: Any) -> Any:
        if isinstance(value, list) and all(isinstance(name, str) for name in value):
            return dict.fromkeys(value)
        if not isinstance(value, dict):
            raise ValueError('write a list of names, such as ["paid"], or a table of names and schemas')
        return value

    @model_validator(mode="after")
    def _validate_mode(self) -> Self:
        if sum(map(bool, (self.signals, self.length, self.until))) != 1:
            raise ValueError("give one of signals, for and until")
        if not self.signals and (signal_keys := sorted(self.model_fields_set - {"length", "until"})):
            raise ValueError(f"{signal_keys[0]} belongs to a wait for signals, and this is a timer")
        if self.starts and self.key != "key":
            raise ValueError('a signal starts a run with the input {"key": KEY}, so write key = "key"')
        return self
