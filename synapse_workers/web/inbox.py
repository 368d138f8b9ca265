"""Lists the pending approvals of all served workflows, for `GET /api/inbox`."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from synapse_workers.errors import UnknownRun
from synapse_workers.ledger.users import User
from synapse_workers.runs import Question, Run, Step
from synapse_workers.web.schemas import Asked, InboxPage
from synapse_workers.web.workflow_service import WorkflowService

# A scan's result is cached for this multiple of its duration, which bounds the load that consoles put on
# Redis.
_CACHE_TTL_FACTOR = 10


class _PendingApproval(NamedTuple):
    run_id: str
    step: int
    # Only the id, the deadline and who can answer. None for a run in storage format 1.
    question: Question | None


class Inbox:
    """A cache of pending approvals. Consoles poll it, so a run is read again only after a new event."""

    def __init__(self, service: WorkflowService) -> None:
        self._service = service
        # The key is a run's id and its event count.
        self._approvals_by_run_state: dict[tuple[str, int], list[_PendingApproval]] = {}
        self._cache_expires_at = 0.0
        self._lock = threading.Lock()

    def get_page(self, user: User | None, limit: int) -> InboxPage:
        """Return up to `limit` approvals that `user` can answer, earliest deadline first. None can answer
        all.
        """
        answerable = [
            approval
            for approval in self._list_pending_approvals()
            if not (user and approval.question)
            or approval.question.can_be_answered_by(user.name, user.groups)
        ]
        answerable.sort(key=lambda approval: (approval.question and approval.question.deadline) or 0)
        page_approvals = answerable[:limit]
        current_by_step = {
            (run.run_id, step.number): Asked(**dict(run), step=step)
            for run_id in {approval.run_id for approval in page_approvals}
            for run, step in self._iter_approval_steps(run_id)
        }
        # Omit an approval that was answered after the scan, even if its step now has another question.
        entries = [
            current
            for approval in page_approvals
            if (current := current_by_step.get((approval.run_id, approval.step)))
            and _strip_question_values(current.step.question) == approval.question
        ]
        return InboxPage(waiting=entries, count=len(answerable) - len(page_approvals) + len(entries))

    def _list_pending_approvals(self) -> list[_PendingApproval]:
        with self._lock:
            if (start_time := time.monotonic()) >= self._cache_expires_at:
                runs = list(self._service.client.browse("waiting", list(self._service.visible_workflows)))
                self._cache_expires_at = start_time + _CACHE_TTL_FACTOR * (time.monotonic() - start_time)
                states = [(run.run_id, run.events) for run in runs]
                self._approvals_by_run_state = {
                    state: self._approvals_by_run_state.get(state) or self._read_pending_approvals(state[0])
                    for state in states
                }
            return [
                approval
                for run_approvals in self._approvals_by_run_state.values()
                for approval in run_approvals
            ]

    def _read_pending_approvals(self, run_id: str) -> list[_PendingApproval]:
        return [
            _PendingApproval(run_id, step.number, _strip_question_values(step.question))
            for _, step in self._iter_approval_steps(run_id)
        ]

    def _iter_approval_steps(self, run_id: str) -> Iterator[tuple[Run, Step]]:
        with contextlib.suppress(UnknownRun):
            run = self._service.client.get(run_id)
            yield from (
                (run, part) for step in run.steps for part in (step, *step.items) if part.needs_person
            )


def _strip_question_values(question: Question | None) -> Question | None:
    return question and Question(
        **question.model_dump(include={"id", "deadline", "assignee", "barred"}), values={}
    )
