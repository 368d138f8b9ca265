"""Runs a workflow on the real runtime, with random inputs, replies, decisions, signals and failures."""

from contextlib import suppress
from typing import NamedTuple

from neuron_core.models import ModelError
from synapse_workers import InvalidInput
from synapse_workers.runs import OPEN_STATUSES
from synapse_workers.testing import ScriptMismatch, TestClient
from tests.support.random_workflows import SOLVER_PROGRAM
from tests.support.recording_functions import INJECTED_ERROR, MODEL_TEXT, CallRecorder, generate_fields

_MAX_ACTIONS = 300


class Approval(NamedTuple):
    """An approval that the test gave. `values` are those of the question, with the test's correction."""

    run_id: str
    step_number: int
    tool: str | None
    values: dict
    is_corrected: bool
    is_repetition: bool


class Execution(NamedTuple):
    """What the test observed of some runs and their children.

    Attributes:
        traces: The run, its workflow and its links, for each run.
        events: The events of each run, by id.
        calls: What the functions and tools received.
        approvals: The approvals that the test gave.
        model_input: The text of all requests to models.
    """

    traces: list
    events: dict
    calls: list
    approvals: list
    model_input: str


def execute_random_runs(workflow, rng, run_count):
    """Run `workflow` `run_count` times at once, until the runs end or stall. Return the `Execution`."""
    recorder = CallRecorder.current = CallRecorder(workflow, rng)
    replies = {
        name: [_generate_reply(rng, role) for _ in range(60 * run_count)]
        for member in workflow.workflow_tree.values()
        for name, role in member.roles.items()
        if role.prompt or (role.rulebook and role.rulebook.text)
    }
    client, approvals = TestClient(replies=replies), []
    try:
        for _ in range(run_count):
            client.submit(workflow, _generate_input(rng, workflow))
        for _ in range(_MAX_ACTIONS):
            runs = [
                client.get(summary.run_id) for summary in client.browse() if summary.status in OPEN_STATUSES
            ]
            if not runs:
                break
            if not any(_answer_waiting_step(client, run, workflow, rng, approvals) for run in runs):
                client.advance(30)
        run_ids = [summary.run_id for summary in client.browse()]
        requests = [request for role_requests in client.requests.values() for request in role_requests]
        return Execution(
            [client.get_trace(run_id) for run_id in run_ids],
            {run_id: list(client.events(run_id, follow=False)) for run_id in run_ids},
            recorder.calls,
            approvals,
            repr([(request.system, request.messages) for request in requests]),
        )
    finally:
        with suppress(ScriptMismatch):  # Most replies are unused.
            client.close()


def _generate_input(rng, workflow):
    fields = generate_fields(rng)
    del fields["z"]
    if "source" in workflow.input["properties"]:
        source = SOLVER_PROGRAM if rng.random() < 0.8 else f"{SOLVER_PROGRAM} (assert (< x 0))"
        return {**fields, "language": "smtlib", "source": source}
    if "y" not in workflow.input["required"] and rng.random() < 0.5:
        return {"amount": fields["x"], "secret": fields["secret"], "meta": fields["meta"]}
    return fields


def _generate_reply(rng, role):
    """Return a reply for the model of `role`. It may omit fields, add fields, or use their second names."""
    if rng.random() < 0.05:
        return ModelError(INJECTED_ERROR, retryable=False)
    if role.rulebook:
        return {"y": rng.choice([1, 1, None]), "answer": "1", "verdict": "certain"}
    fields = {rng.choice(["x"] * 4 + ["amount"]): rng.randrange(3), "y": rng.randrange(3), "tag": MODEL_TEXT}
    if not role.tools or rng.random() < 0.4:
        return {"v": rng.choice("ab"), **fields}
    if role.child_files:
        return ["c", fields]
    tool_name, number = role.tools[0].partition(":")[2], rng.randrange(3)
    arguments = rng.choice([{"n": number}] * 4 + [{"n": str(number)}, {}]) | {"tag": MODEL_TEXT}
    if tool_name == "transfer":
        arguments = {"order": rng.choice([arguments, {"count": number}])}
    return [tool_name, arguments]


def _answer_waiting_step(client, run, workflow, rng, approvals):
    """Maybe approve, deny or signal one waiting step of `run`, and return whether any was answered."""
    for step in (step for parent_step in run.steps for step in (parent_step, *parent_step.items)):
        if step.status != "waiting":
            continue
        choice = rng.random()
        # An approval to repeat a call has no timeout, so it is always answered.
        is_repetition = "approval to repeat" in (step.waiting_for or "")
        if step.question and choice < 0.75:
            _approve_step(client, run.run_id, step, rng, approvals, is_repetition)
        elif step.question and (choice < 0.88 or is_repetition):
            client.deny(run.run_id, step.number, by=step.question.assignee, question=step.question.id)
        elif step.wait and step.wait.missing and choice < 0.85:
            name, number = rng.choice(step.wait.missing), rng.randrange(3)
            client.signal(workflow, name, run.run_id, {"amount": number} if name == "s" else number)
        else:
            continue
        return True
    return False


def _approve_step(client, run_id, step, rng, approvals, is_repetition):
    question = step.question
    correction = _generate_correction(rng, question.form) if question.form and rng.random() < 0.75 else None
    with suppress(InvalidInput):  # The role's `input` may reject the correction.
        # One name cannot answer for two assignees, so each assignee answers under its own.
        client.approve(run_id, step.number, data=correction, by=question.assignee, question=question.id)
        values = _merge_correction(question.values, correction or {})
        approvals.append(
            Approval(run_id, step.number, question.tool, values, bool(correction), is_repetition)
        )


def _generate_correction(rng, form):
    return {
        name: _generate_correction(rng, schema) if "properties" in schema else rng.randrange(3)
        for name, schema in form["properties"].items()
    }


def _merge_correction(values, correction):
    return values | {
        name: _merge_correction(values[name], value) if isinstance(value, dict) else value
        for name, value in correction.items()
    }
