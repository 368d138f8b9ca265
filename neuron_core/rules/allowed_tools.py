"""The rule that rejects calls of tools that are unknown or not on an allowlist."""

from collections.abc import Iterable

from neuron_core.error_text import format_suggestion
from neuron_core.rules.base import Rule
from neuron_core.state import RunState
from neuron_core.steps import Rejection, Step, ToolStep


class AllowedToolsRule(Rule):
    """Allows only the engine's tools and, if `allowed` is given, only those that it names."""

    def __init__(self, allowed: Iterable[str] | None = None) -> None:
        self._allowed = None if allowed is None else {allowed} if isinstance(allowed, str) else set(allowed)

    def check(self, step: Step, state: RunState) -> Rejection | None:
        if not isinstance(step, ToolStep) or (step.name in state.tools and self._is_allowed(step.name)):
            return None
        if not step.name and step.malformed is not None:
            reason = f'A call must be JSON with "name" and "arguments", not: {step.malformed[:300]}'
            return Rejection("tool_schema_error", reason)
        allowed_names = [name for name in state.tools if self._is_allowed(name)]
        hint = (
            f"Use one of: {', '.join(allowed_names)}."
            if allowed_names
            else "No tool is allowed: answer without one."
        )
        suggestion = format_suggestion(step.name, allowed_names, inline=True)
        reason = f'The tool "{step.name[:80]}" is not allowed{suggestion}. {hint}'
        return Rejection("tool_not_allowed", reason, withdraw=True)

    def _is_allowed(self, name: str) -> bool:
        return self._allowed is None or name in self._allowed
