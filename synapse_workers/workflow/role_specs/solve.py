"""The specification of a solve role (`solve = {...}`), which formalizes a problem and solves it.

A model formalizes the payload's `problem`, unless the payload already has the formal `source`.
"""

from collections.abc import Iterator

from neuron_core.error_text import format_suggestion_or_choices
from neuron_core.serialization.toml.line_index import Location
from synapse_workers.workflow.role_config import RoleConfig
from synapse_workers.workflow.role_specs.base import RoleSpec
lazy from solvers.backends import is_known_backend, list_backend_names


class SolveSpec(RoleSpec):
    """A role that ends with the ordinary outcome `verified` or the exceptional outcome `unverified`."""

    name, pool = "solve", "solver"
    allowed_keys = frozenset({"solve", "model", "fallback_model", "thinking", "max_tokens", "context_tokens"})

    @classmethod
    def get_outcomes(cls, role: RoleConfig) -> dict[str, Location]:
        return {"verified": ("solve",)}

    @classmethod
    def get_model_condition(cls, role: RoleConfig) -> str:
        return "has(problem) and not has(source)"

    @classmethod
    def get_model_visible_fields(cls, role: RoleConfig) -> list[tuple[str]]:
        return [("problem",)]

    @classmethod
    def get_source_fields(cls, role: RoleConfig) -> list[tuple[str]]:
        return [(name,) for name in ("problem", "language", "source", "objective", "asked")]

    @classmethod
    def find_config_errors(cls, role: RoleConfig) -> Iterator[tuple[Location, str]]:
        if role.solve and not is_known_backend(name := role.solve.backend):
            hint = format_suggestion_or_choices(name, list_backend_names())
            yield ("solve", "backend"), f'there is no backend "{name}". {hint}'
