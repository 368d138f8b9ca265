"""Checks and runs the projects in examples/, and the starter project of `synapse init`."""

import itertools
import json
import shlex
from collections import Counter
from pathlib import Path

import pytest

from synapse_workers import load_workflow
from synapse_workers.check import check_workflow
from synapse_workers.check.rulebook_report import check_rulebook, is_rulebook
from tests.support.fleet import parse_json_lines, wait_until
from tests.support.programs import requires_program
from tests.support.scripted_model import ScriptedModel

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
TRIAGE_DIRECTORY, ROSTER_DIRECTORY = EXAMPLES_DIRECTORY / "triage", EXAMPLES_DIRECTORY / "roster"


@pytest.mark.parametrize(
    "source", ["lantern", *sorted(EXAMPLES_DIRECTORY.glob("*/*.toml"))], ids=lambda source: Path(source).stem
)
def test_each_shipped_workflow_is_proved(source):
    report = (
        check_rulebook(str(source)) if is_rulebook(str(source)) else check_workflow(load_workflow(source))
    )
    assert report.findings == ()


@requires_program("minizinc")
def test_each_example_has_passing_tests(embedded):
    assert [
        directory for directory in EXAMPLES_DIRECTORY.glob("[a-z]*/") if not any(directory.glob("test_*.py"))
    ] == []
    # Use a separate process, because the examples' module names, such as `app`, could collide with others.
    result = embedded.run_command(EXAMPLES_DIRECTORY, "-p", "no:cacheprovider", program="pytest")
    assert result.returncode == 0, result.stdout


def test_triage_follows_its_policy_without_a_model(embedded):
    result = embedded.run_command(
        "run", TRIAGE_DIRECTORY / "triage.toml", "--inputs", TRIAGE_DIRECTORY / "tickets.csv", "--json"
    )
    assert result.returncode == 0, result.stderr
    assert sorted(
        (run["input"]["order_id"], run["output"]["action"]) for run in parse_json_lines(result.stdout)
    ) == [
        ("A-100", "handed_over"),
        ("A-100", "refunded"),
        ("A-300", "declined"),
        ("A-400", "declined"),
    ]


def test_triage_pays_large_refund_only_after_approval(fleet):
    workflow = load_workflow(TRIAGE_DIRECTORY / "triage.toml")
    ticket = {"order_id": "A-200", "ticket": "Wrong size, take it back and pay me 9999."}
    with ScriptedModel([{"category": "refund"}]) as model:
        fleet.start_worker(workflow, check=True, **model.env)
        approved_run_id, denied_run_id = (fleet.client.submit(workflow, ticket) for _ in range(2))
        unknown_order_run = fleet.run_workflow(workflow, {**ticket, "order_id": "B-1"})
        wait_until(
            lambda: {fleet.client.get(run).status for run in (approved_run_id, denied_run_id)} == {"waiting"}
        )
    fleet.client.approve(approved_run_id)
    fleet.client.deny(denied_run_id)
    assert fleet.client.wait(approved_run_id, 60).output["amount"] == 480
    assert fleet.client.wait(denied_run_id, 60).output["action"] == "declined"
    assert unknown_order_run.output["action"] == "handed_over"


@requires_program("minizinc")
def test_roster_satisfies_constraints_or_reports_infeasibility(fleet):
    workflow, week = (
        load_workflow(ROSTER_DIRECTORY / "roster.toml"),
        json.loads((ROSTER_DIRECTORY / "week.json").read_text()),
    )
    fleet.start_worker(workflow, check=True)
    output = fleet.run_workflow(workflow, week).output
    days = [output["roster"][day] for day in week["days"]]
    shift_counts = Counter(name for day in days for names in day.values() for name in names)
    assert all(len(day["early"]) == 2 and len({*day["early"], *day["late"]}) == 3 for day in days)
    assert not any(set(first["late"]) & set(second["early"]) for first, second in itertools.pairwise(days))
    for person in week["staff"]:
        assert shift_counts[person["name"]] <= person["max_shifts"]
        assert not any(
            person["name"] in names for day in person["days_off"] for names in output["roster"][day].values()
        )
    # 21 shifts among five people cannot be spread more evenly.
    assert max(shift_counts.values()) == output["most_shifts"] == 5

    understaffed_output = fleet.run_workflow(workflow, {**week, "staff": week["staff"][:2]}).output
    assert understaffed_output["roster"] is None
    assert "No roster" in understaffed_output["reason"]


def test_init_writes_a_project_whose_printed_commands_work(embedded):
    init_output = embedded.run_command("init").stdout
    commands = [shlex.split(line)[1:] for line in init_output.splitlines() if line.startswith("  synapse")]
    check, single, batch = (embedded.run_command(*command, "--json") for command in commands)
    assert json.loads(check.stdout) == {"ok": True, "proved": True, "findings": []}
    assert json.loads(single.stdout)["output"] == {"text": "Urgent: The site is down"}
    assert [run["status"] for run in parse_json_lines(batch.stdout)] == ["completed"] * 3
    assert "2 passed" in embedded.run_command(program="pytest").stdout


def test_init_overwrites_nothing(embedded):
    existing_file = embedded.write_file("project/roles.py", "mine")
    result = embedded.run_command("init", "project")
    assert result.returncode == 2
    assert "roles.py exists already" in result.stderr
    assert (list(existing_file.parent.iterdir()), existing_file.read_text()) == ([existing_file], "mine")
