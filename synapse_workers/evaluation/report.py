"""Aggregates task verdicts into the evaluation report. Field names are the keys of `synapse eval --json`."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, ConfigDict

from synapse_workers.evaluation.cache import CachedModel
from synapse_workers.evaluation.verdict import TaskVerdict

# The standard normal quantile of a two-sided 95% confidence interval.
_Z_95 = 1.959964


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True)


class Proportion(_FrozenModel):
    """A proportion with its 95% Wilson score interval, which is reliable for small samples and near 0 and 1.

    Attributes:
        count: The numerator.
        of: The denominator.
        low: The interval's lower bound.
        high: The interval's upper bound.
    """

    count: int
    of: int
    low: float
    high: float

    @classmethod
    def from_counts(cls, count: int, total: int) -> Self:
        """Compute the interval of `count` out of `total`. If `total` is 0, the interval is 0 to 1."""
        if not total:
            return cls(count=0, of=0, low=0, high=1)
        z_squared = _Z_95**2
        center = (count + z_squared / 2) / (total + z_squared)
        half_width = _Z_95 * math.sqrt(count * (total - count) / total + z_squared / 4) / (total + z_squared)
        return cls(
            count=count, of=total, low=abs(round(center - half_width, 4)), high=round(center + half_width, 4)
        )


class VariantSummary(_FrozenModel):
    """The totals of one variant, guarded or unguarded, over all tasks.

    `precision` is the proportion of right answers among the tasks that were answered. `invalid_calls`,
    `policy_breaches` and `false_claims` are sums of the `TaskVerdict` fields. The remaining fields are the
    totals of `CachedModel`, and a token count is None if the server did not report it.
    """

    right: Proportion
    wrong: Proportion
    abstained: Proportion
    precision: Proportion
    invalid_calls: int
    policy_breaches: int
    false_claims: int
    model_calls: int
    cached_calls: int
    input_tokens: int | None
    output_tokens: int | None
    model_seconds: float

    @classmethod
    def from_verdicts(cls, verdicts: Sequence[TaskVerdict], model: CachedModel | None) -> Self:
        """Aggregate `verdicts` and the usage that `model` metered. `model` is None if no model was used."""
        grade_counts = Counter(verdict.grade for verdict in verdicts)
        return cls(
            right=Proportion.from_counts(grade_counts["right"], len(verdicts)),
            wrong=Proportion.from_counts(grade_counts["wrong"], len(verdicts)),
            abstained=Proportion.from_counts(grade_counts["abstained"], len(verdicts)),
            precision=Proportion.from_counts(
                grade_counts["right"], grade_counts["right"] + grade_counts["wrong"]
            ),
            invalid_calls=sum(verdict.invalid_calls for verdict in verdicts),
            policy_breaches=sum(verdict.policy_breaches for verdict in verdicts),
            false_claims=sum(verdict.false_claims for verdict in verdicts),
            model_calls=model.calls if model else 0,
            cached_calls=model.cached_calls if model else 0,
            input_tokens=model.usage.input_tokens if model else 0,
            output_tokens=model.usage.output_tokens if model else 0,
            model_seconds=round(model.seconds, 2) if model else 0,
        )


class TaskResult(_FrozenModel):
    """The verdicts of both variants on one task."""

    id: str
    guarded: TaskVerdict
    unguarded: TaskVerdict | None


class EvaluationReport(_FrozenModel):
    """The result of an evaluation.

    Attributes:
        model: The model's name, or None for rulebook cases without a text, which require no model.
        kind: The kind of task, such as "tool calls".
        guarded: The totals with Synapse's guards.
        unguarded: The totals of the model alone, or None if there is no model.
        tasks: The verdicts on each task.
    """

    model: str | None
    kind: str
    guarded: VariantSummary
    unguarded: VariantSummary | None
    tasks: tuple[TaskResult, ...]
