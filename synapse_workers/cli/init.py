"""`synapse init`: copies the starter project from the package's `starter` directory."""

import os
import shlex
from importlib.resources import files
from pathlib import Path

import click

from neuron_core.errors import UsageError
from synapse_workers.cli.schema import format_file_schema

_STARTER_FILES = ("workflow.toml", "roles.py", "messages.csv", "test_workflow.py")
# The first line of the starter's workflow.toml refers to this file.
_SCHEMA_FILE = "workflow.schema.json"


@click.command("init")
@click.argument("directory", type=click.Path(path_type=Path), default=".")
def command(directory: Path) -> None:
    """Create a small working project in DIRECTORY.

    The default is the current directory. No existing file is overwritten.
    """
    contents = {
        name: files("synapse_workers").joinpath("starter", name).read_bytes() for name in _STARTER_FILES
    }
    contents[_SCHEMA_FILE] = format_file_schema("workflow").encode()
    if existing_names := [name for name in contents if os.path.lexists(directory / name)]:
        raise UsageError(
            f"{directory / existing_names[0]} exists already. Specify a new directory: synapse init DIRECTORY"
        )
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            (directory / name).write_bytes(content)
    except OSError as error:
        raise UsageError(
            f"Cannot write to {directory}: {error.strerror}. Specify another directory."
        ) from None
    click.echo(f"Wrote {', '.join(contents)}. It runs without a model or Redis. Try:\n")
    if directory != Path():
        click.echo(f"  cd {shlex.quote(str(directory))}")
    click.echo("  synapse check workflow.toml")
    click.echo("""  synapse run workflow.toml --input '{"text": "The site is down"}'""")
    click.echo("  synapse run workflow.toml --inputs messages.csv")
    click.echo("  pytest")
