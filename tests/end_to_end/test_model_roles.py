"""Tests LLM and solve roles on real workers, with a scripted model."""

import itertools
import json
import threading
import time

import psutil
import pytest

from tests.support.fleet import parse_json_lines, wait_until
from tests.support.scripted_model import ScriptedModel, make_error_reply, make_tool_call_reply

ROLES_SOURCE = """
import os, time
from solvers import ConstraintSet, Z3Backend, verified_tool

def record_call(text):
    with open("ran", "a") as file:
        print(text, file=file)

def add(a: int, b: int) -> int:
    record_call(f"add {a} {b}")
    return a + b

def slow() -> str:
    record_call("slow")
    while not os.path.exists("go"):
        time.sleep(0.02)
    return "ok"

def template(payload):
    return {"text": "plain", **payload.get("more", {})}

def is_double(inputs, output):
    source = f"(declare-const x Int) (assert (= x {output})) (assert (= x (* 2 {inputs['n']})))"
    return ConstraintSet(language="smtlib", source=source)

@verified_tool(Z3Backend(), is_double, name="double", description="Doubles n.")
async def double(n: int) -> str:
    record_call(os.getpid())
    return str(2 * n)
"""
AGENT_WORKFLOW_TOML = """
routes = ["ask -> complete"]
[roles.ask]
planner_mode = "llm"
prompt = "Do it."
tools = ["roles:add", "roles:slow"]
max_steps = 4
"""
SOLVE_WORKFLOW_TOML = (
    'routes = ["solve -> complete"]\nroles.solve.solve = { backend = "z3", timeout = "10 min" }'
)
PROGRAM = "(declare-const x Int) (declare-const y Int) (assert (= (+ x y) 10)) (assert (= (- x y) 4))"
NONTERMINATING_PROGRAM = {
    "language": "smtlib",
    "source": "(declare-const a Int) (declare-const b Int) (declare-const c Int)"
    "(assert (= (+ (* a a a) (* b b b) (* c c c)) 114)) (check-sat)",
}
VALID_TOOL_CALL = make_tool_call_reply(("add", {"a": 1, "b": 2}))


def test_invalid_tool_calls_never_run_and_run_details_show_each_correction(fleet):
    workflow = fleet.create_workflow(AGENT_WORKFLOW_TOML, ROLES_SOURCE)
    scripts = {
        "omits": [make_tool_call_reply(("add", {"a": 1})), VALID_TOOL_CALL, "3"],
        "mistypes": [make_tool_call_reply(("add", {"a": "one", "b": 2})), VALID_TOOL_CALL, "3"],
        "calls_unlisted_tool": [
            make_tool_call_reply(("record_call", {"text": "forbidden"})),
            VALID_TOOL_CALL,
            "3",
        ],
        "repeats": [VALID_TOOL_CALL, make_tool_call_reply(("add", {"b": 2, "a": 1})), "3"],
        "loops": itertools.repeat(make_tool_call_reply(("add", {}))),
    }
    replies = {name: iter(script) for name, script in scripts.items()}
    with ScriptedModel(
        lambda body: next(
            next(reply_iterator for name, reply_iterator in replies.items() if name in json.dumps(body))
        )
    ) as model:
        fleet.start_worker(workflow, **model.env)
        runs = {name: fleet.run_workflow(workflow, {"behavior": name}) for name in scripts}
    assert [run.output for run in runs.values()] == [{"text": "3"}] * 4 + [None]
    assert "tool_schema_error" in runs["loops"].error
    assert fleet.read_lines("ran") == ["add 1 2"] * 4
    run_details = fleet.run_command("runs", "show", runs["omits"].run_id).stdout
    assert (
        run_details.index('{"a": 1}')
        < run_details.index("ToolSchemaValidationRule")
        < run_details.index('{"a": 1, "b": 2}')
    )


def test_agent_resumes_after_a_kill_without_repeating_finished_calls(fleet):
    workflow = fleet.create_workflow(AGENT_WORKFLOW_TOML, ROLES_SOURCE)
    with ScriptedModel([VALID_TOOL_CALL, make_tool_call_reply(("slow", {})), "Done."]) as model:
        first_worker = fleet.start_worker(workflow, **model.env)
        run_id = fleet.client.submit(workflow)
        wait_until(lambda: "slow" in fleet.read_lines("ran"))
        first_worker.kill()
        first_worker.wait()
        fleet.write_file("go", "")
        fleet.start_worker(workflow, **model.env)
        assert fleet.client.wait(run_id, 60).output == {"text": "Done."}
    assert (len(model.requests), fleet.read_lines("ran")) == (3, ["add 1 2", "slow", "slow"])


def test_model_failure_uses_fallback_and_records_event(fleet):
    workflow = fleet.create_workflow(AGENT_WORKFLOW_TOML + 'fallback = "roles:template"', ROLES_SOURCE)
    with ScriptedModel([make_error_reply(401)]) as model:
        fleet.start_worker(workflow, **model.env)
        run, failed = fleet.run_workflow(workflow), fleet.run_workflow(workflow, {"more": 1})
    assert run.output == {"text": "plain"}
    assert "fallback" in [event.type for event in fleet.client.events(run.run_id)]
    assert "Its fallback failed too" in failed.error and "See roles.py:" in failed.error
    assert 'payload.get("more", {})' in fleet.run_command("runs", "show", failed.run_id).stdout


def test_fallback_output_is_validated_and_selects_outcome(fleet):
    text = """routes = ["ask -> complete [when={0}]"]
        [roles.ask]
        prompt = "Choose."
        output.text.enum = ["{0}"]
        outcome_field = "text"
        fallback = "roles:template" """
    matching_workflow, mismatched_workflow = (
        fleet.create_workflow(text.format(word), ROLES_SOURCE, word) for word in ("plain", "fancy")
    )
    fleet.start_worker(matching_workflow, mismatched_workflow)
    assert fleet.run_workflow(matching_workflow).steps[0].outcome == "plain"
    assert "its fallback does not fit its schema" in fleet.run_workflow(mismatched_workflow).error


class CallRecorder:
    """A model script that records the times and the peak concurrency of calls. `reply` gets the recorder."""

    def __init__(self, reply):
        self.reply, self.lock, self.concurrent, self.max_concurrent, self.call_times = (
            reply,
            threading.Lock(),
            0,
            0,
            [],
        )

    def __call__(self, _):
        with self.lock:
            self.concurrent += 1
            self.max_concurrent = max(self.max_concurrent, self.concurrent)
            self.call_times.append(time.monotonic())
        reply = self.reply(self)
        with self.lock:
            self.concurrent -= 1
        return reply


def test_one_worker_keeps_64_calls_in_flight(fleet):
    workflow = fleet.create_workflow(AGENT_WORKFLOW_TOML, ROLES_SOURCE)
    with ScriptedModel(
        CallRecorder(lambda recorder: wait_until(lambda: recorder.max_concurrent >= 64) and "Yes.")
    ) as model:
        fleet.start_worker(workflow, "--pool", "llm", **model.env)
        run_ids = [fleet.client.submit(workflow) for _ in range(64)]
        assert {fleet.client.wait(run_id, 90).output["text"] for run_id in run_ids} == {"Yes."}
    assert len(model.requests) == 64


def test_concurrency_limit_applies_across_workers(fleet):
    workflow, recorder = (
        fleet.create_workflow(AGENT_WORKFLOW_TOML, ROLES_SOURCE),
        CallRecorder(lambda _: time.sleep(0.2) or "Yes."),
    )
    with ScriptedModel(recorder) as model:
        for _ in range(2):
            fleet.start_worker(workflow, **model.env, SYNAPSE_MODEL_CONCURRENCY="2")
        run_ids = [fleet.client.submit(workflow) for _ in range(12)]
        assert {fleet.client.wait(run_id, 90).status for run_id in run_ids} == {"completed"}
    assert recorder.max_concurrent == 2


def test_rate_limit_spaces_calls(fleet):
    workflow, recorder = (
        fleet.create_workflow(AGENT_WORKFLOW_TOML, ROLES_SOURCE),
        CallRecorder(lambda _: "Yes."),
    )
    with ScriptedModel(recorder) as model:
        fleet.start_worker(workflow, **model.env, SYNAPSE_MODEL_PER_MINUTE="120")
        fleet.run_workflow(workflow)
        started_at = time.monotonic()
        run_ids = [fleet.client.submit(workflow) for _ in range(6)]
        assert {fleet.client.wait(run_id, 90).status for run_id in run_ids} == {"completed"}
    assert recorder.call_times[-1] - started_at >= 2.5


def test_retry_after_delays_every_run_and_occupies_no_slot(fleet):
    workflow = fleet.create_workflow(AGENT_WORKFLOW_TOML, ROLES_SOURCE)
    recorder = CallRecorder(
        lambda recorder: "Yes." if len(recorder.call_times) > 1 else make_error_reply(429, retry_after=4)
    )
    with ScriptedModel(recorder) as model:
        fleet.start_worker(workflow, "--concurrency", "1", **model.env)
        run_ids = []
        for _ in range(2):
            run_ids.append(fleet.client.submit(workflow))
            wait_until(lambda: any(step.status == "waiting" for step in fleet.client.get(run_ids[-1]).steps))
        assert {fleet.client.wait(run_id, 60).status for run_id in run_ids} == {"completed"}
    assert recorder.call_times[1] - recorder.call_times[0] >= 4


def test_solver_work_waits_for_the_solver_pool_and_holds_no_llm_slot(fleet):
    workflow = fleet.create_workflow(AGENT_WORKFLOW_TOML.replace("roles:slow", "roles:double"), ROLES_SOURCE)
    with ScriptedModel([make_tool_call_reply(("double", {"n": 21})), "Meanwhile.", "42"]) as model:
        fleet.start_worker(workflow, "--pool", "llm", "--concurrency", "1", **model.env)
        run_id = fleet.client.submit(workflow)
        wait_until(lambda: fleet.server.client.llen("flow._solver"))
        assert fleet.run_workflow(workflow).output == {"text": "Meanwhile."}
        solver = fleet.start_worker(workflow, "--pool", "solver")
        assert fleet.client.wait(run_id, 60).output == {"text": "42"}
    assert fleet.read_lines("ran") == [str(solver.pid)]
    (result,) = (event.data for event in fleet.client.events(run_id) if event.type == "tool_result")
    assert result["metadata"]["proof"]["verified"]


def test_solve_role_moves_between_pools_and_repeats_no_model_call(fleet):
    workflow = fleet.create_workflow(SOLVE_WORKFLOW_TOML)
    program = {"language": "smtlib", "source": PROGRAM}
    with ScriptedModel([make_error_reply(503), program, program, "x = 7 and y = 3"]) as model:
        fleet.start_worker(workflow, "--pool", "llm", **model.env)
        fleet.start_worker(workflow, "--pool", "solver")
        run = fleet.run_workflow(
            workflow, {"problem": "Find integers x and y with x + y = 10 and x - y = 4."}
        )
    assert (run.output["values"], run.steps[0].outcome, run.steps[0].attempts) == (
        {"x": 7, "y": 3},
        "verified",
        1,
    )
    assert len(model.requests) == 4
    assert "z3 says sat" in fleet.run_command("runs", "show", run.run_id).stdout


@pytest.mark.parametrize("termination", ["cancel", "kill"])
def test_full_solver_pool_blocks_no_llm_role_and_its_process_ends_with_the_step(fleet, termination):
    solve_workflow, agent_workflow = (
        fleet.create_workflow(SOLVE_WORKFLOW_TOML, name="solve"),
        fleet.create_workflow(AGENT_WORKFLOW_TOML, ROLES_SOURCE),
    )
    with ScriptedModel(["Yes."]) as model:
        worker = fleet.start_worker(solve_workflow, agent_workflow, "--concurrency", "1", **model.env)
        run_id = fleet.client.submit(solve_workflow, NONTERMINATING_PROGRAM)
        children = psutil.Process(worker.pid).children
        solver_process = wait_until(
            lambda: next((child for child in children(recursive=True) if _read_cpu_seconds(child) > 1), None)
        )
        assert fleet.run_workflow(agent_workflow).output == {"text": "Yes."}
    if termination == "cancel":
        assert (
            parse_json_lines(fleet.run_command("runs", "cancel", run_id, "--json").stdout)[0]["status"]
            == "cancelled"
        )
    else:
        worker.kill()
    wait_until(lambda: not _read_cpu_seconds(solver_process), 20)


def _read_cpu_seconds(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE and process.cpu_times().user
    except psutil.NoSuchProcess:
        return 0
