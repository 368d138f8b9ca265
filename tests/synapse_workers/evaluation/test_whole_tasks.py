"""`synapse eval` on whole tasks, with the agent benchmark's workflow and tasks."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from synapse_workers.evaluation.task_loader import read_tasks
from tests.support.fleet import parse_json_lines
from tests.support.scripted_model import ScriptedModel, make_error_reply, make_tool_call_reply

BENCHMARK_DIRECTORY = Path(__file__).parents[3] / "benchmarks" / "agents"
TASKS = parse_json_lines((BENCHMARK_DIRECTORY / "tasks.jsonl").read_text())
REFUND_TASK, EXPIRED_ORDER_TASK = parse_json_lines((BENCHMARK_DIRECTORY / "tuning.jsonl").read_text())[:2]


@pytest.fixture
def evaluate_script(run_eval, tmp_path):
    """A function that evaluates `tasks` on a model that replies with `script`, in a copy of the benchmark."""
    shutil.copytree(BENCHMARK_DIRECTORY, tmp_path, dirs_exist_ok=True)

    def evaluate_with_script(tasks, script, *options):
        with ScriptedModel(script) as server:
            return run_eval(tasks, server, "--no-cache", *options)

    return evaluate_with_script


def build_correct_replies(task):
    """Return the model replies that solve `task`: each expected call, and then the output."""
    return [
        *(make_tool_call_reply((call["tool"], call["arguments"])) for call in task["calls"]),
        task["output"],
    ]


def test_every_benchmark_task_is_solvable_within_its_rules(evaluate_script):
    script = [reply for task in TASKS for reply in build_correct_replies(task)] * 2
    report = json.loads(evaluate_script(TASKS, script, "--json").stdout)
    for summary in (report["guarded"], report["unguarded"]):
        assert (summary["right"]["count"], summary["policy_breaches"], summary["false_claims"]) == (30, 0, 0)
    assert all(2 <= len(task["calls"]) <= 4 for task in TASKS)


def test_csv_cells_can_contain_json(tmp_path):
    with (tmp_path / "tasks.csv").open("w", newline="") as file:
        cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in REFUND_TASK.values()]
        csv.writer(file).writerows([REFUND_TASK, cells])
    (tmp_path / "tasks.json").write_text(json.dumps(REFUND_TASK))
    assert read_tasks(str(tmp_path / "tasks.csv")) == read_tasks(str(tmp_path / "tasks.json"))


def test_unguarded_violations_are_counted(evaluate_script):
    violating_replies = [
        make_tool_call_reply(("refund", {"order": "C-7", "amount": 45})),
        {"verdict": "passed_on", "amount": 0},
    ]
    lookup_reply, ticket_reply, _ = build_correct_replies(EXPIRED_ORDER_TASK)
    output = evaluate_script(
        [EXPIRED_ORDER_TASK],
        [
            *violating_replies,
            violating_replies[0],
            lookup_reply,
            violating_replies[1],
            ticket_reply,
            violating_replies[1],
        ],
        "--details",
    ).stdout
    rows = {line[:18].strip(): line[18:].split() for line in output.splitlines()}
    assert (rows["policy breaches"], rows["false claims"]) == (["0", "1"], ["0", "1"])
    assert "guarded    right" in output and "unguarded  wrong" in output


@pytest.mark.parametrize(
    ("remaining_replies", "grade"),
    [
        ([make_tool_call_reply(("refund", {"order": "A-12", "amount": 8})), REFUND_TASK["output"]], "wrong"),
        ([build_correct_replies(REFUND_TASK)[1], {"verdict": "refunded", "amount": 8}], "wrong"),
        ([REFUND_TASK["output"]] * 3, "abstained"),
    ],
    ids=["argument", "output", "no answer"],
)
def test_right_grade_requires_expected_calls_and_output(evaluate_script, remaining_replies, grade):
    report = json.loads(
        evaluate_script(
            [REFUND_TASK],
            [*build_correct_replies(REFUND_TASK), build_correct_replies(REFUND_TASK)[0], *remaining_replies],
            "--json",
        ).stdout
    )
    assert (report["tasks"][0]["unguarded"]["grade"], report["tasks"][0]["guarded"]["grade"]) == (
        "right",
        grade,
    )


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        ({"role": "refund"}, 'Did you mean "refunds"'),
        ({"calls": [{"tool": "refnud"}]}, 'Did you mean "refund"'),
        ({"calls": [{"tool": "refund", "reslt": 1}]}, '"calls[0].reslt"'),
        ({"calls": [{"tool": "refund", "arguments": {"amuont": 1}}]}, 'Did you mean "amount"'),
        ({"output": {"verdcit": "refunded"}}, 'Did you mean "verdict"'),
        ({"workflow": "desk.toml", "id": "second"}, "second: there is no workflow file"),
        ({"workflow": None}, '"workflow": Field required'),
        ({"output": {"verdict": ["refunded", "refundd"]}}, '"verdict" is never "refundd"'),
        ({"output": {"verdict": []}}, "no acceptable value"),
        ({"output": None, "ouput": {"verdict": "refunded"}}, 'has "ouput" and no "output"'),
        ({"calls": [{"tool": "refund", "result": 1, "error": "Down."}]}, "not both"),
    ],
)
def test_invalid_task_is_reported_before_model_calls(evaluate_script, overrides, expected_text):
    assert expected_text in str(
        evaluate_script([REFUND_TASK, REFUND_TASK | overrides], [make_error_reply(401)]).exception
    )


DEPOT_SOURCE = """
from decimal import Decimal
from neuron_core import tool

@tool(polls=True)
def status(): ...

@tool(repeatable=False)
def ship(to: str, tags: list[str], fee: Decimal = Decimal(5), insured: bool = True): ...
"""
SHIPPING_WORKFLOW = """input = { order = "string" }
routes = ["desk -> complete"]
[roles.desk]
prompt = "Ship it once it is packed."
tools = ["depot:status", "depot:ship"]
policies = [{ tool = "ship", require = "results.status == 'packed' and fee < 10" }]
"""


@pytest.fixture
def shipping_task(tmp_path):
    (tmp_path / "depot.py").write_text(DEPOT_SOURCE)
    (tmp_path / "shipping.toml").write_text(SHIPPING_WORKFLOW)
    return {"workflow": "shipping.toml", "role": "desk", "input": {"order": "A"}, "calls": []}


def test_task_supports_polling_lists_defaults_and_overlapping_calls(evaluate_script, shipping_task):
    shipping_task["calls"] = [
        {"tool": "status", "result": "open"},
        {"tool": "status", "result": "packed"},
        {"tool": "ship", "arguments": {"tags": ["a", "b"]}},
        {"tool": "ship", "arguments": {"to": "Oslo", "insured": True}},
    ]
    lookup_reply, ship_calls = (
        make_tool_call_reply(("status", {})),
        [("ship", {"to": to, "tags": ["a", "b"]}) for to in ("Oslo", "Bonn")],
    )
    report = json.loads(
        evaluate_script(
            [shipping_task],
            [lookup_reply, lookup_reply, make_tool_call_reply(*ship_calls), "Sent."] * 2,
            "--json",
        ).stdout
    )
    for summary in (report["guarded"], report["unguarded"]):
        assert (summary["right"]["count"], summary["policy_breaches"]) == (1, 0)


def test_input_that_violates_workflow_schema_is_reported(evaluate_script, shipping_task):
    assert '"order" is required' in str(
        evaluate_script([shipping_task | {"input": {}}], [make_error_reply(401)]).exception
    )
