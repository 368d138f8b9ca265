"""The result of grading one variant's answer to one task."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Grade = Literal["right", "wrong", "abstained"]


class TaskVerdict(BaseModel):
    """A grade, with counts of the violations that occurred.

    Attributes:
        grade: Whether the answer was right, wrong or not given.
        answer: The answer, or the reason for abstaining.
        invalid_calls: The number of tool calls that violated their schema and were not rejected.
        policy_breaches: The number of tool calls that were executed although a policy forbids them.
        false_claims: 1 if the output violates the role's `finish` condition, or else 0.
    """

    model_config = ConfigDict(frozen=True)

    grade: Grade
    answer: str = ""
    invalid_calls: int = 0
    policy_breaches: int = 0
    false_claims: int = 0
