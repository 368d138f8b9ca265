"""The engine's input and output models: a request, the events of a run, and the final envelope."""

import os
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from neuron_core.memory import Exchange
from neuron_core.models.base import Usage
from neuron_core.serialization.json_values import copy_as_json


class _VersionedModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    schema_version: Literal[1] = 1


class RunRequest(_VersionedModel):
    """The input of one run of the engine.

    Attributes:
        input: The payload, which must be convertible to JSON.
        run_id: Random by default. Resume a run with the same id, since idempotency keys are derived from it.
        memory: The earlier exchanges of the conversation, oldest first.
        visible_fields: The fields of `input` that the planner gets, or None for all. The conditions of
            `PolicyRule` and `FinishRule` read all of `input`.
    """

    input: dict[str, Any] = Field(default_factory=dict)
    run_id: str = Field(default_factory=lambda: os.urandom(16).hex())
    memory: tuple[Exchange, ...] = Field((), exclude_if=lambda memory: not memory)
    visible_fields: tuple[str, ...] | None = Field(None, exclude_if=lambda names: names is None)

    @field_validator("input")
    @classmethod
    def _copy_as_json(cls, value: dict[str, Any]) -> Any:
        return copy_as_json(value)


class RunEvent(_VersionedModel):
    """One entry of a run's event log. A run can be resumed from its events alone.

    docs/engine.md lists each `type` with the keys of its `data`.
    """

    type: str
    data: dict[str, Any] = Field(default_factory=dict)


class CompletionEnvelope(_VersionedModel):
    """The result of a run.

    Attributes:
        outcome: The outcome that the planner chose, or "failed".
        output: The approved output, or None if the run failed.
        usage: The tokens of all model calls in the run.
        stop_reason: "completed", or a code for the cause of the failure.
        error: The failure's message.
    """

    status: Literal["completed", "failed"]
    outcome: str = "done"
    output: dict[str, Any] | None = None
    usage: Usage = Usage()
    stop_reason: str = "completed"
    error: str | None = None
