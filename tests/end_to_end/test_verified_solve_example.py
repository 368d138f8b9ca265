"""Runs examples/verified_solve through the CLI, with a scripted model."""

import json
from pathlib import Path

from tests.support.fleet import parse_json_lines
from tests.support.scripted_model import ScriptedModel
from tests.support.solver_replies import XY_PROBLEM, XY_PROGRAM

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples" / "verified_solve"


def test_example_answers_verified_problems_and_refers_others(embedded):
    inputs = embedded.write_file(
        "in.jsonl", (EXAMPLE_DIRECTORY / "programs.jsonl").read_text() + json.dumps({"problem": XY_PROBLEM})
    )
    with ScriptedModel([XY_PROGRAM]) as server:
        result = embedded.run_command(
            "run", EXAMPLE_DIRECTORY / "verified_solve.toml", "--inputs", inputs, "--json", **server.env
        )
    assert result.returncode == 0, result.stderr
    outputs = {json.dumps(run["input"]): run["output"] for run in parse_json_lines(result.stdout)}
    solvable, conflicting, natural_language = (outputs[line] for line in inputs.read_text().splitlines())
    assert solvable["values"] == natural_language["values"] == {"x": 7, "y": 3}
    assert {"grounded", "agreed", "answer_matches"} <= set(natural_language["checks"])
    assert "(> x 5)" in conflicting["needs_a_person"]
