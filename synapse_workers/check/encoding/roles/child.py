"""Symbolic execution of a role that runs a child workflow."""

from neuron_core.schema.pydantic_models import BoundSchema, map_alternative_keys
from neuron_core.schema.schema_view import SchemaView
from solvers.smt.schema_encoder import encode_schema
from solvers.smt.terms import Term, all_of, implies
from solvers.smt.values import SymbolicObject, SymbolicValue, choose_first
from synapse_workers.check.encoding.child_runs import ChildRunEncoder
from synapse_workers.check.encoding.payloads import OverlayObject, ValidatedValue
from synapse_workers.check.encoding.roles.base import RoleEncoder
from synapse_workers.check.encoding.visit import SymbolicResult
from synapse_workers.workflow.guarantees import iter_declared_paths


class ChildEncoder(RoleEncoder):
    """Inlines the child run, with proof obligations on the child's `input` and the role's `output`."""

    def encode_work(self, path_condition: Term) -> list[SymbolicResult]:
        visit, role, file = self.visit, self.role, str(self.role.workflow)
        input_schema = visit.workflow.get_child(file).input
        names_by_alias = map_alternative_keys(input_schema)
        valid_path_condition, child_input = visit.require_schema(
            "workflow", input_schema, self._resolve_aliases(names_by_alias), path_condition
        )
        # A pydantic model may accept a payload that its schema rejects, so that run must be encoded too.
        if not isinstance(input_schema, BoundSchema):
            path_condition = valid_path_condition
        self.child_run = ChildRunEncoder(
            visit, file, path_condition, child_input, visit.taint.copy_to_aliases(names_by_alias)
        )
        path_condition, output, taint, _ = self.child_run.output_message
        if role.output:
            # Carried fields may supply what the child's output lacks. If the child does not declare the
            # fields, `output` is assumed instead of proved.
            schema = {**role.output, "required": []} if role.carry else role.output
            is_valid = encode_schema(self.formula, output, schema)
            field_paths = list(iter_declared_paths(SchemaView.from_schema(schema)))
            is_declared = all_of(*(output.get_path(path)["declared"] for path in field_paths))
            claim = f'what its child returns fits the output of "{visit.name}"'
            visit.add_obligation(
                ("output",),
                implies(is_declared, is_valid),
                path_condition,
                output,
                field_paths,
                claim,
                "schema_mismatch",
            )
            path_condition, output = (
                all_of(path_condition, is_valid),
                ValidatedValue(output, SchemaView.from_schema(schema)),
            )
        return [SymbolicResult("done", path_condition, output, child_taint=taint)]

    def _resolve_aliases(self, names_by_alias: dict[str, str]) -> SymbolicValue:
        """Return the payload, in which each absent alias in `names_by_alias` has the value of its name."""
        payload, fields = self.visit.item, {}
        for alias, name in names_by_alias.items():
            value = payload.get_child(alias)
            fields[alias] = choose_first(self.formula, [(value["present"], value)], payload.get_child(name))
        return (
            OverlayObject(self.formula, SymbolicObject(fields), payload, overriding_fields=fields)
            if fields
            else payload
        )
