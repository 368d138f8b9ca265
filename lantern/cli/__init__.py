"""The entry point of the `lantern` console script."""

from lantern.cli.commands import lantern
from synapse_workers import run_command


def main() -> None:
    """Run the `lantern` command with the arguments of this process."""
    run_command(lantern)
