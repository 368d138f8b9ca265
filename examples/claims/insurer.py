"""Stand-ins for an insurer's policy records, payments and adjusters' queue."""

PLANS_BY_POLICY = {"P-1": "gold", "P-2": "silver", "P-3": "basic"}


def look_up_policy(policy_id: str) -> dict:
    """Return the plan of the policy `policy_id`."""
    return {"plan": PLANS_BY_POLICY[policy_id]}


def pay_claim(claim_id: str, values: dict, because: list) -> dict:
    """Pay the decided amount, and return it with the rulebook's reasons."""
    return {"claim_id": claim_id, "paid": values["payout"], "because": [reason["says"] for reason in because]}


def refer_claim(claim_id: str, questions: list | None = None) -> dict:
    """Pass the claim to an adjuster, with the `questions` that would decide it."""
    return {"claim_id": claim_id, "referred": True, "questions": questions or []}
