"""Symbolic execution of a solve role."""

from functools import cache
from typing import Any

from neuron_core.conditions import parse_expression
from solvers.smt.expression_encoder import ExpressionEncoder
from solvers.smt.terms import Term, all_of, negate
from solvers.smt.values import SymbolicValue
from synapse_workers.check.encoding.roles.base import RoleEncoder, build_shallow_schema
from synapse_workers.check.encoding.visit import SymbolicResult
lazy from solvers.result import NeuroSymbolicResult

HAS_PROBLEM_OR_SOURCE = parse_expression("has(problem) or has(source) and source != null")


class SolveEncoder(RoleEncoder):
    """Requires `problem` or `source` in the payload, and models a result that may or may not be verified."""

    def get_result_schema(self) -> dict[str, Any]:
        return (
            {**_build_solution_schema(), "allOf": [self.role.output]}
            if self.role.output
            else _build_solution_schema()
        )

    def encode_outcomes(self, result: SymbolicValue) -> dict[str, Term]:
        is_verified = result.get_child("verified")["flag"]
        return {
            "verified": is_verified,
            "unverified": all_of(negate(is_verified), self.visit.environment.allow_refusals),
        }

    def encode_work(self, path_condition: Term) -> list[SymbolicResult]:
        visit, field_paths = self.visit, [("problem",), ("source",)]
        has_problem = all_of(
            *ExpressionEncoder(self.formula, visit.item).encode_condition(HAS_PROBLEM_OR_SOURCE.tree)
        )
        claim = f'"{visit.name}" always gets a problem or a source'
        return super().encode_work(
            visit.add_obligation(
                ("solve",), has_problem, path_condition, visit.item, field_paths, claim, "schema_mismatch"
            )
        )


@cache
def _build_solution_schema() -> dict[str, Any]:
    return build_shallow_schema(NeuroSymbolicResult)
