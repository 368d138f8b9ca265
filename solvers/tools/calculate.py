"""The built-in tool `calculate`, which evaluates an expression exactly on the SymPy backend.

The result's `metadata["proof"]` contains the proof as JSON. An unverified proof gives a tool error.
"""

from typing import Any

from neuron_core.tools.base import BaseTool, ToolResult
from solvers.backends import load_backend
from solvers.proof import ConstraintSet
from solvers.result import describe_failure


class _CalculateTool(BaseTool):
    name = "calculate"
    description = "Calculate exactly. Examples: 17 * 23 - 400, sqrt(144) / 5, solve(2*x + 1 - 9, x)."
    parameters = {  # noqa: RUF012
        "type": "object",
        "properties": {
            "expression": {"type": "string", "description": "Mathematics without units or words."}
        },
        "required": ["expression"],
        "additionalProperties": False,
    }
    pool = "solver"
    repeatable = True

    async def run(self, /, **arguments: Any) -> ToolResult:
        expression = arguments.get("expression")
        if not isinstance(expression, str):
            return ToolResult(error='calculate needs "expression" as text, such as "17 * 23".')
        proof = await load_backend("sympy").solve(ConstraintSet(language="sympy", source=expression))
        metadata = {"proof": proof.model_dump(mode="json")}
        if not proof.is_verified:
            return ToolResult(error=describe_failure(proof), metadata=metadata)
        return ToolResult(proof.values, metadata=metadata)


calculate: BaseTool = _CalculateTool()
