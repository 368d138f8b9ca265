"""The result types of a rulebook's decision."""

from fractions import Fraction
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from solvers.extraction.facts import KnownFact
from solvers.proof import ProofTrace

DecisionStatus = Literal["decided", "needs_facts", "conflict"]
ClaimVerdict = Literal["valid", "invalid", "depends"]


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True)


class Reason(_FrozenModel):
    """One step in the explanation of a decision.

    Attributes:
        kind: Whether it is a definition, a fact or a requirement.
        name: The name of the definition or fact, or the source of the requirement.
        value: Its value. For a requirement, whether it is satisfied.
        quote: The passage that a fact was extracted from.
        says: A sentence that is built from the rulebook's text and the values, without a model.
    """

    kind: Literal["definition", "fact", "require"]
    name: str
    value: Any
    quote: str | None = None
    says: str


class Decision(_FrozenModel):
    """The result of applying a rulebook to facts.

    Attributes:
        status: "decided", "needs_facts" if unknown facts can change the result, or "conflict" if the facts
            contradict the rulebook.
        values: The value of each name in `decides`. It is empty unless `status` is "decided".
        facts: The known facts, with their sources.
        missing: The unknown facts that can change a decided value.
        questions: The question to ask for each of `missing`.
        conflict: A minimal set of facts that cannot all be true.
        judged: The facts that a model classified, which a person may want to confirm.
        because: The explanation of the values or of the conflict.
        claim: The verdict on the claim, if one was given.
        claim_cases: If `claim` is "depends", values of the unknown facts that make it true, and values that
            make it false.
        claim_missing: If `claim` is "depends", the unknown facts that it depends on.
        proof: The checks that support the decision.
    """

    status: DecisionStatus
    values: dict[str, Any] = {}
    facts: dict[str, KnownFact] = {}
    missing: list[str] = []
    questions: list[str] = []
    conflict: list[str] = []
    judged: list[str] = []
    because: list[Reason] = []
    claim: ClaimVerdict | None = None
    claim_cases: dict[Literal["true", "false"], dict[str, Any]] = {}
    claim_missing: list[str] = []
    proof: ProofTrace


def fractions_to_json(value: Any, *, exact: bool = False) -> Any:
    """Replace each fraction in `value` with an integer, or else the nearest float.

    With `exact`, a non-integer becomes text such as "1/3" instead.
    """
    if isinstance(value, list):
        return [fractions_to_json(item, exact=exact) for item in value]
    if isinstance(value, dict):
        return {key: fractions_to_json(item, exact=exact) for key, item in value.items()}
    if isinstance(value, Fraction):
        return int(value) if value.denominator == 1 else str(value) if exact else float(value)
    return value
