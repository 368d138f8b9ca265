"""Reads and validates the `SYNAPSE_*` environment variables."""

import os
from pathlib import Path
from typing import Any, Self

from platformdirs import user_cache_path, user_data_path
from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationError, field_validator

from neuron_core.errors import UsageError
from synapse_workers.durations import Duration
from synapse_workers.redis_client.addresses import parse_address
lazy from neuron_core.models import Model, load_model
lazy from neuron_core.models.registry import find_model_spec_error


class Settings(BaseModel):
    """The process's configuration. Each field is read from `SYNAPSE_` plus its name in upper case.

    Attributes:
        redis_url: The fleet's Redis, or None for the embedded Redis.
        home: The data directory of embedded mode.
        cache_dir: The directory in which the results of startup checks are cached.
        model: The model for roles that specify none, as PROVIDER:NAME.
        base_url: The URL of that model's server.
        api_key: The API key for that model.
        model_concurrency: The maximum number of concurrent calls to each model, across the fleet.
        model_per_minute: The maximum number of calls per minute to each model, across the fleet.
        lease_seconds: How long a worker keeps its steps after its last heartbeat.
        retention: How many seconds an ended run is stored, or None for no limit.
        max_backlog: The number of runs that need a worker at which new runs are rejected.
        api_token: The shared bearer token of the HTTP API.
        flower_password: The password of Flower's user "synapse".
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, hide_input_in_errors=True)

    redis_url: SecretStr | None = None
    home: Path = Field(default_factory=lambda: user_data_path("synapse"))
    cache_dir: Path = Field(default_factory=lambda: user_cache_path("synapse"))
    model: str | None = None
    base_url: str | None = Field(None, repr=False)
    api_key: SecretStr | None = None
    model_concurrency: int | None = Field(None, ge=1)
    model_per_minute: float | None = Field(None, gt=0)
    lease_seconds: Duration = Field(10, ge=0.5)
    retention: Duration | None = None
    max_backlog: int = Field(100_000, ge=1)
    api_token: SecretStr | None = None
    flower_password: SecretStr | None = None

    @classmethod
    def load(cls, redis_url: str | None = None) -> Self:
        """Read the settings from the environment. An empty variable counts as unset.

        Args:
            redis_url: Overrides `SYNAPSE_REDIS_URL`.

        Raises:
            UsageError: A value is invalid. The message names its variable.
        """
        values: dict[str, Any] = {
            name: value
            for name in cls.model_fields
            if (value := os.environ.get(f"SYNAPSE_{name.upper()}", "").strip())
        }
        if redis_url:
            values["redis_url"] = redis_url
        try:
            return cls(**values)
        except ValidationError as error:
            first_error = error.errors()[0]
            message = first_error["msg"].removeprefix("Value error, ")
            raise UsageError(f"SYNAPSE_{str(first_error['loc'][0]).upper()}: {message}.") from None

    def load_model(self) -> Model | None:
        """Create the default model from `model`, `base_url` and `api_key`, or return None if `model` is
        unset.
        """
        if self.model is None:
            return None
        return load_model(self.model, base_url=self.base_url, api_key=reveal_secret(self.api_key))

    @field_validator("redis_url")
    @classmethod
    def _validate_redis_url(cls, secret: SecretStr) -> SecretStr:
        parse_address(secret.get_secret_value())
        return secret

    @field_validator("model")
    @classmethod
    def _validate_model_name(cls, name: str) -> str:
        if message := find_model_spec_error(name):
            raise ValueError(message)
        return name


def reveal_secret(secret: SecretStr | None) -> str | None:
    """Return the plain text of `secret`, or None if it is unset or empty."""
    return secret.get_secret_value() if secret else None
