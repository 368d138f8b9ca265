"""The JSON Schema of a workflow file, for editors."""

from typing import Annotated, Any

from pydantic import create_model
from pydantic.json_schema import WithJsonSchema

from neuron_core.schema.toml_schema import build_toml_schema
from neuron_core.schema.traversal import JsonSchema
from synapse_workers.workflow.definition import Workflow
from synapse_workers.workflow.key_validation import LOADER_ONLY_FIELDS
from synapse_workers.workflow.section import Name


def build_workflow_schema() -> JsonSchema:
    """Return the schema of `Workflow` with `name` optional, and without the keys that the loader sets."""
    fields: dict[str, Any] = dict.fromkeys(LOADER_ONLY_FIELDS, (Annotated[None, WithJsonSchema(None)], None))
    fields["name"] = (Name | None, None)
    return build_toml_schema(
        create_model("Workflow", __base__=Workflow, __doc__="A Synapse workflow.", **fields)
    )
