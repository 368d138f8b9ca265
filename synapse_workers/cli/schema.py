"""`synapse schema`: prints the JSON Schema of workflow files or of rulebooks."""

import json

import click

lazy from solvers.rulebooks.file_format import build_rulebook_schema
lazy from synapse_workers.workflow.file_schema import build_workflow_schema


@click.command("schema")
@click.argument("kind", type=click.Choice(["workflow", "rulebook"]))
def command(kind: str) -> None:
    """Print the JSON Schema of workflow files or of rulebooks.

    Save it, and begin a TOML file with "#:schema ./FILE.json" to get completion and validation in an editor.
    """
    click.echo(format_file_schema(kind), nl=False)


def format_file_schema(kind: str) -> str:
    """Return the JSON text of the schema for `kind`, which is "workflow" or "rulebook"."""
    schema = build_workflow_schema() if kind == "workflow" else build_rulebook_schema()
    return json.dumps(schema, indent=2) + "\n"
