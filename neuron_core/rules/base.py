"""The base class of rules, which the `Evaluator` applies to each step and each model request."""

from collections.abc import Mapping
from typing import Any

from neuron_core.models.base import ChatRequest
from neuron_core.state import RunState
from neuron_core.steps import Rejection, Step


class Rule:
    """A pure check of a run's steps. Each method approves by default, so override those that you need."""

    def check(self, step: Step, state: RunState) -> Rejection | str | None:
        """Return None to approve `step` in `state`, or a reason or a `Rejection` to reject it."""
        return None

    def rules_out(self, tool: str | None, fields: Mapping[str, Any], state: RunState) -> bool:
        """Return whether `check` would now reject every step that matches `tool` and `fields`.

        The model is not offered such a step, so it wastes no turn on it.

        Args:
            tool: The name of a tool, or None for a completion.
            fields: The arguments or output fields that are already fixed. The others may have any value.
            state: The run so far.
        """
        return False

    def check_request(
        self, request: ChatRequest, context_tokens: int, state: RunState
    ) -> Rejection | str | None:
        """Check `request` before it is sent to a model whose context window is `context_tokens`.

        Returns:
            None to approve it, or a reason or a `Rejection`, which fails the run.
        """
        return None
