"""`synapse decide`, and `synapse check` and `synapse eval` on a rulebook."""

import json
import os

import pytest
from click.testing import CliRunner

from neuron_core import UsageError
from synapse_workers.cli import synapse
from tests.support.rulebooks import CASES, LEAVE
from tests.support.scripted_model import ScriptedModel

RULEBOOK_PATH = str(CASES / "leave.toml")
CASE_TEXT = "I have worked here for 3 months."


@pytest.fixture
def invoke_cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, env=None, **options: CliRunner().invoke(
        synapse, arguments, env={"SYNAPSE_HOME": os.getcwd(), **(env or {})}, **options
    )


@pytest.fixture
def model():
    def generate_reply(request):
        is_unguarded = "Apply these rules" in request["messages"][0]["content"]
        return {"values": {"qualifies": True}} if is_unguarded else {"months": 3}

    with ScriptedModel(generate_reply) as server:
        yield server


@pytest.mark.parametrize(
    ("facts", "claim", "exit_code", "first_line"),
    [
        ({"reason": "holiday"}, None, 0, "decided: qualifies = false"),
        ({"reason": "holiday"}, "not qualifies", 0, "decided: qualifies = false"),
        ({"reason": "holiday"}, "qualifies", 1, "decided: qualifies = false"),
        ({"reason": "holiday"}, "manager", 1, "decided: qualifies = false"),
        ({"manager": True}, None, 1, "needs facts: reason"),
        ({"months": 1, "hours": 2000}, None, 1, "conflict: months, hours"),
    ],
)
def test_decide_exits_0_only_if_decided_and_claim_is_valid(invoke_cli, facts, claim, exit_code, first_line):
    result = invoke_cli(
        "decide", RULEBOOK_PATH, "--facts", json.dumps(facts), *(["--claim", claim] if claim else [])
    )
    assert (result.exit_code, result.output.splitlines()[0]) == (exit_code, first_line)


@pytest.mark.parametrize("source", [[CASE_TEXT], ["--file", "letter.txt"], ["-"]])
def test_decide_reads_text_from_argument_file_or_stdin(invoke_cli, tmp_path, model, source):
    (tmp_path / "letter.txt").write_text(CASE_TEXT, encoding="utf-16")
    (tmp_path / "facts.json").write_text('{"manager": false}')
    result = invoke_cli(
        "decide", RULEBOOK_PATH, *source, "--facts", "@facts.json", "--json", env=model.env, input=CASE_TEXT
    )
    decision = json.loads(result.output)
    assert decision["values"] == {"qualifies": False}
    assert decision["facts"]["months"] == {
        "value": 3,
        "quote": CASE_TEXT,
        "source": "copied",
        "span": [0, 32],
    }


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--facts", "{months: 3}"], "--facts: "),
        ([RULEBOOK_PATH], "is a file. Write --file"),
        (["some text", "--file", RULEBOOK_PATH], "not both"),
    ],
)
def test_decide_rejects_invalid_arguments(invoke_cli, arguments, expected_text):
    error = invoke_cli("decide", RULEBOOK_PATH, *arguments).exception
    assert isinstance(error, UsageError) and expected_text in str(error)


def test_eval_decides_cases_from_facts_without_model(invoke_cli):
    report = json.loads(invoke_cli("eval", str(CASES / "cases.jsonl"), "--json").stdout)
    assert (report["guarded"]["right"]["count"], report["unguarded"]) == (8, None)


def test_eval_reads_cases_from_csv(invoke_cli, tmp_path):
    rows = ["facts.months;facts.manager;facts.reason;answer", "3;no;;FALSE", "3;no;;TRUE", "30;no;birth;TRUE"]
    (tmp_path / "cases.csv").write_text("\n".join(rows))
    report = json.loads(invoke_cli("eval", RULEBOOK_PATH, "cases.csv", "--json").stdout)
    assert [task["guarded"]["grade"] for task in report["tasks"]] == ["right", "wrong", "abstained"]


def test_eval_reads_named_answer_from_csv(invoke_cli, tmp_path):
    (tmp_path / "cases.csv").write_text("facts.reason,answer.qualifies\nholiday,FALSE\nholiday,TRUE\n")
    report = json.loads(invoke_cli("eval", RULEBOOK_PATH, "cases.csv", "--json").stdout)
    assert [task["guarded"]["grade"] for task in report["tasks"]] == ["right", "wrong"]


def test_eval_from_text_keeps_only_non_extractable_facts(invoke_cli, tmp_path, model):
    case = {"text": CASE_TEXT, "facts": {"months": 3, "manager": False}, "answer": False}
    (tmp_path / "cases.jsonl").write_text(json.dumps(case))
    report = json.loads(
        invoke_cli("eval", RULEBOOK_PATH, "cases.jsonl", "--from", "text", "--json", env=model.env).stdout
    )
    [task] = report["tasks"]
    assert (task["guarded"]["grade"], task["unguarded"]["grade"]) == ("right", "wrong")
    assert report["guarded"]["model_calls"] == 1
    assert LEAVE in model.requests[0]["messages"][0]["content"]


def test_eval_rejects_ungradable_case_before_starting(invoke_cli, tmp_path):
    (tmp_path / "cases.jsonl").write_text(
        '{"facts": {}, "answer": true}\n{"facts": {"month": 1}, "answer": true}'
    )
    assert 'cases.jsonl:2: leave.toml has no fact "month"' in str(
        invoke_cli("eval", RULEBOOK_PATH, "cases.jsonl").exception
    )


@pytest.mark.parametrize(
    ("old_text", "new_text", "exit_code", "expected_text"),
    [
        ("", "", 0, "ok. Proved to decide"),
        ("or manager", "or manger", 1, "[unknown_name]"),
        ("months >= 12", "qualifies", 1, "[circular_definition]"),
        ("hours >= 1250", "hours / (months - 12) > 9", 1, '"months": 12'),
        ("months * 744", "-1", 1, "[impossible_require]"),
    ],
)
def test_check_accepts_rulebook(invoke_cli, tmp_path, old_text, new_text, exit_code, expected_text):
    (tmp_path / "leave.toml").write_text(LEAVE.replace(old_text, new_text))
    result = invoke_cli("check", "leave.toml")
    assert (result.exit_code, expected_text in result.output) == (exit_code, True)
