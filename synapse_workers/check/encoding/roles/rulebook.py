"""Symbolic execution of a rulebook role.

`SymbolicDecision` encodes the rules. The list that a fan-out outputs has any decisions that match a schema
which is derived from them.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from neuron_core.conditions import parse_expression
from solvers.rulebooks.rules import Rules
from solvers.smt.containers import encode_equality
from solvers.smt.schema_encoder import encode_equals_constant, encode_schema
from solvers.smt.terms import Term, all_of, any_of, implies, negate
from solvers.smt.values import ABSENT, SymbolicValue
from synapse_workers.check.encoding.payloads import create_payload_variable
from synapse_workers.check.encoding.roles.base import RoleEncoder, build_shallow_schema
from synapse_workers.check.encoding.visit import SymbolicResult
from synapse_workers.workflow.definition import RulebookConfig
lazy from solvers.rulebooks.decision import Decision
lazy from solvers.rulebooks.value_schemas import infer_value_schemas
lazy from synapse_workers.check.encoding.rulebook_decision import SymbolicDecision

_STRING_LIST_SCHEMA = {"type": "array", "items": {"type": "string"}}


class RulebookEncoder(RoleEncoder):
    """Models a decision that has `values` only if it is "decided".

    Attributes:
        decision: The encoded decision, unless the environment has no solver.
        results: Each way in which the work can end.
    """

    decision: SymbolicDecision | None = None
    results: Sequence[SymbolicResult] = ()

    @property
    def config(self) -> RulebookConfig:
        """The role's `rulebook` table."""
        assert self.role.rulebook
        return self.role.rulebook

    def get_result_schema(self) -> dict[str, Any]:
        decision_schema = _build_decision_schema(self.config.rules, self.visit.environment.use_solver)
        must_match_output = self.role.output and not self.role.carry
        return (
            {**decision_schema, "allOf": [*decision_schema["allOf"], self.role.output]}
            if must_match_output
            else decision_schema
        )

    def encode_outcomes(self, result: SymbolicValue) -> dict[str, Term]:
        status = result.get_child("status")
        return {
            name: encode_equals_constant(self.formula, status, name)
            for name in self.role.spec.get_outcomes(self.role) or ()
        }

    def encode_work(self, path_condition: Term) -> list[SymbolicResult]:
        visit, config = self.visit, self.config
        inputs = {"text": ABSENT, "facts": ABSENT if config.text else visit.item}
        for key, expression, expected_type in (
            ("text", config.text, "string"),
            ("facts", config.facts, "object"),
        ):
            if expression:
                location = ("rulebook", key)
                path_condition, value = visit.encode_expression(
                    location, expression, visit.item, path_condition
                )
                inputs[key] = value
                claim = f'"{visit.name}" always gets its {key} from {expression}'
                has_valid_type = any_of(value[expected_type], value["null"])
                path_condition = visit.add_obligation(
                    location,
                    has_valid_type,
                    path_condition,
                    visit.item,
                    parse_expression(expression).field_and_item_paths,
                    claim,
                )
        if not visit.environment.use_solver:
            return super().encode_work(path_condition)
        # Two versions do not share this variable, because their rules or facts may differ.
        schema = _build_decision_schema(config.rules, with_types=False)
        result = create_payload_variable(self.formula, schema)
        is_valid = encode_schema(self.formula, result, schema)
        self.decision = decision = SymbolicDecision(visit, inputs["facts"], inputs["text"], result, is_valid)
        matches_output = encode_schema(
            self.formula, decision.value, None if self.role.carry else self.role.output
        )
        if visit.environment.is_shared:
            # Some decision always satisfies the constraint, so violating it is not a difference.
            self.formula.axioms.append(implies(path_condition, decision.constraint))
        path_condition = self.formula.intern_term(
            all_of(path_condition, decision.constraint, decision.is_defined, matches_output)
        )
        self.results = [
            SymbolicResult(name, all_of(path_condition, condition), decision.value)
            for name, condition in self.encode_outcomes(decision.value).items()
        ]
        return list(self.results)

    def encode_other_decision(self, other: RulebookEncoder) -> Term:
        """Return the term for: this visit and `other` both decide, with a different status or values."""
        assert self.decision and other.decision
        is_equal = all_of(
            *(
                encode_equality(
                    self.formula, self.decision.value.get_child(key), other.decision.value.get_child(key)
                )
                for key in ("status", "values")
            )
        )
        have_results = (
            any_of(*(result.condition for result in encoder.results)) for encoder in (self, other)
        )
        return all_of(*have_results, negate(is_equal))


@lru_cache(maxsize=64)
def _build_decision_schema(rules: Rules, with_types: bool) -> dict[str, Any]:
    """Return the schema of a decision of `rules`.

    `with_types` adds the types of the facts and of the values. Inferring the latter needs Z3.
    """

    def build_closed_object(fields: dict[str, Any]) -> dict[str, Any]:
        return {"type": "object", "properties": fields, "additionalProperties": False}

    def build_fact_schema(schema: dict[str, Any]) -> dict[str, Any]:
        value = {key: schema[key] for key in ("type", "enum", "minimum", "maximum") if key in schema}
        source = {"enum": ["given", "copied", "judged"]}
        fields = {"value": value, "source": source, "quote": {"type": ["string", "null"]}, "span": {}}
        return {**build_closed_object(fields), "required": list(fields)}

    value_schemas = infer_value_schemas(rules) if with_types else {name: {} for name in rules.decides}
    schema = build_shallow_schema(Decision)
    schema["properties"] |= {
        "status": {"enum": ["decided", "needs_facts", "conflict"]},
        "values": build_closed_object(value_schemas),
        "claim": {"type": "null"},
        # In a conflict, a given fact may violate its own schema.
        "facts": build_closed_object({name: build_fact_schema({}) for name in rules.facts}),
        **dict.fromkeys(("missing", "questions", "conflict", "judged"), _STRING_LIST_SCHEMA),
    }

    def build_status_conditional(
        status: str, then_properties: dict[str, Any], else_properties: dict[str, Any]
    ) -> dict[str, Any]:
        has_status = {"properties": {"status": {"const": status}}}
        return {
            "if": has_status,
            "then": {"properties": then_properties},
            "else": {"properties": else_properties},
        }

    non_empty, empty = {"minItems": 1}, {"maxItems": 0}
    valid_facts = {
        name: build_fact_schema(fact.schema if with_types else {}) for name, fact in rules.facts.items()
    }
    schema["allOf"] = [
        build_status_conditional(
            "decided", {"values": {"required": list(value_schemas)}}, {"values": build_closed_object({})}
        ),
        build_status_conditional(
            "needs_facts",
            {"missing": non_empty, "questions": non_empty},
            {"missing": empty, "questions": empty},
        ),
        build_status_conditional("conflict", {}, {"conflict": empty, "facts": {"properties": valid_facts}}),
    ]
    return schema
