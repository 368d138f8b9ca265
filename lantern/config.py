"""Loads Lantern's settings. Flags override environment variables, which override the TOML file."""

import os
import tomllib
from pathlib import Path
from typing import Any

from platformdirs import user_config_path
from pydantic import Field, ValidationError, field_validator

from lantern.notifications.speech import parse_voice_command
from lantern.tick import Duration, WatchSettings, format_first_error, validate_http_url
from neuron_core import UsageError, read_text

_ENV_VAR_BY_FIELD = {"voice": "LANTERN_VOICE", "webhook": "LANTERN_WEBHOOK"}
_FLAG_BY_FIELD = {"thresholds": "threshold", "mounts": "mount", "ignore_mounts": "ignore-mount"}


class LanternConfig(WatchSettings):
    """The settings of a `lantern` command: those in a run's input, and three that stay on this machine.

    Attributes:
        every: The seconds between ticks.
        voice: The text-to-speech command. It is local so that a run's input cannot execute a command.
        webhook: The URL to which messages are posted. It is local because it often contains a secret.
    """

    every: Duration = Field(15, ge=0.1)
    voice: str | None = None
    webhook: str | None = Field(None, repr=False)

    @field_validator("voice")
    @classmethod
    def _validate_voice(cls, command: str) -> str:
        parse_voice_command(command)
        return command

    @field_validator("webhook")
    @classmethod
    def _validate_webhook(cls, url: str) -> str:
        return validate_http_url(url)

    def to_run_input(self, *field_names: str) -> dict[str, Any]:
        """Return the explicitly set fields among `field_names`, by default all of `WatchSettings`."""
        fields = set(field_names or WatchSettings.model_fields)
        return self.model_dump(mode="json", include=fields, exclude_unset=True)

    def export_to_environment(self) -> None:
        """Pass `voice` and `webhook` to child workers, and keep them from reading a config file."""
        os.environ["LANTERN_CONFIG"] = os.devnull
        os.environ.update(
            {env_var: getattr(self, field) or "" for field, env_var in _ENV_VAR_BY_FIELD.items()}
        )


def load_config(file: Path | None = None, **flags: Any) -> LanternConfig:
    """Merge the configuration file, the environment and `flags`.

    Args:
        file: The TOML file. The default is `LANTERN_CONFIG`, or else lantern/config.toml in the user's
            configuration directory, if it exists.
        **flags: Values by field name. None, False and empty collections count as unset.

    Raises:
        UsageError: If the file cannot be read or a value is invalid. The message names the source.
    """
    values = _read_config_file(file)
    for field, env_var in _ENV_VAR_BY_FIELD.items():
        if value := os.environ.get(env_var, "").strip():
            _validate_values({field: value}, env_var)
            values[field] = value
    for field, value in flags.items():
        if value not in (None, False, (), [], {}):
            _validate_values({field: value}, f"--{_FLAG_BY_FIELD.get(field, field)}")
            values[field] = {**values.get(field, {}), **value} if isinstance(value, dict) else value
    return LanternConfig.model_validate(values)


def _read_config_file(file: Path | None) -> dict[str, Any]:
    explicit_path = str(file or os.environ.get("LANTERN_CONFIG", ""))
    path = Path(explicit_path).expanduser() if explicit_path else user_config_path("lantern") / "config.toml"
    if explicit_path == os.devnull or not (explicit_path or path.exists()):
        return {}
    text = read_text(path)
    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = " The file contains a no-break space (U+00A0). Replace it." if "\xa0" in text else ""
        raise UsageError(f"{path} is not valid TOML: {error}.{hint}") from None
    _validate_values(values, str(path), is_from_file=True)
    return values


def _validate_values(values: dict[str, Any], source: str, *, is_from_file: bool = False) -> None:
    """Raise a `UsageError` that names `source`, a file, variable or flag, if `values` is invalid."""
    try:
        LanternConfig.model_validate(values)
    except ValidationError as error:
        description = format_first_error(error, LanternConfig)
        field, *nested_location = error.errors()[0]["loc"]
        if field == "checks" and not is_from_file:
            source = f"--check-{nested_location[1]}"
        if not is_from_file:
            description = (
                description.partition(": ")[2]
                if field != "thresholds"
                else description.removeprefix("thresholds.")
            )
        raise UsageError(f"{source}: {description.removesuffix('.')}.") from None
