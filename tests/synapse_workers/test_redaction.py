"""Redaction hides secrets from readers and models, and never changes what a resumed step acts on."""

import pytest

from synapse_workers.testing import TestClient

WORKFLOW = """
    routes = ["agent -> complete"]
    [roles.agent]
    prompt = "Help."
    memory = "'shared'"
    tools = ["services:restart", "services:read_setting", "services:raise_with_setting"]
    approval = { tools = ["restart"], form = { names = { type = "array", items = { type = "string" } } } }
"""
SERVICES_MODULE = """
    import os
    def restart(names: list[str]):
        return [name.upper() for name in names]
    def read_setting(name: str):
        return os.environ[name]
    def raise_with_setting(name: str):
        raise PermissionError(f"refused {os.environ[name]!r}")
"""


@pytest.fixture
def workflow(write_project):
    return write_project(WORKFLOW, services=SERVICES_MODULE)


def test_model_gets_a_redacted_payload_and_carry_keeps_the_original(write_project, monkeypatch):
    monkeypatch.setenv("BANK_API_KEY", "sk_live_ABCdef")
    workflow = write_project(
        'routes = ["agent -> complete"]\nroles.agent = { prompt = "Help.", memory = "user", carry = ["url"] }'
    )
    with TestClient(replies={"agent": ["Done."] * 2}) as client:
        for _ in range(2):
            run_id = client.submit(workflow, {"user": "dana", "url": "/?key=sk_live_ABCdef"})
            assert client.get(run_id).output["url"] == "/?key=sk_live_ABCdef"
        assert "sk_live" not in str(client.requests)
        assert str(client.requests["agent"][1]).count("/?key=[hidden]") == 2


def test_solve_role_sends_a_redacted_problem(write_project, monkeypatch):
    monkeypatch.setenv("BANK_API_KEY", "sk_live_ABCdef")
    workflow = write_project('routes = ["agent -> complete"]\nroles.agent.solve = {}')
    with TestClient(replies={"agent": ["No program."] * 4}) as client:
        client.submit(workflow, {"problem": "The account sk_live_ABCdef has 2 and gets 3. What is the sum?"})
        assert "The account [hidden] has" in str(client.requests)
        assert "sk_live" not in str(client.requests)


def test_in_process_log_is_redacted(write_project, monkeypatch, caplog):
    monkeypatch.setenv("BANK_API_KEY", "sk_live_ABCdef")
    workflow = write_project(
        'routes = ["read -> complete"]\n'
        'roles.read = { call = "services:get_key", output = { key = "integer" }, retries = 0 }',
        services="def get_key(payload): return {'key': 'sk_live_ABCdef'}",
    )
    with TestClient() as client:
        client.submit(workflow, {})
    assert "[hidden]" in caplog.text
    assert "sk_live" not in caplog.text


@pytest.mark.parametrize(
    ("correction", "expected_names"),
    [(None, ["POSTGRES-MAIN"]), ({"names": ["[hidden]-main", "cache"]}, ["POSTGRES-MAIN", "CACHE"])],
)
def test_approved_call_gets_original_arguments_that_no_reader_sees(
    workflow, monkeypatch, correction, expected_names
):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    with TestClient(replies={"agent": [["restart", {"names": ["postgres-main"]}], "Done."]}) as client:
        run_id = client.submit(workflow, {})
        assert client.get(run_id).steps[0].question.values == {"names": ["[hidden]-main"]}
        client.approve(run_id, data=correction)
        monkeypatch.delenv("POSTGRES_PASSWORD")
        events, exchanges = list(client.events(run_id)), client.memory(workflow, "agent", "shared")
    assert [event.data["output"] for event in events if event.type == "tool_result"] == [expected_names]
    assert "postgres" not in repr([events, exchanges])


def test_later_turn_gets_original_arguments(workflow, monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    with TestClient(
        replies={"agent": [["restart", {"names": ["postgres-main"]}], "Done.", "Yes."]}
    ) as client:
        client.approve(client.submit(workflow, {}))
        client.submit(workflow, {})
        assert "postgres-main" in repr(client.requests["agent"][-1])


@pytest.mark.parametrize("tool", ["read_setting", "raise_with_setting"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("STRIPE_SECRET_KEY", "sk-classified"),
        ("SIGNING_PRIVATE_KEY", "BEGIN\nclassified+1\nEND"),
        ("DATABASE_URL", "postgres://app:classified%401@db/main"),
        ("DATABASE_DSN", "host=db password=classified1"),
    ],
)
def test_secret_from_tool_reaches_neither_model_nor_events(workflow, monkeypatch, tool, name, value):
    monkeypatch.setenv(name, value)
    with TestClient(replies={"agent": [[tool, {"name": name}], "Done."]}) as client:
        run_id = client.submit(workflow, {})
        monkeypatch.delenv(name)
        for text in (repr(list(client.events(run_id))), repr(client.requests["agent"])):
            assert "[hidden]" in text and "classified" not in text
