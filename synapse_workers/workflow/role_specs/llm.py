"""The specification of an LLM role (`prompt = "..."`), in which a model proposes the engine's steps."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

from neuron_core.conditions import ConditionError, parse_expression
from neuron_core.conditions.tree import FieldPath
from neuron_core.error_text import format_suggestion_or_choices
from neuron_core.rules.facts import FACT_NAMES
from neuron_core.rules.finish import find_string_comparisons
from neuron_core.schema.schema_view import SchemaView
from neuron_core.serialization.toml.line_index import Location
from synapse_workers.workflow.role_config import RoleConfig
from synapse_workers.workflow.role_specs.base import ENGINE_KEYS, RoleSpec


class LlmSpec(RoleSpec):
    """A role whose result a model writes: the fields of its `output` schema, or `text` if it has none."""

    name, pool = "llm", "llm"
    allowed_keys = ENGINE_KEYS | {
        "prompt", "examples", "sees", "outcome_field", "model", "fallback_model", "fallback",
        "context_tokens", "native_tools", "temperature", "max_tokens", "thinking", "finish",
        "memory", "stream",
    }  # fmt: skip
    # The engine enforces the `output` schema as a rule, so that the model can correct a rejected reply.
    validates_output = True

    @classmethod
    def matches_role(cls, role: RoleConfig) -> bool:
        return role.planner_mode == "llm" if role.planner_mode else bool(role.prompt)

    @classmethod
    def get_outcomes(cls, role: RoleConfig) -> dict[str, Location] | None:
        if not role.outcome_field:
            return {"done": ()}
        subschemas = SchemaView.from_schema(role.output).get_child(role.outcome_field).subschemas
        values = [
            value
            for schema in subschemas
            for value in schema.get("enum", [schema["const"]] if "const" in schema else [])
        ]
        is_string_enum = values and all(isinstance(value, str) for value in values)
        return dict.fromkeys(values, ("outcome_field",)) if is_string_enum else None

    @classmethod
    def get_model_condition(cls, role: RoleConfig) -> str:
        return "true"

    @classmethod
    def get_model_visible_fields(cls, role: RoleConfig) -> list[FieldPath]:
        return [()] if role.sees is None else [(key,) for key in role.sees]

    @classmethod
    def get_overriding_fields(cls, role: RoleConfig) -> Collection[str]:
        return SchemaView.from_schema(role.output).field_set.names if role.output else ("text",)

    @classmethod
    def find_config_errors(cls, role: RoleConfig) -> Iterator[tuple[Location, str]]:
        properties = (role.output or {}).get("properties", {})
        if role.outcome_field and role.outcome_field not in properties:
            hint = format_suggestion_or_choices(role.outcome_field, properties)
            yield ("outcome_field",), f'output has no field "{role.outcome_field}". {hint}'
        for tool in _find_unreachable_tools(role, role.finish.after if role.finish else ()):
            yield ("finish", "after"), f'"{tool}" can never run: the policies\' "after" lists form a cycle'
        if role.finish and role.finish.require:
            known_names = {*cls.get_overriding_fields(role), "output", *FACT_NAMES}
            with suppress(ConditionError):  # `key_validation` reports the syntax errors of all expressions.
                for message in _find_finish_errors(role.finish.require, known_names, properties):
                    yield ("finish", "require"), message


def _find_finish_errors(source: str, known_names: set[str], properties: dict[str, Any]) -> Iterator[str]:
    """Yield a message for each unknown field and each impossible enum value in the condition `source`."""
    condition = parse_expression(source)
    for name in sorted({str(path[0]) for path in condition.field_paths} - known_names):
        yield f'output has no field "{name}". {format_suggestion_or_choices(name, known_names)}'
    # A comparison with a value outside the field's enum is constant, so it would not constrain the reply.
    for name, literal in find_string_comparisons(condition):
        values = properties[name].get("enum") if isinstance(properties.get(name), dict) else None
        if values and literal not in values:
            hint = format_suggestion_or_choices(literal, [*map(str, values)])
            yield f'"{name}" is never "{literal}". {hint}'


def _find_unreachable_tools(role: RoleConfig, tools: Iterable[str]) -> list[str]:
    """Return those of `tools` that are in, or depend on, a cycle of the policies' `after` lists."""
    blocked = {policy.tool for policy in role.policies}
    while unblocked := blocked - {
        policy.tool for policy in role.policies if blocked.intersection(policy.after)
    }:
        blocked -= unblocked
    return [tool for tool in tools if tool in blocked]
