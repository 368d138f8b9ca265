"""A tool wrapper that releases a tool's output only after a solver has verified a postcondition on it."""

import inspect
import json
from collections.abc import Awaitable, Callable
from typing import Any

from neuron_core.errors import UsageError
from neuron_core.tools.base import BaseTool, ToolResult
from neuron_core.tools.function import tool
from solvers.backends import Backend, get_language_backend
from solvers.proof import ConstraintSet, ProofTrace

type ConstraintBuilder = Callable[[dict[str, Any], str], ConstraintSet | Awaitable[ConstraintSet]]

# Fixed messages by proof status. The model reads a tool's error, and a proof's own error may quote the
# withheld output.
_WITHHOLDING_REASONS = {
    "sat": "the solver's solution did not pass its checks",
    "unsat": "it breaks the constraints",
    "unknown": "the solver could not decide within its limits",
    "error": "the constraints could not be built or solved",
}


class VerifiedTool(BaseTool):
    """Runs a tool, then solves the constraints that `constraint_builder` makes from its inputs and output.

    The output is released only if the proof is verified. In both cases `metadata["proof"]` contains the proof
    as JSON.
    """

    pool = "solver"

    def __init__(
        self,
        inner: BaseTool | Callable[..., Any],
        verifier: Backend,
        constraint_builder: ConstraintBuilder,
        *,
        name: str | None = None,
        description: str | None = None,
        timeout_seconds: float = 10,
    ) -> None:
        """Wrap the tool or function `inner`. See `verified_tool` for the other arguments.

        Raises:
            UsageError: `verifier` is not a backend instance, or `constraint_builder` is not callable.
        """
        if isinstance(verifier, type) or not hasattr(verifier, "solve") or not callable(constraint_builder):
            raise UsageError(
                "verifier must be a backend instance and constraint_builder a function, as in "
                f"@verified_tool(Z3Backend(), constraint_builder), but they are {verifier!r} and "
                f"{constraint_builder!r}."
            )
        self._inner: BaseTool = tool(inner)
        self._verifier = verifier
        self._constraint_builder = constraint_builder
        self._timeout_seconds = timeout_seconds
        self.name = name or self._inner.name
        self.description = self._inner.description if description is None else description
        self.polls = self._inner.polls
        if self._inner.declared_repeatable is not None:
            self.repeatable = self._inner.repeatable

    @property
    def parameters(self) -> dict[str, Any]:  # type: ignore[override]
        """The JSON Schema of the wrapped tool's arguments."""
        return self._inner.parameters

    async def run(self, /, **arguments: Any) -> ToolResult:
        result = await self._inner.run(**arguments)
        if result.error is not None:
            return ToolResult(error=result.error, metadata=result.metadata)
        proof = await self._verify_output(arguments, result.output)
        metadata = {"proof": proof.model_dump(mode="json")}
        if proof.is_verified:
            return ToolResult(result.output, metadata=result.metadata | metadata)
        reason = _WITHHOLDING_REASONS[proof.status]
        error = f"The output of {self.name} is not verified and is withheld: {reason}."
        return ToolResult(error=error, metadata=metadata)

    async def _verify_output(self, arguments: dict[str, Any], output: object) -> ProofTrace:
        properties = self.parameters.get("properties", {}).items()
        defaults = {
            name: schema["default"]
            for name, schema in properties
            if isinstance(schema, dict) and "default" in schema
        }
        try:
            output_text = json.dumps(output, default=str) if isinstance(output, dict | list) else str(output)
            constraints: object = self._constraint_builder(defaults | arguments, output_text)
            if inspect.isawaitable(constraints):
                constraints = await constraints
        except Exception as error:
            return ProofTrace(status="error", error=f"The constraint builder raised {error!r}.")
        if not isinstance(constraints, ConstraintSet):
            type_name = type(constraints).__name__
            return ProofTrace(
                status="error", error=f"The constraint builder must return a ConstraintSet, not {type_name}."
            )
        proof = await self._verifier.solve(constraints, timeout_seconds=self._timeout_seconds)
        if proof.is_verified and get_language_backend(self._verifier).evaluates_to_false(constraints, proof):
            return proof.with_check("holds", False, "The check evaluates to false.")
        return proof


def verified_tool(
    verifier: Backend,
    constraint_builder: ConstraintBuilder,
    *,
    name: str | None = None,
    description: str | None = None,
    timeout_seconds: float = 10,
) -> Callable[[BaseTool | Callable[..., Any]], VerifiedTool]:
    """Return a decorator that turns a function or a `BaseTool` into a `VerifiedTool`.

    Args:
        verifier: The backend that solves the constraints.
        constraint_builder: A function, sync or async, from the tool's arguments (with defaults) and its
            output as text to a `ConstraintSet`. Those constraints are the only check, so they must mention
            the output.
        name: The tool's name. The default is the wrapped tool's.
        description: The tool's description. The default is the wrapped tool's.
        timeout_seconds: The time limit of the solver call.
    """
    return lambda inner: VerifiedTool(
        inner,
        verifier,
        constraint_builder,
        name=name,
        description=description,
        timeout_seconds=timeout_seconds,
    )
