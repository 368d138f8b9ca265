"""The handler of a solve role (`solve = {...}`), which formalizes a problem, solves it and checks the answer.

Model calls run in the `llm` pool and solver jobs in the `solver` pool. The step moves between the two, and
`StoredCalls` keeps it from repeating a finished call.
"""

from synapse_workers.roles.base import RoleHandler
from synapse_workers.roles.context import StepContext
from synapse_workers.step_control import WorkResult

# Lazy, so that only a worker that runs a solve role loads the solvers.
lazy from solvers.request import solve_request
lazy from synapse_workers.roles.stored_calls import StoredCalls


class SolveHandler(RoleHandler):
    """Returns the fields of `synapse solve --json`, with the outcome `verified` or `unverified`."""

    answer_outcomes = frozenset({"verified", "unverified"})
    is_inline = False

    async def run_work(self, context: StepContext) -> WorkResult:
        config, payload, calls = self.role.solve, context.payload, StoredCalls(self, context)
        assert config
        result = await solve_request(
            payload,
            llm=await calls.get_model() if "problem" in payload and "source" not in payload else None,
            verifier=calls.get_backend(config.backend),
            on_unverified=config.on_unverified,
            max_proposals=config.max_proposals,
            agreement=config.agreement,
            timeout_seconds=config.timeout,
        )
        reason = f"of this: {result['error']}".rstrip(".") if result["error"] else ""
        return WorkResult("verified" if result["verified"] else "unverified", result, reason)
