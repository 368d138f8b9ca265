"""The specification of a rulebook role (`rulebook = ...`), which decides a case with an SMT solver.

A model takes part only if `rulebook.text` is set, to extract facts from that text.
"""

from neuron_core.conditions import parse_expression
from neuron_core.conditions.tree import FieldPath
from neuron_core.serialization.toml.line_index import Location
from synapse_workers.workflow.role_config import RoleConfig, RulebookConfig
from synapse_workers.workflow.role_specs.base import RoleSpec


class RulebookSpec(RoleSpec):
    """A role whose result is a rulebook's decision, and whose outcome is the status of that decision."""

    name, pool = "rulebook", "solver"
    allowed_keys = frozenset(
        {"rulebook", "model", "fallback_model", "thinking", "max_tokens", "context_tokens"}
    )

    @classmethod
    def get_outcomes(cls, role: RoleConfig) -> dict[str, Location]:
        return dict.fromkeys(("decided", "needs_facts", "conflict"), ("rulebook",))

    @classmethod
    def get_model_condition(cls, role: RoleConfig) -> str | None:
        return "true" if get_rulebook_config(role).text else None

    @classmethod
    def get_model_visible_fields(cls, role: RoleConfig) -> list[FieldPath]:
        expression = get_rulebook_config(role).text
        return [*parse_expression(expression).field_paths] if expression else []

    @classmethod
    def get_source_fields(cls, role: RoleConfig) -> list[FieldPath]:
        config = get_rulebook_config(role)
        if not (config.text or config.facts):
            return [(name,) for name in config.rules.facts]
        expressions = filter(None, (config.text, config.facts))
        return [path for expression in expressions for path in parse_expression(expression).field_paths]

    @classmethod
    def get_echoed_fields(cls, role: RoleConfig) -> list[str]:
        rules = get_rulebook_config(role).rules
        decides_input_fact = not rules.facts.keys().isdisjoint(rules.decides)
        return ["facts", "because", "proof", *(["values"] if decides_input_fact else [])]


def get_rulebook_config(role: RoleConfig) -> RulebookConfig:
    """Return the `rulebook` table of `role`, which must be a rulebook role."""
    assert role.rulebook
    return role.rulebook
