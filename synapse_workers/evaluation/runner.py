"""Runs every task in the unguarded variant and then in the guarded variant, and builds the report."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from neuron_core.models import Model, ModelError
from solvers import NeuroSymbolicAgent
from synapse_workers.evaluation import problems, rulebooks, tool_calls, whole_tasks
from synapse_workers.evaluation.cache import CachedModel
from synapse_workers.evaluation.report import EvaluationReport, TaskResult, VariantSummary
from synapse_workers.evaluation.task_loader import EvaluationTask
from synapse_workers.evaluation.verdict import TaskVerdict
from synapse_workers.evaluation.whole_tasks import WholeTask

_TASK_KIND_NAMES = {
    problems.ProblemTask: "problems",
    tool_calls.ToolTask: "tool calls",
    WholeTask: "whole tasks",
    rulebooks.RulebookCase: "cases",
}


async def evaluate_tasks(
    tasks: Sequence[EvaluationTask],
    *,
    create_model: Callable[[], CachedModel],
    create_agent: Callable[[Model], NeuroSymbolicAgent],
    concurrency: int,
    on_verdict: Callable[[str, TaskVerdict], None],
) -> EvaluationReport:
    """Grade `tasks` in both variants.

    The variants run one after the other, so that the model server's prompt cache stays effective.

    Args:
        tasks: The tasks, which are all of one kind.
        create_model: Called once for each variant, so that their usage is metered separately.
        create_agent: Creates the agent that solves word problems with a given model.
        concurrency: The maximum number of tasks in progress.
        on_verdict: Called with "guarded" or "unguarded" and the verdict, after each task.

    Raises:
        ModelError: A model call failed for a reason other than a context overflow.
        UsageError: A whole task does not match its workflow.
    """
    unguarded_model, guarded_model = create_model(), create_model()
    agent = create_agent(guarded_model)
    roles = await whole_tasks.load_roles([task for task in tasks if isinstance(task, WholeTask)])

    def grade_unguarded(task: EvaluationTask) -> Awaitable[TaskVerdict]:
        if isinstance(task, problems.ProblemTask):
            return problems.grade_unguarded(task, unguarded_model)
        if isinstance(task, WholeTask):
            return whole_tasks.grade_task(
                task, roles[task.workflow, task.role], unguarded_model, is_guarded=False
            )
        if isinstance(task, rulebooks.RulebookCase):
            return rulebooks.grade_unguarded(task, unguarded_model)
        return tool_calls.grade_unguarded(task, unguarded_model)

    def grade_guarded(task: EvaluationTask) -> Awaitable[TaskVerdict]:
        if isinstance(task, problems.ProblemTask):
            return problems.grade_guarded(task, agent)
        if isinstance(task, WholeTask):
            return whole_tasks.grade_task(
                task, roles[task.workflow, task.role], guarded_model, is_guarded=True
            )
        if isinstance(task, rulebooks.RulebookCase):
            return rulebooks.grade_guarded(task, guarded_model)
        return tool_calls.grade_guarded(task, guarded_model)

    semaphore = asyncio.Semaphore(concurrency)

    async def grade_variant(
        variant: str, grade_task: Callable[[EvaluationTask], Awaitable[TaskVerdict]], task: EvaluationTask
    ) -> TaskVerdict:
        async with semaphore:
            try:
                verdict = await grade_task(task)
            except ModelError as error:
                # Only a context overflow is caused by the task. Counting another error would bias the scores.
                if error.kind != "context_overflow":
                    raise
                verdict = TaskVerdict(grade="abstained", answer=str(error))
        on_verdict(variant, verdict)
        return verdict

    unguarded_verdicts = await asyncio.gather(
        *(grade_variant("unguarded", grade_unguarded, task) for task in tasks)
    )
    guarded_verdicts = await asyncio.gather(
        *(grade_variant("guarded", grade_guarded, task) for task in tasks)
    )
    return EvaluationReport(
        model=unguarded_model.name,
        kind=_TASK_KIND_NAMES[type(tasks[0])],
        guarded=VariantSummary.from_verdicts(guarded_verdicts, guarded_model),
        unguarded=VariantSummary.from_verdicts(unguarded_verdicts, unguarded_model),
        tasks=tuple(
            TaskResult(id=task.id, guarded=guarded_verdict, unguarded=unguarded_verdict)
            for task, guarded_verdict, unguarded_verdict in zip(
                tasks, guarded_verdicts, unguarded_verdicts, strict=True
            )
        ),
    )


async def evaluate_facts(cases: Sequence[rulebooks.RulebookCase]) -> EvaluationReport:
    """Grade rulebook `cases` that have no text. With no model, the report has no unguarded variant."""
    results = [
        TaskResult(id=case.id, guarded=await rulebooks.grade_guarded(case, None), unguarded=None)
        for case in cases
    ]
    summary = VariantSummary.from_verdicts([result.guarded for result in results], None)
    return EvaluationReport(
        model=None,
        kind=_TASK_KIND_NAMES[rulebooks.RulebookCase],
        guarded=summary,
        unguarded=None,
        tasks=tuple(results),
    )
