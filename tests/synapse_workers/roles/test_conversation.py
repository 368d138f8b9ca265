"""Tests of an LLM role with `memory`: separate conversations, turn order and trimming."""

import json
import os
import signal

import pytest

from neuron_core import ModelError, UsageError
from neuron_core.rules.token_budget import estimate_tokens
from synapse_workers import check_workflow, load_workflow
from synapse_workers.testing import TestClient
from tests.support.fleet import parse_json_lines, wait_until
from tests.support.scripted_model import ScriptedModel, make_tool_call_reply

CHAT_WORKFLOW = """
    routes = ["chat -> complete"]
    [roles.chat]
    prompt = "Help."
    sees = ["say"]
    memory = "user"
"""
DESK_MODULE = """
    def look(order: str):
        return {"parcel": "P-7"}
    def trace(parcel: str):
        return "in Oslo"
    def apologize(payload):
        return {"text": f"Sorry, {payload['user']}."}
"""
TOOLS_KEY = 'tools = ["desk:look", "desk:trace"]\n'


@pytest.fixture
def write_chat_workflow(write_project):
    """Return a function that writes `CHAT_WORKFLOW` with additional role keys, and returns its path."""
    return lambda extra_keys="": write_project(CHAT_WORKFLOW + extra_keys, desk=DESK_MODULE)


def submit_turn(client, workflow, text, user="ann"):
    return client.submit(workflow, {"user": user, "say": text})


def get_user_messages(request):
    """Return what the user said in each turn that `request` sends to the model."""
    return [json.loads(message.text)["say"] for message in request.messages if message.role == "user"]


def test_each_key_stores_own_turns_with_tool_calls_but_no_rejections(write_chat_workflow):
    workflow, look_call = write_chat_workflow(TOOLS_KEY), ["look", {"order": "A"}]
    with TestClient(
        replies={"chat": [["nothing", {}], look_call, "One.", "Hello.", look_call, "Two.", "Three."]}
    ) as client:
        for user, text in (("a" * 999 + "1", "1"), ("a" * 999 + "2", "hi"), ("a" * 999 + "1", "2")):
            submit_turn(client, workflow, text, user)
        submit_turn(client, workflow, "3", user)
        requests = client.requests["chat"]
    assert get_user_messages(requests[3]) == ["hi"]
    messages = requests[-1].messages
    assert [message.role for message in messages] == ["user", "assistant", "tool", "assistant"] * 2 + ["user"]
    assert (messages[2].text, messages[3].text) == ('{"parcel": "P-7"}', "One.")
    assert messages[1].tool_calls[0].id == messages[2].call_id != messages[6].call_id


def test_turns_use_text_call_format_without_native_tools(write_chat_workflow):
    workflow = write_chat_workflow(TOOLS_KEY + "native_tools = false")
    call, answer = {"name": "look", "arguments": {"order": "A"}}, {"done": True, "answer": "Found."}
    with TestClient(replies={"chat": [call, answer, answer]}) as client:
        submit_turn(client, workflow, "1"), submit_turn(client, workflow, "2")
        *_, first, second = client.requests["chat"]
    assert second.messages[:3] == first.messages
    assert json.loads(second.messages[3].text) == answer


def test_earlier_turn_grounds_argument_but_does_not_satisfy_after(write_chat_workflow):
    workflow = write_chat_workflow(
        TOOLS_KEY + 'policies = [{ tool = "trace", grounded = ["parcel"], after = ["look"] }]'
    )
    trace, invented = ["trace", {"parcel": "P-1"}], ["trace", {"parcel": "P-2"}]
    look_call = ["look", {"order": "A"}]
    with TestClient(
        replies={"chat": [look_call, "Noted.", trace, look_call, invented, trace, "In Oslo."]}
    ) as client:
        submit_turn(client, workflow, "My parcel is P-1.")
        events = list(client.events(submit_turn(client, workflow, "Where is it?")))
    premature_reason, ungrounded_reason = (
        event.data["reason"] for event in events if event.type == "rejected"
    )
    assert "only after look" in premature_reason and "P-2" in ungrounded_reason
    assert [event.data["tool"] for event in events if event.type == "tool_result"] == ["look", "trace"]


@pytest.mark.parametrize("extra_keys", ["", "limit = { concurrency = 1 }"])
@pytest.mark.parametrize("action", ["approve", "deny", "cancel"])
def test_turns_queue_behind_suspended_turn_and_only_completed_are_saved(
    write_chat_workflow, action, extra_keys
):
    workflow = write_chat_workflow(TOOLS_KEY + f'approval = {{ tools = ["look"] }}\n{extra_keys}')
    replies = [["look", {"order": "A"}], "Bo.", *["Ann."] * (3 if action == "approve" else 2)]
    with TestClient(replies={"chat": replies}) as client:
        first, second, dropped, third = (submit_turn(client, workflow, text) for text in "12x3")
        assert client.get(submit_turn(client, workflow, "other", "bo")).status == "completed"
        assert client.get(second).status == "running"
        client.cancel(dropped)
        getattr(client, action)(first)
        assert client.get(third).status == "completed"
        assert get_user_messages(client.requests["chat"][-1]) == list("123" if action == "approve" else "23")
        assert client.status().held == {}
        assert client._store.redis.keys("*turn:*") == []


def test_turn_keeps_its_order_through_retry_and_pause(write_chat_workflow):
    workflow = write_chat_workflow()
    with TestClient(
        replies={"chat": [ModelError("Busy.", kind="rate_limit", retry_after=5), *"abc"]}
    ) as client:
        submit_turn(client, workflow, "1"), submit_turn(client, workflow, "2")
        client.pause(workflow)
        client.advance("1m")
        submit_turn(client, workflow, "3")
        client.resume(workflow)
        assert [get_user_messages(request) for request in client.requests["chat"]][-1] == list("123")


def test_fan_out_items_run_as_turns_in_list_order(write_chat_workflow):
    workflow = write_chat_workflow('for_each = { list = "all", item = "say" }')
    with TestClient(replies={"chat": list("abc")}) as client:
        client.submit(workflow, {"user": 7, "all": list("123")})
        assert [exchange.input["say"] for exchange in client.memory(workflow, "chat", "7")] == list("123")


@pytest.mark.parametrize("extra_keys", ["", 'fallback = "desk:apologize"'])
def test_turn_is_not_saved_when_model_fails(write_chat_workflow, extra_keys):
    workflow = write_chat_workflow(extra_keys)
    with TestClient(replies={"chat": [ModelError("Down."), "Yes."]}) as client:
        submit_turn(client, workflow, "1"), submit_turn(client, workflow, "2")
        assert get_user_messages(client.requests["chat"][-1]) == ["2"]


def test_oldest_turns_are_deleted_before_context_window_fills(write_chat_workflow):
    workflow = write_chat_workflow("context_tokens = 1000")
    with TestClient(replies={"chat": ["word " * 50] * 30}) as client:
        run_ids = [submit_turn(client, workflow, str(number)) for number in range(30)]
        trims = [
            event.data
            for run_id in run_ids
            for event in client.events(run_id)
            if event.type == "memory_trimmed"
        ]
        exchanges, requests = client.memory(workflow, "chat", "ann"), client.requests["chat"]
    assert 600 < max(map(estimate_tokens, requests)) <= 750
    assert 1 < len(trims) < 8
    assert sum(trim["dropped"] for trim in trims) + len(exchanges) == 30
    assert (
        get_user_messages(requests[-1])
        == [exchange.input["say"] for exchange in exchanges]
        == [*map(str, range(30 - len(exchanges), 30))]
    )


def test_oversized_input_does_not_trim_conversation(write_chat_workflow):
    workflow = write_chat_workflow("context_tokens = 1000")
    with TestClient(replies={"chat": ["Yes."]}) as client:
        submit_turn(client, workflow, "1")
        assert "token budget" in client.get(submit_turn(client, workflow, "word " * 2000)).error
        assert len(client.memory(workflow, "chat", "ann")) == 1


def test_context_overflow_error_drops_oldest_turns(write_chat_workflow):
    workflow = write_chat_workflow()
    with TestClient(replies={"chat": [*"abcd", ModelError("Full.", kind="context_overflow"), "e"]}) as client:
        run_ids = [submit_turn(client, workflow, text) for text in "12345"]
        assert client.get(run_ids[-1]).output == {"text": "e"}
        assert get_user_messages(client.requests["chat"][-1]) == list("345")


def test_conversation_has_size_limit_and_does_not_expire(write_chat_workflow, monkeypatch):
    monkeypatch.setattr("synapse_workers.roles.conversation.MAX_CONVERSATION_BYTES", 1200)
    workflow = write_chat_workflow()
    with TestClient(replies={"chat": ["x" * 400] * 3}) as client:
        run_ids = [submit_turn(client, workflow, text) for text in "123"]
        assert "memory_trimmed" in [event.type for event in client.events(run_ids[-1])]
        client.advance("400d")
        assert [exchange.number for exchange in client.memory(workflow, "chat", "ann")] == [2, 3]


@pytest.mark.parametrize("payload", [{}, {"user": None}, {"user": " "}])
def test_missing_memory_key_fails_step(write_chat_workflow, payload):
    with TestClient() as client:
        assert (
            "its memory needs a key, and user is"
            in client.get(client.submit(write_chat_workflow(), payload)).error
        )


@pytest.mark.parametrize(
    ("user", "codes"),
    [
        ("user = { type = 'string', pattern = '\\S' }", []),
        ('user = "string"', ["unusable_value"]),
        ('user = { type = ["string", "null"] }', ["failing_expression"]),
    ],
)
def test_checker_proves_memory_key_is_present(write_project, user, codes):
    report = check_workflow(
        load_workflow(write_project(f'input = {{ say = "string", {user} }}' + CHAT_WORKFLOW))
    )
    assert [finding.code for finding in report.findings] == codes


def test_forget_during_turn_does_not_restore_earlier_turns(write_chat_workflow):
    workflow = write_chat_workflow(TOOLS_KEY + 'approval = { tools = ["look"] }')
    with TestClient(replies={"chat": ["a", ["look", {"order": "A"}], "b"]}) as client:
        submit_turn(client, workflow, "1")
        waiting_run_id = submit_turn(client, workflow, "2")
        assert client.forget(workflow, "chat", "ann", idempotency_key="once") == 1
        client.approve(waiting_run_id)
        client.forget(workflow, "chat", "ann", idempotency_key="once")
        assert [exchange.input for exchange in client.memory("flow", "chat", "ann")] == [{"say": "2"}]
        with pytest.raises(UsageError, match='no role "chta" with memory'):
            client.forget(workflow, "chta", "ann")


def test_turns_keep_order_when_worker_is_killed(fleet):
    workflow = fleet.create_workflow(CHAT_WORKFLOW)
    with ScriptedModel(lambda body: f"{len(body['messages']) // 2}", held=True) as model:
        first_worker = fleet.start_worker(workflow, **model.env)
        run_ids = [
            submit_turn(fleet.client, workflow, str(number), user)
            for number in range(5)
            for user in ("ann", "bo")
        ]
        model.wait_for_requests(2)
        os.killpg(first_worker.pid, signal.SIGKILL)
        wait_until(lambda: first_worker.poll() is not None)
        model.release()
        fleet.start_worker(workflow, **model.env)
        assert [fleet.client.wait(run_id, 90).output["text"] for run_id in run_ids] == list("1122334455")
    exchanges = parse_json_lines(fleet.run_command("memory", "show", "flow", "chat", "bo", "--json").stdout)
    assert [exchange["input"]["say"] for exchange in exchanges] == list("01234")
    assert (
        fleet.run_command("memory", "forget", workflow.path, "chat", "bo").stdout == "Forgot 5 turns of bo.\n"
    )
    assert [len(fleet.client.memory(workflow, "chat", user)) for user in ("ann", "bo")] == [5, 0]


def get_stored_calls(client, workflow):
    """Return the input text and the tool names of each stored exchange."""
    return [
        (exchange.input["say"], [call.tool for calls in exchange.calls for call in calls])
        for exchange in client.memory(workflow, "chat", "ann")
    ]


@pytest.mark.parametrize("ending", ["fail", "fallback", "deny", "cancel", "timeout"])
def test_call_is_remembered_however_its_turn_ends(write_chat_workflow, ending):
    fallback_key = 'fallback = "desk:apologize"' if ending == "fallback" else ""
    workflow = write_chat_workflow(
        f'{TOOLS_KEY}approval = {{ tools = ["trace"], timeout = "1h" }}\n{fallback_key}'
    )
    last_reply = ModelError("Down.") if ending in ("fail", "fallback") else ["trace", {"parcel": "P-7"}]
    with TestClient(replies={"chat": [["look", {"order": "A"}], last_reply, "Yes."]}) as client:
        run_id = submit_turn(client, workflow, "1")
        if ending == "timeout":
            client.advance("2h")
        elif ending in ("deny", "cancel"):
            getattr(client, ending)(run_id)
        submit_turn(client, workflow, "2")
        messages = client.requests["chat"][-1].messages
        assert [message.role for message in messages] == ["user", "assistant", "tool", "assistant", "user"]
        assert "P-7" in messages[2].text and "Sorry" not in messages[3].text
        assert get_stored_calls(client, workflow) == [("1", ["look"]), ("2", [])]


@pytest.mark.parametrize("has_later_turn", [False, True])
def test_retried_turn_stores_each_call_once_and_in_order(write_chat_workflow, has_later_turn):
    workflow = write_chat_workflow(TOOLS_KEY)
    replies = [
        ["look", {"order": "A"}],
        ModelError("Down."),
        *["Yes."] * has_later_turn,
        ["trace", {"parcel": "P-7"}],
        "Oslo.",
    ]
    with TestClient(replies={"chat": replies}) as client:
        run_id = submit_turn(client, workflow, "1")
        if has_later_turn:
            submit_turn(client, workflow, "2")
        client.retry(run_id)
        assert client.get(run_id).status == "completed"
        assert sum(message.role == "tool" for message in client.requests["chat"][-1].messages) == 2
        assert get_stored_calls(client, workflow) == (
            [("1", ["look"]), ("2", []), ("1", ["trace"])] if has_later_turn else [("1", ["look", "trace"])]
        )


def test_forget_between_calls_keeps_only_current_turn(write_chat_workflow):
    workflow = write_chat_workflow(TOOLS_KEY + 'approval = { tools = ["trace"] }')
    replies = ["Hi.", ["look", {"order": "A"}], ["trace", {"parcel": "P-7"}], "Oslo."]
    with TestClient(replies={"chat": replies}) as client:
        submit_turn(client, workflow, "1")
        run_id = submit_turn(client, workflow, "2")
        client.forget(workflow, "chat", "ann")
        client.approve(run_id)
        assert get_stored_calls(client, workflow) == [("2", ["look", "trace"])]


def test_cancelled_child_tool_is_remembered_with_unknown_result(write_project, write_chat_workflow):
    write_project(
        'routes = ["hold -> complete"]\ninput = { order = "string" }\nroles.hold.wait = { signals = ["go"] }',
        name="refund",
    )
    workflow = write_chat_workflow('tools = ["workflow:refund.toml"]')
    with TestClient(replies={"chat": [["refund", {"order": "A"}]]}) as client:
        client.cancel(submit_turn(client, workflow, "1"))
        (exchange,) = client.memory(workflow, "chat", "ann")
        assert "may have taken effect" in exchange.calls[0][0].error


def test_call_of_killed_worker_is_remembered_with_unknown_result(fleet):
    module = (
        "import pathlib, time\ndef refund():\n"
        "    pathlib.Path(__file__).with_name('started').touch()\n    time.sleep(60)"
    )
    workflow = fleet.create_workflow(CHAT_WORKFLOW + 'tools = ["roles:refund"]', module)
    with ScriptedModel([make_tool_call_reply(("refund", {}))]) as model:
        worker = fleet.start_worker(workflow, **model.env)
        run_id = submit_turn(fleet.client, workflow, "1")
        wait_until(workflow.path.with_name("started").exists)
        os.killpg(worker.pid, signal.SIGKILL)
        wait_until(lambda: worker.poll() is not None)
    fleet.client.cancel(run_id)
    (exchange,) = fleet.client.memory(workflow, "chat", "ann")
    assert "may have taken effect" in exchange.calls[0][0].error
