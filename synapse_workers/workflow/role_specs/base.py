"""The base class of role specifications, which describe a kind of role without executing it."""

from collections.abc import Collection, Iterator
from typing import ClassVar

from neuron_core.conditions.tree import FieldPath
from neuron_core.serialization.toml.line_index import Location
from synapse_workers.workflow.role_config import Pool, RoleConfig

# The keys of the kinds that run on the agent engine: symbolic roles and LLM roles.
ENGINE_KEYS = frozenset(
    {
        "tools",
        "policies",
        "evaluator",
        "root",
        "dotfiles",
        "max_steps",
        "max_rejections",
        "tool_timeout",
        "repeatable",
    }
)


class RoleSpec:
    """The static properties of one kind of role. It is used as a class, through `Role.spec`.

    The methods about fields declare the kind's data flow for taint tracking (`workflow/taint.py`), so the
    guarantees `not_from_model` and `hidden_from_models` are only as sound as they are.

    Attributes:
        name: The name of the kind. By default it is also the key that selects the kind.
        pool: The worker pool in which a step starts. The step may later move to another pool.
        allowed_keys: The keys that this kind accepts in addition to those common to all roles.
        forbidden_keys: The common keys that this kind rejects.
        validates_output: Whether the work validates its own result against the role's `output` schema, so
            that the step pipeline does not have to.
    """

    name: ClassVar[str]
    pool: ClassVar[Pool] = "rules"
    allowed_keys: ClassVar[frozenset[str]]
    forbidden_keys: ClassVar[frozenset[str]] = frozenset()
    validates_output: ClassVar[bool] = False

    @classmethod
    def matches_role(cls, role: RoleConfig) -> bool:
        """Return whether the keys of `role` select this kind."""
        return getattr(role, cls.name) is not None

    @classmethod
    def get_outcomes(cls, role: RoleConfig) -> dict[str, Location] | None:
        """Map each ordinary outcome of `role` to the key that declares it.

        Returns:
            The mapping, with locations relative to the role's table, or None if any outcome is possible.
        """
        return {"done": ()}

    @classmethod
    def get_model_condition(cls, role: RoleConfig) -> str | None:
        """Return the condition on the payload under which `role` calls a model, or None if it never does."""
        return None

    @classmethod
    def get_model_visible_fields(cls, role: RoleConfig) -> Collection[FieldPath]:
        """Return the payload fields that `role` sends to its model. The empty path is the whole payload."""
        return [()]

    @classmethod
    def get_source_fields(cls, role: RoleConfig) -> Collection[FieldPath]:
        """Return the payload fields from which `role` computes its result.

        If a model wrote any of them, the whole result counts as written by a model.
        """
        return ()

    @classmethod
    def get_echoed_fields(cls, role: RoleConfig) -> Collection[str]:
        """Return the result fields of `role` that quote its source fields, and are hidden if a source is."""
        return ()

    @classmethod
    def get_overriding_fields(cls, role: RoleConfig) -> Collection[str] | None:
        """Return the result fields of `role` that may overwrite a carried field, or None if all may."""
        return None

    @classmethod
    def find_config_errors(cls, role: RoleConfig) -> Iterator[tuple[Location, str]]:
        """Yield the location, relative to the role's table, and the message of each error in `role`."""
        return iter(())
