"""Symbolic execution of an LLM role."""

import json
from contextlib import suppress
from typing import Any

from neuron_core.conditions import parse_expression
from neuron_core.schema.pydantic_models import to_normalized_schema
from solvers.smt.schema_encoder import encode_equals_constant
from solvers.smt.terms import FALSE, TRUE, Term, all_of, any_of, negate
from solvers.smt.values import SymbolicValue
from synapse_workers.check.encoding.roles.base import RoleEncoder
from synapse_workers.check.encoding.tool_calls import ToolCallEncoder
from synapse_workers.check.encoding.visit import ProofObligation, SymbolicResult, SymbolicVisit
from synapse_workers.workflow.routing import resolve_targets

_TEXT_REPLY_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


class LlmEncoder(RoleEncoder):
    """Models an LLM that may give any reply that matches `output`, and make any call that policies allow."""

    is_result_replied = TRUE

    def __init__(self, visit: SymbolicVisit) -> None:
        super().__init__(visit)
        self.tool_calls = ToolCallEncoder(visit)

    def get_result_schema(self) -> dict[str, Any] | None:
        role, output = self.role, self.role.output and to_normalized_schema(self.role.output)
        if role.fallback:
            return output  # A fallback function is constrained by `output` alone.
        if not output:
            return {**_TEXT_REPLY_SCHEMA, "additionalProperties": False}
        required = [*output.get("required", ()), *filter(None, [role.outcome_field])]
        return {**output, "required": list(dict.fromkeys(required))}

    def encode_outcomes(self, result: SymbolicValue) -> dict[str, Term]:
        """Return each outcome's condition. The outcome "" represents all that no schema or route names."""
        if not (outcome_field := self.role.outcome_field):
            return super().encode_outcomes(result)
        routed_outcomes = [
            route.when for route in self.visit.workflow.outgoing_routes[self.visit.name] if route.when
        ]
        outcomes = dict.fromkeys([*(self.role.spec.get_outcomes(self.role) or ()), *routed_outcomes])
        conditions = {
            name: self._encode_selects_outcome(result.get_child(outcome_field), name) for name in outcomes
        }
        return {**conditions, "": negate(any_of(*conditions.values()))}

    def encode_work(self, path_condition: Term) -> list[SymbolicResult]:
        visit, outcome_field = self.visit, self.role.outcome_field
        if key_expression := self.role.memory:
            path_condition, key = visit.encode_expression(
                ("memory",), key_expression, visit.item, path_condition
            )
            claim = f'"{visit.name}" has a key for its memory'
            path_condition = visit.add_obligation(
                ("memory",),
                negate(key["null"]),
                path_condition,
                visit.item,
                parse_expression(key_expression).field_and_item_paths,
                claim,
            )
        self.tool_calls.encode_model_calls(path_condition)
        results = super().encode_work(path_condition)
        assert self.result
        self.formula.soft_constraints.append(
            can_finish := self.tool_calls.encode_finish_condition(self.result)
        )
        results = [result._replace(condition=all_of(result.condition, can_finish)) for result in results]
        if (
            outcome_field
            and visit.workflow.outgoing_routes[visit.name]
            and not resolve_targets(visit.workflow, visit.name, "")
        ):
            hint = (
                f'make "{outcome_field}" a required field with an enum in output, '
                "or add a route with [when=*]"
            )
            claim = f'each outcome of "{visit.name}" has a route'
            visit.obligations.append(
                ProofObligation(("outcome_field",), results[-1].condition, claim, hint=hint)
            )
        return results

    def _encode_selects_outcome(self, field_value: SymbolicValue, outcome: str) -> Term:
        """Return the condition under which `field_value` selects `outcome`.

        A value that is not a string selects the outcome with its JSON text, so `[when=true]` matches a
        boolean.
        """
        options = [
            encode_equals_constant(self.formula, field_value, outcome),
            negate(field_value["present"]) if outcome == "null" else FALSE,
        ]
        with suppress(ValueError):
            if not isinstance(value := json.loads(outcome, parse_constant=str), str):
                options.append(encode_equals_constant(self.formula, field_value, value))
        return any_of(*options)
