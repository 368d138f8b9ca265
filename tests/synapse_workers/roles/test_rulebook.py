"""Tests of the rulebook role, in a run and in the checker."""

import pytest

from neuron_core import UsageError
from synapse_workers import load_workflow
from synapse_workers.check import check_workflow
from synapse_workers.testing import TestClient
from synapse_workers.workflow.loader import read_workflow
from tests.support.fleet import wait_until
from tests.support.rulebooks import LEAVE
from tests.support.scripted_model import ScriptedModel

NEW_EMPLOYEE_MESSAGE = "Hello 👋. I have worked here for 3 months."
LEAVE_WORKFLOW = """
    input = { message = { type = ["string", "null"] }, employee = "object" }
    routes = ["decide -> complete"]
    [roles.decide]
    rulebook = { file = "leave.toml", text = "message", facts = "employee" }
"""
FEES_RULEBOOK = """
    decides = ["fee", "band"]
    facts = { kg = { type = "number", minimum = 0 } }
    tables = { prices = "prices.csv" }
    [define]
    band = "'heavy' if kg > 20 else 'light'"
    fee = "prices[band]"
"""
FEES_WORKFLOW = """
    routes = ["decide -> charge [when=decided]", "decide -> complete [when=needs_facts]",
              "decide -> complete [when=conflict]", "charge -> complete"]
    [roles.decide]
    rulebook = "rules/fees.toml"
    [roles.charge]
    rules = [{ when = "values.band == 'heavy' and values.fee >= 0" }, { when = "values.band == 'light'" }]
"""


@pytest.fixture(autouse=True)
def rulebook_files(tmp_path):
    (tmp_path / "leave.toml").write_text(LEAVE)
    (tmp_path / "rules").mkdir()
    (tmp_path / "rules/fees.toml").write_text(FEES_RULEBOOK)
    (tmp_path / "rules/prices.csv").write_text("band,price\nlight,5\nheavy,30\n")


def get_finding_codes(path):
    return [finding.code for finding in check_workflow(read_workflow(path)).findings]


@pytest.mark.parametrize(
    ("employee", "outcome", "field", "value"),
    [
        ({"reason": "holiday", "name": "Ada"}, "decided", "values", {"qualifies": False}),
        ({"manager": True, "reason": None}, "needs_facts", "questions", ["Why do you need the leave?"]),
        ({"months": 1, "hours": 2000}, "conflict", "conflict", ["months", "hours"]),
        ({"months": "many", "reason": "holiday"}, "conflict", "conflict", ["months"]),
    ],
)
def test_decision_status_is_step_outcome(write_project, employee, outcome, field, value):
    with TestClient() as client:
        run = client.get(
            client.submit(write_project(LEAVE_WORKFLOW), {"message": None, "employee": employee})
        )
    assert (run.steps[0].outcome, run.output[field]) == (outcome, value)


def test_fact_span_indexes_recorded_text(write_project):
    with TestClient(replies={"decide": [{"months": 3}]}) as client:
        run_id = client.submit(
            write_project(LEAVE_WORKFLOW), {"message": NEW_EMPLOYEE_MESSAGE, "employee": {"manager": False}}
        )
        [text] = (event.data["text"] for event in client.events(run_id) if event.type == "text_read")
        months = client.get(run_id).output["facts"]["months"]
    assert text[slice(*months["span"])] == months["quote"] == "I have worked here for 3 months."


def test_run_keeps_rules_and_tables_it_started_with(write_project, tmp_path):
    workflow = write_project(FEES_WORKFLOW.replace('fees.toml"', 'fees.toml"\napproval = true'))
    with TestClient() as client:
        first = client.submit(workflow, {"kg": 25})
        (tmp_path / "rules/prices.csv").write_text("band,price\nlight,5\nheavy,45\n")
        second = client.submit(workflow, {"kg": 25})
        for run_id in (first, second):
            client.approve(run_id)
        assert [client.get(run_id).output["values"]["fee"] for run_id in (first, second)] == [30, 45]


def test_step_moves_between_pools_without_repeating_model_call(fleet):
    fleet.write_file("leave.toml", LEAVE)
    workflow = fleet.create_workflow(LEAVE_WORKFLOW)
    with ScriptedModel([{"months": 3}]) as model:
        solver_worker = fleet.start_worker(workflow, "--pool", "solver")
        run_id = fleet.client.submit(
            workflow, {"message": NEW_EMPLOYEE_MESSAGE, "employee": {"manager": False}}
        )
        wait_until(lambda: fleet.server.client.llen("flow._llm"))
        solver_worker.kill()
        fleet.start_worker(workflow, "--pool", "llm", **model.env)
        events = fleet.client.events
        wait_until(lambda: any(event.type == "model_replied" for event in events(run_id, follow=False)))
        assert fleet.client.get(run_id).status != "completed"
        fleet.write_file("leave.toml", LEAVE.replace("months >= 12 and hours >= 1250", "true"))
        fleet.start_worker(workflow, "--pool", "solver")
        assert fleet.client.wait(run_id, 90).output["values"] == {"qualifies": False}
    assert len(model.requests) == 1


@pytest.mark.parametrize(
    ("old", "new", "expected_codes"),
    [
        ("", "", []),
        ('"decide -> complete [when=conflict]", ', "", ["unrouted_outcome"]),
        ("charge [when=decided]", "charge [when=*]", ["rule_gap"]),
        ("values.fee", "values.fees", ["unknown_field"]),
        ("values.fee >= 0", "values.fee <= 30", []),
        ("values.fee >= 0", "values.fee < 30", ["rule_gap", "shadowed_rule"]),
        ("values.fee >= 0", "values.fee > 'x'", ["rule_gap"]),
        ("== 'light'", "== 'lite'", ["rule_gap", "shadowed_rule"]),
    ],
)
def test_checker_knows_rulebook_outcomes_and_values(write_project, old, new, expected_codes):
    assert sorted(get_finding_codes(write_project(FEES_WORKFLOW.replace(old, new)))) == expected_codes


def test_checker_finds_non_string_text(write_project):
    assert get_finding_codes(write_project(LEAVE_WORKFLOW)) == []
    assert get_finding_codes(write_project(LEAVE_WORKFLOW.replace('"null"', '"number"'))) == [
        "failing_expression"
    ]


def test_workflow_check_includes_its_rulebook(write_project, tmp_path):
    (tmp_path / "rules/prices.csv").write_text("band,price\nlight,5\n")
    finding = check_workflow(read_workflow(write_project(FEES_WORKFLOW))).findings[0]
    assert (finding.code, finding.example["kg"] > 20) == ("failing_definition", True)
    assert finding.message.startswith("rules/fees.toml:7: ")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("leave.toml", "lave.toml", "flow.toml:5: cannot read .*lave.toml"),
        ('"employee" }', "\"{'manger': true}\" }", 'no fact "manger". Did you mean "manager"'),
        ('text = "message"', 'text = "mesage"', 'reads "mesage"'),
        ('text = "message"', 'txt = "message"', 'Did you mean "text"'),
    ],
)
def test_invalid_rulebook_table_is_rejected_at_load(write_project, old, new, message):
    with pytest.raises(UsageError, match=message):
        load_workflow(write_project(LEAVE_WORKFLOW.replace(old, new)))


def test_rulebook_file_is_rejected_as_workflow(tmp_path):
    with pytest.raises(UsageError, match="is a rulebook, not a workflow"):
        load_workflow(tmp_path / "leave.toml")


@pytest.mark.parametrize("work", ['rulebook = "rules/fees.toml"', 'workflow = "child.toml"'])
def test_fan_out_decides_each_item_directly_or_in_child(write_project, work):
    write_project(FEES_WORKFLOW, name="child")
    workflow = write_project(f"""
        input = {{ weights = ["number"] }}
        routes = ["each -> complete"]
        [roles.each]
        for_each = {{ list = "weights", item = "kg" }}
        {work}
    """)
    assert get_finding_codes(workflow) == []
    with TestClient() as client:
        results = client.get(client.submit(workflow, {"weights": [1, 25, -1]})).output["results"]
    assert [result["values"].get("fee") for result in results] == [5, 30, None]


GUARANTEE_WORKFLOW_TEMPLATE = """
    input = { note = "string", employee = { months = "integer" } }
    routes = ["first -> decide", "decide -> word", "word -> complete"]
    guarantees = [{ %s }]
    [roles.first]
    prompt = "Guess."
    sees = ["note"]
    output = { guess = { manager = "boolean" } }
    carry = true
    [roles.decide]
    rulebook = { file = "leave.toml", %s }
    [roles.word]
    prompt = "Word the answer."
    sees = ["%s"]
"""
NOT_FROM_MODEL_GUARANTEE, HIDDEN_GUARANTEE = (
    'at = "word", not_from_model = ["values"]',
    'hidden_from_models = ["employee.months"]',
)


@pytest.mark.parametrize(
    ("guarantee", "keys", "sees", "status"),
    [
        (NOT_FROM_MODEL_GUARANTEE, 'facts = "employee"', "values", "proved"),
        (NOT_FROM_MODEL_GUARANTEE, 'facts = "guess"', "values", "broken"),
        (NOT_FROM_MODEL_GUARANTEE, 'facts = "employee", text = "note"', "values", "broken"),
        (HIDDEN_GUARANTEE, 'facts = "employee", text = "note"', "values", "proved"),
        (HIDDEN_GUARANTEE, 'facts = "employee"', "because", "broken"),
        (HIDDEN_GUARANTEE, 'facts = "guess"', "because", "proved"),
    ],
)
def test_taint_propagates_through_rulebook(write_project, guarantee, keys, sees, status):
    report = check_workflow(
        read_workflow(write_project(GUARANTEE_WORKFLOW_TEMPLATE % (guarantee, keys, sees)))
    )
    assert report.guarantees[0].status == status
