"""Builds the run's output for each outcome of the `solve` role.

The deployment files serve this workflow by default, and its stored runs pin these functions' names.
"""


def answer(solved: dict) -> dict:
    """Return the verified answer in the solve role's output `solved`, with the checks that it passed."""
    passed_checks = [name for name, check in solved["proof"]["checks"].items() if check["passed"]]
    return {"verified": True, "answer": solved["answer"], "values": solved["values"], "checks": passed_checks}


def refer(solved: dict) -> dict:
    """Return the reason that the solve role's output `solved` is unverified and needs a person."""
    return {"verified": False, "needs_a_person": solved["error"]}
