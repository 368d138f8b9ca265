"""Solves problem cases with scripted replies: python -m tests.support.scripted_problems FILE.jsonl [ID...]

A case has `problem`, `backend` and `agreement`, and the model's replies: `programs` (used in order),
`reasoning` and `wording`.
"""

import asyncio
import json
import sys

from solvers import NeuroSymbolicAgent
from solvers.backends import load_backend
from tests.support.solver_cases import read_cases


class CaseModel:
    """A fake model that selects a case's reply by the kind of prompt. The last program repeats."""

    def __init__(self, case):
        self.case, self.programs = case, list(case["programs"])

    async def generate(self, prompt):
        if prompt.startswith("A solver has solved"):
            return self.case.get("wording", "")
        if prompt.startswith("Solve the problem step by step"):
            return self.case.get("reasoning", "")
        return json.dumps(self.programs.pop(0) if self.programs[1:] else self.programs[0])


def run_case(case, **options):
    """Solve `case` with an agent that is configured with `options`, and return the result."""
    backend = load_backend(case.get("backend", "z3"))
    options = {"agreement": case.get("agreement", 2), "timeout_seconds": 60, **options}
    agent = NeuroSymbolicAgent(CaseModel(case), backend, **options)
    flags = {name: case.get(name) for name in ("any_solution", "whole_numbers")}
    return asyncio.run(agent.solve(case["problem"], **flags))


if __name__ == "__main__":
    for case in read_cases(sys.argv[1]):
        if "problem" in case and (case["id"] in sys.argv[2:] or not sys.argv[2:]):
            result = run_case(case)
            print(f"{case['id']}: {result.verdict}: {result.answer!r} (right: {case.get('right')})")
            if result.verdict == "unverified":
                print(f"    {result.error}")
