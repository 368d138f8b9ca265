"""The monitoring options that `lantern` and `lantern agent` share, and their conversion to a config."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from lantern.config import LanternConfig, load_config
from neuron_core import UsageError, to_single_line

_WATCH_OPTIONS = (
    click.option(
        "--threshold",
        "thresholds",
        multiple=True,
        metavar="NAME=LEVEL",
        help="memory=70, cpu=80, disk=85, or load=2 for each core. A percentage above 100 turns it off.",
    ),
    click.option("--hold", metavar="TIME", help="How long a breach lasts before it alerts.  [default: 60s]"),
    click.option("--remind", metavar="TIME", help="How often to repeat an alert.  [default: 4h]"),
    click.option("--mount", "mounts", multiple=True, metavar="PATH", help="Watch only these file systems."),
    click.option("--ignore-mount", "ignore_mounts", multiple=True, metavar="GLOB", help="Skip these mounts."),
    click.option("--check-url", multiple=True, metavar="URL", help="Alert unless it answers without error."),
    click.option("--check-port", multiple=True, metavar="[HOST:]PORT", help="Alert unless it is open."),
    click.option("--check-process", multiple=True, metavar="NAME", help="Alert unless it runs."),
    click.option("--config", "file", type=click.Path(path_type=Path), help="A TOML file of these settings."),
)


def add_watch_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the click `command` with the options that `lantern` and `lantern agent` share."""
    for option in reversed(_WATCH_OPTIONS):
        command = option(command)
    return command


def load_config_from_flags(file: Path | None, thresholds: tuple[str, ...], **flags: Any) -> LanternConfig:
    """Load the configuration from the parsed command line.

    Args:
        file: The value of `--config`.
        thresholds: The `NAME=LEVEL` values of `--threshold`.
        **flags: The other options, by parameter name.

    Raises:
        UsageError: If an option or the configuration file is invalid.
    """
    levels = {}
    for assignment in thresholds:
        name, separator, level = assignment.partition("=")
        if not separator:
            raise UsageError(
                f'--threshold "{to_single_line(assignment)}": write NAME=LEVEL, as in memory=70.'
            )
        levels[name.strip().lower()] = level
    checks = [{kind: target} for kind in ("url", "port", "process") for target in flags.pop(f"check_{kind}")]
    return load_config(file, thresholds=levels, checks=checks, **flags)
