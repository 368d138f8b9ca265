"""`synapse eval` on word problems: grading, the report, the reply cache and invalid files."""

import json

import pytest

from neuron_core.errors import SynapseError, UsageError
from tests.support.scripted_model import ScriptedModel, make_error_reply, make_tool_call_reply
from tests.support.solver_replies import XY_PROBLEM, build_equations_reply

# For each problem: the answer key, the model's equations, and its chain-of-thought reply.
PROBLEMS = {
    "What is 12 times 15?": (180, build_equations_reply("n = 12 * 15", answer="n"), "The answer is 180."),
    "What is 10 over 3?": (3.33, build_equations_reply("n = 10 / 3", answer="n"), "The answer is 10/3."),
    "What is 40 less 15?": (
        "40 - 15\n#### 25",
        build_equations_reply("n = 40 + 15", answer="n"),
        "The answer is 55.",
    ),
    "What is 30 plus 9?": (39, build_equations_reply("n = 30 + 9", answer="n"), "The answer is 38."),
    "What is 11 squared?": (121, build_equations_reply("n = 121", answer="n"), "I cannot say."),
    XY_PROBLEM: (
        {"x": 7, "y": 3},
        build_equations_reply("x + y = 10", "x - y = 4", answer="x,y"),
        "x = 7 and y = 3",
    ),
}
RECORDS = [{"problem": problem, "answer": answer} for problem, (answer, _, _) in PROBLEMS.items()]


def reply_by_problem(request):
    _, equations_reply, reasoning_reply = PROBLEMS[request["messages"][-1]["content"].splitlines()[0]]
    return equations_reply if "JSON" in request["messages"][0]["content"] else reasoning_reply


def get_grade_counts(summary):
    return [summary[grade]["count"] for grade in ("right", "wrong", "abstained")]


def test_both_variants_are_counted_and_rerun_uses_cache(run_eval):
    with ScriptedModel(reply_by_problem) as server:
        first_report = json.loads(run_eval(RECORDS, server, "--json").stdout)
        request_count = len(server.requests)
        cached_report = json.loads(run_eval(RECORDS, server, "--json", "--concurrency", "3").stdout)
        output = run_eval(RECORDS, server, "--details").stdout
        assert len(server.requests) == request_count
    assert (get_grade_counts(first_report["guarded"]), get_grade_counts(first_report["unguarded"])) == (
        [3, 1, 2],
        [3, 2, 1],
    )
    # Wilson's interval for 3 of 4.
    assert first_report["guarded"]["precision"] == {"count": 3, "of": 4, "low": 0.3006, "high": 0.9544}
    assert (first_report["unguarded"]["input_tokens"], first_report["unguarded"]["output_tokens"]) == (60, 30)
    assert cached_report["tasks"] == first_report["tasks"]
    assert cached_report["unguarded"]["model_seconds"] == first_report["unguarded"]["model_seconds"]
    assert "3/4  75% [30%, 95%]" in output


def test_model_error_stops_evaluation_and_keeps_cached_replies(run_eval):
    with ScriptedModel(["The answer is 180.", make_error_reply(401)]) as server:
        failed_result = run_eval(RECORDS[:1], server)
        server.script = reply_by_problem
        report = json.loads(run_eval(RECORDS[:1], server, "--json").stdout)
    assert isinstance(failed_result.exception, SynapseError)
    assert (report["unguarded"]["cached_calls"], get_grade_counts(report["guarded"])) == (1, [1, 0, 0])


@pytest.mark.parametrize(
    ("answer", "grade"), [("2", "right"), ("B", "right"), ("B) Bo", "right"), ("1", "wrong")]
)
def test_choice_is_graded_by_number_or_letter(run_eval, answer, grade):
    record = {
        "problem": "Bo is taller than Ann. Who is tallest?",
        "choices": ["A) Ann", "B) Bo"],
        "answer": "B",
    }
    with ScriptedModel([f"The answer is {answer}."]) as server:
        report = json.loads(run_eval([record], server, "--json", "--no-cache").stdout)
    assert report["tasks"][0]["unguarded"]["grade"] == grade


def test_tool_call_tasks_are_detected(run_eval):
    parameters = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    task = {"question": "Double 4.", "tools": [{"name": "double", "parameters": parameters}]}
    with ScriptedModel(
        [make_tool_call_reply(("double", {"n": "four"})), make_tool_call_reply(("double", {"n": 4}))]
    ) as server:
        output = run_eval([task | {"accepted": [{"double": {"n": [4]}}]}], server).stdout
    assert ["invalid", "calls", "0", "1"] in [line.split() for line in output.splitlines()]


@pytest.mark.parametrize(
    ("records", "expected_text"),
    [
        ("", "no tasks"),
        ('{"problem": "a", "answer": 1}\n{"problem": ', "set.jsonl:2"),
        ([RECORDS[0], {"problem": "a"}], 'set.jsonl:2: "answer"'),
        ([{"problem": "a", "choices": ["x", "y"], "answer": "C"}], "A to B"),
        ([{"problem": "a", "answer": "7,5"}], "two ways"),
        ([{"problem": "a", "answer": "(2)"}], "two ways"),
        (RECORDS, "SYNAPSE_MODEL"),
    ],
)
def test_invalid_file_or_setting_is_rejected_before_model_calls(run_eval, records, expected_text):
    error = run_eval(records, None).exception
    assert isinstance(error, UsageError)
    assert expected_text in str(error)


@pytest.mark.parametrize(
    ("key", "grade"), [(24.2, "right"), (24.3, "wrong"), (24, "wrong"), ("24.20", "wrong")]
)
def test_exact_answer_matches_rounded_key(run_eval, key, grade):
    replies = {True: build_equations_reply("n = 606 / 25", answer="n"), False: "The answer is 24.24."}
    with ScriptedModel(lambda request: replies["JSON" in request["messages"][0]["content"]]) as server:
        result = run_eval([{"problem": "What is 606 over 25?", "answer": key}], server, "--json")
    (task,) = json.loads(result.stdout)["tasks"]
    assert (task["guarded"]["grade"], task["unguarded"]["grade"]) == (grade, grade)
