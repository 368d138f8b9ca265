"""The base class for the symbolic execution of one kind of role.

`step_encoder` adds the stages that all kinds share: visit limits, approval, fan-out and `carry`.
"""

from typing import Any

from pydantic import BaseModel

from neuron_core.schema.schema_view import SchemaView
from solvers.smt.terms import FALSE, TRUE, Term, all_of
from solvers.smt.values import SymbolicValue
from solvers.smt.variables import SymbolicVariable
from synapse_workers.check.encoding.visit import SymbolicResult, SymbolicVisit
from synapse_workers.workflow.definition import Role


class RoleEncoder:
    """Encodes the work of one visit.

    By default the work returns an arbitrary value that matches a schema. A kind of role that behaves so needs
    to override only `get_result_schema` and `encode_outcomes`. One that overrides `encode_work` also needs a
    case in `check/replay/roles.py`.

    Attributes:
        result: The variable for the value that the work gets from outside the workflow, if there is one.
        is_result_replied: Whether `result` is a model's reply.
        outcome_conditions: What `encode_outcomes` returned for `result`.
    """

    result: SymbolicVariable | None = None
    is_result_replied: Term = FALSE

    def __init__(self, visit: SymbolicVisit) -> None:
        self.visit, self.role, self.formula = visit, visit.role, visit.formula
        self.outcome_conditions: dict[str, Term] = {}

    @classmethod
    def get_max_wait_seconds(cls, role: Role) -> float:
        """Return the longest time for which the work of `role` is configured to wait."""
        return 0

    def get_result_schema(self) -> dict[str, Any] | None:
        """Return the schema that the work's result is assumed to match, or None if it can be anything."""
        return self.role.output

    def encode_outcomes(self, result: SymbolicValue) -> dict[str, Term]:
        """Return each outcome's condition on `result`. The conditions must be mutually exclusive."""
        return {"done": TRUE}

    def encode_arrival(self) -> Term:
        """Return the path condition at the start of the step."""
        return self.visit.is_reached

    def encode_timeout(self, path_condition: Term) -> tuple[Term, SymbolicValue]:
        """Add an exit for a timeout before the work, if this kind of role has one.

        Returns:
            `path_condition` restricted to the runs without that timeout, and the payload in those runs.
        """
        return path_condition, self.visit.received_payload

    def encode_work(self, path_condition: Term) -> list[SymbolicResult]:
        """Encode the work for the runs in which `path_condition` is true, and return each way it can end."""
        path_condition, self.result = self.visit.create_external_value(
            "result", self.get_result_schema(), path_condition, replied=self.is_result_replied
        )
        self.outcome_conditions = self.encode_outcomes(self.result)
        return [
            SymbolicResult(name, all_of(path_condition, condition), self.result)
            for name, condition in self.outcome_conditions.items()
        ]


def build_shallow_schema(result_type: type[BaseModel]) -> dict[str, Any]:
    """Return a schema with the names and JSON types of the top-level fields of `result_type`."""
    schema_view = SchemaView.from_schema(result_type.model_json_schema(mode="serialization"))
    fields = {
        name: {
            "type": sorted(
                {
                    subschema["type"]
                    for subschema in schema_view.get_child(name).subschemas
                    if "type" in subschema
                }
            )
        }
        for name in sorted(schema_view.field_set.names)
    }
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
