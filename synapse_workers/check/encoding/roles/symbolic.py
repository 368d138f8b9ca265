"""Symbolic execution of a role that has a function (`call`), ordered rules, or both."""

from typing import Any

from neuron_core.planners.symbolic import get_payload_parameter_names
from neuron_core.schema.pydantic_models import to_normalized_schema
from neuron_core.schema.schema_view import SchemaView
from solvers.smt.schema_encoder import encode_schema
from solvers.smt.terms import TRUE, Term, all_of, negate
from solvers.smt.values import SymbolicObject, SymbolicValue, encode_constant
from solvers.smt.variables import SymbolicVariable
from synapse_workers.check.encoding.payloads import ValidatedValue
from synapse_workers.check.encoding.roles.base import RoleEncoder
from synapse_workers.check.encoding.tool_calls import ToolCallEncoder
from synapse_workers.check.encoding.visit import SymbolicResult, SymbolicVisit
from synapse_workers.workflow.definition import RuleConfig

# Used instead of a rule's index for the call of the role's own function.
ROLE_FUNCTION_INDEX = -1


class SymbolicRoleEncoder(RoleEncoder):
    """Encodes the rules exactly, and models functions and tools by their `output` schema.

    Attributes:
        function_result: The variable for what the role's own function returns. `result` is for a rule's tool.
        tool_calls: The encoding of the calls.
    """

    function_result: SymbolicVariable | None = None

    def __init__(self, visit: SymbolicVisit) -> None:
        super().__init__(visit)
        self.tool_calls = ToolCallEncoder(visit)

    def encode_work(self, path_condition: Term) -> list[SymbolicResult]:
        visit, role, formula = self.visit, self.role, self.formula
        visit.rule_input = visit.item
        if role.call:
            path_condition, _ = self.tool_calls.encode_rule_call(
                ROLE_FUNCTION_INDEX, role.call, visit.item, path_condition
            )
            path_condition, self.function_result = visit.create_external_value(
                "call", self.get_function_schema(), path_condition
            )
            visit.rule_input = self.function_result
        if not role.rules:
            return [SymbolicResult("done", path_condition, self.function_result)]
        if any(rule.tool for rule in role.rules):
            is_result_valid, self.result = visit.create_external_value(
                "result", self.get_schema_before_carry(), TRUE
            )
        is_unmatched, results = path_condition, []
        for index, rule in enumerate(role.rules):
            location = ("rules", index, "when")
            is_unmatched, when_value = visit.encode_expression(
                location, rule.when or "true", visit.rule_input, is_unmatched, "boolean"
            )
            visit.rule_matches.append(all_of(path_condition, when_value["boolean"], when_value["flag"]))
            visit.rule_selected.append(
                is_selected := formula.intern_term(all_of(is_unmatched, when_value["flag"]))
            )
            is_unmatched = formula.intern_term(all_of(is_unmatched, negate(when_value["flag"])))
            if rule.tool:
                is_selected, arguments = self._encode_arguments(index, rule, is_selected)
                is_selected, child_output = self.tool_calls.encode_rule_call(
                    index, rule.tool, arguments, is_selected
                )
                if child_output:
                    output = (
                        ValidatedValue(child_output.payload, SchemaView.from_schema(role.output))
                        if role.output
                        else child_output.payload
                    )
                    is_valid = TRUE if role.carry else encode_schema(formula, output, role.output)
                    results.append(
                        SymbolicResult(
                            rule.outcome,
                            all_of(child_output.is_sent, is_valid),
                            output,
                            child_taint=child_output.taint,
                        )
                    )
                else:
                    results.append(
                        SymbolicResult(rule.outcome, all_of(is_selected, is_result_valid), self.result)
                    )
            else:
                results.append(SymbolicResult(rule.outcome, is_selected, self.function_result))
        visit.no_rule_matches = is_unmatched
        return results

    def _encode_arguments(
        self, rule_index: int, rule: RuleConfig, path_condition: Term
    ) -> tuple[Term, SymbolicValue]:
        """Return the path condition after the arguments of `rule` are evaluated, and the arguments."""
        if rule.arguments is None:
            rule_input, names = self.visit.rule_input, self.get_child_parameters(rule)
            if names is None:
                return path_condition, rule_input
            return path_condition, SymbolicObject({name: rule_input.get_child(name) for name in names})
        values = {}
        for name, argument in rule.arguments.items():
            if isinstance(argument, str):
                location = ("rules", rule_index, "arguments", name)
                path_condition, values[name] = self.visit.encode_expression(
                    location, argument, self.visit.rule_input, path_condition
                )
            else:
                values[name] = encode_constant(argument)
        return path_condition, SymbolicObject(values)

    def get_child_parameters(self, rule: RuleConfig) -> list[str] | None:
        """Return the payload fields that the child workflow of `rule` takes, or None for all of them."""
        file = self.role.child_tools.get(rule.tool or "")
        return get_payload_parameter_names(self.visit.workflow.get_child(file).input or {}) if file else None

    def get_function_schema(self) -> dict[str, Any] | None:
        """Return the schema of the result of `call`, or None if `output` describes a rule's tool."""
        return (
            None
            if any(rule.tool for rule in self.role.rules)
            else self.get_schema_before_carry(with_defaults=True)
        )

    def get_schema_before_carry(self, *, with_defaults: bool = False) -> dict[str, Any] | None:
        """Return the role's `output` without requiring the fields that `carry` supplies.

        Args:
            with_defaults: Whether to describe the result after validation has filled in defaults. It is
                ignored if `carry` is true.
        """
        output, carry = self.role.output, self.role.carry
        if output and with_defaults and carry is not True:
            output = to_normalized_schema(output)
        if not output or not isinstance(carry, tuple):
            return output
        return {**output, "required": [key for key in output.get("required", ()) if key not in carry]}
