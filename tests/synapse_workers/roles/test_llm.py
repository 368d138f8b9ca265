"""Tests of LLM roles and their tools, on one real worker with a scripted model server."""

import json
import os
from pathlib import Path

import pytest

from neuron_core import UsageError
from synapse_workers import Settings, check_workflow, load_workflow
from synapse_workers.runtime.registry import WorkflowRegistry
from synapse_workers.testing import TestClient
from tests.support.engine_runs import get_offered_tools
from tests.support.fleet import BIN_DIRECTORY, Fleet, RedisServer, parse_json_lines
from tests.support.scripted_model import (
    ScriptedModel,
    make_error_reply,
    make_text_reply,
    make_tool_call_reply,
)

CASE_FILE = Path(__file__).parents[1] / "cases" / "tool_cases.jsonl"
CASES = {case["id"]: case for case in parse_json_lines(CASE_FILE.read_text())}
ROLES_MODULE = """
import functools, threading

def lookup_order(order: str):
    return {"total": 80}

def refund(order: str):
    return "paid"

def decline(payload):
    return {"verdict": "declined"}

def search(query: str, tenant: str):
    return {"tenant": tenant}

acme, globex = (functools.partial(search, tenant=name) for name in ("acme", "globex"))

class Shop:
    def __init__(self, name):
        self.name = name

    def stock(self, query: str):
        return self.name

north, south = Shop("north"), Shop("south")

def wait_for_event(event: threading.Event): ...

def send(payload):
    print("sent", file=open("sent", "a"))
    return {"connection": object()}
"""
DESK_WORKFLOW = """routes = ["desk -> complete"]
[roles.desk]
prompt = "Settle it."
tools = ["roles:lookup_order", "roles:refund"]
output = { verdict = { enum = ["refunded", "declined"] } }
finish = { after = ["lookup_order"], require = "(verdict == 'refunded') == (calls.refund == 1)" }
fallback = "roles:decline"
thinking = false
"""
WORKFLOWS = {
    "desk": DESK_WORKFLOW,
    "tenants": """routes = ["find -> complete"]
        roles.find.rules = [{ when = "query == 'a'", tool = "roles:acme" }, { tool = "roles:globex" }]
        roles.find.policies = [{ tool = "acme", require = "false" }]""",
    "shops": """routes = ["ask -> complete"]
        [roles.ask]
        prompt = "Find it."
        tools = ["roles:acme", "roles:north.stock", "roles:south.stock"]
        policies = [{ tool = "acme", after = ["roles_south_stock"] }]""",
    "mail": 'routes = ["send -> complete"]\nroles.send.call = "roles:send"',
    "sums": """routes = ["sum -> complete"]
        roles.sum = { solve = { max_proposals = 1 }, model = "compatible:q-3b", thinking = true }""",
    "own": 'routes = ["say -> complete"]\nroles.say = { prompt = "Say it.", model = "acme:large" }',
}
PROVIDER_MODULE = """
from neuron_core.models import Model, ModelReply

class Acme(Model):
    def __init__(self, name, **connection):
        self.name = f"acme:{name}"

    async def chat(self, request):
        return ModelReply(text=f"{self.name} was told: {request.system}")
"""
LOOKUP_REPLY, REFUND_REPLY = (
    make_tool_call_reply((name, {"order": "A"})) for name in ("lookup_order", "refund")
)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    directory = tmp_path_factory.mktemp("agents")
    fleet = Fleet(directory, RedisServer(directory))
    fleet.write_file("site/acme.py", PROVIDER_MODULE)
    fleet.write_file("site/acme-1.dist-info/METADATA", "Name: acme\nVersion: 1\n")
    fleet.write_file("site/acme-1.dist-info/entry_points.txt", "[synapse.providers]\nacme = acme:Acme\n")
    fleet.write_file("roles.py", ROLES_MODULE)
    fleet.files = {name: fleet.write_file(f"{name}.toml", text) for name, text in WORKFLOWS.items()}
    for name, case in CASES.items():
        files = {file: fleet.write_file(f"{name}/{file}", text) for file, text in case["files"].items()}
        fleet.files[name] = files["w.toml"].rename(directory / name / f"{name}.toml")
    with ScriptedModel() as fleet.model:
        path = f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"
        fleet.env |= {**fleet.model.env, "PATH": path, "PYTHONPATH": str(directory / "site")}
        try:
            fleet.start_worker(*fleet.files.values())
            yield fleet
        finally:
            fleet.stop()


def run_with_replies(fleet, name, replies=("OK",), **payload):
    fleet.model.script = list(replies)
    fleet.model.requests.clear()
    return fleet.run_workflow(load_workflow(fleet.files[name]), payload)


@pytest.mark.parametrize("name", CASES)
def test_common_tool_definitions_work(fleet, name):
    case, expected = CASES[name], CASES[name]["expect"]
    script = [
        make_text_reply(reply.get("content"), tool_calls=reply.get("tool_calls")) for reply in case["replies"]
    ]
    result = run_with_replies(fleet, name, script, **case["input"])
    sent_requests = json.dumps(fleet.model.requests)
    assert result.status == "completed", result.error
    assert expected.get("output_has", "") in json.dumps(result.output)
    assert (
        expected.get("model_told", "") in sent_requests
        and expected.get("model_not_told", "\0") not in sent_requests
    )
    assert len(fleet.read_lines(f"{name}/calls.log")) == expected.get("calls", 0)
    if "tools_offered" in expected:
        assert get_offered_tools(fleet.model.requests[0]) == ["code_create_issue", "tracker_create_issue"]


def test_finish_rejects_output_that_misreports_tool_calls(fleet):
    refunded_output = {"verdict": "refunded"}
    result = run_with_replies(
        fleet, "desk", [refunded_output, LOOKUP_REPLY, refunded_output, REFUND_REPLY, refunded_output]
    )
    events = fleet.client.events(result.run_id)
    assert [event.data["tool"] for event in events if event.type == "tool_result"] == [
        "lookup_order",
        "refund",
    ]
    assert result.output == refunded_output
    assert fleet.model.requests[0]["chat_template_kwargs"] == {"enable_thinking": False}


def test_fallback_must_satisfy_finish(fleet):
    assert run_with_replies(fleet, "desk", [LOOKUP_REPLY, make_error_reply(401)]).output == {
        "verdict": "declined"
    }
    assert (
        "fallback does not meet finish"
        in run_with_replies(fleet, "desk", [LOOKUP_REPLY, REFUND_REPLY, make_error_reply(401)]).error
    )


def test_two_partials_of_one_function_are_named_by_reference(fleet):
    assert run_with_replies(fleet, "tenants", query="g").output == {"tenant": "globex"}
    assert "acme requires false" in run_with_replies(fleet, "tenants", query="a").error


def test_methods_are_tools_and_policy_can_name_partial_by_reference(fleet):
    assert (
        run_with_replies(
            fleet, "shops", [make_tool_call_reply(("roles_south_stock", {"query": "a"})), "OK"]
        ).status
        == "completed"
    )
    first, second = fleet.model.requests
    assert get_offered_tools(first) == ["roles_north_stock", "roles_south_stock"]
    assert (get_offered_tools(second)[0], second["messages"][-1]["content"]) == ("acme", "south")


@pytest.mark.parametrize(
    ("original", "replacement", "expected_message"),
    [
        ('after = ["lookup_order"]', 'after = ["find"]', 'names "find", which is not one of its tools'),
        ("roles:refund", 'roles:refund", "roles:north.stok', 'Did you mean "roles:north.stock"'),
    ],
)
def test_code_validation_finds_unknown_tool_name(fleet, original, replacement, expected_message):
    workflow = load_workflow(fleet.write_file("misnamed.toml", DESK_WORKFLOW.replace(original, replacement)))
    with pytest.raises(UsageError, match=f"misnamed.toml:4: .*{expected_message}"):
        WorkflowRegistry([workflow], Settings()).validate_role_code(workflow, workflow.roles["desk"])


def test_function_with_non_json_result_is_not_retried(fleet):
    assert '"connection" is of type object' in run_with_replies(fleet, "mail").error
    assert fleet.read_lines("sent") == ["sent"]


def test_solve_role_with_thinking_sets_no_token_limit(fleet):
    run_with_replies(fleet, "sums", problem="What is 2 + 3?")
    request = fleet.model.requests[0]
    assert (request["chat_template_kwargs"], request.get("max_tokens")) == ({"enable_thinking": True}, None)


def test_custom_provider_loads_from_entry_point(fleet):
    result = fleet.run_command("run", "own.toml", "--json", SYNAPSE_MODEL="acme:small")
    assert json.loads(result.stdout)["output"] == {"text": "acme:large was told: Say it."}


def test_unsupported_signature_prevents_worker_start(fleet):
    result = fleet.run_command(
        "worker",
        fleet.write_file(
            "bad.toml", DESK_WORKFLOW.replace("roles:refund", 'roles:refund", "roles:wait_for_event')
        ),
    )
    assert result.returncode == 2
    assert 'bad.toml:4: The tool "wait_for_event" has a parameter, "event"' in result.stderr


@pytest.mark.parametrize(
    ("original", "replacement", "expected_message"),
    [
        ('after = ["lookup_order"]', 'after = ["lookup_ordre"]', 'Did you mean "lookup_order"'),
        ("calls.refund", "calls.refnud", 'Did you mean "refund"'),
        ("(verdict ==", "(verdcit ==", 'no field "verdcit". Did you mean "verdict"'),
        ("== 'refunded'", "== 'refundd'", 'never "refundd". Did you mean "refunded"'),
        ("== 1)", "== )", "finish.require"),
        ('1)" }', '1)" }\npolicies = [{ tool = "lookup_order", after = ["lookup_order"] }]', "can never run"),
    ],
)
def test_invalid_finish_is_rejected_at_load(tmp_path, original, replacement, expected_message):
    (tmp_path / "desk.toml").write_text(DESK_WORKFLOW.replace(original, replacement))
    with pytest.raises(UsageError, match=f"desk.toml:6: .*{expected_message}"):
        load_workflow(tmp_path / "desk.toml")


def test_input_pattern_follows_json_schema_syntax(tmp_path):
    (tmp_path / "names.toml").write_text(
        """input = { name = { type = "string", pattern = '^\\p{Lu}[\\p{L} ]+$' }, n = "integer" }
        routes = ["gate -> complete"]
        roles.gate.rules = [{ when = "n > 0" }]"""
    )
    (gap,) = check_workflow(load_workflow(tmp_path / "names.toml")).findings
    assert (gap.code, gap.input["name"]) == ("rule_gap", "Aa")


UNSEEN_FIELD_WORKFLOW = """
    routes = ["agent -> complete"]
    [roles.agent]
    prompt = "Refund."
    sees = ["message"]
    tools = ["refunds:refund"]
"""
REFUND_MODULE = "def refund(amount: float): return 'paid'"


@pytest.mark.parametrize(
    ("policy", "amount", "is_paid"),
    [
        ('require = "amount <= input.limit"', 5, True),
        ('require = "amount <= input.limit"', 9000, False),
        ('require = "not has(input.code)"', 5, False),
        ('require = "amount <= input.code"', 5, False),
        ('require = "amount <= input[input.message]"', 9000, False),
        ('grounded = ["amount"]', 7341, False),
    ],
)
def test_policy_reads_unseen_fields_without_revealing_them(write_project, policy, amount, is_paid):
    workflow = write_project(
        f'{UNSEEN_FIELD_WORKFLOW}policies = [{{ tool = "refund", {policy} }}]', refunds=REFUND_MODULE
    )
    with TestClient(replies={"agent": [["refund", {"amount": amount}], "Done."]}) as client:
        run_id = client.submit(workflow, {"message": "limit", "limit": 7341, "code": "QZ-classified"})
        assert any(event.type == "tool_result" for event in client.events(run_id)) == is_paid
        request_text = repr(client.requests["agent"])
    assert "classified" not in request_text and (amount == 7341 or "7341" not in request_text)


def test_finish_reads_unseen_field_without_revealing_it(write_project):
    keys = 'output = { amount = "number" }\nfinish = { require = "amount <= input.limit" }'
    workflow = write_project(UNSEEN_FIELD_WORKFLOW.replace('tools = ["refunds:refund"]', keys))
    with TestClient(replies={"agent": [{"amount": 9000}, {"amount": 5}]}) as client:
        assert client.get(client.submit(workflow, {"message": "Hi", "limit": 7341})).output == {"amount": 5}
        assert "7341" not in repr(client.requests["agent"])


@pytest.mark.parametrize("dotfiles", [False, True])
def test_dotfiles_key_controls_file_tools(write_project, dotfiles):
    keys = f'tools = ["read_file"]\ndotfiles = {str(dotfiles).lower()}'
    workflow = write_project(UNSEEN_FIELD_WORKFLOW.replace('tools = ["refunds:refund"]', keys))
    workflow.with_name(".env").write_text("classified")
    with TestClient(replies={"agent": [["read_file", {"path": ".env"}], "Done."]}) as client:
        client.submit(workflow, {})
        assert ("classified" in repr(client.requests["agent"])) == dotfiles


@pytest.mark.parametrize(("maximum", "is_broken"), [(100, False), (200, True)])
def test_checker_reads_unseen_field_in_policy(write_project, maximum, is_broken):
    text = f"""
        input = {{ message = "string", limit = {{ type = "number", maximum = {maximum} }} }}
        {UNSEEN_FIELD_WORKFLOW}
        policies = [{{ tool = "refund", require = "amount <= input.limit" }}]
        [[guarantees]]
        at = "agent.refund"
        require = "amount <= 100"
    """
    report = check_workflow(load_workflow(write_project(text, refunds=REFUND_MODULE)))
    assert [guarantee.status for guarantee in report.guarantees] == ["broken" if is_broken else "proved"]
