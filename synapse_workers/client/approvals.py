"""Validates a person's answer to a pending approval, and records it in the ledger.

The checks here use a snapshot of the run. The ledger's Lua script then checks atomically that the step
still waits for the same question.
"""

from typing import NamedTuple

from pydantic import BaseModel

from neuron_core.errors import UsageError
from neuron_core.serialization.json_values import MAX_BYTES, NotJsonError, copy_as_json
from synapse_workers.errors import InvalidInput, NotAssignee, WrongState
from synapse_workers.ledger import commands
from synapse_workers.ledger.idempotency import IdempotencyKey, IdempotentRequest
from synapse_workers.ledger.queries import StoredRun, read_definition, read_events
from synapse_workers.ledger.records import StepRecord
from synapse_workers.ledger.store import LedgerStore
from synapse_workers.ledger.users import User, UserRepository, normalize_name, validate_name
from synapse_workers.payloads import Payload, validate_payload
from synapse_workers.redaction import redact_secrets, restore_redacted_strings
from synapse_workers.runs import OPEN_STATUSES, Question
from synapse_workers.workflow.corrections import apply_correction, get_replaced_values, validate_correction

_MAX_COMMENT_LENGTH = 10_000


class ApprovalAnswer(NamedTuple):
    """An approval or a denial, as the caller supplied it.

    Attributes:
        verdict: "approved" or "denied".
        step: The number of the step to answer, which the run's first question does not need.
        question: The id of the question to answer, which a step's first question does not need.
        by: An authenticated user, an unverified name, or None.
        comment: Free text for the audit record.
        data: Corrections to the fields of the approval's form.
    """

    verdict: str
    step: int | None
    question: int | None
    by: User | str | None
    comment: str | None
    data: Payload | BaseModel | None = None


def submit_answer(
    store: LedgerStore, run_id: str, answer: ApprovalAnswer, idempotency_key: IdempotencyKey | None
) -> None:
    """Record `answer` for a waiting step of the run `run_id`, which wakes the step.

    A repeated call with the same `idempotency_key` and the same answer has no further effect.

    Raises:
        UnknownRun: The run does not exist.
        WrongState: The run has ended, or `answer` does not identify exactly one pending question, or
            could be meant for an earlier one.
        NotAssignee: `answer.by` is not allowed to answer this approval.
        InvalidInput: `answer.data` does not match the approval's form or the role's input schema.
        UsageError: The name or the comment is invalid, or the key was used for a different request.
    """
    by = answer.by
    author_name = by.name if isinstance(by, User) else None if by is None else validate_name(by)
    if answer.comment is not None and not (
        isinstance(answer.comment, str) and len(answer.comment) <= _MAX_COMMENT_LENGTH
    ):
        raise UsageError(f"The comment must be a string of at most {_MAX_COMMENT_LENGTH:,} characters.")
    try:
        json_data = copy_as_json(
            {} if answer.data is None else answer.data, MAX_BYTES, convert=True, decimals_as_numbers=True
        )
    except NotJsonError as error:
        raise InvalidInput(f"The correction is invalid: {error}.") from None
    data = validate_payload(json_data, None, "The correction")
    run = StoredRun(store, run_id)
    request = IdempotentRequest.from_key(idempotency_key, answer._replace(by=author_name, data=data))
    if run.has_applied_request(request):
        # The key was already used. The script compares the request's fingerprint, and the call waits until
        # the earlier write has been replicated.
        commands.apply_run_request(store, "record_decision", run_id, request)
        return
    step = _find_waiting_step(run, answer)
    question = run.get_question(step)
    assignee = question and question.assignee
    author = None if by is None else _identify_author(store, by, question)
    author_name = author.name if isinstance(author, User) else author
    if assignee and isinstance(author, User) and assignee not in (author.name, *author.groups):
        raise NotAssignee(
            f"This approval is for {assignee}, and {author_name} is neither that user nor in that group."
        )
    # The step acts on the original values, of which the approver saw a redacted copy.
    original_question = question and question.model_copy(update={"values": run.get_original_values(step)})
    original_data = data
    if question and original_question:
        original_data = restore_redacted_strings(data, question.values, original_question.values)
    if data:
        _validate_correction(store, run, step, original_question, original_data)
    if assignee and author is None:
        raise NotAssignee(
            f'This approval is for {assignee}, so the answer needs a name. Pass it as "by", or with --by.'
        )
    if answer.question is None:
        _reject_possible_repeat(store, run_id, step, answer._replace(by=author_name, data=data))
    decision = {
        "subject": step.approval_subject,
        "verdict": answer.verdict,
        "by": author_name or None,
        "stated": bool(author_name) and not isinstance(answer.by, User),
        "comment": redact_secrets(answer.comment) or None,
        "assignee": assignee,
    }
    commands.record_decision(
        store,
        run_id,
        request,
        step,
        decision | _describe_reviewed_values(original_question, original_data),
        decision | _describe_reviewed_values(question, data),
    )


def _describe_reviewed_values(question: Question | None, correction: Payload) -> Payload:
    """Return the members of a "decided" event that hold the values of `question` and their `correction`."""
    return {
        "saw": question and question.values,
        "data": correction or None,
        "before": get_replaced_values(question.values, correction) if question and correction else None,
    }


def _identify_author(store: LedgerStore, by: User | str, question: Question | None) -> User | str:
    """Return the registered user whom `by` names, in any letter case, or else `by`.

    An unregistered name that `question` bars is returned as it was recorded, so that the ledger refuses it.
    """
    if user := UserRepository(store).find(by.name if isinstance(by, User) else by):
        return user
    if isinstance(by, User) or question is None:
        return by
    return next((name for name in question.barred if normalize_name(name) == normalize_name(by)), by)


def _reject_possible_repeat(
    store: LedgerStore, run_id: str, step: StepRecord, answer: ApprovalAnswer
) -> None:
    """Raise `WrongState` if `answer`, which has no question id, could be meant for an earlier question.

    Without a step number, that is any earlier question of the run. With one, it is a question of `step`
    about another subject, such as another tool call, or one that got this same answer.
    """
    for event in read_events(store, run_id, 0):
        if event.type not in ("asked", "decided"):
            continue
        if answer.step is None:
            is_ambiguous = event.type == "decided" or event.step != step.number
        else:
            recorded_answer = [event.data.get(field) for field in ("verdict", "by", "data")]
            is_ambiguous = event.step == step.number and (
                event.data.get("subject") != step.approval_subject
                or recorded_answer == redact_secrets([answer.verdict, answer.by, answer.data or None])
            )
        if is_ambiguous:
            raise WrongState(
                f"Run {run_id} has asked another question, for which this answer could be meant. "
                f"It now waits for {step.waiting_for}. To answer that, pass step={step.number} and "
                f"question={step.question_id} (--step {step.number} --question {step.question_id})."
            )


def _validate_correction(
    store: LedgerStore, run: StoredRun, step: StepRecord, question: Question | None, data: Payload
) -> None:
    if question is None:
        raise InvalidInput("This approval has no form, so it does not accept corrections.")
    validate_correction(question.form, question.values, data)
    if question.tool is None:
        role = read_definition(store, run.header.version).roles[step.role]
        validate_payload(
            apply_correction(question.values, data), role.input, "The corrected input", is_passthrough=True
        )


def _find_waiting_step(run: StoredRun, answer: ApprovalAnswer) -> StepRecord:
    if run.header.status not in OPEN_STATUSES:
        raise WrongState(f"Run {run.run_id} has ended ({run.header.status}), so it cannot accept an answer.")
    waiting_steps = [
        step for step in run.steps if step.approval_subject and answer.step in (None, step.number)
    ]
    subject = f"Run {run.run_id}" if answer.step is None else f"Step {answer.step} of run {run.run_id}"
    if not waiting_steps:
        child_run_ids = [
            step.child_run_id for step in run.steps if step.child_run_id and step.status == "waiting"
        ]
        hint = f" It waits for its child, run {child_run_ids[0]}." if child_run_ids else ""
        raise WrongState(f"{subject} is not waiting for a person.{hint}")
    waiting_steps = [step for step in waiting_steps if step.question_id == answer.question] or waiting_steps
    if len(waiting_steps) > 1:
        step_numbers = ", ".join(str(step.number) for step in waiting_steps)
        raise WrongState(f"Steps {step_numbers} of run {run.run_id} all wait for a person. Choose one step.")
    if answer.question not in (None, waiting_steps[0].question_id):
        raise WrongState(
            f"{subject} now asks another question: its id is {waiting_steps[0].question_id}, "
            f"not {answer.question}. Read the run again before you answer."
        )
    return waiting_steps[0]
