"""The rule that validates a call's arguments against its tool's JSON Schema."""

from neuron_core.rules.base import Rule
from neuron_core.schema.stored_fields import omit_computed_fields
from neuron_core.schema.validation import find_violation
from neuron_core.state import RunState
from neuron_core.steps import Rejection, Step, ToolStep

_ANY_OBJECT = {"type": "object"}
_EXTRA_PROPERTY_KEYWORDS = {
    "additionalProperties",
    "patternProperties",
    "allOf",
    "anyOf",
    "oneOf",
    "$ref",
    "if",
}


class ToolSchemaValidationRule(Rule):
    """Rejects arguments that are missing, unknown, of the wrong type or not JSON."""

    def check(self, step: Step, state: RunState) -> Rejection | None:
        if not isinstance(step, ToolStep) or step.name not in state.tools:
            return None
        problem: str | None
        if step.malformed is not None:
            problem = f"they must be one valid JSON object, not: {step.malformed[:300]}"
        else:
            schema = state.tools[step.name].parameters
            # Forbid unknown arguments by default, since an MCP server may silently ignore a misspelled one.
            if schema.get("properties") and _EXTRA_PROPERTY_KEYWORDS.isdisjoint(schema):
                schema = {**schema, "additionalProperties": False}
            problem = None if schema == _ANY_OBJECT else find_violation(schema, step.proposed_arguments)
            if problem and (adapter := state.tools[step.name].argument_adapter):
                problem = find_violation(schema, omit_computed_fields(adapter, step.proposed_arguments))
        if problem is None:
            return None
        return Rejection("tool_schema_error", f"Mend the arguments of {step.name}: {problem}.")
