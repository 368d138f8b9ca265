"""The keys of a rulebook's TOML file. The loader accepts no others, and the JSON Schema describes them."""

from typing import Any

from pydantic import BaseModel, ConfigDict, create_model

from neuron_core.schema.shorthand import ValueSchema
from neuron_core.schema.traversal import JsonSchema
from solvers.rulebooks.decision_tables.config import DecisionTableConfig
from solvers.rulebooks.tables import TableFile
lazy from neuron_core.schema.toml_schema import build_toml_schema


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class FactAnnotations(_Section):
    """The keys that a fact's schema may have besides JSON Schema's keywords.

    Attributes:
        ask: The question for this fact, for both a person and the model.
        unit: The unit to which a number is converted, such as "kg" or "USD".
        from_table: The table whose keys are the allowed values.
        given: Whether the fact is never extracted from text.
        judged: Whether a model judges which option applies, instead of copying it from the text.
    """

    ask: str
    unit: str
    from_table: str
    given: bool
    judged: bool


class RulebookFile(_Section):
    """A Synapse rulebook.

    Attributes:
        name: The name to show in messages. The default is the file's name.
        description: Free text.
        decides: The names whose values form the decision.
        require: Conditions that valid facts always satisfy.
        program: The file of a solver program, instead of `[define]`.
        facts: The schema of each fact.
        define: Named expressions over facts, tables and other definitions.
        tables: Constants, inline or from a file.
        decision_tables: Decision tables in spreadsheets, by the name of their value.
    """

    name: str = ""
    description: str = ""
    decides: list[str] | str
    require: list[str] | str = []
    program: str | None = None
    facts: dict[str, ValueSchema] = {}
    define: dict[str, str | float | bool] = {}
    tables: dict[str, Any] = {}
    decision_tables: dict[str, DecisionTableConfig] = {}


def build_rulebook_schema() -> JsonSchema:
    """Return the JSON Schema of a rulebook's TOML file."""
    # `TableFile` is a named tuple, which pydantic would describe as a list. Any other value is a constant.
    fields: dict[str, Any] = {
        name: (annotation, TableFile._field_defaults.get(name, ...))
        for name, annotation in TableFile.__annotations__.items()
    }
    table_model = create_model("TableFile", __base__=_Section, __doc__=TableFile.__doc__, **fields)
    schema = build_toml_schema(RulebookFile, build_toml_schema(FactAnnotations)["properties"])
    table_schema = {key: value for key, value in build_toml_schema(table_model).items() if key != "$schema"}
    schema["properties"]["tables"]["additionalProperties"] = {"anyOf": [table_schema, {}]}
    return schema
