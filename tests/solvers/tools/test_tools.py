"""Tests of `verified_tool` and of the built-in tool `calculate`."""

import asyncio
import json

import pytest

from neuron_core import BaseTool, Engine, NeuroPlanner, RunRequest, ToolResult
from solvers import ConstraintSet, VerifiedTool, Z3Backend, verified_tool
from solvers.tools.calculate import calculate
from tests.support.scripted_model import ScriptedModel, make_tool_call_reply


def build_sum_constraints(inputs, output):
    source = f"(declare-const sum Int)(assert (= sum (+ {inputs['a']} {inputs['b']}) {int(output)}))"
    return ConstraintSet(language="smtlib", source=source)


@verified_tool(Z3Backend(), build_sum_constraints, name="add", description="Add two integers.")
async def faulty_add(a: int, b: int = 2) -> str:
    return {13: "424242", 14: "about 424242"}.get(a, str(a + b))


def test_verified_output_includes_proof():
    result = asyncio.run(faulty_add.run(a=1))
    assert (result.output, result.error) == ("3", None)
    assert json.loads(json.dumps(result.metadata))["proof"]["model"] == {"sum": 3}
    assert (faulty_add.name, faulty_add.pool, faulty_add.parameters["required"]) == ("add", "solver", ["a"])


@pytest.mark.parametrize(("a", "status"), [(13, "unsat"), (14, "error")])
def test_unverified_output_is_withheld_and_proof_is_returned(a, status):
    result = asyncio.run(faulty_add.run(a=a, b=1))
    assert (result.output, result.metadata["proof"]["status"]) == (None, status)
    assert "424242" not in result.error


class AdderTool(BaseTool):
    name = "adder"
    repeatable = False

    async def run(self, /, a, b):
        return ToolResult(a + b, metadata={"took": 1}) if a else ToolResult(error="a is 0")


def test_wrapped_base_tool_keeps_name_metadata_and_errors():
    wrapped_tool = verified_tool(Z3Backend(), build_sum_constraints)(AdderTool())
    assert isinstance(wrapped_tool, VerifiedTool)
    assert (wrapped_tool.name, wrapped_tool.repeatable) == ("adder", False)
    result = asyncio.run(wrapped_tool.run(a=4, b=5))
    assert (result.output, set(result.metadata)) == (9, {"took", "proof"})
    assert asyncio.run(wrapped_tool.run(a=0, b=5)).error == "a is 0"


def test_model_never_receives_withheld_output():
    with ScriptedModel([make_tool_call_reply(("add", {"a": 13, "b": 1})), "I could not add them."]) as server:
        asyncio.run(
            Engine(NeuroPlanner(server.create_model()), [faulty_add]).run(RunRequest(input={"a": 13, "b": 1}))
        )
    last_request = json.dumps(server.requests[-1])
    assert "withheld" in last_request
    assert "424242" not in last_request


@pytest.mark.parametrize(
    ("expression", "output"), [("0.1 + 0.2", {"result": "3/10"}), ("solve(2*x + 1 - 9, x)", {"x": 4})]
)
def test_calculate_is_exact(expression, output):
    assert asyncio.run(calculate.run(expression=expression)).output == output


@pytest.mark.parametrize("expression", ["1/0", "__import__('os')", "", 5])
def test_calculate_returns_error_for_invalid_expression(expression):
    result = asyncio.run(calculate.run(expression=expression))
    assert result.output is None
    assert result.error
