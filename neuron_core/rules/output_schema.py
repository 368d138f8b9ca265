"""The rule that validates a completion's output against a JSON Schema."""

from typing import Any

from neuron_core.rules.base import Rule
from neuron_core.schema.validation import find_violation
from neuron_core.state import RunState
from neuron_core.steps import CompletionStep, Rejection, Step


class OutputSchemaRule(Rule):
    """Rejects a completion whose output does not match `schema`."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._schema = schema

    def check(self, step: Step, state: RunState) -> Rejection | None:
        if not isinstance(step, CompletionStep):
            return None
        problem: str | None
        if step.malformed is not None:
            fields = ", ".join(self._schema.get("properties", ()))
            problem = "it must be one JSON object" + (f" with the fields {fields}" if fields else "")
        else:
            problem = step.validation_error or find_violation(self._schema, step.output)
        return Rejection("output_schema_error", f"Mend the output: {problem}.") if problem else None
