"""The `synapse` command line.

Each module whose name does not start with an underscore is the subcommand of that name, and defines it as
`command`. A module is imported only when its subcommand runs or is listed. A command function's docstring is
its help text, and its return value is the exit status.

`synapse --help` imports every command, so commands import Celery, Redis, FastAPI and the solvers lazily.
"""

import atexit
import gc
import importlib
import os
import pkgutil
import signal
import sys

import click

from neuron_core.errors import SynapseError, UsageError


class _LazyCommandGroup(click.Group):
    """A click group that discovers its subcommands from the modules of this package."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_")

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="neuron-synapse")
def synapse() -> None:
    """Run, verify and operate workflows of rules, models and solvers."""


def run_command(command: click.Command) -> None:
    """Run the click `command`, and exit the process with its return value as the status.

    A `UsageError` exits with status 2, and any other `SynapseError` with 1. SIGTERM and SIGHUP raise
    `SystemExit`, so cleanup code runs as it does after Ctrl-C.
    """
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda received_signal, _: sys.exit(128 + received_signal))
    # With the default settings, garbage collection during imports and at exit takes much of a short command's
    # time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    try:
        sys.exit(command.main(standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
    except BrokenPipeError:
        # Redirect standard output, so that the flush at exit does not raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except SynapseError as error:
        click.echo(f"error: {error}", err=True)
        sys.exit(2 if isinstance(error, UsageError) else 1)


def main() -> None:
    """Run the `synapse` command. This is the entry point of the console script."""
    run_command(synapse)
